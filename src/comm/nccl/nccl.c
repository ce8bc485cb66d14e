// The NCCL transport: a send batch is one group of sends and receives, on a stream of its own so
// that the caller's work can run beside it.
//
// It relies on what NCCL's user guide says. The calls of one group progress together, so that no
// order of peers can deadlock. A send matches the peer's receive of the same count, and calls
// between two ranks match in the order in which they were made, within a group and across groups. A
// group is ordered on its stream like a kernel: it reads what earlier work wrote, and later work
// may overwrite what it sent and sees what it received. All of that holds in a graph too.
#include "comm/nccl/watchdog.h"

#include <stdlib.h>
#include <string.h>

#define NCCL(ctx, call) check_nccl(ctx, call, #call)

typedef struct transport {
    const epf_transport_ctx *ctx;
    epf_watchdog *watchdog;
    epf_stream stream;
    epf_event ready, done;
    char *warmup_bytes;
    bool captured; // ever
} transport;

static epf_status check_nccl(const epf_transport_ctx *ctx, ncclResult_t result, const char *what) {
    return result == ncclSuccess ? EPF_OK
                                 : FAIL(ctx, EPF_ERROR_SYSTEM, "%s failed: %s (%s)", what,
                                        ncclGetErrorString(result), ncclGetLastError(NULL));
}

// ---- Send batches ----

static ncclResult_t post(ncclComm_t communicator, const epf_send_batch *batch, epf_stream stream) {
    ncclResult_t result = ncclGroupStart();
    if (result != ncclSuccess)
        return result;
    for (int at = 0; result == ncclSuccess && at < batch->send_count; at++) {
        const epf_message *out = &batch->sends[at];
        result =
            ncclSend(out->data, (size_t)out->bytes, ncclUint8, out->peer, communicator, stream);
    }
    for (int at = 0; result == ncclSuccess && at < batch->receive_count; at++) {
        const epf_message *in = &batch->receives[at];
        result = ncclRecv(in->data, (size_t)in->bytes, ncclUint8, in->peer, communicator, stream);
    }
    ncclResult_t ended = ncclGroupEnd();
    return result == ncclSuccess ? ended : result;
}

static epf_status post_unless_aborted(transport *self, const epf_send_batch *batch) {
    epf_watchdog *watchdog = self->watchdog;
    epf_status status = EPF_OK;
    pthread_mutex_lock(&watchdog->lock);
    if (!self->captured)
        memset(watchdog->awaited, 0, sizeof watchdog->awaited);
    for (int at = 0; at < batch->receive_count; at++)
        watchdog->awaited[batch->receives[at].peer] = true;
    if (watchdog->communicator)
        status = check_nccl(self->ctx, post(watchdog->communicator, batch, self->stream),
                            "NCCL's send or receive");
    pthread_mutex_unlock(&watchdog->lock);
    return status;
}

static epf_status start(void *state, const epf_send_batch *batch, epf_stream stream) {
    transport *self = state;
    const epf_transport_ctx *ctx = self->ctx;
    bool capturing = false;
    TRY(GPU(ctx, epf_gpu_is_capturing(stream, &capturing)));
    self->captured |= capturing;
    // Behind a batch that is stuck, NCCL's queues would fill up and block this thread while it
    // holds the lock that the watchdog needs. So there is never one to queue behind.
    if (!capturing)
        TRY(GPU(ctx, epf_gpu_synchronize(self->stream)));
    TRY(GPU(ctx, epf_gpu_record_event(self->ready, stream)));
    TRY(GPU(ctx, epf_gpu_wait_event(self->ready, self->stream)));
    TRY(GPU(ctx, epf_add_progress(self->watchdog->progress, self->stream)));
    epf_status posted = post_unless_aborted(self, batch);
    TRY(GPU(ctx, epf_add_progress(self->watchdog->progress, self->stream)));
    TRY(GPU(ctx, epf_gpu_record_event(self->done, self->stream)));
    return posted;
}

static epf_status finish(void *state, epf_stream stream) {
    transport *self = state;
    return GPU(self->ctx, epf_gpu_wait_event(self->done, stream));
}

// ---- Opening ----

typedef struct peer_info {
    ncclUniqueId id; // rank 0's counts
    bool has_parent;
} peer_info;

static epf_status begin(const epf_transport_ctx *ctx, void **state, peer_info *mine) {
    int ranks = ctx->ranks;
    transport *self = *state = calloc(1, sizeof *self);
    if (!self)
        return FAIL(ctx, EPF_ERROR_MEMORY, "no memory for the NCCL transport");
    self->ctx = ctx;
    mine->has_parent = ctx->communicator;
    if (ctx->communicator)
        TRY(NCCL(ctx, ncclCommCount(ctx->communicator, &ranks)));
    if (ranks != ctx->ranks)
        return FAIL(ctx, EPF_ERROR_ARGUMENT,
                    "communicator has %d ranks; it must have just the group's %d", ranks,
                    ctx->ranks);
    TRY(GPU(ctx, epf_gpu_create_stream(true, &self->stream)));
    TRY(GPU(ctx, epf_gpu_create_event(&self->ready)));
    TRY(GPU(ctx, epf_gpu_create_event(&self->done)));
    TRY(GPU(ctx, epf_gpu_allocate(EPF_MEMORY_DEVICE, (size_t)ctx->ranks + sizeof(uint64_t),
                                  (void **)&self->warmup_bytes)));
    return ctx->rank == 0 && !ctx->communicator ? NCCL(ctx, ncclGetUniqueId(&mine->id)) : EPF_OK;
}

// The group aborts its communicator after a time-out, so it never uses the caller's own.
static epf_status create_communicator(const epf_transport_ctx *ctx, const peer_info *infos,
                                      ncclComm_t *communicator) {
    for (int rank = 1; rank < ctx->ranks; rank++)
        if (infos[rank].has_parent != infos[0].has_parent)
            return FAIL(ctx, EPF_ERROR_MISMATCH,
                        "communicator is set on only one of ranks 0 and %d", rank);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 1;
    if (!ctx->communicator)
        return NCCL(
            ctx, ncclCommInitRankConfig(communicator, ctx->ranks, infos[0].id, ctx->rank, &config));
    // A parent that does not block gives the new communicator only later.
    ncclResult_t result = ncclCommSplit(ctx->communicator, 0, ctx->rank, communicator, &config);
    for (int64_t began = 0; result == ncclInProgress && !ctx->pause(ctx, &began);)
        (void)ncclCommGetAsyncError(ctx->communicator, &result);
    return check_nccl(ctx, result, "ncclCommSplit");
}

// NCCL connects two ranks at their first message, and blocks the host until both have come. Here
// they have; in a step, the watchdog could not end that wait. This also loads the kernels.
static epf_status connect_peers(transport *self) {
    const epf_transport_ctx *ctx = self->ctx;
    epf_message *messages = calloc(2 * (size_t)ctx->ranks, sizeof *messages);
    if (!messages)
        return FAIL(ctx, EPF_ERROR_MEMORY, "no memory for the NCCL transport");
    epf_send_batch warmup = {.sends = messages, .receives = messages + ctx->ranks};
    for (int peer = 0; peer < ctx->ranks; peer++) {
        if (ctx->nodes[peer] == ctx->nodes[ctx->rank])
            continue;
        messages[warmup.send_count++] =
            (epf_message){.peer = peer, .data = self->warmup_bytes + ctx->ranks, .bytes = 1};
        messages[ctx->ranks + warmup.receive_count++] =
            (epf_message){.peer = peer, .data = self->warmup_bytes + peer, .bytes = 1};
    }
    // Hidden from the watchdog, since the steps' deadline may be far too short for this.
    epf_status status = post_unless_aborted(self, &warmup);
    free(messages);
    TRY(status);
    TRY(GPU(ctx, epf_gpu_synchronize(self->stream)));
    TRY(GPU(ctx, epf_add_progress((uint64_t *)self->warmup_bytes, self->stream)));
    return GPU(ctx, epf_gpu_synchronize(self->stream));
}

static epf_status open_transport(const epf_transport_ctx *ctx, void **state) {
    peer_info mine;
    const void *infos = NULL;
    ncclComm_t communicator = NULL;
    memset(&mine, 0, sizeof mine);
    epf_status begun = begin(ctx, state, &mine);
    TRY(ctx->gather(ctx, begun, &mine, sizeof mine, &infos));
    TRY(begun);
    transport *self = *state;
    epf_status status = create_communicator(ctx, infos, &communicator);
    if (status == EPF_OK)
        self->watchdog = epf_watchdog_start(ctx, communicator);
    if (status == EPF_OK && !self->watchdog)
        status = FAIL(ctx, EPF_ERROR_SYSTEM, "NCCL's watchdog could not be started");
    TRY(ctx->gather(ctx, status, NULL, 0, NULL));
    TRY(status);
    return connect_peers(self);
}

// The device has been drained, so no kernel of NCCL's is left.
static bool close_transport(void *state) {
    transport *self = state;
    if (self->watchdog)
        epf_watchdog_stop(self->watchdog);
    epf_gpu_destroy_event(self->ready);
    epf_gpu_destroy_event(self->done);
    epf_gpu_destroy_stream(self->stream);
    epf_gpu_free(EPF_MEMORY_DEVICE, self->warmup_bytes);
    free(self);
    return true;
}

EPF_API const epf_transport_ops epf_transport_plugin = {
    .version = EPF_VERSION_TEXT,
    .open = open_transport,
    .close = close_transport,
    .start = start,
    .finish = finish,
};
