//! The step loop: token ids in, token ids out.

use std::hash::{BuildHasher, RandomState};

use raddle_core::{Download, mix_bits};
use raddle_nn::{Sample, SampleSettings};

use crate::inputs::Draw;
use crate::runner::{LOGPROB_WORD, Runner, TOKEN_WORD};
use crate::{Error, GenerateOptions, Model, Result};

/// Generates for one sequence at a time. A prompt that starts as the last sequence did reuses that part.
pub struct Engine {
    runner: Runner,
    /// The tokens that the runner's state has read.
    cached: Vec<u32>,
    /// Two, as the next token is on its way before this one has been read.
    downloads: [Download; 2],
}

/// A generated token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Token {
    /// Its id.
    pub id: u32,
    /// Its log-probability under the model, before penalties, temperature and filters.
    pub logprob: f32,
}

impl Engine {
    /// An engine with an empty cache.
    pub fn new(model: Model) -> Result<Self> {
        let runner = Runner::new(model)?;
        let downloads = [Download::new(runner.chosen())?, Download::new(runner.chosen())?];
        Ok(Self { runner, cached: Vec::new(), downloads })
    }

    /// The model.
    pub fn model(&self) -> &Model {
        self.runner.model()
    }

    /// Empties the cache, so that the next prompt is read in full.
    pub fn forget(&mut self) {
        self.cached.clear();
    }

    /// Starts to continue `prompt`. The tokens end only at `max_tokens` or with the context: stop tokens and
    /// stop strings are the caller's to find.
    pub fn generate(&mut self, prompt: &[u32], options: &GenerateOptions) -> Result<Tokens<'_>> {
        let settings = options.settings(&self.model().defaults)?;
        let context = self.model().context();
        if prompt.is_empty() {
            return Err(Error::Request("the prompt has no tokens; give some text to continue".into()));
        } else if prompt.len() >= context {
            return Err(Error::PromptTooLong { tokens: prompt.len(), context });
        }
        self.check_ids(prompt)?;

        let uses_history = self.prepare_history(prompt, &settings)?;
        let seed = options.seed.unwrap_or_else(|| RandomState::new().hash_one(0));
        // The last token is read again even if it is cached, as its logits are not.
        let shared = self.cached.iter().zip(&prompt[..prompt.len() - 1]).take_while(|(a, b)| a == b).count();
        let reused = self.rewind(shared)?;
        Ok(Tokens {
            limit: options.max_tokens.unwrap_or(context).min(context - prompt.len()),
            engine: self,
            prompt: prompt.to_vec(),
            reused,
            draw: Draw { settings, seed, uses_history },
            generated: Vec::new(),
            queued: 0,
            failed: false,
        })
    }

    /// The log-probability of each token but the first, given those before it.
    pub fn score(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        let (length, context) = (tokens.len(), self.model().context());
        if length > context {
            return Err(Error::Request(format!(
                "a window of {length} tokens does not fit the model's context of {context}; choose a shorter one"
            )));
        }
        self.check_ids(tokens)?;
        self.rewind(0)?;
        let logprobs = self.runner.score(tokens)?;
        match logprobs.iter().position(|logprob| logprob.is_nan()) {
            Some(index) => Err(Error::NotANumber { position: index + 1 }),
            None => Ok(logprobs),
        }
    }

    fn rewind(&mut self, wanted: usize) -> Result<usize> {
        let kept = self.runner.state().rewind(self.cached.len(), wanted)?;
        self.cached.truncate(kept);
        Ok(kept)
    }

    fn check_ids(&self, tokens: &[u32]) -> Result<()> {
        let vocab = self.model().vocab();
        match tokens.iter().find(|&&token| token as usize >= vocab) {
            Some(token) => Err(Error::Request(format!(
                "the text has token {token}, but `vocab_size` in config.json is {vocab}; \
                 use the tokenizer that belongs to this model"
            ))),
            None => Ok(()),
        }
    }

    /// Marks the prompt's tokens for the penalties, and says whether there are any.
    fn prepare_history(&self, prompt: &[u32], settings: &SampleSettings) -> Result<bool> {
        let penalties = [settings.repetition_penalty, settings.presence_penalty, settings.frequency_penalty];
        if penalties == [1.0, 0.0, 0.0] {
            return Ok(false);
        }
        let mut history = vec![0; self.model().vocab()];
        prompt.iter().for_each(|&token| history[token as usize] = Sample::IN_PROMPT);
        self.runner.history().write(&history)?;
        Ok(true)
    }
}

/// The tokens of one answer. Dropping it stops the generation.
pub struct Tokens<'a> {
    engine: &'a mut Engine,
    prompt: Vec<u32>,
    reused: usize,
    draw: Draw,
    limit: usize,
    generated: Vec<u32>,
    /// The steps given to the device. Step `i` chooses token `i` of the answer.
    queued: usize,
    failed: bool,
}

impl Tokens<'_> {
    /// The prompt.
    pub fn prompt(&self) -> &[u32] {
        &self.prompt
    }

    /// How many of the prompt's tokens were in the cache.
    pub fn reused(&self) -> usize {
        self.reused
    }

    fn queue_step(&mut self) -> Result<()> {
        let Engine { runner, downloads, .. } = &mut *self.engine;
        let draw = Draw { seed: mix_bits(self.draw.seed).wrapping_add(self.queued as u64), ..self.draw };
        match self.queued {
            0 => runner.prefill(self.reused, &self.prompt[self.reused..], draw)?,
            step => runner.decode(self.prompt.len() + step - 1, draw)?,
        }
        downloads[self.queued % 2].start()?;
        self.queued += 1;
        Ok(())
    }

    fn advance(&mut self) -> Result<Token> {
        // A GPU gets its next step before the host looks at this one, so that it never waits for the host.
        let index = self.generated.len();
        let ahead = usize::from(self.engine.runner.is_gpu());
        while self.queued < self.limit.min(index + 1 + ahead) {
            self.queue_step()?;
        }
        let words = self.engine.downloads[index % 2].wait::<i32>()?;
        let position = self.prompt.len() + index;
        let id = u32::try_from(words[TOKEN_WORD]).map_err(|_| Error::NotANumber { position })?;
        self.generated.push(id);
        Ok(Token { id, logprob: f32::from_bits(words[LOGPROB_WORD] as u32) })
    }
}

impl Iterator for Tokens<'_> {
    type Item = Result<Token>;

    fn next(&mut self) -> Option<Result<Token>> {
        if self.failed || self.generated.len() == self.limit {
            return None;
        }
        // Set first, so that a panic also leaves the cache untrusted.
        self.failed = true;
        Some(self.advance().inspect(|_| self.failed = false))
    }
}

impl Drop for Tokens<'_> {
    fn drop(&mut self) {
        if self.failed {
            self.engine.forget();
        } else if self.queued > 0 {
            self.engine.cached = [&self.prompt[..], &self.generated[..self.queued - 1]].concat();
        }
    }
}
