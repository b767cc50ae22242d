//! Attention on the CPU. Tasks divide the queries, the KV heads and the context, so that one query of one
//! sequence still has work for every core.

use std::ops::Range;

use raddle_core::{HostArgs, Input, Result};
use rayon::prelude::*;

use super::Problem;
use super::sequences::{self, Sequence};
use crate::simd::{self, SoftmaxSum};

/// The rows that share one widening of the keys and values.
const BLOCK_ROWS: usize = 24;
/// The tokens whose keys stay in the nearest caches. Segments start at multiples of this and are summed whole,
/// so a query's result does not depend on the other queries of its call, to the last bit.
const SEGMENT_TOKENS: usize = 128;

/// The queries of some rows that share a KV head.
struct Block<'a> {
    p: &'a Problem,
    sequence: &'a Sequence<'a>,
    rows: Range<usize>,
    kv_head: usize,
}

/// Attention of each query of a block over one segment, before the division by its sum.
struct Partial {
    totals: Vec<SoftmaxSum>,
    mixed: Vec<f32>,
}

impl Block<'_> {
    /// The length of a row's part of the block, and where each such part starts in `queries` and `out`.
    fn spans(&self) -> (usize, impl Iterator<Item = usize>) {
        let length = self.p.group() * self.p.head_size;
        (length, self.rows.clone().map(move |row| (row * self.p.kv_heads + self.kv_head) * length))
    }

    fn read_tokens(&self, pages: Input<'_>, tokens: &Range<usize>, buffer: &mut [f32]) {
        let (p, mut token) = (self.p, tokens.start);
        while token < tokens.end {
            let run = (p.page_size - token % p.page_size).min(tokens.end - token);
            let destination = &mut buffer[(token - tokens.start) * p.head_size..][..run * p.head_size];
            pages.read(self.sequence.offset(p, token, self.kv_head), destination);
            token += run;
        }
    }

    fn attend_segment(
        &self,
        queries: &[f32],
        [keys, values]: [Input<'_>; 2],
        tokens: Range<usize>,
    ) -> Partial {
        let p = self.p;
        let mut buffer = vec![0.0; tokens.len() * p.head_size];
        self.read_tokens(keys, &tokens, &mut buffer);
        let mut scores = vec![0.0; queries.len() / p.head_size * tokens.len()];
        simd::dots(queries, &buffer, p.head_size, &mut scores);

        let to_shares = |(query, scores): (usize, &mut [f32])| {
            let visible = self.sequence.visible(p, self.rows.start + query / p.group());
            let (base, mut whole) =
                (tokens.start / SEGMENT_TOKENS * SEGMENT_TOKENS, [f32::NEG_INFINITY; SEGMENT_TOKENS]);
            let [begin, end] =
                [visible.start, visible.end].map(|token| token.clamp(tokens.start, tokens.end));
            whole[begin - base..end - base]
                .copy_from_slice(&scores[begin - tokens.start..end - tokens.start]);
            let total = SoftmaxSum::exponentiate(&mut whole);
            scores.copy_from_slice(&whole[tokens.start - base..tokens.end - base]);
            total
        };
        let totals = scores.chunks_mut(tokens.len()).enumerate().map(to_shares).collect();

        self.read_tokens(values, &tokens, &mut buffer);
        let mut mixed = vec![0.0; queries.len()];
        simd::weighted_sums(&scores, &buffer, p.head_size, &mut mixed);
        Partial { totals, mixed }
    }

    fn attend(&self, all_queries: Input<'_>, pages: [Input<'_>; 2]) -> Vec<f32> {
        let (p, (length, starts)) = (self.p, self.spans());
        let mut queries = vec![0.0; self.rows.len() * length];
        starts.zip(queries.chunks_mut(length)).for_each(|(start, row)| all_queries.read(start, row));
        queries.iter_mut().for_each(|value| *value *= p.scale);

        let begin = self.sequence.visible(p, self.rows.start).start;
        let end = self.sequence.visible(p, self.rows.end - 1).end;
        let segments = (begin - begin % SEGMENT_TOKENS..end).into_par_iter().step_by(SEGMENT_TOKENS);
        let partials: Vec<Partial> = segments
            .map(|first| {
                self.attend_segment(&queries, pages, first.max(begin)..end.min(first + SEGMENT_TOKENS))
            })
            .collect();

        let mut out = vec![0.0; queries.len()];
        for (query, out) in out.chunks_mut(p.head_size).enumerate() {
            let mut shares: Vec<f32> = partials.iter().map(|partial| partial.totals[query].peak).collect();
            SoftmaxSum::exponentiate(&mut shares);
            let sum: f32 =
                partials.iter().zip(&shares).map(|(partial, share)| share * partial.totals[query].sum).sum();
            for (partial, share) in partials.iter().zip(shares) {
                let factor = share / sum;
                out.iter_mut()
                    .zip(&partial.mixed[query * p.head_size..])
                    .for_each(|(out, mixed)| *out += factor * mixed);
            }
        }
        out
    }
}

pub(super) fn run(p: &Problem, mut io: HostArgs<'_>) -> Result<()> {
    let sequences = sequences::read(p, &io)?;
    let mut blocks = Vec::new();
    for sequence in &sequences {
        for first in sequence.rows.clone().step_by(BLOCK_ROWS) {
            let rows = first..sequence.rows.end.min(first + BLOCK_ROWS);
            blocks.extend((0..p.kv_heads).map(|kv_head| Block { p, sequence, rows: rows.clone(), kv_head }));
        }
    }
    let (queries, pages) = (io.input("queries")?, [io.input("key_pages")?, io.input("value_pages")?]);
    let results: Vec<Vec<f32>> = blocks.par_iter().map(|block| block.attend(queries, pages)).collect();

    let mut out = io.output("out")?;
    let padding = vec![0.0; p.heads * p.head_size];
    (0..p.rows).for_each(|row| out.write(row * padding.len(), &padding));
    for (block, result) in blocks.iter().zip(results) {
        let (length, starts) = block.spans();
        starts.zip(result.chunks(length)).for_each(|(start, row)| out.write(start, row));
    }
    Ok(())
}
