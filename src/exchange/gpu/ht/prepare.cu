// High-throughput prepare. Once the choices are numbered, the step opens with their counts; and a
// last kernel sends each token's metadata, and tells each source where its rows will go.
#include "exchange/gpu/choices.cuh"
#include "exchange/gpu/ht/rounds.cuh"
#include "exchange/gpu/launch.h"

// ---- Token metadata. Each source has a slice of a buffer, filled in any order ----

EPF_DEVICE int64_t slice_bytes(const epf_comm *comm, const channel *own) {
    return own->buffer_bytes / (comm->ranks * EPF_ROW_ALIGNMENT) * EPF_ROW_ALIGNMENT;
}

EPF_DEVICE epf_meta_batch *batch_of(const epf_comm *comm, const channel *own, int round,
                                    int source) {
    return (epf_meta_batch *)(round_buffer(comm, own, round) + source * slice_bytes(comm, own));
}

// The warp writes a token's metadata at each lane's `meta` that is not NULL; such a lane holds the
// token's first choice on that rank.
//
// Each lane writes one word of each. That takes more instructions than a lane for each column, but
// thousands of stores that each fill a part of a sector would take longer still.
EPF_DEVICE void stream_metadata(const epf_step *step, lane_map map, epf_choice choice, int token,
                                char *meta) {
    constexpr int FIELDS = 3;
    static_assert(sizeof(epf_token_meta) == FIELDS * 4 && sizeof(epf_topk_meta) == FIELDS * 4);
    const epf_comm *comm = &step->comm;
    int topk = step->route.topk, words = FIELDS * (1 + topk);
    int rank = epf_destination_of(comm, choice.expert);
    int local = choice.expert - epf_first_expert(comm, rank);
#pragma unroll 1
    for (lane_mask waiting = warp_ballot(meta); waiting;) {
        lane_mask columns = warp_shuffle(token_lanes(map, topk), lowest_lane(waiting));
        FOR_EVERY (first, 0, words, WARP) {
            int word = first + lane_id(), field = word % FIELDS;
            bool heads = word < FIELDS;
            int holder = lowest_lane(columns) + (heads ? 0 : word / FIELDS - 1);
            int owner = warp_shuffle(rank, holder);
            int32_t fields[] = {warp_shuffle(token, holder), warp_shuffle(local, holder),
                                warp_shuffle(choice.index, holder),
                                warp_shuffle(__float_as_int(choice.weight), holder)};
            int32_t common = heads        ? fields[0]
                             : field == 0 ? fields[1]
                             : field == 1 ? fields[2]
                                          : fields[3];
            FOR_SET_LANES (lane, waiting & columns) {
                int32_t *to = (int32_t *)warp_shuffle_pointer(meta, lane);
                int position = warp_shuffle(choice.position, lane);
                int ordinal = warp_shuffle((int)choice.ordinal, lane);
                bool elsewhere = warp_shuffle(rank, lane) != owner;
                int32_t value = word == 1 ? position : word == 2 ? ordinal : common;
                if (word < words)
                    to[word] = !heads && field == 0 && elsewhere ? -1 : value;
            }
        }
        waiting &= ~columns;
    }
}

// `sent` is [R] in shared memory.
template <typename LINK>
EPF_DEVICE void send_round(LINK link, const epf_step *step, const channel *own, int round,
                           bool fits, int32_t *sent) {
    const epf_comm *comm = &step->comm;
    const epf_route *route = &step->route;
    token_range range = round_tokens(own, round, route->tokens);
    epf_meta_batch *batch = batch_of(comm, own, round, comm->rank);
    lane_map map = map_lanes(route->topk);
    FOR_THREADS (rank, comm->ranks)
        sent[rank] = 0;
    __syncthreads(); // The counts are clear.
    for (int64_t first = range.first + warp_id() * map.warp_tokens; first < range.end;
         first += WARPS * map.warp_tokens) {
        int token = lane_token(map, (int)first, 0, range.end);
        epf_choice choice = token < range.end
                                ? read_choice(route->choices + token * route->topk + map.column)
                                : no_choice();
        char *meta = NULL;
        if (choice.first_on_rank) {
            int rank = epf_rank_of(comm, choice.expert);
            meta = (char *)(link.peer_pointer(rank, batch) + 1) +
                   atomicAdd(&sent[rank], 1) * epf_meta_bytes(route->topk);
        }
        stream_metadata(step, map, choice, token, meta);
    }
    __syncthreads(); // They are final.
    FOR_THREADS (rank, comm->ranks) {
        *link.peer_pointer(rank, batch) = {sent[rank], !fits};
        link.count_access(rank, sizeof *batch + sent[rank] * epf_meta_bytes(route->topk));
    }
}

// The warp takes every `sharers`-th group of a source's metadata, from the `share`-th on.
EPF_DEVICE void receive_metadata(const epf_step *step, const epf_receipt *receipt,
                                 recv_tables tables, const epf_meta_batch *batch, int source,
                                 int share, int sharers) {
    constexpr int IN_FLIGHT = 4;
    int topk = step->route.topk, count = epf_is_masked(&step->comm, source) ? 0 : batch->count;
    lane_map map = map_lanes(topk);
    for (int64_t first = share * map.warp_tokens; first < count;
         first += IN_FLIGHT * sharers * map.warp_tokens) {
        epf_token_meta metadata[IN_FLIGHT];
        epf_topk_meta entries[IN_FLIGHT];
#pragma unroll
        for (int unrolled = 0; unrolled < IN_FLIGHT; unrolled++) {
            int nth = min(lane_token(map, (int)first, unrolled * sharers, count), count - 1);
            const char *meta = (const char *)(batch + 1) + nth * epf_meta_bytes(topk);
            metadata[unrolled] = *(const epf_token_meta *)meta;
            entries[unrolled] = load_entry(meta, map.column);
        }
#pragma unroll
        for (int unrolled = 0; unrolled < IN_FLIGHT; unrolled++) {
            if (lane_token(map, (int)first, unrolled * sharers, count) == count)
                continue;
            int recv_token = tables.source_starts[source] + metadata[unrolled].position;
            record_recv_choice(&step->route, receipt, recv_token, map.column, source,
                               metadata[unrolled], entries[unrolled].expert,
                               recv_choice_of(step, tables, source, recv_token, entries[unrolled]));
        }
    }
}

EPF_DEVICE void receive_round(const epf_step *step, const epf_receipt *receipt, const channel *own,
                              recv_tables tables, int round) {
    const epf_comm *comm = &step->comm;
    int sharers = max(WARPS / comm->ranks, 1);
    for (int job = warp_id(); job < comm->ranks * sharers; job += WARPS)
        receive_metadata(step, receipt, tables, batch_of(comm, own, round, job / sharers),
                         job / sharers, job % sharers, sharers);
}

// Whether every rank has room, which the first round tells. Every thread calls it.
EPF_DEVICE bool all_fit(const epf_comm *comm, const channel *own, bool fits) {
    bool all = fits;
    for (int rank = threadIdx.x; all && rank < comm->ranks; rank += THREADS) {
        all = !batch_of(comm, own, 0, rank)->overflowed || epf_is_masked(comm, rank);
        if (!all)
            report_fault(comm, own->step_id, EPF_FAULT_PEER_CAPACITY, rank, 0, 0);
    }
    return __syncthreads_and(all);
}

// ---- Replies: where each source's rows will go. The last channel sends them in round 0 ----

template <typename LINK>
EPF_DEVICE void send_replies(LINK link, const epf_step *step, recv_tables tables) {
    const epf_comm *comm = &step->comm;
    for (int source = warp_id(); source < comm->ranks; source += WARPS) {
        int32_t *replies = link.peer_pointer(source, epf_replies_of(comm));
        FOR_LANES (expert, comm->local_experts)
            replies[comm->first_expert + expert] = first_row_from(comm, tables, source, expert);
        if (lane_id() == 0) {
            replies[comm->experts + comm->rank] = tables.source_starts[source];
            link.count_access(source, (comm->local_experts + 1) * sizeof(int32_t));
        }
    }
}

// Fills `source_starts`, and gives the largest T of any rank. Every thread calls it.
EPF_DEVICE int read_summaries(const epf_comm *comm, const channel *own, recv_tables tables) {
    unsigned most_tokens = 0;
    FOR_LANES (source, comm->ranks) {
        const epf_summary *summary = summary_from(comm, own, source);
        most_tokens = max(most_tokens, (unsigned)summary->detail);
        if (warp_id() == 0)
            tables.source_starts[source] = epf_summary_tokens(summary->flag);
    }
    if (warp_id() == 0)
        warp_prefix_sum(tables.source_starts, comm->ranks);
    return (int)warp_max(most_tokens);
}

template <typename LINK>
EPF_DEVICE bool ht_prepare(LINK link, const epf_step *step, const epf_receipt *receipt,
                           channel *own, recv_tables tables, int most_tokens) {
    const epf_comm *comm = &step->comm;
    // The tables are filled.
    bool fits = __syncthreads_and(warp_id() > 0 || place_experts(step, own->step_id, tables));
    if (is_last_block())
        send_replies(link, step, tables);
    int64_t room =
        (slice_bytes(comm, own) - sizeof(epf_meta_batch)) / epf_meta_bytes(step->route.topk);
    own->rounds = epf_plan_rounds(most_tokens, gridDim.x, room);
    int32_t *sent = (int32_t *)(dynamic_shared() + recv_tables_bytes(comm));
    auto send = [&](int round) { send_round(link, step, own, round, fits, sent); };
    auto receive = [&](int round) {
        if (round == 0 && !all_fit(comm, own, fits))
            return false;
        receive_round(step, receipt, own, tables, round);
        return true;
    };
    return run_rounds(link, comm, own, send, receive);
}

EPF_KERNEL exchange_metadata(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_receipt receipt,
                             int statistics_count) {
    grid_dependency_wait();
    const epf_comm *comm = &step.comm;
    const epf_route *route = &step.route;
    recv_tables tables = shared_tables(comm);
    channel own = join_channel(&step);
    bool ok = is_open(comm);
    int most_tokens = ok ? read_summaries(comm, &own, tables) : 0;
    ok = ok && ht_prepare(mapped_link<false>{&step}, &step, &receipt, &own, tables, most_tokens);
    __syncthreads(); // No warp reads the tables any more.

    if (!ok && warp_id() == 0)
        clear_tables(&step);
    __syncthreads(); // They are final.

    if (needs_grid_record(route, &receipt))
        record_in_grid(&step, &receipt, statistics_count, ok ? own.step_id : 0, WARPS);
    if (!is_last_block())
        return;
    FOR_THREADS (cell, comm->experts + comm->ranks)
        route->remote_rows[cell] = epf_replies_of(comm)[cell];
    if (warp_id() == 0)
        record_experts(&step, &receipt, tables);
    if (warp_id() == 1)
        record_sources(&step, &receipt, tables, ok, own.step_id, most_tokens);
}

static const void *const kernels[] = {(const void *)exchange_metadata};
const epf_kernel_list epf_ht_prepare_kernels = EPF_KERNEL_LIST(kernels);

epf_status epf_cuda_ht_prepare(const epf_step *step, const epf_routing *routing,
                               const epf_receipt *receipt, epf_stream stream) {
    const epf_comm *comm = &step->comm;
    EPF_TRY(epf_cuda_number_choices(step, routing, stream));
    EPF_TRY(epf_cuda_open_step(step, routing, NULL, stream));
    const void *arguments[] = {step, receipt, &routing->statistics_count};
    return epf_launch_pdl((const void *)exchange_metadata, step, step->blocks,
                          recv_tables_bytes(comm) + comm->ranks * sizeof(int32_t), arguments,
                          stream);
}
