use raddle_core::{HostArgs, Result};

use super::{Epilogue, Heads, Problem};
use crate::rms_norm::normalize_exactly;
use crate::{bounded_or_none, exact_row};

pub(super) fn run(p: &Problem, mut io: HostArgs<'_>) -> Result<()> {
    let mut out = io.output("out")?;
    let mut pages = match p.epilogue {
        Epilogue::Heads(_) => vec![io.output("key_pages")?, io.output("value_pages")?],
        _ => Vec::new(),
    };
    for row in 0..p.rows {
        let mut x = exact_row(io.input("x")?, row, p.k);
        if let Some(weight) = io.optional("norm_weight") {
            normalize_exactly(&mut x, weight, p.op.norm_eps);
        }
        let project = |weight, bias, width| -> Result<Vec<f64>> {
            let (weight, bias) = (io.input(weight)?, io.optional(bias));
            let dot = |n: usize| x.iter().enumerate().map(|(k, x)| x * weight.get(n * p.k + k)).sum::<f64>();
            Ok((0..width).map(|n| dot(n) + bias.map_or(0.0, |bias| bias.get(n))).collect())
        };

        let mut y = project("weight", "bias", p.n)?;
        match p.epilogue {
            Epilogue::Plain { residual: false } => {}
            Epilogue::Plain { residual: true } => {
                let residual = exact_row(io.input("residual")?, row, p.n);
                y.iter_mut().zip(residual).for_each(|(y, residual)| *y += residual);
            }
            Epilogue::Gated => {
                let gate = project("gate_weight", "gate_bias", p.n)?;
                y.iter_mut().zip(gate).for_each(|(y, gate)| *y *= gate / (1.0 + (-gate).exp()));
            }
            Epilogue::Heads(heads) => {
                let mut keys = project("key_weight", "key_bias", heads.kv_width())?;
                let values = project("value_weight", "value_bias", heads.kv_width())?;
                rotate(p, &heads, &io, row, &mut y, "query_norm")?;
                rotate(p, &heads, &io, row, &mut keys, "key_norm")?;
                if let Some(slot) = bounded_or_none("slots", io.input("slots")?.slice()?[row], heads.slots())?
                {
                    for (pages, new) in pages.iter_mut().zip([keys, values]) {
                        for (index, value) in new.into_iter().enumerate() {
                            pages.set(
                                heads.offset(slot, index / heads.head_size) + index % heads.head_size,
                                value,
                            );
                        }
                    }
                }
            }
        }
        y.iter().enumerate().for_each(|(column, &value)| out.set(row * p.n + column, value));
    }
    Ok(())
}

/// Normalizes each head of `values` by the operand `norm`, if the call has it, and applies RoPE.
fn rotate(
    p: &Problem,
    heads: &Heads,
    io: &HostArgs<'_>,
    row: usize,
    values: &mut [f64],
    norm: &str,
) -> Result<()> {
    let position = io.input("positions")?.slice::<i32>()?[row] as f32;
    let (frequencies, scale) = (io.input("frequencies")?.slice::<f32>()?, f64::from(p.op.rope_scale));
    for head in values.chunks_mut(heads.head_size) {
        if let Some(weight) = io.optional(norm) {
            normalize_exactly(head, weight, p.op.norm_eps);
        }
        let (firsts, seconds) = head.split_at_mut(heads.head_size / 2);
        for ((first, second), frequency) in firsts.iter_mut().zip(seconds).zip(frequencies) {
            let (sin, cos) = f64::from(position * frequency).sin_cos();
            (*first, *second) =
                (scale * (*first * cos - *second * sin), scale * (*second * cos + *first * sin));
        }
    }
    Ok(())
}
