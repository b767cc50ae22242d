//! The time of one call, as it would run inside a model.

use std::time::Duration;

use raddle_core::check::Case;
use raddle_core::{Arena, Config, Device, Program, Result};

/// The middle value, or the upper of the two in the middle. NaN if there are none.
pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(f64::NAN)
}

/// The median seconds of device time that `work` takes, after one run to warm up. Slow work gets fewer runs.
pub(crate) fn time(device: &Device, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    const BUDGET: Duration = Duration::from_secs(1);
    const MOST_RUNS: usize = 11;
    device.time(&mut work)?;
    let (mut runs, mut spent) = (Vec::new(), Duration::ZERO);
    while runs.len() < MOST_RUNS && spent < BUDGET {
        let run = device.time(&mut work)?;
        spent += run;
        runs.push(run.as_secs_f64());
    }
    Ok(median(runs))
}

/// The seconds of one call of `case`, in `config` or the best guess.
///
/// On a GPU, calls follow each other in a graph. They take turns among up to 64 copies of the inputs, which
/// together are four times the size of L2, so that the inputs come from memory.
pub fn time_case(case: &Case, config: Option<&Config>, device: &Device) -> Result<f64> {
    let (copies, calls) = match device.gpu_info() {
        Some(gpu) => {
            let bytes: usize = case.inputs.iter().map(|input| input.spec().bytes()).sum();
            let copies = (4 * gpu.l2_bytes).div_ceil(bytes).min(64);
            (copies, 16usize.next_multiple_of(copies))
        }
        None => (1, 1),
    };
    let inputs = device.load(&(0..copies as u64).flat_map(|seed| case.draw(seed)).collect::<Vec<_>>())?;
    let mut program = Program::default();
    for copy in inputs.chunks(case.inputs.len()).cycle().take(calls) {
        let values: Vec<_> = copy.iter().map(|input| program.bind(input)).collect();
        program.push(case.call.clone(), &values, config.cloned())?;
    }
    let executable = Arena::new(device).compile(&program)?;
    Ok(time(device, || executable.run())? / calls as f64)
}
