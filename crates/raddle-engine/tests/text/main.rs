//! Tokenizers, chat templates and streamed text, against transformers where it has an answer.

mod folder;
mod loading;
mod real_templates;
mod streaming;
mod templates;
mod token_ids;
