//! Turns token ids into text one at a time, at a fixed cost for each.
//!
//! The stream decoder of `tokenizers` sees only text, so it cannot tell half a character from a broken
//! one: it stalls on a run of bad bytes and decodes the run again at every token. This works on bytes.

use std::mem;
use std::sync::Arc;

use tokenizers::{Decoder, DecoderWrapper, Tokenizer};

use super::{Result, TextError};

/// How a vocabulary writes bytes that are not whole characters.
#[derive(Clone, Copy)]
pub(super) enum Spelling {
    /// Every token is bytes, each written as one character of GPT-2's alphabet.
    ByteLevel,
    /// Tokens are text, except for those of the form `<0xF0>`.
    ByteFallback,
    /// Every token is text.
    Text,
}

impl Spelling {
    pub fn of(tokenizer: &Tokenizer) -> Self {
        tokenizer.get_decoder().and_then(Self::find).unwrap_or(Self::Text)
    }

    fn find(decoder: &DecoderWrapper) -> Option<Self> {
        match decoder {
            DecoderWrapper::ByteLevel(_) => Some(Self::ByteLevel),
            DecoderWrapper::ByteFallback(_) => Some(Self::ByteFallback),
            DecoderWrapper::Sequence(steps) => steps.get_decoders().iter().find_map(Self::find),
            _ => None,
        }
    }

    /// The bytes that `token` stands for, or `None` if it is text.
    fn bytes(self, token: &str) -> Option<Vec<u8>> {
        match self {
            Self::ByteLevel => {
                let bytes: Option<_> = token.chars().map(gpt2_byte).collect();
                // An added token need not keep to the alphabet.
                Some(bytes.unwrap_or_else(|| token.into()))
            }
            Self::ByteFallback => {
                let hex = token.strip_prefix("<0x")?.strip_suffix('>').filter(|hex| hex.len() == 2)?;
                Some(vec![u8::from_str_radix(hex, 16).ok()?])
            }
            Self::Text => None,
        }
    }
}

/// In GPT-2's alphabet a visible Latin-1 character is its own byte, and the other 68 bytes follow in
/// order from U+0100.
pub(super) fn gpt2_byte(letter: char) -> Option<u8> {
    let is_visible = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..=0xFF);
    match u8::try_from(letter) {
        Ok(byte) => Some(byte).filter(is_visible),
        Err(_) => (0..=u8::MAX).filter(|byte| !is_visible(byte)).nth(letter as usize - 0x100),
    }
}

pub(super) struct Detokenizer {
    pipeline: Arc<Tokenizer>,
    spelling: Spelling,
    /// The last token that had text. It decides whether the next one keeps its leading space.
    previous: Option<String>,
    characters: Utf8Stream,
    /// The special tokens that do have text, in order.
    shown: Arc<[u32]>,
}

impl Detokenizer {
    /// Starts in the state that decoding `context` would leave.
    pub fn new(pipeline: Arc<Tokenizer>, context: &[u32]) -> Self {
        let spelling = Spelling::of(&pipeline);
        let characters = Utf8Stream::default();
        let mut this = Self { pipeline, spelling, previous: None, characters, shown: Arc::default() };
        // An unfinished character has at most three bytes.
        let last: Vec<_> = context.iter().rev().filter_map(|&id| this.visible_token(id)).take(3).collect();
        for token in last.into_iter().rev() {
            this.characters.push(spelling.bytes(&token).as_deref().unwrap_or(token.as_bytes()));
            this.previous = Some(token);
        }
        this
    }

    pub fn show(&mut self, special_tokens: Arc<[u32]>) {
        self.shown = special_tokens;
    }

    /// The bytes of any token, special ones too, as it reads in the middle of a text.
    pub fn bytes_of(&self, id: u32) -> Result<Vec<u8>> {
        let Some(token) = self.pipeline.id_to_token(id) else { return Ok(Vec::new()) };
        match self.spelling.bytes(&token) {
            Some(bytes) => Ok(bytes),
            None => self.text_after("a", &token).map(String::into_bytes),
        }
    }

    /// The characters that this token completes.
    pub fn push(&mut self, id: u32) -> Result<String> {
        let Some(token) = self.visible_token(id) else { return Ok(String::new()) };
        let bytes = match (self.spelling.bytes(&token), &self.previous) {
            (Some(bytes), _) => bytes,
            (None, Some(previous)) => self.text_after(previous, &token)?.into_bytes(),
            (None, None) => self.decode(&[&token])?.into_bytes(),
        };
        self.previous = Some(token);
        Ok(self.characters.push(&bytes))
    }

    /// U+FFFD if the last character was cut short, and otherwise nothing.
    pub fn finish(&mut self) -> String {
        self.characters.finish()
    }

    /// Special tokens have no text. Nor do the ids with which models pad their vocabulary.
    fn visible_token(&self, id: u32) -> Option<String> {
        let added = self.pipeline.get_added_vocabulary();
        let token = self.pipeline.id_to_token(id);
        token.filter(|token| !added.is_special_token(token) || self.shown.binary_search(&id).is_ok())
    }

    fn text_after(&self, previous: &str, token: &str) -> Result<String> {
        let (before, after) = (self.decode(&[previous])?, self.decode(&[previous, token])?);
        let added = after.strip_prefix(&before).ok_or_else(|| {
            TextError::tokenizer("its decoder rewrites earlier text, so the output cannot be streamed")
        })?;
        Ok(added.into())
    }

    fn decode(&self, tokens: &[&str]) -> Result<String> {
        let Some(decoder) = self.pipeline.get_decoder() else { return Ok(tokens.join(" ")) };
        decoder.decode(tokens.iter().map(|&token| token.into()).collect()).map_err(TextError::tokenizer)
    }
}

/// [`String::from_utf8_lossy`] for bytes that arrive in pieces.
#[derive(Default)]
struct Utf8Stream {
    unfinished: Vec<u8>,
}

impl Utf8Stream {
    fn push(&mut self, bytes: &[u8]) -> String {
        let mut all = mem::take(&mut self.unfinished);
        all.extend_from_slice(bytes);
        let tail = all.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        if str::from_utf8(tail).is_err_and(|error| error.error_len().is_none()) {
            self.unfinished = all.split_off(all.len() - tail.len());
        }
        String::from_utf8_lossy(&all).into_owned()
    }

    fn finish(&mut self) -> String {
        String::from_utf8_lossy(&mem::take(&mut self.unfinished)).into_owned()
    }
}
