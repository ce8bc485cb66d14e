// High-throughput combine. Where rows go home (to their token's rank) unchanged and lie in a
// zero-copy buffer, home reads them in place. Every other rank sums its rows into [token][slot] of
// a buffer in home's window.
#include "exchange/gpu/ht/rounds.cuh"
#include "exchange/gpu/launch.h"
#include "exchange/gpu/sums.cuh"

// A part is VECTORS vectors a lane, and BATCH rows are in flight at once. An expert's rank seldom
// has more than two rows for a token; home has one from each of its ranks.
constexpr int PARTIAL_VECTORS = 4, PARTIAL_BATCH = 2;
constexpr int HOME_VECTORS = 2, HOME_BATCH = 8;

// Each warp's own list, with room for the addends.
EPF_DEVICE summand *warp_summands() {
    __shared__ summand lists[WARPS][EPF_MAX_TOPK + 2 + HOME_BATCH];
    return lists[warp_id()];
}

template <epf_dtype DTYPE, bool ALIGNED, int VECTORS, int BATCH>
EPF_DEVICE void sum_part(int count, float start, int part, int row_bytes, char *result) {
    const summand *list = warp_summands();
    int offset = (part * VECTORS * WARP + lane_id()) * VECTOR;
    part_total<DTYPE, VECTORS> total;
    start_total(&total, start);
    warp_sync();
    FOR_EVERY (first, 0, count, BATCH) {
        uint4 loaded[BATCH][VECTORS];
#pragma unroll
        for (int nth = 0; nth < BATCH; nth++)
            load_part<ALIGNED, VECTORS>(loaded[nth], list[first + nth].row, offset,
                                        first + nth < count ? row_bytes : 0);
#pragma unroll
        for (int nth = 0; nth < BATCH; nth++)
            if (first + nth < count)
                add_to_total(&total, list[first + nth].weight, loaded[nth]);
    }
    warp_sync();
    store_total<ALIGNED>(&total, result, offset, row_bytes);
}

// Sends one part of a received token's results home. `slots` is the token's first in the window.
template <epf_dtype DTYPE, bool ALIGNED, typename LINK>
EPF_DEVICE void send_part_home(LINK link, const epf_step *step, const epf_sum *sum, int number,
                               epf_recv_token recv_token, epf_recv_choice recv_choice, int part,
                               char *slots) {
    summand *list = warp_summands();
    lane_mask local = warp_ballot(recv_choice.row >= 0);
    summand mine = {epf_row(sum->input, recv_choice.row), 1.0f};
    if (epf_rows_are_recv_tokens(step)) {
        mine = {epf_row(sum->input, number),
                sum->weighted ? sum_of_weights(local, recv_choice.weight) : 1.0f};
        local = 1;
    } else if (sum->weighted && !sum->invariant) {
        mine.weight = recv_choice.weight;
    }
    // An invariant row goes home alone, as a sum that starts at -0, which changes no bit of it.
    while (local) {
        lane_mask summed = sum->invariant ? local & -local : local;
        int slot = sum->invariant ? lowest_lane(local) : recv_token.ordinal;
        if (summed >> lane_id() & 1)
            list[count_lanes(summed & lanes_below())] = mine;
        sum_part<DTYPE, ALIGNED, PARTIAL_VECTORS, PARTIAL_BATCH>(
            count_lanes(summed), sum->invariant ? -0.0f : 0.0f, part, sum->row_bytes,
            slots + (int64_t)slot * sum->wire_bytes);
        if (part == 0 && lane_id() == 0)
            link.count_access(recv_token.source, sum->row_bytes);
        local &= ~summed;
    }
}

// A warp takes every `sharers`-th part of a row. Whole rows need the fewest look-ups, so warps
// share a row only where there are too few to go round.
EPF_DEVICE int sharers_of_row(int rows, int parts) {
    return min((2 * WARPS + rows - 1) / max(rows, 1), parts);
}

// `nth` counts the round's tokens.
EPF_DEVICE char *token_slots(const epf_comm *comm, const epf_sum *sum, const channel *own,
                             int round, int nth) {
    return round_buffer(comm, own, round) + (int64_t)nth * sum->slots * sum->wire_bytes;
}

template <epf_dtype DTYPE, bool ALIGNED, typename LINK>
EPF_DEVICE void send_round(LINK link, const epf_step *step, const epf_sum *sum, const channel *own,
                           int round) {
    const epf_comm *comm = &step->comm;
    round_recv_tokens found = find_round_recv_tokens(step, own, round, !sum->verbatim);
    int first_token = round_tokens(own, round, INT32_MAX).first;
    int rows = found.starts[comm->ranks], parts = parts_of_sum(sum, PARTIAL_VECTORS);
    for (part_iter iter = iter_over_block(sharers_of_row(rows, parts)); iter.row < rows;
         advance(&iter)) {
        int number = nth_recv_token(comm, found, iter.row);
        epf_recv_token recv_token = step->route.recv_tokens[number];
        epf_recv_choice recv_choice = stored_recv_choice(&step->route, number);
        char *slots = link.peer_pointer(
            recv_token.source, token_slots(comm, sum, own, round, recv_token.token - first_token));
        for (int part = iter.part; part < parts; part += iter.parts)
            send_part_home<DTYPE, ALIGNED>(link, step, sum, number, recv_token, recv_choice, part,
                                           slots);
    }
}

// The address of the row that returns for the lane's choice, if one does.
template <typename LINK>
EPF_DEVICE const char *find_row(LINK link, const epf_step *step, const epf_sum *sum,
                                const channel *own, epf_choice choice, char *slots, bool counted,
                                bool masks) {
    const epf_comm *comm = &step->comm;
    bool brings = brings_row(comm, sum, choice);
    int rank = epf_rank_of(comm, choice.expert);
    if (masks && brings && epf_is_masked(comm, rank))
        return comm->segment + comm->offsets.zero_row;
    if (!sum->verbatim || !brings)
        return returned_row(sum, choice, slots);
    int row = epf_remote_row(step, rank, &choice);
    const epf_zero_copy *zero_copy = &summary_from(comm, own, rank)->zero_copy;
    if (rank == comm->rank)
        return epf_row(sum->input, row);
    if (!zero_copy->rows)
        return returned_row(sum, choice, slots);
    if (counted)
        link.count_access(rank, sum->row_bytes, 0, sum->row_bytes);
    return epf_row({link.peer_pointer(rank) + zero_copy->rows, zero_copy->row_stride}, row);
}

template <epf_dtype DTYPE, bool ALIGNED, typename LINK>
EPF_DEVICE void receive_round(LINK link, const epf_step *step, const epf_sum *sum,
                              const channel *own, int round) {
    const epf_comm *comm = &step->comm;
    token_range range = round_tokens(own, round, step->route.tokens);
    int rows = range.end - range.first, parts = parts_of_sum(sum, HOME_VECTORS);
    bool masks = epf_own_state(comm)->masks;
    for (part_iter iter = iter_over_block(sharers_of_row(rows, parts)); iter.row < rows;
         advance(&iter)) {
        int token = range.first + iter.row;
        epf_choice choice = weighed_choice(&step->route, sum, token);
        char *slots = token_slots(comm, sum, own, round, iter.row);
        home_rows found = find_home_rows(comm, sum, choice);
        list_home_rows(comm, sum, token, choice, found,
                       find_row(link, step, sum, own, choice, slots, iter.part == 0, masks),
                       warp_summands());
        FOR_EVERY (part, iter.part, parts, iter.parts)
            sum_part<DTYPE, ALIGNED, HOME_VECTORS, HOME_BATCH>(
                found.count, 0.0f, part, sum->row_bytes, epf_row(sum->output, token));
    }
}

template <epf_dtype DTYPE, bool ALIGNED, typename LINK>
EPF_DEVICE bool ht_combine(LINK link, const epf_step *step, const epf_sum *sum, channel *own) {
    bool any_zero_copy = plan_row_rounds(step, (int64_t)sum->slots * sum->wire_bytes, own);
    auto send = [&](int round) {
        if (!sum->zero_copy.rows)
            send_round<DTYPE, ALIGNED>(link, step, sum, own, round);
    };
    auto receive = [&](int round) {
        receive_round<DTYPE, ALIGNED>(link, step, sum, own, round);
        return true;
    };
    if (!run_rounds(link, &step->comm, own, send, receive))
        return false;
    if (!any_zero_copy)
        return true;
    // A zero-copy input returns to the caller only when every peer has finished reading it.
    signal_round(link, &step->comm, own, own->rounds.count);
    return await_round(&step->comm, own, own->rounds.count);
}

template <epf_dtype DTYPE, bool ALIGNED>
EPF_KERNEL sum_rows(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_sum sum) {
    grid_dependency_wait();
    channel own = join_channel(&step);
    int tokens = step.route.tokens;
    if (!is_open(&step.comm))
        own.rounds = epf_plan_rounds(tokens, gridDim.x, INT32_MAX);
    else if (ht_combine<DTYPE, ALIGNED>(mapped_link<false>{&step}, &step, &sum, &own))
        return;
    for (int round = 0; round < own.rounds.count; round++) {
        token_range range = round_tokens(&own, round, tokens);
        for (int token = warp_id(); token < range.end - range.first; token += WARPS)
            warp_zero_row<ALIGNED>(epf_row(sum.output, range.first + token), sum.row_bytes);
    }
}

static const void *const kernels[][2] = {EPF_FLOAT_FORMS(sum_rows)};
const epf_kernel_list epf_ht_combine_kernels = EPF_KERNEL_LIST(kernels);

epf_status epf_cuda_ht_combine(const epf_step *step, const epf_sum *sum, epf_stream stream) {
    const void *arguments[] = {step, sum};
    EPF_TRY(epf_cuda_open_step(step, NULL, &sum->zero_copy, stream));
    return epf_launch_pdl(kernels[epf_form_index(sum->dtype)][sum->aligned], step, step->blocks,
                          round_recv_tokens_bytes(&step->comm), arguments, stream);
}
