// ROW_LANES lanes of a warp take a row, and keep it in registers, in vectors of VECTOR.
#include "activation.cuh"
#include "reduce.cuh"

enum Norm : int { NO_NORM, RMS, LAYER };

constexpr int VECTORS = ceil_div(WIDTH, ROW_LANES * VECTOR), EACH = VECTORS * VECTOR;
// Whether there are registers to read every operand as early as possible.
constexpr bool IS_SHORT = EACH <= 24;

struct Sizes {
    u32 of[4];
};

struct Strides {
    i64 of[4];

    DEVICE i64 at(const Sizes& sizes, u32 row) const {
        i64 offset = 0;
#pragma unroll
        for (int axis = 3; axis > 0; row /= sizes.of[axis--]) offset += row % sizes.of[axis] * of[axis];
        return offset + row * of[0];
    }
};

DEVICE int column_of(int vector) { return (vector * ROW_LANES + threadIdx.x % ROW_LANES) * VECTOR; }
DEVICE bool has(int vector) { return (vector + 1) * ROW_LANES * VECTOR <= WIDTH || column_of(vector) < WIDTH; }

// A lane's part of one row of an operand, as it was read.
template <class T> struct Part {
    Vector<T, VECTOR> vectors[VECTORS] = {};

    DEVICE void read(const T* row) {
#pragma unroll
        for (int i = 0; i < VECTORS; ++i) vectors[i] = load_vector<VECTOR, true>(row + column_of(i), has(i));
    }

    DEVICE float operator[](int i) const { return widen(vectors[i / VECTOR].at[i % VECTOR]); }
};

KERNEL rowwise(const ELEMENT* x, const ADDEND* addend, const float* mix, const float* weight, const float* bias, const ELEMENT* gate,
               OUTPUT* out, Sizes sizes, Strides of_x, Strides of_gate, int rows, int pitch, float limit, float eps) {
    release_next_kernel();
    // Lanes past the last row repeat it, as they take part in their warp's sums.
    i64 own_row = i64(blockIdx.x) * (THREADS / ROW_LANES) + threadIdx.x / ROW_LANES, row = min(own_row, i64(rows - 1));
    x += of_x.at(sizes, row);
    if (gate) gate += of_gate.at(sizes, row);
    auto each = [](auto visit) {
#pragma unroll
        for (int i = 0; i < EACH; ++i) visit(i);
    };
    auto mean = [&](auto term) {
        float sum = 0;
        each([&](int i) { sum += has(i / VECTOR) ? term(i) : 0; });
        return warp_reduce<ROW_LANES>(sum, Sum()) / WIDTH;
    };

    Part<float> weights, biases;
    Part<ELEMENT> inputs, gates;
    if (IS_SHORT && weight) weights.read(weight);
    if (IS_SHORT && bias) biases.read(bias);
    wait_for_previous_kernel();
    inputs.read(x);
    if (IS_SHORT && gate) gates.read(gate);

    float values[EACH];
    if (addend) {
        Part<ADDEND> added;
        added.read(addend + row * WIDTH);
        if (mix) {
            Part<float> shares[2];
            shares[0].read(mix + 2 * row * WIDTH), shares[1].read(mix + (2 * row + 1) * WIDTH);
            each([&](int i) { values[i] = inputs[i] * sigmoid(shares[0][i]) + added[i] * sigmoid(shares[1][i]); });
        } else {
            each([&](int i) { values[i] = inputs[i] + added[i]; });
        }
    } else {
        each([&](int i) { values[i] = inputs[i]; });
    }
    if constexpr (LIMITED) each([&](int i) { values[i] = fabsf(values[i]) > limit ? copysignf(limit, values[i]) : values[i]; });

    float center = NORM == LAYER ? mean([&](int i) { return values[i]; }) : 0;
    float factor = NORM == NO_NORM ? 1 : rsqrtf(mean([&](int i) { return (values[i] - center) * (values[i] - center); }) + eps);
    if (!IS_SHORT && weight) weights.read(weight);
    if (!IS_SHORT && bias) biases.read(bias);
    each([&](int i) { values[i] = activate<ACTIVATION>((values[i] - center) * factor * (weight ? weights[i] : 1) + biases[i]); });
    if (!IS_SHORT && gate) gates.read(gate);
    if (gate) each([&](int i) { values[i] *= activate<SILU>(gates[i]); });
#pragma unroll
    for (int vector = 0; vector < VECTORS; ++vector) {
        Vector<OUTPUT, VECTOR> results;
#pragma unroll
        for (int i = 0; i < VECTOR; ++i) results.at[i] = narrow<OUTPUT>(values[vector * VECTOR + i]);
        store_vector<true>(out + row * pitch + column_of(vector), results, has(vector) && own_row < rows);
    }
}
