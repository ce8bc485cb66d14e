// The sender's side of a routing: each choice's place among our own, and what peers are told.
#include "core/dtype.h"
#include "exchange/cpu/routing.h"

static const epf_choice no_choice = {.expert = EPF_NO_EXPERT};

static int32_t *rank_histogram(const epf_comm *comm) {
    return epf_histogram_of(comm) + comm->experts;
}

static void read_list(const epf_step_ctx *ctx, const epf_routing *routing, int64_t token,
                      epf_choice *choices) {
    int32_t ids = ctx->comm->experts + ctx->comm->identity_experts;
    for (int k = 0; k < ctx->route->topk; k++) {
        int64_t id = epf_load_id(routing->ids, routing->ids_dtype, token * routing->ids_stride + k);
        if (id < EPF_NO_EXPERT || id >= ids)
            epf_report(ctx, EPF_FAULT_EXPERT_ID, ctx->comm->rank, id, token);
        choices[k] = no_choice;
        if (id < 0 || id >= ids)
            continue;
        choices[k].expert = (int16_t)id;
        choices[k].weight =
            routing->weights ? routing->weights[token * routing->weights_stride + k] : 1.0f;
    }
}

static void read_map(const epf_step_ctx *ctx, const epf_routing *routing, int64_t token,
                     epf_choice *choices) {
    const uint8_t *chosen = routing->map + token * routing->map_stride;
    int32_t ids = ctx->comm->experts + ctx->comm->identity_experts;
    int k = 0;
    for (int32_t id = 0; id < ids; id++) {
        if (!chosen[id])
            continue;
        if (k == ctx->route->topk) {
            epf_report(ctx, EPF_FAULT_TOO_MANY_CHOSEN, ctx->comm->rank, id, token);
            break;
        }
        float weight = routing->probabilities
                           ? routing->probabilities[token * routing->probabilities_stride + id]
                           : 1.0f;
        choices[k++] = (epf_choice){.expert = (int16_t)id, .weight = weight};
    }
    while (k < ctx->route->topk)
        choices[k++] = no_choice;
}

static void number_choices(const epf_comm *comm, int topk, epf_choice *choices) {
    int ranks[EPF_MAX_TOPK];
    int distinct[EPF_MAX_TOPK];
    int distinct_count = 0;
    for (int k = 0; k < topk; k++) {
        epf_choice *choice = &choices[k];
        ranks[k] = epf_destination_of(comm, choice->expert);
        if (ranks[k] < 0)
            continue;
        bool seen = false;
        for (int at = 0; at < distinct_count; at++)
            seen |= distinct[at] == ranks[k];
        if (!seen) {
            distinct[distinct_count++] = ranks[k];
            rank_histogram(comm)[ranks[k]]++;
        }
        choice->first_on_rank = !seen;
        choice->position = rank_histogram(comm)[ranks[k]] - 1;
        choice->index = epf_histogram_of(comm)[choice->expert]++;
    }
    for (int k = 0; k < topk; k++)
        for (int at = 0; at < distinct_count; at++)
            choices[k].ordinal += distinct[at] < ranks[k];
}

void epf_number_choices(const epf_step_ctx *ctx, const epf_routing *routing) {
    const epf_comm *comm = ctx->comm;
    const epf_route *route = ctx->route;
    memset(epf_histogram_of(comm), 0, (size_t)(comm->experts + comm->ranks) * sizeof(int32_t));
    for (int64_t token = 0; token < route->tokens; token++) {
        epf_choice unstored[EPF_MAX_TOPK];
        epf_choice *choices = route->header ? route->choices + token * route->topk : unstored;
        if (routing->map)
            read_map(ctx, routing, token, choices);
        else
            read_list(ctx, routing, token, choices);
        number_choices(comm, route->topk, choices);
    }
    if (route->header)
        memcpy(route->send_counts, rank_histogram(comm), (size_t)comm->ranks * sizeof(int32_t));
}

void epf_post_counts(const epf_step_ctx *ctx, int peer, const epf_routing *routing) {
    const epf_comm *comm = ctx->comm;
    const int64_t bytes = sizeof(int32_t);
    uint64_t step_id = ctx->counter.step;
    int first = epf_first_expert(comm, peer);
    epf_link_write(ctx->step, peer, epf_counts_of(comm, step_id, comm->rank),
                   epf_histogram_of(comm) + first,
                   (epf_first_expert(comm, peer + 1) - first) * bytes);
    epf_link_write(ctx->step, peer, epf_statistics_of(comm, step_id, comm->rank),
                   routing->statistics, routing->statistics_count * bytes);
    epf_post_summary(ctx, peer, rank_histogram(comm)[peer], NULL);
}

void epf_send_metadata(const epf_step_ctx *ctx, const epf_round *round, int32_t *sent) {
    const epf_comm *comm = ctx->comm;
    const epf_route *route = ctx->route;
    int64_t bytes = epf_meta_bytes(route->topk);
    char *part = epf_part_of(round, comm->rank);
    memset(sent, 0, (size_t)comm->ranks * sizeof *sent);
    for (int64_t token = round->first; token < epf_min(round->end, route->tokens); token++) {
        const epf_choice *choices = epf_choices_of(route, token);
        for (int k = 0; k < route->topk; k++) {
            if (!choices[k].first_on_rank)
                continue;
            int peer = epf_rank_of(comm, choices[k].expert);
            epf_fill_meta(
                comm, choices, route->topk, (int32_t)token, &choices[k], peer,
                epf_link_send_buffer(ctx->step, peer, part + sent[peer]++ * bytes, bytes));
        }
    }
}
