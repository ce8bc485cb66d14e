// Rounds always make progress. Suppose one neither fills nor frees a slot. Then each rank that
// awaits an expert is full, so it has more experts to give up than it awaits; and each of those is
// an only replica, which such a rank awaits. Those counts cannot both hold.
#include "balance/migrate/rounds.h"

#include <string.h>

void epf_add_staging_slots(const epf_slot_layout *layout, const int32_t *target,
                           int32_t *placement) {
    for (int rank = 0; rank < layout->ranks; rank++) {
        int at = epf_first_serving(layout, rank), end = epf_first_serving(layout, rank + 1);
        for (int slot = epf_first_slot(layout, rank); slot < epf_first_slot(layout, rank + 1);
             slot++)
            placement[slot] = at < end ? target[at++] : EPF_NO_EXPERT;
    }
}

bool epf_remove_staging_slots(const epf_slot_layout *layout, const int32_t *placement,
                              int32_t *target) {
    bool exact = true;
    for (int rank = 0; rank < layout->ranks; rank++) {
        int at = epf_first_serving(layout, rank), end = epf_first_serving(layout, rank + 1);
        for (int slot = epf_first_slot(layout, rank); slot < epf_first_slot(layout, rank + 1);
             slot++)
            if (placement[slot] != EPF_NO_EXPERT && (layout->dead[rank] || at == end))
                exact = false;
            else if (placement[slot] != EPF_NO_EXPERT)
                target[at++] = placement[slot];
        exact = exact && (at == end || layout->dead[rank]);
        while (at < end)
            target[at++] = EPF_NO_EXPERT;
    }
    return exact;
}

typedef struct round {
    const epf_slot_layout *layout;
    const int32_t *placement, *target;
    int32_t *next;
    int16_t live[EPF_MAX_EXPERTS];    // replicas on live ranks, in `next`
    int16_t wanted[EPF_MAX_EXPERTS];  // the same in `target`
    int16_t surplus[EPF_MAX_EXPERTS]; // on the current rank, `next` over `target`; else zero
    int16_t sent[EPF_MAX_RANKS];
} round;

// Adds `held` to `in_next` for each of the rank's replicas, and `wanted` to `in_target` likewise.
static void count_rank(round *work, int rank, int16_t *in_next, int held, int16_t *in_target,
                       int wanted) {
    const epf_slot_layout *layout = work->layout;
    for (int slot = epf_first_slot(layout, rank); slot < epf_first_slot(layout, rank + 1); slot++)
        if (work->next[slot] != EPF_NO_EXPERT)
            in_next[work->next[slot]] += held;
    for (int at = epf_first_serving(layout, rank); at < epf_first_serving(layout, rank + 1); at++)
        if (work->target[at] != EPF_NO_EXPERT)
            in_target[work->target[at]] += wanted;
}

// The nearest live replica, and among those the one whose rank has least to send.
static void choose_source(round *work, epf_move *move) {
    const epf_slot_layout *layout = work->layout;
    int node_ranks = layout->ranks / layout->nodes, least = INT32_MAX;
    move->from_rank = move->from_slot = -1;
    for (int rank = 0; rank < layout->ranks; rank++) {
        int first = epf_first_slot(layout, rank), end = epf_first_slot(layout, rank + 1);
        int distance = (rank != move->to_rank) + (rank / node_ranks != move->to_rank / node_ranks);
        int cost = distance * EPF_MAX_EXPERTS + work->sent[rank];
        for (int slot = first; slot < end && cost < least && !layout->dead[rank]; slot++) {
            if (work->placement[slot] == move->expert) {
                least = cost;
                move->from_rank = rank;
                move->from_slot = slot - first;
            }
        }
    }
    if (move->from_rank >= 0)
        work->sent[move->from_rank]++;
}

// Of the experts that the current rank awaits, the one that lacks most of its replicas.
static int most_needed(const round *work, int rank) {
    const epf_slot_layout *layout = work->layout;
    int best = EPF_NO_EXPERT;
    for (int at = epf_first_serving(layout, rank); at < epf_first_serving(layout, rank + 1); at++) {
        int expert = work->target[at];
        if (expert != EPF_NO_EXPERT && work->surplus[expert] < 0 &&
            (best == EPF_NO_EXPERT ||
             work->live[expert] * work->wanted[best] < work->live[best] * work->wanted[expert]))
            best = expert;
    }
    return best;
}

static int fill_free_slots(round *work, int layer, int rank, epf_move *moves) {
    int first = epf_first_slot(work->layout, rank), count = 0;
    for (int slot = first; slot < epf_first_slot(work->layout, rank + 1); slot++) {
        int expert = work->next[slot] == EPF_NO_EXPERT ? most_needed(work, rank) : EPF_NO_EXPERT;
        if (expert == EPF_NO_EXPERT)
            continue;
        work->next[slot] = expert;
        work->surplus[expert]++;
        work->live[expert]++;
        moves[count] =
            (epf_move){.layer = layer, .expert = expert, .to_rank = rank, .to_slot = slot - first};
        choose_source(work, &moves[count++]);
    }
    return count;
}

// Frees slots whose experts can spare a replica. A replica whose successor has yet to arrive goes
// only `for_room`: if its rank awaits an expert and has no other free slot.
static void free_slots(round *work, int rank, bool for_room) {
    int first = epf_first_slot(work->layout, rank), end = epf_first_slot(work->layout, rank + 1);
    bool has_room = for_room && most_needed(work, rank) == EPF_NO_EXPERT;
    for (int slot = first; for_room && slot < end; slot++)
        has_room = has_room || work->next[slot] == EPF_NO_EXPERT;
    for (int slot = first; slot < end && !has_room; slot++) {
        int expert = work->next[slot];
        if (expert == EPF_NO_EXPERT || work->surplus[expert] <= 0 ||
            work->live[expert] <= (for_room ? 1 : work->wanted[expert]))
            continue;
        work->next[slot] = EPF_NO_EXPERT;
        work->surplus[expert]--;
        work->live[expert]--;
        has_room = for_room;
    }
}

// A lost expert keeps its dead slot until it is restored, since the balancer wants one for each.
static void forget_dead_slots(const round *work, int rank) {
    const epf_slot_layout *layout = work->layout;
    for (int slot = epf_first_slot(layout, rank); slot < epf_first_slot(layout, rank + 1); slot++)
        if (work->next[slot] != EPF_NO_EXPERT && work->live[work->next[slot]] > 0)
            work->next[slot] = EPF_NO_EXPERT;
}

int epf_next_round(const epf_slot_layout *layout, int layer, const int32_t *placement,
                   const int32_t *target, int32_t *next, epf_move *moves) {
    enum {
        FILL,
        FREE,
        MAKE_ROOM
    };
    round work = {.layout = layout, .placement = placement, .target = target, .next = next};
    memcpy(next, placement, (size_t)layout->slots * sizeof *next);
    for (int rank = 0; rank < layout->ranks; rank++)
        if (!layout->dead[rank])
            count_rank(&work, rank, work.live, 1, work.wanted, 1);
    int count = 0;
    for (int pass = FILL; pass <= MAKE_ROOM; pass++) {
        for (int rank = 0; rank < layout->ranks; rank++) {
            if (layout->dead[rank])
                continue;
            count_rank(&work, rank, work.surplus, 1, work.surplus, -1);
            if (pass == FILL)
                count += fill_free_slots(&work, layer, rank, moves + count);
            else
                free_slots(&work, rank, pass == MAKE_ROOM);
            count_rank(&work, rank, work.surplus, -1, work.surplus, 1);
        }
    }
    for (int rank = 0; rank < layout->ranks; rank++)
        if (layout->dead[rank])
            forget_dead_slots(&work, rank);
    return count;
}

int epf_moves_to_first_replicas(const epf_slot_layout *layout, int layer, const int32_t *placement,
                                epf_move *moves) {
    int16_t first_rank[EPF_MAX_EXPERTS], first_slot[EPF_MAX_EXPERTS];
    memset(first_rank, -1, sizeof first_rank);
    int count = 0;
    for (int rank = 0; rank < layout->ranks; rank++) {
        int first = epf_first_slot(layout, rank);
        for (int slot = 0; first + slot < epf_first_slot(layout, rank + 1); slot++) {
            int expert = placement[first + slot];
            if (expert != EPF_NO_EXPERT && first_rank[expert] >= 0) {
                moves[count++] =
                    (epf_move){layer, expert, rank, slot, first_rank[expert], first_slot[expert]};
            } else if (expert != EPF_NO_EXPERT) {
                first_rank[expert] = (int16_t)rank;
                first_slot[expert] = (int16_t)slot;
            }
        }
    }
    return count;
}
