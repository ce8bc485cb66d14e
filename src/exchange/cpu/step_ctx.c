// How a step begins, and how ranks find out whether they all mean the same one.
#include "exchange/cpu/step_ctx.h"

#include <string.h>

bool epf_has_routing(const epf_step *step) {
    return epf_route_is_filled(&step->route, *step->route.header,
                               epf_state_of(step->comm.segment)->first_step);
}

static epf_progress *progress_of(const epf_step_ctx *ctx, int source) {
    return epf_progress_of(ctx->comm, ctx->comm->segment, source);
}

// A broken rank has left steps without a summary, which a later flag would pass off as refused.
static void tell_all(const epf_step_ctx *ctx, uint64_t *flag, uint64_t word) {
    if (epf_is_broken(ctx->comm))
        return;
    for (int nth = 0; nth < ctx->comm->ranks; nth++)
        epf_link_signal(ctx->step, epf_nth_peer(ctx->comm, nth), flag, word);
}

static void tell_finished(const epf_step_ctx *ctx, int lag) {
    tell_all(ctx, &progress_of(ctx, ctx->comm->rank)->finished, ctx->counter.step - (uint64_t)lag);
}

static epf_step_ctx advance_step(const epf_step *step) {
    epf_step_counter *counter = &epf_state_of(step->comm.segment)->counters[0];
    *counter = epf_counter_advance(*counter, step->kind);
    return (epf_step_ctx){step, &step->comm, &step->route, *counter};
}

// Signed, since the first steps' prerequisites lie before step 0.
static bool has_finished(const epf_step_ctx *ctx, int source, int64_t step) {
    return (int64_t)epf_link_poll(&progress_of(ctx, source)->finished) >= step;
}

bool epf_step_begin(epf_step_ctx *ctx, const epf_step *step) {
    *ctx = advance_step(step);
    if (step->kind <= EPF_STEP_LL_COMBINE)
        epf_state_of(step->comm.segment)->call_counters[step->call_slot] = ctx->counter;
    if (step->finished_lag)
        tell_finished(ctx, step->finished_lag);
    return epf_await(ctx, has_finished, (int64_t)epf_counter_prerequisite(ctx->counter));
}

void epf_step_resume(epf_step_ctx *ctx, const epf_step *step) {
    epf_step_counter counter = epf_state_of(step->comm.segment)->call_counters[step->call_slot];
    *ctx = (epf_step_ctx){step, &step->comm, &step->route, counter};
    if (step->finished_lag)
        tell_finished(ctx, step->finished_lag);
}

epf_status epf_step_refuse(const epf_step *step, epf_stream stream) {
    (void)stream;
    epf_step_ctx ctx = advance_step(step);
    tell_all(&ctx, &progress_of(&ctx, step->comm.rank)->refused, ctx.counter.step);
    if (step->finished_lag)
        tell_finished(&ctx, 0);
    return EPF_OK;
}

static uint64_t own_signature(const epf_step_ctx *ctx) {
    return epf_signature(ctx->step->signature, ctx->counter);
}

static uint64_t own_detail(const epf_step_ctx *ctx) {
    if (ctx->step->routes)
        return (uint64_t)ctx->route->tokens;
    return epf_has_routing(ctx->step) ? epf_handle_detail(ctx->route->header->step)
                                      : EPF_NO_ROUTING;
}

// Writes what a masked rank would post if it made our call with no tokens.
static void write_masked_summary(const epf_step_ctx *ctx, int peer) {
    const epf_comm *comm = ctx->comm;
    uint64_t step_id = ctx->counter.step;
    *epf_summary_of(comm, comm->segment, step_id, peer) = (epf_summary){
        .flag = epf_summary_flag(step_id, 0),
        .signature = epf_with_step(step_id, own_signature(ctx)),
        .detail = epf_with_step(step_id, ctx->step->routes ? 0 : own_detail(ctx)),
    };
    memset(epf_counts_of(comm, comm->segment, step_id, peer), 0,
           (size_t)comm->local_experts * sizeof(int32_t));
}

void epf_post_summary(const epf_step_ctx *ctx, int peer, int32_t tokens,
                      const epf_zero_copy *zero_copy) {
    const epf_comm *comm = ctx->comm;
    uint64_t step_id = ctx->counter.step;
    if (epf_is_masked(comm, peer)) {
        write_masked_summary(ctx, peer);
        return;
    }
    epf_summary *place = epf_summary_of(comm, comm->segment, step_id, comm->rank);
    const uint64_t words[] = {epf_with_step(step_id, own_signature(ctx)),
                              epf_with_step(step_id, own_detail(ctx))};
    epf_link_put(ctx->step, peer, (char *)place + offsetof(epf_summary, signature), words,
                 sizeof words);
    if (zero_copy)
        epf_link_put(ctx->step, peer, &place->zero_copy, zero_copy, sizeof *zero_copy);
    epf_link_signal(ctx->step, peer, &place->flag, epf_summary_flag(step_id, tokens));
}

static bool has_posted(const epf_step_ctx *ctx, int source) {
    return epf_summary_is_ready(epf_link_poll(&epf_summary_from(ctx, source)->flag),
                                ctx->counter.step);
}

// A refusal may be of a later step, so only a second poll of the summary tells which it was.
static bool has_posted_or_refused(const epf_step_ctx *ctx, int source, int64_t step) {
    return has_posted(ctx, source) ||
           (int64_t)epf_link_poll(&progress_of(ctx, source)->refused) >= step;
}

static bool calls_agree(const epf_step_ctx *ctx) {
    int refuser = -1;
    for (int source = 0; source < ctx->comm->ranks; source++) {
        if (!has_posted(ctx, source)) {
            refuser = refuser < 0 ? source : refuser;
            continue;
        }
        uint64_t theirs = epf_summary_from(ctx, source)->signature & EPF_VALUE_MASK;
        if (theirs != own_signature(ctx)) {
            epf_report(ctx, EPF_FAULT_OTHER_CALL, source, (int64_t)theirs,
                       (int64_t)own_signature(ctx));
            return false;
        }
    }
    if (refuser >= 0)
        epf_report(ctx, EPF_FAULT_PEER_REFUSED, refuser, 0, 0);
    return refuser < 0;
}

// A missing routing comes first: a rank without one cannot compare, and all must break or none.
static bool handles_agree(const epf_step_ctx *ctx) {
    uint64_t ours = own_detail(ctx);
    if (ours == EPF_NO_ROUTING) {
        epf_report(ctx, EPF_FAULT_UNROUTED, ctx->comm->rank, 0, 0);
        return false;
    }
    int other = -1;
    for (int source = 0; source < ctx->comm->ranks; source++) {
        uint64_t theirs = epf_summary_from(ctx, source)->detail & EPF_VALUE_MASK;
        if (theirs == EPF_NO_ROUTING) {
            epf_report(ctx, EPF_FAULT_PEER_UNROUTED, source, 0, 0);
            return false;
        }
        other = other < 0 && theirs != ours ? source : other;
    }
    if (other >= 0)
        epf_report(ctx, EPF_FAULT_OTHER_HANDLE, other,
                   (int64_t)(epf_summary_from(ctx, other)->detail & EPF_VALUE_MASK), (int64_t)ours);
    return other < 0;
}

bool epf_await_summaries(const epf_step_ctx *ctx) {
    return epf_await(ctx, has_posted_or_refused, (int64_t)ctx->counter.step) && calls_agree(ctx) &&
           (ctx->step->routes || handles_agree(ctx));
}
