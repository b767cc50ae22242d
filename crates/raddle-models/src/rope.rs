//! Rotary position embeddings: how fast each pair of a head's channels turns.
//!
//! An angle is a frequency times a position, so a last-bit difference in a frequency grows along the
//! context. The arithmetic here therefore rounds to f32 at the same steps as transformers does.

use std::f64::consts::TAU;

/// A model's rotary position embedding.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rope {
    /// The base of the geometric series of frequencies.
    pub theta: f64,
    /// How the frequencies are slowed to reach a longer context.
    pub scaling: Scaling,
}

/// A way to stretch RoPE past the context that a model was first trained on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scaling {
    /// The frequencies as they are.
    None,
    /// Slows every pair alike.
    Linear {
        /// How many times slower.
        factor: f64,
    },
    /// Slows the slow pairs, keeps the fast ones and blends by turn count in between.
    Llama3 {
        /// How many times slower the slow pairs become.
        factor: f64,
        /// The context before stretching.
        original_context: usize,
        /// A pair with fewer turns than this over the original context is slowed in full.
        low_freq_factor: f64,
        /// A pair with more turns than this is kept.
        high_freq_factor: f64,
    },
    /// Slows the slow pairs, keeps the fast ones, blends by pair index in between and sharpens attention.
    Yarn {
        /// How many times slower the slow pairs become.
        factor: f64,
        /// The context before stretching.
        original_context: usize,
        /// A pair with more turns than this over the original context is kept.
        beta_fast: f64,
        /// A pair with fewer turns than this is slowed in full.
        beta_slow: f64,
        /// Whether the blend is widened to start and end on whole pairs.
        truncate: bool,
        /// The factor on every cosine and sine.
        attention_factor: f64,
    },
}

impl Rope {
    /// Radians per position for each of the `head_size / 2` pairs: transformers' `inv_freq`.
    pub fn frequencies(&self, head_size: usize) -> Vec<f32> {
        (0..head_size / 2).map(|pair| self.frequency(pair, head_size)).collect()
    }

    /// The factor on every cosine and sine.
    pub fn scale(&self) -> f32 {
        match self.scaling {
            Scaling::Yarn { attention_factor, .. } => attention_factor as f32,
            Scaling::None | Scaling::Linear { .. } | Scaling::Llama3 { .. } => 1.0,
        }
    }

    fn frequency(&self, pair: usize, head_size: usize) -> f32 {
        let exponent = (2 * pair) as f32 / head_size as f32;
        // Raising in f64 and rounding once gives the same bits with every platform's math library.
        let positions_per_radian = f64::from(self.theta as f32).powf(exponent.into()) as f32;
        let unscaled = positions_per_radian.recip();

        match self.scaling {
            Scaling::None => unscaled,
            Scaling::Linear { factor } => unscaled / factor as f32,
            Scaling::Llama3 { factor, original_context, low_freq_factor: low, high_freq_factor: high } => {
                let wavelength = unscaled.recip() * TAU as f32;
                let turns = wavelength.recip() * original_context as f32;
                if turns >= high as f32 {
                    return unscaled;
                }
                let kept = ((turns - low as f32) / (high - low) as f32).max(0.0);
                (1.0 - kept) * unscaled / factor as f32 + kept * unscaled
            }
            Scaling::Yarn { factor, original_context, beta_fast, beta_slow, truncate, .. } => {
                let pair_with_turns = |turns: f64| {
                    head_size as f64 * (original_context as f64 / (turns * TAU)).ln()
                        / (2.0 * self.theta.ln())
                };
                let (first, last) = (pair_with_turns(beta_fast), pair_with_turns(beta_slow));
                let (first, last) = if truncate { (first.floor(), last.ceil()) } else { (first, last) };
                let kept = 1.0 - ramp(pair, first.max(0.0), last.min((head_size - 1) as f64));
                (factor as f32 * positions_per_radian).recip() * (1.0 - kept) + unscaled * kept
            }
        }
    }
}

/// Rises from 0 at `first` to 1 at `last`.
fn ramp(index: usize, first: f64, last: f64) -> f32 {
    let length = if first == last { 0.001 } else { last - first };
    ((index as f32 - first as f32) / length as f32).clamp(0.0, 1.0)
}
