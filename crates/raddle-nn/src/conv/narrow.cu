// A convolution of up to four channels, as a network's first layer is.
//
// A warp makes 8 x 8 pixels. It keeps the patch of the image under them in shared memory with four channels to a pixel, so
// that one read is a lane's part of an A: a step of the product takes four taps, one for each lane of a quad. The block
// holds all weights as fragments, and warps never wait for each other again.
#include "convolution.cuh"
#include "mma.cuh"

constexpr int SIDE = 8, PASS = 32, TAPS = KERNEL_HEIGHT * KERNEL_WIDTH, STEPS = ceil_div(TAPS, 4);
constexpr int PATCH_HEIGHT = (SIDE - 1) * STRIDE_DOWN + (KERNEL_HEIGHT - 1) * DILATION_DOWN + 1;
constexpr int PATCH_WIDTH = (SIDE - 1) * STRIDE_ACROSS + (KERNEL_WIDTH - 1) * DILATION_ACROSS + 1;
constexpr int PATCH = PATCH_HEIGHT * PATCH_WIDTH;

using Channels = Vector<ELEMENT, 4>;

// One step of PASS filters, by pairs of Bs and by lane. The Bs' columns are ordered so that a lane's sums are of eight
// neighbouring filters.
struct alignas(16) Weights {
    Channels at[2][WARP_SIZE][2];
};

// Channels past the last are zeros. The reads are unconditional, so that those of several calls travel together.
DEVICE Channels read_channels(const ELEMENT* first, i64 stride, bool exists) {
    Channels values = {};
#pragma unroll
    for (int i = 0; i < CHANNELS; ++i) values.at[i].bits = first[i * stride].bits & (exists ? 0xffff : 0);
    return values;
}

DEVICE void arrange_weights(const Convolution& c, Weights* all, int passes) {
#pragma unroll 4
    for (int index = threadIdx.x; index < passes * STEPS * 4 * WARP_SIZE; index += THREADS) {
        int lane = index % WARP_SIZE, block = index / WARP_SIZE % 4, step = index / (4 * WARP_SIZE);
        int tap = step % STEPS * 4 + lane % 4, filter = step / STEPS * PASS + lane / 8 * 8 + 2 * block + lane / 4 % 2;
        bool exists = tap < TAPS && filter < c.filters;
        all[step].at[block / 2][lane][block % 2] = read_channels(c.weight + (exists ? filter * TAPS + tap : 0) * CHANNELS, 1, exists);
    }
}

DEVICE void load_patch(const Convolution& c, Pixel first, Channels* patch) {
    const ELEMENT* image = c.x + first.image * c.of_x.batch;
    int top = first.y * STRIDE_DOWN - c.padding[0], left = first.x * STRIDE_ACROSS - c.padding[1];
    constexpr int TURNS = ceil_div(PATCH, WARP_SIZE), BATCH = ceil_div(TURNS, ceil_div(TURNS, 12));
#pragma unroll 1
    for (int start = lane_index(); start < PATCH; start += BATCH * WARP_SIZE) {
        Channels read[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            u32 at = min(start + i * WARP_SIZE, PATCH - 1);
            int y = top + at / PATCH_WIDTH, x = left + at % PATCH_WIDTH;
            read[i] = read_channels(image + (c.has(y, x) ? c.of_x.at(0, y, x, 0) : 0), c.of_x.channel, c.has(y, x));
        }
#pragma unroll
        for (int i = 0; i < BATCH; ++i)
            if (start + i * WARP_SIZE < PATCH) patch[start + i * WARP_SIZE] = read[i];
    }
}

// Each pair of rows of pixels, by each B.
using Sums = Accumulator[SIDE / 2][4];

DEVICE void multiply(Sums& sums, const Channels* patch, const Weights* weights) {
    auto words = reinterpret_cast<const uint2*>(patch) + lane_index() / 4 * STRIDE_ACROSS;
#pragma unroll(STEPS <= 4 ? STEPS : 2)
    for (int step = 0; step < STEPS; ++step) {
        // A lane past the last tap takes zeros, since its weights of zero would not cancel an infinity.
        u32 tap = min(4 * step + lane_index() % 4, TAPS - 1);
        const uint2* own = words + tap / KERNEL_WIDTH * (DILATION_DOWN * PATCH_WIDTH) + tap % KERNEL_WIDTH * DILATION_ACROSS;
        uint4 b[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) b[i] = *reinterpret_cast<const uint4*>(weights[step].at[i][lane_index()]);
#pragma unroll
        for (int pair = 0; pair < SIDE / 2; ++pair) {
            uint2 upper = own[2 * pair * STRIDE_DOWN * PATCH_WIDTH], lower = own[(2 * pair + 1) * STRIDE_DOWN * PATCH_WIDTH];
            if (4 * step + lane_index() % 4 >= TAPS) upper = lower = {};
            FragmentA a = {{upper.x, lower.x, upper.y, lower.y}};
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                multiply_add<ELEMENT>(sums[pair][2 * i], a, {{b[i].x, b[i].y}});
                multiply_add<ELEMENT>(sums[pair][2 * i + 1], a, {{b[i].z, b[i].w}});
            }
        }
    }
}

DEVICE void finish(const Convolution& c, Pixel first, int filter, const Sums& sums) {
    int x = first.x + lane_index() / 4, left = c.filters - filter;
    if (x >= c.out_sides[1] || left <= 0) return;
    Vector<float, 8> biases = {};
    if (c.bias) biases = convert<float>(load_vector<8, WHOLE_FILTERS>(c.bias + filter, left));
    OUTPUT* out = c.out + c.of_out.at(first.image, first.y, x, filter);
#pragma unroll
    for (int y = 0; y < SIDE; ++y, out += c.of_out.row) {
        Vector<float, 8> results;
#pragma unroll
        for (int i = 0; i < 8; ++i) results.at[i] = activate<ACTIVATION>(sums[y / 2][i / 2].at[y % 2 * 2 + i % 2] + biases.at[i]);
        if (first.y + y >= c.out_sides[0]) break;
        if constexpr (CHANNELS_FIRST) {
#pragma unroll
            for (int i = 0; i < 8; ++i)
                if (i < left) out[i * c.of_out.channel] = narrow<OUTPUT>(results.at[i]);
        } else {
            store_vector<WHOLE_FILTERS>(out, convert<OUTPUT>(results), left);
        }
    }
}

KERNEL conv_narrow(const __grid_constant__ Convolution c) {
    int passes = ceil_div(c.filters, PASS);
    Weights* weights = &dynamic_shared<Weights>();
    Channels* patch = reinterpret_cast<Channels*>(weights + passes * STEPS) + warp_index() * PATCH;
    u32 across = ceil_div(c.out_sides[1], SIDE), down = ceil_div(c.out_sides[0], SIDE);
    wait_for_previous_kernel();
    release_next_kernel();
    arrange_weights(c, weights, passes);
    __syncthreads();
#pragma unroll 1
    for (u32 tile = blockIdx.x * WARPS + warp_index(); tile < c.batch * down * across; tile += gridDim.x * WARPS) {
        Pixel first = {int(tile / across / down), int(tile / across % down * SIDE), int(tile % across * SIDE)};
        load_patch(c, first, patch);
        __syncwarp();
#pragma unroll 1
        for (int pass = 0; pass < passes; ++pass) {
            Sums sums = {};
            multiply(sums, patch, weights + pass * STEPS);
            finish(c, first, pass * PASS + lane_index() % 4 * 8, sums);
        }
        __syncwarp();
    }
}
