//! OpenAI's messages, in the form that a model's template can render.

use raddle_engine::text::{Chat, Message, TextError, Tokenizer};
use serde_json::{Value, json};

use super::Fields;
use crate::error::Result;

const ROLES: [&str; 4] = ["system", "user", "assistant", "tool"];

/// One message, checked.
#[derive(Default)]
pub(super) struct Turn {
    pub role: String,
    pub content: Option<String>,
    pub reasoning: Option<String>,
    pub calls: Vec<PastCall>,
    pub tool_call_id: Option<String>,
    pub name: Option<String>,
}

pub(super) struct PastCall {
    pub id: Option<String>,
    pub name: String,
    pub arguments: String,
}

impl Turn {
    pub fn read(tokenizer: &Tokenizer, mut fields: Fields) -> Result<Self> {
        let knows = |role: &str| {
            [format!("'{role}'"), format!("\"{role}\"")]
                .iter()
                .any(|quoted| tokenizer.template_mentions(quoted))
        };
        // Templates pass over a role that they do not know, and its text would be lost.
        let role = match fields.require::<String>("role")? {
            role if ROLES.contains(&role.as_str()) || knows(&role) => role,
            role if role == "developer" => "system".into(),
            role => {
                let fault = format!("is {role:?}, but must be developer or one of {}", ROLES.join(", "));
                return Err(fields.error("role", fault));
            }
        };
        if let Some(name) =
            ["audio", "function_call"].into_iter().find(|&name| fields.rest().contains_key(name))
        {
            return Err(fields.unsupported(name, "is not supported; leave it out"));
        }
        let content = text(&mut fields, "content")?;
        if content.is_none() && role != "assistant" {
            return Err(fields.error("content", "is required"));
        }
        let read_call = |mut call: Fields| PastCall::read(call.take("id")?, &mut call.object("function")?);
        Ok(Self {
            role,
            content,
            reasoning: fields.take("reasoning")?.or(fields.take("reasoning_content")?),
            calls: fields.objects("tool_calls")?.into_iter().map(read_call).collect::<Result<_>>()?,
            tool_call_id: fields.take("tool_call_id")?,
            name: fields.take("name")?,
        })
    }

    fn message(&self, absent_content: &Value, parse_arguments: bool) -> Message {
        let content = self.content.as_deref().map_or_else(|| absent_content.clone(), Value::from);
        let mut message = Message::new(&self.role, content);
        let optional = [
            ("reasoning", &self.reasoning),
            ("reasoning_content", &self.reasoning),
            ("tool_call_id", &self.tool_call_id),
            ("name", &self.name),
        ];
        for (field, text) in optional {
            if let Some(text) = text {
                message = message.with(field, text.as_str());
            }
        }
        // Llama's template takes even an empty list for a call.
        match self.calls.is_empty() {
            true => message,
            false => message.with(
                "tool_calls",
                Value::from_iter(self.calls.iter().map(|call| call.json(parse_arguments))),
            ),
        }
    }
}

impl PastCall {
    pub fn read(id: Option<String>, function: &mut Fields) -> Result<Self> {
        let arguments = match function.value("arguments") {
            Some(Value::String(text)) if !text.trim().is_empty() => text,
            Some(Value::String(_)) | None => "{}".into(),
            Some(value) => value.to_string(),
        };
        Ok(Self { id, name: function.require("name")?, arguments })
    }

    fn json(&self, parse_arguments: bool) -> Value {
        // Arguments that a token limit cut short are no JSON, and stay text.
        let parsed = parse_arguments.then(|| self.arguments.parse::<Value>().ok()).flatten();
        let arguments = parsed.unwrap_or_else(|| self.arguments.as_str().into());
        json!({"id": self.id, "type": "function", "function": {"name": self.name, "arguments": arguments}})
    }
}

/// A field that is text or a list of parts, which are joined by line breaks.
pub(super) fn text(fields: &mut Fields, name: &str) -> Result<Option<String>> {
    let read_part = |mut part: Fields| match part.require::<String>("type")?.as_str() {
        "text" | "input_text" | "output_text" | "reasoning_text" => part.require::<String>("text"),
        "refusal" => part.require("refusal"),
        other => Err(part.unsupported("type", format!("is {other:?}, but the model reads only text"))),
    };
    match fields.value(name) {
        None => Ok(None),
        Some(Value::String(text)) => Ok(Some(text)),
        Some(Value::Array(parts)) => {
            let parts = Fields::of_each(&fields.path(name), parts)?.into_iter().map(read_part);
            Ok(Some(parts.collect::<Result<Vec<_>>>()?.join("\n")))
        }
        Some(_) => Err(fields.error(name, "must be a string or a list of parts")),
    }
}

/// The prompt for `chat` with these turns as its messages.
pub(super) fn render(tokenizer: &Tokenizer, mut chat: Chat, turns: &[Turn]) -> Result<String> {
    // A template that does not test for a null would print it as "None", or fail.
    let tests_for_null =
        ["content is none", "content'] is none"].iter().any(|test| tokenizer.template_mentions(test));
    let absent_content = if tests_for_null { Value::Null } else { "".into() };
    let mut attempt = |parse_arguments| {
        chat.messages = turns.iter().map(|turn| turn.message(&absent_content, parse_arguments)).collect();
        tokenizer.chat_prompt(&chat)
    };
    // Most templates need a call's arguments as an object. DeepSeek's fail on anything but a string.
    Ok(match attempt(true) {
        Err(error @ TextError::Template { .. }) if turns.iter().any(|turn| !turn.calls.is_empty()) => {
            attempt(false).map_err(|_| error)
        }
        rendered => rendered,
    }?)
}
