//! Model folders and chats for the tests.

use std::fs;
use std::path::{Path, PathBuf};

use raddle_engine::text::{Chat, Message, TextError, TextStream, Tokenizer};
use serde_json::{Value, from_value, json};
use tempfile::TempDir;

pub struct Folder(TempDir);

impl Folder {
    pub fn empty() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn with_tokenizer(tokenizer: &Value) -> Self {
        Self::empty().json("tokenizer.json", tokenizer)
    }

    pub fn file(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
        self
    }

    pub fn json(self, name: &str, content: &Value) -> Self {
        self.file(name, format!("{content:#}"))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn load(&self) -> Result<Tokenizer, TextError> {
        Tokenizer::load(self.0.path())
    }
}

/// One of the files that `golden/text.py` writes.
pub fn golden(name: &str) -> Value {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden").join(name);
    serde_json::from_str(&fs::read_to_string(path).unwrap()).unwrap()
}

/// A tokenizer like Llama 2's, which puts `<s>` (id 1) before raw text.
pub fn sentencepiece() -> Value {
    golden("token_ids.json")["bases"]["sentencepiece"].take()
}

/// A tokenizer of whole words, whose ids are their positions in `words`.
pub fn word_level(words: &[&str], decoder: Value) -> Value {
    let vocab: Value = words.iter().enumerate().map(|(id, &word)| (word, id)).collect();
    json!({
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "decoder": decoder,
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "<unk>"},
    })
}

/// A folder with the smallest of tokenizers.
pub fn tiny() -> Folder {
    Folder::with_tokenizer(&word_level(&["a"], Value::Null))
}

pub fn hello() -> Chat {
    Chat::new([Message::user("a b")])
}

/// The chat for a JSON object of arguments to `apply_chat_template`.
pub fn chat(arguments: &Value) -> Chat {
    let mut chat = Chat::new([]);
    for (name, value) in arguments.as_object().unwrap().clone() {
        match name.as_str() {
            "messages" => chat.messages = from_value(value).unwrap(),
            "tools" => chat.tools = from_value(value).unwrap(),
            "add_generation_prompt" => chat.add_generation_prompt = from_value(value).unwrap(),
            _ => chat = chat.with_variable(name, value),
        }
    }
    chat
}

/// The text that each token adds, and last what was held back.
pub fn pieces(mut stream: TextStream, tokens: &[u32]) -> Vec<String> {
    let mut pieces: Vec<_> = tokens.iter().map(|&token| stream.push(token).unwrap().text).collect();
    pieces.push(stream.finish().unwrap());
    pieces
}

#[track_caller]
pub fn assert_mentions(error: &TextError, parts: &[&str]) {
    let message = error.to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{message:?} lacks one of {parts:?}");
    assert!(!message.contains('\n'), "{message:?} is not one line");
}
