use raddle_core::{HostArgs, Result};

use super::{Problem, sequences};
use crate::{exact_row, log_sum_exp};

pub(super) fn run(p: &Problem, mut io: HostArgs<'_>) -> Result<()> {
    let (queries, keys, values) = (io.input("queries")?, io.input("key_pages")?, io.input("value_pages")?);
    let mut out = io.output("out")?;
    (0..p.rows * p.heads * p.head_size).for_each(|index| out.set(index, 0.0));

    for sequence in sequences::read(p, &io)? {
        for (row, head) in sequence.rows.clone().flat_map(|row| (0..p.heads).map(move |head| (row, head))) {
            let query = exact_row(queries, row * p.heads + head, p.head_size);
            let tokens: Vec<usize> =
                sequence.visible(p, row).map(|token| sequence.offset(p, token, head / p.group())).collect();
            let dot =
                |token: usize| query.iter().enumerate().map(|(i, q)| q * keys.get(token + i)).sum::<f64>();
            let scores: Vec<f64> = tokens.iter().map(|&token| dot(token) * f64::from(p.scale)).collect();
            let total = log_sum_exp(&scores);
            let shares: Vec<f64> = scores.iter().map(|score| (score - total).exp()).collect();
            for i in 0..p.head_size {
                let mixed =
                    tokens.iter().zip(&shares).map(|(token, share)| share * values.get(token + i)).sum();
                out.set((row * p.heads + head) * p.head_size + i, mixed);
            }
        }
    }
    Ok(())
}
