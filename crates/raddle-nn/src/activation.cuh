// The functions that kernels can apply to their results. It mirrors activation.rs.
#pragma once
#include "numbers.cuh"

enum Activation : int { IDENTITY, RELU, SILU };

DEVICE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

template <int FUNCTION> DEVICE float activate(float x) {
    if constexpr (FUNCTION == RELU) return x < 0 ? 0 : x;
    if constexpr (FUNCTION == SILU) return x * sigmoid(x);
    return x;
}
