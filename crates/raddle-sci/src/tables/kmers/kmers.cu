// The k-mer filter. It mirrors scheme.rs. A block keeps its stretch of sequence as one bit plane for each bit of a
// code, so any 32 letters are one shift of each plane. It hashes each m-mer and s-mer once, and a thread then takes RUN
// neighbouring windows, which mostly share a shard.
#include "grid.cuh"

using Block = Vector<u64, 4>;

constexpr int TILE = THREADS * RUN, MMERS = KMER - MMER + 1, SMERS = KMER - SMER + 1;
// A thread's hashes, in whole vectors, and the words that cover every position which is hashed.
constexpr int MMERS_READ = ceil_div(RUN + MMERS - 1, 2) * 2, SMERS_READ = ceil_div(RUN + SMERS - 1, 4) * 4;
constexpr int HASHED = TILE + WARP_SIZE, PLANE_WORDS = HASHED / 32 + 2;

struct Tile {
    alignas(16) u64 mmers[HASHED];
    alignas(16) u32 smers[HASHED];
    // The last plane marks the bytes that are no letter.
    u32 planes[PLANES + 1][PLANE_WORDS];

    template <int LENGTH> DEVICE u32 plane(int index, int at) const {
        return __funnelshift_r(planes[index][at / 32], planes[index][at / 32 + 1], at) & ~0u >> (32 - LENGTH);
    }

    template <int LENGTH> DEVICE u64 hash(int at) const {
        if constexpr (LENGTH > 32) {
            return mix_bits(hash<32>(at)) + mix_bits(hash<32>(at + LENGTH - 32));
        } else {
            auto pair = [](u32 low, u32 high) { return u64(high) << 32 | low; };
            u32 low = plane<LENGTH>(0, at), high = plane<LENGTH>(1, at);
            u64 key = pair(low, high);
            if constexpr (PLANES > 2) key = mix_bits(mix_bits(key) + pair(plane<LENGTH>(2, at), plane<LENGTH>(3, at))) ^ plane<LENGTH>(4, at);
            if constexpr (CANONICAL) key = min(key, pair(__brev(low) >> (32 - LENGTH), __brev(~high) >> (32 - LENGTH)));
            return u32(key) * 0xbf58476d1ce4e5b9ull + (key >> 32) * 0x94d049bb133111ebull + 0x9e3779b97f4a7c15ull;
        }
    }

    DEVICE bool is_kmer(int at) const {
        constexpr int HALF = KMER > 32 ? 32 : KMER;
        return (plane<HALF>(PLANES, at) | plane<HALF>(PLANES, at + KMER - HALF)) == 0;
    }
};

// An s-mer's hash has a byte for each word of a block.
DEVICE u32 bit_of(u32 smer, int word) { return __byte_perm(smer, 0, 0x4440 + word); }

// Calls `visit(i, is_kmer, shard, smers)` for each of the thread's windows, where `smers` are its SMERS hashes.
template <class Visit> DEVICE void each_window(const u8* sequence, i64 windows, u64 shards, Visit visit) {
    __shared__ Tile tile;
    i64 start = i64(blockIdx.x) * TILE;
    // All of a thread's bytes travel together.
    u32 bytes[ceil_div(32 * PLANE_WORDS, THREADS)];
#pragma unroll
    for (int first = 0; first < 32 * PLANE_WORDS; first += THREADS) {
        int at = first + threadIdx.x;
        bytes[first / THREADS] = at < 32 * PLANE_WORDS && start + at < windows + KMER - 1 ? sequence[start + at] : 0;
    }
#pragma unroll
    for (int first = 0; first < 32 * PLANE_WORDS; first += THREADS) {
        int at = first + threadIdx.x;
        if (at >= 32 * PLANE_WORDS) break;
        u32 byte = bytes[first / THREADS], letter = (byte & 0xdf) - 'A';
        u32 code = PLANES == 2 ? byte >> 1 : letter;
#pragma unroll
        for (int plane = 0; plane <= PLANES; ++plane) {
            u32 bits = __ballot_sync(ALL_LANES, plane < PLANES ? code >> plane & 1 : letter >= 26 || !(LETTERS >> letter & 1));
            if (lane_index() == 0) tile.planes[plane][at / 32] = bits;
        }
    }
    __syncthreads();
    for (int at = threadIdx.x; at < HASHED; at += THREADS) {
        tile.mmers[at] = tile.hash<MMER>(at);
        tile.smers[at] = tile.hash<SMER>(at) >> 32 & 0x3f3f3f3f;
    }
    __syncthreads();

    int first = threadIdx.x * RUN;
    auto mmers = *reinterpret_cast<const Vector<u64, MMERS_READ>*>(tile.mmers + first);
    auto smers = *reinterpret_cast<const Vector<u32, SMERS_READ>*>(tile.smers + first);
    // By van Herk's method: a window is the end of one stretch of MMERS hashes, and the start of the next.
    u64 onwards[RUN + MMERS - 1], so_far = ~0ull;
#pragma unroll
    for (int i = RUN + MMERS - 2; i >= 0; --i)
        onwards[i] = (i + 1) % MMERS == 0 || i == RUN + MMERS - 2 ? mmers.at[i] : min(mmers.at[i], onwards[i + 1]);
#pragma unroll
    for (int window = 0; window < RUN; ++window) {
        so_far = window % MMERS == 0 ? ~0ull : min(so_far, mmers.at[window + MMERS - 1]);
        u64 least = min(onwards[window], so_far);
        visit(window, tile.is_kmer(first + window), __umul64hi(least * 0x9e3779b97f4a7c15ull, shards), smers.at + window);
    }
}

KERNEL kmer_insert(Block* blocks, u64 shards, const u8* sequence, i64 windows) {
    Block pending = {};
    u64 pending_shard = 0;
    auto flush = [&] {
        if (pending.at[0] == 0) return;
#pragma unroll
        for (int word = 0; word < 4; ++word) atomicOr(&blocks[pending_shard].at[word], pending.at[word]);
        pending = {};
    };
    each_window(sequence, windows, shards, [&](int, bool is_kmer, u64 shard, const u32* smers) {
        if (!is_kmer) return;
        if (shard != pending_shard) flush();
        pending_shard = shard;
#pragma unroll
        for (int i = 0; i < 4 * SMERS; ++i) pending.at[i % 4] |= 1ull << bit_of(smers[i / 4], i % 4);
    });
    flush();
}

KERNEL kmer_query(const Block* __restrict__ blocks, u64 shards, const u8* __restrict__ sequence, i64 windows, u8* found) {
    Vector<u8, RUN> results;
    each_window(sequence, windows, shards, [&](int window, bool is_kmer, u64 shard, const u32* smers) {
        Block block = blocks[shard];
        u32 all = is_kmer;
#pragma unroll
        for (int i = 0; i < 4 * SMERS; ++i) all &= block.at[i % 4] >> bit_of(smers[i / 4], i % 4);
        results.at[window] = all;
    });
    i64 first = thread_in_grid() * RUN;
    if (first + RUN <= windows) store_vector<true>(found + first, results, RUN);
    else if (first < windows) store_vector<false>(found + first, results, windows - first);
}
