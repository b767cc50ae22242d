//! Chooses the next token.

mod cases;
mod cpu;
mod reference;
mod settings;

use raddle_core::Access::{In, InOut, Out};
use raddle_core::check::Case;
use raddle_core::{
    Arg, Config, Cost, DType, GpuInfo, HostArgs, Launch, Op, Operand, Operands, Plan, Result, Signature,
    Spec, mix_bits, require,
};
pub use settings::SampleSettings;

/// Draws one token from each row of logits, and gives its log-probability under the unchanged logits.
///
/// Each row has its [`SampleSettings`] and a 64-bit seed, low word first. The token is the one with the
/// highest score plus Gumbel noise among those that the filters keep, and the noise is a hash of the seed and
/// the token. So every device makes the same choice, and each draw needs a new seed.
///
/// Penalties read row `slots[row]` of `history`, or none if the slot is -1. Its entry for a token is
/// [`Sample::IN_PROMPT`] if the prompt has it, plus [`Sample::GENERATED`] for each time it was drawn; the call
/// counts its own draw. No two rows may name the same slot.
///
/// A row whose logits or scores are no distribution (NaN, +∞, or only -∞) gives token -1 and NaN.
#[derive(Clone, Copy, Debug)]
pub struct Sample;

impl Sample {
    /// The mark in `history` of a token in the prompt.
    pub const IN_PROMPT: i32 = 1;
    /// What each draw of a token adds to its entry in `history`.
    pub const GENERATED: i32 = 2;
}

/// A validated call of [`Sample`].
pub struct Problem {
    rows: usize,
    vocab: usize,
    /// The rows of `history`, or 0 without it.
    histories: usize,
}

/// The seed of `row`, from the words of `seeds`.
fn seed(seeds: &[i32], row: usize) -> u64 {
    u64::from(seeds[2 * row] as u32) | u64::from(seeds[2 * row + 1] as u32) << 32
}

/// Standard Gumbel noise.
fn noise(seed: u64, token: usize) -> f32 {
    // Small values give the large noise that lets a rare token win, so those are the ones kept finely spaced.
    let uniform = (mix_bits(mix_bits(seed).wrapping_add(token as u64)) | 1) as f32 / u64::MAX as f32;
    -(-(-uniform.min(1f32.next_down())).ln_1p()).ln()
}

impl Op for Sample {
    const SIGNATURE: Signature = Signature {
        name: "sample",
        summary: "one token from each row of logits, with penalties, temperature, top-k, top-p and min-p",
        gpu_needs: None,
        operands: &[
            Operand::new(In, "logits", &["rows", "vocab"], &[DType::F32]),
            Operand::new(In, "settings", &["rows", "fields"], &[DType::F32]),
            Operand::new(In, "seeds", &["rows", "words"], &[DType::I32]),
            Operand::new(In, "slots", &["rows"], &[DType::I32]).optional(),
            Operand::new(InOut, "history", &["histories", "vocab"], &[DType::I32]).optional(),
            Operand::new(Out, "tokens", &["rows"], &[DType::I32]),
            Operand::new(Out, "logprobs", &["rows"], &[DType::F32]),
        ],
    };
    type Problem = Problem;

    fn problem(&self, inputs: &Operands) -> Result<Problem> {
        let (fields, words) = (inputs.dim("fields")?, inputs.dim("words")?);
        require!(
            fields == SampleSettings::FIELDS,
            "`settings` has {fields} fields, not {}",
            SampleSettings::FIELDS
        );
        require!(words == 2, "a seed has 2 words, not {words}");
        require!(inputs.has("slots") == inputs.has("history"), "`slots` and `history` come together");
        let histories = if inputs.has("history") { inputs.dim("histories")? } else { 0 };
        Ok(Problem { rows: inputs.dim("rows")?, vocab: inputs.dim("vocab")?, histories })
    }

    fn outputs(p: &Problem) -> Vec<Spec> {
        vec![Spec::new(DType::I32, [p.rows]), Spec::new(DType::F32, [p.rows])]
    }

    fn cost(p: &Problem) -> Cost {
        Cost { operations: 0.0, bytes: (p.rows * p.vocab * size_of::<f32>()) as f64 }
    }

    fn cases() -> Result<Vec<Case>> {
        cases::all()
    }

    fn reference(p: &Problem, io: HostArgs<'_>) -> Result<()> {
        reference::run(p, io)
    }

    fn cpu(p: &Problem, io: HostArgs<'_>) -> Result<()> {
        cpu::run(p, io)
    }

    fn configs(_: &Problem, _: &GpuInfo) -> Vec<Config> {
        vec![Config::new("groups", &[("threads", 512)])]
    }

    fn plan(p: &Problem, config: &Config, _: &GpuInfo) -> Result<Plan> {
        // As in `sample.cu`.
        const GROUP_TOKENS: usize = 128;
        const SUMMARY_BYTES: usize = 32;
        let (threads, groups) = (config.get("threads")?, p.vocab.div_ceil(GROUP_TOKENS));

        let mut plan = Plan::default();
        let mut fields: Vec<Arg> = ["logits", "settings", "seeds", "slots", "history", "tokens", "logprobs"]
            .map(Arg::Operand)
            .into();
        fields.push(plan.reserve(p.rows * groups * GROUP_TOKENS * size_of::<f32>()));
        fields.push(plan.reserve(p.rows * groups * SUMMARY_BYTES));
        fields.push(plan.reserve(p.rows * groups.next_multiple_of(threads / 32) * size_of::<f32>()));
        fields.extend([Arg::Fault, Arg::Int(p.vocab), Arg::Int(p.histories)]);
        for (entry, blocks) in [("score_tokens", groups.div_ceil(threads / 32)), ("choose_token", 1)] {
            let launch = Launch::new(source!("sample.cu"), entry, [p.rows, blocks, 1], threads);
            plan.launches.push(launch.dependent().args([Arg::Struct(fields.clone())]));
        }
        Ok(plan)
    }
}
