// A warp takes a token. Its rank is the number of tokens that beat it, so nothing is sorted.
#include "reduce.cuh"

struct Levels {
    int sides[3];
};

struct Anchor {
    float x, y, size;

    DEVICE Anchor(const Levels& levels, int token) {
        int side = levels.sides[0];
        size = 0.05f;
#pragma unroll
        for (int level = 1; level < 3 && token >= side * side; ++level) token -= side * side, side = levels.sides[level], size *= 2;
        x = (token % side + 0.5f) / side, y = (token / side + 0.5f) / side;
    }

    DEVICE bool is_inside() const { return fminf(x, y) > 0.01f && fmaxf(x, y) < 0.99f; }
};

KERNEL best_scores(Levels levels, int tokens, float* best, const float* scores, int classes, float border_score) {
    int token = blockIdx.x * WARPS + warp_index();
    release_next_kernel();
    wait_for_previous_kernel();
    if (token == tokens - 1 && token + lane_index() < ceil_div(tokens, 4) * 4 && lane_index() > 0) best[token + lane_index()] = 0;
    if (token >= tokens) return;
    float score = -infinity();
    for (int i = lane_index(); i < classes; i += WARP_SIZE) score = fmaxf(score, scores[i64(token) * classes + i]);
    score = warp_reduce(score, Max());
    if (lane_index() == 0) best[token] = Anchor(levels, token).is_inside() ? score : border_score;
}

KERNEL select_queries(Levels levels, int tokens, const float* best, const ELEMENT* memory, float* queries, float4* anchors, int width, int count) {
    constexpr int AT_ONCE = 32 * WARP_SIZE;
    int token = blockIdx.x * WARPS + warp_index(), rank = 0;
    release_next_kernel();
    wait_for_previous_kernel();
    if (token >= tokens) return;
    Ranked own = {best[token], token};
    // Most tokens are out after a few rounds.
    for (int start = 0; start < tokens && rank < count; start += AT_ONCE) {
        // With no branch between them, a round's reads travel together. The last vector may end in padding.
        Vector<float, 4> scores[AT_ONCE / WARP_SIZE / 4];
        int better = 0, first = start + 4 * lane_index();
#pragma unroll
        for (int i = 0; i < AT_ONCE / WARP_SIZE / 4; ++i) scores[i] = load_vector<4, true>(best + min(first + i * 4 * WARP_SIZE, (tokens - 1) / 4 * 4), 4);
#pragma unroll
        for (int i = 0; i < AT_ONCE / WARP_SIZE; ++i) {
            int other = first + i / 4 * 4 * WARP_SIZE + i % 4;
            float score = scores[i / 4].at[i % 4];
            better += (other < tokens) & ((score > own.value) | ((score == own.value) & (other < token)));
        }
        rank += warp_reduce(better, Sum());
    }
    if (rank >= count) return;
    Anchor anchor(levels, token);
    for (int first = lane_index(); first < width; first += 8 * WARP_SIZE) {
        ELEMENT values[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] = memory[i64(token) * width + min(first + i * WARP_SIZE, width - 1)];
#pragma unroll
        for (int i = 0; i < 8; ++i)
            if (first + i * WARP_SIZE < width) queries[i64(rank) * width + first + i * WARP_SIZE] = anchor.is_inside() ? widen(values[i]) : 0;
    }
    if (lane_index() == 0) anchors[rank] = anchor.is_inside() ? float4{anchor.x, anchor.y, anchor.size, anchor.size} : float4{1, 1, 1, 1};
}
