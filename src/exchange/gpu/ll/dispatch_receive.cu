// Low-latency dispatch, the receive half. The summaries tell how many rows each source sends; a
// mover then waits for one row, and copies a part of it to each place where it belongs.
//
// The block meets when the sources' starts stand, and again when the experts' do. Between the two,
// each mover's first part is already on its way from memory.
#include "exchange/gpu/arrivals.cuh"
#include "exchange/gpu/ll/halves.cuh"
#include "exchange/gpu/pieces.cuh"

constexpr int LOADS = 8;

struct receive_plan {
    part_walk walk;
    int statistics_count;
    bool zeroes_gaps, records_in_grid;
};

// The placing warp writes `window`, and the protocol warp `received`.
static __shared__ struct {
    struct {
        uint64_t number;
        const uint64_t *flags;
        char *labels, *rows;
    } window;
    int received; // -1 if the ranks did not agree on the step
} notice;

struct origin {
    int source;
    int slot; // in the window
};

struct delivery {
    epf_label label;
    epf_label_entry entry; // the lane's column, in a step that routes
    epf_term term;         // the same in any other
    piece<LOADS> part;
};

// One mover of each block calls it, while the summaries are being read. Rows that came some time
// ago may have left the cache. The flags only tell which to ask for, so they need no ordering.
EPF_DEVICE void prefetch_rows(const epf_step *step, const epf_payload *payload) {
    const epf_world *world = &step->world;
    int slot = lane_id() * gridDim.x + blockIdx.x, places = epf_dispatch_places(world);
    if (slot >= places || !payload->wire_bytes)
        return;
    const uint64_t *flags = (const uint64_t *)(world->segment + world->at.dispatch_flags) + slot;
    epf_clock clock = *ticket_of(step);
    uint64_t even = load_relaxed(flags), odd = load_relaxed(flags + places);
    int parity = epf_clock_parity(clock);
    if ((parity ? odd : even) == clock.step)
        prefetch_to_l2(world->segment + epf_dispatch_rows_offset(world, parity) +
                           (int64_t)slot * payload->wire_bytes,
                       payload->wire_bytes);
}

EPF_DEVICE origin find_origin(const epf_world *world, arrival_tables tables, int arrival) {
    int source = find_run(tables.source_starts, world->ranks, arrival);
    return {source, source * world->max_tokens + (arrival - tables.source_starts[source])};
}

// False if the row never came.
EPF_DEVICE bool await_row(const epf_world *world, origin from) {
    uint64_t number = notice.window.number;
    const uint64_t *flag = notice.window.flags + from.slot;
    return warp_all(load_acquire(flag) == number ||
                    await_late_row(world, flag, number, from.source));
}

template <bool ALIGNED>
EPF_DEVICE delivery fetch(const epf_step *step, const epf_payload *payload, origin from,
                          part_walk walk) {
    char *row = notice.window.rows + (int64_t)from.slot * payload->wire_bytes;
    const char *label = notice.window.labels + from.slot * epf_label_bytes(step->route.topk);
    delivery got = {{},
                    {-1},
                    {},
                    load_piece<EPF_BYTE, ALIGNED, LOADS, READ_LAST>(
                        payload, window_place(payload, row), walk.part)};
    if (!step->routes) {
        got.term = stored_term(&step->route, walk.row);
    } else if (lane_id() < step->route.topk) {
        got.entry = load_entry(label, lane_id());
        got.label = *(const epf_label *)label;
    }
    return got;
}

// Stores the piece at the output's `row` of each lane where that is not negative. Knowing that
// row's local `expert` saves a division.
template <bool ALIGNED>
EPF_DEVICE void deliver_piece(const epf_payload *payload, const piece<LOADS> *loaded, int part,
                              int row, bool knows_expert, int expert) {
    const epf_scales *scales = &payload->output_scales;
    place to = {epf_row(payload->output, row),
                knows_expert ? epf_expert_scale_row(scales, scales->expert_rows ? expert : 0, row)
                             : epf_scale_row(scales, row),
                scales->column_stride};
#pragma unroll 1
    for (unsigned lanes = warp_ballot(row >= 0); lanes; lanes &= lanes - 1) {
        int lane = lowest_lane(lanes);
        store_piece<EPF_BYTE, ALIGNED, LOADS>(
            payload, loaded, part,
            {warp_read_pointer(to.row, lane), warp_read_pointer(to.scales, lane), to.scale_stride});
    }
}

template <bool ALIGNED>
EPF_DEVICE void deliver(const epf_step *step, const epf_receipt *receipt,
                        const epf_payload *payload, arrival_tables tables, int source,
                        part_walk walk, const delivery *got) {
    epf_term term = step->routes ? term_of(step, tables, source, walk.row, got->entry) : got->term;
    int once = lane_id() == 0 ? walk.row : -1;
    deliver_piece<ALIGNED>(payload, &got->part, walk.part,
                           rows_are_arrivals(step) ? once : term.row, step->routes,
                           got->entry.expert);
    if (step->routes && walk.part == walk.parts - 1 && lane_id() < step->route.topk)
        record_term(&step->route, receipt, walk.row, lane_id(), source, got->label,
                    got->entry.expert, term);
}

// The second meeting. After a failure the tables are cleared, which must wait until no mover is
// searching them.
EPF_DEVICE bool meet_with_verdict(const epf_step *step, bool whole) {
    if (meet_and(whole))
        return true;
    if (warp_id() == PLACING_WARP)
        clear_tables(step);
    meet();
    return false;
}

template <bool ALIGNED>
EPF_DEVICE void move_rows(const epf_step *step, const epf_receipt *receipt,
                          const epf_payload *payload, const receive_plan *plan, int warp) {
    const epf_world *world = &step->world;
    arrival_tables tables = shared_tables(world);
    part_walk walk = start_walk(plan->walk, warp * gridDim.x + blockIdx.x);
    if (warp == 0)
        prefetch_rows(step, payload);
    meet();
    int received = notice.received;
    bool whole = true, placed = false;
#pragma unroll 1
    for (; walk.row < received; advance(&walk)) {
        origin from = find_origin(world, tables, walk.row);
        if (!await_row(world, from))
            break;
        delivery got = fetch<ALIGNED>(step, payload, from, walk);
        if (!placed)
            whole = meet_with_verdict(step, true);
        placed = true;
        if (!whole)
            break;
        deliver<ALIGNED>(step, receipt, payload, tables, from.source, walk, &got);
    }
    if (!placed)
        whole = meet_with_verdict(step, true);
    if (whole && walk.row < received)
        withdraw_counts(world, receipt->expert_counts, receipt->source_counts);
    if (whole && plan->zeroes_gaps)
        zero_gaps<ALIGNED>(world, payload,
                           step->routes ? tables.expert_starts : step->route.expert_starts,
                           step->routes ? tables.expert_counts : step->route.expert_counts, MOVERS);
    if (plan->records_in_grid)
        record_in_grid(step, receipt, plan->statistics_count, whole ? notice.window.number : 0,
                       MOVERS);
}

EPF_DEVICE void place_rows(const epf_step *step, const epf_receipt *receipt) {
    const epf_world *world = &step->world;
    epf_clock clock = *ticket_of(step);
    prefetch_flags(world);
    arrival_tables tables = shared_tables(world);
    int parity = epf_clock_parity(clock);
    if (lane_id() == 0)
        notice.window = {clock.step,
                         (const uint64_t *)(world->segment + world->at.dispatch_flags) +
                             parity * epf_dispatch_places(world),
                         world->segment + epf_labels_offset(world, parity),
                         world->segment + epf_dispatch_rows_offset(world, parity)};
    if (is_last_block())
        begin_receive_half(step);
    meet();
    bool whole = notice.received >= 0;
    if (step->routes)
        whole = whole && place_experts(step, clock.step, tables);
    meet_with_verdict(step, whole);
    if (step->routes && is_last_block())
        record_experts(step, receipt, tables);
}

EPF_DEVICE void keep_protocol(const epf_step *step, const epf_receipt *receipt) {
    const epf_world *world = &step->world;
    turn now = read_turn(step, ticket_of(step));
    arrival_tables tables = shared_tables(world);
    FOR_LANES (source, step->routes ? 0 : world->ranks)
        tables.source_starts[source] = step->route.source_starts[source];
    int received = -1;
    if (await_summaries(step, &now, step->routes ? tables.source_starts : NULL))
        received = step->routes ? lengths_to_starts(tables.source_starts, world->ranks)
                                : now.header.received;
    if (lane_id() == 0)
        notice.received = received;
    meet();
    bool whole = meet_with_verdict(step, true);
    if (step->routes && is_last_block())
        record_sources(step, receipt, tables, whole, now.clock.step, 0);
}

template <bool ALIGNED>
EPF_KERNEL receive_rows(EPF_ARGUMENT receive_plan plan, EPF_ARGUMENT epf_step step,
                        EPF_ARGUMENT epf_receipt receipt, EPF_ARGUMENT epf_payload payload) {
    await_earlier_kernel();
    int warp = uniform_warp_id();
    if (warp == PROTOCOL_WARP)
        keep_protocol(&step, &receipt);
    else if (warp == PLACING_WARP)
        place_rows(&step, &receipt);
    else
        move_rows<ALIGNED>(&step, &receipt, &payload, &plan, warp);
}

static const void *const kernels[] = {(const void *)receive_rows<false>,
                                      (const void *)receive_rows<true>};
const epf_kernel_list epf_fast_dispatch_receive_kernels = EPF_KERNEL_LIST(kernels);

epf_status epf_cuda_fast_dispatch_receive(const epf_step *step, const epf_receipt *receipt,
                                          int32_t statistics_count, const epf_payload *payload,
                                          epf_stream stream) {
    receive_plan plan = {plan_walk(MOVERS * step->blocks, parts_of_row<EPF_BYTE, LOADS>(payload)),
                         statistics_count, has_gaps(step),
                         step->routes && needs_grid_record(&step->route, receipt)};
    const void *arguments[] = {&plan, step, receipt, payload};
    return epf_launch_early(kernels[payload->aligned], step, step->blocks,
                            arrival_tables_bytes(&step->world), arguments, stream);
}
