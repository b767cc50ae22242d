//! The ids that text and chats become.

use raddle_engine::text::TextStream;
use serde_json::{Value, json};

use crate::folder::{Folder, golden, hello, pieces, sentencepiece, word_level};

#[test]
fn ids_and_their_text_match_transformers() {
    let golden = golden("token_ids.json");
    for case in golden["cases"].as_array().unwrap() {
        let mut folder = Folder::with_tokenizer(&golden["bases"][case["base"].as_str().unwrap()]);
        for (name, content) in case["files"].as_object().unwrap() {
            folder = folder.json(name, content);
        }
        let tokenizer = folder.load().unwrap();
        let files = &case["files"];

        assert_eq!(json!(tokenizer.eos_token_id()), case["eos"], "{files}");
        for (index, text) in golden["texts"].as_array().unwrap().iter().enumerate() {
            let ids = tokenizer.encode(text.as_str().unwrap()).unwrap();
            assert_eq!(json!(ids), case["ids"][index], "{text} with {files}");
            let decoded = pieces(TextStream::new(&tokenizer, &[], &[]), &ids).concat();
            assert_eq!(decoded, case["decoded"][index], "{text} with {files}");
        }
    }
}

#[test]
fn the_files_own_pre_tokenizer_is_followed() {
    let mut file = word_level(&["333", "3", "+", "777"], Value::Null);
    file["pre_tokenizer"] = json!({"type": "Split", "pattern": {"Regex": r"\p{N}{1,3}"}, "behavior": "Isolated", "invert": false});
    let tokenizer = Folder::with_tokenizer(&file).load().unwrap();
    assert_eq!(tokenizer.encode("3333+777").unwrap(), [0, 1, 2, 3]);
}

#[test]
fn a_class_that_does_not_suit_the_vocabulary_is_not_applied() {
    let folder = Folder::with_tokenizer(&golden("token_ids.json")["bases"]["byte_level"]);
    let expected = folder.load().unwrap().encode("a b\n").unwrap();
    let folder = folder.json("tokenizer_config.json", &json!({"tokenizer_class": "LlamaTokenizerFast"}));
    assert_eq!(folder.load().unwrap().encode("a b\n").unwrap(), expected);
}

#[test]
fn stored_truncation_and_padding_are_cleared() {
    let mut file = word_level(&["<pad>", "a"], Value::Null);
    file["truncation"] =
        json!({"max_length": 8, "stride": 0, "strategy": "LongestFirst", "direction": "Right"});
    file["padding"] = json!({
        "strategy": {"Fixed": 64}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "<pad>",
    });
    let tokenizer = Folder::with_tokenizer(&file).load().unwrap();
    assert_eq!(tokenizer.encode(&"a ".repeat(50)).unwrap(), [1; 50]);
}

#[test]
fn a_chat_has_one_bos_as_raw_text_does() {
    let tokenizer = Folder::with_tokenizer(&sentencepiece())
        .json("tokenizer_config.json", &json!({"bos_token": "<s>"}))
        .file("chat_template.jinja", "{{ bos_token }}{{ messages[0].content }}")
        .load()
        .unwrap();
    assert_eq!(tokenizer.encode("a b").unwrap(), [1, 262, 263]);
    assert_eq!(tokenizer.encode_chat(&hello()).unwrap(), [1, 262, 263]);
}
