// Attention for many queries of a sequence. A block takes QUERIES of them for one head, 16 to a warp, and
// passes the keys and values that they see through two buffers of TOKENS tokens.
#include "attention.cuh"

constexpr int QUERIES = 16 * WARPS;

struct Shared {
    Tile<T, QUERIES, HEAD_SIZE> queries;
    Tile<T, TOKENS, HEAD_SIZE> keys[2], values[2];
};

// A block's queries. Padding counts as one more sequence, which has no tokens.
struct QueryTile {
    int sequence, first_row, count, first_position;

    DEVICE static QueryTile find(const Attention& a, int tile) {
        for (int chunk = 0, start = a.decoding_rows(); chunk <= a.chunks; ++chunk) {
            bool is_padding = chunk == a.chunks;
            int sequence = a.decoding + chunk, end = is_padding ? a.rows : a.query_offsets[chunk + 1];
            int length = is_padding ? end - start : a.length(sequence);
            if (end < start || end > a.rows || end - start > length) {
                a.fault.raise();
                break;
            }
            int first_row = start + tile * QUERIES;
            if (first_row < end)
                return {sequence, first_row, min(QUERIES, end - first_row), length - (end - first_row)};
            tile -= ceil_div(end - start, QUERIES);
            start = end;
        }
        return {};
    }
};

KERNEL attention_prefill(const __grid_constant__ Attention a) {
    wait_for_previous_kernel();
    // The last queries see the most, so they start first.
    int head = blockIdx.x % a.heads;
    QueryTile tile = QueryTile::find(a, (gridDim.x - 1 - blockIdx.x) / a.heads);
    if (tile.count == 0) return;
    int end = tile.sequence == a.decoding + a.chunks ? 0 : tile.first_position + tile.count;
    Context context = {a, tile.sequence, head / (a.heads / a.kv_heads), max(0, tile.first_position + 1 - a.window),
                       end};
    auto head_of_row = [&](int row) { return (i64(tile.first_row + row) * a.heads + head) * HEAD_SIZE; };

    Shared& shared = dynamic_shared<Shared>();
    for (int vector = threadIdx.x; vector < QUERIES * HEAD_VECTORS; vector += THREADS) {
        int row = vector / HEAD_VECTORS, column = vector % HEAD_VECTORS * 8;
        copy_async(shared_address(shared.queries.vector(row, column)), a.queries + head_of_row(row) + column,
                   row < tile.count);
    }
    int own_slice = warp_index() * SLICE;
    static_assert(WARPS * SLICE >= TOKENS, "a warp copies at most one slice");
    auto fetch = [&](int token, int stage, i64 offset) {
        if (own_slice < TOKENS && token < end)
            context.fetch_slice(shared.keys[stage], shared.values[stage], own_slice, token + own_slice, offset);
        commit_copies();
    };
    int first_token = context.begin / TOKENS * TOKENS;
    fetch(first_token, 0, context.slice_offset(first_token + own_slice));

    RunningAttention running;
    int own_row = warp_index() * 16, own_position = tile.first_position + own_row;
    for (int token = first_token, stage = 0; token < end; token += TOKENS, stage ^= 1) {
        i64 next_offset = context.slice_offset(token + TOKENS + own_slice);
        wait_for_copies<0>();
        __syncthreads();
        fetch(token + TOKENS, stage ^ 1, next_offset);
        if (token > own_position + 15) continue;
        bool masked = token + TOKENS - 1 > own_position || token + a.window <= own_position + 15;
        running.add(shared.queries, own_row, shared.keys[stage], shared.values[stage], a.scale, masked,
                    [&](int half, int row) {
                        return u32(own_position + Accumulator::row(2 * half) - token - row) < u32(a.window);
                    });
    }
    wait_for_copies<0>();
    release_next_kernel();

#pragma unroll
    for (int half = 0; half < 2; ++half) {
        float factor = normalizer(running.total(half));
        int row = own_row + Accumulator::row(2 * half);
        if (row >= tile.count) continue;
        u32* out = reinterpret_cast<u32*>(a.out + head_of_row(row) + Accumulator::column(0));
#pragma unroll
        for (int i = 0; i < HEAD_VECTORS; ++i)
            out[4 * i] = pack<T>(running.mixed[i].at[2 * half] * factor, running.mixed[i].at[2 * half + 1] * factor);
    }
}
