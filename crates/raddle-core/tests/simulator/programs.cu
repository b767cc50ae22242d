// Correct kernels that use what the shipped ones do not: calls, locks, and blocks that wait for each other.
#include "test.cuh"

struct Pair {
    u16 small;
    i64 large;
};

__noinline__ __device__ Pair fibonacci(int n) {
    if (n < 2) return {1, n};
    Pair a = fibonacci(n - 1), b = fibonacci(n - 2);
    return {u16(a.small + b.small + 1), a.large + b.large};
}

TEST(recursion) {
    Pair result = fibonacci(TID % 11);
    data[TID] = result.large * 1000 + result.small;
}

__noinline__ __device__ void twice(int* word) { *word *= 2; }
__noinline__ __device__ void negate(int* word) { *word = -*word; }
__device__ void (*changes[2])(int*) = {twice, negate};
__constant__ short offsets[3] = {100, -200, 300};

// One generic pointer is to local memory, one to shared and one to global.
TEST(pointers) {
    __shared__ int words[THREADS];
    int own;
    int* word = TID % 3 == 0 ? &own : TID % 3 == 1 ? words + TID : fresh + TID;
    *word = input[TID];
    changes[TID % 2](word);
    data[TID] = *word + offsets[TID % 3];
}

TEST(branches) {
    int steps = 0;
    for (int n = TID + 1; n != 1; ++steps) n = n % 2 ? 3 * n + 1 : n / 2;
    switch (TID % 8) {
        case 0: data[TID] = steps; break;
        case 1: atomicAdd(data + TID, steps); break;
        case 2: atomicMax(data + TID, steps); break;
        case 3: atomicOr(data + TID, steps); break;
        case 4: atomicXor(data + TID, steps); break;
        case 5: atomicExch(data + TID, steps); break;
        case 6: atomicCAS(data + TID, 0, steps); break;
        default: atomicSub(data + TID, -steps);
    }
}

// The halves of a warp shuffle at different instructions, first apart and then with each other.
TEST(diverged_shuffles) {
    int value = input[TID];
    if (lane_index() < 16) {
        value = __shfl_xor_sync(0x0000ffff, value, 1);
        data[TID] = __shfl_xor_sync(ALL_LANES, value, 16);
    } else {
        value = __shfl_down_sync(0xffff0000, value, 0);
        atomicAdd(data + TID, __shfl_xor_sync(ALL_LANES, -value, 16));
    }
}

// Lanes of one warp compete too, so the holder must run while its neighbours spin.
TEST(spin_lock) {
    if (TID % 8 > 0) return;
    while (atomicCAS(data, 0, 1) != 0) {}
    __threadfence();
    data[2 + data[1]++] = blockIdx.x * THREADS + TID;
    __threadfence();
    atomicExch(data, 0);
}

// Each block adds its sum to that of the block before it.
TEST(chained_scan) {
    int sum = block_reduce(input[blockIdx.x * THREADS + TID], Sum{});
    if (TID > 0) return;
    if (blockIdx.x > 0) {
        while (!acquire_gpu(data + 100 + blockIdx.x - 1)) __nanosleep(20);
        sum += data[blockIdx.x - 1];
    }
    data[blockIdx.x] = sum;
    release_gpu(data + 100 + blockIdx.x, 1);
}

// The block that arrives last reads what all threads of the others wrote, and resets the counter.
TEST(last_block_sums) {
    fresh[blockIdx.x * THREADS + TID] = input[blockIdx.x * THREADS + TID];
    __syncthreads();
    bool last = false;
    if (TID == 0) {
        __threadfence();
        last = atomicAdd(data + THREADS, 1) == gridDim.x - 1;
        __threadfence();
    }
    if (!__syncthreads_or(last)) return;
    if (TID == 1) data[THREADS] = 0;
    for (int block = 0; block < gridDim.x; ++block) data[TID] += fresh[block * THREADS + TID];
}

// One warp hands values to the other through named barriers, and gets an answer through a flag.
TEST(producer_and_consumer) {
    __shared__ int values[WARP_SIZE], answer, answered;
    if (TID == 0) answered = 0;
    for (int round = 0; round < 3; ++round) {
        if (warp_index() == 0) {
            values[TID] = input[round * WARP_SIZE + TID];
            asm volatile("bar.arrive 1, 64;" ::: "memory");
            asm volatile("bar.sync 2, 64;" ::: "memory");
        } else {
            asm volatile("bar.sync 1, 64;" ::: "memory");
            data[lane_index()] += values[WARP_SIZE - 1 - lane_index()];
            asm volatile("bar.arrive 2, 64;" ::: "memory");
        }
    }
    if (TID == WARP_SIZE) answer = 42, release_cta(&answered, 1);
    if (TID == 0) {
        while (!acquire_cta(&answered)) {}
        data[WARP_SIZE] = answer;
    }
}

// A tile whose row i is (1, i, 0, 0...), times its transpose.
TEST(tile_product) {
    __shared__ Tile<bf16, 16, 16> tile;
    if (TID < 32) *reinterpret_cast<Vector<bf16, 8>*>(fresh + 4 * TID) = {{narrow<bf16>(1), narrow<bf16>(TID / 2)}};
    __syncthreads();
    if (TID < 32) copy_async(shared_address(tile.vector(TID / 2, TID % 2 * 8)), fresh + 4 * TID, TID % 2 == 0);
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
    Accumulator sums = {};
    multiply_add<bf16>(sums, tile.load_a(0, 0), tile.load_b(0, 0).half[warp_index()]);
    for (int i = 0; i < 4; ++i) data[Accumulator::row(i) * 16 + warp_index() * 8 + Accumulator::column(i)] = sums.at[i];
}

TEST(branch_table) {
    asm("{ table: .branchtargets one, two, end; mov.b32 %0, 0; brx.idx %1, table;"
        "one: add.s32 %0, %0, 1; two: add.s32 %0, %0, 2; end: }"
        : "=&r"(data[TID])
        : "r"(TID % 3));
}

// Many volatile reads with no write between them, which are no wait.
TEST(long_search) {
    int sum = 0;
    if (TID == 0) for (int i = 0; i < 30000; ++i) sum += relaxed(data[1]) + 1;
    if (TID == 0) data[0] = sum;
}

// Words `mode` apart, in global and in shared memory.
TEST(strides) {
    __shared__ int words[1024];
    int value = input[TID * mode];  // global stride
    relaxed(words[TID * mode]) = value;  // shared stride
    __shared__ int4 vectors[1024];
    vectors[TID * mode] = {value, value, value, value};  // vector stride
    __syncthreads();
    data[TID] = vectors[0].x;  // broadcast
}
