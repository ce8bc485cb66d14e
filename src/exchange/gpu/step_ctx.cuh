// A step's synchronisation: the counter, progress flags and summaries of protocol.h. One warp of a
// block does each of these for all peers, and a barrier passes what it acquired on to the others.
#ifndef EPF_EXCHANGE_GPU_STEP_CTX_CUH
#define EPF_EXCHANGE_GPU_STEP_CTX_CUH

#include "exchange/gpu/waits.cuh"

// What a kernel reads first. Nothing in it depends on another load.
struct step_ctx {
    epf_step_counter counter;
    epf_route_header header; // only in a step that does not route
    uint64_t first_step;
    uint32_t broken;
};

EPF_DEVICE step_ctx load_step_ctx(const epf_step *step, const epf_step_counter *counter) {
    epf_state *state = own_state(&step->comm);
    step_ctx ctx = {*counter, {}, state->first_step, load_relaxed(&state->broken)};
    if (!step->routes)
        ctx.header = *step->route.header;
    return ctx;
}

EPF_DEVICE epf_step_counter *counter_cell(const epf_step *step, int cell) {
    return &own_state(&step->comm)->counters[cell];
}

// For a kernel that runs before the counter has been advanced to its step, or while it is.
EPF_DEVICE uint64_t coming_step(const epf_step *step) {
    return counter_cell(step, step->counter_cell)->step + 1;
}

EPF_DEVICE bool has_routing(const epf_step *step, const step_ctx *ctx) {
    return step->routes || epf_route_is_filled(&step->route, ctx->header, ctx->first_step);
}

// Whether a local kernel, which is no step, can trust the handle.
EPF_DEVICE bool holds_routing(const epf_step *step) {
    const epf_state *state = own_state(&step->comm);
    return !state->broken &
           epf_route_is_filled(&step->route, *step->route.header, state->first_step);
}

EPF_DEVICE uint64_t detail_of(const epf_step *step, const step_ctx *ctx) {
    if (step->routes)
        return (uint64_t)step->route.tokens;
    return has_routing(step, ctx) ? epf_handle_detail(ctx->header.step) : EPF_NO_ROUTING;
}

// ---- Traffic ----

EPF_COLD void add_traffic(const epf_comm *comm, int rank, int bytes, int dispatch_rows,
                          int read_bytes) {
    epf_traffic *traffic = &own_state(comm)->traffic;
    if (rank == comm->rank)
        return;
    atomicAdd((unsigned long long *)&traffic->bytes, bytes);
    atomicAdd((unsigned long long *)&traffic->dispatch_rows, dispatch_rows);
    atomicAdd((unsigned long long *)&traffic->remote_read_bytes, read_bytes);
}

EPF_DEVICE void count_sent(const epf_step *step, int rank, int bytes, int dispatch_rows = 0) {
    if (step->counts_traffic)
        add_traffic(&step->comm, rank, bytes, dispatch_rows, 0);
}

EPF_DEVICE void count_read(const epf_step *step, int rank, int bytes) {
    if (step->counts_traffic)
        add_traffic(&step->comm, rank, bytes, 0, bytes);
}

// ---- Progress ----

// Relaxed, since the reads that it covers belong to kernels that have completed.
EPF_DEVICE void tell_finished(const epf_step *step, char *peer, int rank, uint64_t step_id) {
    const epf_comm *comm = &step->comm;
    store_relaxed(&epf_progress_of(comm, peer, comm->rank)->finished, step_id - step->finished_lag);
    count_sent(step, rank, sizeof step_id);
}

EPF_COLD bool await_progress(const epf_comm *comm, epf_step_counter counter) {
    spin_state wait = {};
    FOR_LANES (rank, comm->ranks) {
        const uint64_t *finished = &epf_progress_of(comm, comm->segment, rank)->finished;
        while (load_acquire(finished) < epf_counter_prerequisite(counter))
            if (!keep_waiting(&wait, comm, counter.step, rank))
                return false;
    }
    return true;
}

// Advances `ctx` to this step, sends this rank's progress if `tells`, and waits until the peers
// have finished reading the step's window. It also copies their segments' addresses to `peers`.
EPF_DEVICE bool begin_step(const epf_step *step, step_ctx *ctx, bool tells, char **peers) {
    const epf_comm *comm = &step->comm;
    uint64_t least_finished = UINT64_MAX;
    FOR_LANES (rank, comm->ranks) {
        char *peer = epf_peer(comm, rank);
        least_finished = min(least_finished,
                             load_acquire(&epf_progress_of(comm, comm->segment, rank)->finished));
        peers[rank] = peer;
        if (tells && !ctx->broken)
            tell_finished(step, peer, rank, ctx->counter.step + 1);
    }
    ctx->counter = epf_counter_advance(ctx->counter, step->kind);
    return warp_all(!ctx->broken && (least_finished >= epf_counter_prerequisite(ctx->counter) ||
                                     await_progress(comm, ctx->counter)));
}

// ---- Summaries ----

// The block's first `threads` send the histogram's counts and statistics. A barrier must follow.
EPF_DEVICE void post_counts(const epf_step *step, uint64_t step_id, char *const *peers,
                            const int32_t *histogram, const epf_routing *routing, int threads) {
    const epf_comm *comm = &step->comm;
    FOR_EVERY (expert, (int)threadIdx.x, comm->experts, threads) {
        int rank = epf_rank_of(comm, expert);
        int32_t *counts = epf_counts_of(comm, peers[rank], step_id, comm->rank);
        counts[expert - epf_first_expert(comm, rank)] = histogram[expert];
        count_sent(step, rank, sizeof(int32_t));
    }
    FOR_EVERY (at, (int)threadIdx.x, routing->statistics_count, threads) {
        int32_t value = routing->statistics[at];
        FOR_EVERY (rank, 0, comm->ranks, 1) {
            epf_statistics_of(comm, peers[rank], step_id, comm->rank)[at] = value;
            count_sent(step, rank, sizeof value);
        }
    }
}

// All but the flags, which release_summaries writes. `zero_copy` may be NULL.
EPF_DEVICE void write_summaries(const epf_step *step, const step_ctx *ctx, char *const *peers,
                                const epf_zero_copy *zero_copy) {
    const epf_comm *comm = &step->comm;
    uint64_t step_id = ctx->counter.step;
    FOR_LANES (rank, comm->ranks) {
        epf_summary *summary = epf_summary_of(comm, peers[rank], step_id, comm->rank);
        store_relaxed(&summary->signature,
                      epf_with_step(step_id, epf_signature(step->signature, ctx->counter)));
        store_relaxed(&summary->detail, epf_with_step(step_id, detail_of(step, ctx)));
        if (zero_copy)
            summary->zero_copy = *zero_copy;
        count_sent(step, rank,
                   offsetof(epf_summary, zero_copy) + (zero_copy ? sizeof *zero_copy : 0));
    }
}

// `tokens` [R] may be NULL.
EPF_DEVICE void release_summaries(const epf_comm *comm, uint64_t step_id, char *const *peers,
                                  const int32_t *tokens) {
    release_fence();
    FOR_LANES (rank, comm->ranks)
        store_relaxed(&epf_summary_of(comm, peers[rank], step_id, comm->rank)->flag,
                      epf_summary_flag(step_id, tokens ? tokens[rank] : 0));
}

// Returns the summary's flag, or 0 if it will never come.
EPF_DEVICE uint64_t await_summary_flag(const epf_comm *comm, uint64_t step_id, int source) {
    const uint64_t *flag = &epf_summary_of(comm, comm->segment, step_id, source)->flag;
    const uint64_t *refused = &epf_progress_of(comm, comm->segment, source)->refused;
    spin_state wait = {};
    uint64_t latest_refused = 0;
    do {
        uint64_t next_refused = load_relaxed(refused);
        uint64_t word = load_acquire(flag);
        if (epf_summary_is_ready(word, step_id))
            return word;
        if (latest_refused >= step_id) {
            report_fault(comm, step_id, EPF_FAULT_PEER_REFUSED, source, 0, 0);
            return 0;
        }
        if (next_refused >= step_id)
            latest_refused = load_acquire(refused);
    } while (keep_waiting(&wait, comm, step_id, source));
    return 0;
}

// Cannot be a summary's flag, since it lacks bit 31.
constexpr uint64_t OTHER_HANDLE = 1;

// The slow path, for a summary that is late or not as expected. Returns its flag, 0 if the step has
// failed, or OTHER_HANDLE, which it does not report.
EPF_COLD uint64_t check_summary(const epf_step *step, uint64_t step_id, int source,
                                uint64_t own_signature, uint64_t own_detail) {
    const epf_comm *comm = &step->comm;
    const epf_summary *summary = epf_summary_of(comm, comm->segment, step_id, source);
    // Its counts and statistics have been zero since it was masked.
    if (epf_is_masked(comm, source))
        return epf_summary_flag(step_id, 0);
    uint64_t flag = await_summary_flag(comm, step_id, source);
    if (!flag)
        return 0;
    uint64_t signature = load_relaxed(&summary->signature) & EPF_VALUE_MASK;
    uint64_t detail = load_relaxed(&summary->detail) & EPF_VALUE_MASK;
    if (signature != own_signature)
        report_fault(comm, step_id, EPF_FAULT_OTHER_CALL, source, signature, own_signature);
    else if (step->routes || (detail == own_detail && detail != EPF_NO_ROUTING))
        return flag;
    else if (own_detail == EPF_NO_ROUTING)
        report_fault(comm, step_id, EPF_FAULT_UNROUTED, comm->rank, 0, 0);
    else if (detail == EPF_NO_ROUTING)
        report_fault(comm, step_id, EPF_FAULT_PEER_UNROUTED, source, 0, 0);
    else
        return OTHER_HANDLE;
    return 0;
}

EPF_COLD void report_other_handle(const epf_comm *comm, uint64_t step_id, int source,
                                  uint64_t own_detail) {
    uint64_t detail = load_relaxed(&epf_summary_of(comm, comm->segment, step_id, source)->detail);
    report_fault(comm, step_id, EPF_FAULT_OTHER_HANDLE, source, detail & EPF_VALUE_MASK,
                 own_detail);
}

// Whether every rank runs this same step. `tokens` [R], if given, gets what each sends here.
EPF_DEVICE bool await_summaries(const epf_step *step, const step_ctx *ctx, int32_t *tokens) {
    const epf_comm *comm = &step->comm;
    uint64_t step_id = ctx->counter.step;
    uint64_t own_signature = epf_signature(step->signature, ctx->counter);
    uint64_t own_detail = detail_of(step, ctx);
    bool agreed = !ctx->broken;
    int other_handle = -1;
    FOR_LANES (source, ctx->broken ? 0 : comm->ranks) {
        const epf_summary *summary = epf_summary_of(comm, comm->segment, step_id, source);
        uint64_t signature = load_relaxed(&summary->signature);
        uint64_t detail = load_relaxed(&summary->detail);
        uint64_t flag = load_acquire(&summary->flag);
        // A detail of zero might be fresh memory, read before the flag was written.
        bool same_handle =
            detail == epf_with_step(step_id, own_detail) && detail && own_detail != EPF_NO_ROUTING;
        if (!(epf_summary_is_ready(flag, step_id) &
              (signature == epf_with_step(step_id, own_signature)) & (step->routes | same_handle)))
            flag = check_summary(step, step_id, source, own_signature, own_detail);
        agreed &= flag != 0;
        other_handle = flag == OTHER_HANDLE ? source : other_handle;
        if (tokens)
            tokens[source] = epf_summary_tokens(flag);
    }
    if (warp_all(agreed && other_handle < 0))
        return true;
    // All ranks must break or none, and one that refused or has no routing compares no handles.
    if (warp_all(agreed) && other_handle >= 0)
        report_other_handle(comm, step_id, other_handle, own_detail);
    return false;
}

#endif
