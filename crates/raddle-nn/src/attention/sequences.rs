//! The index operands of a call on the host, checked.

use std::ops::Range;

use raddle_core::{HostArgs, Result, require};

use super::Problem;
use crate::bounded;

/// A sequence that has queries.
pub(super) struct Sequence<'a> {
    /// Its rows of `queries`.
    pub rows: Range<usize>,
    length: usize,
    /// Valid for every token that a query sees.
    table: &'a [i32],
}

impl Sequence<'_> {
    /// The tokens that the query in `row` sees.
    pub fn visible(&self, p: &Problem, row: usize) -> Range<usize> {
        let end = self.length - (self.rows.end - 1 - row);
        end.saturating_sub(p.window)..end
    }

    /// Where the pages hold `kv_head` of a visible token.
    pub fn offset(&self, p: &Problem, token: usize, kv_head: usize) -> usize {
        let page = self.table[token / p.page_size] as usize;
        ((page * p.kv_heads + kv_head) * p.page_size + token % p.page_size) * p.head_size
    }
}

pub(super) fn read<'a>(p: &Problem, io: &HostArgs<'a>) -> Result<Vec<Sequence<'a>>> {
    let offsets = io.optional("query_offsets").map(|offsets| offsets.slice::<i32>()).transpose()?;
    let tables = io.input("page_table")?.slice::<i32>()?.chunks(p.table_width);
    let mut sequences = Vec::with_capacity(p.sequences);
    for (index, (&length, table)) in io.input("lengths")?.slice::<i32>()?.iter().zip(tables).enumerate() {
        let length = bounded("lengths", length, p.capacity() + 1)?;
        let rows = match offsets {
            None => index..index + length.min(1),
            Some(offsets) => {
                let boundary = |index| bounded("query_offsets", offsets[index], p.rows + 1);
                let (start, end) = (boundary(index)?, boundary(index + 1)?);
                require!(offsets[0] == 0 && start <= end, "`query_offsets` must start at 0 and never fall");
                start..end
            }
        };
        require!(
            rows.len() <= length,
            "sequence {index} has {} queries, but only {length} tokens",
            rows.len()
        );
        if rows.is_empty() {
            continue;
        }
        let sequence = Sequence { rows, length, table };
        let first = sequence.visible(p, sequence.rows.start).start;
        for &page in &table[first / p.page_size..length.div_ceil(p.page_size)] {
            bounded("page_table", page, p.pages)?;
        }
        sequences.push(sequence);
    }
    Ok(sequences)
}
