//! The open-addressed table under every map, set and counter.

mod cases;
mod change;
mod read;
mod slots;
mod table;

pub use change::{Action, Claim, Remove, Settle};
use raddle_core::{Access, Cost, DType, Launch, Operand, Operands, Result, Source, require};
pub use read::{Find, Items, Widths};
use slots::Slots;
pub use slots::WORDS;
pub use table::Table;

use super::key_threads;

const KEYS: Operand = Operand::new(Access::In, "keys", &["count"], WORDS).long();

/// Evaluates `$body` with `$words` as the slice of a host operand of either type.
macro_rules! with_words {
    ($operand:expr, $slice:ident, $words:ident => $body:expr) => {{
        let operand = $operand;
        if operand.dtype() == raddle_core::DType::U32 {
            let $words = operand.$slice::<u32>()?;
            $body
        } else {
            let $words = operand.$slice::<u64>()?;
            $body
        }
    }};
}
use with_words;

/// A validated call on some keys of a table.
pub struct Batch {
    slots: Slots,
    count: usize,
    /// Of its keys and of its values.
    types: [DType; 2],
}

impl Batch {
    fn of(inputs: &Operands, has_values: bool) -> Result<Self> {
        let (slots, count) = (Slots::of(inputs, has_values)?, inputs.dim("count")?);
        // A value stands in for a key's position while the last of equal keys is elected.
        require!(count <= 1 << 32, "a call takes at most 2^32 keys, not {count}");
        Ok(Self {
            slots,
            count,
            types: ["keys", "values"].map(|name| inputs.dtype(name).unwrap_or(slots.word)),
        })
    }

    /// Each key and value crosses the bus once outside the table, and `passes` times inside it.
    fn cost(&self, passes: usize) -> Cost {
        Cost {
            operations: 0.0,
            bytes: (self.count * (1 + passes) * self.slots.stride * self.slots.word.size()) as f64,
        }
    }

    /// For a kernel that takes its keys by `each_key`.
    fn launch(&self, source: Source, entry: &'static str) -> Launch {
        self.slots.launch(key_threads(self.count), source, entry, self.types)
    }
}
