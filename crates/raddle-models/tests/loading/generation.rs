use raddle_models::Result;
use raddle_models::generation::GenerationDefaults;
use serde_json::{Value, json};

use crate::support::{assert_says, folder_with};

fn load(config: Value, generation: Value) -> Result<GenerationDefaults> {
    let files = [("config.json", config.to_string()), ("generation_config.json", generation.to_string())];
    GenerationDefaults::load(folder_with(files))
}

#[test]
fn stop_tokens_come_from_both_files() {
    let defaults = load(json!({"eos_token_id": 128_001}), json!({"eos_token_id": [128_009, 128_008]}));
    assert_eq!(defaults.unwrap().eos_token_ids, [128_001, 128_008, 128_009]);
}

#[test]
fn sampling_settings_are_read() {
    let generation =
        json!({"temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.05, "repetition_penalty": 1.1});
    let expected = GenerationDefaults {
        eos_token_ids: Vec::new(),
        temperature: Some(0.7),
        top_k: Some(20),
        top_p: Some(0.8),
        min_p: Some(0.05),
        repetition_penalty: Some(1.1),
    };
    assert_eq!(load(json!({}), generation.clone()).unwrap(), expected);

    let older_model = folder_with([("config.json", generation.to_string())]);
    assert_eq!(GenerationDefaults::load(older_model).unwrap(), expected);
}

#[test]
fn a_model_is_greedy_unless_it_asks_for_sampling() {
    for (generation, temperature) in [
        (json!({}), None),
        (json!({"do_sample": false, "temperature": 0.6}), Some(0.0)),
        (json!({"do_sample": true}), Some(1.0)),
    ] {
        assert_eq!(load(json!({}), generation).unwrap().temperature, temperature);
    }
}

#[test]
fn top_k_is_off_at_zero_and_minus_one() {
    for off in [0, -1] {
        assert_eq!(load(json!({}), json!({"top_k": off})).unwrap().top_k, None);
    }
}

#[test]
fn bad_settings_are_named() {
    assert_says(
        load(json!({}), json!({"top_p": 1.5})),
        &["generation_config.json: `top_p` is 1.5", "0 to 1"],
    );
    assert_says(load(json!({"eos_token_id": [2, "</s>"]}), json!({})), &["`eos_token_id[1]` is \"</s>\""]);
}
