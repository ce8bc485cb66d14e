// One layer's placement while it is searched, with its loads and its distance from the previous
// plan kept up to date. Dead ranks and their slots are left out and the rest renumbered. Loads are
// scaled so that the mean rank carries 1, which makes the heaviest rank's load the balance.
#ifndef EPF_BALANCE_PLANNER_PLACEMENT_H
#define EPF_BALANCE_PLANNER_PLACEMENT_H

#include "balance/planner/heap.h"
#include "balance/planner/inputs.h"

#define EPF_NO_SLOT (-1)

// Ranks, and the experts that must stay on them: a node, or without groups all of them.
typedef struct epf_domain {
    int32_t first_rank, end_rank;
    int32_t first_slot, end_slot;
    int32_t *experts;
    int32_t expert_count;
} epf_domain;

// How many replicas of one expert one rank has, and had in the previous plan.
typedef struct epf_replica_count {
    uint16_t now, before;
} epf_replica_count;

typedef struct epf_placement {
    int32_t experts, ranks, slots;
    int32_t *first_slot;  // [ranks + 1]
    int32_t *slot_rank;   // [slots]
    int32_t *caller_slot; // [slots]

    // The nodes with a live rank; `node_count` is 0 if groups cannot be kept on them.
    int32_t groups, node_count;
    epf_domain *nodes;
    epf_domain whole;
    // The constraint in force: `nodes` or `whole`.
    const epf_domain *domains;
    int32_t domain_count;
    int32_t *expert_domain; // [experts]
    int32_t *rank_domain;   // [ranks]

    double *load;      // [experts]
    int32_t *previous; // [slots]

    int32_t *slot_expert;              // [slots]
    double *slot_load;                 // [slots]
    double *rank_load;                 // [ranks]
    int32_t *replicas;                 // [experts]
    int32_t *first_replica;            // [experts]: the head of a list of the expert's slots
    int32_t *next_replica;             // [slots]
    epf_replica_count *replica_counts; // [ranks, experts]
    int32_t *new_replicas;             // [ranks]: replicas that the rank did not have before
    int32_t moved;                     // their sum

    // Room for the searches. Nothing in it outlives the function that wrote it.
    struct {
        int32_t *counts;           // [experts]
        double *new_loads;         // [experts]
        double *new_reliefs;       // [experts]
        double *spare_reliefs;     // [experts]
        epf_heap_item *by_expert;  // [experts]
        epf_heap_item *by_rank[2]; // [ranks]
        int32_t *filled;           // [ranks]
        int32_t *slot_map;         // [slots]
        int32_t *spare_slots;      // [slots]
        double *group_load;        // [groups]
        double *node_load;         // [nodes]
        int32_t *group_lists[2];   // [groups]
        int32_t *node_groups;      // [nodes]
        int32_t *histogram;        // [groups, nodes]
    } scratch;

    // The caller's own: the best placement so far, and two choices of a node for each group.
    int32_t *chosen;                 // [slots]
    int32_t *best_node_of, *node_of; // [groups]
    void *memory;
} epf_placement;

epf_status epf_placement_create(epf_placement *plan, const epf_plan_shape *shape, int32_t groups,
                                int32_t nodes);
void epf_placement_destroy(epf_placement *plan);

// Starts a layer with every slot empty. `previous` has the caller's slots, and may be NULL.
void epf_placement_begin(epf_placement *plan, const epf_plan_shape *shape, const double *loads,
                         const int32_t *previous);

// Ties each group to the node `node_of[group]`, or with NULL frees all experts. Moves no replica.
void epf_placement_constrain(epf_placement *plan, const int32_t *node_of);

// Replaces the whole placement; NULL empties it.
void epf_placement_assign(epf_placement *plan, const int32_t *slot_map);

// `expert` may be EPF_NO_EXPERT.
void epf_placement_set(epf_placement *plan, int32_t slot, int32_t expert);
void epf_placement_swap(epf_placement *plan, int32_t slot, int32_t other);

// Copy a domain's part of the placement, at its own offset in `slot_map`, out and back.
void epf_placement_save(const epf_placement *plan, const epf_domain *domain, int32_t *slot_map);
void epf_placement_restore(epf_placement *plan, const epf_domain *domain, const int32_t *slot_map);

int32_t epf_placement_heaviest(const epf_placement *plan, const epf_domain *domain);
double epf_placement_peak(const epf_placement *plan, const epf_domain *domain);
double epf_placement_mean(const epf_placement *plan, const epf_domain *domain);

// Writes the caller's live slots, leaving each expert that stays on a rank where it was. It uses
// up the placement, so only epf_placement_begin may follow.
void epf_placement_finish(epf_placement *plan, int32_t *output);

EPF_INLINE epf_replica_count *epf_placement_count(const epf_placement *plan, int32_t rank,
                                                  int32_t expert) {
    return &plan->replica_counts[(size_t)rank * plan->experts + expert];
}

EPF_INLINE bool epf_placement_holds(const epf_placement *plan, int32_t rank, int32_t expert) {
    return epf_placement_count(plan, rank, expert)->now > 0;
}

// Whether neither expert would share a rank with a replica of its own.
EPF_INLINE bool epf_placement_can_swap(const epf_placement *plan, int32_t slot, int32_t other) {
    return !epf_placement_holds(plan, plan->slot_rank[slot], plan->slot_expert[other]) &&
           !epf_placement_holds(plan, plan->slot_rank[other], plan->slot_expert[slot]);
}

EPF_INLINE int32_t epf_placement_rank_slots(const epf_placement *plan, int32_t rank) {
    return plan->first_slot[rank + 1] - plan->first_slot[rank];
}

EPF_INLINE int32_t epf_domain_ranks(const epf_domain *domain) {
    return domain->end_rank - domain->first_rank;
}

EPF_INLINE int32_t epf_domain_slots(const epf_domain *domain) {
    return domain->end_slot - domain->first_slot;
}

#endif
