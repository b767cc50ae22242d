// Sampling without a sort.
//
// The first kernel scores all tokens and sums up each group of them. The second, one block a row, works from
// those summaries, and opens only the groups whose best score could still pass the filters.
#include "async_copy.cuh"
#include "reduce.cuh"

constexpr int LANE_TOKENS = 8, GROUP_TOKENS = LANE_TOKENS * WARP_SIZE;
constexpr int GENERATED = 2;

struct Settings {
    float temperature, top_k, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;

    DEVICE bool is_random() const { return temperature >= 1e-5f; }

    DEVICE float score(float logit, int history) const {
        if (history > 0) logit = logit > 0 ? logit / repetition_penalty : __fmul_rn(logit, repetition_penalty);
        if (history >= GENERATED) logit -= fmaf(frequency_penalty, history / GENERATED, presence_penalty);
        return is_random() ? logit / temperature : logit;
    }
};

// A token with its score plus noise.
using Draw = Ranked;

struct Totals {
    SoftmaxSum logits, scores;
    Draw draw;

    DEVICE static Totals empty() { return {SoftmaxSum::empty(), SoftmaxSum::empty(), Draw::none()}; }
    DEVICE Totals operator+(Totals other) const {
        return {logits + other.logits, scores + other.scores, draw + other.draw};
    }
};

struct alignas(32) Summary {
    Totals totals;
};

struct Sample {
    const float* logits;
    const Settings* settings;
    const u64* seeds;
    const i32* slots;
    i32* history;
    const float* biases;
    const u32* masks;
    const i32* drafts;
    i32* tokens;
    float *logprobs, *scores;
    Summary* summaries;
    float* peaks;
    Fault fault;
    int vocab, entries;
};

// The block's row of a call.
struct Row {
    int vocab, groups;
    Settings settings;
    u64 stream;
    const float* logits;
    i32* history;
    const float* biases;
    const u32* mask;
    Vector<float, LANE_TOKENS>* scores;
    Summary* summaries;
    float* peaks;

    DEVICE explicit Row(const Sample& s) : vocab(s.vocab), groups(ceil_div(s.vocab, GROUP_TOKENS)) {
        i64 row = blockIdx.x;
        settings = s.settings[row], stream = mix_bits(s.seeds[row]), logits = s.logits + row * vocab;
        scores = reinterpret_cast<Vector<float, LANE_TOKENS>*>(s.scores) + row * groups * WARP_SIZE;
        summaries = s.summaries + row * groups, peaks = s.peaks + row * turns() * CHOOSING_WARPS;
        auto row_of = [&](auto* table, int which, int width) {
            int slot = s.slots[3 * row + which];
            return slot == -1 ? nullptr : table + i64(s.fault.bounded(slot, s.entries)) * width;
        };
        history = row_of(s.history, 0, vocab), biases = row_of(s.biases, 1, vocab);
        mask = row_of(s.masks, 2, ceil_div(vocab, 32));
    }

    DEVICE bool has_top_k() const { return settings.top_k >= 1 && settings.top_k < vocab; }

    DEVICE Draw draw(int token, float score) const {
        float uniform = float(mix_bits(stream + token) | 1) * 0x1p-64f;
        return {score - logf(-log1pf(-fminf(uniform, 1 - 0x1p-24f))), token};
    }

    // Warps take the groups in turn, as the likely tokens crowd at the low ids. Each warp's peaks lie together.
    DEVICE int turns() const { return ceil_div(groups, CHOOSING_WARPS); }
    DEVICE float& peak(u32 group) const { return peaks[group % CHOOSING_WARPS * turns() + group / CHOOSING_WARPS]; }

    template <class Visit> DEVICE void for_peaks(Visit visit) const {
        for (int group = lane_index() * WARPS + warp_index(); group < groups; group += THREADS) visit(peak(group));
    }

    // Has one thread of the block call `visit(token, score)` for each token that scores at least `lowest`, in the groups
    // that `is_wanted`. A warp reads BATCH groups in one trip.
    template <int BATCH, class IsWanted, class Visit> DEVICE void for_tokens_in(float lowest, IsWanted is_wanted, Visit visit) const {
        for (int first = warp_index(); first < groups; first += THREADS) {
            int own = first + lane_index() * WARPS;
            for (u32 open = __ballot_sync(ALL_LANES, own < groups && peak(own) >= lowest && is_wanted(own)); open;) {
                Vector<float, LANE_TOKENS> values[BATCH];
                int starts[BATCH];
#pragma unroll
                for (int b = 0; b < BATCH; ++b, open &= open - 1) {
                    int vector = (first + (__ffs(open) - 1) * WARPS) * WARP_SIZE + lane_index();
                    starts[b] = open ? vector * LANE_TOKENS : -1;
                    if (open) values[b] = scores[vector];
                }
#pragma unroll
                for (int b = 0; b < BATCH; ++b) {
                    if (starts[b] < 0) break;
#pragma unroll
                    for (int i = 0; i < LANE_TOKENS; ++i)
                        if (starts[b] + i < vocab && values[b].at[i] >= lowest) visit(starts[b] + i, values[b].at[i]);
                }
            }
        }
    }

    template <int BATCH = 1, class Visit> DEVICE void for_tokens_from(float lowest, Visit visit) const {
        for_tokens_in<BATCH>(lowest, [](int) { return true; }, visit);
    }

    // The sum of the exponentials, relative to `best`, of the scores from `lowest` on.
    DEVICE float mass_from(float lowest, float best) const {
        float mass = 0;
        for_tokens_from<4>(lowest, [&](int, float score) { mass += __expf(score - best); });
        return block_reduce(mass, Sum{});
    }

    // Without top-k, each group has drawn among all its tokens. Where that winner is still in, it stands, and only a
    // group whose lost winner beat all of those can hold a better one.
    DEVICE Draw draw_from(float lowest) const {
        Draw standing = Draw::none();
        if (!has_top_k()) {
            for (int group = threadIdx.x; group < groups; group += THREADS) {
                Draw own = summaries[group].totals.draw;
                if (own.index < vocab && score(own.index) >= lowest) standing = standing + own;
            }
            standing = block_reduce(standing, Sum{});
        }
        Draw winner = standing;
        auto may_win = [&](int group) { return has_top_k() || summaries[group].totals.draw.beats(standing); };
        for_tokens_in<1>(lowest, may_win, [&](int token, float score) { winner = winner + draw(token, score); });
        return block_reduce(winner, Sum{});
    }

    DEVICE float score(int token) const { return reinterpret_cast<const float*>(scores)[token]; }
};

// Floats as integers of the same order. Adding zero makes the two zeros one.
DEVICE u32 to_key(float value) {
    u32 bits = __float_as_uint(value + 0.0f);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}
DEVICE float from_key(u32 key) { return __uint_as_float(key >> 31 ? key & 0x7fffffffu : ~key); }

// The `rank`-th largest of the values that `for_each(visit)` visits, of which there must be that many.
// It is found a byte at a time, from counts of the values that share the bytes found so far.
template <class ForEach> DEVICE float select_largest(int rank, ForEach for_each) {
    constexpr int BINS = 256, LANE_BINS = BINS / WARP_SIZE;
    __shared__ int all_counts[4][BINS];
    __syncthreads();
    for (int i = threadIdx.x; i < 4 * BINS; i += THREADS) all_counts[i / BINS][i % BINS] = 0;
    __syncthreads();

    u32 key = 0;
    for (int byte = 3; byte >= 0; --byte) {
        // Laid out so that lanes read their bins from different banks.
        auto count = [&](u32 bin) -> int& { return all_counts[byte][bin % LANE_BINS * WARP_SIZE + bin / LANE_BINS]; };
        for_each([&](float value) {
            u32 high = to_key(value) >> 8 * byte;
            if (high / BINS == key) atomicAdd(&count(high % BINS), 1);
        });
        __syncthreads();

        // Every warp finds the bin for itself, which saves a barrier. Lane 0 has the highest bins.
        int top = BINS - 1 - lane_index() * LANE_BINS, own = 0;
#pragma unroll
        for (int i = 0; i < LANE_BINS; ++i) own += count(top - i);
        int left = rank - (warp_prefix_sum(own) - own), bin = top;
        int holder = __ffs(__ballot_sync(ALL_LANES, left <= own)) - 1;
        while (bin > top + 1 - LANE_BINS && left > count(bin)) left -= count(bin--);
        rank = __shfl_sync(ALL_LANES, left, holder);
        key = key * BINS + __shfl_sync(ALL_LANES, bin, holder);
    }
    return from_key(key);
}

// The winner under top-k, if the tokens from `bound` on are so few that a thread can take each. Otherwise -1.
DEVICE int draw_among_few(const Row& row, float bound, float best, float lowest) {
    __shared__ Ranked found[THREADS];
    __shared__ float sorted[THREADS];
    __shared__ int count;
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    row.for_tokens_from<2>(bound, [&](int token, float score) {
        int place = atomicAdd(&count, 1);
        if (place < THREADS) found[place] = {score, token};
    });
    __syncthreads();
    if (count > THREADS) return -1;

    // Sorting gives the sums an order that does not depend on the atomics.
    int listed = threadIdx.x < count ? count : 0, place = 0;
    Ranked own = listed ? found[threadIdx.x] : Ranked::none();
    for (int i = 0; i < listed; ++i) place += found[i].beats(own);
    if (listed) sorted[place] = own.value;
    __syncthreads();
    float last_kept = sorted[int(row.settings.top_k) - 1], top_p = row.settings.top_p, mass = 0, better = 0;
    for (int i = 0; i < listed; ++i) {
        mass += sorted[i] >= last_kept ? __expf(sorted[i] - best) : 0;
        better = sorted[i] > own.value ? mass : better;
    }
    bool stays = listed && own.value >= fmaxf(last_kept, lowest) && (!(top_p < 1 && own.value < best) || better < top_p * mass);
    return block_reduce(stays ? row.draw(own.index, own.value) : Draw::none(), Sum{}).index;
}

// The winner among the tokens that pass the filters.
DEVICE int filtered_draw(const Row& row, const Totals& totals) {
    const Settings& settings = row.settings;
    float best = totals.scores.peak, mass = totals.scores.sum;
    float lowest = settings.min_p > 0 ? best + logf(fminf(settings.min_p, 1)) : -infinity();
    if (row.has_top_k()) {
        // If k groups reach a score, so do k tokens, and only those groups need opening.
        int k = settings.top_k;
        float bound = k > row.groups ? -infinity() : select_largest(k, [&](auto visit) { row.for_peaks(visit); });
        if (int token = draw_among_few(row, bound, best, lowest); token >= 0) return token;
        float last_kept = select_largest(k, [&](auto visit) { row.for_tokens_from(bound, [&](int, float score) { visit(score); }); });
        if (settings.top_p < 1) mass = row.mass_from(last_kept, best);
        lowest = fmaxf(lowest, last_kept);
    }

    // Top-p's threshold is never computed. A winner that it drops rules out all that score no better, and the
    // others keep their noise, so the first winner that it keeps is the winner among all that it keeps.
    for (int token = (row.has_top_k() ? row.draw_from(lowest) : totals.draw).index;;
         token = row.draw_from(lowest).index) {
        float score = row.score(token), better = from_key(to_key(score) + 1);
        if (score < lowest) continue;
        if (!(settings.top_p < 1 && score < best) || row.mass_from(better, best) < settings.top_p * mass) return token;
        lowest = better;
    }
}

KERNEL score_tokens(const __grid_constant__ Sample s) {
    release_next_kernel();
    Row row(s);
    int group = blockIdx.y * WARPS + warp_index(), vector = group * WARP_SIZE + lane_index();
    int first = vector * LANE_TOKENS, valid = row.vocab - first;
    if (row.history && valid > 0) prefetch_line(row.history + first);
    wait_for_previous_kernel();
    if (group >= row.groups) return;

    auto logits = load_vector<LANE_TOKENS, ALIGNED>(row.logits + first, valid);
    auto history = load_vector<LANE_TOKENS, ALIGNED>(row.history + first, row.history ? valid : 0);
    // The draws that the row's chain takes for granted.
    for (int link = blockIdx.x; s.drafts && row.history && link > 0 && s.drafts[link] != -1; --link) {
#pragma unroll
        for (int i = 0; i < LANE_TOKENS; ++i)
            if (first + i == s.drafts[link]) history.at[i] = min(history.at[i], 0x7fffffff - GENERATED) + GENERATED;
    }
    auto biases = load_vector<LANE_TOKENS, ALIGNED>(row.biases + first, row.biases ? valid : 0);
    u32 allowed = row.mask && valid > 0 ? row.mask[first / 32] >> first % 32 : ~0u;
    Vector<float, LANE_TOKENS> scores;
    // Top-k leaves so few tokens that their noise is better made once they are known.
    bool adds_noise = row.settings.is_random() && !row.has_top_k();
    Draw winner = Draw::none();
#pragma unroll
    for (int i = 0; i < LANE_TOKENS; ++i) {
        if (i >= valid) logits.at[i] = -infinity();
        scores.at[i] = allowed >> i & 1 ? row.settings.score(logits.at[i] + biases.at[i], history.at[i]) : -infinity();
        if (i < valid)
            winner = winner + (adds_noise ? row.draw(first + i, scores.at[i]) : Draw{scores.at[i], first + i});
    }
    row.scores[vector] = scores;
    Totals totals = warp_reduce(Totals{SoftmaxSum::of(logits), SoftmaxSum::of(scores), winner}, Sum{});
    if (lane_index() == 0) row.summaries[group].totals = totals, row.peak(group) = totals.scores.peak;
}

KERNEL choose_token(const __grid_constant__ Sample s) {
    release_next_kernel();
    Row row(s);
    wait_for_previous_kernel();
    Totals totals = Totals::empty();
    for (int group = threadIdx.x; group < row.groups; group += THREADS) totals = totals + row.summaries[group].totals;
    totals = block_reduce(totals, Sum{});

    // Settings that are not numbers can make NaN of good logits.
    bool is_distribution = totals.logits.sum >= 1 && totals.scores.sum >= 1;
    int token = !is_distribution ? -1 : row.settings.is_random() ? filtered_draw(row, totals) : totals.draw.index;
    if (threadIdx.x != 0) return;
    s.tokens[blockIdx.x] = token;
    s.logprobs[blockIdx.x] = is_distribution ? totals.logits.log_share(row.logits[token]) : not_a_number();
    if (is_distribution && row.history && !s.drafts)
        row.history[token] = min(row.history[token], 0x7fffffff - GENERATED) + GENERATED;
}
