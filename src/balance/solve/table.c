// The table of replicas, and the checks of a solver's arguments.
#include "balance/solve/internal.h"
#include "core/status.h"

#include <epflow/planner.h>
#include <inttypes.h>

size_t epf_replica_table_words(int experts, int slots, int ranks) {
    return (size_t)experts + 1 + 2 * (size_t)slots + (size_t)ranks;
}

size_t epf_solve_workspace_words(const epf_replica_table *table) {
    return EPF_SOLVE_RANK_ARRAYS * (size_t)table->ranks +
           EPF_SOLVE_EXPERT_ARRAYS * (size_t)table->experts;
}

static epf_status check_plan(int experts, int slots, int ranks, const int32_t *slot_to_expert) {
    EPF_REQUIRE(experts >= 1 && experts <= EPF_MAX_EXPERTS,
                "experts is %d; it must be from 1 to %d", experts, EPF_MAX_EXPERTS);
    EPF_REQUIRE(slots >= 1 && slots <= EPF_PLAN_MAX_SLOTS, "slots is %d; it must be from 1 to %d",
                slots, EPF_PLAN_MAX_SLOTS);
    EPF_REQUIRE(ranks >= 1 && ranks <= EPF_MAX_RANKS, "ranks is %d; it must be from 1 to %d", ranks,
                EPF_MAX_RANKS);
    for (int slot = 0; slot < slots; slot++)
        EPF_REQUIRE(slot_to_expert[slot] >= EPF_NO_EXPERT && slot_to_expert[slot] < experts,
                    "slot_to_expert is %d in slot %d; it must be -1 or one of the %d experts",
                    slot_to_expert[slot], slot, experts);
    return EPF_OK;
}

// Advances `next[expert]` for each replica, and lists it there unless `slot_of` is NULL.
static void list_replicas(const epf_replica_table *table, const int32_t *slot_to_expert,
                          int32_t *next, int32_t *slot_of, int32_t *rank_of) {
    int16_t latest_rank[EPF_MAX_EXPERTS];
    for (int expert = 0; expert < table->experts; expert++)
        latest_rank[expert] = -1;
    for (int rank = 0, slot = 0; rank < table->ranks; rank++) {
        for (; slot < epf_run_start(table->slots, table->ranks, rank + 1); slot++) {
            int expert = slot_to_expert[slot];
            if (!table->live[rank] || expert == EPF_NO_EXPERT || latest_rank[expert] == rank)
                continue;
            latest_rank[expert] = (int16_t)rank;
            int replica = next[expert]++;
            if (slot_of) {
                slot_of[replica] = slot;
                rank_of[replica] = rank;
            }
        }
    }
}

epf_status epf_replica_table_build(int experts, int slots, int ranks, const int32_t *slot_to_expert,
                                   const bool *masked, int32_t *memory, epf_replica_table *table) {
    EPF_TRY(check_plan(experts, slots, ranks, slot_to_expert));
    int32_t *first = epf_take_words(&memory, experts + 1);
    int32_t *slot_of = epf_take_words(&memory, slots);
    int32_t *rank_of = epf_take_words(&memory, slots);
    int32_t *live = epf_take_words(&memory, ranks);
    int live_ranks = 0;
    for (int rank = 0; rank < ranks; rank++) {
        live[rank] = !masked || !masked[rank];
        live_ranks += live[rank];
    }
    EPF_REQUIRE(live_ranks > 0, "all %d ranks are masked; at least one must be live", ranks);
    *table = (epf_replica_table){experts, slots, ranks, live_ranks, first, slot_of, rank_of, live};

    // first[e + 1] is expert e's count, then its beginning, and after listing its end.
    epf_fill_words(first, experts + 1, 0);
    list_replicas(table, slot_to_expert, first + 1, NULL, NULL);
    for (int expert = 0, listed = 0; expert < experts; expert++) {
        int count = first[expert + 1];
        first[expert + 1] = listed;
        listed += count;
    }
    list_replicas(table, slot_to_expert, first + 1, slot_of, rank_of);
    return EPF_OK;
}

epf_status epf_solve_begin(epf_solve_args *args, int64_t extra_time) {
    const epf_replica_table *table = args->table;
    EPF_REQUIRE(args->max_rounds >= 0, "max_rounds is %d; it must not be negative",
                args->max_rounds);
    int64_t total = 0, unplaced = 0;
    for (int expert = 0; expert < table->experts; expert++) {
        EPF_REQUIRE(args->rows[expert] >= 0, "rows is %d for expert %d; it must not be negative",
                    args->rows[expert], expert);
        total += args->rows[expert];
        unplaced += epf_replicas_of(table, expert) ? 0 : args->rows[expert];
    }
    EPF_REQUIRE(total + extra_time <= INT32_MAX / 2,
                "%" PRId64 " rows and costs of %" PRId64 " rows must together be at most %d", total,
                extra_time, INT32_MAX / 2);
    epf_fill_words(args->slot_rows, table->slots, 0);
    args->unplaced_rows = (int32_t)unplaced;
    args->rounds = 0;
    args->phases = 0;
    return EPF_OK;
}
