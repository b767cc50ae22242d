// A thread moves one integer.
#include "launch.cuh"

KERNEL take(const i32* values, const i32* indices, i32* out, int entries, int rows, Fault fault) {
    release_next_kernel();
    wait_for_previous_kernel();
    int row = blockIdx.x * THREADS + threadIdx.x;
    if (row < rows) out[row] = values[fault.bounded(indices[row], entries)];
}
