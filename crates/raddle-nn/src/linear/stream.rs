use raddle_core::{Config, GpuInfo, Launch, Result};

use super::{HALF_BYTES, Problem};

/// The parameters of `stream.cu`.
#[derive(Clone, Copy)]
pub(super) struct Stream {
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
    pub fn fitted(warps: usize, chunk: usize, p: &Problem, gpu: &GpuInfo) -> Option<Self> {
        const RING_COLUMNS: usize = 4096;
        const REDUCTION_BYTES: usize = 128;
        let mut streams = (3..=RING_COLUMNS / chunk).rev().map(|stages| Self { warps, chunk, stages });
        streams.find(|stream| {
            p.rows <= Self::MOST_ROWS && stream.shared_bytes(p) + REDUCTION_BYTES <= gpu.shared_bytes
        })
    }

    pub fn config(self) -> Config {
        Config::new("stream", &[("warps", self.warps), ("chunk", self.chunk), ("stages", self.stages)])
    }

    pub fn from_config(config: &Config) -> Result<Self> {
        Ok(Self { warps: config.get("warps")?, chunk: config.get("chunk")?, stages: config.get("stages")? })
    }

    fn shared_bytes(self, p: &Problem) -> usize {
        let ring = self.stages * 2 * Self::TILE_PAIRS * self.chunk * HALF_BYTES;
        let partial_sums = self.warps * Self::MOST_ROWS * Self::TILE_PAIRS * size_of::<[f32; 2]>();
        ring + partial_sums + p.rows * (p.k.next_multiple_of(self.chunk) + 8) * HALF_BYTES
    }

    pub fn launch(self, p: &Problem, gpu: &GpuInfo) -> Launch {
        // Blocks have nearly equal shares, so that they end together.
        // Blocks have nearly equal shares. Tiles shrink to reach more SMs, as long as the ring keeps enough in flight.
        const FEWEST_PAIRS: usize = 6;
        let turns = p.pairs().div_ceil(Self::TILE_PAIRS * gpu.sm_count);
        let spread = p.pairs().div_ceil(turns * gpu.sm_count);
        let used_pairs = if spread >= FEWEST_PAIRS { spread } else { Self::TILE_PAIRS };
        let blocks = p.pairs().div_ceil(used_pairs).div_ceil(turns);
        Launch::new(source!("stream.cu"), "linear_stream", [blocks, 1, 1], 32 * self.warps)
            .define("USED_PAIRS", used_pairs)
            .define("CHUNK", self.chunk)
            .define("STAGES", self.stages)
            .define("NORMALIZED", p.norm.is_some())
            .define("ALIGNED", p.k.is_multiple_of(8))
            .define("EARLY_WEIGHTS", p.factors[1].is_early())
            .shared(self.shared_bytes(p))
    }
}
