//! `/v1/completions`

use std::mem;

use raddle_engine::text::Tokenizer;
use serde::Deserialize;
use serde_json::{Value, json};

use super::logprobs::Columns;
use super::{Envelope, Events, Fields, Writer, sampling, tokenize, tools};
use crate::error::Result;
use crate::generation::{Finish, Job, Update, Usage};
use crate::grammar::{Answer, Grammar};
use crate::parse::{Delta, Thinking};
use crate::{ServedModel, limits};

/// OpenAI's default on this route.
const MAX_TOKENS: usize = 16;

#[derive(Deserialize)]
#[serde(untagged)]
enum Prompt {
    Text(String),
    Ids(Vec<u32>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "it must be a string, a list of token ids, or a list of either")]
enum Prompts {
    One(Prompt),
    Many(Vec<Prompt>),
}

pub(super) fn read(
    model: &ServedModel,
    fields: &mut Fields,
    streams: bool,
) -> Result<(Job, Box<dyn Writer>)> {
    let mut job = sampling::read(model, fields)?;
    job.continues_text = true;
    job.choices = sampling::choices(fields)?;
    if fields.take("best_of")?.is_some_and(|best_of: usize| best_of != job.choices) {
        return Err(fields.unsupported("best_of", "is supported only when it equals `n`"));
    }
    job.options.max_tokens = Some(fields.take("max_tokens")?.unwrap_or(MAX_TOKENS));
    let schema = tools::schema_of(fields.object("response_format")?)?;
    let grammar =
        schema.map(|schema| Grammar::new(Thinking::Over, Answer::Json(schema), None)).transpose()?;
    sampling::constrain(&mut job, fields, grammar)?;

    let (echo, alternatives) = (fields.flag("echo", false)?, sampling::alternatives(fields, "logprobs")?);
    job.top_logprobs = alternatives.unwrap_or(0);
    job.prompt_logprobs = echo && alternatives.is_some();
    let echoes = read_prompts(model, fields, &mut job, echo)?;
    let blank = Choice { logprobs: alternatives.map(|_| Columns::default()), ..Choice::default() };
    let writer = CompletionWriter {
        envelope: Envelope::read(model, fields, "cmpl-", "text_completion", streams)?,
        tokenizer: model.tokenizer.clone(),
        echoes,
        choices: vec![blank; job.sequences()],
    };
    Ok((job, Box::new(writer)))
}

fn read_prompts(model: &ServedModel, fields: &mut Fields, job: &mut Job, echo: bool) -> Result<Vec<Echo>> {
    let prompts = match fields.require("prompt")? {
        Prompts::One(prompt) => vec![prompt],
        Prompts::Many(prompts) => prompts,
    };
    let (sequences, most) = (prompts.len() * job.choices, limits::SEQUENCES);
    if sequences > most {
        return Err(
            fields.error("prompt", format!("and `n` ask for {sequences} answers; the limit is {most}"))
        );
    }
    let add_special_tokens = fields.flag("add_special_tokens", true)?;
    let mut echoes = Vec::new();
    for prompt in prompts {
        let (ids, text) = match prompt {
            Prompt::Text(text) => (model.tokenizer.token_ids(&text, add_special_tokens)?, Some(text)),
            Prompt::Ids(ids) => (ids, None),
        };
        sampling::check_token_ids(model, fields, "prompt", ids.iter())?;
        let Some(&first_token) = ids.first() else { return Err(fields.error("prompt", "has no tokens")) };
        if echo {
            echoes.push(Echo { text: text.map_or_else(|| tokenize::decode(model, &ids), Ok)?, first_token });
        }
        job.prompts.push(ids);
    }
    Ok(echoes)
}

struct Echo {
    text: String,
    /// The engine reports all the others, with their scores.
    first_token: u32,
}

struct CompletionWriter {
    envelope: Envelope,
    tokenizer: Tokenizer,
    /// One for each prompt, or none.
    echoes: Vec<Echo>,
    choices: Vec<Choice>,
}

/// What has not been sent of one answer.
#[derive(Clone, Default)]
struct Choice {
    text: String,
    logprobs: Option<Columns>,
    finish: Option<Finish>,
}

impl Choice {
    fn take(&mut self, index: usize) -> Value {
        let (text, logprobs) = (mem::take(&mut self.text), self.logprobs.as_mut().map(Columns::take));
        json!({"index": index, "text": text, "logprobs": logprobs, "finish_reason": self.finish})
    }
}

impl Writer for CompletionWriter {
    fn update(&mut self, update: Update, usage: Usage, stream: &mut Events) -> Result<()> {
        let prompt = update.choice * self.echoes.len() / self.choices.len();
        let choice = &mut self.choices[update.choice];
        if update.started.is_some() {
            let Some(echo) = self.echoes.get(prompt) else { return Ok(()) };
            choice.text += &echo.text;
            if let Some(columns) = &mut choice.logprobs {
                columns.push(&self.tokenizer, echo.first_token, None)?;
            }
        }
        if let Some(columns) = &mut choice.logprobs {
            for token in update.started.iter().flatten().chain(&update.token) {
                columns.push(&self.tokenizer, token.id, Some(token))?;
            }
        }
        for delta in update.deltas {
            if let Delta::Content(text) = delta {
                choice.text += &text;
            }
        }
        choice.finish = update.finish;
        if self.envelope.streams {
            self.envelope.chunk(choice.take(update.choice), usage, stream);
        }
        Ok(())
    }

    fn end(&mut self, outcome: Result<Usage>, stream: &mut Events) {
        self.envelope.end(outcome, stream);
    }

    fn whole(&mut self, usage: Usage) -> Value {
        let choices = self.choices.iter_mut().enumerate().map(|(index, choice)| choice.take(index));
        self.envelope.around(choices.collect(), Some(usage))
    }
}
