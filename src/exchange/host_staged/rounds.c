// High-throughput steps across nodes. An exchange of messages opens the step, and rounds follow.
// The network carries one round while the node works on another.
//
// The host waits to learn whether the step opened, and for the rounds' sizes. Under graph capture
// it cannot, so every round that a rank could need is sent, at its full size.
#include "exchange/api.h"
#include "exchange/host_staged/network.h"

// Small enough that a channel has several rounds to overlap, at a few thousand tokens a rank.
#define CHANNEL_MESSAGE_BYTES (512 << 10)

typedef struct ht_step {
    epf_step step;
    epf_stage_args args;
    epf_network *network;
    epf_stream stream;
    bool padded;
    int64_t most_tokens; // of any rank
    int32_t rounds;
} ht_step;

// The room that a round takes for each of its tokens.
typedef struct needs {
    int32_t buffers, prefix_bytes, header_bytes;
    int64_t outward, homeward; // in a buffer
    int64_t buffered;          // in a node buffer
    int64_t buffered_prefixes;
} needs;

static int32_t forward_header_bytes(int targets, int multiple) {
    return (int32_t)epf_round_up(
        (int64_t)(sizeof(epf_forward_header) + (size_t)targets * sizeof(epf_forward_target)),
        multiple);
}

static needs meta_needs(const epf_comm *comm, int topk) {
    int32_t prefix = (int32_t)epf_round_up((int64_t)sizeof(epf_round_header) +
                                               comm->max_local_experts * (int64_t)sizeof(int32_t),
                                           EPF_LINE);
    int64_t meta_bytes = epf_meta_bytes(topk);
    // A buffer is a whole number of cache lines, which takes up to one more.
    return (needs){comm->ranks,
                   prefix,
                   0,
                   meta_bytes,
                   meta_bytes,
                   comm->ranks * meta_bytes,
                   (int64_t)comm->ranks * (prefix + EPF_LINE)};
}

static needs dispatch_needs(const epf_network *network, const epf_comm *comm, int topk,
                            int64_t wire_bytes) {
    int32_t forward_bytes = forward_header_bytes(topk, EPF_LINE);
    return (needs){.buffers = comm->nodes + network->most_relay_slots,
                   .prefix_bytes = sizeof(epf_round_header),
                   .header_bytes = forward_bytes,
                   .outward = forward_bytes + wire_bytes,
                   .buffered = network->most_shared_relay_slots ? comm->ranks * wire_bytes : 0};
}

static needs combine_needs(const epf_network *network, const epf_comm *comm, int topk,
                           int64_t wire_bytes, bool invariant) {
    int32_t forward_bytes = forward_header_bytes(invariant ? 1 : topk, sizeof(int32_t));
    int64_t forwards = invariant ? topk : 1;
    int64_t slots = invariant ? topk : epf_min(comm->ranks, topk);
    return (needs){.buffers = comm->nodes + network->most_relay_slots,
                   .prefix_bytes = sizeof(epf_round_header),
                   .header_bytes = forward_bytes,
                   .outward = forwards * forward_bytes,
                   .homeward = forwards * wire_bytes,
                   .buffered = network->most_shared_relay_slots * slots * wire_bytes};
}

// The node buffers fill the segment's window, and the two sets of buffers as many bytes again.
static int64_t prefix_bytes_of(needs need) {
    return (int64_t)need.buffers * 2 * (need.prefix_bytes + EPF_LINE);
}

static int64_t window_for_one_token(needs need) {
    return epf_max(2 * (prefix_bytes_of(need) + need.buffers * (need.outward + need.homeward)),
                   EPF_NODE_BUFFERS *
                       epf_round_up(need.buffered_prefixes + need.buffered, EPF_ROW_ALIGNMENT));
}

int64_t epf_least_network_window(const epf_network *network, const epf_comm *comm) {
    const needs all[] = {
        meta_needs(comm, comm->max_topk),
        dispatch_needs(network, comm, comm->max_topk, comm->row_bytes),
        combine_needs(network, comm, comm->max_topk, comm->row_bytes, false),
        combine_needs(network, comm, comm->max_topk, comm->row_bytes, true),
    };
    int64_t least = 0;
    for (size_t at = 0; at < EPF_COUNT_OF(all); at++)
        least = epf_max(least, window_for_one_token(all[at]));
    return least;
}

// Lays out rounds of at most about `message_bytes` a message, for each of the layout's channels.
// Gives how many of them take `most_tokens`.
static int32_t lay_out_rounds(const epf_comm *comm, needs need, int64_t most_tokens,
                              int64_t message_bytes, epf_stage_args *args) {
    epf_round_layout *layout = &args->layout;
    int64_t window = comm->window_bytes / layout->channels;
    int64_t buffer = window / ((int64_t)EPF_NODE_BUFFERS * EPF_ROW_ALIGNMENT) * EPF_ROW_ALIGNMENT;
    int64_t room =
        (window / 2 - prefix_bytes_of(need)) / (need.buffers * (need.outward + need.homeward));
    if (need.buffered)
        room = epf_min(room, (buffer - need.buffered_prefixes) / need.buffered);
    int64_t preferred = message_bytes / epf_max(epf_max(need.outward, need.homeward), 1);
    epf_rounds rounds = epf_plan_rounds(most_tokens, 1, epf_min(room, preferred + 1));

    args->prefix_bytes = need.prefix_bytes;
    args->header_bytes = need.header_bytes;
    layout->tokens = rounds.tokens;
    layout->buffers = need.buffers;
    layout->outward_bytes =
        epf_round_up(need.prefix_bytes + rounds.tokens * need.outward, EPF_LINE);
    layout->homeward_bytes =
        epf_round_up(need.prefix_bytes + rounds.tokens * need.homeward, EPF_LINE);
    // Buffers no larger than they need to be stay in the caches.
    layout->node_buffer_bytes =
        epf_round_up(need.buffered_prefixes + rounds.tokens * need.buffered, EPF_ROW_ALIGNMENT);
    return rounds.count;
}

static needs needs_of(const epf_step *step, const epf_stage_args *args) {
    int topk = step->route.topk;
    if (step->kind == EPF_STEP_HT_PREPARE)
        return meta_needs(&step->comm, topk);
    if (step->kind == EPF_STEP_HT_DISPATCH)
        return dispatch_needs(step->network, &step->comm, topk, args->payload.wire_bytes);
    return combine_needs(step->network, &step->comm, topk, args->sum.wire_bytes,
                         args->sum.invariant);
}

static int32_t record_bytes(const epf_step *step, const epf_stage_args *args) {
    return step->kind == EPF_STEP_HT_PREPARE ? (int32_t)epf_meta_bytes(step->route.topk)
                                             : args->header_bytes + args->payload.wire_bytes;
}

static void plan_rounds(ht_step *work) {
    epf_stage_args *args = &work->args;
    work->rounds = lay_out_rounds(&work->step.comm, needs_of(&work->step, args), work->most_tokens,
                                  work->network->backend->message_bytes, args);
    args->record_bytes = record_bytes(&work->step, args);
}

void epf_plan_channels(const epf_step *step, epf_stage_args *args) {
    needs need = needs_of(step, args);
    int64_t fitting = step->comm.window_bytes / epf_max(window_for_one_token(need), 1);
    args->layout.channels = (int32_t)epf_min(fitting, step->blocks);
    lay_out_rounds(&step->comm, need, INT32_MAX, CHANNEL_MESSAGE_BYTES, args);
    args->record_bytes = record_bytes(step, args);
}

static epf_status run(ht_step *work, epf_stage stage, int round, int64_t items) {
    work->args.round = round;
    return epf_run_stage(&work->step, &work->args, stage, items, work->stream);
}

static epf_status node_barrier(ht_step *work, int round) {
    work->args.round = round;
    return work->network->map.node_size > 1
               ? work->network->backend->node_barrier(&work->step, &work->args, work->stream)
               : EPF_OK;
}

static epf_status check(ht_step *work) {
    return epf_batch_check(&work->step, &work->args, work->stream);
}

// `succeeded` is false if the host knows that the step has failed, which every rank then does.
static epf_status open_step(ht_step *work, const epf_step *given, const epf_routing *routing,
                            const epf_zero_copy *zero_copy, epf_stream stream, bool *succeeded) {
    epf_network *network = given->network;
    epf_step *step = &work->step;
    *work = (ht_step){*given, network->base_args, network, stream, .padded = false};
    work->args.counter = &epf_own_state(&step->comm)->counters[step->counter_cell];
    work->padded = epf_must_pad(network, stream);
    if (work->padded) {
        // Ranks must all capture, and must come to the same bound.
        work->most_tokens = epf_max(step->route.tokens, step->comm.max_tokens);
        step->signature ^=
            epf_hash(1, (uint64_t)work->most_tokens) << EPF_SIGNATURE_HASH_SHIFT & EPF_VALUE_MASK;
    }
    EPF_TRY(epf_complete_pending(network, stream));
    if (routing)
        EPF_TRY(network->backend->choose(step, routing, stream));
    EPF_TRY(epf_exchange_messages(step, routing, stream));
    EPF_TRY(network->backend->open(step, routing, zero_copy, stream));
    *succeeded = true;
    // If the ranks disagree, so do their rounds' sizes; the check then stops the transport.
    if (work->padded)
        return check(work);
    EPF_TRY(run(work, EPF_STAGE_WRITE_OPEN_RESULT, 0, 1));
    EPF_TRY(epf_group_wait_for_stream(network->group, stream));
    *succeeded = network->mirror->open_result.succeeded;
    work->most_tokens = network->mirror->open_result.most_tokens;
    return EPF_OK;
}

// ---- Measure and prepare ----

static epf_status measure(const epf_step *step, const epf_routing *routing, epf_stream stream) {
    epf_network *network = step->network;
    EPF_TRY(epf_complete_pending(network, stream));
    EPF_TRY(network->backend->choose(step, routing, stream));
    EPF_TRY(epf_exchange_messages(step, routing, stream));
    return network->local->measure(step, routing, stream);
}

static int64_t metadata_bytes(const ht_step *work, const epf_message_header *header) {
    const epf_stage_args *args = &work->args;
    int64_t metadata =
        work->padded ? args->layout.tokens : epf_metadata_in_round(args, header->tokens);
    return args->prefix_bytes + metadata * args->record_bytes;
}

static epf_status exchange_metadata(ht_step *work, const epf_receipt *receipt) {
    epf_network *network = work->network;
    const epf_comm *comm = &work->step.comm;
    epf_stage_args *args = &work->args;
    plan_rounds(work);
    EPF_TRY(network->backend->reply(&work->step, args, work->stream));
    for (int round = 0; round < work->rounds; round++) {
        EPF_TRY(run(work, EPF_STAGE_WRITE_METADATA, round, work->step.route.tokens + 1));
        for (int peer = 0; peer < comm->ranks; peer++) {
            if (!epf_is_internode(&network->map, peer))
                continue;
            epf_batch_add_send(network, args, peer, epf_outward_buffer(&args->layout, round, peer),
                               metadata_bytes(work, &network->mirror->out_headers[peer]));
            epf_batch_add_receive(network, peer, epf_homeward_buffer(&args->layout, round, peer),
                                  metadata_bytes(work, &network->mirror->in_headers[peer]));
        }
        EPF_TRY(epf_batch_start(network, work->stream));
        EPF_TRY(node_barrier(work, round));
        EPF_TRY(check(work));
        EPF_TRY(run(work, EPF_STAGE_READ_REPLIES, round, comm->experts + comm->ranks));
        EPF_TRY(network->backend->receive_metadata(&work->step, args, receipt, work->stream));
    }
    return EPF_OK;
}

static epf_status prepare(const epf_step *step, const epf_routing *routing,
                          const epf_receipt *receipt, epf_stream stream) {
    ht_step work;
    bool succeeded = false;
    EPF_TRY(open_step(&work, step, routing, NULL, stream, &succeeded));
    if (succeeded)
        EPF_TRY(exchange_metadata(&work, receipt));
    work.args.statistics_count = routing->statistics_count;
    return work.network->backend->end_routing(&work.step, &work.args, receipt, stream);
}

// ---- Rows ----

// The rank of another node at the other end of a buffer, or -1.
static int peer_of_buffer(const ht_step *work, int buffer) {
    const epf_node_map *map = &work->network->map;
    const epf_comm *comm = &work->step.comm;
    int peer = buffer < comm->nodes ? epf_relay_of(map, comm->rank, buffer)
                                    : epf_source_in(map, buffer - comm->nodes);
    return peer == comm->rank ? -1 : peer;
}

static int own_buffers(const ht_step *work) {
    return work->step.comm.nodes + work->network->map.relay_slots;
}

// What comes from the homes goes into a slot's buffer, and what comes from the relays into a
// node's.
static void add_buffer(ht_step *work, int buffer, bool outward, char *data, int64_t bytes) {
    int peer = peer_of_buffer(work, buffer);
    if (peer >= 0 && outward == (buffer < work->step.comm.nodes))
        epf_batch_add_send(work->network, &work->args, peer, data, bytes);
    else if (peer >= 0)
        epf_batch_add_receive(work->network, peer, data, bytes);
}

// Numbers the forwarding headers of a batch of rounds, and tells the hosts at both ends the counts.
static epf_status count_forwards(ht_step *work, int first, int rounds) {
    epf_network *network = work->network;
    epf_stage_args *args = &work->args;
    const int64_t bytes = sizeof(int32_t);
    args->rounds = rounds;
    EPF_TRY(run(work, EPF_STAGE_CLEAR_SIZES, first, 1));
    EPF_TRY(run(work, EPF_STAGE_COUNT, first, work->step.route.tokens));
    if (work->padded)
        return EPF_OK;
    for (int64_t buffer = 0; buffer < own_buffers(work); buffer++)
        add_buffer(work, (int)buffer, true,
                   (char *)(args->layout.sizes + buffer * EPF_BATCH_ROUNDS), rounds * bytes);
    EPF_TRY(epf_batch_start(network, work->stream));
    EPF_TRY(epf_batch_finish(network, work->stream));
    EPF_TRY(epf_fetch(network, network->mirror->sizes, args->layout.sizes,
                      (size_t)(own_buffers(work) * bytes * EPF_BATCH_ROUNDS), work->stream));
    return epf_group_wait_for_stream(network->group, work->stream);
}

static int64_t forwards_in(const ht_step *work, int buffer, int round) {
    const epf_stage_args *args = &work->args;
    int64_t most = (int64_t)args->layout.tokens * (args->sum.invariant ? work->step.route.topk : 1);
    int32_t counted =
        work->network->mirror->sizes[buffer * EPF_BATCH_ROUNDS + round % EPF_BATCH_ROUNDS];
    return work->padded ? most : epf_min(counted, most);
}

// Either round may be -1. A pair of ranks lists its outward message first, on both sides.
static epf_status start_round(ht_step *work, int outward, int homeward) {
    epf_stage_args *args = &work->args;
    args->outward = outward;
    args->homeward = homeward;
    EPF_TRY(run(work, EPF_STAGE_WRITE_ROUND_HEADERS, 0, own_buffers(work)));
    for (int buffer = 0; outward >= 0 && buffer < own_buffers(work); buffer++) {
        int64_t forwards = forwards_in(work, buffer, outward);
        add_buffer(work, buffer, true, epf_outward_buffer(&args->layout, outward, buffer),
                   args->prefix_bytes + forwards * args->record_bytes);
        if (args->payload.data_bytes && buffer < work->step.comm.nodes &&
            peer_of_buffer(work, buffer) >= 0)
            args->sent_rows += (uint64_t)forwards;
    }
    for (int buffer = 0; homeward >= 0 && buffer < own_buffers(work); buffer++)
        add_buffer(work, buffer, false, epf_homeward_buffer(&args->layout, homeward, buffer),
                   args->prefix_bytes + forwards_in(work, buffer, homeward) * args->sum.wire_bytes);
    return epf_batch_start(work->network, work->stream);
}

static int64_t round_rows(const ht_step *work) {
    return (int64_t)work->step.comm.ranks * work->args.layout.tokens;
}

static epf_status dispatch_batch(ht_step *work, int first, int end) {
    int tokens = work->args.layout.tokens;
    EPF_TRY(run(work, EPF_STAGE_SEND_OUT, first, tokens));
    EPF_TRY(start_round(work, first, -1));
    for (int round = first; round < end; round++) {
        if (round + 1 < end)
            EPF_TRY(run(work, EPF_STAGE_SEND_OUT, round + 1, tokens));
        EPF_TRY(check(work));
        if (round + 1 < end)
            EPF_TRY(start_round(work, round + 1, -1));
        EPF_TRY(run(work, EPF_STAGE_FAN_OUT, round, round_rows(work)));
        EPF_TRY(node_barrier(work, round));
        if (work->network->map.node_size > 1)
            EPF_TRY(run(work, EPF_STAGE_RECEIVE, round, round_rows(work)));
    }
    return EPF_OK;
}

// A send batch carries one round's sums home, and the next round's forwarding headers out.
static epf_status combine_batch(ht_step *work, int first, int end) {
    int tokens = work->args.layout.tokens;
    EPF_TRY(run(work, EPF_STAGE_WRITE_FORWARDS, first, tokens));
    EPF_TRY(start_round(work, first, -1));
    for (int round = first; round < end; round++) {
        if (work->network->map.node_size > 1)
            EPF_TRY(run(work, EPF_STAGE_SUM_FOR_RELAY, round, round_rows(work)));
        EPF_TRY(node_barrier(work, round));
        if (round + 1 < end)
            EPF_TRY(run(work, EPF_STAGE_WRITE_FORWARDS, round + 1, tokens));
        EPF_TRY(check(work));
        EPF_TRY(run(work, EPF_STAGE_SUM_NODE, round, round_rows(work)));
        EPF_TRY(start_round(work, round + 1 < end ? round + 1 : -1, round));
        if (round > first)
            EPF_TRY(run(work, EPF_STAGE_SUM_AT_HOME, round - 1, tokens));
    }
    EPF_TRY(check(work));
    return run(work, EPF_STAGE_SUM_AT_HOME, end - 1, tokens);
}

static epf_status run_batches(ht_step *work, epf_status (*run_batch)(ht_step *, int, int)) {
    for (int first = 0; first < work->rounds; first += EPF_BATCH_ROUNDS) {
        int end = (int)epf_min((int64_t)first + EPF_BATCH_ROUNDS, work->rounds);
        EPF_TRY(count_forwards(work, first, end - first));
        EPF_TRY(run_batch(work, first, end));
    }
    return EPF_OK;
}

static epf_status dispatch(const epf_step *step, const epf_payload *payload, epf_stream stream) {
    ht_step work;
    bool succeeded = false;
    EPF_TRY(open_step(&work, step, NULL, &payload->zero_copy, stream, &succeeded));
    work.args.payload = *payload;
    if (succeeded) {
        plan_rounds(&work);
        EPF_TRY(run_batches(&work, dispatch_batch));
        EPF_TRY(work.network->backend->zero_gaps(&work.step, &work.args, stream));
    }
    return run(&work, EPF_STAGE_WITHDRAW, 0, 1);
}

static epf_status combine(const epf_step *step, const epf_sum *sum, epf_stream stream) {
    ht_step work;
    bool succeeded = false;
    EPF_TRY(open_step(&work, step, NULL, &sum->zero_copy, stream, &succeeded));
    work.args.sum = *sum;
    if (succeeded) {
        plan_rounds(&work);
        EPF_TRY(run_batches(&work, combine_batch));
        // A zero-copy input returns to the caller only when every relay has finished reading it.
        if (sum->verbatim)
            EPF_TRY(node_barrier(&work, work.rounds));
    }
    return run(&work, EPF_STAGE_ZERO, 0, step->route.tokens);
}

void epf_network_set_ht_steps(epf_exchange_backend *backend) {
    backend->measure = measure;
    backend->ht_prepare = prepare;
    backend->ht_dispatch = dispatch;
    backend->ht_combine = combine;
}
