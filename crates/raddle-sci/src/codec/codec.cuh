// The payload's layout and a group's bits, as `payload.rs` and `block.rs` define them. WIDE is bf16, and otherwise E5M2.
#pragma once
#include "reduce.cuh"

constexpr int GROUP = 8, BLOCK_GROUPS = 2048, CODES = 16, EXPONENTS = 256;
constexpr int HIGH_BITS = WIDE ? 4 : 1;
constexpr u32 PLAIN = 0xffff, EACH_BYTE = 0x01010101;

using Value = pick_type<WIDE, u16, u8>;
using High = pick_type<WIDE, u32, u8>;
using Group = Vector<u32, sizeof(Value) * GROUP / 4>;
// A byte for each value of a group, or the two words of its signs and mantissas.
using Pair = Vector<u32, 2>;

struct Header {
    u64 words[16];

    // Word `index` of the header of a payload of `length` bytes, where this is that of an empty one.
    DEVICE u64 word(int index, u64 length) const {
        u64 plain = 0;
#pragma unroll
        for (int i = 0; i < 16; ++i) plain = i == index ? words[i] : plain;
        return index == 1 ? length : index == 2 ? plain ^ mix_bits(0) ^ mix_bits(length) : plain;
    }
};

struct alignas(16) Entry {
    u64 codebook[2], extent, checksum;

    DEVICE u64 seal(u64 block) const {
        return mix_bits(mix_bits(mix_bits(block ^ codebook[0]) ^ codebook[1]) ^ extent);
    }
};

// The parts of a payload, as one of its blocks sees them.
struct Sections {
    u8 *payload, *rest;
    i64 all_groups, first_group;
    int block, groups;

    DEVICE Sections(const u8* bytes, i64 values, int block = blockIdx.x, int blocks = gridDim.x)
        : payload(const_cast<u8*>(bytes)), block(block) {
        all_groups = (values + 4 * GROUP - 1) / (4 * GROUP) * 4;
        first_group = i64(block) * BLOCK_GROUPS;
        groups = min(all_groups - first_group, i64(BLOCK_GROUPS));
        rest = payload + sizeof(Header) + blocks * sizeof(Entry);
    }

    template <class T> DEVICE T* plane(int bytes_before) const {
        return reinterpret_cast<T*>(rest + all_groups * bytes_before) + first_group;
    }
    DEVICE u64* header() const { return reinterpret_cast<u64*>(payload); }
    DEVICE Entry* entry() const { return reinterpret_cast<Entry*>(payload + sizeof(Header)) + block; }
    DEVICE u32* codes() const { return plane<u32>(WIDE ? 8 : 3); }
    DEVICE u32* extras() const { return codes() - first_group + all_groups; }
    DEVICE i64 fixed_bytes() const { return reinterpret_cast<u8*>(extras()) - payload; }
    DEVICE int plain_words() const { return groups * HIGH_BITS / 4; }

    DEVICE Pair load_rest(int group) const {
        if constexpr (WIDE) return plane<Pair>(0)[group];
        else return {plane<u16>(0)[group], plane<u8>(2)[group]};
    }
    DEVICE void store_rest(int group, Pair words) const {
        if constexpr (WIDE) plane<Pair>(0)[group] = words;
        else plane<u16>(0)[group] = words.at[0], plane<u8>(2)[group] = words.at[1];
    }
};

// The group at `values`, of which only `valid` exist. The others are zeros.
DEVICE Group load_group(const Value* values, i64 valid) {
    if (valid >= GROUP) return *reinterpret_cast<const Group*>(values);
    Group group = {};
#pragma unroll
    for (int i = 0; i < GROUP; ++i)
        if (i < valid) group.at[i * sizeof(Value) / 4] |= u32(values[i]) << i * sizeof(Value) % 4 * 8;
    return group;
}

// The low BITS of each byte, side by side.
template <int BITS> DEVICE u32 gather_bits(Pair bytes) {
#pragma unroll
    for (u32& word : bytes.at) {
        word &= EACH_BYTE * ((1 << BITS) - 1);
        word = (word | word >> (8 - BITS)) & 0x00010001 * ((1 << 2 * BITS) - 1);
        word = (word | word >> (16 - 2 * BITS)) & ((1 << 4 * BITS) - 1);
    }
    return bytes.at[0] | bytes.at[1] << 4 * BITS;
}

// Its inverse.
template <int BITS> DEVICE Pair spread_bits(u32 bits) {
    Pair bytes = {bits & ((1 << 4 * BITS) - 1), bits >> 4 * BITS};
#pragma unroll
    for (u32& word : bytes.at) {
        word = (word | word << (16 - 2 * BITS)) & 0x00010001 * ((1 << 2 * BITS) - 1);
        word = (word | word << (8 - BITS)) & EACH_BYTE * ((1 << BITS) - 1);
    }
    return bytes;
}

// The bits of `ones` where `mask` has ones, and otherwise those of `zeros`.
DEVICE u32 blend(u32 mask, u32 ones, u32 zeros) { return (ones & mask) | (zeros & ~mask); }

// A group's exponents apart from its signs and mantissas.
struct Split {
    Pair exponents, rest;

    template <int WORDS> DEVICE static Split of(Vector<u32, WORDS> group) {
        Split split;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            if constexpr (WORDS == 4) {
                u32 low = __byte_perm(group.at[2 * half], group.at[2 * half + 1], 0x6420);
                u32 high = __byte_perm(group.at[2 * half], group.at[2 * half + 1], 0x7531);
                split.exponents.at[half] = blend(EACH_BYTE, low >> 7, high << 1);
                split.rest.at[half] = blend(EACH_BYTE << 7, high, low);
            } else {
                split.exponents.at[half] = group.at[half] >> 2 & EACH_BYTE * 0x1f;
            }
        }
        if constexpr (WORDS == 2) split.rest = {gather_bits<2>(group), gather_bits<1>({group.at[0] >> 7, group.at[1] >> 7})};
        return split;
    }

    DEVICE Group joined() const {
        Vector<u32, 4> words;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            if constexpr (WIDE) {
                u32 low = blend(EACH_BYTE << 7, exponents.at[half] << 7, rest.at[half]);
                u32 high = blend(EACH_BYTE << 7, rest.at[half], exponents.at[half] >> 1);
                words.at[2 * half] = __byte_perm(low, high, 0x5140);
                words.at[2 * half + 1] = __byte_perm(low, high, 0x7362);
            } else {
                words.at[half] = spread_bits<1>(rest.at[1]).at[half] << 7 | (exponents.at[half] & EACH_BYTE * 0x1f) << 2 |
                                 spread_bits<2>(rest.at[0]).at[half];
            }
        }
        Group group;
#pragma unroll
        for (int i = 0; i < sizeof(Group) / 4; ++i) group.at[i] = words.at[i];
        return group;
    }

    DEVICE u32 exponent(int index) const { return __byte_perm(exponents.at[index / 4], 0, 0x4440 + index % 4); }
};

// The factors of a group's words in its block's checksum.
struct Key {
    u32 odd;

    DEVICE Key(int group) {
        u32 key = (group + 1) * 0x9e3779b1u;
        key = (key ^ key >> 15) * 0x85ebca6bu;
        odd = (key ^ key >> 13) | 1;
    }
    DEVICE u64 rest(Pair words) const { return u64(words.at[0]) * odd + u64(words.at[1]) * (odd * 0xc2b2ae35u); }
    DEVICE u64 codes(u32 word) const { return u64(word) * (odd * 0x27d4eb2fu); }
    DEVICE u64 extra(u32 word) const { return u64(word) * (odd * 0x165667b1u); }
};

// Ranks the exponents that occur. Few do, so they are first listed, and each is then compared with that list alone.
template <class Count> struct Ranking {
    Count keys[EXPONENTS];
    int listed;
    alignas(8) u8 codebook[CODES];

    // A barrier must follow.
    DEVICE void clear() {
        if (threadIdx.x == 0) listed = 0;
        if (threadIdx.x < CODES) codebook[threadIdx.x] = 0;
    }

    // Thread e of 256 brings the count of exponent e, and gets its code, or CODES or more if it has none.
    // A barrier must come before others read the codebook.
    DEVICE int place(Count count) {
        Count key = count << 8 | (EXPONENTS - 1 - threadIdx.x);
        if (count > 0) keys[atomicAdd(&listed, 1)] = key;
        __syncthreads();
        if (count == 0) return CODES;
        int rank = 0;
        for (int i = 0; i < listed; ++i) rank += keys[i] > key;
        if (rank < CODES) codebook[rank] = threadIdx.x;
        return rank;
    }
};
