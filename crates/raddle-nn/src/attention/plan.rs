//! The GPU launches of attention: `decode.cu` for the decoding sequences, and `prefill.cu` for the chunks.

use std::f32::consts::LOG2_E;
use std::num::NonZeroUsize;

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
    // With several blocks for each SM, small ones overlap one's start with another's end.
    let decode_warps = if p.decoding * head_tiles(p) > gpu.sm_count { [4, 2, 8] } else { [8, 4, 2] };
    let decode = decode_warps.into_iter().filter(|&warps| decode_bytes(p, warps) <= gpu.shared_bytes);
    let prefill = [4, 8].into_iter().filter(|&warps| prefill_bytes(p, warps) <= gpu.shared_bytes);
    match (p.decoding, p.chunks()) {
        (_, 0) => decode.map(|warps| Config::new("decode", &[("decode_warps", warps)])).collect(),
        (0, _) => prefill.map(|warps| Config::new("prefill", &[("prefill_warps", warps)])).collect(),
        _ => decode
            .zip(prefill)
            .map(|(a, b)| Config::new("mixed", &[("decode_warps", a), ("prefill_warps", b)]))
            .collect(),
    }
}

/// The decoding blocks that one split of a sequence takes.
fn head_tiles(p: &Problem) -> usize {
    p.kv_heads * p.group().div_ceil(FRAGMENT)
}

/// Larger heads leave fewer registers for scores.
fn prefill_tokens(p: &Problem) -> usize {
    if p.head_size > 128 { 32 } else { 64 }
}

fn tile_bytes(p: &Problem, rows: usize) -> usize {
    rows * p.dtype.size() * if p.head_size.is_multiple_of(64) { p.head_size } else { p.head_size + 8 }
}

fn decode_bytes(p: &Problem, warps: usize) -> usize {
    tile_bytes(p, FRAGMENT + warps * 4 * FRAGMENT)
}

fn prefill_bytes(p: &Problem, warps: usize) -> usize {
    tile_bytes(p, warps * FRAGMENT + 4 * prefill_tokens(p))
}

pub(super) fn plan(p: &Problem, config: &Config, gpu: &GpuInfo) -> Result<Plan> {
    let launch = |source, entry, grid, warps: usize| {
        Launch::new(source, entry, grid, 32 * warps)
            .headers(HEADERS)
            .define("ELEMENT", p.dtype)
            .define("HEAD_SIZE", p.head_size)
            .define("PAGE_SIZE", p.page_size)
            .dependent()
            .args([arguments(p)])
    };
    let mut plan = Plan::default();
    if let Some(sequences) = NonZeroUsize::new(p.decoding) {
        let (warps, tiles) = (config.get("decode_warps")?, head_tiles(p));
        let alone = (gpu.sm_count / tiles).clamp(1, p.window.div_ceil(warps * FRAGMENT));
        let least = (alone / sequences).max(1);
        let most = alone.min(4 * least);
        let partials = plan.reserve(p.decoding * p.heads * most * (p.head_size + 4) * size_of::<f32>());
        let splits = [Arg::Struct(vec![partials, Arg::Int(least), Arg::Int(most)])];
        let decode = |entry, grid| launch(source!("decode.cu"), entry, grid, warps).args(splits.clone());
        plan.launches
            .push(decode("attention_decode", [p.decoding, tiles, most]).shared(decode_bytes(p, warps)));
        plan.launches.push(decode("attention_merge", [p.decoding * p.heads, 1, 1]));
    }
    if p.chunks() > 0 {
        let warps = config.get("prefill_warps")?;
        // Each chunk, and the padding, may end in a tile that is not full.
        let tiles = p.rows.div_ceil(warps * FRAGMENT) + p.chunks();
        let launch = launch(source!("prefill.cu"), "attention_prefill", [tiles * p.heads, 1, 1], warps);
        plan.launches.push(launch.define("TOKENS", prefill_tokens(p)).shared(prefill_bytes(p, warps)));
    }
    Ok(plan)
}

/// The `Attention` of `attention.cuh`.
fn arguments(p: &Problem) -> Arg {
    let mut fields: Vec<Arg> = ["queries", "key_pages", "value_pages"].map(Arg::Operand).into();
    fields.extend(["page_table", "table_starts", "lengths", "query_offsets"].map(Arg::Early));
    fields.extend([Arg::Operand("out"), Arg::Fault]);
    let sizes =
        [p.rows, p.decoding, p.chunks(), p.heads, p.kv_heads, p.pages, p.entries, p.longest, p.window];
    fields.extend(sizes.map(Arg::Int));
    fields.push(Arg::Float(p.scale * LOG2_E));
    Arg::Struct(fields)
}
