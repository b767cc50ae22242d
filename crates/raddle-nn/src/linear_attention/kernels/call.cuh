// The operands of a call, and the sequences over them.
//
// A gate's X_WIDTH is 0 if the call lacks it, 1 if it has one value for a head, or else the number of channels.
#pragma once
#include "launch.cuh"

constexpr bool DELTA = ERASE_WIDTH > 0;

// What an element of `log_decays` stands for.
DEVICE float log_decay_of(float stored) {
    if constexpr (LOGIT_DIVISOR == 0) return stored;
    else return (fminf(stored, 0) - __logf(1 + __expf(-fabsf(stored)))) * (1.0f / LOGIT_DIVISOR);
}

// Tokens in the order of the scan, and the places of their first and last state: -1 if there is none.
struct Sequence {
    int batch, begin, length, source, destination;
    bool is_padding;

    // The token that acts at `step`.
    DEVICE int token(int step) const { return begin + (REVERSE ? length - 1 - step : step); }
};

template <class T> struct Stream {
    T* first;
    i64 batch_stride, token_stride, head_stride;
    int group;

    DEVICE T* at(const Sequence& sequence, int step, int head) const {
        return first + sequence.batch * batch_stride + sequence.token(step) * token_stride +
               head / group * head_stride;
    }

    // From one step to the next.
    DEVICE i64 pitch() const { return REVERSE ? -token_stride : token_stride; }
};

// The tokens from `step` on of a span, as one of the equal pieces into which all spans are cut.
struct Piece {
    int span, step;
};

// A span is a sequence of any length: an entry of the batch, or what lies between two offsets. In a call with slots,
// `decoding` sequences of one token come before the spans.
struct Call {
    Stream<const ELEMENT> queries, keys, values;
    Stream<const DECAY_TYPE> log_decays;
    Stream<const VALUE_DECAY_TYPE> value_log_decays;
    Stream<const ERASE_TYPE> erase_gates;
    Stream<const WRITE_TYPE> write_gates;
    Stream<ELEMENT> out;
    const float* initial_states;
    float* final_states;
    const i32 *offsets, *sources, *destinations;
    int heads, tokens, decoding, spans, slots;
    float scale;
    Fault fault;

    // Without offsets, a block finds its tokens and its slots while the previous kernel ends.
    DEVICE void wait_for_offsets() const {
        if (offsets) wait_for_previous_kernel();
    }

    DEVICE int offset(int index) const { return min(max(offsets[index], 0), tokens); }

    DEVICE Sequence span(int index) const {
        if (!offsets) return placed(index, index, 0, tokens);
        return placed(decoding + index, 0, offset(index), max(offset(index + 1) - offset(index), 0));
    }

    // One that the offsets leave no row for is padding, of no length.
    DEVICE Sequence decode(int index) const {
        if (offsets && index >= offset(0)) return {0, 0, 0, -1, -1, true};
        return placed(index, 0, index, 1);
    }

    // Pieces of `size` tokens are numbered so that each span has at least one, and perhaps one too many.
    DEVICE int first_piece(int span, int size) const {
        return offsets ? offset(span) / size + span : span * ((tokens - 1) / size + 1);
    }

    DEVICE Piece piece(int index, int size) const {
        int span = 0;
        if (!offsets) span = index / ((tokens - 1) / size + 1);
        for (int end = offsets ? spans : 0; end - span > 1;) {
            int middle = (span + end) / 2;
            if (first_piece(middle, size) <= index) span = middle;
            else end = middle;
        }
        i64 step = i64(index - first_piece(span, size)) * size;
        // Before the first span lie the decoding rows. Their pieces start past every span's end.
        return {span, step < 0 || step > tokens ? tokens + 1 : int(step)};
    }

    // Where a head's state starts in a tensor of states.
    DEVICE i64 state(int slot, int head) const { return (i64(slot) * heads + head) * (KEY_SIZE * VALUE_SIZE); }

    // Reports bad offsets, and clears the rows after the last. All threads of one of a call's launches share this.
    DEVICE void settle_offsets() const {
        if (!offsets) return;
        i64 threads = i64(gridDim.x) * THREADS, thread = i64(blockIdx.x) * THREADS + threadIdx.x;
        for (i64 index = thread; index <= spans; index += threads) {
            int least = index ? offsets[index - 1] : 0, most = index ? tokens : min(decoding, tokens);
            if (offsets[index] < least || offsets[index] > most) fault.raise();
        }
        for (i64 at = offset(spans) * out.token_stride + thread; at < tokens * out.token_stride; at += threads)
            out.first[at] = {};
    }

  private:
    DEVICE Sequence placed(int index, int batch, int begin, int length) const {
        if (!sources) return {batch, begin, length, initial_states ? index : -1, final_states ? index : -1, false};
        int destination = slot(destinations[index]);
        return {batch, begin, length, destination < 0 ? -1 : slot(sources[index]), destination, destination < 0};
    }

    DEVICE int slot(int index) const {
        if (index >= -1 && index < slots) return index;
        fault.raise();
        return -1;
    }
};
