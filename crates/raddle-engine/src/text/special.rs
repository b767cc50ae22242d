//! Added and special tokens that are declared outside `tokenizer.json`.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;
use tokenizers::{AddedToken, Tokenizer};

use super::class::Class;
use super::config::Config;
use super::{Result, TextError, files};

/// The text of each special token that has a name, such as `bos_token`.
pub(super) type NamedTokens = BTreeMap<String, String>;

/// In the order in which transformers gives ids to those that have none.
const STANDARD_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// Adds to `tokenizer` every token that the other files of the folder declare.
pub(super) fn register(
    folder: &Path,
    config: &Config,
    class: Class,
    tokenizer: &mut Tokenizer,
) -> Result<NamedTokens> {
    let mut special = SpecialTokens::defaults(class);
    special.read(config)?;

    let mut added: Vec<AddedToken> = match config.get::<BTreeMap<u32, Declared>>("added_tokens_decoder")? {
        Some(by_id) => by_id.into_values().map(|token| token.into_token(false)).collect(),
        // The older files count only without that key: a stale copy often lies beside newer ones.
        None => {
            special.read(&Config::read(folder.join("special_tokens_map.json"))?)?;
            let ids: HashMap<String, u32> =
                files::read_json(&folder.join("added_tokens.json"))?.unwrap_or_default();
            let by_id: BTreeMap<u32, String> = ids.into_iter().map(|(text, id)| (id, text)).collect();
            by_id
                .into_values()
                .filter(|text| !is_added(tokenizer, text))
                .map(|text| {
                    let is_special = special.tokens().any(|token| token.content == text);
                    AddedToken::from(text, is_special)
                })
                .collect()
        }
    };

    for token in special.tokens() {
        if !is_added(tokenizer, &token.content) && added.iter().all(|other| other.content != token.content) {
            added.push(token.clone());
        }
    }
    for token in &mut added {
        token.special |= special.named.iter().any(|(_, named)| named.content == token.content);
    }
    tokenizer.add_tokens(added).map_err(TextError::tokenizer)?;
    Ok(special.named.into_iter().map(|(name, token)| (name, token.content)).collect())
}

fn is_added(tokenizer: &Tokenizer, text: &str) -> bool {
    tokenizer.get_added_vocabulary().get_vocab().contains_key(text)
}

#[derive(Default)]
struct SpecialTokens {
    named: Vec<(String, AddedToken)>,
    unnamed: Vec<AddedToken>,
}

impl SpecialTokens {
    fn defaults(class: Class) -> Self {
        let mut tokens = Self::default();
        for &(name, text) in class.default_tokens() {
            tokens.set(name, Some(Declared::Text(text.into())));
        }
        tokens
    }

    fn tokens(&self) -> impl Iterator<Item = &AddedToken> {
        self.named.iter().map(|(_, token)| token).chain(&self.unnamed)
    }

    /// Takes in the tokens of one file, in place of earlier ones of the same name.
    fn read(&mut self, config: &Config) -> Result<()> {
        for (key, value) in config.entries() {
            // Flags such as `add_bos_token` have the same ending.
            let is_token = key.ends_with("_token") && (value.is_string() || value.get("content").is_some());
            if is_token || STANDARD_NAMES.contains(&key.as_str()) {
                self.set(key, config.get(key)?);
            }
        }
        let (key, renamed_from) = ("extra_special_tokens", "additional_special_tokens");
        let key = if config.entries().contains_key(key) { key } else { renamed_from };
        if config.entries().get(key).is_some_and(Value::is_object) {
            for (name, token) in config.get::<BTreeMap<String, _>>(key)?.unwrap_or_default() {
                self.set(&name, token);
            }
        } else {
            let tokens = config.get::<Vec<Declared>>(key)?.unwrap_or_default();
            self.unnamed.extend(tokens.into_iter().map(|token| token.into_token(true)));
        }
        Ok(())
    }

    fn set(&mut self, name: &str, token: Option<Declared>) {
        self.named.retain(|(other, _)| other != name);
        self.named.extend(token.map(|token| (name.into(), token.into_token(true))));
        self.named.sort_by_key(|(name, _)| {
            STANDARD_NAMES.iter().position(|standard| standard == name).unwrap_or(usize::MAX)
        });
    }
}

/// A token as the settings files write it.
#[derive(Deserialize)]
#[serde(untagged, expecting = "a token must be a string, or an object with a `content` string")]
enum Declared {
    Text(String),
    Object {
        content: String,
        #[serde(default)]
        single_word: bool,
        #[serde(default)]
        lstrip: bool,
        #[serde(default)]
        rstrip: bool,
        #[serde(default)]
        special: bool,
        normalized: Option<bool>,
    },
}

impl Declared {
    fn into_token(self, declared_special: bool) -> AddedToken {
        match self {
            Self::Text(content) => AddedToken::from(content, declared_special),
            Self::Object { content, single_word, lstrip, rstrip, special, normalized } => {
                let special = special || declared_special;
                let normalized = normalized.unwrap_or(!special);
                AddedToken { content, single_word, lstrip, rstrip, normalized, special }
            }
        }
    }
}
