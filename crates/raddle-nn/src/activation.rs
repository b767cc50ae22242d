//! The functions that operators can apply to their results. `activation.cuh` mirrors it.

use raddle_core::Source;

use crate::{sigmoid, simd};

pub(crate) const HEADER: Source = source!("activation.cuh");

/// A function of each element.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    /// `x`
    #[default]
    Identity,
    /// `max(x, 0)`, which keeps a NaN.
    Relu,
    /// `x * sigmoid(x)`
    Silu,
}

impl Activation {
    pub(crate) fn exactly(self, x: f64) -> f64 {
        match self {
            Self::Relu if x < 0.0 => 0.0,
            Self::Identity | Self::Relu => x,
            Self::Silu => x * sigmoid(x),
        }
    }

    pub(crate) fn apply(self, values: &mut [f32]) {
        match self {
            Self::Identity => {}
            Self::Relu => values.iter_mut().for_each(|x| *x = if *x < 0.0 { 0.0 } else { *x }),
            Self::Silu => values.chunks_mut(256).for_each(|gates| {
                let results = &mut [1.0; 256][..gates.len()];
                simd::gate_by_silu(results, gates);
                gates.copy_from_slice(results);
            }),
        }
    }
}
