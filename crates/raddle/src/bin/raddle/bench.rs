//! `raddle bench`

use std::num::NonZeroUsize;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Args;
use raddle::GenerateOptions;
use raddle_core::mix_bits;
use raddle_engine::{Engine, Model, WeightSource};
use raddle_lab::median;
use raddle_models::hub::{self, Files};
use serde::Serialize;

use crate::model::ModelArguments;
use crate::terminal::{print_json, say};

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelArguments,
    /// The tokens of the prompt, and so the depth at which decoding starts
    #[arg(long, default_value = "2048", value_name = "N")]
    context: NonZeroUsize,
    /// The tokens to decode in each run
    #[arg(long, default_value = "64", value_name = "N")]
    tokens: NonZeroUsize,
    /// The runs to take the median of, after one to warm up
    #[arg(long, default_value = "3", value_name = "N")]
    runs: NonZeroUsize,
    /// Use seeded random weights, for which the model needs only its config.json
    #[arg(long)]
    random_weights: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    model: String,
    device: String,
    dtype: String,
    context: usize,
    tokens: usize,
    prefill_ms: f64,
    decode_ms: f64,
    /// The weights, keys and values that a token reads, midway through a run.
    decode_bytes: usize,
    bandwidth_gb_per_s: f64,
    floor_ms: f64,
    floor_share: f64,
}

impl Arguments {
    pub fn run(self) -> Result<()> {
        let report = self.measure()?;
        if self.json {
            return print_json(&report);
        }
        let Report { model, device, dtype, context, prefill_ms, decode_ms, floor_ms, .. } = &report;
        say!("{model} in {dtype} on {device}, at context {context}")?;
        say!("prefill {prefill_ms:10.3} ms          {:.0} tokens/s", *context as f64 * 1e3 / prefill_ms)?;
        say!("decode  {decode_ms:10.3} ms a token  {:.1} tokens/s", 1e3 / decode_ms)?;
        let (gigabytes, rate) = (report.decode_bytes as f64 / 1e9, report.bandwidth_gb_per_s);
        say!("floor   {floor_ms:10.3} ms a token  {gigabytes:.3} GB at {rate:.0} GB/s")?;
        Ok(say!("decode runs at {:.1}% of the floor", 100.0 * report.floor_share)?)
    }

    fn measure(&self) -> Result<Report> {
        let (context, tokens) = (self.context.get(), self.tokens.get());
        let (files, source) = match self.random_weights {
            true => (Files::ConfigOnly, WeightSource::Random),
            false => (Files::All, WeightSource::Checkpoint),
        };
        let model = Model::load(&hub::locate(&self.model.model, files)?, source, &self.model.options())?;
        ensure!(
            context.saturating_add(tokens) < model.context(),
            "`--context` {context} and `--tokens` {tokens} must add up to less than the model's context of {}",
            model.context()
        );
        let (device, dtype) = (model.device().clone(), model.dtype());
        let decode_bytes = model.decode_bytes(context + tokens.div_ceil(2));

        let mut engine = Engine::new(model)?;
        self.time_run(&mut engine, 0)?;
        let runs = (1..=self.runs.get()).map(|run| self.time_run(&mut engine, run as u64));
        let (prefills, decodes) = runs.collect::<Result<(Vec<f64>, Vec<f64>)>>()?;
        // On the CPU the probe takes the model's place. A GPU is slower for a while after it frees much memory.
        if device.gpu_info().is_none() {
            drop(engine);
        }
        let bandwidth = raddle_lab::bandwidth(&device, decode_bytes.min(4 << 30))?;

        let (decode_ms, floor_ms) = (median(decodes), decode_bytes as f64 / bandwidth * 1e3);
        Ok(Report {
            model: self.model.model.clone(),
            device: device.name().to_owned(),
            dtype: dtype.to_string(),
            context,
            tokens,
            prefill_ms: median(prefills),
            decode_ms,
            decode_bytes,
            bandwidth_gb_per_s: bandwidth / 1e9,
            floor_ms,
            floor_share: floor_ms / decode_ms,
        })
    }

    /// The milliseconds to the first token of a random prompt, and for each token after it.
    fn time_run(&self, engine: &mut Engine, seed: u64) -> Result<(f64, f64)> {
        let vocab = engine.model().vocab() as u64;
        let token = |index| (mix_bits(seed << 32 | index as u64) % vocab) as u32;
        let prompt: Vec<u32> = (0..self.context.get()).map(token).collect();
        let mut options = GenerateOptions::default();
        (options.max_tokens, options.seed) = (Some(1 + self.tokens.get()), Some(seed));
        engine.forget();

        let start = Instant::now();
        let mut tokens = engine.generate(&prompt, &options)?;
        tokens.next().transpose()?;
        let prefill = start.elapsed();
        tokens.try_for_each(|token| token.map(drop))?;
        let decode = (start.elapsed() - prefill).div_f64(self.tokens.get() as f64);
        Ok((prefill.as_secs_f64() * 1e3, decode.as_secs_f64() * 1e3))
    }
}
