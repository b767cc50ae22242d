// A convolution on Hopper's copy engine and warpgroup instructions, with the main loop of the matrix product.
//
// A tile's pixels are a box of the result. One tap of all their windows is then a box of the image, which the copy
// engine brings in one instruction, with zeros for the padding. Blocks stay for as many tiles as it takes.
#include "channel.cuh"
#include "convolution.cuh"
#include "tensor_map.cuh"
#include "wgmma.cuh"

constexpr int SLICE = 64, GROUPS = THREADS / GROUP_SIZE - 1, BANDS = TILE_M / GROUP_ROWS / GROUPS;

struct Stage {
    // A panel has channels of one tap.
    SwizzledTile<ELEMENT, TILE_M, SLICE, TAP_CHANNELS> x;
    SwizzledTile<ELEMENT, TILE_N, SLICE> weights;
};
using Slices = Channel<Stage, STAGES>;
using Band = Accumulator[TILE_N / 8];

struct Maps {
    // A stride splits both axes of `x` in two: [image, y / stride, y % stride, x / stride, x % stride and channel].
    TensorMap x, weights;
};

struct Boxes {
    // A box is 2^bits pixels across and down, and as many images as fill the tile.
    int x_bits, y_bits;
    // Counts of tiles.
    int of_filters, across, down, all;
};

struct Assignment {
    int filter;
    Pixel first;

    DEVICE Assignment(const Boxes& boxes, u32 index) {
        u32 box = index / boxes.of_filters, line = box / boxes.across;
        filter = index % boxes.of_filters * TILE_N;
        first = {int(line / boxes.down) * (TILE_M >> boxes.x_bits >> boxes.y_bits), int(line % boxes.down) << boxes.y_bits,
                 int(box % boxes.across) << boxes.x_bits};
    }

    DEVICE Pixel pixel(const Boxes& boxes, int row) const {
        int line = row >> boxes.x_bits;
        return {first.image + (line >> boxes.y_bits), first.y + (line & ((1 << boxes.y_bits) - 1)),
                first.x + (row & ((1 << boxes.x_bits) - 1))};
    }
};

template <int DIVISOR> DEVICE int floor_div(int value) { return (value < 0 ? value - DIVISOR + 1 : value) / DIVISOR; }

DEVICE void produce(const Convolution& c, const Maps& maps, const Boxes& boxes, Slices& slices) {
    // L2 fetches the first weights while the previous kernel ends. The blocks that share them take turns.
    int sharers = ceil_div(gridDim.x, boxes.of_filters), depth = c.depth();
    for (int column = blockIdx.x / boxes.of_filters * SLICE; column < min(depth, 8 * sharers * SLICE); column += sharers * SLICE)
        maps.weights.prefetch(column, Assignment(boxes, blockIdx.x).filter);
    Slices::Sender sender(slices);
#pragma unroll 1
    for (int index = blockIdx.x; index < boxes.all; index += gridDim.x) {
        Assignment tile(boxes, index);
        Tap tap(c, 0);
        if (index == blockIdx.x) wait_for_previous_kernel(), release_next_kernel();
#pragma unroll 1
        for (int column = 0; column < depth; column += SLICE) {
            auto [stage, landed] = sender.acquire();
#pragma unroll
            for (int panel = 0; panel < SLICE; panel += TAP_CHANNELS, tap.advance(c, TAP_CHANNELS)) {
                int y = tap.y - c.padding[0], x = tap.x - c.padding[1];
                int rows = floor_div<STRIDE_DOWN>(y), columns = floor_div<STRIDE_ACROSS>(x);
                maps.x.load(stage.x.box(0, panel), landed, (x - columns * STRIDE_ACROSS) * int(c.of_x.column) + tap.channel,
                            tile.first.x + columns, y - rows * STRIDE_DOWN, tile.first.y + rows,
                            column + panel < depth ? tile.first.image : c.batch);
            }
            maps.weights.load(&stage.weights, landed, column, tile.filter);
        }
    }
}

// Neighbouring lanes trade halves of 16-bit results, so that a store is whole sectors.
DEVICE void finish(const Convolution& c, const Boxes& boxes, Assignment tile, const Band (&sums)[BANDS], int first_row) {
    OUTPUT* rows[2 * BANDS];
#pragma unroll
    for (int i = 0; i < 2 * BANDS; ++i) {
        Pixel at = tile.pixel(boxes, first_row + i / 2 * GROUP_ROWS + Accumulator::row(i % 2 * 2));
        bool exists = at.image < c.batch && at.y < c.out_sides[0] && at.x < c.out_sides[1];
        rows[i] = exists ? c.out + c.of_out.at(at.image, at.y, at.x, 0) + tile.filter + Accumulator::column(0) : nullptr;
    }
    Vector<ELEMENT, 2> biases[TILE_N / 8] = {};
    if (c.bias) {
#pragma unroll
        for (int block = 0; block < TILE_N / 8; ++block)
            biases[block] = load_vector<2, true>(c.bias + min(tile.filter + 8 * block, c.filters - 8) + Accumulator::column(0), 2);
    }
    bool is_odd = lane_index() % 2;
#pragma unroll
    for (int block = 0; block < TILE_N / 8; block += 2) {
        int left = c.filters - tile.filter - 8 * block;
#pragma unroll
        for (int i = 0; i < 2 * BANDS; ++i) {
            Vector<float, 2> y[2];
#pragma unroll
            for (int j = 0; j < 4; ++j)
                y[j / 2].at[j % 2] = activate<ACTIVATION>(sums[i / 2][block + j / 2].at[i % 2 * 2 + j % 2] + widen(biases[block + j / 2].at[j % 2]));
            OUTPUT* out = rows[i] + 8 * block;
            if constexpr (sizeof(OUTPUT) == 4) {
#pragma unroll
                for (int h = 0; h < 2; ++h) store_vector<true>(out + 8 * h, convert<OUTPUT>(y[h]), rows[i] ? left - 8 * h : 0);
            } else {
                using Half = pick_type<sizeof(OUTPUT) == 2, OUTPUT, f16>;
                u32 first = pack<Half>(y[0].at[0], y[0].at[1]), second = pack<Half>(y[1].at[0], y[1].at[1]);
                u32 traded = __shfl_xor_sync(ALL_LANES, is_odd ? first : second, 1);
                if (rows[i] && left > 8 * is_odd)
                    *reinterpret_cast<uint2*>(out + 6 * is_odd) = is_odd ? uint2{traded, second} : uint2{first, traded};
            }
        }
    }
}

DEVICE void consume(const Convolution& c, const Boxes& boxes, Slices& slices, int group) {
    int first_row = group * BANDS * GROUP_ROWS, count = ceil_div(c.depth(), SLICE);
    Slices::Receiver receiver(slices);
    wait_for_previous_kernel();
#pragma unroll 1
    for (int index = blockIdx.x; index < boxes.all; index += gridDim.x) {
        Assignment tile(boxes, index);
        if (c.bias && lane_index() * 8 < min(TILE_N, c.filters - tile.filter)) prefetch_line(c.bias + tile.filter + lane_index() * 8);
        Band sums[BANDS];
        multiply_slices<SLICE>(sums, receiver, count, [&](const Stage& stage, Band& band, int row, int k, bool keep) {
            multiply_async(band, stage.x.rows(first_row + row, k), stage.weights.rows(0, k), keep);
        });
        wait_for_products<0>(sums);
        receiver.release();
        finish(c, boxes, tile, sums, first_row + warp_index() % GROUP_WARPS * 16);
    }
}

KERNEL conv_hopper(const __grid_constant__ Convolution c, const __grid_constant__ Maps maps, const __grid_constant__ Boxes boxes) {
    Slices& slices = dynamic_shared<Slices>();
    if (threadIdx.x == 0) {
        maps.x.warm_up(), maps.weights.warm_up();
        slices.open(GROUPS * GROUP_WARPS);
        publish_barriers();
    }
    __syncthreads();
    int group = group_index();
    if (group == GROUPS) {
        if constexpr (GROUPS > 1) shrink_registers<56>();
        if (warp_index() % GROUP_WARPS == 0 && elected()) produce(c, maps, boxes, slices);
    } else {
        if constexpr (GROUPS > 1) grow_registers<224>();
        consume(c, boxes, slices, group);
    }
}
