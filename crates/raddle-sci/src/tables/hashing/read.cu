// The kernels that only read a table.
#include "slots.cuh"

KERNEL table_find(Table table, const KEY* __restrict__ keys, u8* __restrict__ found, VALUE* __restrict__ values, i64 count) {
    each_key(keys, count, [&](i64 index, WORD key, bool exists) {
        Entry entry = table.find<false>(Probe(key, exists, table.buckets));
        if (exists) found[index] = entry.slot >= 0;
        if (exists && STRIDE == 2) values[index] = entry.value;
    });
}

DEVICE bool is_in_use(const Table& table, u64 slot) {
    return slot < table.slots() && table.key(slot) != EMPTY && table.key(slot) != REMOVED;
}

KERNEL count_items(Table table, i64* of_blocks) {
    int count = __syncthreads_count(is_in_use(table, thread_in_grid()));
    if (threadIdx.x == 0) of_blocks[blockIdx.x] = count;
}

KERNEL list_items(Table table, const i64* before_blocks, KEY* keys, VALUE* values, i64 count, Fault fault) {
    u64 slot = thread_in_grid();
    if (before_blocks[gridDim.x] != count) return fault.raise();
    i64 index = before_blocks[blockIdx.x] + block_sums(is_in_use(table, slot)).before;
    if (!is_in_use(table, slot)) return;
    keys[index] = slot < table.buckets * BUCKET_SLOTS ? table.key(slot) : table.key(slot) == 1 ? EMPTY : REMOVED;
    if (STRIDE == 2) values[index] = table.value(slot);
}
