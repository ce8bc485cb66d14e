// The receiver's side of a routing: where each arriving row belongs, and the receipt.
#ifndef EPF_EXCHANGE_GPU_ARRIVALS_CUH
#define EPF_EXCHANGE_GPU_ARRIVALS_CUH

#include "exchange/gpu/turn.cuh"

// In shared memory. Every block works them out for itself from the sources' counts.
struct arrival_tables {
    int32_t *source_starts; // [R + 1]
    int32_t *expert_counts; // [L]
    int32_t *expert_starts; // [L + 1]
    int32_t *earlier;       // [R][most_local_experts]: an expert's rows from lower ranks
};

EPF_INLINE int count_cells(const epf_world *world) {
    return world->ranks * world->most_local_experts;
}

EPF_INLINE size_t arrival_tables_bytes(const epf_world *world) {
    return (size_t)(world->ranks + 2 * world->local_experts + 2 + count_cells(world)) *
           sizeof(int32_t);
}

// Every lane of the warp calls it.
EPF_DEVICE arrival_tables shared_tables(const epf_world *world) {
    int32_t *starts = (int32_t *)pin_shared(dynamic_shared());
    int32_t *counts = starts + world->ranks + 1;
    return {starts, counts, counts + world->local_experts, counts + 2 * world->local_experts + 1};
}

// The functions that fill the tables are one warp's work.

// Fills `expert_starts`, and gives the capacity that the routing needs.
EPF_DEVICE int32_t start_experts(const epf_step *step, arrival_tables tables) {
    const epf_route *route = &step->route;
    int experts = step->world.local_experts;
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
    int32_t packed = lengths_to_starts(tables.expert_starts, experts);
    return route->layout == EPF_LAYOUT_PACKED ? packed : tables.source_starts[step->world.ranks];
}

// Fills the experts' tables, once `source_starts` stands. False, and reported, if the routing does
// not fit.
EPF_DEVICE bool place_experts(const epf_step *step, uint64_t number, arrival_tables tables) {
    constexpr int AT_ONCE = 8;
    const epf_world *world = &step->world;
    const int32_t *counts = hide_origin(epf_counts_of(world, world->segment, number, 0));
    unsigned stride = world->most_local_experts, cells = count_cells(world);
    FOR_LANES (expert, world->local_experts) {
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
    report_fault(world, number, EPF_FAULT_CAPACITY, world->rank, needed, step->route.capacity);
    return false;
}

// Sets the tables of a routing that brings nothing.
EPF_COLD void clear_tables(const epf_step *step) {
    arrival_tables tables = shared_tables(&step->world);
    warp_sync();
    FOR_LANES (at, (int)(arrival_tables_bytes(&step->world) / sizeof(int32_t)))
        tables.source_starts[at] = 0;
    warp_sync();
    start_experts(step, tables);
    warp_sync();
}

// Whether a step has one row for each arrival, at the arrival's number.
EPF_INLINE bool rows_are_arrivals(const epf_step *step) {
    return step->by_arrival || step->route.layout == EPF_LAYOUT_BY_TOKEN;
}

EPF_DEVICE epf_label_entry load_entry(const char *label, int column) {
    return ((const epf_label_entry *)(label + sizeof(epf_label)))[column];
}

// Where a source's first row for a local expert stands.
EPF_DEVICE int first_row_from(const epf_world *world, arrival_tables tables, int source,
                              int expert) {
    return tables.expert_starts[expert] +
           tables.earlier[source * world->most_local_experts + expert];
}

EPF_DEVICE epf_term term_of(const epf_step *step, arrival_tables tables, int source, int arrival,
                            epf_label_entry entry) {
    if (entry.expert < 0)
        return {-1, 0.0f};
    if (step->route.layout == EPF_LAYOUT_BY_TOKEN)
        return {arrival, entry.weight};
    return {first_row_from(&step->world, tables, source, entry.expert) + entry.index, entry.weight};
}

// Lane k gets the arrival's k-th term.
EPF_DEVICE epf_term stored_term(const epf_route *route, int arrival) {
    return lane_id() < route->topk ? route->terms[(int64_t)arrival * route->topk + lane_id()]
                                   : epf_term{-1, 0.0f};
}

EPF_DEVICE void put(int32_t *optional, int64_t at, int32_t value) {
    if (optional)
        optional[at] = value;
}

// One warp's work, for a source that fell silent when the counts already stood.
EPF_COLD void withdraw_counts(const epf_world *world, int32_t *expert_counts,
                              int32_t *source_counts) {
    FOR_LANES (expert, world->local_experts)
        put(expert_counts, expert, 0);
    FOR_LANES (source, world->ranks)
        put(source_counts, source, 0);
}

EPF_DEVICE void describe_row(const epf_receipt *receipt, int row, int source, int token) {
    put(receipt->row_ranks, row, source);
    put(receipt->row_tokens, row, token);
}

// `at` is a row, or by token a row's column.
EPF_DEVICE void describe_choice(const epf_receipt *receipt, int64_t at, int expert, float weight) {
    if (receipt->row_weights)
        receipt->row_weights[at] = weight;
    if (receipt->row_ids)
        epf_store_id(receipt->row_ids, receipt->row_ids_dtype, at, expert);
}

// Stores one column of an arrival in the route and the receipt.
EPF_DEVICE void record_term(const epf_route *route, const epf_receipt *receipt, int arrival,
                            int column, int source, epf_label label, int expert, epf_term term) {
    int64_t at = (int64_t)arrival * route->topk + column;
    bool by_token = route->layout == EPF_LAYOUT_BY_TOKEN;
    route->terms[at] = term;
    if (column == 0)
        route->arrivals[arrival] = {source, label.token, label.ordinal};
    if (by_token ? column == 0 : term.row >= 0)
        describe_row(receipt, by_token ? arrival : term.row, source, label.token);
    if (by_token || term.row >= 0)
        describe_choice(receipt, by_token ? at : term.row, expert, term.weight);
}

// Whether the receipt asks for anything that record_in_grid writes.
EPF_INLINE bool needs_grid_record(const epf_route *route, const epf_receipt *receipt) {
    bool rows =
        receipt->row_ranks || receipt->row_tokens || receipt->row_weights || receipt->row_ids;
    bool gaps = route->layout == EPF_LAYOUT_BY_TOKEN ||
                (route->layout == EPF_LAYOUT_PACKED && route->alignment > 1);
    return (rows && gaps) || receipt->statistics;
}

// The grid's first `warps` warps of each block mark the rows that stand for no token, and copy the
// statistics of step `number`, or zeros if that is 0.
EPF_COLD void record_in_grid(const epf_step *step, const epf_receipt *receipt, int statistics_count,
                             uint64_t number, int warps) {
    const epf_world *world = &step->world;
    const epf_route *route = &step->route;
    arrival_tables tables = shared_tables(world);
    int grid_warps = warps * gridDim.x, thread = grid_warp() * WARP + lane_id();
    if (route->layout == EPF_LAYOUT_BY_TOKEN) {
        int64_t first = tables.source_starts[world->ranks];
        FOR_EVERY (row, first + thread, route->rows, grid_warps * WARP)
            describe_row(receipt, (int)row, -1, -1);
        FOR_EVERY (at, first * route->topk + thread, (int64_t)route->rows * route->topk,
                   grid_warps * WARP)
            describe_choice(receipt, at, -1, 0.0f);
    }
    FOR_EVERY (expert, grid_warp(), route->layout == EPF_LAYOUT_PACKED ? world->local_experts : 0,
               grid_warps) {
        FOR_EVERY (row, tables.expert_starts[expert] + tables.expert_counts[expert] + lane_id(),
                   tables.expert_starts[expert + 1], WARP) {
            describe_row(receipt, row, -1, -1);
            describe_choice(receipt, row, -1, 0.0f);
        }
    }
    FOR_EVERY (at, (int64_t)thread,
               receipt->statistics ? (int64_t)world->ranks * statistics_count : 0,
               grid_warps * WARP) {
        const int32_t *from =
            epf_statistics_of(world, world->segment, number, (int)(at / statistics_count));
        receipt->statistics[at] = number ? from[at % statistics_count] : 0;
    }
}

EPF_DEVICE void record_source_ranges(const epf_world *world, int32_t *ranges,
                                     arrival_tables tables) {
    FOR_LANES (expert, world->local_experts) {
        int32_t end = tables.expert_counts[expert];
#pragma unroll 1
        for (int source = world->ranks - 1; source >= 0; source--) {
            int32_t first = tables.earlier[source * world->most_local_experts + expert];
            ranges[2 * (expert * world->ranks + source)] = end - first;
            ranges[2 * (expert * world->ranks + source) + 1] = first;
            end = first;
        }
    }
}

// One warp stores the experts' tables in the route and the receipt.
EPF_DEVICE void record_experts(const epf_step *step, const epf_receipt *receipt,
                               arrival_tables tables) {
    int experts = step->world.local_experts;
    FOR_LANES (expert, experts) {
        int32_t count = tables.expert_counts[expert], start = tables.expert_starts[expert];
        step->route.expert_counts[expert] = count;
        step->route.expert_starts[expert] = start;
        put(receipt->expert_counts, expert, count);
        put(receipt->expert_offsets, expert, start);
        if (receipt->expert_totals)
            atomicAdd(&receipt->expert_totals[expert], count);
    }
    if (lane_id() == 0) {
        step->route.expert_starts[experts] = tables.expert_starts[experts];
        put(receipt->expert_offsets, experts, tables.expert_starts[experts]);
    }
}

// One warp stores the sources' tables, and the header of a step that was `whole` or has failed.
EPF_DEVICE void record_sources(const epf_step *step, const epf_receipt *receipt,
                               arrival_tables tables, bool whole, uint64_t number,
                               int most_tokens) {
    const epf_world *world = &step->world;
    const epf_route *route = &step->route;
    if (lane_id() == 0)
        *route->header = {whole ? route->shape : 0, number, tables.source_starts[world->ranks],
                          most_tokens};
    FOR_LANES (source, world->ranks + 1) {
        int32_t start = tables.source_starts[source];
        route->source_starts[source] = start;
        put(receipt->source_offsets, source, start);
        if (source < world->ranks)
            put(receipt->source_counts, source, tables.source_starts[source + 1] - start);
    }
    if (receipt->source_ranges)
        record_source_ranges(world, receipt->source_ranges, tables);
}

#endif
