// An exact distance transform. Along an axis, each position chooses the one through which a zero is cheapest. Choices
// never fall as the position rises, so a launch that has solved every RADIX-th position bounds the search of those
// between them, and a line costs O(n log n) whatever is in it.
#include "lattice.cuh"

constexpr bool IS_EUCLIDEAN = METRIC == 0, IS_CHESSBOARD = METRIC == 2;
using Distance = pick_type<IS_EUCLIDEAN, f64, i32>;

struct Space {
    f64 weights[RANK];
    int axes, has_phantom;

    DEVICE bool has(int axis) const { return axes >> axis & 1; }

    // The coordinate of what stands for the nearest zero where there is none.
    DEVICE int missing(int axis) const { return has_phantom && axis == __ffs(axes) - 1 ? -1 : 0; }
};

struct Lines {
    i64 items, positions, stride, plane_before, plane_after, plane_of_choices;
};

struct Level {
    int length, step, is_top, is_last_axis, keeps_choices;
};

DEVICE f64 extended(f64 cost, f64 steps, f64 weight) {
    return IS_EUCLIDEAN ? cost + weight * steps * steps : IS_CHESSBOARD ? fmax(cost, fabs(steps)) : cost + fabs(steps);
}

DEVICE Distance distance(const Lattice& lattice, const Space& space, i64 index, f64 cost) {
    if (cost < infinity()) return IS_EUCLIDEAN ? sqrt(cost) : cost;
    if (!IS_EUCLIDEAN) return -1;
    Position at = lattice.locate(index);
    cost = 0;
#pragma unroll
    for (int axis = RANK - 1; axis >= 0; --axis) cost = extended(cost, at.along[axis] - space.missing(axis), space.weights[axis]);
    return sqrt(space.has_phantom ? cost : 0x1.fffffffffffffp1023);
}

// Where a pass leaves what it has found for one position.
struct Results {
    f64* costs;
    i32* choices;
    Distance* distances;

    DEVICE void store(const Lattice& lattice, const Space& space, const Lines& lines, const Level& level, i64 index, int choice,
                      f64 cost) const {
        if (level.keeps_choices) choices[lines.plane_of_choices + index] = choice;
        if (level.is_last_axis) distances[index] = distance(lattice, space, index, cost);
        else costs[lines.plane_after + index] = cost;
    }
};

// A thread solves SOLVED neighbouring positions, which share each cost that it reads: one, or all between two solved ones.
KERNEL nearest_along(Lattice lattice, Space space, const u8* __restrict__ input, Results results, Lines lines, f64 weight,
                     f64 inverse_weight, Level level) {
    u64 item = thread_in_grid(), row = item / u64(lines.stride), plane = row / u64(lines.positions);
    int position = row - plane * lines.positions, last = level.length - 1;
    if (SOLVED > 1) position = position * RADIX + 1;
    if (item >= lines.items || (!level.is_top && position % RADIX == 0) || position > last) return;
    int at = position * level.step;
    i64 start = plane * level.length * lines.stride + (item - row * lines.stride);
    const i32* choices = results.choices + lines.plane_of_choices + start;
    auto own_cost = [&](int choice) {
        i64 index = start + choice * lines.stride;
        if constexpr (IS_FIRST) return input[index] ? f64(infinity()) : 0.0;
        else return results.costs[lines.plane_before + index];
    };

    int left = 0, right = last, low = 0, high = last;
    if (!level.is_top) {
        left = (position - position % RADIX) * level.step;
        low = choices[left * lines.stride];
        if (i64(level.step) * RADIX <= last - left) {
            right = left + level.step * RADIX;
            high = choices[right * lines.stride];
        }
    }

    f64 of_low = own_cost(low), of_high = own_cost(high), of_own = own_cost(at), least[SOLVED], bound = 0;
    int best[SOLVED];
#pragma unroll
    for (int i = 0; i < SOLVED; ++i) {
        best[i] = low;
        least[i] = extended(of_low, f64(low - at) - i, weight);
        bound = fmax(bound, fmin(least[i], fmin(extended(of_high, f64(high - at) - i, weight), extended(of_own, i, weight))));
    }
    // The solved neighbours may be far away, and a few costs nearby then save a long search.
#pragma unroll
    for (int step = -4; step <= 4 && SOLVED == 1; ++step)
        if (is_within(at + step, level.length)) bound = fmin(bound, extended(own_cost(at + step), step, weight));
    auto offer = [&](int choice, f64 cost, f64 steps) {
#pragma unroll
        for (int i = 0; i < SOLVED; ++i) {
            f64 offered = extended(cost, steps - i, weight);
            if (offered <= least[i]) best[i] = choice, least[i] = offered;
        }
    };
    float furthest = IS_EUCLIDEAN ? sqrtf(bound * inverse_weight) : bound;
    i64 reach = fminf(furthest * 1.0001f, level.length);
    // Among zeros alone, any that is nearer than the neighbours' choices lies between the neighbours.
    int from = max(at - reach, i64(max(low + 1, IS_FIRST ? left : 0)));
    int to = min(at + reach + SOLVED - 1, i64(min(high - 1, IS_FIRST ? right : last)));
    f64 steps = from - at;
#pragma unroll 4
    for (int choice = from; choice <= to; ++choice, ++steps) offer(choice, own_cost(choice), steps);
    offer(high, of_high, high - at);
#pragma unroll
    for (int i = 0; i < SOLVED; ++i)
        if (i <= last - at) results.store(lattice, space, lines, level, start + (at + i) * lines.stride, best[i], least[i]);
}

// The first pass along rows, with a warp for each. A ballot holds the zeros among 32 positions.
KERNEL nearest_in_rows(Lattice lattice, Space space, const u8* __restrict__ input, Results results, Lines lines, f64 weight,
                       f64, Level level) {
    if (thread_in_grid() >= lines.items) return;
    i64 start = thread_in_grid() / WARP_SIZE * level.length;
    auto zeros_from = [&](int first) {
        return __ballot_sync(ALL_LANES, first + lane_index() < level.length && !input[start + first + lane_index()]);
    };
    // The last zero before the 32, and the next 32 that have any.
    int earlier = -1, ahead = 0;
    u32 zeros_ahead = zeros_from(0);
    for (int first = 0; first < level.length; first += WARP_SIZE) {
        u32 zeros = ahead == first ? zeros_ahead : 0;
        if (ahead == first) {
            do zeros_ahead = zeros_from(ahead += WARP_SIZE);
            while (zeros_ahead == 0 && ahead < level.length);
        }
        int at = first + lane_index();
        u32 up_to_here = zeros << (31 - lane_index()), from_here = zeros >> lane_index();
        int before = up_to_here ? at - __clz(up_to_here) : earlier;
        int after = from_here ? at + __ffs(from_here) - 1 : zeros_ahead ? ahead + __ffs(zeros_ahead) - 1 : -1;
        int choice = after >= 0 && (before < 0 || after - at <= at - before) ? after : before;
        f64 cost = choice < 0 ? f64(infinity()) : extended(0, choice - at, weight);
        if (at < level.length) results.store(lattice, space, lines, level, start + at, choice < 0 ? level.length - 1 : choice, cost);
        if (zeros) earlier = first + 31 - __clz(zeros);
    }
}

// Follows the choices from the last pass back to the first.
KERNEL trace_indices(Lattice lattice, Space space, const u8* input, Results results, i32* indices) {
    auto [costs, choices, distances] = results;
    i64 own = thread_in_grid(), index = own, elements = lattice.elements();
    if (own >= elements) return;
    Position site = lattice.locate(own);
    int pass = __popc(space.axes);
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) {
        if (!space.has(axis)) continue;
        i64 stride = lattice.stride(axis), start = index - site.along[axis] * stride;
        i64 choice = choices[--pass * elements + index];
        if (IS_CHESSBOARD && distances[own] >= 0) {
            // The last of the nearest zeros need not be nearest within its own slice.
            auto is_near = [&](i64 index) {
                return pass ? results.costs[(pass - 1) * elements + index] <= results.distances[own] : !input[index];
            };
            choice = min(site.along[axis] + i64(distances[own]), lattice.sizes[axis] - 1);
            while (choice > 0 && !is_near(start + choice * stride)) --choice;
        }
        site.along[axis] = choice;
        index = start + choice * stride;
    }
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis)
        indices[axis * elements + own] = input[index] && space.has(axis) ? space.missing(axis) : site.along[axis];
}
