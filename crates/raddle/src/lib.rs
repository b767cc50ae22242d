//! Fast language-model inference on GPUs and CPUs.
