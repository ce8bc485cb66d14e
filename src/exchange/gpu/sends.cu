// The sender's side of a receipt, from the choices in the route.
#include "exchange/gpu/choices.cuh"
#include "exchange/gpu/launch.h"
#include "exchange/gpu/recv_tokens.cuh"

EPF_DEVICE int node_of(const epf_comm *comm, int rank) {
    return ((const int32_t *)(comm->segment + comm->offsets.nodes))[rank];
}

// A warp writes a token's row of each mask as empty, and then marks where its choices go.
EPF_DEVICE void describe_token(const epf_step *step, const epf_receipt *receipt,
                               const int32_t *offsets, int token, epf_choice choice) {
    const epf_comm *comm = &step->comm;
    int64_t ranks_row = (int64_t)token * comm->ranks, nodes_row = (int64_t)token * comm->nodes;
    FOR_LANES (rank, comm->ranks) {
        if (receipt->token_ranks)
            receipt->token_ranks[ranks_row + rank] = 0;
        if (receipt->token_nodes && rank < comm->nodes)
            receipt->token_nodes[nodes_row + rank] = 0;
        store_if_given(receipt->token_rows, ranks_row + rank, -1);
    }
    if (receipt->lost_choices && lane_id() < step->route.topk) {
        int rank = epf_destination_of(comm, choice.expert);
        receipt->lost_choices[(int64_t)token * step->route.topk + lane_id()] =
            rank >= 0 && epf_is_masked(comm, rank);
    }
    warp_sync();
    if (!choice.first_on_rank)
        return;
    int rank = epf_rank_of(comm, choice.expert);
    store_if_given(receipt->send_tokens, offsets[rank] + choice.position, token);
    store_if_given(receipt->send_choices, offsets[rank] + choice.position,
                   token * step->route.topk + lane_id());
    if (receipt->token_ranks)
        receipt->token_ranks[ranks_row + rank] = 1;
    if (receipt->token_nodes)
        receipt->token_nodes[nodes_row + node_of(comm, rank)] = 1;
    if (receipt->token_rows)
        receipt->token_rows[ranks_row + rank] = step->route.remote_tokens[rank] + choice.position;
}

// One block counts the first `tokens`, in shared `counts` [nodes].
EPF_DEVICE void count_nodes(const epf_step *step, int tokens, int32_t *counts, int32_t *result) {
    const epf_comm *comm = &step->comm;
    int topk = step->route.topk;
    lane_map map = map_lanes(topk);
    FOR_THREADS (node, comm->nodes)
        counts[node] = 0;
    __syncthreads();
    for (int64_t first = warp_id() * map.warp_tokens; first < tokens;
         first += WARPS * map.warp_tokens) {
        int token = lane_token(map, (int)first, 0, tokens);
        epf_choice choice =
            token < tokens ? step->route.choices[token * topk + map.column] : no_choice();
        int node = choice.first_on_rank ? node_of(comm, epf_rank_of(comm, choice.expert)) : -1;
        if (is_first_on_rank(map, topk, compare_ranks(node, comm->nodes)))
            atomicAdd(&counts[node], 1);
    }
    __syncthreads();
    FOR_THREADS (node, comm->nodes)
        result[node] = counts[node];
}

EPF_KERNEL describe_sends(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_receipt receipt) {
    const epf_comm *comm = &step.comm;
    const epf_route *route = &step.route;
    int32_t *offsets = (int32_t *)dynamic_shared();
    bool routed = holds_routing(&step);
    if (warp_id() == 0) {
        FOR_LANES (rank, comm->ranks)
            offsets[rank] = routed ? route->send_counts[rank] : 0;
        warp_prefix_sum(offsets, comm->ranks);
    }
    __syncthreads();

    for (int64_t token = grid_warp(); token < route->tokens; token += grid_warps())
        describe_token(&step, &receipt, offsets, (int)token,
                       routed ? stored_choice(route, (int)token) : no_choice());
    for (int64_t unused = (int64_t)offsets[comm->ranks] + grid_thread();
         unused < route->tokens * min(comm->ranks, route->topk); unused += grid_threads()) {
        store_if_given(receipt.send_tokens, unused, -1);
        store_if_given(receipt.send_choices, unused, -1);
    }
    if (!is_last_block())
        return;
    for (int rank = threadIdx.x; rank <= comm->ranks; rank += THREADS) {
        store_if_given(receipt.send_offsets, rank, offsets[rank]);
        if (rank < comm->ranks)
            store_if_given(receipt.send_counts, rank, offsets[rank + 1] - offsets[rank]);
    }
    if (receipt.node_counts)
        count_nodes(&step, routed ? route->tokens : 0, offsets + comm->ranks + 1,
                    receipt.node_counts);
}

static const void *const kernels[] = {(const void *)describe_sends};
const epf_kernel_list epf_sends_kernels = EPF_KERNEL_LIST(kernels);

epf_status epf_cuda_describe_sends(const epf_step *step, const epf_receipt *receipt,
                                   epf_stream stream) {
    const void *arguments[] = {step, receipt};
    return epf_launch(kernels[0], step, epf_div_up(step->route.tokens, WARPS),
                      (step->comm.ranks + 1 + step->comm.nodes) * sizeof(int32_t), arguments,
                      stream);
}
