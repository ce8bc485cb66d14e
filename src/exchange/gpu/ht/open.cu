// The single-block kernels: opening a high-throughput step (exchanging and comparing summaries,
// like DeepEP's notify), measuring, and refusing.
#include "exchange/gpu/launch.h"
#include "exchange/gpu/step_ctx.cuh"

// Leaves the result in `opened`, so that all blocks of the next kernel act on the same one.
EPF_KERNEL open_step(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_routing routing,
                     EPF_ARGUMENT epf_zero_copy zero_copy) {
    grid_dependency_wait();
    const epf_comm *comm = &step.comm;
    const int32_t *histogram = (const int32_t *)(comm->segment + comm->offsets.histogram);
    char **peers = (char **)dynamic_shared();
    __shared__ uint64_t step_id;
    step_ctx ctx = {};
    bool ready = true;
    if (warp_id() == 0) {
        ctx = load_step_ctx(&step, counter_cell(&step, step.counter_cell));
        ready = begin_step(&step, &ctx, true, peers);
        if (lane_id() == 0)
            step_id = ctx.counter.step;
    }
    ready = __syncthreads_and(ready);
    if (ready && step.routes)
        post_counts(&step, step_id, peers, histogram, &routing, THREADS);
    __syncthreads();
    if (warp_id() > 0)
        return;
    if (ready) {
        write_summaries(&step, &ctx, peers, step.routes ? NULL : &zero_copy);
        release_summaries(comm, step_id, peers, step.routes ? histogram + comm->experts : NULL);
    }
    bool opened = ready && await_summaries(&step, &ctx, NULL);
    if (lane_id() == 0) {
        *counter_cell(&step, step.counter_cell) = ctx.counter;
        own_state(comm)->opened = opened;
    }
}

EPF_KERNEL report_sizes(EPF_ARGUMENT epf_step step) {
    const epf_comm *comm = &step.comm;
    uint64_t step_id = counter_cell(&step, step.counter_cell)->step;
    int sources = own_state(comm)->opened ? comm->ranks : 0;
    // The thread after the last expert's sums the tokens.
    for (int expert = threadIdx.x; expert <= comm->local_experts; expert += THREADS) {
        bool tokens = expert == comm->local_experts;
        int64_t total = 0;
        for (int source = 0; source < sources; source++)
            total +=
                tokens
                    ? epf_summary_tokens(epf_summary_of(comm, comm->segment, step_id, source)->flag)
                    : epf_counts_of(comm, comm->segment, step_id, source)[expert];
        *(tokens ? &comm->monitor->measured_tokens : &comm->monitor->measured_counts[expert]) =
            (int32_t)epf_min(total, INT32_MAX);
    }
}

EPF_KERNEL refuse_step(EPF_ARGUMENT epf_step step) {
    const epf_comm *comm = &step.comm;
    epf_step_counter counter =
        epf_counter_advance(*counter_cell(&step, step.counter_cell), step.kind);
    __syncthreads();
    if (threadIdx.x == 0)
        *counter_cell(&step, step.counter_cell) = counter;
    // A broken rank has left earlier steps without a summary, which this would pass off as refused.
    if (own_state(comm)->broken)
        return;
    FOR_THREADS (rank, comm->ranks) {
        epf_progress *progress = epf_progress_of(comm, epf_peer(comm, rank), comm->rank);
        release_fence();
        store_relaxed(&progress->refused, counter.step);
        if (step.finished_lag)
            store_relaxed(&progress->finished, counter.step);
    }
}

static const void *const kernels[] = {(const void *)open_step, (const void *)report_sizes,
                                      (const void *)refuse_step};
const epf_kernel_list epf_ht_open_kernels = EPF_KERNEL_LIST(kernels);

epf_status epf_cuda_open_step(const epf_step *step, const epf_routing *routing,
                              const epf_zero_copy *zero_copy, epf_stream stream) {
    static const epf_routing no_routing = {};
    static const epf_zero_copy no_zero_copy = {};
    const void *arguments[] = {step, routing ? routing : &no_routing,
                               zero_copy ? zero_copy : &no_zero_copy};
    return epf_launch_pdl((const void *)open_step, step, 1, step->comm.ranks * sizeof(char *),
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
