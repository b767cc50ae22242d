// Kernels with one mistake each, which `mode` 1 repairs. A comment with the kernel's name marks the line that
// must be reported, or for a race both lines.
#include "test.cuh"

TEST(past_the_end) {
    data[961 - mode + TID] = 1;  // past_the_end
}

TEST(before_the_start) {
    data[TID] = input[TID - 1 + mode];  // before_the_start
}

TEST(past_a_shared_array) {
    __shared__ int first[THREADS], second[THREADS];
    first[TID] = 1, second[TID] = 2;
    __syncthreads();
    int value = first[TID + 1 - mode];  // past_a_shared_array
    data[TID] = value + second[THREADS - 1 - TID];
}

TEST(past_a_local_array) {
    int own[16];
    for (int i = 0; i < 16; ++i) own[i] = input[i];
    data[TID] = own[input[16 - mode]];  // past_a_local_array
}

TEST(misaligned) {
    *reinterpret_cast<int4*>(data + 4 * TID + 2 + 2 * mode) = {1, 2, 3, 4};  // misaligned
}

TEST(writes_an_input) {
    (mode ? data : const_cast<int*>(input))[TID] = 1;  // writes_an_input
}

TEST(unwritten_global) {
    if (TID != 9 || mode) fresh[TID] = 1;
    __syncthreads();
    data[TID] = fresh[TID];  // unwritten_global
}

TEST(unwritten_shared) {
    __shared__ u16 halves[2 * THREADS];
    halves[2 * TID] = 1;
    if (TID != 40 || mode) halves[2 * TID + 1] = 1;
    __syncthreads();
    data[TID] = reinterpret_cast<int*>(halves)[TID];  // unwritten_shared
}

TEST(unwritten_local) {
    int own[16];
    for (int i = 0; i < 15 + mode; ++i) own[i] = input[i];
    data[TID] = own[TID % 16];  // unwritten_local
}

TEST(missing_barrier) {
    __shared__ int words[THREADS];
    words[TID] = 0;
    __syncthreads();
    words[TID] = TID;  // missing_barrier
    if (mode) __syncthreads();
    data[TID] = words[TID ^ 32];  // missing_barrier
}

TEST(missing_warp_barrier) {
    __shared__ int words[THREADS];
    words[TID] = TID;  // missing_warp_barrier
    if (mode) __syncwarp();
    data[TID] = words[TID ^ 1];  // missing_warp_barrier
}

// All lanes read, but only the first half of each warp meets the writer.
TEST(one_reader_left_out) {
    __shared__ int words[WARPS];
    if (lane_index() == 0) words[warp_index()] = 1;
    __syncwarp();
    data[TID] = words[warp_index()];  // one_reader_left_out
    if (lane_index() != 20 || mode) __syncwarp(mode ? ALL_LANES : ~(1 << 20));
    if (lane_index() == 0) relaxed(words[warp_index()]) = 2;  // one_reader_left_out
}

TEST(blocks_overlap) {
    data[blockIdx.x * (THREADS - 1 + mode) + TID] = 1;  // blocks_overlap
}

TEST(flag_without_fence) {
    if (TID > 0) return;
    if (blockIdx.x == 0) {
        data[1] = 7;  // flag_without_fence
        if (mode) __threadfence();
        relaxed(data[0]) = 1;
    } else {
        while (!relaxed(data[0])) {}
        __threadfence();
        data[2] = data[1];  // flag_without_fence
    }
}

TEST(fence_of_the_block_only) {
    if (TID > 0) return;
    if (blockIdx.x == 0) {
        data[1] = 7;  // fence_of_the_block_only
        __threadfence();
        atomicExch(data, 1);
    } else {
        while (!atomicAdd(data, 0)) {}
        if (mode) __threadfence();
        else __threadfence_block();
        data[2] = data[1];  // fence_of_the_block_only
    }
}

TEST(flag_without_acquire) {
    if (TID > 0) return;
    if (blockIdx.x == 0) {
        data[1] = 7;  // flag_without_acquire
        release_gpu(data, 1);
    } else {
        while (!(mode ? acquire_gpu(data) : relaxed(data[0]))) {}
        data[2] = data[1];  // flag_without_acquire
    }
}

TEST(atomics_of_the_block_only) {
    if (mode) atomicAdd(data, 1);
    else atomicAdd_block(data, 1);  // atomics_of_the_block_only
}

TEST(reads_before_the_wait) {
    int early = input[TID];
    if (mode) wait_for_previous_kernel();
    int late = relaxed(data[TID]);  // reads_before_the_wait
    wait_for_previous_kernel();
    fresh[TID] = early + late;
}

TEST(non_coherent_after_the_wait) {
    int early = load_non_coherent(input + TID);
    wait_for_previous_kernel();
    fresh[TID] = early + (mode ? data[TID] : load_non_coherent(data + TID));  // non_coherent_after_the_wait
}

TEST(non_coherent_own_write) {
    data[TID] = 1;
    __syncthreads();
    fresh[TID] = mode ? data[TID ^ 1] : load_non_coherent(data + (TID ^ 1));  // non_coherent_own_write
}

TEST(waits_for_too_few_copies) {
    __shared__ int4 stages[2][THREADS];
    for (int stage = 0; stage < 2; ++stage) {
        copy_async(shared_address(&stages[stage][TID]), input + 4 * TID, true);
        commit_copies();
    }
    wait_for_copies<1>();
    data[TID] = stages[1 - mode][TID].y;  // waits_for_too_few_copies
    wait_for_copies<0>();
}

TEST(barrier_before_the_copies_wait) {
    __shared__ int4 vectors[THREADS];
    copy_async(shared_address(&vectors[TID]), input + 4 * TID, true);
    commit_copies();
    if (mode) wait_for_copies<0>();
    __syncthreads();
    data[TID] = vectors[TID ^ 32].y;  // barrier_before_the_copies_wait
}

TEST(overwrites_the_source_of_a_copy) {
    __shared__ int4 vectors[THREADS];
    copy_async(shared_address(&vectors[TID]), data + TID / 2 * 4, true);
    commit_copies();
    if (mode) wait_for_copies<0>();
    __syncthreads();
    data[TID] = 1;  // overwrites_the_source_of_a_copy
    wait_for_copies<0>();
}

// The first block knows that the second has counted itself, but not that the third has.
TEST(resets_a_counter_too_soon) {
    if (TID > 0) return;
    if (blockIdx.x == 2) while (!relaxed(data[1])) {}
    if (blockIdx.x > 0) {
        atomicAdd(data, 1);  // resets_a_counter_too_soon
        return;
    }
    while (!relaxed(data[0])) {}
    relaxed(data[1]) = 1;
    if (mode) while (relaxed(data[0]) < 2) {}
    __threadfence();
    data[0] = 0;  // resets_a_counter_too_soon
}

TEST(barrier_of_some_lanes) {
    if (TID < 48 + 16 * mode) __syncthreads();  // barrier_of_some_lanes
    data[TID] = 1;
}

TEST(barriers_in_two_branches) {
    if (TID < 32 + 32 * mode) {
        data[TID] = __syncthreads_count(input[TID]);  // barriers_in_two_branches
    } else {
        __syncthreads();  // barriers_in_two_branches
    }
}

TEST(product_of_half_a_warp) {
    Accumulator sums = {};
    FragmentA a = {{u32(input[TID])}};
    if (lane_index() < 16 + 16 * mode) multiply_add<bf16>(sums, a, {{1, 2}});  // product_of_half_a_warp
    data[TID] = __float_as_int(sums.at[0]);
}

TEST(crossed_barriers) {
    asm volatile("bar.sync %0, 64;" ::"r"(mode ? 1 : 1 + warp_index()));  // crossed_barriers
}

// The card holds four of the five blocks at a time.
TEST(waits_for_a_block_with_no_room) {
    if (TID > 0) return;
    release_gpu(data + blockIdx.x, 1);
    while (!acquire_gpu(data + 4 - mode)) {}  // waits_for_a_block_with_no_room
}

TEST(counts_past_its_end) {
    for (u32 i = 0; i != 7 + mode; i += 2) relaxed(data[TID]) = i;  // counts_past_its_end
}

TEST(traps) {
    if (TID == 33 && !mode) __trap();  // traps
}
