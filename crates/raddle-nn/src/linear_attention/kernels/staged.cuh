// A block's columns of the state: the chunks that it stages, and its summary of a segment.
#pragma once
#include "chunk.cuh"

constexpr int COLUMNS = 16 * WARPS, SLICES = ceil_div(VALUE_SIZE, COLUMNS);

// A chunk's tokens in shared memory. Rows are padded and not swizzled as a `Tile`'s are, so that all of a lane's
// addresses are one register plus constants: a warp has its scheduler to itself, and every instruction counts.
template <int WIDTH> struct alignas(16) Staged {
    ELEMENT at[CHUNK][WIDTH + 8];

    // The 16 x 16 square at (row, column), or its transpose.
    template <bool TRANSPOSED = false> DEVICE FragmentA load(int row, int column) const {
        u32 own = shared_address(&at[lane_index() % 16][lane_index() / 16 * 8]);
        FragmentA a;
        load_matrices<TRANSPOSED>(a.at[0], a.at[TRANSPOSED ? 2 : 1], a.at[TRANSPOSED ? 1 : 2], a.at[3],
                                  own + row * sizeof(at[0]) + column * sizeof(ELEMENT));
        return a;
    }

    // The same square as a B whose rows are columns of C. A B wants its registers in another order than an A.
    DEVICE FragmentPairB load_b(int row, int column) const {
        u32 own = shared_address(&at[lane_index() % 8 + lane_index() / 16 * 8][lane_index() & 8]);
        FragmentPairB b;
        load_matrices<false>(b.half[0].at[0], b.half[0].at[1], b.half[1].at[0], b.half[1].at[1],
                             own + row * sizeof(at[0]) + column * sizeof(ELEMENT));
        return b;
    }

    // Starts to copy a matrix of `rows` by `columns`, and to fill the rest with zeros. A thread stays in its column.
    DEVICE void stage(const ELEMENT* first, i64 pitch, int rows, int columns) {
        constexpr int ACROSS = WIDTH / 8, DOWN = THREADS / ACROSS;
        int row = threadIdx.x / ACROSS, column = threadIdx.x % ACROSS * 8;
        if (THREADS % ACROSS && row >= DOWN) return;
        const ELEMENT* source = first + row * pitch + column;
        u32 destination = shared_address(&at[0][0]) + row * sizeof(at[0]) + column * sizeof(ELEMENT);
        int rows_left = column < columns ? rows - row : 0;
#pragma unroll
        for (int top = 0; top < CHUNK; top += DOWN, source += DOWN * pitch)
            if (top + DOWN <= CHUNK || top + row < CHUNK)
                copy_async(destination + top * sizeof(at[0]), source, top < rows_left);
    }
};

// An A holds the registers of the B of the same matrix.
DEVICE FragmentPairB as_b(const FragmentA& a) { return {{{{a.at[0], a.at[2]}}, {{a.at[1], a.at[3]}}}}; }

// What a segment does to one block's columns: it decays them, and adds a state.
// There are many segments of one chunk, and reading their summaries is most of a block's time, so those are rounded.
struct Summary {
    using Added = Vector<pick_type<SUMMARIZED_EARLY, ELEMENT, float>, 8>;

    // For each 16 channels, a thread's two accumulators.
    Added added[KEYS / 16][THREADS];
    float decay[KEYS];

    DEVICE void store(int square, const Accumulator& left, const Accumulator& right) {
        Vector<float, 8> both = {{left.at[0], left.at[1], left.at[2], left.at[3], right.at[0], right.at[1], right.at[2], right.at[3]}};
        added[square][threadIdx.x] = convert<pick_type<SUMMARIZED_EARLY, ELEMENT, float>>(both);
    }
};
