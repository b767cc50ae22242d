//! Two turns of a chat: the first answered whole, the second streamed.
//!
//! `cargo run --release --example chat [MODEL]`

use std::io::{Write, stdout};

use raddle::{Chat, GenerateOptions, Llm, Message};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = std::env::args().nth(1).unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct".into());
    let mut llm = Llm::load(&model)?;
    let mut options = GenerateOptions::default();
    options.max_tokens = Some(80);

    let mut chat = Chat::new([Message::user("What is a loom?")]);
    let answer = llm.generate(chat.clone(), &options)?;
    println!("{}\n", answer.text);

    chat.messages.extend([Message::assistant(answer.text), Message::user("Say that in five words.")]);
    for piece in llm.stream(chat, &options)? {
        print!("{}", piece?);
        stdout().flush()?;
    }
    println!();
    Ok(())
}
