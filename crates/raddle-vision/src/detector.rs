//! A model on a device, and the steps before and after it.

use raddle_core::{Arena, DType, Device, DeviceChoice, Executable, Spec, Tensor, invalid};
use raddle_models::gtr::Gtr;
use raddle_models::hub::locate_file;

use crate::resize::resized;
use crate::{Picture, Result};

/// ImageNet's, for red, green and blue.
const MEANS: [f32; 3] = [0.485, 0.456, 0.406];
const DEVIATIONS: [f32; 3] = [0.229, 0.224, 0.225];
const MOST_DETECTIONS: usize = 300;

/// How a detector is loaded.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct DetectorOptions {
    /// Where it runs: in f32 on the CPU, and in f16 on a GPU.
    pub device: DeviceChoice,
    /// The side of the square to which pictures are stretched: a multiple of 32 from 160 to 4096. The default is 640.
    pub size: usize,
}

impl Default for DetectorOptions {
    fn default() -> Self {
        Self { device: DeviceChoice::Auto, size: 640 }
    }
}

/// One object in a picture.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Detection {
    /// Its class, from 0.
    pub class_id: usize,
    /// That class's name.
    pub label: String,
    /// From 0 to 1.
    pub score: f32,
    /// Left, top, right and bottom, in the picture's pixels. They may lie outside it.
    #[serde(rename = "box")]
    pub corners: [f32; 4],
}

/// GTR, as one graph from pixels to boxes.
pub struct Detector {
    executable: Executable,
    labels: Vec<String>,
    input: Tensor,
    /// The backbone's three streams, the logits and the boxes.
    outputs: Vec<Tensor>,
}

impl Detector {
    /// Loads a checkpoint: a file, a folder with one, or on the Hub `OWNER/NAME` or `OWNER/NAME/FILE`.
    pub fn load(model: &str) -> Result<Self> {
        Self::load_with(model, DetectorOptions::default())
    }

    /// The same, with options.
    pub fn load_with(model: &str, options: DetectorOptions) -> Result<Self> {
        Self::load_on(model, Device::open(options.device)?, options.size)
    }

    /// The same on an open device, whose tensors it then copies with no wait.
    #[doc(hidden)]
    pub fn load_on(model: &str, device: Device, size: usize) -> Result<Self> {
        if !Gtr::SIDES.contains(&size) || !size.is_multiple_of(32) {
            return Err(invalid!(
                "`--size` is {size}, but must be a multiple of 32 from {} to {}",
                Gtr::SIDES.start(),
                Gtr::SIDES.end()
            )
            .into());
        }
        let model = Gtr::open(&locate_file(model)?)?;
        let (input, dtype) = (
            device.zeros(Spec::new(DType::F32, [3, size, size]))?,
            if device == Device::Cpu { DType::F32 } else { DType::F16 },
        );
        let (mut graph, mut outputs) =
            (model.graph(&input, dtype, &|weights| weights.to(&device))?, Vec::new());
        for value in graph.features.into_iter().chain([graph.logits, graph.boxes]) {
            let tensor = device.zeros(graph.program.spec(value)?.clone())?;
            graph.program.store(value, &tensor)?;
            outputs.push(tensor);
        }
        Ok(Self {
            executable: Arena::new(&device).compile(&graph.program)?,
            labels: model.labels(),
            input,
            outputs,
        })
    }

    /// Each class's name.
    pub fn labels(&self) -> &[String] {
        &self.labels
    }

    /// The device that it runs on.
    pub fn device(&self) -> Device {
        self.input.device()
    }

    /// A picture as the model reads it: stretched and normalized, as f32 of `[3, size, size]` on the host.
    pub fn normalize(&self, picture: &Picture) -> Result<Tensor> {
        let bytes = resized(&picture.0, self.input.spec().shape()[1]);
        let plane = |channel: usize| {
            bytes[channel..]
                .iter()
                .step_by(3)
                .map(move |&byte| (f32::from(byte) / 255.0 - MEANS[channel]) / DEVIATIONS[channel])
        };
        Ok(Tensor::from_slice(&Vec::from_iter((0..3).flat_map(plane)), self.input.spec().shape())?)
    }

    /// The graph's own tensors, which each run overwrites.
    #[doc(hidden)]
    pub fn outputs(&self) -> &[Tensor] {
        &self.outputs
    }

    /// Queues the graph, and gives them.
    #[doc(hidden)]
    pub fn run(&mut self, normalized: &Tensor) -> Result<&[Tensor]> {
        self.input.copy_from(normalized)?;
        self.executable.run()?;
        Ok(&self.outputs)
    }

    /// The backbone's streams after blocks 4, 8 and 12, for a normalized picture on any device. Each is f32 of
    /// `[size / 16, size / 16, width]`, on the detector's device.
    pub fn features(&mut self, normalized: &Tensor) -> Result<Vec<Tensor>> {
        let side = self.input.spec().shape()[1] / 16;
        let copied = |stream: &Tensor| {
            let copy = stream.device().zeros(stream.spec().clone())?;
            copy.copy_from(stream)?;
            Ok(copy.view(0, Spec::new(DType::F32, [side, side, stream.spec().shape()[1]]))?)
        };
        self.run(normalized)?[..3].iter().map(copied).collect()
    }

    /// The best 300 pairs of a box and a class that score above `threshold`, best first. A box can appear under
    /// two classes, and none is suppressed.
    pub fn detect(&mut self, picture: &Picture, threshold: f32) -> Result<Vec<Detection>> {
        if !(0.0..=1.0).contains(&threshold) {
            return Err(invalid!("`--threshold` is {threshold}, but must be from 0 to 1").into());
        }
        let outputs = self.run(&self.normalize(picture)?)?;
        let (logits, boxes, classes) =
            (outputs[3].to_vec::<f32>()?, outputs[4].to_vec::<f32>()?, self.labels.len());
        if !logits.iter().chain(&boxes).all(|value| value.is_finite()) {
            return Err(invalid!("the model gave NaN or infinity; on a GPU it may have passed the range of f16, so try `--device cpu`").into());
        }
        let scored = logits.iter().map(|logit| 1.0 / (1.0 + (-logit).exp())).enumerate();
        let mut kept = Vec::from_iter(scored.filter(|&(_, score)| score > threshold));
        kept.sort_by(|a, b| logits[b.0].total_cmp(&logits[a.0]));
        let sides = <[u32; 2]>::from(picture.size());
        let found = |(pair, score): (usize, f32)| {
            let (own, class_id) = (&boxes[pair / classes * 4..], pair % classes);
            let corner = |at: usize| {
                (own[at % 2] + own[2 + at % 2].max(0.0) * if at < 2 { -0.5 } else { 0.5 })
                    * sides[at % 2] as f32
            };
            Detection {
                class_id,
                label: self.labels[class_id].clone(),
                score,
                corners: std::array::from_fn(corner),
            }
        };
        Ok(kept.into_iter().take(MOST_DETECTIONS).map(found).collect())
    }
}
