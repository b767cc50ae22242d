// The extremum over HEIGHT x WIDTH, in one pass. A thread makes STRIP rows of VECTOR results in its registers.
#include "async_copy.cuh"
#include "extremum.cuh"
#include "lattice.cuh"

struct Pass {
    i64 planes, rows, columns, size, above;
};

constexpr int SPAN = VECTOR + WIDTH - 1, TALL = STRIP + HEIGHT - 1;
// Whole vectors before a thread's own, and in all.
constexpr int LEADING = ceil_div(LEFT, VECTOR), VECTORS = LEADING + ceil_div(SPAN - LEFT, VECTOR);
using Elements = Vector<ELEMENT, VECTOR>;

// Makes each value the extremum of the WINDOW that starts at it. Each round doubles what a value covers.
template <int WINDOW, int COVERED = 1, int N> DEVICE void slide(ELEMENT (&values)[N]) {
    if constexpr (COVERED < WINDOW) {
        constexpr int SHIFT = 2 * COVERED <= WINDOW ? COVERED : WINDOW - COVERED;
#pragma unroll
        for (int i = 0; i + COVERED + SHIFT <= N; ++i) values[i] = extremum(values[i], values[i + SHIFT]);
        slide<WINDOW, COVERED + SHIFT>(values);
    }
}

// `read(row, span)` fills the span of one input row, and `write(row, results)` takes one of results.
template <class Read, class Write> DEVICE void filter_strip(Read read, Write write) {
    ELEMENT columns[VECTOR][TALL];
#pragma unroll
    for (int row = 0; row < TALL; ++row) {
        ELEMENT span[SPAN];
        read(row, span);
        slide<WIDTH>(span);
#pragma unroll
        for (int i = 0; i < VECTOR; ++i) columns[i][row] = span[i];
    }
#pragma unroll
    for (auto& column : columns) slide<HEIGHT>(column);
#pragma unroll
    for (int row = 0; row < STRIP; ++row) {
        Elements results;
#pragma unroll
        for (int i = 0; i < VECTOR; ++i) results.at[i] = columns[i][row];
        write(row, results);
    }
}

KERNEL box_extremum(Pass pass, Mode down, Mode across, Scalar constant, const ELEMENT* __restrict__ input,
                    ELEMENT* __restrict__ output) {
    u64 vectors = (pass.columns + VECTOR - 1) / VECTOR, strips = (pass.rows + STRIP - 1) / STRIP;
    u64 strip = thread_in_grid() / vectors;
    i64 plane = strip / strips, top = strip % strips * STRIP, left = thread_in_grid() % vectors * VECTOR;
    if (plane >= pass.planes) return;
    input += plane * pass.rows * pass.columns;
    output += (plane * pass.rows + top) * pass.columns + left;

    i64 first_row = top - pass.above, first_column = left - LEADING * VECTOR;
    bool has_rows = first_row >= 0 && first_row + TALL <= pass.rows;
    bool has_columns = first_column >= 0 && first_column + VECTORS * VECTOR <= pass.columns;
    if (has_rows && has_columns && pass.columns % VECTOR == 0) {
        const ELEMENT* corner = input + first_row * pass.columns + first_column;
        filter_strip(
            [&](int row, ELEMENT(&span)[SPAN]) {
                Elements loaded[VECTORS];
#pragma unroll
                for (int i = 0; i < VECTORS; ++i) loaded[i] = reinterpret_cast<const Elements*>(corner + row * pass.columns)[i];
#pragma unroll
                for (int i = 0, at = LEADING * VECTOR - LEFT; i < SPAN; ++i, ++at) span[i] = loaded[at / VECTOR].at[at % VECTOR];
            },
            [&](int row, Elements results) { *reinterpret_cast<Elements*>(output + row * pass.columns) = results; });
        return;
    }

    // The edges, and rows that vectors do not divide: the last HEIGHT rows' results move through the registers.
    i64 sources[SPAN];
#pragma unroll
    for (int i = 0; i < SPAN; ++i) sources[i] = inside(left - LEFT + i, pass.columns, across);
    // Each turn of the loop waits for its row, which should not have to come from further than L2.
#pragma unroll 1
    for (i64 row = max(first_row, 0ll); row < min(first_row + TALL, pass.rows); ++row) prefetch_line(input + row * pass.columns + left);
    ELEMENT recent[VECTOR][HEIGHT] = {};
#pragma unroll 1
    for (int row = 0; row < min(pass.rows - top, i64(STRIP)) + HEIGHT - 1; ++row) {
        i64 source = inside(first_row + row, pass.rows, down);
        ELEMENT span[SPAN];
#pragma unroll
        for (int i = 0; i < SPAN; ++i)
            span[i] = source < 0 || sources[i] < 0 ? constant.value() : input[source * pass.columns + sources[i]];
        slide<WIDTH>(span);
#pragma unroll
        for (int i = 0; i < VECTOR; ++i) {
            ELEMENT result = span[i];
#pragma unroll
            for (int age = 0; age + 1 < HEIGHT; ++age) {
                result = extremum(result, recent[i][age]);
                recent[i][age] = age + 2 < HEIGHT ? recent[i][age + 1] : span[i];
            }
            if (row >= HEIGHT - 1 && left + i < pass.columns) output[(row - HEIGHT + 1) * pass.columns + i] = result;
        }
    }
}
