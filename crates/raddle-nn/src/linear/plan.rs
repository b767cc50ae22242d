//! The GPU launches of a product: `stream.cu` for a few rows, and `hopper.cu` or the portable `tiled.cu` for any number.

use raddle_core::{Arg, Config, DType, GpuInfo, Launch, Plan, Result, Source, invalid};

use super::hopper::Hopper;
use super::stream::Stream;
use super::tiled::Tiled;
use super::{Epilogue, HALF_BYTES, Matrices, Problem, hopper_rule, packed};
use crate::HALVES;
use crate::quant::gpu::PACKED;
use crate::rms_norm::{self, ROW_NORM, RmsNorm};

pub(super) const HEADERS: &[Source] = &[
    source!("product.cuh"),
    super::TILED_LOOP,
    source!("hopper_exchange.cuh"),
    source!("hopper_finish.cuh"),
    source!("hopper_stage.cuh"),
    source!("hopper_tiles.cuh"),
    Source { name: "strips.cuh", text: include_str!("packed/strips.cuh") },
    PACKED,
    ROW_NORM,
];

pub(super) fn configs(p: &Problem, gpu: &GpuInfo) -> Vec<Config> {
    let cache = if let Epilogue::Heads(heads) = p.epilogue { heads.cache } else { p.weight };
    if !HALVES.contains(&p.weight) || cache != p.weight || ![p.weight, DType::F32].contains(&p.input) {
        return Vec::new();
    }
    if p.is_packed() {
        return packed::configs(p, gpu);
    }
    let tilings = Tiled::choices(p, gpu).into_iter().map(Tiled::config);
    let streams = [512, 256].into_iter().filter_map(|chunk| Stream::fitted(8, chunk, p, gpu));
    let streams = streams.filter(|_| p.batch() == 1).map(Stream::config);
    let hoppers = if takes_hopper(p, gpu) { hopper_rule::choices(p, gpu) } else { Vec::new() };
    let hoppers = hoppers.into_iter().map(Hopper::config);
    // Every block of a stream normalizes all rows, one after another.
    match p.rows <= 4 && p.factors.iter().all(Matrices::is_plain) {
        true => streams.chain(hoppers).chain(tilings).collect(),
        false => hoppers.chain(streams).chain(tilings).collect(),
    }
}

/// A copy that aligns the factors is worth it for a large product, or where the portable kernels need one too.
fn takes_hopper(p: &Problem, gpu: &GpuInfo) -> bool {
    let copy_pays = p.rows.min(p.n) > 128 || !p.factors.iter().all(Matrices::is_plain);
    let in_place = p.factors.iter().all(|factor| factor.transposed().is_some());
    gpu.hopper
        && match p.epilogue {
            Epilogue::Plain { .. } => in_place || copy_pays,
            _ => p.k.is_multiple_of(8),
        }
}

/// Calls that differ only in their 16-bit type, a bias or a few rows are offered the same configurations.
pub(crate) fn bucket(p: &Problem) -> String {
    let epilogue = match p.epilogue {
        Epilogue::Plain { residual: false } => "plain".into(),
        Epilogue::Plain { residual: true } => "residual".into(),
        Epilogue::Gated => "gated".into(),
        Epilogue::Heads(heads) => format!("heads of {}", heads.head_size),
    };
    let mut bucket = format!("{}x{}x{} {epilogue}", p.bucket_rows(), p.weight_rows(), p.k);
    let layout = |factor: &Matrices, name| {
        let how = factor
            .transposed()
            .map_or("scattered", |transposed| if transposed { "transposed" } else { "padded" });
        (!factor.is_plain()).then(|| format!("{how} {name}"))
    };
    let notes = [
        (p.batch() > 1).then(|| format!("batch {}", p.batch())),
        (p.norm.is_some() || p.input != p.weight).then(|| "prepared x".into()),
        (p.op.output == DType::F32).then(|| "to f32".into()),
        layout(&p.factors[0], "x"),
        layout(&p.factors[1], "weights"),
        p.is_packed().then(|| packed::bucket_note(p)),
    ];
    for note in notes.into_iter().flatten() {
        bucket += &format!(", {note}");
    }
    bucket
}

pub(super) fn plan(p: &Problem, config: &Config, gpu: &GpuInfo) -> Result<Plan> {
    if p.is_packed() {
        return packed::plan(p, config, gpu);
    }
    let mut plan = Plan::default();
    append(p, config, gpu, &mut plan).map(|()| plan)
}

/// Adds the launches of a product with plain weights.
pub(super) fn append(p: &Problem, config: &Config, gpu: &GpuInfo, plan: &mut Plan) -> Result<()> {
    let p = &prepare(p, config.variant, plan);
    let stretches = match config.variant {
        "stream" => 1,
        "tiled" => config.get("splits")?,
        _ => config.get("stretches")?,
    };
    with_sequel(p, stretches, plan, |scratch| match config.variant {
        "stream" => Ok(vec![complete(Stream::from_config(config)?.launch(p, gpu), p, scratch, 1)]),
        "tiled" => Ok(vec![complete(Tiled::from_config(config)?.launch(p), p, scratch, stretches)]),
        _ => {
            let (hopper, p) = (Hopper::from_config(config)?, &p.in_stretches(stretches, scratch[1].clone()));
            let memory = hopper.memory(p, gpu).ok_or_else(|| invalid!("`{config}` does not fit"))?;
            Ok(vec![read_late(complete(hopper.launch(p, memory, gpu), p, scratch, hopper.splits))])
        }
    })
}

/// Adds the launches that `product` makes with the scratch memory that it is given, and then those that finish its sums.
pub(super) fn with_sequel(
    p: &Problem,
    stretches: usize,
    plan: &mut Plan,
    product: impl FnOnce([Arg; 2]) -> Result<Vec<Launch>>,
) -> Result<()> {
    let heads = if let Epilogue::Heads(heads) = p.epilogue { Some(heads) } else { None };
    let head_norms = heads.filter(|heads| heads.normalized);
    let sums_bytes = p.rows * p.pairs() * size_of::<[f32; 2]>();
    let unfinished = plan.reserve(if head_norms.is_some() { sums_bytes } else { 0 });
    let scratch = [unfinished, plan.reserve(if stretches > 1 { stretches * sums_bytes } else { 0 })];
    let complete = |launch, p: &Problem, splits| complete(launch, p, scratch.clone(), splits);

    plan.launches.extend(product(scratch.clone())?);
    if stretches > 1 {
        let join = Launch::new(source!("join.cu"), "join_splits", [p.rows, p.pairs().div_ceil(256), 1], 256);
        plan.launches.push(complete(join, p, stretches));
    }
    if let Some(heads) = head_norms {
        const WARPS: usize = 4;
        let grid = [p.rows, (p.weight_rows() / heads.head_size).div_ceil(WARPS), 1];
        plan.launches.push(complete(
            Launch::new(source!("head_norm.cu"), "head_norm", grid, 32 * WARPS),
            p,
            1,
        ));
    }
    Ok(())
}

/// Adds the launches that bring the factors into the form that `variant` reads, and gives what is left to do.
fn prepare(p: &Problem, variant: &str, plan: &mut Plan) -> Problem {
    let mut p = p.clone();
    // Every block of a row of tiles would repeat the norm, so it gets a launch of its own.
    if variant != "stream" && (p.norm.is_some() || p.input != p.weight) {
        let op = RmsNorm { eps: p.op.norm_eps, output: p.weight };
        let weight = p.norm.unwrap_or(p.weight);
        let norm = rms_norm::Problem { op, input: p.input, weight, rows: p.rows, width: p.k };
        let prepared = plan.reserve(p.rows * p.k * HALF_BYTES);
        plan.launches
            .push(norm.launch(128, [Arg::Operand("x"), Arg::Early("norm_weight"), prepared.clone()]));
        (p.factors[0].base, p.input, p.norm) = (prepared, p.weight, None);
    }
    let on_hopper = variant == "hopper";
    for factor in &mut p.factors {
        let usable = if on_hopper { factor.transposed().is_some() } else { factor.is_plain() };
        if !usable {
            *factor = factor.packed(on_hopper, plan);
        }
    }
    p
}

/// For a kernel that reads nothing before its wait, and so may overlap even one that writes its weights.
pub(super) fn read_late(mut launch: Launch) -> Launch {
    launch.args.iter_mut().for_each(|arg| for_each_operand(arg, &|name, arg| *arg = Arg::Operand(name)));
    launch
}

/// Calls `visit` with the name of each operand that `arg` points at, and that pointer.
pub(super) fn for_each_operand(arg: &mut Arg, visit: &impl Fn(&'static str, &mut Arg)) {
    match arg {
        Arg::Early(name) | Arg::Operand(name) => visit(name, arg),
        Arg::TensorMap(map) => for_each_operand(&mut map.base, visit),
        Arg::Struct(fields) => fields.iter_mut().for_each(|field| for_each_operand(field, visit)),
        _ => {}
    }
}

/// Gives a launch the defines and the argument that `product.cuh` needs.
pub(super) fn complete(launch: Launch, p: &Problem, scratch: [Arg; 2], splits: usize) -> Launch {
    let (kind, heads) = match p.epilogue {
        Epilogue::Plain { .. } => ("PLAIN", None),
        Epilogue::Gated => ("GATED", None),
        Epilogue::Heads(heads) => ("HEADS", Some(heads)),
    };
    launch
        .headers(HEADERS)
        .define("INPUT", p.input)
        .define("WEIGHT", p.weight)
        .define("NORM_WEIGHT", p.norm.unwrap_or(p.weight))
        .define("OUTPUT", p.op.output)
        .define("KIND", kind)
        .define("HEAD_NORMS", heads.is_some_and(|heads| heads.normalized))
        .define("HEAD_SIZE", heads.map_or(2, |heads| heads.head_size))
        .define("KV_HEADS", heads.map_or(1, |heads| heads.kv_heads))
        .define("PAGE_SIZE", heads.map_or(1, |heads| heads.page_size))
        .dependent()
        .args([arguments(p, scratch, heads.map_or(0, |heads| heads.slots()), splits)])
}

/// The `Product` of `product.cuh`.
fn arguments(p: &Problem, scratch: [Arg; 2], slots: usize, splits: usize) -> Arg {
    let [x, weights] = &p.factors;
    let parameters = [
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
    let others = ["residual", "frequencies", "positions", "slots", "key_pages", "value_pages"];
    let mut fields = vec![x.base.clone(), Arg::Early("norm_weight"), weights.base.clone()];
    fields.extend(parameters.map(Arg::Early));
    fields.extend(others.map(Arg::Operand));
    fields.push(p.out.clone());
    fields.extend(scratch);
    fields.extend([Arg::Fault, Arg::Long(x.step()), Arg::Long(weights.step())]);
    fields.extend([p.rows, p.k, p.n, p.pairs(), slots, splits].map(Arg::Int));
    fields.extend([p.op.norm_eps, p.op.rope_scale].map(Arg::Float));
    Arg::Struct(fields)
}
