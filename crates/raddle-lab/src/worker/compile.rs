//! Compiles candidates, in a process that can read the toolkit's headers and little else.

use std::fs;
use std::path::Path;

use raddle_core::tuning::StoredLaunch;
use raddle_core::{Arch, Result, invalid};
use raddle_cuda::compiler::Compiler;
use raddle_cuda::{CudaError, HEADERS};
use rayon::prelude::*;

use super::{Card, Compiled, Failure, Outcome, vet};
use crate::Stage;

/// The files that are compiled at once.
pub(crate) const MOST_THREADS: usize = 8;
const MOST_MEMORY_BYTES: u64 = 8 << 30;
const MOST_LOG_LETTERS: usize = 6000;

pub(super) struct Confined {
    compiler: Compiler,
    arch: Arch,
    pool: rayon::ThreadPool,
}

/// Does nothing on a system without Landlock.
#[cfg(target_os = "linux")]
fn restrict(compiler: &Compiler) -> std::result::Result<(), landlock::RulesetError> {
    use landlock::{ABI, Access, AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, path_beneath_rules};
    // From the second version on, a file can be renamed.
    let abi = ABI::V2;
    Ruleset::default()
        .handle_access(AccessFs::from_all(abi))?
        .create()?
        .add_rules(path_beneath_rules(compiler.include_folders(), AccessFs::from_read(abi)))?
        .add_rules(path_beneath_rules(compiler.cache_folder(), AccessFs::from_all(abi)))?
        .restrict_self()
        .map(drop)
}

fn shortened(log: &str) -> String {
    match log.char_indices().nth(MOST_LOG_LETTERS) {
        Some((end, _)) => format!("{}\n[and {} bytes more]", &log[..end], log.len() - end),
        None => log.into(),
    }
}

impl Confined {
    pub fn new(card: &Card) -> Result<Self> {
        let compiler = Compiler::find(card.driver).map_err(CudaError::from)?;
        // The cache warns of a folder that cannot be made.
        let _ = compiler.cache_folder().map(fs::create_dir_all);
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
        let confine = || -> std::result::Result<_, Box<dyn std::error::Error>> {
            let most = rlimit::Resource::DATA.get()?.0.min(MOST_MEMORY_BYTES);
            rlimit::Resource::DATA.set(most, most)?;
            #[cfg(target_os = "linux")]
            restrict(&compiler)?;
            // Only threads that start now are restricted.
            Ok(rayon::ThreadPoolBuilder::new().num_threads(threads).stack_size(64 << 20).build()?)
        };
        let pool = confine().map_err(|cause| invalid!("cannot confine the compiler: {cause}"))?;
        Ok(Self { compiler, arch: card.info.arch, pool })
    }

    pub fn compile(&self, source: &str, launches: &[StoredLaunch]) -> Outcome<Vec<Outcome<Compiled>>> {
        for name in vet::includes(source).map_err(|reason| Failure::at(Stage::Forbidden, reason))? {
            let is_header = HEADERS.iter().any(|(header, _)| *header == name)
                || self.compiler.include_folders().iter().any(|folder| folder.join(&name).exists());
            if !is_header && Path::new(&name).exists() {
                let reason =
                    format!("`{name}` is a file of the host; kernel.cu must hold the kernel's whole body");
                return Err(Failure::at(Stage::Forbidden, reason));
            }
        }
        Ok(self.pool.install(|| launches.par_iter().map(|launch| self.one(source, launch)).collect()))
    }

    fn one(&self, source: &str, launch: &StoredLaunch) -> Outcome<Compiled> {
        let inspection = self.compiler.inspect(&launch.kernel(source), self.arch).map_err(|log| {
            let mut reason = shortened(&log);
            if let (true, Ok(command)) = (log.contains("cannot open source file"), self.compiler.header_command()) {
                reason += "\nA candidate has device code only, and takes C++'s headers as in <cuda/std/type_traits>.";
                reason += " If that is a header of the CUDA toolkit, install it with:\n  ";
                reason += &command;
            }
            Failure::at(Stage::Compile, reason)
        })?;
        let entries = vet::entries(&inspection).map_err(|reason| Failure::at(Stage::Forbidden, reason))?;
        let is_count =
            |line: &&str| line.starts_with("ptxas") && !line.contains("warning") && !line.contains("(C75");
        let remarks = Vec::from_iter(inspection.log.lines().filter(|line| !is_count(line)));
        Ok(Compiled { entries, warnings: shortened(remarks.join("\n").trim()) })
    }
}
