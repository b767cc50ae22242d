// A warp takes one head of a query. Each lane first places one point, and then sums one channel over all of them.
#include "reduce.cuh"

struct OfLevels {
    int at[3];
};

KERNEL deformable_attention(const ELEMENT* memory, const float* projected, const float4* boxes, ELEMENT* out, OfLevels sides,
                            OfLevels points, int queries, int heads, int head_size) {
    i64 index = i64(blockIdx.x) * WARPS + warp_index(), query = index / heads;
    release_next_kernel();
    wait_for_previous_kernel();
    if (query >= queries) return;
    int head = index % heads, point = min(lane_index(), POINTS - 1), start = 0, side = sides.at[0], count = points.at[0];
#pragma unroll
    for (int level = 1, before = count; level < 3 && point >= before; before += points.at[level++])
        start += side * side, side = sides.at[level], count = points.at[level];

    const float* offsets = projected + query * heads * POINTS * 3;
    float logit = lane_index() < POINTS ? offsets[(2 * heads + head) * POINTS + point] : -infinity();
    float share = __expf(logit - warp_reduce(logit, Max()));
    share /= warp_reduce(share, Sum());
    float4 box = boxes[query];
    // Far points are held just outside, where they still read zeros and their coordinates fit an int.
    auto placed = [&](float center, float size, int axis) {
        return fminf(fmaxf((center + offsets[2 * (head * POINTS + point) + axis] * size / (2 * count)) * side - 0.5f, -2), side);
    };
    float own_x = placed(box.x, box.z, 0), own_y = placed(box.y, box.w, 1);

    // A corner outside reads the first token instead, so that no branch keeps the reads from travelling together.
    int tokens[4];
    float weights[4];
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
        int column = int(floorf(own_x)) + corner % 2, row = int(floorf(own_y)) + corner / 2;
        tokens[corner] = u32(column) < side && u32(row) < side ? start + row * side + column : -1;
        weights[corner] = share * (1 - fabsf(own_x - column)) * (1 - fabsf(own_y - row));
    }
    for (int first = 0; first < head_size; first += WARP_SIZE) {
        int channel = first + lane_index(), its_tokens[4 * POINTS];
        const ELEMENT* own = memory + head * head_size + min(channel, head_size - 1);
        ELEMENT values[4 * POINTS];
#pragma unroll
        for (int i = 0; i < 4 * POINTS; ++i) {
            its_tokens[i] = __shfl_sync(ALL_LANES, tokens[i % 4], i / 4);
            values[i] = own[i64(max(its_tokens[i], 0)) * (heads * head_size)];
        }
        float sum = 0;
#pragma unroll
        for (int i = 0; i < 4 * POINTS; ++i) sum += __shfl_sync(ALL_LANES, weights[i % 4], i / 4) * (its_tokens[i] < 0 ? 0 : widen(values[i]));
        if (channel < head_size) out[index * head_size + channel] = narrow<ELEMENT>(sum);
    }
}
