// Decode as a matching of active experts to ranks.
//
// It starts from the fixed choice. Experts whose rows take longer than their reading are *pinned*
// there, and split if they are hot. The others first move straight from ranks above a lower bound
// to ranks below it. A breadth-first search then looks for a path from the busiest rank to one that
// can take an expert and stay below it, and one expert moves along each edge. If there is no such
// path, no choice does better. Sets of ranks are words, so that a warp can do the same with a lane
// for each rank, as route/gpu/matching.cuh does. Ties go to the lowest number.
#include "balance/solve/matching.h"

#include "core/status.h"

#include <string.h>

typedef struct matching {
    int ranks;
    int32_t weight_rows, limit;
    int32_t time[EPF_MATCHING_RANKS];
    // Without holders where the expert has no rows, or is pinned.
    epf_movable movable[EPF_MATCHING_EXPERTS];
} matching;

bool epf_list_movable(const epf_replica_table *table, const int32_t *start, epf_movable *movable) {
    memset(movable, 0, EPF_MATCHING_EXPERTS * sizeof *movable);
    if (table->ranks > EPF_MATCHING_RANKS || table->live_ranks < table->ranks)
        return false;
    for (int expert = 0, count = 0; expert < table->experts; expert++) {
        if (epf_replicas_of(table, expert) < 2)
            continue;
        if (count == EPF_MATCHING_EXPERTS)
            return false;
        epf_movable *entry = &movable[count++];
        entry->expert = (uint16_t)expert;
        entry->rank = (uint16_t)table->rank[epf_first_choice(table, expert, start)];
        for (int replica = table->first[expert]; replica < table->first[expert + 1]; replica++)
            entry->holders |= 1u << table->rank[replica];
    }
    return true;
}

static bool move_straight(matching *state) {
    uint32_t over = 0, under = 0;
    for (int rank = 0; rank < state->ranks; rank++) {
        over |= (uint32_t)(state->time[rank] > state->limit) << rank;
        under |= (uint32_t)(state->time[rank] + state->weight_rows <= state->limit) << rank;
    }
    for (int at = 0; over && at < EPF_MATCHING_EXPERTS; at++) {
        epf_movable *entry = &state->movable[at];
        if (over >> entry->rank & 1 && entry->holders & under) {
            state->time[entry->rank] -= state->weight_rows;
            entry->rank = (uint16_t)__builtin_ctz(entry->holders & under);
            state->time[entry->rank] += state->weight_rows;
            return true;
        }
    }
    return false;
}

// -1 if there is no path. `levels` gets the ranks at each distance, and `*length` the target's.
static int find_target(const matching *state, int source, uint32_t *levels, int *length) {
    uint32_t reached = levels[0] = 1u << source;
    for (*length = 1;; ++*length) {
        uint32_t next = 0;
        for (int at = 0; at < EPF_MATCHING_EXPERTS; at++)
            next |= reached >> state->movable[at].rank & 1 ? state->movable[at].holders : 0;
        next &= ~reached;
        if (!next)
            return -1;
        reached |= levels[*length] = next;
        int lightest = __builtin_ctz(next);
        for (int rank = lightest; rank < state->ranks; rank++)
            if (next >> rank & 1 && state->time[rank] < state->time[lightest])
                lightest = rank;
        if (state->time[lightest] + state->weight_rows < state->time[source])
            return lightest;
    }
}

static bool augment(matching *state) {
    int source = 0, length = 0;
    for (int rank = 1; rank < state->ranks; rank++)
        source = state->time[rank] > state->time[source] ? rank : source;
    if (state->time[source] <= state->limit)
        return false;
    uint32_t levels[EPF_MATCHING_RANKS + 1];
    int to = find_target(state, source, levels, &length);
    if (to < 0)
        return false;
    state->time[source] -= state->weight_rows;
    state->time[to] += state->weight_rows;
    while (length-- > 0) {
        epf_movable *entry = state->movable;
        while (!(entry->holders >> to & levels[length] >> entry->rank & 1))
            entry++;
        int from = entry->rank;
        entry->rank = (uint16_t)to;
        to = from;
    }
    return true;
}

static void place_experts(matching *state, const epf_solve_args *args, const int32_t *start) {
    const epf_replica_table *table = args->table;
    int32_t weight_rows = state->weight_rows, pinned[EPF_MATCHING_RANKS] = {0}, total = 0;
    for (int expert = 0; expert < table->experts; expert++) {
        int32_t rows = args->rows[expert], replicas = epf_replicas_of(table, expert);
        if (!rows || !replicas)
            continue;
        int replica = epf_first_choice(table, expert, start), slot = table->slot[replica];
        if (epf_is_hot(rows, replicas, weight_rows)) {
            epf_place_hot(table, expert, rows, slot, start, weight_rows, args->slot_rows, pinned);
            continue;
        }
        int32_t *time = replicas > 1 && rows <= weight_rows ? state->time : pinned;
        time[table->rank[replica]] += (int32_t)epf_max(rows, weight_rows);
        args->slot_rows[slot] = rows;
    }
    for (int rank = 0; rank < state->ranks; rank++)
        total += state->time[rank] += pinned[rank];
    state->limit = epf_time_limit((uint32_t)epf_largest(pinned, state->ranks), (uint32_t)total,
                                  (uint32_t)state->ranks, weight_rows);
}

static void match(matching *state, epf_solve_args *args) {
    const epf_replica_table *table = args->table;
    epf_movable *end = state->movable + EPF_MATCHING_EXPERTS;
    for (epf_movable *entry = state->movable; entry < end; entry++)
        if (!args->rows[entry->expert] || args->rows[entry->expert] > state->weight_rows)
            entry->holders = 0;
    while (move_straight(state))
        args->rounds++;
    for (int path = 0; path < EPF_MATCHING_PATHS && augment(state); path++)
        args->rounds++;
    for (const epf_movable *entry = state->movable; entry < end; entry++)
        for (int replica = table->first[entry->expert];
             entry->holders && replica < table->first[entry->expert + 1]; replica++)
            args->slot_rows[table->slot[replica]] =
                table->rank[replica] == entry->rank ? args->rows[entry->expert] : 0;
}

epf_status epf_solve_shared(epf_solve_args *args, int32_t weight_rows, const int32_t *start) {
    const epf_replica_table *table = args->table;
    EPF_TRY(epf_begin_decode(args, weight_rows, start));
    matching state = {.ranks = table->ranks, .weight_rows = weight_rows};
    if (!epf_list_movable(table, start, state.movable))
        return epf_solve_decode(args, weight_rows, start);
    place_experts(&state, args, start);
    match(&state, args);
    return EPF_OK;
}
