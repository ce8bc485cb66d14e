#include "support/live_model.h"

#include "core/dtype.h"
#include "support/random.h"

#include <stdio.h>
#include <stdlib.h>

#define SCALES_BYTES 37
// A prime, so that a chunk that lands at the wrong offset shows.
#define PERIOD_BYTES 4093
// Between slots, so that strides are put to use.
#define GAP_BYTES 256

enum {
    RESULTS,
    SCALES,
    BULK
};

static void require(bool holds, const char *why) {
    if (holds)
        return;
    fprintf(stderr, "%s\n", why);
    exit(1);
}

static void require_ok(epf_status status) {
    require(status == EPF_OK, epf_last_error());
}

static void *host_alloc(size_t bytes) {
    return device_alloc(EPF_BACKEND_CPU, bytes);
}

// Tensors move in the order of the list, so layers differ in it: an early switch shows in results
// that come last, and an early reuse in those that come first.
static epf_expert_tensor *tensor_of(const live_model *model, int layer, int kind) {
    return &model->tensors[layer * LIVE_TENSORS + (layer % 2 ? kind : LIVE_TENSORS - 1 - kind)];
}

static size_t row_bytes(const live_model *model) {
    return (size_t)model->shape.hidden * sizeof(uint16_t);
}

// An expert's tensor is a short random period over and over.
static void write_expert(const live_model *model, epf_backend backend, char *to, int layer,
                         int kind, int expert) {
    size_t bytes = tensor_of(model, layer, kind)->bytes;
    size_t period = kind == RESULTS ? row_bytes(model) : PERIOD_BYTES;
    uint64_t state = ((uint64_t)layer * EPF_MAX_EXPERTS + (uint64_t)expert) * LIVE_TENSORS + kind;
    uint16_t *values = host_alloc(period + 1);
    for (size_t at = 0; 2 * at < period; at++)
        values[at] = epf_float_to_bf16(random_float(&state, -1, 1));
    epf_stream stream = backend == EPF_BACKEND_CUDA ? model->stream : NULL;
    device_copy(backend, to, values, period < bytes ? period : bytes, stream);
    for (size_t done = period; done < bytes; done *= 2)
        device_copy(backend, to + done, to, done < bytes - done ? done : bytes - done, stream);
    free(values);
}

static char *slot_of(const epf_expert_tensor *tensor, int slot) {
    return (char *)tensor->slots + (size_t)slot * tensor->slots_stride_bytes;
}

static void make_tensor(live_model *model, int layer, int kind, const int32_t *experts) {
    const live_shape *shape = &model->shape;
    size_t results = (size_t)model->handle.capacity * row_bytes(model);
    size_t bulk = shape->balanced && shape->expert_bytes > results + SCALES_BYTES
                      ? shape->expert_bytes - results - SCALES_BYTES
                      : 1;
    size_t bytes = kind == RESULTS ? results : kind == SCALES ? SCALES_BYTES : bulk;
    size_t stride = kind == RESULTS ? bytes : bytes + GAP_BYTES;
    size_t all_bytes = (size_t)model->info.local_slots * stride;
    epf_expert_tensor *tensor = tensor_of(model, layer, kind);
    *tensor = (epf_expert_tensor){.size = sizeof *tensor,
                                  .layer = layer,
                                  .bytes = bytes,
                                  .slots = device_alloc(model->backend, all_bytes),
                                  .slots_stride_bytes = stride};
    device_fill(model->backend, tensor->slots, 0xff, all_bytes, model->stream);
    for (int slot = 0; slot < model->info.local_slots; slot++)
        if (experts[slot] != EPF_NO_EXPERT)
            write_expert(model, model->backend, slot_of(tensor, slot), layer, kind, experts[slot]);
    if (!shape->host_copy)
        return;
    char *host = host_alloc((size_t)shape->balancer.experts * bytes);
    for (int expert = 0; expert < shape->balancer.experts; expert++)
        write_expert(model, EPF_BACKEND_CPU, host + (size_t)expert * bytes, layer, kind, expert);
    tensor->host = host;
}

static void make_weights(live_model *model) {
    int layers = model->shape.balancer.layers, slots = model->info.slots;
    int32_t *plan = host_alloc((size_t)layers * (size_t)slots * sizeof *plan);
    for (int at = 0; at < layers * slots; at++)
        plan[at] = at % slots;
    if (model->rebalancer)
        require_ok(epf_rebalancer_get_plan(model->rebalancer, plan));
    model->tensor_count = layers * LIVE_TENSORS;
    model->tensors = host_alloc((size_t)model->tensor_count * sizeof *model->tensors);
    for (int layer = 0; layer < layers; layer++)
        for (int kind = 0; kind < LIVE_TENSORS; kind++)
            make_tensor(model, layer, kind, plan + (size_t)layer * slots + model->info.first_slot);
    free(plan);
}

static void make_group(live_model *model, const epf_bootstrap *bootstrap) {
    const live_shape *shape = &model->shape;
    bool fast = shape->regime == EPF_LOW_LATENCY;
    epf_group_config config = {.size = sizeof config,
                               .backend = model->backend,
                               .experts = model->info.slots,
                               .max_topk = shape->topk,
                               .dtype = EPF_BFLOAT16,
                               .hidden = shape->hidden,
                               .max_tokens = fast ? shape->tokens : 0,
                               .window_bytes = fast ? 0 : (size_t)8 << 20,
                               .sms = shape->sms,
                               .max_statistics = model->info.report_count,
                               .invariant = true,
                               .timeout_seconds = model->backend == EPF_BACKEND_CUDA ? 5 : 60};
    require_ok(epf_group_create(&config, bootstrap, &model->group));
    epf_group_info info = {.size = sizeof info};
    require_ok(epf_group_get_info(model->group, &info));
    model->info.first_slot = info.first_expert;
    model->info.local_slots = info.local_experts;
    model->handle = (epf_handle){.size = sizeof(epf_handle),
                                 .regime = shape->regime,
                                 .layout = EPF_LAYOUT_PADDED,
                                 .tokens = shape->tokens,
                                 .topk = shape->topk,
                                 .capacity = (int64_t)model->ranks * shape->tokens};
    require_ok(epf_handle_bytes(model->group, &model->handle, &model->handle.memory_bytes));
    model->handle.memory = device_alloc(model->backend, model->handle.memory_bytes);
}

static void *zeros(const live_model *model, size_t bytes) {
    void *memory = device_alloc(model->backend, bytes);
    device_fill(model->backend, memory, 0, bytes, model->stream);
    return memory;
}

live_model *live_model_create(const live_shape *shape, const epf_bootstrap *bootstrap) {
    live_model *model = host_alloc(sizeof *model);
    *model = (live_model){.shape = *shape,
                          .rank = bootstrap->rank,
                          .ranks = bootstrap->ranks,
                          .backend = shape->balancer.backend,
                          .stream = shape->stream ? shape->stream
                                                  : device_stream_create(shape->balancer.backend),
                          .info = {.size = sizeof model->info, .slots = shape->balancer.experts}};
    model->shape.balancer.size = sizeof shape->balancer;
    model->shape.rebalancer.size = sizeof shape->rebalancer;
    model->shape.rebalancer.balancer = &model->shape.balancer;
    if (shape->balanced) {
        require_ok(epf_rebalancer_create(&model->shape.rebalancer, bootstrap, &model->rebalancer));
        require_ok(epf_rebalancer_get_info(model->rebalancer, &model->info));
    }
    make_group(model, bootstrap);
    make_weights(model);
    size_t layers = (size_t)shape->balancer.layers, local = (size_t)model->info.local_slots;
    size_t choices = (size_t)shape->tokens * (size_t)shape->topk;
    model->ids = zeros(model, layers * choices * sizeof(int32_t));
    model->slots = zeros(model, choices * sizeof(int32_t));
    model->weights = zeros(model, layers * choices * sizeof(float));
    model->input = zeros(model, (size_t)shape->tokens * row_bytes(model));
    model->rows = zeros(model, local * (size_t)model->handle.capacity * row_bytes(model));
    model->output_bytes = layers * (size_t)shape->tokens * row_bytes(model);
    model->output = zeros(model, model->output_bytes);
    model->reports =
        zeros(model, (size_t)model->ranks * model->info.report_count * sizeof(int32_t));
    model->totals = zeros(model, layers * local * sizeof(int32_t));
    return model;
}

void live_model_destroy(live_model *model) {
    epf_rebalancer_destroy(model->rebalancer);
    if (model->graph)
        device_graph_destroy(model->graph);
    epf_group_destroy(model->group);
    for (int at = 0; at < model->tensor_count; at++) {
        device_free(model->backend, model->tensors[at].slots);
        free((void *)model->tensors[at].host);
    }
    void *arrays[] = {model->ids,    model->slots,   model->weights,
                      model->input,  model->rows,    model->output,
                      model->totals, model->reports, model->handle.memory};
    for (size_t at = 0; at < EPF_COUNT_OF(arrays); at++)
        device_free(model->backend, arrays[at]);
    if (!model->shape.stream)
        device_stream_destroy(model->backend, model->stream);
    free(model->tensors);
    free(model);
}

static void choose_experts(const live_shape *shape, int favourite, uint64_t *state, int32_t *ids) {
    int experts = shape->balancer.experts;
    for (int k = 0; k < shape->topk;) {
        float draw = random_float(state, 0, 1);
        draw = shape->even_load ? draw : draw * draw * draw;
        ids[k] = (favourite + (int)(draw * (float)experts)) % experts;
        bool repeated = false;
        for (int earlier = 0; earlier < k; earlier++)
            repeated = repeated || ids[earlier] == ids[k];
        k += !repeated;
    }
}

void live_model_feed(live_model *model, uint64_t seed, int phase) {
    const live_shape *shape = &model->shape;
    size_t rows = (size_t)shape->balancer.layers * (size_t)shape->tokens;
    size_t count = rows * (size_t)shape->topk;
    int32_t *ids = host_alloc(count * sizeof *ids);
    float *weights = host_alloc(count * sizeof *weights);
    uint64_t state = seed * EPF_MAX_RANKS + (uint64_t)model->rank;
    for (size_t row = 0; row < rows; row++) {
        uint64_t place = (uint64_t)phase << 32 | row / (size_t)shape->tokens;
        int favourite = (int)random_between(&place, 0, shape->balancer.experts - 1);
        choose_experts(shape, favourite, &state, ids + row * (size_t)shape->topk);
    }
    for (size_t at = 0; at < count; at++)
        weights[at] = random_float(&state, 0.1f, 1);
    device_copy(model->backend, model->ids, ids, count * sizeof *ids, model->stream);
    device_copy(model->backend, model->weights, weights, count * sizeof *weights, model->stream);
    free(ids);
    free(weights);
}

static void enqueue_layer(live_model *model, int layer) {
    const live_shape *shape = &model->shape;
    size_t first_choice = (size_t)layer * (size_t)shape->tokens * (size_t)shape->topk;
    epf_routing routing = {.size = sizeof routing,
                           .ids = model->ids + first_choice,
                           .weights = model->weights + first_choice};
    epf_receipt receipt = {.size = sizeof receipt,
                           .expert_totals =
                               model->totals + (size_t)layer * model->info.local_slots};
    if (model->rebalancer) {
        epf_balancer_route_args route = {.size = sizeof route,
                                         .layer = layer,
                                         .topk = shape->topk,
                                         .tokens = shape->tokens,
                                         .ids = routing.ids,
                                         .slots = model->slots};
        require_ok(epf_balancer_route(model->info.balancer, &route, model->stream));
        routing.ids = model->slots;
    }
    if (model->rebalancer && layer == 0) {
        routing.statistics = model->info.report;
        routing.statistics_count = model->info.report_count;
        receipt.statistics = model->reports;
    }
    epf_dispatch_args dispatch = {.size = sizeof dispatch,
                                  .routing = &routing,
                                  .receipt = &receipt,
                                  .dtype = EPF_BFLOAT16,
                                  .hidden = shape->hidden,
                                  .input = model->input,
                                  .output = model->rows};
    require_ok(epf_dispatch(model->group, &model->handle, &dispatch, model->stream));
    epf_combine_args combine = {.size = sizeof combine,
                                .dtype = EPF_BFLOAT16,
                                .reduction = EPF_REDUCE_INVARIANT,
                                .hidden = shape->hidden,
                                .input = tensor_of(model, layer, RESULTS)->slots,
                                .output = (char *)model->output +
                                          (size_t)layer * (size_t)shape->tokens * row_bytes(model)};
    require_ok(epf_combine(model->group, &model->handle, &combine, model->stream));
}

void live_model_enqueue(live_model *model) {
    for (int layer = 0; layer < model->shape.balancer.layers; layer++)
        enqueue_layer(model, layer);
    if (model->rebalancer)
        require_ok(epf_rebalancer_end_step(model->rebalancer, model->reports, model->stream));
}

void live_model_capture(live_model *model) {
    if (model->backend != EPF_BACKEND_CUDA)
        return;
    device_capture_begin(model->stream);
    live_model_enqueue(model);
    model->graph = device_capture_end(model->stream);
    device_sync(model->backend, model->stream);
}

void live_model_step(live_model *model) {
    if (model->graph)
        device_graph_launch(model->graph, model->stream);
    else
        live_model_enqueue(model);
    device_sync(model->backend, model->stream);
    require_ok(epf_group_check(model->group));
}

static void *fetch(const live_model *model, const void *from, size_t bytes) {
    void *copy = host_alloc(bytes);
    device_copy(model->backend, copy, from, bytes, model->stream);
    return copy;
}

static bool same_and_free(void *one, void *other, size_t bytes) {
    bool same = memcmp(one, other, bytes) == 0;
    free(one);
    free(other);
    return same;
}

bool live_model_same_output(const live_model *one, const live_model *other) {
    size_t bytes = one->output_bytes;
    return same_and_free(fetch(one, one->output, bytes), fetch(other, other->output, bytes), bytes);
}

bool live_model_holds(const live_model *model, int layer, int slot, int expert) {
    bool holds = true;
    for (int kind = 0; kind < LIVE_TENSORS && holds; kind++) {
        const epf_expert_tensor *tensor = tensor_of(model, layer, kind);
        char *wanted = host_alloc(tensor->bytes);
        write_expert(model, EPF_BACKEND_CPU, wanted, layer, kind, expert);
        holds = same_and_free(fetch(model, slot_of(tensor, slot), tensor->bytes), wanted,
                              tensor->bytes);
    }
    return holds;
}

double live_model_take_imbalance(live_model *model, const epf_bootstrap *bootstrap) {
    int layers = model->shape.balancer.layers, local = model->info.local_slots;
    size_t bytes = (size_t)layers * (size_t)local * sizeof(int32_t);
    int32_t *totals = fetch(model, model->totals, bytes);
    device_fill(model->backend, model->totals, 0, bytes, model->stream);
    double imbalance = 0;
    for (int layer = 0; layer < layers; layer++) {
        double mine = 0, all[EPF_MAX_RANKS], sum = 0, most = 0;
        for (int slot = 0; slot < local; slot++)
            mine += totals[layer * local + slot];
        require(bootstrap->allgather(bootstrap->context, &mine, all, sizeof mine) == 0,
                "the ranks failed to meet");
        for (int rank = 0; rank < model->ranks; rank++) {
            sum += all[rank];
            most = all[rank] > most ? all[rank] : most;
        }
        imbalance += most * model->ranks / sum / layers;
    }
    free(totals);
    return imbalance;
}
