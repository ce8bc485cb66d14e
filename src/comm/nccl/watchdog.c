#include "comm/nccl/watchdog.h"

#include <stdlib.h>
#include <time.h>

#define NS_PER_SECOND INT64_C(1000000000)
#define LOOK_INTERVAL_NS 5000000
#define PARTING_NS NS_PER_SECOND

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * NS_PER_SECOND + now.tv_nsec;
}

static void wait_until(epf_watchdog *self, int64_t ns) {
    pthread_cond_timedwait(&self->changed, &self->lock,
                           &(struct timespec){ns / NS_PER_SECOND, ns % NS_PER_SECOND});
}

// Called with the lock held, which it gives up.
static void let_go(epf_watchdog *self) {
    bool last = --self->users == 0;
    pthread_mutex_unlock(&self->lock);
    if (!last)
        return;
    // Otherwise this would spoil a capture that another thread has under way.
    enum cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    (void)cudaThreadExchangeStreamCaptureMode(&mode);
    (void)cudaFreeHost(self->marks);
    (void)cudaThreadExchangeStreamCaptureMode(&mode);
    pthread_cond_destroy(&self->changed);
    pthread_mutex_destroy(&self->lock);
    free(self);
}

// For a shipment that has been running for `waited_ns`.
static epf_alarm_cause judge(epf_watchdog *self, int64_t waited_ns) {
    const epf_site *site = self->site;
    ncclResult_t health = ncclSuccess;
    if (__atomic_load_n(&site->alarm->cause, __ATOMIC_ACQUIRE) ||
        __atomic_load_n(site->aborted, __ATOMIC_RELAXED))
        return EPF_ALARM_ABORTED;
    bool lost = ncclCommGetAsyncError(self->communicator, &health) != ncclSuccess ||
                (health != ncclSuccess && health != ncclInProgress);
    return lost || (uint64_t)waited_ns >= __atomic_load_n(site->timeout_ns, __ATOMIC_RELAXED)
               ? EPF_ALARM_SILENCE
               : EPF_ALARM_NONE;
}

// Gives whether it has given up on a shipment, or else the transport has closed.
static bool watch(epf_watchdog *self) {
    uint64_t seen = 0;
    for (int64_t since = 0; self->site; wait_until(self, now_ns() + LOOK_INTERVAL_NS)) {
        uint64_t marks = __atomic_load_n(self->marks, __ATOMIC_RELAXED);
        if (marks != seen)
            since = now_ns();
        seen = marks;
        epf_alarm_cause cause = marks & 1 ? judge(self, now_ns() - since) : EPF_ALARM_NONE;
        if (!cause)
            continue;
        epf_alarm *alarm = self->site->alarm;
        for (int rank = 0; rank < self->site->ranks; rank++)
            alarm->silent[rank] = self->awaited[rank];
        // Before the abort, which is what lets the work that reads it run.
        __atomic_store_n(&alarm->cause, cause, __ATOMIC_SEQ_CST);
        return true;
    }
    return false;
}

static void *run(void *argument) {
    epf_watchdog *self = argument;
    enum cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    (void)cudaSetDevice(self->device);
    (void)cudaThreadExchangeStreamCaptureMode(&mode);
    pthread_mutex_lock(&self->lock);
    bool gave_up = watch(self);
    ncclComm_t communicator = self->communicator;
    self->communicator = NULL;
    pthread_mutex_unlock(&self->lock);
    // A send's kernel can end before its bytes have left this host, and an abort would drop them.
    (void)(gave_up ? ncclCommAbort(communicator) : ncclCommDestroy(communicator));
    pthread_mutex_lock(&self->lock);
    self->ended = true;
    pthread_cond_broadcast(&self->changed);
    let_go(self);
    return NULL;
}

epf_watchdog *epf_watchdog_start(const epf_site *site, ncclComm_t communicator) {
    epf_watchdog *self = calloc(1, sizeof *self);
    if (!self || cudaHostAlloc((void **)&self->marks, sizeof *self->marks, cudaHostAllocMapped)) {
        free(self);
        (void)ncclCommAbort(communicator);
        return NULL;
    }
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&self->changed, &monotonic);
    pthread_condattr_destroy(&monotonic);
    pthread_mutex_init(&self->lock, NULL);
    self->site = site;
    self->communicator = communicator;
    self->device = site->device;
    *self->marks = 0;

    pthread_t thread;
    pthread_mutex_lock(&self->lock);
    self->users = 1;
    if (pthread_create(&thread, NULL, run, self) != 0) {
        let_go(self);
        (void)ncclCommAbort(communicator);
        return NULL;
    }
    pthread_detach(thread);
    self->users++;
    pthread_mutex_unlock(&self->lock);
    return self;
}

void epf_watchdog_stop(epf_watchdog *watchdog) {
    pthread_mutex_lock(&watchdog->lock);
    watchdog->site = NULL;
    pthread_cond_broadcast(&watchdog->changed);
    for (int64_t end = now_ns() + PARTING_NS; !watchdog->ended && now_ns() < end;)
        wait_until(watchdog, end);
    let_go(watchdog);
}
