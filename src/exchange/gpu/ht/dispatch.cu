// High-throughput dispatch. A row is read once, and crosses once to each rank that needs it:
// straight into that rank's output if it is zero-copy, and otherwise to [source][token] in a buffer
// of its window. The receiver then copies it to the output rows that still lack it.
#include "exchange/gpu/choices.cuh"
#include "exchange/gpu/ht/copiers.cuh"
#include "exchange/gpu/ht/rounds.cuh"
#include "exchange/gpu/launch.h"

// `nth` counts the round's tokens.
EPF_DEVICE char *buffer_slot(const epf_comm *comm, const epf_payload *payload, const channel *own,
                             int round, int source, int nth) {
    return round_buffer(comm, own, round) +
           ((int64_t)source * own->rounds.tokens + nth) * payload->wire_bytes;
}

// Where the lane's choice sends the token's row, if anywhere. This rank's own choices all get it
// at once.
template <typename LINK>
EPF_DEVICE bool find_destination(LINK link, const epf_step *step, const epf_payload *payload,
                                 const channel *own, int round, int nth, epf_choice choice,
                                 epf_row_ref *to) {
    const epf_comm *comm = &step->comm;
    int rank = epf_destination_of(comm, choice.expert);
    if (!choice.first_on_rank && (rank != comm->rank || epf_rows_are_recv_tokens(step)))
        return false;
    const epf_zero_copy *zero_copy = &summary_from(comm, own, rank)->zero_copy;
    int row = epf_remote_row(step, rank, &choice);
    if (rank == comm->rank)
        *to = epf_output_row(payload, row);
    else if (zero_copy->rows)
        *to = epf_zero_copy_row(payload, zero_copy, link.peer_pointer(rank), row);
    else
        *to = epf_window_row(payload, link.peer_pointer(rank, buffer_slot(comm, payload, own, round,
                                                                          comm->rank, nth)));
    return true;
}

template <typename LINK, typename COPIER>
EPF_DEVICE void send_round(LINK link, const epf_step *step, const epf_payload *payload,
                           const channel *own, int round, COPIER *copier) {
    token_range range = round_tokens(own, round, step->route.tokens);
    for (part_iter iter = iter_over_block(parts_to_copy(copier, payload));
         iter.row < range.end - range.first; advance(&iter)) {
        int token = range.first + iter.row;
        epf_choice choice = stored_choice(&step->route, token);
        start_load(copier, payload, unchecked_input_row(payload, token), iter.part);
        epf_row_ref to = {};
        bool sends = find_destination(link, step, payload, own, round, iter.row, choice, &to);
        finish_and_store(copier, payload, iter.part, to, sends);
        if (choice.first_on_rank && iter.part == 0)
            link.count_access(epf_rank_of(&step->comm, choice.expert), epf_payload_bytes(payload),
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
        if (!epf_rows_are_recv_tokens(step))
            row = stored_recv_choice(&step->route, number).row;
        epf_row_ref from =
            epf_window_row(payload, buffer_slot(comm, payload, own, round, recv_token.source,
                                                recv_token.token - first_token));
        if (payload->zero_copy.rows) {
            int first_lane = lowest_lane(warp_ballot(row >= 0));
            from = epf_output_row(payload, warp_shuffle(row, first_lane));
            row = lane_id() == first_lane ? -1 : row;
            if (warp_all(row < 0))
                continue;
        }
        start_load(copier, payload, from, iter.part);
        finish_and_store(copier, payload, iter.part, epf_output_row(payload, row), row >= 0);
    }
}

template <bool ALIGNED, typename LINK, typename SENDER, typename RECEIVER>
EPF_DEVICE void ht_dispatch(LINK link, const epf_step *step, const epf_payload *payload,
                            SENDER *sender, RECEIVER *receiver) {
    const epf_comm *comm = &step->comm;
    channel own = join_channel(step);
    if (!is_open(comm))
        return withdraw_counts(comm, payload->expert_counts, payload->source_counts);
    plan_row_rounds(step, (int64_t)comm->ranks * payload->wire_bytes, &own);
    if (epf_has_gaps(step))
        zero_gaps<ALIGNED>(comm, payload, step->route.expert_starts, step->route.expert_counts,
                           WARPS);
    auto send = [&](int round) {
        send_round(link, step, payload, &own, round, sender);
        fence_copies(sender);
    };
    auto receive = [&](int round) {
        fence_copies(receiver);
        if (!payload->zero_copy.rows || !epf_rows_are_recv_tokens(step))
            receive_round(step, payload, &own, round, receiver);
        return true;
    };
    if (!run_rounds(link, comm, &own, send, receive))
        withdraw_counts(comm, payload->expert_counts, payload->source_counts);
    fence_copies(receiver);
}

template <epf_dtype FORM, bool ALIGNED>
EPF_KERNEL move_rows(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_payload payload) {
    grid_dependency_wait();
    register_copier<FORM, ALIGNED> sender;
    register_copier<EPF_BYTE, ALIGNED> receiver;
    ht_dispatch<ALIGNED>(mapped_link<false>{&step}, &step, &payload, &sender, &receiver);
}

EPF_KERNEL copy_rows(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_payload payload, int part_bytes) {
    grid_dependency_wait();
    char *buffers =
        dynamic_shared() + epf_round_up(round_recv_tokens_bytes(&step.comm), EPF_ROW_ALIGNMENT);
    tma_copier copier = start_tma_copier(buffers, part_bytes);
    ht_dispatch<true>(mapped_link<false>{&step}, &step, &payload, &copier, &copier);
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
