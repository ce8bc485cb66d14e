// Prefill over the plan's replicas: diffuses rows from heavier ranks to lighter ones.
//
// Two phases split each expert evenly and count each rank's *shared* experts, those with rows and
// several replicas. A round is then two phases, the first with a thread an expert. It reads the
// ranks' rows of the round before, and moves its own rows towards the level at which its ranks
// would be equal. A rank with n shared experts lets each close 1 / n of the distance, so together
// they never overshoot, and the busiest rank's rows never rise. Where a rank has few rows, those
// parts round to nothing, and decode's rounds finish the work: they level ranks in pairs.
//
// Every few rounds three phases look for a proof that the split is good enough. The experts that
// lie wholly on the k heaviest ranks must stay there, so their rows over k bound every split.
#ifndef EPF_BALANCE_SOLVE_SPLIT_H
#define EPF_BALANCE_SOLVE_SPLIT_H

#include "balance/solve/decode.h"

#define ROUNDS_PER_PROOF 4
#define SPLIT_TOLERANCE 128 // of the bound, one part in this many
#define WHOLE_STEP 4096

typedef struct split_state {
    const epf_replica_table *table;
    const int32_t *rows;
    int32_t *slot_rows;
    // [R]
    int32_t *rank_rows;
    int32_t *change; // of this round; 0 between rounds
    int32_t *step;   // WHOLE_STEP over the number of shared experts
    int32_t *position, *confined_rows;
} split_state;

EPF_PHASE bool is_shared(const split_state *state, int expert) {
    return state->rows[expert] && epf_replicas_of(state->table, expert) > 1;
}

EPF_PHASE void split_evenly(const split_state *state) {
    const epf_replica_table *table = state->table;
    epf_fill_shared(state->slot_rows, table->slots, 0);
    epf_fill_shared(state->rank_rows, table->ranks, 0);
    epf_fill_shared(state->change, table->ranks, 0);
    epf_fill_shared(state->step, table->ranks, 0);
    epf_barrier();
    EPF_FOR_EACH (expert, table->experts) {
        int count = epf_replicas_of(table, expert);
        for (int part = 0; part < count; part++) {
            int replica = table->first[expert] + (expert + part) % count;
            int32_t rows = state->rows[expert] / count + (part < state->rows[expert] % count);
            state->slot_rows[table->slot[replica]] = rows;
            epf_add_to(&state->rank_rows[table->rank[replica]], rows);
            epf_add_to(&state->step[table->rank[replica]], is_shared(state, expert));
        }
    }
    epf_barrier();
    EPF_FOR_EACH (rank, table->ranks)
        state->step[rank] = WHOLE_STEP / (int32_t)epf_max(1, state->step[rank]);
    epf_barrier();
}

// The mean of the expert's ranks, weighted by their steps. It leaves out those that can neither
// give, having none of its rows, nor take, being the heaviest.
EPF_PHASE int32_t level_of(const split_state *state, int first, int end) {
    const epf_replica_table *table = state->table;
    int32_t heaviest = 0;
    for (int replica = first; replica < end; replica++)
        if (state->slot_rows[table->slot[replica]])
            heaviest = epf_max(heaviest, state->rank_rows[table->rank[replica]]);
    int64_t sum = 0, weight = 0;
    for (int replica = first; replica < end; replica++) {
        int rank = table->rank[replica];
        if (state->rank_rows[rank] <= heaviest) {
            sum += (int64_t)state->rank_rows[rank] * state->step[rank];
            weight += state->step[rank];
        }
    }
    return (int32_t)epf_div_up(sum, epf_max(1, weight));
}

// The rows that the replica's rank would give to reach `level`; negative if it would take them.
EPF_PHASE int32_t excess_of(const split_state *state, int replica, int32_t level) {
    int rank = state->table->rank[replica];
    int64_t excess = (int64_t)(state->rank_rows[rank] - level) * state->step[rank] / WHOLE_STEP;
    return epf_min(excess, state->slot_rows[state->table->slot[replica]]);
}

// One side moves all that it has, which takes no division.
EPF_PHASE int32_t part_of(int32_t rows, int32_t part, int32_t whole) {
    return part == whole ? rows : (int32_t)((uint64_t)rows * (uint32_t)part / (uint32_t)whole);
}

// Moves the smaller of what is offered and what is wanted, in proportion on both sides. Rounding
// the running sums keeps every row. Tells whether any moved.
EPF_PHASE bool diffuse(const split_state *state, int expert) {
    const epf_replica_table *table = state->table;
    int first = table->first[expert], end = table->first[expert + 1];
    int32_t level = level_of(state, first, end);
    // About as much is wanted as the heavier ranks exceed the level by, so it fits 32 bits.
    int32_t offered = 0, wanted = 0;
    for (int replica = first; replica < end; replica++) {
        int32_t excess = excess_of(state, replica, level);
        offered += (int32_t)epf_max(excess, 0);
        wanted += (int32_t)epf_max(-excess, 0);
    }
    int32_t moved = (int32_t)epf_min(offered, wanted);
    int32_t offered_so_far = 0, wanted_so_far = 0, given = 0, taken = 0;
    for (int replica = first; moved && replica < end; replica++) {
        int32_t excess = excess_of(state, replica, level), rows;
        if (excess > 0) {
            offered_so_far += excess;
            rows = given - part_of(offered_so_far, moved, offered);
            given -= rows;
        } else {
            wanted_so_far -= excess;
            rows = part_of(wanted_so_far, moved, wanted) - taken;
            taken += rows;
        }
        state->slot_rows[table->slot[replica]] += rows;
        epf_add_to(&state->change[table->rank[replica]], rows);
    }
    return moved > 0;
}

EPF_PHASE bool diffuse_round(const split_state *state) {
    const epf_replica_table *table = state->table;
    bool moved = false;
    EPF_FOR_EACH (expert, table->experts)
        moved |= is_shared(state, expert) && diffuse(state, expert);
    moved = epf_barrier_or(moved);
    EPF_FOR_EACH (rank, table->ranks) {
        state->rank_rows[rank] += state->change[rank];
        state->change[rank] = 0;
    }
    epf_barrier();
    return moved;
}

EPF_PHASE bool is_near_bound(const split_state *state) {
    const epf_replica_table *table = state->table;
    const int32_t *rank_rows = state->rank_rows;
    int32_t busiest = epf_largest(rank_rows, table->ranks);
    // Each rank's position, from the heaviest. Masked ranks are not counted.
    EPF_FOR_EACH (rank, table->ranks) {
        int32_t position = 0, rows = rank_rows[rank];
        for (int other = 0; other < table->ranks; other++)
            position += table->live[other] & (rank_rows[other] + (other < rank) > rows);
        state->position[rank] = position;
        state->confined_rows[rank] = 0;
    }
    epf_barrier();
    // An expert's rows count from its lightest rank's position on.
    EPF_FOR_EACH (expert, table->experts) {
        int32_t last = -1;
        for (int replica = table->first[expert]; replica < table->first[expert + 1]; replica++)
            last = (int32_t)epf_max(last, state->position[table->rank[replica]]);
        if (last >= 0)
            epf_add_to(&state->confined_rows[last], state->rows[expert]);
    }
    epf_barrier();
    bool proved = false;
    EPF_FOR_EACH (position, table->live_ranks) {
        int32_t confined = 0;
        for (int heavier = 0; heavier <= position; heavier++)
            confined += state->confined_rows[heavier];
        int32_t bound = (confined + position) / (position + 1);
        proved |= busiest <= bound + bound / SPLIT_TOLERANCE;
    }
    return epf_barrier_or(proved);
}

// epf_solve_split on checked arguments. Gives each rank's rows, in the workspace's first R words.
EPF_PHASE int32_t *epf_split_phases(epf_solve_args *args, int max_rounds) {
    int32_t *workspace = args->workspace;
    int ranks = args->table->ranks;
    split_state state;
    state.table = args->table;
    state.rows = args->rows;
    state.slot_rows = args->slot_rows;
    state.rank_rows = epf_take_words(&workspace, ranks);
    state.change = epf_take_words(&workspace, ranks);
    state.step = epf_take_words(&workspace, ranks);
    state.position = epf_take_words(&workspace, ranks);
    state.confined_rows = epf_take_words(&workspace, ranks);
    split_evenly(&state);
    args->phases += 2;

    for (bool diffusing = true; args->rounds < max_rounds;) {
        int proof_round = (int)epf_min(max_rounds, (int64_t)args->rounds + ROUNDS_PER_PROOF);
        if (!diffusing && !epf_level_pairs(args, proof_round))
            break;
        for (; diffusing && args->rounds < proof_round; args->rounds++, args->phases += 2)
            diffusing = diffuse_round(&state);
        if (args->rounds == max_rounds)
            break;
        args->phases += 3;
        if (is_near_bound(&state))
            break;
    }
    return state.rank_rows;
}

#endif
