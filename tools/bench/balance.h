// What the files of `epflow-bench balance` share.
#ifndef EPF_BENCH_BALANCE_H
#define EPF_BENCH_BALANCE_H

#include "balance/solve/solve.h"
#include "bench/bench.h"
#include "reference/exchange.h"
#include "reference/step_balance.h"

#include <epflow/balancer.h>
#include <epflow/experts.h>

// A layer's first steps keep their ids, so that whole calls can be timed on them.
#define KEPT_STEPS 4
// Ranks that wait for each other on one GPU need a hardware queue each.
#define MOST_TIMED_RANKS 32

typedef struct balance_options {
    int backend, regime, objective, format;
    int64_t ranks, slots, tokens, topk, steps, every;
    int64_t weight_rows, spare_slots, copy_cost, max_rounds;
    int64_t timed_steps, hidden, intermediate, link_rate;
    const char *loads, *planned_from;
} balance_options;

// One layer's plan and random steps.
typedef struct balance_layer {
    int experts, slots, ranks, steps;
    const int32_t *plan;    // [P]
    const double *expected; // [E]: the rows of a step, under the loads that were planned for
    epf_replica_table table;
    int32_t *rows;   // [steps, E]
    int32_t *counts; // [steps, R, E], with a GPU
    int32_t **ids;   // [R], each [the kept steps, T, K]
    // [steps, P]: as the balancer routes them, and as the solver of the regime splits them.
    int32_t *round_robin_rows, *fixed_rows, *solved_rows;
} balance_layer;

static inline bool is_decode(const balance_options *options) {
    return options->regime == EPF_LOW_LATENCY;
}

// ---- balance.c ----

// A result's field is the mean of the values given under its name, or the largest of them.
void balance_mean(const char *name, double value);
void balance_most(const char *name, int64_t value);

int64_t tokens_of_rank(const balance_options *options, int rank);
// Without a plan yet.
epf_balancer *create_balancer(const balance_options *options, epf_backend backend, int experts,
                              int rank);
void switch_to_layer(epf_balancer *balancer, const balance_layer *layer, epf_stream stream);

// ---- balance_rules.c ----

// These add a layer's steps to the figures, after checking each answer, and fill `solved_rows`.
void balance_decode(const balance_options *options, const balance_layer *layer);
void balance_prefill(const balance_options *options, const balance_layer *layer);

// ---- balance_search.c ----

// The least mean of the busiest rank's active experts that a search finds for a fixed choice of
// replicas, knowing the layer's steps. It starts from the slots that have rows in `fixed`.
double search_fixed_choice(const balance_layer *layer, const int32_t *fixed);

// ---- balance_gpu.c ----

// Microseconds of one rank's epf_balancer_route. Zeros where they are not measured.
typedef struct route_times {
    double round_robin, fixed, solved;
} route_times;

// Ends the program unless the kernels give the layer's `solved_rows` and `fixed_rows`.
route_times balance_on_gpu(const balance_options *options, const balance_layer *layer);
void balance_gpu_finish(void);

// ---- balance_layer.c ----

// Adds the time of the slowest rank's whole layer in a step, and `route_us`, to the figure `name`.
void time_slowest_rank(const balance_options *options, const char *name, const reference_step *step,
                       const reference_answer *answer, double route_us);
void balance_layer_finish(void);

#endif
