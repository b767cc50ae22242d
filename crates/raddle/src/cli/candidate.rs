//! `raddle kernel new`, and `check`, `bench` and `tune` of a candidate's folder.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use raddle_core::DeviceChoice;
use raddle_lab::{Budget, Candidate, Judge, JudgeOptions, OPERATORS, Parameters, Task, Verdict};
use serde_json::json;

use super::terminal::{print_json, say};
use super::tune::model_calls;

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds =
        text.trim().trim_end_matches(['s', 'S']).parse().ok().filter(|&seconds: &f64| seconds < 1e9);
    let time = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    time.filter(|time| !time.is_zero()).ok_or("write a number of seconds above 0")
}

/// Where and how candidates are judged.
#[derive(Args)]
pub struct Venue {
    /// auto, cpu, cuda, cuda:N or sim
    #[arg(long, default_value = "auto")]
    pub device: DeviceChoice,
    /// The seed of the inputs and of the simulator's order of warps [default: 0, and for a candidate a new one]
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
    /// How long one compilation or one call of a candidate may take [default: 60]
    #[arg(long, value_name = "SECONDS", value_parser = seconds, help_heading = "Candidates")]
    deadline: Option<Duration>,
    /// With `--device sim`, compare kernels by their memory accesses, which is no measure of speed
    #[arg(long, help_heading = "Candidates")]
    count_accesses: bool,
}

impl Venue {
    pub fn judge(&self) -> Result<Judge> {
        let usual = JudgeOptions::default();
        let (device, seed, count_accesses) = (self.device, self.seed, self.count_accesses);
        Ok(Judge::open(JudgeOptions {
            device,
            seed,
            count_accesses,
            deadline: self.deadline.unwrap_or(usual.deadline),
            ..usual
        })?)
    }
}

/// Which calls of a task are its targets.
#[derive(Args)]
pub struct Targets {
    /// Take the calls that this model makes when it is run or served
    #[arg(long)]
    pub model: Option<String>,
    /// With --model, as for `raddle run`
    #[arg(long, value_name = "F", requires = "model")]
    quantize: Option<String>,
    /// With --model, as for `raddle run`
    #[arg(long, value_name = "N", requires = "model", allow_negative_numbers = true)]
    group_size: Option<String>,
    /// With --model, as for `raddle run`
    #[arg(long, value_name = "F", requires = "model")]
    head_format: Option<String>,
    /// With --model, as for `raddle run`
    #[arg(long, value_name = "TYPE", requires = "model")]
    activations: Option<String>,
    /// With --model, as for `raddle run`
    #[arg(long, value_name = "TYPE", requires = "model")]
    dtype: Option<String>,
    /// Take this case of `kernel bench`, or of the problem; may be repeated
    #[arg(long, value_name = "NAME", conflicts_with = "model", help_heading = "Candidates")]
    pub case: Vec<String>,
    /// Take a call with these sizes, types or attributes, as in rows=8,x=bf16; may be repeated
    #[arg(long, value_name = "NAME=VALUE,...", help_heading = "Candidates")]
    pub set: Vec<String>,
}

impl Targets {
    /// Those that say how a model is loaded.
    pub const MODEL_FLAGS: [&str; 5] = ["quantize", "group-size", "head-format", "activations", "dtype"];

    /// The model and its flags, as `raddle run` takes them.
    pub fn model_words(&self) -> Option<Vec<String>> {
        let values = [&self.quantize, &self.group_size, &self.head_format, &self.activations, &self.dtype];
        let flags = Self::MODEL_FLAGS
            .iter()
            .zip(values)
            .filter_map(|(flag, value)| Some(format!("--{flag}={}", value.as_ref()?)));
        Some(flags.chain(["--".into(), self.model.clone()?]).collect())
    }

    /// The task for `subject`, which is an operator's name or a problem's path from `folder`.
    pub fn task(&self, subject: &str, folder: &Path, device: DeviceChoice) -> Result<Task> {
        let task = Task::open(subject, folder)?;
        Ok(match self.model_words() {
            Some(model) => task.on_calls(&model_calls(&model, device)?, &self.set)?,
            None => task.select(&self.case, &self.set)?,
        })
    }
}

/// The flags of every command that judges a folder.
#[derive(Args)]
#[group(id = "candidate")]
pub struct Arguments {
    #[command(flatten)]
    pub venue: Venue,
    #[command(flatten)]
    pub targets: Targets,
    /// The operator or the problem, whatever kernel.toml says
    #[arg(long = "for", value_name = "OPERATOR|PROBLEM", help_heading = "Candidates")]
    subject: Option<String>,
}

#[derive(Args)]
pub struct With {
    /// Values for the candidate's parameters, as in BLOCK=256,STEPS=2 [default: the first of each]
    #[arg(long, value_name = "NAME=VALUE,...", help_heading = "Candidates")]
    with: Vec<String>,
}

impl With {
    pub fn parameters(&self) -> Result<Parameters> {
        let parameter = |(name, value): (&str, &str)| {
            Ok((
                name.into(),
                value.parse().map_err(|_| anyhow!("`{name}` must be a whole number, not `{value}`"))?,
            ))
        };
        raddle_lab::assignments(&self.with.join(","))?.into_iter().map(parameter).collect()
    }
}

#[derive(Args)]
pub struct Against {
    /// Compare with this candidate, and not with what Raddle or PyTorch runs
    #[arg(long, value_name = "DIR", help_heading = "Candidates")]
    against: Option<PathBuf>,
}

impl Against {
    pub fn candidate(&self) -> Result<Option<Candidate>> {
        Ok(self.against.as_deref().map(Candidate::read).transpose()?)
    }
}

#[derive(Args)]
pub struct Limits {
    /// How long to try a candidate's parameters [default: 60]
    #[arg(long, value_name = "SECONDS", value_parser = seconds, help_heading = "Candidates")]
    budget: Option<Duration>,
    /// The most sets of parameters to try [default: 200]
    #[arg(long, value_name = "N", help_heading = "Candidates")]
    trials: Option<std::num::NonZeroUsize>,
}

impl Limits {
    pub fn budget(&self) -> Budget {
        let usual = Budget::default();
        Budget {
            time: self.budget.unwrap_or(usual.time),
            trials: self.trials.map_or(usual.trials, usize::from),
        }
    }
}

/// The folder that `names` is, unless they are operators.
pub fn folder_among(names: &[String]) -> Option<&Path> {
    let [name] = names else { return None };
    let path = Path::new(name);
    if !OPERATORS.iter().any(|known| known.signature.name.eq_ignore_ascii_case(name)) {
        return Some(path).filter(|path| path.exists() || name.contains('/'));
    }
    if path.join("kernel.cu").exists() {
        tracing::info!("`{name}` means the operator; write ./{name} for the folder");
    }
    None
}

impl Arguments {
    /// The judge, the task and the candidate in `folder`.
    pub fn open(&self, folder: &Path) -> Result<(Judge, Task, Candidate)> {
        let candidate = Candidate::read(folder)?;
        let (subject, from) = match &self.subject {
            Some(subject) => (subject.clone(), Path::new("")),
            None => (candidate.subject().map_err(|cause| anyhow!("{cause}"))?, folder),
        };
        let judge = self.venue.judge()?;
        Ok((judge, self.targets.task(&subject, from, self.venue.device)?, candidate))
    }
}

pub fn report(verdict: &Verdict, as_json: bool) -> Result<()> {
    let printed = if as_json { print_json(verdict) } else { say!("{verdict}").map_err(Into::into) };
    ensure!(verdict.passed, "the candidate is rejected");
    printed
}

pub fn new(subject: &str, folder: &Path, as_json: bool) -> Result<()> {
    let task = Task::open(subject, Path::new(""))?;
    task.write_starter(folder)?;
    if as_json {
        return print_json(&json!({"folder": folder.to_string_lossy(), "statement": task.statement()}));
    }
    let path = Path::new(if folder.components().count() == 1 { "." } else { "" }).join(folder);
    Ok(say!(
        "{}\nEdit kernel.cu and kernel.toml, and run: raddle kernel check {}",
        task.statement(),
        shlex::try_quote(&path.to_string_lossy())?
    )?)
}
