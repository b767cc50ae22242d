//! `/v1/chat/completions`

use raddle_engine::text::Tokenizer;
use serde_json::{Value, json};

use super::conversation::Conversation;
use super::{Envelope, Events, Fields, Writer, logprobs, sampling, tools};
use crate::ServedModel;
use crate::error::Result;
use crate::generation::{Finish, Job, Update, Usage};
use crate::parse::Delta;

pub(super) fn read(
    model: &ServedModel,
    fields: &mut Fields,
    streams: bool,
) -> Result<(Job, Box<dyn Writer>)> {
    let mut conversation = Conversation::read_chat(model, fields)?;
    conversation.set_effort(model, fields, "reasoning_effort")?;
    let schema = tools::schema_of(fields.object("response_format")?)?;
    let mut job = conversation.job(model, fields, schema)?;
    job.choices = sampling::choices(fields)?;
    job.options.max_tokens = sampling::token_limit(fields, "max_completion_tokens")?
        .or(sampling::token_limit(fields, "max_tokens")?);
    job.top_logprobs = sampling::alternatives(fields, "top_logprobs")?.unwrap_or(0);
    let scores = fields.flag("logprobs", false)?;
    if job.top_logprobs > 0 && !scores {
        return Err(fields.error("top_logprobs", "needs `logprobs` to be true"));
    }
    let object = if streams { "chat.completion.chunk" } else { "chat.completion" };
    let writer = ChatWriter {
        envelope: Envelope::read(model, fields, "chatcmpl-", object, streams)?,
        scorer: scores.then(|| model.tokenizer.clone()),
        choices: vec![Choice::default(); job.choices],
    };
    Ok((job, Box::new(writer)))
}

struct ChatWriter {
    envelope: Envelope,
    /// Present if the request wants log-probabilities.
    scorer: Option<Tokenizer>,
    choices: Vec<Choice>,
}

/// What has not been sent of one answer.
#[derive(Clone, Default)]
struct Choice {
    reasoning: String,
    content: String,
    calls: Vec<Call>,
    /// How many calls have begun, sent or not.
    call_count: usize,
    logprobs: Vec<Value>,
    finish: Option<Finish>,
}

#[derive(Clone)]
struct Call {
    index: usize,
    /// The id and the name, unless an earlier chunk had them.
    head: Option<(String, String)>,
    arguments: String,
}

impl Choice {
    fn add(&mut self, delta: Delta) {
        match delta {
            Delta::Reasoning(text) => self.reasoning += &text,
            Delta::Content(text) => self.content += &text,
            Delta::Call { id, name } => {
                self.calls.push(Call {
                    index: self.call_count,
                    head: Some((id, name)),
                    arguments: String::new(),
                });
                self.call_count += 1;
            }
            Delta::Arguments(arguments) => match self.calls.last_mut() {
                Some(call) => call.arguments += &arguments,
                None => self.calls.push(Call { index: self.call_count - 1, head: None, arguments }),
            },
        }
    }

    /// Takes what is unsent, as a chunk's `delta` or an answer's `message`.
    fn take(&mut self, index: usize, is_chunk: bool, is_first: bool) -> Value {
        let rest = Self { call_count: self.call_count, ..Self::default() };
        let Self { reasoning, content, calls, logprobs, finish, .. } = std::mem::replace(self, rest);
        let mut message = match is_first {
            true if reasoning.is_empty() && calls.is_empty() => json!({"role": "assistant", "content": ""}),
            true => json!({"role": "assistant", "content": null}),
            false => json!({}),
        };
        if !content.is_empty() {
            message["content"] = content.into();
        }
        if !reasoning.is_empty() {
            // vLLM renamed the field, and clients read either.
            message["reasoning"] = reasoning.as_str().into();
            message["reasoning_content"] = reasoning.into();
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into_iter().map(|call| call.json(is_chunk)).collect();
        }
        let logprobs = (!logprobs.is_empty()).then(|| json!({"content": logprobs}));
        let key = if is_chunk { "delta" } else { "message" };
        json!({"index": index, key: message, "logprobs": logprobs, "finish_reason": finish})
    }
}

impl Call {
    fn json(self, is_chunk: bool) -> Value {
        let mut call = match self.head {
            Some((id, name)) => json!({"id": id, "type": "function", "function": {"name": name}}),
            None => json!({}),
        };
        call["function"]["arguments"] = self.arguments.into();
        if is_chunk {
            call["index"] = self.index.into();
        }
        call
    }
}

impl Writer for ChatWriter {
    fn update(&mut self, update: Update, usage: Usage, stream: &mut Events) -> Result<()> {
        let choice = &mut self.choices[update.choice];
        update.deltas.into_iter().for_each(|delta| choice.add(delta));
        if let (Some(tokenizer), Some(token)) = (&self.scorer, &update.token) {
            choice.logprobs.push(logprobs::chat_entry(tokenizer, token)?);
        }
        choice.finish = update.finish;
        if self.envelope.streams {
            self.envelope.chunk(choice.take(update.choice, true, update.started.is_some()), usage, stream);
        }
        Ok(())
    }

    fn end(&mut self, outcome: Result<Usage>, stream: &mut Events) {
        self.envelope.end(outcome, stream);
    }

    fn whole(&mut self, usage: Usage) -> Value {
        let choices =
            self.choices.iter_mut().enumerate().map(|(index, choice)| choice.take(index, false, true));
        self.envelope.around(choices.collect(), Some(usage))
    }
}
