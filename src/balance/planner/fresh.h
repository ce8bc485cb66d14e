// Planning from scratch.
#ifndef EPF_BALANCE_PLANNER_FRESH_H
#define EPF_BALANCE_PLANNER_FRESH_H

#include "balance/planner/placement.h"

// No placement of the domain's experts has a lighter heaviest rank.
double epf_fresh_bound(epf_placement *plan, const epf_domain *domain);

// Fills every slot under the constraint in force.
void epf_fresh_plan(epf_placement *plan);

// Exchanges the whole contents of like ranks, so that more replicas stay where they were.
void epf_fresh_align(epf_placement *plan);

#endif
