//! Token ids in, text out.

use std::sync::LazyLock;

use proptest::collection::vec;
use proptest::prelude::*;
use raddle_engine::text::{Piece, TextStream, Tokenizer};
use serde_json::{Value, json};

use crate::folder::{Folder, golden, pieces, sentencepiece, word_level};

fn words(words: &[&str], decoder: Value) -> Tokenizer {
    Folder::with_tokenizer(&word_level(words, decoder)).load().unwrap()
}

fn byte_level_words(spellings: &[&str]) -> Tokenizer {
    words(spellings, json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false}))
}

fn stream(tokenizer: &Tokenizer, stops: &[&str]) -> TextStream {
    TextStream::new(tokenizer, &[], &stops.iter().map(|&stop| stop.into()).collect::<Vec<_>>())
}

#[test]
fn a_character_split_across_tokens_comes_out_whole() {
    // The bytes F0 9F and 98 8A.
    let tokenizer = byte_level_words(&["ðŁ", "ĺĬ"]);
    assert_eq!(pieces(stream(&tokenizer, &[]), &[0, 1]), ["", "😊", ""]);
    assert_eq!(pieces(stream(&tokenizer, &[]), &[0]), ["", "\u{fffd}"]);
    assert_eq!(pieces(TextStream::new(&tokenizer, &[0], &[]), &[1]), ["😊", ""]);
}

#[test]
fn fallback_bytes_are_joined_too() {
    let tokenizer = Folder::with_tokenizer(&sentencepiece()).load().unwrap();
    let ids = tokenizer.encode("a😊 b").unwrap();
    assert_eq!(pieces(stream(&tokenizer, &[]), &ids), ["", "a", "", "", "", "😊", " b", ""]);
}

#[test]
fn bytes_that_cannot_be_valid_do_not_stall_the_stream() {
    // The bytes FF and F0.
    let tokenizer = byte_level_words(&["ÿ", "ð", "a"]);
    let expected = ["\u{fffd}", "\u{fffd}", "", "\u{fffd}", "\u{fffd}a", ""];
    assert_eq!(pieces(stream(&tokenizer, &[]), &[0, 0, 1, 1, 2]), expected);
}

#[test]
fn words_keep_their_spaces() {
    let metaspace = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"});
    for tokenizer in [
        words(&["▁Hello", "▁world"], sentencepiece()["decoder"].take()),
        words(&["▁Hello", "▁world"], metaspace),
        words(&["Hello", "world"], Value::Null),
    ] {
        assert_eq!(pieces(stream(&tokenizer, &[]), &[0, 1]), ["Hello", " world", ""]);
        assert_eq!(pieces(TextStream::new(&tokenizer, &[0], &[]), &[1]), [" world", ""]);
    }
}

#[test]
fn an_id_with_no_token_decodes_as_nothing() {
    let tokenizer = words(&["▁Hello", "▁world"], sentencepiece()["decoder"].take());
    assert_eq!(pieces(stream(&tokenizer, &[]), &[0, 62, u32::MAX, 1]), ["Hello", "", "", " world", ""]);
}

#[test]
fn a_stop_string_is_found_across_tokens_and_never_leaks() {
    let tokenizer = byte_level_words(&["DEF", "G", "HI", "JK"]);
    let mut whole = stream(&tokenizer, &["DEFGHIJ"]);
    for (token, stopped) in [(0, false), (1, false), (2, false), (3, true), (1, true)] {
        assert_eq!(whole.push(token).unwrap(), Piece { text: String::new(), stopped });
    }
    assert_eq!(whole.finish().unwrap(), "");

    assert_eq!(pieces(stream(&tokenizer, &["DEFGHIJ"]), &[0, 1]), ["", "", "DEFG"]);
}

#[test]
fn text_is_held_no_longer_than_it_could_be_a_stop_string() {
    let tokenizer = byte_level_words(&["DEF", "G", "HI"]);
    assert_eq!(pieces(stream(&tokenizer, &["FGX", ""]), &[0, 1, 2]), ["DE", "", "FGHI", ""]);
}

#[test]
fn the_prompt_is_not_searched_for_stop_strings() {
    let tokenizer = byte_level_words(&["A", "B"]);
    assert_eq!(pieces(TextStream::new(&tokenizer, &[0], &["AB".into()]), &[1]), ["B", ""]);
}

proptest! {
    #[test]
    fn any_byte_level_stream_equals_decoding_at_once(ids in vec(0..280u32, 0..40)) {
        static BOTH: LazyLock<(Tokenizer, tokenizers::Tokenizer)> = LazyLock::new(|| {
            let file = &golden("token_ids.json")["bases"]["byte_level"];
            (Folder::with_tokenizer(file).load().unwrap(), file.to_string().parse().unwrap())
        });
        let (ours, reference) = &*BOTH;
        prop_assert_eq!(pieces(stream(ours, &[]), &ids).concat(), reference.decode(&ids, true).unwrap());
    }

    #[test]
    fn stopping_does_not_depend_on_where_tokens_end(ids in vec(0..5u32, 0..12), stops in vec("[aé]{1,5}", 0..3)) {
        const WORDS: [&str; 5] = ["a", "é", "aé", "éaa", "éé"];
        static TOKENIZER: LazyLock<Tokenizer> = LazyLock::new(|| words(&WORDS, json!({"type": "Fuse"})));

        let mut expected = String::new();
        for letter in ids.iter().flat_map(|&id| WORDS[id as usize].chars()) {
            expected.push(letter);
            if let Some(length) = stops.iter().filter_map(|stop| expected.strip_suffix(stop)).map(str::len).min() {
                expected.truncate(length);
                break;
            }
        }
        prop_assert_eq!(pieces(TextStream::new(&TOKENIZER, &[], &stops), &ids).concat(), expected);
    }
}
