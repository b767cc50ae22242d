//! A user's own problem, which a Python process holds.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use std::{env, fs};

use raddle_core::{Access, Cost, DType, Result, Spec, Tensor, invalid};
use raddle_cuda::compiler::host_python;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use tempfile::TempDir;

use super::draw::Draw;
use super::workload::flatten;
use super::{Origin, Slot, Workload};
use crate::candidate::expression::Names;
use crate::process::{Process, Silence};
use crate::{Candidate, files};

macro_rules! modules {
    ($($name:literal),+) => { &[$(($name, include_str!(concat!("../../python/raddle_problems/", $name)))),+] };
}

/// The binary carries them, so that the Python package need not be installed.
const MODULES: &[(&str, &str)] = modules!(
    "__init__.py",
    "arrays.py",
    "flashinfer.py",
    "kernelbench.py",
    "lowering.py",
    "operations.py",
    "problem.py",
    "serve.py",
    "timing.py",
    "writer.py"
);

const DEADLINE: Duration = Duration::from_secs(600);
/// What summing in f32, in any order, may add to the error.
const F32_SUMS: f64 = 5e-5;
/// How much worse than the reference at its own precision a kernel may be.
const SLACK: f64 = 4.0;
const LOOSEST_TOLERANCE: f64 = 0.2;

pub(crate) struct Problem {
    pub name: String,
    pub path: PathBuf,
    /// The reference's source.
    pub text: String,
    python: Mutex<Process>,
    _modules: TempDir,
}

#[derive(Deserialize)]
struct Described {
    name: String,
    inputs: Vec<(String, Spec)>,
    outputs: Vec<(String, Spec)>,
    values: serde_json::Value,
    free: Vec<(String, usize)>,
    operations: f64,
}

impl Problem {
    pub fn open(path: &Path) -> Result<(Self, Vec<Workload>)> {
        #[derive(Deserialize)]
        struct Opened {
            name: String,
            text: String,
            targets: usize,
        }
        let path =
            path.canonicalize().map_err(|cause| invalid!("cannot read {}: {cause}", path.display()))?;
        let modules = files::scratch_folder()?;
        let package = modules.path().join("raddle_problems");
        fs::create_dir(&package)
            .and_then(|()| MODULES.iter().try_for_each(|(name, text)| fs::write(package.join(name), text)))
            .map_err(|cause| invalid!("cannot write to {}: {cause}", package.display()))?;

        let named = env::var_os("RADDLE_PYTHON").filter(|name| !name.is_empty()).map(PathBuf::from);
        let interpreter = named.or(host_python().map(Path::to_owned)).unwrap_or_else(|| "python3".into());
        let start = "import sys; sys.path[:] = [sys.argv[1], *filter(None, sys.path)]; import raddle_problems.serve as s; s.main()";
        let python = Process::start(Command::new(&interpreter).args(["-B", "-c", start]).arg(modules.path()));
        let python = python.map_err(|cause| {
            invalid!(
                "a problem needs Python, and {} does not start: {cause}; set RADDLE_PYTHON",
                interpreter.display()
            )
        })?;
        let name = path.display().to_string();
        let mut problem = Self { name, path, text: String::new(), python: python.into(), _modules: modules };
        let opened: Opened = problem.ask(json!({"do": "open", "path": problem.path.to_string_lossy()}))?;
        (problem.name, problem.text) = (opened.name, opened.text);
        let targets = (0..opened.targets).map(|target| problem.workload(target, BTreeMap::new()));
        let targets = targets.collect::<Result<_>>()?;
        Ok((problem, targets))
    }

    fn ask<R: DeserializeOwned>(&self, request: serde_json::Value) -> Result<R> {
        let (name, mut python) = (&self.name, self.python.lock().unwrap_or_else(PoisonError::into_inner));
        match python.ask::<std::result::Result<R, String>>(&request, DEADLINE) {
            Ok(answer) => answer.map_err(|cause| invalid!("{name}: {cause}")),
            Err(Silence::Late) => {
                Err(invalid!("{name}: Python took over {DEADLINE:?}; make its sizes smaller"))
            }
            Err(Silence::Ended(words)) => Err(invalid!("{name}: Python ended: {words}")),
        }
    }

    fn ask_about<R: DeserializeOwned>(
        &self,
        workload: &Workload,
        mut request: serde_json::Value,
    ) -> Result<R> {
        let Origin::Problem(target, sizes) = &workload.origin else {
            return Err(invalid!("`{}` is no problem's", workload.name));
        };
        (request["target"], request["sizes"]) = (json!(target), json!(sizes));
        self.ask(request)
    }

    fn workload(&self, target: usize, sizes: BTreeMap<String, usize>) -> Result<Workload> {
        let described: Described = self.ask(json!({"do": "describe", "target": target, "sizes": sizes}))?;
        let slot = |access, (name, spec): (String, Spec)| Slot {
            varied: access == Access::In && DType::FLOATS.contains(&spec.dtype()),
            name,
            access,
            spec,
        };
        let inputs = described.inputs.into_iter().map(|input| slot(Access::In, input));
        let operands = Vec::from_iter(
            inputs.chain(described.outputs.into_iter().map(|output| slot(Access::Out, output))),
        );
        let mut values = Names::new();
        flatten(String::new(), &described.values, &mut values);
        let cost = Cost {
            operations: described.operations,
            bytes: operands.iter().map(|slot| slot.spec.bytes() as f64).sum(),
        };
        let (name, free, origin) = (described.name, described.free, Origin::Problem(target, sizes));
        Ok(Workload { name, cost, operands, absent: Vec::new(), values, free, origin })
    }

    pub fn changed(&self, base: &Workload, changes: &[(&str, &str)]) -> Result<Workload> {
        let Origin::Problem(target, mut sizes) = base.origin.clone() else {
            return Err(invalid!("`{}` is no problem's", base.name));
        };
        for &(name, text) in changes {
            let size = text.parse().ok().filter(|&size| size > 0);
            let size = size
                .ok_or_else(|| invalid!("the size `{name}` must be a whole number above 0, not `{text}`"))?;
            sizes.insert(name.into(), size);
        }
        self.workload(target, sizes)
    }

    pub fn inputs(&self, workload: &Workload, seed: u64) -> Result<Vec<Tensor>> {
        let folder = files::scratch_folder()?;
        let () = self.ask_about(workload, json!({"do": "draw", "seed": seed, "folder": folder.path()}))?;
        workload.inputs().map(|slot| files::load(&slot.spec, folder.path(), &slot.name)).collect()
    }

    /// The reference runs in f64 for the answer, and at the problem's own precision for the tolerance.
    pub fn solve(
        &self,
        workload: &Workload,
        inputs: Vec<Tensor>,
    ) -> Result<std::result::Result<Draw, String>> {
        let folder = files::scratch_folder()?;
        let folder = folder.path();
        workload
            .inputs()
            .zip(&inputs)
            .try_for_each(|(slot, input)| files::save(input, folder, &slot.name))?;
        if let Some(unfit) = self.ask_about(workload, json!({"do": "solve", "folder": folder}))? {
            return Ok(Err(unfit));
        }
        let outputs = &workload.operands[inputs.len()..];
        let [expected, honest] = ["exact", "honest"].map(|kind| {
            let results =
                outputs.iter().map(|slot| files::load(&slot.spec, folder, &format!("{}.{kind}", slot.name)));
            inputs.iter().cloned().map(Ok).chain(results).collect::<Result<Vec<_>>>()
        });
        let (first_output, tolerances, honest) = (inputs.len(), vec![1.0; workload.operands.len()], honest?);
        let mut draw = Draw { inputs, expected: expected?, tolerances, pools_short_rows: true };
        // Each output has its own, so that a 16-bit one does not excuse an f32 one.
        for (place, slot) in workload.operands.iter().enumerate().skip(first_output) {
            let mut got = draw.expected.clone();
            got[place] = honest[place].clone();
            let (error, spacing) = (draw.share(workload, &got)?, slot.spec.dtype().spacing());
            // One rounding of the result is in the spacing already.
            draw.tolerances[place] = spacing + F32_SUMS + SLACK * (error - spacing).max(error / SLACK);
            if draw.tolerances[place] > LOOSEST_TOLERANCE {
                return Ok(Err(format!(
                    "at its own precision the reference's `{}` is {:.0}% from its result in f64, so rounding decides the answer",
                    slot.name,
                    100.0 * error.min(9.99)
                )));
            }
        }
        Ok(Ok(draw))
    }

    /// Its plan names the problem from `folder`, which must be canonical, or else by its whole path.
    pub fn starter(&self, targets: &[Workload], folder: Option<&Path>) -> Result<Candidate> {
        let (written, gap): (Candidate, Option<String>) =
            self.ask_about(&targets[0], json!({"do": "lower"}))?;
        if let Some(gap) = gap {
            tracing::warn!("kernel.cu has the operands and an empty body, as {gap}");
        }
        let relative = folder.and_then(|folder| pathdiff::diff_paths(&self.path, folder));
        // A bare name could be an operator's.
        let marked = |path: PathBuf| if path.starts_with("..") { path } else { Path::new(".").join(path) };
        let subject = json!(relative.map_or(self.path.clone(), marked).to_string_lossy());
        Ok(Candidate { plan: format!("version = 1\nfor = {subject}\n{}", written.plan), ..written })
    }

    /// The seconds of one cold call of the reference, in PyTorch on the card `index`.
    pub fn time(&self, workload: &Workload, index: usize, seed: u64) -> Result<f64> {
        self.ask_about(workload, json!({"do": "time", "index": index, "seed": seed}))
    }
}
