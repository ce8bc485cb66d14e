// Low-latency combine, the send half: each arrival's rows are summed into its token's place at
// home. Arrivals are dealt to the blocks in turn.
//
// The block meets when the list is empty, and then for each batch of arrivals once it is listed and
// once its sums are written.
#include "exchange/gpu/ll/sums.cuh"

static __shared__ struct {
    uint64_t number;
    int parity;
    int received;
} notice;

// [R]: the peers' segments.
EPF_DEVICE char **shared_peers() {
    return (char **)dynamic_shared();
}

EPF_DEVICE unsigned block_arrival(int nth) {
    return nth * gridDim.x + blockIdx.x;
}

// One column of an arrival, loaded before the route is known to be filled or to hold that many.
struct owed_choice {
    epf_arrival arrival;
    epf_term term;
    epf_route_header header;
    uint64_t first_step;
};

EPF_DEVICE owed_choice load_owed(const epf_step *step, unsigned number, int column) {
    const epf_route *route = &step->route;
    return {route->arrivals[number], route->terms[(int64_t)number * route->topk + column],
            *route->header, own_state(&step->world)->first_step};
}

// The warp lists the rows of as many arrivals as it has seats for.
template <bool ALIGNED>
EPF_DEVICE void list_arrivals(const epf_step *step, const epf_sum *sum, seat at, int number,
                              bool exists, const owed_choice *owed, int listed) {
    bool once = rows_are_arrivals(step);
    bool lists = exists && (once ? at.column == 0 : owed->term.row >= 0);
    float weight = sum->weighted && !sum->invariant ? owed->term.weight : 1.0f;
    if (once && sum->weighted) {
        // Columns that are not local weigh +0, which changes no sum.
        weight = 0.0f;
        FOR_EVERY (column, 0, step->route.topk, 1)
            weight += warp_read(owed->term.weight, lane_id() + column);
    }
    unsigned lanes = warp_ballot(lists);
    int place = take_places(__popc(lanes), listed) + __popc(lanes & lanes_below());
    if (!lists)
        return;
    bool closes = sum->invariant || (lanes & token_lanes(at, step->route.topk)) >> lane_id() == 1;
    const char *row = epf_row(sum->input, once ? number : owed->term.row);
    list.rows[place] = {row, weight, closes ? owed->arrival.source : -1};
    list.offsets[place] =
        token_places_offset(sum, owed->arrival.token) +
        (int64_t)(sum->invariant ? at.column : owed->arrival.ordinal) * sum->wire_bytes;
    // A broken group's terms may be anything, and that is not known yet.
    if (ALIGNED && place >= LIST_BATCH && (once || owed->term.row < step->route.rows))
        prefetch_to_l2(row, sum->row_bytes);
    if (closes)
        count_sent(step, owed->arrival.source, sum->row_bytes);
}

template <epf_dtype DTYPE, bool ALIGNED>
EPF_DEVICE void move_rows(const epf_step *step, const epf_sum *sum, int warp_arrivals, int warp) {
    const epf_world *world = &step->world;
    const epf_route *route = &step->route;
    int first = 0, listed = 0;
    do {
        owed_choice owed = {};
        seat at = {};
        unsigned number = UINT32_MAX;
        bool lists = block_arrival(first + warp * warp_arrivals) < route->max_received;
        if (lists) {
            at = take_seat(route->topk);
            if (at.token < warp_arrivals)
                number = block_arrival(first + warp * warp_arrivals + at.token);
            if (number < route->max_received)
                owed = load_owed(step, number, at.column);
        }
        if (first == 0)
            meet();
        bool exists = number < owed.header.received &&
                      epf_route_is_filled(route, owed.header, owed.first_step);
        if (lists)
            list_arrivals<ALIGNED>(step, sum, at, (int)number, exists, &owed, listed);
        if (!meet_and(true))
            return;

        int count = list.length[0] - listed;
        listed += count;
        // An invariant row goes home alone, as a sum that starts at -0, which changes no bit of it.
        sum_list<DTYPE, ALIGNED>(count, shared_peers(),
                                 epf_combine_rows_offset(world, notice.parity),
                                 sum->invariant ? -0.0f : 0.0f, sum->row_bytes, warp, MOVERS);
        uint64_t *flag = NULL, step_number = notice.number;
        if (exists && at.column == 0) {
            flag = row_flag(world, shared_peers()[owed.arrival.source], notice.parity,
                            owed.arrival.token, owed.arrival.ordinal);
            count_sent(step, owed.arrival.source, sizeof *flag);
        }
        meet();
        if (flag) {
            release_fence();
            store_relaxed(flag, step_number);
        }
        warp_sync();
        first += MOVERS * warp_arrivals;
    } while (block_arrival(first) < notice.received);
}

// It leaves the block after the first list stands, as it has no part in the rest.
EPF_DEVICE void keep_protocol(const epf_step *step) {
    const epf_world *world = &step->world;
    turn now = read_turn(step, clock_cell(step, step->clock_cell));
    list.length[lane_id()] = 0;
    meet();
    bool ready = begin_send_half(step, &now, shared_peers());
    int parity = epf_clock_parity(now.clock);
    if (lane_id() == 0)
        notice = {now.clock.step, parity, has_routing(step, &now) ? now.header.received : 0};
    if (meet_and(ready) && is_last_block()) {
        write_summaries(step, &now, shared_peers(), NULL);
        release_summaries(world, now.clock.step, shared_peers(), NULL);
    }
}

template <epf_dtype DTYPE, bool ALIGNED>
EPF_KERNEL send_sums(int warp_arrivals, EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_sum sum) {
    await_earlier_kernel();
    int warp = uniform_warp_id();
    if (warp < MOVERS)
        move_rows<DTYPE, ALIGNED>(&step, &sum, warp_arrivals, warp);
    else if (warp == PROTOCOL_WARP)
        keep_protocol(&step);
}

static const void *const kernels[][2] = {EPF_FLOAT_FORMS(send_sums)};
const epf_kernel_list epf_fast_combine_send_kernels = EPF_KERNEL_LIST(kernels);

epf_status epf_cuda_fast_combine_send(const epf_step *step, const epf_sum *sum, epf_stream stream) {
    int warp_arrivals = WARP / step->route.topk;
    const void *arguments[] = {&warp_arrivals, step, sum};
    return epf_launch_early(kernels[epf_form_index(sum->dtype)][sum->aligned], step,
                            step->route.max_received, step->world.ranks * sizeof(char *), arguments,
                            stream);
}
