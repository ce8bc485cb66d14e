// High-throughput steps across nodes. Letters open the step, and rounds follow. The network carries
// one round while the node works on another.
//
// The host waits for the verdict and for the rounds' sizes. Under graph capture it cannot, so every
// round that a rank could need is shipped, at its full size.
#include "exchange/front.h"
#include "exchange/host_staged/network.h"

typedef struct bulk {
    epf_step step;
    epf_job job;
    epf_network *network;
    epf_stream stream;
    bool padded;
    int64_t most_tokens; // of any rank
    int32_t rounds;
} bulk;

// The room that a round takes for each of its tokens.
typedef struct needs {
    int32_t boxes, prefix_bytes, tag_bytes;
    int64_t outward, homeward; // in a box
    int64_t buffered;          // in a node buffer
    int64_t buffered_prefixes;
} needs;

static int32_t ticket_bytes(int stops, int multiple) {
    return (int32_t)epf_round_up((int64_t)(sizeof(epf_ticket) + (size_t)stops * sizeof(epf_stop)),
                                 multiple);
}

static needs label_needs(const epf_world *world, int topk) {
    int32_t prefix = (int32_t)epf_round_up((int64_t)sizeof(epf_stamp) +
                                               world->most_local_experts * (int64_t)sizeof(int32_t),
                                           EPF_LINE);
    int64_t label = epf_label_bytes(topk);
    // A box is a whole number of lines, which takes up to one more.
    return (needs){world->ranks,
                   prefix,
                   0,
                   label,
                   label,
                   world->ranks * label,
                   (int64_t)world->ranks * (prefix + EPF_LINE)};
}

static needs dispatch_needs(const epf_network *network, const epf_world *world, int topk,
                            int64_t wire_bytes) {
    int32_t ticket = ticket_bytes(topk, EPF_LINE);
    return (needs){.boxes = world->nodes + network->most_slots,
                   .prefix_bytes = sizeof(epf_stamp),
                   .tag_bytes = ticket,
                   .outward = ticket + wire_bytes,
                   .buffered = network->most_shared_slots ? world->ranks * wire_bytes : 0};
}

static needs combine_needs(const epf_network *network, const epf_world *world, int topk,
                           int64_t wire_bytes, bool invariant) {
    int32_t ticket = ticket_bytes(invariant ? 1 : topk, sizeof(int32_t));
    int64_t tickets = invariant ? topk : 1;
    int64_t places = invariant ? topk : epf_min(world->ranks, topk);
    return (needs){.boxes = world->nodes + network->most_slots,
                   .prefix_bytes = sizeof(epf_stamp),
                   .tag_bytes = ticket,
                   .outward = tickets * ticket,
                   .homeward = tickets * wire_bytes,
                   .buffered = network->most_shared_slots * places * wire_bytes};
}

// The node buffers fill the segment's window, and the two sets of boxes as many bytes again.
static int64_t boxed_prefixes(needs need) {
    return (int64_t)need.boxes * 2 * (need.prefix_bytes + EPF_LINE);
}

static int64_t window_for_one_token(needs need) {
    return epf_max(2 * (boxed_prefixes(need) + need.boxes * (need.outward + need.homeward)),
                   EPF_NODE_BUFFERS *
                       epf_round_up(need.buffered_prefixes + need.buffered, EPF_ROW_ALIGNMENT));
}

int64_t epf_least_network_window(const epf_network *network, const epf_world *world) {
    const needs all[] = {
        label_needs(world, world->max_topk),
        dispatch_needs(network, world, world->max_topk, world->row_bytes),
        combine_needs(network, world, world->max_topk, world->row_bytes, false),
        combine_needs(network, world, world->max_topk, world->row_bytes, true),
    };
    int64_t least = 0;
    for (size_t at = 0; at < EPF_COUNT_OF(all); at++)
        least = epf_max(least, window_for_one_token(all[at]));
    return least;
}

static void plan_rounds(bulk *work, needs need) {
    int64_t window = work->step.world.window_bytes;
    int64_t buffer = window / ((int64_t)EPF_NODE_BUFFERS * EPF_ROW_ALIGNMENT) * EPF_ROW_ALIGNMENT;
    int64_t room =
        (window / 2 - boxed_prefixes(need)) / (need.boxes * (need.outward + need.homeward));
    if (need.buffered)
        room = epf_min(room, (buffer - need.buffered_prefixes) / need.buffered);
    int64_t preferred =
        work->network->backend->message_bytes / epf_max(epf_max(need.outward, need.homeward), 1);
    epf_rounds rounds = epf_plan_rounds(work->most_tokens, 1, epf_min(room, preferred + 1));

    epf_job *job = &work->job;
    epf_passage *way = &job->way;
    work->rounds = rounds.count;
    job->prefix_bytes = need.prefix_bytes;
    job->tag_bytes = need.tag_bytes;
    way->tokens = rounds.tokens;
    way->boxes = need.boxes;
    way->outward_bytes = epf_round_up(need.prefix_bytes + rounds.tokens * need.outward, EPF_LINE);
    way->homeward_bytes = epf_round_up(need.prefix_bytes + rounds.tokens * need.homeward, EPF_LINE);
    // Buffers no larger than they need to be stay in the caches.
    way->buffer_bytes =
        epf_round_up(need.buffered_prefixes + rounds.tokens * need.buffered, EPF_ROW_ALIGNMENT);
}

static epf_status run(bulk *work, epf_stage stage, int round, int64_t items) {
    work->job.round = round;
    return epf_run_stage(&work->step, &work->job, stage, items, work->stream);
}

static epf_status meet(bulk *work, int round) {
    work->job.round = round;
    return work->network->map.node_size > 1
               ? work->network->backend->meet(&work->step, &work->job, work->stream)
               : EPF_OK;
}

static epf_status check(bulk *work) {
    return epf_ship_check(&work->step, &work->job, work->stream);
}

// `goes_on` is false if the host knows that the step has failed, which every rank then does.
static epf_status open_step(bulk *work, const epf_step *given, const epf_routing *routing,
                            const epf_offer *offer, epf_stream stream, bool *goes_on) {
    epf_network *network = given->network;
    epf_step *step = &work->step;
    *work = (bulk){*given, network->blank, network, stream, .padded = false};
    work->job.clock = &epf_state_of(step->world.segment)->clocks[step->clock_cell];
    work->padded = epf_must_pad(network, stream);
    if (work->padded) {
        // Ranks must all capture, and must come to the same bound.
        work->most_tokens = epf_max(step->route.tokens, step->world.max_tokens);
        step->signature ^=
            epf_hash(1, (uint64_t)work->most_tokens) << EPF_SIGNATURE_HASH_SHIFT & EPF_UNTAGGED;
    }
    EPF_TRY(epf_settle(network, stream));
    if (routing)
        EPF_TRY(network->backend->choose(step, routing, stream));
    EPF_TRY(epf_exchange_letters(step, routing, stream));
    EPF_TRY(network->backend->open(step, routing, offer, stream));
    *goes_on = true;
    // If the ranks disagree, so do their rounds' sizes; the check then stops the transport.
    if (work->padded)
        return check(work);
    EPF_TRY(run(work, EPF_STAGE_JUDGE, 0, 1));
    EPF_TRY(epf_group_wait_for_stream(network->group, stream));
    *goes_on = network->desk->verdict.goes_on;
    work->most_tokens = network->desk->verdict.most_tokens;
    return EPF_OK;
}

// ---- Measure and prepare ----

epf_status epf_network_measure(const epf_step *step, const epf_routing *routing,
                               epf_stream stream) {
    epf_network *network = step->network;
    EPF_TRY(epf_settle(network, stream));
    EPF_TRY(network->backend->choose(step, routing, stream));
    EPF_TRY(epf_exchange_letters(step, routing, stream));
    return network->local->measure(step, routing, stream);
}

static int64_t labels_bytes(const bulk *work, const epf_head *head) {
    const epf_job *job = &work->job;
    int64_t labels = work->padded ? job->way.tokens : epf_labels_in_round(job, head->tokens);
    return job->prefix_bytes + labels * job->record_bytes;
}

static epf_status exchange_labels(bulk *work, const epf_receipt *receipt) {
    epf_network *network = work->network;
    const epf_world *world = &work->step.world;
    epf_job *job = &work->job;
    plan_rounds(work, label_needs(world, work->step.route.topk));
    job->record_bytes = (int32_t)epf_label_bytes(work->step.route.topk);
    EPF_TRY(network->backend->reply(&work->step, job, work->stream));
    for (int round = 0; round < work->rounds; round++) {
        EPF_TRY(run(work, EPF_STAGE_WRITE_LABELS, round, work->step.route.tokens + 1));
        for (int peer = 0; peer < world->ranks; peer++) {
            if (!epf_is_far(&network->map, peer))
                continue;
            epf_ship_out(network, job, peer, epf_outward_box(&job->way, round, peer),
                         labels_bytes(work, &network->desk->out_heads[peer]));
            epf_ship_in(network, peer, epf_homeward_box(&job->way, round, peer),
                        labels_bytes(work, &network->desk->in_heads[peer]));
        }
        EPF_TRY(epf_ship_start(network, work->stream));
        EPF_TRY(meet(work, round));
        EPF_TRY(check(work));
        EPF_TRY(run(work, EPF_STAGE_READ_REPLIES, round, world->experts + world->ranks));
        EPF_TRY(network->backend->take_labels(&work->step, job, receipt, work->stream));
    }
    return EPF_OK;
}

epf_status epf_network_prepare(const epf_step *step, const epf_routing *routing,
                               const epf_receipt *receipt, epf_stream stream) {
    bulk work;
    bool goes_on = false;
    EPF_TRY(open_step(&work, step, routing, NULL, stream, &goes_on));
    if (goes_on)
        EPF_TRY(exchange_labels(&work, receipt));
    work.job.statistics_count = routing->statistics_count;
    return work.network->backend->end_routing(&work.step, &work.job, receipt, stream);
}

// ---- Rows ----

// The far rank at the other end of a box, or -1.
static int peer_of_box(const bulk *work, int box) {
    const epf_node_map *map = &work->network->map;
    const epf_world *world = &work->step.world;
    int peer = box < world->nodes ? epf_relay_of(map, world->rank, box)
                                  : epf_source_in(map, box - world->nodes);
    return peer == world->rank ? -1 : peer;
}

static int own_boxes(const bulk *work) {
    return work->step.world.nodes + work->network->map.slots;
}

// What comes from the homes goes into a slot's box, and what comes from the relays into a node's.
static void ship_box(bulk *work, int box, bool outward, char *data, int64_t bytes) {
    int peer = peer_of_box(work, box);
    if (peer >= 0 && outward == (box < work->step.world.nodes))
        epf_ship_out(work->network, &work->job, peer, data, bytes);
    else if (peer >= 0)
        epf_ship_in(work->network, peer, data, bytes);
}

// Numbers the tickets of a batch of rounds, and lets the hosts at both ends know how many they are.
static epf_status count_tickets(bulk *work, int first, int rounds) {
    epf_network *network = work->network;
    epf_job *job = &work->job;
    const int64_t bytes = sizeof(int32_t);
    job->rounds = rounds;
    EPF_TRY(run(work, EPF_STAGE_CLEAR_SIZES, first, 1));
    EPF_TRY(run(work, EPF_STAGE_COUNT, first, work->step.route.tokens));
    if (work->padded)
        return EPF_OK;
    for (int64_t box = 0; box < own_boxes(work); box++)
        ship_box(work, (int)box, true, (char *)(job->way.sizes + box * EPF_BATCH_ROUNDS),
                 rounds * bytes);
    EPF_TRY(epf_ship_start(network, work->stream));
    EPF_TRY(epf_ship_finish(network, work->stream));
    EPF_TRY(network->backend->fetch(network->desk->sizes, job->way.sizes,
                                    (size_t)(own_boxes(work) * bytes * EPF_BATCH_ROUNDS),
                                    work->stream));
    return epf_group_wait_for_stream(network->group, work->stream);
}

static int64_t tickets_in(const bulk *work, int box, int round) {
    const epf_job *job = &work->job;
    int64_t most = (int64_t)job->way.tokens * (job->sum.invariant ? work->step.route.topk : 1);
    int32_t counted = work->network->desk->sizes[box * EPF_BATCH_ROUNDS + round % EPF_BATCH_ROUNDS];
    return work->padded ? most : epf_min(counted, most);
}

// Either round may be -1. A pair of ranks lists its outward message first, on both sides.
static epf_status start_round(bulk *work, int outward, int homeward) {
    epf_job *job = &work->job;
    job->outward = outward;
    job->homeward = homeward;
    EPF_TRY(run(work, EPF_STAGE_STAMP, 0, own_boxes(work)));
    for (int box = 0; outward >= 0 && box < own_boxes(work); box++) {
        int64_t tickets = tickets_in(work, box, outward);
        ship_box(work, box, true, epf_outward_box(&job->way, outward, box),
                 job->prefix_bytes + tickets * job->record_bytes);
        if (job->payload.data_bytes && box < work->step.world.nodes && peer_of_box(work, box) >= 0)
            job->shipped_rows += (uint64_t)tickets;
    }
    for (int box = 0; homeward >= 0 && box < own_boxes(work); box++)
        ship_box(work, box, false, epf_homeward_box(&job->way, homeward, box),
                 job->prefix_bytes + tickets_in(work, box, homeward) * job->sum.wire_bytes);
    return epf_ship_start(work->network, work->stream);
}

static int64_t round_rows(const bulk *work) {
    return (int64_t)work->step.world.ranks * work->job.way.tokens;
}

static epf_status dispatch_batch(bulk *work, int first, int end) {
    int tokens = work->job.way.tokens;
    EPF_TRY(run(work, EPF_STAGE_SEND_OUT, first, tokens));
    EPF_TRY(start_round(work, first, -1));
    for (int round = first; round < end; round++) {
        if (round + 1 < end)
            EPF_TRY(run(work, EPF_STAGE_SEND_OUT, round + 1, tokens));
        EPF_TRY(check(work));
        if (round + 1 < end)
            EPF_TRY(start_round(work, round + 1, -1));
        EPF_TRY(run(work, EPF_STAGE_FAN_OUT, round, round_rows(work)));
        EPF_TRY(meet(work, round));
        if (work->network->map.node_size > 1)
            EPF_TRY(run(work, EPF_STAGE_TAKE, round, round_rows(work)));
    }
    return EPF_OK;
}

// A shipment carries one round's sums home, and the next round's tickets out.
static epf_status combine_batch(bulk *work, int first, int end) {
    int tokens = work->job.way.tokens;
    EPF_TRY(run(work, EPF_STAGE_WRITE_TICKETS, first, tokens));
    EPF_TRY(start_round(work, first, -1));
    for (int round = first; round < end; round++) {
        if (work->network->map.node_size > 1)
            EPF_TRY(run(work, EPF_STAGE_SUM_FOR_RELAY, round, round_rows(work)));
        EPF_TRY(meet(work, round));
        if (round + 1 < end)
            EPF_TRY(run(work, EPF_STAGE_WRITE_TICKETS, round + 1, tokens));
        EPF_TRY(check(work));
        EPF_TRY(run(work, EPF_STAGE_SUM_NODE, round, round_rows(work)));
        EPF_TRY(start_round(work, round + 1 < end ? round + 1 : -1, round));
        if (round > first)
            EPF_TRY(run(work, EPF_STAGE_SUM_AT_HOME, round - 1, tokens));
    }
    EPF_TRY(check(work));
    return run(work, EPF_STAGE_SUM_AT_HOME, end - 1, tokens);
}

static epf_status run_batches(bulk *work, epf_status (*run_batch)(bulk *, int, int)) {
    for (int first = 0; first < work->rounds; first += EPF_BATCH_ROUNDS) {
        int end = (int)epf_min((int64_t)first + EPF_BATCH_ROUNDS, work->rounds);
        EPF_TRY(count_tickets(work, first, end - first));
        EPF_TRY(run_batch(work, first, end));
    }
    return EPF_OK;
}

epf_status epf_network_dispatch(const epf_step *step, const epf_payload *payload,
                                epf_stream stream) {
    bulk work;
    bool goes_on = false;
    EPF_TRY(open_step(&work, step, NULL, &payload->offer, stream, &goes_on));
    work.job.payload = *payload;
    if (goes_on) {
        plan_rounds(&work, dispatch_needs(work.network, &step->world, step->route.topk,
                                          payload->wire_bytes));
        work.job.record_bytes = work.job.tag_bytes + payload->wire_bytes;
        EPF_TRY(run_batches(&work, dispatch_batch));
        EPF_TRY(work.network->backend->zero_gaps(&work.step, &work.job, stream));
    }
    return run(&work, EPF_STAGE_WITHDRAW, 0, 1);
}

epf_status epf_network_combine(const epf_step *step, const epf_sum *sum, epf_stream stream) {
    bulk work;
    bool goes_on = false;
    EPF_TRY(open_step(&work, step, NULL, &sum->offer, stream, &goes_on));
    work.job.sum = *sum;
    if (goes_on) {
        plan_rounds(&work, combine_needs(work.network, &step->world, step->route.topk,
                                         sum->wire_bytes, sum->invariant));
        work.job.record_bytes = work.job.tag_bytes;
        EPF_TRY(run_batches(&work, combine_batch));
        // An offered input is the caller's again only when every relay has finished reading it.
        if (sum->verbatim)
            EPF_TRY(meet(&work, work.rounds));
    }
    return run(&work, EPF_STAGE_ZERO, 0, step->route.tokens);
}
