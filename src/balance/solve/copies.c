// Prefill with copies of hot experts in spare slots.
//
// A rank's time is its rows and the cost of the copies that it gets. After a split over the plan's
// replicas, ranks above the *limit*, just over the mean time, send rows to ranks below the mean.
// A round has four phases:
//
//   1. Offer  (a thread a replica)        Each rank finds its replica with the most rows, and the
//                                         times are summed for their mean.
//   2. Order  (a thread a pair of ranks)  Senders' offers are laid end to end by a prefix sum, and
//                                         so is the receivers' room.
//   3. Match  (a thread a pair of ranks)  A receiver takes the sender in whose offer its room
//                                         begins, so one hot expert can fill many ranks at once.
//   4. Copy   (a thread a receiver)       It fills all its room, even if that takes the sender
//                                         below the mean: the sender has its own spare slots, and
//                                         receives in a later round.
//
// Then rounds of two phases take back the copies that the busiest time does not depend on. If
// what is left saves no more than a copy costs, the answer is a whole split without copies.
#include "balance/solve/internal.h"
#include "core/status.h"

#define TOLERANCE 128 // the limit is above the mean by one part in this many
#define NONE INT32_MAX
// Of the split that comes first. On recorded loads, 32 save one copy in a hundred.
#define FIRST_SPLIT_ROUNDS 8

typedef struct copy_state {
    const epf_replica_table *table;
    const epf_copy_args *copies;
    int32_t *slot_rows;
    // [R]
    int32_t *time;
    int32_t *hottest;     // the expert of the rank's largest replica
    int32_t *hot_slot;    // that replica's slot
    int32_t *hot_rows;    // and its rows
    int32_t *amount;      // a sender's offer; or a receiver's room, negated
    int32_t *start;       // of the amount, in the prefix sum
    int32_t *partner;     // a receiver's sender; or the start of a sender's first receiver
    int32_t *time_before; // as the round began
} copy_state;

static int32_t busiest_of(const copy_state *state) {
    int32_t busiest = 0;
    for (int rank = 0; rank < state->table->ranks; rank++)
        busiest = epf_max(busiest, state->time[rank]);
    return busiest;
}

static int rank_of_slot(const epf_replica_table *table, int slot) {
    int run = table->slots / table->ranks, longer = table->slots % table->ranks;
    return slot < longer * (run + 1) ? slot / (run + 1) : (slot - longer) / run;
}

// The rank's first free spare slot as an index of [R, S], or -1.
static int free_spare(const copy_state *state, int rank) {
    int spare_slots = state->copies->spare_slots;
    for (int spare = rank * spare_slots; spare < (rank + 1) * spare_slots; spare++)
        if (state->copies->source_slot[spare] < 0)
            return spare;
    return -1;
}

// The maximum of (rows, lowest expert).
static void find_hottest(const copy_state *state) {
    const epf_replica_table *table = state->table;
    epf_fill_words(state->hot_rows, table->ranks, 0);
    for (int expert = 0; expert < table->experts; expert++) {
        for (int replica = table->first[expert]; replica < table->first[expert + 1]; replica++) {
            int rank = table->rank[replica], slot = table->slot[replica];
            if (state->slot_rows[slot] > state->hot_rows[rank]) {
                state->hot_rows[rank] = state->slot_rows[slot];
                state->hot_slot[rank] = slot;
                state->hottest[rank] = expert;
            }
        }
    }
}

// Tells whether any rank offers rows.
static bool set_amounts(const copy_state *state) {
    const epf_replica_table *table = state->table;
    int32_t cost = state->copies->copy_cost;
    int64_t total = 0;
    for (int rank = 0; rank < table->ranks; rank++)
        total += state->time[rank];
    int32_t mean = epf_div_up(total, table->live_ranks);
    int32_t limit = mean + epf_max(mean / TOLERANCE, cost);
    bool offered = false;
    for (int rank = 0; rank < table->ranks; rank++) {
        int32_t time = state->time_before[rank] = state->time[rank];
        state->amount[rank] = 0;
        if (time > limit && state->hot_rows[rank] > cost)
            state->amount[rank] = epf_min(time - mean, state->hot_rows[rank]);
        else if (time < mean && table->live[rank] && free_spare(state, rank) >= 0)
            state->amount[rank] = -epf_max(limit - cost - time, cost + 1);
        offered |= state->amount[rank] > 0;
    }
    return offered;
}

// Senders go by their times, so that the busiest is served first, and receivers by their room.
static void order(const copy_state *state) {
    const int32_t *amount = state->amount;
    for (int rank = 0; rank < state->table->ranks; rank++) {
        int sign = amount[rank] > 0 ? 1 : -1;
        int64_t start = 0;
        for (int other = 0; amount[rank] && other < state->table->ranks; other++) {
            int32_t ahead = sign * (state->time[other] - state->time[rank]);
            if (sign * amount[other] > 0 && (ahead > 0 || (ahead == 0 && other < rank)))
                start += (int64_t)sign * amount[other];
        }
        state->start[rank] = epf_min(start, NONE);
        state->partner[rank] = NONE;
    }
}

static void match(const copy_state *state) {
    for (int to = 0; to < state->table->ranks; to++) {
        for (int from = 0; state->amount[to] < 0 && from < state->table->ranks; from++) {
            int32_t offset = state->start[to] - state->start[from];
            if (offset >= 0 && offset < state->amount[from]) {
                state->partner[to] = from;
                state->partner[from] = epf_min(state->partner[from], state->start[to]);
            }
        }
    }
}

// Where the rank already has the expert: a slot of the plan, or P plus an index of [R, S]; or -1.
static int find_held(const copy_state *state, int rank, int expert) {
    const epf_replica_table *table = state->table;
    int spare_slots = state->copies->spare_slots;
    for (int replica = table->first[expert]; replica < table->first[expert + 1]; replica++) {
        if (table->rank[replica] == rank)
            return table->slot[replica];
        for (int spare = rank * spare_slots; spare < (rank + 1) * spare_slots; spare++)
            if (state->copies->source_slot[spare] == table->slot[replica])
                return table->slots + spare;
    }
    return -1;
}

// Tells whether the receiver took any rows.
static bool receive(const copy_state *state, int to, int from) {
    int held = find_held(state, to, state->hottest[from]);
    int32_t cost = held >= 0 ? 0 : state->copies->copy_cost;
    int32_t room = -state->amount[to];
    int32_t left = state->hot_rows[from] - (state->start[to] - state->partner[from]);
    int32_t rows = epf_min(room, left);
    // A small remainder is not worth a spare slot.
    bool remainder = rows < epf_min(room, state->hot_rows[from]) / 2;
    if (rows <= cost || remainder ||
        state->time_before[to] + cost + rows >= state->time_before[from])
        return false;
    if (held >= state->table->slots) {
        state->copies->rows[held - state->table->slots] += rows;
    } else if (held >= 0) {
        state->slot_rows[held] += rows;
    } else {
        int spare = free_spare(state, to);
        state->copies->source_slot[spare] = state->hot_slot[from];
        state->copies->rows[spare] = rows;
    }
    state->time[to] += cost + rows;
    state->slot_rows[state->hot_slot[from]] -= rows;
    state->time[from] -= rows;
    return true;
}

static bool copy_round(const copy_state *state) {
    find_hottest(state);
    if (!set_amounts(state))
        return false;
    order(state);
    match(state);
    bool moved = false;
    for (int to = 0; to < state->table->ranks; to++)
        if (state->amount[to] < 0 && state->partner[to] != NONE)
            moved |= receive(state, to, state->partner[to]);
    return moved;
}

static void take_back(const copy_state *state, int spare) {
    const epf_copy_args *copies = state->copies;
    int slot = copies->source_slot[spare];
    state->slot_rows[slot] += copies->rows[spare];
    state->time[rank_of_slot(state->table, slot)] += copies->rows[spare];
    state->time[spare / copies->spare_slots] -= copies->rows[spare] + copies->copy_cost;
    copies->source_slot[spare] = -1;
    copies->rows[spare] = 0;
}

// Each sender takes back the first of its copies that fits within `busiest`. Tells whether any did.
static bool prune_round(const copy_state *state, int32_t busiest) {
    const epf_replica_table *table = state->table;
    const epf_copy_args *copies = state->copies;
    epf_fill_words(state->partner, table->ranks, NONE);
    for (int spare = 0; spare < table->ranks * copies->spare_slots; spare++) {
        if (copies->source_slot[spare] < 0)
            continue;
        int from = rank_of_slot(table, copies->source_slot[spare]);
        if (state->time[from] + copies->rows[spare] <= busiest)
            state->partner[from] = epf_min(state->partner[from], spare);
    }
    bool pruned = false;
    for (int from = 0; from < table->ranks; from++) {
        if (state->partner[from] != NONE) {
            take_back(state, state->partner[from]);
            pruned = true;
        }
    }
    return pruned;
}

// The most rows on a rank, without the cost of its copies; NONE if there are no copies.
static int32_t most_rows_with_copies(const copy_state *state) {
    const epf_copy_args *copies = state->copies;
    int32_t most = 0, made = 0;
    for (int rank = 0, spare = 0; rank < state->table->ranks; rank++) {
        int32_t rows = state->time[rank];
        for (; spare < (rank + 1) * copies->spare_slots; spare++) {
            if (copies->source_slot[spare] >= 0) {
                rows -= copies->copy_cost;
                made++;
            }
        }
        most = epf_max(most, rows);
    }
    return made ? most : NONE;
}

static void clear_copies(const epf_replica_table *table, const epf_copy_args *copies) {
    epf_fill_words(copies->source_slot, table->ranks * copies->spare_slots, -1);
    epf_fill_words(copies->rows, table->ranks * copies->spare_slots, 0);
}

// Tells whether it made copies that are worth their cost.
static bool split_and_copy(epf_solve_args *args, const epf_copy_args *copies) {
    const epf_replica_table *table = args->table;
    copy_state state = {table, copies, args->slot_rows,
                        .time = epf_split_rows(args, FIRST_SPLIT_ROUNDS)};
    int32_t *workspace = args->workspace + table->ranks;
    int32_t **by_rank[] = {&state.hottest, &state.hot_slot, &state.hot_rows,   &state.amount,
                           &state.start,   &state.partner,  &state.time_before};
    for (size_t at = 0; at < EPF_COUNT_OF(by_rank); at++)
        *by_rank[at] = epf_take_words(&workspace, table->ranks);

    int32_t without_copies = busiest_of(&state);
    bool moved = true, pruned = true;
    for (int round = 0; moved && round < args->max_rounds; round++) {
        moved = copy_round(&state);
        args->rounds++;
        args->phases += 4;
    }
    int32_t busiest = busiest_of(&state);
    for (int round = 0; pruned && round < args->max_rounds; round++) {
        pruned = prune_round(&state, busiest);
        args->rounds++;
        args->phases += 2;
    }
    args->phases += 2;
    return without_copies - most_rows_with_copies(&state) > copies->copy_cost;
}

epf_status epf_solve_copies(epf_solve_args *args, const epf_copy_args *copies) {
    const epf_replica_table *table = args->table;
    EPF_REQUIRE(copies->spare_slots >= 0 && copies->spare_slots <= EPF_MAX_SPARE_SLOTS,
                "spare_slots is %d; it must be from 0 to %d", copies->spare_slots,
                EPF_MAX_SPARE_SLOTS);
    EPF_REQUIRE(copies->copy_cost >= 0, "copy_cost is %d; it must not be negative",
                copies->copy_cost);
    EPF_TRY(epf_solve_begin(args, (int64_t)copies->copy_cost * (copies->spare_slots + 1)));
    clear_copies(table, copies);
    if (copies->spare_slots && split_and_copy(args, copies))
        return EPF_OK;

    int32_t rounds_before = args->rounds;
    clear_copies(table, copies);
    args->rounds = 0;
    epf_split_rows(args, EPF_SPLIT_ROUNDS);
    args->rounds += rounds_before;
    return EPF_OK;
}
