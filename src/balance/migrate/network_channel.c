// The weight channel over a network transport, of which it opens an instance of its own. All ranks
// cut a transfer alike into batches, in which none sends or receives more chunks than it has
// buffers. Each batch is one group of sends and receives.
//
// It does not overlap steps: NCCL's kernels wait for their peers, and two communicators at work
// together can deadlock; and MPI need not allow a second thread.
#include "balance/migrate/channel.h"
#include "comm/loader.h"

#include <stdlib.h>
#include <string.h>

#define BUFFERS 4 // each way

typedef struct network_channel {
    epf_weight_channel channel;
    epf_transport_ctx ctx;
    epf_rebalancer *owner;
    const epf_transport_ops *ops;
    void *state;
    epf_segment *buffers;
    // Two-sided transports use this, and the owner's deadline and abort, on the host only.
    epf_async_error async_error;
    int32_t nodes[EPF_MAX_RANKS];
} network_channel;

static epf_async_cause pause_between_polls(const epf_transport_ctx *ctx, int64_t *began) {
    const network_channel *self =
        (const void *)((const char *)ctx - offsetof(network_channel, ctx));
    int64_t now = epf_now_ns();
    *began = *began ? *began : now;
    return epf_is_aborted(self->owner) ? EPF_ASYNC_ABORTED : epf_transport_pause(ctx, now - *began);
}

typedef struct chunk_batch {
    epf_message sends[BUFFERS], receives[BUFFERS];
    epf_send_batch send_batch;
    // What this rank unpacks, and from where. Its chunks for itself stay in their outgoing buffers.
    epf_chunk incoming[BUFFERS];
    const char *incoming_data[BUFFERS];
    uint8_t sent[EPF_MAX_RANKS], received[EPF_MAX_RANKS];
} chunk_batch;

static char *buffer_of(const network_channel *self, int buffer) {
    return self->buffers->base + (size_t)buffer * self->channel.chunk_bytes;
}

static epf_status pack_batch(const network_channel *self, const epf_transfer *transfer,
                             epf_chunk *chunk, chunk_batch *work) {
    int rank = self->ctx.rank;
    for (; chunk->bytes; epf_next_chunk(transfer, chunk)) {
        int sender = chunk->move->from_rank, receiver = chunk->move->to_rank;
        if (work->sent[sender] == BUFFERS || work->received[receiver] == BUFFERS)
            break;
        int out = work->sent[sender]++, in = work->received[receiver]++;
        epf_message message = {.peer = sender == rank ? receiver : sender,
                               .data = buffer_of(self, sender == rank ? out : BUFFERS + in),
                               .bytes = (int64_t)chunk->bytes};
        if (sender == rank)
            EPF_TRY(epf_pack_chunk(transfer, chunk, message.data));
        if (receiver == rank) {
            work->incoming[in] = *chunk;
            work->incoming_data[in] = message.data;
        }
        if (sender == rank && receiver != rank)
            work->sends[work->send_batch.send_count++] = message;
        if (receiver == rank && sender != rank)
            work->receives[work->send_batch.receive_count++] = message;
    }
    return EPF_OK;
}

static epf_status check_async_error(const network_channel *self) {
    epf_async_cause cause = __atomic_load_n(&self->async_error.cause, __ATOMIC_ACQUIRE);
    if (cause == EPF_ASYNC_NONE)
        return EPF_OK;
    if (cause == EPF_ASYNC_ABORTED)
        return EPF_FAIL(EPF_ERROR_SYSTEM,
                        "a transfer of weights over the network was aborted or "
                        "failed, which closes the channel; make a new rebalancer");
    bool silent[EPF_MAX_RANKS];
    for (int rank = 0; rank < self->ctx.ranks; rank++)
        silent[rank] = self->async_error.silent[rank];
    return EPF_FAIL(EPF_ERROR_TIMEOUT,
                    "%s stayed silent while weights were on the network; make a new rebalancer",
                    epf_list_ranks(silent, self->ctx.ranks).text);
}

static epf_status send_and_receive(const network_channel *self, chunk_batch *work) {
    const epf_device *device = &self->owner->device;
    if (work->send_batch.send_count + work->send_batch.receive_count == 0)
        return EPF_OK;
    work->send_batch.sends = work->sends;
    work->send_batch.receives = work->receives;
    EPF_TRY(self->ops->start(self->state, &work->send_batch, device->stream));
    EPF_TRY(self->ops->finish(self->state, device->stream));
    EPF_TRY(epf_device_wait(device, device->stream, "moving weights"));
    return check_async_error(self);
}

static epf_status run_batches(const network_channel *self, const epf_transfer *transfer) {
    EPF_TRY(check_async_error(self));
    for (epf_chunk chunk = epf_first_chunk(transfer); chunk.bytes;) {
        chunk_batch work = {0};
        EPF_TRY(pack_batch(self, transfer, &chunk, &work));
        EPF_TRY(send_and_receive(self, &work));
        for (int at = 0; at < work.received[self->ctx.rank]; at++)
            EPF_TRY(epf_unpack_chunk(transfer, &work.incoming[at], work.incoming_data[at]));
    }
    return EPF_OK;
}

// After any failure this rank's messages would match the wrong ones, so the error stays set.
static epf_status run(epf_weight_channel *channel, const epf_transfer *transfer) {
    network_channel *self = (network_channel *)channel;
    epf_status status = run_batches(self, transfer);
    if (status != EPF_OK && status != EPF_ERROR_TIMEOUT)
        __atomic_store_n(&self->async_error.cause, EPF_ASYNC_ABORTED, __ATOMIC_RELEASE);
    return status;
}

static void destroy(epf_weight_channel *channel) {
    network_channel *self = (network_channel *)channel;
    if (!self->state || self->ops->close(self->state))
        epf_segment_release(self->buffers);
    free(self);
}

// Each rank counts as a node, so that the transport connects all pairs.
static epf_status begin(network_channel *self, epf_rebalancer *owner, epf_transport transport) {
    size_t bytes =
        (size_t)epf_round_up((int64_t)owner->config.channel_bytes, INT64_C(256) * 2 * BUFFERS);
    self->channel = (epf_weight_channel){bytes / 2 / BUFFERS, false, run, destroy};
    self->owner = owner;
    for (int rank = 0; rank < owner->layout.ranks; rank++)
        self->nodes[rank] = rank;
    self->ctx = (epf_transport_ctx){.rank = owner->rank,
                                    .ranks = owner->layout.ranks,
                                    .device = owner->device.index,
                                    .nodes = self->nodes,
                                    .communicator = owner->config.communicator,
                                    .memory_bytes = (int64_t)bytes,
                                    .timeout_ns = &owner->timeout_ns,
                                    .aborted = &owner->aborted,
                                    .async_error = &self->async_error,
                                    .set_message = epf_set_message,
                                    .gather = epf_transport_gather,
                                    .pause = pause_between_polls};
    EPF_TRY(epf_find_transport(transport, &self->ops));
    EPF_TRY(epf_segment_create(epf_memory_kind_of(&owner->device), bytes, &self->buffers));
    return epf_segment_enable_access(self->buffers);
}

epf_status epf_network_channel_create(epf_bootstrap_session *session, epf_rebalancer *owner,
                                      epf_transport transport, epf_weight_channel **channel) {
    network_channel *self = calloc(1, sizeof *self);
    *channel = (epf_weight_channel *)self;
    if (!self)
        return epf_agree(session, epf_system_failure("allocating a channel"));
    epf_status begun = begin(self, owner, transport);
    EPF_TRY(epf_agree(session, begun));
    EPF_TRY(begun);
    self->ctx.session = session;
    epf_status status = self->ops->open(&self->ctx, &self->state);
    self->ctx.session = NULL;
    return epf_agree(session, status);
}
