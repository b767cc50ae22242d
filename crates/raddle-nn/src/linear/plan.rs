//! The GPU launches of a product: `stream.cu` for a few rows, and `tiled.cu` for any number.

use raddle_core::{Arg, Config, DType, GpuInfo, Launch, Plan, Result, Source};

use super::stream::Stream;
use super::tiled::Tiled;
use super::{Epilogue, HALF_BYTES, Problem};
use crate::HALVES;
use crate::rms_norm::{self, ROW_NORM, RmsNorm};

const HEADERS: &[Source] = &[source!("product.cuh"), ROW_NORM];

pub(super) fn configs(p: &Problem, gpu: &GpuInfo) -> Vec<Config> {
    let cache = if let Epilogue::Heads(heads) = p.epilogue { heads.cache } else { p.weight };
    if !HALVES.contains(&p.weight) || cache != p.weight || ![p.weight, DType::F32].contains(&p.input) {
        return Vec::new();
    }
    let streams = [512, 256].into_iter().filter_map(|chunk| Stream::fitted(8, chunk, p, gpu));
    let (streams, tilings) =
        (streams.map(Stream::config), Tiled::choices(p, gpu).into_iter().map(Tiled::config));
    // Every block of a stream normalizes all rows, one after another.
    if p.rows <= 4 { streams.chain(tilings).collect() } else { tilings.chain(streams).collect() }
}

pub(super) fn plan(p: &Problem, config: &Config, gpu: &GpuInfo) -> Result<Plan> {
    let mut plan = Plan::default();
    let (mut x, mut input, mut splits) = (Arg::Operand("x"), p.input, 1);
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
            let tiled = Tiled::from_config(config)?;
            splits = tiled.splits;
            tiled.launch(p)
        }
    };

    let heads = if let Epilogue::Heads(heads) = p.epilogue { Some(heads) } else { None };
    let head_norm = heads.filter(|heads| heads.normalized).map(|heads| {
        const WARPS: usize = 4;
        let grid = [p.rows, (p.weight_rows() / heads.head_size).div_ceil(WARPS), 1];
        Launch::new(source!("head_norm.cu"), "head_norm", grid, 32 * WARPS)
    });
    let head_norms = head_norm.is_some();
    let join = (splits > 1)
        .then(|| Launch::new(source!("join.cu"), "join_splits", [p.rows, p.pairs().div_ceil(256), 1], 256));
    let sums_bytes = p.rows * p.pairs() * size_of::<[f32; 2]>();
    let scratch = [usize::from(head_norms), if join.is_some() { splits } else { 0 }]
        .map(|copies| plan.reserve(copies * sums_bytes));
    let arguments = arguments(p, x, scratch, heads.map_or(0, |heads| heads.slots()), splits);
    let kind = match p.epilogue {
        Epilogue::Plain { .. } => "PLAIN",
        Epilogue::Gated => "GATED",
        Epilogue::Heads(_) => "HEADS",
    };
    plan.launches.extend([product].into_iter().chain(join).chain(head_norm).map(|launch| {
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
fn arguments(p: &Problem, x: Arg, scratch: [Arg; 2], slots: usize, splits: usize) -> Arg {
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
    fields.extend(scratch);
    fields.push(Arg::Fault);
    fields.extend([p.rows, p.k, p.n, p.pairs(), slots, splits].map(Arg::Int));
    fields.extend([p.op.norm_eps, p.op.rope_scale].map(Arg::Float));
    Arg::Struct(fields)
}
