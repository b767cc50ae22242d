//! Timing of kernels against the measured limits of the hardware.
