// A hash table's memory, and the probing that every table shares. It mirrors slots.rs.
#pragma once
#include "buckets.cuh"

constexpr int BUCKET_WORDS = 64 / sizeof(WORD), BUCKET_SLOTS = BUCKET_WORDS / STRIDE;
constexpr WORD EMPTY = 0, REMOVED = ~WORD(0);

enum Outcome : int { FOUND, TOOK_EMPTY, TOOK_REMOVED, FAILED };

// A key's way through the buckets.
struct Probe {
    WORD stored;
    u64 bucket, hash;
    int left;

    // A key that does not exist has no way.
    DEVICE Probe(WORD key, bool exists, u64 buckets) : hash(mix_bits(key)) {
        bool is_special = key == EMPTY || key == REMOVED;
        stored = is_special ? 1 + (key & 1) : key;
        bucket = is_special ? buckets : __umul64hi(hash, buckets);
        left = !exists ? 0 : is_special ? 1 : min(buckets, u64(MOST_PROBES));
    }

    DEVICE void advance(u64 buckets) {
        bucket += 1 + __umul64hi(mix_bits(hash), buckets - 1);
        bucket -= bucket >= buckets ? buckets : 0;
        --left;
    }
};

struct Entry {
    i64 slot;
    WORD value;
};

struct Table {
    WORD* words;
    u64 buckets;

    DEVICE u64 slots() const { return (buckets + 1) * BUCKET_SLOTS; }
    DEVICE WORD& key(u64 slot) const { return words[slot * STRIDE]; }
    DEVICE WORD& value(u64 slot) const { return words[slot * STRIDE + STRIDE - 1]; }

    // Walks until the key or an empty slot, and every lane of the warp must call it. If the table CHANGES meanwhile,
    // the value is of no use. `at_free(probe, slot, held)` is called for the first free slot of each bucket, and
    // `gives_up(probe)` before each later bucket.
    template <bool CHANGES, class AtFree, class GivesUp> DEVICE Entry search(Probe probe, AtFree at_free, GivesUp gives_up) const {
        using Bucket = Vector<WORD, BUCKET_WORDS>;
        Entry entry = {-1, 0};
        while (__any_sync(ALL_LANES, probe.left > 0)) {
            Bucket bucket = read_bucket<CHANGES>(reinterpret_cast<const Bucket*>(words), probe.left > 0 ? i64(probe.bucket) : NO_BUCKET);
            if (probe.left == 0) continue;
            int match = -1, free = -1;
            bool has_empty = false, is_free_empty = false;
#pragma unroll
            for (int i = BUCKET_SLOTS - 1; i >= 0; --i) {
                WORD held = bucket.at[i * STRIDE];
                if (held == probe.stored) match = i, entry.value = bucket.at[i * STRIDE + STRIDE - 1];
                if (held == EMPTY || held == REMOVED) free = i, is_free_empty = held == EMPTY;
                has_empty |= held == EMPTY;
            }
            if (match >= 0) entry.slot = probe.bucket * BUCKET_SLOTS + match;
            else if (free >= 0) at_free(probe, free, is_free_empty ? EMPTY : REMOVED);
            probe.advance(buckets);
            if (match >= 0 || has_empty || gives_up(probe)) probe.left = 0;
        }
        return entry;
    }

    template <bool CHANGES> DEVICE Entry find(Probe probe) const {
        return search<CHANGES>(probe, [](Probe, int, WORD) {}, [](Probe) { return false; });
    }

    // A search may be reading the slot.
    DEVICE void publish_value(u64 slot, WORD word) const { *static_cast<volatile WORD*>(&value(slot)) = word; }
};

// Adds each thread's count to `tally`. Every thread of the block must call it.
DEVICE void count_into(u64& tally, int count) {
    count = block_reduce(count, Sum());
    if (count > 0 && threadIdx.x == 0) atomicAdd(&tally, u64(count));
}
