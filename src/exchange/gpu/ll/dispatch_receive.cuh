// Low-latency dispatch, the receive half. The summaries tell how many rows each source sends. A
// copy warp then acquires one row's flag, and copies a part of that row from the window to the
// output row of each local expert that the token chose. In place, it writes the row's slot instead.
#ifndef EPF_EXCHANGE_GPU_LL_DISPATCH_RECEIVE_CUH
#define EPF_EXCHANGE_GPU_LL_DISPATCH_RECEIVE_CUH

#include "exchange/gpu/fragments.cuh"
#include "exchange/gpu/ll/common.cuh"
#include "exchange/gpu/recv_tokens.cuh"

constexpr int RECEIVE_LOADS = 8;
// A protocol warp can copy so many of the statistics in the time that the rows take.
constexpr int MOST_EARLY_STATISTICS = 4 * WARP;

struct receive_plan {
    part_iter iter;
    int statistics_count;
    bool zeroes_gaps, records_in_grid;
    uint16_t early_statistics; // in place of `statistics_count`, for the protocol warps
};

static inline receive_plan plan_receive(const epf_step *step, const epf_receipt *receipt,
                                        int32_t statistics_count, const epf_payload *payload) {
    int64_t words = (int64_t)step->comm.ranks * statistics_count;
    bool early = step->routes && receipt->statistics && statistics_count <= UINT16_MAX &&
                 words <= (int64_t)MOST_EARLY_STATISTICS * step->blocks;
    epf_receipt late = *receipt;
    late.statistics = early ? NULL : late.statistics;
    return {plan_iter(COPY_WARPS * step->blocks, parts_of_row<EPF_BYTE, RECEIVE_LOADS>(payload)),
            early ? 0 : statistics_count, epf_has_gaps(step),
            step->routes && needs_grid_record(&step->route, &late),
            (uint16_t)(early ? statistics_count : 0)};
}

static __shared__ struct {
    dispatch_window window;
    int received; // tokens, or -1 if the ranks did not agree on the step
} receive_shared;

// Only an instance that MAY_STAY serves rows in place.
template <typename LINK, bool ALIGNED, bool WHOLE = false, bool MAY_STAY = false,
          bool ONE_NODE = WHOLE>
struct ll_dispatch_receive {
    LINK link;
    const epf_step *step;
    const epf_receipt *receipt;
    const epf_payload *payload;
    const receive_plan *plan;

    recv_tables tables;
    uint64_t step_id;
    // A copy warp's part of a received token.
    part_iter iter;
    int source;
    int32_t kept_slot; // in place, among those of both windows
    fragment<RECEIVE_LOADS> part;
    epf_token_meta meta;
    epf_topk_meta entry;         // the lane's top-k entry, in a step that routes
    epf_recv_choice recv_choice; // the same, from the handle, in any other

    // The rest is left unset, since zeroing it would show in the time.
    EPF_MEMBER ll_dispatch_receive(LINK link, const epf_step *step, const epf_receipt *receipt,
                                   const epf_payload *payload, const receive_plan *plan)
        : link(link), step(step), receipt(receipt), payload(payload), plan(plan) {}

    template <warp_role ROLE>
    EPF_MEMBER void run(int warp) {
        if (ROLE == COPY)
            plan_parts(warp);
        if (ROLE == INDEX)
            open_window();
        if (ROLE == PROTOCOL)
            count_sources();
        block_barrier(); // The summaries are acquired, and each source's first token is known.

        // A copy warp's first part is on its way from memory while its place is worked out.
        int received = receive_shared.received;
        bool ok = ROLE != INDEX ||
                  (received >= 0 && (!step->routes || place_experts(step, step_id, tables)));
#pragma unroll 1
        for (bool placed = false;; placed = true) {
            bool fetched = ROLE == COPY && iter.row < received && fetch_part();
            if (ROLE == COPY && !placed && marks_early() && received >= 0)
                mark_unused_rows(&step->route, receipt, received, thread_from_end(warp),
                                 COPY_WARPS * WARP * gridDim.x);
            if (!placed)
                ok = block_barrier_and(ok); // Each expert's first row is known.
            if (!ok || !fetched)
                break;
            store_part();
            advance(&iter);
        }

        if (!ok) {
            if (ROLE == INDEX)
                clear_tables(step);
            block_barrier(); // The tables say that nothing came.
        }
        if (ROLE == COPY && ok)
            finish_output(received);
        if (ROLE == COPY && plan->records_in_grid && !(ok && marks_early()))
            record_in_grid(step, receipt, plan->statistics_count,
                           ok ? receive_shared.window.step_id : 0, COPY_WARPS);
        if (ROLE == INDEX && step->routes && is_last_block())
            record_experts(step, receipt, tables);
        if (ROLE == PROTOCOL && step->routes && is_last_block())
            record_sources(step, receipt, tables, ok, step_id, 0);
        if (ROLE == PROTOCOL && plan->early_statistics)
            copy_statistics(ok);
    }

    EPF_MEMBER bool in_place() const {
        return MAY_STAY && payload->in_place;
    }

    // ---- The copy warps ----

    // If the unused rows by token are all that record_in_grid would write, the copy warps mark them
    // while the index warp places the experts.
    EPF_MEMBER bool marks_early() const {
        return (WHOLE || MAY_STAY) && plan->records_in_grid &&
               step->route.layout == EPF_LAYOUT_BY_TOKEN && !plan->statistics_count;
    }

    // Rows go to the first warps, so this begins with the last.
    EPF_MEMBER int thread_from_end(int warp) const {
        return ((COPY_WARPS - 1 - warp) * gridDim.x + blockIdx.x) * WARP + lane_id();
    }

    // Rows that came some time ago may have left the cache, so one warp of each block asks for
    // them. The flags only tell which, so they need no ordering.
    EPF_MEMBER void plan_parts(int warp) {
        const epf_comm *comm = &step->comm;
        tables = shared_tables(comm);
        iter = start_iter(plan->iter, warp * gridDim.x + blockIdx.x);
        int slot = lane_id() * gridDim.x + blockIdx.x;
        if (warp > 0 || slot >= epf_dispatch_slots(comm) || !payload->wire_bytes)
            return;
        epf_step_counter counter = *receive_counter<WHOLE>(step);
        uint64_t even = load_relaxed(epf_dispatch_flags_of(comm, 0) + slot);
        uint64_t odd = load_relaxed(epf_dispatch_flags_of(comm, 1) + slot);
        if ((epf_counter_parity(counter) ? odd : even) == counter.step)
            prefetch_to_l2(find_window(step, payload, counter, slot).rows, payload->wire_bytes);
    }

    // False if the row never came.
    EPF_MEMBER bool fetch_part() {
        const epf_comm *comm = &step->comm;
        const dispatch_window &window = receive_shared.window;
        source = find_range(tables.source_starts, comm->ranks, iter.row);
        int slot = source * comm->max_tokens + (iter.row - tables.source_starts[source]);
        uint64_t awaited = window.step_id;
        const uint64_t *flag = window.flags + slot;
        if (!warp_all(load_acquire(flag) == awaited ||
                      await_late_row<ONE_NODE>(comm, flag, awaited, source)))
            return false;
        char *row = window.rows + (int64_t)slot * payload->wire_bytes;
        const char *metadata = window.metadata + slot * epf_meta_bytes(step->route.topk);
        // The two windows' flags are one array too.
        if (in_place())
            kept_slot = (int32_t)(flag - epf_dispatch_flags_of(comm, 0));
        else
            part = load_fragment<EPF_BYTE, ALIGNED, RECEIVE_LOADS, READ_LAST>(
                payload, epf_window_row(payload, row), iter.part);
        entry = {-1};
        if (!step->routes) {
            recv_choice = stored_recv_choice(&step->route, iter.row);
        } else if (lane_id() < step->route.topk) {
            entry = load_entry(metadata, lane_id());
            meta = *(const epf_token_meta *)metadata;
        }
        return true;
    }

    // Each lane names one output row, or none. Knowing that row's expert saves a division.
    EPF_MEMBER void store_part() {
        const epf_scales *scales = &payload->output_scales;
        if (step->routes)
            recv_choice = recv_choice_of(step, tables, source, iter.row, entry);
        int row = !epf_rows_are_recv_tokens(step) ? recv_choice.row : lane_id() ? -1 : iter.row;
        char *to = epf_row(payload->output, row);
        char *to_scales =
            step->routes ? epf_expert_scale_row(scales, scales->expert_rows ? entry.expert : 0, row)
                         : epf_scale_row(scales, row);
        if (in_place() && row >= 0)
            ((int32_t *)scales->data)[row] = kept_slot;
        FOR_SET_LANES (lane, in_place() ? 0 : warp_ballot(row >= 0))
            store_fragment<EPF_BYTE, ALIGNED, RECEIVE_LOADS>(payload, &part, iter.part,
                                                             {warp_shuffle_pointer(to, lane),
                                                              warp_shuffle_pointer(to_scales, lane),
                                                              scales->column_stride});
        if (step->routes && iter.part == iter.parts - 1 && lane_id() < step->route.topk)
            record_recv_choice(&step->route, receipt, iter.row, lane_id(), source, meta,
                               entry.expert, recv_choice);
    }

    EPF_MEMBER void finish_output(int received) const {
        if (iter.row < received)
            withdraw_counts(&step->comm, receipt->expert_counts, receipt->source_counts);
        if (plan->zeroes_gaps)
            zero_gaps<ALIGNED>(&step->comm, payload,
                               step->routes ? tables.expert_starts : step->route.expert_starts,
                               step->routes ? tables.expert_counts : step->route.expert_counts,
                               COPY_WARPS);
    }

    // ---- The index warp ----

    EPF_MEMBER void open_window() {
        epf_step_counter counter = *receive_counter<WHOLE>(step);
        prefetch_flags(&step->comm);
        tables = shared_tables(&step->comm);
        step_id = counter.step;
        if (lane_id() == 0)
            receive_shared.window = find_window(step, payload, counter, 0);
        if (in_place() && is_last_block() && lane_id() == 0)
            *epf_in_place_parity_of(&step->route) = epf_counter_parity(counter);
        if (!WHOLE && is_last_block())
            begin_receive_half(link, step);
    }

    // ---- The protocol warp ----

    EPF_MEMBER void count_sources() {
        int ranks = step->comm.ranks, received = -1;
        handshake own = load_handshake(step, receive_counter<WHOLE>(step));
        tables = shared_tables(&step->comm);
        step_id = own.ctx.counter.step;
        FOR_LANES (rank, step->routes ? 0 : ranks)
            tables.source_starts[rank] = step->route.source_starts[rank];
        if (await_summaries<EARLY_POLLS<WHOLE>>(&own, step->routes ? tables.source_starts : NULL))
            received = step->routes ? warp_prefix_sum(tables.source_starts, ranks)
                                    : own.ctx.header.received;
        if (lane_id() == 0)
            receive_shared.received = received;
    }

    EPF_MEMBER void copy_statistics(bool ok) const {
        int count = plan->early_statistics;
        FOR_EVERY (at, (int)blockIdx.x * WARP + lane_id(), step->comm.ranks * count,
                   (int)gridDim.x * WARP)
            receipt->statistics[at] =
                ok ? epf_statistics_of(&step->comm, step_id, at / count)[at % count] : 0;
    }
};

#endif
