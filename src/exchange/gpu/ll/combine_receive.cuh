// Low-latency combine, the receive half: the rows in each token's slots of the window are summed
// into its output. A batch has one token for each copy warp. Blocks that share a token each take
// some parts of its rows. Results in place are read from the peers' windows instead.
#ifndef EPF_EXCHANGE_GPU_LL_COMBINE_RECEIVE_CUH
#define EPF_EXCHANGE_GPU_LL_COMBINE_RECEIVE_CUH

#include "exchange/gpu/ll/sums.cuh"

// Sharing pays until each of an SM's four schedulers has one part.
static inline token_split split_sums(const epf_step *step, const epf_sum *sum) {
    return split_tokens(step, (int)epf_div_up(parts_of_sum(sum, LIST_VECTORS), 4));
}

static __shared__ bool summaries_agree;

// A wait for a row must follow the summaries, which tell whether it will ever end. A single poll of
// its flag need not, and is usually enough.
struct awaited_row {
    const uint64_t *flag; // NULL if the lane's choice brings none, or it has been seen
    uint64_t step_id;
    int expert;
};

// For a masked rank, the lane writes zeros to that rank's slots instead of waiting.
template <bool WHOLE>
EPF_COLD bool await_late_sums(const epf_step *step, const epf_sum *sum, int token,
                              awaited_row row) {
    const epf_comm *comm = &step->comm;
    int source = epf_rank_of(comm, row.expert);
    if (!epf_is_masked(comm, source))
        return await_late_row(comm, row.flag, row.step_id, source);
    char *slots = epf_combine_rows_of(comm, epf_counter_parity(*receive_counter<WHOLE>(step))) +
                  token_slots_offset(sum, token);
    FOR_EVERY (k, 0, step->route.topk, 1) {
        epf_choice choice = step->route.choices[token * step->route.topk + k];
        if (!brings_row(comm, sum, choice) || epf_rank_of(comm, choice.expert) != source)
            continue;
        char *slot = slots + (int64_t)(sum->invariant ? k : choice.ordinal) * sum->wire_bytes;
        FOR_EVERY (at, 0, sum->wire_bytes, VECTOR)
            *(uint4 *)(slot + at) = {};
    }
    return true;
}

enum result_form {
    SENT,
    SENT_AS_FP8,
    IN_PLACE // it needs a link with peer_pointer
};

EPF_INLINE result_form form_of(const epf_sum *sum) {
    return sum->in_place ? IN_PLACE : sum->quantized ? SENT_AS_FP8 : SENT;
}

template <typename LINK, epf_dtype DTYPE, bool ALIGNED, result_form FORM = SENT, bool WHOLE = false>
struct ll_combine_receive {
    LINK link;
    const epf_step *step;
    const epf_sum *sum;
    token_split split;

    epf_choice choice;   // the lane's, of a copy warp's token
    int dispatch_parity; // in place

    template <warp_role ROLE>
    EPF_MEMBER void run(int warp) {
        int first = first_token(split), end = end_token(&step->route, split), listed = 0;
        handshake own = {epf_make_step_ctx(step, {})};
        if (ROLE == COPY)
            load_token(first + warp, end, &own.ctx);
        if (ROLE == INDEX)
            prefetch_flags(&step->comm);
        if (ROLE == PROTOCOL) {
            own = load_handshake(step, receive_counter<WHOLE>(step));
            clear_list();
        }
        block_barrier(); // The list is empty.

        if (ROLE == INDEX && !WHOLE && is_last_block())
            begin_receive_half(link, step);
        bool agreed = ROLE != PROTOCOL || compare_summaries(&own);
#pragma unroll 1
        for (;;) {
            int token = first + warp;
            awaited_row row = {};
            if (ROLE == COPY && token < end)
                row = list_token(token, &own.ctx, listed);
            // The batch is listed. The vote: the summaries agree, and every flag has been acquired.
            if (!block_barrier_and(agreed && !row.flag)) {
                bool came =
                    summaries_agree && (!row.flag || await_late_sums<WHOLE>(step, sum, token, row));
                if (!block_barrier_and(came)) // The late rows have been acquired too.
                    break;
            }

            if (ROLE == COPY)
                listed += write_output(list.length[0] - listed, warp);
            first += COPY_WARPS;
            if (first >= end)
                return;
            if (ROLE == COPY)
                load_token(first + warp, end, &own.ctx);
            block_barrier(); // The batch is summed, so the list may be written again.
        }
        FOR_EVERY (token, first + warp, ROLE == COPY ? end : 0, COPY_WARPS)
            warp_zero_row<ALIGNED>(epf_row(sum->output, token), sum->row_bytes);
    }

    // ---- The copy warps ----

    EPF_MEMBER void load_token(int token, int end, epf_step_ctx *ctx) {
        choice = no_choice();
        *ctx = epf_make_step_ctx(step, {});
        if (token >= end)
            return;
        choice = weighed_choice(&step->route, sum, token);
        ctx->counter = *receive_counter<WHOLE>(step);
        if (FORM == IN_PLACE)
            dispatch_parity = *epf_in_place_parity_of(&step->route);
        ctx->header = *step->route.header;
        ctx->first_step = epf_own_state(&step->comm)->first_step;
    }

    // A broken group's choices may be anything, and that is not known yet.
    EPF_MEMBER const char *find_result() const {
        const epf_comm *comm = &step->comm;
        int rank = epf_destination_of(comm, choice.expert);
        if (!choice.first_on_rank || rank < 0)
            return NULL;
        const char *row =
            link.peer_pointer(rank, epf_result_slot(comm, sum, dispatch_parity, &choice));
        bool masked = epf_is_masked(comm, rank);
        if (!masked && share_of(split) == 0)
            link.count_access(rank, sum->row_bytes, 0, sum->row_bytes);
        return masked ? comm->segment + comm->offsets.zero_row : row;
    }

    EPF_MEMBER awaited_row list_token(int token, const epf_step_ctx *ctx, int listed) {
        const epf_comm *comm = &step->comm;
        int parity = epf_counter_parity(ctx->counter);
        if (!epf_has_routing(ctx))
            choice = no_choice();
        awaited_row row = {FORM != IN_PLACE && choice.first_on_rank
                               ? epf_combine_flag_of(comm, parity, token, choice.ordinal)
                               : NULL,
                           ctx->counter.step, choice.expert};
        uint64_t seen = row.flag ? load_relaxed(row.flag) : 0;
        char *slots = epf_combine_rows_of(comm, parity) + token_slots_offset(sum, token);
        home_rows rows = find_home_rows(comm, sum, choice);
        // A token with no row is written now, since it has no entry in the list.
        if (rows.count == 0)
            warp_zero_row<ALIGNED>(epf_row(sum->output, token), sum->row_bytes);
        int at = reserve_list_entries(rows.count, listed);
        const char *returned = FORM == IN_PLACE ? find_result()
                                                : returned_row(sum, choice, slots) +
                                                      (FORM == SENT_AS_FP8 ? CODES_MARK : 0);
        list_home_rows(comm, sum, token, choice, rows, returned, list.rows + at);
        if (rows.count && lane_id() == 0)
            list.offsets[at + rows.count - 1] = token * sum->output.stride;
        if (WHOLE && row.flag && !epf_is_masked(comm, epf_rank_of(comm, choice.expert)))
            FOR_EVERY (polls, 1, seen == row.step_id ? 0 : EARLY_POLLS<WHOLE>, 1)
                seen = load_relaxed(row.flag);
        if (row.flag && seen == row.step_id) {
            acquire_seen(row.flag);
            row.flag = NULL;
        }
        return row;
    }

    EPF_MEMBER int write_output(int count, int warp) const {
        int part = (warp << split.sharing) + share_of(split), parts = COPY_WARPS << split.sharing;
        auto store = [&](const list_total<DTYPE> *total, int, int at, int offset) {
            store_total<ALIGNED>(total, sum->output.data + list.offsets[at], offset,
                                 sum->row_bytes);
        };
        if constexpr (FORM == SENT_AS_FP8)
            sum_list<DTYPE, coded_part<DTYPE, ALIGNED>>(sum, count, 0.0f, part, parts, store);
        else
            sum_list<DTYPE, plain_part<DTYPE, ALIGNED>>(sum, count, 0.0f, part, parts, store);
        return count;
    }

    // ---- The protocol warp ----

    EPF_MEMBER bool compare_summaries(const handshake *own) const {
        bool agreed = await_summaries<EARLY_POLLS<WHOLE>>(own);
        if (lane_id() == 0)
            summaries_agree = agreed;
        return agreed;
    }
};

#endif
