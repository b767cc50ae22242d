use std::fs;

use raddle::{Chat, Message};
use serde_json::{Value, json};

use crate::support::{Copy, command, fixture, greedy, json, load, run, stdout};

const GREEDY: [&str; 3] = ["--temperature=0", "--max-tokens=9", "--ignore-eos"];

fn run_json(model: &str, arguments: &[&str], stdin: &str) -> Value {
    json(&[&["run", model], arguments, &GREEDY].concat(), stdin)
}

#[test]
fn run_prints_the_answer_alone_or_as_json() {
    let model = fixture("llama");
    let chat = Chat::new([Message::system("- be brief"), Message::user("hello")]);
    let expected = load(&model, None).generate(chat, &greedy(9)).unwrap();
    let arguments = ["hello", "--system", "- be brief"];
    assert_eq!(
        stdout(&[&["run", &model], &arguments[..], &GREEDY].concat(), ""),
        expected.text.clone() + "\n"
    );

    let answer = run_json(&model, &arguments, "");
    assert_eq!((&answer["text"], &answer["finish_reason"]), (&json!(expected.text), &json!("length")));
    assert_eq!(answer["prompt_token_ids"], json!(expected.prompt_token_ids));
    assert_eq!(answer["token_ids"], json!(expected.token_ids));
    assert_eq!(serde_json::from_value::<Vec<f32>>(answer["logprobs"].clone()).unwrap(), expected.logprobs);
    assert!(["first_token_ms", "decode_ms", "total_ms"].iter().all(|key| answer["timings"][key].is_f64()));
}

#[test]
fn a_prompt_saved_on_windows_reads_as_the_clean_one() {
    let model = fixture("llama");
    let clean = run_json(&model, &["one\n\ntwo\n"], "");
    assert_eq!(
        run_json(&model, &["-"], "\u{feff}one\r\n\r\ntwo\r\n")["prompt_token_ids"],
        clean["prompt_token_ids"]
    );
}

#[test]
fn raw_needs_no_template() {
    let copy = Copy::of("qwen2").without("chat_template.jinja");
    assert_eq!(run_json(copy.path(), &["abc", "--raw"], "")["prompt_token_ids"], json!([64, 65, 66]));
}

#[test]
fn a_chat_keeps_its_turns_and_its_cache_until_cleared() {
    let (model, one) = (fixture("llama"), "one".repeat(20));
    let lines = stdout(
        &[&["run", &model, "--json"], &GREEDY[..]].concat(),
        &format!("\u{feff}{one}\r\n\r\ntwo\n/clear\n{one}"),
    );
    let turns: Vec<Value> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let [first, second, again] = &turns[..] else { panic!("{lines}") };

    let so_far =
        [Message::user(one), Message::assistant(first["text"].as_str().unwrap()), Message::user("two")];
    let expected = load(&model, None).generate(Chat::new(so_far), &greedy(9)).unwrap();
    assert_eq!(second["prompt_token_ids"], json!(expected.prompt_token_ids));
    assert_eq!(second["token_ids"], json!(expected.token_ids));
    assert_eq!([&first["cached_tokens"], &second["cached_tokens"]], [0, 64]);
    assert_eq!(again["prompt_token_ids"], first["prompt_token_ids"]);
}

#[test]
fn the_end_of_the_context_is_not_silent() {
    let copy = Copy::of("mistral").set("config.json", "max_position_embeddings", 70);
    let output = run(&["run", copy.path(), "abc", "--ignore-eos"], "");
    let notes = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success() && notes.contains("context of 70 tokens"), "{notes}");
    assert!(notes.starts_with("note: running on the CPU: "), "{notes}");
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    let model = fixture("llama");
    for arguments in [&["run", &model, "hello", "--device=cpu", "--ignore-eos"][..], &["kernel", "list"]] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = command(arguments).stdout(writer).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    }
}

#[test]
fn perplexity_scores_all_but_the_first_token_of_each_window() {
    let (copy, text) = (Copy::of("qwen2"), "warp\nweft\n".repeat(70));
    fs::write(copy.file("text"), format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
    let result = json(&["perplexity", copy.path(), copy.file("text").to_str().unwrap(), "--context=300"], "");
    assert_eq!((&result["tokens"], &result["scored_tokens"]), (&json!(700), &json!(697)));
    let expected = load(copy.path(), None).perplexity(&text, 300).unwrap().perplexity;
    assert!((result["perplexity"].as_f64().unwrap() / expected - 1.0).abs() < 1e-12);
}

#[test]
fn bench_needs_only_a_config_and_counts_the_bytes_of_a_token() {
    let copy = Copy::of("mistral").without("model.safetensors").without("tokenizer.json");
    let report =
        json(&["bench", copy.path(), "--random-weights", "--context=130", "--tokens=2", "--runs=1"], "");
    let vocab = crate::support::read_json(copy.file("config.json"))["vocab_size"].as_u64().unwrap();
    let layer = 2 * 48 + 48 * (2 * 4 + 2 * 2) * 96 + 3 * 48 * 136;
    let window = 100 * 2 * 2 * 96;
    assert_eq!(report["decode_bytes"], 2 * (2 * (layer + window) + 48 + vocab * 48));
    let [prefill, decode, floor, share] =
        ["prefill_ms", "decode_ms", "floor_ms", "floor_share"].map(|key| report[key].as_f64().unwrap());
    assert!(prefill > 0.0 && (share * decode / floor - 1.0).abs() < 1e-9);
}

#[test]
fn gpu_says_why_there_is_none() {
    let report = json(&["gpu"], "");
    assert_eq!(report["gpus"], json!([]));
    assert!(stdout(&["gpu"], "").contains(report["problems"][0].as_str().unwrap()));
}

#[test]
fn kernel_lists_and_checks_by_name() {
    assert!(stdout(&["kernel", "list"], "").contains("key_pages"));
    assert_eq!(json(&["kernel", "list", "Linear"], "")["operators"][0]["name"], "linear");
    let report = json(&["kernel", "check", "gather"], "");
    let checks = report["checks"].as_array().unwrap();
    assert!(
        checks.len() > 3
            && checks.iter().all(|check| check["operator"] == "gather" && check["outcome"] == "passed")
    );
    assert!(json(&["kernel", "bench", "sample"], "")["cases"][0]["time_us"].as_f64().unwrap() > 0.0);
}

#[test]
fn what_would_be_ignored_is_pointed_out() {
    let notes = |model: &str, flag: &str| {
        let output = run(&["run", model, "hi", "--max-tokens=1", "--device=cpu", flag], "");
        assert!(output.status.success());
        String::from_utf8(output.stderr).unwrap()
    };
    let shallow = Copy::of("llama").set("config.json", "num_hidden_layers", 1);
    assert!(
        notes(shallow.path(), "--json")
            .contains("9 of the checkpoint's tensors unused, such as `model.layers.1.")
    );
    assert!(notes(&fixture("llama"), "--top-p=0.5").contains("temperature"));
    assert_eq!(notes(&fixture("llama"), "--temperature=1"), "");
}

#[test]
fn bench_times_a_batch() {
    let report =
        json(&["bench", &fixture("llama"), "--batch=70", "--context=70", "--tokens=3", "--runs=1"], "");
    assert!(report["batch"] == 70 && report["decode_ms"].as_f64().unwrap() > 0.0);
}
