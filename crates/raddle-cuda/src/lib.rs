//! The CUDA driver, run-time compilation and the shared device headers.
