// A block takes one row, and each thread knows the best of its own tokens: every THREADS-th. When that one has
// been listed, the whole block looks through the thread's tokens for the next.
#include "reduce.cuh"

KERNEL top_logprobs(const float* logits, const i32* counts, i32* tokens, float* logprobs, int vocab, int most,
                    Fault fault) {
    constexpr int BATCH = 8;
    release_next_kernel();
    wait_for_previous_kernel();
    i64 row = blockIdx.x;
    logits += row * vocab, tokens += row * most, logprobs += row * most;
    int count = fault.bounded(counts[row], most + 1), listed = 0;

    if (count > 0) {
        SoftmaxSum total = SoftmaxSum::empty();
        Ranked own = Ranked::none();
        for (int first = threadIdx.x; first < vocab; first += BATCH * THREADS) {
            Vector<float, BATCH> values;
#pragma unroll
            for (int i = 0; i < BATCH; ++i)
                values.at[i] = first + i * THREADS < vocab ? logits[first + i * THREADS] : -infinity();
#pragma unroll
            for (int i = 0; i < BATCH; ++i)
                if (first + i * THREADS < vocab) own = own + Ranked{values.at[i], first + i * THREADS};
            total = total + SoftmaxSum::of(values);
        }
        total = block_reduce(total, Sum{});

        for (; listed < count; ++listed) {
            Ranked best = block_reduce(own, Sum{}), next = Ranked::none();
            if (best.index == next.index) break;
            if (threadIdx.x == 0) tokens[listed] = best.index, logprobs[listed] = total.log_share(best.value);
            for (int token = best.index % THREADS + threadIdx.x * THREADS; token < vocab; token += THREADS * THREADS)
                if (best.beats({logits[token], token})) next = next + Ranked{logits[token], token};
            next = block_reduce(next, Sum{});
            if (threadIdx.x == best.index % THREADS) own = next;
        }
    }
    for (int place = listed + threadIdx.x; place < most; place += THREADS)
        tokens[place] = -1, logprobs[place] = -infinity();
}
