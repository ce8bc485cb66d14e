#include "comm/nccl/watchdog.h"

#include "comm/system.h"

#include <stdlib.h>

#define LOOK_INTERVAL_NS 5000000
#define SHUTDOWN_NS EPF_NS_PER_SECOND

// Called with the lock held, which it gives up.
static void unlock_and_release(epf_watchdog *self) {
    bool last = --self->users == 0;
    pthread_mutex_unlock(&self->lock);
    if (!last)
        return;
    // Otherwise this would spoil a capture that another thread has under way.
    int mode = epf_gpu_relax_capture_mode();
    epf_gpu_free(EPF_MEMORY_MAPPED, self->progress);
    epf_gpu_restore_capture_mode(mode);
    pthread_cond_destroy(&self->changed);
    pthread_mutex_destroy(&self->lock);
    free(self);
}

// For a send batch that has been running for `waited_ns`.
static epf_async_cause check_health(epf_watchdog *self, int64_t waited_ns) {
    const epf_transport_ctx *ctx = self->ctx;
    ncclResult_t health = ncclSuccess;
    if (__atomic_load_n(&ctx->async_error->cause, __ATOMIC_ACQUIRE) ||
        __atomic_load_n(ctx->aborted, __ATOMIC_RELAXED))
        return EPF_ASYNC_ABORTED;
    bool lost = ncclCommGetAsyncError(self->communicator, &health) != ncclSuccess ||
                (health != ncclSuccess && health != ncclInProgress);
    return lost || (uint64_t)waited_ns >= __atomic_load_n(ctx->timeout_ns, __ATOMIC_RELAXED)
               ? EPF_ASYNC_TIMEOUT
               : EPF_ASYNC_NONE;
}

void epf_watchdog_give_up(epf_watchdog *watchdog, epf_async_cause cause) {
    const epf_transport_ctx *ctx = watchdog->ctx;
    bool tells = cause && !watchdog->gave_up;
    watchdog->gave_up = true;
    pthread_cond_broadcast(&watchdog->changed);
    if (!tells)
        return;
    uint64_t running = __atomic_load_n(watchdog->progress, __ATOMIC_RELAXED) / 2;
    for (int rank = 0; rank < ctx->ranks; rank++)
        ctx->async_error->silent[rank] =
            watchdog->captured ? ctx->nodes[rank] != ctx->nodes[ctx->rank]
                               : watchdog->awaited[running % EPF_QUEUED_BATCHES][rank];
    // Before the abort, which is what lets the work that reads it run.
    __atomic_store_n(&ctx->async_error->cause, cause, __ATOMIC_SEQ_CST);
}

// Returns once it has given up, or the transport has closed.
static void monitor_batches(epf_watchdog *self) {
    uint64_t seen = 0;
    for (int64_t since = 0; self->ctx && !self->gave_up;) {
        uint64_t progress = __atomic_load_n(self->progress, __ATOMIC_RELAXED);
        if (progress != seen)
            since = epf_now_ns();
        seen = progress;
        epf_async_cause cause =
            progress & 1 ? check_health(self, epf_now_ns() - since) : EPF_ASYNC_NONE;
        if (cause)
            epf_watchdog_give_up(self, cause);
        else
            epf_cond_wait_until(&self->changed, &self->lock, epf_now_ns() + LOOK_INTERVAL_NS);
    }
}

static void *run(void *argument) {
    epf_watchdog *self = argument;
    (void)epf_gpu_enter(self->device, &(int){0});
    (void)epf_gpu_relax_capture_mode();
    pthread_mutex_lock(&self->lock);
    monitor_batches(self);
    bool gave_up = self->gave_up;
    ncclComm_t communicator = self->communicator;
    self->communicator = NULL;
    pthread_mutex_unlock(&self->lock);
    // A send's kernel can end before its bytes have left this host, and an abort would drop them.
    if (communicator)
        (void)(gave_up ? ncclCommAbort(communicator) : ncclCommDestroy(communicator));
    pthread_mutex_lock(&self->lock);
    self->ended = true;
    pthread_cond_broadcast(&self->changed);
    unlock_and_release(self);
    return NULL;
}

epf_watchdog *epf_watchdog_start(const epf_transport_ctx *ctx) {
    epf_watchdog *self = calloc(1, sizeof *self);
    if (!self || epf_gpu_allocate(EPF_MEMORY_MAPPED, sizeof *self->progress,
                                  (void **)&self->progress) != EPF_OK) {
        free(self);
        return NULL;
    }
    epf_cond_init(&self->changed);
    pthread_mutex_init(&self->lock, NULL);
    self->ctx = ctx;
    self->device = ctx->device;
    *self->progress = 0;

    pthread_t thread;
    pthread_mutex_lock(&self->lock);
    self->users = 1;
    if (pthread_create(&thread, NULL, run, self) != 0) {
        unlock_and_release(self);
        return NULL;
    }
    pthread_detach(thread);
    self->users++;
    pthread_mutex_unlock(&self->lock);
    return self;
}

bool epf_watchdog_stop(epf_watchdog *watchdog) {
    pthread_mutex_lock(&watchdog->lock);
    watchdog->ctx = NULL;
    pthread_cond_broadcast(&watchdog->changed);
    for (int64_t end = epf_now_ns() + SHUTDOWN_NS; !watchdog->ended && epf_now_ns() < end;)
        epf_cond_wait_until(&watchdog->changed, &watchdog->lock, end);
    bool ended = watchdog->ended;
    unlock_and_release(watchdog);
    return ended;
}
