// A product of many rows, whose time is that of the tensor cores.
//
// A block makes TILE_M rows of TILE_N / 2 pairs, and each of its warps 64 x 64 sums. Slices of both operands
// pass through STAGES buffers in shared memory, and a warp loads its next fragments while it multiplies.
#include "product.cuh"

constexpr int SLICE = 64, STEPS = SLICE / 16;
constexpr int WARP_TILE = 64, SQUARES = WARP_TILE / 16;
constexpr int TILE_PAIRS = TILE_N / 2;
static_assert(WARPS * WARP_TILE * WARP_TILE == TILE_M * TILE_N, "the warps must cover the tile");

struct Stage {
    Tile<W, TILE_M, SLICE> x;
    Tile<W, TILE_N, SLICE> weights;
};

struct Shared {
    union {
        Stage stages[STAGES];
        // The sums go through here, so that neighbouring threads store neighbouring columns.
        float2 sums[TILE_M][TILE_PAIRS + 4];
    };
    // There are no registers to spare for these.
    const W* weight_rows[TILE_N];
};

// A thread's share of the copies: one vector in every ROW_STRIDE-th row.
class SliceLoader {
    static constexpr int ROW_VECTORS = SLICE / 8, ROW_STRIDE = THREADS / ROW_VECTORS;
    static constexpr int X_PARTS = TILE_M / ROW_STRIDE / STEPS, WEIGHT_PARTS = TILE_N / ROW_STRIDE / STEPS;

    int k, first_row = threadIdx.x / ROW_VECTORS, offset = threadIdx.x % ROW_VECTORS * 8, x_rows;
    const W* x;
    const W* const* weight_rows;

  public:
    // The whole block makes its loaders together.
    DEVICE SliceLoader(const Product& p, Shared& shared, int row, int pair)
        : k(p.k), x_rows(p.rows - row - first_row), x(p.x + i64(row + first_row) * k + offset),
          weight_rows(shared.weight_rows + first_row) {
        for (int i = threadIdx.x; i < TILE_N; i += THREADS) {
            // Rows past the end repeat one that exists. Their sums are never stored.
            const W* weights = Pair(p, pair + i / 2).weights(i % 2);
            shared.weight_rows[i] = weights ? weights : p.weight;
        }
        __syncthreads();
    }

    // Starts one of the STEPS parts of the slice at `column`. Spread out, the copies delay no product.
    DEVICE void fetch(Stage& stage, int column, int step) const {
        int valid = k - offset - column;
#pragma unroll
        for (int row = step * X_PARTS * ROW_STRIDE; row < (step + 1) * X_PARTS * ROW_STRIDE; row += ROW_STRIDE)
            stage_vector<ALIGNED>(stage.x.vector(first_row, offset) + row * SLICE, x + column + i64(row) * k,
                                  row < x_rows ? valid : 0);
#pragma unroll
        for (int i = step * WEIGHT_PARTS; i < (step + 1) * WEIGHT_PARTS; ++i)
            stage_vector<ALIGNED>(stage.weights.vector(first_row, offset) + i * ROW_STRIDE * SLICE,
                                  weight_rows[i * ROW_STRIDE] + u32(offset + column), valid);
    }
};

struct Fragments {
    FragmentA x[SQUARES];
    FragmentPairB weights[SQUARES];

    DEVICE void load(const Stage& stage, int row, int column, int step) {
#pragma unroll
        for (int i = 0; i < SQUARES; ++i) {
            x[i] = stage.x.load_a(row + 16 * i, 16 * step);
            weights[i] = stage.weights.load_b(column + 16 * i, 16 * step);
        }
    }
};

using WarpSums = Accumulator[SQUARES][2 * SQUARES];

DEVICE void multiply(WarpSums& sums, const SliceLoader& loader, Shared& shared, int k, int row, int column) {
#pragma unroll
    for (int stage = 0; stage < STAGES - 1; ++stage) {
#pragma unroll
        for (int step = 0; step < STEPS; ++step) loader.fetch(shared.stages[stage], stage * SLICE, step);
        commit_copies();
    }
    wait_for_copies<STAGES - 2>();
    __syncthreads();

    Fragments fragments[2];
    fragments[0].load(shared.stages[0], row, column, 0);
    int read = 0, write = STAGES - 1;
#pragma unroll 1
    for (int ahead = (STAGES - 1) * SLICE; ahead < k + (STAGES - 1) * SLICE; ahead += SLICE) {
#pragma unroll
        for (int step = 0; step < STEPS; ++step) {
            loader.fetch(shared.stages[write], ahead, step);
            if (step == STEPS - 1) {
                commit_copies();
                wait_for_copies<STAGES - 2>();
                __syncthreads();
                write = read, read = read == STAGES - 1 ? 0 : read + 1;
            }
            fragments[(step + 1) % 2].load(shared.stages[read], row, column, (step + 1) % STEPS);
            const Fragments& now = fragments[step % 2];
#pragma unroll
            for (int i = 0; i < SQUARES; ++i) {
#pragma unroll
                for (int j = 0; j < 2 * SQUARES; ++j) multiply_add<W>(sums[i][j], now.x[i], now.weights[j / 2].half[j % 2]);
            }
        }
    }
    wait_for_copies<0>();
    __syncthreads();
}

DEVICE void finish(const Product& p, const Shared& shared, int first_row, int first_pair) {
    constexpr int ROW_STRIDE = THREADS / TILE_PAIRS, BATCH = 16;
    int pair = threadIdx.x % TILE_PAIRS;
    Epilogue epilogue(p, first_pair + pair);
#pragma unroll 1
    for (int first = threadIdx.x / TILE_PAIRS; first < min(TILE_M, p.rows - first_row); first += BATCH * ROW_STRIDE) {
        Epilogue::Row rows[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) rows[i] = epilogue.load(first_row + first + i * ROW_STRIDE);
#pragma unroll
        for (int i = 0; i < BATCH; ++i) epilogue.store(rows[i], shared.sums[first + i * ROW_STRIDE][pair]);
    }
}

KERNEL linear_tiled(const __grid_constant__ Product p) {
    // Blocks that run together make a band of BAND row tiles, which shares its operands in L2.
    constexpr int BAND = 8;
    int row_tiles = ceil_div(p.rows, TILE_M), band_blocks = BAND * ceil_div(p.pairs, TILE_PAIRS);
    int band_start = blockIdx.x / band_blocks * BAND, in_band = blockIdx.x % band_blocks;
    int band_height = min(BAND, row_tiles - band_start);
    int first_row = (band_start + in_band % band_height) * TILE_M, first_pair = in_band / band_height * TILE_PAIRS;

    Shared& shared = dynamic_shared<Shared>();
    SliceLoader loader(p, shared, first_row, first_pair);
    int row = warp_index() % (TILE_M / WARP_TILE) * WARP_TILE, column = warp_index() / (TILE_M / WARP_TILE) * WARP_TILE;
    WarpSums sums = {};
    wait_for_previous_kernel();
    multiply(sums, loader, shared, p.k, row, column);
    release_next_kernel();

#pragma unroll
    for (int i = 0; i < SQUARES; ++i) {
#pragma unroll
        for (int j = 0; j < 2 * SQUARES; ++j) {
#pragma unroll
            for (int at = 0; at < 4; at += 2)
                shared.sums[row + 16 * i + Accumulator::row(at)][(column + 8 * j + Accumulator::column(at)) / 2] = {
                    sums[i][j].at[at], sums[i][j].at[at + 1]};
        }
    }
    __syncthreads();
    finish(p, shared, first_row, first_pair);
}
