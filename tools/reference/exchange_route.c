// Where each row stands, and what the receipt says of it.
#include "reference/exchange.h"

#include "core/dtype.h"

#include <stdio.h>
#include <stdlib.h>

void *reference_alloc(int64_t count, size_t bytes_each) {
    void *memory = calloc((size_t)epf_max(count, 1), bytes_each);
    if (!memory) {
        fprintf(stderr, "the exchange's reference is out of memory\n");
        exit(1);
    }
    return memory;
}

int32_t reference_first_expert(const reference_exchange *exchange, int rank) {
    return rank * (exchange->experts / exchange->ranks) +
           (int32_t)epf_min(rank, exchange->experts % exchange->ranks);
}

int32_t reference_local_experts(const reference_exchange *exchange, int rank) {
    return reference_first_expert(exchange, rank + 1) - reference_first_expert(exchange, rank);
}

static int64_t choice_count(const reference_exchange *exchange, int source) {
    return exchange->routings[source].tokens * exchange->topk;
}

static int32_t id_of(const reference_exchange *exchange, int source, int64_t choice) {
    return exchange->routings[source].ids[choice];
}

int reference_rank_of(const reference_exchange *exchange, int source, int64_t choice) {
    int32_t id = id_of(exchange, source, choice);
    return id >= 0 && id < exchange->experts ? exchange->owners[id] : -1;
}

bool reference_is_identity(const reference_exchange *exchange, int source, int64_t choice) {
    int32_t id = id_of(exchange, source, choice);
    return id >= exchange->experts && id < exchange->experts + exchange->identity_experts;
}

float reference_weight_of(const reference_exchange *exchange, int source, int64_t choice) {
    const float *weights = exchange->routings[source].weights;
    return weights ? weights[choice] : 1.0f;
}

// Whether the choice is sent, and is its token's first on that rank.
static bool leads(const reference_exchange *exchange, int source, int64_t choice) {
    int rank = reference_rank_of(exchange, source, choice);
    for (int64_t earlier = choice - choice % exchange->topk; earlier < choice; earlier++)
        if (reference_rank_of(exchange, source, earlier) == rank)
            return false;
    return rank >= 0;
}

static int64_t aligned_count(const reference_exchange *exchange, int expert) {
    return epf_round_up(exchange->expert_counts[expert], epf_max(exchange->alignment, 1));
}

int64_t reference_least_capacity(const reference_exchange *exchange, int rank, epf_layout layout) {
    int64_t largest = 0;
    int64_t packed = 0;
    for (int expert = reference_first_expert(exchange, rank);
         expert < reference_first_expert(exchange, rank + 1); expert++) {
        largest = epf_max(largest, exchange->expert_counts[expert]);
        packed += aligned_count(exchange, expert);
    }
    if (layout == EPF_LAYOUT_BY_TOKEN)
        return exchange->received[rank];
    return layout == EPF_LAYOUT_PADDED ? largest : packed;
}

static void number_choices(reference_exchange *exchange, int source) {
    int64_t choices = choice_count(exchange, source);
    exchange->indices[source] = reference_alloc(choices, sizeof(int32_t));
    exchange->recv_tokens[source] = reference_alloc(choices, sizeof(int32_t));
    for (int64_t choice = 0; choice < choices; choice++) {
        int rank = reference_rank_of(exchange, source, choice);
        if (rank < 0)
            continue;
        if (leads(exchange, source, choice)) {
            exchange->received[rank]++;
            exchange->link_rows += rank != source;
        }
        exchange->recv_tokens[source][choice] = exchange->received[rank] - 1;
        exchange->indices[source][choice] =
            exchange->expert_counts[id_of(exchange, source, choice)]++;
    }
}

void reference_exchange_route(reference_exchange *exchange) {
    int ranks = exchange->ranks;
    exchange->capacities = reference_alloc(ranks, sizeof(int64_t));
    exchange->owners = reference_alloc(exchange->experts, sizeof(int32_t));
    exchange->expert_counts = reference_alloc(exchange->experts, sizeof(int32_t));
    exchange->packed_starts = reference_alloc(exchange->experts, sizeof(int32_t));
    exchange->received = reference_alloc(ranks, sizeof(int32_t));
    exchange->indices = reference_alloc(ranks, sizeof(int32_t *));
    exchange->recv_tokens = reference_alloc(ranks, sizeof(int32_t *));
    exchange->link_rows = 0;
    for (int rank = 0; rank < ranks; rank++)
        for (int local = 0; local < reference_local_experts(exchange, rank); local++)
            exchange->owners[reference_first_expert(exchange, rank) + local] = rank;
    for (int source = 0; source < ranks; source++)
        number_choices(exchange, source);
    for (int expert = 1; expert < exchange->experts; expert++)
        if (exchange->owners[expert] == exchange->owners[expert - 1])
            exchange->packed_starts[expert] =
                exchange->packed_starts[expert - 1] + (int32_t)aligned_count(exchange, expert - 1);
    for (int rank = 0; rank < ranks; rank++)
        exchange->capacities[rank] = reference_least_capacity(exchange, rank, exchange->layout);
}

void reference_exchange_free(reference_exchange *exchange) {
    for (int source = 0; source < exchange->ranks; source++) {
        free(exchange->indices[source]);
        free(exchange->recv_tokens[source]);
    }
    free(exchange->capacities);
    free(exchange->owners);
    free(exchange->expert_counts);
    free(exchange->packed_starts);
    free(exchange->received);
    free(exchange->indices);
    free(exchange->recv_tokens);
}

int64_t reference_row_count(const reference_exchange *exchange, int rank) {
    bool padded = exchange->layout == EPF_LAYOUT_PADDED;
    return exchange->capacities[rank] * (padded ? reference_local_experts(exchange, rank) : 1);
}

static int local_number(const reference_exchange *exchange, int expert) {
    return expert - reference_first_expert(exchange, exchange->owners[expert]);
}

static int64_t first_row(const reference_exchange *exchange, int expert) {
    if (exchange->layout != EPF_LAYOUT_PADDED)
        return exchange->packed_starts[expert];
    return local_number(exchange, expert) * exchange->capacities[exchange->owners[expert]];
}

int64_t reference_row_of(const reference_exchange *exchange, int source, int64_t choice) {
    if (exchange->layout == EPF_LAYOUT_BY_TOKEN)
        return exchange->recv_tokens[source][choice];
    return first_row(exchange, id_of(exchange, source, choice)) + exchange->indices[source][choice];
}

reference_origin *reference_origins(const reference_exchange *exchange, int rank) {
    int64_t rows = reference_row_count(exchange, rank);
    int64_t gaps_end = exchange->layout == EPF_LAYOUT_PACKED
                           ? reference_least_capacity(exchange, rank, EPF_LAYOUT_PACKED)
                           : 0;
    reference_origin *origins = reference_alloc(rows, sizeof *origins);
    for (int64_t row = 0; row < rows; row++)
        origins[row] =
            (reference_origin){row < gaps_end ? REFERENCE_GAP : REFERENCE_UNUSED, -1, -1};
    // Backwards, so that by token the first local column is the one that stays.
    for (int source = 0; source < exchange->ranks; source++)
        for (int64_t choice = choice_count(exchange, source) - 1; choice >= 0; choice--)
            if (reference_rank_of(exchange, source, choice) == rank)
                origins[reference_row_of(exchange, source, choice)] = (reference_origin){
                    source, (int32_t)(choice / exchange->topk), (int32_t)(choice % exchange->topk)};
    return origins;
}

static void put(int32_t *array, int64_t index, int64_t value) {
    if (array)
        array[index] = (int32_t)value;
}

static void describe_experts(const reference_exchange *exchange, int rank,
                             const epf_receipt *receipt) {
    int first = reference_first_expert(exchange, rank);
    int locals = reference_local_experts(exchange, rank);
    for (int local = 0; local < locals; local++) {
        put(receipt->expert_counts, local, exchange->expert_counts[first + local]);
        put(receipt->expert_offsets, local, first_row(exchange, first + local));
        if (receipt->expert_totals)
            receipt->expert_totals[local] += exchange->expert_counts[first + local];
    }
    put(receipt->expert_offsets, locals,
        exchange->layout == EPF_LAYOUT_PADDED
            ? reference_row_count(exchange, rank)
            : reference_least_capacity(exchange, rank, EPF_LAYOUT_PACKED));
}

static void describe_sources(const reference_exchange *exchange, int rank,
                             const epf_receipt *receipt) {
    int locals = reference_local_experts(exchange, rank);
    int32_t *starts = reference_alloc(locals, sizeof *starts);
    int32_t *ends = reference_alloc(locals, sizeof *ends);
    int64_t total = 0;
    put(receipt->source_offsets, 0, 0);
    for (int source = 0; source < exchange->ranks; source++) {
        int64_t tokens = 0;
        for (int64_t choice = 0; choice < choice_count(exchange, source); choice++) {
            if (reference_rank_of(exchange, source, choice) != rank)
                continue;
            tokens += leads(exchange, source, choice);
            ends[local_number(exchange, id_of(exchange, source, choice))]++;
        }
        total += tokens;
        put(receipt->source_counts, source, tokens);
        put(receipt->source_offsets, source + 1, total);
        for (int64_t local = 0; local < locals; local++) {
            int64_t pair = 2 * (local * exchange->ranks + source);
            put(receipt->source_ranges, pair, ends[local] - starts[local]);
            put(receipt->source_ranges, pair + 1, starts[local]);
            starts[local] = ends[local];
        }
    }
    free(starts);
    free(ends);
}

static void describe_token_row(const reference_exchange *exchange, int rank, int64_t row,
                               reference_origin origin, const epf_receipt *receipt) {
    for (int k = 0; k < exchange->topk; k++) {
        int64_t choice = (int64_t)origin.token * exchange->topk + k;
        int64_t place = row * exchange->topk + k;
        int source = origin.source;
        bool local = source >= 0 && reference_rank_of(exchange, source, choice) == rank;
        if (receipt->row_weights)
            receipt->row_weights[place] = local ? reference_weight_of(exchange, source, choice) : 0;
        if (receipt->row_ids)
            epf_store_id(receipt->row_ids, receipt->row_ids_dtype, place,
                         local ? local_number(exchange, id_of(exchange, source, choice)) : -1);
    }
}

static void describe_rows(const reference_exchange *exchange, int rank,
                          const epf_receipt *receipt) {
    bool by_token = exchange->layout == EPF_LAYOUT_BY_TOKEN;
    reference_origin *origins = reference_origins(exchange, rank);
    for (int64_t row = 0; row < reference_row_count(exchange, rank); row++) {
        reference_origin origin = origins[row];
        if (origin.source == REFERENCE_UNUSED && !by_token)
            continue;
        put(receipt->row_ranks, row, epf_max(origin.source, -1));
        put(receipt->row_tokens, row, origin.token);
        if (by_token)
            describe_token_row(exchange, rank, row, origin, receipt);
        else if (receipt->row_weights)
            receipt->row_weights[row] =
                origin.source < 0 ? 0 : reference_row_weight(exchange, rank, origin);
    }
    free(origins);
}

// The token's first choice on `target`, or -1.
static int64_t first_choice_on(const reference_exchange *exchange, int rank, int64_t token,
                               int target) {
    for (int64_t choice = token * exchange->topk; choice < (token + 1) * exchange->topk; choice++)
        if (reference_rank_of(exchange, rank, choice) == target)
            return choice;
    return -1;
}

static void describe_sends(const reference_exchange *exchange, int rank,
                           const epf_receipt *receipt) {
    int64_t tokens = exchange->routings[rank].tokens;
    int64_t sent = 0;
    put(receipt->send_offsets, 0, 0);
    for (int target = 0; target < exchange->ranks; target++) {
        int64_t start = sent;
        for (int64_t token = 0; token < tokens; token++) {
            int64_t choice = first_choice_on(exchange, rank, token, target);
            int64_t place = token * exchange->ranks + target;
            if (receipt->token_ranks)
                receipt->token_ranks[place] = choice >= 0;
            put(receipt->token_rows, place, choice >= 0 ? exchange->recv_tokens[rank][choice] : -1);
            if (choice < 0)
                continue;
            put(receipt->send_tokens, sent, token);
            put(receipt->send_choices, sent++, choice);
        }
        put(receipt->send_counts, target, sent - start);
        put(receipt->send_offsets, target + 1, sent);
    }
    for (; sent < tokens * epf_min(exchange->ranks, exchange->topk); sent++) {
        put(receipt->send_tokens, sent, -1);
        put(receipt->send_choices, sent, -1);
    }
}

static bool goes_to_node(const reference_exchange *exchange, int rank, int64_t token, int node) {
    for (int k = 0; k < exchange->topk; k++) {
        int target = reference_rank_of(exchange, rank, token * exchange->topk + k);
        if (target >= 0 && (exchange->nodes ? exchange->nodes[target] : 0) == node)
            return true;
    }
    return false;
}

static void describe_nodes(const reference_exchange *exchange, int rank,
                           const epf_receipt *receipt) {
    int64_t nodes = 1;
    for (int peer = 0; exchange->nodes && peer < exchange->ranks; peer++)
        nodes = epf_max(nodes, exchange->nodes[peer] + 1);
    for (int node = 0; node < nodes; node++) {
        int64_t count = 0;
        for (int64_t token = 0; token < exchange->routings[rank].tokens; token++) {
            bool goes = goes_to_node(exchange, rank, token, node);
            count += goes;
            if (receipt->token_nodes)
                receipt->token_nodes[token * nodes + node] = goes;
        }
        put(receipt->node_counts, node, count);
    }
}

void reference_receipt(const reference_exchange *exchange, int rank, const epf_receipt *receipt) {
    describe_experts(exchange, rank, receipt);
    describe_sources(exchange, rank, receipt);
    describe_rows(exchange, rank, receipt);
    describe_sends(exchange, rank, receipt);
    describe_nodes(exchange, rank, receipt);
}

float reference_row_weight(const reference_exchange *exchange, int rank, reference_origin origin) {
    int64_t first = (int64_t)origin.token * exchange->topk;
    if (exchange->layout != EPF_LAYOUT_BY_TOKEN)
        return reference_weight_of(exchange, origin.source, first + origin.column);
    float weight = 0;
    for (int64_t choice = first; choice < first + exchange->topk; choice++)
        if (reference_rank_of(exchange, origin.source, choice) == rank)
            weight += reference_weight_of(exchange, origin.source, choice);
    return weight;
}

int64_t reference_network_rows(const reference_exchange *exchange) {
    const int32_t *nodes = exchange->nodes;
    int64_t rows = 0;
    for (int source = 0; nodes && source < exchange->ranks; source++) {
        for (int64_t choice = 0; choice < exchange->routings[source].tokens * exchange->topk;
             choice++) {
            int rank = reference_rank_of(exchange, source, choice);
            bool crosses = rank >= 0 && nodes[rank] != nodes[source];
            for (int64_t other = choice - choice % exchange->topk; crosses && other < choice;
                 other++) {
                int reached = reference_rank_of(exchange, source, other);
                crosses = reached != rank &&
                          !(exchange->relays && reached >= 0 && nodes[reached] == nodes[rank]);
            }
            rows += crosses;
        }
    }
    return rows;
}
