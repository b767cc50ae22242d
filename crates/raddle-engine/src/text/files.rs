//! Reads the small text files of a model folder.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use serde::de::DeserializeOwned;

use super::{Result, TextError};

/// The file's text without a byte-order mark, or `None` if there is no such file.
pub(super) fn read_text(path: &Path) -> Result<Option<String>> {
    let mut text = match fs::read_to_string(path) {
        Ok(text) => text,
        Err(error) if error.kind() == ErrorKind::NotFound => {
            // A snapshot in the Hub's cache is made of links, which outlive a deleted file.
            return if path.is_symlink() {
                Err(damaged(path, "links to a file that is gone"))
            } else {
                Ok(None)
            };
        }
        Err(error) if error.kind() == ErrorKind::InvalidData => {
            return Err(damaged(path, "is cut short or is not UTF-8 text"));
        }
        Err(error) => return Err(TextError::Unreadable { path: path.into(), reason: error.to_string() }),
    };
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    if text.trim().is_empty() {
        return Err(damaged(path, "is empty"));
    }
    if text.starts_with("version https://git-lfs") {
        return Err(TextError::LfsPointer { path: path.into() });
    }
    Ok(Some(text))
}

/// The file's JSON, or `None` if there is no such file.
pub(super) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    read_text(path)?.map(|text| parse_json(path, &text)).transpose()
}

/// Parses `text`, and blames `path` if that fails.
pub(super) fn parse_json<T: DeserializeOwned>(path: &Path, text: &str) -> Result<T> {
    serde_json::from_str(text).map_err(|error| {
        let fault = if error.is_eof() { "is cut short" } else { "is not valid" };
        damaged(path, format!("{fault} ({error})"))
    })
}

pub(super) fn damaged(path: &Path, fault: impl Into<String>) -> TextError {
    TextError::Damaged { path: path.into(), fault: fault.into() }
}
