// Steps that several operators take between their own kernels.
#include "grid.cuh"

KERNEL clear(u32* words, i64 count) {
    if (thread_in_grid() < count) words[thread_in_grid()] = 0;
}

// One block is enough, as the values are the totals of other kernels' blocks.
KERNEL sums_before(i64* values, i64 count) {
    constexpr int RUN = 4;
    i64 carried = 0;
    for (i64 start = 0; start < count; start += RUN * THREADS) {
        i64 first = start + RUN * threadIdx.x, own[RUN], sum = 0;
#pragma unroll
        for (int i = 0; i < RUN; ++i) sum += own[i] = first + i < count ? values[first + i] : 0;
        BlockSums sums = block_sums(sum);
        sum = carried + sums.before;
#pragma unroll
        for (int i = 0; i < RUN; sum += own[i++])
            if (first + i < count) values[first + i] = sum;
        carried += sums.total;
    }
    if (threadIdx.x == 0) values[count] = carried;
}
