// The NCCL transport: a shipment is one group of sends and receives, on a stream of its own so that
// the caller's work can run beside it.
//
// It relies on what NCCL's user guide says. The calls of one group progress together, so that no
// order of peers can deadlock. A send meets the peer's receive of the same count, and calls between
// two ranks meet in the order in which they were made, within a group and across groups. A group is
// ordered on its stream like a kernel: it reads what earlier work wrote, and later work may
// overwrite what it sent and sees what it received. All of that holds in a graph too.
#include "comm/nccl/watchdog.h"
#include "comm/plugin.h"

#include <stdlib.h>
#include <string.h>

#define NCCL(site, call) check_nccl(site, call, #call)

typedef struct transport {
    const epf_site *site;
    epf_watchdog *watchdog;
    cudaStream_t stream;
    cudaEvent_t ready, done;
    char *greetings;
    bool captured; // ever
} transport;

static epf_status check_nccl(const epf_site *site, ncclResult_t result, const char *what) {
    return result == ncclSuccess ? EPF_OK
                                 : FAIL(site, EPF_ERROR_SYSTEM, "%s failed: %s (%s)", what,
                                        ncclGetErrorString(result), ncclGetLastError(NULL));
}

// ---- Shipments ----

static ncclResult_t post(ncclComm_t communicator, const epf_shipment *shipment,
                         cudaStream_t stream) {
    ncclResult_t result = ncclGroupStart();
    if (result != ncclSuccess)
        return result;
    for (int at = 0; result == ncclSuccess && at < shipment->send_count; at++) {
        const epf_message *out = &shipment->sends[at];
        result =
            ncclSend(out->data, (size_t)out->bytes, ncclUint8, out->peer, communicator, stream);
    }
    for (int at = 0; result == ncclSuccess && at < shipment->receive_count; at++) {
        const epf_message *in = &shipment->receives[at];
        result = ncclRecv(in->data, (size_t)in->bytes, ncclUint8, in->peer, communicator, stream);
    }
    ncclResult_t ended = ncclGroupEnd();
    return result == ncclSuccess ? ended : result;
}

static epf_status post_unless_aborted(transport *self, const epf_shipment *shipment) {
    epf_watchdog *watchdog = self->watchdog;
    epf_status status = EPF_OK;
    pthread_mutex_lock(&watchdog->lock);
    if (!self->captured)
        memset(watchdog->awaited, 0, sizeof watchdog->awaited);
    for (int at = 0; at < shipment->receive_count; at++)
        watchdog->awaited[shipment->receives[at].peer] = true;
    if (watchdog->communicator)
        status = check_nccl(self->site, post(watchdog->communicator, shipment, self->stream),
                            "NCCL's send or receive");
    pthread_mutex_unlock(&watchdog->lock);
    return status;
}

static epf_status start(void *state, const epf_shipment *shipment, epf_stream stream) {
    transport *self = state;
    const epf_site *site = self->site;
    enum cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    TRY(CUDA(site, cudaStreamIsCapturing(stream, &capture)));
    self->captured |= capture != cudaStreamCaptureStatusNone;
    // Behind a shipment that is stuck, NCCL's queues would fill up and block this thread while it
    // holds the lock that the watchdog needs. So there is never one to queue behind.
    if (capture == cudaStreamCaptureStatusNone)
        TRY(CUDA(site, cudaStreamSynchronize(self->stream)));
    TRY(CUDA(site, cudaEventRecord(self->ready, stream)));
    TRY(CUDA(site, cudaStreamWaitEvent(self->stream, self->ready, 0)));
    TRY(CUDA(site, epf_add_mark(self->watchdog->marks, self->stream)));
    epf_status posted = post_unless_aborted(self, shipment);
    TRY(CUDA(site, epf_add_mark(self->watchdog->marks, self->stream)));
    TRY(CUDA(site, cudaEventRecord(self->done, self->stream)));
    return posted;
}

static epf_status finish(void *state, epf_stream stream) {
    transport *self = state;
    return CUDA(self->site, cudaStreamWaitEvent(stream, self->done, 0));
}

// ---- Opening ----

typedef struct card {
    ncclUniqueId id; // rank 0's counts
    bool has_parent;
} card;

static epf_status begin(const epf_site *site, void **state, card *mine) {
    int least = 0, greatest = 0, ranks = site->ranks;
    transport *self = *state = calloc(1, sizeof *self);
    if (!self)
        return FAIL(site, EPF_ERROR_MEMORY, "no memory for the NCCL transport");
    self->site = site;
    mine->has_parent = site->communicator;
    if (site->communicator)
        TRY(NCCL(site, ncclCommCount(site->communicator, &ranks)));
    if (ranks != site->ranks)
        return FAIL(site, EPF_ERROR_ARGUMENT,
                    "communicator has %d ranks; it must have just the group's %d", ranks,
                    site->ranks);
    TRY(CUDA(site, cudaDeviceGetStreamPriorityRange(&least, &greatest)));
    TRY(CUDA(site, cudaStreamCreateWithPriority(&self->stream, cudaStreamNonBlocking, greatest)));
    TRY(CUDA(site, cudaEventCreateWithFlags(&self->ready, cudaEventDisableTiming)));
    TRY(CUDA(site, cudaEventCreateWithFlags(&self->done, cudaEventDisableTiming)));
    TRY(CUDA(site, cudaMalloc((void **)&self->greetings, (size_t)site->ranks + sizeof(uint64_t))));
    return site->rank == 0 && !site->communicator ? NCCL(site, ncclGetUniqueId(&mine->id)) : EPF_OK;
}

// The group aborts its communicator after a time-out, so it never uses the caller's own.
static epf_status create_communicator(const epf_site *site, const card *cards,
                                      ncclComm_t *communicator) {
    for (int rank = 1; rank < site->ranks; rank++)
        if (cards[rank].has_parent != cards[0].has_parent)
            return FAIL(site, EPF_ERROR_MISMATCH,
                        "communicator is set on only one of ranks 0 and %d", rank);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 1;
    if (!site->communicator)
        return NCCL(site, ncclCommInitRankConfig(communicator, site->ranks, cards[0].id, site->rank,
                                                 &config));
    // A parent that does not block gives the new communicator only later.
    ncclResult_t result = ncclCommSplit(site->communicator, 0, site->rank, communicator, &config);
    for (int64_t began = 0; result == ncclInProgress && !site->pause(site, &began);)
        (void)ncclCommGetAsyncError(site->communicator, &result);
    return check_nccl(site, result, "ncclCommSplit");
}

// NCCL connects two ranks at their first message, and blocks the host until both have come. Here
// they have; in a step, the watchdog could not end that wait. This also loads the kernels.
static epf_status greet_peers(transport *self) {
    const epf_site *site = self->site;
    epf_message *messages = calloc(2 * (size_t)site->ranks, sizeof *messages);
    if (!messages)
        return FAIL(site, EPF_ERROR_MEMORY, "no memory for the NCCL transport");
    epf_shipment greeting = {.sends = messages, .receives = messages + site->ranks};
    for (int peer = 0; peer < site->ranks; peer++) {
        if (site->nodes[peer] == site->nodes[site->rank])
            continue;
        messages[greeting.send_count++] =
            (epf_message){.peer = peer, .data = self->greetings + site->ranks, .bytes = 1};
        messages[site->ranks + greeting.receive_count++] =
            (epf_message){.peer = peer, .data = self->greetings + peer, .bytes = 1};
    }
    // Without marks, since the steps' deadline may be far too short for this.
    epf_status status = post_unless_aborted(self, &greeting);
    free(messages);
    TRY(status);
    TRY(CUDA(site, cudaStreamSynchronize(self->stream)));
    TRY(CUDA(site, epf_add_mark((uint64_t *)self->greetings, self->stream)));
    return CUDA(site, cudaStreamSynchronize(self->stream));
}

static epf_status open_transport(const epf_site *site, void **state) {
    card mine;
    const void *cards = NULL;
    ncclComm_t communicator = NULL;
    memset(&mine, 0, sizeof mine);
    epf_status begun = begin(site, state, &mine);
    TRY(site->gather(site, begun, &mine, sizeof mine, &cards));
    TRY(begun);
    transport *self = *state;
    epf_status status = create_communicator(site, cards, &communicator);
    if (status == EPF_OK)
        self->watchdog = epf_watchdog_start(site, communicator);
    if (status == EPF_OK && !self->watchdog)
        status = FAIL(site, EPF_ERROR_SYSTEM, "NCCL's watchdog could not be started");
    TRY(site->gather(site, status, NULL, 0, NULL));
    TRY(status);
    return greet_peers(self);
}

// The device has been drained, so no kernel of NCCL's is left.
static bool close_transport(void *state) {
    transport *self = state;
    if (self->watchdog)
        epf_watchdog_stop(self->watchdog);
    if (self->ready)
        (void)cudaEventDestroy(self->ready);
    if (self->done)
        (void)cudaEventDestroy(self->done);
    if (self->stream)
        (void)cudaStreamDestroy(self->stream);
    (void)cudaFree(self->greetings);
    (void)cudaGetLastError();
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
