// The message that each rank sends every rank of the other nodes in a step, and the steps that need
// nothing more: the low-latency ones, and refusals.
//
// A send and its receive must agree in size, and must be made in the same order on both ranks. So
// headers, whose size is fixed, go first, and bodies only between ranks whose headers agree; and a
// step's messages are read before the next step's are written, whenever its receive half comes.
// Bodies go eagerly, with the headers, where the transport needs no agreement or the host cannot
// wait for it.
#include "exchange/host_staged/network.h"

#include "exchange/row_ref.h"

static int32_t lines(int64_t bytes) {
    return (int32_t)epf_round_up(bytes, EPF_LINE);
}

static int32_t prefix_bytes(const epf_comm *comm, int32_t statistics) {
    return lines((comm->max_local_experts + statistics) * (int64_t)sizeof(int32_t));
}

int64_t epf_max_body_bytes(const epf_comm *comm, bool invariant) {
    int64_t dispatched = lines(epf_meta_bytes(comm->max_topk)) + comm->row_bytes;
    int64_t combined = (invariant ? comm->max_topk : 1) * (EPF_LINE + comm->row_bytes);
    return prefix_bytes(comm, comm->max_statistics) +
           comm->max_tokens * epf_max(dispatched, combined);
}

static bool is_ll(const epf_step *step) {
    return step->kind <= EPF_STEP_LL_COMBINE;
}

static int64_t most_records(const epf_step *step, const epf_stage_args *args) {
    return (int64_t)step->comm.max_tokens * (args->sum.invariant ? step->route.topk : 1);
}

static int64_t most_body_bytes(const epf_step *step, const epf_stage_args *args) {
    return args->prefix_bytes + most_records(step, args) * args->record_bytes;
}

static int64_t header_items(const epf_step *step, const epf_stage_args *args) {
    return step->comm.ranks * ((int64_t)args->prefix_bytes / EPF_LINE + 1);
}

// Makes `step` the pending one, and returns its stage arguments to be filled in.
static epf_stage_args *begin_pending(const epf_step *step, const epf_routing *routing) {
    epf_pending_step *pending = &step->network->pending;
    epf_stage_args *args = &pending->args;
    epf_state *state = epf_own_state(&step->comm);
    pending->step = *step;
    *args = step->network->base_args;
    args->counter =
        is_ll(step) ? &state->call_counters[step->call_slot] : &state->counters[step->counter_cell];
    args->checks_headers = true;
    if (step->routes && routing) {
        args->statistics = routing->statistics;
        args->statistics_count = routing->statistics_count;
        args->prefix_bytes = prefix_bytes(&step->comm, routing->statistics_count);
    }
    return args;
}

static epf_status write_headers(epf_network *network, epf_stream stream) {
    epf_pending_step *pending = &network->pending;
    const epf_step *step = &pending->step;
    epf_stage_args *args = &pending->args;
    bool pads = epf_must_pad(network, stream);
    pending->eager = pads || network->ops->allows_short_sends;
    if (pads)
        args->padded_bytes = (uint64_t)most_body_bytes(step, args);
    return epf_run_stage(step, args, EPF_STAGE_WRITE_HEADERS, header_items(step, args), stream);
}

static void add_body(epf_network *network, int peer, int64_t out_bytes, int64_t in_bytes) {
    epf_stage_args *args = &network->pending.args;
    const epf_message_buffers *buffers = &args->buffers;
    epf_batch_add_send(network, args, peer, buffers->send_bodies + peer * buffers->body_stride,
                       out_bytes);
    epf_batch_add_receive(network, peer, buffers->recv_bodies + peer * buffers->body_stride,
                          in_bytes);
    if (args->payload.data_bytes && out_bytes)
        args->sent_rows += (uint64_t)((out_bytes - args->prefix_bytes) / args->record_bytes);
}

static epf_status start_messages(epf_network *network, epf_stream stream) {
    epf_pending_step *pending = &network->pending;
    epf_stage_args *args = &pending->args;
    int64_t padded = pending->eager ? most_body_bytes(&pending->step, args) : 0;
    for (int peer = 0; peer < network->ctx.ranks; peer++) {
        if (!epf_is_internode(&network->map, peer))
            continue;
        epf_batch_add_send(network, args, peer, (char *)&args->buffers.out_headers[peer],
                           sizeof(epf_message_header));
        epf_batch_add_receive(network, peer, (char *)&args->buffers.in_headers[peer],
                              sizeof(epf_message_header));
        // Every step then has a body, if only of a byte, whatever call the peer makes.
        if (network->ops->allows_short_sends)
            add_body(network, peer, epf_max((int64_t)args->buffers.out_headers[peer].body_bytes, 1),
                     args->buffers.body_stride);
        else
            add_body(network, peer, padded, padded);
    }
    pending->open = true;
    return epf_batch_start(network, stream);
}

static epf_status fetch_headers(epf_network *network, epf_stream stream) {
    const epf_message_buffers *buffers = &network->pending.args.buffers;
    epf_host_mirror *mirror = network->mirror;
    size_t bytes = (size_t)network->ctx.ranks * sizeof(epf_message_header);
    EPF_TRY(epf_batch_finish(network, stream));
    EPF_TRY(epf_fetch(network, mirror->out_headers, buffers->out_headers, bytes, stream));
    EPF_TRY(epf_fetch(network, mirror->in_headers, buffers->in_headers, bytes, stream));
    return epf_group_wait_for_stream(network->group, stream);
}

// Both ranks of a pair see both headers, so they come to the same sizes.
static epf_status exchange_bodies(epf_network *network, epf_stream stream) {
    const epf_message_buffers *buffers = &network->pending.args.buffers;
    const epf_host_mirror *mirror = network->mirror;
    EPF_TRY(fetch_headers(network, stream));
    for (int peer = 0; !epf_has_async_error(network) && peer < network->ctx.ranks; peer++) {
        const epf_message_header *ours = &mirror->out_headers[peer],
                                 *theirs = &mirror->in_headers[peer];
        if (!epf_is_internode(&network->map, peer) || theirs->key.step != ours->key.step ||
            theirs->refused)
            continue;
        int64_t padded = (int64_t)epf_min((int64_t)theirs->padded_bytes, buffers->body_stride);
        if (padded)
            add_body(network, peer, padded, padded);
        else if (theirs->key.signature == ours->key.signature)
            add_body(network, peer, (int64_t)ours->body_bytes,
                     epf_min((int64_t)theirs->body_bytes, buffers->body_stride));
    }
    return epf_batch_start(network, stream);
}

epf_status epf_complete_pending(epf_network *network, epf_stream stream) {
    epf_pending_step *pending = &network->pending;
    const epf_step *step = &pending->step;
    epf_stage_args *args = &pending->args;
    if (!pending->open)
        return EPF_OK;
    pending->open = false;
    if (!pending->eager && most_body_bytes(step, args) > 0)
        EPF_TRY(exchange_bodies(network, stream));
    else if (step->kind == EPF_STEP_HT_PREPARE && !args->padded_bytes)
        EPF_TRY(fetch_headers(network, stream)); // for the sizes of its rounds
    EPF_TRY(epf_batch_check(step, args, stream));
    if (args->refuses)
        return EPF_OK;
    EPF_TRY(epf_run_stage(step, args, EPF_STAGE_READ_HEADERS, header_items(step, args), stream));
    bool dispatch = step->kind == EPF_STEP_LL_DISPATCH;
    if (!is_ll(step) || (args->leaves_rows && !dispatch))
        return EPF_OK;
    return epf_run_stage(step, args, dispatch ? EPF_STAGE_UNPACK_ROWS : EPF_STAGE_UNPACK_SUMS,
                         step->comm.ranks * most_records(step, args), stream);
}

epf_status epf_exchange_messages(const epf_step *step, const epf_routing *routing,
                                 epf_stream stream) {
    begin_pending(step, routing)->ahead = true;
    EPF_TRY(write_headers(step->network, stream));
    EPF_TRY(start_messages(step->network, stream));
    return epf_complete_pending(step->network, stream);
}

// ---- The back end ----

static epf_status refuse(const epf_step *step, epf_stream stream) {
    epf_network *network = step->network;
    EPF_TRY(epf_complete_pending(network, stream));
    EPF_TRY(network->local->refuse(step, stream));
    epf_stage_args *args = begin_pending(step, NULL);
    args->counter = &epf_own_state(&step->comm)->counters[step->counter_cell];
    args->refuses = true;
    EPF_TRY(write_headers(network, stream));
    EPF_TRY(start_messages(network, stream));
    // No later call is sure to come, and MPI moves a peer's message only while we are inside it.
    return epf_complete_pending(network, stream);
}

static epf_status dispatch_send(const epf_step *step, const epf_routing *routing,
                                const epf_payload *payload, epf_stream stream) {
    epf_network *network = step->network;
    EPF_TRY(epf_complete_pending(network, stream));
    EPF_TRY(network->local->ll_dispatch_send(step, routing, payload, stream));
    epf_stage_args *args = begin_pending(step, routing);
    args->payload = *payload;
    args->header_bytes = step->routes ? lines(epf_meta_bytes(step->route.topk)) : 0;
    // In place a slot is as long as the longest row.
    args->record_bytes =
        args->header_bytes +
        (payload->in_place ? lines(epf_window_row_bytes(payload)) : payload->wire_bytes);
    EPF_TRY(write_headers(network, stream));
    EPF_TRY(epf_run_stage(step, args, EPF_STAGE_PACK_ROWS, step->route.tokens, stream));
    return start_messages(network, stream);
}

static epf_status combine_send(const epf_step *step, const epf_sum *sum, epf_stream stream) {
    epf_network *network = step->network;
    EPF_TRY(epf_complete_pending(network, stream));
    EPF_TRY(network->local->ll_combine_send(step, sum, stream));
    epf_stage_args *args = begin_pending(step, NULL);
    args->sum = *sum;
    args->header_bytes = lines(sizeof(epf_sum_header));
    args->record_bytes = args->header_bytes + sum->wire_bytes;
    EPF_TRY(write_headers(network, stream));
    EPF_TRY(epf_run_stage(step, args, EPF_STAGE_PACK_SUMS,
                          step->comm.ranks * most_records(step, args), stream));
    return start_messages(network, stream);
}

// The earlier of two open calls has been completed by the later one's send half. The later one's
// rows can stay in the receive buffers, which saves a copy; `step` then points to `rows`.
static epf_status complete_own(epf_step *step, epf_internode_rows *rows, epf_stream stream) {
    epf_network *network = step->network;
    epf_pending_step *pending = &network->pending;
    epf_stage_args *args = &pending->args;
    if (!pending->open || pending->step.call_slot != step->call_slot)
        return EPF_OK;
    args->leaves_rows =
        network->backend->reads_in_place && !args->sum.invariant && !args->payload.in_place;
    *rows =
        (epf_internode_rows){args->buffers.recv_bodies + args->prefix_bytes + args->header_bytes,
                             args->buffers.body_stride, args->record_bytes};
    step->internode_rows = args->leaves_rows ? rows : NULL;
    return epf_complete_pending(network, stream);
}

static epf_status dispatch_receive(const epf_step *given, const epf_receipt *receipt,
                                   int32_t statistics_count, const epf_payload *payload,
                                   epf_stream stream) {
    epf_step step = *given;
    epf_internode_rows rows;
    EPF_TRY(complete_own(&step, &rows, stream));
    return step.network->local->ll_dispatch_receive(&step, receipt, statistics_count, payload,
                                                    stream);
}

static epf_status combine_receive(const epf_step *given, const epf_sum *sum, epf_stream stream) {
    epf_step step = *given;
    epf_internode_rows rows;
    EPF_TRY(complete_own(&step, &rows, stream));
    return step.network->local->ll_combine_receive(&step, sum, stream);
}

void epf_network_set_ll_steps(epf_exchange_backend *backend) {
    backend->refuse = refuse;
    backend->ll_dispatch_send = dispatch_send;
    backend->ll_dispatch_receive = dispatch_receive;
    backend->ll_combine_send = combine_send;
    backend->ll_combine_receive = combine_receive;
}
