// Prefill over the plan's replicas: diffuses rows from heavier ranks to lighter ones.
//
// Two phases split each expert evenly and count each rank's *shared* experts, those with rows and
// several replicas. A round is then one phase, with a thread an expert. It reads the ranks' rows of
// the round before, and moves its own rows towards the level at which its ranks would be equal. A
// rank with n shared experts lets each close 1 / n of the distance, so together they never
// overshoot, and the busiest rank's rows never rise. Where a rank has few rows, those parts round
// to nothing, and decode's rounds finish the work: they level ranks in pairs.
//
// Every few rounds three phases look for a proof that the split is good enough. The experts that
// lie wholly on the k heaviest ranks must stay there, so their rows over k bound every split.
#include "balance/solve/internal.h"
#include "core/status.h"

#define ROUNDS_PER_PROOF 4
#define TOLERANCE 128 // of the bound, one part in this many
#define WHOLE_STEP 4096

typedef struct split_state {
    const epf_replica_table *table;
    const int32_t *rows;
    int32_t *slot_rows;
    // [R]
    int32_t *rank_rows;
    int32_t *change; // of this round; a kernel alternates between buffers instead of adding it
    int32_t *step;   // WHOLE_STEP over the number of shared experts
    int32_t *position, *confined_rows;
} split_state;

static bool is_shared(const split_state *state, int expert) {
    return state->rows[expert] && epf_replicas_of(state->table, expert) > 1;
}

static void split_evenly(const split_state *state) {
    const epf_replica_table *table = state->table;
    epf_fill_words(state->rank_rows, table->ranks, 0);
    epf_fill_words(state->step, table->ranks, 0);
    for (int expert = 0; expert < table->experts; expert++) {
        int count = epf_replicas_of(table, expert);
        for (int part = 0; part < count; part++) {
            int replica = table->first[expert] + (expert + part) % count;
            int32_t rows = state->rows[expert] / count + (part < state->rows[expert] % count);
            state->slot_rows[table->slot[replica]] = rows;
            state->rank_rows[table->rank[replica]] += rows;
            state->step[table->rank[replica]] += is_shared(state, expert);
        }
    }
    for (int rank = 0; rank < table->ranks; rank++)
        state->step[rank] = WHOLE_STEP / epf_max(1, state->step[rank]);
}

// The mean of the expert's ranks, weighted by their steps. It leaves out those that can neither
// give, having none of its rows, nor take, being the heaviest.
static int32_t level_of(const split_state *state, int first, int end) {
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
static int32_t excess_of(const split_state *state, int replica, int32_t level) {
    int rank = state->table->rank[replica];
    int64_t excess = (int64_t)(state->rank_rows[rank] - level) * state->step[rank] / WHOLE_STEP;
    return epf_min(excess, state->slot_rows[state->table->slot[replica]]);
}

// Moves the smaller of what is offered and what is wanted, in proportion on both sides. Rounding
// the running sums keeps every row. Tells whether any moved.
static bool diffuse(const split_state *state, int expert) {
    const epf_replica_table *table = state->table;
    int first = table->first[expert], end = table->first[expert + 1];
    int32_t level = level_of(state, first, end);
    int64_t total[2] = {0}, running[2] = {0}, done[2] = {0}; // wanted, offered
    for (int replica = first; replica < end; replica++) {
        int32_t excess = excess_of(state, replica, level);
        total[excess > 0] += epf_max(excess, -excess);
    }
    int64_t moved = epf_min(total[0], total[1]);
    for (int replica = first; moved && replica < end; replica++) {
        int32_t excess = excess_of(state, replica, level);
        int gives = excess > 0;
        running[gives] += epf_max(excess, -excess);
        int32_t rows = running[gives] * moved / epf_max(1, total[gives]) - done[gives];
        done[gives] += rows;
        state->slot_rows[table->slot[replica]] += gives ? -rows : rows;
        state->change[table->rank[replica]] += gives ? -rows : rows;
    }
    return moved > 0;
}

static bool diffuse_round(const split_state *state) {
    const epf_replica_table *table = state->table;
    bool moved = false;
    epf_fill_words(state->change, table->ranks, 0);
    for (int expert = 0; expert < table->experts; expert++)
        moved |= is_shared(state, expert) && diffuse(state, expert);
    for (int rank = 0; rank < table->ranks; rank++)
        state->rank_rows[rank] += state->change[rank];
    return moved;
}

static bool is_near_bound(const split_state *state) {
    const epf_replica_table *table = state->table;
    const int32_t *rank_rows = state->rank_rows;
    // A thread a pair of ranks: their positions, from the heaviest. Masked ranks are not counted.
    int32_t busiest = 0;
    for (int rank = 0; rank < table->ranks; rank++) {
        busiest = epf_max(busiest, rank_rows[rank]);
        state->position[rank] = state->confined_rows[rank] = 0;
        for (int other = 0; other < table->ranks; other++)
            state->position[rank] +=
                table->live[other] && (rank_rows[other] > rank_rows[rank] ||
                                       (rank_rows[other] == rank_rows[rank] && other < rank));
    }
    // A thread an expert: its rows count from its lightest rank's position on.
    for (int expert = 0; expert < table->experts; expert++) {
        int32_t last = -1;
        for (int replica = table->first[expert]; replica < table->first[expert + 1]; replica++)
            last = epf_max(last, state->position[table->rank[replica]]);
        if (last >= 0)
            state->confined_rows[last] += state->rows[expert];
    }
    // A prefix sum over the positions.
    int64_t confined = 0, bound = 0;
    for (int position = 0; position < table->live_ranks; position++) {
        confined += state->confined_rows[position];
        bound = epf_max(bound, epf_div_up(confined, position + 1));
    }
    return busiest <= bound + bound / TOLERANCE;
}

int32_t *epf_split_rows(epf_solve_args *args, int max_rounds) {
    const epf_replica_table *table = args->table;
    split_state state = {table, args->rows, .slot_rows = args->slot_rows};
    int32_t *workspace = args->workspace;
    int32_t **by_rank[] = {&state.rank_rows, &state.change, &state.step, &state.position,
                           &state.confined_rows};
    for (size_t at = 0; at < EPF_COUNT_OF(by_rank); at++)
        *by_rank[at] = epf_take_words(&workspace, table->ranks);
    split_evenly(&state);
    args->phases += 2;

    for (bool diffusing = true; args->rounds < max_rounds;) {
        int proof_round = (int)epf_min(max_rounds, (int64_t)args->rounds + ROUNDS_PER_PROOF);
        if (!diffusing && !epf_level_pairs(args, proof_round))
            break;
        for (; diffusing && args->rounds < proof_round; args->rounds++, args->phases++)
            diffusing = diffuse_round(&state);
        if (args->rounds == max_rounds)
            break;
        args->phases += 3;
        if (is_near_bound(&state))
            break;
    }
    return state.rank_rows;
}

epf_status epf_solve_split(epf_solve_args *args) {
    EPF_TRY(epf_solve_begin(args, 0));
    epf_split_rows(args, args->max_rounds);
    return EPF_OK;
}
