//! A simulated card: the kernels that ship, compiled to PTX and interpreted on the host.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use raddle_cuda::CudaError;
use raddle_cuda::compiler::Compiler;
use raddle_sim::{LineTraffic, Settings};
use rayon::prelude::*;

use crate::{Arch, GpuInfo, Kernel, Result, invalid, require};

/// Enough for blocks to race, and few enough that plans which fill the card stay small.
const SM_COUNT: usize = 4;
const DEFAULT_BUDGET: u64 = 200_000_000;

/// A simulated card. Work on it runs at once, on the calling thread. Clones are the same card.
#[derive(Clone)]
pub struct Simulator(Arc<Shared>);

struct Shared {
    info: GpuInfo,
    compiler: Compiler,
    kernels: Mutex<HashMap<Kernel, Arc<raddle_sim::Kernel>>>,
    settings: Mutex<Settings>,
    traffic: Mutex<Vec<LineTraffic>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn number_from_environment(name: &str, default: u64) -> Result<u64> {
    let Some(text) = std::env::var_os(name).filter(|text| !text.is_empty()) else { return Ok(default) };
    let number = text.to_str().and_then(|text| text.parse().ok());
    number.ok_or_else(|| invalid!("{name} is `{}`, but must be a whole number", text.display()))
}

impl Simulator {
    /// The architectures that can be simulated. The first is the default, as only it has dependent launch.
    pub const PROFILES: [Arch; 3] =
        [Arch { major: 9, minor: 0 }, Arch { major: 8, minor: 0 }, Arch { major: 8, minor: 6 }];

    /// Opens a card of one of the [`PROFILES`](Self::PROFILES). It needs NVRTC, but no driver.
    ///
    /// `RADDLE_SIM_SEED` sets the seed of the interleaving, and `RADDLE_SIM_BUDGET` the instruction budget.
    pub fn open(arch: Arch) -> Result<Self> {
        require!(Self::PROFILES.contains(&arch), "the simulator has no profile for {arch}");
        let info =
            GpuInfo { name: format!("simulated {arch}"), sm_count: SM_COUNT, ..GpuInfo::typical(arch) };
        let settings = Settings {
            sm_count: info.sm_count,
            shared_bytes: info.shared_bytes,
            seed: number_from_environment("RADDLE_SIM_SEED", 0)?,
            budget: number_from_environment("RADDLE_SIM_BUDGET", DEFAULT_BUDGET)?,
            counters: false,
        };
        let compiler = Compiler::find(None).map_err(CudaError::from)?;
        let (kernels, settings, traffic) = (Mutex::default(), Mutex::new(settings), Mutex::default());
        Ok(Self(Arc::new(Shared { info, compiler, kernels, settings, traffic })))
    }

    /// The card's properties.
    pub fn info(&self) -> &GpuInfo {
        &self.0.info
    }

    /// Sets the seed from which each later launch draws the order of its warps.
    pub fn set_seed(&self, seed: u64) {
        lock(&self.0.settings).seed = seed;
    }

    /// Has later launches count their sectors and bank conflicts.
    pub fn count_traffic(&self) {
        lock(&self.0.settings).counters = true;
    }

    /// What has been counted since the last call, summed by line, in the order of the files.
    pub fn take_traffic(&self) -> Vec<LineTraffic> {
        std::mem::take(&mut lock(&self.0.traffic))
    }

    /// Compiles and decodes, on all cores, those of `kernels` that the card does not have yet.
    pub(crate) fn load(&self, kernels: &[&Kernel]) -> Result<Vec<Arc<raddle_sim::Kernel>>> {
        // The lock is not held meanwhile: rayon may run another check, which wants it, on this very thread.
        let missing: HashSet<&Kernel> = {
            let loaded = lock(&self.0.kernels);
            kernels.iter().copied().filter(|kernel| !loaded.contains_key(kernel)).collect()
        };
        let missing = Vec::from_iter(missing.into_iter().cloned());
        let texts = self.0.compiler.compile_to_ptx(&missing, self.info().arch).map_err(CudaError::from)?;
        let decode = |(kernel, ptx): (Kernel, String)| match raddle_sim::Kernel::parse(&ptx, kernel.entry) {
            Ok(decoded) => Ok((kernel, Arc::new(decoded))),
            Err(error) => Err(invalid!("cannot simulate {kernel}: {error}")),
        };
        let decoded: Vec<_> = missing.into_par_iter().zip(texts).map(decode).collect::<Result<_>>()?;
        let mut loaded = lock(&self.0.kernels);
        for (kernel, decoded) in decoded {
            loaded.entry(kernel).or_insert(decoded);
        }
        Ok(kernels.iter().map(|&kernel| loaded[kernel].clone()).collect())
    }

    pub(crate) fn run(&self, launch: &raddle_sim::Launch<'_>) -> Result<()> {
        let settings = lock(&self.0.settings).clone();
        let counted = launch.run(&settings)?;
        let mut totals = lock(&self.0.traffic);
        for line in counted {
            match totals
                .binary_search_by_key(&(&line.line, &line.through), |known| (&known.line, &known.through))
            {
                Ok(index) => totals[index].traffic += line.traffic,
                Err(index) => totals.insert(index, line),
            }
        }
        Ok(())
    }
}

impl PartialEq for Simulator {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}
