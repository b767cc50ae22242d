// Normalizes, rotates and stores the heads that a product left unfinished. A warp takes one head of one row.
#include "product.cuh"
#include "reduce.cuh"

KERNEL head_norm(const __grid_constant__ Product p) {
    constexpr int HALF = HEAD_SIZE / 2;
    release_next_kernel();
    wait_for_previous_kernel();
    int row = blockIdx.x, first = (blockIdx.y * WARPS + warp_index()) * HALF;
    if (first >= p.pairs) return;
    const float2* head = p.unfinished + i64(row) * p.pairs + first;

    float squares = 0;
    for (int i = lane_index(); i < HALF; i += WARP_SIZE) squares += head[i].x * head[i].x + head[i].y * head[i].y;
    float scale = rsqrtf(warp_reduce(squares, Sum{}) / HEAD_SIZE + p.norm_eps);
    for (int i = lane_index(); i < HALF; i += WARP_SIZE) {
        Epilogue epilogue(p, first + i);
        epilogue.store_normalized(epilogue.load(row), head[i], scale);
    }
}
