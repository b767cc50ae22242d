// RMS normalization of a row by a whole block.
#pragma once
#include "reduce.cuh"

// It reads the weights when it is made, which may be before a dependent launch's wait. Without weights it
// only converts the row's type.
template <class Weight> class RowNorm {
    static constexpr int STRIDE = THREADS * 8;
    // The vectors of eight that a thread keeps in registers. Only longer rows are read twice.
    static constexpr int HELD = ceil_div(4096, STRIDE);

    const Weight* weights;
    int width;
    float eps;
    Vector<Weight, 8> held_weights[HELD];

    template <class T> DEVICE Vector<T, 8> load(const T* row, int step) const {
        int column = step * STRIDE + threadIdx.x * 8;
        return load_vector<8, ALIGNED>(row + column, row ? width - column : 0);
    }

    template <class T> DEVICE static float squares(Vector<T, 8> values) {
        float sum = 0;
#pragma unroll
        for (T value : values.at) sum += widen(value) * widen(value);
        return sum;
    }

    template <class Out, class In>
    DEVICE void store(Out* row, int step, Vector<In, 8> values, Vector<Weight, 8> weight, float scale) const {
        auto scaled = convert<float>(values);
        if (weights) {
#pragma unroll
            for (int i = 0; i < 8; ++i) scaled.at[i] *= scale * widen(weight.at[i]);
        }
        int column = step * STRIDE + threadIdx.x * 8;
        store_vector<ALIGNED>(row + column, convert<Out>(scaled), width - column);
    }

  public:
    DEVICE RowNorm(const Weight* weights, int width, float eps) : weights(weights), width(width), eps(eps) {
#pragma unroll
        for (int step = 0; step < HELD; ++step) held_weights[step] = load(weights, step);
    }

    template <class Out, class In> DEVICE void apply(Out* out, const In* x) const {
        int steps = ceil_div(width, STRIDE);
        Vector<In, 8> held[HELD];
        float sum = 0;
#pragma unroll
        for (int step = 0; step < HELD; ++step) held[step] = load(x, step);
#pragma unroll
        for (int step = 0; step < HELD; ++step) sum += squares(held[step]);
        for (int step = HELD; step < steps; ++step) sum += squares(load(x, step));

        float scale = rsqrtf(block_reduce(sum, Sum{}) / width + eps);
#pragma unroll
        for (int step = 0; step < HELD; ++step) store(out, step, held[step], held_weights[step], scale);
        for (int step = HELD; step < steps; ++step) store(out, step, load(x, step), load(weights, step), scale);
    }
};
