//! Text generation: tokenizer, chat templates, caches and the step loop.

pub mod text;
