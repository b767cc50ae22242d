//! Passes text on until a marker.

use std::mem;

/// Holds back what may be the start of the marker, and the white space before that.
#[derive(Clone)]
pub(super) struct Until {
    marker: &'static str,
    held: String,
}

pub(super) enum Passed {
    /// Text that is certain to lie before any marker.
    Text(String),
    /// The marker, with the white space before it.
    Marker(String),
}

impl Until {
    pub fn new(marker: &'static str) -> Self {
        Self { marker, held: String::new() }
    }

    pub fn push(&mut self, letter: char) -> Passed {
        self.held.push(letter);
        if self.held.ends_with(self.marker) {
            return Passed::Marker(self.finish());
        }
        let begun = (1..self.marker.len()).rev().find(|&length| self.held.ends_with(&self.marker[..length]));
        let certain = self.held[..self.held.len() - begun.unwrap_or(0)].trim_end().len();
        Passed::Text(self.held.drain(..certain).collect())
    }

    pub fn finish(&mut self) -> String {
        mem::take(&mut self.held)
    }
}
