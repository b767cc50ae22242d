//! Query selection, and four layers that refine each query's box.

use raddle_core::DType::F32;
use raddle_core::Value;
use raddle_nn::{DecodeEdges, DeformableAttention, DenseAttention, Rowwise, SelectQueries, ShiftBoxes};

use super::net::{Layer, Net};
use crate::error::Result;

const QUERIES: usize = 300;
const LAYERS: usize = 4;
const HEADS: usize = 8;
const POINTS: [usize; 3] = [3, 6, 3];
const BINS: usize = 33;
/// The branches beside the queries' own.
const POSITIONS: usize = 1;
const BOXES: usize = 2;
const FIRST_BOXES: usize = 3;

/// Three linear layers with SiLU between them.
fn mlp(net: &mut Net<'_>, x: Value, name: &str, outputs: usize, residual: Option<Value>) -> Result<Value> {
    let width = net.weights.rows(&format!("{name}.layers.0.weight"))?;
    let x = net.hidden(x, &format!("{name}.layers.0"), width)?;
    let x = net.hidden(x, &format!("{name}.layers.1"), width)?;
    net.linear(x, &net.layer(&format!("{name}.layers.2"), [outputs, width], true)?, residual, F32)
}

fn shifted(net: &mut Net<'_>, queries: Value, name: &str, boxes: Value, floor: f32) -> Result<Value> {
    let shifts = mlp(net, queries, name, 4, None)?;
    net.call(&ShiftBoxes { floor }, &[("boxes", Some(boxes)), ("shifts", Some(shifts))])
}

/// How far each bin moves an edge, as a share of the box's size: by powers, and further at both ends.
fn steps(net: &mut Net<'_>) -> Result<Value> {
    let [up, scale] = [
        net.weights.values("decoder.up", &[1])?[0].abs(),
        net.weights.values("decoder.reg_scale", &[1])?[0].abs(),
    ];
    let middle = (BINS / 2) as f32;
    let reach = |bins: f32| {
        if bins == middle { 2.0 * up * scale } else { (up * scale + 1.0).powf(bins / (middle - 1.0)) - 1.0 }
    };
    let steps = Vec::from_iter(
        (0..BINS).map(|bin| bin as f32 - middle).map(|bins| reach(bins.abs()).copysign(bins) / scale),
    );
    net.constant(&steps, &[BINS], F32)
}

/// What the positions add to a product with `queries + positions`. No layer changes them, so none waits for this.
fn positions_share(net: &mut Net<'_>, positions: Value, layer: &Layer) -> Result<Value> {
    let unbiased = layer.columns(0..net.width(positions)?);
    net.aside(POSITIONS, |net| net.linear(positions, &unbiased, None, F32))
}

fn self_attention(net: &mut Net<'_>, queries: Value, positions: Value, name: &str) -> Result<Value> {
    let (width, dtype) = (net.width(queries)?, net.dtype);
    let layer = Layer {
        rows: 3 * width,
        weight: net.weights.values(&format!("{name}.in_proj_weight"), &[3 * width, width])?,
        bias: Some(net.weights.values(&format!("{name}.in_proj_bias"), &[3 * width])?),
    };
    // The values do not see the positions.
    let mut of_positions = layer.columns(0..width);
    of_positions.weight[2 * width * width..].fill(0.0);
    let share = positions_share(net, positions, &of_positions)?;
    let (projected, size, mut inputs) =
        (net.linear(queries, &layer, Some(share), dtype)?, width / HEADS, Vec::new());
    for (part, operand) in ["queries", "keys", "values"].into_iter().enumerate() {
        let heads = net.view(projected, part * width, [1, HEADS, QUERIES, size], [0, size, 3 * width, 1])?;
        inputs.push((operand, Some(heads)));
    }
    let mixed = net.call(
        &DenseAttention { scale: (size as f32).sqrt().recip(), causal: false, window: None, log_sums: false },
        &inputs,
    )?;
    let mixed = net.reshaped(mixed, &[QUERIES, width])?;
    net.linear(mixed, &net.layer(&format!("{name}.out_proj"), [width; 2], true)?, None, F32)
}

fn layer(
    net: &mut Net<'_>,
    name: &str,
    [queries, positions, boxes, memory]: [Value; 4],
    sides: [usize; 3],
) -> Result<Value> {
    let (width, points, norm) = (
        net.width(queries)?,
        HEADS * POINTS.iter().sum::<usize>(),
        Rowwise { eps: 1e-5, ..Rowwise::copy(net.dtype) },
    );
    let mixed = self_attention(net, queries, positions, &format!("{name}.self_attn"))?;
    let queries = net.norm(norm, mixed, &format!("{name}.norm1"), &[("addend", Some(queries))])?;

    let offsets = net.layer(&format!("{name}.cross_attn.sampling_offsets"), [2 * points, width], true)?;
    let logits = net.layer(&format!("{name}.cross_attn.attention_weights"), [points, width], true)?;
    let both = Layer::stacked(&[offsets, logits]);
    let share = positions_share(net, positions, &both)?;
    let projected = net.linear(queries, &both, Some(share), F32)?;
    let gate = net.layer(&format!("{name}.gateway.gate"), [2 * width; 2], true)?;
    let mix = net.linear(queries, &Layer { bias: gate.bias.clone(), ..gate.columns(0..width) }, None, F32)?;
    let inputs = [("memory", Some(memory)), ("projected", Some(projected)), ("boxes", Some(boxes))];
    let sampled = net.call(&DeformableAttention { sides, points: POINTS, heads: HEADS }, &inputs)?;

    let mix = net.linear(sampled, &gate.columns(width..2 * width), Some(mix), F32)?;
    let inputs = [("addend", Some(sampled)), ("mix", Some(net.reshaped(mix, &[QUERIES, 2, width])?))];
    let queries = net.norm(norm, queries, &format!("{name}.gateway.norm"), &inputs)?;

    let inner = net.weights.rows(&format!("{name}.linear1.weight"))?;
    let x = net.hidden(queries, &format!("{name}.linear1"), inner)?;
    let x = net.linear(x, &net.layer(&format!("{name}.linear2"), [width, inner], true)?, None, F32)?;
    net.norm(
        Rowwise { limit: Some(65504.0), ..norm },
        x,
        &format!("{name}.norm2"),
        &[("addend", Some(queries))],
    )
}

/// Each query's logits and its box.
pub fn decode(net: &mut Net<'_>, memory: Value, sides: [usize; 3], classes: usize) -> Result<(Value, Value)> {
    let width = net.width(memory)?;
    let scorer = net.layer("decoder.enc_score_head_group.0", [classes, width], true)?;
    let border_score = scorer.bias.iter().flatten().fold(f32::MIN, |best, &bias| best.max(bias));
    let scores = net.linear(memory, &scorer, None, F32)?;
    let select = SelectQueries { sides, count: QUERIES, border_score };
    let [selected, anchors] = net.program.call(&select, &[("memory", memory), ("scores", scores)])?;

    let mut queries = net.operand(selected, None)?;
    let mut boxes = shifted(net, queries, "decoder.enc_bbox_head_group.0", anchors, 0.0)?;
    let positions = mlp(net, boxes, "decoder.query_pos_head", width, None)?;
    let positions = net.rowwise(Rowwise { limit: Some(10.0), ..Rowwise::copy(net.dtype) }, positions, &[])?;

    let (steps, mut base, mut statistics, mut edges) = (steps(net)?, boxes, boxes, None);
    for index in 0..LAYERS {
        let previous = (index > 0).then_some(queries);
        queries = layer(
            net,
            &format!("decoder.decoder.layers.{index}"),
            [queries, positions, boxes, memory],
            sides,
        )?;
        // The next layer needs the boxes only after its self-attention.
        let is_last = index + 1 == LAYERS;
        if index == 0 {
            base =
                net.aside(FIRST_BOXES, |net| shifted(net, queries, "decoder.pre_bbox_head", boxes, 1e-5))?;
        }
        [boxes, statistics] = net.aside(if is_last { 0 } else { BOXES }, |net| {
            let x = net.operand(queries, previous)?;
            let summed = mlp(net, x, &format!("decoder.dec_bbox_head.{index}"), 4 * BINS, edges)?;
            let logits = net.reshaped(*edges.insert(summed), &[QUERIES, 4, BINS])?;
            Ok(net.program.call(&DecodeEdges, &[("boxes", base), ("logits", logits), ("steps", steps)])?)
        })?;
    }
    let scorer = net.layer(&format!("decoder.dec_score_head.{}", LAYERS - 1), [classes, width], true)?;
    let scores = net.aside(BOXES, |net| net.linear(queries, &scorer, None, F32))?;

    // A box's quality is one number, which every class gets.
    let name = format!("decoder.decoder.lqe_layers.{}.reg_conf.layers", LAYERS - 1);
    let inner = net.weights.rows(&format!("{name}.0.weight"))?;
    let (x, once) = (
        net.hidden(statistics, &format!("{name}.0"), inner)?,
        net.layer(&format!("{name}.1"), [1, inner], true)?,
    );
    let repeated = Layer {
        rows: classes,
        weight: once.weight.repeat(classes),
        bias: once.bias.map(|bias| bias.repeat(classes)),
    };
    Ok((net.linear(x, &repeated, Some(scores), F32)?, boxes))
}
