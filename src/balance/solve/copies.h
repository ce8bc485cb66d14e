// Prefill with copies of hot experts in spare slots, as phases for both back ends.
//
// It starts from each slot's rows, and does not ask which slots hold the same expert. A rank's time
// is its rows and the cost of the copies that it gets. Ranks above the *limit*, just over the mean
// time, send rows to ranks below the mean. A round has four phases:
//
//   1. Offer  (a thread a rank)      Each rank finds its slot with the most rows.
//   2. Order  (8 threads a rank)     Senders' offers are laid end to end by a prefix sum, and so is
//                                    the receivers' room.
//   3. Match  (8 threads a rank)     A receiver takes the sender in whose offer its room begins, so
//                                    one hot expert can fill many ranks at once.
//   4. Copy   (a thread a receiver)  It fills all its room, even if that takes the sender below the
//                                    mean: the sender has its own spare slots, and receives in a
//                                    later round.
//
// Then rounds of two phases take back the copies that the busiest time does not depend on. If what
// is left saves no more than a copy costs, all are taken back.
#ifndef EPF_BALANCE_SOLVE_COPIES_H
#define EPF_BALANCE_SOLVE_COPIES_H

#include "balance/solve/phases.h"

#define EPF_COPY_TOLERANCE 128 // the limit is above the mean by one part in this many
#define EPF_COPY_THREADS_PER_RANK 8
#define EPF_NO_PARTNER INT32_MAX
#define EPF_COPY_WORKSPACE_WORDS(ranks) (7 * (ranks) + 1)

// All rows, and `cost` for each of R x (S + 1), sum to at most 2^30. No sum below then overflows.
typedef struct epf_copy_problem {
    int32_t ranks, live_ranks, slots, spare_slots;
    int32_t cost, max_rounds;
    const int32_t *live; // [R]: 0 for a masked rank, whose slots have no rows
    int32_t *slot_rows;  // [P]: loses the rows of the copies
    // [R, S], written: the slot that is copied here, or -1; and the copy's rows.
    int32_t *sources, *rows;
    int32_t *workspace;
} epf_copy_problem;

typedef struct epf_copy_state {
    epf_copy_problem problem;
    // [R]
    int32_t *time;
    int32_t *hot_slot, *hot_rows; // the rank's slot with the most rows
    int32_t *amount;              // a sender's offer; or a receiver's room, negated
    int32_t *start;               // of the amount, in the prefix sum
    int32_t *partner;             // a receiver's sender; or the start of a sender's first receiver
    int32_t *time_before;         // as the round began
    int32_t *total_time;          // one word
} epf_copy_state;

// The inverse of epf_run_start.
EPF_INLINE int epf_rank_of_slot(int slots, int ranks, int slot) {
    int run = slots / ranks, longer = slots % ranks;
    return slot < longer * (run + 1) ? slot / (run + 1) : (slot - longer) / run;
}

// The rank's first spare slot that holds `source`, as an index of [R, S]; or -1.
EPF_PHASE int epf_find_spare(const epf_copy_problem *problem, int rank, int source) {
    for (int spare = rank * problem->spare_slots; spare < (rank + 1) * problem->spare_slots;
         spare++)
        if (problem->sources[spare] == source)
            return spare;
    return -1;
}

EPF_PHASE void epf_begin_copies(const epf_copy_state *state) {
    const epf_copy_problem *problem = &state->problem;
    EPF_FOR_EACH (spare, problem->ranks * problem->spare_slots) {
        problem->sources[spare] = -1;
        problem->rows[spare] = 0;
    }
    epf_fill_shared(state->total_time, 1, 0);
    epf_barrier();
    EPF_FOR_EACH (rank, problem->ranks) {
        int32_t time = 0, end = epf_run_start(problem->slots, problem->ranks, rank + 1);
        for (int slot = epf_run_start(problem->slots, problem->ranks, rank); slot < end; slot++)
            time += problem->slot_rows[slot];
        state->time[rank] = time;
        epf_add_to(state->total_time, time);
    }
    epf_barrier();
}

// Tells whether any rank offers rows.
EPF_PHASE bool epf_offer_rows(const epf_copy_state *state) {
    const epf_copy_problem *problem = &state->problem;
    bool offered = false;
    EPF_FOR_EACH (rank, problem->ranks) {
        int32_t hot_rows = 0, hot_slot = 0;
        int end = epf_run_start(problem->slots, problem->ranks, rank + 1);
        for (int slot = epf_run_start(problem->slots, problem->ranks, rank); slot < end; slot++) {
            int32_t rows = problem->slot_rows[slot];
            hot_slot = rows > hot_rows ? slot : hot_slot;
            hot_rows = rows > hot_rows ? rows : hot_rows;
        }
        int32_t cost = problem->cost, time = state->time[rank], amount = 0;
        // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): the rank that solves is live.
        int32_t mean = (*state->total_time + problem->live_ranks - 1) / problem->live_ranks;
        int32_t limit = mean + (int32_t)epf_max(mean / EPF_COPY_TOLERANCE, cost);
        if (time > limit && hot_rows > cost)
            amount = (int32_t)epf_min(time - mean, hot_rows);
        else if (time < mean && problem->live[rank] && epf_find_spare(problem, rank, -1) >= 0)
            amount = -(int32_t)epf_max(limit - cost - time, cost + 1);
        state->hot_slot[rank] = hot_slot;
        state->hot_rows[rank] = hot_rows;
        state->time_before[rank] = time;
        state->amount[rank] = amount;
        state->start[rank] = 0;
        state->partner[rank] = EPF_NO_PARTNER;
        offered |= amount > 0;
    }
    return epf_barrier_or(offered);
}

// Senders go by their times, so that the busiest is served first, and receivers by their room.
EPF_PHASE void epf_order_amounts(const epf_copy_state *state) {
    int ranks = state->problem.ranks;
    EPF_FOR_EACH (at, ranks * EPF_COPY_THREADS_PER_RANK) {
        int rank = at / EPF_COPY_THREADS_PER_RANK;
        int32_t sign = (state->amount[rank] > 0) - (state->amount[rank] < 0);
        int32_t time = state->time[rank], start = 0;
        for (int other = at % EPF_COPY_THREADS_PER_RANK; sign && other < ranks;
             other += EPF_COPY_THREADS_PER_RANK) {
            int32_t ahead = sign * (state->time[other] - time) + (other < rank);
            int32_t amount = sign * state->amount[other];
            start += ahead > 0 && amount > 0 ? amount : 0;
        }
        if (start)
            epf_add_to(&state->start[rank], start);
    }
    epf_barrier();
}

EPF_PHASE void epf_match_ranks(const epf_copy_state *state) {
    int ranks = state->problem.ranks;
    EPF_FOR_EACH (at, ranks * EPF_COPY_THREADS_PER_RANK) {
        int to = at / EPF_COPY_THREADS_PER_RANK, sender = -1;
        int32_t start = state->start[to];
        bool receives = state->amount[to] < 0;
        for (int from = at % EPF_COPY_THREADS_PER_RANK; receives && from < ranks;
             from += EPF_COPY_THREADS_PER_RANK) {
            int32_t offset = start - state->start[from], offer = state->amount[from];
            sender = offset >= 0 && offset < offer ? from : sender;
        }
        if (sender >= 0) {
            state->partner[to] = sender;
            epf_lower_to(&state->partner[sender], start);
        }
    }
    epf_barrier();
}

// Tells whether the receiver took any rows.
EPF_PHASE bool epf_receive_rows(const epf_copy_state *state, int to, int from) {
    const epf_copy_problem *problem = &state->problem;
    int slot = state->hot_slot[from], held = epf_find_spare(problem, to, slot);
    int32_t cost = held >= 0 ? 0 : problem->cost, room = -state->amount[to];
    int32_t left = state->hot_rows[from] - (state->start[to] - state->partner[from]);
    int32_t rows = (int32_t)epf_min(room, left);
    // A small remainder is not worth a spare slot.
    bool remainder = rows < epf_min(room, state->hot_rows[from]) / 2;
    if (rows <= cost || remainder ||
        state->time_before[to] + cost + rows >= state->time_before[from])
        return false;
    int spare = held >= 0 ? held : epf_find_spare(problem, to, -1);
    problem->sources[spare] = slot;
    problem->rows[spare] += rows;
    state->time[to] += cost + rows;
    epf_add_to(&problem->slot_rows[slot], -rows);
    epf_add_to(&state->time[from], -rows);
    epf_add_to(state->total_time, cost);
    return true;
}

EPF_PHASE bool epf_copy_round(const epf_copy_state *state) {
    if (!epf_offer_rows(state))
        return false;
    epf_order_amounts(state);
    epf_match_ranks(state);
    bool moved = false;
    EPF_FOR_EACH (to, state->problem.ranks)
        if (state->amount[to] < 0 && state->partner[to] != EPF_NO_PARTNER)
            moved |= epf_receive_rows(state, to, state->partner[to]);
    return epf_barrier_or(moved);
}

// Leaves the sender's time to the caller.
EPF_PHASE void epf_take_copy_back(const epf_copy_state *state, int spare) {
    const epf_copy_problem *problem = &state->problem;
    epf_add_to(&problem->slot_rows[problem->sources[spare]], problem->rows[spare]);
    epf_add_to(&state->time[spare / problem->spare_slots], -problem->rows[spare] - problem->cost);
    problem->sources[spare] = -1;
    problem->rows[spare] = 0;
}

// Each sender takes back the first of its copies that fits within `busiest`. Tells whether any did.
// It finds and leaves no partners.
EPF_PHASE bool epf_prune_round(const epf_copy_state *state, int32_t busiest) {
    const epf_copy_problem *problem = &state->problem;
    bool found = false;
    EPF_FOR_EACH (spare, problem->ranks * problem->spare_slots) {
        if (problem->sources[spare] < 0)
            continue;
        int from = epf_rank_of_slot(problem->slots, problem->ranks, problem->sources[spare]);
        if (state->time[from] + problem->rows[spare] <= busiest) {
            epf_lower_to(&state->partner[from], spare);
            found = true;
        }
    }
    if (!epf_barrier_or(found))
        return false;
    EPF_FOR_EACH (from, problem->ranks) {
        int spare = state->partner[from];
        if (spare == EPF_NO_PARTNER)
            continue;
        epf_add_to(&state->time[from], problem->rows[spare]);
        epf_take_copy_back(state, spare);
        state->partner[from] = EPF_NO_PARTNER;
    }
    epf_barrier();
    return true;
}

// The most rows on a rank, without the cost of its copies.
EPF_PHASE int32_t epf_most_rows(const epf_copy_state *state) {
    const epf_copy_problem *problem = &state->problem;
    EPF_FOR_EACH (rank, problem->ranks) {
        int32_t rows = state->time[rank];
        for (int spare = 0; spare < problem->spare_slots; spare++)
            rows -= problem->sources[rank * problem->spare_slots + spare] >= 0 ? problem->cost : 0;
        state->time_before[rank] = rows;
    }
    epf_barrier();
    return epf_largest(state->time_before, problem->ranks);
}

typedef struct epf_copy_effort {
    int32_t rounds, phases;
} epf_copy_effort;

// A barrier must have followed the last write to the problem's arrays, and one ends this.
EPF_PHASE epf_copy_effort epf_copy_phases(epf_copy_problem problem) {
    int32_t *words = problem.workspace;
    int64_t ranks = problem.ranks;
    const epf_copy_state state = {problem,           words,
                                  words + ranks,     words + 2 * ranks,
                                  words + 3 * ranks, words + 4 * ranks,
                                  words + 5 * ranks, words + 6 * ranks,
                                  words + 7 * ranks};
    epf_copy_effort effort = {0, 5};
    epf_begin_copies(&state);
    int32_t without_copies = epf_largest(state.time, problem.ranks);
    bool moved = true, pruned = true;
    for (int round = 0; moved && round < problem.max_rounds; round++) {
        moved = epf_copy_round(&state);
        effort.rounds++;
        effort.phases += 4;
    }
    int32_t busiest = epf_largest(state.time, problem.ranks);
    epf_fill_shared(state.partner, problem.ranks, EPF_NO_PARTNER);
    epf_barrier();
    for (int round = 0; pruned && round < problem.max_rounds; round++) {
        pruned = epf_prune_round(&state, busiest);
        effort.rounds++;
        effort.phases += 2;
    }
    bool pays = without_copies - epf_most_rows(&state) > problem.cost;
    EPF_FOR_EACH (spare, pays ? 0 : problem.ranks * problem.spare_slots)
        if (problem.sources[spare] >= 0)
            epf_take_copy_back(&state, spare);
    epf_barrier();
    return effort;
}

#endif
