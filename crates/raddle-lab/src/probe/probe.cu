// Kernels that keep the memory or the tensor cores as busy as they can be.
#include "mma.cuh"
#include "reduce.cuh"

// A block sums one row of `vectors` vectors.
KERNEL probe_read(const uint4* words, u32* sums, int vectors) {
    constexpr int BATCH = 8;
    words += i64(blockIdx.x) * vectors;
    u32 sum = 0;
    for (int first = threadIdx.x; first < vectors; first += BATCH * THREADS) {
        uint4 batch[BATCH] = {};
#pragma unroll
        for (int i = 0; i < BATCH; ++i)
            if (first + i * THREADS < vectors) batch[i] = words[first + i * THREADS];
#pragma unroll
        for (uint4 vector : batch) sum += vector.x + vector.y + vector.z + vector.w;
    }
    sum = block_reduce(sum, Sum{});
    if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

// Each warp adds the product of a matrix of ones and a matrix of its block's value to CHAINS sums, `rounds` times.
KERNEL probe_multiply(const float* values, float* sums, int rounds) {
    constexpr int CHAINS = 8;
    u32 ones = pack<bf16>(1, 1), value = pack<bf16>(values[blockIdx.x], values[blockIdx.x]);
    Accumulator chains[CHAINS] = {};
    // Chains that started alike would be merged by the compiler.
#pragma unroll
    for (int i = 0; i < CHAINS; ++i) chains[i].at[0] = i;
    for (int round = 0; round < rounds; ++round) {
#pragma unroll
        for (Accumulator& chain : chains) multiply_add<bf16>(chain, {{ones, ones, ones, ones}}, {{value, value}});
    }
    float sum = 0;
#pragma unroll
    for (int i = 0; i < CHAINS; ++i) sum += chains[i].at[0] - i + chains[i].at[1] + chains[i].at[2] + chains[i].at[3];
    sum = block_reduce(sum, Sum{});
    if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}
