// The kernels that change a table.
#include "slots.cuh"

// While keys are claimed, slots only go from free to taken. Threads with the same key try the same slots in the
// same order, so the first that is not another key's becomes theirs.
DEVICE u64 claim(const Table& table, Probe start, const u64& failures) {
    // A full table would have every key walk its whole way, for a claim that is going to be undone.
    auto gives_up = [&](Probe at) { return at.left < start.left - 8 && latest(failures) > 0; };
    Probe probe = start;
    probe.left = 0;
    int slot = 0;
    WORD held = EMPTY;
    bool gave_up = false;
    auto keep_first = [&](Probe at, int free, WORD mark) {
        if (probe.left == 0) probe = at, slot = free, held = mark;
    };
    Entry entry = table.search<true>(start, keep_first, [&](Probe at) { return gave_up = gives_up(at); });
    if (entry.slot >= 0) return entry.slot * 4 + FOUND;
    while (probe.left > 0 && !gave_up) {
        u64 place = probe.bucket * BUCKET_SLOTS + slot;
        if (held == EMPTY || held == REMOVED) {
            WORD before = atomicCAS(&table.key(place), held, probe.stored);
            if (before == held) return place * 4 + (held == EMPTY ? TOOK_EMPTY : TOOK_REMOVED);
            held = before;
        }
        if (held == probe.stored) return place * 4 + FOUND;
        if (++slot == BUCKET_SLOTS) {
            slot = 0;
            probe.advance(table.buckets);
            gave_up = gives_up(probe);
        }
        if (probe.left > 0) held = latest(table.key(probe.bucket * BUCKET_SLOTS + slot));
    }
    return FAILED;
}

KERNEL table_claim(Table table, const KEY* keys, const VALUE* values, u64* places, u64* tally, i64 count) {
    int emptied = 0, reused = 0;
    each_key(keys, count, [&](i64 index, WORD key, bool exists) {
        WORD value = values && exists ? values[index] : 0;
        u64 place = claim(table, Probe(key, exists, table.buckets), tally[FAILED - 1]);
        int outcome = exists ? place % 4 : FOUND;
        if (exists) places[index] = place;
        if (values && (outcome == TOOK_EMPTY || outcome == TOOK_REMOVED)) table.publish_value(place / 4, value);
        emptied += outcome == TOOK_EMPTY;
        reused += outcome == TOOK_REMOVED;
        int failed = __popc(__ballot_sync(ALL_LANES, outcome == FAILED));
        if (failed > 0 && lane_index() == 0) atomicAdd(&tally[FAILED - 1], u64(failed));
    });
    count_into(tally[TOOK_EMPTY - 1], emptied);
    count_into(tally[TOOK_REMOVED - 1], reused);
}

// The steps of an assignment elect the last of equal keys in their slot's value.
enum Step : int { UNDO, ADD, CLEAR, CONTEND, ELECT, WRITE };

KERNEL table_settle(Table table, const u64* places, const VALUE* values, u8* is_last, i64 count, Step step, Fault fault) {
    i64 index = thread_in_grid();
    if (index >= count || places[index] % 4 == FAILED) return;
    u64 slot = places[index] / 4, outcome = places[index] % 4;
    if (slot >= table.slots()) return fault.raise();
    WORD& value = table.value(slot);
    if (step == ADD) atomicAdd(&value, values ? WORD(values[index]) : WORD(1));
    if (step == CLEAR) table.publish_value(slot, 0);
    if (step == CONTEND) atomicMax(&value, WORD(index));
    if (step == ELECT) is_last[index] = value == index;
    if (step == WRITE && is_last[index]) value = values[index];
    if (step == UNDO && outcome != FOUND) {
        value = 0;
        table.key(slot) = outcome == TOOK_EMPTY ? EMPTY : REMOVED;
    }
}

KERNEL table_remove(Table table, const KEY* keys, u64* tally, WORD* values, i64 count) {
    int removed = 0;
    each_key(keys, count, [&](i64 index, WORD key, bool exists) {
        Probe probe(key, exists, table.buckets);
        i64 slot = table.find<true>(probe).slot;
        bool is_ours = slot >= 0 && atomicCAS(&table.key(slot), probe.stored, REMOVED) == probe.stored;
        if (STRIDE == 2 && exists) values[index] = is_ours ? table.value(slot) : 0;
        if (STRIDE == 2 && is_ours) table.publish_value(slot, 0);
        removed += is_ours;
    });
    count_into(*tally, removed);
}
