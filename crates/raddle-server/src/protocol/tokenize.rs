//! `/tokenize` and `/detokenize`, as vLLM has them.

use raddle_engine::text::TextStream;
use serde_json::{Value, json};

use super::conversation::Conversation;
use super::{Fields, sampling};
use crate::ServedModel;
use crate::error::Result;

pub(crate) fn tokenize(model: &ServedModel, body: Value) -> Result<Value> {
    let mut fields = Fields::of_request(model, body)?;
    let tokens = if fields.rest().contains_key("messages") {
        Conversation::read_chat(model, &mut fields)?.prompt(model)?.1
    } else {
        let prompt: String = fields.require("prompt")?;
        model.tokenizer.token_ids(&prompt, fields.flag("add_special_tokens", true)?)?
    };
    let spell = |&id: &u32| Ok(String::from_utf8_lossy(&model.tokenizer.token_bytes(id)?).into_owned());
    let spelled = fields.flag("return_token_strs", false)?.then(|| tokens.iter().map(spell).collect());
    let token_strs: Option<Vec<String>> = Option::<Result<_>>::transpose(spelled)?;
    fields.finish()?;
    let context = model.backend.context();
    Ok(json!({"count": tokens.len(), "max_model_len": context, "tokens": tokens, "token_strs": token_strs}))
}

pub(crate) fn detokenize(model: &ServedModel, body: Value) -> Result<Value> {
    let mut fields = Fields::of_request(model, body)?;
    let tokens = sampling::token_ids(model, &mut fields, "tokens")?;
    let prompt = decode(model, &tokens.ok_or_else(|| fields.error("tokens", "is required"))?)?;
    fields.finish()?;
    Ok(json!({"prompt": prompt}))
}

/// The text of tokens, special ones included.
pub(super) fn decode(model: &ServedModel, ids: &[u32]) -> Result<String> {
    let mut stream = TextStream::new(&model.tokenizer, &[], &[]).showing(model.special_tokens.clone());
    let text = ids.iter().map(|&id| Ok(stream.push(id)?.text)).collect::<Result<String>>()?;
    Ok(text + &stream.finish()?)
}
