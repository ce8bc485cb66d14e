// Every stage's items, and what is done for one.
#ifndef EPF_EXCHANGE_HOST_STAGED_STAGES_H
#define EPF_EXCHANGE_HOST_STAGED_STAGES_H

#include "exchange/host_staged/message_stages.h"
#include "exchange/host_staged/round_stages.h"

// ---- After each send batch ----

EPF_STAGE bool epf_is_absent(const epf_stage_ctx *ctx, int rank) {
    const epf_comm *comm = ctx->comm;
    return epf_is_internode(ctx->map, rank)
               ? epf_header_from(ctx, rank)->key.step != ctx->counter.step
               : epf_stage_load(epf_latest_step_of(comm, rank)) < ctx->counter.step;
}

// Ranks that never began the step hold up all others, so if there are any, they alone are named.
EPF_STAGE void epf_name_silent(const epf_stage_ctx *ctx) {
    int named = -1;
    for (int by_absence = ctx->args->checks_headers; by_absence >= 0 && named < 0; by_absence--)
        for (int rank = 0; rank < ctx->comm->ranks; rank++)
            if (by_absence ? epf_is_absent(ctx, rank) : ctx->args->async_error->silent[rank])
                epf_mark_silent(ctx, named = rank);
    epf_stage_report(ctx, EPF_FAULT_TIMEOUT, named);
}

EPF_STAGE void epf_check_round_headers(const epf_stage_ctx *ctx) {
    const epf_stage_args *args = ctx->args;
    for (int relay_slot = 0; args->outward >= 0 && relay_slot < ctx->map->relay_slots; relay_slot++)
        if (((const epf_round_header *)epf_buffer_from_home(ctx, args->outward, relay_slot))
                ->step != ctx->counter.step)
            epf_report_lost(ctx, epf_source_in(ctx->map, relay_slot));
    for (int node = 0; args->homeward >= 0 && node < ctx->comm->nodes; node++)
        if (((const epf_round_header *)epf_homeward_buffer(&args->layout, args->homeward, node))
                ->step != ctx->counter.step)
            epf_report_lost(ctx, epf_relay_of(ctx->map, ctx->comm->rank, node));
}

EPF_STAGE void epf_check(const epf_stage_ctx *ctx) {
    const epf_stage_args *args = ctx->args;
    uint64_t cause = epf_stage_load(&args->async_error->cause);
    if (ctx->broken)
        epf_set_async_abort(ctx);
    else if (cause == EPF_ASYNC_ABORTED)
        epf_stage_report(ctx, EPF_FAULT_ABORTED, ctx->comm->rank);
    else if (cause == EPF_ASYNC_TIMEOUT)
        epf_name_silent(ctx);
    else if (ctx->live)
        epf_check_round_headers(ctx);
    if (!ctx->step->counts_traffic)
        return;
    epf_traffic *traffic = &ctx->state->traffic;
    traffic->network_rows += args->sent_rows;
    traffic->network_bytes += args->sent_bytes;
    // A low-latency send half has already counted what it wrote for other nodes.
    if (ctx->step->kind >= EPF_STEP_HT_DISPATCH) {
        traffic->dispatch_rows += args->sent_rows;
        traffic->bytes += args->sent_bytes;
    }
}

// ---- The table ----

EPF_STAGE int epf_stage_groups(const epf_stage_ctx *ctx) {
    switch (ctx->args->stage) {
    case EPF_STAGE_WRITE_HEADERS:
        return ctx->comm->ranks;
    case EPF_STAGE_CHECK:
    case EPF_STAGE_WRITE_OPEN_RESULT:
    case EPF_STAGE_WRITE_METADATA:
    case EPF_STAGE_CLEAR_SIZES:
    case EPF_STAGE_WRITE_ROUND_HEADERS:
        return 1;
    case EPF_STAGE_WITHDRAW:
    case EPF_STAGE_ZERO:
        return !ctx->live;
    case EPF_STAGE_COUNT:
    case EPF_STAGE_WRITE_FORWARDS:
    case EPF_STAGE_PACK_ROWS:
    case EPF_STAGE_SEND_OUT:
    case EPF_STAGE_SUM_AT_HOME:
        return ctx->live;
    case EPF_STAGE_FAN_OUT:
    case EPF_STAGE_SUM_NODE:
        return ctx->live ? ctx->map->relay_slots : 0;
    default:
        return ctx->live ? ctx->comm->ranks : 0;
    }
}

EPF_STAGE epf_items epf_stage_items(const epf_stage_ctx *ctx, int group) {
    const epf_stage_args *args = ctx->args;
    switch (args->stage) {
    case EPF_STAGE_WRITE_HEADERS:
    case EPF_STAGE_READ_HEADERS:
        return epf_header_items(ctx, group);
    case EPF_STAGE_CHECK:
    case EPF_STAGE_WRITE_OPEN_RESULT:
        return epf_items_of(0, 1);
    case EPF_STAGE_WRITE_METADATA:
        return epf_items_of(0, ctx->route->tokens + 1);
    case EPF_STAGE_READ_REPLIES:
        return epf_items_of(0, args->round ? 1 : ctx->comm->max_local_experts);
    case EPF_STAGE_CLEAR_SIZES:
        return epf_items_of(0, (int64_t)ctx->comm->nodes * EPF_BATCH_ROUNDS);
    case EPF_STAGE_COUNT:
        return epf_own_tokens(ctx, args->rounds);
    case EPF_STAGE_WITHDRAW:
        return epf_items_of(0, epf_max(ctx->comm->ranks, ctx->comm->local_experts));
    case EPF_STAGE_WRITE_ROUND_HEADERS:
        return epf_items_of(0, ctx->comm->nodes + ctx->map->relay_slots);
    case EPF_STAGE_PACK_ROWS:
        return epf_items_of(0, epf_stage_has_routing(ctx) ? ctx->route->tokens : 0);
    case EPF_STAGE_UNPACK_ROWS:
    case EPF_STAGE_UNPACK_SUMS:
        return epf_record_items(ctx, group);
    case EPF_STAGE_FAN_OUT:
        return group == epf_own_relay_slot(ctx->map) ? epf_items_of(0, 0)
                                                     : epf_forward_items(ctx, group);
    case EPF_STAGE_RECEIVE:
        return epf_receive_items(ctx, group);
    case EPF_STAGE_PACK_SUMS:
        return epf_returned_items(ctx, group);
    case EPF_STAGE_SUM_FOR_RELAY:
        return epf_relayed_items(ctx, group);
    case EPF_STAGE_SUM_NODE:
        return epf_forward_items(ctx, group);
    case EPF_STAGE_ZERO:
        return epf_items_of(0, ctx->route->tokens);
    default:
        return epf_own_tokens(ctx, 1);
    }
}

EPF_STAGE void epf_stage_write_words(const epf_stage_ctx *ctx, int group, int64_t item) {
    switch (ctx->args->stage) {
    case EPF_STAGE_WRITE_HEADERS:
        epf_write_headers(ctx, group, (int)item);
        break;
    case EPF_STAGE_READ_HEADERS:
        epf_read_headers(ctx, group, (int)item);
        break;
    case EPF_STAGE_CHECK:
        epf_check(ctx);
        break;
    case EPF_STAGE_WRITE_OPEN_RESULT:
        epf_write_open_result(ctx);
        break;
    case EPF_STAGE_WRITE_METADATA:
        epf_write_metadata(ctx, item);
        break;
    case EPF_STAGE_READ_REPLIES:
        epf_read_replies(ctx, group, (int)item);
        break;
    case EPF_STAGE_CLEAR_SIZES:
        ctx->args->layout.sizes[item] = 0;
        break;
    case EPF_STAGE_COUNT:
        epf_count_forwards(ctx, item);
        break;
    case EPF_STAGE_WRITE_ROUND_HEADERS:
        epf_write_round_header(ctx, (int)item);
        break;
    case EPF_STAGE_WITHDRAW:
        epf_withdraw_counts(ctx, item);
        break;
    default:
        epf_write_forwards(ctx, item);
    }
}

EPF_STAGE void epf_stage_copy(const epf_stage_ctx *ctx, int group, int64_t item,
                              epf_row_copy *copy) {
    copy->from_input = false;
    copy->count = 0;
    copy->final = 0;
    switch (ctx->args->stage) {
    case EPF_STAGE_PACK_ROWS:
        epf_pack_row(ctx, item, copy);
        break;
    case EPF_STAGE_UNPACK_ROWS:
        epf_unpack_row(ctx, group, item, copy);
        break;
    case EPF_STAGE_SEND_OUT:
        epf_send_out(ctx, item, copy);
        break;
    case EPF_STAGE_FAN_OUT:
        epf_fan_out(ctx, group, item, copy);
        break;
    default:
        epf_receive_row(ctx, group, item, copy);
    }
}

EPF_STAGE void epf_stage_sum(const epf_stage_ctx *ctx, int group, int64_t item,
                             epf_row_sum *total) {
    total->to = NULL;
    total->copies = false;
    total->terms.count = 0;
    switch (ctx->args->stage) {
    case EPF_STAGE_PACK_SUMS:
        epf_pack_sum(ctx, group, item, total);
        break;
    case EPF_STAGE_UNPACK_SUMS:
        epf_unpack_sum(ctx, group, item, total);
        break;
    case EPF_STAGE_SUM_FOR_RELAY:
        epf_sum_for_relay(ctx, group, item, total);
        break;
    case EPF_STAGE_SUM_NODE:
        epf_sum_node(ctx, group, item, total);
        break;
    case EPF_STAGE_SUM_AT_HOME:
        epf_sum_at_home(ctx, item, total);
        break;
    default:
        total->to = epf_row(ctx->args->sum.output, item);
    }
}

#endif
