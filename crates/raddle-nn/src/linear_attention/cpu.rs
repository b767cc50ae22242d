//! The recurrence in f32, with a task for each sequence and head. A head's state stays in the core's cache.

use raddle_core::{HostArgs, Input, Result};
use rayon::prelude::*;

use super::recurrence::{Recurrence, Sequence, States, Stream};
use crate::simd;

type Operands<'a> = [Option<(Stream, Input<'a>)>; 7];

pub(super) fn run(
    r: &Recurrence,
    sequences: &[Sequence],
    states: States<'_>,
    mut io: HostArgs<'_>,
) -> Result<()> {
    let (operands, mut out, size) = (r.bound(&io), io.output("out")?, r.state_size());
    let place = |slot: usize, head: usize| (slot * r.heads + head) * size;
    let tasks = Vec::from_iter(sequences.iter().flat_map(|each| (0..r.heads).map(move |head| (each, head))));
    let sources = states.sources();
    let finish = |&(sequence, head): &(&Sequence, usize)| {
        let first = sequence.source.map(|slot| sources[place(slot, head)..][..size].to_vec());
        let mut state = first.unwrap_or_else(|| vec![0.0; size]);
        let results =
            simd::with_lanes!(simd::level(), |_lanes| scan(r, &operands, sequence, head, &mut state));
        (results, sequence.destination.map(|slot| (place(slot, head), state)))
    };
    let finished: Vec<_> = tasks.par_iter().map(finish).collect();

    let zeros = vec![0.0; r.out_offset(0, 1, 0)];
    (0..r.batch * r.tokens).for_each(|row| out.write(row * zeros.len(), &zeros));
    for ((sequence, head), (results, last)) in tasks.into_iter().zip(finished) {
        for (token, result) in r.scan(sequence).zip(results.chunks(r.value_size())) {
            out.write(r.out_offset(sequence.batch, token, head), result);
        }
        if let Some((start, state)) = last {
            states.written[start..][..size].copy_from_slice(&state);
        }
    }
    Ok(())
}

/// The results of one head, in the order of the scan.
#[inline(always)]
fn scan(
    r: &Recurrence,
    operands: &Operands<'_>,
    sequence: &Sequence,
    head: usize,
    state: &mut [f32],
) -> Vec<f32> {
    let (keys, values) = (r.key_size(), r.value_size());
    let mut results = vec![0.0; sequence.tokens.len() * values];
    // A gate that the call lacks stays 1. The erase gate is then not used.
    let mut rows = [keys, keys, values, keys, values, keys, values].map(|width| vec![1.0; width]);
    let mut erased = vec![0.0; values];
    for (token, result) in r.scan(sequence).zip(results.chunks_mut(values)) {
        for (index, (operand, row)) in operands.iter().zip(&mut rows).enumerate() {
            let Some((stream, input)) = operand else { continue };
            let (given, repeated) = row.split_at_mut(stream.width);
            input.read(stream.offset(sequence.batch, token, head), given);
            if let (3, Some(divisor)) = (index, r.logit_divisor.map(f32::from)) {
                given.iter_mut().for_each(|x| *x = (x.min(0.0) - (-x.abs()).exp().ln_1p()) / divisor);
            }
            if matches!(index, 3 | 4) {
                given.iter_mut().for_each(|log| *log = log.exp());
            }
            repeated.fill(given[0]);
        }
        let [q, k, v, decay, value_decay, b, w] = &mut rows;
        if r.value_log_decays.is_some() {
            state
                .chunks_mut(values)
                .for_each(|row| row.iter_mut().zip(&*value_decay).for_each(|(s, d)| *s *= d));
        }
        if r.erase_gates.is_some() {
            erased.fill(0.0);
            for (index, row) in state.chunks(values).enumerate() {
                let weight = decay[index] * b[index] * k[index];
                erased.iter_mut().zip(row).for_each(|(sum, s)| *sum += weight * s);
            }
        }
        v.iter_mut().zip(&*w).zip(&erased).for_each(|((v, w), erased)| *v = *v * w - erased);
        for (index, row) in state.chunks_mut(values).enumerate() {
            let (decay, k, q) = (decay[index], k[index], q[index] * r.scale);
            for ((s, v), sum) in row.iter_mut().zip(&*v).zip(&mut *result) {
                *s = *s * decay + k * v;
                *sum += q * *s;
            }
        }
    }
    results
}
