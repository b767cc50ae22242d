//! From messages to the prompt, with the families' own templates.

use serde_json::{Value, json};

use crate::support::{CHAT, Served, hello, merged, tools};

fn prompt(served: &Served, options: Value) -> String {
    served.post(CHAT, &merged(hello(), options)).ok();
    served.script.prompt()
}

#[test]
fn each_template_gets_past_calls_in_the_form_that_it_can_render() {
    let function = json!({"name": "weather", "arguments": r#"{"city":"Oslo"}"#});
    let messages = json!([
        {"role": "user", "content": "Cold?"},
        {"role": "assistant", "content": null, "tool_calls": [{"id": "1", "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": "1", "content": "Snow"},
        {"role": "assistant", "content": "Yes.", "tool_calls": [], "refusal": null},
        {"role": "user", "content": "Thanks"},
    ]);
    let cases = [
        ("qwen2_5", r#"{"name": "weather", "arguments": {"city": "Oslo"}}"#),
        ("qwen3", r#"{"name": "weather", "arguments": {"city": "Oslo"}}"#),
        ("llama3_1", r#"{"name": "weather", "parameters": {"city": "Oslo"}}"#),
        ("deepseek_r1_distill_v2", "weather\n```json\n{\"city\":\"Oslo\"}\n```"),
        ("smollm2", "assistant\n<|im_end|>"),
    ];
    for (family, call) in cases {
        let options = json!({"messages": messages, "tools": tools(), "tool_choice": "none"});
        let prompt = prompt(&Served::family(family), options);
        assert!([call, "Snow", "Yes."].iter().all(|part| prompt.contains(part)), "{family}: {prompt}");
    }
}

#[test]
fn parts_are_joined_and_a_developer_is_the_system() {
    let parts = json!([{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]);
    let messages = json!([{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]);
    assert_eq!(
        prompt(&Served::family("qwen2_5"), json!({"messages": messages})),
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nOne\nTwo<|im_end|>\n<|im_start|>assistant\n"
    );
}

#[test]
fn no_effort_turns_thinking_off() {
    let served = Served::family("qwen3");
    assert!(prompt(&served, json!({"reasoning_effort": "none"})).ends_with("</think>\n\n"));
    assert!(prompt(&served, json!({"reasoning_effort": "high"})).ends_with("assistant\n"));
}

#[test]
fn tokenize_gives_the_prompt_and_detokenize_gives_it_back() {
    let served = Served::family("qwen3");
    let options = json!({"tools": tools(), "chat_template_kwargs": {"enable_thinking": false}});
    let text = prompt(&served, options.clone());
    let tokenized = served.post("/tokenize", &merged(hello(), options)).ok();
    assert_eq!(tokenized["count"], text.len());
    assert_eq!(
        served.post("/detokenize", &json!({"tokens": tokenized["tokens"]})).ok(),
        json!({"prompt": text})
    );

    let raw = served.post("/tokenize", &json!({"prompt": "a<|end|>", "return_token_strs": true})).ok();
    assert_eq!((&raw["tokens"], &raw["token_strs"]), (&json!([97, 256]), &json!(["a", "<|end|>"])));
    assert_eq!(served.post("/detokenize", &json!({"tokens": [97, 256]})).ok()["prompt"], "a<|end|>");
}
