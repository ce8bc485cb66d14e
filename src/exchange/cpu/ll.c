// Low-latency steps: one round through the window of the step's parity. A summary follows all of
// its rows and metadata, so it is the only flag.
#include "exchange/cpu/rows.h"
#include "exchange/cpu/steps.h"

static epf_round whole_window(const epf_comm *comm, char *window, int64_t token_bytes) {
    return (epf_round){0, comm->max_tokens, window, comm->max_tokens * token_bytes};
}

static epf_round meta_window(const epf_step_ctx *ctx) {
    return whole_window(ctx->comm, epf_metadata_of(ctx->comm, epf_counter_parity(ctx->counter)),
                        epf_meta_bytes(ctx->route->topk));
}

static epf_round dispatch_window(const epf_step_ctx *ctx, const epf_payload *payload) {
    char *rows = epf_dispatch_rows_of(ctx->comm, epf_counter_parity(ctx->counter));
    return whole_window(ctx->comm, rows, payload->wire_bytes);
}

static epf_round combine_window(const epf_step_ctx *ctx) {
    char *rows = epf_combine_rows_of(ctx->comm, epf_counter_parity(ctx->counter));
    return whole_window(ctx->comm, rows, 0);
}

epf_status epf_cpu_ll_dispatch_send(const epf_step *step, const epf_routing *routing,
                                    const epf_payload *payload, epf_stream stream) {
    (void)stream;
    epf_step_ctx ctx;
    if (!epf_step_begin(&ctx, step))
        return EPF_OK;
    if (step->routes) {
        int32_t sent[EPF_MAX_RANKS];
        epf_round metadata = meta_window(&ctx);
        epf_number_choices(&ctx, routing);
        epf_send_metadata(&ctx, &metadata, sent);
    }
    epf_round rows = dispatch_window(&ctx, payload);
    if (epf_has_routing(&ctx))
        epf_scatter_send(&ctx, payload, &rows);
    for (int nth = 0; nth < step->comm.ranks; nth++) {
        int peer = epf_nth_peer(&step->comm, nth);
        if (step->routes)
            epf_post_counts(&ctx, peer, routing);
        else
            epf_post_summary(&ctx, peer, 0, NULL);
    }
    return EPF_OK;
}

static bool receive_routing(const epf_step_ctx *ctx, const epf_receipt *receipt) {
    if (!epf_place_rows(ctx))
        return false;
    const int32_t *starts = ctx->route->source_starts;
    epf_round metadata = meta_window(ctx);
    for (int source = 0; source < ctx->comm->ranks; source++)
        epf_receive_metadata(ctx, source, epf_part_of(&metadata, source),
                             starts[source + 1] - starts[source], receipt);
    return true;
}

epf_status epf_cpu_ll_dispatch_receive(const epf_step *step, const epf_receipt *receipt,
                                       int32_t statistics_count, const epf_payload *payload,
                                       epf_stream stream) {
    (void)stream;
    epf_step_ctx ctx;
    epf_step_resume(&ctx, step);
    bool sound = epf_await_summaries(&ctx);
    if (step->routes) {
        sound = sound && receive_routing(&ctx, receipt);
        epf_end_routing(&ctx, sound, receipt, statistics_count);
    }
    if (sound) {
        epf_round rows = dispatch_window(&ctx, payload);
        if (payload->in_place)
            epf_scatter_slots(&ctx, payload);
        else
            epf_scatter_receive(&ctx, payload, &rows);
        epf_zero_gaps(&ctx, payload);
    }
    return EPF_OK;
}

epf_status epf_cpu_ll_combine_send(const epf_step *step, const epf_sum *sum, epf_stream stream) {
    (void)stream;
    epf_step_ctx ctx;
    if (!epf_step_begin(&ctx, step))
        return EPF_OK;
    epf_round rows = combine_window(&ctx);
    for (int nth = 0; nth < step->comm.ranks; nth++) {
        int home = epf_nth_peer(&step->comm, nth);
        if (epf_has_routing(&ctx) && !sum->in_place)
            epf_gather_send(&ctx, sum, &rows, home);
        epf_post_summary(&ctx, home, 0, NULL);
    }
    return EPF_OK;
}

epf_status epf_cpu_ll_combine_receive(const epf_step *step, const epf_sum *sum, epf_stream stream) {
    (void)stream;
    epf_step_ctx ctx;
    epf_step_resume(&ctx, step);
    epf_round rows = combine_window(&ctx);
    if (epf_await_summaries(&ctx))
        epf_gather_receive(&ctx, sum, &rows);
    else
        epf_zero_sums(&ctx, sum);
    return EPF_OK;
}
