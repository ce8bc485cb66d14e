// Planning from the previous plan, with few moves.
#ifndef EPF_BALANCE_PLANNER_REPAIR_H
#define EPF_BALANCE_PLANNER_REPAIR_H

#include "balance/planner/placement.h"

// Constrains to `node_of`, loads the previous plan and makes the moves that are then forced:
// afterwards every expert is in its domain and nowhere else, and no slot is empty.
void epf_repair_begin(epf_placement *plan, const int32_t *node_of);

// Lightens the heaviest rank towards `bound` while `plan->moved` stays within `max_moved`.
void epf_repair_improve(epf_placement *plan, int32_t max_moved, double bound);

#endif
