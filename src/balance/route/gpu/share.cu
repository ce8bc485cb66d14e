// The shared rule in one kernel of one block: it counts, makes a step of the group whose statistics
// are the counts, solves, and chooses the slots. The last warp sees to the step, and the others
// load the plan while the counts travel.
#include "balance/route/gpu/launch.h"
#include "balance/route/gpu/shared_rule.cuh"
#include "balance/route/gpu/tokens.cuh"
#include "exchange/gpu/handshake.cuh"

typedef mapped_link<true> peer_link;

// Ranks seldom come within one trip to memory of each other, and the slow path costs more than
// that.
constexpr int POLLS = 16;

// Dynamic shared memory holds the link's cache, the solver's memory, and a word for each expert.
EPF_INLINE int link_bytes(int ranks) {
    return (ranks * (int)sizeof(char *) + 15) / 16 * 16;
}

static int kernel_bytes(int experts, int slots, int ranks) {
    return link_bytes(ranks) + solver_bytes(experts, slots, ranks) + experts * (int)sizeof(int32_t);
}

EPF_DEVICE void send_counts(peer_link link, const epf_rule_call &call, uint64_t step_id,
                            const int32_t *own, bool ready) {
    const epf_comm *comm = &link.step->comm;
    int32_t *place = epf_statistics_of(comm, step_id, comm->rank);
    EPF_FOR_EACH (expert, call.ids.experts) {
        int32_t tokens = own[expert];
#pragma unroll 4
        for (int rank = 0; rank < (ready ? comm->ranks : 0); rank++)
            link.send_buffer(rank, place)[expert] = tokens;
    }
}

EPF_KERNEL share_and_route(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_rule_call call,
                           unsigned reciprocal) {
    const epf_comm *comm = &step.comm;
    const int experts = call.ids.experts;
    peer_link link = {&step};
    char *shared = dynamic_shared() + link_bytes(call.ranks);
    solver_memory memory = lay_out_solver(&call, shared);
    uint4 *maps = (uint4 *)memory.workspace;
    // First this rank's tokens of each expert, and then those of lower ranks.
    int32_t *tokens = (int32_t *)(shared + solver_bytes(&call));
    __shared__ uint64_t step_id;
    prefetch_table(&call);
    EPF_FOR_EACH (expert, experts) {
        maps[expert] = {};
        tokens[expert] = 0;
    }
    grid_dependency_wait();

    token_span span = open_span(call.ids, 0, (int)call.ids.tokens, reciprocal);
    uint32_t masks = *call.masks;
    int32_t can_match = call.table.header->can_match;
    handshake own = {epf_make_step_ctx(&step, {})};
    bool ready = true;
    if (is_last_warp()) {
        own = load_handshake(&step, counter_cell(&step, step.counter_cell));
        ready = begin_step(link, &own, true);
        if (lane_id() == 0)
            step_id = own.ctx.counter.step;
    }
    ready = __syncthreads_and(ready); // The peers may be written to.

    count_span(call.ids, span, maps, tokens);
    send_counts(link, call, step_id, tokens, ready);
    if (is_last_warp() && ready)
        put_summaries(link, &own.ctx, NULL);
    __syncthreads(); // The counts are written, so the summaries may follow them.

    if (is_last_warp() && ready)
        signal_summaries(link, &own.ctx, experts, NULL);
    matching_memory matching = lay_out_matching(&call, memory.workspace);
    lane_experts movable = open_matching(&call, matching, memory.slot_rows);
    epf_replica_table table = load_table(&call, memory, masks);
    if (is_last_warp()) {
        ready = ready && await_summaries<POLLS>(&own);
        if (lane_id() == 0)
            *counter_cell(&step, step.counter_cell) = own.ctx.counter;
    }
    ready = __syncthreads_and(ready); // All ranks' counts are here.
    // Only now, since the next kernel's blocks would hold SMs that a peer on this GPU may need.
    launch_dependents();

    const int32_t *gathered = epf_statistics_of(comm, step_id, 0);
    EPF_FOR_EACH (expert, experts) {
        summed_rows sums = {};
        if (ready)
            sums = sum_over_ranks(&call, gathered + expert, comm->max_statistics);
        add_load(call.ids, expert, tokens[expert]);
        memory.rows[expert] = sums.all;
        tokens[expert] = sums.earlier;
    }
    epf_solve_args args = solve_args_of(&table, memory);
    if (solve_shared(&call, &args, matching, movable, can_match && !masks, false)) {
        FOR_EVERY (tile, 0, span.end, TILE_TOKENS)
            store_tile(call.ids, span, tile,
                       [&](int expert, int) { return matching.chosen[expert]; });
        return;
    }
    EPF_FOR_EACH (expert, experts)
        maps[expert] = {};
    __syncthreads();
    map_span(call, span, maps, tokens, memory.slot_rows);
}

epf_status epf_share_and_route_cuda(const epf_rule_call *call, const epf_step *step,
                                    epf_stream stream) {
    unsigned reciprocal = reciprocal_of_topk(call->ids.topk);
    const void *arguments[] = {step, call, &reciprocal};
    return epf_launch_pdl((const void *)share_and_route, step, 1,
                          kernel_bytes(call->ids.experts, call->ids.slot_count, call->ranks),
                          arguments, stream);
}

epf_status epf_share_cuda_preload(void) {
    const void *kernels[] = {(const void *)share_and_route};
    return epf_gpu_preload(
        EPF_KERNEL_LIST(kernels),
        kernel_bytes(EPF_MAX_SOLVED_SLOTS, EPF_MAX_SOLVED_SLOTS, EPF_MAX_SOLVED_RANKS));
}
