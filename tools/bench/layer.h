// The parts of `epflow-bench layer`. All ranks live in this process, and on CUDA share GPU 0.
#ifndef EPF_BENCH_LAYER_H
#define EPF_BENCH_LAYER_H

#include "bench/bench.h"
#include "bench/gate_arrays.h"
#include "bench/replay.h"

#include <epflow/layer.h>

#define MOST_SETS 64

typedef struct layer_options {
    epf_backend backend;
    epf_weight_format format;
    epf_regime regime;
    epf_reduction reduction;
    int64_t ranks, hidden, intermediate, experts, topk;
    int64_t sms; // of a rank; 0: all
    int64_t sets, milliseconds, timeout_seconds;
    bool mma, fp8_combine;
    bool replay; // as in replay.h; otherwise all ranks run at the same time
    bool link;   // as in link.h
} layer_options;

typedef struct layer_rank {
    epf_experts sets[MOST_SETS]; // equal copies, used in turn so that no cache holds them

    // The rest is for one number of tokens.
    epf_group *group;
    gate_arrays gating;
    epf_gate_args gate;
    epf_layer_args layer;
    void *host_input;
    // epf_feed_forward alone, and the dispatch that gives it its rows.
    epf_handle handle;
    epf_routing routing;
    epf_receipt receipt;
    epf_dispatch_args dispatch;
    epf_feed_forward_args alone;
} layer_rank;

typedef struct layer_model {
    layer_options options;
    epf_experts distinct; // on the host; expert e has the weights of e % distinct.count
    layer_rank *rank;
    int64_t tokens;
    step_replay replay;
    char *outputs_of_parts; // in a replay, on the host: [ranks, tokens, hidden]
} layer_model;

static inline int timed_ranks(const layer_options *options) {
    return options->replay ? 1 : (int)options->ranks;
}

// Of one rank's input, or output.
static inline size_t batch_bytes(const layer_model *model) {
    return model->tokens * model->options.hidden * sizeof(uint16_t);
}

typedef enum layer_work {
    WHOLE_LAYER,
    EXPERTS_ALONE,
    REWIND_ALONE
} layer_work;

// ---- layer_model.c ----

// Makes the weights, and fills in the default number of sets.
void model_create(const layer_options *options, layer_model *model);
void model_destroy(const layer_model *model);

// Makes the groups, inputs and workspaces for `tokens` on each rank, and runs the layer once.
void batch_create(layer_model *model, int64_t tokens);
void batch_destroy(const layer_model *model);
// Waits for all streams, and ends the program if a group has met an error.
void batch_finish(const layer_model *model);

// Microseconds of one call, made by the timed ranks at the same time. `floor_us` hints at its size.
// After WHOLE_LAYER, every rank's output comes from the timed calls.
double time_layer_work(const layer_model *model, layer_work work, double floor_us);

// ---- layer_replay.c ----

// On new groups: makes the step that rank 0 will repeat, and has it repeat that once.
void layer_replay_create(layer_model *model);
// Before the groups are destroyed.
void layer_replay_destroy(const layer_model *model);

// ---- layer_check.c ----

// Ends the program unless all ids and weights, and the outputs of a sample of tokens, are the
// references'. Returns the largest relative error of those outputs. In a replay, every token's
// output must also agree with that of the layer's parts.
double check_layer(const layer_model *model);

#endif
