//! Finds stop strings in text that arrives in pieces.

use std::mem;

use super::Piece;

pub(super) struct StopFilter {
    stops: Vec<String>,
    /// The end of the text so far, as long as it could be the start of a stop string.
    held: String,
    stopped: bool,
}

impl StopFilter {
    pub fn new(stops: &[String]) -> Self {
        let stops = stops.iter().filter(|stop| !stop.is_empty()).cloned().collect();
        Self { stops, held: String::new(), stopped: false }
    }

    /// Takes more text, and gives up all that is certain to lie before any stop string.
    pub fn push(&mut self, more: &str) -> Piece {
        if self.stopped {
            return Piece { text: String::new(), stopped: true };
        }
        let mut text = mem::take(&mut self.held) + more;
        match self.first_match(&text) {
            Some(start) => {
                text.truncate(start);
                self.stopped = true;
            }
            None => self.held = text.split_off(self.partial_match(&text).unwrap_or(text.len())),
        }
        Piece { text, stopped: self.stopped }
    }

    /// The text that was held back, now that no more will come.
    pub fn finish(&mut self) -> String {
        mem::take(&mut self.held)
    }

    /// The start of the match that ends first, which is the same wherever the pieces were cut.
    fn first_match(&self, text: &str) -> Option<usize> {
        let matches = self.stops.iter().filter_map(|stop| Some((text.find(stop)?, stop.len())));
        matches.min_by_key(|&(start, len)| (start + len, start)).map(|(start, _)| start)
    }

    /// The start of the longest ending of `text` that begins a stop string.
    fn partial_match(&self, text: &str) -> Option<usize> {
        let mut starts = text.char_indices().map(|(start, _)| start);
        starts.find(|&start| self.stops.iter().any(|stop| stop.starts_with(&text[start..])))
    }
}
