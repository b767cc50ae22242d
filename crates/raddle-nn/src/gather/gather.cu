// Copies one row of the table for each index. A thread moves eight elements.
#include "launch.cuh"

KERNEL gather(const ELEMENT* table, const i32* indices, float* out, int entries, int width, Fault fault) {
    release_next_kernel();
    wait_for_previous_kernel();
    int row = blockIdx.x, column = (blockIdx.y * THREADS + threadIdx.x) * 8;
    bool is_padding = indices[row] == -1;
    int entry = is_padding ? 0 : fault.bounded(indices[row], entries);
    auto stored = load_vector<8, ALIGNED>(table + i64(entry) * width + column, is_padding ? 0 : width - column);
    store_vector<ALIGNED>(out + i64(row) * width + column, convert<float>(stored), width - column);
}
