// Encodes in two passes. All but a block's extras have fixed places. Those wait in the workspace until the sums of their
// lengths are known, since a block that waited for the ones before it would keep its SM from reading.
#include "codec.cuh"

static_assert(THREADS == EXPONENTS, "a thread stands for an exponent, and its escapes are listed together");
constexpr int TURNS = BLOCK_GROUPS / THREADS;

// The words that the workspace has for each block's extras.
constexpr int MOST_EXTRAS = BLOCK_GROUPS * HIGH_BITS / 4;

KERNEL encode(const Value* values, const u8* given_codebook, u8* payload, u32* all_extras, i64* lengths, i64 count) {
    // An exponent's code, or ESCAPE. Adding four of them, 4 bits apart, keeps the codes and the escapes apart.
    constexpr u32 ESCAPE = 1 << 16;
    __shared__ u32 code_of[EXPONENTS];
    __shared__ Ranking<u32> ranking;
    __shared__ int escapes_of_warp[WARPS];

    Sections sections(payload, count);
    values += sections.first_group * GROUP;
    count -= sections.first_group * GROUP;
    auto group_at = [](int turn) { return turn * THREADS + int(threadIdx.x); };
    auto load = [&](int turn) { return load_group(values + group_at(turn) * GROUP, count - group_at(turn) * GROUP); };

    Group groups[TURNS];
    if (count >= BLOCK_GROUPS * GROUP) {
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn) groups[turn] = reinterpret_cast<const Group*>(values)[group_at(turn)];
    } else {
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn) groups[turn] = load(turn);
    }
    if constexpr (HAS_CODEBOOK) {
        if (threadIdx.x < CODES) ranking.codebook[threadIdx.x] = given_codebook[threadIdx.x];
    } else {
        ranking.clear();
        code_of[threadIdx.x] = 0;
    }
    __syncthreads();

    Split splits[TURNS];
    u64 checksum = 0;
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
        splits[turn] = Split::of(groups[turn]);
        if (group_at(turn) >= sections.groups) continue;
        sections.store_rest(group_at(turn), splits[turn].rest);
        checksum += Key(group_at(turn)).rest(splits[turn].rest);
#pragma unroll
        for (int i = 0; i < GROUP && !HAS_CODEBOOK; ++i) atomicAdd(&code_of[splits[turn].exponent(i)], 1);
    }

    int code = CODES;
    if constexpr (HAS_CODEBOOK) {
#pragma unroll
        for (int i = CODES - 1; i >= 0; --i) code = ranking.codebook[i] == threadIdx.x ? i : code;
    } else {
        __syncthreads();
        code = ranking.place(code_of[threadIdx.x]);
    }
    code_of[threadIdx.x] = code < CODES ? code : ESCAPE;
    __syncthreads();

    u32 codes[TURNS], escaped[TURNS];
    int own_escapes = 0;
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
        Pair sums = {};
#pragma unroll
        for (int i = 0; i < GROUP; ++i) sums.at[i / 4] += code_of[splits[turn].exponent(i)] << i % 4 * 4;
        codes[turn] = __byte_perm(sums.at[0], sums.at[1], 0x5410);
        escaped[turn] = group_at(turn) < sections.groups ? __byte_perm(sums.at[0], sums.at[1], 0x7632) : 0;
        own_escapes += __popc(escaped[turn]);
    }
    int up_to_here = warp_prefix_sum(own_escapes);
    if (lane_index() == WARP_SIZE - 1) escapes_of_warp[warp_index()] = up_to_here;
    __syncthreads();
    int escapes = 0, next_escape = up_to_here - own_escapes;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) {
        escapes += escapes_of_warp[warp];
        next_escape += warp < warp_index() ? escapes_of_warp[warp] : 0;
    }
    bool is_plain = escapes > sections.plain_words();
    int words = min(escapes, sections.plain_words());

#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
        if (is_plain || group_at(turn) >= sections.groups) continue;
        sections.codes()[group_at(turn)] = codes[turn];
        checksum += Key(group_at(turn)).codes(codes[turn]);
    }

    // Both ways read the values again, from the cache, so that the common path need not hold them.
    u32* extras = all_extras + i64(blockIdx.x) * MOST_EXTRAS;
    if (is_plain) {
#pragma unroll 2
        for (int turn = 0; group_at(turn) < sections.groups; ++turn) {
            Pair exponents = Split::of(load(turn)).exponents;
            u32 low = gather_bits<4>(exponents), high = gather_bits<HIGH_BITS>({exponents.at[0] >> 4, exponents.at[1] >> 4});
            sections.codes()[group_at(turn)] = low;
            reinterpret_cast<High*>(extras)[group_at(turn)] = high;
            checksum += Key(group_at(turn)).codes(low) + Key(group_at(turn)).extra(high);
        }
    } else if (own_escapes > 0) {
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn) {
#pragma unroll 1
            for (u32 left = escaped[turn]; left != 0; left &= left - 1, ++next_escape) {
                int place = group_at(turn) * GROUP + (__ffs(left) - 1) / 4;
                u32 record = place << 16 | (place < count ? values[place] : 0);
                extras[next_escape] = record;
                checksum += Key(next_escape).extra(record);
            }
        }
    }

    checksum = block_reduce(checksum, Sum());
    if (threadIdx.x == 0) {
        const u64* codebook = reinterpret_cast<const u64*>(ranking.codebook);
        *sections.entry() = {{codebook[0], codebook[1]}, is_plain ? PLAIN : escapes, checksum};
        lengths[blockIdx.x] = words;
    }
}

// A warp moves one block's extras to their place, and seals its entry.
KERNEL place_extras(u8* payload, const u32* all_extras, const i64* starts, i64 count, int blocks, Header header) {
    int block = blockIdx.x * WARPS + warp_index();
    if (block >= blocks) return;
    Sections sections(payload, count, block, blocks);
    i64 start = starts[block], end = starts[block + 1];
#pragma unroll 8
    for (int word = lane_index(); word < end - start; word += WARP_SIZE)
        sections.extras()[start + word] = all_extras[i64(block) * MOST_EXTRAS + word];
    if (lane_index() == 0) {
        Entry entry = *sections.entry();
        entry.extent |= start << 16;
        entry.checksum += entry.seal(block);
        *sections.entry() = entry;
    }
    if (block == blocks - 1 && lane_index() < 16) sections.header()[lane_index()] = header.word(lane_index(), sections.fixed_bytes() + 4 * end);
}
