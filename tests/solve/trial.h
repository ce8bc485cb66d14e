// One problem for the solvers of a step, with guard words around every array that they write.
#ifndef EPF_TESTS_SOLVE_TRIAL_H
#define EPF_TESTS_SOLVE_TRIAL_H

#include "balance/solve/solve.h"
#include "check.h"
#include "reference/step_balance.h"

#define UNTIL_DONE 100000 // rounds

typedef struct trial {
    reference_step step;
    epf_replica_table table;
    int32_t *table_memory;
    epf_solve_args args;
    epf_copy_args copies;
    reference_answer answer;
} trial;

// `step`'s arrays stay the caller's, who may change its rows between solves.
void trial_open(trial *run, reference_step step, int spare_slots);
void trial_close(trial *run);

// Each solves twice on differently soiled memory, and fails the test unless the answers are equal
// and valid. They give the busiest rank's time.
int64_t trial_decode(trial *run, int max_rounds, int weight_rows, const int32_t *start);
int64_t trial_shared(trial *run, int weight_rows, const int32_t *start);
int64_t trial_split(trial *run, int max_rounds);
int64_t trial_copies(trial *run, int max_rounds, int copy_cost);

// The same for the fixed choice, in which each expert with a live replica must have some share.
// Gives the most slots with a share on a rank.
int64_t trial_fixed(trial *run, int weight_rows, int step_rows);

int trial_copies_made(const trial *run);

#endif
