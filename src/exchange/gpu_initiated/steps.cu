// The kernels that signal summaries over a network: the low-latency send halves, the opening of a
// high-throughput step, and refusals.
#include "exchange/gpu/ht/open.cuh"
#include "exchange/gpu/ll/combine_send.cuh"
#include "exchange/gpu/ll/dispatch_send.cuh"
#include "exchange/gpu_initiated/put_link.cuh"

// ---- Low latency ----

EPF_DEVICE void end_send_half(const epf_step *step, const epf_link *link, int statistics_count) {
    if (!ends_last(link) || (int)threadIdx.x >= step->comm.ranks)
        return;
    release_fence();
    post_summaries(step, link, *call_counter_of(step), statistics_count, THREADS);
}

template <epf_dtype FORM, bool ALIGNED>
EPF_KERNEL put_rows(EPF_ARGUMENT send_plan plan, EPF_ARGUMENT epf_step step,
                    EPF_ARGUMENT epf_routing routing, EPF_ARGUMENT epf_payload payload,
                    EPF_ARGUMENT epf_link link) {
    run_roles(ll_dispatch_send<put_link, FORM, ALIGNED>{
        {&step, &link}, &step, &routing, &payload, &plan});
    end_send_half(&step, &link, routing.statistics_count);
}

template <epf_dtype DTYPE, bool ALIGNED, bool FP8 = false>
EPF_KERNEL put_sums(int warp_tokens, EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_sum sum,
                    EPF_ARGUMENT epf_link link) {
    int token_slots = sum.invariant ? step.route.topk : 1;
    int batch_slots = gridDim.x * COPY_WARPS * warp_tokens * token_slots;
    put_link used = step.route.max_received <= link.combine_tokens
                        ? put_link(&step, &link)
                        : put_link(&step, &link, batch_slots, token_slots);
    run_roles(ll_combine_send<put_link, DTYPE, ALIGNED, FP8>{used, &step, &sum, warp_tokens});
    end_send_half(&step, &link, 0);
}

// ---- Single blocks ----

// Precedes a receive half, since a send half must not wait for the peers' rows.
EPF_KERNEL acquire_step(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_link link) {
    acquire_puts(&step.comm, &link, call_counter_of(&step)->step, THREADS);
}

EPF_KERNEL open_step(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_routing routing,
                     EPF_ARGUMENT epf_zero_copy zero_copy, EPF_ARGUMENT epf_link link) {
    grid_dependency_wait();
    ht_open(put_link(&step, &link), &step, &routing, &zero_copy, [&](epf_step_counter counter) {
        post_summaries(&step, &link, counter, routing.statistics_count, WARP);
        // A lane that finds a mismatch breaks the group, and the others' summaries would be
        // dropped.
        warp_sync();
        acquire_puts(&step.comm, &link, counter.step, WARP);
    });
}

EPF_KERNEL refuse_step(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_link link) {
    const epf_comm *comm = &step.comm;
    uint64_t step_id = begin_refusal(&step);
    if (!step_id)
        return;
    uint64_t *refused = &epf_progress_of(comm, comm->rank)->refused;
    FOR_THREADS (rank, comm->ranks) {
        if (!takes_puts(comm, &link, rank)) {
            mapped_link<false>{&step}.signal(rank, refused, step_id);
            continue;
        }
        // If it overtakes the summary of an earlier step all the same, the peer reports that step
        // as refused too. That is safe, since it does follow the step's puts.
        net_flush(peer_of(comm, &link, rank));
        add_signal(&link, peer_of(comm, &link, rank), refused, step_id - link.peers[rank].refused);
        link.peers[rank].refused = step_id;
    }
}

// The peers may have put rows here in a step that this rank refused. It goes step by step, since a
// peer may need to hear of one before it can send the next.
EPF_KERNEL finish_steps(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_link link, int refused_steps) {
    const epf_comm *comm = &step.comm;
    uint64_t latest = counter_cell(&step, step.counter_cell)->step;
    for (uint64_t finished = latest - refused_steps;; finished++) {
        // All peers' puts of that step have landed.
        if (__syncthreads_or(load_relaxed(&epf_own_state(comm)->broken)))
            return;
        FOR_THREADS (rank, comm->ranks) {
            if (takes_puts(comm, &link, rank))
                raise_finished(comm, &link, rank, finished);
            else
                mapped_link<false>{&step}.signal(rank, &epf_progress_of(comm, comm->rank)->finished,
                                                 finished);
        }
        if (finished == latest)
            return;
        FOR_THREADS (rank, comm->ranks)
            if (takes_puts(comm, &link, rank))
                await_puts(comm, &link, finished + 1, rank);
    }
}

// ---- The table ----

#define FP8_SUMS(dtype)                                                                            \
    { (const void *)put_sums<dtype, false, true>, (const void *)put_sums<dtype, true, true> }

static const struct {
    const void *rows[4][2], *sums[2][3][2], *acquire, *open, *refuse, *finish;
} kernels = {{EPF_PAYLOAD_FORMS(put_rows)},
             {{EPF_FLOAT_FORMS(put_sums)},
              {FP8_SUMS(EPF_FLOAT32), FP8_SUMS(EPF_FLOAT16), FP8_SUMS(EPF_BFLOAT16)}},
             (const void *)acquire_step,
             (const void *)open_step,
             (const void *)refuse_step,
             (const void *)finish_steps};

static epf_status preload(void) {
    return epf_gpu_preload(EPF_KERNEL_LIST(kernels), EPF_ALL_SHARED_BYTES);
}

static epf_status dispatch_send(const epf_step *step, const epf_link *link,
                                const epf_routing *routing, const epf_payload *payload,
                                epf_stream stream) {
    const epf_comm *comm = &step->comm;
    send_plan plan = plan_send(step, payload);
    const void *arguments[] = {&plan, step, routing, payload, link};
    return epf_launch_pdl(kernels.rows[epf_payload_form_index(payload)][payload->aligned], step,
                          plan.split.blocks, put_link::shared_bytes(comm) + histogram_bytes(comm),
                          arguments, stream);
}

static epf_status combine_send(const epf_step *step, const epf_link *link, const epf_sum *sum,
                               epf_stream stream) {
    int blocks = (int)epf_min(step->route.max_received, step->blocks);
    int warp_tokens = WARP / step->route.topk;
    // Unless the send buffer holds all tokens, it must hold a batch of every block.
    if (step->route.max_received > link->combine_tokens) {
        blocks = (int)epf_min(blocks, link->combine_tokens / COPY_WARPS);
        warp_tokens = (int)epf_min(warp_tokens, link->combine_tokens / (COPY_WARPS * blocks));
    }
    const void *arguments[] = {&warp_tokens, step, sum, link};
    return epf_launch_pdl(kernels.sums[sum->quantized][epf_form_index(sum->dtype)][sum->aligned],
                          step, blocks, put_link::shared_bytes(&step->comm), arguments, stream);
}

static epf_status acquire(const epf_step *step, const epf_link *link, epf_stream stream) {
    const void *arguments[] = {step, link};
    return epf_launch(kernels.acquire, step, 1, 0, arguments, stream);
}

static epf_status launch_open(const epf_step *step, const epf_link *link,
                              const epf_routing *routing, const epf_zero_copy *zero_copy,
                              epf_stream stream) {
    static const epf_routing no_routing = {};
    static const epf_zero_copy no_zero_copy = {};
    const void *arguments[] = {step, routing ? routing : &no_routing,
                               zero_copy ? zero_copy : &no_zero_copy, link};
    return epf_launch_pdl(kernels.open, step, 1, put_link::shared_bytes(&step->comm), arguments,
                          stream);
}

static epf_status refuse(const epf_step *step, const epf_link *link, epf_stream stream) {
    const void *arguments[] = {step, link};
    return epf_launch(kernels.refuse, step, 1, 0, arguments, stream);
}

static epf_status finish_refused(const epf_step *step, const epf_link *link, int32_t refused_steps,
                                 epf_stream stream) {
    const void *arguments[] = {step, link, &refused_steps};
    return epf_launch(kernels.finish, step, 1, 0, arguments, stream);
}

const epf_link_steps epf_put_steps = {epf_last_error, preload,     dispatch_send, combine_send,
                                      acquire,        launch_open, refuse,        finish_refused};
