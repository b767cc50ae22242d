// A block reads one row of logits, once.
#include "reduce.cuh"

KERNEL token_logprobs(const float* logits, const i32* tokens, float* logprobs, int vocab, Fault fault) {
    release_next_kernel();
    wait_for_previous_kernel();
    int row = blockIdx.x;
    logits += i64(row) * vocab;

    SoftmaxSum total = SoftmaxSum::empty();
    for (int first = threadIdx.x * 8; first < vocab; first += THREADS * 8) {
        auto values = load_vector<8, ALIGNED>(logits + first, vocab - first);
#pragma unroll
        for (int i = 0; i < 8; ++i)
            if (first + i >= vocab) values.at[i] = -infinity();
        total = total + SoftmaxSum::of(values);
    }
    total = block_reduce(total, Sum{});
    if (threadIdx.x == 0) logprobs[row] = total.log_share(logits[fault.bounded(tokens[row], vocab)]);
}
