// Low-latency dispatch, the send half. A block numbers its tokens' choices, and stores each row and
// its metadata through peer pointers, to slot [this rank][position] in the window of every rank
// that needs it. Blocks that share a token each take some of those ranks.
//
// The block has these barriers, the last two for each batch of 32 / K tokens:
// 1. The histogram is clear.
// 2. It holds all earlier tokens, and the protocol warp has found the peers' windows free.
// 3. The index warp has written the batch's destinations to `shared.rows`.
// 4. The copy warps have stored the batch's rows, so the index warp may release their flags.
//
// The last block then releases the summaries, which follow its counts.
#include "exchange/gpu/choices.cuh"
#include "exchange/gpu/fragments.cuh"
#include "exchange/gpu/ll/common.cuh"

// A row of 7,168 elements is one part for each copy warp.
template <epf_dtype FORM>
constexpr int LOADS = FORM == EPF_FLOAT32 ? 4 : 2;

struct send_plan {
    token_split split;
    int batch_tokens;
    part_iter iter;
};

static __shared__ struct {
    uint64_t step_id;
    int64_t flags_at, metadata_at, rows_at; // of this rank's first slot, in any segment
    bool routed;
    char *rows[WARP]; // where each choice of the batch sends its token's row, or NULL
} shared;

EPF_DEVICE char **shared_peers() {
    return (char **)dynamic_shared();
}

EPF_DEVICE int32_t *shared_histogram(const epf_comm *comm) {
    return (int32_t *)(shared_peers() + comm->ranks);
}

EPF_DEVICE void clear_histogram_barrier(const epf_step *step) {
    clear_histogram(&step->comm, shared_histogram(&step->comm));
    block_barrier();
}

template <epf_dtype FORM, bool ALIGNED>
EPF_DEVICE void run_copy_warp(const epf_step *step, const epf_routing *routing,
                              const epf_payload *payload, const send_plan *plan, int warp) {
    const epf_comm *comm = &step->comm;
    int topk = step->route.topk;
    int first = first_token(plan->split), end = end_token(&step->route, plan->split);
    part_iter iter = start_iter(plan->iter, warp);
    iter.row += first;
    fragment<LOADS<FORM>> loaded = {};
    if (iter.row < end)
        loaded = load_fragment<FORM, ALIGNED, LOADS<FORM>>(payload, input_row(payload, iter.row),
                                                           iter.part);
    int counted = warp * plan->batch_tokens;
    if (step->routes && counted < first) {
        lane_map map = map_lanes(topk);
        earlier_ids earlier = load_earlier(routing, map, COPY_WARPS, counted, first);
        clear_histogram_barrier(step);
        count_earlier(step, routing, map, COPY_WARPS, counted, first, earlier,
                      shared_histogram(comm));
    } else {
        clear_histogram_barrier(step);
    }
    // In a small batch the row loads long before its destinations are known, so it is quantised
    // before barrier 2. In a large one, waiting for it here would hold up the index warp.
    bool early = plan->split.sharing > 0;
    if (!early && !block_barrier_and(true))
        return;
    auto encoded = encode_fragment<FORM, LOADS<FORM>>(payload, &loaded, iter.part);
    if (early && !block_barrier_and(true))
        return;

    do {
        int batch_end = min(first + plan->batch_tokens, end);
        block_barrier();
        while (iter.row < batch_end) {
            int part = iter.part;
            char *row =
                lane_id() < topk ? shared.rows[(iter.row - first) * topk + lane_id()] : NULL;
            advance(&iter);
            if (iter.row < end)
                loaded = load_fragment<FORM, ALIGNED, LOADS<FORM>>(
                    payload, input_row(payload, iter.row), iter.part);
#pragma unroll 1
            for (unsigned lanes = warp_ballot(row); lanes; lanes &= lanes - 1)
                store_fragment<FORM, ALIGNED, LOADS<FORM>>(
                    payload, &encoded, part,
                    window_row(payload, warp_shuffle_pointer(row, lowest_lane(lanes))));
            if (iter.row < end)
                encoded = encode_fragment<FORM, LOADS<FORM>>(payload, &loaded, iter.part);
        }
        first = batch_end;
        if (first == end && is_last_block() && step->routes)
            post_counts(step, shared.step_id, shared_peers(), shared_histogram(comm), routing,
                        COPY_WARPS * WARP);
        block_barrier();
    } while (first < end);
}

// The warp writes a token's metadata at each lane's `meta` that is not NULL; such a lane holds the
// token's first choice on that rank.
EPF_DEVICE void send_metadata(const epf_step *step, lane_map map, epf_choice choice, int token,
                              char *meta) {
    const epf_comm *comm = &step->comm;
    int rank = destination_of(comm, choice.expert);
    int local = choice.expert - epf_first_expert(comm, rank);
    if (meta) {
        *(epf_token_meta *)meta = {token, choice.position, choice.ordinal};
        count_sent(step, rank, (int)epf_meta_bytes(step->route.topk));
    }
    // Each lane fills in its top-k entry in every copy of its token's metadata.
    unsigned lanes = warp_ballot(meta) & token_lanes(map, step->route.topk);
#pragma unroll 1
    for (; !warp_all(!lanes); lanes &= lanes - 1) {
        int lane = lowest_lane(lanes);
        int target = warp_shuffle(rank, lane);
        char *entries = warp_shuffle_pointer(meta, lane) + sizeof(epf_token_meta);
        if (lanes)
            ((epf_topk_meta *)entries)[map.column] = {target == rank ? local : -1, choice.index,
                                                      choice.weight};
    }
}

// Writes the batch's metadata between barriers 3 and 4, and releases its flags after them.
EPF_DEVICE void publish_batch(const epf_step *step, const epf_payload *payload, token_split split,
                              lane_map map, int token, bool exists, epf_choice choice) {
    const epf_comm *comm = &step->comm;
    bool sends =
        choice.first_on_rank && shared.routed && share_of(split, choice.ordinal) == share_of(split);
    int rank = sends ? epf_rank_of(comm, choice.expert) : 0;
    char *peer = shared_peers()[rank];
    shared.rows[lane_id()] =
        sends ? peer + shared.rows_at + (int64_t)choice.position * payload->wire_bytes : NULL;
    block_barrier();
    if (step->routes) {
        char *meta = peer + shared.metadata_at + choice.position * epf_meta_bytes(step->route.topk);
        send_metadata(step, map, choice, token, sends ? meta : NULL);
        if (exists && share_of(split) == 0)
            write_choice(step->route.choices + token * step->route.topk + map.column, choice);
    }
    uint64_t *flag = (uint64_t *)(peer + shared.flags_at) + choice.position;
    uint64_t step_id = shared.step_id;
    if (sends)
        count_sent(step, rank, payload_bytes(payload) + sizeof *flag, payload->data_bytes > 0);
    block_barrier();
    if (sends) {
        release_fence();
        store_relaxed(flag, step_id);
    }
    warp_sync();
}

EPF_DEVICE void run_index_warp(const epf_step *step, const epf_routing *routing,
                               const epf_payload *payload, const send_plan *plan) {
    const epf_route *route = &step->route;
    int first = first_token(plan->split), end = end_token(route, plan->split);
    lane_map map = map_lanes(route->topk);
    bool first_batch = true;
    do {
        int token = lane_token(map, first, 0, end);
        raw_choice given = {};
        warp_choice in_warp = {no_choice()};
        if (step->routes)
            given = load_choice(routing, token, map.column, end);
        else if (token < end)
            in_warp.choice = route->choices[token * route->topk + map.column];
        if (first_batch)
            clear_histogram_barrier(step);
        if (step->routes)
            in_warp = number_in_warp(step, routing, map, given, token);
        if (first_batch && !block_barrier_and(true))
            return;
        if (step->routes)
            in_warp.choice = number_choice(&step->comm, in_warp, shared_histogram(&step->comm));
        publish_batch(step, payload, plan->split, map, token, token < end, in_warp.choice);
        first += plan->batch_tokens;
        first_batch = false;
    } while (first < end);
}

EPF_DEVICE void run_protocol_warp(const epf_step *step, const epf_payload *payload,
                                  const send_plan *plan) {
    const epf_comm *comm = &step->comm;
    step_ctx ctx = load_step_ctx(step, counter_cell(step, step->counter_cell));
    clear_histogram_barrier(step);
    bool ready = begin_send_half(step, &ctx, shared_peers());
    if (lane_id() == 0) {
        shared.step_id = ctx.counter.step;
        int parity = epf_counter_parity(ctx.counter), first_slot = comm->rank * comm->max_tokens;
        shared.flags_at =
            comm->offsets.dispatch_flags +
            (parity * epf_dispatch_slots(comm) + first_slot) * (int64_t)sizeof(uint64_t);
        shared.metadata_at =
            epf_metadata_offset(comm, parity) + first_slot * epf_meta_bytes(step->route.topk);
        shared.rows_at =
            epf_dispatch_rows_offset(comm, parity) + (int64_t)first_slot * payload->wire_bytes;
        shared.routed = has_routing(step, &ctx);
    }
    if (!block_barrier_and(ready))
        return;
    if (is_last_block())
        write_summaries(step, &ctx, shared_peers(), NULL);
    int first = first_token(plan->split);
    do {
        block_barrier();
        block_barrier();
        first += plan->batch_tokens;
    } while (first < end_token(&step->route, plan->split));
    if (!is_last_block())
        return;
    const int32_t *tokens = shared_histogram(comm) + comm->experts;
    release_summaries(comm, ctx.counter.step, shared_peers(), tokens);
    FOR_LANES (rank, step->routes ? comm->ranks : 0)
        step->route.send_counts[rank] = tokens[rank];
}

template <epf_dtype FORM, bool ALIGNED>
EPF_KERNEL send_rows(EPF_ARGUMENT send_plan plan, EPF_ARGUMENT epf_step step,
                     EPF_ARGUMENT epf_routing routing, EPF_ARGUMENT epf_payload payload) {
    grid_dependency_wait();
    int warp = uniform_warp_id();
    if (warp == INDEX_WARP)
        run_index_warp(&step, &routing, &payload, &plan);
    else if (warp == PROTOCOL_WARP)
        run_protocol_warp(&step, &payload, &plan);
    else
        run_copy_warp<FORM, ALIGNED>(&step, &routing, &payload, &plan, warp);
}

static const void *const kernels[][2] = {EPF_PAYLOAD_FORMS(send_rows)};
const epf_kernel_list epf_ll_dispatch_send_kernels = EPF_KERNEL_LIST(kernels);

epf_status epf_cuda_ll_dispatch_send(const epf_step *step, const epf_routing *given,
                                     const epf_payload *payload, epf_stream stream) {
    const epf_comm *comm = &step->comm;
    epf_routing routing = *given;
    EPF_TRY(epf_cuda_list_map(step, &routing, stream));
    // Every dtype's part has the same number of elements.
    int parts = payload->quantization ? parts_of_row<EPF_BFLOAT16, LOADS<EPF_BFLOAT16>>(payload)
                                      : parts_of_row<EPF_BYTE, LOADS<EPF_BYTE>>(payload);
    send_plan plan = {split_tokens(step, (int)epf_min(comm->ranks, step->route.topk)),
                      WARP / step->route.topk, plan_iter(COPY_WARPS, parts)};
    const void *arguments[] = {&plan, step, &routing, payload};
    return epf_launch_pdl(kernels[epf_payload_form_index(payload)][payload->aligned], step,
                          plan.split.blocks, comm->ranks * sizeof(char *) + histogram_bytes(comm),
                          arguments, stream);
}
