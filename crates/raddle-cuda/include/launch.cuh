// A thread's place in its launch, the launch's place among its neighbours, and faults.
#pragma once
#include "numbers.cuh"

constexpr int WARP_SIZE = 32;
constexpr int WARPS = THREADS / WARP_SIZE;
constexpr u32 ALL_LANES = 0xffffffffu;

// The blocks that an SM must have registers for. With no bound, the assembler would spill for the sake of more.
#ifndef RESIDENT_BLOCKS
#define RESIDENT_BLOCKS 1
#endif
#define KERNEL extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_BLOCKS) void

DEVICE int lane_index() { return threadIdx.x % WARP_SIZE; }
DEVICE int warp_index() { return threadIdx.x / WARP_SIZE; }

// The launch's dynamic shared memory, seen as a T.
template <class T> DEVICE T& dynamic_shared() {
    if constexpr (alignof(T) > 128) {
        extern __shared__ __align__(1024) unsigned char swizzled_shared_bytes[];
        return *reinterpret_cast<T*>(swizzled_shared_bytes);
    } else {
        extern __shared__ __align__(128) unsigned char dynamic_shared_bytes[];
        return *reinterpret_cast<T*>(dynamic_shared_bytes);
    }
}

// Lets the next kernel start, if it is a dependent launch. This publishes no data.
DEVICE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Returns once the previous kernel has ended and its writes are visible. Before it, a dependent launch may
// read only its early operands, and write nothing. What earlier kernels write must not be `const
// __restrict__`, which would let the compiler move its loads above this wait.
DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The word through which a kernel reports a bad index. The host raises it at its next wait.
struct Fault {
    u32* word;

    DEVICE void raise() const { *static_cast<volatile u32*>(word) = 1; }

    // The same with no branch.
    DEVICE void raise_if(bool is_bad) const {
        asm volatile("{\n.reg .pred bad;\nsetp.ne.b32 bad, %0, 0;\n@bad st.volatile.u32 [%1], 1;\n}" ::"r"(int(is_bad)), "l"(word) : "memory");
    }

    // For a wait for other blocks that was given up.
    DEVICE void raise_stall() const { *static_cast<volatile u32*>(word) = 2; }

    // `index` if it is in [0, size). Otherwise 0, with the fault raised.
    DEVICE int bounded(int index, int size) const {
        if (u32(index) < u32(size)) return index;
        raise();
        return 0;
    }
};
