// What the products of packed weights share: where a tile's strips lie, and 8-bit activations.
#ifndef STRIPS_CUH
#define STRIPS_CUH
#include "packed.cuh"
#include "product.cuh"

using Format = Packed<WEIGHT_BITS, WEIGHT_GROUP, WEIGHT_RULE>;
using Unit = Format::Unit;

// What the tensor cores multiply: W, or the bytes that `prepare.cu` has made.
enum Factors { HALVES, INTEGERS, E4M3 };

// The pairs in a tile of two strips.
constexpr int TILE_PAIRS = 8;
// With INTEGERS, the values that a row of `x` has for each unit; see `InputScales`.
constexpr int X_PLANES = Format::HAS_BYTE_OFFSET ? 2 : 1;

// A strip, by its matrix, which is counted from `weight`, and its place there. It may lie past the end.
struct Strip {
    int source, index;

    // The strip that has a tile's rows 0 to 7, or 8 to 15. Unless the product is PLAIN, those are its pairs' members.
    DEVICE static Strip of(const Product& p, int tile, int member) {
        if constexpr (KIND == PLAIN) return {0, 2 * tile + member};
        Pair pair(p, tile * TILE_PAIRS);
        return {pair.source(member), pair.column(member) / STRIP_ROWS};
    }
};

// The scales of a lane's two rows of `x` in one unit, and with HAS_BYTE_OFFSET the sums of their rounded values.
struct InputScales {
    float2 scales, sums;
};

// Adds the integer sums of one group to `sums`. With HAS_BYTE_OFFSET the group must be the whole unit.
DEVICE void add_integers(Accumulator& sums, const IntegerAccumulator& exact, const PackedTile<Format>& tile, int group,
                         InputScales x) {
#pragma unroll
    for (int at = 0; at < 4; ++at) {
        const Format& strip = tile.strips[at / 2];
        float term = float(exact.at[at]) * (at % 2 ? x.scales.y : x.scales.x);
        if constexpr (Format::HAS_BYTE_OFFSET) term += strip.byte_offset(group) * (at % 2 ? x.sums.y : x.sums.x);
        sums.at[at] += strip.byte_scale(group) * term;
    }
}

// The `Epilogue`, or with SPLIT what leaves the sums to `join.cu`.
class Ending {
    const Product& p;
    int pair, split;
    Epilogue epilogue;

  public:
    using Row = Epilogue::Row;

    DEVICE Ending(const Product& p, int pair, int split) : p(p), pair(pair), split(split), epilogue(p, pair) {}

    DEVICE Row load(int row) const { return SPLIT ? Row{row} : epilogue.load_unbranched(row); }
    DEVICE float2 results(const Row& row, float2 sums) const { return SPLIT ? sums : epilogue.results(row, sums); }

    DEVICE void write(const Row& row, float2 y) const {
        if constexpr (!SPLIT) epilogue.write_unbranched(row, y);
        else store_if(row.index < p.rows && pair < p.pairs, p.partial_sums + (i64(split) * p.rows + row.index) * p.pairs + pair, y);
    }
};
#endif
