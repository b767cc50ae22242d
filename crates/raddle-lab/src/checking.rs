//! Runs an operator's checks on a device.

use raddle_core::check::{Case, Checker, Purpose, Verdict};
use raddle_core::{Config, Device, Registered, Result};
use rayon::prelude::*;
use serde::Serialize;

/// The result of one case in one configuration.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// The operator's name.
    pub operator: &'static str,
    /// The case's name.
    pub case: String,
    /// The GPU kernel's configuration.
    pub config: Option<String>,
    /// What came of it.
    #[serde(flatten)]
    pub outcome: Outcome,
}

/// What came of a check.
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "outcome", rename_all = "lowercase")]
pub enum Outcome {
    /// The result agreed with the reference.
    Passed {
        /// The largest error, as a share of the tolerance.
        error_share: f64,
    },
    /// It did not.
    Failed {
        /// What disagreed, and where.
        reason: String,
    },
    /// The case has types or sizes that only the CPU takes.
    Skipped,
}

/// Checks every case of `operator` that is not for timing, in every configuration that `device` offers.
pub fn check(operator: &Registered, device: &Device, seed: u64) -> Result<Vec<Report>> {
    let mut cases = (operator.cases)()?;
    cases.retain(|case| case.purpose != Purpose::Benchmark);
    compile_together(&cases, device)?;
    let checkers = cases.par_iter().map(|case| Checker::new(case, seed)).collect::<Result<Vec<_>>>()?;

    let mut reports = Vec::new();
    for (case, checker) in cases.iter().zip(checkers) {
        let mut report = |config: Option<&Config>, outcome| {
            let config = config.map(Config::to_string);
            reports.push(Report {
                operator: operator.signature.name,
                case: case.name.clone(),
                config,
                outcome,
            });
        };
        let configs: Vec<Option<Config>> = match device.gpu_info() {
            Some(gpu) => case.call.configs(gpu).into_iter().map(Some).collect(),
            None => vec![None],
        };
        if configs.is_empty() {
            report(None, Outcome::Skipped);
        }
        for config in configs {
            let outcome = match checker.check(device, config.as_ref())? {
                Verdict::Passed { error_share } => Outcome::Passed { error_share },
                Verdict::Failed(reason) => Outcome::Failed { reason },
            };
            report(config.as_ref(), outcome);
        }
    }
    Ok(reports)
}

/// Compiles on all cores what the checks would otherwise compile one kernel at a time.
fn compile_together(cases: &[Case], device: &Device) -> Result<()> {
    let Device::Cuda(gpu) = device else { return Ok(()) };
    let mut launches = Vec::new();
    for case in cases {
        for config in case.call.configs(gpu.info()) {
            launches.extend(case.call.plan(Some(&config), gpu.info())?.launches);
        }
    }
    gpu.functions(&launches.iter().map(|launch| &launch.kernel).collect::<Vec<_>>())?;
    Ok(())
}
