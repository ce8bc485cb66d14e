// The nccl_gin transport's host side: a communicator of its own, the segment as a window, and a
// device communicator. NCCL's device headers are C++.
//
// The communicator is non-blocking, so that each collective step of its making has a deadline. It
// is never split from the caller's, and launches no kernel of NCCL's.
#include "comm/nccl/setup.h"
#include "comm/nccl_gin/state.h"
#include "comm/system.h"

#include <nccl_device/gin/proxy/gin_proxy_device_host_common.h>
#include <stdio.h>
#include <stdlib.h>

// With an older NCCL the plug-in must still load, to say so.
#pragma weak ncclCommQueryProperties
#pragma weak ncclCommWindowRegister
#pragma weak ncclCommWindowDeregister
#pragma weak ncclDevCommCreate
#pragma weak ncclDevCommDestroy

constexpr int64_t CLOSING_NS = EPF_NS_PER_SECOND;
constexpr int64_t NAP_NS = 50000;
constexpr int64_t USUAL_QUEUE_LENGTH = 128; // GDAKI's default

// NCCL's thread writes to it until a call has ended, or the communicator has been aborted.
struct transport {
    const epf_transport_ctx *ctx;
    ncclComm_t communicator;
    gin_state state;
    bool has_device_comm;
    bool call_is_open;    // a wait for NCCL's thread was given up, and no abort has joined it
    ncclComm_t abandoned; // for the thread that aborts it
    int device;
    void *net; // once the state is on the device
    epf_stream stream;
    gin_drain *drain;
    uint32_t signals; // that each peer is due on each context: one for every reset begun
};

static const char *why_unusable(void) {
    static __thread char reason[200];
    int version = 0;
    if (ncclGetVersion(&version) == ncclSuccess && version >= NCCL_VERSION_CODE)
        return NULL;
    snprintf(
        reason, sizeof reason,
        "this process has NCCL %d.%d.%d, and it needs %d.%d.%d or later (pip install --upgrade "
        "nvidia-nccl-cu%d)",
        version / 10000, version / 100 % 100, version % 100, NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH,
        __CUDACC_VER_MAJOR__);
    return reason;
}

// Waits for a call to end.
static epf_status await_call(transport *self, ncclResult_t result, const char *what) {
    const epf_transport_ctx *ctx = self->ctx;
    epf_async_cause cause = EPF_ASYNC_NONE;
    for (int64_t began = 0; !cause && (result == ncclSuccess || result == ncclInProgress);) {
        ncclResult_t asked = ncclCommGetAsyncError(self->communicator, &result);
        result = asked == ncclSuccess ? result : asked;
        if (result != ncclInProgress)
            break;
        cause = ctx->pause(ctx, &began);
    }
    self->call_is_open = cause != EPF_ASYNC_NONE;
    return check_setup(ctx, result, cause, what);
}

static void *run_abort(void *state) {
    const transport *self = (const transport *)state;
    int previous = 0;
    (void)epf_gpu_enter(self->device, &previous);
    (void)epf_gpu_relax_capture_mode();
    (void)ncclCommAbort(self->abandoned);
    return NULL;
}

// An abort joins NCCL's thread, which on InfiniBand waits for its peers without reading the abort
// flag (ncclGinIbConnect, ncclGinIbAllGather). Returns whether the abort has ended.
static bool abort_on_thread(transport *self) {
    self->abandoned = self->communicator;
    self->device = self->ctx->device;
    pthread_t thread;
    if (pthread_create(&thread, NULL, run_abort, self) != 0)
        return false;
    for (int64_t end = epf_now_ns() + CLOSING_NS; epf_now_ns() < end; epf_sleep_ns(NAP_NS))
        if (pthread_tryjoin_np(thread, NULL) == 0)
            return true;
    pthread_detach(thread);
    return false;
}

static void abort_communicator(transport *self) {
    if (self->communicator && self->call_is_open)
        self->call_is_open = !abort_on_thread(self);
    else if (self->communicator)
        (void)ncclCommAbort(self->communicator);
    self->communicator = NULL;
}

// A rank that fails aborts first, since its peers may be waiting for it inside NCCL.
static epf_status agree_or_abort(transport *self, epf_status status) {
    if (status != EPF_OK)
        abort_communicator(self);
    epf_status agreed = self->ctx->gather(self->ctx, status, NULL, 0, NULL);
    return agreed != EPF_OK ? agreed : status;
}

// ---- Opening ----

static epf_status begin(transport *self, ncclUniqueId *id) {
    const epf_transport_ctx *ctx = self->ctx;
    for (int rank = 0; rank < ctx->ranks; rank++)
        self->state.peers += ctx->nodes[rank] != ctx->nodes[ctx->rank];
    TRY(GPU(ctx, epf_gpu_create_stream(false, &self->stream)));
    TRY(GPU(ctx, epf_gpu_allocate(EPF_MEMORY_MAPPED, sizeof *self->drain, (void **)&self->drain)));
    ncclResult_t result = ctx->rank == 0 ? ncclGetUniqueId(id) : ncclSuccess;
    return result == ncclSuccess ? EPF_OK : await_call(self, result, "make a unique id");
}

static epf_status create_communicator(transport *self, const ncclUniqueId *id) {
    const epf_transport_ctx *ctx = self->ctx;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    return await_call(
        self, ncclCommInitRankConfig(&self->communicator, ctx->ranks, *id, ctx->rank, &config),
        "create a communicator");
}

static epf_status require_gin(transport *self) {
    ncclCommProperties_t properties = NCCL_COMM_PROPERTIES_INITIALIZER;
    TRY(await_call(self, ncclCommQueryProperties(self->communicator, &properties),
                   "describe its communicator"));
    if (properties.deviceApiSupport && properties.ginType != NCCL_GIN_TYPE_NONE)
        return EPF_OK;
    return FAIL(self->ctx, EPF_ERROR_UNAVAILABLE, "NCCL offers %s; NCCL_DEBUG=INFO tells why",
                properties.railedGinType != NCCL_GIN_TYPE_NONE
                    ? "GIN only within each rail of this network, and not between all ranks"
                    : "no GIN between these ranks, for which it needs GPUDirect RDMA");
}

static epf_status open_transport(const epf_transport_ctx *ctx, void **state) {
    transport *self = (transport *)calloc(1, sizeof *self);
    *state = self;
    if (!self)
        return ctx->gather(ctx, FAIL(ctx, EPF_ERROR_MEMORY, "no memory for the nccl_gin transport"),
                           NULL, 0, NULL);
    self->ctx = ctx;
    ncclUniqueId id = {};
    const void *ids = NULL;
    epf_status begun = begin(self, &id);
    TRY(ctx->gather(ctx, begun, &id, sizeof id, &ids));
    TRY(agree_or_abort(self, create_communicator(self, (const ncclUniqueId *)ids)));
    return require_gin(self);
}

// ---- Draining ----

// The host keeps the deadline, and `is_late` may sleep.
template <typename LATE>
static epf_status run_drain(transport *self, uint32_t signals, LATE is_late) {
    *self->drain = {};
    TRY(gin_launch_drain(self->net, signals, self->drain, self->stream));
    while (epf_gpu_is_busy(self->stream) && !is_late()) {
    }
    __atomic_store_n(&self->drain->stop, 1, __ATOMIC_RELAXED);
    return epf_gpu_synchronize(self->stream);
}

// Once it has returned on all ranks, no put is under way.
static epf_status reset(void *state) {
    transport *self = (transport *)state;
    const epf_transport_ctx *ctx = self->ctx;
    int64_t began = 0;
    epf_async_cause cause = EPF_ASYNC_NONE;
    self->signals++;
    TRY(GPU(ctx, run_drain(self, self->signals, [&] { return cause = ctx->pause(ctx, &began); })));
    if (self->drain->drained)
        return EPF_OK;
    if (cause == EPF_ASYNC_ABORTED)
        return FAIL(ctx, EPF_ERROR_ABORTED, "the wait for the peers' signals was aborted");
    return FAIL(ctx, EPF_ERROR_TIMEOUT,
                "signals through NCCL's GIN did not arrive within the deadline; NCCL_DEBUG=WARN "
                "shows the network's errors");
}

// ---- Attaching ----

// The ranks of a node have mapped each other's segments already, whatever NCCL takes for a node.
static epf_status register_window(transport *self, char *segment) {
    TRY(await_call(self,
                   ncclCommWindowRegister(self->communicator, segment,
                                          (size_t)self->ctx->memory_bytes, &self->state.window,
                                          NCCL_WIN_GIN_ONLY | NCCL_WIN_STRICT_ORDERING),
                   "register the segment"));
    return self->state.window
               ? EPF_OK
               : FAIL(self->ctx, EPF_ERROR_UNAVAILABLE, "NCCL made no window of the segment");
}

static epf_status create_device_comm(transport *self) {
    ncclDevCommRequirements_t needs = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    needs.ginConnectionType = NCCL_GIN_CONNECTION_FULL;
    needs.ginContextCount = GIN_CONTEXTS;
    needs.ginSignalCount = 1; // for draining
    TRY(await_call(self, ncclDevCommCreate(self->communicator, &needs, &self->state.comm),
                   "create a device communicator"));
    self->has_device_comm = true;
    self->state.contexts = (int32_t)epf_min(self->state.comm.ginContextCount, GIN_CONTEXTS);
    return EPF_OK;
}

// The length of the proxy's queues depends on the network's plug-in and on the environment.
static epf_status limit_outstanding(transport *self) {
    const ncclDevComm *comm = &self->state.comm;
    int64_t length = USUAL_QUEUE_LENGTH;
    for (int connection = 0; connection < comm->ginConnectionCount; connection++) {
        if (comm->ginNetDeviceTypes[connection] != NCCL_GIN_TYPE_PROXY)
            continue;
        ncclGinProxyGpuCtx_t proxy = {};
        TRY(epf_gpu_copy(&proxy, comm->ginHandles[connection], sizeof proxy, self->stream));
        TRY(epf_gpu_synchronize(self->stream));
        length = epf_min(length, proxy.queueSize);
    }
    self->state.most_outstanding = (uint32_t)epf_max(length * 3 / 4, 1);
    return EPF_OK;
}

static epf_status upload_state(transport *self, void *net) {
    const epf_transport_ctx *ctx = self->ctx;
    TRY(GPU(ctx, limit_outstanding(self)));
    size_t bytes = EPF_NET_BYTES + (size_t)ctx->ranks * sizeof(gin_peer);
    void *image = calloc(1, bytes);
    if (!image)
        return FAIL(ctx, EPF_ERROR_MEMORY, "no memory for the nccl_gin transport");
    *(gin_state *)image = self->state;
    for (int rank = 0; rank < ctx->ranks; rank++)
        gin_peers(image)[rank].connected = ctx->nodes[rank] != ctx->nodes[ctx->rank];
    epf_status status = epf_gpu_copy(net, image, bytes, self->stream);
    if (status == EPF_OK)
        status = epf_gpu_synchronize(self->stream);
    free(image);
    if (status == EPF_OK)
        status = gin_preload();
    self->net = status == EPF_OK ? net : NULL;
    return GPU(ctx, status);
}

// It ends with a signal between every pair, so a network that NCCL offers in vain fails here.
static epf_status attach(void *state, char *segment, void *net, epf_net_traits *traits) {
    transport *self = (transport *)state;
    *traits = {.strong_signals = true};
    TRY(agree_or_abort(self, register_window(self, segment)));
    TRY(agree_or_abort(self, create_device_comm(self)));
    TRY(agree_or_abort(self, upload_state(self, net)));
    return reset(self);
}

// ---- Closing ----

// A peer may still need this rank's last puts, so they get a moment to leave. Destroying the
// communicator could wait for the peers, and aborting it does not.
static bool close_transport(void *state) {
    transport *self = (transport *)state;
    int64_t deadline = epf_now_ns() + CLOSING_NS;
    if (self->communicator && self->net)
        (void)run_drain(self, 0, [&] { return epf_sleep_ns(NAP_NS), epf_now_ns() >= deadline; });
    if (self->communicator && self->has_device_comm) {
        (void)ncclDevCommDestroy(self->communicator, &self->state.comm);
        (void)ncclCommWindowDeregister(self->communicator, self->state.window);
    }
    abort_communicator(self);
    epf_gpu_free(EPF_MEMORY_MAPPED, self->drain);
    epf_gpu_destroy_stream(self->stream);
    if (self->call_is_open)
        return false; // NCCL may yet use `self` and the segment.
    free(self);
    return true;
}

static const epf_link_ops link_ops = {
    .attach = attach, .steps = &epf_put_steps, .rounds = &epf_put_rounds};

extern "C" EPF_API const epf_transport_ops epf_transport_plugin = {
    .version = EPF_VERSION_TEXT,
    .link = &link_ops,
    .why_unusable = why_unusable,
    .open = open_transport,
    .reset = reset,
    .close = close_transport,
};
