// Planning from the previous plan, with few moves.
#ifndef EPF_BALANCE_PLANNER_REPAIR_H
#define EPF_BALANCE_PLANNER_REPAIR_H

#include "balance/planner/placement.h"

// Loads the previous plan and makes the moves that the constraint in force leaves no choice about:
// afterwards every expert is in its domain and nowhere else, and no slot is empty.
void epf_repair_begin(epf_placement *plan);

// Lightens the heaviest rank towards `bound` while `plan->moved` stays within `max_moved`.
void epf_repair_improve(epf_placement *plan, int32_t max_moved, double bound);

#endif
