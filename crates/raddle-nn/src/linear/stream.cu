// A product of up to eight rows, whose time is that of reading the weights.
//
// A block keeps all of `x` in shared memory, and streams tiles of 16 weight rows through a ring of STAGES
// chunks. The ring never drains between tiles, and it fills before the previous kernel has ended, since weights
// do not depend on it. The tile is the A of the tensor cores' product, so eight rows cost what one does.
#include "product.cuh"
#include "row_norm.cuh"

constexpr int TILE_PAIRS = 8, TILE_ROWS = 2 * TILE_PAIRS;

struct Shared {
    Tile<W, TILE_ROWS, CHUNK> ring[STAGES];
    // Each warp sums its own columns of a chunk. By warp, row of `x` and pair.
    float2 partial[WARPS][8][TILE_PAIRS];

    // The rows of `x` follow, as many as there are.
    DEVICE W* x() { return reinterpret_cast<W*>(this + 1); }
};

DEVICE int next_stage(int stage) { return stage == STAGES - 1 ? 0 : stage + 1; }

// Only USED_PAIRS of a tile exist, where whole ones would leave SMs without any.
DEVICE int tile_pair(const Product& p, int tile, int place) { return place < USED_PAIRS ? tile * USED_PAIRS + place : p.pairs; }

// Rows 0 to 7 of a tile are its pairs' first members, so that a lane's accumulator holds whole pairs.
DEVICE const W* tile_row(const Product& p, int tile, int row) {
    return Pair(p, tile_pair(p, tile, row % TILE_PAIRS)).weights(row / TILE_PAIRS);
}

// Walks through the chunks of a block's tiles, ahead of the arithmetic.
class WeightStream {
    static constexpr int OWN_ROWS = TILE_ROWS / WARPS;

    const Product& p;
    int tile, tile_stride, column = 0, stage = 0;
    const W* rows[OWN_ROWS];

    DEVICE void find_rows() {
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i) rows[i] = tile_row(p, tile, i * WARPS + warp_index());
    }

  public:
    DEVICE WeightStream(const Product& p, int tile, int tile_stride) : p(p), tile(tile), tile_stride(tile_stride) {
        find_rows();
    }

    DEVICE void fetch_next(Shared& shared) {
        if (tile * USED_PAIRS < p.pairs) {
#pragma unroll
            for (int i = 0; i < OWN_ROWS; ++i) {
#pragma unroll
                for (int part = 0; part < CHUNK; part += WARP_SIZE * 8) {
                    int offset = part + lane_index() * 8;
                    stage_vector<ALIGNED>(shared.ring[stage].vector(i * WARPS + warp_index(), offset),
                                          rows[i] + column + offset, rows[i] ? p.k - column - offset : 0);
                }
            }
            stage = next_stage(stage);
            column += CHUNK;
            if (column >= p.k) column = 0, tile += tile_stride, find_rows();
        }
        commit_copies();
    }
};

// Fills the block's copy of `x`, in the weights' type and with zeros up to `width`.
DEVICE void stage_x(const Product& p, W* x, int width, int pitch) {
    if constexpr (NORMALIZED || !same_type<X, W>) {
        RowNorm<NORM_WEIGHT> norm(p.norm_weight, p.k, p.norm_eps);
        for (int row = 0; row < p.rows; ++row)
            for (int column = p.k + threadIdx.x; column < width; column += THREADS) x[row * pitch + column] = {};
        wait_for_previous_kernel();
        for (int row = 0; row < p.rows; ++row) norm.apply(x + row * pitch, p.x + i64(row) * p.k);
    } else {
        wait_for_previous_kernel();
        for (int row = 0; row < p.rows; ++row) {
            auto source = reinterpret_cast<const W*>(p.x) + i64(row) * p.k;
            for (int column = threadIdx.x * 8; column < width; column += THREADS * 8)
                stage_vector<ALIGNED>(x + row * pitch + column, source + column, p.k - column);
        }
        commit_copies();
        wait_for_copies<0>();
    }
}

// Computes the tiles `first_tile`, `first_tile + tile_stride` and so on.
DEVICE void stream_tiles(const Product& p, Shared& shared, int first_tile, int tile_stride) {
    constexpr int WARP_COLUMNS = CHUNK / WARPS;
    WeightStream weights(p, first_tile, tile_stride);
    for (int stage = 0; stage < STAGES - 1; ++stage) weights.fetch_next(shared);

    int lane = lane_index(), width = ceil_div(p.k, CHUNK) * CHUNK, pitch = width + 8;
    stage_x(p, shared.x(), width, pitch);
    // Rows that `x` lacks repeat its last one.
    u32 own_x =
        shared_address(shared.x() + min(lane % 8, p.rows - 1) * pitch + warp_index() * WARP_COLUMNS + lane / 8 * 8);

    int stage = 0;
    for (int tile = first_tile; tile * USED_PAIRS < p.pairs; tile += tile_stride) {
        int own_row = threadIdx.x / TILE_PAIRS, own_pair = threadIdx.x % TILE_PAIRS;
        Epilogue epilogue(p, tile_pair(p, tile, own_pair));
        Epilogue::Row row = epilogue.load(own_row);

        // Two chains of sums, so that one product need not wait for the last.
        Accumulator even = {}, odd = {};
        for (int column = 0; column < width; column += CHUNK, stage = next_stage(stage)) {
            wait_for_copies<STAGES - 2>();
            __syncthreads();
            weights.fetch_next(shared);
#pragma unroll
            for (int step = 0; step < WARP_COLUMNS; step += 32) {
                FragmentB left, right;
                load_matrices<false>(left.at[0], left.at[1], right.at[0], right.at[1], own_x + 2 * (column + step));
                multiply_add<W>(even, shared.ring[stage].load_a(0, warp_index() * WARP_COLUMNS + step), left);
                multiply_add<W>(odd, shared.ring[stage].load_a(0, warp_index() * WARP_COLUMNS + step + 16), right);
            }
        }

#pragma unroll
        for (int i = 0; i < 2; ++i)
            shared.partial[warp_index()][Accumulator::column(i)][Accumulator::row(0)] = {
                even.at[i] + odd.at[i], even.at[i + 2] + odd.at[i + 2]};
        __syncthreads();
        if (own_row < p.rows) {
            float2 sums = {};
#pragma unroll
            for (auto& of_warp : shared.partial)
                sums.x += of_warp[own_row][own_pair].x, sums.y += of_warp[own_row][own_pair].y;
            epilogue.store(row, sums);
        }
    }
}

KERNEL linear_stream(const __grid_constant__ Product p) {
    release_next_kernel();
    if constexpr (!EARLY_WEIGHTS) wait_for_previous_kernel();
    stream_tiles(p, dynamic_shared<Shared>(), blockIdx.x, gridDim.x);
}
