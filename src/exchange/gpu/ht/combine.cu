// High-throughput combine. Home reads the rows that go there unchanged where they lie, if their
// rank has offered them. Every other rank sums its rows into [token][place] of a buffer at home.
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

// Sends one part of an arrival's results home, where `places` is the token's first in the window.
template <epf_dtype DTYPE, bool ALIGNED>
EPF_DEVICE void send_part_home(const epf_step *step, const epf_sum *sum, int number,
                               epf_arrival arrival, epf_term term, int part, char *places) {
    summand *list = warp_summands();
    unsigned local = warp_ballot(term.row >= 0);
    summand mine = {epf_row(sum->input, term.row), 1.0f};
    if (rows_are_arrivals(step)) {
        mine = {epf_row(sum->input, number),
                sum->weighted ? sum_of_weights(local, term.weight) : 1.0f};
        local = 1;
    } else if (sum->weighted && !sum->invariant) {
        mine.weight = term.weight;
    }
    // An invariant row goes home alone, as a sum that starts at -0, which changes no bit of it.
    while (local) {
        unsigned summed = sum->invariant ? local & -local : local;
        int slot = sum->invariant ? lowest_lane(local) : arrival.ordinal;
        if (summed >> lane_id() & 1)
            list[__popc(summed & lanes_below())] = mine;
        sum_part<DTYPE, ALIGNED, PARTIAL_VECTORS, PARTIAL_BATCH>(
            __popc(summed), sum->invariant ? -0.0f : 0.0f, part, sum->row_bytes,
            places + (int64_t)slot * sum->wire_bytes);
        if (part == 0 && lane_id() == 0)
            count_sent(step, arrival.source, sum->row_bytes);
        local &= ~summed;
    }
}

// A warp takes every `sharers`-th part of a row. Whole rows need the fewest look-ups, so warps
// share a row only where there are too few to go round.
EPF_DEVICE int sharers_of_row(int rows, int parts) {
    return min((2 * WARPS + rows - 1) / max(rows, 1), parts);
}

// `nth` counts the round's tokens.
EPF_DEVICE char *token_places(const epf_world *world, const epf_sum *sum, const channel *own,
                              char *segment, int round, int nth) {
    return round_buffer(world, own, segment, round) + (int64_t)nth * sum->places * sum->wire_bytes;
}

template <epf_dtype DTYPE, bool ALIGNED>
EPF_DEVICE void send_round(const epf_step *step, const epf_sum *sum, const channel *own,
                           int round) {
    const epf_world *world = &step->world;
    round_arrivals found = find_round_arrivals(step, own, round, !sum->verbatim);
    int first_token = round_tokens(own, round, INT32_MAX).first;
    int rows = found.starts[world->ranks], parts = parts_of_sum(sum, PARTIAL_VECTORS);
    for (part_walk walk = walk_with_block(sharers_of_row(rows, parts)); walk.row < rows;
         advance(&walk)) {
        int number = nth_arrival(world, found, walk.row);
        epf_arrival arrival = step->route.arrivals[number];
        epf_term term = stored_term(&step->route, number);
        char *places = token_places(world, sum, own, epf_peer(world, arrival.source), round,
                                    arrival.token - first_token);
        for (int part = walk.part; part < parts; part += walk.parts)
            send_part_home<DTYPE, ALIGNED>(step, sum, number, arrival, term, part, places);
    }
}

// The row that the lane's choice brings, if it brings one.
EPF_DEVICE const char *find_row(const epf_step *step, const epf_sum *sum, const channel *own,
                                epf_choice choice, char *places, bool counted, bool masks) {
    const epf_world *world = &step->world;
    bool brings = brings_row(world, sum, choice);
    int rank = epf_rank_of(world, choice.expert);
    if (masks && brings && epf_is_masked(world, rank))
        return world->segment + world->at.zero_row;
    if (!sum->verbatim || !brings)
        return returned_row(sum, choice, places);
    int row = remote_row(step, choice, rank);
    const epf_offer *offer = &summary_from(world, own, rank)->offer;
    if (rank == world->rank)
        return epf_row(sum->input, row);
    if (!offer->rows)
        return returned_row(sum, choice, places);
    if (counted)
        count_read(step, rank, sum->row_bytes);
    return epf_row({epf_peer(world, rank) + offer->rows, offer->row_stride}, row);
}

template <epf_dtype DTYPE, bool ALIGNED>
EPF_DEVICE void take_round(const epf_step *step, const epf_sum *sum, const channel *own,
                           int round) {
    const epf_world *world = &step->world;
    token_range range = round_tokens(own, round, step->route.tokens);
    int rows = range.end - range.first, parts = parts_of_sum(sum, HOME_VECTORS);
    bool masks = own_state(world)->masks;
    for (part_walk walk = walk_with_block(sharers_of_row(rows, parts)); walk.row < rows;
         advance(&walk)) {
        int token = range.first + walk.row;
        epf_choice choice = weighed_choice(&step->route, sum, token);
        char *places = token_places(world, sum, own, world->segment, round, walk.row);
        home_rows found = find_home_rows(world, sum, choice);
        list_home_rows(sum, token, choice, found,
                       find_row(step, sum, own, choice, places, walk.part == 0, masks),
                       warp_summands());
        FOR_EVERY (part, walk.part, parts, walk.parts)
            sum_part<DTYPE, ALIGNED, HOME_VECTORS, HOME_BATCH>(
                found.count, 0.0f, part, sum->row_bytes, epf_row(sum->output, token));
    }
}

template <epf_dtype DTYPE, bool ALIGNED>
EPF_DEVICE bool run_rounds(const epf_step *step, const epf_sum *sum, const channel *own,
                           bool reads_in_place) {
    for (int round = 0; round <= own->rounds.count; round++) {
        if (round < own->rounds.count) {
            if (!sum->offer.rows)
                send_round<DTYPE, ALIGNED>(step, sum, own, round);
            signal_round(step, own, round);
        }
        if (round == 0)
            continue;
        if (!await_round(&step->world, own, round - 1))
            return false;
        take_round<DTYPE, ALIGNED>(step, sum, own, round - 1);
    }
    if (!reads_in_place)
        return true;
    // An offered input is the caller's again only when every peer has finished reading it.
    signal_round(step, own, own->rounds.count);
    return await_round(&step->world, own, own->rounds.count);
}

template <epf_dtype DTYPE, bool ALIGNED>
EPF_KERNEL sum_rows(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_sum sum) {
    await_earlier_kernel();
    channel own = join_channel(&step);
    int tokens = step.route.tokens;
    if (!is_open(&step.world)) {
        own.rounds = epf_plan_rounds(tokens, gridDim.x, INT32_MAX);
    } else {
        bool offered = plan_row_rounds(&step, (int64_t)sum.places * sum.wire_bytes, &own);
        if (run_rounds<DTYPE, ALIGNED>(&step, &sum, &own, offered))
            return;
    }
    for (int round = 0; round < own.rounds.count; round++) {
        token_range range = round_tokens(&own, round, tokens);
        for (int token = warp_id(); token < range.end - range.first; token += WARPS)
            warp_zero_row<ALIGNED>(epf_row(sum.output, range.first + token), sum.row_bytes);
    }
}

static const void *const kernels[][2] = {EPF_FLOAT_FORMS(sum_rows)};
const epf_kernel_list epf_bulk_combine_kernels = EPF_KERNEL_LIST(kernels);

epf_status epf_cuda_bulk_combine(const epf_step *step, const epf_sum *sum, epf_stream stream) {
    const void *arguments[] = {step, sum};
    EPF_TRY(epf_cuda_open_step(step, NULL, &sum->offer, stream));
    return epf_launch_early(kernels[epf_form_index(sum->dtype)][sum->aligned], step, step->blocks,
                            round_arrivals_bytes(&step->world), arguments, stream);
}
