// Decode: moves experts between their replicas until the busiest rank's time cannot fall.
//
// One phase places the experts and sums the ranks' times. Each round then has three phases, with a
// thread an expert:
//
//   1. Mark     the ranks that can pass an expert to a lighter rank, and find the busiest time.
//   2. Propose  a move of the expert. Each rank keeps the least key that leaves it, and the least
//               that enters it.
//   3. Move     if the key won at both ends. A rank so gains at most one expert a round, and was
//               checked to have room for it: the busiest time never rises.
//
// A move either leaves both ranks below the sender's time, or merely swaps their times, to a marked
// rank that will pass an expert on. Such moves follow an augmenting path of the matching, one edge
// a round. If no busiest rank can propose, phases 1 and 2 repeat as a further round, with marks
// that reach one edge further. When the marks stop spreading, there is no such path.
#ifndef EPF_BALANCE_SOLVE_DECODE_H
#define EPF_BALANCE_SOLVE_DECODE_H

#include "balance/solve/internal.h"
#include "balance/solve/phases.h"

#include <assert.h>

#define NONE INT32_MAX

// A key, from its high bits to its low: how far the sender is below the busiest rank, the edges
// left on the path, and a number that is the expert's alone.
#define EXPERT_BITS 12
#define EDGE_BITS 11
#define MAX_BELOW 127
static_assert(EPF_MAX_EXPERTS <= 1 << EXPERT_BITS && EPF_MAX_RANKS < 1 << EDGE_BITS, "key bits");

typedef struct decode_state {
    const epf_replica_table *table;
    int32_t weight_rows;
    int32_t *slot_rows;
    // [R]
    int32_t *time;
    int32_t *edges; // of the shortest known path to a lighter rank, or NONE
    int32_t *least_out, *least_in;
    // [E]
    int32_t *read_time; // of the expert's weights
    int32_t *key, *from, *to, *moved_rows;
} decode_state;

// A barrier must follow.
EPF_PHASE decode_state take_decode_state(const epf_solve_args *args, int32_t weight_rows,
                                         int32_t **workspace) {
    int ranks = args->table->ranks, experts = args->table->experts;
    decode_state state;
    state.table = args->table;
    state.weight_rows = weight_rows;
    state.slot_rows = args->slot_rows;
    state.time = epf_take_words(workspace, ranks);
    state.edges = epf_take_words(workspace, ranks);
    state.least_out = epf_take_words(workspace, ranks);
    state.least_in = epf_take_words(workspace, ranks);
    state.read_time = epf_take_words(workspace, experts);
    state.key = epf_take_words(workspace, experts);
    state.from = epf_take_words(workspace, experts);
    state.to = epf_take_words(workspace, experts);
    state.moved_rows = epf_take_words(workspace, experts);
    epf_fill_shared(state.read_time, experts, weight_rows);
    return state;
}

EPF_PHASE int32_t rows_at(const decode_state *state, int replica) {
    return state->slot_rows[state->table->slot[replica]];
}

EPF_PHASE int32_t time_at(const decode_state *state, int replica) {
    return state->time[state->table->rank[replica]];
}

// What `rows` more, or fewer, add to the time of the replica's rank.
EPF_PHASE int32_t added_time(const decode_state *state, int expert, int replica, int32_t rows) {
    int32_t before = rows_at(state, replica), after = before + rows;
    int32_t read_time = state->read_time[expert];
    return (after ? epf_max(after, read_time) : 0) - (before ? epf_max(before, read_time) : 0);
}

EPF_PHASE void add_rows(const decode_state *state, int expert, int replica, int32_t rows) {
    epf_add_to(&state->time[state->table->rank[replica]], added_time(state, expert, replica, rows));
    state->slot_rows[state->table->slot[replica]] += rows;
}

// A hot expert starts on as many replicas as it keeps bound by their products, which adds no time.
EPF_PHASE void place(const decode_state *state, int expert, int32_t rows, int chosen) {
    int first = state->table->first[expert], count = epf_replicas_of(state->table, expert);
    int parts = (int)epf_max(1, epf_min(count, rows / state->weight_rows));
    for (int part = 0; part < parts; part++)
        add_rows(state, expert, first + (chosen - first + part) % count,
                 rows / parts + (part < rows % parts));
}

// The replica with rows on the busiest rank, or -1 if the expert has nothing to move.
EPF_PHASE int sender_of(const decode_state *state, int expert) {
    const epf_replica_table *table = state->table;
    int sender = -1;
    if (epf_replicas_of(table, expert) < 2)
        return -1;
    for (int replica = table->first[expert]; replica < table->first[expert + 1]; replica++)
        if (rows_at(state, replica) &&
            (sender < 0 || time_at(state, replica) > time_at(state, sender)))
            sender = replica;
    return sender;
}

// Marks the ranks that are `edges` from a lighter one, and tells whether there are any. Marks that
// this phase writes are never the ones that it looks for.
EPF_PHASE bool mark(const decode_state *state, int edges) {
    const epf_replica_table *table = state->table;
    bool marked = false;
    EPF_FOR_EACH (expert, table->experts) {
        int from = sender_of(state, expert);
        if (from < 0 || state->edges[table->rank[from]] < edges)
            continue;
        for (int to = table->first[expert]; to < table->first[expert + 1]; to++) {
            int32_t lighter = time_at(state, from) - time_at(state, to);
            bool leads_on = edges == 1
                                ? lighter >= added_time(state, expert, to, rows_at(state, from))
                                : lighter >= 0 && state->edges[table->rank[to]] == edges - 1;
            if (to != from && leads_on) {
                state->edges[table->rank[from]] = edges;
                marked = true;
            }
        }
    }
    return epf_barrier_or(marked);
}

// The larger of the two ranks' times after a move.
EPF_PHASE int32_t time_after(const decode_state *state, int expert, int from, int to,
                             int32_t rows) {
    return epf_max(time_at(state, from) + added_time(state, expert, from, -rows),
                   time_at(state, to) + added_time(state, expert, to, rows));
}

// All of the sender's rows, or if that is better, the part that levels the two ranks.
EPF_PHASE int32_t rows_to_move(const decode_state *state, int expert, int from, int to) {
    int32_t all = rows_at(state, from);
    int32_t part =
        epf_min(all - state->read_time[expert], (time_at(state, from) - time_at(state, to)) / 2);
    bool splits =
        part > 0 && all > state->weight_rows &&
        time_after(state, expert, from, to, part) < time_after(state, expert, from, to, all);
    return splits ? part : all;
}

// Finds the expert's best move, and gives the edges left after it; NONE without a move.
EPF_PHASE int32_t find_move(const decode_state *state, int expert, int from, int32_t busiest) {
    const epf_replica_table *table = state->table;
    int32_t fewest = NONE, lightest = NONE, time = time_at(state, from);
    for (int to = table->first[expert]; to < table->first[expert + 1]; to++) {
        if (time_at(state, to) >= time)
            continue;
        int32_t rows = rows_to_move(state, expert, from, to);
        int32_t after = time_after(state, expert, from, to, rows);
        int32_t edges = after < time                       ? 0
                        : after == time && time == busiest ? state->edges[table->rank[to]]
                                                           : NONE;
        if (edges < fewest || (edges == fewest && time_at(state, to) < lightest)) {
            fewest = edges;
            lightest = time_at(state, to);
            state->from[expert] = from;
            state->to[expert] = to;
            state->moved_rows[expert] = rows;
        }
    }
    return fewest;
}

// Tells whether a rank of at least `wanted_time` proposed.
EPF_PHASE bool propose(const decode_state *state, int round, int32_t busiest, int32_t wanted_time) {
    const epf_replica_table *table = state->table;
    bool proposed = false;
    EPF_FOR_EACH (expert, table->experts) {
        int from = sender_of(state, expert);
        int32_t edges = from < 0 ? NONE : find_move(state, expert, from, busiest);
        state->key[expert] = NONE;
        if (edges == NONE)
            continue;
        int32_t time = time_at(state, from);
        int32_t below = epf_min(epf_div_up(busiest - time, state->weight_rows), MAX_BELOW);
        // An odd factor permutes the experts. It changes with the round, so that two senders do not
        // keep meeting at one receiver.
        uint32_t order = (uint32_t)expert * (2531u + 1082u * (uint32_t)round) % (1u << EXPERT_BITS);
        int32_t key = (below << EDGE_BITS | edges) << EXPERT_BITS | (int32_t)order;
        state->key[expert] = key;
        epf_lower_to(&state->least_out[table->rank[from]], key);
        epf_lower_to(&state->least_in[table->rank[state->to[expert]]], key);
        proposed |= time >= wanted_time;
    }
    return epf_barrier_or(proposed);
}

EPF_PHASE void make_moves(const decode_state *state) {
    const epf_replica_table *table = state->table;
    EPF_FOR_EACH (expert, table->experts) {
        int32_t key = state->key[expert];
        if (key == NONE || key != state->least_out[table->rank[state->from[expert]]] ||
            key != state->least_in[table->rank[state->to[expert]]])
            continue;
        add_rows(state, expert, state->from[expert], -state->moved_rows[expert]);
        add_rows(state, expert, state->to[expert], state->moved_rows[expert]);
    }
    epf_fill_shared(state->edges, table->ranks, NONE);
    epf_barrier();
}

// With `all_ranks` it goes on while any rank can improve, and not only the busiest. Tells
// whether any rows moved.
EPF_PHASE bool improve(const decode_state *state, epf_solve_args *args, int max_rounds,
                       bool all_ranks) {
    const epf_replica_table *table = state->table;
    bool moved = false;
    epf_fill_shared(state->edges, table->ranks, NONE);
    epf_barrier();
    for (int edges = 1; args->rounds < max_rounds;) {
        int32_t busiest = epf_largest(state->time, table->ranks);
        epf_fill_shared(state->least_out, table->ranks, NONE);
        epf_fill_shared(state->least_in, table->ranks, NONE);
        bool marked = mark(state, edges);
        bool proposed = propose(state, args->rounds, busiest, all_ranks ? 0 : busiest);
        args->rounds++;
        args->phases += 2 + proposed;
        if (proposed)
            make_moves(state);
        else if (!marked)
            break;
        moved |= proposed;
        edges = proposed ? 1 : edges + 1;
    }
    return moved;
}

// The rounds with rows as the time, from `slot_rows` as they are and with each rank's rows in the
// workspace's first R words, until `args->rounds` is `max_rounds`. Tells whether any moved.
EPF_PHASE bool epf_level_pairs(epf_solve_args *args, int max_rounds) {
    int32_t *workspace = args->workspace;
    decode_state state = take_decode_state(args, 1, &workspace);
    return improve(&state, args, max_rounds, true);
}

// epf_solve_decode on checked arguments.
EPF_PHASE void epf_decode_phases(epf_solve_args *args, int32_t weight_rows, const int32_t *start) {
    const epf_replica_table *table = args->table;
    int32_t *workspace = args->workspace;
    decode_state state = take_decode_state(args, weight_rows, &workspace);
    epf_fill_shared(state.time, table->ranks, 0);
    epf_fill_shared(state.slot_rows, table->slots, 0);
    epf_barrier();
    EPF_FOR_EACH (expert, table->experts)
        if (args->rows[expert] && epf_replicas_of(table, expert))
            place(&state, expert, args->rows[expert], epf_first_choice(table, expert, start));
    args->phases++;
    improve(&state, args, args->max_rounds, false);
}

#endif
