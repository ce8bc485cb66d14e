// The handshake of handshake.h, on a GPU. One warp of a block does each part for all peers, and a
// barrier passes what it acquired on to the others.
#ifndef EPF_EXCHANGE_GPU_HANDSHAKE_CUH
#define EPF_EXCHANGE_GPU_HANDSHAKE_CUH

#include "exchange/gpu/link.cuh"
#include "exchange/gpu/waits.cuh"
#include "exchange/handshake.h"

EPF_DEVICE epf_step_counter *counter_cell(const epf_step *step, int cell) {
    return &epf_own_state(&step->comm)->counters[cell];
}

// For a kernel that runs before the counter has been advanced to its step, or while it is.
EPF_DEVICE uint64_t coming_step(const epf_step *step) {
    return counter_cell(step, step->counter_cell)->step + 1;
}

// Whether a local kernel, which is no step, can trust the handle.
EPF_DEVICE bool holds_routing(const epf_step *step) {
    return !epf_own_state(&step->comm)->broken & epf_handle_has_routing(step);
}

struct handshake {
    epf_step_ctx ctx;
    uint32_t broken;
};

EPF_DEVICE handshake load_handshake(const epf_step *step, const epf_step_counter *counter) {
    return {epf_load_step_ctx(step, *counter), load_relaxed(&epf_own_state(&step->comm)->broken)};
}

// ---- Begin ----

// Needs no fence, since the reads that it covers belong to kernels that have completed.
template <typename LINK>
EPF_DEVICE void signal_finished(LINK link, const epf_step *step, int rank, uint64_t step_id) {
    link.signal(rank, &epf_progress_of(&step->comm, step->comm.rank)->finished,
                step_id - step->finished_lag);
}

EPF_COLD bool await_progress(const epf_comm *comm, epf_step_counter counter) {
    spin_state wait = {};
    FOR_LANES (rank, comm->ranks)
        while (load_acquire(&epf_progress_of(comm, rank)->finished) <
               epf_counter_prerequisite(counter))
            if (!keep_waiting(&wait, comm, counter.step, rank))
                return false;
    return true;
}

// Also fills the link's cache. One block of a grid `signals`. False if the group is broken.
template <typename LINK>
EPF_DEVICE bool begin_step(LINK link, handshake *own, bool signals) {
    epf_step_ctx *ctx = &own->ctx;
    uint64_t least_finished = UINT64_MAX;
    FOR_LANES (rank, ctx->comm->ranks) {
        auto peer = link.load_peer(rank);
        least_finished =
            min(least_finished, load_acquire(&epf_progress_of(ctx->comm, rank)->finished));
        link.cache_peer(rank, peer);
        if (signals && !own->broken)
            signal_finished(link, ctx->step, rank, ctx->counter.step + 1);
    }
    ctx->counter = epf_counter_advance(ctx->counter, ctx->step->kind);
    return warp_all(!own->broken && (least_finished >= epf_counter_prerequisite(ctx->counter) ||
                                     await_progress(ctx->comm, ctx->counter)));
}

// ---- Post ----

// The block's first `threads` write the histogram's counts, and the statistics.
template <typename LINK>
EPF_DEVICE void write_counts(LINK link, const epf_comm *comm, uint64_t step_id,
                             const int32_t *histogram, const epf_routing *routing, int threads) {
    FOR_EVERY (expert, (int)threadIdx.x, comm->experts, threads) {
        int rank = epf_rank_of(comm, expert);
        int32_t *counts = link.send_buffer(rank, epf_counts_of(comm, step_id, comm->rank));
        counts[expert - epf_first_expert(comm, rank)] = histogram[expert];
    }
    FOR_EVERY (at, (int)threadIdx.x, routing->statistics_count, threads) {
        int32_t value = routing->statistics[at];
        FOR_EVERY (rank, 0, comm->ranks, 1)
            link.send_buffer(rank, epf_statistics_of(comm, step_id, comm->rank))[at] = value;
    }
}

// Sends all of the summaries but their flags. `zero_copy` may be NULL.
template <typename LINK>
EPF_DEVICE void put_summaries(LINK link, const epf_step_ctx *ctx, const epf_zero_copy *zero_copy) {
    epf_summary *place = epf_summary_of(ctx->comm, ctx->counter.step, ctx->comm->rank);
    epf_summary own = epf_make_summary(epf_own_key(ctx), 0);
    FOR_LANES (rank, ctx->comm->ranks) {
        epf_summary *summary = link.send_buffer(rank, place);
        store_relaxed(&summary->signature, own.signature);
        store_relaxed(&summary->detail, own.detail);
        if (zero_copy)
            summary->zero_copy = *zero_copy;
        link.put(rank, &place->signature,
                 2 * sizeof(uint64_t) + (zero_copy ? sizeof *zero_copy : 0));
    }
}

// In a step that routes, this also sends what write_counts wrote before a barrier. `tokens` [R]
// may be NULL.
template <typename LINK>
EPF_DEVICE void signal_summaries(LINK link, const epf_step_ctx *ctx, int statistics_count,
                                 const int32_t *tokens) {
    const epf_comm *comm = ctx->comm;
    uint64_t step_id = ctx->counter.step;
    release_fence();
    FOR_LANES (rank, comm->ranks) {
        auto put_counts = [&] {
            int experts = epf_first_expert(comm, rank + 1) - epf_first_expert(comm, rank);
            link.put(rank, epf_counts_of(comm, step_id, comm->rank),
                     ctx->step->routes ? experts * sizeof(int32_t) : 0);
            link.put(rank, epf_statistics_of(comm, step_id, comm->rank),
                     ctx->step->routes ? statistics_count * sizeof(int32_t) : 0);
        };
        link.put_signal(link.find_flag(rank, &epf_summary_of(comm, step_id, comm->rank)->flag),
                        epf_summary_flag(step_id, tokens ? tokens[rank] : 0), put_counts);
    }
}

// ---- Compare ----

// Cannot be a summary's flag, since it lacks bit 31.
constexpr uint64_t OTHER_HANDLE = 1;

// The slow path, for a summary that is late or not as expected. Returns its flag, 0 if the step has
// failed, or OTHER_HANDLE, which it reports only if `reports_handle`.
EPF_COLD uint64_t check_summary(const epf_step *step, epf_step_key own, int source,
                                bool reports_handle) {
    const epf_comm *comm = &step->comm;
    // Its counts and statistics have been zero since it was masked.
    if (epf_is_masked(comm, source))
        return epf_summary_flag(own.step, 0);
    const epf_summary *summary = epf_summary_of(comm, own.step, source);
    const uint64_t *refused = &epf_progress_of(comm, source)->refused;
    spin_state wait = {};
    uint64_t flag, latest_refused = 0;
    for (;;) {
        uint64_t next_refused = load_relaxed(refused);
        flag = load_acquire(&summary->flag);
        if (epf_summary_is_ready(flag, own.step) || latest_refused >= own.step)
            break;
        if (next_refused >= own.step)
            latest_refused = load_acquire(refused);
        if (!keep_waiting(&wait, comm, own.step, source))
            return 0;
    }
    epf_mismatch found = epf_compare_summary(step, own, source, summary, flag);
    if (found.kind == EPF_FAULT_KINDS)
        return flag;
    if (found.kind == EPF_FAULT_OTHER_HANDLE && !reports_handle)
        return OTHER_HANDLE;
    report_fault(comm, own.step, found.kind, source, found.first, found.second);
    return 0;
}

// Whether every rank runs this same step. `tokens` [R], if given, gets what each sends here. A
// summary gets so many POLLS before it counts as late.
template <int POLLS = 1>
EPF_DEVICE bool await_summaries(const handshake *own, int32_t *tokens = NULL) {
    const epf_step *step = own->ctx.step;
    epf_step_key key = epf_own_key(&own->ctx);
    bool agreed = !own->broken;
    int other_handle = -1;
    FOR_LANES (source, own->broken ? 0 : step->comm.ranks) {
        const epf_summary *summary = epf_summary_from(&own->ctx, source);
        bool masked = POLLS > 1 && epf_is_masked(&step->comm, source), matches;
        int polls = POLLS;
        uint64_t flag;
#pragma unroll 1
        do {
            uint64_t signature = load_relaxed(&summary->signature);
            uint64_t detail = load_relaxed(&summary->detail);
            flag = load_acquire(&summary->flag);
            matches = epf_summary_matches(step, key, flag, signature, detail);
        } while (POLLS > 1 && !matches && !masked && --polls > 0);
        if (!matches)
            flag = check_summary(step, key, source, false);
        agreed &= flag != 0;
        other_handle = flag == OTHER_HANDLE ? source : other_handle;
        if (tokens)
            tokens[source] = epf_summary_tokens(flag);
    }
    if (warp_all(agreed && other_handle < 0))
        return true;
    if (warp_all(agreed) && other_handle >= 0)
        check_summary(step, key, other_handle, true);
    return false;
}

#endif
