// A convolution as a product on tensor cores, with a row for each pixel. Windows go from the image straight into the
// tiles, so there is no unfolded copy.
#include "convolution.cuh"

using W = ELEMENT;
using Place = TilePlace<TILE_M, TILE_N>;

#include "tiled_loop.cuh"

union Shared {
    Stage stages[STAGES];
    OUTPUT results[TILE_M][TILE_N + 8];
};

// With VECTORS, a thread copies one vector of every ROW_STRIDE-th row, as it does of the weights. Otherwise it gathers
// all of one row, so that a warp reads the same tap of neighbouring pixels.
class WindowLoader {
    static constexpr int ROW_STRIDE = THREADS / (SLICE / 8), ROWS = VECTORS ? TILE_M / ROW_STRIDE : 1;
    static_assert(VECTORS || THREADS == TILE_M, "a thread gathers one row");

    const Convolution& c;
    int first_row = threadIdx.x / (SLICE / 8), offset = threadIdx.x % (SLICE / 8) * 8, depth, filters_left;
    const W *weights, *corners[ROWS];
    int2 places[ROWS];

  public:
    DEVICE WindowLoader(const Convolution& c, Place tile)
        : c(c), depth(c.depth()), filters_left(c.filters - tile.filter - first_row),
          weights(c.weight + i64(tile.group * c.filters + tile.filter + first_row) * depth + offset) {
#pragma unroll
        for (int i = 0; i < ROWS; ++i) {
            Pixel corner = c.corner(tile.pixel + (VECTORS ? first_row + i * ROW_STRIDE : threadIdx.x));
            corners[i] = c.x + c.of_x.at(corner.image, corner.y, corner.x, tile.group * c.channels);
            places[i] = {corner.x, corner.y};
        }
    }

    DEVICE void fetch_x(Stage& stage, int column, int step) const {
        if constexpr (VECTORS) {
            Tap tap(c, column + offset);
            i64 distance = c.of_x.at(0, tap.y, tap.x, 0) + tap.channel;
#pragma unroll
            for (int i = step * ROWS / STEPS; i < (step + 1) * ROWS / STEPS; ++i)
                copy_async(shared_address(stage.x.vector(first_row + i * ROW_STRIDE, offset)), corners[i] + distance,
                           column + offset < depth && c.has(places[i].y + tap.y, places[i].x + tap.x));
        } else {
            Vector<W, 8> halves[2] = {};
            int first = column + 16 * step;
            if (c.channels % 16 == 0) {
                // All 16 are of one tap, so their reads need no branch between them.
                Tap tap(c, first);
                if (first < depth && c.has(places[0].y + tap.y, places[0].x + tap.x)) {
                    const W* source = corners[0] + c.of_x.at(0, tap.y, tap.x, tap.channel);
#pragma unroll
                    for (int i = 0; i < 16; ++i) halves[i / 8].at[i % 8] = source[i * c.of_x.channel];
                }
            } else if (first < depth) {
                Tap tap(c, first);
#pragma unroll
                for (int i = 0; i < 16; ++i, tap.advance(c))
                    if (first + i < depth && c.has(places[0].y + tap.y, places[0].x + tap.x))
                        halves[i / 8].at[i % 8] = corners[0][c.of_x.at(0, tap.y, tap.x, tap.channel)];
            }
#pragma unroll
            for (int i = 0; i < 2; ++i) *reinterpret_cast<Vector<W, 8>*>(stage.x.vector(threadIdx.x, 16 * step + 8 * i)) = halves[i];
        }
    }

    DEVICE void fetch_weights(Stage& stage, int column, int step) const {
        constexpr int COPIES = TILE_N / ROW_STRIDE;
#pragma unroll
        for (int i = step * COPIES / STEPS; i < (step + 1) * COPIES / STEPS; ++i)
            stage_vector<WHOLE_WEIGHTS>(stage.weights.vector(first_row + i * ROW_STRIDE, offset),
                                        weights + column + i64(i * ROW_STRIDE) * depth,
                                        i * ROW_STRIDE < filters_left ? depth - offset - column : 0);
    }
};

// Finishes a warp's 16 rows of sums from (row, column) on.
template <int BLOCKS>
DEVICE void finish(const Convolution& c, Place tile, const Accumulator (&sums)[BLOCKS], int row, int column, Shared& shared) {
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) {
#pragma unroll
        for (int at = 0; at < 4; at += 2) {
            int own = column + 8 * block + Accumulator::column(at);
            Vector<OUTPUT, 2> pair;
#pragma unroll
            for (int i = 0; i < 2; ++i)
                pair.at[i] = narrow<OUTPUT>(c.finished(sums[block].at[at + i], tile.group * c.filters + min(tile.filter + own + i, c.filters - 1)));
            *reinterpret_cast<Vector<OUTPUT, 2>*>(&shared.results[row + Accumulator::row(at)][own]) = pair;
        }
    }
}

DEVICE void compute(const Convolution& c, Place tile, Shared& shared) {
    WindowLoader loader(c, tile);
    int row = warp_index() % WARPS_M * WARP_M, column = warp_index() / WARPS_M * WARP_N;
    WarpSums sums = {};
    start_pipeline(loader, shared.stages, 0);
    multiply(sums, loader, shared.stages, 0, c.depth(), row, column);
    release_next_kernel();
#pragma unroll
    for (int i = 0; i < SQUARES_M; ++i) finish(c, tile, sums[i], row + 16 * i, column, shared);
}

KERNEL conv_tiled(const __grid_constant__ Convolution c) {
    Shared& shared = dynamic_shared<Shared>();
    Place tile(c);
    compute(c, tile, shared);
    __syncthreads();

    int pixels = min(TILE_M, c.pixels() - tile.pixel), filters = min(TILE_N, c.filters - tile.filter);
    int first_filter = tile.group * c.filters + tile.filter;
    if constexpr (CHANNELS_FIRST) {
        int row = threadIdx.x % TILE_M;
        Pixel at = c.locate(tile.pixel + row);
        OUTPUT* out = c.out + c.of_out.at(at.image, at.y, at.x, first_filter);
        for (int filter = threadIdx.x / TILE_M; filter < filters && row < pixels; filter += THREADS / TILE_M)
            out[filter * c.of_out.channel] = shared.results[row][filter];
    } else {
        for (int index = threadIdx.x; index < pixels * (TILE_N / 8); index += THREADS) {
            int row = index / (TILE_N / 8), filter = index % (TILE_N / 8) * 8;
            auto results = *reinterpret_cast<const Vector<OUTPUT, 8>*>(&shared.results[row][filter]);
            OUTPUT* out = c.out + i64(tile.pixel + row) * c.groups * c.filters + first_filter + filter;
            if (c.filters % 8 == 0) store_vector<true>(out, results, filters - filter);
            else store_vector<false>(out, results, filters - filter);
        }
    }
}
