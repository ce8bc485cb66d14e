// The balancer, written plainly from its header: it keeps every step, and searches the plan for
// each choice.
#ifndef EPF_REFERENCE_BALANCER_H
#define EPF_REFERENCE_BALANCER_H

#include <epflow/balancer.h>

typedef struct reference_balancer {
    epf_balancer_config config;
    int32_t *plans;   // [layers, P]; a switch is a change to it
    int32_t *cursors; // [layers, E]
    int32_t *counts;  // [layers, E]
    int32_t *history; // [counted_steps, layers, E]
    int64_t counted_steps;
} reference_balancer;

// `config` has no field left to its default, apart from those whose default is 0.
reference_balancer reference_balancer_create(const epf_balancer_config *config);
void reference_balancer_destroy(reference_balancer *balancer);

// `ids` and `slots` are [tokens, topk]; `slots` may be NULL.
void reference_balancer_route(reference_balancer *balancer, int layer, int64_t tokens, int topk,
                              int64_t real_tokens, const int64_t *ids, int64_t *slots);
void reference_balancer_end_step(reference_balancer *balancer, bool counted,
                                 const int32_t *gathered);

// Of element `at` of [layers, E].
double reference_window_load(const reference_balancer *balancer, int at);
double reference_decayed_load(const reference_balancer *balancer, int at);

#endif
