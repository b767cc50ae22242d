// The recurrence token by token, in f32: the one-step form.
//
// A state's columns never meet, so a warp keeps eight of one head in registers and needs no other warp. A lane has
// four of them, in every sixteenth row.
#include "async_copy.cuh"
#include "call.cuh"
#include "reduce.cuh"

constexpr int ROWS = ceil_div(KEY_SIZE, 16), COLUMNS = 4;
constexpr int SLICES = ceil_div(VALUE_SIZE, 8 * WARPS);
constexpr bool WHOLE = VALUE_SIZE % COLUMNS == 0;

DEVICE int state_row(int index) { return index * 16 + lane_index() % 16; }

// A lane's channels of one operand, as they were loaded: widening them would wait for the load.
template <class T, int WIDTH, int COUNT> struct Channels {
    T at[WIDTH > 1 ? COUNT : 1] = {};

    DEVICE void load(const T* source, int first, int stride) {
        if constexpr (WIDTH == 1) at[0] = *source;
        if constexpr (WIDTH > 1) {
#pragma unroll
            for (int i = 0; i < COUNT; ++i)
                if (first + i * stride < WIDTH) at[i] = source[first + i * stride];
        }
    }

    DEVICE float operator[](int i) const { return widen(at[WIDTH > 1 ? i : 0]); }
};

// One operand of a head, from token to token.
template <class T> struct Cursor {
    T* next;
    i64 pitch;

    DEVICE Cursor(const Stream<T>& stream, const Sequence& sequence, int head) : next(stream.at(sequence, 0, head)), pitch(stream.pitch()) {
        // Without a use here, the assembler would put the arithmetic off until after the wait.
        if (stream.first && sequence.length > 0) prefetch_line(next);
    }

    DEVICE T* take() { return (next += pitch) - pitch; }
};

struct Cursors {
    Cursor<const ELEMENT> queries, keys, values;
    Cursor<const DECAY_TYPE> log_decays;
    Cursor<const VALUE_DECAY_TYPE> value_log_decays;
    Cursor<const ERASE_TYPE> erase_gates;
    Cursor<const WRITE_TYPE> write_gates;
};

struct Token {
    Channels<ELEMENT, KEY_SIZE, ROWS> query, key;
    Channels<DECAY_TYPE, DECAY_WIDTH, ROWS> log_decay;
    Channels<ERASE_TYPE, ERASE_WIDTH, ROWS> erase;
    Channels<ELEMENT, VALUE_SIZE, COLUMNS> value;
    Channels<VALUE_DECAY_TYPE, VALUE_DECAY_WIDTH, COLUMNS> value_log_decay;
    Channels<WRITE_TYPE, WRITE_WIDTH, COLUMNS> write;

    DEVICE void load(Cursors& from, int column) {
        query.load(from.queries.take(), state_row(0), 16);
        key.load(from.keys.take(), state_row(0), 16);
        log_decay.load(from.log_decays.take(), state_row(0), 16);
        erase.load(from.erase_gates.take(), state_row(0), 16);
        value.load(from.values.take(), column, 1);
        value_log_decay.load(from.value_log_decays.take(), column, 1);
        write.load(from.write_gates.take(), column, 1);
    }
};

using Columns = Vector<float, COLUMNS>;

// Moves the state on by one token, and gives the token's result before it is scaled.
DEVICE Columns advance(Columns (&state)[ROWS], const Token& token) {
    float decay[ROWS], key[ROWS];
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
        decay[i] = DECAY_WIDTH ? expf(log_decay_of(token.log_decay[i])) : 1.0f;
        key[i] = state_row(i) < KEY_SIZE ? token.key[i] : 0.0f;
    }
    Columns result;
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) {
        float value_decay = VALUE_DECAY_WIDTH ? expf(token.value_log_decay[c]) : 1.0f, erased = 0, read = 0;
#pragma unroll
        for (int i = 0; i < ROWS; ++i) {
            state[i].at[c] *= decay[i] * value_decay;
            erased += state[i].at[c] * (token.erase[i] * key[i]);
        }
        float written = token.value[c] * (WRITE_WIDTH ? token.write[c] : 1.0f);
        if constexpr (DELTA) written -= warp_reduce<16>(erased, Sum());
#pragma unroll
        for (int i = 0; i < ROWS; ++i) {
            state[i].at[c] += key[i] * written;
            read += state[i].at[c] * token.query[i];
        }
        result.at[c] = warp_reduce<16>(read, Sum());
    }
    return result;
}

// Blocks go by sequence, head and slice of the columns. They may end before the spans, which are then another
// launch's, and so are the offsets.
KERNEL recurrent(Call call, int settles_offsets) {
    release_next_kernel();
    call.wait_for_offsets();
    if (settles_offsets) call.settle_offsets();
    int index = blockIdx.x / SLICES / call.heads, head = blockIdx.x / SLICES % call.heads;
    int column = (blockIdx.x % SLICES * WARPS + warp_index()) * 8 + lane_index() / 16 * COLUMNS;
    Sequence sequence = index < call.decoding ? call.decode(index) : call.span(index - call.decoding);
    auto valid = [&](int i) {
        if (KEY_SIZE % 16 == 0 && VALUE_SIZE % (8 * WARPS) == 0) return COLUMNS;
        return state_row(i) < KEY_SIZE ? VALUE_SIZE - column : 0;
    };

    Columns state[ROWS];
    const float* source = call.initial_states + call.state(sequence.source, head) + column;
#pragma unroll
    for (int i = 0; i < ROWS; ++i)
        if (sequence.source >= 0 && valid(i) > 0) prefetch_line(source + state_row(i) * VALUE_SIZE);
    Cursors from = {{call.queries, sequence, head},    {call.keys, sequence, head},
                    {call.values, sequence, head},     {call.log_decays, sequence, head},
                    {call.value_log_decays, sequence, head}, {call.erase_gates, sequence, head},
                    {call.write_gates, sequence, head}};
    Cursor<ELEMENT> results(call.out, sequence, head);
    wait_for_previous_kernel();
#pragma unroll
    for (int i = 0; i < ROWS; ++i)
        state[i] = load_vector<COLUMNS, WHOLE>(source + state_row(i) * VALUE_SIZE, sequence.source < 0 ? 0 : valid(i));

    Token next;
    if (sequence.length > 0 && !sequence.is_padding) next.load(from, column);
#pragma unroll 1
    for (int step = 0; step < sequence.length; ++step) {
        Token token = next;
        if (step + 1 < sequence.length && !sequence.is_padding) next.load(from, column);
        Columns result = advance(state, token);
#pragma unroll
        for (float& value : result.at) value *= call.scale;
        ELEMENT* out = results.take() + column;
        if (lane_index() % 16 == 0) store_vector<WHOLE>(out, convert<ELEMENT>(result), VALUE_SIZE - column);
    }

    if (sequence.destination < 0) return;
    float* destination = call.final_states + call.state(sequence.destination, head) + column;
#pragma unroll
    for (int i = 0; i < ROWS; ++i) store_vector<WHOLE>(destination + state_row(i) * VALUE_SIZE, state[i], valid(i));
}
