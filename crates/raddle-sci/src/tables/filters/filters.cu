// The cuckoo and Bloom filters. It mirrors blocks.rs.
#include "buckets.cuh"

using Block = Vector<u64, 4>;

DEVICE Block bloom_bits(u64 hash) {
    Block bits;
    u64 picks = mix_bits(hash);
#pragma unroll
    for (int word = 0; word < 4; ++word, picks >>= 10) bits.at[word] = 1ull << (picks & 31) | 1ull << (32 + (picks >> 5 & 31));
    return bits;
}

// Four lanes share a key, so that its four atomics travel together.
KERNEL bloom_insert(Block* blocks, u64 size, const KEY* keys, i64 count) {
    if (thread_in_grid() / 4 >= count) return;
    u64 hash = mix_bits(keys[thread_in_grid() / 4]), bits = 0;
    Block all = bloom_bits(hash);
#pragma unroll
    for (int word = 0; word < 4; ++word) bits = word == threadIdx.x % 4 ? all.at[word] : bits;
    atomicOr(&blocks[__umul64hi(hash, size)].at[threadIdx.x % 4], bits);
}

KERNEL bloom_query(const Block* __restrict__ blocks, u64 size, const KEY* __restrict__ keys, i64 count, u8* found) {
    each_key(keys, count, [&](i64 index, KEY key, bool exists) {
        u64 hash = mix_bits(key), missing = 0;
        Block block = read_bucket<false>(blocks, __umul64hi(hash, size)), bits = bloom_bits(hash);
#pragma unroll
        for (int word = 0; word < 4; ++word) missing |= bits.at[word] & ~block.at[word];
        if (exists) found[index] = missing == 0;
    });
}

// The top bit of the first of a word's four tags that is `tag`, and perhaps bits above it.
DEVICE u64 matches(u64 word, u32 tag) {
    constexpr u64 ONES = 0x0001000100010001;
    u64 difference = word ^ tag * ONES;
    return (difference - ONES) & ~difference & ONES << 15;
}

struct Seat {
    u64 bucket;
    u32 tag;

    DEVICE static Seat first(u64 key, u64 size) {
        u64 hash = mix_bits(key);
        return {__umul64hi(hash, size), 1 + __umulhi(u32(hash), 0xffff)};
    }

    DEVICE Seat other(u64 size) const {
        u64 mirror = __umul64hi(mix_bits(tag), size);
        return {mirror + (mirror < bucket ? size : 0) - bucket, tag};
    }
};

struct Cuckoo {
    Block* blocks;
    u64 size;

    DEVICE Seat resident(u64 bucket, int slot) const { return {bucket, u16(latest(blocks[bucket].at[slot / 4]) >> slot % 4 * 16)}; }

    DEVICE bool replace(Seat seat, u32 tag) const {
        for (u64& word : blocks[seat.bucket].at) {
            for (u64 seen = latest(word), found; (found = matches(seen, seat.tag));) {
                u64 before = atomicCAS(&word, seen, seen ^ u64(seat.tag ^ tag) << (__ffsll(found) - 16));
                if (before == seen) return true;
                seen = before;
            }
        }
        return false;
    }

    DEVICE bool take(Seat seat) const { return replace({seat.bucket, 0}, seat.tag); }

    // A tag is copied before it is overwritten. If another thread moved it meanwhile, there is a copy too many in its
    // two buckets, and any of them can go.
    DEVICE bool evict_for(u64 bucket, u32 tag, bool& is_contended) const {
#pragma unroll 1
        for (int slot = 0; slot < 16; ++slot) {
            Seat from = resident(bucket, slot), to = from.other(size);
            is_contended |= from.tag == 0;
            if (from.tag == 0 || !take(to)) continue;
            if (replace(from, tag)) return true;
            while (!replace(to, 0) && !replace(from, 0)) {}
            is_contended = true;
        }
        return false;
    }

    DEVICE bool insert(Seat seat) const {
        // Only other threads' progress makes it look again, so the bound is just a backstop.
#pragma unroll 1
        for (int round = 0; round < 1000; ++round) {
            if (take(seat) || take(seat.other(size))) return true;
            bool looks_again = false;
            // Its own two buckets, and then those one move from either.
#pragma unroll 1
            for (int next = -2; next < 32 && !(next >= 0 && looks_again); ++next) {
                u64 own = (next < 0 ? next + 2 : next / 16) ? seat.other(size).bucket : seat.bucket;
                if (!evict_for(next < 0 ? own : resident(own, next % 16).other(size).bucket, next < 0 ? seat.tag : 0, looks_again)) continue;
                if (next < 0) return true;
                looks_again = true;
            }
            if (!looks_again) break;
        }
        return false;
    }
};

KERNEL cuckoo_change(Block* blocks, u64 size, const KEY* keys, i64 count, u8* done, u64* tally, int removes) {
    Cuckoo filter = {blocks, size};
    u64 changes = 0;
    for (i64 index = thread_in_grid(); index < count; index += threads_in_grid()) {
        Seat seat = Seat::first(keys[index], size);
        changes += done[index] = removes ? filter.replace(seat, 0) || filter.replace(seat.other(size), 0) : filter.insert(seat);
    }
    changes = block_reduce(changes, Sum());
    if (threadIdx.x == 0) atomicAdd(tally, changes);
}

KERNEL cuckoo_query(const Block* __restrict__ blocks, u64 size, const KEY* __restrict__ keys, i64 count, u8* found) {
    each_key(keys, count, [&](i64 index, KEY key, bool exists) {
        Seat seat = Seat::first(key, size);
        auto is_in = [&](i64 bucket) {
            u64 any = 0;
#pragma unroll
            for (u64 word : read_bucket<false>(blocks, bucket).at) any |= matches(word, seat.tag);
            return any != 0;
        };
        bool is_in_first = is_in(seat.bucket), is_in_other = is_in(is_in_first ? NO_BUCKET : i64(seat.other(size).bucket));
        if (exists) found[index] = is_in_first || is_in_other;
    });
}
