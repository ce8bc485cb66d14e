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

// The replica with the most rows in `start`, which is [P] or NULL.
EPF_INLINE int epf_first_choice(const epf_replica_table *table, int expert, const int32_t *start) {
    int first = table->first[expert];
    int chosen = first + expert % epf_replicas_of(table, expert);
    for (int replica = first; start && replica < table->first[expert + 1]; replica++)
        if (start[table->slot[replica]] > start[table->slot[chosen]])
            chosen = replica;
    return chosen;
}

// Checks that no rank's time can overflow, with `extra_time` beside the rows, and clears the
// outputs.
epf_status epf_solve_begin(epf_solve_args *args, int64_t extra_time);
epf_status epf_begin_decode(epf_solve_args *args, int32_t weight_rows, const int32_t *start);

// epf_split_phases, compiled once for the CPU.
int32_t *epf_split_rows(epf_solve_args *args, int max_rounds);

#endif
