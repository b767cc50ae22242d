//! Log-probabilities in the two shapes that OpenAI has for them.

use raddle_engine::ScoredToken;
use raddle_engine::text::Tokenizer;
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::error::Result;

/// JSON has no infinity.
fn finite(logprob: f32) -> f32 {
    logprob.max(-9999.0)
}

/// The engine rounds a token's score and the list of alternatives separately. Clients such as lm-eval find
/// the greedy tokens by testing the two for equality, so the list's number stands for both.
fn own_logprob(token: &ScoredToken) -> f32 {
    token.top.iter().find(|&&(id, _)| id == token.id).map_or(token.logprob, |&(_, logprob)| logprob)
}

/// One entry of a chat's `logprobs.content`.
pub(super) fn chat_entry(tokenizer: &Tokenizer, token: &ScoredToken) -> Result<Value> {
    let describe = |&(id, logprob): &(u32, f32)| {
        let bytes = tokenizer.token_bytes(id)?;
        Ok(json!({"token": String::from_utf8_lossy(&bytes), "logprob": finite(logprob), "bytes": bytes}))
    };
    let mut entry = describe(&(token.id, own_logprob(token)))?;
    entry["top_logprobs"] = token.top.iter().map(describe).collect::<Result<_>>()?;
    Ok(entry)
}

/// The parallel lists of a completion.
#[derive(Clone, Default, Serialize)]
pub(super) struct Columns {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f64>>,
    top_logprobs: Vec<Option<Map<String, Value>>>,
    text_offset: Vec<usize>,
    /// The characters of all tokens so far.
    #[serde(skip)]
    offset: usize,
}

impl Columns {
    /// The first token of a prompt has no score.
    pub fn push(&mut self, tokenizer: &Tokenizer, id: u32, score: Option<&ScoredToken>) -> Result<()> {
        let bytes = tokenizer.token_bytes(id)?;
        self.text_offset.push(self.offset);
        self.offset += bytes.iter().filter(|&&byte| byte & 0xC0 != 0x80).count();
        self.tokens.push(name(bytes));
        self.token_logprobs.push(score.map(|score| finite(own_logprob(score)).into()));
        self.top_logprobs.push(score.map(|score| alternatives(tokenizer, score)).transpose()?);
        Ok(())
    }

    /// Gives up the entries so far. Offsets go on from where they are.
    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self { offset: self.offset, ..Self::default() })
    }
}

/// The likeliest tokens and the chosen one.
fn alternatives(tokenizer: &Tokenizer, score: &ScoredToken) -> Result<Map<String, Value>> {
    let mut top = Map::new();
    for &(id, logprob) in score.top.iter().chain(&[(score.id, score.logprob)]) {
        top.entry(name(tokenizer.token_bytes(id)?)).or_insert(finite(logprob).into());
    }
    Ok(top)
}

/// Parts of characters are spelled out, since as U+FFFD they would all be the same key.
fn name(bytes: Vec<u8>) -> String {
    String::from_utf8(bytes).unwrap_or_else(|error| format!("bytes:{}", error.as_bytes().escape_ascii()))
}
