use bytemuck::{Pod, Zeroable};

use super::Sample;

/// One row of [`Sample`]'s `settings`. The steps apply in the order of transformers: penalties, temperature,
/// top-k, top-p, min-p. A filter keeps or drops tokens of equal score together, and keeps the best.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct SampleSettings {
    /// Divides the logits. Below [`SampleSettings::COLDEST`], the first of the best tokens is chosen.
    pub temperature: f32,
    /// Keeps this many of the best tokens; below 1, all.
    pub top_k: f32,
    /// Keeps a token if the better ones have less than this share of what top-k left.
    pub top_p: f32,
    /// Keeps the tokens with at least this share of the best one's probability.
    pub min_p: f32,
    /// Divides the positive logits and multiplies the negative ones of tokens in the prompt or drawn since.
    pub repetition_penalty: f32,
    /// Subtracted from the logit of each token that has been drawn.
    pub presence_penalty: f32,
    /// Subtracted once for each time that a token has been drawn.
    pub frequency_penalty: f32,
}

impl Default for SampleSettings {
    /// Draws from the model's own distribution.
    fn default() -> Self {
        Self { temperature: 1.0, top_p: 1.0, repetition_penalty: 1.0, ..Zeroable::zeroed() }
    }
}

impl SampleSettings {
    /// The length of a row.
    pub const FIELDS: usize = size_of::<Self>() / size_of::<f32>();
    /// The lowest temperature that draws at random. Colder ones could overflow the scores.
    pub const COLDEST: f32 = 1e-5;

    /// The settings as a row of the operand.
    pub fn row(self) -> [f32; Self::FIELDS] {
        bytemuck::cast(self)
    }

    pub(super) fn is_random(&self) -> bool {
        self.temperature >= Self::COLDEST
    }

    /// A logit after penalties and temperature, given the token's entry in the history.
    pub(super) fn score(&self, mut logit: f32, history: i32) -> f32 {
        if history > 0 {
            logit =
                if logit > 0.0 { logit / self.repetition_penalty } else { logit * self.repetition_penalty };
        }
        if history >= Sample::GENERATED {
            logit -=
                self.frequency_penalty.mul_add((history / Sample::GENERATED) as f32, self.presence_penalty);
        }
        if self.is_random() { logit / self.temperature } else { logit }
    }
}
