//! Checkpoints and model architectures.

pub mod architecture;
pub mod checkpoint;
pub mod config;
mod dense;
mod error;
mod file;
pub mod generation;
pub mod hub;
mod json;
pub mod rope;

pub use error::{ModelError, Result};
