//! The chunked form's configurations and launches. `chunk.cuh` has the algorithm.

use raddle_core::{Arg, Config, GpuInfo, Plan, Result};

use super::{Placement, launch};
use crate::HALVES;
use crate::linear_attention::recurrence::{Recurrence, Stream};

/// A segment adds up the summaries of all before it, which has to stay short beside its own chunks.
const MOST_SEGMENTS: usize = 32;
/// From this many chunks on, the blocks of a head would drift apart, so they run as a cluster.
const PACED_FROM: usize = 32;

/// The sizes of the structs in `chunk.cuh` and `scan.cu`.
struct Sizes<'a> {
    r: &'a Recurrence,
    chunk: usize,
    warps: usize,
}

fn is_wide(gate: Option<Stream>) -> bool {
    gate.is_some_and(|gate| gate.width > 1)
}

impl Sizes<'_> {
    fn keys(&self) -> usize {
        self.r.key_size().next_multiple_of(32)
    }

    fn delta(&self) -> usize {
        self.r.erase_gates.is_some().into()
    }

    fn copies_keys(&self) -> usize {
        (is_wide(self.r.log_decays) || is_wide(self.r.erase_gates)).into()
    }

    fn record(&self) -> usize {
        let blocks = self.chunk / 16;
        (1 + self.delta()) * blocks * (blocks + 1) / 2 * 512 + 4 * (4 * self.chunk + self.keys())
    }

    fn stage(&self) -> usize {
        let tile = |width: usize| 2 * self.chunk * (width + 8);
        (2 + self.delta() * self.copies_keys()) * tile(self.keys()) + tile(16 * self.warps) + self.record()
    }

    fn summary(&self, is_early: bool) -> usize {
        self.keys() * (16 * self.warps * if is_early { 2 } else { 4 } + 4)
    }

    /// Whether `prepare` can make the summaries of segments that are one chunk each.
    fn summarizes_early(&self, place: &Placement) -> bool {
        let is_plain =
            self.r.erase_gates.is_none() && self.r.write_gates.is_none() && !place.has_initial_states;
        let fits = self.keys() <= 64 && self.warps * 16 == self.chunk && self.blocks() == self.r.heads;
        is_plain && fits && self.copies_keys() == 1
    }

    /// The blocks of `scan` for each segment.
    fn blocks(&self) -> usize {
        self.r.heads * self.r.value_size().div_ceil(16 * self.warps)
    }
}

/// None unless tensor cores can take the call.
pub(super) fn configs(r: &Recurrence, place: &Placement, gpu: &GpuInfo) -> Vec<Config> {
    let whole_vectors = r.key_size().is_multiple_of(8) && r.value_size().is_multiple_of(8);
    if place.spans == 0 || !HALVES.contains(&r.dtype()) || !whole_vectors || r.value_log_decays.is_some() {
        return Vec::new();
    }
    let warps = r.value_size().div_ceil(16).next_power_of_two().min(4);
    // The state of larger keys leaves no registers for the results of 64 tokens.
    let chunks = [64, 32, 16].into_iter().skip((r.key_size() > 128).into());
    let fitting =
        chunks.map(|chunk| Sizes { r, chunk, warps }).find(|sizes| 2 * sizes.stage() <= gpu.shared_bytes);
    let Some(sizes) = fitting else { return Vec::new() };

    let config = |segments: usize| {
        // A third stage hides more of the loads, unless its room could hold a second block.
        let is_alone = place.spans * segments * sizes.blocks() <= gpu.sm_count;
        let stages = if is_alone && 3 * sizes.stage() <= gpu.shared_bytes { 3 } else { 2 };
        let parameters =
            [("chunk", sizes.chunk), ("warps", warps), ("stages", stages), ("segments", segments)];
        Config::new("chunked", &parameters)
    };
    // Segments cost a second pass over the keys and values. They pay if they make the scan three times as wide.
    let idle = gpu.sm_count / (place.spans * sizes.blocks());
    let segments = idle.min(r.batch * r.tokens / place.spans / sizes.chunk).min(MOST_SEGMENTS);
    let chunks = (r.batch * r.tokens).div_ceil(place.spans * sizes.chunk);
    let is_fine = sizes.summarizes_early(place) && chunks <= MOST_SEGMENTS.min(2 * idle);
    let segments = if is_fine { chunks } else { segments };
    let segmented = (segments >= 3 && r.erase_gates.is_none()).then(|| config(segments));
    segmented.into_iter().chain([config(1)]).collect()
}

pub(super) fn plan(
    r: &Recurrence,
    place: &Placement,
    config: &Config,
    gpu: &GpuInfo,
    plan: &mut Plan,
) -> Result<()> {
    let sizes = Sizes { r, chunk: config.get("chunk")?, warps: config.get("warps")? };
    let (chunk, stages, segments) = (sizes.chunk, config.get("stages")?, config.get("segments")?);
    // As `Call::first_piece` numbers them.
    let pieces = |size| {
        if place.is_packed { r.tokens / size + place.spans } else { r.batch * r.tokens.div_ceil(size) }
    };
    let segment_size = match segments {
        1 => r.tokens + 1,
        _ => (r.batch * r.tokens).div_ceil(place.spans * segments),
    };
    let segment_size = segment_size.next_multiple_of(chunk);
    let (records, blocks) = (pieces(chunk) * r.heads, pieces(segment_size) * sizes.blocks());

    let key_copies = sizes.copies_keys() * (2 + sizes.delta()) * 2 * chunk * sizes.keys();
    let value_copy = usize::from(is_wide(r.write_gates)) * 2 * chunk * r.value_size();
    let prepared = Arg::Struct(
        [sizes.record(), key_copies, value_copy].map(|bytes| plan.reserve(records * bytes)).into(),
    );
    let is_early = segments > 1 && segment_size == chunk && sizes.summarizes_early(place);
    let summaries = plan.reserve(if segments > 1 { blocks * sizes.summary(is_early) } else { 0 });
    let over_chunks = |source, entry, blocks, warps| {
        launch(r, place, source, entry, blocks, warps)
            .define("CHUNK", chunk)
            .define("SUMMARIZED_EARLY", is_early)
            .define("RECORD_BYTES", sizes.record())
            .args([prepared.clone()])
    };
    let slices = sizes.blocks() / r.heads;
    let paced_from = if gpu.hopper && (2..=4).contains(&slices) { PACED_FROM } else { 0 };
    let scan = |summarizes: bool| {
        over_chunks(source!("scan.cu"), "scan", blocks, sizes.warps)
            .define("SUMMARIZES", summarizes)
            .define("STAGES", stages)
            .define("PACED_FROM", paced_from)
            .cluster(if (1..=segment_size.min(r.tokens).div_ceil(chunk)).contains(&paced_from) {
                slices
            } else {
                1
            })
            .define("STAGE_BYTES", sizes.stage())
            .shared(stages * sizes.stage())
            .args([summaries.clone(), Arg::Int(segment_size)])
    };
    let prepare = over_chunks(source!("prepare.cu"), "prepare", records, chunk / 16);
    plan.launches.push(prepare.args([summaries.clone()]));
    plan.launches.extend((segments > 1 && !is_early).then(|| scan(true)));
    plan.launches.push(scan(false));
    Ok(())
}
