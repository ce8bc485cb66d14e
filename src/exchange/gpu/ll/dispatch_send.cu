// Low-latency dispatch, the send half. A block numbers its tokens' choices, and writes each row and
// its label to [this rank][position] at every rank that needs it. Blocks that share a token each
// take some of those ranks.
//
// The block meets when the tallies are clear, and when they hold all earlier tokens. Then for each
// batch, a warp's worth of choices, it meets once the places stand and once the rows are written.
#include "exchange/gpu/choices.cuh"
#include "exchange/gpu/ll/halves.cuh"
#include "exchange/gpu/pieces.cuh"

// A row of 7,168 channels is one part for each mover.
template <epf_dtype FORM>
constexpr int LOADS = FORM == EPF_FLOAT32 ? 4 : 2;

struct send_plan {
    token_split split;
    int batch_tokens;
    part_walk walk;
};

static __shared__ struct {
    uint64_t number;
    int64_t flags_at, labels_at, rows_at; // of this rank's first place, in any segment
    bool routed;
    char *rows[WARP]; // where each choice of the batch sends its token's row, or NULL
} notice;

EPF_DEVICE char **shared_peers() {
    return (char **)dynamic_shared();
}

EPF_DEVICE int32_t *shared_tallies(const epf_world *world) {
    return (int32_t *)(shared_peers() + world->ranks);
}

EPF_DEVICE void meet_with_clear_tallies(const epf_step *step) {
    clear_tallies(&step->world, shared_tallies(&step->world));
    meet();
}

template <epf_dtype FORM, bool ALIGNED>
EPF_DEVICE void move_rows(const epf_step *step, const epf_routing *routing,
                          const epf_payload *payload, const send_plan *plan, int warp) {
    const epf_world *world = &step->world;
    int topk = step->route.topk;
    int first = first_token(plan->split), end = end_token(&step->route, plan->split);
    part_walk walk = start_walk(plan->walk, warp);
    walk.row += first;
    piece<LOADS<FORM>> loaded = {};
    if (walk.row < end)
        loaded = load_piece<FORM, ALIGNED, LOADS<FORM>>(payload, input_place(payload, walk.row),
                                                        walk.part);
    int counted = warp * plan->batch_tokens;
    if (step->routes && counted < first) {
        seat at = take_seat(topk);
        earlier_ids earlier = load_earlier(routing, at, MOVERS, counted, first);
        meet_with_clear_tallies(step);
        tally_earlier(step, routing, at, MOVERS, counted, first, earlier, shared_tallies(world));
    } else {
        meet_with_clear_tallies(step);
    }
    // In a small batch the row comes long before its places are known. In a large one, waiting for
    // it here would hold up the placing warp.
    bool early = plan->split.sharing > 0;
    if (!early && !meet_and(true))
        return;
    auto encoded = encode_piece<FORM, LOADS<FORM>>(payload, &loaded, walk.part);
    if (early && !meet_and(true))
        return;

    do {
        int batch_end = min(first + plan->batch_tokens, end);
        meet();
        while (walk.row < batch_end) {
            int part = walk.part;
            char *row =
                lane_id() < topk ? notice.rows[(walk.row - first) * topk + lane_id()] : NULL;
            advance(&walk);
            if (walk.row < end)
                loaded = load_piece<FORM, ALIGNED, LOADS<FORM>>(
                    payload, input_place(payload, walk.row), walk.part);
#pragma unroll 1
            for (unsigned lanes = warp_ballot(row); lanes; lanes &= lanes - 1)
                store_piece<FORM, ALIGNED, LOADS<FORM>>(
                    payload, &encoded, part,
                    window_place(payload, warp_read_pointer(row, lowest_lane(lanes))));
            if (walk.row < end)
                encoded = encode_piece<FORM, LOADS<FORM>>(payload, &loaded, walk.part);
        }
        first = batch_end;
        if (first == end && is_last_block() && step->routes)
            post_counts(step, notice.number, shared_peers(), shared_tallies(world), routing,
                        MOVERS * WARP);
        meet();
    } while (first < end);
}

// The warp writes a label at each lane's `label` that is not NULL; such a lane's choice leads.
EPF_DEVICE void send_labels(const epf_step *step, seat at, epf_choice choice, int token,
                            char *label) {
    const epf_world *world = &step->world;
    int rank = destination_of(world, choice.expert);
    int local = choice.expert - epf_first_expert(world, rank);
    if (label) {
        *(epf_label *)label = {token, choice.position, choice.ordinal};
        count_sent(step, rank, (int)epf_label_bytes(step->route.topk));
    }
    // Each lane goes through the labels of its own token, and fills in its column.
    unsigned lanes = warp_ballot(label) & token_lanes(at, step->route.topk);
#pragma unroll 1
    for (; !warp_all(!lanes); lanes &= lanes - 1) {
        int lane = lowest_lane(lanes);
        int target = warp_read(rank, lane);
        char *entries = warp_read_pointer(label, lane) + sizeof(epf_label);
        if (lanes)
            ((epf_label_entry *)entries)[at.column] = {target == rank ? local : -1, choice.index,
                                                       choice.weight};
    }
}

// Sends the batch's labels between its two meetings, and its flags after them.
EPF_DEVICE void place_batch(const epf_step *step, const epf_payload *payload, token_split split,
                            seat at, int token, bool exists, epf_choice choice) {
    const epf_world *world = &step->world;
    bool sends = choice.leads && notice.routed && sharer(split, choice.ordinal) == sharer(split);
    int rank = sends ? epf_rank_of(world, choice.expert) : 0;
    char *peer = shared_peers()[rank];
    notice.rows[lane_id()] =
        sends ? peer + notice.rows_at + (int64_t)choice.position * payload->wire_bytes : NULL;
    meet();
    if (step->routes) {
        char *label = peer + notice.labels_at + choice.position * epf_label_bytes(step->route.topk);
        send_labels(step, at, choice, token, sends ? label : NULL);
        if (exists && sharer(split) == 0)
            write_choice(step->route.choices + token * step->route.topk + at.column, choice);
    }
    uint64_t *flag = (uint64_t *)(peer + notice.flags_at) + choice.position;
    uint64_t number = notice.number;
    if (sends)
        count_sent(step, rank, payload_bytes(payload) + sizeof *flag, payload->data_bytes > 0);
    meet();
    if (sends) {
        release_fence();
        store_relaxed(flag, number);
    }
    warp_sync();
}

EPF_DEVICE void place_rows(const epf_step *step, const epf_routing *routing,
                           const epf_payload *payload, const send_plan *plan) {
    const epf_route *route = &step->route;
    int first = first_token(plan->split), end = end_token(route, plan->split);
    seat at = take_seat(route->topk);
    bool opening = true;
    do {
        int token = seated_token(at, first, 0, end);
        given_choice given = {};
        draft_choice drafted = {no_choice()};
        if (step->routes)
            given = load_choice(routing, token, at.column, end);
        else if (token < end)
            drafted.choice = route->choices[token * route->topk + at.column];
        if (opening)
            meet_with_clear_tallies(step);
        if (step->routes)
            drafted = draft(step, routing, at, given, token);
        if (opening && !meet_and(true))
            return;
        if (step->routes)
            drafted.choice = number_choice(&step->world, drafted, shared_tallies(&step->world));
        place_batch(step, payload, plan->split, at, token, token < end, drafted.choice);
        first += plan->batch_tokens;
        opening = false;
    } while (first < end);
}

EPF_DEVICE void keep_protocol(const epf_step *step, const epf_payload *payload,
                              const send_plan *plan) {
    const epf_world *world = &step->world;
    turn now = read_turn(step, clock_cell(step, step->clock_cell));
    meet_with_clear_tallies(step);
    bool ready = begin_send_half(step, &now, shared_peers());
    if (lane_id() == 0) {
        notice.number = now.clock.step;
        int parity = epf_clock_parity(now.clock), first_place = world->rank * world->max_tokens;
        notice.flags_at =
            world->at.dispatch_flags +
            (parity * epf_dispatch_places(world) + first_place) * (int64_t)sizeof(uint64_t);
        notice.labels_at =
            epf_labels_offset(world, parity) + first_place * epf_label_bytes(step->route.topk);
        notice.rows_at =
            epf_dispatch_rows_offset(world, parity) + (int64_t)first_place * payload->wire_bytes;
        notice.routed = has_routing(step, &now);
    }
    if (!meet_and(ready))
        return;
    if (is_last_block())
        write_summaries(step, &now, shared_peers(), NULL);
    int first = first_token(plan->split);
    do {
        meet();
        meet();
        first += plan->batch_tokens;
    } while (first < end_token(&step->route, plan->split));
    if (!is_last_block())
        return;
    const int32_t *tokens = shared_tallies(world) + world->experts;
    release_summaries(world, now.clock.step, shared_peers(), tokens);
    FOR_LANES (rank, step->routes ? world->ranks : 0)
        step->route.send_counts[rank] = tokens[rank];
}

template <epf_dtype FORM, bool ALIGNED>
EPF_KERNEL send_rows(EPF_ARGUMENT send_plan plan, EPF_ARGUMENT epf_step step,
                     EPF_ARGUMENT epf_routing routing, EPF_ARGUMENT epf_payload payload) {
    await_earlier_kernel();
    int warp = uniform_warp_id();
    if (warp == PLACING_WARP)
        place_rows(&step, &routing, &payload, &plan);
    else if (warp == PROTOCOL_WARP)
        keep_protocol(&step, &payload, &plan);
    else
        move_rows<FORM, ALIGNED>(&step, &routing, &payload, &plan, warp);
}

static const void *const kernels[][2] = {EPF_PAYLOAD_FORMS(send_rows)};
const epf_kernel_list epf_fast_dispatch_send_kernels = EPF_KERNEL_LIST(kernels);

epf_status epf_cuda_fast_dispatch_send(const epf_step *step, const epf_routing *given,
                                       const epf_payload *payload, epf_stream stream) {
    const epf_world *world = &step->world;
    epf_routing routing = *given;
    EPF_TRY(epf_cuda_list_map(step, &routing, stream));
    // Every dtype's part has the same number of codes.
    int parts = payload->quantization ? parts_of_row<EPF_BFLOAT16, LOADS<EPF_BFLOAT16>>(payload)
                                      : parts_of_row<EPF_BYTE, LOADS<EPF_BYTE>>(payload);
    send_plan plan = {split_tokens(step, (int)epf_min(world->ranks, step->route.topk)),
                      WARP / step->route.topk, plan_walk(MOVERS, parts)};
    const void *arguments[] = {&plan, step, &routing, payload};
    return epf_launch_early(kernels[epf_payload_form_index(payload)][payload->aligned], step,
                            plan.split.blocks, world->ranks * sizeof(char *) + tallies_bytes(world),
                            arguments, stream);
}
