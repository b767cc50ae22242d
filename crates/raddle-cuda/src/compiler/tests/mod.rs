mod compile;
mod search;

use std::fmt::Debug;

use super::CompilerError;

/// Asserts that `result` is an error whose message has every one of `parts`.
#[track_caller]
fn assert_error(result: Result<impl Debug, CompilerError>, parts: &[&str]) {
    let message = result.unwrap_err().to_string();
    for part in parts {
        assert!(message.contains(part), "no {part:?} in: {message}");
    }
}
