// Adds up the sums of a product that was split along `k`, and finishes them. A thread takes one pair of one row.
#include "product.cuh"

KERNEL join_splits(const __grid_constant__ Product p) {
    constexpr int BATCH = 8;
    release_next_kernel();
    wait_for_previous_kernel();
    int row = blockIdx.x, pair = blockIdx.y * THREADS + threadIdx.x;
    if (pair >= p.pairs) return;
    Epilogue epilogue(p, pair);
    Epilogue::Row loaded = epilogue.load(row);

    float2 sums = {};
    for (int first = 0; first < p.splits; first += BATCH) {
        float2 batch[BATCH] = {};
#pragma unroll
        for (int i = 0; i < BATCH; ++i)
            if (first + i < p.splits) batch[i] = p.partial_sums[(i64(first + i) * p.rows + row) * p.pairs + pair];
#pragma unroll
        for (float2 part : batch) sums.x += part.x, sums.y += part.y;
    }
    epilogue.store(loaded, sums);
}
