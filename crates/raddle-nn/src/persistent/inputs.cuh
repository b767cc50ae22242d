// How workers bring the rows of `x` into shared memory. All rows travel together, since every trip to L2 is on the path
// from one call to the next.
#pragma once
#include "block.cuh"
#include "mma.cuh"
#include "reduce.cuh"

// Rows in shared memory are filled up with zeros to a multiple of this.
constexpr int PANEL_GRAIN = 128;

// Some columns of all rows of `x`.
template <class W> struct Panel {
    W* elements;
    int rows, pitch;

    // Eight rows of one 16-byte column lie in different banks.
    DEVICE Panel(W* elements, int rows, int columns)
        : elements(elements), rows(rows), pitch(ceil_div(columns, PANEL_GRAIN) * PANEL_GRAIN + 8) {}

    // What a lane gives `load_matrices` for the first 32 columns. Rows that `x` lacks repeat its last one.
    DEVICE u32 lane_address() const {
        return shared_address(elements + min(lane_index() % 8, rows - 1) * pitch + lane_index() / 8 * 8);
    }

    // Starts to take `columns` from each of the rows at `source`, which are `width` apart.
    DEVICE void start_copy(const W* source, int width, int columns) const {
#pragma unroll 1
        for (int row = 0; row < rows; ++row)
#pragma unroll 2
            for (int column = threadIdx.x * 8; column < pitch - 8; column += WORKERS * 8)
                stage_vector<true>(elements + row * pitch + column, source + row * width + column, columns - column);
        commit_copies();
    }
};

// RMS normalization of whole rows into a panel. It reads the weights when it is made, ahead of the wait for `x`.
template <class X, class Weight, class W> class PanelNorm {
    // A thread holds this many vectors of eight, of each of that many rows. The rest of a wider row is read twice.
    static constexpr int HELD = 2, HELD_ROWS = 4, STRIDE = WORKERS * 8;

    Block& block;
    const Panel<W>& panel;
    const Weight* weights;
    int width;
    Vector<Weight, 8> held_weights[HELD];

    template <class T> DEVICE Vector<T, 8> own_part(const T* matrix, int row, int part) const {
        int column = part * STRIDE + threadIdx.x * 8;
        return load_vector<8, true>(matrix + row * width + column, row < panel.rows ? width - column : 0);
    }

    DEVICE static float squares(Vector<X, 8> values) {
        float sum = 0;
#pragma unroll
        for (X value : values.at) sum += widen(value) * widen(value);
        return sum;
    }

    DEVICE float scale(int row, float eps) const {
        float sum = 0;
#pragma unroll
        for (float of_warp : block.squares[row]) sum += of_warp;
        return rsqrtf(__fdividef(sum, width) + eps);
    }

    DEVICE void put(int row, int part, Vector<X, 8> values, Vector<Weight, 8> weight, float scale) const {
        int column = part * STRIDE + threadIdx.x * 8;
        auto scaled = convert<float>(values);
#pragma unroll
        for (int i = 0; i < 8; ++i) scaled.at[i] *= scale * widen(weight.at[i]);
        store_vector<true>(panel.elements + row * panel.pitch + column, convert<W>(scaled), panel.pitch - 8 - column);
    }

  public:
    DEVICE PanelNorm(Block& block, const Panel<W>& panel, const Weight* weights, int width)
        : block(block), panel(panel), weights(weights), width(width) {
#pragma unroll
        for (int part = 0; part < HELD; ++part) held_weights[part] = own_part(weights, 0, part);
    }

    DEVICE void apply(const X* x, float eps) const {
        int parts = ceil_div(width, STRIDE);
#pragma unroll 1
        for (int first = 0; first < panel.rows; first += HELD_ROWS) {
            Vector<X, 8> held[HELD_ROWS][HELD];
#pragma unroll
            for (int i = 0; i < HELD_ROWS * HELD; ++i) held[i / HELD][i % HELD] = own_part(x, first + i / HELD, i % HELD);
#pragma unroll
            for (int i = 0; i < HELD_ROWS; ++i) {
                if (first + i == panel.rows) break;
                float sum = 0;
#pragma unroll
                for (auto values : held[i]) sum += squares(values);
#pragma unroll 1
                for (int part = HELD; part < parts; ++part) sum += squares(own_part(x, first + i, part));
                sum = warp_reduce(sum, Sum{});
                if (lane_index() == 0) block.squares[first + i][warp_index()] = sum;
            }
            Worker::meet();
#pragma unroll
            for (int i = 0; i < HELD_ROWS; ++i) {
                if (first + i == panel.rows) break;
                float factor = scale(first + i, eps);
#pragma unroll
                for (int part = 0; part < HELD; ++part) put(first + i, part, held[i][part], held_weights[part], factor);
            }
        }
#pragma unroll 1
        for (int rest = 0; rest < (parts - HELD) * panel.rows; ++rest) {
            int row = rest % panel.rows, part = HELD + rest / panel.rows;
            put(row, part, own_part(x, row, part), own_part(weights, 0, part), scale(row, eps));
        }
    }
};
