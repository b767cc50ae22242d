//! GTR: an object detector with a recurrent backbone.

mod backbone;
mod decoder;
mod labels;
mod net;
mod projector;

use std::path::Path;

use net::Net;
use raddle_core::{DType, Program, Spec, Tensor, Value};

use crate::error::{ModelError, Result};
use crate::state_dict::StateDict;

const BACKBONE: &str = "backbone.backbone._model";
/// A tensor that each of GTR's other heads has, and the task of that head.
const OTHER_TASKS: [(&str, &str); 4] = [
    ("decoder.decoder.segmentation_head.", "instance segmentation"),
    ("decoder.keypoint_embedding.", "pose estimation"),
    ("decoder.output_conv2.", "depth estimation"),
    ("head.classifier.", "semantic segmentation"),
];

/// A checkpoint of the detector, whose tensors tell its size.
pub struct Gtr {
    weights: StateDict,
    /// Of the backbone, and of the head.
    width: usize,
    head_width: usize,
    classes: usize,
}

/// One pass over a picture. The results are f32.
pub struct Graph {
    /// The calls.
    pub program: Program,
    /// The streams after blocks 4, 8 and 12, each `[tokens, width]`.
    pub features: [Value; 3],
    /// `[queries, classes]`
    pub logits: Value,
    /// `[queries, 4]`: the center and the size, as shares of the picture.
    pub boxes: Value,
}

impl Gtr {
    /// The least side of a picture that has a token for each query, and the most that is taken.
    pub const SIDES: std::ops::RangeInclusive<usize> = 160..=4096;

    /// Opens a file of `torch.save` or of safetensors. Of several copies of the weights, it takes the moving average.
    pub fn open(path: &Path) -> Result<Self> {
        let mut weights = StateDict::open(path)?;
        let refusal = |found: String| Err(ModelError::NotADetector { path: path.into(), found });
        let mark = format!("{BACKBONE}.blocks.0.attn.gk_proj.0.weight");
        let rank = |prefix: &&str| {
            ["ema", "model", "state_dict"].iter().position(|start| prefix.starts_with(start)).unwrap_or(3)
        };
        let Some(prefix) = weights.names().filter_map(|name| name.strip_suffix(&mark)).min_by_key(rank)
        else {
            return refusal(match (weights.family(), weights.names().next()) {
                (Some(family), _) => format!("libreyolo's {family:?}"),
                (None, Some(name)) => format!("another model, with tensors such as {name:?}"),
                (None, None) => "no dict of tensors".into(),
            });
        };
        weights.prefix = prefix.into();
        let has = |start: &str| {
            weights
                .names()
                .any(|name| name.strip_prefix(&weights.prefix).is_some_and(|name| name.starts_with(start)))
        };
        if let Some((_, task)) = OTHER_TASKS.iter().find(|(start, _)| has(start)) {
            return refusal(format!("GTR for {task}"));
        } else if !has("decoder.") {
            return refusal("GTR's backbone alone".into());
        } else if weights.rows("decoder.pre_bbox_head.layers.2.weight")? == 5 {
            return refusal("GTR for oriented boxes".into());
        }
        let (width, head_width) = (
            weights.rows(&format!("{BACKBONE}.patch_embed.proj.weight"))?,
            weights.rows("encoder.stages.0.1.weight")?,
        );
        let classes = weights.rows("decoder.enc_score_head_group.0.weight")?;
        if [width, head_width].iter().any(|&size| size == 0 || size > 2048 || !size.is_multiple_of(64))
            || !(1..=1 << 16).contains(&classes)
        {
            return refusal(format!("widths of {width} and {head_width}, and {classes} classes"));
        }
        Ok(Self { weights, width, head_width, classes })
    }

    /// Each class's name: the checkpoint's own, or COCO's if there are 80, or else `class_N`.
    pub fn labels(&self) -> Vec<String> {
        let coco = Vec::from_iter(labels::COCO.split(',').map(str::trim).filter(|_| self.classes == 80));
        let named = |class| self.weights.label(class).or(coco.get(class).copied());
        (0..self.classes)
            .map(|class| named(class).map_or_else(|| format!("class_{class}"), String::from))
            .collect()
    }

    /// The pass over `picture`, which is normalized f32 of `[3, side, side]`. Products are in `dtype`, and `place` puts
    /// each host tensor of weights where the program will run.
    pub fn graph(
        &self,
        picture: &Tensor,
        dtype: DType,
        place: &dyn Fn(&Tensor) -> raddle_core::Result<Tensor>,
    ) -> Result<Graph> {
        let (mut net, side) = (
            Net { program: Program::default(), weights: &self.weights, dtype, place },
            picture.spec().shape()[1],
        );
        // Every side is a multiple of 32.
        let runs = net.program.bind(&picture.view(0, Spec::new(DType::F32, [3 * side * side / 32, 32]))?);
        let planes = net.operand(runs, None)?;
        let pixels = net.view(planes, 0, [1, side, side, 3], [0, side, 1, side * side])?;
        let features = backbone::features(&mut net, pixels, self.width)?;
        let memory = projector::memory(&mut net, features, side / 16, self.head_width)?;
        let (logits, boxes) =
            decoder::decode(&mut net, memory, [8, 16, 32].map(|stride| side / stride), self.classes)?;
        Ok(Graph { program: net.program, features, logits, boxes })
    }
}
