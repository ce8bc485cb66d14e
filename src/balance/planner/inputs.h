// What planning and measuring both take: its rules, and how slots map to ranks.
#ifndef EPF_BALANCE_PLANNER_INPUTS_H
#define EPF_BALANCE_PLANNER_INPUTS_H

#include "core/common.h"

#include <epflow/planner.h>

typedef struct epf_plan_shape {
    int32_t layers, experts, slots, ranks;
    const bool *dead_ranks;
} epf_plan_shape;

// `rank` may be the number of ranks, which gives the number of slots.
EPF_INLINE int32_t epf_plan_first_slot(const epf_plan_shape *shape, int32_t rank) {
    return epf_run_start(shape->slots, shape->ranks, rank);
}

EPF_INLINE int32_t epf_plan_rank_slots(const epf_plan_shape *shape, int32_t rank) {
    return epf_plan_first_slot(shape, rank + 1) - epf_plan_first_slot(shape, rank);
}

EPF_INLINE bool epf_plan_rank_lives(const epf_plan_shape *shape, int32_t rank) {
    return !shape->dead_ranks || !shape->dead_ranks[rank];
}

int32_t epf_plan_live_ranks(const epf_plan_shape *shape);
int32_t epf_plan_live_slots(const epf_plan_shape *shape);

epf_status epf_plan_check_inputs(const epf_plan_shape *shape, const double *loads);
epf_status epf_plan_check_ids(const epf_plan_shape *shape, const int32_t *plan, const char *name);

// Scales one layer's loads so that the mean live rank carries 1, or leaves them all zero.
void epf_plan_scale_loads(const epf_plan_shape *shape, const double *loads, double *scaled);

// ---- decode.c ----

typedef struct epf_plan_objective {
    int32_t decode_rows, weight_rows; // no decode_rows: the loads themselves
} epf_plan_objective;

epf_status epf_plan_read_objective(int32_t decode_rows, int32_t weight_rows,
                                   epf_plan_objective *objective);

// Gives what is to be levelled in a layer: `loads`, or `times` [experts], which it then fills.
const double *epf_plan_weigh_loads(const epf_plan_shape *shape, epf_plan_objective objective,
                                   const double *loads, double *times);

#endif
