// Letters, and the steps that need nothing more: the low-latency ones, and refusals.
//
// A send and its receive must agree in size, and must be made in the same order on both ranks. So
// heads, whose size is fixed, go first, and bodies only between ranks whose heads agree; and a
// step's letters are read before the next step's are written, whenever its receive half comes.
// Bodies go with the heads where the transport needs no agreement, or the host cannot wait for it.
#include "exchange/host_staged/network.h"

static int32_t lines(int64_t bytes) {
    return (int32_t)epf_round_up(bytes, EPF_LINE);
}

static int32_t prefix_bytes(const epf_world *world, int32_t statistics) {
    return lines((world->most_local_experts + statistics) * (int64_t)sizeof(int32_t));
}

int64_t epf_letter_bytes(const epf_world *world, bool invariant) {
    int64_t dispatched = lines(epf_label_bytes(world->max_topk)) + world->row_bytes;
    int64_t combined = (invariant ? world->max_topk : 1) * (EPF_LINE + world->row_bytes);
    return prefix_bytes(world, world->max_statistics) +
           world->max_tokens * epf_max(dispatched, combined);
}

static bool is_fast(const epf_step *step) {
    return step->kind <= EPF_STEP_FAST_COMBINE;
}

static int64_t most_records(const epf_step *step, const epf_job *job) {
    return (int64_t)step->world.max_tokens * (job->sum.invariant ? step->route.topk : 1);
}

static int64_t most_body_bytes(const epf_step *step, const epf_job *job) {
    return job->prefix_bytes + most_records(step, job) * job->record_bytes;
}

static int64_t head_items(const epf_step *step, const epf_job *job) {
    return step->world.ranks * ((int64_t)job->prefix_bytes / EPF_LINE + 1);
}

// Leaves the posting ready to be filled in.
static epf_job *begin_posting(const epf_step *step, const epf_routing *routing) {
    epf_posting *posting = &step->network->posting;
    epf_job *job = &posting->job;
    epf_state *state = epf_state_of(step->world.segment);
    posting->step = *step;
    *job = step->network->blank;
    job->clock = is_fast(step) ? &state->tickets[step->ticket] : &state->clocks[step->clock_cell];
    job->checks_heads = true;
    if (step->routes && routing) {
        job->statistics = routing->statistics;
        job->statistics_count = routing->statistics_count;
        job->prefix_bytes = prefix_bytes(&step->world, routing->statistics_count);
    }
    return job;
}

static epf_status write_heads(epf_network *network, epf_stream stream) {
    epf_posting *posting = &network->posting;
    const epf_step *step = &posting->step;
    epf_job *job = &posting->job;
    bool one_sided = network->ops->one_sided;
    bool pads = !one_sided && epf_must_pad(network, stream);
    posting->whole = one_sided || pads || network->ops->takes_less;
    if (pads)
        job->padded_bytes = (uint64_t)most_body_bytes(step, job);
    return epf_run_stage(step, job, EPF_STAGE_WRITE_HEADS, head_items(step, job), stream);
}

static void ship_body(epf_network *network, int peer, int64_t out_bytes, int64_t in_bytes) {
    epf_job *job = &network->posting.job;
    const epf_post *post = &job->post;
    epf_message *body =
        epf_ship_out(network, job, peer, post->outboxes + peer * post->box_bytes, out_bytes);
    body->place = post->inboxes + network->site.rank * post->box_bytes;
    body->used = &post->out_heads[peer].body_bytes;
    epf_ship_in(network, peer, post->inboxes + peer * post->box_bytes, in_bytes);
    if (job->payload.data_bytes && out_bytes)
        job->shipped_rows += (uint64_t)((out_bytes - job->prefix_bytes) / job->record_bytes);
}

static epf_status post(epf_network *network, epf_stream stream) {
    epf_posting *posting = &network->posting;
    epf_job *job = &posting->job;
    int64_t padded = posting->whole ? most_body_bytes(&posting->step, job) : 0;
    for (int peer = 0; peer < network->site.ranks; peer++) {
        if (!epf_is_far(&network->map, peer))
            continue;
        epf_ship_out(network, job, peer, (char *)&job->post.out_heads[peer], sizeof(epf_head))
            ->place = (char *)&job->post.in_heads[network->site.rank];
        epf_ship_in(network, peer, (char *)&job->post.in_heads[peer], sizeof(epf_head));
        // Every step then has a body, if only of a byte, whatever call the peer makes.
        if (network->ops->takes_less)
            ship_body(network, peer, epf_max((int64_t)job->post.out_heads[peer].body_bytes, 1),
                      job->post.box_bytes);
        else
            ship_body(network, peer, padded, padded);
    }
    network->shipment.step = &job->post.out_heads[network->sends[0].peer].step;
    network->shipment.second_set = job->post.second_set;
    posting->open = true;
    return epf_ship_start(network, stream);
}

static epf_status fetch_heads(epf_network *network, epf_stream stream) {
    const epf_post *post = &network->posting.job.post;
    epf_desk *desk = network->desk;
    size_t bytes = (size_t)network->site.ranks * sizeof(epf_head);
    EPF_TRY(epf_ship_finish(network, stream));
    EPF_TRY(network->backend->fetch(desk->out_heads, post->out_heads, bytes, stream));
    EPF_TRY(network->backend->fetch(desk->in_heads, post->in_heads, bytes, stream));
    return epf_group_wait_for_stream(network->group, stream);
}

// Both ranks of a pair see both heads, so they come to the same sizes.
static epf_status ship_bodies(epf_network *network, epf_stream stream) {
    const epf_post *post = &network->posting.job.post;
    const epf_desk *desk = network->desk;
    EPF_TRY(fetch_heads(network, stream));
    for (int peer = 0; !epf_is_alarmed(network) && peer < network->site.ranks; peer++) {
        const epf_head *ours = &desk->out_heads[peer], *theirs = &desk->in_heads[peer];
        if (!epf_is_far(&network->map, peer) || theirs->step != ours->step || theirs->refused)
            continue;
        int64_t padded = (int64_t)epf_min((int64_t)theirs->padded_bytes, post->box_bytes);
        if (padded)
            ship_body(network, peer, padded, padded);
        else if (theirs->signature == ours->signature)
            ship_body(network, peer, (int64_t)ours->body_bytes,
                      epf_min((int64_t)theirs->body_bytes, post->box_bytes));
    }
    return epf_ship_start(network, stream);
}

epf_status epf_settle(epf_network *network, epf_stream stream) {
    epf_posting *posting = &network->posting;
    const epf_step *step = &posting->step;
    epf_job *job = &posting->job;
    if (!posting->open)
        return EPF_OK;
    posting->open = false;
    if (!posting->whole && most_body_bytes(step, job) > 0)
        EPF_TRY(ship_bodies(network, stream));
    else if (step->kind == EPF_STEP_BULK_PREPARE && !job->padded_bytes)
        EPF_TRY(fetch_heads(network, stream)); // for the sizes of its rounds
    EPF_TRY(epf_ship_check(step, job, stream));
    if (job->refuses)
        return EPF_OK;
    EPF_TRY(epf_run_stage(step, job, EPF_STAGE_READ_HEADS, head_items(step, job), stream));
    bool dispatch = step->kind == EPF_STEP_FAST_DISPATCH;
    if (!is_fast(step) || (job->leaves_rows && !dispatch))
        return EPF_OK;
    return epf_run_stage(step, job, dispatch ? EPF_STAGE_UNPACK_ROWS : EPF_STAGE_UNPACK_SUMS,
                         step->world.ranks * most_records(step, job), stream);
}

epf_status epf_exchange_letters(const epf_step *step, const epf_routing *routing,
                                epf_stream stream) {
    begin_posting(step, routing)->ahead = true;
    EPF_TRY(write_heads(step->network, stream));
    EPF_TRY(post(step->network, stream));
    return epf_settle(step->network, stream);
}

// ---- The back end ----

static epf_status refuse(const epf_step *step, epf_stream stream) {
    epf_network *network = step->network;
    EPF_TRY(epf_settle(network, stream));
    EPF_TRY(network->local->refuse(step, stream));
    epf_job *job = begin_posting(step, NULL);
    job->clock = &epf_state_of(step->world.segment)->clocks[step->clock_cell];
    job->refuses = true;
    EPF_TRY(write_heads(network, stream));
    EPF_TRY(post(network, stream));
    // No later call is sure to come, and MPI moves a peer's letter only while we are inside it.
    return epf_settle(network, stream);
}

static epf_status dispatch_send(const epf_step *step, const epf_routing *routing,
                                const epf_payload *payload, epf_stream stream) {
    epf_network *network = step->network;
    EPF_TRY(epf_settle(network, stream));
    EPF_TRY(network->local->fast_dispatch_send(step, routing, payload, stream));
    epf_job *job = begin_posting(step, routing);
    job->payload = *payload;
    job->tag_bytes = step->routes ? lines(epf_label_bytes(step->route.topk)) : 0;
    job->record_bytes = job->tag_bytes + payload->wire_bytes;
    EPF_TRY(write_heads(network, stream));
    EPF_TRY(epf_run_stage(step, job, EPF_STAGE_PACK_ROWS, step->route.tokens, stream));
    return post(network, stream);
}

static epf_status combine_send(const epf_step *step, const epf_sum *sum, epf_stream stream) {
    epf_network *network = step->network;
    EPF_TRY(epf_settle(network, stream));
    EPF_TRY(network->local->fast_combine_send(step, sum, stream));
    epf_job *job = begin_posting(step, NULL);
    job->sum = *sum;
    job->tag_bytes = lines(sizeof(epf_tag));
    job->record_bytes = job->tag_bytes + sum->wire_bytes;
    EPF_TRY(write_heads(network, stream));
    EPF_TRY(epf_run_stage(step, job, EPF_STAGE_PACK_SUMS,
                          step->world.ranks * most_records(step, job), stream));
    return post(network, stream);
}

// The earlier of two open calls has been settled by the later one's send half. The later one's rows
// can stay in the inboxes, which saves a copy; `step` then points to `rows`.
static epf_status settle_own(epf_step *step, epf_far_rows *rows, epf_stream stream) {
    epf_network *network = step->network;
    epf_posting *posting = &network->posting;
    epf_job *job = &posting->job;
    if (!posting->open || posting->step.ticket != step->ticket)
        return EPF_OK;
    job->leaves_rows =
        network->backend->reads_inboxes && !job->sum.invariant && !job->post.second_set;
    *rows = (epf_far_rows){job->post.inboxes + job->prefix_bytes + job->tag_bytes,
                           job->post.box_bytes, job->record_bytes};
    step->far_rows = job->leaves_rows ? rows : NULL;
    return epf_settle(network, stream);
}

static epf_status dispatch_receive(const epf_step *given, const epf_receipt *receipt,
                                   int32_t statistics_count, const epf_payload *payload,
                                   epf_stream stream) {
    epf_step step = *given;
    epf_far_rows rows;
    EPF_TRY(settle_own(&step, &rows, stream));
    return step.network->local->fast_dispatch_receive(&step, receipt, statistics_count, payload,
                                                      stream);
}

static epf_status combine_receive(const epf_step *given, const epf_sum *sum, epf_stream stream) {
    epf_step step = *given;
    epf_far_rows rows;
    EPF_TRY(settle_own(&step, &rows, stream));
    return step.network->local->fast_combine_receive(&step, sum, stream);
}

static epf_status describe_sends(const epf_step *step, const epf_receipt *receipt,
                                 epf_stream stream) {
    return step->network->local->describe_sends(step, receipt, stream);
}

static epf_status collect_row_weights(const epf_step *step, const float *row_weights,
                                      epf_stream stream) {
    return step->network->local->collect_row_weights(step, row_weights, stream);
}

static epf_status row_gradients(const epf_step *step, const epf_gradients *gradients,
                                epf_stream stream) {
    return step->network->local->row_gradients(step, gradients, stream);
}

static epf_status identity_gradients(const epf_step *step, const epf_gradients *gradients,
                                     epf_stream stream) {
    return step->network->local->identity_gradients(step, gradients, stream);
}

const epf_exchange_backend epf_network_exchange = {
    .refuse = refuse,
    .fast_dispatch_send = dispatch_send,
    .fast_dispatch_receive = dispatch_receive,
    .fast_combine_send = combine_send,
    .fast_combine_receive = combine_receive,
    .measure = epf_network_measure,
    .bulk_prepare = epf_network_prepare,
    .bulk_dispatch = epf_network_dispatch,
    .bulk_combine = epf_network_combine,
    .describe_sends = describe_sends,
    .collect_row_weights = collect_row_weights,
    .row_gradients = row_gradients,
    .identity_gradients = identity_gradients,
};
