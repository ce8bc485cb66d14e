#include "delayed_link.h"

#include "check.h"
#include "comm/loader.h"
#include "comm/plugin.h"
#include "comm/system.h"
#include "exchange/gpu_initiated/link.h"
#include "support/device.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

// Emulated kernels take about this long.
#define USUAL_DELAY_NS 500000

// Where a rank's peers put. It lasts until all of them have closed.
typedef struct endpoint {
    pthread_mutex_t lock; // guards the rest
    int users;
    char *segment; // NULL while it is not attached
    char *own_memory;
} endpoint;

typedef struct link_state {
    const epf_transport_ctx *ctx;
    delayed_net net;
    endpoint *endpoints[EPF_MAX_RANKS];
} link_state;

static bool has_strong_signals;
int rank_without_link = -1;
bool link_is_down;
char *abandoned_segment;

static void read_source(void *state, const transfer *put, char *data) {
    const link_state *self = state;
    memcpy(data, self->endpoints[self->ctx->rank]->segment + put->from, (size_t)put->bytes);
}

static void land(void *state, const transfer *what, const char *data) {
    const link_state *self = state;
    endpoint *target = self->endpoints[what->peer];
    CHECK(what->to >= 0 && what->to + what->bytes <= self->ctx->memory_bytes);
    pthread_mutex_lock(&target->lock);
    if (target->segment)
        memcpy(target->segment + what->to, data, (size_t)what->bytes);
    if (target->segment && what->adds)
        __atomic_fetch_add((uint64_t *)(target->segment + what->word), what->amount,
                           __ATOMIC_RELEASE);
    pthread_mutex_unlock(&target->lock);
}

static epf_status open_link(const epf_transport_ctx *ctx, void **state) {
    if (link_is_down)
        return FAIL(ctx, EPF_ERROR_SYSTEM, "the link is down");
    link_state *self = *state = calloc(1, sizeof *self);
    endpoint *own = calloc(1, sizeof *own);
    CHECK(self && own);
    pthread_mutex_init(&own->lock, NULL);
    own->users = ctx->ranks;
    if (!has_strong_signals)
        own->own_memory = device_alloc(EPF_BACKEND_CUDA, (size_t)ctx->memory_bytes);
    self->ctx = ctx;
    self->net.strong_signals = has_strong_signals;
    self->net.transfers = delayed_create((delayed_ends){self, read_source, land, USUAL_DELAY_NS},
                                         (uint64_t)ctx->rank + 1);
    const void *all = NULL;
    CHECK_OK(ctx->gather(ctx, EPF_OK, (const void *)&own, sizeof(endpoint *), &all));
    memcpy((void *)self->endpoints, all, (size_t)ctx->ranks * sizeof(endpoint *));
    return EPF_OK;
}

static void set_segment(const link_state *self, char *segment) {
    endpoint *own = self->endpoints[self->ctx->rank];
    pthread_mutex_lock(&own->lock);
    own->segment = segment;
    pthread_mutex_unlock(&own->lock);
}

static char *segment_of(void *state, int rank) {
    return ((link_state *)state)->endpoints[rank]->own_memory;
}

// Only a group of 4 ranks needs an acquire, so that weak signals run both ways.
static epf_status attach(void *state, char *segment, void *net, epf_net_traits *traits) {
    const link_state *self = state;
    if (self->ctx->rank == rank_without_link) {
        abandoned_segment = memcpy(segment, ABANDONED_MARK, sizeof ABANDONED_MARK);
        return FAIL(self->ctx, EPF_ERROR_UNAVAILABLE, "this rank has no link");
    }
    set_segment(self, segment);
    *(delayed_net *)net = self->net;
    *traits = (epf_net_traits){has_strong_signals, !has_strong_signals && self->ctx->ranks == 4};
    return EPF_OK;
}

static epf_status reset(void *state) {
    while (!delayed_have_landed(((link_state *)state)->net.transfers))
        epf_sleep_ns(USUAL_DELAY_NS);
    return EPF_OK;
}

static void leave(endpoint *held) {
    pthread_mutex_lock(&held->lock);
    bool last = --held->users == 0;
    pthread_mutex_unlock(&held->lock);
    if (!last)
        return;
    if (held->own_memory)
        device_free(EPF_BACKEND_CUDA, held->own_memory);
    pthread_mutex_destroy(&held->lock);
    free(held);
}

static bool close_link(void *state) {
    link_state *self = state;
    delayed_destroy(self->net.transfers);
    set_segment(self, NULL);
    for (int rank = 0; rank < self->ctx->ranks; rank++)
        leave(self->endpoints[rank]);
    bool closed = self->ctx->rank != rank_without_link;
    free(self);
    return closed;
}

void use_delayed_link(bool strong_signals) {
    static const epf_link_ops strong = {NULL, attach, &epf_put_steps, &epf_put_rounds};
    static const epf_link_ops weak = {segment_of, attach, &epf_put_steps, NULL};
    static epf_transport_ops ops = {.open = open_link, .reset = reset, .close = close_link};
    has_strong_signals = strong_signals;
    ops.link = strong_signals ? &strong : &weak;
    epf_substitute_transport(&ops);
}
