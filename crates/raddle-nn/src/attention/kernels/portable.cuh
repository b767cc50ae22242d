// The copies and products of the kernels that run on sm_80 and later, where each warp multiplies 16 rows of its own.
#pragma once
#include "softmax.cuh"

template <int ROWS> using HeadTile = Tile<T, ROWS, WIDTH>;

// Columns move in slices of this many tokens, none of which crosses a page.
constexpr int SLICE = 16;

// Has the warp copy tokens, `pitch` apart, to the SLICE rows from `row` of a tile. All but those from `begin` to `end`
// become zeros, since a share of zero would not cancel a NaN.
template <int ROWS>
DEVICE void fetch_slice(HeadTile<ROWS>& tile, int row, const T* source, i64 pitch, int begin, int end) {
    constexpr int VECTORS = WIDTH / 8;
#pragma unroll
    for (int first = 0; first < SLICE * VECTORS; first += WARP_SIZE) {
        int vector = first + lane_index(), line = vector / VECTORS, column = vector % VECTORS * 8;
        copy_async(shared_address(tile.vector(row + line, column)), source + line * pitch + column,
                   line >= begin && line < end && column < HEAD_SIZE);
    }
}

// Has the warp copy its own 16 rows of a band.
template <int ROWS> DEVICE void fetch_rows(HeadTile<ROWS>& tile, const Strided<const T>& operand, const Band& band) {
    int row = warp_index() * SLICE;
    fetch_slice(tile, row, operand.at(band, row), operand.token_stride, 0, band.rows.count - row);
}

// The stride between a page's tokens, or a paged call's query heads, is a constant that folds into the copies.
DEVICE i64 pitch(i64 stride) {
#ifdef PAGE_SIZE
    return HEAD_SIZE;
#else
    return stride;
#endif
}

#ifdef CODE_BITS
#include "portable_packed.cuh"
using Slice = Slices<SLICE>;
#else
// Keys or values in shared memory.
template <int ROWS> using ColumnTile = HeadTile<ROWS>;

// A slice of a band's columns in two operands. It is looked up ahead of its copies, which hides the page table's latency.
class Slice {
    const Band& band;
    const Strided<const T> &first, &second;
    int column;
    i64 first_offset, second_offset;

  public:
    DEVICE Slice(const Attention& a, const Band& band, int column, int head, const Strided<const T>& first,
                 const Strided<const T>& second)
        : band(band), first(first), second(second), column(column) {
        Token token = band.needs(column, SLICE) ? a.locate(band, column) : Token{};
#ifdef PAGE_SIZE
        first_offset = second_offset = ((i64(token.batch) * a.kv_heads + head) * PAGE_SIZE + token.index) * HEAD_SIZE;
#else
        first_offset = first.offset(token, head), second_offset = second.offset(token, head);
#endif
    }

    // Has L2 fetch a slice of a page, whose tokens lie together.
    DEVICE void prefetch() const {
#ifdef PAGE_SIZE
        for (int at = lane_index() * 64; at < SLICE * HEAD_SIZE && band.needs(column, SLICE); at += WARP_SIZE * 64)
            prefetch_line(first.base + first_offset + at), prefetch_line(second.base + second_offset + at);
#endif
    }

    template <int ROWS> DEVICE void fetch(HeadTile<ROWS>& first_tile, HeadTile<ROWS>& second_tile, int row) const {
        int begin = band.begin() - column, end = band.end() - column;
        fetch_slice(first_tile, row, first.base + first_offset, pitch(first.token_stride), begin, end);
        fetch_slice(second_tile, row, second.base + second_offset, pitch(second.token_stride), begin, end);
    }
};
#endif

// The dot products of the 16 rows from `row` of `rows` with all of `columns`.
template <int ROWS, int COLUMNS>
DEVICE void add_dots(Accumulator (&dots)[COLUMNS / 8], const HeadTile<ROWS>& rows, int row,
                     const HeadTile<COLUMNS>& columns) {
#pragma unroll
    for (int k = 0; k < WIDTH; k += 16) {
        FragmentA left = rows.load_a(row, k);
#pragma unroll
        for (int column = 0; column < COLUMNS; column += 16) {
            FragmentPairB right = columns.load_b(column, k);
            multiply_add<T>(dots[column / 8], left, right.half[0]);
            multiply_add<T>(dots[column / 8 + 1], left, right.half[1]);
        }
    }
}

// The sums of `tokens`, each times its factor.
template <int COUNT>
DEVICE void add_weighted(Accumulator (&sums)[WIDTH / 8], const Accumulator (&factors)[COUNT / 8],
                         const HeadTile<COUNT>& tokens) {
#pragma unroll
    for (int token = 0; token < COUNT; token += 16) {
        FragmentA left = to_fragment<T>(factors[token / 8], factors[token / 8 + 1]);
#pragma unroll
        for (int column = 0; column < WIDTH; column += 16) {
            FragmentPairB right = tokens.load_b_transposed(token, column);
            multiply_add<T>(sums[column / 8], left, right.half[0]);
            multiply_add<T>(sums[column / 8 + 1], left, right.half[1]);
        }
    }
}

// Attention of a warp's 16 queries over the keys so far.
template <int SLACK = USUAL_SLACK> struct RunningAttention {
    Accumulator mixed[WIDTH / 8] = {};
    RunningSoftmax<SLACK> softmax;

    // `hide` masks the scores.
    template <int ROWS, int COLUMNS, class Hide>
    DEVICE void add(const HeadTile<ROWS>& queries, int row, const ColumnTile<COLUMNS>& keys,
                    const ColumnTile<COLUMNS>& values, float scale, Hide hide) {
        Accumulator scores[COLUMNS / 8] = {};
        add_dots(scores, queries, row, keys);
        hide(scores);
        Halves decay = softmax.add(scores, scale);
        if constexpr (SLACK == 0) scale_rows(mixed, decay);
        else decay_rows(mixed, decay);
        add_weighted(mixed, scores, values);
    }
};
