// Reductions across a warp and a block. Their order is fixed, so results repeat bit for bit.
#pragma once
#include "launch.cuh"

struct Sum {
    template <class T> DEVICE T operator()(T a, T b) const { return a + b; }
};
struct Max {
    template <class T> DEVICE T operator()(T a, T b) const { return max(a, b); }
};

// The `value` of the lane whose index differs by `mask`, for any type made of 32-bit words.
template <class T> DEVICE T exchange_lanes(T value, int mask) {
    static_assert(sizeof(T) % 4 == 0, "lanes exchange whole words");
    u32 words[sizeof(T) / 4];
    memcpy(words, &value, sizeof(T));
#pragma unroll
    for (u32& word : words) word = __shfl_xor_sync(ALL_LANES, word, mask);
    memcpy(&value, words, sizeof(T));
    return value;
}

// Combines each aligned group of LANES lanes. `combine` is commutative, so all of them get the same result.
template <int LANES = WARP_SIZE, class T, class Combine> DEVICE T warp_reduce(T value, Combine combine) {
#pragma unroll
    for (int mask = LANES / 2; mask > 0; mask /= 2) value = combine(value, exchange_lanes(value, mask));
    return value;
}

// The sum of this lane's value and those of the lanes before it.
DEVICE int warp_prefix_sum(int value) {
#pragma unroll
    for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
        int before = __shfl_up_sync(ALL_LANES, value, distance);
        if (lane_index() >= distance) value += before;
    }
    return value;
}

// Combines the whole block, and gives every thread the result. All threads must call it.
template <class T, class Combine> DEVICE T block_reduce(T value, Combine combine) {
    static_assert((WARPS & (WARPS - 1)) == 0, "the warps are combined as a binary tree");
    __shared__ T of_warps[WARPS];
    value = warp_reduce(value, combine);
    if (lane_index() == 0) of_warps[warp_index()] = value;
    __syncthreads();
    value = of_warps[lane_index() % WARPS];
    __syncthreads();
    return warp_reduce<WARPS>(value, combine);
}

// What to subtract before taking exponentials, so that values that are all -inf give zeros and not NaN.
DEVICE float finite_peak(float peak) { return peak == -infinity() ? 0.0f : peak; }

// The maximum of some values and the sum of their exponentials relative to it, which merge without overflow.
struct SoftmaxSum {
    float peak, sum;

    DEVICE static SoftmaxSum empty() { return {-infinity(), 0.0f}; }

    // A NaN leaves the peak alone, and spreads through the sum.
    template <int N> DEVICE static SoftmaxSum of(Vector<float, N> values) {
        SoftmaxSum total = empty();
#pragma unroll
        for (float value : values.at) total.peak = fmaxf(total.peak, value);
#pragma unroll
        for (float value : values.at) total.sum += __expf(value - finite_peak(total.peak));
        return total;
    }

    // The logarithm of the share that one of the values has in the softmax.
    DEVICE float log_share(float value) const { return value - peak - logf(sum); }

    DEVICE SoftmaxSum operator+(SoftmaxSum other) const {
        float top = fmaxf(peak, other.peak);
        float base = finite_peak(top);
        // Rounded one by one, as a fused multiply-add would depend on which side is which.
        return {top, __fmul_rn(sum, __expf(peak - base)) + __fmul_rn(other.sum, __expf(other.peak - base))};
    }
};

// A value and its place. The sum of two is the greater, or of equal ones the earlier. NaN never wins.
struct Ranked {
    float value;
    int index;

    DEVICE static Ranked none() { return {-infinity(), 0x7fffffff}; }
    DEVICE bool beats(Ranked other) const {
        return value > other.value || (value == other.value && index < other.index);
    }
    DEVICE Ranked operator+(Ranked other) const { return other.beats(*this) ? other : *this; }
};
