// From one layer's plan in force to a wanted one, in rounds that fit the staging slots. Pure and
// deterministic, so that all ranks find the same moves.
//
// A *target* is a plan as the planner sees it, [serving]. A *placement* includes the staging slots,
// [slots], and holds EPF_NO_EXPERT where a slot is free.
#ifndef EPF_BALANCE_MIGRATE_ROUNDS_H
#define EPF_BALANCE_MIGRATE_ROUNDS_H

#include "core/common.h"

#include <epflow/rebalancer.h>

typedef struct epf_slot_layout {
    int32_t experts, ranks, nodes;
    int32_t serving, staging, slots; // slots = serving + ranks * staging
    const bool *dead;                // [ranks]
} epf_slot_layout;

// Both are also right for `rank` equal to the number of ranks.
static inline int epf_first_serving(const epf_slot_layout *layout, int rank) {
    return epf_run_start(layout->serving, layout->ranks, rank);
}

static inline int epf_first_slot(const epf_slot_layout *layout, int rank) {
    return epf_first_serving(layout, rank) + rank * layout->staging;
}

// Each rank's staging slots come last.
void epf_add_staging_slots(const epf_slot_layout *layout, const int32_t *target,
                           int32_t *placement);

// Gives what the live ranks hold, as far as it fits. True if it fits exactly, which it may not
// after a dropped round or a death.
bool epf_remove_staging_slots(const epf_slot_layout *layout, const int32_t *placement,
                              int32_t *target);

// Writes the placement after one more round, and its moves: at most `slots`. Every expert must have
// a live slot in `target`. Gives the number of moves; `next` may differ from `placement` without
// any, and equals it only when the target is reached.
int epf_next_round(const epf_slot_layout *layout, int layer, const int32_t *placement,
                   const int32_t *target, int32_t *next, epf_move *moves);

// Writes a move from each further replica to its expert's first, in the order of slots, and gives
// their number.
int epf_moves_to_first_replicas(const epf_slot_layout *layout, int layer, const int32_t *placement,
                                epf_move *moves);

#endif
