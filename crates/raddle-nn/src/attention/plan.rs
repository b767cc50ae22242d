//! The GPU launches of attention: `decode.cu` for one query a sequence, and `prefill.cu` otherwise.

use std::f32::consts::LOG2_E;

use raddle_core::{Arg, Config, GpuInfo, Launch, Plan, Result, Source};

use super::Problem;
use crate::HALVES;

const HEADERS: &[Source] = &[source!("attention.cuh")];
/// The tokens of a slice, the queries of a warp, and the heads of a decoding block.
const FRAGMENT: usize = 16;

pub(super) fn configs(p: &Problem, gpu: &GpuInfo) -> Vec<Config> {
    let whole_fragments = p.head_size.is_multiple_of(FRAGMENT) && p.page_size.is_multiple_of(FRAGMENT);
    if !HALVES.contains(&p.dtype) || p.cache != p.dtype || !whole_fragments || p.head_size > 256 {
        return Vec::new();
    }
    let configs: Vec<Config> = if p.decoding {
        [8, 4, 2].map(|warps| Config::new("decode", &[("warps", warps)])).into()
    } else {
        // Larger heads leave fewer registers for scores.
        let tokens = if p.head_size > 128 { 32 } else { 64 };
        [4, 8].map(|warps| Config::new("prefill", &[("warps", warps), ("tokens", tokens)])).into()
    };
    configs
        .into_iter()
        .filter(|config| shared_bytes(p, config).is_ok_and(|bytes| bytes <= gpu.shared_bytes))
        .collect()
}

fn shared_bytes(p: &Problem, config: &Config) -> Result<usize> {
    let warps = config.get("warps")?;
    let rows = if p.decoding {
        FRAGMENT + warps * 4 * FRAGMENT
    } else {
        warps * FRAGMENT + 4 * config.get("tokens")?
    };
    let pitch = if p.head_size.is_multiple_of(64) { p.head_size } else { p.head_size + 8 };
    Ok(rows * pitch * p.dtype.size())
}

pub(super) fn plan(p: &Problem, config: &Config, gpu: &GpuInfo) -> Result<Plan> {
    let (warps, shared) = (config.get("warps")?, shared_bytes(p, config)?);
    let launch = |source, entry, grid| {
        Launch::new(source, entry, grid, 32 * warps)
            .headers(HEADERS)
            .define("ELEMENT", p.dtype)
            .define("HEAD_SIZE", p.head_size)
            .define("PAGE_SIZE", p.page_size)
            .dependent()
    };
    if !p.decoding {
        // Each sequence, and the padding, may end in a tile that is not full.
        let tiles = p.rows.div_ceil(warps * FRAGMENT) + p.sequences;
        let launch = launch(source!("prefill.cu"), "attention_prefill", [tiles * p.heads, 1, 1]);
        return Ok(launch.define("TOKENS", config.get("tokens")?).shared(shared).args([arguments(p)]).into());
    }

    let head_tiles = p.kv_heads * p.group().div_ceil(FRAGMENT);
    let to_fill_the_card = gpu.sm_count / (p.sequences * head_tiles);
    let splits = to_fill_the_card.clamp(1, p.window.div_ceil(warps * FRAGMENT));
    let mut plan = Plan::default();
    let partials = plan.reserve(p.rows * p.heads * splits * (p.head_size + 4) * size_of::<f32>());
    let decode = |entry, grid| launch(source!("decode.cu"), entry, grid);
    plan.launches = vec![
        decode("attention_decode", [p.sequences, head_tiles, splits])
            .shared(shared)
            .args([arguments(p), partials.clone()]),
        decode("attention_merge", [p.rows * p.heads, 1, 1]).args([
            partials,
            Arg::Operand("out"),
            Arg::Int(splits),
        ]),
    ];
    Ok(plan)
}

/// The `Attention` of `attention.cuh`.
fn arguments(p: &Problem) -> Arg {
    let mut fields: Vec<Arg> = ["queries", "key_pages", "value_pages"].map(Arg::Operand).into();
    fields.extend(["page_table", "lengths"].map(Arg::Early));
    fields.extend([Arg::Operand("query_offsets"), Arg::Operand("out"), Arg::Fault]);
    fields.extend([p.rows, p.sequences, p.heads, p.kv_heads, p.pages, p.table_width, p.window].map(Arg::Int));
    fields.push(Arg::Float(p.scale * LOG2_E));
    Arg::Struct(fields)
}
