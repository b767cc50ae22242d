//! From the backbone's three streams to features at strides of 8, 16 and 32.

use raddle_core::{Spec, Value};
use raddle_nn::{Activation, Conv2d, Rowwise};

use super::net::{Layer, Net};
use crate::error::Result;

/// The norm and the SiLU that end a unit. With a `pitch`, the result is a part of wider rows.
fn finish(net: &mut Net<'_>, x: Value, unit: &str, pitch: Option<usize>) -> Result<Value> {
    let op = Rowwise { eps: 1e-6, activation: Activation::Silu, pitch, ..Rowwise::copy(net.dtype) };
    net.norm(op, x, &format!("{unit}.norm"), &[])
}

/// A 3 x 3 unit that keeps the channels.
fn unit(net: &mut Net<'_>, picture: Value, name: &str, stride: usize, pitch: Option<usize>) -> Result<Value> {
    let channels = net.width(picture)?;
    let layer = net.filters(&format!("{name}.conv"), [channels, channels, 3], false)?;
    let x =
        net.conv(Conv2d { stride: [stride; 2], ..Conv2d::padded(1, net.dtype) }, picture, &layer, None)?;
    finish(net, x, name, pitch)
}

/// The finest level's transposed convolutions and its first product are both linear, so they are one product with
/// the columns of four pixels.
fn upsampled(net: &mut Net<'_>, streams: Value, side: usize, first: &Layer) -> Result<Value> {
    let (width, rows) = (net.width(streams)? / 3, first.rows);
    let mut stored = Vec::new();
    for name in (0..3).map(|stream| format!("encoder.stages_sampling.0.{stream}.0")) {
        let weight = net.weights.values(&format!("{name}.weight"), &[width, width / 2, 2, 2])?;
        stored.push((weight, net.weights.values(&format!("{name}.bias"), &[width / 2])?));
    }
    let of_corner = |corner: usize| {
        let parts = stored.iter().enumerate().map(|(stream, (weight, bias))| {
            let weight = (0..width / 2 * width)
                .map(|at| weight[(at % width * (width / 2) + at / width) * 4 + corner])
                .collect();
            first.columns(stream * width / 2..(stream + 1) * width / 2).after(&Layer {
                rows: width / 2,
                weight,
                bias: Some(bias.clone()),
            })
        });
        let parts = Vec::from_iter(parts);
        let weight =
            (0..3 * rows).flat_map(|at| &parts[at % 3].weight[at / 3 * width..][..width]).copied().collect();
        let bias = (0..rows)
            .map(|row| parts.iter().flat_map(|part| &part.bias).map(|bias| bias[row]).sum())
            .collect();
        Layer { rows, weight, bias: Some(bias) }
    };
    let corners = net.linear(streams, &Layer::stacked(&[0, 1, 2, 3].map(of_corner)), None, net.dtype)?;
    net.view(corners, 0, [side, 2, side, 2, rows], [4 * side * rows, 2 * rows, 4 * rows, rows, 1])
}

/// What follows a level's first product. Its five parts are written straight into the rows that the last one reads.
fn stage(net: &mut Net<'_>, x: Value, level: usize, side: usize) -> Result<Value> {
    let (name, width) = (format!("encoder.stages.{level}.0"), net.width(x)?);
    let (half, pitch) = (width / 2, 5 * width / 2);
    let mut parts = vec![finish(net, x, &format!("{name}.cv1"), Some(pitch))?];
    for index in 0..3 {
        let picture = net.picture(parts[index], side, if index == 0 { half..width } else { 0..half })?;
        let between = unit(net, picture, &format!("{name}.m.{index}.cv1"), 1, None)?;
        let picture = net.picture(between, side, 0..half)?;
        parts.push(unit(net, picture, &format!("{name}.m.{index}.cv2"), 1, Some(pitch))?);
    }
    let all = net.side_by_side(&parts)?;
    let x = net.linear(
        all,
        &net.filters(&format!("{name}.cv2.conv"), [width, pitch, 1], false)?,
        None,
        net.dtype,
    )?;
    let x = finish(net, x, &format!("{name}.cv2"), None)?;
    net.norm(Rowwise { eps: 1e-6, ..Rowwise::copy(net.dtype) }, x, &format!("encoder.stages.{level}.1"), &[])
}

/// The tokens of all levels, the finest first. `side` is that of the backbone's grid.
pub fn memory(net: &mut Net<'_>, features: [Value; 3], side: usize, width: usize) -> Result<Value> {
    let (channels, dtype) = (net.width(features[0])?, net.dtype);
    let copy = Rowwise { pitch: Some(3 * channels), ..Rowwise::copy(dtype) };
    let (mut streams, mut halved) = (Vec::new(), Vec::new());
    for (index, feature) in features.into_iter().enumerate() {
        // All but the last are ready long before the backbone ends.
        let stream = net.aside(if index < 2 { 2 } else { 0 }, |net| net.rowwise(copy, feature, &[]))?;
        let (picture, name) =
            (net.picture(stream, side, 0..channels)?, format!("encoder.stages_sampling.2.{index}.0"));
        halved.push(net.aside(2, |net| unit(net, picture, &name, 2, copy.pitch))?);
        streams.push(stream);
    }
    let (streams, halved) = (net.side_by_side(&streams)?, net.side_by_side(&halved)?);

    // Each level has a branch. The finest takes longest, so it is the main one, and the last to write.
    let (sides, mut levels) = ([2 * side, side, side / 2], Vec::new());
    let tokens_before = |level: usize| sides[..level].iter().map(|side| side * side).sum::<usize>();
    for level in [1, 2, 0] {
        let columns = if level == 0 { 3 * channels / 2 } else { 3 * channels };
        let first = net.filters(&format!("encoder.stages.{level}.0.cv1.conv"), [width, columns, 1], false)?;
        let tokens = net.aside(level, |net| {
            let x = match level {
                0 => upsampled(net, streams, side, &first)?,
                _ => net.linear(if level == 1 { streams } else { halved }, &first, None, dtype)?,
            };
            stage(net, x, level, sides[level])
        })?;
        levels.push((tokens, tokens_before(level) * width * dtype.size()));
    }
    Ok(net.program.join(Spec::new(dtype, [tokens_before(3), width]), &levels)?)
}
