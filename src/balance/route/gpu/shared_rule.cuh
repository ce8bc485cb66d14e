// The shared rule's solver, as epf_solve_shared chooses it: the matching, or else decode's rounds.
#ifndef EPF_BALANCE_ROUTE_GPU_SHARED_RULE_CUH
#define EPF_BALANCE_ROUTE_GPU_SHARED_RULE_CUH

#include "balance/route/gpu/matching.cuh"
#include "balance/solve/decode.h"

// In the solver's workspace, which the rounds take over if they run.
struct matching_memory {
    int32_t *chosen; // [E]: each expert's slot
    int32_t *start;  // [E]: the rank of its fixed choice
    int32_t *times;  // [2][R], as match_experts takes them
};

EPF_DEVICE matching_memory lay_out_matching(const epf_rule_call *call, int32_t *workspace) {
    return {workspace, workspace + call->ids.experts, workspace + 2 * call->ids.experts};
}

// The warp that matches has few experts of its own, or none.
EPF_DEVICE bool is_matching_warp() {
    return uniform_warp_id() == (int)blockDim.x / WARP - 2;
}

// A barrier must follow.
EPF_DEVICE lane_experts open_matching(const epf_rule_call *call, const matching_memory &memory,
                                      int32_t *slot_rows) {
    lane_experts movable = {};
    if (is_matching_warp())
        movable = load_movable(&call->table);
    EPF_FOR_EACH (expert, call->ids.experts) {
        epf_fixed_choice choice = call->table.choices[expert];
        memory.chosen[expert] = choice.slot;
        memory.start[expert] = choice.rank;
    }
    epf_fill_shared(memory.times, 2 * call->ranks, 0);
    epf_fill_shared(slot_rows, call->ids.slot_count, 0);
    return movable;
}

// Each expert's rows need to be complete only for its own thread. True: no expert is split, and
// `memory.chosen` has the answer. False: `args->slot_rows` has. It ends in a barrier.
EPF_DEVICE bool solve_shared(const epf_rule_call *call, epf_solve_args *args,
                             const matching_memory &memory, const lane_experts &movable,
                             bool can_match, bool needs_slot_rows) {
    const epf_replica_table *table = args->table;
    int32_t weight_rows = call->weight_rows;
    if (!can_match) {
        args->max_rounds = EPF_DECODE_ROUNDS;
        epf_decode_phases(args, weight_rows, call->table.shares);
        return false;
    }
    EPF_FOR_EACH (expert, table->experts) {
        int32_t rows = args->rows[expert], replicas = epf_replicas_of(table, expert);
        int32_t *time = memory.times + (replicas > 1 && rows <= weight_rows ? table->ranks : 0);
        if (epf_is_hot(rows, replicas, weight_rows)) {
            epf_place_hot(table, expert, rows, memory.chosen[expert], call->table.shares,
                          weight_rows, args->slot_rows, memory.times);
            needs_slot_rows = true;
        } else if (rows) {
            epf_add_to(&time[memory.start[expert]], max(rows, weight_rows));
        }
    }
    needs_slot_rows = epf_barrier_or(needs_slot_rows);
    if (is_matching_warp())
        match_experts(movable, table, args->rows, memory.times, weight_rows, memory.chosen);
    epf_barrier();
    if (!needs_slot_rows)
        return true;
    EPF_FOR_EACH (expert, table->experts)
        if (!epf_is_hot(args->rows[expert], epf_replicas_of(table, expert), weight_rows))
            args->slot_rows[memory.chosen[expert]] = args->rows[expert];
    epf_barrier();
    return false;
}

#endif
