#include "balance/planner/board.h"

#include "core/status.h"

#include <stdlib.h>
#include <string.h>

// With no memory yet, it only adds up the bytes.
static void *carve(char *memory, size_t *used, size_t bytes) {
    size_t start = *used;
    *used += epf_round_up((int64_t)bytes, sizeof(double));
    return memory ? memory + start : NULL;
}

static size_t carve_arrays(epf_board *board, size_t nodes) {
    size_t experts = board->experts, ranks = board->ranks, slots = board->slots;
    size_t groups = board->groups, used = 0;
#define CARVE(array, count)                                                                        \
    board->array = carve(board->memory, &used, (count) * sizeof *board->array)
    CARVE(first_slot, ranks + 1);
    CARVE(slot_rank, slots);
    CARVE(caller_slot, slots);
    CARVE(nodes, nodes);
    CARVE(whole.experts, 2 * experts); // the nodes' lists follow its own
    CARVE(expert_zone, experts);
    CARVE(rank_zone, ranks);
    CARVE(load, experts);
    CARVE(previous, slots);
    CARVE(slot_expert, slots);
    CARVE(slot_load, slots);
    CARVE(rank_load, ranks);
    CARVE(replicas, experts);
    CARVE(first_replica, experts);
    CARVE(next_replica, slots);
    CARVE(arrivals, ranks);
    CARVE(holdings, ranks * experts);
    CARVE(scratch.counts, experts);
    CARVE(scratch.new_loads, experts);
    CARVE(scratch.new_reliefs, experts);
    CARVE(scratch.spare_reliefs, experts);
    CARVE(scratch.placement, slots);
    CARVE(scratch.spare_slots, slots);
    CARVE(scratch.by_expert, experts);
    CARVE(scratch.filled, ranks);
    CARVE(scratch.group_load, groups);
    CARVE(scratch.node_load, nodes);
    CARVE(scratch.node_groups, nodes);
    CARVE(scratch.tally, groups * nodes);
    for (size_t at = 0; at < EPF_COUNT_OF(board->scratch.by_rank); at++)
        CARVE(scratch.by_rank[at], ranks);
    for (size_t at = 0; at < EPF_COUNT_OF(board->scratch.group_lists); at++)
        CARVE(scratch.group_lists[at], groups);
    CARVE(chosen, slots);
    CARVE(best_homes, groups);
    CARVE(homes, groups);
#undef CARVE
    return used;
}

static void number_live_ranks(epf_board *board, const epf_plan_shape *shape, int32_t nodes) {
    int32_t rank = 0, slot = 0, latest_node = -1;
    for (int32_t caller_rank = 0; caller_rank < shape->ranks; caller_rank++) {
        if (!epf_plan_rank_lives(shape, caller_rank))
            continue;
        int32_t node = caller_rank / (shape->ranks / nodes);
        if (node != latest_node)
            board->nodes[board->node_count++] = (epf_zone){.first_rank = rank, .first_slot = slot};
        latest_node = node;
        for (int32_t at = 0; at < epf_plan_rank_slots(shape, caller_rank); at++, slot++) {
            board->slot_rank[slot] = rank;
            board->caller_slot[slot] = epf_plan_first_slot(shape, caller_rank) + at;
            board->slot_expert[slot] = board->previous[slot] = EPF_NO_EXPERT;
        }
        board->first_slot[++rank] = slot;
        board->nodes[board->node_count - 1].end_rank = rank;
        board->nodes[board->node_count - 1].end_slot = slot;
    }
}

static bool nodes_can_keep_groups(const epf_board *board) {
    if (board->groups == 1 || board->node_count == 0 || board->groups % board->node_count != 0)
        return false;
    for (int32_t node = 0; node < board->node_count; node++)
        if (epf_zone_slots(&board->nodes[node]) < board->experts / board->node_count)
            return false;
    return true;
}

epf_status epf_board_create(epf_board *board, const epf_plan_shape *shape, int32_t groups,
                            int32_t nodes) {
    *board = (epf_board){.experts = shape->experts,
                         .ranks = epf_plan_live_ranks(shape),
                         .slots = epf_plan_live_slots(shape),
                         .groups = groups};
    size_t bytes = carve_arrays(board, nodes);
    board->memory = calloc(1, bytes);
    if (!board->memory)
        return EPF_FAIL(EPF_ERROR_MEMORY, "no memory for the planner's %zu bytes", bytes);
    carve_arrays(board, nodes);
    number_live_ranks(board, shape, nodes);
    if (!nodes_can_keep_groups(board))
        board->node_count = 0;
    for (int32_t node = 0; node < board->node_count; node++)
        board->nodes[node].experts =
            &board->whole.experts[board->experts + board->experts / board->node_count * node];
    board->whole.end_rank = board->ranks;
    board->whole.end_slot = board->slots;
    board->whole.expert_count = board->experts;
    for (int32_t expert = 0; expert < board->experts; expert++)
        board->whole.experts[expert] = expert;
    return EPF_OK;
}

void epf_board_destroy(epf_board *board) {
    free(board->memory);
}

void epf_board_begin(epf_board *board, const epf_plan_shape *shape, const double *loads,
                     const int32_t *previous) {
    epf_board_load(board, NULL);
    epf_plan_scale_loads(shape, loads, board->load);
    for (int32_t slot = 0; slot < board->slots; slot++)
        if (board->previous[slot] != EPF_NO_EXPERT)
            epf_board_holding(board, board->slot_rank[slot], board->previous[slot])->before = 0;
    for (int32_t slot = 0; slot < board->slots; slot++) {
        board->previous[slot] = previous ? previous[board->caller_slot[slot]] : EPF_NO_EXPERT;
        if (board->previous[slot] != EPF_NO_EXPERT)
            epf_board_holding(board, board->slot_rank[slot], board->previous[slot])->before++;
    }
}

void epf_board_constrain(epf_board *board, const int32_t *homes) {
    board->zones = homes ? board->nodes : &board->whole;
    board->zone_count = homes ? board->node_count : 1;
    for (int32_t zone = 0; zone < board->zone_count; zone++)
        for (int32_t rank = board->zones[zone].first_rank; rank < board->zones[zone].end_rank;
             rank++)
            board->rank_zone[rank] = zone;
    if (!homes) {
        memset(board->expert_zone, 0, board->experts * sizeof *board->expert_zone);
        return;
    }
    for (int32_t node = 0; node < board->node_count; node++)
        board->nodes[node].expert_count = 0;
    int32_t group_size = board->experts / board->groups;
    for (int32_t group = 0; group < board->groups; group++) {
        epf_zone *node = &board->nodes[homes[group]];
        for (int32_t expert = group * group_size; expert < (group + 1) * group_size; expert++) {
            node->experts[node->expert_count++] = expert;
            board->expert_zone[expert] = homes[group];
        }
    }
}

// Divides an expert's load among the replicas that it has now.
static void share_load(epf_board *board, int32_t expert) {
    for (int32_t slot = board->first_replica[expert]; slot != EPF_NO_SLOT;
         slot = board->next_replica[slot]) {
        double share = board->load[expert] / board->replicas[expert];
        board->rank_load[board->slot_rank[slot]] += share - board->slot_load[slot];
        board->slot_load[slot] = share;
    }
}

static void link_replica(epf_board *board, int32_t slot, int32_t expert) {
    epf_holding *holding = epf_board_holding(board, board->slot_rank[slot], expert);
    bool arrived = ++holding->now > holding->before;
    board->arrivals[board->slot_rank[slot]] += arrived;
    board->moved += arrived;
    board->slot_expert[slot] = expert;
    board->next_replica[slot] = board->first_replica[expert];
    board->first_replica[expert] = slot;
    board->replicas[expert]++;
}

static void unlink_replica(epf_board *board, int32_t slot, int32_t expert) {
    epf_holding *holding = epf_board_holding(board, board->slot_rank[slot], expert);
    bool arrived = holding->now-- > holding->before;
    board->arrivals[board->slot_rank[slot]] -= arrived;
    board->moved -= arrived;
    board->slot_expert[slot] = EPF_NO_EXPERT;
    int32_t *link = &board->first_replica[expert];
    while (*link != slot)
        link = &board->next_replica[*link];
    *link = board->next_replica[slot];
    board->replicas[expert]--;
    board->rank_load[board->slot_rank[slot]] -= board->slot_load[slot];
    board->slot_load[slot] = 0;
}

void epf_board_load(epf_board *board, const int32_t *placement) {
    for (int32_t slot = 0; slot < board->slots; slot++) {
        if (board->slot_expert[slot] != EPF_NO_EXPERT)
            epf_board_holding(board, board->slot_rank[slot], board->slot_expert[slot])->now = 0;
        board->slot_expert[slot] = EPF_NO_EXPERT;
    }
    for (int32_t expert = 0; expert < board->experts; expert++)
        board->first_replica[expert] = EPF_NO_SLOT;
    memset(board->replicas, 0, board->experts * sizeof *board->replicas);
    memset(board->slot_load, 0, board->slots * sizeof *board->slot_load);
    memset(board->rank_load, 0, board->ranks * sizeof *board->rank_load);
    memset(board->arrivals, 0, board->ranks * sizeof *board->arrivals);
    board->moved = 0;
    if (!placement)
        return;
    for (int32_t slot = 0; slot < board->slots; slot++)
        if (placement[slot] != EPF_NO_EXPERT)
            link_replica(board, slot, placement[slot]);
    for (int32_t expert = 0; expert < board->experts; expert++)
        share_load(board, expert);
}

void epf_board_set(epf_board *board, int32_t slot, int32_t expert) {
    int32_t leaving = board->slot_expert[slot];
    if (leaving != EPF_NO_EXPERT) {
        unlink_replica(board, slot, leaving);
        share_load(board, leaving);
    }
    if (expert != EPF_NO_EXPERT) {
        link_replica(board, slot, expert);
        share_load(board, expert);
    }
}

void epf_board_swap(epf_board *board, int32_t slot, int32_t other) {
    const int32_t slots[2] = {slot, other};
    const int32_t experts[2] = {board->slot_expert[slot], board->slot_expert[other]};
    const double shares[2] = {board->slot_load[slot], board->slot_load[other]};
    for (int side = 0; side < 2; side++) {
        unlink_replica(board, slots[side], experts[side]);
        link_replica(board, slots[side], experts[!side]);
        board->slot_load[slots[side]] = shares[!side];
        board->rank_load[board->slot_rank[slots[side]]] += shares[!side];
    }
}

void epf_board_save(const epf_board *board, const epf_zone *zone, int32_t *placement) {
    memcpy(placement + zone->first_slot, board->slot_expert + zone->first_slot,
           epf_zone_slots(zone) * sizeof *placement);
}

void epf_board_restore(epf_board *board, const epf_zone *zone, const int32_t *placement) {
    for (int32_t slot = zone->first_slot; slot < zone->end_slot; slot++)
        if (board->slot_expert[slot] != placement[slot])
            epf_board_set(board, slot, placement[slot]);
}

int32_t epf_board_heaviest(const epf_board *board, const epf_zone *zone) {
    int32_t heaviest = zone->first_rank;
    double peak = board->rank_load[heaviest];
    for (int32_t rank = zone->first_rank + 1; rank < zone->end_rank; rank++) {
        if (board->rank_load[rank] > peak) {
            peak = board->rank_load[rank];
            heaviest = rank;
        }
    }
    return heaviest;
}

double epf_board_peak(const epf_board *board, const epf_zone *zone) {
    return board->rank_load[epf_board_heaviest(board, zone)];
}

double epf_board_mean(const epf_board *board, const epf_zone *zone) {
    double total = 0;
    for (int32_t at = 0; at < zone->expert_count; at++)
        total += board->load[zone->experts[at]];
    return total / epf_zone_ranks(zone);
}

// Takes one replica of `expert` off the rank's count, if any is left.
static bool claim(epf_board *board, int32_t rank, int32_t expert) {
    if (expert == EPF_NO_EXPERT || !epf_board_holds(board, rank, expert))
        return false;
    epf_board_holding(board, rank, expert)->now--;
    return true;
}

void epf_board_finish(epf_board *board, int32_t *plan) {
    for (int32_t rank = 0; rank < board->ranks; rank++) {
        int32_t first = board->first_slot[rank], end = board->first_slot[rank + 1];
        for (int32_t slot = first; slot < end; slot++)
            plan[board->caller_slot[slot]] =
                claim(board, rank, board->previous[slot]) ? board->previous[slot] : EPF_NO_EXPERT;
        int32_t *vacancy = &plan[board->caller_slot[first]];
        for (int32_t slot = first; slot < end; slot++) {
            if (!claim(board, rank, board->slot_expert[slot]))
                continue;
            while (*vacancy != EPF_NO_EXPERT)
                vacancy++;
            *vacancy = board->slot_expert[slot];
        }
    }
}
