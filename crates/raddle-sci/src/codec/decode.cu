// Decodes a block, patches its escapes in, and checks it. The planes have fixed places, so their loads wait for nothing.
#include "codec.cuh"

constexpr int TURNS = BLOCK_GROUPS / THREADS;

// The exponents of four codes. A permutation picks among 8 bytes, so a third chooses between two of them.
DEVICE u32 look_up(const u64 (&codebook)[2], u32 codes) {
    u32 lower = __byte_perm(u32(codebook[0]), u32(codebook[0] >> 32), codes & 0x7777);
    u32 upper = __byte_perm(u32(codebook[1]), u32(codebook[1] >> 32), codes & 0x7777);
    return __byte_perm(lower, upper, (codes >> 1 & 0x4444) | 0x3210);
}

DEVICE void store_group(Value* values, Group group, i64 valid) {
    if (valid >= GROUP) {
        *reinterpret_cast<Group*>(values) = group;
        return;
    }
#pragma unroll
    for (int i = 0; i < GROUP; ++i)
        if (i < valid) values[i] = group.at[i * sizeof(Value) / 4] >> i * sizeof(Value) % 4 * 8;
}

KERNEL decode(const u8* payload, Value* values, u8* damaged, i64 bytes, i64 count, Header header, Fault fault) {
    Sections sections(payload, count);
    values += sections.first_group * GROUP;
    count -= sections.first_group * GROUP;
    auto group_at = [](int turn) { return turn * THREADS + int(threadIdx.x); };

    Entry entry = *sections.entry();
    u64 length = sections.header()[1];
    Pair rests[TURNS];
    u32 codes[TURNS];
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
        int group = min(group_at(turn), sections.groups - 1);
        rests[turn] = sections.load_rest(group);
        codes[turn] = sections.codes()[group];
    }

    int escapes = entry.extent & 0xffff;
    bool is_plain = escapes == PLAIN;
    u64 end = sections.fixed_bytes() + 4 * ((entry.extent >> 16) + (is_plain ? sections.plain_words() : escapes));
    bool is_whole = end <= length && length <= bytes;
    is_plain &= is_whole;
    if (is_plain || !is_whole) escapes = 0;
    const u32* extras = sections.extras() + (entry.extent >> 16);
    u32 record = threadIdx.x < escapes ? extras[threadIdx.x] : 0;

    u64 checksum = 0;
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
        int group = group_at(turn);
        if (group >= sections.groups) break;
        Key key(group);
        checksum += key.rest(rests[turn]) + key.codes(codes[turn]);
        Pair exponents;
        if (is_plain) {
            u32 high = reinterpret_cast<const High*>(extras)[group];
            checksum += key.extra(high);
            Pair lows = spread_bits<4>(codes[turn]), highs = spread_bits<HIGH_BITS>(high);
            exponents = {highs.at[0] << 4 | lows.at[0], highs.at[1] << 4 | lows.at[1]};
        } else {
            exponents = {look_up(entry.codebook, codes[turn]), look_up(entry.codebook, codes[turn] >> 16)};
        }
        store_group(values + group * GROUP, Split{exponents, rests[turn]}.joined(), count - group * GROUP);
    }

    for (int index = threadIdx.x; index < escapes; index += THREADS)
        checksum += Key(index).extra(index < THREADS ? record : extras[index]);
    if (blockIdx.x == 0 && threadIdx.x < 16) checksum += sections.header()[threadIdx.x] != header.word(threadIdx.x, length);
    // Its barriers also put the patches after the stores above.
    is_whole &= block_reduce(checksum, Sum()) + entry.seal(blockIdx.x) == entry.checksum;

    for (int index = threadIdx.x; is_whole && index < escapes; index += THREADS) {
        u32 patch = index < THREADS ? record : extras[index];
        if (patch >> 16 < min(count, i64(BLOCK_GROUPS * GROUP))) values[patch >> 16] = patch;
    }
    if (threadIdx.x == 0) {
        damaged[blockIdx.x] = !is_whole;
        if (RAISES && !is_whole) fault.raise();
    }
}
