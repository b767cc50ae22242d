//! Text in and out: the model's tokenizer, its chat template, and streamed decoding.
//!
//! The reference is transformers 5: a prompt gets the ids that its `AutoTokenizer` gives.
//!
//! ```no_run
//! use raddle_engine::text::{Chat, Message, TextStream, Tokenizer};
//!
//! let tokenizer = Tokenizer::load("SmolLM2-135M-Instruct".as_ref())?;
//! let prompt = tokenizer.encode_chat(&Chat::new([Message::user("Hello!")]))?;
//! # let generate = |_| [0];
//!
//! let mut stream = TextStream::new(&tokenizer, &[], &["\n\n".to_owned()]);
//! for token in generate(prompt) {
//!     let piece = stream.push(token)?;
//!     print!("{}", piece.text);
//!     if piece.stopped {
//!         break;
//!     }
//! }
//! println!("{}", stream.finish()?);
//! # Ok::<(), raddle_engine::text::TextError>(())
//! ```

mod bytes;
mod chat;
mod class;
mod config;
mod decode;
mod error;
mod files;
mod special;
mod stop;
mod stream;
mod template;
mod tokenizer;

pub use chat::{Chat, Message};
pub use error::TextError;
pub use stream::{Piece, TextStream};
pub use tokenizer::Tokenizer;

type Result<T, E = TextError> = std::result::Result<T, E>;
