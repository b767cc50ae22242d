//! Reasoning between `<think>` and `</think>`, before the answer.

use std::mem;

use super::until::{Passed, Until};
use super::{Delta, Deltas};

pub(crate) const THINK_START: &str = "<think>";
pub(crate) const THINK_END: &str = "</think>";

/// Where a prompt leaves the model.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Thinking {
    /// It may open its reasoning, or answer at once.
    Undecided,
    Open,
    Over,
}

impl Thinking {
    /// A request's flags cannot tell, because each template reads them in its own way.
    pub fn after(prompt: &str) -> Self {
        match prompt.trim_end() {
            end if end.ends_with(THINK_START) => Self::Open,
            end if end.ends_with(THINK_END) => Self::Over,
            _ => Self::Undecided,
        }
    }
}

/// The white space next to either tag belongs to neither part.
#[derive(Clone, Default)]
pub(super) enum ReasoningParser {
    Undecided(String),
    Opened,
    Inside(Until),
    Closed,
    #[default]
    Answer,
}

impl ReasoningParser {
    pub fn new(thinking: Thinking) -> Self {
        match thinking {
            Thinking::Undecided => Self::Undecided(String::new()),
            Thinking::Open => Self::Opened,
            Thinking::Over => Self::Answer,
        }
    }

    pub fn push(&mut self, letter: char, out: &mut Deltas, answer: &mut String) {
        match self {
            Self::Undecided(held) => {
                held.push(letter);
                if held.trim_start() == THINK_START {
                    *self = Self::Opened;
                } else if !THINK_START.starts_with(held.trim_start()) {
                    self.finish(out, answer);
                }
            }
            Self::Opened | Self::Closed if letter.is_whitespace() => {}
            Self::Opened => {
                *self = Self::Inside(Until::new(THINK_END));
                self.push(letter, out, answer);
            }
            Self::Inside(until) => match until.push(letter) {
                Passed::Text(text) => out.push(Delta::Reasoning(text)),
                Passed::Marker(_) => *self = Self::Closed,
            },
            Self::Closed | Self::Answer => {
                *self = Self::Answer;
                answer.push(letter);
            }
        }
    }

    pub fn finish(&mut self, out: &mut Deltas, answer: &mut String) {
        match mem::take(self) {
            Self::Undecided(held) => answer.push_str(&held),
            Self::Inside(mut until) => out.push(Delta::Reasoning(until.finish())),
            Self::Opened | Self::Closed | Self::Answer => {}
        }
    }

    pub fn is_inside(&self) -> bool {
        matches!(self, Self::Opened | Self::Inside(_))
    }
}
