// What the files of `epflow-bench balance` share.
#ifndef EPF_BENCH_BALANCE_H
#define EPF_BENCH_BALANCE_H

#include "balance/solve/solve.h"
#include "bench/bench.h"
#include "reference/exchange.h"
#include "reference/step_balance.h"

typedef struct balance_options {
    int backend, regime;
    int64_t ranks, slots, tokens, topk, steps, every;
    int64_t weight_rows, spare_slots, copy_cost, max_rounds;
    const char *loads, *planned_from;
} balance_options;

// One layer's plan and random steps.
typedef struct balance_layer {
    int experts, slots, ranks, steps;
    const int32_t *plan;         // [P]
    const double *planned_loads; // [E]
    epf_replica_table table;
    int32_t *rows;             // [steps, E]
    int32_t *round_robin_rows; // [steps, P]: as the balancer routes them
} balance_layer;

// These add a layer's steps to the figures, after checking each answer.
void balance_decode(const balance_options *options, const balance_layer *layer);
void balance_prefill(const balance_options *options, const balance_layer *layer);

// A result's field is the mean of the values given under its name, or the largest of them.
void balance_mean(const char *name, double value);
void balance_most(const char *name, int64_t value);

// The least mean of the busiest rank's active experts that a search finds for a fixed choice of
// replicas, knowing the layer's steps. It starts from the slots that have rows in `fixed`.
double search_fixed_choice(const balance_layer *layer, const int32_t *fixed);

#endif
