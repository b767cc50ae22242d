//! A model with its tokenizer: text in, text out.

use std::thread;
use std::time::Instant;

use raddle_models::hub::{self, Files};
use serde::Serialize;

use crate::text::{Chat, Message, TextStream, Tokenizer};
use crate::{
    Completion, Engine, Error, Event, GenerateOptions, LoadOptions, Model, Request, Result, Stream,
    WeightSource,
};

/// What a model is asked to continue. Plain text converts to a chat of one message from the user.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Prompt {
    /// A conversation, which goes through the model's chat template.
    Chat(Chat),
    /// Text to continue as it is. The model needs no template.
    Raw(String),
}

impl From<Chat> for Prompt {
    fn from(chat: Chat) -> Self {
        Self::Chat(chat)
    }
}

impl From<&str> for Prompt {
    fn from(message: &str) -> Self {
        Chat::new([Message::user(message)]).into()
    }
}

/// How well a model predicts a text.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Perplexity {
    /// The exponential of the mean negative log-probability of the scored tokens.
    pub perplexity: f64,
    /// The tokens of the text.
    pub tokens: usize,
    /// Those that were scored: all but the first of each window.
    pub scored_tokens: usize,
}

/// A language model that is ready to answer.
///
/// It keeps the keys and values of its latest sequences, so a chat's next turn reads only what is new.
pub struct Llm {
    engine: Engine,
    tokenizer: Tokenizer,
    stop_tokens: Vec<u32>,
}

impl Llm {
    /// Loads a folder or a Hub id, on a GPU if there is one.
    pub fn load(model: &str) -> Result<Self> {
        Self::load_with(model, &LoadOptions::default())
    }

    /// Loads a folder or a Hub id.
    pub fn load_with(model: &str, options: &LoadOptions) -> Result<Self> {
        let folder = hub::locate(model, Files::All)?;
        // Parsing a large vocabulary takes as long as uploading a small model.
        let (model, tokenizer) = thread::scope(|scope| {
            let tokenizer = scope.spawn(|| Tokenizer::load(&folder));
            let model = Model::load(&folder, WeightSource::Checkpoint, options);
            (model, tokenizer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        });
        let (mut model, tokenizer) = (model?, tokenizer?);
        // A model that says nothing of sampling is greedy here, as in transformers.
        model.defaults.temperature.get_or_insert(0.0);
        let stop_tokens = model.eos_token_ids().iter().copied().chain(tokenizer.eos_token_id()).collect();
        Ok(Self { engine: Engine::solo(model)?, tokenizer, stop_tokens })
    }

    /// The longest sequence, prompt and answer together, in tokens.
    pub fn context(&self) -> usize {
        self.engine.model().context()
    }

    /// Generates a whole answer.
    pub fn generate(&mut self, prompt: impl Into<Prompt>, options: &GenerateOptions) -> Result<Completion> {
        self.stream(prompt, options)?.finish()
    }

    /// Starts an answer, to be read as it is made.
    pub fn stream(&mut self, prompt: impl Into<Prompt>, options: &GenerateOptions) -> Result<Stream<'_>> {
        let start = Instant::now();
        let shapes_draws =
            options.top_k.is_some() || options.top_p.or(options.min_p).is_some() || options.seed.is_some();
        if shapes_draws
            && options.temperature.is_none()
            && self.engine.model().defaults.temperature == Some(0.0)
        {
            tracing::warn!(
                "this model always takes the likeliest token unless a temperature is given, so the seed and the filters have no effect"
            );
        }
        let (ids, continues_text) = match prompt.into() {
            Prompt::Chat(chat) => (self.tokenizer.encode_chat(&chat)?, false),
            Prompt::Raw(text) => (self.tokenizer.encode(&text)?, true),
        };
        let text = TextStream::new(&self.tokenizer, if continues_text { &ids } else { &[] }, &options.stop);
        let stop_tokens = if options.ignore_eos { Vec::new() } else { self.stop_tokens.clone() };
        let request = Request { prompt: ids, options: options.clone(), stop_tokens, ..Request::default() };
        Stream::new(&mut self.engine, request, text, start)
    }

    /// Scores `text` in consecutive windows of `window` tokens, each on its own. The last may be shorter.
    pub fn perplexity(&mut self, text: &str, window: usize) -> Result<Perplexity> {
        let ids = self.tokenizer.encode(text)?;
        if window < 2 || ids.len() < 2 {
            let (what, count) = if window < 2 { ("a window", window) } else { ("a text", ids.len()) };
            return Err(Error::Request(format!("perplexity needs {what} of at least 2 tokens, not {count}")));
        }
        let (mut sum, mut scored_tokens) = (0.0, 0);
        for window in ids.chunks(window) {
            let logprobs = self.score(window)?;
            sum += logprobs.iter().copied().map(f64::from).sum::<f64>();
            scored_tokens += logprobs.len();
        }
        Ok(Perplexity { perplexity: (-sum / scored_tokens as f64).exp(), tokens: ids.len(), scored_tokens })
    }

    /// The log-probability of each token but the first, given those before it.
    fn score(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        let (length, context) = (tokens.len(), self.context());
        if length > context {
            return Err(Error::Request(format!(
                "a window of {length} tokens does not fit the model's context of {context}; choose a shorter one"
            )));
        }
        let options = GenerateOptions { max_tokens: Some(0), ..GenerateOptions::default() };
        let id = self.engine.submit(Request {
            prompt: tokens.into(),
            options,
            prompt_logprobs: true,
            ..Request::default()
        })?;
        loop {
            match self.engine.next_event() {
                Some((_, Event::Started { prompt, .. })) => {
                    self.engine.cancel(id);
                    return Ok(prompt.iter().map(|token| token.logprob).collect());
                }
                Some((_, Event::Failed(error))) => return Err(error),
                _ => _ = self.engine.step()?,
            }
        }
    }
}
