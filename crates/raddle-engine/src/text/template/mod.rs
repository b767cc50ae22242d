//! Chat templates, rendered byte for byte as transformers renders them.

mod jinja;
mod json;
mod python;
mod repr;
mod sources;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use minijinja::Value;
use minijinja::value::Serde;

use self::jinja::Template;
use self::sources::Source;
use super::config::Config;
use super::special::NamedTokens;
use super::{Chat, Result, TextError};

/// A model's templates. Faults are kept for the chat that meets them, since raw prompts need none.
pub(super) struct Templates {
    folder: PathBuf,
    by_name: Result<BTreeMap<String, Result<Template>>>,
}

impl Templates {
    pub fn load(folder: &Path, config: &Config) -> Self {
        let unusable = |error: TextError| TextError::Template { reason: error.to_string() };
        let by_name = sources::find(folder, config).map_err(unusable).map(|sources| {
            let compiled = sources.into_iter().map(|(name, source)| (name, Template::compile(source)));
            compiled.collect()
        });
        Self { folder: folder.into(), by_name }
    }

    /// One template for every chat. Here a fault is an error at once.
    pub fn only(path: PathBuf, text: String) -> Result<Self> {
        let template = Template::compile(Source { path, text })?;
        Ok(Self { folder: PathBuf::new(), by_name: Ok([(sources::DEFAULT.into(), Ok(template))].into()) })
    }

    pub fn mention(&self, text: &str) -> bool {
        let mut templates = self.by_name.iter().flat_map(BTreeMap::values).flatten();
        templates.any(|template| template.mentions(text))
    }

    pub fn render(&self, chat: &Chat, named_tokens: &NamedTokens) -> Result<String> {
        let template = self.choose(chat)?;
        if chat.messages.is_empty() {
            return Err(TextError::EmptyChat);
        }
        if !template.mentions("messages") {
            let reason = format!(
                "{} never reads `messages`, so it is cut short or is no chat template",
                template.name()
            );
            return Err(TextError::Template { reason });
        }
        template.render(variables(chat, named_tokens))
    }

    fn choose(&self, chat: &Chat) -> Result<&Template> {
        let by_name = self.by_name.as_ref().map_err(Clone::clone)?;
        let for_tools = by_name.get(sources::TOOL_USE).filter(|_| !chat.tools.is_empty());
        match for_tools.or_else(|| by_name.get(sources::DEFAULT)) {
            Some(template) => template.as_ref().map_err(Clone::clone),
            None => Err(TextError::NoTemplate { folder: self.folder.clone() }),
        }
    }
}

fn variables(chat: &Chat, named_tokens: &NamedTokens) -> Value {
    let mut all = BTreeMap::from([("documents", Value::from(()))]);
    all.extend(named_tokens.iter().map(|(name, text)| (name.as_str(), text.as_str().into())));
    all.extend(chat.variables.iter().map(|(name, value)| (name.as_str(), Serde(value).into())));
    all.extend([
        ("messages", Serde(&chat.messages).into()),
        // Templates test `tools is not none`, so an empty list would announce tools and list none.
        ("tools", Serde((!chat.tools.is_empty()).then_some(&chat.tools)).into()),
        ("add_generation_prompt", chat.add_generation_prompt.into()),
    ]);
    Value::from_pairs(all)
}
