// One rank of a stand-in MoE model, with or without live rebalancing, for the tests and the
// benchmark. It ends the program when the library fails it.
//
// An expert's result is a row that depends on the layer and the expert. Each slot keeps a padded
// block of such rows among its weights, and combine reads them where they lie. So a step's output
// is right only if every slot that it used held the right expert, and no kernel of ours is needed.
#ifndef EPF_SUPPORT_LIVE_MODEL_H
#define EPF_SUPPORT_LIVE_MODEL_H

#include "support/device.h"

#include <epflow/epflow.h>

// The results, a few odd bytes like scales, and bulk.
#define LIVE_TENSORS 3

typedef struct live_shape {
    epf_balancer_config balancer;
    epf_rebalancer_config rebalancer; // its `balancer` is filled in
    bool balanced;                    // otherwise expert e stays in slot e
    bool host_copy;
    bool even_load; // all experts are equally likely
    epf_regime regime;
    int32_t tokens, topk, hidden, sms;
    size_t expert_bytes; // bulk makes up for what the other tensors leave
    // Optional: that of another model of this rank, which must outlive this one. On a shared GPU,
    // two ranks' streams must not fall on one hardware queue, so there had better be few.
    epf_stream stream;
} live_shape;

typedef struct live_model {
    live_shape shape;
    int32_t rank, ranks;
    epf_backend backend;
    epf_stream stream;
    epf_group *group;
    epf_rebalancer *rebalancer;
    epf_rebalancer_info info; // when not balanced, only its slots
    epf_expert_tensor *tensors;
    int32_t tensor_count;
    epf_handle handle;
    // In the back end's memory.
    int32_t *ids, *slots; // [layers, T, K] and [T, K]
    float *weights;       // [layers, T, K]
    void *input, *rows;
    void *output; // [layers, T, hidden] of bf16
    size_t output_bytes;
    int32_t *reports; // [ranks, info.report_count]
    int32_t *totals;  // [layers, local slots]
    device_graph *graph;
} live_model;

// Collective. The rebalancer is not yet started.
live_model *live_model_create(const live_shape *shape, const epf_bootstrap *bootstrap);
// On a shared GPU, no rank's step may be running.
void live_model_destroy(live_model *model);

// Gives the next steps random choices, which crowd around experts that depend on `phase`.
void live_model_feed(live_model *model, uint64_t seed, int phase);

// Puts a step on the stream.
void live_model_enqueue(live_model *model);
// On CUDA, makes later steps replay a graph. On a shared GPU, no rank's step may be running.
void live_model_capture(live_model *model);
// Makes a step, and waits for it.
void live_model_step(live_model *model);

bool live_model_same_output(const live_model *one, const live_model *other);

// Whether all bytes of a local slot are the expert's.
bool live_model_holds(const live_model *model, int layer, int slot, int expert);

// The mean over layers of the heaviest rank's rows over the mean rank's, since the last such call.
// Collective.
double live_model_take_imbalance(live_model *model, const epf_bootstrap *bootstrap);

#endif
