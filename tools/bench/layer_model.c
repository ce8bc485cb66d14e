// The ranks' weights, groups and calls. Nothing is allocated or freed while a call is under way,
// since on CUDA either may wait for the device, where one rank would be waiting for another.
#include "bench/layer.h"

#include "bench/laps.h"
#include "bench/link.h"
#include "core/fp8.h"
#include "exchange/api.h"
#include "reference/exchange.h"
#include "support/device.h"
#include "support/experts.h"
#include "support/parallel.h"

#include <math.h>
#include <stdlib.h>

// Few enough to make quickly, and a prime, so that a wrong expert is seldom an equal one.
#define DISTINCT_EXPERTS 7
#define GPU_BYTES_OF_16_SETS 12e9
#define CPU_BYTES_OF_SETS 1e9
#define LEAST_MAX_TOKENS 128
#define WINDOW_BYTES ((size_t)64 << 20)
// A lap is at least this long, so that starting a graph is lost in it.
#define LAP_US 2000
#define MOST_LAP_CALLS 64
#define SCALE_COLUMN_ALIGNMENT 4

static int default_sets(const layer_model *model) {
    const layer_options *options = &model->options;
    int timed_experts = epf_run_start(options->experts, options->ranks, timed_ranks(options));
    double bytes = (double)expert_bytes(&model->distinct) * timed_experts;
    if (options->backend == EPF_BACKEND_CUDA)
        return 16 * bytes <= GPU_BYTES_OF_16_SETS ? 16 : 4;
    return (int)fmin(ceil(CPU_BYTES_OF_SETS / bytes), 16);
}

static int64_t sets_of(const layer_model *model, int r) {
    return r < timed_ranks(&model->options) ? model->options.sets : 1;
}

void model_create(const layer_options *options, layer_model *model) {
    epf_backend backend = options->backend;
    epf_experts shape = {.size = sizeof shape,
                         .backend = backend,
                         .count = epf_min(options->experts, DISTINCT_EXPERTS),
                         .hidden = options->hidden,
                         .intermediate = options->intermediate,
                         .dtype = EPF_BFLOAT16,
                         .format = options->format};
    bool gpt_oss = options->format == EPF_WEIGHTS_MXFP4;
    if (gpt_oss) {
        shape.alpha = 1.702f;
        shape.limit = 7;
        shape.up_offset = 1;
        shape.interleaved = 1;
    }
    size_t unused; // the call refuses sizes that the format cannot have
    bench_require(epf_feed_forward_bytes(&shape, 0, &unused));
    *model = (layer_model){.options = *options,
                           .distinct = random_experts(shape, gpt_oss, 1),
                           .rank = reference_alloc(options->ranks, sizeof(layer_rank))};
    if (options->sets == 0)
        model->options.sets = default_sets(model);

    for (int r = 0; r < options->ranks; r++)
        lasting_stream(backend, r);
    epf_stream stream = lasting_stream(backend, 0);
    epf_experts distinct = copy_experts(&model->distinct, NULL, shape.count, backend, stream);
    int32_t ids[EPF_MAX_EXPERTS];
    for (int expert = 0; expert < options->experts; expert++)
        ids[expert] = expert % shape.count;
    for (int r = 0; r < options->ranks; r++) {
        int first = epf_run_start(options->experts, options->ranks, r);
        int count = epf_run_start(options->experts, options->ranks, r + 1) - first;
        epf_experts *sets = model->rank[r].sets;
        sets[0] = copy_experts(&distinct, ids + first, count, backend, stream);
        for (int set = 1; set < sets_of(model, r); set++)
            sets[set] = copy_experts(&sets[0], NULL, count, backend, stream);
    }
    free_experts(&distinct);
}

void model_destroy(const layer_model *model) {
    for (int r = 0; r < model->options.ranks; r++)
        for (int set = 0; set < sets_of(model, r); set++)
            free_experts(&model->rank[r].sets[set]);
    free_experts(&model->distinct);
    free(model->rank);
}

static int64_t capacity_of(const layer_model *model, int r) {
    const layer_options *options = &model->options;
    return options->ranks * model->tokens * epf_min(options->topk, model->rank[r].sets->count);
}

// In high throughput the arena holds the workspace, so that peers write rows straight into it. Its
// size is known only once there is a group; this is more. The first rank has the most experts.
static size_t arena_bytes(const layer_model *model) {
    const layer_options *options = &model->options;
    int64_t rows = capacity_of(model, 0), choices = (rows + model->tokens) * options->topk;
    size_t experts = 0;
    bench_require(epf_feed_forward_bytes(model->rank->sets, rows, &experts));
    int64_t row_bytes = options->hidden * (options->format == EPF_WEIGHTS_FP8_BLOCK ? 25 : 16) / 8;
    return experts + (size_t)(rows * row_bytes + choices * 128) + ((size_t)1 << 20);
}

static void create_group(void *context, int r) {
    const layer_model *model = context;
    const layer_options *options = &model->options;
    bool low_latency = options->regime == EPF_LOW_LATENCY;
    epf_group_config config = {.size = sizeof config,
                               .backend = options->backend,
                               .experts = options->experts,
                               .max_topk = options->topk,
                               .dtype = EPF_BFLOAT16,
                               .hidden = options->hidden,
                               .max_tokens =
                                   low_latency ? epf_max(model->tokens, LEAST_MAX_TOKENS) : 0,
                               .window_bytes = low_latency ? 0 : WINDOW_BYTES,
                               .arena_bytes = low_latency ? 0 : arena_bytes(model),
                               .sms = options->sms,
                               .invariant = options->reduction == EPF_REDUCE_INVARIANT,
                               .timeout_seconds = options->timeout_seconds};
    model->rank[r].group = create_local_group(&config, r, options->ranks, options->link);
}

static void allocate_layer(const layer_model *model, int r) {
    const layer_options *options = &model->options;
    layer_rank *rank = &model->rank[r];
    epf_backend backend = options->backend;
    epf_stream stream = lasting_stream(backend, r);
    size_t bytes = batch_bytes(model);
    const gate_model rule = {.name = "softmax",
                             .rule = {.size = sizeof rule.rule,
                                      .backend = backend,
                                      .experts = options->experts,
                                      .tokens = model->tokens,
                                      .topk = options->topk,
                                      .renormalize = true}};
    gate_arrays_create(&rule, (uint64_t)r + 1, stream, &rank->gating);
    rank->gate = gate_arrays_call(&rank->gating);
    rank->host_input = device_alloc(EPF_BACKEND_CPU, bytes);
    random_rows(rank->host_input, EPF_BFLOAT16, model->tokens, options->hidden, ~(uint64_t)r);
    void *input = device_alloc(backend, bytes);
    device_copy(backend, input, rank->host_input, bytes, stream);

    epf_layer_args *layer = &rank->layer;
    *layer = (epf_layer_args){.size = sizeof *layer,
                              .experts = rank->sets,
                              .tokens = model->tokens,
                              .input = input,
                              .output = device_alloc(backend, bytes),
                              .gate = &rank->gate,
                              .regime = options->regime,
                              .reduction = options->reduction,
                              .max_tokens = model->tokens,
                              .combine_flags = options->fp8_combine ? EPF_COMBINE_FP8 : 0};
    bench_require(epf_layer_bytes(rank->group, layer, &layer->workspace_bytes));
    if (options->regime == EPF_LOW_LATENCY)
        layer->workspace = device_alloc(backend, layer->workspace_bytes);
    else
        bench_require(epf_group_alloc(rank->group, layer->workspace_bytes, &layer->workspace));
}

static void allocate_experts_alone(const layer_model *model, int r) {
    const layer_options *options = &model->options;
    layer_rank *rank = &model->rank[r];
    epf_backend backend = options->backend;
    int64_t rows = capacity_of(model, r), column = epf_round_up(rows, SCALE_COLUMN_ALIGNMENT);
    size_t bytes = rows * options->hidden * sizeof(uint16_t);
    // It pairs with epf_layer, which in layer 0 uses its `tag` as it is.
    rank->handle = (epf_handle){.size = sizeof rank->handle,
                                .layout = EPF_LAYOUT_PACKED,
                                .tokens = model->tokens,
                                .capacity = rows};
    bench_require(epf_handle_init(rank->group, &rank->handle));
    rank->handle.memory = device_alloc(backend, rank->handle.memory_bytes);
    epf_feed_forward_args *args = &rank->alone;
    *args = (epf_feed_forward_args){
        .size = sizeof *args,
        .rows = rows,
        .expert_offsets = device_alloc(backend, (rank->sets->count + 1) * sizeof(int32_t)),
        .input = device_alloc(backend, bytes),
        .output = device_alloc(backend, bytes),
        .sms = options->sms};
    if (options->format == EPF_WEIGHTS_FP8_BLOCK) {
        args->input_scales =
            device_alloc(backend, column * options->hidden / EPF_FP8_BLOCK * sizeof(float));
        args->input_scales_row_stride = 1;
        args->input_scales_column_stride = column;
    }
    bench_require(epf_feed_forward_bytes(rank->sets, rows, &args->workspace_bytes));
    args->workspace = device_alloc(backend, args->workspace_bytes);
}

// The dispatch follows the choices in the gate's arrays, where the layer leaves them too.
static void describe_dispatch(const layer_model *model, layer_rank *rank) {
    const epf_feed_forward_args *alone = &rank->alone;
    rank->routing = (epf_routing){.size = sizeof rank->routing,
                                  .ids = rank->gate.ids,
                                  .ids_dtype = rank->gate.ids_dtype,
                                  .weights = rank->gate.weights};
    rank->receipt = (epf_receipt){.size = sizeof rank->receipt,
                                  .expert_offsets = (int32_t *)alone->expert_offsets};
    rank->dispatch = (epf_dispatch_args){
        .size = sizeof rank->dispatch,
        .routing = &rank->routing,
        .receipt = &rank->receipt,
        .dtype = EPF_BFLOAT16,
        .quantization = alone->input_scales ? EPF_QUANTIZE_FP8 : EPF_QUANTIZE_NONE,
        .hidden = model->options.hidden,
        .input = rank->layer.input,
        .output = (void *)alone->input,
        .output_scales = (void *)alone->input_scales,
        .output_scales_row_stride = alone->input_scales_row_stride,
        .output_scales_column_stride = alone->input_scales_column_stride};
}

void batch_finish(const layer_model *model) {
    epf_backend backend = model->options.backend;
    for (int r = 0; r < model->options.ranks; r++)
        device_sync(backend, lasting_stream(backend, r));
    for (int r = 0; r < model->options.ranks; r++)
        if (epf_group_check(model->rank[r].group) != EPF_OK)
            bench_fail("the layer failed on rank %d: %s", r, epf_last_error());
}

static void make_first_calls(void *context, int r) {
    const layer_model *model = context;
    const layer_rank *rank = &model->rank[r];
    epf_stream stream = lasting_stream(model->options.backend, r);
    bench_require(epf_layer(rank->group, &rank->layer, stream));
    bench_require(epf_dispatch(rank->group, &rank->handle, &rank->dispatch, stream));
}

void batch_create(layer_model *model, int64_t tokens) {
    model->tokens = tokens;
    run_threads(model->options.ranks, create_group, model);
    for (int r = 0; r < model->options.ranks; r++) {
        allocate_layer(model, r);
        allocate_experts_alone(model, r);
        describe_dispatch(model, &model->rank[r]);
    }
    if (model->options.replay) {
        layer_replay_create(model);
        return;
    }
    run_threads(model->options.ranks, make_first_calls, model);
    batch_finish(model);
}

void batch_destroy(const layer_model *model) {
    bool in_arena = model->options.regime == EPF_HIGH_THROUGHPUT;
    if (model->options.replay)
        layer_replay_destroy(model);
    for (const layer_rank *rank = model->rank; rank < model->rank + model->options.ranks; rank++) {
        const void *arrays[] = {rank->layer.input,
                                rank->layer.output,
                                in_arena ? NULL : rank->layer.workspace,
                                rank->handle.memory,
                                rank->alone.expert_offsets,
                                rank->alone.input,
                                rank->alone.input_scales,
                                rank->alone.output,
                                rank->alone.workspace};
        epf_group_destroy(rank->group);
        for (size_t at = 0; at < EPF_COUNT_OF(arrays); at++)
            device_free(model->options.backend, (void *)arrays[at]);
        gate_arrays_destroy(&rank->gating);
        free(rank->host_input);
    }
}

typedef struct lap_plan {
    const layer_model *model;
    layer_work work;
    int calls;
} lap_plan;

static void run_lap(const void *context, int r) {
    const lap_plan *plan = context;
    const layer_options *options = &plan->model->options;
    const layer_rank *rank = &plan->model->rank[r];
    epf_stream stream = lasting_stream(options->backend, r);
    epf_layer_args layer = rank->layer;
    for (int call = 0; call < plan->calls; call++) {
        layer.experts = &rank->sets[call % options->sets];
        if (options->replay && plan->work != EXPERTS_ALONE)
            replay_rewind(&plan->model->replay);
        if (plan->work == WHOLE_LAYER)
            bench_require(epf_layer(rank->group, &layer, stream));
        if (plan->work == EXPERTS_ALONE)
            bench_require(epf_feed_forward(layer.experts, &rank->alone, stream));
    }
}

static void finish_lap(const void *context) {
    batch_finish(((const lap_plan *)context)->model);
}

double time_layer_work(const layer_model *model, layer_work work, double floor_us) {
    const layer_options *options = &model->options;
    int calls = (int)fmin(ceil(LAP_US / floor_us), MOST_LAP_CALLS);
    lap_plan plan = {model, work, epf_round_up(calls, options->sets)};
    lap_timer timer = {options->backend, timed_ranks(options), run_lap, finish_lap, &plan};
    bool as_graphs = options->backend == EPF_BACKEND_CUDA;
    // So that a check after the timing sees the timed calls' output.
    for (int r = 0; work == WHOLE_LAYER && r < options->ranks; r++)
        device_fill(options->backend, model->rank[r].layer.output, 0xff, batch_bytes(model),
                    lasting_stream(options->backend, r));
    bool peers_follow = options->replay && work == WHOLE_LAYER;
    if (peers_follow)
        replay_wipe_peers(&model->replay);
    double lap_us = budgeted_lap_us(&timer, as_graphs, options->milliseconds * 1e3);
    if (peers_follow)
        replay_peers(&model->replay);
    return lap_us / plan.calls;
}
