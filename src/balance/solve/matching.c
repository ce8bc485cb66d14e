// Decode where reading weights is all of the time: a matching of active experts to ranks.
//
// It starts from the fixed choice. A breadth-first search then looks for a path from the busiest
// rank to one that can take an expert and stay below it, and one expert moves along each edge. If
// there is no such path, no choice does better. Sets of ranks are words, so that a warp can do the
// same with a lane for each rank, as route/gpu/matching.cuh does. Ties go to the lowest number.
#include "balance/solve/internal.h"
#include "core/status.h"

#include <string.h>

typedef struct matching {
    int ranks;
    int32_t weight_rows;
    int32_t time[EPF_MATCHING_RANKS];
    // Without holders where the expert has no rows, or too many to count as one read.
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

static bool augment(matching *state, int32_t total) {
    int source = 0, length = 0;
    for (int rank = 1; rank < state->ranks; rank++)
        source = state->time[rank] > state->time[source] ? rank : source;
    // Within one expert of the mean, a search could only confirm that there is no path.
    if ((int64_t)(state->time[source] - state->weight_rows) * state->ranks < total)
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

static void match(matching *state, epf_solve_args *args, const int32_t *start) {
    const epf_replica_table *table = args->table;
    int32_t total = 0;
    for (int expert = 0; expert < table->experts; expert++) {
        if (!args->rows[expert] || !epf_replicas_of(table, expert))
            continue;
        int replica = epf_first_choice(table, expert, start);
        int32_t time = (int32_t)epf_max(args->rows[expert], state->weight_rows);
        args->slot_rows[table->slot[replica]] = args->rows[expert];
        state->time[table->rank[replica]] += time;
        total += time;
    }
    epf_movable *end = state->movable + EPF_MATCHING_EXPERTS;
    for (epf_movable *entry = state->movable; entry < end; entry++)
        if (!args->rows[entry->expert] || args->rows[entry->expert] > state->weight_rows)
            entry->holders = 0;
    while (args->rounds < EPF_MATCHING_PATHS && augment(state, total))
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
    bool matches = epf_list_movable(table, start, state.movable);
    for (int expert = 0; matches && expert < table->experts; expert++)
        matches = !epf_is_hot(args->rows[expert], epf_replicas_of(table, expert), weight_rows);
    if (!matches)
        return epf_solve_decode(args, weight_rows, start);
    match(&state, args, start);
    return EPF_OK;
}
