//! The tokenizer classes of transformers 5.
//!
//! These keep the vocabulary, merges and post-processor of `tokenizer.json` and replace the rest with
//! their own pipeline, which changes ids: SmolLM2 loses its rule for digits, and Llama 2 the space
//! that follows a special token.

use std::path::Path;

use serde::Deserialize;
use tokenizers::decoders::byte_fallback::ByteFallback;
use tokenizers::decoders::fuse::Fuse;
use tokenizers::decoders::sequence::Sequence as Decoders;
use tokenizers::decoders::strip::Strip;
use tokenizers::normalizers::{NFC, Replace};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::pre_tokenizers::sequence::Sequence as PreTokenizers;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{ModelWrapper, NormalizerWrapper, SplitDelimiterBehavior, Tokenizer};

use super::config::Config;
use super::decode::Spelling;
use super::{Result, TextError, files};

const QWEN2_WORD: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"|\s*[\r\n]+|\s+(?!\S)|\s+",
);

#[derive(Clone, Copy)]
pub(super) enum Class {
    /// `tokenizer.json` as it stands.
    Plain,
    Gpt2 {
        prefix_space: bool,
    },
    Qwen2 {
        prefix_space: bool,
    },
    Llama {
        prefix_space: PrependScheme,
    },
}

impl Class {
    /// The class that `AutoTokenizer` picks, provided that it suits the vocabulary.
    ///
    /// Some checkpoints name a class that would drop all their spaces. transformers keeps a list of
    /// those; looking at the vocabulary covers the ones that are not on it too.
    pub fn choose(folder: &Path, config: &Config, tokenizer: &Tokenizer) -> Result<Self> {
        let declared = config.get::<String>("tokenizer_class")?;
        let name = match (model_type(folder)?.as_deref(), &declared) {
            (Some("qwen2"), _) | (Some("qwen3"), None) => "Qwen2Tokenizer",
            (Some("mistral"), _) | (_, None) => return Ok(Self::Plain),
            (_, Some(name)) => name.trim_end_matches("Fast"),
        };
        if !matches!(tokenizer.get_model(), ModelWrapper::BPE(_)) {
            return Ok(Self::Plain);
        }
        let prefix_space = config.get::<bool>("add_prefix_space")?;
        Ok(match (name, Spelling::of(tokenizer)) {
            ("GPT2Tokenizer", Spelling::ByteLevel) => Self::Gpt2 { prefix_space: prefix_space == Some(true) },
            ("Qwen2Tokenizer", Spelling::ByteLevel) => {
                Self::Qwen2 { prefix_space: prefix_space == Some(true) }
            }
            ("LlamaTokenizer", Spelling::ByteFallback) => Self::Llama {
                prefix_space: match (prefix_space, config.get::<bool>("legacy")?) {
                    (Some(false), _) => PrependScheme::Never,
                    (_, Some(true)) => PrependScheme::Always,
                    _ => PrependScheme::First,
                },
            },
            _ => Self::Plain,
        })
    }

    /// The special tokens of a checkpoint that does not name its own.
    pub fn default_tokens(self) -> &'static [(&'static str, &'static str)] {
        const END: &str = "<|endoftext|>";
        match self {
            Self::Plain => &[],
            Self::Gpt2 { .. } => &[("bos_token", END), ("eos_token", END), ("unk_token", END)],
            Self::Qwen2 { .. } => &[("eos_token", END), ("unk_token", END), ("pad_token", END)],
            Self::Llama { .. } => &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
        }
    }

    /// Replaces the pipeline of `tokenizer` with that of the class.
    pub fn apply(self, tokenizer: &mut Tokenizer) -> Result<()> {
        self.set_pipeline(tokenizer).map_err(TextError::tokenizer)
    }

    fn set_pipeline(self, tokenizer: &mut Tokenizer) -> tokenizers::Result<()> {
        match self {
            Self::Plain => return Ok(()),
            Self::Gpt2 { prefix_space } => {
                tokenizer
                    .with_normalizer(None::<NormalizerWrapper>)?
                    .with_pre_tokenizer(Some(ByteLevel::default().add_prefix_space(prefix_space)));
            }
            Self::Qwen2 { prefix_space } => {
                let word = SplitPattern::Regex(QWEN2_WORD.into());
                let steps = vec![
                    Split::new(word, SplitDelimiterBehavior::Isolated, false)?.into(),
                    ByteLevel::default().add_prefix_space(prefix_space).use_regex(false).into(),
                ];
                tokenizer.with_normalizer(Some(NFC))?.with_pre_tokenizer(Some(PreTokenizers::new(steps)));
            }
            Self::Llama { prefix_space } => {
                let mut steps =
                    vec![Replace::new("▁", " ")?.into(), ByteFallback::new().into(), Fuse::new().into()];
                if prefix_space != PrependScheme::Never {
                    steps.push(Strip::new(' ', 1, 0).into());
                }
                tokenizer
                    .with_normalizer(None::<NormalizerWrapper>)?
                    .with_pre_tokenizer(Some(Metaspace::new('▁', prefix_space, false)))
                    .with_decoder(Some(Decoders::new(steps)));
            }
        }
        if let ModelWrapper::BPE(model) = tokenizer.get_model()
            && model.ignore_merges
        {
            let mut model = model.clone();
            model.ignore_merges = false;
            tokenizer.with_model(model);
        }
        Ok(())
    }
}

fn model_type(folder: &Path) -> Result<Option<String>> {
    #[derive(Deserialize)]
    struct ModelConfig {
        model_type: Option<String>,
    }

    let path = folder.join("config.json");
    let Some(text) = files::read_text(&path)? else { return Ok(None) };
    // Python writes numbers that JSON lacks, and no number matters here.
    let text = text.replace("Infinity", "0").replace("NaN", "0");
    Ok(files::parse_json::<ModelConfig>(&path, &text)?.model_type)
}
