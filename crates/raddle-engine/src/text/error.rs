use std::path::PathBuf;

/// Why a tokenizer could not be loaded or used. Each message is complete without its source.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TextError {
    /// The model has no `tokenizer.json`.
    #[error(
        "{path} is missing; download the model again or, if it has only tokenizer.model or vocab.json, \
         convert it with transformers: AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
    )]
    MissingTokenizer {
        /// Where the file was expected.
        path: PathBuf,
    },

    /// The operating system refused to read a file.
    #[error("cannot read {path}: {reason}; check the path and its permissions")]
    Unreadable {
        /// The file at fault.
        path: PathBuf,
        /// What the operating system said.
        reason: String,
    },

    /// A file is empty, cut short or not in its format.
    #[error("{path} {fault}; correct the file or download it again")]
    Damaged {
        /// The file at fault.
        path: PathBuf,
        /// What is wrong with it, with the key or position where there is one.
        fault: String,
    },

    /// A file is the stand-in that Git leaves when it clones without LFS.
    #[error("{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder")]
    LfsPointer {
        /// The file at fault.
        path: PathBuf,
    },

    /// A chat was given to a model that has no template for it.
    #[error(
        "the model in {folder} has no default chat template in chat_template.jinja or \
         tokenizer_config.json; add one, or use --raw to send the prompt as it is"
    )]
    NoTemplate {
        /// The model's folder.
        folder: PathBuf,
    },

    /// The chat template cannot be read, does not compile, or failed on this chat.
    #[error("the chat template failed: {reason}; use --raw to send the prompt without a template")]
    Template {
        /// The cause, with the template's file and line.
        reason: String,
    },

    /// The template turned the chat down, for instance because its roles do not alternate.
    #[error("the model's chat template refuses this chat: {reason}")]
    ChatRefused {
        /// The template's own words.
        reason: String,
    },

    /// The chat has no messages.
    #[error("the chat is empty; give it at least one message")]
    EmptyChat,

    /// The tokenizer failed on some text or token.
    #[error("the tokenizer failed: {reason}; check that tokenizer.json is the model's own")]
    Tokenizer {
        /// What the tokenizer said.
        reason: String,
    },
}

impl TextError {
    pub(super) fn tokenizer(reason: impl ToString) -> Self {
        Self::Tokenizer { reason: reason.to_string() }
    }
}
