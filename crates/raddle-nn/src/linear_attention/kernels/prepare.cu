// The first launch of the chunked form: all chunks at once, with a warp for each block of 16 tokens. See chunk.cuh.
//
// Channels may enter a product in any order. So a lane loads eight neighbours of its two rows straight from global
// memory, and uses them as fragments.
#include "reduce.cuh"
#include "staged.cuh"

static_assert(WARPS == BLOCKS, "a warp has one block");

// A lane's part of 16 tokens by 32 channels: eight channels in each of two rows.
template <class T> struct Slab { Vector<T, 8> rows[2]; };
struct Packed { Fragment rows[2]; };
struct Square { Accumulator half[2]; };

DEVICE int slab_row(int block, int i) { return block * 16 + lane_index() / 4 + i * 8; }
DEVICE int slab_channel(int slab) { return slab * 32 + lane_index() % 4 * 8; }

template <class T> DEVICE Packed packed(const Slab<T>& slab) {
    Packed result;
    if constexpr (same_type<T, ELEMENT>) memcpy(&result, &slab, sizeof(result));
    else {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const float* pair = slab.rows[i / 4].at + i % 4 * 2;
            result.rows[i / 4].at[i % 4] = pack<ELEMENT>(pair[0], pair[1]);
        }
    }
    return result;
}

template <class T> DEVICE Slab<float> widened(const Slab<T>& slab) {
    return {{convert<float>(slab.rows[0]), convert<float>(slab.rows[1])}};
}

DEVICE void multiply(Vector<float, 8>& values, const Vector<float, 8>& factors) {
#pragma unroll
    for (int i = 0; i < 8; ++i) values.at[i] *= factors.at[i];
}

// Adds a b^T.
DEVICE void add_product(Square& sum, const Packed& a, const Packed& b) {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
        FragmentA left = {{a.rows[0].at[i], a.rows[1].at[i], a.rows[0].at[i + 1], a.rows[1].at[i + 1]}};
#pragma unroll
        for (int h = 0; h < 2; ++h) multiply_add<ELEMENT>(sum.half[h], left, {{b.rows[h].at[i], b.rows[h].at[i + 1]}});
    }
}

// Calls `visit(value, row, column)` with each of a lane's elements.
template <class Visit> DEVICE void for_each(Square& square, Visit visit) {
#pragma unroll
    for (int i = 0; i < 8; ++i)
        visit(square.half[i / 4].at[i % 4], Accumulator::row(i % 4), i / 4 * 8 + Accumulator::column(i % 4));
}

// A warp's rows of P and of L. Square d lies d blocks left of the diagonal.
struct Rows { Square scores[BLOCKS], overlaps[BLOCKS]; };

struct Chunk {
    const Call& call;
    Sequence sequence;
    int step, head;

    DEVICE bool has(int row) const { return step + row < sequence.length; }

    // Zeros after the last token, so that those rows neither decay nor write.
    template <int WIDTH, class T> DEVICE Slab<T> load(const Stream<const T>& stream, int block, int slab) const {
        Slab<T> result = {};
#pragma unroll
        for (int i = 0; i < 2 && WIDTH > 0; ++i) {
            int row = slab_row(block, i), channel = slab_channel(slab);
            const T* source = stream.at(sequence, step + row, head);
            if constexpr (WIDTH > 1) {
                result.rows[i] = load_vector<8, true>(source + channel, has(row) ? WIDTH - channel : 0);
            } else {
                T value = has(row) ? *source : T{};
#pragma unroll
                for (T& each : result.rows[i].at) each = value;
            }
        }
        return result;
    }

    // In base 2. A row after the last token was loaded as zero, which as a logit would decay.
    DEVICE float log2_decay(float stored, int row) const { return LOGIT_DIVISOR && !has(row) ? 0 : log_decay_of(stored) * LOG2_E; }

    // Has L2 fetch what a warp loads first. That also keeps the arithmetic of its addresses ahead of the wait.
    template <class T> DEVICE void prefetch(const Stream<const T>& stream) const {
#pragma unroll
        for (int i = 0; i < 2; ++i)
            if (int row = slab_row(warp_index(), i); has(row) && slab_channel(0) < KEY_SIZE)
                prefetch_line(stream.at(sequence, step + row, head) + slab_channel(0));
    }

    template <int WIDTH, class T> DEVICE float head_gate(const Stream<const T>& stream, int row, float absent) const {
        return WIDTH == 1 && has(row) ? widen(*stream.at(sequence, step + row, head)) : absent;
    }
};

// With one decay for a head, D(j, i) is a factor on an element of the plain product.
DEVICE void multiply_then_decay(const Chunk& chunk, Rows& rows, Record& record) {
    // Less than this leaves nothing, and would only cost the running sums their precision.
    constexpr float LEAST_LOG2 = -64;
    __shared__ __align__(16) float logs[CHUNK], sums[CHUNK], erases[CHUNK];
    const Call& call = chunk.call;
    int warp = warp_index(), token = threadIdx.x % CHUNK;
    float log = chunk.log2_decay(chunk.head_gate<DECAY_WIDTH>(call.log_decays, token, 0), token);
    float erase = chunk.head_gate<ERASE_WIDTH>(call.erase_gates, token, 0);

#pragma unroll
    for (int slab = 0; slab < KEYS / 32; ++slab) {
        Packed queries = packed(chunk.load<KEY_SIZE>(call.queries, warp, slab)), keys[BLOCKS];
#pragma unroll
        for (int d = 0; d < BLOCKS; ++d) {
            // Left of the first block there is nothing, and the result is not used. A branch would hold back the loads.
            keys[d] = packed(chunk.load<KEY_SIZE>(call.keys, max(warp - d, 0), slab));
            add_product(rows.scores[d], queries, keys[d]);
            if constexpr (DELTA) add_product(rows.overlaps[d], keys[0], keys[d]);
        }
    }

    if (threadIdx.x < CHUNK) logs[token] = log < LEAST_LOG2 ? LEAST_LOG2 : log;
    __syncthreads();
    float before = 0, after = 0;
#pragma unroll
    for (int other = 0; other < CHUNK; ++other) {
        if (other <= token) before += logs[other];
        else after += logs[other];
    }
    if (threadIdx.x < CHUNK) {
        sums[token] = before;
        erases[token] = erase;
        record.from_start[token] = fast_exp2(before);
        record.to_end[token] = fast_exp2(after);
        record.erase[token] = erase * fast_exp2(before);
    }
    __syncthreads();
    for (int channel = threadIdx.x; channel < KEYS; channel += THREADS) record.decay[channel] = exp2f(sums[CHUNK - 1]);

#pragma unroll
    for (int d = 0; d < BLOCKS; ++d) {
        int top = warp * 16, left = max(warp - d, 0) * 16;
        auto decay = [&](int row, int column) { return fast_exp2(sums[top + row] - sums[left + column]); };
        for_each(rows.scores[d], [&](float& value, int row, int column) {
            value = d > 0 || column <= row ? value * decay(row, column) : 0.0f;
        });
        for_each(rows.overlaps[d], [&](float& value, int row, int column) {
            value = d > 0 || column < row ? value * decay(row, column) * erases[top + row] : 0.0f;
        });
    }
}

// Adds the elements of a b^T whose row is in the later and whose column is in the earlier of two neighbouring runs of
// `run` tokens. A run of 0 stands for the diagonal.
DEVICE void add_across(Square& sum, const Packed& a, const Packed& b, int run) {
    Square product = {};
    add_product(product, a, b);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        int row = Accumulator::row(i % 4), column = i / 4 * 8 + Accumulator::column(i % 4);
        bool is_across = run ? row > column && (row ^ column) / run == 1 : row == column;
        if (is_across) sum.half[i / 4].at[i % 4] += product.half[i / 4].at[i % 4];
    }
}

// With SUMMARIZED_EARLY each chunk is a segment of its own, and its summary is made here, which saves a launch.
struct Summarizer {
    Staged<SUMMARIZED_EARLY ? KEYS : 8> keys;
    Staged<SUMMARIZED_EARLY ? COLUMNS : 8> values;

    DEVICE void start(const Chunk& chunk) {
        const auto& stream = chunk.call.values;
        values.stage(stream.at(chunk.sequence, chunk.step, chunk.head), stream.pitch(), chunk.sequence.length - chunk.step, VALUE_SIZE);
        commit_copies();
    }

    // The keys, decayed to the chunk's end, have been written meanwhile.
    DEVICE void finish(Summary& summary) const {
        wait_for_copies<0>();
        __syncthreads();
        Accumulator added[KEYS / 8] = {};
#pragma unroll
        for (int token = 0; token < CHUNK; token += 16) {
            FragmentA own = values.load<true>(token, 16 * warp_index());
#pragma unroll
            for (int i = 0; i < KEYS / 8; ++i) multiply_add<ELEMENT>(added[i], own, as_b(keys.load<true>(token, i / 2 * 16)).half[i % 2]);
        }
#pragma unroll
        for (int i = 0; i < KEYS / 16; ++i) summary.store(i, added[2 * i], added[2 * i + 1]);
    }
};

// With a decay for each channel, D(j, i) has to be split between the two operands. Split at the chunk's start, it
// would be a ratio of which one part can overflow. Here it is split at a token between j and i, so that both parts
// are at most 1: runs of 1, 2, 4 and 8 tokens merge in pairs, the queries decayed from their run's start and the keys
// up to its end. The decays are products and never quotients, so any gate is as exact and as fast as any other.
DEVICE void decay_then_multiply(const Chunk& chunk, Rows& rows, Record& record, KeyCopies& copies, Summary& summary) {
    __shared__ Summarizer summarizer;
    __shared__ Fragment block_keys[KEYS / 32][BLOCKS][2][WARP_SIZE];
    __shared__ Vector<float, 8> block_decays[BLOCKS][KEYS / 8];
    struct Loaded {
        Slab<ELEMENT> queries, keys;
        Slab<DECAY_TYPE> log_decays;
        Slab<ERASE_TYPE> erase_gates;
    };
    const Call& call = chunk.call;
    int warp = warp_index(), lane = lane_index();
    auto load = [&](int slab) {
        return Loaded{chunk.load<KEY_SIZE>(call.queries, warp, slab), chunk.load<KEY_SIZE>(call.keys, warp, slab),
                      chunk.load<DECAY_WIDTH>(call.log_decays, warp, slab),
                      chunk.load<ERASE_WIDTH>(call.erase_gates, warp, slab)};
    };
    if (threadIdx.x < CHUNK)
        record.from_start[threadIdx.x] = record.to_end[threadIdx.x] = record.erase[threadIdx.x] = 1;

    Loaded next = load(0);
    if constexpr (SUMMARIZED_EARLY) summarizer.start(chunk);
#pragma unroll 1
    for (int slab = 0; slab < KEYS / 32; ++slab) {
        add_across(rows.scores[0], packed(next.queries), packed(next.keys), 0);
        Slab<float> q = widened(next.queries), k = widened(next.keys), e = widened(next.erase_gates);
        // The decay of the whole run in which a token is.
        Slab<float> whole = widened(next.log_decays);
        if (slab + 1 < KEYS / 32) next = load(slab + 1);
        auto decay_readers = [&](int i, const Vector<float, 8>& factors) {
            multiply(q.rows[i], factors);
            multiply(e.rows[i], factors);
        };
#pragma unroll
        for (int i = 0; i < 2; ++i) {
#pragma unroll
            for (float& value : whole.rows[i].at) value = fast_exp2(chunk.log2_decay(value, slab_row(warp, i)));
            multiply(e.rows[i], k.rows[i]);
            decay_readers(i, whole.rows[i]);
        }

#pragma unroll
        for (int run = 1; run <= 8; run *= 2) {
            add_across(rows.scores[0], packed(q), packed(k), run);
            if constexpr (DELTA) add_across(rows.overlaps[0], packed(e), packed(k), run);
#pragma unroll
            for (int i = 0; i < 2 && run < 8; ++i) {
                Vector<float, 8> neighbour = exchange_lanes(whole.rows[i], 4 * run);
                if (lane & 4 * run) decay_readers(i, neighbour);
                else multiply(k.rows[i], neighbour);
                multiply(whole.rows[i], neighbour);
            }
        }
        // The two runs of 8 are the lane's own two rows.
        decay_readers(1, whole.rows[0]);
        multiply(k.rows[0], whole.rows[1]);
        multiply(whole.rows[0], whole.rows[1]);

        int group = slab_channel(slab) / 8;
#pragma unroll
        for (int i = 0; i < 2; ++i) block_keys[slab][warp][i][lane] = packed(k).rows[i];
        if (lane < 4) block_decays[warp][group] = whole.rows[0];
        __syncthreads();
#pragma unroll
        for (int d = 1; d < BLOCKS; ++d) {
            if (d <= warp) {
                Packed earlier = {{block_keys[slab][warp - d][0][lane], block_keys[slab][warp - d][1][lane]}};
                add_product(rows.scores[d], packed(q), earlier);
                if constexpr (DELTA) add_product(rows.overlaps[d], packed(e), earlier);
                Vector<float, 8> passed = block_decays[warp - d][group];
                decay_readers(0, passed);
                decay_readers(1, passed);
            }
            if (warp + d < BLOCKS) {
                Vector<float, 8> passed = block_decays[warp + d][group];
                multiply(k.rows[0], passed);
                multiply(k.rows[1], passed);
                multiply(whole.rows[0], passed);
            }
        }

        auto copy = [&](int which, const Slab<float>& operand) {
#pragma unroll
            for (int i = 0; i < 2; ++i)
                *reinterpret_cast<Fragment*>(&copies.at[which][slab_row(warp, i)][group * 8]) = packed(operand).rows[i];
        };
        copy(0, q);
        copy(1, k);
        if constexpr (DELTA) copy(2, e);
        if (threadIdx.x < 4) store_vector<true>(&record.decay[group * 8], whole.rows[0], 8);
        if constexpr (SUMMARIZED_EARLY) {
#pragma unroll
            for (int i = 0; i < 2; ++i) *reinterpret_cast<Fragment*>(&summarizer.keys.at[slab_row(warp, i)][group * 8]) = packed(k).rows[i];
            if (threadIdx.x < 4) store_vector<true>(&summary.decay[group * 8], whole.rows[0], 8);
        }
    }
    if constexpr (SUMMARIZED_EARLY) summarizer.finish(summary);
}

// Turns the squares of L into those of (I + L)^-1, by forward substitution in f32 with a thread for each column.
DEVICE void invert(Square (&squares)[BLOCKS]) {
    __shared__ __align__(16) float matrix[CHUNK][CHUNK + 8];
    int warp = warp_index(), own = threadIdx.x % CHUNK;
    auto for_each_element = [&](auto visit) {
#pragma unroll
        for (int d = 0; d < BLOCKS; ++d)
            if (d <= warp)
                for_each(squares[d], [&](float& value, int row, int column) {
                    visit(value, matrix[warp * 16 + row][(warp - d) * 16 + column]);
                });
    };
    for_each_element([](float& value, float& element) { element = value; });
    __syncthreads();
    // Half of the threads solve. Blocks differ in which, so that all of an SM's schedulers get some.
    bool solves = threadIdx.x / CHUNK == blockIdx.x % 2;
    // Right of the diagonal the inverse is zero, so a warp starts at its first column.
    int first = own / WARP_SIZE * WARP_SIZE;
#pragma unroll 1
    for (int top = 0; top < CHUNK; top += 16) {
        bool has_work = solves && top >= first;
        float column[16];
#pragma unroll
        for (int row = 0; row < 16; ++row) column[row] = top + row == own;
        if (has_work) {
#pragma unroll 1
            for (int earlier = first; earlier < top; earlier += 4) {
#pragma unroll
                for (int row = 0; row < 16; ++row) {
                    auto weights = load_vector<4, true>(&matrix[top + row][earlier], 4);
#pragma unroll
                    for (int i = 0; i < 4; ++i) column[row] -= weights.at[i] * matrix[earlier + i][own];
                }
            }
#pragma unroll
            for (int row = 1; row < 16; ++row) {
#pragma unroll
                for (int i = 0; i < row; i += 4) {
                    auto weights = load_vector<4, true>(&matrix[top + row][top + i], 4);
#pragma unroll
                    for (int j = 0; j < 4; ++j)
                        if (i + j < row) column[row] -= weights.at[j] * column[i + j];
                }
            }
        }
        // These rows of L are not needed again, and make room for those of the inverse.
        __syncthreads();
#pragma unroll
        for (int row = 0; row < 16; ++row)
            if (has_work) matrix[top + row][own] = column[row];
    }
    __syncthreads();
    for_each_element([](float& value, float& element) { value = element; });
}

DEVICE void store(Fragment (&triangle)[SQUARES][WARP_SIZE], const Square (&squares)[BLOCKS]) {
#pragma unroll
    for (int d = 0; d < BLOCKS; ++d) {
        FragmentA a = to_fragment<ELEMENT>(squares[d].half[0], squares[d].half[1]);
        if (d <= warp_index())
            triangle[square(warp_index(), warp_index() - d)][lane_index()] = {{a.at[0], a.at[1], a.at[2], a.at[3]}};
    }
}

DEVICE void gate_values(const Chunk& chunk, ValueCopy& copy) {
    for (int slab = 0; slab < ceil_div(VALUE_SIZE, 32); ++slab) {
        Slab<float> values = widened(chunk.load<VALUE_SIZE>(chunk.call.values, warp_index(), slab));
        Slab<float> gates = widened(chunk.load<WRITE_WIDTH>(chunk.call.write_gates, warp_index(), slab));
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            int channel = slab_channel(slab);
            multiply(values.rows[i], gates.rows[i]);
            store_vector<true>(&copy.at[slab_row(warp_index(), i)][channel], convert<ELEMENT>(values.rows[i]),
                               VALUE_SIZE - channel);
        }
    }
}

KERNEL prepare(Call call, Prepared prepared, Summary* summaries) {
    release_next_kernel();
    call.wait_for_offsets();
    call.settle_offsets();
    Piece piece = call.piece(blockIdx.x / call.heads, CHUNK);
    Chunk chunk = {call, call.span(piece.span), piece.step, int(blockIdx.x % call.heads)};
    if constexpr (SUMMARIZED_EARLY) chunk.prefetch(call.queries), chunk.prefetch(call.keys), chunk.prefetch(call.log_decays);
    wait_for_previous_kernel();
    if (!chunk.has(0) || chunk.sequence.is_padding) return;

    Record& record = prepared.records[blockIdx.x];
    float write = chunk.head_gate<WRITE_WIDTH>(call.write_gates, threadIdx.x % CHUNK, 1);
    Rows rows = {};
    if constexpr (COPIES_KEYS) decay_then_multiply(chunk, rows, record, prepared.keys[blockIdx.x], summaries[blockIdx.x]);
    else multiply_then_decay(chunk, rows, record);
    if constexpr (COPIES_VALUES) gate_values(chunk, prepared.values[blockIdx.x]);
    if (threadIdx.x < CHUNK) record.write[threadIdx.x] = write;
    store(record.triangles[0], rows.scores);
    if constexpr (DELTA) {
        invert(rows.overlaps);
        store(record.triangles[DELTA], rows.overlaps);
    }
}
