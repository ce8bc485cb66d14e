// The handshake of handshake.h, on the CPU.
#include "exchange/cpu/step_ctx.h"

#include <string.h>

static void signal_all(const epf_step_ctx *ctx, uint64_t *flag, uint64_t word) {
    if (epf_is_broken(ctx->comm))
        return;
    for (int nth = 0; nth < ctx->comm->ranks; nth++)
        epf_link_signal(ctx->step, epf_nth_peer(ctx->comm, nth), flag, word);
}

static void signal_finished(const epf_step_ctx *ctx, int lag) {
    signal_all(ctx, &epf_progress_of(ctx->comm, ctx->comm->rank)->finished,
               ctx->counter.step - (uint64_t)lag);
}

static epf_step_counter advance_counter(const epf_step *step) {
    epf_step_counter *counter = &epf_own_state(&step->comm)->counters[0];
    *counter = epf_counter_advance(*counter, step->kind);
    return *counter;
}

// Signed, since the first steps' prerequisites lie before step 0.
static bool has_finished(const epf_step_ctx *ctx, int source, int64_t step) {
    return (int64_t)epf_link_poll(&epf_progress_of(ctx->comm, source)->finished) >= step;
}

bool epf_step_begin(epf_step_ctx *ctx, const epf_step *step) {
    *ctx = epf_load_step_ctx(step, advance_counter(step));
    if (step->kind <= EPF_STEP_LL_COMBINE)
        epf_own_state(&step->comm)->call_counters[step->call_slot] = ctx->counter;
    if (step->finished_lag)
        signal_finished(ctx, step->finished_lag);
    return epf_await(ctx, has_finished, (int64_t)epf_counter_prerequisite(ctx->counter));
}

void epf_step_resume(epf_step_ctx *ctx, const epf_step *step) {
    epf_step_counter counter = epf_own_state(&step->comm)->call_counters[step->call_slot];
    *ctx = epf_load_step_ctx(step, counter);
    if (step->finished_lag)
        signal_finished(ctx, step->finished_lag);
}

epf_status epf_step_refuse(const epf_step *step, epf_stream stream) {
    (void)stream;
    epf_step_ctx ctx = epf_make_step_ctx(step, advance_counter(step));
    signal_all(&ctx, &epf_progress_of(ctx.comm, step->comm.rank)->refused, ctx.counter.step);
    if (step->finished_lag)
        signal_finished(&ctx, 0);
    return EPF_OK;
}

// Writes what a masked rank would post.
static void write_masked_summary(const epf_step_ctx *ctx, int peer) {
    epf_step_key key = epf_own_key(ctx);
    key.detail = ctx->step->routes ? 0 : key.detail;
    *epf_summary_of(ctx->comm, key.step, peer) = epf_make_summary(key, 0);
    memset(epf_counts_of(ctx->comm, key.step, peer), 0,
           (size_t)ctx->comm->local_experts * sizeof(int32_t));
}

void epf_post_summary(const epf_step_ctx *ctx, int peer, int32_t tokens,
                      const epf_zero_copy *zero_copy) {
    if (epf_is_masked(ctx->comm, peer)) {
        write_masked_summary(ctx, peer);
        return;
    }
    epf_summary *place = epf_summary_of(ctx->comm, ctx->counter.step, ctx->comm->rank);
    epf_summary summary = epf_make_summary(epf_own_key(ctx), tokens);
    epf_link_write(ctx->step, peer, &place->signature, &summary.signature, sizeof(uint64_t));
    epf_link_write(ctx->step, peer, &place->detail, &summary.detail, sizeof(uint64_t));
    if (zero_copy)
        epf_link_write(ctx->step, peer, &place->zero_copy, zero_copy, sizeof *zero_copy);
    epf_link_signal(ctx->step, peer, &place->flag, summary.flag);
}

static bool has_posted_or_refused(const epf_step_ctx *ctx, int source, int64_t step) {
    return epf_summary_is_ready(epf_link_poll(&epf_summary_from(ctx, source)->flag),
                                (uint64_t)step) ||
           (int64_t)epf_link_poll(&epf_progress_of(ctx->comm, source)->refused) >= step;
}

bool epf_await_summaries(const epf_step_ctx *ctx) {
    if (!epf_await(ctx, has_posted_or_refused, (int64_t)ctx->counter.step))
        return false;
    epf_step_key own = epf_own_key(ctx);
    epf_mismatch handle = {.kind = EPF_FAULT_KINDS};
    bool agreed = true;
    for (int source = 0; source < ctx->comm->ranks; source++) {
        const epf_summary *summary = epf_summary_from(ctx, source);
        epf_mismatch found =
            epf_compare_summary(ctx->step, own, source, summary, epf_link_poll(&summary->flag));
        if (found.kind == EPF_FAULT_OTHER_HANDLE) {
            handle = handle.kind == EPF_FAULT_KINDS ? found : handle;
        } else if (found.kind != EPF_FAULT_KINDS) {
            epf_report(ctx, found.kind, source, found.first, found.second);
            agreed = false;
        }
    }
    if (agreed && handle.kind != EPF_FAULT_KINDS)
        epf_report(ctx, handle.kind, handle.rank, handle.first, handle.second);
    return agreed && handle.kind == EPF_FAULT_KINDS;
}
