//! Runs the sequences of one request, and turns the engine's events into text.

use std::sync::Arc;

use raddle_engine::text::TextStream;
use raddle_engine::{Constraint, Event, FinishReason, GenerateOptions, Request, ScoredToken};
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::{self, UnboundedReceiver};

use crate::ServedModel;
use crate::error::{ApiError, Result};
use crate::grammar::{Grammar, Guide};
use crate::parse::{Delta, Parser};

/// What a request asks of the model, whatever its route.
#[derive(Default)]
pub(crate) struct Job {
    pub prompts: Vec<Vec<u32>>,
    /// How many answers each prompt gets.
    pub choices: usize,
    pub options: GenerateOptions,
    pub stop_tokens: Vec<u32>,
    pub logit_bias: Vec<(u32, f32)>,
    pub top_logprobs: usize,
    pub prompt_logprobs: bool,
    /// Whether the answer goes on with the prompt's text, so that a leading space counts.
    pub continues_text: bool,
    /// The special tokens that give text.
    pub shown: Arc<[u32]>,
    pub grammar: Option<Grammar>,
    pub parser: Parser,
}

impl Job {
    pub fn sequences(&self) -> usize {
        self.prompts.len() * self.choices
    }

    /// Compiles the grammar, which can take a while.
    pub fn compile(self, model: &ServedModel) -> Result<CompiledJob> {
        let guide = self.grammar.as_ref().map(|grammar| model.compiler()?.compile(grammar)).transpose()?;
        let guides = vec![guide; self.sequences()];
        Ok(CompiledJob { job: self, guides })
    }
}

pub(crate) struct CompiledJob {
    pub job: Job,
    guides: Vec<Option<Guide>>,
}

#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Finish {
    Stop,
    Length,
    ToolCalls,
}

/// News of one choice. Choices are numbered by prompt, and then within it.
#[derive(Default)]
pub(crate) struct Update {
    pub choice: usize,
    /// In a choice's first update: the prompt's scores, if they were asked for.
    pub started: Option<Vec<ScoredToken>>,
    pub token: Option<ScoredToken>,
    pub deltas: Vec<Delta>,
    pub finish: Option<Finish>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    pub prompt: usize,
    pub cached: usize,
    pub completion: usize,
    pub reasoning: usize,
}

struct Sequence {
    text: TextStream,
    parser: Parser,
    _ticket: Box<dyn Send>,
}

/// A request in the engine. Dropping it cancels whatever still runs.
pub(crate) struct Generation {
    /// Unbounded, so that a slow reader never holds the engine up. The context bounds what it can hold.
    events: UnboundedReceiver<(usize, Event)>,
    /// Each is dropped when it ends.
    sequences: Vec<Option<Sequence>>,
    open: usize,
    choices: usize,
    stop_tokens: Vec<u32>,
    /// For each prompt, the fewest cached tokens of any choice: the others may have reused that one's work.
    cached: Vec<Option<usize>>,
    usage: Usage,
}

impl Generation {
    /// Each sequence keeps one of the `seats` for as long as the engine works on it.
    pub fn start(
        model: &ServedModel,
        CompiledJob { job, guides }: CompiledJob,
        mut seats: Option<OwnedSemaphorePermit>,
    ) -> Result<Self> {
        let (sender, events) = mpsc::unbounded_channel();
        let mut sequences = Vec::new();
        for (index, guide) in guides.into_iter().enumerate() {
            let prompt = &job.prompts[index / job.choices];
            let mut options = job.options.clone();
            options.seed = options.seed.map(|seed| seed.wrapping_add((index % job.choices) as u64));
            let request = Request {
                prompt: prompt.clone(),
                options,
                stop_tokens: job.stop_tokens.clone(),
                logit_bias: job.logit_bias.clone(),
                top_logprobs: job.top_logprobs,
                prompt_logprobs: job.prompt_logprobs,
                constraint: guide.map(|guide| Box::new(guide) as Box<dyn Constraint>),
            };
            let (sender, mut seat) = (sender.clone(), seats.as_mut().and_then(|seats| seats.split(1)));
            let sink = move |event| {
                if matches!(event, Event::Finished(_) | Event::Failed(_)) {
                    drop(seat.take());
                }
                // With no receiver, the ticket is gone too.
                let _ = sender.send((index, event));
            };
            let _ticket = model.backend.submit(request, Box::new(sink))?;
            let context = if job.continues_text { &prompt[..] } else { &[] };
            let text =
                TextStream::new(&model.tokenizer, context, &job.options.stop).showing(job.shown.clone());
            sequences.push(Some(Sequence { text, parser: job.parser.clone(), _ticket }));
        }
        Ok(Self {
            events,
            open: sequences.len(),
            sequences,
            choices: job.choices,
            stop_tokens: job.stop_tokens,
            cached: vec![None; job.prompts.len()],
            usage: Usage { prompt: job.prompts.iter().map(Vec::len).sum(), ..Usage::default() },
        })
    }

    pub fn usage(&self) -> Usage {
        self.usage
    }

    /// The next update, or `None` once every choice has finished.
    pub async fn next(&mut self) -> Result<Option<Update>> {
        while self.open > 0 {
            let lost = || ApiError::internal("the engine stopped before the answer was whole");
            let (choice, event) = self.events.recv().await.ok_or_else(lost)?;
            // Tokens can still be on their way after a stop string.
            let Some(mut sequence) = self.sequences[choice].take() else { continue };
            let update = self.read(&mut sequence, choice, event)?;
            match update.finish {
                Some(_) => self.open -= 1,
                None => self.sequences[choice] = Some(sequence),
            }
            return Ok(Some(update));
        }
        Ok(None)
    }

    fn read(&mut self, sequence: &mut Sequence, choice: usize, event: Event) -> Result<Update> {
        let mut update = Update { choice, ..Update::default() };
        let mut text = String::new();
        match event {
            Event::Started { cached_tokens, prompt } => {
                let cached = &mut self.cached[choice / self.choices];
                *cached = Some(cached_tokens.min(cached.unwrap_or(usize::MAX)));
                self.usage.cached = self.cached.iter().flatten().sum();
                update.started = Some(prompt);
            }
            Event::Token(token) => {
                self.usage.completion += 1;
                self.usage.reasoning += usize::from(sequence.parser.is_reasoning());
                if !self.stop_tokens.contains(&token.id) {
                    let piece = sequence.text.push(token.id).map_err(ApiError::internal)?;
                    (text, update.finish) = (piece.text, piece.stopped.then_some(Finish::Stop));
                }
                update.token = Some(token);
            }
            Event::Finished(reason) => {
                text = sequence.text.finish().map_err(ApiError::internal)?;
                update.finish =
                    Some(if reason == FinishReason::Length { Finish::Length } else { Finish::Stop });
            }
            Event::Failed(error) => {
                tracing::warn!("a request failed: {error}");
                return Err(ApiError::internal(error));
            }
        }
        let parser = &mut sequence.parser;
        update.deltas = parser.push(&text, update.finish.is_some());
        if parser.is_done() || (update.finish == Some(Finish::Stop) && parser.has_calls()) {
            update.finish = Some(Finish::ToolCalls);
        }
        Ok(update)
    }
}
