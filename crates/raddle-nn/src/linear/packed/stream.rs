//! The parameters and the launch of `packed_stream.cu`.

use raddle_core::{Arg, Config, GpuInfo, Launch, Plan, Result};

use super::{Decoding, Factors, Prepared, TILE_PAIRS, is_rearranged};
use crate::linear::{Epilogue, Problem};
use crate::quant::Rule;
use crate::quant::gpu::{Strips, UNIT_COLUMNS};

/// KiB of rings that keep a second block off the SM, and that let the next kernel's start beside it.
const LARGE_RING: usize = 140;
const SMALL_RING: usize = 70;
/// Up to here the kernel does the norm itself, where every block takes all rows, one after another.
const MOST_NORMALIZED_ROWS: usize = 4;

#[derive(Clone, Copy)]
pub(super) struct PackedStream {
    warps: usize,
    /// The tiles of a band, which share each load of `x`.
    tiles: usize,
    /// The units of a strip that are copied together.
    span: usize,
    /// The most KiB in a block's rings.
    ring: usize,
    /// The blocks that share a band's columns.
    splits: usize,
}

/// How a call is dealt out to blocks.
struct Division {
    /// Of one block, at most.
    bands: usize,
    spans: usize,
    grid: [usize; 3],
    stages: usize,
    /// Shared memory for a row of `x` with its sums, and for all else.
    row_bytes: usize,
    fixed_bytes: usize,
}

/// The rows of `x` that a block has room for.
fn block_rows(p: &Problem) -> usize {
    p.rows.next_power_of_two().clamp(8, 32)
}

fn decoding(p: &Problem) -> Option<Decoding> {
    let has_whole_tiles = match p.epilogue {
        Epilogue::Heads(heads) => heads.head_size.is_multiple_of(2 * TILE_PAIRS),
        _ => true,
    };
    Decoding::new(p, 32, false).filter(|_| has_whole_tiles)
}

impl PackedStream {
    pub const VARIANT: &str = "packed_stream";

    /// Best guess first.
    pub fn choices(p: &Problem, gpu: &GpuInfo) -> Vec<Self> {
        // Each block of rows reads the weights again. Only integers have no better portable kernel.
        const MOST_ROWS: usize = 256;
        const MOST_INTEGER_ROWS: usize = 1 << 20;
        const MOST_SPLITS: usize = 256;
        let Some(decoding) = decoding(p) else { return Vec::new() };
        let is_needed = decoding.factors == Factors::Integers && !gpu.hopper;
        if p.bucket_rows() > if is_needed { MOST_INTEGER_ROWS } else { MOST_ROWS } {
            return Vec::new();
        }
        let Strips { rule, bits, group, units } = decoding.strips;
        // Warps, tiles and ring. More warps hide more of the decoding's latency, but each has sums of its own.
        let shapes: &[[usize; 3]] = match block_rows(p) {
            // The scales of such short groups take too many registers for any other.
            _ if group <= if rule == Rule::Cubic { 32 } else { 16 } => &[[8, 1, LARGE_RING]],
            8 if gpu.hopper => &[[16, 1, LARGE_RING], [8, 1, LARGE_RING], [8, 1, SMALL_RING]],
            8 => &[[16, 1, LARGE_RING], [8, 1, LARGE_RING]],
            16 => &[[8, 2, LARGE_RING], [16, 1, LARGE_RING], [8, 1, LARGE_RING]],
            _ => &[[8, 2, LARGE_RING], [8, 1, LARGE_RING]],
        };
        // An item waits in registers, which wide codes, short groups, curves and many rows have other uses for.
        let is_light = bits <= 5 && group == UNIT_COLUMNS && rule != Rule::Cubic && block_rows(p) <= 16;
        let has_room = gpu.shared_bytes > LARGE_RING << 10;
        let span = if is_light && has_room && units.is_multiple_of(2) { 2 } else { 1 };
        let best_split = |&[warps, tiles, ring]: &[usize; 3]| {
            let streams =
                (1..=units.min(MOST_SPLITS)).map(|splits| Self { warps, tiles, span, ring, splits });
            let timed = streams.filter_map(|stream| Some((stream.bytes_of_time(p, decoding, gpu)?, stream)));
            timed.min_by_key(|&(time, _)| time)
        };
        let timed = Vec::from_iter(shapes.iter().filter_map(best_split));
        let limit = timed.iter().map(|(time, _)| time + time / 8).min().unwrap_or(0);
        // The time of a small product is that of its start.
        let is_small = p.weight_rows() * p.k < 64 * 1024 * gpu.sm_count;
        let worth_trying = timed.into_iter().filter(|&(time, _)| time <= limit).map(|(_, stream)| stream);
        worth_trying.take(if is_small { 1 } else { shapes.len() }).collect()
    }

    pub fn config(self) -> Config {
        let Self { warps, tiles, span, ring, splits } = self;
        let parameters =
            [("warps", warps), ("tiles", tiles), ("span", span), ("ring", ring), ("splits", splits)];
        Config::new(Self::VARIANT, &parameters)
    }

    pub fn from_config(config: &Config) -> Result<Self> {
        let [warps, tiles, span, ring, splits] =
            ["warps", "tiles", "span", "ring", "splits"].map(|name| config.get(name));
        Ok(Self { warps: warps?, tiles: tiles?, span: span?, ring: ring?, splits: splits? })
    }

    fn item_bytes(self, decoding: Decoding) -> usize {
        2 * self.tiles * self.span * decoding.strips.unit_bytes()
    }

    /// None unless every split has columns, and the rings at least two stages.
    fn divide(self, p: &Problem, decoding: Decoding, gpu: &GpuInfo) -> Option<Division> {
        const REDUCTION_BYTES: usize = 128;
        const MOST_STAGES: usize = 8;
        let (rows, row_blocks) =
            (p.bucket_rows().min(block_rows(p)), p.bucket_rows().div_ceil(block_rows(p)));
        let all_spans = decoding.strips.units / self.span;
        let spans = all_spans.div_ceil(self.splits);

        // Blocks have nearly equal shares, in as few waves as leave the sums a quarter of the shared memory.
        let sums_bytes = 2 * self.tiles * TILE_PAIRS * size_of::<f32>();
        let most_bands = (gpu.shared_bytes / 4 / (rows * sums_bytes)).saturating_sub(self.warps - 1).max(1);
        let (all_bands, layers) = (p.pairs().div_ceil(self.tiles * TILE_PAIRS), self.splits * row_blocks);
        let waves = (all_bands.div_ceil(most_bands) * layers).div_ceil(gpu.sm_count);
        let bands = all_bands.div_ceil(waves * gpu.sm_count / layers);

        let units = spans * self.span;
        let row_bytes =
            units * UNIT_COLUMNS * decoding.x_bytes() + 16 + (bands + self.warps - 1) * sums_bytes;
        let scales = if decoding.factors == Factors::Integers { units * decoding.planes() } else { 0 };
        let scale_bytes = scales * block_rows(p) * size_of::<f32>();
        let room = gpu.shared_bytes.checked_sub(rows * row_bytes + scale_bytes + REDUCTION_BYTES)?;
        let stage_bytes = self.warps * self.item_bytes(decoding);
        let stages = (room.min(self.ring << 10) / stage_bytes).min(MOST_STAGES);
        (stages >= 2 && all_spans.div_ceil(spans) == self.splits).then_some(Division {
            bands,
            spans,
            grid: [all_bands.div_ceil(bands), self.splits, p.rows.div_ceil(block_rows(p))],
            stages,
            row_bytes,
            fixed_bytes: stages * stage_bytes + scale_bytes,
        })
    }

    /// The expected time, as the bytes of weights that an SM would stream in it: 34,000 in a microsecond on an H200.
    fn bytes_of_time(self, p: &Problem, decoding: Decoding, gpu: &GpuInfo) -> Option<usize> {
        const START: usize = 34_000;
        const LAUNCH: usize = 70_000;
        let Division { bands, spans, grid, row_bytes, .. } = self.divide(p, decoding, gpu)?;
        let (rows, row_blocks) =
            (p.bucket_rows().min(block_rows(p)), p.bucket_rows().div_ceil(block_rows(p)));
        let waves = (grid[0] * self.splits * row_blocks).div_ceil(gpu.sm_count);
        // Shared memory is six times as fast. An item passes it twice, and takes its columns of `x` from there too.
        let (weights, x) =
            (self.item_bytes(decoding), block_rows(p) * self.span * UNIT_COLUMNS * decoding.x_bytes());
        let item = weights.max((2 * weights + x) / 6);
        // L2 gives `x` and takes sums about twice as fast.
        let block = START + bands * spans * item + rows * row_bytes / 2;
        let sums = self.splits * p.bucket_rows() * p.weight_rows() * size_of::<f32>() / gpu.sm_count;
        // A block that has only part of a row cannot normalize it.
        let launches = 1 + usize::from(p.rows <= MOST_NORMALIZED_ROWS);
        Some(waves * block + if self.splits > 1 { launches * LAUNCH + sums } else { 0 })
    }

    /// Adds what must come first to `plan`, and gives the call that is left and its one launch.
    pub fn launches(self, p: &Problem, gpu: &GpuInfo, plan: &mut Plan) -> Option<(Problem, Vec<Launch>)> {
        let decoding = decoding(p)?;
        let division = self.divide(p, decoding, gpu)?;
        let normalizes =
            p.rows <= MOST_NORMALIZED_ROWS && self.splits == 1 && p.k.is_multiple_of(8) && !is_rearranged(p);
        let Prepared { p, pitch, scales } =
            if normalizes { Prepared::unchanged(p, plan) } else { Prepared::new(p, decoding, plan) };
        let mut fields = vec![scales];
        fields.extend([Prepared::scale_pitch(&p), pitch, division.bands, division.spans].map(Arg::Int));
        let early_stages = match self.ring {
            _ if p.op.fresh_weights => 0,
            SMALL_RING => division.stages,
            _ => division.stages.div_ceil(2),
        };
        let launch = Launch::new(source!("packed_stream.cu"), Self::VARIANT, division.grid, 32 * self.warps)
            .define("BAND_TILES", self.tiles)
            .define("X_BLOCKS", block_rows(&p) / 8)
            .define("SPAN", self.span)
            .define("STAGES", division.stages)
            .define("EARLY_STAGES", early_stages)
            .define("NORMALIZED", p.norm.is_some())
            .define("ALIGNED", true)
            .shared(division.fixed_bytes + p.rows.min(block_rows(&p)) * division.row_bytes)
            .args([Arg::Struct(fields)]);
        Some((p, vec![decoding.define(launch, self.splits)]))
    }
}
