// A trial's routing, handle and receipt.
#include "trial.h"

#include "core/dtype.h"

#include <stdlib.h>

static int32_t id_count(const test_trial *trial) {
    return trial->team->config.experts + trial->team->config.identity_experts;
}

static void stage_lists(test_trial *trial, const int64_t *ids, const float *weights) {
    const test_shape *shape = &trial->shape;
    epf_dtype ids_dtype = shape->wide_ids ? EPF_INT64 : EPF_INT32;
    trial->ids = trial_matrix(trial, "ids", ARRAY_INPUT, ids_dtype, trial->tokens, shape->topk);
    if (!shape->unit_weights)
        trial->weights =
            trial_matrix(trial, "weights", ARRAY_INPUT, EPF_FLOAT32, trial->tokens, shape->topk);
    for (int64_t choice = 0; choice < trial->tokens * shape->topk; choice++) {
        int64_t token = choice / shape->topk;
        int64_t k = choice % shape->topk;
        trial->drops_ids |= !shape->cached && (ids[choice] < -1 || ids[choice] >= id_count(trial));
        if (shape->wide_ids)
            ((int64_t *)array_image(trial->ids, token))[k] = ids[choice];
        else
            ((int32_t *)array_image(trial->ids, token))[k] = (int32_t)ids[choice];
        if (trial->weights)
            ((float *)array_image(trial->weights, token))[k] = weights[choice];
    }
    trial->routing.ids = array_data(trial->ids);
    trial->routing.ids_stride = array_stride(trial->ids);
    trial->routing.ids_dtype = shape->wide_ids ? EPF_INT64 : EPF_DTYPE_NONE;
    trial->routing.weights = array_data(trial->weights);
    trial->routing.weights_stride = array_stride(trial->weights);
}

// The probabilities of what is not chosen stay junk.
static void stage_map(test_trial *trial, const int64_t *ids, const float *weights) {
    const test_shape *shape = &trial->shape;
    trial->ids = trial_matrix(trial, "map", ARRAY_INPUT, EPF_BYTE, trial->tokens, id_count(trial));
    if (!shape->unit_weights)
        trial->weights = trial_matrix(trial, "probabilities", ARRAY_INPUT, EPF_FLOAT32,
                                      trial->tokens, id_count(trial));
    for (int64_t token = 0; token < trial->tokens; token++) {
        uint8_t *row = memset(array_image(trial->ids, token), 0, (size_t)id_count(trial));
        for (int64_t choice = token * shape->topk; choice < (token + 1) * shape->topk; choice++) {
            if (ids[choice] < 0)
                continue;
            row[ids[choice]] = (uint8_t)(1u << choice % 8);
            if (trial->weights)
                ((float *)array_image(trial->weights, token))[ids[choice]] = weights[choice];
        }
    }
    trial->routing.map = array_data(trial->ids);
    trial->routing.map_stride = array_stride(trial->ids);
    trial->routing.probabilities = array_data(trial->weights);
    trial->routing.probabilities_stride = array_stride(trial->weights);
}

static reference_routing stage_choices(test_trial *trial, int rank) {
    int64_t tokens = tokens_of(&trial->shape, rank);
    int64_t choices = tokens * trial->shape.topk;
    int64_t *ids = reference_alloc(choices, sizeof *ids);
    int32_t *kept = reference_alloc(choices, sizeof *kept);
    float *weights = reference_alloc(choices, sizeof *weights);
    make_routing(trial->team, &trial->shape, rank, ids, weights);
    for (int64_t choice = 0; choice < choices; choice++)
        kept[choice] =
            ids[choice] >= 0 && ids[choice] < id_count(trial) ? (int32_t)ids[choice] : -1;
    if (rank == me.rank)
        (trial->shape.map ? stage_map : stage_lists)(trial, ids, weights);
    free(ids);
    return (reference_routing){tokens, kept, weights};
}

static void stage_reference(test_trial *trial) {
    const test_shape *shape = &trial->shape;
    trial->routings = reference_alloc(me.ranks, sizeof *trial->routings);
    for (int rank = 0; rank < me.ranks; rank++)
        trial->routings[rank] = stage_choices(trial, rank);
    trial->reference = (reference_exchange){
        .ranks = me.ranks,
        .experts = trial->team->config.experts,
        .identity_experts = trial->team->config.identity_experts,
        .topk = shape->topk,
        .layout = shape->layout,
        .alignment = shape->alignment,
        .routings = trial->routings,
        .nodes = trial->team->nodes,
        .relays = trial->team->info.transport != EPF_TRANSPORT_PEER_MEMORY &&
                  trial->shape.regime == EPF_HIGH_THROUGHPUT,
    };
    reference_exchange_route(&trial->reference);
    for (int rank = 0; rank < me.ranks; rank++) {
        int64_t *capacity = &trial->reference.capacities[rank];
        CHECK(!shape->capacity || shape->capacity >= *capacity);
        int64_t slack = (int64_t)((shape->seed + (uint64_t)rank) % (uint64_t)(shape->slack + 1));
        *capacity = shape->capacity ? shape->capacity : *capacity + slack;
    }
    trial->rows = reference_row_count(&trial->reference, me.rank);
    trial->origins = reference_origins(&trial->reference, me.rank);
}

static void stage_handle(test_trial *trial) {
    const test_shape *shape = &trial->shape;
    epf_handle *handle = &trial->handle;
    *handle = (epf_handle){
        .size = sizeof *handle,
        .regime = shape->regime,
        .layout = shape->layout,
        .tokens = trial->tokens,
        .topk = shape->topk,
        .alignment = shape->alignment,
        .capacity = trial->reference.capacities[me.rank],
        .sms = shape->sms,
        .flags = shape->in_place ? EPF_HANDLE_IN_PLACE : 0,
    };
    if (shape->one_launch && trial_draw(trial, 0, 3) > 0)
        handle->flags |= EPF_HANDLE_ONE_LAUNCH;
    CHECK_OK(epf_handle_bytes(trial->team->group, handle, &handle->memory_bytes));
    array_form form = {"handle",
                       ARRAY_SCRATCH,
                       EPF_BYTE,
                       1,
                       (int64_t)handle->memory_bytes,
                       .offset = 16 * trial_draw(trial, 0, 1)};
    trial->handle_memory = array_add(&trial->arrays, form);
    handle->memory = trial->handle_memory->data;
}

static void make_statistics(const test_trial *trial, int rank, void *statistics) {
    make_row(&trial->shape, CONTENT_STATISTICS, (reference_origin){rank, 0, 0}, EPF_INT32,
             trial->shape.statistics, statistics);
}

static test_array *field_array(test_trial *trial, bool allowed, const char *name, epf_dtype dtype,
                               int64_t rows, int64_t columns) {
    receipt_fields fields = trial->shape.cached ? RECEIPT_NONE : trial->shape.receipt;
    bool wanted = fields == RECEIPT_SOME ? trial_draw(trial, 0, 2) == 0 : fields == RECEIPT_ALL;
    return allowed && wanted ? trial_dense(trial, name, ARRAY_OUTPUT, dtype, rows, columns) : NULL;
}

// Points `field` at the back end's array in the trial's receipt, and at its image in `wanted`.
#define FIELD_IF(allowed, field, dtype, rows, columns)                                             \
    (made = field_array(trial, allowed, #field, dtype, rows, columns),                             \
     trial->receipt.field = array_data(made), wanted.field = array_image(made, 0))
#define FIELD(field, rows, columns) FIELD_IF(true, field, EPF_INT32, rows, columns)

static void stage_receipt(test_trial *trial) {
    const test_shape *shape = &trial->shape;
    int64_t locals = trial->team->info.local_experts;
    int64_t nodes = trial->team->info.nodes;
    int64_t sends = trial->tokens * epf_min(me.ranks, shape->topk);
    bool by_token = shape->layout == EPF_LAYOUT_BY_TOKEN;
    epf_dtype ids_dtype = trial_draw(trial, 0, 1) ? EPF_INT64 : EPF_INT32;
    epf_receipt wanted = {.size = sizeof wanted, .row_ids_dtype = ids_dtype};
    test_array *made = NULL;
    trial->receipt = wanted;
    trial->first_receipt_array = trial->arrays.next;

    FIELD(expert_counts, 1, locals);
    trial->expert_counts = made;
    FIELD(expert_offsets, 1, locals + 1);
    FIELD(expert_totals, 1, locals);
    FIELD(source_counts, 1, me.ranks);
    trial->source_counts = made;
    FIELD(source_offsets, 1, me.ranks + 1);
    FIELD(source_ranges, locals, INT64_C(2) * me.ranks);
    FIELD(row_ranks, trial->rows, 1);
    FIELD(row_tokens, trial->rows, 1);
    FIELD_IF(true, row_weights, EPF_FLOAT32, trial->rows, by_token ? shape->topk : 1);
    trial->row_weights = made;
    FIELD_IF(by_token, row_ids, ids_dtype, trial->rows, shape->topk);
    FIELD(statistics, me.ranks, shape->statistics);
    for (int rank = 0; made && rank < me.ranks; rank++)
        make_statistics(trial, rank, array_image(made, rank));
    FIELD(send_counts, 1, me.ranks);
    FIELD(send_offsets, 1, me.ranks + 1);
    FIELD(send_tokens, 1, sends);
    FIELD(send_choices, 1, sends);
    FIELD_IF(true, token_ranks, EPF_BYTE, trial->tokens, me.ranks);
    FIELD_IF(shape->regime == EPF_HIGH_THROUGHPUT, token_rows, EPF_INT32, trial->tokens, me.ranks);
    FIELD(node_counts, 1, nodes);
    FIELD_IF(true, token_nodes, EPF_BYTE, trial->tokens, nodes);
    reference_receipt(&trial->reference, me.rank, &wanted);
}

void stage_routing(test_trial *trial) {
    test_array *statistics =
        trial_dense(trial, "own statistics", ARRAY_INPUT, EPF_INT32, 1, trial->shape.statistics);
    make_statistics(trial, me.rank, statistics->image);
    trial->routing = (epf_routing){.size = sizeof trial->routing,
                                   .statistics = statistics->data,
                                   .statistics_count = trial->shape.statistics};
    trial->drops_ids = false;
    stage_reference(trial);
    stage_handle(trial);
    stage_receipt(trial);
}

void free_routing(test_trial *trial) {
    reference_exchange_free(&trial->reference);
    for (int rank = 0; rank < me.ranks; rank++) {
        free((void *)trial->routings[rank].ids);
        free((void *)trial->routings[rank].weights);
    }
    free(trial->routings);
    free(trial->origins);
}
