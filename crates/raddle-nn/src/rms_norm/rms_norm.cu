// A block normalizes one row.
#include "row_norm.cuh"

KERNEL rms_norm(const INPUT* x, const WEIGHT* weight, OUTPUT* out, int width, float eps) {
    release_next_kernel();
    RowNorm<WEIGHT> norm(weight, width, eps);
    wait_for_previous_kernel();
    i64 start = i64(blockIdx.x) * width;
    norm.apply(out + start, x + start);
}
