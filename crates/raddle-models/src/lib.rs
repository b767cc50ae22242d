//! Checkpoints and model architectures.
