// Depthwise convolutions. A thread makes RUN results down one column, for TOGETHER channels. Neighbouring threads lie
// side by side in the result's memory, whichever its order.
#include "convolution.cuh"

// OFFSET is an unsigned type that reaches every element of one image.
using Elements = Vector<ELEMENT, TOGETHER>;
using Floats = Vector<float, TOGETHER>;

DEVICE Elements read_elements(const ELEMENT* first) { return *reinterpret_cast<const Elements*>(first); }

// Some channels of one image, and the blocks that they take.
struct Section {
    int first_channel, channels, blocks;
};

class Column {
    const Convolution& c;
    int image, top, x;
    Floats sums[RUN] = {};

  public:
    int channel;
    bool exists;

    DEVICE Column(const Convolution& c, int image, Section section, u32 block) : c(c), image(image) {
        OFFSET index = OFFSET(block) * THREADS + threadIdx.x;
        auto next = [&](u32 size) {
            int digit = index % size;
            index /= size;
            return digit;
        };
        if (!CHANNELS_FIRST) channel = next(section.channels / TOGETHER);
        x = next(c.out_sides[1]);
        top = next(ceil_div(c.out_sides[0], RUN)) * RUN;
        if (CHANNELS_FIRST) channel = next(section.channels / TOGETHER);
        channel = section.first_channel + channel * TOGETHER, exists = index == 0;
    }

    // Adds a kernel of HEIGHT x WIDTH, whose `weights` are read before the wait. Where ROWS_OVERLAP, a value is read once
    // for all results that it is part of. Reads of the padding are moved inside, since a branch would make each one wait.
    template <int HEIGHT, int WIDTH> DEVICE void add(const ELEMENT* weights, int above, int left) {
        constexpr int TAPS = HEIGHT * WIDTH;
        constexpr bool HOLDS = TOGETHER > 1 || (TAPS <= 16 && ROWS_OVERLAP);
        Elements held[TAPS];
#pragma unroll
        for (int i = 0; i < TAPS && HOLDS; ++i) held[i] = read_elements(weights + i * TOGETHER);
        wait_for_previous_kernel();
        const ELEMENT* plane = c.x + c.of_x.at(image, 0, 0, channel);
#pragma unroll(HOLDS ? WIDTH : 1)
        for (int across = 0; across < WIDTH; ++across) {
            int column = x * c.stride[1] - left + across * c.dilation[1];
            auto read = [&](int row) {
                OFFSET offset = row * OFFSET(c.of_x.row) + column * OFFSET(c.of_x.column);
                Elements values = read_elements(plane + (c.has(row, column) ? offset : 0));
                return convert<float>(c.has(row, column) ? values : Elements{});
            };
            Floats values[RUN + HEIGHT - 1];
#pragma unroll
            for (int i = 0; i < RUN + HEIGHT - 1 && ROWS_OVERLAP; ++i) values[i] = read(top - above + i);
#pragma unroll(ROWS_OVERLAP ? HEIGHT : 1)
            for (int down = 0; down < HEIGHT; ++down) {
#pragma unroll
                for (int i = 0; i < RUN * TOGETHER; ++i) {
                    int row = i / TOGETHER, own = i % TOGETHER, tap = own * TAPS + down * WIDTH + across;
                    float weight = widen(HOLDS ? held[tap / TOGETHER].at[tap % TOGETHER] : weights[tap]);
                    Floats value = ROWS_OVERLAP ? values[row + down] : read((top + row) * c.stride[0] - above + down * c.dilation[0]);
                    sums[row].at[own] += weight * value.at[own];
                }
            }
        }
    }

    // The elements of an operand that is shaped like the result.
    DEVICE void read_like_results(Elements (&into)[RUN], const ELEMENT* operand, const Strides& strides) const {
#pragma unroll
        for (int i = 0; i < RUN; ++i) into[i] = read_elements(operand + strides.at(image, min(top + i, c.out_sides[0] - 1), x, channel));
    }

    // `finish(sum, row in the run, channel among its own)` gives a result.
    template <class Finish> DEVICE void store(Finish finish) const {
        OUTPUT* out = c.out + c.of_out.at(image, top, x, channel);
#pragma unroll
        for (int i = 0; i < RUN; ++i, out += c.of_out.row) {
            Floats results;
#pragma unroll
            for (int own = 0; own < TOGETHER; ++own) results.at[own] = finish(sums[i].at[own], i, own);
            store_vector<true>(out, convert<OUTPUT>(results), c.out_sides[0] - top - i);
        }
    }
};

DEVICE Floats read_biases(const ELEMENT* biases, int first) { return biases ? convert<float>(read_elements(biases + first)) : Floats{}; }

#if !MIXER
KERNEL depthwise(const __grid_constant__ Convolution c, Section all) {
    release_next_kernel();
    Column own(c, blockIdx.x / all.blocks, all, blockIdx.x % all.blocks);
    if (!own.exists) return;
    Floats biases = read_biases(c.bias, own.channel);
    own.add<KERNEL_HEIGHT, KERNEL_WIDTH>(c.weight + i64(own.channel) * KERNEL_HEIGHT * KERNEL_WIDTH, c.padding[0], c.padding[1]);
    Elements gates[RUN];
    if constexpr (GATED) own.read_like_results(gates, c.gate, c.of_gate);
    own.store([&](float sum, int row, int i) {
        return activate<ACTIVATION>(sum + biases.at[i]) * (GATED ? activate<SILU>(widen(gates[row].at[i])) : 1);
    });
}
#else
struct Branches {
    const ELEMENT *weights[3], *biases[3];
    Section copied, first;
};

// InceptionNeXt's mixer. KERNEL_HEIGHT is the side of its square, and KERNEL_WIDTH the length of its bands. A block
// belongs to one branch. Those of an image run together, so that L2 joins the pieces that they write.
KERNEL inception_depthwise(const __grid_constant__ Convolution c, const __grid_constant__ Branches branches) {
    constexpr int SIDE = KERNEL_HEIGHT, BAND = KERNEL_WIDTH;
    release_next_kernel();
    Section section = branches.first;
    u32 blocks = branches.copied.blocks + 3 * section.blocks, block = blockIdx.x % blocks, branch = min(block / section.blocks, 3u);
    block -= branch * section.blocks, section.first_channel += branch * section.channels;
    Column own(c, blockIdx.x / blocks, branch == 3 ? branches.copied : section, block);
    if (!own.exists) return;
    if (branch == 3) {
        Elements copied[RUN];
        wait_for_previous_kernel();
        own.read_like_results(copied, c.x, c.of_x);
        return own.store([&](float, int row, int i) { return widen(copied[row].at[i]); });
    }
    int filter = own.channel - section.first_channel;
    Floats biases = read_biases(branches.biases[branch], filter);
    if (branch == 0) own.add<SIDE, SIDE>(branches.weights[0] + filter * SIDE * SIDE, SIDE / 2, SIDE / 2);
    if (branch == 1) own.add<1, BAND>(branches.weights[1] + filter * BAND, 0, BAND / 2);
    if (branch == 2) own.add<BAND, 1>(branches.weights[2] + filter * BAND, BAND / 2, 0);
    own.store([&](float sum, int, int i) { return sum + biases.at[i]; });
}
#endif
