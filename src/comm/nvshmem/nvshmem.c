// The NVSHMEM transport: one kernel puts a step's letters into the peers' inboxes, and another
// waits for theirs. Both are on the caller's stream and read the step and the sizes from device
// memory, so a graph holds them as they are. kernels.cu lists what they rely on.
#include "comm/nvshmem/job.h"
#include "comm/nvshmem/kernels.h"
#include "comm/plugin.h"

#include <stdlib.h>

typedef struct transport {
    const epf_site *site;
    cudaStream_t stream; // for opening and resetting
    char *block;         // the site's memory, then the signals, then the peers
    epf_reach reach;
    epf_volley volley; // the latest
} transport;

// ---- Shipments ----

static epf_status start(void *state, const epf_shipment *shipment, epf_stream stream) {
    transport *self = state;
    if (!epf_make_volley(shipment, self->reach.peer_count, &self->volley))
        return FAIL(self->site, EPF_ERROR_ARGUMENT,
                    "a shipment of %d messages is not alike for all %d far ranks",
                    shipment->send_count, self->reach.peer_count);
    return CUDA(self->site, epf_launch_puts(&self->reach, &self->volley, stream));
}

static epf_status finish(void *state, epf_stream stream) {
    transport *self = state;
    return CUDA(self->site, epf_launch_wait(&self->reach, self->volley.step, stream));
}

// ---- Opening ----

static int64_t signals_offset(const epf_site *site) {
    return epf_round_up(site->memory_bytes, 256);
}

static int64_t signals_bytes(const epf_site *site) {
    return epf_signal_count(site->ranks) * (int64_t)sizeof(uint64_t);
}

static epf_status furnish(transport *self, const int32_t *pes) {
    const epf_site *site = self->site;
    epf_far_rank peers[EPF_MAX_RANKS];
    int count = 0;
    // Each rank begins with its successor, so that not all send to the same one first.
    for (int distance = 1; distance < site->ranks; distance++) {
        int rank = (site->rank + distance) % site->ranks;
        if (site->nodes[rank] != site->nodes[site->rank])
            peers[count++] = (epf_far_rank){rank, pes[rank]};
    }
    char *signals = self->block + signals_offset(site), *table = signals + signals_bytes(site);
    self->reach = (epf_reach){.rank = site->rank,
                              .peer_count = count,
                              .peers = (const epf_far_rank *)table,
                              .signals = (uint64_t *)signals,
                              .timeout_ns = site->timeout_ns,
                              .aborted = site->aborted,
                              .alarm = site->alarm};
    // An earlier group's signals and heads would pass for this one's.
    TRY(CUDA(site, cudaMemsetAsync(self->block, 0, (size_t)(table - self->block), self->stream)));
    TRY(CUDA(site, cudaMemcpyAsync(table, peers, (size_t)count * sizeof *peers,
                                   cudaMemcpyHostToDevice, self->stream)));
    return CUDA(site, cudaStreamSynchronize(self->stream));
}

// The ranks meet again before any of them sends, so no put lands in memory yet to be cleared.
static epf_status open_transport(const epf_site *site, void **state) {
    transport *self = *state = calloc(1, sizeof *self);
    if (!self)
        return site->gather(site,
                            FAIL(site, EPF_ERROR_MEMORY, "no memory for the NVSHMEM transport"),
                            NULL, 0, NULL);
    int32_t pes[EPF_MAX_RANKS];
    int64_t bytes =
        signals_offset(site) + signals_bytes(site) + site->ranks * (int64_t)sizeof(epf_far_rank);
    self->site = site;
    epf_status begun = CUDA(site, cudaStreamCreateWithFlags(&self->stream, cudaStreamNonBlocking));
    TRY(epf_job_join(site, begun, bytes, self->stream, pes, &self->block));
    return furnish(self, pes);
}

static char *memory(void *state) {
    return ((transport *)state)->block;
}

// A step that was given up, or never received, has made no quiet. Its puts must have landed, on all
// ranks, before anything is cleared or sent anew.
static epf_status reset(void *state) {
    transport *self = state;
    const epf_site *site = self->site;
    TRY(site->gather(site, epf_job_quiet(site, self->stream), NULL, 0, NULL));
    TRY(CUDA(site,
             cudaMemsetAsync(self->reach.signals, 0, (size_t)signals_bytes(site), self->stream)));
    return CUDA(site, cudaStreamSynchronize(self->stream));
}

// Peers may yet put into the block, which is why it stays until all have left it.
static bool close_transport(void *state) {
    transport *self = state;
    epf_job_leave(self->block);
    if (self->stream)
        (void)cudaStreamDestroy(self->stream);
    (void)cudaGetLastError();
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
