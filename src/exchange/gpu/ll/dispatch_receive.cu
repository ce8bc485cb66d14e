// Low-latency dispatch, the receive half. The summaries tell how many rows each source sends. A
// copy warp then acquires one row's flag, and copies a part of that row from the window to the
// output row of each local expert that the token chose.
//
// The block has two barriers:
// 1. The protocol warp has acquired the summaries, and filled in each source's first token.
// 2. The index warp has filled in each expert's first row (placement_barrier).
//
// Between the two, each copy warp's first part is already on its way from memory.
#include "exchange/gpu/fragments.cuh"
#include "exchange/gpu/ll/common.cuh"
#include "exchange/gpu/recv_tokens.cuh"

constexpr int LOADS = 8;

struct receive_plan {
    part_iter iter;
    int statistics_count;
    bool zeroes_gaps, records_in_grid;
};

// The index warp writes `window`, and the protocol warp `received`, both before the first barrier.
static __shared__ struct {
    struct {
        uint64_t step_id;
        const uint64_t *flags;
        char *metadata, *rows;
    } window;
    int received; // -1 if the ranks did not agree on the step
} shared;

struct window_slot {
    int source;
    int slot; // in the window
};

struct fetched_part {
    epf_token_meta meta;
    epf_topk_meta entry;         // the lane's top-k entry, in a step that routes
    epf_recv_choice recv_choice; // the same, from the handle, in any other
    fragment<LOADS> part;
};

// One copy warp of each block calls it, while the summaries are being read. Rows that came some
// time ago may have left the cache. The flags only tell which to ask for, so they need no ordering.
EPF_DEVICE void prefetch_rows(const epf_step *step, const epf_payload *payload) {
    const epf_comm *comm = &step->comm;
    int slot = lane_id() * gridDim.x + blockIdx.x, slots = epf_dispatch_slots(comm);
    if (slot >= slots || !payload->wire_bytes)
        return;
    const uint64_t *flags = (const uint64_t *)(comm->segment + comm->offsets.dispatch_flags) + slot;
    epf_step_counter counter = *call_counter_of(step);
    uint64_t even = load_relaxed(flags), odd = load_relaxed(flags + slots);
    int parity = epf_counter_parity(counter);
    if ((parity ? odd : even) == counter.step)
        prefetch_to_l2(comm->segment + epf_dispatch_rows_offset(comm, parity) +
                           (int64_t)slot * payload->wire_bytes,
                       payload->wire_bytes);
}

EPF_DEVICE window_slot find_window_slot(const epf_comm *comm, recv_tables tables, int recv_token) {
    int source = find_range(tables.source_starts, comm->ranks, recv_token);
    return {source, source * comm->max_tokens + (recv_token - tables.source_starts[source])};
}

// False if the row never came.
EPF_DEVICE bool await_row(const epf_comm *comm, window_slot from) {
    uint64_t step_id = shared.window.step_id;
    const uint64_t *flag = shared.window.flags + from.slot;
    return warp_all(load_acquire(flag) == step_id ||
                    await_late_row(comm, flag, step_id, from.source));
}

template <bool ALIGNED>
EPF_DEVICE fetched_part fetch_part(const epf_step *step, const epf_payload *payload,
                                   window_slot from, part_iter iter) {
    char *row = shared.window.rows + (int64_t)from.slot * payload->wire_bytes;
    const char *meta = shared.window.metadata + from.slot * epf_meta_bytes(step->route.topk);
    fetched_part fetched = {{},
                            {-1},
                            {},
                            load_fragment<EPF_BYTE, ALIGNED, LOADS, READ_LAST>(
                                payload, window_row(payload, row), iter.part)};
    if (!step->routes) {
        fetched.recv_choice = stored_recv_choice(&step->route, iter.row);
    } else if (lane_id() < step->route.topk) {
        fetched.entry = load_entry(meta, lane_id());
        fetched.meta = *(const epf_token_meta *)meta;
    }
    return fetched;
}

// Stores the fragment to the output's `row` of each lane where that is not negative. Knowing that
// row's local `expert` saves a division.
template <bool ALIGNED>
EPF_DEVICE void store_to_rows(const epf_payload *payload, const fragment<LOADS> *loaded, int part,
                              int row, bool knows_expert, int expert) {
    const epf_scales *scales = &payload->output_scales;
    row_ref to = {epf_row(payload->output, row),
                  knows_expert ? epf_expert_scale_row(scales, scales->expert_rows ? expert : 0, row)
                               : epf_scale_row(scales, row),
                  scales->column_stride};
#pragma unroll 1
    for (unsigned lanes = warp_ballot(row >= 0); lanes; lanes &= lanes - 1) {
        int lane = lowest_lane(lanes);
        store_fragment<EPF_BYTE, ALIGNED, LOADS>(payload, loaded, part,
                                                 {warp_shuffle_pointer(to.row, lane),
                                                  warp_shuffle_pointer(to.scales, lane),
                                                  to.scale_stride});
    }
}

template <bool ALIGNED>
EPF_DEVICE void store_to_output(const epf_step *step, const epf_receipt *receipt,
                                const epf_payload *payload, recv_tables tables, int source,
                                part_iter iter, const fetched_part *fetched) {
    epf_recv_choice recv_choice =
        step->routes ? recv_choice_of(step, tables, source, iter.row, fetched->entry)
                     : fetched->recv_choice;
    int once = lane_id() == 0 ? iter.row : -1;
    store_to_rows<ALIGNED>(payload, &fetched->part, iter.part,
                           rows_are_recv_tokens(step) ? once : recv_choice.row, step->routes,
                           fetched->entry.expert);
    if (step->routes && iter.part == iter.parts - 1 && lane_id() < step->route.topk)
        record_recv_choice(&step->route, receipt, iter.row, lane_id(), source, fetched->meta,
                           fetched->entry.expert, recv_choice);
}

// The second barrier, which also votes on success. After a failure the tables are cleared, which
// must wait until no copy warp is searching them.
EPF_DEVICE bool placement_barrier(const epf_step *step, bool ok) {
    if (block_barrier_and(ok))
        return true;
    if (warp_id() == INDEX_WARP)
        clear_tables(step);
    block_barrier();
    return false;
}

template <bool ALIGNED>
EPF_DEVICE void run_copy_warp(const epf_step *step, const epf_receipt *receipt,
                              const epf_payload *payload, const receive_plan *plan, int warp) {
    const epf_comm *comm = &step->comm;
    recv_tables tables = shared_tables(comm);
    part_iter iter = start_iter(plan->iter, warp * gridDim.x + blockIdx.x);
    if (warp == 0)
        prefetch_rows(step, payload);
    block_barrier();
    int received = shared.received;
    bool ok = true, placed = false;
#pragma unroll 1
    for (; iter.row < received; advance(&iter)) {
        window_slot from = find_window_slot(comm, tables, iter.row);
        if (!await_row(comm, from))
            break;
        fetched_part fetched = fetch_part<ALIGNED>(step, payload, from, iter);
        if (!placed)
            ok = placement_barrier(step, true);
        placed = true;
        if (!ok)
            break;
        store_to_output<ALIGNED>(step, receipt, payload, tables, from.source, iter, &fetched);
    }
    if (!placed)
        ok = placement_barrier(step, true);
    if (ok && iter.row < received)
        withdraw_counts(comm, receipt->expert_counts, receipt->source_counts);
    if (ok && plan->zeroes_gaps)
        zero_gaps<ALIGNED>(
            comm, payload, step->routes ? tables.expert_starts : step->route.expert_starts,
            step->routes ? tables.expert_counts : step->route.expert_counts, COPY_WARPS);
    if (plan->records_in_grid)
        record_in_grid(step, receipt, plan->statistics_count, ok ? shared.window.step_id : 0,
                       COPY_WARPS);
}

EPF_DEVICE void run_index_warp(const epf_step *step, const epf_receipt *receipt) {
    const epf_comm *comm = &step->comm;
    epf_step_counter counter = *call_counter_of(step);
    prefetch_flags(comm);
    recv_tables tables = shared_tables(comm);
    int parity = epf_counter_parity(counter);
    if (lane_id() == 0)
        shared.window = {counter.step,
                         (const uint64_t *)(comm->segment + comm->offsets.dispatch_flags) +
                             parity * epf_dispatch_slots(comm),
                         comm->segment + epf_metadata_offset(comm, parity),
                         comm->segment + epf_dispatch_rows_offset(comm, parity)};
    if (is_last_block())
        begin_receive_half(step);
    block_barrier();
    bool ok = shared.received >= 0;
    if (step->routes)
        ok = ok && place_experts(step, counter.step, tables);
    placement_barrier(step, ok);
    if (step->routes && is_last_block())
        record_experts(step, receipt, tables);
}

EPF_DEVICE void run_protocol_warp(const epf_step *step, const epf_receipt *receipt) {
    const epf_comm *comm = &step->comm;
    step_ctx ctx = load_step_ctx(step, call_counter_of(step));
    recv_tables tables = shared_tables(comm);
    FOR_LANES (source, step->routes ? 0 : comm->ranks)
        tables.source_starts[source] = step->route.source_starts[source];
    int received = -1;
    if (await_summaries(step, &ctx, step->routes ? tables.source_starts : NULL))
        received =
            step->routes ? warp_prefix_sum(tables.source_starts, comm->ranks) : ctx.header.received;
    if (lane_id() == 0)
        shared.received = received;
    block_barrier();
    bool ok = placement_barrier(step, true);
    if (step->routes && is_last_block())
        record_sources(step, receipt, tables, ok, ctx.counter.step, 0);
}

template <bool ALIGNED>
EPF_KERNEL receive_rows(EPF_ARGUMENT receive_plan plan, EPF_ARGUMENT epf_step step,
                        EPF_ARGUMENT epf_receipt receipt, EPF_ARGUMENT epf_payload payload) {
    grid_dependency_wait();
    int warp = uniform_warp_id();
    if (warp == PROTOCOL_WARP)
        run_protocol_warp(&step, &receipt);
    else if (warp == INDEX_WARP)
        run_index_warp(&step, &receipt);
    else
        run_copy_warp<ALIGNED>(&step, &receipt, &payload, &plan, warp);
}

static const void *const kernels[] = {(const void *)receive_rows<false>,
                                      (const void *)receive_rows<true>};
const epf_kernel_list epf_ll_dispatch_receive_kernels = EPF_KERNEL_LIST(kernels);

epf_status epf_cuda_ll_dispatch_receive(const epf_step *step, const epf_receipt *receipt,
                                        int32_t statistics_count, const epf_payload *payload,
                                        epf_stream stream) {
    receive_plan plan = {
        plan_iter(COPY_WARPS * step->blocks, parts_of_row<EPF_BYTE, LOADS>(payload)),
        statistics_count, has_gaps(step), step->routes && needs_grid_record(&step->route, receipt)};
    const void *arguments[] = {&plan, step, receipt, payload};
    return epf_launch_pdl(kernels[payload->aligned], step, step->blocks,
                          recv_tables_bytes(&step->comm), arguments, stream);
}
