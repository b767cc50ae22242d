use raddle_models::ModelError;

use crate::text::TextError;

/// What can go wrong in loading or running a model. Its message names the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The model's files could not be found or read.
    #[error(transparent)]
    Model(#[from] ModelError),
    /// The tokenizer or the chat template failed.
    #[error(transparent)]
    Text(#[from] TextError),
    /// The device, or an operator on it, failed.
    #[error(transparent)]
    Device(#[from] raddle_core::Error),
    /// An option or a prompt that the model cannot take.
    #[error("{0}")]
    Request(String),
    /// The engine has stopped, for the reason given.
    #[error("the engine has stopped: {0}")]
    Stopped(String),
    /// The prompt leaves no room for an answer.
    #[error(
        "the prompt has {tokens} tokens, and the context holds {context}, the answer included; \
         shorten the prompt"
    )]
    #[non_exhaustive]
    PromptTooLong {
        /// The length of the prompt.
        tokens: usize,
        /// The longest sequence that the model takes.
        context: usize,
    },
    /// The logits were NaN or infinite.
    #[error(
        "the model's output after {position} tokens is not a number; if it runs in f16, which can overflow, \
         use `--dtype bf16` on a GPU or `--dtype f32` on the CPU; otherwise its weights are damaged"
    )]
    #[non_exhaustive]
    NotANumber {
        /// The tokens that the model had read.
        position: usize,
    },
}

/// A result with Raddle's [`Error`].
pub type Result<T> = std::result::Result<T, Error>;
