use std::fmt;
use std::sync::Arc;

use super::decode::Detokenizer;
use super::stop::StopFilter;
use super::{Result, Tokenizer};

/// Turns one sequence's tokens into text as they are generated.
///
/// It holds back half a character, and text that may yet become a stop string. Special tokens and ids
/// that have no token give no text, and bytes that are not UTF-8 give U+FFFD. A token costs the same
/// however many came before it.
pub struct TextStream {
    detokenizer: Detokenizer,
    stops: StopFilter,
}

/// What one token adds to a [`TextStream`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Piece {
    /// Text that is now certain. It may be empty, and never includes a stop string.
    pub text: String,
    /// Whether a stop string has been found. Later tokens add nothing.
    pub stopped: bool,
}

impl TextStream {
    /// Starts a stream that ends at the first of the `stop` strings. Empty ones are ignored.
    ///
    /// `context` is the prompt of a raw completion, so that the first word keeps its leading space,
    /// and is empty for a chat. It is neither returned nor searched for stop strings.
    pub fn new(tokenizer: &Tokenizer, context: &[u32], stop: &[String]) -> Self {
        Self { detokenizer: tokenizer.detokenizer(context), stops: StopFilter::new(stop) }
    }

    /// Lets these special tokens give their text. They must be in ascending order.
    #[must_use]
    pub fn showing(mut self, special_tokens: Arc<[u32]>) -> Self {
        self.detokenizer.show(special_tokens);
        self
    }

    /// Adds a token.
    pub fn push(&mut self, token: u32) -> Result<Piece> {
        Ok(self.stops.push(&self.detokenizer.push(token)?))
    }

    /// Ends the stream and returns what was held back, which is nothing after a stop string.
    pub fn finish(&mut self) -> Result<String> {
        let last = self.stops.push(&self.detokenizer.finish());
        Ok(last.text + &self.stops.finish())
    }
}

impl fmt::Debug for TextStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TextStream").finish_non_exhaustive()
    }
}
