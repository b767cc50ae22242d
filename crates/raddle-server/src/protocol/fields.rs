//! Takes a request apart field by field, so that every error names its field.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use serde::de::DeserializeOwned;
use serde_json::{Map, Number, Value};

use crate::ServedModel;
use crate::error::{ApiError, Result};

/// Options of OpenAI and vLLM that would change the answer, each with the JSON of the value that would not.
/// A route that honours one takes it before this list is applied.
const UNSUPPORTED: &[(&str, &str)] = &[
    ("allowed_token_ids", "null"),
    ("audio", "null"),
    ("background", "false"),
    ("bad_words", "[]"),
    ("best_of", "1"),
    ("cache_salt", "null"),
    ("chat_template", "null"),
    ("context_management", "[]"),
    ("continue_final_message", "false"),
    ("conversation", "null"),
    ("documents", "[]"),
    ("echo", "false"),
    ("function_call", "\"none\""),
    ("functions", "[]"),
    ("guided_choice", "null"),
    ("guided_grammar", "null"),
    ("guided_json", "null"),
    ("guided_regex", "null"),
    ("include_reasoning", "true"),
    ("include_stop_str_in_output", "false"),
    ("length_penalty", "1"),
    ("logits_processors", "[]"),
    ("logprobs", "false"),
    ("max_completion_tokens", "null"),
    ("max_output_tokens", "null"),
    ("max_tokens", "null"),
    ("max_tool_calls", "null"),
    ("min_tokens", "0"),
    ("modalities", "[\"text\"]"),
    ("moderation", "null"),
    ("n", "1"),
    ("previous_response_id", "null"),
    ("prompt", "null"),
    ("prompt_embeds", "null"),
    ("prompt_logprobs", "null"),
    ("response_format", "null"),
    ("return_token_ids", "false"),
    ("return_tokens_as_token_ids", "false"),
    ("structural_tag", "null"),
    ("structured_outputs", "null"),
    ("suffix", "\"\""),
    ("thinking_token_budget", "null"),
    ("tools", "[]"),
    ("top_logprobs", "0"),
    ("truncate_prompt_tokens", "null"),
    ("truncation", "\"disabled\""),
    ("typical_p", "1"),
    ("use_beam_search", "false"),
    ("verbosity", "\"medium\""),
    ("web_search_options", "null"),
];

/// Options that cannot change an answer.
const HARMLESS: &[&str] = &[
    "metadata",
    "prediction",
    "priority",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "store",
    "stream_options",
    "user",
];

/// Bounds what clients can write to the log, in names and in characters of each.
const MOST_WARNINGS: usize = 64;

pub(crate) fn parse_json(text: &[u8]) -> Result<Value> {
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    serde_json::from_slice(text).map_err(|error| {
        let message = match error.to_string() {
            cause if cause.starts_with("recursion limit") => "the JSON is nested more than 127 deep".into(),
            cause => format!("the request is not JSON in UTF-8: {cause}"),
        };
        ApiError::bad_request(message).with_code("invalid_json")
    })
}

/// The fields of an object that have not been taken yet. A null counts as absent.
pub(crate) struct Fields {
    /// What goes before a field's name, such as `messages[2].`.
    prefix: String,
    rest: Map<String, Value>,
}

impl Fields {
    pub fn of_root(value: Value) -> Result<Self> {
        let root =
            Self::of("", value).map_err(|_| ApiError::bad_request("the request must be a JSON object"))?;
        Ok(Self { prefix: String::new(), ..root })
    }

    pub fn of_request(model: &ServedModel, body: Value) -> Result<Self> {
        let mut fields = Self::of_root(body)?;
        match fields.take::<String>("model")? {
            Some(name) if !name.is_empty() => model.check_name(&name).map(|()| fields),
            _ => Ok(fields),
        }
    }

    pub fn of(path: &str, value: Value) -> Result<Self> {
        let Value::Object(mut rest) = value else { return Err(ApiError::field(path, "must be an object")) };
        rest.retain(|_, value| !value.is_null());
        Ok(Self { prefix: format!("{path}."), rest })
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn error(&self, name: &str, fault: impl AsRef<str>) -> ApiError {
        ApiError::field(&self.path(name), fault)
    }

    pub fn unsupported(&self, name: &str, fault: impl AsRef<str>) -> ApiError {
        self.error(name, fault).with_code("unsupported_parameter")
    }

    pub fn value(&mut self, name: &str) -> Option<Value> {
        self.rest.shift_remove(name)
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let Some(value) = self.value(name) else { return Ok(None) };
        let number = as_number(&value);
        let parsed = serde_json::from_value(value)
            .or_else(|cause| number.and_then(|number| serde_json::from_value(number).ok()).ok_or(cause));
        parsed.map_err(|cause| self.error(name, format!("is not valid: {cause}")))
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.take(name)?.ok_or_else(|| self.error(name, "is required"))
    }

    pub fn flag(&mut self, name: &str, default: bool) -> Result<bool> {
        Ok(self.take(name)?.unwrap_or(default))
    }

    /// An absent object has no fields.
    pub fn object(&mut self, name: &str) -> Result<Self> {
        Self::of(&self.path(name), self.value(name).unwrap_or_else(|| Map::new().into()))
    }

    /// An absent list is empty.
    pub fn objects(&mut self, name: &str) -> Result<Vec<Self>> {
        let items = self.take(name)?.unwrap_or_default();
        Self::of_each(&self.path(name), items)
    }

    pub fn of_each(path: &str, items: Vec<Value>) -> Result<Vec<Self>> {
        items
            .into_iter()
            .enumerate()
            .map(|(index, item)| Self::of(&format!("{path}[{index}]"), item))
            .collect()
    }

    pub fn rest(&self) -> &Map<String, Value> {
        &self.rest
    }

    /// Refuses what is left if it would change the answer. Unknown fields pass, as in vLLM, with a warning.
    pub fn finish(self) -> Result<()> {
        for (name, value) in &self.rest {
            match UNSUPPORTED.iter().find(|(known, _)| known == name) {
                Some((_, neutral)) if !equals(value, neutral) => {
                    let fault = match name.starts_with("guided_") || name == "structured_outputs" {
                        true => {
                            "is not supported; give a JSON Schema in `response_format`, or `text.format` for responses"
                        }
                        false => "is not supported on this route; leave it out",
                    };
                    return Err(self.unsupported(name, fault));
                }
                None if !HARMLESS.contains(&name.as_str()) => warn_once(name),
                _ => {}
            }
        }
        Ok(())
    }
}

/// The number in `"5"` or `5.0`. Data frames write whole numbers in these ways, and vLLM takes them.
fn as_number(value: &Value) -> Option<Value> {
    let number = match value {
        Value::String(text) => text.parse::<Number>().ok()?,
        other => other.as_number()?.clone(),
    };
    let whole = number.as_f64().filter(|&real| number.is_f64() && real == real as i64 as f64);
    Some(whole.map_or(number.into(), |whole| (whole as i64).into()))
}

fn equals(value: &Value, json: &str) -> bool {
    match value.as_f64() {
        Some(number) => json.parse() == Ok(number),
        None => json.parse::<Value>().is_ok_and(|other| other == *value),
    }
}

fn warn_once(name: &str) {
    static WARNED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let name: String = name.chars().take(MOST_WARNINGS).collect();
    let mut warned = WARNED.lock().unwrap_or_else(PoisonError::into_inner);
    if warned.len() < MOST_WARNINGS && warned.insert(name.clone()) {
        tracing::warn!("requests have the unknown field {name:?}, which is ignored");
    }
}
