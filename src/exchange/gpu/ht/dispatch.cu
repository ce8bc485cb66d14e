// High-throughput dispatch. A row is read once, and crosses once to each rank that needs it: to its
// final place if that rank has offered its output, and otherwise to [source][token] in a buffer of
// its window. The receiver then copies it to the places that it still lacks.
#include "exchange/gpu/choices.cuh"
#include "exchange/gpu/ht/carriers.cuh"
#include "exchange/gpu/ht/rounds.cuh"
#include "exchange/gpu/launch.h"

EPF_DEVICE place offered_place(const epf_offer *offer, char *segment, int row) {
    epf_scales scales = epf_offered_scales(offer, segment);
    return array_place({segment + offer->rows, offer->row_stride}, &scales, row);
}

// `nth` counts the round's tokens.
EPF_DEVICE place buffer_place(const epf_world *world, const epf_payload *payload,
                              const channel *own, char *segment, int round, int source, int nth) {
    return window_place(payload,
                        round_buffer(world, own, segment, round) +
                            ((int64_t)source * own->rounds.tokens + nth) * payload->wire_bytes);
}

// Where the lane's choice sends the token's row, if anywhere. This rank's own choices all get it
// at once.
EPF_DEVICE bool find_destination(const epf_step *step, const epf_payload *payload,
                                 const channel *own, int round, int nth, epf_choice choice,
                                 place *to) {
    const epf_world *world = &step->world;
    int rank = destination_of(world, choice.expert);
    if (!choice.leads && (rank != world->rank || rows_are_arrivals(step)))
        return false;
    const epf_offer *offer = &summary_from(world, own, rank)->offer;
    int row = remote_row(step, choice, rank);
    if (rank == world->rank)
        *to = output_place(payload, row);
    else if (offer->rows)
        *to = offered_place(offer, epf_peer(world, rank), row);
    else
        *to = buffer_place(world, payload, own, epf_peer(world, rank), round, world->rank, nth);
    return true;
}

template <typename CARRIER>
EPF_DEVICE void send_round(const epf_step *step, const epf_payload *payload, const channel *own,
                           int round, CARRIER *carrier) {
    token_range range = round_tokens(own, round, step->route.tokens);
    for (part_walk walk = walk_with_block(parts_to_carry(carrier, payload));
         walk.row < range.end - range.first; advance(&walk)) {
        int token = range.first + walk.row;
        epf_choice choice = stored_choice(&step->route, token);
        pick_up(carrier, payload, input_place(payload, token), walk.part);
        place to = {};
        bool sends = find_destination(step, payload, own, round, walk.row, choice, &to);
        put_down(carrier, payload, walk.part, to, sends);
        if (choice.leads && walk.part == 0)
            count_sent(step, epf_rank_of(&step->world, choice.expert), payload_bytes(payload),
                       payload->data_bytes > 0);
    }
}

template <typename CARRIER>
EPF_DEVICE void take_round(const epf_step *step, const epf_payload *payload, const channel *own,
                           int round, CARRIER *carrier) {
    const epf_world *world = &step->world;
    round_arrivals found = find_round_arrivals(step, own, round, false);
    int first_token = round_tokens(own, round, INT32_MAX).first;
    for (part_walk walk = walk_with_block(parts_to_carry(carrier, payload));
         walk.row < found.starts[world->ranks]; advance(&walk)) {
        int number = nth_arrival(world, found, walk.row);
        epf_arrival arrival = step->route.arrivals[number];
        int row = lane_id() == 0 ? number : -1;
        if (!rows_are_arrivals(step))
            row = stored_term(&step->route, number).row;
        place from = buffer_place(world, payload, own, world->segment, round, arrival.source,
                                  arrival.token - first_token);
        if (payload->offer.rows) {
            int leader = lowest_lane(warp_ballot(row >= 0));
            from = output_place(payload, warp_read(row, leader));
            row = lane_id() == leader ? -1 : row;
            if (warp_all(row < 0))
                continue;
        }
        pick_up(carrier, payload, from, walk.part);
        put_down(carrier, payload, walk.part, output_place(payload, row), row >= 0);
    }
}

template <bool ALIGNED, typename SENDER, typename TAKER>
EPF_DEVICE void run_rounds(const epf_step *step, const epf_payload *payload, SENDER *sender,
                           TAKER *taker) {
    const epf_world *world = &step->world;
    channel own = join_channel(step);
    if (!is_open(world))
        return withdraw_counts(world, payload->expert_counts, payload->source_counts);
    plan_row_rounds(step, (int64_t)world->ranks * payload->wire_bytes, &own);
    if (has_gaps(step))
        zero_gaps<ALIGNED>(world, payload, step->route.expert_starts, step->route.expert_counts,
                           WARPS);
    for (int round = 0; round <= own.rounds.count; round++) {
        if (round < own.rounds.count) {
            send_round(step, payload, &own, round, sender);
            settle(sender);
            signal_round(step, &own, round);
        }
        if (round == 0)
            continue;
        if (!await_round(world, &own, round - 1))
            return withdraw_counts(world, payload->expert_counts, payload->source_counts);
        settle(taker);
        if (!payload->offer.rows || !rows_are_arrivals(step))
            take_round(step, payload, &own, round - 1, taker);
    }
    settle(taker);
}

template <epf_dtype FORM, bool ALIGNED>
EPF_KERNEL move_rows(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_payload payload) {
    await_earlier_kernel();
    register_carrier<FORM, ALIGNED> sender;
    register_carrier<EPF_BYTE, ALIGNED> taker;
    run_rounds<ALIGNED>(&step, &payload, &sender, &taker);
}

EPF_KERNEL copy_rows(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_payload payload, int part_bytes) {
    await_earlier_kernel();
    char *buffers =
        dynamic_shared() + epf_round_up(round_arrivals_bytes(&step.world), EPF_ROW_ALIGNMENT);
    engine_carrier carrier = start_engine_carrier(buffers, part_bytes);
    run_rounds<true>(&step, &payload, &carrier, &carrier);
}

static const void *const kernels[][2] = {EPF_PAYLOAD_FORMS(move_rows),
                                         {(const void *)copy_rows, (const void *)copy_rows}};
const epf_kernel_list epf_bulk_dispatch_kernels = EPF_KERNEL_LIST(kernels);

epf_status epf_cuda_bulk_dispatch(const epf_step *step, const epf_payload *payload,
                                  epf_stream stream) {
    const void *kernel = kernels[epf_payload_form_index(payload)][payload->aligned];
    size_t shared_bytes = round_arrivals_bytes(&step->world);
    int part_bytes = 0;
    if (!step->plain_copies)
        EPF_TRY(plan_engine_parts((const void *)copy_rows, payload, &part_bytes));
    if (part_bytes) {
        kernel = (const void *)copy_rows;
        shared_bytes = epf_round_up(shared_bytes, EPF_ROW_ALIGNMENT) + WARPS * part_bytes;
    }
    const void *arguments[] = {step, payload, &part_bytes};
    EPF_TRY(epf_cuda_open_step(step, NULL, &payload->offer, stream));
    return epf_launch_early(kernel, step, step->blocks, shared_bytes, arguments, stream);
}
