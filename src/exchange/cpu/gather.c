// Combine's rows: summed at the experts' rank or sent as they are, and summed again at home.
#include "exchange/cpu/rows.h"

// Home sums rows in chunks of this many elements, which stay in the nearest cache, and are short
// enough for one's writes to overlap the next one's reads.
#define CHUNK 512

static char *slot_of(const epf_sum *sum, const epf_round *round, int64_t token, int slot) {
    return round->buffer + ((token - round->first) * sum->slots + slot) * sum->wire_bytes;
}

static void send_quantized(const epf_step *step, const epf_sum *sum, int home, char *slot,
                           const epf_sum_terms *terms) {
    epf_quantize_sum(sum, terms,
                     epf_link_send_buffer(step, home, slot, epf_sum_sent_bytes(sum, true)));
}

static void send_row(const epf_step *step, const epf_sum *sum, int home, char *slot, int32_t row) {
    const char *data = epf_row(sum->input, row);
    if (sum->quantized)
        send_quantized(step, sum, home, slot, &(epf_sum_terms){1, {{data, 1.0f}}});
    else
        epf_link_write(step, home, slot, data, sum->row_bytes);
}

static void send_recv_token(const epf_step_ctx *ctx, const epf_sum *sum, const epf_round *round,
                            int32_t number) {
    const epf_step *step = ctx->step;
    epf_recv_token recv_token = ctx->route->recv_tokens[number];
    if (sum->invariant) {
        const epf_recv_choice *recv_choices = epf_recv_choices_of(ctx->route, number);
        for (int k = 0; k < ctx->route->topk; k++)
            if (recv_choices[k].row >= 0)
                send_row(step, sum, recv_token.source, slot_of(sum, round, recv_token.token, k),
                         recv_choices[k].row);
        return;
    }
    char *slot = slot_of(sum, round, recv_token.token, recv_token.ordinal);
    if (sum->verbatim) {
        send_row(step, sum, recv_token.source, slot, number);
        return;
    }
    epf_sum_terms local;
    local.count = 0;
    epf_add_local_terms(step, sum, number, &local);
    if (sum->quantized) {
        send_quantized(step, sum, recv_token.source, slot, &local);
        return;
    }
    epf_cpu_row_kernels()->sum(sum->dtype, local.rows, local.count,
                               epf_link_send_buffer(step, recv_token.source, slot, sum->row_bytes),
                               0, sum->hidden);
}

void epf_gather_send(const epf_step_ctx *ctx, const epf_sum *sum, const epf_round *round,
                     int home) {
    if ((home == ctx->comm->rank && !sum->quantized) || epf_zero_copy_of(ctx, ctx->comm->rank))
        return;
    epf_span span = epf_recv_tokens_in(ctx->route, home, round);
    if (epf_link_is_internode(ctx->step, home)) {
        uint64_t bytes =
            (uint64_t)(span.end - span.begin) * (uint64_t)epf_sum_sent_bytes(sum, sum->quantized);
        epf_link_count(ctx->step, home, (epf_traffic){.bytes = bytes});
        return;
    }
    for (int32_t recv_token = span.begin; recv_token < span.end; recv_token++)
        send_recv_token(ctx, sum, round, recv_token);
}

static int32_t own_recv_token(const epf_step_ctx *ctx, const epf_choice *choice) {
    return ctx->route->source_starts[ctx->comm->rank] + choice->position;
}

// The row that comes home for column `k`. NULL if it is our own, and has yet to be summed.
static const char *row_for(const epf_step_ctx *ctx, const epf_sum *sum, const epf_round *round,
                           int64_t token, int k) {
    const epf_choice *choice = &epf_choices_of(ctx->route, token)[k];
    int rank = epf_rank_of(ctx->comm, choice->expert);
    if (rank == ctx->comm->rank && !sum->quantized && !sum->in_place) {
        int32_t recv_token = own_recv_token(ctx, choice);
        int32_t row =
            sum->invariant ? epf_recv_choices_of(ctx->route, recv_token)[k].row : recv_token;
        return sum->verbatim ? epf_row(sum->input, row) : NULL;
    }
    if (epf_is_masked(ctx->comm, rank))
        return ctx->comm->segment + ctx->comm->offsets.zero_row;
    uint64_t bytes = (uint64_t)sum->row_bytes;
    epf_traffic read = {.bytes = bytes, .remote_read_bytes = bytes};
    if (sum->in_place) {
        char *slot = epf_result_slot(ctx->comm, sum, *epf_in_place_parity_of(ctx->route), choice);
        epf_link_count(ctx->step, rank, read);
        return epf_link_peer_pointer(ctx->step, rank) + (slot - ctx->comm->segment);
    }
    const char *internode_row = epf_internode_row(ctx->step, rank, choice->position);
    if (internode_row)
        return internode_row;
    const epf_zero_copy *zero_copy = epf_zero_copy_of(ctx, rank);
    if (!zero_copy)
        return slot_of(sum, round, token, sum->invariant ? k : choice->ordinal);
    epf_link_count(ctx->step, rank, read);
    return epf_link_peer_pointer(ctx->step, rank) + zero_copy->rows +
           epf_remote_row(ctx->step, rank, choice) * zero_copy->row_stride;
}

static void advance(epf_sum_terms *list, int64_t bytes) {
    for (int at = 0; at < list->count; at++)
        list->rows[at].data += bytes;
}

// If `local` has rows, the row of `home` numbered `own` stands for their rounded sum.
static void sum_in_chunks(const epf_sum *sum, epf_sum_terms *home, int own, epf_sum_terms *local,
                          char *output, bool streamed) {
    _Alignas(64) char chunk[CHUNK * sizeof(float)];
    const epf_row_kernels *kernels = epf_cpu_row_kernels();
    for (int64_t left = sum->hidden; left > 0; left -= CHUNK) {
        int64_t length = epf_min(left, CHUNK);
        int64_t bytes = length * epf_dtype_bytes(sum->dtype);
        if (local->count) {
            kernels->sum(sum->dtype, local->rows, local->count, chunk, 0, length);
            home->rows[own].data = chunk;
        }
        kernels->sum(sum->dtype, home->rows, home->count, streamed ? chunk : output, 0, length);
        if (streamed)
            kernels->stream(output, chunk, bytes);
        output += bytes;
        advance(local, bytes);
        advance(home, bytes);
    }
}

static void sum_token(const epf_step_ctx *ctx, const epf_sum *sum, const epf_round *round,
                      int64_t token) {
    const epf_comm *comm = ctx->comm;
    const epf_route *route = ctx->route;
    const epf_choice *choices = epf_choices_of(route, token);
    const epf_choice *unsummed = NULL;
    int own = 0;
    uint64_t returned = 0; // a bit for each term that has come home
    epf_sum_terms home;
    home.count = 0;
    if (sum->topk_order)
        epf_add_addends(sum, token, &home);
    bool by_ordinal = !sum->invariant && !sum->topk_order;
    for (int k = 0; by_ordinal && k < route->topk; k++) {
        if (!choices[k].first_on_rank)
            continue;
        const char *row = row_for(ctx, sum, round, token, k);
        if (!row)
            unsummed = &choices[k], own = choices[k].ordinal;
        home.rows[choices[k].ordinal] = (epf_weighted_row){row, 1.0f};
        returned |= UINT64_C(1) << home.count++;
    }
    for (int k = 0; k < route->topk; k++) {
        if (sum->invariant && epf_is_sent(comm, &choices[k])) {
            returned |= UINT64_C(1) << home.count;
            epf_add_term(&home, row_for(ctx, sum, round, token, k),
                         sum->weighted ? epf_choice_weight(route, sum, token, k) : 1.0f);
        } else if (sum->topk_order && epf_is_last_on_rank(comm, choices, route->topk, k)) {
            const char *row = row_for(ctx, sum, round, token, k);
            if (!row)
                unsummed = &choices[k], own = home.count;
            returned |= UINT64_C(1) << home.count;
            epf_add_term(&home, row, 1.0f);
        } else if (sum->identity.data && epf_is_identity(comm, &choices[k])) {
            epf_add_term(&home, epf_row(sum->identity, token),
                         epf_choice_weight(route, sum, token, k));
        }
    }
    if (!sum->topk_order)
        epf_add_addends(sum, token, &home);
    if (sum->quantized) {
        epf_sum_quantized(sum, &home, returned, epf_row(sum->output, token));
        return;
    }

    epf_sum_terms local;
    local.count = 0;
    if (unsummed)
        epf_add_local_terms(ctx->step, sum, own_recv_token(ctx, unsummed), &local);
    sum_in_chunks(sum, &home, own, &local, epf_row(sum->output, token),
                  epf_outgrows_caches(route->tokens, sum->row_bytes));
}

void epf_gather_receive(const epf_step_ctx *ctx, const epf_sum *sum, const epf_round *round) {
    for (int64_t token = round->first; token < epf_min(round->end, ctx->route->tokens); token++)
        sum_token(ctx, sum, round, token);
    epf_end_streaming();
}

void epf_zero_sums(const epf_step_ctx *ctx, const epf_sum *sum) {
    for (int64_t token = 0; token < ctx->route->tokens; token++)
        memset(epf_row(sum->output, token), 0, (size_t)sum->row_bytes);
}
