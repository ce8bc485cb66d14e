// Dispatch's rows: quantised once, sent once to each rank, and expanded there.
#include "exchange/cpu/rows.h"

// Judged by the rows that a rank sends, which are about as many as it receives.
bool epf_streams_output(const epf_step_ctx *ctx, const epf_payload *payload) {
    int64_t copies = epf_rows_are_recv_tokens(ctx->step)
                         ? epf_min(ctx->comm->ranks, ctx->route->topk)
                         : ctx->route->topk;
    return epf_outgrows_caches(ctx->route->header->most_tokens * copies, payload->data_bytes);
}

static void copy_to_output(const epf_step_ctx *ctx, const epf_payload *payload, int32_t row,
                           epf_row_ref from) {
    epf_copy_row_and_scales(payload, epf_output_row(payload, row), from,
                            epf_streams_output(ctx, payload));
}

static int64_t scales_bytes(const epf_payload *payload) {
    return (int64_t)payload->scale_count * payload->scale_bytes;
}

EPF_SPECIALIZED void copy_strided_scales(size_t bytes, int64_t count, epf_row_ref to,
                                         epf_row_ref from) {
    for (int64_t at = 0; at < count; at++)
        memcpy(to.scales + at * to.scale_stride, from.scales + at * from.scale_stride, bytes);
}

void epf_copy_row_and_scales(const epf_payload *payload, epf_row_ref to, epf_row_ref from,
                             bool streamed) {
    if (to.row && from.row && streamed)
        epf_cpu_row_kernels()->stream(to.row, from.row, payload->data_bytes);
    else if (to.row && from.row)
        memcpy(to.row, from.row, (size_t)payload->data_bytes);
    if (!to.scales || !from.scales)
        return;
    if (to.scale_stride == payload->scale_bytes && from.scale_stride == payload->scale_bytes)
        memcpy(to.scales, from.scales, (size_t)scales_bytes(payload));
    else if (payload->scale_bytes == 4)
        copy_strided_scales(4, payload->scale_count, to, from);
    else if (payload->scale_bytes == 2)
        copy_strided_scales(2, payload->scale_count, to, from);
    else
        copy_strided_scales(1, payload->scale_count, to, from);
}

epf_row_ref epf_quantize_token(const epf_payload *payload, int32_t token, char *place) {
    epf_row_ref codes = epf_window_row(payload, place);
    // Exponent bytes may not fill their last word.
    memset(codes.scales + scales_bytes(payload) - payload->scale_bytes, 0,
           (size_t)payload->scale_bytes);
    epf_cpu_row_kernels()->quantize(payload->dtype, payload->quantization,
                                    epf_row(payload->input, token), (uint8_t *)codes.row,
                                    codes.scales, 0, payload->hidden);
    return codes;
}

// Copies a received token's row to each of its rows in the output.
static void deliver(const epf_step_ctx *ctx, const epf_payload *payload, int32_t recv_token,
                    epf_row_ref row) {
    if (epf_rows_are_recv_tokens(ctx->step)) {
        copy_to_output(ctx, payload, recv_token, row);
        return;
    }
    const epf_recv_choice *recv_choices = epf_recv_choices_of(ctx->route, recv_token);
    for (int k = 0; k < ctx->route->topk; k++)
        if (recv_choices[k].row >= 0)
            copy_to_output(ctx, payload, recv_choices[k].row, row);
}

// The source has written the row of the received token's first local choice.
static void expand(const epf_step_ctx *ctx, const epf_payload *payload, int32_t recv_token) {
    const epf_recv_choice *recv_choices = epf_recv_choices_of(ctx->route, recv_token);
    int32_t written = -1;
    for (int k = 0; k < ctx->route->topk; k++) {
        if (recv_choices[k].row >= 0 && written >= 0)
            copy_to_output(ctx, payload, recv_choices[k].row, epf_output_row(payload, written));
        else if (recv_choices[k].row >= 0)
            written = recv_choices[k].row;
    }
}

static void send_to_peer(const epf_step_ctx *ctx, const epf_payload *payload, int peer,
                         const epf_choice *first_choice, char *place, epf_row_ref row) {
    const epf_step *step = ctx->step;
    const epf_zero_copy *zero_copy = epf_zero_copy_of(ctx, peer);
    epf_traffic traffic = {.dispatch_rows = payload->data_bytes > 0};
    if (zero_copy) {
        traffic.bytes = (uint64_t)epf_payload_bytes(payload);
        epf_row_ref to = epf_zero_copy_row(payload, zero_copy, epf_link_peer_pointer(step, peer),
                                           epf_remote_row(step, peer, first_choice));
        epf_copy_row_and_scales(payload, to, row, epf_streams_output(ctx, payload));
    } else {
        int64_t bytes = payload->scale_count ? payload->scales_offset + scales_bytes(payload)
                                             : payload->data_bytes;
        epf_copy_row_and_scales(
            payload, epf_window_row(payload, epf_link_send_buffer(step, peer, place, bytes)), row,
            false);
    }
    epf_link_count(step, peer, traffic);
}

// `sent` [R] counts the rows in our part of each rank's buffer.
static void send_token(const epf_step_ctx *ctx, const epf_payload *payload, char *part,
                       int32_t token, int32_t *sent) {
    const epf_comm *comm = ctx->comm;
    const epf_choice *choices = epf_choices_of(ctx->route, token);
    int64_t wire_bytes = payload->wire_bytes;
    epf_row_ref row = {0};
    bool read = false;
    for (int k = 0; k < ctx->route->topk; k++) {
        if (!choices[k].first_on_rank)
            continue;
        int peer = epf_rank_of(comm, choices[k].expert);
        if (epf_link_is_internode(ctx->step, peer)) {
            epf_link_count(ctx->step, peer,
                           (epf_traffic){.dispatch_rows = payload->data_bytes > 0,
                                         .bytes = (uint64_t)wire_bytes});
            continue;
        }
        // The row is quantised into the next free slot of our own buffer, and stays there only if a
        // low-latency step is to receive it.
        if (!read)
            row = payload->quantization
                      ? epf_quantize_token(payload, token, part + sent[comm->rank] * wire_bytes)
                      : epf_input_row(payload, token);
        read = true;

        if (peer != comm->rank)
            send_to_peer(ctx, payload, peer, &choices[k], part + sent[peer]++ * wire_bytes, row);
        else if (epf_is_ht(ctx))
            deliver(ctx, payload, ctx->route->source_starts[peer] + choices[k].position, row);
        else if (payload->in_place && !payload->quantization)
            epf_copy_row_and_scales(
                payload, epf_window_row(payload, part + sent[peer]++ * wire_bytes), row, false);
        else
            sent[peer]++;
    }
}

void epf_scatter_send(const epf_step_ctx *ctx, const epf_payload *payload, const epf_round *round) {
    if (!payload->wire_bytes)
        return;
    int32_t sent[EPF_MAX_RANKS];
    memset(sent, 0, (size_t)ctx->comm->ranks * sizeof *sent);
    char *part = epf_part_of(round, ctx->comm->rank);
    for (int64_t token = round->first; token < epf_min(round->end, ctx->route->tokens); token++)
        send_token(ctx, payload, part, (int32_t)token, sent);
    epf_end_streaming();
}

static void receive_from(const epf_step_ctx *ctx, const epf_payload *payload,
                         const epf_round *round, int source) {
    const epf_route *route = ctx->route;
    bool in_place = epf_zero_copy_of(ctx, ctx->comm->rank);
    bool own = source == ctx->comm->rank;
    if ((own && epf_is_ht(ctx)) || (in_place && epf_rows_are_recv_tokens(ctx->step)))
        return;
    epf_span span = epf_recv_tokens_in(route, source, round);
    char *place = epf_part_of(round, source);
    for (int32_t recv_token = span.begin; recv_token < span.end; recv_token++) {
        char *internode_row = epf_internode_row(ctx->step, source, recv_token - span.begin);
        if (in_place)
            expand(ctx, payload, recv_token);
        else if (own && !payload->quantization)
            deliver(ctx, payload, recv_token,
                    epf_input_row(payload, route->recv_tokens[recv_token].token));
        else
            deliver(ctx, payload, recv_token,
                    epf_window_row(payload, internode_row ? internode_row : place));
        place += payload->wire_bytes;
    }
}

void epf_scatter_receive(const epf_step_ctx *ctx, const epf_payload *payload,
                         const epf_round *round) {
    for (int source = 0; payload->wire_bytes && source < ctx->comm->ranks; source++)
        receive_from(ctx, payload, round, source);
    epf_end_streaming();
}

void epf_scatter_slots(const epf_step_ctx *ctx, const epf_payload *payload) {
    const epf_comm *comm = ctx->comm;
    const int32_t *starts = ctx->route->source_starts;
    int32_t *slots = (int32_t *)payload->output_scales.data;
    *epf_in_place_parity_of(ctx->route) = epf_counter_parity(ctx->counter);
    for (int source = 0; source < comm->ranks; source++) {
        int32_t slot = (epf_counter_parity(ctx->counter) * comm->ranks + source) * comm->max_tokens;
        for (int32_t recv_token = starts[source]; recv_token < starts[source + 1]; recv_token++) {
            const epf_recv_choice *recv_choices = epf_recv_choices_of(ctx->route, recv_token);
            for (int k = 0; k < ctx->route->topk; k++)
                if (recv_choices[k].row >= 0)
                    slots[recv_choices[k].row] = slot;
            slot++;
        }
    }
}

static void zero_row(const epf_payload *payload, int32_t row) {
    epf_row_ref gap = epf_output_row(payload, row);
    if (gap.row)
        memset(gap.row, 0, (size_t)payload->data_bytes);
    for (int64_t at = 0; gap.scales && at < payload->scale_count; at++)
        memset(gap.scales + at * gap.scale_stride, 0, (size_t)payload->scale_bytes);
}

void epf_zero_gaps(const epf_step_ctx *ctx, const epf_payload *payload) {
    const epf_route *route = ctx->route;
    if (!epf_has_gaps(ctx->step))
        return;
    for (int local = 0; local < ctx->comm->local_experts; local++)
        for (int32_t row = route->expert_starts[local] + route->expert_counts[local];
             row < route->expert_starts[local + 1]; row++)
            zero_row(payload, row);
}
