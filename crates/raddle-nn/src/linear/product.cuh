// What the kernels of `linear` share: its arguments, and all that follows the sums.
//
// Results are made in pairs, each from two rows of weights that the epilogue needs together: neighbours in a
// plain product, a gate and its value, or the two elements that RoPE rotates. So a kernel never needs to know
// which fusion it runs, and no weights are rearranged.
#ifndef PRODUCT_CUH
#define PRODUCT_CUH
#include "mma.cuh"
#include "reduce.cuh"

using X = INPUT;
using W = WEIGHT;
using Y = OUTPUT;

enum Kind { PLAIN, GATED, HEADS };

struct Product {
    const X* x;
    const NORM_WEIGHT* norm_weight;
    const W *weight, *bias, *gate_weight, *gate_bias;
    const W *key_weight, *key_bias, *value_weight, *value_bias, *query_norm, *key_norm;
    const float *residual, *frequencies;
    const i32 *positions, *slots;
    W *key_pages, *value_pages;
    Y* out;
    // With HEAD_NORMS a head must be whole before it is rotated, so the sums wait here, [rows, pairs].
    float2* unfinished;
    // Where several blocks share the columns of `x`, their sums, [splits, rows, pairs].
    float2* partial_sums;
    Fault fault;
    // From one matrix of a batch to the next, in elements. 0 repeats one.
    i64 x_step, weight_step;
    int rows, k, n, pairs, slot_count, splits;
    float norm_eps, rope_scale;
};

// One pair of columns, the same in every row.
class Pair {
    enum Matrix { QUERY, KEY, VALUE };
    static constexpr int HALF = HEAD_SIZE / 2;

    const Product& p;
    int index;
    Matrix matrix = QUERY;
    // The first member's row in its matrix.
    int first;

    DEVICE bool has(int member) const { return index < p.pairs && (KIND != PLAIN || column(member) < p.n); }

    DEVICE const W* pick(int member, const W* main, const W* gate, const W* key, const W* value) const {
        if constexpr (KIND == GATED) return member ? gate : main;
        return matrix == QUERY ? main : matrix == KEY ? key : value;
    }

    friend class Epilogue;

  public:
    DEVICE Pair(const Product& p, int index) : p(p), index(index), first(KIND == PLAIN ? 2 * index : index) {
        if constexpr (KIND == HEADS) {
            constexpr int KV_WIDTH = KV_HEADS * HEAD_SIZE;
            first = index / HALF * HEAD_SIZE + index % HALF;
            if (first >= p.n + KV_WIDTH) matrix = VALUE, first -= p.n + KV_WIDTH;
            else if (first >= p.n) matrix = KEY, first -= p.n;
        }
    }

    // The matrix of member 0 or 1, counted from `weight`, and its row there.
    DEVICE int source(int member) const { return KIND == GATED ? member : matrix; }
    DEVICE int column(int member) const { return first + member * (KIND == PLAIN ? 1 : KIND == GATED ? 0 : HALF); }

    // The row of weights of member 0 or 1, or null past the end of the matrix.
    DEVICE const W* weights(int member) const {
        if (!has(member)) return nullptr;
        return pick(member, p.weight, p.gate_weight, p.key_weight, p.value_weight) + i64(column(member)) * p.k;
    }
};

DEVICE float silu(float x) { return __fdividef(x, 1 + __expf(-x)); }

// Finishes one pair. Loads are apart from `store`, so that a kernel can start them long before it has the sums.
class Epilogue {
    const Product& p;
    Pair pair;
    int batch;
    W biases[2] = {};
    float frequency = 0;

    DEVICE float2 rotated(float2 y, int position) const {
        if (pair.matrix == Pair::VALUE) return y;
        float2 turn = sine_and_cosine(__fmul_rn(position, frequency));
        return {(y.x * turn.y - y.y * turn.x) * p.rope_scale, (y.y * turn.y + y.x * turn.x) * p.rope_scale};
    }

    // Where the first member goes, in a row of the result and in a slot of the pages.
    DEVICE Y* in_result(int row) const { return p.out + (i64(batch) * p.rows + row) * p.n + pair.first; }
    DEVICE W* in_pages(u32 slot) const {
        i64 token = (i64(slot / PAGE_SIZE) * KV_HEADS + pair.first / HEAD_SIZE) * PAGE_SIZE + slot % PAGE_SIZE;
        return (pair.matrix == Pair::KEY ? p.key_pages : p.value_pages) + token * HEAD_SIZE + pair.first % HEAD_SIZE;
    }

    DEVICE void store_head(int row, float2 y, int slot) const {
        if (pair.matrix == Pair::QUERY) {
            Y* out = p.out + i64(row) * p.n + pair.first;
            out[0] = narrow<Y>(y.x), out[Pair::HALF] = narrow<Y>(y.y);
        } else if (slot != -1) {
            W* out = in_pages(p.fault.bounded(slot, p.slot_count));
            out[0] = narrow<W>(y.x), out[Pair::HALF] = narrow<W>(y.y);
        }
    }

  public:
    // What the epilogue reads that differs from row to row.
    struct Row {
        int index;
        float residual[2];
        int position, slot;
    };

    DEVICE Epilogue(const Product& p, int index, int batch = 0) : p(p), pair(p, index), batch(batch) {
#pragma unroll
        for (int member = 0; member < 2; ++member) {
            const W* bias = pair.pick(member, p.bias, p.gate_bias, p.key_bias, p.value_bias);
            if (bias && pair.has(member)) biases[member] = bias[pair.column(member)];
        }
        if constexpr (KIND == HEADS) frequency = p.frequencies[pair.first % HEAD_SIZE];
    }

    DEVICE Row load(int index) const {
        Row row = {index};
        if (index >= p.rows) return row;
        if constexpr (KIND == HEADS) row.position = p.positions[index], row.slot = p.slots[index];
        if constexpr (KIND == PLAIN) {
#pragma unroll
            for (int member = 0; member < 2; ++member)
                if (p.residual && pair.has(member))
                    row.residual[member] = p.residual[i64(index) * p.n + pair.column(member)];
        }
        return row;
    }

    // The two halves of `store`. A thread with many rows takes all their arithmetic first, as each `write` is a branch.
    DEVICE float2 results(const Row& row, float2 sums) const {
        float2 y = {sums.x + widen(biases[0]), sums.y + widen(biases[1])};
        if constexpr (KIND == PLAIN) return {y.x + row.residual[0], y.y + row.residual[1]};
        if constexpr (KIND == GATED) return {y.x * silu(y.y)};
        return HEAD_NORMS ? y : rotated(y, row.position);
    }

    DEVICE void write(const Row& row, float2 y) const {
        if (row.index >= p.rows || !pair.has(0)) return;
        Y* out = in_result(row.index);
        if constexpr (KIND != HEADS) {
            out[0] = narrow<Y>(y.x);
            if (KIND == PLAIN && pair.has(1)) out[1] = narrow<Y>(y.y);
        } else if constexpr (HEAD_NORMS) {
            p.unfinished[i64(row.index) * p.pairs + pair.index] = y;
        } else {
            store_head(row.index, y, row.slot);
        }
    }

    // `load` and `write`, for a thread that has so many rows that the branches would take most of its time.
    DEVICE Row load_unbranched(int index) const {
        Row row = {index};
        int inside = min(index, p.rows - 1);
        if constexpr (KIND == HEADS) row.position = p.positions[inside], row.slot = p.slots[inside];
#pragma unroll
        for (int member = 0; member < 2 && KIND == PLAIN; ++member)
            row.residual[member] = load_if(p.residual, p.residual + i64(inside) * p.n + min(pair.column(member), p.n - 1));
        return row;
    }

    DEVICE void write_unbranched(const Row& row, float2 y) const {
        bool exists = row.index < p.rows && pair.has(0);
        if constexpr (KIND == HEADS && HEAD_NORMS) return store_if(exists, p.unfinished + i64(row.index) * p.pairs + pair.index, y);
        bool is_result = exists && (KIND != HEADS || pair.matrix == Pair::QUERY);
        store_if(is_result, in_result(row.index), narrow<Y>(y.x));
        if constexpr (KIND == PLAIN) store_if(exists && pair.has(1), in_result(row.index) + 1, narrow<Y>(y.y));
        if constexpr (KIND == HEADS) {
            bool is_cached = exists && !is_result && row.slot != -1, fits = u32(row.slot) < u32(p.slot_count);
            store_if(is_result, in_result(row.index) + Pair::HALF, narrow<Y>(y.y));
            store_if(is_cached && fits, in_pages(row.slot), narrow<W>(y.x));
            store_if(is_cached && fits, in_pages(row.slot) + Pair::HALF, narrow<W>(y.y));
            p.fault.raise_if(is_cached && !fits);
        }
    }

    DEVICE void store(const Row& row, float2 sums) const {
        if (row.index < p.rows && pair.has(0)) write(row, results(row, sums));
    }

    // The rest of `store` with HEAD_NORMS, given one over the root mean square of the pair's head.
    DEVICE void store_normalized(const Row& row, float2 y, float scale) const {
        if (pair.matrix != Pair::VALUE) {
            const W* weight = (pair.matrix == Pair::QUERY ? p.query_norm : p.key_norm) + pair.first % HEAD_SIZE;
            y = {y.x * scale * widen(weight[0]), y.y * scale * widen(weight[Pair::HALF])};
        }
        store_head(row.index, rotated(y, row.position), row.slot);
    }
};

// With HEAD_NORMS, a warp finishes one row of the head that starts at pair `first`.
DEVICE void normalize_head(const Product& p, int row, int first) {
    constexpr int HALF = HEAD_SIZE / 2;
    const float2* head = p.unfinished + i64(row) * p.pairs + first;
    float squares = 0;
    for (int i = lane_index(); i < HALF; i += WARP_SIZE) squares += head[i].x * head[i].x + head[i].y * head[i].y;
    float scale = rsqrtf(warp_reduce(squares, Sum{}) / HEAD_SIZE + p.norm_eps);
    for (int i = lane_index(); i < HALF; i += WARP_SIZE) {
        Epilogue epilogue(p, first + i);
        epilogue.store_normalized(epilogue.load(row), head[i], scale);
    }
}
#endif
