//! The GPU launches of a product: `stream.cu` for a few rows, and `tiled.cu` for any number.

use raddle_core::{Arg, Config, DType, GpuInfo, Launch, Plan, Result, Source};

use super::{Epilogue, Problem};
use crate::HALVES;
use crate::rms_norm::{self, ROW_NORM, RmsNorm};

const HEADERS: &[Source] = &[source!("product.cuh"), ROW_NORM];
const HALF_BYTES: usize = 2;

/// The parameters of `stream.cu`.
#[derive(Clone, Copy)]
struct Stream {
    warps: usize,
    /// Columns in one stage of the ring.
    chunk: usize,
    stages: usize,
}

impl Stream {
    const MOST_ROWS: usize = 8;
    const TILE_PAIRS: usize = 8;

    /// The stream with the longest useful ring that fits, if it has at least three stages.
    ///
    /// The ring is also what keeps a second block off the SM. Blocks of a dependent launch start wherever
    /// there is room, and two on one SM would end late, which costs a tenth of a decode step.
    fn fitted(warps: usize, chunk: usize, p: &Problem, gpu: &GpuInfo) -> Option<Self> {
        const RING_COLUMNS: usize = 4096;
        const REDUCTION_BYTES: usize = 128;
        let mut streams = (3..=RING_COLUMNS / chunk).rev().map(|stages| Self { warps, chunk, stages });
        streams.find(|stream| {
            p.rows <= Self::MOST_ROWS && stream.shared_bytes(p) + REDUCTION_BYTES <= gpu.shared_bytes
        })
    }

    fn config(self) -> Config {
        Config::new("stream", &[("warps", self.warps), ("chunk", self.chunk), ("stages", self.stages)])
    }

    fn from_config(config: &Config) -> Result<Self> {
        Ok(Self { warps: config.get("warps")?, chunk: config.get("chunk")?, stages: config.get("stages")? })
    }

    fn shared_bytes(self, p: &Problem) -> usize {
        let ring = self.stages * 2 * Self::TILE_PAIRS * self.chunk * HALF_BYTES;
        let partial_sums = self.warps * Self::MOST_ROWS * Self::TILE_PAIRS * size_of::<[f32; 2]>();
        ring + partial_sums + p.rows * (p.k.next_multiple_of(self.chunk) + 8) * HALF_BYTES
    }

    fn launch(self, p: &Problem, gpu: &GpuInfo) -> Launch {
        // Blocks have nearly equal shares, so that they end together.
        let tiles = pairs(p).div_ceil(Self::TILE_PAIRS);
        let blocks = tiles.div_ceil(tiles.div_ceil(gpu.sm_count));
        Launch::new(source!("stream.cu"), "linear_stream", [blocks, 1, 1], 32 * self.warps)
            .define("CHUNK", self.chunk)
            .define("STAGES", self.stages)
            .define("NORMALIZED", p.normalized)
            .shared(self.shared_bytes(p))
    }
}

/// The parameters of `tiled.cu`.
#[derive(Clone, Copy)]
struct Tiled {
    m: usize,
    n: usize,
    stages: usize,
}

impl Tiled {
    fn config(self) -> Config {
        Config::new("tiled", &[("m", self.m), ("n", self.n), ("stages", self.stages)])
    }

    fn from_config(config: &Config) -> Result<Self> {
        Ok(Self { m: config.get("m")?, n: config.get("n")?, stages: config.get("stages")? })
    }

    fn shared_bytes(self) -> usize {
        const SLICE: usize = 64;
        let sums = self.m * (self.n + 8) * size_of::<f32>();
        sums.max(self.stages * (self.m + self.n) * SLICE * HALF_BYTES) + self.n * size_of::<u64>()
    }

    fn blocks(self, p: &Problem) -> usize {
        p.rows.div_ceil(self.m) * pairs(p).div_ceil(self.n / 2)
    }

    fn launch(self, p: &Problem) -> Launch {
        Launch::new(
            source!("tiled.cu"),
            "linear_tiled",
            [self.blocks(p), 1, 1],
            32 * (self.m / 64) * (self.n / 64),
        )
        .define("TILE_M", self.m)
        .define("TILE_N", self.n)
        .define("STAGES", self.stages)
        .shared(self.shared_bytes())
    }
}

fn pairs(p: &Problem) -> usize {
    p.weight_rows().div_ceil(2)
}

pub(super) fn configs(p: &Problem, gpu: &GpuInfo) -> Vec<Config> {
    let cache = if let Epilogue::Heads(heads) = p.epilogue { heads.cache } else { p.weight };
    if !HALVES.contains(&p.weight) || cache != p.weight || ![p.weight, DType::F32].contains(&p.input) {
        return Vec::new();
    }
    let streams = [512, 256].into_iter().filter_map(|chunk| Stream::fitted(8, chunk, p, gpu));
    // The large tile moves fewer bytes for each product, and wins once there are enough to fill the card.
    let mut tilings = [Tiled { m: 256, n: 128, stages: 3 }, Tiled { m: 128, n: 128, stages: 3 }];
    if p.rows <= 128 || 4 * tilings[0].blocks(p) < 3 * gpu.sm_count {
        tilings.reverse();
    }
    let tilings = tilings.into_iter().filter(|tiled| tiled.shared_bytes() <= gpu.shared_bytes);
    streams.map(Stream::config).chain(tilings.map(Tiled::config)).collect()
}

pub(super) fn plan(p: &Problem, config: &Config, gpu: &GpuInfo) -> Result<Plan> {
    let mut plan = Plan::default();
    let (mut x, mut input) = (Arg::Operand("x"), p.input);
    let product = match config.variant {
        "stream" => Stream::from_config(config)?.launch(p, gpu),
        _ => {
            // Every block of a row of tiles would repeat the norm, so it gets a launch of its own.
            if p.normalized || p.input != p.weight {
                let op = RmsNorm { eps: p.op.norm_eps, output: p.weight };
                let norm = rms_norm::Problem { op, input, weight: p.weight, rows: p.rows, width: p.k };
                let prepared = plan.reserve(p.rows * p.k * HALF_BYTES);
                plan.launches.push(norm.launch(128, [x, Arg::Early("norm_weight"), prepared.clone()]));
                (x, input) = (prepared, p.weight);
            }
            Tiled::from_config(config)?.launch(p)
        }
    };

    let heads = if let Epilogue::Heads(heads) = p.epilogue { Some(heads) } else { None };
    let head_norm = heads.filter(|heads| heads.normalized).map(|heads| {
        const WARPS: usize = 4;
        let grid = [p.rows, (p.weight_rows() / heads.head_size).div_ceil(WARPS), 1];
        Launch::new(source!("head_norm.cu"), "head_norm", grid, 32 * WARPS)
    });
    let head_norms = head_norm.is_some();
    let unfinished = plan.reserve(if head_norms { p.rows * p.weight_rows() * size_of::<f32>() } else { 0 });
    let arguments = arguments(p, x, unfinished, heads.map_or(0, |heads| heads.slots()));
    let kind = match p.epilogue {
        Epilogue::Plain { .. } => "PLAIN",
        Epilogue::Gated => "GATED",
        Epilogue::Heads(_) => "HEADS",
    };
    plan.launches.extend([product].into_iter().chain(head_norm).map(|launch| {
        launch
            .headers(HEADERS)
            .define("INPUT", input)
            .define("WEIGHT", p.weight)
            .define("OUTPUT", p.op.output)
            .define("ALIGNED", p.k.is_multiple_of(8))
            .define("KIND", kind)
            .define("HEAD_NORMS", head_norms)
            .define("HEAD_SIZE", heads.map_or(2, |heads| heads.head_size))
            .define("KV_HEADS", heads.map_or(1, |heads| heads.kv_heads))
            .define("PAGE_SIZE", heads.map_or(1, |heads| heads.page_size))
            .dependent()
            .args([arguments.clone()])
    }));
    Ok(plan)
}

/// The `Product` of `product.cuh`.
fn arguments(p: &Problem, x: Arg, unfinished: Arg, slots: usize) -> Arg {
    let parameters = [
        "norm_weight",
        "weight",
        "bias",
        "gate_weight",
        "gate_bias",
        "key_weight",
        "key_bias",
        "value_weight",
        "value_bias",
        "query_norm",
        "key_norm",
    ];
    let others = ["residual", "frequencies", "positions", "slots", "key_pages", "value_pages", "out"];
    let mut fields = vec![x];
    fields.extend(parameters.map(Arg::Early));
    fields.extend(others.map(Arg::Operand));
    fields.extend([unfinished, Arg::Fault]);
    fields.extend([p.rows, p.k, p.n, pairs(p), slots].map(Arg::Int));
    fields.extend([p.op.norm_eps, p.op.rope_scale].map(Arg::Float));
    Arg::Struct(fields)
}
