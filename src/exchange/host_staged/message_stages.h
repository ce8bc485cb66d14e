// The stages that write a step's messages and read them. Reading puts into this rank's segment just
// what a peer that shared memory would have, so the back end's own code does the rest of the step.
#ifndef EPF_EXCHANGE_HOST_STAGED_MESSAGE_STAGES_H
#define EPF_EXCHANGE_HOST_STAGED_MESSAGE_STAGES_H

#include "exchange/host_staged/stage_ctx.h"

EPF_STAGE char *epf_body_to(const epf_stage_ctx *ctx, int rank) {
    return ctx->args->buffers.send_bodies + rank * ctx->args->buffers.body_stride;
}

EPF_STAGE char *epf_body_from(const epf_stage_ctx *ctx, int source) {
    return ctx->args->buffers.recv_bodies + source * ctx->args->buffers.body_stride;
}

EPF_STAGE const epf_message_header *epf_header_from(const epf_stage_ctx *ctx, int source) {
    return &ctx->args->buffers.in_headers[source];
}

// Whether the source's body has come, and has this step's form.
EPF_STAGE bool epf_has_body(const epf_stage_ctx *ctx, int source) {
    const epf_message_header *header = epf_header_from(ctx, source);
    return header->key.step == ctx->counter.step && !header->refused &&
           header->key.signature == epf_signature(ctx->step->signature, ctx->counter);
}

// ---- Headers. An item is a cache line of counts and one of statistics; item 0 is the header too

#define EPF_LINE_WORDS (EPF_LINE / 4)

// The latest step that a rank of this node has begun. It guards no data: it only tells, after a
// time-out, whether a silent rank of another node was merely waiting for that one. Rounds use
// channel 0 alone.
EPF_STAGE uint64_t *epf_latest_step_of(const epf_comm *comm, int rank) {
    return epf_round_flag(comm, 1, rank);
}

EPF_STAGE epf_items epf_header_items(const epf_stage_ctx *ctx, int rank) {
    int words = ctx->step->routes
                    ? (int)epf_max(ctx->comm->max_local_experts, ctx->args->statistics_count)
                    : 1;
    return epf_items_of(0, epf_is_internode(ctx->map, rank)
                               ? epf_div_up(words, EPF_LINE_WORDS)
                               : ctx->args->stage == EPF_STAGE_WRITE_HEADERS);
}

// The item's share of `count` words. A NULL `from` stands for zeros.
EPF_STAGE void epf_copy_line(int32_t *to, const int32_t *from, int item, int count) {
    for (int at = item * EPF_LINE_WORDS; at < (item + 1) * EPF_LINE_WORDS && at < count; at++)
        to[at] = from ? from[at] : 0;
}

EPF_STAGE void epf_write_header(const epf_stage_ctx *ctx, int rank, const int32_t *histogram) {
    const epf_stage_args *args = ctx->args;
    epf_message_header *header = &args->buffers.out_headers[rank];
    bool takes_part = !ctx->broken && !args->refuses;
    bool low_latency = ctx->step->kind == EPF_STEP_LL_DISPATCH;
    int32_t tokens = 0;
    if (takes_part && low_latency && epf_stage_has_routing(ctx))
        tokens = ctx->route->send_counts[rank];
    else if (takes_part && ctx->step->routes)
        tokens = histogram[ctx->comm->experts + rank];
    epf_step_ctx step_ctx =
        takes_part ? epf_load_step_ctx(ctx->step, ctx->counter) : epf_step_ctx_of(ctx);
    header->key = epf_own_key(&step_ctx);
    if (ctx->broken)
        header->key.step = 0;
    header->body_bytes =
        (uint64_t)args->prefix_bytes + (uint64_t)tokens * (uint64_t)args->record_bytes;
    header->padded_bytes = args->padded_bytes;
    header->tokens = ctx->step->routes ? tokens : 0;
    header->refused = args->refuses;
}

EPF_STAGE void epf_write_headers(const epf_stage_ctx *ctx, int rank, int item) {
    const epf_comm *comm = ctx->comm;
    const int32_t *histogram = epf_histogram_of(comm);
    if (!epf_is_internode(ctx->map, rank)) {
        int64_t offset = (char *)epf_latest_step_of(comm, comm->rank) - comm->segment;
        epf_stage_store((uint64_t *)(epf_node_segment(comm, rank) + offset), ctx->counter.step);
        return;
    }
    if (item == 0)
        epf_write_header(ctx, rank, histogram);
    if (item == 0 && ctx->broken)
        epf_set_async_abort(ctx);
    if (!ctx->step->routes || ctx->broken)
        return;
    int32_t *prefix = (int32_t *)epf_body_to(ctx, rank);
    int first = epf_first_expert(comm, rank);
    // A low-latency step's choices are counted as its rows are packed.
    epf_copy_line(prefix, ctx->step->kind == EPF_STEP_LL_DISPATCH ? NULL : histogram + first, item,
                  epf_first_expert(comm, rank + 1) - first);
    epf_copy_line(prefix + comm->max_local_experts, ctx->args->statistics, item,
                  ctx->args->statistics_count);
}

EPF_STAGE void epf_read_header(const epf_stage_ctx *ctx, int source) {
    const epf_comm *comm = ctx->comm;
    const epf_message_header *header = epf_header_from(ctx, source);
    uint64_t step_id = ctx->counter.step;
    // A padded body went to a rank that will not receive it, so the two are out of step for good.
    bool stranded = header->refused && ctx->args->padded_bytes;
    if (header->key.step != step_id || stranded) {
        epf_report_lost(ctx, source);
    } else if (header->refused) {
        epf_progress_of(comm, source)->refused = step_id;
    } else {
        *epf_summary_of(comm, step_id, source) = epf_make_summary(header->key, header->tokens);
    }
}

EPF_STAGE void epf_read_headers(const epf_stage_ctx *ctx, int source, int item) {
    const epf_comm *comm = ctx->comm;
    if (item == 0)
        epf_read_header(ctx, source);
    if (!ctx->step->routes || !epf_has_body(ctx, source))
        return;
    const int32_t *prefix = (const int32_t *)epf_body_from(ctx, source);
    epf_copy_line(epf_counts_of(comm, ctx->counter.step, source), prefix, item,
                  comm->local_experts);
    epf_copy_line(epf_statistics_of(comm, ctx->counter.step, source),
                  prefix + comm->max_local_experts, item, ctx->args->statistics_count);
}

// ---- Records ----

EPF_STAGE epf_items epf_record_items(const epf_stage_ctx *ctx, int source) {
    const epf_stage_args *args = ctx->args;
    if (!epf_is_internode(ctx->map, source) || !epf_has_body(ctx, source))
        return epf_items_of(0, 0);
    int64_t bytes = (int64_t)epf_header_from(ctx, source)->body_bytes - args->prefix_bytes;
    return epf_items_of(0, bytes / args->record_bytes);
}

EPF_STAGE void epf_pack_row(const epf_stage_ctx *ctx, int64_t token, epf_row_copy *copy) {
    const epf_stage_args *args = ctx->args;
    const epf_choice *choices = epf_choices_of(ctx->route, token);
    epf_copy_from_token(&args->payload, token, copy);
    for (int k = 0; k < ctx->route->topk; k++) {
        int rank = epf_destination_of(ctx->comm, choices[k].expert);
        if (rank < 0 || !epf_is_internode(ctx->map, rank))
            continue;
        char *buffer = epf_body_to(ctx, rank);
        if (ctx->step->routes)
            epf_stage_count((int32_t *)buffer + choices[k].expert -
                            epf_first_expert(ctx->comm, rank));
        if (!choices[k].first_on_rank)
            continue;
        char *record = epf_record(args, buffer, choices[k].position);
        if (ctx->step->routes)
            epf_write_meta(ctx, token, &choices[k], rank, record);
        epf_copy_add_dst(copy, epf_window_row(&args->payload, record + args->header_bytes), false);
    }
}

EPF_STAGE void epf_unpack_row(const epf_stage_ctx *ctx, int source, int64_t position,
                              epf_row_copy *copy) {
    const epf_comm *comm = ctx->comm;
    const epf_stage_args *args = ctx->args;
    int parity = epf_counter_parity(ctx->counter);
    int64_t slot = (int64_t)source * comm->max_tokens + position;
    int64_t meta_bytes = epf_meta_bytes(ctx->route->topk);
    char *record = epf_record(args, epf_body_from(ctx, source), position);
    char *meta = epf_metadata_of(comm, parity) + slot * meta_bytes;
    for (int64_t word = 0; ctx->step->routes && word < meta_bytes / 4; word++)
        ((int32_t *)meta)[word] = ((const int32_t *)record)[word];
    epf_dispatch_flags_of(comm, parity)[slot] = ctx->counter.step;
    if (args->leaves_rows)
        return;
    char *rows = epf_dispatch_rows_of(comm, parity);
    copy->from = epf_window_row(&args->payload, record + args->header_bytes);
    epf_copy_add_dst(copy, epf_window_row(&args->payload, rows + slot * args->payload.wire_bytes),
                     false);
}

EPF_STAGE epf_items epf_returned_items(const epf_stage_ctx *ctx, int home) {
    if (!epf_is_internode(ctx->map, home) || !epf_stage_has_routing(ctx))
        return epf_items_of(0, 0);
    const int32_t *starts = ctx->route->source_starts;
    int64_t rows = epf_returned_rows(ctx);
    return epf_items_of(starts[home] * rows, starts[home + 1] * rows);
}

// Records stand in any order, since each says where it belongs.
EPF_STAGE void epf_pack_sum(const epf_stage_ctx *ctx, int home, int64_t returned,
                            epf_row_sum *total) {
    const epf_stage_args *args = ctx->args;
    int slot = epf_sum_returned(ctx, returned, total);
    if (slot < 0)
        return;
    const epf_recv_token *recv_token = &ctx->route->recv_tokens[returned / epf_returned_rows(ctx)];
    char *record =
        epf_body_to(ctx, home) +
        epf_stage_add(&args->buffers.out_headers[home].body_bytes, (uint64_t)args->record_bytes);
    epf_sum_header sum_header = {recv_token->token, slot, recv_token->ordinal};
    *(epf_sum_header *)record = sum_header;
    total->to = record + args->header_bytes;
}

EPF_STAGE void epf_unpack_sum(const epf_stage_ctx *ctx, int source, int64_t number,
                              epf_row_sum *total) {
    const epf_comm *comm = ctx->comm;
    const epf_stage_args *args = ctx->args;
    int parity = epf_counter_parity(ctx->counter);
    char *record = epf_record(args, epf_body_from(ctx, source), number);
    epf_sum_header sum_header = *(const epf_sum_header *)record;
    *epf_combine_flag_of(comm, parity, sum_header.token, sum_header.ordinal) = ctx->counter.step;
    epf_row_sum_copy(total, record + args->header_bytes);
    total->to =
        epf_combine_rows_of(comm, parity) +
        ((int64_t)sum_header.token * args->sum.slots + sum_header.slot) * args->sum.wire_bytes;
}

#endif
