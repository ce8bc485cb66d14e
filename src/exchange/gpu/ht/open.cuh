// Opening a high-throughput step: one block exchanges and compares the summaries, like DeepEP's
// notify. Also the start of a refusal, which is one block too.
#ifndef EPF_EXCHANGE_GPU_HT_OPEN_CUH
#define EPF_EXCHANGE_GPU_HT_OPEN_CUH

#include "exchange/gpu/handshake.cuh"

// Leaves the result in `opened`, so that all blocks of the next kernel act on the same one. The
// first warp calls `posted` between its summaries' signals and its wait for the peers'.
template <typename LINK, typename POSTED>
EPF_DEVICE void ht_open(LINK link, const epf_step *step, const epf_routing *routing,
                        const epf_zero_copy *zero_copy, POSTED posted) {
    const epf_comm *comm = &step->comm;
    const int32_t *histogram = epf_histogram_of(comm);
    __shared__ uint64_t step_id;
    handshake own = {epf_make_step_ctx(step, {})};
    bool ready = true;
    if (warp_id() == 0) {
        own = load_handshake(step, counter_cell(step, step->counter_cell));
        ready = begin_step(link, &own, true);
        if (lane_id() == 0)
            step_id = own.ctx.counter.step;
    }
    ready = __syncthreads_and(ready); // The peers may be written to.

    if (ready && step->routes)
        write_counts(link, comm, step_id, histogram, routing, THREADS);
    __syncthreads(); // The counts are written, so the summaries may follow them.

    if (warp_id() > 0)
        return;
    if (ready) {
        put_summaries(link, &own.ctx, step->routes ? NULL : zero_copy);
        signal_summaries(link, &own.ctx, routing->statistics_count,
                         step->routes ? histogram + comm->experts : NULL);
        posted(own.ctx.counter);
    }
    bool opened = ready && await_summaries(&own);
    if (lane_id() == 0) {
        *counter_cell(step, step->counter_cell) = own.ctx.counter;
        epf_own_state(comm)->opened = opened;
    }
}

// Advances the step counter, and gives the refused step, or 0 if this rank may signal nothing.
EPF_DEVICE uint64_t begin_refusal(const epf_step *step) {
    epf_step_counter *cell = counter_cell(step, step->counter_cell);
    epf_step_counter counter = epf_counter_advance(*cell, step->kind);
    __syncthreads(); // Every thread has read the counter.
    if (threadIdx.x == 0)
        *cell = counter;
    if (epf_own_state(&step->comm)->broken)
        return 0;
    release_fence();
    return counter.step;
}

#endif
