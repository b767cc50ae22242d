//! The template language, where templates are found, and how they fail.

use raddle_engine::text::{Chat, Message, TextError};
use serde_json::json;

use crate::folder::{Folder, assert_mentions, chat, golden, hello, tiny};

fn render(template: &str, chat: &Chat) -> Result<String, TextError> {
    tiny().file("chat_template.jinja", template).load().unwrap().render_chat(chat)
}

/// The prompts for a chat without tools and for one with them.
fn prompts(folder: &Folder) -> [String; 2] {
    let tokenizer = folder.load().unwrap();
    [hello(), hello().with_tools([json!({})])].map(|chat| tokenizer.render_chat(&chat).unwrap())
}

#[test]
fn python_features_work_as_in_transformers() {
    let golden = golden("template_language.json");
    let chat = chat(&golden["chat"]);
    for (template, expected) in golden["prompts"].as_object().unwrap() {
        assert_eq!(render(template, &chat).unwrap(), expected.as_str().unwrap(), "{template:?}");
    }
}

#[test]
fn tojson_keeps_order_spaces_and_characters() {
    let chat = hello().with_variable("schema", json!({"z": "a<b & é", "a": 1}));
    assert_eq!(render("{{ schema | tojson }}", &chat).unwrap(), r#"{"z": "a<b & é", "a": 1}"#);
}

#[test]
fn strftime_now_gives_the_local_date() {
    let today = || chrono::Local::now().format("%d %b %Y").to_string();
    let before = today();
    let rendered = render("{{ strftime_now('%d %b %Y') }}", &hello()).unwrap();
    assert!([before, today()].contains(&rendered), "{rendered}");
}

#[test]
fn messages_reach_the_template_as_given() {
    let text = r#"{"role": "assistant", "tool_calls": [], "content": null}"#;
    let parsed: Message = serde_json::from_str(text).unwrap();
    assert_eq!((parsed.role(), parsed.text()), ("assistant", None));
    let chat = Chat::new([parsed, Message::new("tool", "3").with("name", "add")]);
    let expected = format!(r#"[{text}, {{"role": "tool", "content": "3", "name": "add"}}]"#);
    assert_eq!(render("{{ messages | tojson }}", &chat).unwrap(), expected);
}

#[test]
fn special_tokens_are_variables_whether_strings_or_objects() {
    let config = json!({
        "bos_token": {"content": "<s>"},
        "eos_token": "</s>",
        "pad_token": null,
        "add_bos_token": true,
        "image_token": "<image>",
        "extra_special_tokens": {"audio_token": "<audio>"},
    });
    let template = "{{ bos_token }}{{ eos_token }}{{ pad_token }}{{ image_token }}{{ audio_token }}";
    let folder = tiny().json("tokenizer_config.json", &config).file("chat_template.jinja", template);
    assert_eq!(prompts(&folder)[0], "<s></s><image><audio>");
}

#[test]
fn each_source_overrides_the_older_ones() {
    let folder = tiny().json("chat_template.json", &json!({"chat_template": "json"}));
    assert_eq!(prompts(&folder), ["json", "json"]);

    let folder = folder.json("tokenizer_config.json", &json!({"chat_template": "string"}));
    assert_eq!(prompts(&folder), ["string", "string"]);

    let list = json!([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "list"}]);
    let folder = folder.json("tokenizer_config.json", &json!({"chat_template": list}));
    assert_eq!(prompts(&folder), ["list", "tools"]);

    let folder = folder.file("chat_template.jinja", "file");
    assert_eq!(prompts(&folder), ["file", "file"]);

    let folder = folder.file("additional_chat_templates/tool_use.jinja", "tool file");
    assert_eq!(prompts(&folder), ["file", "tool file"]);
}

#[test]
fn a_missing_template_fails_chats_only() {
    for folder in [tiny(), tiny().file("additional_chat_templates/tool_use.jinja", "tools")] {
        let tokenizer = folder.load().unwrap();
        assert_eq!(tokenizer.encode("a").unwrap(), [0]);
        assert_mentions(
            &tokenizer.encode_chat(&hello()).unwrap_err(),
            &["no default chat template", "--raw"],
        );
    }
}

#[test]
fn a_broken_template_fails_chats_only_and_is_not_replaced() {
    for (template, cause) in [
        ("\n{% if %}", "chat_template.jinja:2"),
        ("{% generation %}", "syntax error"),
        ("", "is empty"),
        ("version https://git-lfs", "git lfs pull"),
        ("{{ messages.explode() }}", "explode"),
        ("{{ missing | tojson }}", "undefined"),
        ("{{ strftime_now('%Q') }}", "not a date format"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
    ] {
        let folder = tiny().json("tokenizer_config.json", &json!({"chat_template": "older"}));
        let tokenizer = folder.file("chat_template.jinja", template).load().unwrap();
        assert_eq!(tokenizer.encode("a").unwrap(), [0]);
        let error = tokenizer.render_chat(&hello()).unwrap_err();
        assert_mentions(&error, &["chat_template.jinja", cause, "--raw"]);
    }
}

#[test]
fn a_refusal_is_given_in_the_templates_words() {
    let template =
        "{% macro check() %}{{ raise_exception('Roles must alternate') }}{% endmacro %}{{ check() }}";
    let error = render(template, &hello()).unwrap_err();
    assert!(matches!(error, TextError::ChatRefused { reason } if reason == "Roles must alternate"));
}

#[test]
fn an_empty_chat_is_an_error() {
    assert!(matches!(render("text", &Chat::new([])), Err(TextError::EmptyChat)));
}
