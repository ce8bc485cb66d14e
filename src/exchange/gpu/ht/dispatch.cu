// High-throughput dispatch. A row is read once, and crosses once to each rank that needs it:
// straight into that rank's output if it is zero-copy, and otherwise to [source][token] in a buffer
// of its window. The receiver then copies it to the output rows that still lack it.
#include "exchange/gpu/choices.cuh"
#include "exchange/gpu/ht/copiers.cuh"
#include "exchange/gpu/ht/rounds.cuh"
#include "exchange/gpu/launch.h"

EPF_DEVICE row_ref zero_copy_row(const epf_zero_copy *zero_copy, char *segment, int row) {
    epf_scales scales = epf_zero_copy_scales(zero_copy, segment);
    return array_row({segment + zero_copy->rows, zero_copy->row_stride}, &scales, row);
}

// `nth` counts the round's tokens.
EPF_DEVICE row_ref buffer_row(const epf_comm *comm, const epf_payload *payload, const channel *own,
                              char *segment, int round, int source, int nth) {
    return window_row(payload,
                      round_buffer(comm, own, segment, round) +
                          ((int64_t)source * own->rounds.tokens + nth) * payload->wire_bytes);
}

// Where the lane's choice sends the token's row, if anywhere. This rank's own choices all get it
// at once.
EPF_DEVICE bool find_destination(const epf_step *step, const epf_payload *payload,
                                 const channel *own, int round, int nth, epf_choice choice,
                                 row_ref *to) {
    const epf_comm *comm = &step->comm;
    int rank = destination_of(comm, choice.expert);
    if (!choice.first_on_rank && (rank != comm->rank || rows_are_recv_tokens(step)))
        return false;
    const epf_zero_copy *zero_copy = &summary_from(comm, own, rank)->zero_copy;
    int row = remote_row(step, choice, rank);
    if (rank == comm->rank)
        *to = output_row(payload, row);
    else if (zero_copy->rows)
        *to = zero_copy_row(zero_copy, epf_peer(comm, rank), row);
    else
        *to = buffer_row(comm, payload, own, epf_peer(comm, rank), round, comm->rank, nth);
    return true;
}

template <typename COPIER>
EPF_DEVICE void send_round(const epf_step *step, const epf_payload *payload, const channel *own,
                           int round, COPIER *copier) {
    token_range range = round_tokens(own, round, step->route.tokens);
    for (part_iter iter = iter_over_block(parts_to_copy(copier, payload));
         iter.row < range.end - range.first; advance(&iter)) {
        int token = range.first + iter.row;
        epf_choice choice = stored_choice(&step->route, token);
        start_load(copier, payload, input_row(payload, token), iter.part);
        row_ref to = {};
        bool sends = find_destination(step, payload, own, round, iter.row, choice, &to);
        finish_and_store(copier, payload, iter.part, to, sends);
        if (choice.first_on_rank && iter.part == 0)
            count_sent(step, epf_rank_of(&step->comm, choice.expert), payload_bytes(payload),
                       payload->data_bytes > 0);
    }
}

template <typename COPIER>
EPF_DEVICE void receive_round(const epf_step *step, const epf_payload *payload, const channel *own,
                              int round, COPIER *copier) {
    const epf_comm *comm = &step->comm;
    round_recv_tokens found = find_round_recv_tokens(step, own, round, false);
    int first_token = round_tokens(own, round, INT32_MAX).first;
    for (part_iter iter = iter_over_block(parts_to_copy(copier, payload));
         iter.row < found.starts[comm->ranks]; advance(&iter)) {
        int number = nth_recv_token(comm, found, iter.row);
        epf_recv_token recv_token = step->route.recv_tokens[number];
        int row = lane_id() == 0 ? number : -1;
        if (!rows_are_recv_tokens(step))
            row = stored_recv_choice(&step->route, number).row;
        row_ref from = buffer_row(comm, payload, own, comm->segment, round, recv_token.source,
                                  recv_token.token - first_token);
        if (payload->zero_copy.rows) {
            int first_lane = lowest_lane(warp_ballot(row >= 0));
            from = output_row(payload, warp_shuffle(row, first_lane));
            row = lane_id() == first_lane ? -1 : row;
            if (warp_all(row < 0))
                continue;
        }
        start_load(copier, payload, from, iter.part);
        finish_and_store(copier, payload, iter.part, output_row(payload, row), row >= 0);
    }
}

template <bool ALIGNED, typename SENDER, typename RECEIVER>
EPF_DEVICE void run_rounds(const epf_step *step, const epf_payload *payload, SENDER *sender,
                           RECEIVER *receiver) {
    const epf_comm *comm = &step->comm;
    channel own = join_channel(step);
    if (!is_open(comm))
        return withdraw_counts(comm, payload->expert_counts, payload->source_counts);
    plan_row_rounds(step, (int64_t)comm->ranks * payload->wire_bytes, &own);
    if (has_gaps(step))
        zero_gaps<ALIGNED>(comm, payload, step->route.expert_starts, step->route.expert_counts,
                           WARPS);
    for (int round = 0; round <= own.rounds.count; round++) {
        if (round < own.rounds.count) {
            send_round(step, payload, &own, round, sender);
            fence_copies(sender);
            signal_round(step, &own, round);
        }
        if (round == 0)
            continue;
        if (!await_round(comm, &own, round - 1))
            return withdraw_counts(comm, payload->expert_counts, payload->source_counts);
        fence_copies(receiver);
        if (!payload->zero_copy.rows || !rows_are_recv_tokens(step))
            receive_round(step, payload, &own, round - 1, receiver);
    }
    fence_copies(receiver);
}

template <epf_dtype FORM, bool ALIGNED>
EPF_KERNEL move_rows(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_payload payload) {
    grid_dependency_wait();
    register_copier<FORM, ALIGNED> sender;
    register_copier<EPF_BYTE, ALIGNED> receiver;
    run_rounds<ALIGNED>(&step, &payload, &sender, &receiver);
}

EPF_KERNEL copy_rows(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_payload payload, int part_bytes) {
    grid_dependency_wait();
    char *buffers =
        dynamic_shared() + epf_round_up(round_recv_tokens_bytes(&step.comm), EPF_ROW_ALIGNMENT);
    tma_copier copier = start_tma_copier(buffers, part_bytes);
    run_rounds<true>(&step, &payload, &copier, &copier);
}

static const void *const kernels[][2] = {EPF_PAYLOAD_FORMS(move_rows),
                                         {(const void *)copy_rows, (const void *)copy_rows}};
const epf_kernel_list epf_ht_dispatch_kernels = EPF_KERNEL_LIST(kernels);

epf_status epf_cuda_ht_dispatch(const epf_step *step, const epf_payload *payload,
                                epf_stream stream) {
    const void *kernel = kernels[epf_payload_form_index(payload)][payload->aligned];
    size_t shared_bytes = round_recv_tokens_bytes(&step->comm);
    int part_bytes = 0;
    if (!step->plain_copies)
        EPF_TRY(plan_tma_parts((const void *)copy_rows, payload, &part_bytes));
    if (part_bytes) {
        kernel = (const void *)copy_rows;
        shared_bytes = epf_round_up(shared_bytes, EPF_ROW_ALIGNMENT) + WARPS * part_bytes;
    }
    const void *arguments[] = {step, payload, &part_bytes};
    EPF_TRY(epf_cuda_open_step(step, NULL, &payload->zero_copy, stream));
    return epf_launch_pdl(kernel, step, step->blocks, shared_bytes, arguments, stream);
}
