// One layer's placement while it is searched, with its loads and its distance from the previous
// plan kept up to date. Dead ranks and their slots are left out and the rest renumbered. Loads are
// scaled so that the mean rank carries 1, which makes the heaviest rank's load the balance.
#ifndef EPF_PLANNER_BOARD_H
#define EPF_PLANNER_BOARD_H

#include "balance/planner/heap.h"
#include "balance/planner/inputs.h"

#define EPF_NO_SLOT (-1)

// Ranks, and the experts that must stay on them: a node, or without groups the whole board.
typedef struct epf_zone {
    int32_t first_rank, end_rank;
    int32_t first_slot, end_slot;
    int32_t *experts;
    int32_t expert_count;
} epf_zone;

// How many replicas of one expert one rank has, and had in the previous plan.
typedef struct epf_holding {
    uint16_t now, before;
} epf_holding;

typedef struct epf_board {
    int32_t experts, ranks, slots;
    int32_t *first_slot;  // [ranks + 1]
    int32_t *slot_rank;   // [slots]
    int32_t *caller_slot; // [slots]

    // The nodes with a live rank; `node_count` is 0 if groups cannot be kept on them.
    int32_t groups, node_count;
    epf_zone *nodes;
    epf_zone whole;
    // The constraint in force: `nodes` or `whole`.
    const epf_zone *zones;
    int32_t zone_count;
    int32_t *expert_zone; // [experts]
    int32_t *rank_zone;   // [ranks]

    double *load;      // [experts]
    int32_t *previous; // [slots]

    int32_t *slot_expert;   // [slots]
    double *slot_load;      // [slots]
    double *rank_load;      // [ranks]
    int32_t *replicas;      // [experts]
    int32_t *first_replica; // [experts]: the head of a list of the expert's slots
    int32_t *next_replica;  // [slots]
    epf_holding *holdings;  // [ranks, experts]
    int32_t *arrivals;      // [ranks]: replicas that the rank did not have before
    int32_t moved;          // their sum

    // Room for the searches. Nothing in it outlives the function that wrote it.
    struct {
        int32_t *counts;         // [experts]
        double *new_loads;       // [experts]
        double *new_reliefs;     // [experts]
        double *spare_reliefs;   // [experts]
        epf_keyed *by_expert;    // [experts]
        epf_keyed *by_rank[2];   // [ranks]
        int32_t *filled;         // [ranks]
        int32_t *placement;      // [slots]
        int32_t *spare_slots;    // [slots]
        double *group_load;      // [groups]
        double *node_load;       // [nodes]
        int32_t *group_lists[2]; // [groups]
        int32_t *node_groups;    // [nodes]
        int32_t *tally;          // [groups, nodes]
    } scratch;

    // The caller's own: the best placement so far, and two choices of a node for each group.
    int32_t *chosen;             // [slots]
    int32_t *best_homes, *homes; // [groups]
    void *memory;
} epf_board;

epf_status epf_board_create(epf_board *board, const epf_plan_shape *shape, int32_t groups,
                            int32_t nodes);
void epf_board_destroy(epf_board *board);

// Starts a layer with every slot empty. `previous` has the caller's slots, and may be NULL.
void epf_board_begin(epf_board *board, const epf_plan_shape *shape, const double *loads,
                     const int32_t *previous);

// Ties each group to the node `homes[group]`, or with NULL frees all experts. Moves no replica.
void epf_board_constrain(epf_board *board, const int32_t *homes);

// Replaces the whole placement; NULL empties it.
void epf_board_load(epf_board *board, const int32_t *placement);

// `expert` may be EPF_NO_EXPERT.
void epf_board_set(epf_board *board, int32_t slot, int32_t expert);
void epf_board_swap(epf_board *board, int32_t slot, int32_t other);

// Copy a zone's part of the placement, at its own offset in `placement`, out and back.
void epf_board_save(const epf_board *board, const epf_zone *zone, int32_t *placement);
void epf_board_restore(epf_board *board, const epf_zone *zone, const int32_t *placement);

int32_t epf_board_heaviest(const epf_board *board, const epf_zone *zone);
double epf_board_peak(const epf_board *board, const epf_zone *zone);
double epf_board_mean(const epf_board *board, const epf_zone *zone);

// Writes the caller's live slots, leaving each expert that stays on a rank where it was. It uses
// up the placement, so only epf_board_begin may follow.
void epf_board_finish(epf_board *board, int32_t *plan);

EPF_INLINE epf_holding *epf_board_holding(const epf_board *board, int32_t rank, int32_t expert) {
    return &board->holdings[(size_t)rank * board->experts + expert];
}

EPF_INLINE bool epf_board_holds(const epf_board *board, int32_t rank, int32_t expert) {
    return epf_board_holding(board, rank, expert)->now > 0;
}

// Whether neither expert would meet a replica of its own.
EPF_INLINE bool epf_board_can_swap(const epf_board *board, int32_t slot, int32_t other) {
    return !epf_board_holds(board, board->slot_rank[slot], board->slot_expert[other]) &&
           !epf_board_holds(board, board->slot_rank[other], board->slot_expert[slot]);
}

EPF_INLINE int32_t epf_board_rank_slots(const epf_board *board, int32_t rank) {
    return board->first_slot[rank + 1] - board->first_slot[rank];
}

EPF_INLINE int32_t epf_zone_ranks(const epf_zone *zone) {
    return zone->end_rank - zone->first_rank;
}

EPF_INLINE int32_t epf_zone_slots(const epf_zone *zone) {
    return zone->end_slot - zone->first_slot;
}

#endif
