// A product of few rows with packed weights, whose time is that of reading them.
//
// A block keeps up to 8 * X_BLOCKS rows of `x` in shared memory, over its stretch of the columns, and takes some bands of
// BAND_TILES tiles. An item is SPAN units of each of a band's strips. The warps have equal runs of items, which may start and
// end inside a band, and each streams its own through a ring of its own. So no warp waits for another until all are
// done, and the rings fill before the previous kernel has ended.
#include "row_norm.cuh"
#include "strips.cuh"

constexpr int BAND_PAIRS = BAND_TILES * TILE_PAIRS, BLOCK_ROWS = 8 * X_BLOCKS;
constexpr int X_BYTES = FACTORS == HALVES ? sizeof(W) : 1;

struct Item {
    Unit units[2 * BAND_TILES][SPAN];
};

struct Division {
    // With INTEGERS, [units, X_PLANES, scale_pitch].
    const float* x_scales;
    int scale_pitch, x_pitch;
    // The most that a block has.
    int bands, spans;
};

// This block's part of the product.
struct Share {
    int first_band, bands, first_span, spans, first_row, rows;
    // The items of one warp.
    int quota;
    // The shuffle tells the compiler that the lanes agree on it, and so on their way through the items.
    int warp = __shfl_sync(ALL_LANES, warp_index(), 0);

    DEVICE Share(const Product& p, const Division& division) {
        first_band = blockIdx.x * division.bands, bands = min(division.bands, ceil_div(p.pairs, BAND_PAIRS) - first_band);
        first_span = blockIdx.y * division.spans, spans = min(division.spans, ceil_div(p.k, SPAN * UNIT_COLUMNS) - first_span);
        first_row = blockIdx.z * BLOCK_ROWS, rows = min(BLOCK_ROWS, p.rows - first_row);
        quota = ceil_div(bands * spans, WARPS);
    }

    DEVICE int pairs() const { return bands * BAND_PAIRS; }
    DEVICE int width() const { return spans * SPAN * UNIT_COLUMNS; }
    // The padding puts eight rows in different banks.
    DEVICE int x_row_bytes() const { return width() * X_BYTES + 16; }
};

struct Shared {
    Item rings[WARPS][STAGES];

    // What follows has sizes that depend on the call.
    DEVICE u8* x() { return reinterpret_cast<u8*>(this + 1); }
    // [units, X_PLANES, BLOCK_ROWS].
    DEVICE float* x_scales(const Share& share) { return reinterpret_cast<float*>(x() + share.rows * share.x_row_bytes()); }
    // One row of the sums that a warp has for a band. Runs never go back, so `band + warp` tells them all apart.
    DEVICE float* sums(const Share& share, int band, int warp, int row) {
        int scales = FACTORS == INTEGERS ? share.spans * SPAN * X_PLANES * BLOCK_ROWS : 0;
        return x_scales(share) + scales + ((band + warp) * share.rows + row) * 2 * BAND_PAIRS;
    }
};

// A warp's way through its items.
struct Cursor {
    int band, span, left, stage = 0;

    DEVICE Cursor(const Share& share) {
        int first = share.warp * share.quota;
        band = first / share.spans, span = first % share.spans, left = min(share.quota, share.bands * share.spans - first);
    }

    // Whether the next item starts a band.
    DEVICE bool advance(const Share& share) {
        stage = stage == STAGES - 1 ? 0 : stage + 1, --left;
        if (++span < share.spans) return false;
        span = 0, ++band;
        return true;
    }
};

// Copies a warp's items, ahead of the arithmetic.
class ItemStream {
    static constexpr int VECTORS = SPAN * sizeof(Unit) / 16;

    const Product& p;
    const Share& share;
    Item* ring;
    Cursor next;
    const uint4* sources[2 * BAND_TILES];

    // Strips past the end repeat one that exists. Their sums are never stored.
    DEVICE void find_strips() {
        int units = ceil_div(p.k, UNIT_COLUMNS), last_tile = (p.pairs - 1) / TILE_PAIRS;
#pragma unroll
        for (int i = 0; i < 2 * BAND_TILES; ++i) {
            Strip strip = Strip::of(p, min((share.first_band + next.band) * BAND_TILES + i / 2, last_tile), i % 2);
            const W* matrix = strip.source == 0 ? p.weight : KIND == GATED ? p.gate_weight
                            : strip.source == 1 ? p.key_weight : p.value_weight;
            i64 unit = i64(min(strip.index, KIND == PLAIN ? (p.n - 1) / STRIP_ROWS : strip.index)) * units;
            auto first = reinterpret_cast<const Unit*>(matrix) + unit + (share.first_span + next.span) * SPAN;
            sources[i] = reinterpret_cast<const uint4*>(first) + lane_index();
        }
    }

  public:
    DEVICE ItemStream(const Product& p, const Share& share, Item* ring) : p(p), share(share), ring(ring), next(share) {
        find_strips();
    }

    DEVICE void fetch_next() {
        if (next.left > 0) {
#pragma unroll
            for (int i = 0; i < 2 * BAND_TILES; ++i) {
                u32 destination = shared_address(ring[next.stage].units[i]) + 16 * lane_index();
#pragma unroll
                for (int vector = 0; vector < VECTORS; vector += WARP_SIZE)
                    if (vector + WARP_SIZE <= VECTORS || lane_index() < VECTORS % WARP_SIZE)
                        copy_async(destination + 16 * vector, sources[i] + vector, true);
                sources[i] += VECTORS;
            }
            if (next.advance(share)) find_strips();
        }
        commit_copies();
    }

    // Has L2 fetch the next items, which keeps memory busy until `x` has come. Doing so all along measures slower.
    DEVICE void announce(int count) const {
        ItemStream ahead = *this;
#pragma unroll 1
        for (int item = 0; item < count && ahead.next.left > 0; ++item) {
#pragma unroll
            for (const uint4*& source : ahead.sources) {
                // Lane l asks for line l. An item need not start on a line, so it may reach into one more.
                if (8 * lane_index() < VECTORS + 7) prefetch_line(source - lane_index() + min(8 * lane_index(), VECTORS - 1));
                source += VECTORS;
            }
            if (ahead.next.advance(share)) ahead.find_strips();
        }
    }

    DEVICE void fetch(int count) {
#pragma unroll 1
        for (int i = 0; i < count; ++i) fetch_next();
    }
};

// Waits for the previous kernel, and fills the block's copy of `x`, with zeros past its last column. The ring's stages
// after EARLY_STAGES are asked for only now, or `x` would queue behind them.
DEVICE void stage_x(const Product& p, const Division& division, const Share& share, Shared& shared, ItemStream& stream) {
    auto own_row = [&](int row) { return shared.x() + row * share.x_row_bytes(); };
    if constexpr (NORMALIZED || (FACTORS == HALVES && !same_type<X, W>)) {
        RowNorm<NORM_WEIGHT> norm(p.norm_weight, p.k, p.norm_eps);
        wait_for_previous_kernel();
        for (int row = 0; row < share.rows; ++row) {
            W* out = reinterpret_cast<W*>(own_row(row));
            if (p.k + threadIdx.x < share.width()) out[p.k + threadIdx.x] = {};
            norm.apply(out, p.x + i64(row) * p.k);
        }
        stream.fetch(STAGES - EARLY_STAGES);
    } else {
        wait_for_previous_kernel();
        int first_unit = share.first_span * SPAN, first_byte = first_unit * UNIT_COLUMNS * X_BYTES;
        int row_bytes = division.x_pitch * X_BYTES;
        for (int row = 0; row < share.rows; ++row) {
            auto source = reinterpret_cast<const u8*>(p.x) + i64(share.first_row + row) * row_bytes + first_byte;
            for (int byte = 16 * threadIdx.x; byte < share.width() * X_BYTES; byte += 16 * THREADS)
                copy_async(shared_address(own_row(row) + byte), source + byte, first_byte + byte < row_bytes);
        }
        commit_copies();
        if constexpr (FACTORS == INTEGERS) {
            const float* scales = division.x_scales + i64(first_unit) * X_PLANES * division.scale_pitch + share.first_row;
            for (int i = threadIdx.x; i < share.spans * SPAN * X_PLANES * BLOCK_ROWS; i += THREADS)
                shared.x_scales(share)[i] = scales[i64(i / BLOCK_ROWS) * division.scale_pitch + min(i % BLOCK_ROWS, share.rows - 1)];
        }
        stream.fetch(STAGES - EARLY_STAGES);
        wait_for_copies<STAGES - EARLY_STAGES>();
    }
    __syncthreads();
}

using BandSums = Accumulator[BAND_TILES][X_BLOCKS];

// `multiply_unit` for rows of `x` that are signed bytes. `scales` are the unit's, from the lane's first row on.
DEVICE void multiply_integers(BandSums& sums, const PackedTile<Format> (&tiles)[BAND_TILES], const u32 (&x)[X_BLOCKS],
                              const float* scales) {
    IntegerAccumulator of_group[BAND_TILES][X_BLOCKS] = {};
    FragmentPairB b[X_BLOCKS];
    InputScales x_scales[X_BLOCKS];
#pragma unroll
    for (int i = 0; i < X_BLOCKS; ++i) {
        auto planes = reinterpret_cast<const float2*>(scales + 8 * i);
        x_scales[i] = {planes[0], planes[(X_PLANES - 1) * BLOCK_ROWS / 2]};
    }
#pragma unroll
    for (int step = 0; step < UNIT_STEPS; step += 2) {
#pragma unroll
        for (int i = 0; i < X_BLOCKS && step % 4 == 0; ++i)
            load_matrices<false>(b[i].half[0].at[0], b[i].half[0].at[1], b[i].half[1].at[0], b[i].half[1].at[1], x[i] + 16 * step);
#pragma unroll
        for (int tile = 0; tile < BAND_TILES; ++tile) {
            FragmentA a = tiles[tile].bytes(step);
#pragma unroll
            for (int i = 0; i < X_BLOCKS; ++i) {
                multiply_add(of_group[tile][i], a, b[i].half[step / 2 % 2]);
                if ((step + 2) % Format::GROUP_STEPS) continue;
                add_integers(sums[tile][i], of_group[tile][i], tiles[tile], step / Format::GROUP_STEPS, x_scales[i]);
                of_group[tile][i] = {};
            }
        }
    }
}

// Moves a warp's sums of a band to shared memory, where the members of a pair are neighbours.
DEVICE void hand_over(BandSums& sums, const Share& share, Shared& shared, int band) {
#pragma unroll
    for (int i = 0; i < 4 * X_BLOCKS; ++i) {
        int row = i / 4 * 8 + Accumulator::column(i), weight_row = Accumulator::row(i % 4);
        int place = KIND == PLAIN ? weight_row : weight_row % STRIP_ROWS * 2 + weight_row / STRIP_ROWS;
#pragma unroll
        for (int tile = 0; tile < BAND_TILES; ++tile) {
            float& sum = sums[tile][i / 4].at[i % 4];
            if (row < share.rows) shared.sums(share, band, share.warp, row)[2 * TILE_PAIRS * tile + place] = sum;
            sum = 0;
        }
    }
}

DEVICE void multiply_items(const Share& share, Shared& shared, ItemStream& stream) {
    Item* ring = shared.rings[share.warp];
    // Rows that `x` lacks repeat its last one.
    u32 own_x[X_BLOCKS];
#pragma unroll
    for (int i = 0; i < X_BLOCKS; ++i)
        own_x[i] = shared_address(shared.x()) + min(8 * i + lane_index() % 8, share.rows - 1) * share.x_row_bytes() + lane_index() / 8 * 16;

    BandSums sums = {};
#pragma unroll 1
    for (Cursor item(share); item.left > 0;) {
        wait_for_copies<STAGES - 1>();
        __syncwarp();
        // With the item in registers, its stage is on its way again during the arithmetic.
        PackedTile<Format> tiles[SPAN][BAND_TILES];
#pragma unroll
        for (int i = 0; i < 2 * BAND_TILES * SPAN; ++i) tiles[i % SPAN][i / SPAN / 2].strips[i / SPAN % 2].load(ring[item.stage].units[i / SPAN][i % SPAN]);
        __syncwarp();
        stream.fetch_next();

#pragma unroll
        for (int i = 0; i < SPAN; ++i) {
            int unit = item.span * SPAN + i;
            u32 x[X_BLOCKS];
#pragma unroll
            for (int block = 0; block < X_BLOCKS; ++block) x[block] = own_x[block] + unit * (UNIT_COLUMNS * X_BYTES);
            if constexpr (FACTORS == HALVES) multiply_unit<W>(sums, tiles[i], x);
            else multiply_integers(sums, tiles[i], x, shared.x_scales(share) + unit * (X_PLANES * BLOCK_ROWS) + Accumulator::column(0));
        }
        int band = item.band;
        if (item.advance(share) || item.left == 0) hand_over(sums, share, shared, band);
    }
}

// One pair of a block's results, in a few rows. Their loads start when it is made.
class Results {
    static constexpr int ROWS = X_BLOCKS == 1 ? 1 : 32 / WARPS;

    int first_row, own_pair;
    Ending ending;
    Ending::Row rows[ROWS];

  public:
    DEVICE static int count(const Share& share) { return ceil_div(share.rows, ROWS) * share.pairs(); }

    DEVICE Results(const Product& p, const Share& share, u32 index)
        : first_row(index / share.pairs() * ROWS), own_pair(index % share.pairs()),
          ending(p, share.first_band * BAND_PAIRS + own_pair, blockIdx.y) {
#pragma unroll
        for (int i = 0; i < ROWS; ++i) rows[i] = ending.load(share.first_row + first_row + i);
    }

    DEVICE void store(const Share& share, Shared& shared) const {
        if (first_row >= share.rows) return;
        u32 band = own_pair / BAND_PAIRS, first_item = band * share.spans;
        float2 sums[ROWS] = {};
        for (int warp = first_item / share.quota; warp * share.quota < first_item + share.spans; ++warp) {
#pragma unroll
            for (int i = 0; i < ROWS; ++i) {
                float* of_warp = shared.sums(share, band, warp, min(first_row + i, share.rows - 1));
                float2 part = reinterpret_cast<float2*>(of_warp)[own_pair % BAND_PAIRS];
                sums[i].x += part.x, sums[i].y += part.y;
            }
        }
#pragma unroll
        for (int i = 0; i < ROWS; ++i) ending.write(rows[i], ending.results(rows[i], sums[i]));
    }
};

KERNEL packed_stream(const __grid_constant__ Division division, const __grid_constant__ Product p) {
    release_next_kernel();
    Shared& shared = dynamic_shared<Shared>();
    Share share(p, division);
    ItemStream stream(p, share, shared.rings[share.warp]);
    stream.fetch(EARLY_STAGES);
    stream.announce(EARLY_STAGES ? STAGES / 2 : STAGES);
    // With no early stages, not even the norm's weights may be read yet.
    if constexpr (EARLY_STAGES == 0) wait_for_previous_kernel();
    stage_x(p, division, share, shared, stream);

    Results first(p, share, threadIdx.x);
    multiply_items(share, shared, stream);
    __syncthreads();
    first.store(share, shared);
#pragma unroll 1
    for (int index = threadIdx.x + THREADS; index < Results::count(share); index += THREADS)
        Results(p, share, index).store(share, shared);
}
