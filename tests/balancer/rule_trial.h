// A step of all ranks under one of the rules, made from a seed, and the slots that it must give.
#ifndef EPF_TESTS_BALANCER_RULE_TRIAL_H
#define EPF_TESTS_BALANCER_RULE_TRIAL_H

#include "balancer/rig.h"

#define MOST_TRIAL_RANKS 256

typedef struct rule_step {
    epf_balancer_config config; // with its defaults, and the plan of one layer
    const bool *masked;         // [R], or NULL
    int topk;
    // By rank. The arrays are [tokens, topk].
    int32_t tokens[MOST_TRIAL_RANKS], real_tokens[MOST_TRIAL_RANKS];
    int64_t *ids[MOST_TRIAL_RANKS], *slots[MOST_TRIAL_RANKS];
    int32_t *counts; // [R, E]: the real tokens that chose each expert
} rule_step;

// With a random plan, to be freed, and the back end under test.
epf_balancer_config rule_config(int experts, int slots, int ranks, uint64_t *seed);

// Skewed ids, with repeats, padding, and some that are no expert's. Masked ranks have no tokens.
rule_step rule_step_draw(const epf_balancer_config *config, const bool *masked, int most_tokens,
                         uint64_t *seed);
// Fills `slots` from the host's solvers. The fixed rule must have been told of no step size, and
// the step be too small to use all replicas.
void rule_step_solve(const rule_step *step, epf_replica_rule rule);
void rule_step_free(const rule_step *step);

// One rank's arrays on the back end, with a random dtype and strides, and guards.
typedef struct rule_arrays {
    epf_balancer_route_args args;
    size_t elements; // of each of the two
    epf_stream stream;
} rule_arrays;

rule_arrays rule_arrays_create(const rule_step *step, int rank, epf_stream stream, uint64_t seed);
// Checks the slots and all around them. If not `exact`, a slot need only hold the right expert.
void rule_arrays_check(const rule_arrays *arrays, const rule_step *step, int rank, bool exact);
// Puts the ids back, and wipes the slots.
void rule_arrays_load(const rule_arrays *arrays, const rule_step *step, int rank);
void rule_arrays_free(const rule_arrays *arrays);

// The balancer's counts are `times` the rank's choices.
void check_load(epf_balancer *balancer, const rule_step *step, int rank, int times,
                epf_stream stream);

#endif
