// What a plan is worth in decode, from random steps. `epflow plan`'s report shows it.
#ifndef EPF_BALANCE_PLANNER_SIMULATE_H
#define EPF_BALANCE_PLANNER_SIMULATE_H

#include <epflow/planner.h>

// The busiest rank's time over the mean time that the ranks would have without replicas.
typedef struct epf_decode_balance {
    double shared, round_robin;
} epf_decode_balance;

// Draws steps of `decode_rows` independent choices, from a fixed seed. `results` is [layers]; the
// outputs of `args` are left alone.
epf_status epf_simulate_decode(const epf_plan_measure_args *args, epf_decode_balance *results);

#endif
