//! The recurrence as it is written, in f64.

use raddle_core::{HostArgs, Result};

use super::recurrence::{Recurrence, Sequence, States};
use crate::sigmoid;

pub(super) fn run(
    r: &Recurrence,
    sequences: &[Sequence],
    states: States<'_>,
    mut io: HostArgs<'_>,
) -> Result<()> {
    let ([queries, keys, values, decays, value_decays, erases, writes], mut out) =
        (r.bound(&io), io.output("out")?);
    let (key_size, value_size, size) = (r.key_size(), r.value_size(), r.state_size());
    (0..r.out_offset(r.batch, 0, 0)).for_each(|index| out.set(index, 0.0));

    for (sequence, head) in sequences.iter().flat_map(|each| (0..r.heads).map(move |head| (each, head))) {
        let place = |slot: usize| (slot * r.heads + head) * size;
        let first =
            |index: usize| sequence.source.map_or(0.0, |slot| states.sources()[place(slot) + index].into());
        let mut state: Vec<f64> = (0..size).map(first).collect();
        for token in r.scan(sequence) {
            let [q, k, v, g, value_g, b, w] = [
                (queries, 0.0),
                (keys, 0.0),
                (values, 0.0),
                (decays, 0.0),
                (value_decays, 0.0),
                (erases, 0.0),
                (writes, 1.0),
            ]
            .map(|(operand, absent)| {
                let channel = |channel: usize| {
                    operand.map_or(absent, |(stream, input)| {
                        input.get(stream.offset(sequence.batch, token, head) + channel % stream.width)
                    })
                };
                Vec::from_iter((0..key_size.max(value_size)).map(channel))
            });
            let decay = |g: f64| r.logit_divisor.map_or(g.exp(), |by| sigmoid(g).powf(1.0 / f64::from(by)));
            let (decay, value_decay): (Vec<_>, Vec<_>) =
                g.iter().zip(&value_g).map(|(&g, value_g)| (decay(g), value_g.exp())).unzip();
            for column in 0..value_size {
                let at = |row: usize| row * value_size + column;
                (0..key_size).for_each(|row| state[at(row)] *= decay[row] * value_decay[column]);
                let erased: f64 = (0..key_size).map(|row| state[at(row)] * b[row] * k[row]).sum();
                (0..key_size).for_each(|row| state[at(row)] += k[row] * (w[column] * v[column] - erased));
                let read: f64 = (0..key_size).map(|row| state[at(row)] * q[row]).sum();
                out.set(r.out_offset(sequence.batch, token, head) + column, f64::from(r.scale) * read);
            }
        }
        if let Some(slot) = sequence.destination {
            state.iter().zip(place(slot)..).for_each(|(&value, index)| states.written[index] = value as f32);
        }
    }
    Ok(())
}
