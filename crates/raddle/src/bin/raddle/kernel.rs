//! `raddle kernel`

use anyhow::{Result, anyhow, ensure};
use clap::{Args, Subcommand};
use raddle_core::check::Purpose;
use raddle_core::{Access, Device, DeviceChoice, Registered};
use raddle_lab::{Ceilings, Outcome, PROBES, Report};
use raddle_nn::OPERATORS;
use serde_json::json;

use crate::terminal::{print_json, say};

#[derive(Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
    /// Print one JSON object
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Action {
    /// Show the operators and their operands
    List(Selection),
    /// Compare operators with their references, in every configuration
    Check {
        #[command(flatten)]
        selection: Selection,
        /// auto, cpu, cuda or cuda:N
        #[arg(long, default_value = "auto")]
        device: DeviceChoice,
        /// The seed of the random inputs
        #[arg(long, default_value_t = 0, value_name = "N")]
        seed: u64,
    },
    /// Time operators on the shapes of real models, beside their floors
    Bench {
        #[command(flatten)]
        selection: Selection,
        /// auto, cpu, cuda or cuda:N
        #[arg(long, default_value = "auto")]
        device: DeviceChoice,
    },
}

#[derive(Args)]
struct Selection {
    /// The operators to take; all by default
    operators: Vec<String>,
}

impl Selection {
    fn resolve(&self) -> Result<Vec<&'static Registered>> {
        let all = || OPERATORS.iter().chain(PROBES);
        if self.operators.is_empty() {
            return Ok(all().collect());
        }
        let find = |name: &String| {
            all().find(|known| known.signature.name.eq_ignore_ascii_case(name)).ok_or_else(|| {
                let names: Vec<_> = all().map(|known| known.signature.name).collect();
                anyhow!("there is no operator `{name}`; choose from {}", names.join(", "))
            })
        };
        self.operators.iter().map(find).collect()
    }
}

impl Arguments {
    pub fn run(self) -> Result<()> {
        match self.action {
            Action::List(selection) => list(&selection.resolve()?, self.json),
            Action::Check { selection, device, seed } => {
                check(&selection.resolve()?, &Device::open(device)?, seed, self.json)
            }
            Action::Bench { selection, device } => {
                bench(&selection.resolve()?, &Device::open(device)?, self.json)
            }
        }
    }
}

fn list(operators: &[&Registered], as_json: bool) -> Result<()> {
    let access = |access| match access {
        Access::In => "in",
        Access::InOut => "in-out",
        Access::Out => "out",
    };
    let signatures = operators.iter().map(|operator| operator.signature);
    if as_json {
        let entries = signatures.map(|signature| {
            let operands = signature.operands.iter().map(|operand| {
                let dtypes: Vec<_> = operand.dtypes.iter().map(ToString::to_string).collect();
                let (name, dims, optional) = (operand.name, operand.dims, operand.optional);
                json!({"name": name, "access": access(operand.access), "dtypes": dtypes, "dims": dims, "optional": optional})
            });
            let (name, summary, gpu_needs) = (signature.name, signature.summary, signature.gpu_needs);
            json!({"name": name, "summary": summary, "gpu_needs": gpu_needs, "operands": Vec::from_iter(operands)})
        });
        return print_json(&json!({"operators": Vec::from_iter(entries)}));
    }
    for signature in signatures {
        say!("{}: {}", signature.name, signature.summary)?;
        for operand in signature.operands {
            let optional = if operand.optional { ", optional" } else { "" };
            say!("  {:6} {:14} {operand}{optional}", access(operand.access), operand.name)?;
        }
        if let Some(needs) = signature.gpu_needs {
            say!("  A GPU needs {needs}.")?;
        }
    }
    Ok(())
}

fn check(operators: &[&Registered], device: &Device, seed: u64, as_json: bool) -> Result<()> {
    let mut all = Vec::new();
    for operator in operators {
        let reports = raddle_lab::check(operator, device, seed)?;
        if !as_json {
            summarize(operator.signature.name, &reports)?;
        }
        all.extend(reports);
    }
    if as_json {
        print_json(&json!({"device": device.name(), "checks": all}))?;
    }
    let failures = all.iter().filter(|report| matches!(report.outcome, Outcome::Failed { .. })).count();
    ensure!(failures == 0, "{failures} checks failed on {}", device.name());
    Ok(())
}

fn summarize(operator: &str, reports: &[Report]) -> Result<()> {
    let (mut passed, mut failed, mut skipped, mut worst) = (0, 0, 0, 0f64);
    for Report { case, config, outcome, .. } in reports {
        match outcome {
            Outcome::Passed { error_share } => (passed, worst) = (passed + 1, worst.max(*error_share)),
            Outcome::Skipped => skipped += 1,
            Outcome::Failed { reason } => {
                failed += 1;
                say!("FAILED {operator}, {case} ({}): {reason}", config.as_deref().unwrap_or("cpu"))?;
            }
        }
    }
    let skipped = if skipped > 0 { format!(", {skipped} for the CPU only") } else { String::new() };
    Ok(say!(
        "{operator:15} {passed:3} passed, {failed} failed{skipped}; errors up to {:.0}% of the tolerance",
        100.0 * worst
    )?)
}

fn bench(operators: &[&Registered], device: &Device, as_json: bool) -> Result<()> {
    let ceilings = Ceilings::measure(device)?;
    if !as_json {
        say!("{}: {ceilings}", device.name())?;
        say!("{:52} {:>12} {:>7} {:>8} {:>9}", "", "µs", "GB/s", "TFLOP/s", "of floor")?;
    }
    let mut rows = Vec::new();
    for operator in operators {
        for case in (operator.cases)()?.iter().filter(|case| case.purpose == Purpose::Benchmark) {
            let (name, cost) = (operator.signature.name, case.call.cost());
            let seconds = raddle_lab::time_case(case, None, device)?;
            let (time_us, share) = (seconds * 1e6, ceilings.floor(cost) / seconds);
            let (gb_per_s, tflop_per_s) = (cost.bytes / seconds / 1e9, cost.operations / seconds / 1e12);
            if !as_json {
                say!(
                    "{name:15} {:36} {time_us:12.1} {gb_per_s:7.0} {tflop_per_s:8.2} {:8.0}%",
                    case.name,
                    100.0 * share
                )?;
            }
            rows.push(json!({
                "operator": name, "case": case.name, "time_us": time_us,
                "gb_per_s": gb_per_s, "tflop_per_s": tflop_per_s, "floor_share": share,
            }));
        }
    }
    if as_json {
        print_json(&json!({"device": device.name(), "ceilings": ceilings, "cases": rows}))?;
    }
    Ok(())
}
