// Products that four warps start together and that run while they go on, and the tiles that feed them. Hopper only.
//
// A product is C[64 x N] += A[64 x 16] * B[N x 16]^T, with N a multiple of 16 up to 256. Warp w of the group holds rows
// 16w to 16w + 15 of C as N / 8 `Accumulator`s, and of A as a `FragmentA` if A is in registers.
#pragma once
#include "wgmma_widths.cuh"

constexpr int GROUP_WARPS = 4, GROUP_SIZE = GROUP_WARPS * WARP_SIZE, GROUP_ROWS = 64;

// The shuffle tells the compiler that a warp agrees on it, so that what follows from it stays in uniform registers.
DEVICE int group_index() { return __shfl_sync(ALL_LANES, int(threadIdx.x / GROUP_SIZE), 0); }

// A group gives registers to the block's pool, or waits for some from it. All groups' counts must fit what the launch got.
template <int COUNT> DEVICE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// An A or a B in shared memory. TRANSPOSED says that the summed index runs down its tile's rows.
template <class T, bool TRANSPOSED> struct SharedOperand { u64 descriptor; };

// A row-major matrix in shared memory as a tensor map writes and reads it: panels of PANEL columns one after another,
// each swizzled across its rows of 32, 64 or 128 bytes. A box is PANEL columns of a multiple of 8 rows.
template <class T, int ROWS, int COLUMNS, int PANEL = 128 / sizeof(T)> struct alignas(8 * PANEL * sizeof(T)) SwizzledTile {
    static constexpr int PANELS = COLUMNS / PANEL, ROW_BYTES = PANEL * sizeof(T);
    static_assert(ROW_BYTES == 32 || ROW_BYTES == 64 || ROW_BYTES == 128, "no swizzle has this width");
    static_assert(ROWS % 8 == 0 && COLUMNS % PANEL == 0, "tiles are made of whole swizzle patterns");

    T elements[ROWS * COLUMNS];

    // Where a box starts: `row` is a multiple of 8, and `column` of PANEL.
    DEVICE T* box(int row, int column) { return elements + column * ROWS + row * PANEL; }

    // One element. Its neighbours within 16 aligned bytes lie beside it.
    DEVICE T* at(int row, int column) {
        constexpr int UNIT = 16 / sizeof(T);
        int twist = row * ROW_BYTES / 128 % (ROW_BYTES / 16) * UNIT;
        return elements + column / PANEL * PANEL * ROWS + row * PANEL + (column % PANEL ^ twist);
    }

    // The rows from `row` on, summed over columns `k` to `k + 15`.
    DEVICE SharedOperand<T, false> rows(int row, int k) const { return {describe(row, k)}; }

    // The columns from `column` on, a multiple of PANEL, summed over rows `k` to `k + 15`.
    DEVICE SharedOperand<T, true> columns(int column, int k) const { return {describe(k, column)}; }

    // The 16 x 16 square at (row, column), as a warp's part of an A in registers.
    DEVICE FragmentA load_a(int row, int column) {
        FragmentA a;
        u32 address = shared_address(at(row + lane_index() % 16, column + lane_index() / 16 * 8));
        load_matrices<false>(a.at[0], a.at[1], a.at[2], a.at[3], address);
        return a;
    }

    // Rounds a warp's two accumulators into the 16 x 16 square at (row, column).
    DEVICE void store(int row, int column, const Accumulator& left, const Accumulator& right) {
        if constexpr (sizeof(T) == 2) {
            FragmentA square = to_fragment<T>(left, right);
            u32 address = shared_address(at(row + lane_index() % 16, column + lane_index() / 16 * 8));
            asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                         "r"(square.at[0]), "r"(square.at[1]), "r"(square.at[2]), "r"(square.at[3])
                         : "memory");
        } else {
#pragma unroll
            for (int i = 0; i < 4; i += 2) {
                int own_row = row + Accumulator::row(i), own_column = column + Accumulator::column(i);
                *reinterpret_cast<float2*>(at(own_row, own_column)) = {left.at[i], left.at[i + 1]};
                *reinterpret_cast<float2*>(at(own_row, own_column + 8)) = {right.at[i], right.at[i + 1]};
            }
        }
    }

  private:
    // All fields count 16 bytes: the start, the step from panel to panel, and the step over eight rows.
    DEVICE u64 describe(int row, int column) const {
        constexpr u32 SWIZZLE = ROW_BYTES == 128 ? 1 : ROW_BYTES == 64 ? 2 : 3;
        constexpr u32 HIGH = SWIZZLE << 30 | 8 * ROW_BYTES / 16, PANEL_STEP = ROWS * ROW_BYTES / 16;
        u32 offset = (column / PANEL * ROWS + row) * (ROW_BYTES / 16) + column % PANEL * sizeof(T) / 16;
        return u64(HIGH) << 32 | (shared_address(elements) % (1 << 18) / 16 + offset + (PANEL_STEP << 16));
    }
};

// Keeps the compiler from moving its own uses of these registers across the statements around this one.
DEVICE void pin(Accumulator& sums) {
    asm volatile("" : "+f"(sums.at[0]), "+f"(sums.at[1]), "+f"(sums.at[2]), "+f"(sums.at[3])::"memory");
}
DEVICE void pin(IntegerAccumulator& sums) {
    asm volatile("" : "+r"(sums.at[0]), "+r"(sums.at[1]), "+r"(sums.at[2]), "+r"(sums.at[3])::"memory");
}
DEVICE void pin(FragmentA& a) { asm volatile("" : "+r"(a.at[0]), "+r"(a.at[1]), "+r"(a.at[2]), "+r"(a.at[3])::"memory"); }
template <class T, int N> DEVICE void pin(T (&array)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) pin(array[i]);
}

// Opens a batch of products on `registers`, which are the sums and any A that other code has touched.
template <class... Registers> DEVICE void begin_products(Registers&... registers) {
    (pin(registers), ...);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// Starts sums = a * b^T, added to the old sums if `keep`. Until it is waited for, its registers are off limits to all
// but further products of its shape, and its tiles must not change.
template <class T, int BLOCKS, bool A_TRANSPOSED, bool B_TRANSPOSED>
DEVICE void multiply_async(Accumulator (&sums)[BLOCKS], SharedOperand<T, A_TRANSPOSED> a, SharedOperand<T, B_TRANSPOSED> b,
                           bool keep = true) {
    wgmma<T, A_TRANSPOSED, B_TRANSPOSED>(sums, a.descriptor, b.descriptor, keep);
}
// With A in registers, B may be bytes, and the sum is then over 32 columns. They are signed integers for
// `IntegerAccumulator`s, and otherwise E4M3, whose sums keep about 14 bits.
template <class Sums, class T, int BLOCKS, bool B_TRANSPOSED>
DEVICE void multiply_async(Sums (&sums)[BLOCKS], const FragmentA& a, SharedOperand<T, B_TRANSPOSED> b, bool keep = true) {
    if constexpr (sizeof(T) == 1) wgmma(sums, a, b.descriptor, keep);
    else wgmma<T, B_TRANSPOSED>(sums, a, b.descriptor, keep);
}

DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the newest PENDING batches. `registers` are those that the finished ones give back.
template <int PENDING, class... Registers> DEVICE void wait_for_products(Registers&... registers) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
    (pin(registers), ...);
}

// The main loop of a product whose operands come through a channel, COLUMNS at a time. `start(stage, band, row, k, keep)`
// starts one product. At the end the last batch is still running, and its stage is held.
template <int COLUMNS, class Band, int BANDS, class Receiver, class Start>
DEVICE void multiply_slices(Band (&sums)[BANDS], Receiver& receiver, int slices, Start start) {
#pragma unroll 1
    for (int slice = 0; slice < slices; ++slice) {
        const auto& stage = receiver.receive();
        begin_products(sums);
#pragma unroll
        for (int k = 0; k < COLUMNS; k += 16) {
#pragma unroll
            for (int band = 0; band < BANDS; ++band) start(stage, sums[band], band * GROUP_ROWS, k, slice > 0 || k > 0);
        }
        commit_products();
        wait_for_products<1>();
        if (slice > 0) receiver.release();
    }
}
