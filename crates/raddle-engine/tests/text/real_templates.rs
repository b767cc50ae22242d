//! The templates that the `trl` package ships, against digests of transformers' prompts.

use std::path::PathBuf;
use std::{env, fs};

use raddle_engine::text::TextError;
use sha2::{Digest, Sha256};

use crate::folder::{chat, golden, tiny};

#[test]
fn real_templates_render_as_in_transformers() {
    let templates: PathBuf = env::var_os("RADDLE_TRL_TEMPLATES")
        .expect("RADDLE_TRL_TEMPLATES is not set; run scripts/test, which fetches the templates and sets it")
        .into();
    let golden = golden("real_templates.json");
    let chats = golden["chats"].as_object().unwrap();
    let made_with = &golden["made_with"];

    let mut differences = Vec::new();
    for (file, outcomes) in golden["outcomes"].as_object().unwrap() {
        let template = fs::read_to_string(templates.join(file))
            .unwrap_or_else(|error| panic!("{file}: {error}; the digests were made with {made_with}"));
        let tokenizer = tiny()
            .json("tokenizer_config.json", &golden["special_tokens"])
            .file("chat_template.jinja", golden["fixed_clock"].as_str().unwrap().to_owned() + &template)
            .load()
            .unwrap();
        let outcomes: Vec<_> = outcomes.as_str().unwrap().split(' ').collect();
        assert_eq!(outcomes.len(), chats.len());

        for ((name, arguments), expected) in chats.iter().zip(outcomes) {
            let rendered = tokenizer.render_chat(&chat(arguments));
            let outcome = match &rendered {
                Ok(prompt) => format!("{:x}", Sha256::digest(prompt))[..8].to_owned(),
                Err(TextError::ChatRefused { .. }) => "refused".to_owned(),
                Err(_) => "-".to_owned(),
            };
            // Python cannot loop over a null, where minijinja loops zero times; see docs/models.md.
            let loops_over_null =
                name == "null_content" && (file.starts_with("lfm2") || file.contains("_vl"));
            if outcome != expected && !(loops_over_null && expected == "-") {
                differences.push(format!("{file}, {name}: expected {expected}, got {rendered:?}"));
            }
        }
    }
    assert!(differences.is_empty(), "unlike {made_with}:\n{}", differences.join("\n"));
}
