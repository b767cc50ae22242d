//! All that changes from step to step, packed so that it reaches the device in one copy.

use std::mem::offset_of;
use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast, cast_slice};
use raddle_core::{DType, Device, Result, Spec, Tensor};
use raddle_nn::SampleSettings;

/// How one token is drawn.
#[derive(Clone, Copy, Default)]
pub(crate) struct Draw {
    pub settings: SampleSettings,
    pub seed: u64,
    pub uses_history: bool,
}

/// The inputs whose size does not depend on the rows. Each takes whole vectors of 16 bytes, as kernels ask.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    settings: [f32; SampleSettings::FIELDS.next_multiple_of(4)],
    seed: [u64; 2],
    history_slot: [i32; 4],
    length: [i32; 4],
    query_offsets: [i32; 4],
    last_row: [i32; 4],
}

/// The inputs with one word a row, in the order in which they follow the header.
#[derive(Clone, Copy)]
pub(crate) enum Column {
    Tokens,
    Positions,
    Slots,
    /// The token that follows each, to be scored.
    Targets,
}

const HEADER_WORDS: usize = size_of::<Header>() / size_of::<i32>();
const COLUMNS: usize = 4;

/// The inputs of a program of `rows` rows.
pub(crate) struct Inputs {
    packed: Tensor,
    rows: usize,
}

impl Inputs {
    pub fn new(device: &Device, rows: usize) -> Result<Self> {
        let words = HEADER_WORDS + COLUMNS * rows.next_multiple_of(4);
        Ok(Self { packed: device.zeros(Spec::new(DType::I32, [words]))?, rows })
    }

    /// Sets up a step over `positions`. The rows after them are padding, and so are missing `tokens`.
    pub fn write(&self, positions: Range<usize>, tokens: &[u32], targets: &[u32], draw: Draw) -> Result<()> {
        let count = positions.len() as i32;
        let mut header = Header {
            seed: [draw.seed.to_le(), 0],
            history_slot: [if draw.uses_history { 0 } else { -1 }; 4],
            length: [positions.end as i32; 4],
            query_offsets: [0, count, 0, 0],
            last_row: [count - 1; 4],
            ..Zeroable::zeroed()
        };
        header.settings[..SampleSettings::FIELDS].copy_from_slice(&draw.settings.row());

        let positions: Vec<u32> = positions.map(|position| position as u32).collect();
        let mut words = cast::<_, [i32; HEADER_WORDS]>(header).to_vec();
        for (column, padding) in [(tokens, -1), (&positions, 0), (&positions, -1), (targets, 0)] {
            let end = words.len() + self.rows.next_multiple_of(4);
            words.extend(cast_slice::<u32, i32>(column));
            words.resize(end, padding);
        }
        self.packed.write(&words)
    }

    pub fn column(&self, column: Column) -> Result<Tensor> {
        let start = HEADER_WORDS + column as usize * self.rows.next_multiple_of(4);
        self.packed.rows(start..start + self.rows)
    }

    pub fn settings(&self) -> Result<Tensor> {
        self.packed.view(offset_of!(Header, settings), Spec::new(DType::F32, [1, SampleSettings::FIELDS]))
    }

    pub fn seeds(&self) -> Result<Tensor> {
        self.integers(offset_of!(Header, seed), &[1, 2])
    }

    pub fn history_slots(&self) -> Result<Tensor> {
        self.integers(offset_of!(Header, history_slot), &[1])
    }

    pub fn lengths(&self) -> Result<Tensor> {
        self.integers(offset_of!(Header, length), &[1])
    }

    pub fn query_offsets(&self) -> Result<Tensor> {
        self.integers(offset_of!(Header, query_offsets), &[2])
    }

    pub fn last_rows(&self) -> Result<Tensor> {
        self.integers(offset_of!(Header, last_row), &[1])
    }

    fn integers(&self, offset: usize, shape: &[usize]) -> Result<Tensor> {
        self.packed.view(offset, Spec::new(DType::I32, shape))
    }
}
