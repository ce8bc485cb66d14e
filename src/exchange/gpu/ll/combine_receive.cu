// Low-latency combine, the receive half: the rows in each token's places are summed into its
// output. Blocks that share a token each take some parts of its rows.
//
// The block meets when the list is empty, and then for each batch of tokens, one to a mover, once
// it is listed and once more before the next.
#include "exchange/gpu/ll/sums.cuh"

static __shared__ struct {
    char *output;
    bool agreed;
} notice;

// A wait for a row must follow the summaries, which tell whether it will ever end. A look at its
// flag need not, and is usually enough.
struct awaited_row {
    const uint64_t *flag; // NULL if the lane's choice brings none, or it has been seen
    uint64_t number;
    int expert;
};

template <bool ALIGNED>
EPF_DEVICE awaited_row list_token(const epf_step *step, const epf_sum *sum, int token,
                                  epf_choice choice, const turn *now, int listed) {
    const epf_world *world = &step->world;
    int parity = epf_clock_parity(now->clock);
    if (!has_routing(step, now))
        choice = no_choice();
    awaited_row row = {choice.leads ? row_flag(world, world->segment, parity, token, choice.ordinal)
                                    : NULL,
                       now->clock.step, choice.expert};
    uint64_t seen = row.flag ? load_relaxed(row.flag) : 0;
    char *places =
        world->segment + epf_combine_rows_offset(world, parity) + token_places_offset(sum, token);
    home_rows rows = find_home_rows(world, sum, choice);
    // A token with no row is written now, since it has no place in the list.
    if (rows.count == 0)
        warp_zero_row<ALIGNED>(epf_row(sum->output, token), sum->row_bytes);
    int first = take_places(rows.count, listed);
    list_home_rows(sum, token, choice, rows, returned_row(sum, choice, places), list.rows + first);
    if (rows.count && lane_id() == 0)
        list.offsets[first + rows.count - 1] = token * sum->output.stride;
    if (row.flag && seen == row.number) {
        acquire_seen(row.flag);
        row.flag = NULL;
    }
    return row;
}

// In a masked rank's stead, the lane writes zeros to that rank's places.
EPF_COLD bool await_late_sums(const epf_step *step, const epf_sum *sum, int token,
                              awaited_row row) {
    const epf_world *world = &step->world;
    int source = epf_rank_of(world, row.expert);
    if (!epf_is_masked(world, source))
        return await_late_row(world, row.flag, row.number, source);
    char *places = world->segment + token_places_offset(sum, token) +
                   epf_combine_rows_offset(world, epf_clock_parity(*ticket_of(step)));
    FOR_EVERY (k, 0, step->route.topk, 1) {
        epf_choice choice = step->route.choices[token * step->route.topk + k];
        if (!brings_row(world, sum, choice) || epf_rank_of(world, choice.expert) != source)
            continue;
        char *place = places + (int64_t)(sum->invariant ? k : choice.ordinal) * sum->wire_bytes;
        FOR_EVERY (at, 0, sum->wire_bytes, VECTOR)
            *(uint4 *)(place + at) = {};
    }
    return true;
}

template <epf_dtype DTYPE, bool ALIGNED>
EPF_DEVICE void move_rows(const epf_step *step, const epf_sum *sum, token_split split, int warp) {
    const epf_world *world = &step->world;
    int first = first_token(split), end = end_token(&step->route, split);
    int listed = 0;
    do {
        int token = first + warp;
        turn now = {};
        epf_choice choice = no_choice();
        if (token < end) {
            choice = weighed_choice(&step->route, sum, token);
            now = {*ticket_of(step), *step->route.header, own_state(world)->first_step};
        }
        meet();
        awaited_row row = {};
        if (token < end)
            row = list_token<ALIGNED>(step, sum, token, choice, &now, listed);
        if (!meet_and(!row.flag) &&
            !meet_and(notice.agreed && (!row.flag || await_late_sums(step, sum, token, row))))
            break;
        int count = list.length[0] - listed;
        listed += count;
        sum_list<DTYPE, ALIGNED>(count, &notice.output, 0, 0.0f, sum->row_bytes,
                                 (warp << split.sharing) + sharer(split), MOVERS << split.sharing);
        first += MOVERS;
    } while (first < end);
    FOR_EVERY (token, first + warp, end, MOVERS)
        warp_zero_row<ALIGNED>(epf_row(sum->output, token), sum->row_bytes);
}

// It leaves the block once it has given its verdict.
EPF_DEVICE void keep_protocol(const epf_step *step, const epf_sum *sum) {
    turn now = read_turn(step, ticket_of(step));
    list.length[lane_id()] = 0;
    meet();
    bool agreed = await_summaries(step, &now, NULL);
    if (lane_id() == 0)
        notice = {sum->output.data, agreed};
    meet_and(agreed);
}

template <epf_dtype DTYPE, bool ALIGNED>
EPF_KERNEL receive_sums(EPF_ARGUMENT token_split split, EPF_ARGUMENT epf_step step,
                        EPF_ARGUMENT epf_sum sum) {
    await_earlier_kernel();
    int warp = uniform_warp_id();
    if (warp < MOVERS) {
        move_rows<DTYPE, ALIGNED>(&step, &sum, split, warp);
    } else if (warp == PROTOCOL_WARP) {
        keep_protocol(&step, &sum);
    } else {
        prefetch_flags(&step.world);
        meet();
        if (is_last_block())
            begin_receive_half(&step);
    }
}

static const void *const kernels[][2] = {EPF_FLOAT_FORMS(receive_sums)};
const epf_kernel_list epf_fast_combine_receive_kernels = EPF_KERNEL_LIST(kernels);

epf_status epf_cuda_fast_combine_receive(const epf_step *step, const epf_sum *sum,
                                         epf_stream stream) {
    // Sharing pays until each of an SM's four schedulers has one part.
    token_split split = split_tokens(step, (int)epf_div_up(parts_of_sum(sum, LIST_VECTORS), 4));
    const void *arguments[] = {&split, step, sum};
    return epf_launch_early(kernels[epf_form_index(sum->dtype)][sum->aligned], step, split.blocks,
                            0, arguments, stream);
}
