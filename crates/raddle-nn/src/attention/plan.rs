use super::Problem;
use raddle_core::{Config, GpuInfo, Plan, Result};
pub(super) fn configs(_: &Problem, _: &GpuInfo) -> Vec<Config> {
    Vec::new()
}
pub(super) fn plan(_: &Problem, _: &Config, _: &GpuInfo) -> Result<Plan> {
    Ok(Plan::default())
}
