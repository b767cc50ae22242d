//! The stem, and twelve blocks of gated linear attention and spatial SwiGLU.

use std::num::NonZeroU16;

use raddle_core::{DType, Value};
use raddle_nn::{Activation, Conv2d, LinearAttention, Norm, Rowwise};

use super::BACKBONE;
use super::net::{Layer, Net};
use crate::error::Result;

const KEY_SIZE: usize = 32;
const VALUE_SIZE: usize = 64;
const GATE_RANK: usize = 16;

/// How a block goes over the grid.
#[derive(Clone, Copy)]
struct Scan {
    side: usize,
    is_reversed: bool,
    by_columns: bool,
}

/// Three convolutions with their batch norms folded in, and a fourth. Each halves the sides.
fn stem(net: &mut Net<'_>, mut x: Value, width: usize) -> Result<Value> {
    let halving = |activation, output| Conv2d { stride: [2; 2], activation, ..Conv2d::padded(1, output) };
    for (index, filters) in [width / 8, width / 4, width / 2].into_iter().enumerate() {
        let name = format!("{BACKBONE}.patch_embed.convs.{index}");
        let mut layer = net.filters(&format!("{name}.conv"), [filters, net.width(x)?, 3], false)?;
        let part = |part| net.weights.values(&format!("{name}.norm.{part}"), &[filters]);
        let (weight, mean, variance, mut bias) =
            (part("weight")?, part("running_mean")?, part("running_var")?, part("bias")?);
        for (filter, row) in layer.weight.chunks_mut(9 * net.width(x)?).enumerate() {
            let factor = weight[filter] / (variance[filter] + 1e-5).sqrt();
            row.iter_mut().for_each(|value| *value *= factor);
            bias[filter] -= factor * mean[filter];
        }
        x = net.conv(halving(Activation::Relu, net.dtype), x, &Layer { bias: Some(bias), ..layer }, None)?;
    }
    let layer = net.filters(&format!("{BACKBONE}.patch_embed.proj"), [width, width / 2, 3], true)?;
    net.conv(halving(Activation::Identity, DType::F32), x, &layer, None)
}

/// The stream stays in the picture's order. For a scan by columns, the norms before and after the attention read
/// their rows transposed, which costs them nothing.
fn attention(net: &mut Net<'_>, stream: Value, name: &str, scan: Scan) -> Result<Value> {
    let (width, side, dtype) = (net.width(stream)?, scan.side, net.dtype);
    let (heads, tokens, keys, pitch) = (width / VALUE_SIZE, side * side, width / 2, 7 * width / 2);
    let turned = |net: &mut Net<'_>, value, first, pitch: usize, [parts, size]: [usize; 2]| {
        let [outer, inner] = if scan.by_columns { [pitch, side * pitch] } else { [side * pitch, pitch] };
        net.view(value, first, [side, side, parts, 1, size], [outer, inner, size, 0, 1])
    };
    let x = turned(net, stream, 0, width, [1, width])?;
    let x = net.norm(Rowwise { eps: 1e-6, ..Rowwise::copy(dtype) }, x, &format!("{name}.norm1"), &[])?;

    let layer = |part, shape, has_bias| net.layer(&format!("{name}.attn.{part}"), shape, has_bias);
    let (output, forget) =
        (layer("o_proj", [width; 2], false)?, layer("gk_proj.1", [keys, GATE_RANK], true)?);
    let projections = Layer::stacked(&[
        layer("q_proj", [keys, width], false)?,
        layer("k_proj", [keys, width], false)?,
        layer("v_proj", [width; 2], false)?,
        layer("g_proj", [width; 2], false)?,
        forget.after(&layer("gk_proj.0", [GATE_RANK, width], false)?),
    ]);
    let projected = net.linear(x, &projections, None, dtype)?;

    let mut inputs = Vec::new();
    for (operand, first, size) in [
        ("queries", 0, KEY_SIZE),
        ("keys", keys, KEY_SIZE),
        ("values", width, VALUE_SIZE),
        ("log_decays", 3 * width, KEY_SIZE),
    ] {
        inputs.push((
            operand,
            Some(net.view(projected, first, [1, tokens, heads, size], [0, pitch, size, 1])?),
        ));
    }
    let op = LinearAttention {
        scale: (KEY_SIZE as f32).sqrt().recip(),
        reverse: scan.is_reversed,
        final_states: false,
        logit_divisor: NonZeroU16::new(16),
    };
    let mixed = net.call(&op, &inputs)?;

    let mixed = turned(net, mixed, 0, width, [heads, VALUE_SIZE])?;
    let gate = turned(net, projected, 2 * width, pitch, [heads, VALUE_SIZE])?;
    let weight = net.weights.values(&format!("{name}.attn.g_norm_swish_gate.weight"), &[VALUE_SIZE])?;
    let inputs = [("weight", Some(net.constant(&weight, &[VALUE_SIZE], DType::F32)?)), ("gate", Some(gate))];
    let gated =
        net.rowwise(Rowwise { norm: Norm::Rms, eps: 1e-5, ..Rowwise::copy(dtype) }, mixed, &inputs)?;
    let gated = net.reshaped(gated, &[tokens, width])?;
    net.linear(gated, &output, Some(stream), DType::F32)
}

/// The weights were trained on the grid as the block scans it, so the taps are turned in its place.
fn swiglu(net: &mut Net<'_>, stream: Value, name: &str, scan: Scan) -> Result<Value> {
    let (width, dtype, inner) =
        (net.width(stream)?, net.dtype, net.weights.rows(&format!("{name}.mlp.dwconv.weight"))?);
    let mut taps = net.filters(&format!("{name}.mlp.dwconv"), [inner, 1, 3], true)?;
    for filter in taps.weight.chunks_mut(9) {
        if scan.is_reversed {
            filter.reverse();
        }
        [(1, 3), (2, 6), (5, 7)].into_iter().filter(|_| scan.by_columns).for_each(|(a, b)| filter.swap(a, b));
    }
    let x = net.norm(Rowwise { eps: 1e-6, ..Rowwise::copy(dtype) }, stream, &format!("{name}.norm2"), &[])?;
    let both =
        net.linear(x, &net.layer(&format!("{name}.mlp.gate_proj"), [2 * inner, width], false)?, None, dtype)?;
    let (gate, values) =
        (net.picture(both, scan.side, 0..inner)?, net.picture(both, scan.side, inner..2 * inner)?);
    let gated = net.conv(Conv2d { groups: inner, ..Conv2d::padded(1, dtype) }, values, &taps, Some(gate))?;
    net.linear(
        gated,
        &net.layer(&format!("{name}.mlp.down_proj"), [width, inner], false)?,
        Some(stream),
        DType::F32,
    )
}

/// The stream after each round of the four directions.
pub fn features(net: &mut Net<'_>, pixels: Value, width: usize) -> Result<[Value; 3]> {
    let embedded = stem(net, pixels, width)?;
    let (side, mut stream) = (net.spec(embedded)?.shape()[1], net.rows(embedded)?);
    let mut features = [stream; 3];
    for block in 0..12 {
        let (name, scan) = (
            format!("{BACKBONE}.blocks.{block}"),
            Scan { side, is_reversed: block % 2 == 1, by_columns: block % 4 >= 2 },
        );
        stream = attention(net, stream, &name, scan)?;
        stream = swiglu(net, stream, &name, scan)?;
        features[block / 4] = stream;
    }
    Ok(features)
}
