// The NVSHMEM transport: one kernel puts a step's messages into the peers' receive buffers, and
// another waits for theirs. Both are on the caller's stream and read the step and the sizes from
// device memory, so a graph holds them as they are. kernels.cu lists what they rely on.
#include "comm/nvshmem/job.h"
#include "comm/nvshmem/kernels.h"
#include "comm/plugin.h"

#include <stdlib.h>

typedef struct transport {
    const epf_transport_ctx *ctx;
    epf_stream stream; // for opening and resetting
    char *block;       // the context's memory, then the signals, then the peers
    epf_put_ctx put_ctx;
    epf_put_batch put_batch; // the latest
} transport;

// ---- Send batches ----

static epf_status start(void *state, const epf_send_batch *batch, epf_stream stream) {
    transport *self = state;
    if (!epf_make_put_batch(batch, self->put_ctx.peer_count, &self->put_batch))
        return FAIL(self->ctx, EPF_ERROR_ARGUMENT,
                    "a batch of %d messages is not alike for all %d ranks of other nodes",
                    batch->send_count, self->put_ctx.peer_count);
    return GPU(self->ctx, epf_launch_puts(&self->put_ctx, &self->put_batch, stream));
}

static epf_status finish(void *state, epf_stream stream) {
    transport *self = state;
    return GPU(self->ctx, epf_launch_wait(&self->put_ctx, self->put_batch.step, stream));
}

// ---- Opening ----

static int64_t signals_offset(const epf_transport_ctx *ctx) {
    return epf_round_up(ctx->memory_bytes, 256);
}

static int64_t signals_bytes(const epf_transport_ctx *ctx) {
    return epf_signal_count(ctx->ranks) * (int64_t)sizeof(uint64_t);
}

static epf_status init_memory(transport *self, const int32_t *pes) {
    const epf_transport_ctx *ctx = self->ctx;
    epf_internode_peer peers[EPF_MAX_RANKS];
    int count = 0;
    // Each rank begins with its successor, so that not all send to the same one first.
    for (int distance = 1; distance < ctx->ranks; distance++) {
        int rank = (ctx->rank + distance) % ctx->ranks;
        if (ctx->nodes[rank] != ctx->nodes[ctx->rank])
            peers[count++] = (epf_internode_peer){rank, pes[rank]};
    }
    char *signals = self->block + signals_offset(ctx), *table = signals + signals_bytes(ctx);
    self->put_ctx = (epf_put_ctx){.rank = ctx->rank,
                                  .peer_count = count,
                                  .peers = (const epf_internode_peer *)table,
                                  .signals = (uint64_t *)signals,
                                  .timeout_ns = ctx->timeout_ns,
                                  .aborted = ctx->aborted,
                                  .async_error = ctx->async_error};
    // An earlier group's signals and headers would pass for this one's.
    TRY(GPU(ctx, epf_gpu_fill(self->block, 0, (size_t)(table - self->block), self->stream)));
    TRY(GPU(ctx, epf_gpu_copy(table, peers, (size_t)count * sizeof *peers, self->stream)));
    return GPU(ctx, epf_gpu_synchronize(self->stream));
}

// The ranks synchronise before any of them sends, so no put lands in memory yet to be cleared.
static epf_status open_transport(const epf_transport_ctx *ctx, void **state) {
    transport *self = *state = calloc(1, sizeof *self);
    if (!self)
        return ctx->gather(ctx, FAIL(ctx, EPF_ERROR_MEMORY, "no memory for the NVSHMEM transport"),
                           NULL, 0, NULL);
    int32_t pes[EPF_MAX_RANKS];
    int64_t bytes =
        signals_offset(ctx) + signals_bytes(ctx) + ctx->ranks * (int64_t)sizeof(epf_internode_peer);
    self->ctx = ctx;
    epf_status begun = GPU(ctx, epf_gpu_create_stream(false, &self->stream));
    TRY(epf_job_join(ctx, begun, bytes, self->stream, pes, &self->block));
    return init_memory(self, pes);
}

static char *memory(void *state) {
    return ((transport *)state)->block;
}

// A step that was given up, or never received, has made no quiet. Its puts must have landed, on all
// ranks, before anything is cleared or sent anew.
static epf_status reset(void *state) {
    transport *self = state;
    const epf_transport_ctx *ctx = self->ctx;
    TRY(ctx->gather(ctx, epf_job_quiet(ctx, self->stream), NULL, 0, NULL));
    TRY(GPU(ctx, epf_gpu_fill(self->put_ctx.signals, 0, (size_t)signals_bytes(ctx), self->stream)));
    return GPU(ctx, epf_gpu_synchronize(self->stream));
}

// Peers may yet put into the block, which is why it stays until all have left it.
static bool close_transport(void *state) {
    transport *self = state;
    epf_job_leave(self->block);
    epf_gpu_destroy_stream(self->stream);
    free(self);
    return true;
}

EPF_API const epf_transport_ops epf_transport_plugin = {
    .version = EPF_VERSION_TEXT,
    .one_sided = true,
    .open = open_transport,
    .memory = memory,
    .reset = reset,
    .close = close_transport,
    .start = start,
    .finish = finish,
};
