//! Faults of the whole server or job, and faults of one request in OpenAI's shape.

use std::io;

use axum::http::StatusCode;
use raddle_engine::text::TextError;
use serde_json::{Value, json};

/// Why a server or a batch cannot start or go on. Its message names the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The operating system refused.
    #[error("cannot {action}: {cause}")]
    Io {
        /// What was tried.
        action: String,
        /// What the operating system said.
        cause: io::Error,
    },
    /// A setting or a file that cannot be used.
    #[error("{0}")]
    Unusable(String),
    /// The device failed for good.
    #[error("the engine has stopped: {0}")]
    Engine(String),
}

impl Error {
    pub(crate) fn io(action: impl Into<String>) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action: action.into(), cause }
    }
}

pub(crate) type Result<T, E = ApiError> = std::result::Result<T, E>;

/// A message may quote the request, which can be megabytes long.
const MESSAGE_BYTES: usize = 2000;

#[derive(Clone, Debug)]
pub(crate) struct ApiError {
    pub status: StatusCode,
    pub message: String,
    pub param: Option<String>,
    pub code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        let mut message = message.into();
        message.truncate(message.floor_char_boundary(MESSAGE_BYTES));
        Self { status, message, param: None, code: None }
    }

    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    /// `fault` continues a sentence that starts with the field's name.
    pub fn field(param: &str, fault: impl AsRef<str>) -> Self {
        Self { param: Some(param.into()), ..Self::bad_request(format!("`{param}` {}", fault.as_ref())) }
    }

    pub fn internal(cause: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, cause.to_string())
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn kind(&self) -> &'static str {
        match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        }
    }

    pub fn body(&self) -> Value {
        let Self { message, param, code, .. } = self;
        json!({"error": {"message": message, "type": self.kind(), "param": param, "code": code}})
    }
}

impl From<TextError> for ApiError {
    fn from(error: TextError) -> Self {
        // The remedy in the first two errors' own messages is a flag of `raddle run`.
        Self::bad_request(match error {
            TextError::NoTemplate { .. } => {
                "the model has no chat template; use /v1/completions, or start Raddle with --chat-template"
                    .into()
            }
            TextError::Template { reason } => format!("the chat template failed: {reason}"),
            other => other.to_string(),
        })
    }
}

impl From<raddle_engine::Error> for ApiError {
    fn from(error: raddle_engine::Error) -> Self {
        match error {
            raddle_engine::Error::Request(message) => Self::bad_request(message),
            raddle_engine::Error::PromptTooLong { .. } => {
                Self::bad_request(error.to_string()).with_code("context_length_exceeded")
            }
            other => Self::internal(other),
        }
    }
}
