// What the simulator's test kernels share.
#pragma once
#include "mma.cuh"
#include "reduce.cuh"

// Each buffer has 1,024 words. `data` starts as zeros, `input` counts up, and `fresh` is unwritten.
#define TEST(name) KERNEL name(int* data, const int* input, int* fresh, int mode)
#define TID int(threadIdx.x)

#define DEFINE_FLAG(scope)                                                                  \
    DEVICE void release_##scope(int* flag, int value) {                                     \
        asm volatile("st.release." #scope ".b32 [%0], %1;" ::"l"(flag), "r"(value) : "memory"); \
    }                                                                                       \
    DEVICE int acquire_##scope(int* flag) {                                                 \
        int value;                                                                          \
        asm volatile("ld.acquire." #scope ".b32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory"); \
        return value;                                                                       \
    }
DEFINE_FLAG(gpu)
DEFINE_FLAG(cta)

DEVICE volatile int& relaxed(int& word) { return word; }

DEVICE int load_non_coherent(const int* source) {
    int value;
    asm volatile("ld.global.nc.b32 %0, [%1];" : "=r"(value) : "l"(source) : "memory");
    return value;
}
