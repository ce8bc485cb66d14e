// High-throughput combine. A rank sums its rows of a token into [token][slot] of a buffer in the
// window of the token's home rank. Where that would move the same bytes over the link, home reads
// the input in place instead: its own rank's rows, and in a peer's zero-copy buffer those that go
// home unchanged, or that are their token's only one on that rank.
#include "exchange/gpu/ht/rounds.cuh"
#include "exchange/gpu/launch.h"
#include "exchange/gpu/sums.cuh"

// A part is VECTORS vectors a lane, and BATCH rows are in flight at once. An expert's rank seldom
// has more than two rows for a token; home has one from each of its ranks.
constexpr int PARTIAL_VECTORS = 4, PARTIAL_BATCH = 2;
constexpr int HOME_VECTORS = 2, HOME_BATCH = 8;

// A summand's `base`, for the terms of a rank's sum that home makes in that rank's stead. It is
// rounded as it would have been for the window, so results do not depend on who made it.
constexpr int RANK_TERM = -2, LAST_RANK_TERM = -3;

EPF_DEVICE bool home_makes_rank_sums(const epf_step *step, const epf_sum *sum) {
    return !sum->verbatim && !epf_rows_are_recv_tokens(step);
}

// Each warp's own list, with room for the addends.
EPF_DEVICE summand *warp_summands() {
    __shared__ summand lists[WARPS][EPF_MAX_TOPK + 2 + HOME_BATCH];
    return lists[warp_id()];
}

template <epf_dtype DTYPE, int VECTORS>
EPF_DEVICE void add_rank_term(part_total<DTYPE, VECTORS> *total,
                              part_total<DTYPE, VECTORS> *rank_total, const summand *term,
                              const uint4 *loaded) {
    add_to_total(rank_total, term->weight, loaded);
    if (term->base != LAST_RANK_TERM)
        return;
    uint4 rounded[VECTORS];
#pragma unroll
    for (int at = 0; at < VECTORS; at++)
        rounded[at] = pack<DTYPE>(rank_total->values[at]);
    add_to_total(total, 1.0f, rounded);
    start_total(rank_total, 0.0f);
}

template <epf_dtype DTYPE, bool ALIGNED, int VECTORS, int BATCH, bool RANK_SUMS = false>
EPF_DEVICE void sum_part(int count, float start, int part, int row_bytes, char *result) {
    const summand *list = warp_summands();
    int offset = (part * VECTORS * WARP + lane_id()) * VECTOR;
    part_total<DTYPE, VECTORS> total, rank_total;
    start_total(&total, start);
    start_total(&rank_total, 0.0f);
    warp_sync();
    FOR_EVERY (first, 0, count, BATCH) {
        uint4 loaded[BATCH][VECTORS];
#pragma unroll
        for (int nth = 0; nth < BATCH; nth++)
            load_part<ALIGNED, VECTORS>(loaded[nth], list[first + nth].row, offset,
                                        first + nth < count ? row_bytes : 0);
#pragma unroll
        for (int nth = 0; nth < BATCH; nth++) {
            const summand *term = &list[first + nth];
            if (RANK_SUMS && first + nth < count && term->base <= RANK_TERM)
                add_rank_term(&total, &rank_total, term, loaded[nth]);
            else if (first + nth < count)
                add_to_total(&total, term->weight, loaded[nth]);
        }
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

// Tokens differ in their number of rows, so a warp takes the next item when it is free.
EPF_DEVICE int take_item(int *next) {
    return warp_shuffle(lane_id() == 0 ? atomicAdd(next, 1) : 0, 0);
}

template <epf_dtype DTYPE, bool ALIGNED, typename LINK>
EPF_DEVICE void send_round(LINK link, const epf_step *step, const epf_sum *sum, const channel *own,
                           int round) {
    const epf_comm *comm = &step->comm;
    __shared__ int next_item;
    if (threadIdx.x == 0)
        next_item = 0; // The barriers of the next call pass it on.
    round_recv_tokens found = find_round_recv_tokens(
        step, own, round, !sum->verbatim && !home_makes_rank_sums(step, sum));
    int first_token = round_tokens(own, round, INT32_MAX).first;
    int rows = found.starts[comm->ranks], parts = parts_of_sum(sum, PARTIAL_VECTORS);
    int sharers = sharers_of_row(rows, parts);
    for (int item; (item = take_item(&next_item)) < rows * sharers;) {
        int number = nth_recv_token(comm, found, item / sharers);
        epf_recv_token recv_token = step->route.recv_tokens[number];
        epf_recv_choice recv_choice = stored_recv_choice(&step->route, number);
        if (sum->zero_copy.rows && count_lanes(warp_ballot(recv_choice.row >= 0)) == 1)
            continue;
        char *slots = link.peer_pointer(
            recv_token.source, token_slots(comm, sum, own, round, recv_token.token - first_token));
        for (int part = item % sharers; part < parts; part += sharers)
            send_part_home<DTYPE, ALIGNED>(link, step, sum, number, recv_token, recv_choice, part,
                                           slots);
    }
}

// The row of the lane's choice in the input of its `rank`, or NULL if that is out of reach.
template <typename LINK>
EPF_DEVICE const char *input_row_on(LINK link, const epf_step *step, const epf_sum *sum,
                                    const channel *own, epf_choice choice, int rank, bool counted) {
    const epf_comm *comm = &step->comm;
    int row = epf_remote_row(step, rank, &choice);
    const epf_zero_copy *zero_copy = &summary_from(comm, own, rank)->zero_copy;
    if (rank == comm->rank)
        return epf_row(sum->input, row);
    if (!zero_copy->rows)
        return NULL;
    if (counted)
        link.count_access(rank, sum->row_bytes, 0, sum->row_bytes);
    return epf_row({link.peer_pointer(rank) + zero_copy->rows, zero_copy->row_stride}, row);
}

// The list of `count` has one summand for this rank, at the `place` of the first of the `own`
// lanes. Replaces it by each such lane's `term`, and returns the new count.
EPF_DEVICE int list_own_terms(lane_mask own, int place, int count, summand term) {
    summand *list = warp_summands();
    int first = warp_shuffle(place, lowest_lane(own)), added = count_lanes(own) - 1;
    int later = first + 1 + lane_id(); // There are several own lanes, so at most WARP follow.
    bool moves = later < count;
    warp_sync();
    summand moved = list[moves ? later : 0];
    warp_sync();
    if (moves)
        list[later + added] = moved;
    term.base = own >> lane_id() == 1 ? LAST_RANK_TERM : RANK_TERM;
    if (own >> lane_id() & 1)
        list[first + count_lanes(own & lanes_below())] = term;
    return count + added;
}

// Lists what a token's output sums in the warp's summands, and returns their number.
template <bool RANK_SUMS, typename LINK>
EPF_DEVICE int list_summands(LINK link, const epf_step *step, const epf_sum *sum,
                             const channel *own, int token, char *slots, bool counted, bool masks) {
    const epf_comm *comm = &step->comm;
    epf_choice choice = weighed_choice(&step->route, sum, token);
    int rank = epf_destination_of(comm, choice.expert);
    bool brings = brings_row(comm, sum, choice);
    bool readable = brings && sum->verbatim;
    if (RANK_SUMS) {
        bool alone = count_lanes(warp_match(rank)) == 1;
        readable = rank == comm->rank || (brings && alone);
    }
    const char *returned = returned_row(sum, choice, slots), *in_place = NULL;
    if (masks && brings && epf_is_masked(comm, rank))
        returned = comm->segment + comm->offsets.zero_row;
    else if (readable)
        in_place = input_row_on(link, step, sum, own, choice, rank, counted);
    home_rows found = find_home_rows(comm, sum, choice);
    int place = list_home_rows(comm, sum, token, choice, found, in_place ? in_place : returned,
                               warp_summands());
    if (!RANK_SUMS)
        return found.count;
    summand term = {in_place, sum->weighted ? choice.weight : 1.0f, LAST_RANK_TERM};
    if (brings && in_place)
        warp_summands()[place] = term;
    lane_mask own_lanes = warp_ballot(rank == comm->rank);
    return count_lanes(own_lanes) > 1 ? list_own_terms(own_lanes, place, found.count, term)
                                      : found.count;
}

template <epf_dtype DTYPE, bool ALIGNED, bool RANK_SUMS, typename LINK>
EPF_DEVICE void receive_round(LINK link, const epf_step *step, const epf_sum *sum,
                              const channel *own, int round) {
    const epf_comm *comm = &step->comm;
    token_range range = round_tokens(own, round, step->route.tokens);
    int rows = range.end - range.first, parts = parts_of_sum(sum, HOME_VECTORS);
    bool masks = epf_own_state(comm)->masks;
    for (part_iter iter = iter_over_block(sharers_of_row(rows, parts)); iter.row < rows;
         advance(&iter)) {
        int token = range.first + iter.row;
        int count = list_summands<RANK_SUMS>(link, step, sum, own, token,
                                             token_slots(comm, sum, own, round, iter.row),
                                             iter.part == 0, masks);
        FOR_EVERY (part, iter.part, parts, iter.parts)
            sum_part<DTYPE, ALIGNED, HOME_VECTORS, HOME_BATCH, RANK_SUMS>(
                count, 0.0f, part, sum->row_bytes, epf_row(sum->output, token));
    }
}

template <epf_dtype DTYPE, bool ALIGNED, typename LINK>
EPF_DEVICE bool ht_combine(LINK link, const epf_step *step, const epf_sum *sum, channel *own) {
    int64_t token_bytes = (int64_t)sum->slots * sum->wire_bytes;
    bool any_zero_copy = plan_row_rounds(step, token_bytes, own);
    // Sums of several rows need the window even if every rank's input is zero-copy.
    if (!sum->verbatim)
        own->rounds = epf_plan_rounds(step->route.header->most_tokens, gridDim.x,
                                      own->buffer_bytes / token_bytes);
    auto send = [&](int round) {
        if (!sum->verbatim || !sum->zero_copy.rows)
            send_round<DTYPE, ALIGNED>(link, step, sum, own, round);
    };
    auto receive = [&](int round) {
        if (home_makes_rank_sums(step, sum))
            receive_round<DTYPE, ALIGNED, true>(link, step, sum, own, round);
        else
            receive_round<DTYPE, ALIGNED, false>(link, step, sum, own, round);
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
