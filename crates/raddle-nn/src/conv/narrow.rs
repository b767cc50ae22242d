//! The launch of `narrow.cu`.

use raddle_core::{Config, GpuInfo, Launch, Result};

use super::Problem;

pub(super) const VARIANT: &str = "narrow";
/// A warp makes a square of this many pixels a side.
const SIDE: usize = 8;

fn shared_bytes(p: &Problem, warps: usize) -> usize {
    let side = |axis: usize| (SIDE - 1) * p.op.stride[axis] + (p.kernel[axis] - 1) * p.op.dilation[axis] + 1;
    let weights = p.filters.next_multiple_of(32) * (p.kernel[0] * p.kernel[1]).next_multiple_of(4);
    let patches = side(0).saturating_mul(side(1)).saturating_mul(warps);
    weights.saturating_add(patches).saturating_mul(4 * p.x.dtype().size())
}

/// None unless all weights fit in shared memory beside the patches of some warps.
pub(super) fn config(p: &Problem, gpu: &GpuInfo) -> Option<Config> {
    let warps = (4..=12).rev().find(|&warps| shared_bytes(p, warps) <= gpu.shared_bytes)?;
    (p.channels <= 4 && p.op.groups == 1).then(|| Config::new(VARIANT, &[("warps", warps)]))
}

pub(super) fn launch(p: &Problem, config: &Config, gpu: &GpuInfo) -> Result<Launch> {
    let (warps, out) = (config.get("warps")?, p.out.shape());
    let blocks = (out[0] * out[1].div_ceil(SIDE) * out[2].div_ceil(SIDE)).div_ceil(warps).min(gpu.sm_count);
    Ok((p.launch(source!("narrow.cu"), "conv_narrow", blocks, 32 * warps).shared(shared_bytes(p, warps)))
        .define("CHANNELS", p.channels)
        .define("WHOLE_FILTERS", p.filters.is_multiple_of(8))
        .define("KERNEL_HEIGHT", p.kernel[0])
        .define("KERNEL_WIDTH", p.kernel[1])
        .define("STRIDE_DOWN", p.op.stride[0])
        .define("STRIDE_ACROSS", p.op.stride[1])
        .define("DILATION_DOWN", p.op.dilation[0])
        .define("DILATION_ACROSS", p.op.dilation[1]))
}
