//! Each fault has OpenAI's shape and names its field, before any stream starts.

use serde_json::{Value, json};

use crate::script::VOCAB;
use crate::support::{CHAT, COMPLETIONS, JSON, Reply, Served, hello, merged, tools};

fn schema(schema: Value) -> Value {
    json!({"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}})
}

#[track_caller]
fn check(path: &str, base: Value, cases: &[(Value, &str)]) {
    let served = Served::plain();
    for (options, param) in cases {
        let request = merged(merged(base.clone(), json!({"stream": true})), options.clone());
        let error = served.post(path, &request).error(400);
        assert_eq!(
            (&error["param"], &error["type"]),
            (&json!(param), &json!("invalid_request_error")),
            "{error}"
        );
        assert!(error["message"].as_str().unwrap().contains(param));
    }
    assert!(served.script.state().seen.is_empty());
}

#[test]
fn bad_chat_fields() {
    let image = json!([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]);
    let cases = [
        (json!({"messages": []}), "messages"),
        (json!({"messages": "Hello"}), "messages"),
        (json!({"messages": [{"role": "robot", "content": "a"}]}), "messages[0].role"),
        (json!({"messages": [{"role": "user"}]}), "messages[0].content"),
        (json!({"messages": image}), "messages[0].content[0].type"),
        (json!({"temperature": -1}), "temperature"),
        (json!({"temperature": "hot"}), "temperature"),
        (json!({"top_p": 1.5}), "top_p"),
        (json!({"top_k": -2}), "top_k"),
        (json!({"repetition_penalty": 0}), "repetition_penalty"),
        (json!({"n": 0}), "n"),
        (json!({"n": 1.5}), "n"),
        (json!({"n": 129}), "n"),
        (json!({"max_tokens": -1}), "max_tokens"),
        (json!({"max_completion_tokens": 0}), "max_completion_tokens"),
        (json!({"stop": [""]}), "stop"),
        (json!({"stop": vec!["a"; 257]}), "stop"),
        (json!({"logit_bias": {"1": 101}}), "logit_bias"),
        (json!({"logit_bias": {"the": 1}}), "logit_bias"),
        (json!({"logit_bias": {VOCAB.to_string(): 1}}), "logit_bias"),
        (json!({"logprobs": true, "top_logprobs": 21}), "top_logprobs"),
        (json!({"top_logprobs": 2}), "top_logprobs"),
        (json!({"tool_choice": "required"}), "tool_choice"),
        (
            json!({"tools": tools(), "tool_choice": {"type": "function", "function": {"name": "x"}}}),
            "tool_choice",
        ),
        (json!({"response_format": {"type": "yaml"}}), "response_format.type"),
        (schema(json!({"type": "text"})), "response_format"),
        (schema(json!({"$ref": "#/missing"})), "response_format"),
        (schema(json!({"type": "array", "uniqueItems": true})), "response_format"),
        (schema(json!({"description": "a".repeat(1 << 20)})), "response_format"),
        (merged(schema(json!({})), json!({"ignore_eos": true})), "ignore_eos"),
    ];
    check(CHAT, hello(), &cases);
}

#[test]
fn bad_completion_fields() {
    let cases = [
        (json!({"prompt": null}), "prompt"),
        (json!({"prompt": ""}), "prompt"),
        (json!({"prompt": []}), "prompt"),
        (json!({"prompt": [1, -1]}), "prompt"),
        (json!({"prompt": [[1], [VOCAB]]}), "prompt"),
        (json!({"prompt": vec!["a"; 17], "n": 128}), "prompt"),
        (json!({"logprobs": 21}), "logprobs"),
        (json!({"best_of": 2}), "best_of"),
        (json!({"suffix": "b"}), "suffix"),
    ];
    check(COMPLETIONS, json!({"prompt": "a"}), &cases);
}

#[test]
fn options_that_would_change_the_answer_are_refused_by_name() {
    let cases = [
        (json!({"min_tokens": 5}), "min_tokens"),
        (json!({"use_beam_search": true}), "use_beam_search"),
        (json!({"structured_outputs": {"regex": "a"}}), "structured_outputs"),
        (json!({"modalities": ["text", "audio"]}), "modalities"),
        (json!({"echo": true}), "echo"),
        (json!({"reasoning_effort": "high"}), "reasoning_effort"),
        (json!({"tools": tools()}), "tools"),
    ];
    check(CHAT, hello(), &cases);
}

#[test]
fn nulls_neutral_values_and_unknown_fields_pass() {
    let options = json!({
        "temperature": null, "stop": null, "tools": null, "tool_choice": null, "response_format": null, "n": null,
        "min_tokens": 0, "length_penalty": 1.0, "modalities": ["text"], "top_k": -1, "seed": u64::MAX,
        "user": "ada", "store": true, "some_gateway_tag": 1,
    });
    assert_eq!(Served::plain().post(CHAT, &merged(hello(), options)).ok()["object"], "chat.completion");
}

#[test]
fn whole_numbers_may_have_a_point_or_quotes() {
    let served = Served::plain();
    let answer = served.post(CHAT, &merged(hello(), json!({"n": 2.0, "seed": "7", "top_p": "0.5"}))).ok();
    assert_eq!(answer["choices"].as_array().unwrap().len(), 2);
    assert_eq!(served.script.state().seen[0].seed, Some(7));
}

#[test]
fn bad_bodies_and_addresses() {
    let served = Served::plain();
    let post = |headers, body: &[u8]| Reply::read(served.open("POST", CHAT, headers, body));
    let message = |reply: Reply, status| reply.error(status)["message"].to_string();
    for body in [&b""[..], b"{\"messages\": [", b"{\"model\": \"\xFF\"}"] {
        assert_eq!(post(JSON, body).error(400)["code"], "invalid_json");
    }
    assert!(message(post(JSON, b"[]"), 400).contains("object"));
    assert!(message(post(JSON, "[".repeat(100_000).as_bytes()), 400).contains("127 deep"));
    assert!(message(post(JSON, &vec![b' '; (16 << 20) + 1]), 413).contains("16777216"));
    assert!(message(post("Content-Type: text/plain\r\n", b"{}"), 415).contains("application/json"));
    assert!(message(served.get(CHAT, ""), 405).contains("GET"));
    assert!(message(served.get("/chat/completions", ""), 404).contains("/v1"));
    assert_eq!(
        served.post(CHAT, &merged(hello(), json!({"model": "x"}))).error(404)["code"],
        "model_not_found"
    );
    assert_eq!(served.get("/v1/models/a/b", "").error(404)["code"], "model_not_found");
    assert_eq!(served.post("/detokenize", &json!({"tokens": [VOCAB]})).error(400)["param"], "tokens");
}

#[test]
fn json_at_the_limit_of_depth_goes_through_templates_and_grammars() {
    let deep = (0..120).fold(json!({"type": "integer"}), |items, _| json!({"type": "array", "items": items}));
    let tools = json!([{"function": {"name": "f", "parameters": {"properties": {"a": deep}}}}]);
    let served = Served::family("qwen2_5");
    served.post(CHAT, &merged(hello(), json!({"tools": tools, "tool_choice": "required"}))).ok();
    assert_eq!(served.script.prompt().matches("items").count(), 120);
}
