// The receiver's side of a routing: the output row of each received choice, and the receipt (the
// counts and indices that the caller gets back).
#ifndef EPF_EXCHANGE_GPU_RECV_TOKENS_CUH
#define EPF_EXCHANGE_GPU_RECV_TOKENS_CUH

#include "exchange/gpu/handshake.cuh"
#include "exchange/row_ref.h"

// In shared memory. Every block works them out for itself from the sources' counts.
struct recv_tables {
    int32_t *source_starts; // [R + 1]
    int32_t *expert_counts; // [L]
    int32_t *expert_starts; // [L + 1]
    int32_t *earlier;       // [R][max_local_experts]: an expert's rows from lower ranks
};

EPF_INLINE int count_cells(const epf_comm *comm) {
    return comm->ranks * comm->max_local_experts;
}

EPF_INLINE size_t recv_tables_bytes(const epf_comm *comm) {
    return (size_t)(comm->ranks + 2 * comm->local_experts + 2 + count_cells(comm)) *
           sizeof(int32_t);
}

// Every lane of the warp calls it.
EPF_DEVICE recv_tables shared_tables(const epf_comm *comm) {
    int32_t *starts = (int32_t *)pin_shared(dynamic_shared());
    int32_t *counts = starts + comm->ranks + 1;
    return {starts, counts, counts + comm->local_experts, counts + 2 * comm->local_experts + 1};
}

// The functions that fill the tables are one warp's work.

// Fills `expert_starts`, and gives the capacity that the routing needs.
EPF_DEVICE int32_t start_experts(const epf_step *step, recv_tables tables) {
    const epf_route *route = &step->route;
    int experts = step->comm.local_experts;
    if (route->layout == EPF_LAYOUT_PADDED) {
        int largest = 0;
        FOR_LANES (expert, experts) {
            tables.expert_starts[expert] = expert * route->capacity;
            largest = max(largest, tables.expert_counts[expert]);
        }
        if (lane_id() == 0)
            tables.expert_starts[experts] = route->rows;
        return (int32_t)warp_max(largest);
    }
    unsigned alignment = route->alignment;
    FOR_LANES (expert, experts)
        tables.expert_starts[expert] = (int32_t)min(
            (tables.expert_counts[expert] + alignment - 1) / alignment * alignment, INT32_MAX);
    int32_t packed = warp_prefix_sum(tables.expert_starts, experts);
    return route->layout == EPF_LAYOUT_PACKED ? packed : tables.source_starts[step->comm.ranks];
}

// Fills the experts' tables, after `source_starts`. False, and reported, if the rows do not fit.
EPF_DEVICE bool place_experts(const epf_step *step, uint64_t step_id, recv_tables tables) {
    constexpr int AT_ONCE = 8;
    const epf_comm *comm = &step->comm;
    const int32_t *counts = opaque_pointer(epf_counts_of(comm, step_id, 0));
    unsigned stride = comm->max_local_experts, cells = count_cells(comm);
    FOR_LANES (expert, comm->local_experts) {
        int32_t total = 0;
        unsigned last = cells - stride + expert;
        FOR_EVERY (first, (unsigned)expert, cells, AT_ONCE * stride) {
            // Past the last source it is read again, since loads under no condition overlap best.
            int32_t held[AT_ONCE];
#pragma unroll
            for (int at = 0; at < AT_ONCE; at++)
                held[at] = counts[min(first + at * stride, last)];
#pragma unroll
            for (int at = 0; at < AT_ONCE; at++) {
                if (first + at * stride < cells) {
                    tables.earlier[first + at * stride] = total;
                    total = add_counts(total, held[at]);
                }
            }
        }
        tables.expert_counts[expert] = total;
    }
    int32_t needed = start_experts(step, tables);
    if (needed <= step->route.capacity && needed < INT32_MAX)
        return true;
    report_fault(comm, step_id, EPF_FAULT_CAPACITY, comm->rank, needed, step->route.capacity);
    return false;
}

// Sets the tables of a routing that brings nothing.
EPF_COLD void clear_tables(const epf_step *step) {
    recv_tables tables = shared_tables(&step->comm);
    warp_sync();
    FOR_LANES (at, (int)(recv_tables_bytes(&step->comm) / sizeof(int32_t)))
        tables.source_starts[at] = 0;
    warp_sync();
    start_experts(step, tables);
    warp_sync();
}

EPF_DEVICE epf_topk_meta load_entry(const char *meta, int column) {
    return ((const epf_topk_meta *)(meta + sizeof(epf_token_meta)))[column];
}

// The output row of a source's first choice of a local expert.
EPF_DEVICE int first_row_from(const epf_comm *comm, recv_tables tables, int source, int expert) {
    return tables.expert_starts[expert] + tables.earlier[source * comm->max_local_experts + expert];
}

EPF_DEVICE epf_recv_choice recv_choice_of(const epf_step *step, recv_tables tables, int source,
                                          int recv_token, epf_topk_meta entry) {
    if (entry.expert < 0)
        return {-1, 0.0f};
    if (step->route.layout == EPF_LAYOUT_BY_TOKEN)
        return {recv_token, entry.weight};
    return {first_row_from(&step->comm, tables, source, entry.expert) + entry.index, entry.weight};
}

// Lane k gets the received token's k-th choice.
EPF_DEVICE epf_recv_choice stored_recv_choice(const epf_route *route, int recv_token) {
    return lane_id() < route->topk
               ? route->recv_choices[(int64_t)recv_token * route->topk + lane_id()]
               : epf_recv_choice{-1, 0.0f};
}

EPF_DEVICE void store_if_given(int32_t *optional, int64_t at, int32_t value) {
    if (optional)
        optional[at] = value;
}

// One warp zeroes the receipt's counts, when a source timed out after they were written.
EPF_COLD void withdraw_counts(const epf_comm *comm, int32_t *expert_counts,
                              int32_t *source_counts) {
    FOR_LANES (expert, comm->local_experts)
        store_if_given(expert_counts, expert, 0);
    FOR_LANES (source, comm->ranks)
        store_if_given(source_counts, source, 0);
}

EPF_DEVICE void describe_row(const epf_receipt *receipt, int row, int source, int token) {
    store_if_given(receipt->row_ranks, row, source);
    store_if_given(receipt->row_tokens, row, token);
}

// `at` is a row, or by token a row's column.
EPF_DEVICE void describe_choice(const epf_receipt *receipt, int64_t at, int expert, float weight) {
    if (receipt->row_weights)
        receipt->row_weights[at] = weight;
    if (receipt->row_ids)
        epf_store_id(receipt->row_ids, receipt->row_ids_dtype, at, expert);
}

// Stores one top-k entry of a received token in the route and the receipt.
EPF_DEVICE void record_recv_choice(const epf_route *route, const epf_receipt *receipt,
                                   int recv_token, int column, int source, epf_token_meta meta,
                                   int expert, epf_recv_choice recv_choice) {
    int64_t at = (int64_t)recv_token * route->topk + column;
    bool by_token = route->layout == EPF_LAYOUT_BY_TOKEN;
    route->recv_choices[at] = recv_choice;
    if (column == 0)
        route->recv_tokens[recv_token] = {source, meta.token, meta.ordinal};
    if (by_token ? column == 0 : recv_choice.row >= 0)
        describe_row(receipt, by_token ? recv_token : recv_choice.row, source, meta.token);
    if (by_token || recv_choice.row >= 0)
        describe_choice(receipt, by_token ? at : recv_choice.row, expert, recv_choice.weight);
}

// Whether the receipt asks for anything that record_in_grid writes.
EPF_INLINE bool needs_grid_record(const epf_route *route, const epf_receipt *receipt) {
    bool rows =
        receipt->row_ranks || receipt->row_tokens || receipt->row_weights || receipt->row_ids;
    bool gaps = route->layout == EPF_LAYOUT_BY_TOKEN ||
                (route->layout == EPF_LAYOUT_PACKED && route->alignment > 1);
    return (rows && gaps) || receipt->statistics;
}

// By token, `threads` mark the rows from `first` on as standing for no token.
EPF_DEVICE void mark_unused_rows(const epf_route *route, const epf_receipt *receipt, int64_t first,
                                 int thread, int threads) {
    FOR_EVERY (row, first + thread, route->rows, threads)
        describe_row(receipt, (int)row, -1, -1);
    FOR_EVERY (at, first * route->topk + thread, (int64_t)route->rows * route->topk, threads)
        describe_choice(receipt, at, -1, 0.0f);
}

// The grid's first `warps` warps of each block mark the rows that stand for no token, and copy the
// statistics of step `step_id`, or zeros if that is 0.
EPF_COLD void record_in_grid(const epf_step *step, const epf_receipt *receipt, int statistics_count,
                             uint64_t step_id, int warps) {
    const epf_comm *comm = &step->comm;
    const epf_route *route = &step->route;
    recv_tables tables = shared_tables(comm);
    int grid_warps = warps * gridDim.x, thread = grid_warp() * WARP + lane_id();
    if (route->layout == EPF_LAYOUT_BY_TOKEN)
        mark_unused_rows(route, receipt, tables.source_starts[comm->ranks], thread,
                         grid_warps * WARP);
    FOR_EVERY (expert, grid_warp(), route->layout == EPF_LAYOUT_PACKED ? comm->local_experts : 0,
               grid_warps) {
        FOR_EVERY (row, tables.expert_starts[expert] + tables.expert_counts[expert] + lane_id(),
                   tables.expert_starts[expert + 1], WARP) {
            describe_row(receipt, row, -1, -1);
            describe_choice(receipt, row, -1, 0.0f);
        }
    }
    FOR_EVERY (at, (int64_t)thread,
               receipt->statistics ? (int64_t)comm->ranks * statistics_count : 0,
               grid_warps * WARP) {
        const int32_t *from = epf_statistics_of(comm, step_id, (int)(at / statistics_count));
        receipt->statistics[at] = step_id ? from[at % statistics_count] : 0;
    }
}

EPF_DEVICE void record_source_ranges(const epf_comm *comm, int32_t *ranges, recv_tables tables) {
    FOR_LANES (expert, comm->local_experts) {
        int32_t end = tables.expert_counts[expert];
#pragma unroll 1
        for (int source = comm->ranks - 1; source >= 0; source--) {
            int32_t first = tables.earlier[source * comm->max_local_experts + expert];
            ranges[2 * (expert * comm->ranks + source)] = end - first;
            ranges[2 * (expert * comm->ranks + source) + 1] = first;
            end = first;
        }
    }
}

// One warp stores the experts' tables in the route and the receipt.
EPF_DEVICE void record_experts(const epf_step *step, const epf_receipt *receipt,
                               recv_tables tables) {
    int experts = step->comm.local_experts;
    FOR_LANES (expert, experts) {
        int32_t count = tables.expert_counts[expert], start = tables.expert_starts[expert];
        step->route.expert_counts[expert] = count;
        step->route.expert_starts[expert] = start;
        store_if_given(receipt->expert_counts, expert, count);
        store_if_given(receipt->expert_offsets, expert, start);
        if (receipt->expert_totals)
            atomicAdd(&receipt->expert_totals[expert], count);
    }
    if (lane_id() == 0) {
        step->route.expert_starts[experts] = tables.expert_starts[experts];
        store_if_given(receipt->expert_offsets, experts, tables.expert_starts[experts]);
    }
}

// One warp stores the sources' tables, and the header of a step that was `ok` or has failed.
EPF_DEVICE void record_sources(const epf_step *step, const epf_receipt *receipt, recv_tables tables,
                               bool ok, uint64_t step_id, int most_tokens) {
    const epf_comm *comm = &step->comm;
    const epf_route *route = &step->route;
    if (lane_id() == 0)
        *route->header = {ok ? route->shape : 0, step_id, tables.source_starts[comm->ranks],
                          most_tokens};
    FOR_LANES (source, comm->ranks + 1) {
        int32_t start = tables.source_starts[source];
        route->source_starts[source] = start;
        store_if_given(receipt->source_offsets, source, start);
        if (source < comm->ranks)
            store_if_given(receipt->source_counts, source,
                           tables.source_starts[source + 1] - start);
    }
    if (receipt->source_ranges)
        record_source_ranges(comm, receipt->source_ranges, tables);
}

#endif
