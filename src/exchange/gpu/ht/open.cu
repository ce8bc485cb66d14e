// The kernels of one block that take a turn: opening a bulk step, measuring, and refusing.
#include "exchange/gpu/launch.h"
#include "exchange/gpu/turn.cuh"

// Leaves the verdict in `opened`, so that all blocks of the next kernel act on the same one.
EPF_KERNEL open_step(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_routing routing,
                     EPF_ARGUMENT epf_offer offer) {
    await_earlier_kernel();
    const epf_world *world = &step.world;
    const int32_t *tallies = (const int32_t *)(world->segment + world->at.tallies);
    char **peers = (char **)dynamic_shared();
    __shared__ uint64_t number;
    turn now = {};
    bool ready = true;
    if (warp_id() == 0) {
        now = read_turn(&step, clock_cell(&step, step.clock_cell));
        ready = begin_turn(&step, &now, true, peers);
        if (lane_id() == 0)
            number = now.clock.step;
    }
    ready = __syncthreads_and(ready);
    if (ready && step.routes)
        post_counts(&step, number, peers, tallies, &routing, THREADS);
    __syncthreads();
    if (warp_id() > 0)
        return;
    if (ready) {
        write_summaries(&step, &now, peers, step.routes ? NULL : &offer);
        release_summaries(world, number, peers, step.routes ? tallies + world->experts : NULL);
    }
    bool opened = ready && await_summaries(&step, &now, NULL);
    if (lane_id() == 0) {
        *clock_cell(&step, step.clock_cell) = now.clock;
        own_state(world)->opened = opened;
    }
}

EPF_KERNEL report_sizes(EPF_ARGUMENT epf_step step) {
    const epf_world *world = &step.world;
    uint64_t number = clock_cell(&step, step.clock_cell)->step;
    int sources = own_state(world)->opened ? world->ranks : 0;
    // The thread after the last expert's sums the tokens.
    for (int expert = threadIdx.x; expert <= world->local_experts; expert += THREADS) {
        bool tokens = expert == world->local_experts;
        int64_t total = 0;
        for (int source = 0; source < sources; source++)
            total += tokens ? epf_arrival_tokens(
                                  epf_summary_of(world, world->segment, number, source)->arrival)
                            : epf_counts_of(world, world->segment, number, source)[expert];
        *(tokens ? &world->watch->measured_tokens : &world->watch->measured_counts[expert]) =
            (int32_t)epf_min(total, INT32_MAX);
    }
}

EPF_KERNEL refuse_step(EPF_ARGUMENT epf_step step) {
    const epf_world *world = &step.world;
    epf_clock clock = epf_clock_advance(*clock_cell(&step, step.clock_cell), step.kind);
    __syncthreads();
    if (threadIdx.x == 0)
        *clock_cell(&step, step.clock_cell) = clock;
    // A broken rank has left earlier steps without a summary, which this would pass off as refused.
    if (own_state(world)->broken)
        return;
    FOR_THREADS (rank, world->ranks) {
        epf_progress *progress = epf_progress_of(world, epf_peer(world, rank), world->rank);
        release_fence();
        store_relaxed(&progress->refused, clock.step);
        if (step.finished_lag)
            store_relaxed(&progress->finished, clock.step);
    }
}

static const void *const kernels[] = {(const void *)open_step, (const void *)report_sizes,
                                      (const void *)refuse_step};
const epf_kernel_list epf_bulk_open_kernels = EPF_KERNEL_LIST(kernels);

epf_status epf_cuda_open_step(const epf_step *step, const epf_routing *routing,
                              const epf_offer *offer, epf_stream stream) {
    static const epf_routing no_routing = {};
    static const epf_offer no_offer = {};
    const void *arguments[] = {step, routing ? routing : &no_routing, offer ? offer : &no_offer};
    return epf_launch_early((const void *)open_step, step, 1, step->world.ranks * sizeof(char *),
                            arguments, stream);
}

epf_status epf_cuda_measure(const epf_step *step, const epf_routing *routing, epf_stream stream) {
    const void *arguments[] = {step};
    EPF_TRY(epf_cuda_count_choices(step, routing, stream));
    EPF_TRY(epf_cuda_open_step(step, routing, NULL, stream));
    return epf_launch((const void *)report_sizes, step, 1, 0, arguments, stream);
}

epf_status epf_cuda_refuse(const epf_step *step, epf_stream stream) {
    const void *arguments[] = {step};
    return epf_launch((const void *)refuse_step, step, 1, 0, arguments, stream);
}
