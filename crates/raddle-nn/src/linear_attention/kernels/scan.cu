// The second launch of the chunked form: the state's way from chunk to chunk. See chunk.cuh.
//
// A warp keeps 16 columns of one head's state in its accumulators, transposed. In that form the state, and every
// product made from it, is already the operand of the next product. So warps share nothing but the staged chunks.
//
// Where there are too few heads to fill the card, the decay family cuts its spans into segments. A launch with
// SUMMARIZES first finds what each adds to the state, and a segment then starts from the sum of those before it.
#include "cluster.cuh"
#include "staged.cuh"

struct Stage {
    Staged<KEYS> keys[DELTA && COPIES_KEYS ? 3 : 2];
    Staged<COLUMNS> values;
    Record record;
};
static_assert(sizeof(Stage) == STAGE_BYTES, "the plan sets this much aside");
// The tiles of `Stage::keys`.
constexpr int Q = 0, K = 1, E = DELTA && COPIES_KEYS ? 2 : K;

// A warp's columns by 16 tokens or channels, or for `out` the other way round.
struct Square {
    Accumulator half[2];

    DEVICE FragmentA rounded() const { return to_fragment<ELEMENT>(half[0], half[1]); }

    DEVICE void add_product(const FragmentA& a, const FragmentPairB& b) {
        multiply_add<ELEMENT>(half[0], a, b.half[0]);
        multiply_add<ELEMENT>(half[1], a, b.half[1]);
    }

    // Each column times its entry of `factors`.
    DEVICE Square scaled(const float* factors) const {
        Square result;
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            auto pair = load_vector<2, true>(factors + 8 * h + Accumulator::column(0), 2);
#pragma unroll
            for (int i = 0; i < 4; ++i) result.half[h].at[i] = half[h].at[i] * pair.at[i % 2];
        }
        return result;
    }
};
using State = Square[KEYS / 16];

DEVICE FragmentA triangle(const Record& record, int which, int row_block, int column_block) {
    Fragment stored = record.triangles[which][square(row_block, column_block)][lane_index()];
    return {{stored.at[0], stored.at[1], stored.at[2], stored.at[3]}};
}

DEVICE Square widened(const FragmentA& a) {
    Square result;
#pragma unroll
    for (int i = 0; i < 8; ++i) result.half[i / 4].at[i % 4] = widen(ELEMENT{u16(a.at[i / 2] >> i % 2 * 16)});
    return result;
}

// One block's work: some columns of one head, over one segment of a sequence.
struct Task {
    const Call& call;
    Sequence sequence;
    int head, column;

    DEVICE int warp_column() const { return column + 16 * warp_index(); }

    // Starts to copy the chunk at `step`, which is entry `index` of `prepared`.
    DEVICE void stage(Stage& to, const Prepared& prepared, i64 index, int step) const {
        int rows = sequence.length - step;
#pragma unroll
        for (int tile = SUMMARIZES ? K : Q; tile <= E; ++tile) {
            const auto& stream = tile == Q ? call.queries : call.keys;
            if constexpr (COPIES_KEYS) to.keys[tile].stage(prepared.keys[index].at[tile][0], KEYS, CHUNK, KEYS);
            else to.keys[tile].stage(stream.at(sequence, step, head), stream.pitch(), rows, KEY_SIZE);
        }
        const ELEMENT* values = COPIES_VALUES ? prepared.values[index].at[0] : call.values.at(sequence, step, head);
        to.values.stage(values + column, COPIES_VALUES ? VALUE_SIZE : call.values.pitch(), rows, VALUE_SIZE - column);

        const char* record = reinterpret_cast<const char*>(&prepared.records[index]);
#pragma unroll
        for (int start = SUMMARIZES ? sizeof(Record::triangles) : 0; start < sizeof(Record); start += 16 * THREADS) {
            int at = start + 16 * threadIdx.x;
            if (at < sizeof(Record)) copy_async(shared_address(&to.record) + at, record + at, true);
        }
    }

    // Calls `visit(value, offset)` with each element of the state that exists.
    template <class Visit> DEVICE void for_each(State& state, Visit visit) const {
#pragma unroll
        for (int i = 0; i < KEY_SIZE / 2; ++i) {
            int row = i / 4 * 8 + Accumulator::column(i % 4), own = warp_column() + Accumulator::row(i % 4);
            if (own < VALUE_SIZE) visit(state[i / 8].half[i / 4 % 2].at[i % 4], row * VALUE_SIZE + own);
        }
    }

    // Writes a chunk's results. Neighbouring lanes trade halves, so that a warp's store is whole sectors.
    DEVICE void write(const Square (&out)[BLOCKS], int step) const {
        bool is_odd = lane_index() % 2;
        int own = warp_column() + Accumulator::column(0) + (is_odd ? 6 : 0);
        int rows_left = own < VALUE_SIZE ? sequence.length - step - Accumulator::row(0) : 0;
        ELEMENT* destination = call.out.at(sequence, step + Accumulator::row(0), head) + own;
#pragma unroll
        for (int top = 0; top < CHUNK; top += 8, destination += 8 * call.out.pitch()) {
            auto pair = [&](int h) {
                const float* values = out[top / 16].half[h].at + top / 8 % 2 * 2;
                return pack<ELEMENT>(values[0] * call.scale, values[1] * call.scale);
            };
            u32 left = pair(0), right = pair(1), traded = __shfl_xor_sync(ALL_LANES, is_odd ? left : right, 1);
            u64 four = u64(is_odd ? right : traded) << 32 | (is_odd ? traded : left);
            if (top < rows_left) *reinterpret_cast<u64*>(destination) = four;
        }
    }

    // Takes the state through the chunk at `step`.
    DEVICE void advance(State& state, const Stage& chunk, int step) const {
        const Record& record = chunk.record;
        Square out[BLOCKS] = {}, erased[BLOCKS] = {}, updates[BLOCKS];
#pragma unroll
        for (int k = 0; k < KEYS / 16 && !SUMMARIZES; ++k) {
            FragmentA rounded = state[k].rounded();
#pragma unroll
            for (int t = 0; t < BLOCKS; ++t) {
                out[t].add_product(chunk.keys[Q].load(16 * t, 16 * k), as_b(rounded));
                if constexpr (DELTA) erased[t].add_product(rounded, chunk.keys[E].load_b(16 * t, 16 * k));
            }
        }

        FragmentA residuals[BLOCKS];
#pragma unroll
        for (int t = 0; t < BLOCKS; ++t) {
            updates[t] = widened(chunk.values.load<true>(16 * t, 16 * warp_index()));
            if constexpr (WRITE_WIDTH == 1) updates[t] = updates[t].scaled(record.write + 16 * t);
            if constexpr (DELTA) {
                if constexpr (!COPIES_KEYS) erased[t] = erased[t].scaled(record.erase + 16 * t);
#pragma unroll
                for (int i = 0; i < 8; ++i) updates[t].half[i / 4].at[i % 4] -= erased[t].half[i / 4].at[i % 4];
                residuals[t] = updates[t].rounded();
                updates[t] = {};
#pragma unroll
                for (int j = 0; j <= t; ++j) updates[t].add_product(residuals[j], as_b(triangle(record, DELTA, t, j)));
            }
        }

#pragma unroll
        for (int t = 0; t < BLOCKS && !SUMMARIZES; ++t) {
#pragma unroll
            for (int i = 0; i < 8 && !COPIES_KEYS; ++i)
                out[t].half[i / 4].at[i % 4] *= record.from_start[16 * t + Accumulator::row(i % 4)];
#pragma unroll
            for (int j = 0; j <= t; ++j) out[t].add_product(triangle(record, 0, t, j), as_b(updates[j].rounded()));
        }
        if constexpr (!SUMMARIZES) write(out, step);

#pragma unroll
        for (int k = 0; k < KEYS / 16; ++k) state[k] = state[k].scaled(record.decay + (COPIES_KEYS ? 16 * k : 0));
#pragma unroll
        for (int t = 0; t < BLOCKS; ++t) {
            // Also where the factors are 1: registers that served as a B would be moved for each use as an A.
            FragmentA added = updates[t].scaled(record.to_end + 16 * t).rounded();
#pragma unroll
            for (int k = 0; k < KEYS / 16; ++k)
                state[k].add_product(added, as_b(chunk.keys[K].load<true>(16 * t, 16 * k)));
        }
    }
};

// The state after `count` segments, whose summaries are `stride` apart. The first has the initial state in it.
//
// They are added from the latest back, and each lane keeps the decay since then for one channel in 32. A batch is read in
// one trip. Past the first summary it repeats that with a factor of zero, since a branch would have each read wait.
DEVICE void sum_segments(State& state, const Summary* summaries, int stride, int count) {
    constexpr int BATCH = KEYS > 64 ? 1 : (SUMMARIZED_EARLY ? 8 : 4) * 32 / KEYS;
    float factors[KEYS / WARP_SIZE];
#pragma unroll
    for (float& factor : factors) factor = 1;
#pragma unroll
    for (Square& each : state) each = {};
#pragma unroll 1
    for (int latest = count - 1; latest >= 0; latest -= BATCH) {
#pragma unroll
        for (int i = 0, segment = latest; i < BATCH; ++i, --segment) {
            const Summary& summary = summaries[u32(max(segment, 0) * stride)];
#pragma unroll
            for (int k = 0; k < KEYS / 16; ++k) {
                Vector<float, 8> added = convert<float>(Summary::Added(summary.added[k][threadIdx.x]));
#pragma unroll
                for (int column = 0; column < 4; ++column) {
                    int h = column / 2;
                    float factor = __shfl_sync(ALL_LANES, factors[k / 2], k % 2 * 16 + 8 * h + Accumulator::column(column));
#pragma unroll
                    for (int at = column % 2; at < 4; at += 2) state[k].half[h].at[at] += factor * added.at[4 * h + at];
                }
                if (k % 2) factors[k / 2] *= summary.decay[k / 2 * WARP_SIZE + lane_index()] * (segment > 0);
            }
        }
    }
}

// Blocks go by segment, head and slice of the columns. A segment has up to `segment_size` tokens.
KERNEL scan(Call call, Prepared prepared, Summary* summaries, int segment_size) {
    release_next_kernel();
    call.wait_for_offsets();
    auto& stages = dynamic_shared<Stage[STAGES]>();
    Piece piece = call.piece(blockIdx.x / SLICES / call.heads, segment_size);
    int head = blockIdx.x / SLICES % call.heads, column = blockIdx.x % SLICES * COLUMNS;
    Task task = {call, call.span(piece.span), head, column};
    const Sequence& sequence = task.sequence;
    int length = min(sequence.length - piece.step, segment_size), chunks = ceil_div(length, CHUNK);
    bool is_first = piece.step == 0, is_last = piece.step + length == sequence.length;
    i64 first = i64(call.first_piece(piece.span, CHUNK) + piece.step / CHUNK) * call.heads + task.head;
    int segment = piece.step / segment_size;
    wait_for_previous_kernel();
    if (length <= 0 && !is_first) return;
    if (SUMMARIZES && (sequence.is_padding || (is_last && (is_first || sequence.destination < 0)))) return;
    if (sequence.is_padding) {
        for (int step = 0; step < length; step += CHUNK) task.write({}, piece.step + step);
        return;
    }

    auto stage = [&](int chunk) {
        if (chunk < chunks)
            task.stage(stages[chunk % STAGES], prepared, first + i64(chunk) * call.heads, piece.step + chunk * CHUNK);
        commit_copies();
    };
#pragma unroll 1
    for (int chunk = 0; chunk < STAGES - 1; ++chunk) stage(chunk);

    State state = {};
    int stride = call.heads * SLICES;
    if (is_first && sequence.source >= 0) {
        const float* source = call.initial_states + call.state(sequence.source, task.head);
        task.for_each(state, [&](float& value, int offset) { value = source[offset]; });
    } else if (!DELTA && !SUMMARIZES) {
        sum_segments(state, summaries + blockIdx.x - segment * stride, stride, segment);
    }

    float decays[ceil_div(KEYS, THREADS)];
#pragma unroll
    for (float& decay : decays) decay = 1;
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk) {
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        stage(chunk + STAGES - 1);
        // A head's slices read the same queries and keys, which L2 holds only while they keep in step.
        if (PACED_FROM && chunks >= PACED_FROM) arrive_at_cluster<false>();
        task.advance(state, stages[chunk % STAGES], piece.step + chunk * CHUNK);
        if (PACED_FROM && chunks >= PACED_FROM) wait_for_cluster();
#pragma unroll
        for (int i = 0; i < ceil_div(KEYS, THREADS) && SUMMARIZES; ++i)
            decays[i] *= stages[chunk % STAGES].record.decay[(i * THREADS + threadIdx.x) % KEYS];
    }

    if constexpr (SUMMARIZES) {
        Summary& summary = summaries[blockIdx.x];
#pragma unroll
        for (int i = 0; i < KEYS / 16; ++i) summary.store(i, state[i].half[0], state[i].half[1]);
#pragma unroll
        for (int i = 0; i < ceil_div(KEYS, THREADS); ++i)
            if (i * THREADS + threadIdx.x < KEYS) summary.decay[i * THREADS + threadIdx.x] = decays[i];
    } else if (is_first && sequence.destination >= 0) {
        // The last state may replace the first, so it is for the thread that read the one to write the other.
        if (!DELTA && !is_last)
            sum_segments(state, summaries + blockIdx.x, stride, (sequence.length - 1) / segment_size + 1);
        float* destination = call.final_states + call.state(sequence.destination, task.head);
        task.for_each(state, [&](float& value, int offset) { destination[offset] = value; });
    }
}
