//! Where a model folder keeps its chat templates.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::text::config::Config;
use crate::text::{Result, files};

/// The name of the template that has none.
pub(super) const DEFAULT: &str = "default";
/// The name of the template that a chat with tools prefers.
pub(super) const TOOL_USE: &str = "tool_use";

pub(super) struct Source {
    pub path: PathBuf,
    pub text: String,
}

type Sources = BTreeMap<String, Source>;

/// The templates of the first place that has any: `.jinja` files, `tokenizer_config.json`, and last
/// `chat_template.json`.
pub(super) fn find(folder: &Path, config: &Config) -> Result<Sources> {
    let mut sources = from_jinja_files(folder)?;
    if sources.is_empty() {
        sources = embedded_in(config)?;
    }
    if sources.is_empty() {
        sources = embedded_in(&Config::read(folder.join("chat_template.json"))?)?;
    }
    Ok(sources)
}

fn from_jinja_files(folder: &Path) -> Result<Sources> {
    let mut sources = Sources::new();
    for (name, file) in
        [(DEFAULT, "chat_template.jinja"), (TOOL_USE, "additional_chat_templates/tool_use.jinja")]
    {
        let path = folder.join(file);
        if let Some(text) = files::read_text(&path)? {
            sources.insert(name.into(), Source { path, text });
        }
    }
    Ok(sources)
}

fn embedded_in(config: &Config) -> Result<Sources> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "it must be a string, or a list of objects with `name` and `template`")]
    enum Embedded {
        One(String),
        List(Vec<Named>),
    }
    #[derive(Deserialize)]
    struct Named {
        name: String,
        template: String,
    }

    let texts = match config.get("chat_template")? {
        None => BTreeMap::new(),
        Some(Embedded::One(text)) => [(DEFAULT.into(), text)].into(),
        Some(Embedded::List(list)) => list.into_iter().map(|named| (named.name, named.template)).collect(),
    };
    let present = texts.into_iter().filter(|(_, text)| !text.is_empty());
    Ok(present.map(|(name, text)| (name, Source { path: config.path().into(), text })).collect())
}
