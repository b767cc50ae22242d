// Copies from global to shared memory that run while the thread goes on.
#pragma once
#include "numbers.cuh"

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Starts a copy of 16 aligned bytes. If `valid` is false, it reads nothing and writes zeros.
//
// READ_AHEAD has L2 fetch 256 bytes and not 128. That helps a kernel that comes back for the next line later,
// and slows one that asks for it at the same time.
template <bool READ_AHEAD = false> DEVICE void copy_async(u32 destination, const void* source, bool valid) {
#define COPY(size)                                                                                   \
    asm volatile("cp.async.cg.shared.global.L2::" size " [%0], [%1], 16, %2;" ::"r"(destination), "l"(source), \
                 "r"(valid ? 16 : 0)                                                                 \
                 : "memory")
    if constexpr (READ_AHEAD) COPY("256B");
    else COPY("128B");
#undef COPY
}

// Brings eight 16-bit elements to shared memory; those from `valid` on become zero. Without WHOLE (see
// `load_vector`) the copy is made at once, through registers.
template <bool WHOLE, bool READ_AHEAD = false, class T>
DEVICE void stage_vector(T* destination, const T* source, int valid) {
    static_assert(sizeof(T) == 2, "eight elements must make 16 bytes");
    if constexpr (WHOLE) copy_async<READ_AHEAD>(shared_address(destination), source, valid > 0);
    else *reinterpret_cast<Vector<T, 8>*>(destination) = load_vector<8, false>(source, valid);
}

// Asks L2 for the 128 bytes around an address. It is no access, so it may come before any wait.
DEVICE void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Closes a group of this thread's copies. An empty group counts too.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's groups are in flight. Other threads need a barrier as well.
template <int PENDING> DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
