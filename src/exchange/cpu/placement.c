// The receiver's side of a routing: where each row stands, and what the receipt says of it.
#include "core/dtype.h"
#include "exchange/cpu/receipt.h"
#include "exchange/cpu/routing.h"

static int32_t *counts_from(const epf_step_ctx *ctx, int source) {
    return epf_counts_of(ctx->comm, ctx->counter.step, source);
}

static int32_t tokens_from(const epf_step_ctx *ctx, int source) {
    return epf_summary_tokens(epf_link_poll(&epf_summary_from(ctx, source)->flag));
}

// A count that does not fit 32 bits fits no capacity either, so it only has to stay large.
static int32_t saturate(int64_t count) {
    return (int32_t)epf_min(count, INT32_MAX);
}

int64_t epf_total_counts(const epf_step_ctx *ctx, int32_t *expert_counts) {
    const epf_comm *comm = ctx->comm;
    int64_t tokens = 0;
    memset(expert_counts, 0, (size_t)comm->local_experts * sizeof *expert_counts);
    for (int source = 0; source < comm->ranks; source++) {
        const int32_t *counts = counts_from(ctx, source);
        for (int local = 0; local < comm->local_experts; local++)
            expert_counts[local] = saturate((int64_t)expert_counts[local] + counts[local]);
        tokens += tokens_from(ctx, source);
    }
    return tokens;
}

int32_t epf_most_tokens(const epf_step_ctx *ctx) {
    int64_t most = 0;
    for (int source = 0; source < ctx->comm->ranks; source++)
        most = epf_max(most, (int64_t)(epf_summary_from(ctx, source)->detail & EPF_VALUE_MASK));
    return (int32_t)most;
}

// Fills the route's expert_starts from its counts, and gives the capacity that they need.
static int64_t start_experts(const epf_step_ctx *ctx) {
    const epf_route *route = ctx->route;
    bool padded = route->layout == EPF_LAYOUT_PADDED;
    int64_t end = 0;
    int64_t largest = 0;
    route->expert_starts[0] = 0;
    for (int local = 0; local < ctx->comm->local_experts; local++) {
        int32_t count = route->expert_counts[local];
        largest = epf_max(largest, count);
        end += padded ? route->capacity : epf_round_up(count, route->alignment);
        route->expert_starts[local + 1] = saturate(end);
    }
    return padded ? largest : end;
}

static void start_sources(const epf_step_ctx *ctx) {
    const epf_route *route = ctx->route;
    int locals = ctx->comm->local_experts;
    int32_t next_rows[EPF_MAX_EXPERTS];
    memcpy(next_rows, route->expert_starts, (size_t)locals * sizeof *next_rows);
    route->source_starts[0] = 0;
    for (int source = 0; source < ctx->comm->ranks; source++) {
        int32_t *counts = counts_from(ctx, source);
        for (int local = 0; local < locals; local++) {
            int32_t first_row = next_rows[local];
            next_rows[local] = saturate((int64_t)first_row + counts[local]);
            counts[local] = first_row;
        }
        route->source_starts[source + 1] = route->source_starts[source] + tokens_from(ctx, source);
    }
}

bool epf_place_rows(const epf_step_ctx *ctx) {
    const epf_route *route = ctx->route;
    int64_t tokens = epf_total_counts(ctx, route->expert_counts);
    int64_t expert_rows = start_experts(ctx);
    int64_t needed = route->layout == EPF_LAYOUT_BY_TOKEN ? tokens : expert_rows;
    if (needed > route->capacity) {
        epf_report(ctx, EPF_FAULT_CAPACITY, ctx->comm->rank, needed, route->capacity);
        return false;
    }
    start_sources(ctx);
    return true;
}

static void describe_origin(const epf_receipt *receipt, int64_t row, int32_t rank, int32_t token) {
    epf_store_if_given(receipt->row_ranks, row, rank);
    epf_store_if_given(receipt->row_tokens, row, token);
}

// `place` is a row by expert, and a row's column by token.
static void describe_choice(const epf_receipt *receipt, int64_t place, int32_t expert,
                            float weight) {
    if (receipt->row_weights)
        receipt->row_weights[place] = weight;
    if (receipt->row_ids)
        epf_store_id(receipt->row_ids, receipt->row_ids_dtype, place, expert);
}

static void record_token(const epf_step_ctx *ctx, int source, const epf_token_meta *meta,
                         const epf_receipt *receipt) {
    const epf_route *route = ctx->route;
    const epf_topk_meta *entries = (const epf_topk_meta *)(meta + 1);
    const int32_t *first_rows = counts_from(ctx, source);
    bool by_token = route->layout == EPF_LAYOUT_BY_TOKEN;
    int32_t recv_token = route->source_starts[source] + meta->position;
    route->recv_tokens[recv_token] = (epf_recv_token){source, meta->token, meta->ordinal};
    for (int k = 0; k < route->topk; k++) {
        epf_topk_meta entry = entries[k];
        int64_t column = (int64_t)recv_token * route->topk + k;
        int32_t row = -1;
        if (entry.expert >= 0) {
            row = by_token ? recv_token : first_rows[entry.expert] + entry.index;
            describe_origin(receipt, row, source, meta->token);
        }
        if (by_token || row >= 0)
            describe_choice(receipt, by_token ? column : row, entry.expert, entry.weight);
        route->recv_choices[column] = (epf_recv_choice){row, entry.weight};
    }
}

void epf_receive_metadata(const epf_step_ctx *ctx, int source, const char *metadata, int32_t count,
                          const epf_receipt *receipt) {
    int64_t bytes = epf_meta_bytes(ctx->route->topk);
    for (int32_t at = 0; at < count; at++)
        record_token(ctx, source, (const epf_token_meta *)(metadata + at * bytes), receipt);
}

static void describe_empty_rows(const epf_receipt *receipt, int64_t begin, int64_t end,
                                int columns) {
    epf_fill_if_given(receipt->row_ranks, begin, end, -1);
    epf_fill_if_given(receipt->row_tokens, begin, end, -1);
    if (receipt->row_weights || receipt->row_ids)
        for (int64_t place = begin * columns; place < end * columns; place++)
            describe_choice(receipt, place, -1, 0.0f);
}

static void describe_experts(const epf_step_ctx *ctx, const epf_receipt *receipt) {
    const epf_route *route = ctx->route;
    const int32_t *starts = route->expert_starts;
    epf_store_if_given(receipt->expert_offsets, 0, 0);
    for (int local = 0; local < ctx->comm->local_experts; local++) {
        int32_t count = route->expert_counts[local];
        epf_store_if_given(receipt->expert_counts, local, count);
        epf_store_if_given(receipt->expert_offsets, local + 1, starts[local + 1]);
        // The caller's totals may run for ever, and wrap as they do on CUDA.
        if (receipt->expert_totals)
            ((uint32_t *)receipt->expert_totals)[local] += (uint32_t)count;
        if (route->layout == EPF_LAYOUT_PACKED)
            describe_empty_rows(receipt, starts[local] + count, starts[local + 1], 1);
    }
}

static void describe_ranges(const epf_step_ctx *ctx, int source, int32_t *ranges) {
    const epf_route *route = ctx->route;
    int ranks = ctx->comm->ranks;
    for (int64_t local = 0; local < ctx->comm->local_experts; local++) {
        int32_t start = route->expert_starts[local];
        int32_t begin = counts_from(ctx, source)[local] - start;
        int32_t end = source + 1 < ranks ? counts_from(ctx, source + 1)[local] - start
                                         : route->expert_counts[local];
        ranges[2 * (local * ranks + source)] = end - begin;
        ranges[2 * (local * ranks + source) + 1] = begin;
    }
}

// What a source sent beside its metadata, which cannot be read after a failure.
static void describe_extras(const epf_step_ctx *ctx, bool filled, const epf_receipt *receipt,
                            int64_t statistics_count) {
    const epf_comm *comm = ctx->comm;
    if (!filled) {
        epf_fill_if_given(receipt->source_ranges, 0, (int64_t)2 * comm->local_experts * comm->ranks,
                          0);
        epf_fill_if_given(receipt->statistics, 0, comm->ranks * statistics_count, 0);
        return;
    }
    for (int source = 0; source < comm->ranks; source++) {
        if (receipt->source_ranges)
            describe_ranges(ctx, source, receipt->source_ranges);
        if (receipt->statistics)
            memcpy(receipt->statistics + source * statistics_count,
                   epf_statistics_of(comm, ctx->counter.step, source),
                   (size_t)statistics_count * sizeof(int32_t));
    }
}

void epf_end_routing(const epf_step_ctx *ctx, bool filled, const epf_receipt *receipt,
                     int32_t statistics_count) {
    const epf_comm *comm = ctx->comm;
    const epf_route *route = ctx->route;
    const int32_t *starts = route->source_starts;
    if (filled) {
        *route->header = (epf_route_header){route->shape, ctx->counter.step, starts[comm->ranks],
                                            epf_most_tokens(ctx)};
    } else {
        *route->header = (epf_route_header){.step = ctx->counter.step};
        epf_fill_if_given(route->source_starts, 0, comm->ranks + 1, 0);
        epf_fill_if_given(route->expert_counts, 0, comm->local_experts, 0);
        start_experts(ctx);
    }

    describe_experts(ctx, receipt);
    epf_store_if_given(receipt->source_offsets, 0, 0);
    for (int source = 0; source < comm->ranks; source++) {
        epf_store_if_given(receipt->source_counts, source, starts[source + 1] - starts[source]);
        epf_store_if_given(receipt->source_offsets, source + 1, starts[source + 1]);
    }
    describe_extras(ctx, filled, receipt, statistics_count);
    if (route->layout == EPF_LAYOUT_BY_TOKEN)
        describe_empty_rows(receipt, route->header->received, route->rows, route->topk);
}

static int32_t first_recv_token_from(const epf_route *route, epf_span span, int64_t token) {
    while (span.begin < span.end) {
        int32_t middle = span.begin + (span.end - span.begin) / 2;
        if (route->recv_tokens[middle].token < token)
            span.begin = middle + 1;
        else
            span.end = middle;
    }
    return span.begin;
}

epf_span epf_recv_tokens_in(const epf_route *route, int source, const epf_round *round) {
    epf_span all = {route->source_starts[source], route->source_starts[source + 1]};
    return (epf_span){first_recv_token_from(route, all, round->first),
                      first_recv_token_from(route, all, round->end)};
}
