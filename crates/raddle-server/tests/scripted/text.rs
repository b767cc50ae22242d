//! From tokens to text, and the shape of a stream.

use std::fs;

use raddle_engine::text::Tokenizer;
use raddle_server::http::Access;
use serde_json::{Value, json};

use crate::script::{END, Step, VOCAB, Vocabulary, bytes, template};
use crate::support::{CHAT, COMPLETIONS, Served, hello, merged, said};

fn texts(served: &Served, options: Value) -> Vec<String> {
    let chunks = served.post(COMPLETIONS, &merged(json!({"prompt": "a", "stream": true}), options)).events();
    chunks.iter().map(|chunk| chunk["choices"][0]["text"].as_str().unwrap().into()).collect()
}

#[test]
fn a_character_across_tokens_is_sent_whole() {
    let vocabulary = Vocabulary::cutting(&["😊"]);
    let served = Served::with(vocabulary.tokenizer(&template("smollm2")), Access::default());
    served.script.will_say(&[vocabulary.id(b"\xF0\x9F"), vocabulary.id(b"\x98\x8A")]);
    assert_eq!(texts(&served, json!({})), ["", "😊", "", ""]);
    assert_eq!(served.chat(json!({"max_tokens": 1})), said("\u{FFFD}", "length"));
    let scored = served.post(COMPLETIONS, &json!({"prompt": "a", "logprobs": 0, "max_tokens": 1})).ok();
    assert_eq!(scored["choices"][0]["logprobs"]["tokens"], json!([r"bytes:\xf0\x9f"]));

    served.script.will_say(&[0xFF, u32::from(b'a')]);
    assert_eq!(texts(&served, json!({}))[..2], ["\u{FFFD}", "a"]);
}

#[test]
fn words_keep_their_spaces() {
    let spaces = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"});
    let words = json!({"type": "WordLevel", "vocab": {"▁Hello": 0, "▁world": 1, "?": 2}, "unk_token": "?"});
    let pipeline = json!({"added_tokens": [], "pre_tokenizer": spaces, "decoder": spaces, "model": words});
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("tokenizer.json"), pipeline.to_string()).unwrap();
    fs::write(folder.path().join("chat_template.jinja"), "{{ 'Hello' if messages }}").unwrap();
    let served = Served::with(Tokenizer::load(folder.path()).unwrap(), Access::default());
    served.script.will([0, 1].map(Step::Token));

    assert_eq!(served.chat(json!({})), said("Hello world", "length"));
    let whole = served.post(COMPLETIONS, &json!({"prompt": "world", "logprobs": 0})).ok();
    assert_eq!(whole["choices"][0]["text"], " Hello world");
    assert_eq!(whole["choices"][0]["logprobs"]["tokens"], json!([" Hello", " world"]));
    assert_eq!(whole["choices"][0]["logprobs"]["text_offset"], json!([0, 6]));
}

#[test]
fn an_id_with_no_token_has_a_chunk_but_no_text() {
    let served = Served::plain();
    served.script.will([97, VOCAB - 1, 98].map(Step::Token));
    assert_eq!(texts(&served, json!({"logprobs": 0})), ["a", "", "b", ""]);
}

#[test]
fn stop_strings_are_found_across_tokens() {
    let pieces = ["DEF", "G", "HI", "JK"];
    let vocabulary = Vocabulary::cutting(&pieces);
    let served = Served::with(vocabulary.tokenizer(&template("smollm2")), Access::default());
    served.script.will(pieces.map(|piece| Step::Token(vocabulary.id(piece))).into_iter().chain([Step::Hold]));
    assert_eq!(served.chat(json!({"stop": "DEFGHIJ"})), said("", "stop"));
    assert_eq!(served.chat(json!({"stop": ["DEFGHIJ"], "max_tokens": 2})), said("DEFG", "length"));
    assert_eq!(served.script.state().live_tickets, 0);
}

#[test]
fn stop_tokens_follow_the_request() {
    let served = Served::plain();
    served.script.will([97, 98, END, 99].map(Step::Token));
    assert_eq!(served.chat(json!({})), said("ab", "stop"));
    assert_eq!(served.chat(json!({"stop_token_ids": [98]})), said("a", "stop"));
    assert_eq!(served.chat(json!({"ignore_eos": true})), said("abc", "length"));
    assert_eq!(
        served.chat(json!({"ignore_eos": true, "skip_special_tokens": false})),
        said("ab<|end|>c", "length")
    );
}

#[test]
fn usage_comes_last_in_a_chunk_with_no_choices() {
    let served = Served::plain();
    served.script.will_say(&bytes("\n\ndata: [DONE]\n\n"));
    let request = merged(hello(), json!({"n": 2, "stream": true, "stream_options": {"include_usage": true}}));
    let reply = served.post(CHAT, &request);
    assert!(reply.body.ends_with("}\n\ndata: [DONE]\n\n"));
    let mut chunks = reply.events();
    let last = chunks.pop().unwrap();
    let prompt = served.script.prompt().len();
    assert_eq!(last["choices"], json!([]));
    assert_eq!(last["usage"]["prompt_tokens"], prompt);
    assert_eq!(last["usage"]["completion_tokens"], 2 * 17);
    assert_eq!(last["usage"]["total_tokens"], prompt + 2 * 17);
    assert!(chunks.iter().all(|chunk| chunk["usage"].is_null() && chunk["id"] == last["id"]));
}

#[test]
fn each_prompt_gets_n_choices_with_their_own_seeds() {
    let served = Served::plain();
    served.script.state().answers = (b'1'..=b'4').map(|digit| vec![Step::Token(digit.into())]).collect();
    let whole =
        served.post(COMPLETIONS, &json!({"prompt": ["a", [98]], "n": 2, "seed": 7, "echo": true})).ok();
    let choices =
        whole["choices"].as_array().unwrap().iter().map(|choice| json!([choice["index"], choice["text"]]));
    assert_eq!(Value::from_iter(choices), json!([[0, "a1"], [1, "a2"], [2, "b3"], [3, "b4"]]));
    assert_eq!(
        Vec::from_iter(served.script.state().seen.iter().map(|seen| seen.seed.unwrap())),
        [7, 8, 7, 8]
    );
}
