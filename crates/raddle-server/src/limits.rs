//! The limits that docs/serving.md states.

/// Of a request's body, or of a line of a batch.
pub const BODY_BYTES: usize = 16 << 20;
/// Of a request's schemas together.
pub const SCHEMA_BYTES: usize = 1 << 20;
/// Answers to one prompt: `n`.
pub const CHOICES: usize = 128;
/// Prompts times `n`, in one request.
pub const SEQUENCES: usize = 2048;
/// Sequences that wait or run, in the whole server.
pub const QUEUE: usize = 8192;
pub const STOP_STRINGS: usize = 256;
pub const STOP_BYTES: usize = 1024;
