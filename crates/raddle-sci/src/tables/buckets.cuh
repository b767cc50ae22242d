// Random reads of whole buckets.
#pragma once
#include "grid.cuh"

constexpr i64 NO_BUCKET = -1;

// The bucket that this lane names. Every lane of the warp must call it. If other threads write to buckets meanwhile,
// it CHANGES, and each word is then the old or the new one.
//
// The card's rate of random reads counts requests and not bytes. So neighbouring lanes read the pieces of one bucket
// in one instruction, and then hand them to its owner.
template <bool CHANGES, class Bucket> DEVICE Bucket read_bucket(const Bucket* buckets, i64 index) {
    using Piece = Vector<u64, 2>;
    constexpr int PIECES = sizeof(Bucket) / sizeof(Piece);
    int place = lane_index() % PIECES;
    Piece pieces[PIECES] = {};
#pragma unroll
    for (int owner = 0; owner < PIECES; ++owner) {
        i64 named = __shfl_sync(ALL_LANES, index, owner, PIECES);
        const Piece* source = reinterpret_cast<const Piece*>(buckets + named) + place;
        if (named == NO_BUCKET) continue;
        if constexpr (CHANGES)
            asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];" : "=l"(pieces[owner].at[0]), "=l"(pieces[owner].at[1]) : "l"(source));
        else pieces[owner] = *source;
    }
#pragma unroll
    for (int mask = 1; mask < PIECES; mask *= 2) {
#pragma unroll
        for (int low = 0; low < PIECES; ++low) {
            if (low & mask) continue;
            bool is_upper = place & mask;
            Piece received = exchange_lanes(is_upper ? Piece(pieces[low]) : Piece(pieces[low + mask]), mask);
            if (is_upper) pieces[low] = received;
            else pieces[low + mask] = received;
        }
    }
    Bucket bucket;
    memcpy(&bucket, pieces, sizeof(bucket));
    return bucket;
}

// Calls `visit(index, key, exists)` for the keys of a grid that has fewer threads than keys. Warps stay whole, and
// each key is read a turn ahead.
template <class Key, class Visit> DEVICE void each_key(const Key* keys, i64 count, Visit visit) {
    auto key_at = [&](i64 index) { return index < count ? keys[index] : Key(0); };
    Key next = key_at(thread_in_grid());
#pragma unroll 1
    for (i64 index = thread_in_grid(); index - lane_index() < count; index += threads_in_grid()) {
        Key key = next;
        next = key_at(index + threads_in_grid());
        visit(index, key, index < count);
    }
}
