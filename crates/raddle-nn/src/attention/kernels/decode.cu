// Attention for one query a sequence, split along the context (Flash-Decoding, Dao et al. 2023).
//
// The query heads that share a KV head are the rows of one product, so each key is read once. Slices of the
// context are dealt out in turn to every warp of every split, and a second kernel merges the splits.
#include "partial.cuh"
#include "portable.cuh"

constexpr int BLOCK_HEADS = 16, HEAD_VECTORS = HEAD_SIZE / 8;

// A warp's tokens in a step. Packed ones are small, so it takes more to keep the memory busy.
#ifdef CODE_BITS
constexpr int STEP = 2 * SLICE;
using StepSlices = Slices<STEP>;
#else
constexpr int STEP = SLICE;
using StepSlices = Slice;
#endif

#ifdef PAGE_SIZE
// The sequences, from the first on, that decode.
DEVICE int decoding(const Attention& a) {
    const Packing& chunks = a.query_packing;
    return chunks.offsets ? a.fault.bounded(chunks.offsets[0], chunks.latest_start + 1) : chunks.tokens;
}
DEVICE Band band_of(const Attention& a, int sequence) {
    Range context = a.context(sequence);
    return Band::at({}, 1, {sequence, 1}, context, a.reach, context.count - 1);
}
#else
DEVICE int decoding(const Attention& a) { return a.batch; }
DEVICE Band band_of(const Attention& a, int sequence) { return a.query_band({sequence}, 1); }
#endif

// How contexts are divided. All get `least` splits, which together fill the card. A long one gets up to `most`,
// so that it does not hold up a batch of short ones.
struct Splits {
    // [sequences, heads, most]
    Partial* partials;
    int least, most;

    DEVICE int of(const Band& band) const { return min(max(ceil_div(band.end() - band.begin(), 1024), least), most); }
};

struct Shared {
    HeadTile<BLOCK_HEADS> queries;
    // No warp touches another's until the end, so the loop has no barrier.
    union {
        struct {
            ColumnTile<STEP> keys[2], values[2];
        } ring;
        Partial partials[BLOCK_HEADS];
    } of_warps[WARPS];
};

// One split of up to BLOCK_HEADS heads.
DEVICE void attend_split(const Attention& a, Splits plan, Shared& shared, int sequence, int head_tile, int split) {
    int group = a.group(), group_tiles = ceil_div(group, BLOCK_HEADS);
    int kv_head = head_tile / group_tiles, in_group = head_tile % group_tiles * BLOCK_HEADS;
    int heads = min(BLOCK_HEADS, group - in_group);
    i64 first_head = i64(sequence) * a.heads + kv_head * group + in_group;

    Band band = band_of(a, sequence);
    int length = band.end(), splits = plan.of(band), stride = splits * WARPS * STEP;
    if (split >= splits) return;
    int token = (band.begin() / STEP + warp_index() * splits + split) * STEP;
    auto slice_at = [&](int token) { return StepSlices(a, band, token, kv_head, a.keys, a.values); };
    StepSlices first_slice = slice_at(token), second_slice = slice_at(token + stride);
    const T* queries = a.queries.at(Token{band.batch, band.rows.start}, kv_head * group + in_group);
#ifndef CODE_BITS
    first_slice.prefetch(), second_slice.prefetch();
#endif
    wait_for_previous_kernel();

    auto& ring = shared.of_warps[warp_index()].ring;
    for (int vector = threadIdx.x; vector < BLOCK_HEADS * HEAD_VECTORS; vector += THREADS) {
        int head = vector / HEAD_VECTORS, column = vector % HEAD_VECTORS * 8;
        copy_async(shared_address(shared.queries.vector(head, column)), queries + head * pitch(a.queries.head_stride) + column,
                   head < heads);
    }
    auto fetch = [&](int token, int stage, const StepSlices& slice) {
        if (token < length) slice.fetch(ring.keys[stage], ring.values[stage], 0);
        commit_copies();
    };
    fetch(token, 0, first_slice);
    fetch(token + stride, 1, second_slice);
    wait_for_copies<1>();
    __syncthreads();

    // Memory sets the pace here, so the highest score may as well have a share of exactly 1.
    RunningAttention<0> running;
    for (int stage = 0; token < length; token += stride, stage ^= 1) {
        StepSlices next = slice_at(token + 2 * stride);
        running.add(shared.queries, 0, ring.keys[stage], ring.values[stage], a.scale, [&](auto& scores) {
#pragma unroll
            for (int i = 0; i < STEP / 2; ++i) {
                int key = token + i / 4 * 8 + Accumulator::column(i);
                if (key < band.low || key >= length) scores[i / 4].at[i % 4] = -infinity();
            }
        });
        __syncwarp();
        fetch(token + 2 * stride, stage, next);
        wait_for_copies<1>();
        __syncwarp();
    }
    unmix_rows(running.mixed);

#pragma unroll
    for (int half = 0; half < 2; ++half) {
        Partial& partial = shared.of_warps[warp_index()].partials[Accumulator::row(2 * half)];
        float sum = running.softmax.total(half);
        if (Accumulator::column(0) == 0) partial.peak = running.softmax.peak[half], partial.sum = sum;
#pragma unroll
        for (int i = 0; i < HEAD_VECTORS; ++i)
            *reinterpret_cast<float2*>(partial.mixed + 8 * i + Accumulator::column(0)) = {
                running.mixed[i].at[2 * half], running.mixed[i].at[2 * half + 1]};
    }
    __syncthreads();
    for (int first = threadIdx.x * 4; first < heads * HEAD_SIZE; first += THREADS * 4) {
        int head = first / HEAD_SIZE, column = first % HEAD_SIZE;
        Piece piece;
#pragma unroll
        for (auto& of_warp : shared.of_warps) piece.add(Piece::of(of_warp.partials[head], column));
        if (splits == 1) piece.store_result(a, first_head + head, column);
        else piece.store(plan.partials[(first_head + head) * plan.most + split], column);
    }
}

// Merges the splits of one head. Teams of threads share them out, so that all their loads are in flight at once.
DEVICE void merge_splits(const Attention& a, const Partial* partials, int splits, i64 head) {
    constexpr int TEAM_THREADS = HEAD_SIZE / 4, TEAMS = THREADS / TEAM_THREADS, BATCH = 9;
    __shared__ Partial of_teams[TEAMS];
    int team = threadIdx.x / TEAM_THREADS, column = threadIdx.x % TEAM_THREADS * 4;
    Piece piece;
    if (team < TEAMS) {
        for (int first = team; first < splits; first += BATCH * TEAMS) {
            Piece batch[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; ++i)
                if (first + i * TEAMS < splits) batch[i] = Piece::of(partials[first + i * TEAMS], column);
#pragma unroll
            for (const Piece& other : batch) piece.add(other);
        }
        piece.store(of_teams[team], column);
    }
    __syncthreads();
    if (team > 0) return;
#pragma unroll
    for (int other = 1; other < TEAMS; ++other) piece.add(Piece::of(of_teams[other], column));
    piece.store_result(a, head, column);
}

// Blocks with nothing to do leave without waiting, but for the first: a kernel must not end before the one
// before it, as the next one waits for it alone.
DEVICE void keep_kernel_order() {
    if (blockIdx.x + blockIdx.y + blockIdx.z == 0) wait_for_previous_kernel();
}

KERNEL attention_decode(const __grid_constant__ Attention a, Splits plan) {
    release_next_kernel();
    if (blockIdx.x < decoding(a))
        attend_split(a, plan, dynamic_shared<Shared>(), blockIdx.x, blockIdx.y, blockIdx.z);
    keep_kernel_order();
}

KERNEL attention_merge(const __grid_constant__ Attention a, Splits plan) {
    release_next_kernel();
    int sequence = blockIdx.x / a.heads;
    int splits = sequence < decoding(a) ? plan.of(band_of(a, sequence)) : 1;
    if (splits == 1) return keep_kernel_order();
    wait_for_previous_kernel();
    merge_splits(a, plan.partials + i64(blockIdx.x) * plan.most, splits, blockIdx.x);
}
