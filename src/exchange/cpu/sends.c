// The sender's side of a receipt.
#include "exchange/cpu/receipt.h"
#include "exchange/cpu/routing.h"
#include "exchange/cpu/steps.h"

#include <string.h>

static void describe_nothing(const epf_step *step, const epf_receipt *receipt) {
    const epf_comm *comm = &step->comm;
    int64_t tokens = step->route.tokens;
    int64_t most_sends = tokens * epf_min(comm->ranks, step->route.topk);
    epf_fill_if_given(receipt->send_counts, 0, comm->ranks, 0);
    epf_fill_if_given(receipt->send_offsets, 0, comm->ranks + 1, 0);
    epf_fill_if_given(receipt->send_tokens, 0, most_sends, -1);
    epf_fill_if_given(receipt->send_choices, 0, most_sends, -1);
    epf_fill_if_given(receipt->token_rows, 0, tokens * comm->ranks, -1);
    epf_fill_if_given(receipt->node_counts, 0, comm->nodes, 0);
    if (receipt->token_ranks)
        memset(receipt->token_ranks, 0, (size_t)(tokens * comm->ranks));
    if (receipt->token_nodes)
        memset(receipt->token_nodes, 0, (size_t)(tokens * comm->nodes));
    if (receipt->lost_choices)
        memset(receipt->lost_choices, 0, (size_t)(tokens * step->route.topk));
}

// `offsets` [R] are where each rank's tokens begin among the sends.
static void describe_token(const epf_step *step, const epf_receipt *receipt, const int32_t *offsets,
                           int64_t token) {
    const epf_comm *comm = &step->comm;
    const epf_route *route = &step->route;
    const epf_choice *choices = epf_choices_of(route, token);
    const int32_t *node_of = (const int32_t *)(comm->segment + comm->offsets.nodes);
    int32_t nodes[EPF_MAX_TOPK];
    int sends = 0;
    for (int k = 0; k < route->topk; k++) {
        if (receipt->lost_choices && epf_is_sent(comm, &choices[k]))
            receipt->lost_choices[token * route->topk + k] =
                epf_is_masked(comm, epf_rank_of(comm, choices[k].expert));
        if (!choices[k].first_on_rank)
            continue;
        int peer = epf_rank_of(comm, choices[k].expert);
        int32_t position = choices[k].position;
        epf_store_if_given(receipt->send_tokens, offsets[peer] + position, (int32_t)token);
        epf_store_if_given(receipt->send_choices, offsets[peer] + position,
                           (int32_t)token * route->topk + k);
        if (receipt->token_ranks)
            receipt->token_ranks[token * comm->ranks + peer] = 1;
        if (receipt->token_rows)
            receipt->token_rows[token * comm->ranks + peer] = route->remote_tokens[peer] + position;

        int32_t node = node_of[peer];
        bool counted = false;
        for (int earlier = 0; earlier < sends; earlier++)
            counted |= nodes[earlier] == node;
        nodes[sends++] = node;
        if (receipt->node_counts)
            receipt->node_counts[node] += !counted;
        if (receipt->token_nodes)
            receipt->token_nodes[token * comm->nodes + node] = 1;
    }
}

epf_status epf_cpu_describe_sends(const epf_step *step, const epf_receipt *receipt,
                                  epf_stream stream) {
    (void)stream;
    describe_nothing(step, receipt);
    if (!epf_handle_has_routing(step))
        return EPF_OK;

    int32_t offsets[EPF_MAX_RANKS + 1] = {0};
    for (int peer = 0; peer < step->comm.ranks; peer++) {
        offsets[peer + 1] = offsets[peer] + step->route.send_counts[peer];
        epf_store_if_given(receipt->send_counts, peer, step->route.send_counts[peer]);
        epf_store_if_given(receipt->send_offsets, peer + 1, offsets[peer + 1]);
    }
    for (int64_t token = 0; token < step->route.tokens; token++)
        describe_token(step, receipt, offsets, token);
    return EPF_OK;
}
