//! `/v1/responses`, with no stored state: each request brings its whole history.

mod writer;

use serde_json::{Value, json};

use self::writer::ResponseWriter;
use super::conversation::Conversation;
use super::messages::{self, PastCall, Turn};
use super::{Fields, Writer, new_id, now, sampling, tools};
use crate::ServedModel;
use crate::error::Result;
use crate::generation::Job;

/// The fields of a request that its response repeats.
const REPEATED: [&str; 10] = [
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "reasoning",
    "temperature",
    "text",
    "tool_choice",
    "tools",
    "top_p",
];

pub(super) fn read(model: &ServedModel, fields: &mut Fields) -> Result<(Job, Box<dyn Writer>)> {
    let mut response = json!({
        "id": new_id("resp_"), "object": "response", "created_at": now(), "model": model.name(),
        "status": "in_progress", "error": null, "incomplete_details": null, "output": [], "usage": null,
        "store": false, "parallel_tool_calls": true, "tool_choice": "auto", "tools": [],
    });
    for name in REPEATED {
        if let Some(value) = fields.rest().get(name) {
            response[name] = value.clone();
        }
    }
    let included: Vec<String> = fields.take("include")?.unwrap_or_default();
    if included.iter().any(|part| part.ends_with("logprobs")) {
        return Err(fields.unsupported("include", "cannot have logprobs; /v1/chat/completions gives them"));
    }

    let turns = read_turns(model, fields)?;
    let mut conversation = Conversation::read(fields, turns)?;
    conversation.set_effort(model, &mut fields.object("reasoning")?, "effort")?;
    let mut text = fields.object("text")?;
    let schema = tools::schema_of(text.object("format")?)?;
    text.finish()?;
    let mut job = conversation.job(model, fields, schema)?;
    job.options.max_tokens = sampling::token_limit(fields, "max_output_tokens")?;
    Ok((job, Box::new(ResponseWriter::new(response))))
}

fn read_turns(model: &ServedModel, fields: &mut Fields) -> Result<Vec<Turn>> {
    let said = |role: &str, text| Turn { role: role.into(), content: Some(text), ..Turn::default() };
    let mut turns = Vec::from_iter(fields.take("instructions")?.map(|text| said("system", text)));
    match fields.value("input") {
        Some(Value::String(text)) => turns.push(said("user", text)),
        Some(Value::Array(items)) if !items.is_empty() => {
            for item in Fields::of_each("input", items)? {
                add_item(&mut turns, read_item(model, item)?);
            }
        }
        _ => return Err(fields.error("input", "must be a string or a list of at least one item")),
    }
    Ok(turns)
}

fn read_item(model: &ServedModel, mut item: Fields) -> Result<Turn> {
    let assistant = Turn { role: "assistant".into(), ..Turn::default() };
    match item.take::<String>("type")?.as_deref().unwrap_or("message") {
        "message" => Turn::read(&model.tokenizer, item),
        "reasoning" => Ok(Turn { reasoning: messages::text(&mut item, "content")?, ..assistant }),
        "function_call" => {
            Ok(Turn { calls: vec![PastCall::read(item.take("call_id")?, &mut item)?], ..assistant })
        }
        "function_call_output" => {
            let output =
                messages::text(&mut item, "output")?.ok_or_else(|| item.error("output", "is required"))?;
            let tool_call_id = item.take("call_id")?;
            Ok(Turn { role: "tool".into(), content: Some(output), tool_call_id, ..Turn::default() })
        }
        other => {
            let fault =
                format!("is {other:?}, not message, reasoning, function_call or function_call_output");
            Err(item.unsupported("type", fault))
        }
    }
}

/// The reasoning, text and calls of one answer are separate items here, but one message to a template.
fn add_item(turns: &mut Vec<Turn>, item: Turn) {
    match turns.last_mut() {
        Some(last)
            if last.role == "assistant"
                && item.role == "assistant"
                && item.reasoning.is_none()
                && (last.content.is_none() || item.content.is_none()) =>
        {
            last.content = last.content.take().or(item.content);
            last.calls.extend(item.calls);
        }
        _ => turns.push(item),
    }
}
