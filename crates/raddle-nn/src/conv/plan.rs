//! The configurations and launches of a convolution.

use std::ops::Range;

use raddle_core::{Arg, Config, GpuInfo, Launch, Result, Source, Spec};

use super::{Problem, boxes, narrow};
use crate::{HALVES, activation, linear};

const HEADERS: &[Source] = &[activation::HEADER, linear::TILED_LOOP, source!("convolution.cuh")];
/// The columns of a product's slice.
const SLICE: usize = 64;
const DEPTHWISE_THREADS: usize = 128;
/// Larger depthwise kernels would not fit a thread's registers.
const MOST_TAPS: usize = 64;

/// The rows of results that a thread of a depthwise convolution makes.
fn run(together: usize) -> usize {
    (16 / together).min(8)
}

impl Problem {
    /// Whether eight channels of a window are one aligned vector.
    pub(super) fn has_vectors(&self) -> bool {
        let strides = self.x.strides();
        self.channels.is_multiple_of(8)
            && strides[3] == 1
            && strides[..3].iter().all(|stride| stride.is_multiple_of(8))
    }

    /// A launch whose first parameter is the `Convolution`.
    pub(super) fn launch(
        &self,
        source: Source,
        entry: &'static str,
        blocks: usize,
        threads: usize,
    ) -> Launch {
        let strides = [Some(&self.x), Some(&self.out), self.gate.as_ref()]
            .map(|spec| spec.map_or(vec![0; 4], Spec::strides));
        let (op, (x, out)) = (self.op, (self.x.shape(), self.out.shape()));
        let sizes = [[x[0], op.groups], [self.channels, self.filters], [x[1], x[2]], [out[1], out[2]]];
        let window = [self.kernel, op.stride, op.padding.map(|[before, _]| before), op.dilation];
        let parameter = if entry == "depthwise" { Arg::Early } else { Arg::Operand };
        let fields = [Arg::Operand("x"), parameter("weight"), parameter("bias")]
            .into_iter()
            .chain(["gate", "out"].map(Arg::Operand))
            .chain(strides.concat().into_iter().map(Arg::Long))
            .chain([sizes, window].concat().concat().into_iter().map(Arg::Int));
        (Launch::new(source, entry, [blocks, 1, 1], threads).headers(HEADERS))
            .define("ELEMENT", self.x.dtype())
            .define("OUTPUT", op.output)
            .define("ACTIVATION", op.activation as usize)
            .define("CHANNELS_FIRST", op.channels_first)
            .dependent()
            .args([Arg::Struct(fields.collect())])
    }

    /// The channels that a thread of `depthwise.cu` takes together, where they come in runs of a multiple of `grain`.
    pub(super) fn together(&self, grain: usize, taps: usize) -> usize {
        /// The bytes of weights that it has registers for.
        const MOST_HELD: usize = 100;
        let lies_together = |spec: &Spec, count: usize| {
            spec.strides()[3] == 1 && spec.strides()[..3].iter().all(|stride| stride.is_multiple_of(count))
        };
        let fits = |&count: &usize| {
            let mut specs = [&self.x, &self.out].into_iter().chain(&self.gate);
            let is_aligned = grain.is_multiple_of(count) && specs.all(|spec| lies_together(spec, count));
            is_aligned && self.rows_overlap() && count * taps * self.x.dtype().size() <= MOST_HELD
        };
        [4, 2].into_iter().find(fits).unwrap_or(1)
    }

    fn rows_overlap(&self) -> bool {
        self.op.stride[0] == 1 && self.op.dilation[0] == 1
    }

    /// The blocks of `depthwise.cu` for some channels of one image, and their `Section`.
    pub(super) fn section(&self, channels: Range<usize>, together: usize) -> (usize, Arg) {
        let &[_, height, width, _] = self.out.shape() else { unreachable!("it has four axes") };
        let blocks =
            (height.div_ceil(run(together)) * width * channels.len() / together).div_ceil(DEPTHWISE_THREADS);
        (blocks, Arg::Struct([channels.start, channels.len(), blocks].map(Arg::Int).into()))
    }

    /// A launch of `depthwise.cu`, with `blocks` for each image.
    pub(super) fn depthwise(&self, entry: &'static str, blocks: usize, together: usize) -> Launch {
        let (source, blocks) = (source!("depthwise.cu"), self.out.shape()[0] * blocks);
        let is_mixer = entry != "depthwise";
        (self.launch(source, entry, blocks, DEPTHWISE_THREADS).define("RUN", run(together)))
            .define("MIXER", is_mixer)
            // The reads of a band over eight rows do not fit a third of the registers.
            .define("RESIDENT_BLOCKS", if is_mixer && together == 1 { 2 } else { 3 })
            .define("TOGETHER", together)
            .define("OFFSET", if self.x.bytes().max(self.out.bytes()) < 1 << 31 { "u32" } else { "u64" })
            .define("GATED", self.gate.is_some())
            .define("KERNEL_HEIGHT", self.kernel[0])
            .define("KERNEL_WIDTH", self.kernel[1])
            .define("ROWS_OVERLAP", self.rows_overlap())
    }

    fn tiles(&self, m: usize, n: usize) -> usize {
        self.op.groups * self.pixels().div_ceil(m) * self.filters.div_ceil(n)
    }
}

pub(super) fn configs(p: &Problem, gpu: &GpuInfo) -> Vec<Config> {
    if p.is_depthwise() && p.depth() <= MOST_TAPS {
        return vec![Config::new("depthwise", &[])];
    }
    if !HALVES.contains(&p.x.dtype()) || p.is_depthwise() {
        return vec![Config::new("plain", &[])];
    }
    let mut tilings =
        if p.has_vectors() { vec![(128, 128), (128, 64), (64, 64)] } else { vec![(128, 64), (128, 96)] };
    // The busiest SM's products and its copies, which for a slice take as long as products with 48 more columns.
    tilings.sort_by_key(|&(m, n)| p.tiles(m, n).div_ceil(gpu.sm_count) * (m * n + 48 * (m + n)));
    let tiled = tilings.into_iter().map(|(m, n)| Config::new("tiled", &[("m", m), ("n", n)]));
    boxes::configs(p, gpu).into_iter().chain(narrow::config(p, gpu)).chain(tiled).collect()
}

pub(super) fn launch(p: &Problem, config: &Config, gpu: &GpuInfo) -> Result<Launch> {
    match config.variant {
        "depthwise" => {
            let together = p.together(p.op.groups, p.depth());
            let (blocks, all) = p.section(0..p.op.groups, together);
            Ok(p.depthwise("depthwise", blocks, together).args([all]))
        }
        "plain" => Ok(p.launch(source!("plain.cu"), "conv_plain", p.tiles(64, 64), 256)),
        boxes::VARIANT => boxes::launch(p, config, gpu),
        narrow::VARIANT => narrow::launch(p, config, gpu),
        _ => Ok(tiled(p, config.get("m")?, config.get("n")?)),
    }
}

fn tiled(p: &Problem, m: usize, n: usize) -> Launch {
    // With four warps, the largest tile's sums and windows would not fit the registers.
    let (stages, threads) = if p.has_vectors() { (3, if n > 64 { 256 } else { 128 }) } else { (2, 128) };
    let shared = (stages * (m + n) * SLICE * p.x.dtype().size()).max(m * (n + 8) * p.op.output.size());
    (p.launch(source!("tiled.cu"), "conv_tiled", p.tiles(m, n), threads).shared(shared))
        .define("VECTORS", p.has_vectors())
        .define("WHOLE_WEIGHTS", p.depth().is_multiple_of(8))
        .define("EARLY_WEIGHTS", false)
        .define("TILE_M", m)
        .define("TILE_N", n)
        .define("SLICE", SLICE)
        .define("STAGES", stages)
        .define("WARPS_M", 2)
}
