#include "support/one_sided.h"

#include "comm/loader.h"
#include "comm/nvshmem/put_batch.h"
#include "comm/plugin.h"
#include "support/random.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// It reads its source only when it lands.
typedef struct flight {
    epf_put put;
    uint64_t step; // 0 once it has landed
} flight;

// A rank's symmetric memory. It lasts until all ranks have closed.
typedef struct heap {
    pthread_mutex_t lock; // guards `users` and `flights`
    int users;
    char *allocation, *memory;
    uint64_t *signals; // released after the data, and acquired by this rank
    flight *flights;   // towards this rank, indexed like the signals
} heap;

typedef struct one_sided {
    const epf_transport_ctx *ctx;
    heap *heaps[EPF_MAX_RANKS];
    int peers[EPF_MAX_RANKS], peer_count;
    epf_put_batch put_batch;
    uint64_t random;
} one_sided;

// calloc, because many ranks' boxes come to gigabytes, of which little is ever touched.
static void *allocate(size_t bytes) {
    void *memory = calloc(1, bytes);
    if (!memory) {
        fprintf(stderr, "the one-sided transport: no memory for %zu bytes\n", bytes);
        exit(1);
    }
    return memory;
}

static epf_status open_one_sided(const epf_transport_ctx *ctx, void **state) {
    one_sided *self = allocate(sizeof *self);
    heap *own = allocate(sizeof *own);
    size_t signals = (size_t)epf_signal_count(ctx->ranks);
    pthread_mutex_init(&own->lock, NULL);
    own->users = ctx->ranks;
    own->allocation = allocate((size_t)ctx->memory_bytes + 256);
    own->memory = own->allocation + -(uintptr_t)own->allocation % 256;
    own->signals = allocate(signals * sizeof *own->signals);
    own->flights = allocate(signals * sizeof *own->flights);
    self->ctx = ctx;
    self->random = (uint64_t)ctx->rank + 1;
    self->heaps[ctx->rank] = own;
    for (int rank = 0; rank < ctx->ranks; rank++)
        if (ctx->nodes[rank] != ctx->nodes[ctx->rank])
            self->peers[self->peer_count++] = rank;
    *state = self;
    const void *all = NULL;
    TRY(ctx->gather(ctx, EPF_OK, (const void *)&own, sizeof(heap *), &all));
    memcpy((void *)self->heaps, all, (size_t)ctx->ranks * sizeof(heap *));
    return EPF_OK;
}

static char *memory(void *state) {
    one_sided *self = state;
    return self->heaps[self->ctx->rank]->memory;
}

static void land(heap *target, int64_t signal) {
    pthread_mutex_lock(&target->lock);
    flight *due = &target->flights[signal];
    if (due->step && due->put.bytes)
        memcpy(due->put.place, due->put.data, (size_t)due->put.bytes);
    if (due->step)
        __atomic_store_n(&target->signals[signal], due->step, __ATOMIC_RELEASE);
    due->step = 0;
    pthread_mutex_unlock(&target->lock);
}

static void quiet(const one_sided *self) {
    for (int at = 0; at < self->peer_count; at++)
        for (int number = 0; self->heaps[self->peers[at]] && number < 2 * EPF_PARTS; number++)
            land(self->heaps[self->peers[at]],
                 epf_signal_index(self->ctx->rank, number / EPF_PARTS, number % EPF_PARTS));
}

static void issue(one_sided *self, uint64_t step, int peer, int part) {
    heap *target = self->heaps[peer];
    int64_t signal = epf_signal_index(self->ctx->rank, step, part);
    epf_put put = epf_put_of(&self->put_batch, step, peer, part);
    if (put.bytes)
        put.place = target->memory + (put.place - (char *)memory(self));
    pthread_mutex_lock(&target->lock);
    target->flights[signal] = (flight){put, step};
    pthread_mutex_unlock(&target->lock);
    if (random_between(&self->random, 0, 1))
        land(target, signal);
}

static epf_status start(void *state, const epf_send_batch *batch, epf_stream stream) {
    one_sided *self = state;
    (void)stream;
    if (!epf_make_put_batch(batch, self->peer_count, &self->put_batch))
        return FAIL(self->ctx, EPF_ERROR_ARGUMENT, "a batch is not alike for all peers");
    uint64_t step = *batch->step;
    for (int at = 0; step && at < self->peer_count * EPF_PARTS; at++)
        issue(self, step, self->peers[at / EPF_PARTS], at % EPF_PARTS);
    return EPF_OK;
}

static bool has_come(heap *own, int64_t signal, uint64_t step) {
    land(own, signal);
    return __atomic_load_n(&own->signals[signal], __ATOMIC_ACQUIRE) == step;
}

static epf_status finish(void *state, epf_stream stream) {
    one_sided *self = state;
    const epf_transport_ctx *ctx = self->ctx;
    uint64_t step = *self->put_batch.step;
    epf_async_cause cause = EPF_ASYNC_NONE;
    int64_t began = 0;
    (void)stream;
    for (int at = 0; step && at < self->peer_count * EPF_PARTS; at++) {
        int source = self->peers[at / EPF_PARTS];
        int64_t signal = epf_signal_index(source, step, at % EPF_PARTS);
        bool come = has_come(self->heaps[ctx->rank], signal, step);
        for (; !come && !cause; come = has_come(self->heaps[ctx->rank], signal, step)) {
            cause = __atomic_load_n(&ctx->async_error->cause, __ATOMIC_ACQUIRE);
            cause = cause ? cause : ctx->pause(ctx, &began);
            if (began && ctx->count_wait)
                ctx->count_wait(ctx, source, began);
        }
        ctx->async_error->silent[source] |= !come;
    }
    if (cause)
        __atomic_store_n(&ctx->async_error->cause, cause, __ATOMIC_RELEASE);
    else if (step)
        quiet(self);
    return EPF_OK;
}

static epf_status reset(void *state) {
    one_sided *self = state;
    const epf_transport_ctx *ctx = self->ctx;
    quiet(self);
    TRY(ctx->gather(ctx, EPF_OK, NULL, 0, NULL));
    memset(self->heaps[ctx->rank]->signals, 0,
           (size_t)epf_signal_count(ctx->ranks) * sizeof(uint64_t));
    return EPF_OK;
}

static void leave(heap *held) {
    pthread_mutex_lock(&held->lock);
    bool last = --held->users == 0;
    pthread_mutex_unlock(&held->lock);
    if (!last)
        return;
    pthread_mutex_destroy(&held->lock);
    free(held->allocation);
    free(held->signals);
    free(held->flights);
    free(held);
}

static bool close_one_sided(void *state) {
    one_sided *self = state;
    quiet(self);
    for (int rank = 0; rank < self->ctx->ranks; rank++)
        if (self->heaps[rank])
            leave(self->heaps[rank]);
    free(self);
    return true;
}

void use_one_sided(void) {
    static const epf_transport_ops ops = {.one_sided = true,
                                          .open = open_one_sided,
                                          .memory = memory,
                                          .reset = reset,
                                          .close = close_one_sided,
                                          .start = start,
                                          .finish = finish};
    epf_substitute_transport(&ops);
}
