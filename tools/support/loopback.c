#include "support/loopback.h"

#include "comm/loader.h"
#include "comm/system.h"
#include "support/device.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct queued_message queued_message;
struct queued_message {
    queued_message *next;
    int source;
    int64_t bytes;
    char data[];
};

// It lasts as long as any rank can post to it.
typedef struct message_queue {
    pthread_mutex_t lock;
    queued_message *first;
    int users;
} message_queue;

typedef struct loopback {
    const epf_transport_ctx *ctx;
    message_queue *queues[EPF_MAX_RANKS];
    epf_message awaited[2 * EPF_MAX_RANKS];
    int awaited_count;
} loopback;

static epf_backend backend_in_use;
static _Thread_local int64_t receive_delay_ns;

static void *allocate(size_t bytes) {
    return memset(device_alloc(EPF_BACKEND_CPU, bytes), 0, bytes);
}

static epf_status open_loopback(const epf_transport_ctx *ctx, void **state) {
    loopback *self = *state = allocate(sizeof *self);
    message_queue *own = allocate(sizeof *own);
    pthread_mutex_init(&own->lock, NULL);
    own->users = ctx->ranks;
    self->ctx = ctx;
    const void *all = NULL;
    if (ctx->gather(ctx, EPF_OK, (const void *)&own, sizeof(message_queue *), &all) != EPF_OK) {
        fprintf(stderr, "the loopback: %s\n", epf_last_error());
        exit(1);
    }
    memcpy((void *)self->queues, all, (size_t)ctx->ranks * sizeof(message_queue *));
    return EPF_OK;
}

static void leave(message_queue *queue) {
    pthread_mutex_lock(&queue->lock);
    bool last = --queue->users == 0;
    pthread_mutex_unlock(&queue->lock);
    if (!last)
        return;
    while (queue->first) {
        queued_message *unread = queue->first;
        queue->first = unread->next;
        free(unread);
    }
    pthread_mutex_destroy(&queue->lock);
    free(queue);
}

static bool close_loopback(void *state) {
    loopback *self = state;
    for (int rank = 0; rank < self->ctx->ranks; rank++)
        leave(self->queues[rank]);
    free(self);
    return true;
}

static void post(const loopback *self, const epf_message *message, epf_stream stream) {
    queued_message *sent = device_alloc(EPF_BACKEND_CPU, sizeof *sent + (size_t)message->bytes);
    *sent = (queued_message){NULL, self->ctx->rank, message->bytes};
    device_copy(backend_in_use, sent->data, message->data, (size_t)message->bytes, stream);
    message_queue *queue = self->queues[message->peer];
    pthread_mutex_lock(&queue->lock);
    queued_message **end = &queue->first;
    while (*end)
        end = &(*end)->next;
    *end = sent;
    pthread_mutex_unlock(&queue->lock);
}

static epf_status start(void *state, const epf_send_batch *batch, epf_stream stream) {
    loopback *self = state;
    device_sync(backend_in_use, stream);
    for (int at = 0; at < batch->send_count; at++)
        post(self, &batch->sends[at], stream);
    self->awaited_count = batch->receive_count;
    memcpy(self->awaited, batch->receives, (size_t)self->awaited_count * sizeof(epf_message));
    // Their memory is the transport's now, so whoever still wanted it finds junk.
    for (int at = 0; backend_in_use == EPF_BACKEND_CPU && at < self->awaited_count; at++)
        memset(self->awaited[at].data, 0xa5, (size_t)self->awaited[at].bytes);
    return EPF_OK;
}

static queued_message *take(const loopback *self, int source) {
    message_queue *queue = self->queues[self->ctx->rank];
    pthread_mutex_lock(&queue->lock);
    queued_message **link = &queue->first;
    while (*link && (*link)->source != source)
        link = &(*link)->next;
    queued_message *found = *link;
    if (found)
        *link = found->next;
    pthread_mutex_unlock(&queue->lock);
    return found;
}

static epf_status finish(void *state, epf_stream stream) {
    loopback *self = state;
    const epf_transport_ctx *ctx = self->ctx;
    epf_async_cause cause = EPF_ASYNC_NONE;
    int64_t began = 0;
    // A copy from the host that queued behind a waiting kernel could hold up the peer it waits for.
    device_sync(backend_in_use, stream);
    if (receive_delay_ns)
        epf_sleep_ns(receive_delay_ns);
    for (const epf_message *message = self->awaited; message < self->awaited + self->awaited_count;
         message++) {
        // What comes from that peer now is the message that was given up on, not this one.
        if (ctx->async_error->silent[message->peer])
            continue;
        queued_message *got = take(self, message->peer);
        for (; !got && !cause; got = take(self, message->peer)) {
            cause = __atomic_load_n(&ctx->async_error->cause, __ATOMIC_ACQUIRE);
            cause = cause ? cause : ctx->pause(ctx, &began);
            if (began && ctx->count_wait)
                ctx->count_wait(ctx, message->peer, began);
        }
        ctx->async_error->silent[message->peer] |= !got;
        if (!got)
            continue;
        if (got->bytes != message->bytes) {
            fprintf(stderr, "rank %d sent %" PRId64 " bytes, but rank %d receives %" PRId64 "\n",
                    got->source, got->bytes, ctx->rank, message->bytes);
            exit(1);
        }
        device_copy(backend_in_use, message->data, got->data, (size_t)got->bytes, stream);
        free(got);
    }
    if (cause)
        __atomic_store_n(&ctx->async_error->cause, cause, __ATOMIC_RELEASE);
    return EPF_OK;
}

void use_loopback(epf_backend backend) {
    static const epf_transport_ops ops = {
        .open = open_loopback, .close = close_loopback, .start = start, .finish = finish};
    backend_in_use = backend;
    epf_substitute_transport(&ops);
}

void delay_loopback_receives(int64_t nanoseconds) {
    receive_delay_ns = nanoseconds;
}
