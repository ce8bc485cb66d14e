// The NCCL transport: a send batch is one group of sends and receives, on a stream of its own so
// that the caller's work can run beside it.
//
// It relies on what NCCL's user guide says. The calls of one group progress together, so that no
// order of peers can deadlock. A send matches the peer's receive of the same count, and calls
// between two ranks match in the order in which they were made, within a group and across groups. A
// group is ordered on its stream like a kernel: it reads what earlier work wrote, and later work
// may overwrite what it sent and sees what it received. All of that holds in a graph too.
//
// The communicator is non-blocking, which the guide requires for a safe abort. Creating it, and
// ending a group, then leave their work to a thread of NCCL's. Until ncclCommGetAsyncError stops
// giving ncclInProgress, the kernel may not be on the stream, and only an abort is allowed. The
// environment's NCCL_COMM_BLOCKING overrides the choice, so both modes must work.
#include "comm/nccl/setup.h"
#include "comm/nccl/watchdog.h"
#include "comm/system.h"

#include <stdlib.h>
#include <string.h>

#define NCCL(ctx, call) check_nccl(ctx, call, #call)
// A launch waits for no peer, so a step's deadline could only make it flaky.
#define LEAST_LAUNCH_NS (30 * EPF_NS_PER_SECOND)
#define NAP_NS 100000

typedef struct transport {
    const epf_transport_ctx *ctx;
    epf_watchdog *watchdog;
    epf_stream stream;
    epf_event ready, done;
    char *warmup_bytes;
    uint64_t batches;  // started outside of graphs
    bool non_blocking; // NCCL has shown itself to be
    bool launching;    // NCCL's thread may yet use the stream
} transport;

static epf_status check_nccl(const epf_transport_ctx *ctx, ncclResult_t result, const char *what) {
    return result == ncclSuccess ? EPF_OK
                                 : FAIL(ctx, EPF_ERROR_SYSTEM, "%s failed: %s (%s)", what,
                                        ncclGetErrorString(result), ncclGetLastError(NULL));
}

static bool is_accepted(ncclResult_t result) {
    return result == ncclSuccess || result == ncclInProgress;
}

// ncclInProgress while NCCL's thread is at work. The lock is free between polls, for the watchdog.
static ncclResult_t poll_state(transport *self) {
    epf_watchdog *watchdog = self->watchdog;
    ncclResult_t state = ncclSuccess, result = ncclSuccess;
    pthread_mutex_lock(&watchdog->lock);
    if (!watchdog->gave_up) {
        result = ncclCommGetAsyncError(watchdog->communicator, &state);
        self->launching = state == ncclInProgress;
    }
    pthread_mutex_unlock(&watchdog->lock);
    return result == ncclSuccess ? state : result;
}

static void give_up(const transport *self, epf_async_cause cause) {
    pthread_mutex_lock(&self->watchdog->lock);
    epf_watchdog_give_up(self->watchdog, cause);
    pthread_mutex_unlock(&self->watchdog->lock);
}

// ---- Send batches ----

static ncclResult_t post(ncclComm_t communicator, const epf_send_batch *batch, epf_stream stream) {
    ncclResult_t result = ncclGroupStart();
    if (result != ncclSuccess)
        return result;
    for (int at = 0; is_accepted(result) && at < batch->send_count; at++) {
        const epf_message *out = &batch->sends[at];
        result =
            ncclSend(out->data, (size_t)out->bytes, ncclUint8, out->peer, communicator, stream);
    }
    for (int at = 0; is_accepted(result) && at < batch->receive_count; at++) {
        const epf_message *in = &batch->receives[at];
        result = ncclRecv(in->data, (size_t)in->bytes, ncclUint8, in->peer, communicator, stream);
    }
    ncclResult_t ended = ncclGroupEnd();
    return is_accepted(result) ? ended : result;
}

static ncclResult_t post_unless_aborted(transport *self, const epf_send_batch *batch) {
    epf_watchdog *watchdog = self->watchdog;
    pthread_mutex_lock(&watchdog->lock);
    ncclResult_t result =
        watchdog->gave_up ? ncclSuccess : post(watchdog->communicator, batch, self->stream);
    pthread_mutex_unlock(&watchdog->lock);
    self->launching |= result == ncclInProgress;
    self->non_blocking |= result == ncclInProgress;
    return result;
}

// Tells the watchdog whom the batch awaits. Behind one that is stuck, NCCL's queues fill up, and a
// blocking call would then hold the lock that the watchdog needs. So in that mode none is queued.
static epf_status enter_batch(transport *self, const epf_send_batch *batch, bool capturing) {
    epf_watchdog *watchdog = self->watchdog;
    uint64_t ended = __atomic_load_n(watchdog->progress, __ATOMIC_RELAXED) / 2;
    if (!capturing && (!self->non_blocking || self->batches >= ended + EPF_QUEUED_BATCHES))
        TRY(GPU(self->ctx, epf_gpu_synchronize(self->stream)));
    pthread_mutex_lock(&watchdog->lock);
    watchdog->captured |= capturing;
    bool *awaited = watchdog->awaited[self->batches % EPF_QUEUED_BATCHES];
    memset(awaited, 0, (size_t)self->ctx->ranks);
    for (int at = 0; at < batch->receive_count; at++)
        awaited[batch->receives[at].peer] = true;
    pthread_mutex_unlock(&watchdog->lock);
    self->batches += !capturing;
    return EPF_OK;
}

// Returns once the batch's kernel is on the stream, or the communicator has been given up. If the
// launch is held up by a batch that is stuck, the watchdog ends both.
static epf_status launch(transport *self, const epf_send_batch *batch) {
    const epf_transport_ctx *ctx = self->ctx;
    ncclResult_t result = post_unless_aborted(self, batch);
    for (int64_t began = 0, start = epf_now_ns(); result == ncclInProgress;
         result = poll_state(self)) {
        epf_async_cause cause = ctx->pause(ctx, &began);
        if (cause && epf_now_ns() - start >= LEAST_LAUNCH_NS)
            give_up(self, cause);
        else if (cause)
            epf_sleep_ns(NAP_NS);
    }
    if (result == ncclSuccess)
        return EPF_OK;
    // A lost connection is the same fault whether the watchdog sees it first, or this thread.
    bool lost = result == ncclRemoteError || result == ncclSystemError;
    give_up(self, lost ? EPF_ASYNC_TIMEOUT : EPF_ASYNC_ABORTED);
    return lost ? EPF_OK : check_nccl(ctx, result, "NCCL's send or receive");
}

static epf_status start(void *state, const epf_send_batch *batch, epf_stream stream) {
    transport *self = state;
    const epf_transport_ctx *ctx = self->ctx;
    bool capturing = false;
    TRY(GPU(ctx, epf_gpu_is_capturing(stream, &capturing)));
    TRY(enter_batch(self, batch, capturing));
    TRY(GPU(ctx, epf_gpu_record_event(self->ready, stream)));
    TRY(GPU(ctx, epf_gpu_wait_event(self->ready, self->stream)));
    TRY(GPU(ctx, epf_add_progress(self->watchdog->progress, self->stream)));
    epf_status launched = launch(self, batch);
    TRY(GPU(ctx, epf_add_progress(self->watchdog->progress, self->stream)));
    TRY(GPU(ctx, epf_gpu_record_event(self->done, self->stream)));
    return launched;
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
    self->watchdog = epf_watchdog_start(ctx);
    if (!self->watchdog)
        return FAIL(ctx, EPF_ERROR_SYSTEM, "NCCL's watchdog could not be started");
    return ctx->rank == 0 ? NCCL(ctx, ncclGetUniqueId(&mine->id)) : EPF_OK;
}

// Waits for NCCL's thread, and then for the stream.
static epf_status await_setup(transport *self, ncclResult_t result, const char *what) {
    const epf_transport_ctx *ctx = self->ctx;
    for (int64_t began = 0;
         result == ncclInProgress || (result == ncclSuccess && epf_gpu_is_busy(self->stream));
         result = poll_state(self)) {
        epf_async_cause cause = ctx->pause(ctx, &began);
        if (cause)
            return check_setup(ctx, result, cause, what);
    }
    return check_setup(ctx, result, EPF_ASYNC_NONE, what);
}

// It is never split from the caller's. A split takes its mode from the parent, so it may have no
// deadline; only aborting the parent cancels it; and if the parent has `splitShare`, which NCCL
// does not tell, aborting ours would end the caller's too.
static epf_status create_communicator(transport *self, const peer_info *infos) {
    const epf_transport_ctx *ctx = self->ctx;
    for (int rank = 1; rank < ctx->ranks; rank++)
        if (infos[rank].has_parent != infos[0].has_parent)
            return FAIL(ctx, EPF_ERROR_MISMATCH,
                        "communicator is set on only one of ranks 0 and %d", rank);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    pthread_mutex_lock(&self->watchdog->lock);
    ncclResult_t result = ncclCommInitRankConfig(&self->watchdog->communicator, ctx->ranks,
                                                 infos[0].id, ctx->rank, &config);
    pthread_mutex_unlock(&self->watchdog->lock);
    return await_setup(self, result, "create its communicator");
}

// NCCL connects two ranks at their first message, and needs both to have come. Here they have, and
// the steps' deadline, which may be far too short, does not apply. This also loads the kernels.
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
    ncclResult_t result = post_unless_aborted(self, &warmup);
    free(messages);
    TRY(await_setup(self, result, "connect the ranks"));
    TRY(GPU(ctx, epf_add_progress((uint64_t *)self->warmup_bytes, self->stream)));
    return GPU(ctx, epf_gpu_synchronize(self->stream));
}

// A rank that fails aborts first, since its peers may be waiting for it inside NCCL.
static epf_status agree_or_abort(transport *self, epf_status status) {
    if (status != EPF_OK)
        give_up(self, EPF_ASYNC_NONE);
    epf_status agreed = self->ctx->gather(self->ctx, status, NULL, 0, NULL);
    if (agreed != EPF_OK)
        give_up(self, EPF_ASYNC_NONE);
    return agreed != EPF_OK ? agreed : status;
}

static epf_status open_transport(const epf_transport_ctx *ctx, void **state) {
    peer_info mine;
    const void *infos = NULL;
    memset(&mine, 0, sizeof mine);
    epf_status begun = begin(ctx, state, &mine);
    TRY(ctx->gather(ctx, begun, &mine, sizeof mine, &infos));
    TRY(begun);
    transport *self = *state;
    TRY(agree_or_abort(self, create_communicator(self, infos)));
    return agree_or_abort(self, connect_peers(self));
}

// The device has been drained, so no kernel of NCCL's is left, unless one has yet to be launched.
static bool close_transport(void *state) {
    transport *self = state;
    bool ended = !self->watchdog || epf_watchdog_stop(self->watchdog);
    if (!ended && self->launching) {
        free(self);
        return false;
    }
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
