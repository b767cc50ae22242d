// What the attention kernels share: the arguments, the way through the pages, and a warp's running softmax.
#pragma once
#include "mma.cuh"
#include "reduce.cuh"

using T = ELEMENT;

// Keys and values move in slices of this many tokens, none of which crosses a page.
constexpr int SLICE = 16;
constexpr int HEAD_VECTORS = HEAD_SIZE / 8;

struct Attention {
    const T *queries, *key_pages, *value_pages;
    const i32 *page_table, *table_starts, *lengths, *query_offsets;
    T* out;
    Fault fault;
    int rows, decoding, chunks, heads, kv_heads, pages, entries, longest, window;
    // The scale times log2(e): scores are kept in base 2.
    float scale;

    DEVICE int length(int sequence) const { return fault.bounded(lengths[sequence], longest + 1); }
    // The rows, from the first on, of the sequences that decode.
    DEVICE int decoding_rows() const {
        return query_offsets ? fault.bounded(query_offsets[0], min(decoding, rows) + 1) : rows;
    }
};

// The keys and values of one KV head of one sequence, of which the tokens from `begin` to `end` are needed.
struct Context {
    const Attention& a;
    int sequence, kv_head, begin, end;

    DEVICE bool needs_slice(int token) const { return token + SLICE > begin && token < end; }

    DEVICE i64 slice_offset(int token) const {
        if (!needs_slice(token)) return 0;
        int entry = a.fault.bounded(a.table_starts[sequence], a.entries) + token / PAGE_SIZE;
        int page = a.fault.bounded(a.page_table[a.fault.bounded(entry, a.entries)], a.pages);
        return ((i64(page) * a.kv_heads + kv_head) * PAGE_SIZE + token % PAGE_SIZE) * HEAD_SIZE;
    }

    // Has the warp copy the slice at `token` to `row` of the tiles. Tokens that are not needed become zeros,
    // since a share of zero would not cancel a NaN.
    template <class Buffer>
    DEVICE void fetch_slice(Buffer& keys, Buffer& values, int row, int token, i64 offset) const {
#pragma unroll
        for (int first = 0; first < SLICE * HEAD_VECTORS; first += WARP_SIZE) {
            int vector = first + lane_index(), line = vector / HEAD_VECTORS, column = vector % HEAD_VECTORS * 8;
            bool needed = token + line >= begin && token + line < end;
            copy_async(shared_address(keys.vector(row + line, column)), a.key_pages + offset + vector * 8, needed);
            copy_async(shared_address(values.vector(row + line, column)), a.value_pages + offset + vector * 8, needed);
        }
    }
};

// Attention of a warp's 16 queries over the tokens so far (FlashAttention-2, Dao 2023). A lane holds a part
// of rows `Accumulator::row(0)` and `row(2)`, which are halves 0 and 1 here.
struct RunningAttention {
    Accumulator mixed[HEAD_SIZE / 8] = {};
    float peak[2] = {-infinity(), -infinity()};
    // Of the lane's own columns, until `total` joins them.
    float sum[2] = {};

    // Takes in the KEYS rows of `keys` and `values`. With `masked`, `visible(half, row)` says which count.
    template <int KEYS, class Queries, class Visible>
    DEVICE void add(const Queries& queries, int query_row, const Tile<T, KEYS, HEAD_SIZE>& keys,
                    const Tile<T, KEYS, HEAD_SIZE>& values, float scale, bool masked, Visible visible) {
        Accumulator scores[KEYS / 8] = {};
#pragma unroll
        for (int column = 0; column < HEAD_SIZE; column += 16) {
            FragmentA query = queries.load_a(query_row, column);
#pragma unroll
            for (int token = 0; token < KEYS; token += 16) {
                FragmentPairB key = keys.load_b(token, column);
                multiply_add<T>(scores[token / 8], query, key.half[0]);
                multiply_add<T>(scores[token / 8 + 1], query, key.half[1]);
            }
        }
        if (masked) {
#pragma unroll
            for (int i = 0; i < KEYS / 2; ++i)
                if (!visible(i % 4 / 2, i / 4 * 8 + Accumulator::column(i))) scores[i / 4].at[i % 4] = -infinity();
        }
        to_shares<0>(scores, scale);
        to_shares<1>(scores, scale);
#pragma unroll
        for (int token = 0; token < KEYS; token += 16) {
            FragmentA shares = to_fragment<T>(scores[token / 8], scores[token / 8 + 1]);
#pragma unroll
            for (int column = 0; column < HEAD_SIZE; column += 16) {
                FragmentPairB value = values.load_b_transposed(token, column);
                multiply_add<T>(mixed[column / 8], shares, value.half[0]);
                multiply_add<T>(mixed[column / 8 + 1], shares, value.half[1]);
            }
        }
    }

    DEVICE float total(int half) const { return warp_reduce<4>(sum[half], Sum{}); }

  private:
    // Turns one half's scores into exponentials below the new peak, and moves what came before under it too.
    template <int HALF, int COUNT> DEVICE void to_shares(Accumulator (&scores)[COUNT], float scale) {
        constexpr int LEFT = 2 * HALF, RIGHT = LEFT + 1;
        float top = -infinity();
#pragma unroll
        for (Accumulator& score : scores) top = fmaxf(top, fmaxf(score.at[LEFT], score.at[RIGHT]));
        top = fmaxf(peak[HALF], warp_reduce<4>(top, Max{}) * scale);
        float base = finite_peak(top), decay = fast_exp2(peak[HALF] - base);
        peak[HALF] = top;
        sum[HALF] *= decay;
#pragma unroll
        for (Accumulator& part : mixed) part.at[LEFT] *= decay, part.at[RIGHT] *= decay;
#pragma unroll
        for (Accumulator& score : scores) {
            score.at[LEFT] = fast_exp2(fmaf(score.at[LEFT], scale, -base));
            score.at[RIGHT] = fast_exp2(fmaf(score.at[RIGHT], scale, -base));
            sum[HALF] += score.at[LEFT] + score.at[RIGHT];
        }
    }
};

// One over a softmax's sum. A query that sees nothing gives zeros.
DEVICE float normalizer(float sum) { return sum == 0 ? 0.0f : 1 / sum; }
