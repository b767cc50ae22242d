// A warp convolves one head over a run of a sequence's rows, with the window in registers.
//
// There is a block for every row, and those that start no run end at once. A run is never shorter than the tail
// unless its sequence is, so only the first run reads the old tail. That one also writes the new tail.
#include "async_copy.cuh"
#include "reduce.cuh"

constexpr int TAIL = TAPS - 1, KEY_WIDTH = KEY_HEADS * KEY_SIZE, VALUE_WIDTH = HEADS * VALUE_SIZE;
constexpr int CHANNELS = 2 * KEY_WIDTH + VALUE_WIDTH;

using Channels = Vector<float, PER_LANE>;

struct Call {
    const float *weight, *bias, *log_rates, *step_bias;
    const ELEMENT *x, *head_columns;
    const i32 *sources, *destinations, *offsets;
    float* tails;
    ELEMENT *queries, *keys, *values;
    float *log_decays, *write_gates;
    Fault fault;
    int rows, slots, decoding, chunks;
    float length_eps;
};

// The rows of a sequence, and its slots.
struct Sequence {
    int first, end, source, destination;
};

DEVICE Sequence sequence_of(const Call& call, int row) {
    int index = row, first = row, end = row + 1;
    if (call.offsets) {
        int start = call.fault.bounded(call.offsets[0], min(call.decoding, call.rows) + 1);
        if (row >= start) index = -1;
        for (int chunk = 0; chunk < call.chunks; ++chunk) {
            int next = start + call.fault.bounded(u32(call.offsets[chunk + 1]) - start, call.rows - start + 1);
            if (start <= row && row < next) index = call.decoding + chunk, first = start, end = next;
            start = next;
        }
    }
    int source = index == -1 ? -1 : call.sources[index], destination = index == -1 ? -1 : call.destinations[index];
    if (destination == -1) return {row, row + 1, -1, -1};
    return {first, end, source == -1 ? -1 : call.fault.bounded(source, call.slots),
            call.fault.bounded(destination, call.slots)};
}

DEVICE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
DEVICE float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

KERNEL scan_inputs(const __grid_constant__ Call call) {
    release_next_kernel();
    int row = blockIdx.x, lane = lane_index(), head = blockIdx.y * WARPS + warp_index();
    if (head >= HEADS + 2 * KEY_HEADS) return;
    bool is_value = head < HEADS, is_key = head < HEADS + KEY_HEADS;
    int size = is_value ? VALUE_SIZE : KEY_SIZE, valid = size - lane * PER_LANE;
    int column = (is_value ? head : (head - HEADS) % KEY_HEADS) * size + lane * PER_LANE;
    int channel = column + (is_value ? (DELTA ? 2 * KEY_WIDTH : 0)
                            : is_key ? (DELTA ? KEY_WIDTH : VALUE_WIDTH)
                                     : (DELTA ? 0 : VALUE_WIDTH + KEY_WIDTH));

    float weights[PER_LANE][TAPS], biases[PER_LANE];
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
        biases[i] = call.bias && i < valid ? call.bias[channel + i] : 0;
#pragma unroll
        for (int tap = 0; tap < TAPS; ++tap) weights[i][tap] = i < valid ? call.weight[(channel + i) * TAPS + tap] : 0;
    }
    float rate = is_value ? expf(call.log_rates[head]) : 0, step_bias = is_value ? call.step_bias[head] : 0;
    if (call.offsets) wait_for_previous_kernel();

    Sequence sequence = sequence_of(call, row);
    bool is_padding = sequence.destination == -1;
    int count = min(RUN, sequence.end - row);
    auto tail = [&](int slot, int age) { return call.tails + (i64(slot) * TAIL + age) * CHANNELS + channel; };
#pragma unroll
    for (int age = 0; age < TAIL && RUN == 1; ++age)
        if (sequence.source != -1 && valid > 0) prefetch_line(tail(sequence.source, age));
    wait_for_previous_kernel();
    if ((row - sequence.first) % RUN) return;
    auto input = [&](int at) -> Channels {
        if (at >= sequence.first)
            return convert<float>(load_vector<PER_LANE, ALIGNED>(call.x + i64(at) * WIDTH + VALUE_WIDTH + channel, valid));
        return load_vector<PER_LANE, ALIGNED>(tail(sequence.source, at - sequence.first + TAIL),
                                              sequence.source == -1 ? 0 : valid);
    };

    Channels window[TAIL + RUN] = {}, latest[TAIL];
#pragma unroll
    for (int i = 0; i < TAIL + RUN; ++i)
        if (i < TAIL + count) window[i] = input(row - TAIL + i);
    bool has_gates = is_value && lane < count;
    const ELEMENT* gates = call.head_columns + i64(row + lane) * HEAD_PITCH + HEAD_START + head;
    float step = has_gates ? widen(gates[0]) : 0, strength = DELTA && has_gates ? widen(gates[HEADS]) : 0;
    if (row == sequence.first && !is_padding) {
#pragma unroll
        for (int age = 0; age < TAIL; ++age) latest[age] = RUN == 1 ? window[age + 1] : input(sequence.end - TAIL + age);
#pragma unroll
        for (int age = 0; age < TAIL; ++age) store_vector<ALIGNED>(tail(sequence.destination, age), latest[age], valid);
    }

    ELEMENT* out = (is_value ? call.values : is_key ? call.keys : call.queries) + column;
#pragma unroll
    for (int token = 0; token < RUN; ++token) {
        if (token >= count) break;
        Channels y;
        float squares = 0;
#pragma unroll
        for (int i = 0; i < PER_LANE; ++i) {
            float sum = biases[i];
#pragma unroll
            for (int tap = 0; tap < TAPS; ++tap) sum += weights[i][tap] * window[token + tap].at[i];
            y.at[i] = is_padding ? 0 : sum * sigmoid(sum);
            squares += y.at[i] * y.at[i];
        }
        if (DELTA && !is_value) {
            float scale = rsqrtf(warp_reduce(squares, Sum{}) + call.length_eps);
#pragma unroll
            for (float& value : y.at) value *= scale;
        }
        store_vector<ALIGNED>(out + i64(row + token) * (is_value ? VALUE_WIDTH : KEY_WIDTH), convert<ELEMENT>(y), valid);
    }
    if (has_gates) {
        step = softplus(step + step_bias);
        i64 at = i64(row + lane) * HEADS + head;
        call.log_decays[at] = is_padding ? 0 : -rate * step;
        call.write_gates[at] = is_padding ? 0 : DELTA ? sigmoid(strength) : step;
    }
}
