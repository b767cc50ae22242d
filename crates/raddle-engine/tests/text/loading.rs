//! Damaged and unusual files.

use std::fs;

use raddle_engine::text::{TextStream, Tokenizer};
use serde_json::json;

use crate::folder::{Folder, assert_mentions, hello, sentencepiece, tiny};

const JSON_FILES: [&str; 5] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "config.json",
];

#[test]
fn a_missing_tokenizer_is_named() {
    assert_mentions(&Folder::empty().load().unwrap_err(), &["tokenizer.json is missing", "download"]);
}

#[test]
fn a_damaged_file_is_named_with_its_remedy() {
    let faults: [(&[u8], _, _); 5] = [
        (b"", "is empty", "download it again"),
        (b"{\n", "is cut short", "download it again"),
        (b"{\"\xE2\x96", "is cut short", "download it again"),
        (b"<html>", "is not valid", "download it again"),
        (b"version https://git-lfs.github.com/spec/v1\nsize 9\n", "is a Git LFS pointer", "git lfs pull"),
    ];
    for file in JSON_FILES {
        for (content, fault, remedy) in faults {
            let error = tiny().file(file, content).load().unwrap_err();
            assert_mentions(&error, &[&format!("{file} {fault}"), remedy]);
        }
    }
}

#[cfg(unix)]
#[test]
fn a_broken_link_is_not_taken_for_an_absent_file() {
    let folder = tiny();
    std::os::unix::fs::symlink(folder.path("gone"), folder.path("tokenizer_config.json")).unwrap();
    assert_mentions(&folder.load().unwrap_err(), &["tokenizer_config.json links to", "download it again"]);
}

#[test]
fn a_tokenizer_cut_anywhere_is_named() {
    let whole = sentencepiece().to_string().into_bytes();
    for length in (1..1200).step_by(7).chain((1200..whole.len()).step_by(211)) {
        let error = Folder::empty().file("tokenizer.json", &whole[..length]).load().unwrap_err();
        assert_mentions(&error, &["tokenizer.json is cut short"]);
    }
}

#[test]
fn an_unknown_kind_of_step_is_refused() {
    for step in ["normalizer", "pre_tokenizer", "model", "post_processor", "decoder"] {
        let mut file = sentencepiece();
        file[step] = json!({"type": "Novel"});
        assert_mentions(&Folder::with_tokenizer(&file).load().unwrap_err(), &["tokenizer.json is not valid"]);
    }
}

#[test]
fn a_bad_setting_is_named() {
    for key in ["eos_token", "added_tokens_decoder", "additional_special_tokens", "tokenizer_class"] {
        let error = tiny().json("tokenizer_config.json", &json!({key: 2})).load().unwrap_err();
        assert_mentions(&error, &["tokenizer_config.json", key]);
    }
}

#[test]
fn pythons_infinity_in_the_model_config_is_accepted() {
    let folder = tiny().file("config.json", r#"{"limits": [-Infinity, NaN], "model_type": "llama"}"#);
    assert_eq!(folder.load().unwrap().encode("a").unwrap(), [0]);
}

#[test]
fn byte_order_marks_and_crlf_change_nothing() {
    let mut folder = Folder::with_tokenizer(&sentencepiece())
        .json("config.json", &json!({"model_type": "llama"}))
        .json("tokenizer_config.json", &json!({"tokenizer_class": "LlamaTokenizer"}))
        .json("special_tokens_map.json", &json!({"pad_token": "<pad>"}))
        .json("added_tokens.json", &json!({"<pad>": 265}))
        .file("chat_template.jinja", "{% if messages %}\n{{ pad_token }}a\nb{% endif %}\n");
    let clean = folder.load().unwrap().encode_chat(&hello()).unwrap();
    for file in JSON_FILES.into_iter().chain(["chat_template.jinja"]) {
        let text = fs::read_to_string(folder.path(file)).unwrap();
        folder = folder.file(file, format!("\u{feff}{}", text.replace('\n', "\r\n")));
    }
    assert_eq!(folder.load().unwrap().encode_chat(&hello()).unwrap(), clean);
}

const _: () = {
    const fn crosses_threads<T: Send + Sync + 'static>() {}
    crosses_threads::<Tokenizer>();
    crosses_threads::<TextStream>();
};
