// High-throughput prepare. Once the choices are numbered, the step opens with their counts; and a
// last kernel sends each token's label, and tells each source where its rows will stand.
#include "exchange/gpu/choices.cuh"
#include "exchange/gpu/ht/rounds.cuh"
#include "exchange/gpu/launch.h"

// ---- Labels. Each source has a slice of a buffer, in which labels stand in any order. ----

EPF_DEVICE int64_t slice_bytes(const epf_world *world, const channel *own) {
    return own->buffer_bytes / (world->ranks * EPF_ROW_ALIGNMENT) * EPF_ROW_ALIGNMENT;
}

EPF_DEVICE epf_label_batch *batch_of(const epf_world *world, const channel *own, char *segment,
                                     int round, int source) {
    return (epf_label_batch *)(round_buffer(world, own, segment, round) +
                               source * slice_bytes(world, own));
}

// The warp writes a label at each lane's `label` that is not NULL; such a lane's choice leads.
//
// Each lane writes one word of each. That takes more instructions than a lane for each column, but
// thousands of stores that each fill a part of a sector would take longer still.
EPF_DEVICE void stream_labels(const epf_step *step, seat at, epf_choice choice, int token,
                              char *label) {
    constexpr int FIELDS = 3;
    static_assert(sizeof(epf_label) == FIELDS * 4 && sizeof(epf_label_entry) == FIELDS * 4);
    const epf_world *world = &step->world;
    int topk = step->route.topk, words = FIELDS * (1 + topk);
    int rank = destination_of(world, choice.expert);
    int local = choice.expert - epf_first_expert(world, rank);
    if (label)
        count_sent(step, rank, (int)epf_label_bytes(topk));
#pragma unroll 1
    for (unsigned waiting = warp_ballot(label); waiting;) {
        unsigned columns = warp_read(token_lanes(at, topk), lowest_lane(waiting));
        FOR_EVERY (first, 0, words, WARP) {
            int word = first + lane_id(), field = word % FIELDS;
            bool heads = word < FIELDS;
            int holder = lowest_lane(columns) + (heads ? 0 : word / FIELDS - 1);
            int owner = warp_read(rank, holder);
            int32_t fields[] = {warp_read(token, holder), warp_read(local, holder),
                                warp_read(choice.index, holder),
                                warp_read(__float_as_int(choice.weight), holder)};
            int32_t common = heads        ? fields[0]
                             : field == 0 ? fields[1]
                             : field == 1 ? fields[2]
                                          : fields[3];
#pragma unroll 1
            for (unsigned lanes = waiting & columns; lanes; lanes &= lanes - 1) {
                int lane = lowest_lane(lanes);
                int32_t *to = (int32_t *)warp_read_pointer(label, lane);
                int position = warp_read(choice.position, lane);
                int ordinal = warp_read((int)choice.ordinal, lane);
                bool elsewhere = warp_read(rank, lane) != owner;
                int32_t value = word == 1 ? position : word == 2 ? ordinal : common;
                if (word < words)
                    to[word] = !heads && field == 0 && elsewhere ? -1 : value;
            }
        }
        waiting &= ~columns;
    }
}

// `sent` is [R] in shared memory.
EPF_DEVICE void send_round(const epf_step *step, const channel *own, int round, bool fits,
                           int32_t *sent) {
    const epf_world *world = &step->world;
    const epf_route *route = &step->route;
    token_range range = round_tokens(own, round, route->tokens);
    int64_t slice =
        (char *)batch_of(world, own, world->segment, round, world->rank) - world->segment;
    seat at = take_seat(route->topk);
    FOR_THREADS (rank, world->ranks)
        sent[rank] = 0;
    __syncthreads();
    for (int64_t first = range.first + warp_id() * at.warp_tokens; first < range.end;
         first += WARPS * at.warp_tokens) {
        int token = seated_token(at, (int)first, 0, range.end);
        epf_choice choice = token < range.end
                                ? read_choice(route->choices + token * route->topk + at.column)
                                : no_choice();
        char *label = NULL;
        if (choice.leads) {
            int rank = epf_rank_of(world, choice.expert);
            label = epf_peer(world, rank) + slice + sizeof(epf_label_batch) +
                    atomicAdd(&sent[rank], 1) * epf_label_bytes(route->topk);
        }
        stream_labels(step, at, choice, token, label);
    }
    __syncthreads();
    FOR_THREADS (rank, world->ranks) {
        *(epf_label_batch *)(epf_peer(world, rank) + slice) = {sent[rank], !fits};
        count_sent(step, rank, sizeof(epf_label_batch));
    }
    signal_round(step, own, round);
}

// The warp takes every `sharers`-th group of a source's labels, from the `share`-th on.
EPF_DEVICE void take_labels(const epf_step *step, const epf_receipt *receipt, arrival_tables tables,
                            const epf_label_batch *batch, int source, int share, int sharers) {
    constexpr int IN_FLIGHT = 4;
    int topk = step->route.topk, count = epf_is_masked(&step->world, source) ? 0 : batch->labels;
    seat at = take_seat(topk);
    for (int64_t first = share * at.warp_tokens; first < count;
         first += IN_FLIGHT * sharers * at.warp_tokens) {
        epf_label labels[IN_FLIGHT];
        epf_label_entry entries[IN_FLIGHT];
#pragma unroll
        for (int turn = 0; turn < IN_FLIGHT; turn++) {
            int nth = min(seated_token(at, (int)first, turn * sharers, count), count - 1);
            const char *label = (const char *)(batch + 1) + nth * epf_label_bytes(topk);
            labels[turn] = *(const epf_label *)label;
            entries[turn] = load_entry(label, at.column);
        }
#pragma unroll
        for (int turn = 0; turn < IN_FLIGHT; turn++) {
            if (seated_token(at, (int)first, turn * sharers, count) == count)
                continue;
            int arrival = tables.source_starts[source] + labels[turn].position;
            record_term(&step->route, receipt, arrival, at.column, source, labels[turn],
                        entries[turn].expert,
                        term_of(step, tables, source, arrival, entries[turn]));
        }
    }
}

EPF_DEVICE void take_round(const epf_step *step, const epf_receipt *receipt, const channel *own,
                           arrival_tables tables, int round) {
    const epf_world *world = &step->world;
    int sharers = max(WARPS / world->ranks, 1);
    for (int job = warp_id(); job < world->ranks * sharers; job += WARPS)
        take_labels(step, receipt, tables,
                    batch_of(world, own, world->segment, round, job / sharers), job / sharers,
                    job % sharers, sharers);
}

// Whether every rank has room, which the first round tells. Every thread calls it.
EPF_DEVICE bool all_fit(const epf_world *world, const channel *own, bool fits) {
    bool all = fits;
    for (int rank = threadIdx.x; all && rank < world->ranks; rank += THREADS) {
        all = !batch_of(world, own, world->segment, 0, rank)->overflowed ||
              epf_is_masked(world, rank);
        if (!all)
            report_fault(world, own->number, EPF_FAULT_PEER_CAPACITY, rank, 0, 0);
    }
    return __syncthreads_and(all);
}

// ---- Replies. The last channel sends them with its first round. ----

EPF_DEVICE int32_t *replies_at(const epf_world *world, char *segment) {
    return (int32_t *)(segment + world->at.replies);
}

EPF_DEVICE void send_replies(const epf_step *step, arrival_tables tables) {
    const epf_world *world = &step->world;
    for (int source = warp_id(); source < world->ranks; source += WARPS) {
        int32_t *replies = replies_at(world, epf_peer(world, source));
        FOR_LANES (expert, world->local_experts)
            replies[world->first_expert + expert] = first_row_from(world, tables, source, expert);
        if (lane_id() == 0) {
            replies[world->experts + world->rank] = tables.source_starts[source];
            count_sent(step, source, (world->local_experts + 1) * sizeof(int32_t));
        }
    }
}

// Fills `source_starts`, and gives the largest T of any rank. Every thread calls it.
EPF_DEVICE int read_summaries(const epf_world *world, const channel *own, arrival_tables tables) {
    unsigned most_tokens = 0;
    FOR_LANES (source, world->ranks) {
        const epf_summary *summary = summary_from(world, own, source);
        most_tokens = max(most_tokens, (unsigned)summary->detail);
        if (warp_id() == 0)
            tables.source_starts[source] = epf_arrival_tokens(summary->arrival);
    }
    if (warp_id() == 0)
        lengths_to_starts(tables.source_starts, world->ranks);
    return (int)warp_max(most_tokens);
}

EPF_DEVICE bool run_rounds(const epf_step *step, const epf_receipt *receipt, const channel *own,
                           arrival_tables tables, bool fits) {
    int32_t *sent = (int32_t *)(dynamic_shared() + arrival_tables_bytes(&step->world));
    for (int round = 0; round <= own->rounds.count; round++) {
        if (round < own->rounds.count)
            send_round(step, own, round, fits, sent);
        if (round == 0)
            continue;
        if (!await_round(&step->world, own, round - 1) ||
            (round == 1 && !all_fit(&step->world, own, fits)))
            return false;
        take_round(step, receipt, own, tables, round - 1);
    }
    return true;
}

EPF_KERNEL exchange_labels(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_receipt receipt,
                           int statistics_count) {
    await_earlier_kernel();
    const epf_world *world = &step.world;
    const epf_route *route = &step.route;
    arrival_tables tables = shared_tables(world);
    channel own = join_channel(&step);
    bool whole = is_open(world);
    int most_tokens = 0;
    if (whole) {
        most_tokens = read_summaries(world, &own, tables);
        bool fits = __syncthreads_and(warp_id() > 0 || place_experts(&step, own.number, tables));
        if (is_last_block())
            send_replies(&step, tables);
        int64_t room =
            (slice_bytes(world, &own) - sizeof(epf_label_batch)) / epf_label_bytes(route->topk);
        own.rounds = epf_plan_rounds(most_tokens, gridDim.x, room);
        whole = run_rounds(&step, &receipt, &own, tables, fits);
    }
    __syncthreads();
    if (!whole && warp_id() == 0)
        clear_tables(&step);
    __syncthreads();
    if (needs_grid_record(route, &receipt))
        record_in_grid(&step, &receipt, statistics_count, whole ? own.number : 0, WARPS);
    if (!is_last_block())
        return;
    FOR_THREADS (cell, world->experts + world->ranks)
        route->remote_rows[cell] = replies_at(world, world->segment)[cell];
    if (warp_id() == 0)
        record_experts(&step, &receipt, tables);
    if (warp_id() == 1)
        record_sources(&step, &receipt, tables, whole, own.number, most_tokens);
}

static const void *const kernels[] = {(const void *)exchange_labels};
const epf_kernel_list epf_bulk_prepare_kernels = EPF_KERNEL_LIST(kernels);

epf_status epf_cuda_bulk_prepare(const epf_step *step, const epf_routing *routing,
                                 const epf_receipt *receipt, epf_stream stream) {
    const epf_world *world = &step->world;
    EPF_TRY(epf_cuda_number_choices(step, routing, stream));
    EPF_TRY(epf_cuda_open_step(step, routing, NULL, stream));
    const void *labelling[] = {step, receipt, &routing->statistics_count};
    return epf_launch_early((const void *)exchange_labels, step, step->blocks,
                            arrival_tables_bytes(world) + world->ranks * sizeof(int32_t), labelling,
                            stream);
}
