// Low-latency combine, the receive half: the rows in each token's slots of the window are summed
// into its output. Blocks that share a token each take some parts of its rows.
//
// The block has these barriers for each batch of tokens, one token to a copy warp:
// 1. The list may be written: its length is cleared, or the previous batch is summed.
// 2. The batch is listed. It also votes on whether the summaries agree and all flags were seen.
// 3. Only if that vote fails: the late rows have been awaited.
#include "exchange/gpu/ll/sums.cuh"

static __shared__ struct {
    char *output;
    bool agreed;
} shared;

// A wait for a row must follow the summaries, which tell whether it will ever end. A single poll of
// its flag need not, and is usually enough.
struct awaited_row {
    const uint64_t *flag; // NULL if the lane's choice brings none, or it has been seen
    uint64_t step_id;
    int expert;
};

template <bool ALIGNED>
EPF_DEVICE awaited_row list_token(const epf_step *step, const epf_sum *sum, int token,
                                  epf_choice choice, const step_ctx *ctx, int listed) {
    const epf_comm *comm = &step->comm;
    int parity = epf_counter_parity(ctx->counter);
    if (!has_routing(step, ctx))
        choice = no_choice();
    awaited_row row = {
        choice.first_on_rank ? row_flag(comm, comm->segment, parity, token, choice.ordinal) : NULL,
        ctx->counter.step, choice.expert};
    uint64_t seen = row.flag ? load_relaxed(row.flag) : 0;
    char *slots =
        comm->segment + epf_combine_rows_offset(comm, parity) + token_slots_offset(sum, token);
    home_rows rows = find_home_rows(comm, sum, choice);
    // A token with no row is written now, since it has no entry in the list.
    if (rows.count == 0)
        warp_zero_row<ALIGNED>(epf_row(sum->output, token), sum->row_bytes);
    int first = reserve_list_entries(rows.count, listed);
    list_home_rows(sum, token, choice, rows, returned_row(sum, choice, slots), list.rows + first);
    if (rows.count && lane_id() == 0)
        list.offsets[first + rows.count - 1] = token * sum->output.stride;
    if (row.flag && seen == row.step_id) {
        acquire_seen(row.flag);
        row.flag = NULL;
    }
    return row;
}

// For a masked rank, the lane writes zeros to that rank's slots instead of waiting.
EPF_COLD bool await_late_sums(const epf_step *step, const epf_sum *sum, int token,
                              awaited_row row) {
    const epf_comm *comm = &step->comm;
    int source = epf_rank_of(comm, row.expert);
    if (!epf_is_masked(comm, source))
        return await_late_row(comm, row.flag, row.step_id, source);
    char *slots = comm->segment + token_slots_offset(sum, token) +
                  epf_combine_rows_offset(comm, epf_counter_parity(*call_counter_of(step)));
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

template <epf_dtype DTYPE, bool ALIGNED>
EPF_DEVICE void run_copy_warp(const epf_step *step, const epf_sum *sum, token_split split,
                              int warp) {
    const epf_comm *comm = &step->comm;
    int first = first_token(split), end = end_token(&step->route, split);
    int listed = 0;
    do {
        int token = first + warp;
        step_ctx ctx = {};
        epf_choice choice = no_choice();
        if (token < end) {
            choice = weighed_choice(&step->route, sum, token);
            ctx = {*call_counter_of(step), *step->route.header, own_state(comm)->first_step};
        }
        block_barrier();
        awaited_row row = {};
        if (token < end)
            row = list_token<ALIGNED>(step, sum, token, choice, &ctx, listed);
        if (!block_barrier_and(!row.flag) &&
            !block_barrier_and(shared.agreed &&
                               (!row.flag || await_late_sums(step, sum, token, row))))
            break;
        int count = list.length[0] - listed;
        listed += count;
        sum_list<DTYPE, ALIGNED>(count, &shared.output, 0, 0.0f, sum->row_bytes,
                                 (warp << split.sharing) + share_of(split),
                                 COPY_WARPS << split.sharing);
        first += COPY_WARPS;
    } while (first < end);
    FOR_EVERY (token, first + warp, end, COPY_WARPS)
        warp_zero_row<ALIGNED>(epf_row(sum->output, token), sum->row_bytes);
}

// The warp exits once it has voted on the summaries.
EPF_DEVICE void run_protocol_warp(const epf_step *step, const epf_sum *sum) {
    step_ctx ctx = load_step_ctx(step, call_counter_of(step));
    list.length[lane_id()] = 0;
    block_barrier();
    bool agreed = await_summaries(step, &ctx, NULL);
    if (lane_id() == 0)
        shared = {sum->output.data, agreed};
    block_barrier_and(agreed);
}

template <epf_dtype DTYPE, bool ALIGNED>
EPF_KERNEL receive_sums(EPF_ARGUMENT token_split split, EPF_ARGUMENT epf_step step,
                        EPF_ARGUMENT epf_sum sum) {
    grid_dependency_wait();
    int warp = uniform_warp_id();
    if (warp < COPY_WARPS) {
        run_copy_warp<DTYPE, ALIGNED>(&step, &sum, split, warp);
    } else if (warp == PROTOCOL_WARP) {
        run_protocol_warp(&step, &sum);
    } else {
        prefetch_flags(&step.comm);
        block_barrier();
        if (is_last_block())
            begin_receive_half(&step);
    }
}

static const void *const kernels[][2] = {EPF_FLOAT_FORMS(receive_sums)};
const epf_kernel_list epf_ll_combine_receive_kernels = EPF_KERNEL_LIST(kernels);

epf_status epf_cuda_ll_combine_receive(const epf_step *step, const epf_sum *sum,
                                       epf_stream stream) {
    // Sharing pays until each of an SM's four schedulers has one part.
    token_split split = split_tokens(step, (int)epf_div_up(parts_of_sum(sum, LIST_VECTORS), 4));
    const void *arguments[] = {&split, step, sum};
    return epf_launch_pdl(kernels[epf_form_index(sum->dtype)][sum->aligned], step, split.blocks, 0,
                          arguments, stream);
}
