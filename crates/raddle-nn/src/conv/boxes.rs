//! The tiles and the launch of `hopper.cu`.

use raddle_core::{Arg, Config, GpuInfo, Launch, Result, TensorMap};

use super::Problem;

pub(super) const VARIANT: &str = "boxes";
const SLICE: usize = 64;
/// Pixels and filters.
const TILES: [[usize; 2]; 6] = [[256, 128], [256, 64], [128, 128], [128, 64], [64, 64], [64, 32]];

/// The box of `pixels` that covers the result in the fewest tiles, and their counts, each across, down and by image.
fn covering(p: &Problem, pixels: usize) -> ([usize; 3], [usize; 3]) {
    let (shape, bits) = (p.out.shape(), pixels.ilog2());
    let sides = (0..=bits).flat_map(|x| (0..=bits - x).map(move |y| [1 << x, 1 << y, pixels >> x >> y]));
    let counted =
        sides.map(|sides: [usize; 3]| (sides, [0, 1, 2].map(|axis| shape[2 - axis].div_ceil(sides[axis]))));
    // The windows of a square overlap most, which L2 then sees at one time.
    let best = counted
        .min_by_key(|&([x, y, images], counts)| (counts.iter().product::<usize>(), images, y.abs_diff(x)));
    best.expect("a tile has a box")
}

/// None unless a tensor map can describe `x`, split by the strides.
pub(super) fn configs(p: &Problem, gpu: &GpuInfo) -> Vec<Config> {
    let (sides, strides) = (&p.x.shape()[1..3], p.x.strides());
    let divides = (0..2).all(|axis| sides[axis].is_multiple_of(p.op.stride[axis]) && p.op.stride[axis] <= 4);
    let is_whole = p.channels.is_multiple_of(16) && p.filters.is_multiple_of(8) && strides[2] < 1 << 28;
    if !(gpu.hopper && p.has_vectors() && divides && is_whole && p.op.groups == 1 && !p.op.channels_first) {
        return Vec::new();
    }
    // Clocks: tensor cores make 32 results of a slice in one, and an SM gets 56 bytes from L2 in one.
    let time = |&[m, n]: &[usize; 2]| {
        let tiles = covering(p, m).1.iter().product::<usize>() * p.filters.div_ceil(n);
        let slice = (m * n / 32).max((m + n) * SLICE * 2 / 56);
        tiles.div_ceil(gpu.sm_count) * (p.depth().div_ceil(SLICE) * slice + m * n / 16 + 500)
    };
    let mut tiles = TILES;
    tiles.sort_by_key(time);
    tiles[..3].iter().map(|&[m, n]| Config::new(VARIANT, &[("m", m), ("n", n)])).collect()
}

pub(super) fn launch(p: &Problem, config: &Config, gpu: &GpuInfo) -> Result<Launch> {
    /// Small tiles leave room for the next kernel's block beside their own.
    const MOST_STAGES: usize = 8;
    const BARRIER_BYTES: usize = 1024;
    let (m, n, dtype) = (config.get("m")?, config.get("n")?, p.x.dtype());
    let (([x, y, images], counts), of_filters) = (covering(p, m), p.filters.div_ceil(n));
    let (shape, strides, [down, across]) = (p.x.shape(), p.x.strides(), p.op.stride);
    let panel = 1 << p.channels.trailing_zeros().min(SLICE.ilog2());
    let maps = [
        TensorMap::new(Arg::Operand("x"), dtype, (across - 1) * strides[2] + p.channels, panel)
            .by(shape[2] / across, across * strides[2], x)
            .by(down, strides[1], 1)
            .by(shape[1] / down, down * strides[1], y)
            .by(shape[0], strides[0], images),
        TensorMap::new(Arg::Operand("weight"), dtype, p.depth(), SLICE).by(p.filters, p.depth(), n),
    ];
    let tiles = of_filters * counts.iter().product::<usize>();
    let boxes = [x.ilog2() as usize, y.ilog2() as usize, of_filters, counts[0], counts[1], tiles];
    let stage_bytes = (m + n) * SLICE * dtype.size();
    let stages = ((gpu.shared_bytes - BARRIER_BYTES) / stage_bytes).min(MOST_STAGES);
    let threads = if m > 64 { 384 } else { 256 };
    Ok((p.launch(source!("hopper.cu"), "conv_hopper", tiles.min(gpu.sm_count), threads))
        .shared(stages * stage_bytes + BARRIER_BYTES)
        .define("TILE_M", m)
        .define("TILE_N", n)
        .define("TAP_CHANNELS", panel)
        .define("STAGES", stages)
        .define("STRIDE_DOWN", down)
        .define("STRIDE_ACROSS", across)
        .args([Arg::Struct(maps.map(Arg::from).into()), Arg::Struct(boxes.map(Arg::Int).into())]))
}
