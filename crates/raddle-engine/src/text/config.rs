//! A JSON settings file whose keys are checked one at a time.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::{Result, files};

/// `tokenizer_config.json` or one of its older companions. An absent file has no keys.
pub(super) struct Config {
    path: PathBuf,
    entries: Map<String, Value>,
}

impl Config {
    pub fn read(path: PathBuf) -> Result<Self> {
        let entries = files::read_json(&path)?.unwrap_or_default();
        Ok(Self { path, entries })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn entries(&self) -> &Map<String, Value> {
        &self.entries
    }

    /// The value of `key`, or `None` if it is absent or null.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.entries.get(key) else { return Ok(None) };
        serde::Deserialize::deserialize(value)
            .map_err(|error| files::damaged(&self.path, format!("has a bad `{key}` ({error})")))
    }
}
