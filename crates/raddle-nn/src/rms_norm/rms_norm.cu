// A block normalizes one row.
#include "row_norm.cuh"

KERNEL rms_norm(const X* x, const W* weight, Y* out, int width, float eps) {
    release_next_kernel();
    RowNorm<W> norm(weight, width, eps);
    wait_for_previous_kernel();
    i64 start = i64(blockIdx.x) * width;
    norm.apply(out + start, x + start);
}
