//! `/v1/responses`

use serde_json::{Value, json};

use crate::script::{Step, bytes};
use crate::support::{CHAT, Served, merged};

const RESPONSES: &str = "/v1/responses";
const ANSWER: &str =
    r#"<think>Hm.</think>Wait.<tool_call>{"name": "time", "arguments": {"a": 1}}</tool_call>"#;

fn request() -> Value {
    json!({"input": "When?", "instructions": "Be brief.", "tools": [{"type": "function", "name": "time"}]})
}

#[test]
fn events_build_the_items_of_the_response() {
    let served = Served::family("qwen3");
    served.script.will_say(&bytes(ANSWER));
    let events = served.post(RESPONSES, &merged(request(), json!({"stream": true}))).events();
    assert!(events.iter().enumerate().all(|(number, event)| event["sequence_number"] == number));
    let mut types =
        Vec::from_iter(events.iter().map(|event| &event["type"].as_str().unwrap()["response.".len()..]));
    types.dedup();
    assert_eq!(
        types.join(" "),
        "created in_progress \
         output_item.added content_part.added reasoning_text.delta reasoning_text.done content_part.done \
         output_item.done \
         output_item.added content_part.added output_text.delta output_text.done content_part.done \
         output_item.done \
         output_item.added function_call_arguments.delta function_call_arguments.done output_item.done \
         completed"
    );
    let plain = served.post(RESPONSES, &request()).ok();
    let streamed = &events.last().unwrap()["response"];
    let texts = [("/content/0/text", "Hm."), ("/content/0/text", "Wait."), ("/arguments", r#"{"a": 1}"#)];
    for (index, (place, text)) in texts.into_iter().enumerate() {
        let deltas = events.iter().filter(|event| event["output_index"] == index);
        assert_eq!(String::from_iter(deltas.filter_map(|event| event["delta"].as_str())), text);
        assert_eq!(streamed["output"][index].pointer(place).unwrap(), text);
        assert_eq!(plain["output"][index].pointer(place).unwrap(), text);
    }
    assert_eq!(plain["usage"], streamed["usage"]);
    assert_eq!(plain["usage"]["output_tokens_details"]["reasoning_tokens"], "Hm.</think>".len());
}

#[test]
fn output_items_go_back_in_as_one_turn() {
    let served = Served::family("qwen3");
    served.script.will_say(&bytes(ANSWER));
    let mut input = vec![json!({"role": "user", "content": [{"type": "input_text", "text": "When?"}]})];
    input.extend(served.post(RESPONSES, &request()).ok()["output"].as_array().unwrap().clone());
    input.push(json!({"type": "function_call_output", "call_id": input[3]["call_id"], "output": "Noon"}));
    served.post(RESPONSES, &merged(request(), json!({"input": input}))).ok();
    let prompt = served.script.prompt();

    let call = json!({"function": {"name": "time", "arguments": r#"{"a": 1}"#}});
    let messages = json!([
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "When?"},
        {"role": "assistant", "reasoning": "Hm.", "content": "Wait.", "tool_calls": [call]},
        {"role": "tool", "content": "Noon"},
    ]);
    let tools = json!([{"type": "function", "function": {"name": "time"}}]);
    served.post(CHAT, &json!({"messages": messages, "tools": tools})).ok();
    assert_eq!(prompt, served.script.prompt());
    assert!(prompt.contains("<think>\nHm.\n</think>\n\nWait.\n<tool_call>"));
}

#[test]
fn a_response_says_when_it_is_not_whole() {
    let served = Served::plain();
    served.script.will([Step::Token(97), Step::Fail]);
    let cut = served.post(RESPONSES, &json!({"input": "a", "max_output_tokens": 1})).ok();
    assert_eq!(
        (&cut["status"], &cut["incomplete_details"]["reason"]),
        (&json!("incomplete"), &json!("max_output_tokens"))
    );
    let last = served.post(RESPONSES, &json!({"input": "a", "stream": true})).events().pop().unwrap();
    assert_eq!(last["type"], "response.failed");
    assert_eq!(last["response"]["error"]["message"], "the device is gone");
}

#[test]
fn stored_state_and_hosted_tools_are_refused_by_name() {
    let served = Served::plain();
    let cases = [
        (json!({"previous_response_id": "resp_1"}), "previous_response_id"),
        (json!({"conversation": "c"}), "conversation"),
        (json!({"background": true}), "background"),
        (json!({"truncation": "auto"}), "truncation"),
        (json!({"n": 2}), "n"),
        (json!({"text": {"verbosity": "low"}}), "text.verbosity"),
        (json!({"tools": [{"type": "web_search"}]}), "tools[0].type"),
        (json!({"input": [{"type": "item_reference", "id": "1"}]}), "input[0].type"),
    ];
    for (options, param) in cases {
        assert_eq!(
            served.post(RESPONSES, &merged(json!({"input": "a"}), options)).error(400)["param"],
            param
        );
    }
}
