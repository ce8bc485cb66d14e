// Assigning expert groups to nodes. Every node takes the same number of groups, and an assignment
// is as good as the mean load of the ranks of its busiest node.
#ifndef EPF_BALANCE_PLANNER_GROUPS_H
#define EPF_BALANCE_PLANNER_GROUPS_H

#include "balance/planner/placement.h"

// Writes the best assignment that it finds, and returns a lower bound for all assignments.
double epf_groups_place(epf_placement *plan, int32_t *node_of);

// The assignment closest to the previous plan.
void epf_groups_from_previous(epf_placement *plan, int32_t *node_of);

// Makes up to `swaps` exchanges of two groups that relieve the busiest node. False if none does.
bool epf_groups_improve(epf_placement *plan, int32_t *node_of, int32_t swaps);

// A node's heaviest replica can outweigh its mean rank, when its hot experts compete for few spare
// slots. Then this exchanges groups to lower the nodes' bounds. False if it changed nothing.
bool epf_groups_separate_hot_experts(epf_placement *plan, int32_t *node_of);

// Exchanges the parts of like nodes in `node_of`, so that more groups keep their `old_node_of`.
void epf_groups_align(epf_placement *plan, int32_t *node_of, const int32_t *old_node_of);

#endif
