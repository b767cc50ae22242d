//! The index operands of a call on the host, checked.

use std::ops::Range;

use raddle_core::{HostArgs, Result, invalid, require};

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
    let table = io.input("page_table")?.slice::<i32>()?;
    let (starts, lengths) = (io.input("table_starts")?.slice::<i32>()?, io.input("lengths")?.slice::<i32>()?);
    let offsets =
        offsets.unwrap_or_default().iter().map(|&offset| bounded("query_offsets", offset, p.rows + 1));
    let offsets = offsets.collect::<Result<Vec<_>>>()?;
    let decoding = offsets.first().copied().unwrap_or(p.rows);
    require!(
        decoding <= p.decoding,
        "`query_offsets` starts at {decoding}, but {} sequences decode",
        p.decoding
    );
    require!(offsets.is_sorted(), "`query_offsets` must never fall");

    let chunks = offsets.windows(2).zip(p.decoding..).map(|(pair, index)| (index, pair[0]..pair[1]));
    let mut sequences = Vec::with_capacity(p.sequences);
    for (index, rows) in (0..decoding).map(|index| (index, index..index + 1)).chain(chunks) {
        let length = bounded("lengths", lengths[index], p.longest + 1)?;
        if rows.is_empty() || (length == 0 && index < decoding) {
            continue;
        }
        require!(
            rows.len() <= length,
            "sequence {index} has {} queries, but only {length} tokens",
            rows.len()
        );
        let table = &table[bounded("table_starts", starts[index], p.entries)?..];
        let sequence = Sequence { rows, length, table };
        let first = sequence.visible(p, sequence.rows.start).start;
        let needed = table.get(first / p.page_size..length.div_ceil(p.page_size));
        for &page in
            needed.ok_or_else(|| invalid!("the pages of sequence {index} pass the end of `page_table`"))?
        {
            bounded("page_table", page, p.pages)?;
        }
        sequences.push(sequence);
    }
    Ok(sequences)
}
