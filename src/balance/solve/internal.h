// What the solvers share.
#ifndef EPF_BALANCE_SOLVE_INTERNAL_H
#define EPF_BALANCE_SOLVE_INTERNAL_H

#include "balance/solve/solve.h"

// The most arrays of [R] and of [E] that a solver takes from the workspace.
#define EPF_SOLVE_RANK_ARRAYS 8
#define EPF_SOLVE_EXPERT_ARRAYS 6

EPF_INLINE int32_t *epf_take_words(int32_t **workspace, int words) {
    int32_t *taken = *workspace;
    *workspace += words;
    return taken;
}

EPF_INLINE void epf_fill_words(int32_t *words, int count, int32_t value) {
    for (int at = 0; at < count; at++)
        words[at] = value;
}

EPF_INLINE int epf_replicas_of(const epf_replica_table *table, int expert) {
    return table->first[expert + 1] - table->first[expert];
}

// Checks that no rank's time can overflow, with `extra_time` beside the rows, and clears the
// outputs.
epf_status epf_solve_begin(epf_solve_args *args, int64_t extra_time);

// Decode's rounds with rows as the time, from `slot_rows` as they are and with each rank's rows in
// the workspace's first R words, until `args->rounds` is `max_rounds`. Tells whether any moved.
bool epf_level_pairs(epf_solve_args *args, int max_rounds);

// epf_solve_split on checked arguments. Gives each rank's rows, in the workspace's first R words.
int32_t *epf_split_rows(epf_solve_args *args, int max_rounds);

#endif
