// A product on Hopper's copy engine and warpgroup instructions.
//
// Blocks stay for as many tiles as it takes. One thread streams slices of both operands into a channel, and runs
// ahead from tile to tile. The other warps multiply, as one team or as two that take tiles in turn, so that one
// finishes its results while the other has the tensor cores. Where tiles are too few to fill the card, the blocks of
// a cluster SPLIT the slices of one, and add their sums in each other's shared memory.
#include "channel.cuh"
#include "hopper_exchange.cuh"
#include "hopper_finish.cuh"
#include "hopper_stage.cuh"

constexpr int CONSUMER_GROUPS = TEAMS * GROUPS, CONSUMERS = CONSUMER_GROUPS * GROUP_SIZE;
// A producer that is a whole group is one so that it has registers to give to the others.
constexpr bool LENDS_REGISTERS = THREADS % GROUP_SIZE == 0;
constexpr int PRODUCER_REGISTERS = CONSUMER_GROUPS < 3 ? 40 : 32, CONSUMER_REGISTERS = CONSUMER_GROUPS < 3 ? 232 : 160;

using Slices = Channel<Stage, STAGES, SHARERS>;

struct Shared {
    Slices slices;
    Staging staging[TEAMS * TEAM_WARPS][BUFFERS];
    Barrier exchanged;
};

DEVICE void produce(const Product& p, const Maps& maps, const Schedule& schedule, Shared& shared) {
    // Far enough ahead of the epilogue to cover the trip from memory.
    constexpr int RESIDUAL_LEAD = 12;
    // What L2 fetches while the previous kernel ends. It gains small products a twentieth, and costs sharers as much.
    constexpr int EARLY_SLICES = SHARERS == 1 ? 4 : 0;
    for (int slice = 0; slice < min(schedule.slices, EARLY_SLICES); ++slice)
        Loader(p, maps, schedule, 0).prefetch(shared.slices.reuse<Stage>(), slice);
    wait_for_previous_kernel();
    release_next_kernel();

    Slices::Sender sender(shared.slices);
    for (int turn = 0; schedule.has(turn); ++turn) {
        Loader loader(p, maps, schedule, turn);
#pragma unroll 1
        for (int slice = 0; slice < schedule.slices; ++slice) {
            auto [stage, landed] = sender.acquire(Stage::bytes(schedule.loaded_rows()));
            loader.load(stage, landed, slice);
            if (RESIDUAL && schedule.split == 0 && slice == max(schedule.slices - RESIDUAL_LEAD, 0))
                loader.prefetch_residual();
        }
    }
    if constexpr (SHARERS > 1) sender.close();
}

// Calls `visit(number, sums, place)` for each chunk of this warp that has results. `corner` is that of its first.
template <class Visit>
DEVICE void for_chunks(const Product& p, Band (&sums)[BANDS], int warp, Place corner, Place own, Visit visit) {
#pragma unroll
    for (int band = 0; band < BANDS; ++band) {
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; ++chunk) {
            Place at = {corner.batch, corner.row + band * GROUP_ROWS, corner.column + chunk * CHUNK};
            if (at.row >= own.row && at.row < p.rows && at.column >= own.column && at.column < 2 * p.pairs)
                visit((warp * BANDS + band) * CHUNKS + chunk, sums[band] + chunk * CHUNK_BLOCKS, at);
        }
    }
}

DEVICE void consume(const Product& p, const Maps& maps, const Schedule& schedule, Shared& shared, int group) {
    int team = group / GROUPS, first_row = group % GROUPS * BANDS * GROUP_ROWS;
    int block_warp = __shfl_sync(ALL_LANES, warp_index(), 0), warp = block_warp % TEAM_WARPS;
    Meeting<CONSUMERS> own_turn = {1 + team}, other_turn = {2 - team};
    Slices::Receiver receiver(shared.slices);
    Finisher finisher(p, maps, shared.staging[block_warp]);
    if (schedule.loaded_rows() < TILE_M) {
        for (Stage& stage : shared.slices.reuse<Stage[STAGES]>()) stage.clear_rows<CONSUMERS>(schedule.loaded_rows());
        publish_shared_writes();
        Meeting<CONSUMERS>{3}.arrive_and_wait();
    }
    wait_for_previous_kernel();

    for (int turn = team; schedule.has(turn); turn += TEAMS) {
        if (TEAMS > 1 && turn > 0) {
            receiver.skip(schedule.slices);
            own_turn.arrive_and_wait();
        }
        Band sums[BANDS];
        multiply_slices<SLICE>(sums, receiver, schedule.slices, [&](const Stage& stage, Band& band, int row, int k, bool keep) {
            multiply_async(band, stage.x.operand(first_row + row, k), stage.weights.operand(0, k), keep);
        });
        if (TEAMS > 1 && schedule.has(turn + 1)) other_turn.arrive();
        Assignment tile = schedule.tile(turn);
        Place corner = tile.loaded;
        corner.row += first_row + warp % GROUP_WARPS * WARP_ROWS;
        wait_for_products<0>(sums);
        receiver.release();

        if constexpr (SPLIT) {
            Exchange exchange(p, schedule, shared.slices.reuse<float4>(), shared.exchanged);
            for_chunks(p, sums, warp, corner, tile.own,
                       [&](int number, Accumulator* chunk, Place) { exchange.send(number, chunk); });
            exchange.wait();
            for_chunks(p, sums, warp, corner, tile.own, [&](int number, Accumulator* chunk, Place at) {
                if (!exchange.owns(number)) return;
                exchange.collect(number, chunk);
                finisher.add_terms<1>(chunk, at);
                finisher.store(chunk, at);
            });
            break;
        } else {
            // A whole band's residual or biases are best loaded at once, where the sums leave registers for them.
            constexpr bool AT_ONCE = BANDS == 1 && CONSUMER_REGISTERS - TILE_N / 2 >= 80 && !(BIASED && RESIDUAL);
            if constexpr (AT_ONCE) finisher.add_terms<CHUNKS>(sums[0], corner);
            for_chunks(p, sums, warp, corner, tile.own, [&](int, Accumulator* chunk, Place at) {
                if constexpr (!AT_ONCE) finisher.add_terms<1>(chunk, at);
                finisher.store(chunk, at);
            });
        }
    }
    finisher.close();
}

KERNEL linear_hopper(const __grid_constant__ Maps maps, const __grid_constant__ Grid grid,
                     const __grid_constant__ Product p) {
    Shared& shared = dynamic_shared<Shared>();
    if (threadIdx.x == 0) {
        maps.x.warm_up(), maps.weights[0].warm_up();
        if constexpr (BOXED) maps.out.warm_up();
        shared.slices.open(TEAM_WARPS);
        if constexpr (SPLIT) shared.exchanged.initialize(TEAM_WARPS);
        publish_barriers();
    }
    Schedule schedule(p, grid);
    __syncthreads();
    if constexpr (SHARERS > 1) {
        arrive_at_cluster<false>();
        wait_for_cluster();
    }

    int group = group_index();
    if (group == CONSUMER_GROUPS) {
        if constexpr (LENDS_REGISTERS) shrink_registers<PRODUCER_REGISTERS>();
        if (warp_index() % GROUP_WARPS == 0 && elected()) produce(p, maps, schedule, shared);
    } else {
        if constexpr (LENDS_REGISTERS) grow_registers<CONSUMER_REGISTERS>();
        consume(p, maps, schedule, shared, group);
    }
}
