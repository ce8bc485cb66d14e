// The NVSHMEM transport's host side. NVSHMEM puts only into its symmetric heap, so the segments lie
// there. net.cu has what the kernels call.
#include "comm/nvshmem/job.h"
#include "comm/plugin.h"
#include "exchange/gpu_initiated/link.h"

#include <stdlib.h>

// The first generation that orders a network card's writes with its own loads.
#define ORDERING_MAJOR 9

typedef struct transport {
    const epf_transport_ctx *ctx;
    epf_stream stream; // for opening and resetting
    char *segment;
    int32_t pes[EPF_MAX_RANKS];
} transport;

static epf_status open_transport(const epf_transport_ctx *ctx, void **state) {
    transport *self = *state = calloc(1, sizeof *self);
    if (!self)
        return ctx->gather(ctx, FAIL(ctx, EPF_ERROR_MEMORY, "no memory for the NVSHMEM transport"),
                           NULL, 0, NULL);
    self->ctx = ctx;
    epf_status begun = GPU(ctx, epf_gpu_create_stream(false, &self->stream));
    return epf_job_join(ctx, begun, ctx->memory_bytes, self->stream, self->pes, &self->segment);
}

static char *segment_of(void *state, int rank) {
    const transport *self = state;
    return rank == self->ctx->rank ? self->segment : epf_job_map(self->segment, self->pes[rank]);
}

static epf_status attach(void *state, char *segment, void *net, epf_net_traits *traits) {
    transport *self = state;
    const epf_transport_ctx *ctx = self->ctx;
    int major = 0;
    (void)segment;
    TRY(GPU(ctx, epf_gpu_get_attribute(EPF_GPU_MAJOR, &major)));
    *traits = (epf_net_traits){.needs_acquire = major < ORDERING_MAJOR};
    TRY(GPU(ctx,
            epf_gpu_copy(net, self->pes, (size_t)ctx->ranks * sizeof *self->pes, self->stream)));
    return GPU(ctx, epf_gpu_synchronize(self->stream));
}

static epf_status reset(void *state) {
    transport *self = state;
    return epf_job_quiet(self->ctx, self->stream);
}

// Peers may yet put into the segment, which is why it stays until all have left it.
static bool close_transport(void *state) {
    transport *self = state;
    epf_job_leave(self->segment);
    epf_gpu_destroy_stream(self->stream);
    free(self);
    return true;
}

static const epf_link_ops link_ops = {
    .segment_of = segment_of, .attach = attach, .steps = &epf_put_steps};

EPF_API const epf_transport_ops epf_transport_plugin = {
    .version = EPF_VERSION_TEXT,
    .link = &link_ops,
    .open = open_transport,
    .reset = reset,
    .close = close_transport,
};
