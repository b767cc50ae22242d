// The steps that refine boxes.
#include "activation.cuh"
#include "async_copy.cuh"
#include "reduce.cuh"

KERNEL shift_boxes(const float* boxes, const float* shifts, float* refined, i64 count, float floor) {
    i64 index = i64(blockIdx.x) * THREADS + threadIdx.x;
    release_next_kernel();
    wait_for_previous_kernel();
    if (index < count) refined[index] = sigmoid(shifts[index] + logf(fmaxf(boxes[index], floor) / fmaxf(1 - boxes[index], floor)));
}

// A warp takes a box, with eight lanes for each edge.
KERNEL decode_edges(const float* boxes, const float* logits, const float* steps, float* refined, float* statistics, i64 count, int bins) {
    constexpr int KEPT = 4, LANES = WARP_SIZE / 4, AT_ONCE = 5;
    i64 index = (i64(blockIdx.x) * THREADS + threadIdx.x) / LANES;
    int lane = threadIdx.x % LANES;
    release_next_kernel();
    prefetch_line(steps + min(2 * lane_index(), bins - 1));
    wait_for_previous_kernel();
    if (index >= count) return;
    float own = boxes[index], size = boxes[index | 2];
    auto for_bins = [&](auto visit) {
#pragma unroll 1
        for (int first = lane; first < bins; first += AT_ONCE * LANES) {
            float2 read[AT_ONCE];
#pragma unroll
            for (int i = 0, bin = first; i < AT_ONCE; ++i, bin += LANES) read[i] = {logits[index * bins + min(bin, bins - 1)], steps[min(bin, bins - 1)]};
#pragma unroll
            for (int i = 0; i < AT_ONCE; ++i) visit(first + i * LANES < bins ? read[i].x : -infinity(), read[i].y);
        }
    };
    float top[KEPT] = {-infinity(), -infinity(), -infinity(), -infinity()};
    auto offer = [&](float logit, float = 0) {
#pragma unroll
        for (float& kept : top) {
            float lesser = fminf(kept, logit);
            kept = fmaxf(kept, logit), logit = lesser;
        }
    };
    for_bins(offer);
#pragma unroll 1
    for (int mask = 1; mask < LANES; mask *= 2) {
        float4 others = exchange_lanes(float4{top[0], top[1], top[2], top[3]}, mask);
        offer(others.x), offer(others.y), offer(others.z), offer(others.w);
    }
    float total = 0, expected = 0;
    for_bins([&](float logit, float step) {
        float weight = __expf(logit - top[0]);
        total += weight, expected += weight * step;
    });
    total = warp_reduce<LANES>(total, Sum());
    float reach = 0.5f + warp_reduce<LANES>(expected, Sum()) / total, opposite = exchange_lanes(reach, 2 * LANES), mean = 0;
    if (lane > 0) return;
    refined[index] = index & 2 ? own * (reach + opposite) : own + size * (opposite - reach) / 2;
#pragma unroll
    for (int rank = 0; rank < KEPT; ++rank) mean += statistics[index * (KEPT + 1) + rank] = __expf(top[rank] - top[0]) / total;
    statistics[index * (KEPT + 1) + KEPT] = mean / KEPT;
}
