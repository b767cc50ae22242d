//! Text generation: tokenizer, chat templates, caches and the step loop.
//!
//! [`Llm`] works on text. Under it, [`Engine`] works on token ids, and needs no tokenizer.

mod completion;
mod engine;
mod error;
mod inputs;
mod llm;
mod model;
mod options;
mod request;
mod runner;
mod state;
pub mod text;

pub use completion::{Completion, FinishReason, Stream, Timings};
pub use engine::{Engine, Token, Tokens};
pub use error::{Error, Result};
pub use llm::{Llm, Perplexity, Prompt};
pub use model::{Model, WeightSource};
pub use options::{GenerateOptions, LoadOptions};
pub use request::{Constraint, Event, Request, ScoredToken, Stats};
