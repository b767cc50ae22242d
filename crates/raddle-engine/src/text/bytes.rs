//! The tokenizer of a model that has only a config: a token for each byte, and two that frame a turn.

use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::{AddedToken, Tokenizer};

use super::decode::gpt2_byte;
use super::{Result, TextError};

const START: &str = "<|im_start|>";
pub(super) const END: &str = "<|im_end|>";
pub(super) const TEMPLATE: &str = "{% for message in messages %}\
    <|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n\
    {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

pub(super) fn pipeline() -> Result<Tokenizer> {
    let entry = |letter: char| Some((letter.to_string(), u32::from(gpt2_byte(letter)?)));
    let vocab: Vocab = ByteLevel::alphabet().into_iter().filter_map(entry).collect();
    let model = BPE::builder().vocab_and_merges(vocab, Vec::new()).build().map_err(TextError::tokenizer)?;
    let spelling = ByteLevel::default().add_prefix_space(false).use_regex(false);
    let mut pipeline = Tokenizer::new(model);
    pipeline.with_pre_tokenizer(Some(spelling)).with_decoder(Some(spelling));
    pipeline
        .add_tokens([START, END].map(|name| AddedToken::from(name, true)))
        .map_err(TextError::tokenizer)?;
    Ok(pipeline)
}
