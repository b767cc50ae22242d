//! Offline jobs in OpenAI's batch format.
//!
//! A first pass over the input checks and tokenizes every line, and keeps a few numbers of each. The second
//! reads the lines again in the order of their tokens, so that those with a common prefix run together.

mod input;
mod order;
mod output;
mod plan;

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use futures_util::stream::{self, StreamExt};
use raddle_engine::Health;
use serde::Serialize;
use serde_json::Value;

use self::input::{Identity, Input, Line, Place};
use self::output::Output;
use crate::error::{ApiError, Result};
use crate::generation::{CompiledJob, Generation, Usage};
use crate::protocol::{Events, Writer};
use crate::{Error, ServedModel};

/// The order in which a job's lines go to the engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// Lines with a common prefix together.
    Prefix,
    /// As in the file.
    Arrival,
}

/// What a run has done, at its end or so far.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// The lines of the input that are not blank.
    pub lines: usize,
    /// Those that an earlier run had answered.
    pub resumed: usize,
    /// Those that this run answered.
    pub answered: usize,
    /// Those that have an error record.
    pub failed: usize,
    /// The tokens of the answered prompts.
    pub prompt_tokens: usize,
    /// The prompt tokens that the engine computed.
    pub computed_tokens: u64,
    /// The prompt tokens that it took from its cache.
    pub cached_tokens: u64,
    /// The tokens of the answers.
    pub completion_tokens: usize,
    /// Times that a sequence gave its pages up for others.
    pub preemptions: u64,
    /// The time of both passes, with the model already loaded.
    pub seconds: f64,
}

/// A job whose files are open.
pub struct Batch {
    input: Input,
    output: Output,
}

impl Batch {
    /// Opens the input, and the output to resume or to create. Faults of either show before a model loads.
    pub fn open(input: &Path, output: &Path) -> Result<Self, Error> {
        Ok(Self { input: Input::open(input)?, output: Output::open(output)? })
    }

    /// Answers each line that the output has no answer to, with `in_flight` of them in the engine at a time.
    /// `progress` is called after the first pass and after each record.
    pub fn run(
        self,
        model: ServedModel,
        order: Order,
        in_flight: usize,
        mut progress: impl FnMut(&Summary),
    ) -> Result<Summary, Error> {
        let start = Instant::now();
        let Self { input, mut output } = self;
        let (places, mut summary) = plan::plan(&model, &input, &mut output, order)?;
        progress(&summary);

        let (model, input) = (Arc::new(model), Arc::new(input));
        let prepare_on_a_thread = |place| {
            let (model, input) = (model.clone(), input.clone());
            tokio::task::spawn_blocking(move || prepare(&model, &input, place))
        };
        crate::runtime()?.block_on(async {
            // Lines are prepared side by side, but enter the engine in order.
            let prepared = stream::iter(places).map(prepare_on_a_thread).buffered(2 * crate::cores());
            let answers = prepared.map(|task| {
                let Prepared { number, identity, work } =
                    task.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))?;
                let started =
                    work.and_then(|(job, writer)| Ok((Generation::start(&model, job, None)?, writer)));
                Ok((number, identity, started))
            });
            let answers = answers.map(|started: Result<_, Error>| async {
                let (number, identity, started) = started?;
                Ok::<_, Error>((number, identity, answer(started).await))
            });
            let mut answers = answers.buffer_unordered(in_flight.max(1));
            while let Some((number, identity, outcome)) = answers.next().await.transpose()? {
                match outcome {
                    Ok((body, usage)) => {
                        output.answer(&identity, body)?;
                        summary.answered += 1;
                        summary.prompt_tokens += usage.prompt;
                        summary.completion_tokens += usage.completion;
                    }
                    Err(error) => {
                        check_engine(&model)?;
                        output.error(number, Some(&identity.custom_id), &error)?;
                        summary.failed += 1;
                    }
                }
                progress(&summary);
            }
            output.sync().and_then(|()| check_engine(&model))
        })?;

        let stats = model.backend.stats();
        (summary.computed_tokens, summary.cached_tokens) = (stats.prefill_tokens, stats.cached_tokens);
        (summary.preemptions, summary.seconds) = (stats.preemptions, start.elapsed().as_secs_f64());
        Ok(summary)
    }
}

/// After a fatal error every line would fail, through no fault of its own.
fn check_engine(model: &ServedModel) -> Result<(), Error> {
    match model.backend.health() {
        Health::Failed(cause) => Err(Error::Engine(format!("{cause}; run the command again to resume"))),
        _ => Ok(()),
    }
}

struct Prepared {
    number: usize,
    identity: Identity,
    work: Result<(CompiledJob, Box<dyn Writer>)>,
}

fn prepare(model: &ServedModel, input: &Input, place: Place) -> Result<Prepared, Error> {
    let Line { identity, asked } = Line::parse(model, &input.read(place)?).map_err(|_| input.changed())?;
    let work = asked.and_then(|asked| Ok((asked.job.compile(model)?, asked.writer)));
    Ok(Prepared { number: place.number, identity, work })
}

async fn answer(started: Result<(Generation, Box<dyn Writer>)>) -> Result<(Value, Usage), ApiError> {
    let (mut generation, mut writer) = started?;
    while let Some(update) = generation.next().await? {
        writer.update(update, generation.usage(), &mut Events::default())?;
    }
    Ok((writer.whole(generation.usage()), generation.usage()))
}
