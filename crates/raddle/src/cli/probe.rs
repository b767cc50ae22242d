//! `raddle gpu probe`

use anyhow::Result;
use clap::Args;
use raddle_core::Device;
use raddle_lab::{CardProfile, MemoryLevel, OPERATORS, Ranked, TensorRate};
use serde::Serialize;

use super::terminal::say;

#[derive(Args)]
pub struct Arguments {
    /// Also time the operators, and rank their calls by how much slower they are than predicted
    #[arg(long)]
    rank: bool,
}

#[derive(Serialize)]
pub struct Probed {
    profile: CardProfile,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    ranking: Vec<Ranked>,
}

impl Arguments {
    pub fn measure(&self, device: &Device) -> Result<Probed> {
        let profile = CardProfile::measure(device)?;
        let ranking = if self.rank { raddle_lab::rank(OPERATORS, device, &profile)? } else { Vec::new() };
        Ok(Probed { profile, ranking })
    }
}

impl Probed {
    pub fn print(&self) -> Result<()> {
        let profile = &self.profile;
        for MemoryLevel { name, latency_seconds, bytes_per_second } in &profile.levels {
            say!("        {name:20} {:7.0} ns {:9.0} GB/s", latency_seconds * 1e9, bytes_per_second / 1e9)?;
        }
        say!("        {:31} {:9.0} GB/s", "l2 to one SM", profile.sm_bytes_per_second / 1e9)?;
        for TensorRate { dtype, operations_per_second } in &profile.tensor_rates {
            say!(
                "        {:31} {:9.0} TOP/s",
                format!("tensor cores, {dtype}"),
                operations_per_second / 1e12
            )?;
        }
        let launches = [
            ("launch", Some(profile.launch_seconds)),
            ("dependent launch", profile.dependent_launch_seconds),
        ];
        for (name, seconds) in launches.into_iter().filter_map(|(name, seconds)| Some((name, seconds?))) {
            say!("        {name:20} {:7.0} ns", seconds * 1e9)?;
        }
        self.print_ranking()
    }

    fn print_ranking(&self) -> Result<()> {
        /// With fewer to learn from, a prediction is little more than arithmetic.
        const KNOWN_SHAPES: usize = 5;
        if self.ranking.is_empty() {
            return Ok(());
        }
        say!("\n{:62} {:>10} {:>10} {:>6}", "", "µs", "predicted", "ratio")?;
        for Ranked { operator, case, seconds, predicted_seconds, .. } in &self.ranking {
            let (measured, predicted) = (seconds * 1e6, predicted_seconds * 1e6);
            say!("{operator:25} {case:36} {measured:10.1} {predicted:10.1} {:6.2}", measured / predicted)?;
        }
        let is_known = |call: &&Ranked| {
            self.ranking.iter().filter(|other| other.operator == call.operator).count() > KNOWN_SHAPES
        };
        let (known, strange): (Vec<_>, Vec<_>) = self.ranking.iter().partition(is_known);
        for (calls, others) in [(known, "at least"), (strange, "fewer than")] {
            if let Some(sum) = calls.iter().map(|call| call.error()).reduce(|a, b| a + b) {
                let (count, error) = (calls.len(), 100.0 * sum / calls.len() as f64);
                say!(
                    "{count} calls whose operator has {others} {KNOWN_SHAPES} other shapes are predicted to {error:.1}% on average."
                )?;
            }
        }
        Ok(say!("")?)
    }
}
