// The shared rule's solver, as epf_solve_shared chooses it: the matching, or else decode's rounds.
#ifndef EPF_BALANCE_ROUTE_GPU_SHARED_RULE_CUH
#define EPF_BALANCE_ROUTE_GPU_SHARED_RULE_CUH

#include "balance/route/gpu/matching.cuh"
#include "balance/solve/decode.h"

// In the solver's workspace, which the rounds take over if they run.
struct matching_memory {
    int32_t *chosen; // [E]: each expert's slot
    int32_t *start;  // [E]: the rank of its fixed choice
    int32_t *time;   // [R]
};

EPF_DEVICE matching_memory lay_out_matching(const epf_rule_call *call, int32_t *workspace) {
    return {workspace, workspace + call->ids.experts, workspace + 2 * call->ids.experts};
}

// The warp that matches has few experts of its own, or none.
EPF_DEVICE bool is_matching_warp() {
    return warp_id() == (int)blockDim.x / WARP - 2;
}

// A barrier must follow.
EPF_DEVICE lane_experts open_matching(const epf_rule_call *call, const matching_memory &memory) {
    lane_experts movable = {};
    if (is_matching_warp())
        movable = load_movable(&call->table);
    EPF_FOR_EACH (expert, call->ids.experts) {
        epf_fixed_choice choice = call->table.choices[expert];
        memory.chosen[expert] = choice.slot;
        memory.start[expert] = choice.rank;
    }
    epf_fill_shared(memory.time, call->ranks, 0);
    return movable;
}

// Each expert's rows need to be complete only for its own thread. True: `memory.chosen` has the
// answer. False: `args->slot_rows` has. It ends in a barrier.
EPF_DEVICE bool solve_shared(const epf_rule_call *call, epf_solve_args *args,
                             const matching_memory &memory, const lane_experts &movable,
                             bool can_match) {
    bool hot = false;
    EPF_FOR_EACH (expert, call->ids.experts) {
        int32_t rows = args->rows[expert];
        hot |= epf_is_hot(rows, epf_replicas_of(args->table, expert), call->weight_rows);
        if (rows)
            epf_add_to(&memory.time[memory.start[expert]], max(rows, call->weight_rows));
    }
    if (epf_barrier_or(hot || !can_match)) {
        args->max_rounds = EPF_DECODE_ROUNDS;
        epf_decode_phases(args, call->weight_rows, call->table.shares);
        return false;
    }
    if (is_matching_warp())
        match_experts(movable, args->table, args->rows, memory.time, call->weight_rows,
                      memory.chosen);
    epf_barrier();
    return true;
}

#endif
