// The stages of a high-throughput step's rounds. A round of rows takes the same range of every
// source's tokens; a round of metadata, the same range of each source's tokens for each rank.
#ifndef EPF_EXCHANGE_HOST_STAGED_ROUND_STAGES_H
#define EPF_EXCHANGE_HOST_STAGED_ROUND_STAGES_H

#include "exchange/host_staged/stage_ctx.h"

EPF_STAGE int32_t epf_most_tokens_of(const epf_stage_ctx *ctx) {
    int64_t most = ctx->live && !ctx->step->routes ? ctx->route->header->most_tokens : 0;
    for (int rank = 0; ctx->live && ctx->step->routes && rank < ctx->comm->ranks; rank++)
        most = epf_max(most, (int64_t)(epf_summary_of(ctx->comm, ctx->counter.step, rank)->detail &
                                       EPF_VALUE_MASK));
    return (int32_t)most;
}

EPF_STAGE void epf_write_open_result(const epf_stage_ctx *ctx) {
    ctx->args->open_result->succeeded = ctx->live;
    ctx->args->open_result->most_tokens = epf_most_tokens_of(ctx);
}

EPF_STAGE void epf_count_intranode(const epf_stage_ctx *ctx, int rank, int64_t bytes,
                                   bool is_dispatched, bool is_read) {
    if (!ctx->step->counts_traffic || rank == ctx->comm->rank)
        return;
    epf_traffic *traffic = &ctx->state->traffic;
    epf_stage_add(&traffic->bytes, (uint64_t)bytes);
    epf_stage_add(&traffic->dispatch_rows, is_dispatched);
    epf_stage_add(&traffic->remote_read_bytes, is_read ? (uint64_t)bytes : 0);
}

// ---- Token metadata. The item after the last token writes the round headers. ----

EPF_STAGE void epf_write_metadata(const epf_stage_ctx *ctx, int64_t token) {
    const epf_comm *comm = ctx->comm;
    const epf_stage_args *args = ctx->args;
    if (token == ctx->route->tokens) {
        for (int rank = 0; rank < comm->ranks; rank++)
            if (ctx->live || epf_is_internode(ctx->map, rank))
                ((epf_round_header *)epf_metadata_to(comm, args, rank))->step =
                    ctx->live ? ctx->counter.step : 0;
        return;
    }
    const epf_choice *choices = epf_choices_of(ctx->route, token);
    for (int k = 0; ctx->live && k < ctx->route->topk; k++) {
        int64_t number = choices[k].position - (int64_t)args->round * args->layout.tokens;
        if (!choices[k].first_on_rank || number < 0 || number >= args->layout.tokens)
            continue;
        int rank = epf_destination_of(ctx->comm, choices[k].expert);
        epf_write_meta(ctx, token, &choices[k], rank,
                       epf_record(args, epf_metadata_to(comm, args, rank), number));
    }
}

// An item is one of the source's experts; the first also reads the round header.
EPF_STAGE void epf_read_replies(const epf_stage_ctx *ctx, int source, int item) {
    const epf_comm *comm = ctx->comm;
    const epf_round_header *header =
        (const epf_round_header *)epf_metadata_from(comm, ctx->args, source);
    if (item == 0 && header->step != ctx->counter.step)
        epf_report_lost(ctx, source);
    if (ctx->args->round > 0)
        return;
    int expert = epf_first_expert(comm, source) + item;
    if (expert < epf_first_expert(comm, source + 1))
        ctx->route->remote_rows[expert] = ((const int32_t *)(header + 1))[item];
    if (item > 0)
        return;
    ctx->route->remote_tokens[source] = header->first_recv_token;
    if (!header->overflowed)
        return;
    ctx->state->opened = false;
    if (!((const epf_round_header *)epf_metadata_from(comm, ctx->args, comm->rank))->overflowed)
        epf_stage_report(ctx, EPF_FAULT_PEER_CAPACITY, source);
}

// ---- Forwarding headers ----

EPF_STAGE int64_t epf_first_token(const epf_stage_args *args) {
    return (int64_t)args->round * args->layout.tokens;
}

EPF_STAGE epf_items epf_own_tokens(const epf_stage_ctx *ctx, int rounds) {
    int64_t first = epf_first_token(ctx->args);
    return epf_items_of(
        first, epf_min(first + (int64_t)rounds * ctx->args->layout.tokens, ctx->route->tokens));
}

EPF_STAGE int32_t *epf_size_of(const epf_stage_args *args, int buffer, int64_t round) {
    int64_t rounds = args->layout.size_rounds;
    return args->layout.sizes + buffer * rounds + round % rounds;
}

// For each choice, the index of its forwarding header in the round, or -1 if it has none. The
// handle's scratch holds them.
EPF_STAGE int32_t *epf_forward_numbers(const epf_stage_ctx *ctx, int64_t token) {
    return ctx->route->listed_ids + token * ctx->route->topk;
}

// -1 if the choice is not sent, or its rank is masked.
EPF_STAGE int epf_node_of_choice(const epf_stage_ctx *ctx, const epf_choice *choice) {
    int rank = epf_destination_of(ctx->comm, choice->expert);
    return rank < 0 ? -1 : ctx->map->node_of[rank];
}

EPF_STAGE void epf_count_forwards(const epf_stage_ctx *ctx, int64_t token) {
    const epf_stage_args *args = ctx->args;
    const epf_choice *choices = epf_choices_of(ctx->route, token);
    int32_t *numbers = epf_forward_numbers(ctx, token);
    int32_t nodes[EPF_MAX_TOPK];
    for (int k = 0; k < ctx->route->topk; k++) {
        nodes[k] = epf_node_of_choice(ctx, &choices[k]);
        bool has_forward = nodes[k] >= 0;
        for (int earlier = 0; !args->sum.invariant && earlier < k; earlier++)
            has_forward &= nodes[earlier] != nodes[k];
        numbers[k] = has_forward
                         ? epf_stage_count(epf_size_of(args, nodes[k], token / args->layout.tokens))
                         : -1;
    }
}

EPF_STAGE epf_forward_target epf_target_of(const epf_stage_ctx *ctx, const epf_choice *choice,
                                           int slot) {
    int rank = epf_destination_of(ctx->comm, choice->expert);
    epf_forward_target target = {(int16_t)rank, (int16_t)slot,
                                 ctx->route->remote_tokens[rank] + choice->position,
                                 epf_remote_row(ctx->step, rank, choice)};
    return target;
}

// The forwarding header of column `k`, which is the token's first on its node.
EPF_STAGE void epf_write_forward(const epf_stage_ctx *ctx, int64_t token, int k, char *record) {
    const epf_choice *choices = epf_choices_of(ctx->route, token);
    epf_forward_header *forward = (epf_forward_header *)record;
    epf_forward_target *targets = (epf_forward_target *)(forward + 1);
    int node = epf_node_of_choice(ctx, &choices[k]), count = 0;
    if (ctx->args->sum.invariant)
        targets[count++] = epf_target_of(ctx, &choices[k], k);
    bool topk_order = ctx->args->sum.topk_order;
    for (; !ctx->args->sum.invariant && k < ctx->route->topk; k++) {
        bool listed = topk_order ? epf_is_last_on_rank(ctx->comm, choices, ctx->route->topk, k)
                                 : choices[k].first_on_rank;
        if (!listed || epf_node_of_choice(ctx, &choices[k]) != node)
            continue;
        int at = count++;
        for (; !topk_order && at > 0 && targets[at - 1].slot > choices[k].ordinal; at--)
            targets[at] = targets[at - 1];
        targets[at] = epf_target_of(ctx, &choices[k], choices[k].ordinal);
    }
    forward->token = (int32_t)token;
    forward->targets = count;
}

// A rank is its own relay, so for its own node both ends share one buffer.

EPF_STAGE char *epf_buffer_to_relay(const epf_stage_ctx *ctx, int round, int node) {
    const epf_node_map *map = ctx->map;
    return epf_outward_buffer(&ctx->args->layout, round,
                              node == map->node ? ctx->comm->nodes + epf_own_relay_slot(map)
                                                : node);
}

EPF_STAGE char *epf_buffer_from_home(const epf_stage_ctx *ctx, int round, int relay_slot) {
    return epf_outward_buffer(&ctx->args->layout, round, ctx->comm->nodes + relay_slot);
}

EPF_STAGE char *epf_buffer_to_home(const epf_stage_ctx *ctx, int round, int relay_slot) {
    const epf_node_map *map = ctx->map;
    return epf_homeward_buffer(
        &ctx->args->layout, round,
        relay_slot == epf_own_relay_slot(map) ? map->node : ctx->comm->nodes + relay_slot);
}

EPF_STAGE void epf_write_forwards(const epf_stage_ctx *ctx, int64_t token) {
    const epf_stage_args *args = ctx->args;
    const int32_t *numbers = epf_forward_numbers(ctx, token);
    for (int k = 0; k < ctx->route->topk; k++) {
        if (numbers[k] < 0)
            continue;
        int node = epf_node_of_choice(ctx, &epf_choices_of(ctx->route, token)[k]);
        epf_write_forward(
            ctx, token, k,
            epf_record(args, epf_buffer_to_relay(ctx, args->round, node), numbers[k]));
    }
}

// An item is a node or a slot.
EPF_STAGE void epf_write_round_header(const epf_stage_ctx *ctx, int buffer) {
    const epf_stage_args *args = ctx->args;
    int relay_slot = buffer - ctx->comm->nodes;
    int round = relay_slot < 0 ? args->outward : args->homeward;
    if (round < 0)
        return;
    epf_round_header *header =
        (epf_round_header *)(relay_slot < 0 ? epf_buffer_to_relay(ctx, round, buffer)
                                            : epf_buffer_to_home(ctx, round, relay_slot));
    header->step = ctx->live ? ctx->counter.step : 0;
    header->records = ctx->live && relay_slot < 0 ? *epf_size_of(args, buffer, round) : 0;
}

EPF_STAGE epf_items epf_forward_items(const epf_stage_ctx *ctx, int relay_slot) {
    return epf_items_of(
        0, ((const epf_round_header *)epf_buffer_from_home(ctx, ctx->args->round, relay_slot))
               ->records);
}

EPF_STAGE int32_t epf_first_recv_token(const epf_route *route, int source, int64_t token) {
    int32_t low = route->source_starts[source], high = route->source_starts[source + 1];
    while (low < high) {
        int32_t middle = low + (high - low) / 2;
        if (route->recv_tokens[middle].token < token)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

// The round's received tokens from `source`, with `each` items for one.
EPF_STAGE epf_items epf_round_recv_tokens(const epf_stage_ctx *ctx, int source, int64_t each) {
    int64_t first = epf_first_token(ctx->args);
    return epf_items_of(epf_first_recv_token(ctx->route, source, first) * each,
                        epf_first_recv_token(ctx->route, source, first + ctx->args->layout.tokens) *
                            each);
}

EPF_STAGE int epf_relay_here(const epf_stage_ctx *ctx, int source) {
    return epf_relay_of(ctx->map, source, ctx->map->node);
}

// ---- Dispatch. A node buffer holds [source][token]. ----

EPF_STAGE epf_row_ref epf_in_node_buffer(const epf_stage_ctx *ctx, int rank, int source,
                                         int64_t token) {
    const epf_stage_args *args = ctx->args;
    int64_t nth = (int64_t)source * args->layout.tokens + token - epf_first_token(args);
    return epf_window_row(&args->payload,
                          epf_node_buffer(ctx->comm, args, rank) + nth * args->payload.wire_bytes);
}

EPF_STAGE void epf_copy_to_output(const epf_stage_ctx *ctx, int64_t recv_token,
                                  epf_row_copy *copy) {
    const epf_payload *payload = &ctx->args->payload;
    if (epf_rows_are_recv_tokens(ctx->step)) {
        epf_copy_add_dst(copy, epf_output_row(payload, (int32_t)recv_token), true);
        return;
    }
    const epf_recv_choice *recv_choices = epf_recv_choices_of(ctx->route, recv_token);
    for (int k = 0; k < ctx->route->topk; k++)
        if (recv_choices[k].row >= 0)
            epf_copy_add_dst(copy, epf_output_row(payload, recv_choices[k].row), true);
}

EPF_STAGE void epf_copy_to_target(const epf_stage_ctx *ctx, int source, int64_t token,
                                  epf_forward_target target, epf_row_copy *copy) {
    const epf_payload *payload = &ctx->args->payload;
    const epf_zero_copy *zero_copy =
        &epf_summary_of(ctx->comm, ctx->counter.step, target.rank)->zero_copy;
    epf_count_intranode(ctx, target.rank, epf_payload_bytes(payload), payload->data_bytes > 0,
                        false);
    if (target.rank == ctx->comm->rank) {
        epf_copy_to_output(ctx, target.recv_token, copy);
    } else if (zero_copy->rows) {
        char *segment = epf_node_segment(ctx->comm, target.rank);
        epf_copy_add_dst(copy, epf_zero_copy_row(payload, zero_copy, segment, target.row), true);
    } else {
        epf_copy_add_dst(copy, epf_in_node_buffer(ctx, target.rank, source, token), false);
    }
}

// An own token goes to its ranks on this node, and with a forwarding header to its other nodes.
EPF_STAGE void epf_send_out(const epf_stage_ctx *ctx, int64_t token, epf_row_copy *copy) {
    const epf_stage_args *args = ctx->args;
    const epf_choice *choices = epf_choices_of(ctx->route, token);
    const int32_t *numbers = epf_forward_numbers(ctx, token);
    epf_copy_from_token(&args->payload, token, copy);
    for (int k = 0; k < ctx->route->topk; k++) {
        int node = choices[k].first_on_rank ? epf_node_of_choice(ctx, &choices[k]) : -1;
        if (node == ctx->map->node) {
            epf_copy_to_target(ctx, ctx->comm->rank, token, epf_target_of(ctx, &choices[k], 0),
                               copy);
        } else if (numbers[k] >= 0) {
            char *record =
                epf_record(args, epf_buffer_to_relay(ctx, args->round, node), numbers[k]);
            epf_write_forward(ctx, token, k, record);
            epf_copy_add_dst(copy, epf_window_row(&args->payload, record + args->header_bytes),
                             false);
        }
    }
}

EPF_STAGE void epf_fan_out(const epf_stage_ctx *ctx, int relay_slot, int64_t number,
                           epf_row_copy *copy) {
    const epf_stage_args *args = ctx->args;
    char *record = epf_record(args, epf_buffer_from_home(ctx, args->round, relay_slot), number);
    const epf_forward_header *forward = (const epf_forward_header *)record;
    copy->from = epf_window_row(&args->payload, record + args->header_bytes);
    for (int at = 0; at < forward->targets; at++)
        epf_copy_to_target(ctx, epf_source_in(ctx->map, relay_slot), forward->token,
                           ((const epf_forward_target *)(forward + 1))[at], copy);
}

EPF_STAGE epf_items epf_receive_items(const epf_stage_ctx *ctx, int source) {
    bool complete = epf_relay_here(ctx, source) == ctx->comm->rank ||
                    (ctx->args->payload.zero_copy.rows && epf_rows_are_recv_tokens(ctx->step));
    return complete ? epf_items_of(0, 0) : epf_round_recv_tokens(ctx, source, 1);
}

// With zero-copy, the relay has written the row of the token's first local choice.
EPF_STAGE void epf_receive_row(const epf_stage_ctx *ctx, int source, int64_t recv_token,
                               epf_row_copy *copy) {
    epf_copy_to_output(ctx, recv_token, copy);
    if (ctx->args->payload.zero_copy.rows) {
        copy->from = copy->to[0];
        copy->to[0] = copy->to[--copy->count];
    } else {
        copy->from = epf_in_node_buffer(ctx, ctx->comm->rank, source,
                                        ctx->route->recv_tokens[recv_token].token);
    }
}

// The rows that a prepare has promised did not come.
EPF_STAGE void epf_withdraw_counts(const epf_stage_ctx *ctx, int64_t item) {
    const epf_payload *payload = &ctx->args->payload;
    if (payload->expert_counts && item < ctx->comm->local_experts)
        payload->expert_counts[item] = 0;
    if (payload->source_counts && item < ctx->comm->ranks)
        payload->source_counts[item] = 0;
}

// ---- Combine. A relay's node buffer holds [slot][token][place]. ----

EPF_STAGE char *epf_at_relay(const epf_stage_ctx *ctx, int relay, int relay_slot, int64_t token,
                             int slot) {
    const epf_stage_args *args = ctx->args;
    int64_t nth = (int64_t)relay_slot * args->layout.tokens + token - epf_first_token(args);
    return epf_node_buffer(ctx->comm, args, relay) +
           (nth * args->sum.slots + slot) * args->sum.wire_bytes;
}

EPF_STAGE epf_items epf_relayed_items(const epf_stage_ctx *ctx, int home) {
    const epf_sum *sum = &ctx->args->sum;
    bool read_in_place =
        sum->verbatim && (sum->zero_copy.rows || epf_relay_here(ctx, home) == ctx->comm->rank);
    return read_in_place ? epf_items_of(0, 0)
                         : epf_round_recv_tokens(ctx, home, epf_returned_rows(ctx));
}

EPF_STAGE void epf_sum_for_relay(const epf_stage_ctx *ctx, int home, int64_t returned,
                                 epf_row_sum *total) {
    int slot = epf_sum_returned(ctx, returned, total);
    if (slot < 0)
        return;
    int relay = epf_relay_here(ctx, home);
    total->to =
        epf_at_relay(ctx, relay, epf_relay_slot_of(ctx->map, home),
                     ctx->route->recv_tokens[returned / epf_returned_rows(ctx)].token, slot);
    epf_count_intranode(ctx, relay, ctx->args->sum.row_bytes, false, false);
}

EPF_STAGE const char *epf_row_of_target(const epf_stage_ctx *ctx, int relay_slot, int64_t token,
                                        epf_forward_target target) {
    const epf_sum *sum = &ctx->args->sum;
    const epf_zero_copy *zero_copy =
        &epf_summary_of(ctx->comm, ctx->counter.step, target.rank)->zero_copy;
    if (sum->verbatim && target.rank == ctx->comm->rank)
        return epf_row(sum->input, target.row);
    if (!zero_copy->rows)
        return epf_at_relay(ctx, ctx->comm->rank, relay_slot, token, target.slot);
    epf_count_intranode(ctx, target.rank, sum->row_bytes, false, true);
    return epf_node_segment(ctx->comm, target.rank) + zero_copy->rows +
           target.row * zero_copy->row_stride;
}

EPF_STAGE char *epf_homeward_row(const epf_stage_args *args, char *buffer, int64_t number) {
    return buffer + args->prefix_bytes + number * args->sum.wire_bytes;
}

EPF_STAGE void epf_sum_node(const epf_stage_ctx *ctx, int relay_slot, int64_t number,
                            epf_row_sum *total) {
    const epf_stage_args *args = ctx->args;
    const epf_forward_header *forward = (const epf_forward_header *)epf_record(
        args, epf_buffer_from_home(ctx, args->round, relay_slot), number);
    const epf_forward_target *targets = (const epf_forward_target *)(forward + 1);
    total->to = epf_homeward_row(args, epf_buffer_to_home(ctx, args->round, relay_slot), number);
    // The sum of a node of one is its rank's, which has not been made yet.
    if (ctx->map->node_size == 1 && !args->sum.verbatim) {
        epf_sum_recv_token(ctx, targets[0].recv_token, total);
        return;
    }
    for (int at = 0; at < forward->targets; at++)
        epf_add_term(&total->terms, epf_row_of_target(ctx, relay_slot, forward->token, targets[at]),
                     1.0f);
    total->copies = forward->targets == 1;
}

EPF_STAGE const char *epf_row_from_node(const epf_stage_ctx *ctx, int node, int32_t number) {
    const epf_stage_args *args = ctx->args;
    return epf_homeward_row(args, epf_homeward_buffer(&args->layout, args->round, node), number);
}

// The nodes' rows, in the order of the nodes.
EPF_STAGE void epf_sum_nodes(const epf_stage_ctx *ctx, int64_t token, epf_row_sum *total) {
    const int32_t *numbers = epf_forward_numbers(ctx, token);
    for (int k = 0; k < ctx->route->topk; k++) {
        if (numbers[k] < 0)
            continue;
        int node = epf_node_of_choice(ctx, &epf_choices_of(ctx->route, token)[k]);
        const char *row = epf_row_from_node(ctx, node, numbers[k]);
        // Buffers lie in that order too.
        epf_weighted_row *rows = total->terms.rows;
        int at = total->terms.count++;
        for (; at > 0 && rows[at - 1].data > row; at--)
            rows[at] = rows[at - 1];
        rows[at].data = row;
        rows[at].weight = 1.0f;
    }
}

// The row of the node that choice `k` went to, if `k` is the token's highest there; else NULL.
EPF_STAGE const char *epf_row_at_last_on_node(const epf_stage_ctx *ctx, int64_t token, int k) {
    const epf_choice *choices = epf_choices_of(ctx->route, token);
    int node = epf_node_of_choice(ctx, &choices[k]), first = k;
    for (int other = ctx->route->topk - 1; node >= 0 && other >= 0; other--) {
        if (epf_node_of_choice(ctx, &choices[other]) != node)
            continue;
        if (other > k)
            return NULL;
        first = other;
    }
    return node < 0 ? NULL : epf_row_from_node(ctx, node, epf_forward_numbers(ctx, token)[first]);
}

EPF_STAGE void epf_sum_at_home(const epf_stage_ctx *ctx, int64_t token, epf_row_sum *total) {
    const epf_sum *sum = &ctx->args->sum;
    const epf_choice *choices = epf_choices_of(ctx->route, token);
    const int32_t *numbers = epf_forward_numbers(ctx, token);
    if (sum->topk_order)
        epf_add_addends(sum, token, &total->terms);
    else if (!sum->invariant)
        epf_sum_nodes(ctx, token, total);
    for (int k = 0; k < ctx->route->topk; k++) {
        float weight = epf_choice_weight(ctx->route, sum, token, k);
        const char *node_row =
            sum->topk_order && !sum->invariant ? epf_row_at_last_on_node(ctx, token, k) : NULL;
        if (node_row)
            epf_add_term(&total->terms, node_row, 1.0f);
        else if (sum->invariant && numbers[k] >= 0)
            epf_add_term(&total->terms,
                         epf_row_from_node(ctx, epf_node_of_choice(ctx, &choices[k]), numbers[k]),
                         sum->weighted ? weight : 1.0f);
        else if (sum->identity.data && choices[k].expert >= ctx->comm->experts)
            epf_add_term(&total->terms, epf_row(sum->identity, token), weight);
    }
    if (!sum->topk_order)
        epf_add_addends(sum, token, &total->terms);
    total->to = epf_row(sum->output, token);
}

#endif
