/// A group: one rank's share of the memory and state that the exchange runs on.
///
/// One thread at a time uses a group, except where a function says otherwise. The work of its calls
/// must run in the order of the calls: keep them on one stream, or order the streams with events.
#ifndef EPFLOW_GROUP_H
#define EPFLOW_GROUP_H

#include <epflow/bootstrap.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct epf_group epf_group;

/// What carries rows between nodes. Within a node they always pass through peer memory.
typedef enum epf_transport {
    /// Peer memory if all ranks can share it; otherwise MPI on the CPU. On GPUs it is NCCL's GIN
    /// where that works and no `communicator` is given, and otherwise NCCL's send and receive.
    EPF_TRANSPORT_AUTO = 0,
    EPF_TRANSPORT_PEER_MEMORY = 1, ///< Between all ranks, whatever their nodes.
    EPF_TRANSPORT_MPI = 2,         ///< CPU ranks, a process each, after MPI_Init.
    EPF_TRANSPORT_NCCL = 3,        ///< Send and receive, between GPUs.
    /// Put-with-signal from a kernel, between GPUs, a process each. For low latency alone, so
    /// `window_bytes` must be 0. All such groups of a process must span the same processes.
    EPF_TRANSPORT_NVSHMEM = 4,
    /// NCCL's GPU-initiated networking (GIN): puts and signals from a kernel, between GPUs.
    EPF_TRANSPORT_NCCL_GIN = 5
} epf_transport;

/// A short constant name: "auto", "peer_memory", "mpi", "nccl", "nvshmem" or "nccl_gin".
EPF_API const char *epf_transport_name(epf_transport transport);

/// Loads what `transport` needs. If that is absent, fails with EPF_ERROR_UNAVAILABLE and a message
/// that says what to install. Local.
EPF_API epf_status epf_transport_load(epf_transport transport);

/// Every rank passes the same values, except in the fields marked "own".
typedef struct epf_group_config {
    size_t size;
    epf_backend backend;
    int32_t device; ///< Own: the CUDA device.
    /// 1 to EPF_MAX_EXPERTS; with replicas, the number of slots. Ranks hold contiguous runs of
    /// ids, and the first `experts % ranks` ranks hold one more than the others.
    int32_t experts;
    /// Ids from `experts` to `experts + identity_experts - 1` stay at home, and stand for the
    /// token's own row. At most EPF_MAX_EXPERTS.
    int32_t identity_experts;
    int32_t max_topk; ///< 1 to EPF_MAX_TOPK.
    /// With `hidden`, the widest row: a call may use any row, with its scales, that is no larger.
    epf_dtype dtype;
    int64_t hidden;
    /// The most tokens that a rank passes to a low-latency call. 0: no low-latency calls.
    int64_t max_tokens;
    /// The window through which high-throughput rows pass in rounds. 0: no high-throughput calls.
    size_t window_bytes;
    /// The memory that epf_group_alloc hands out.
    size_t arena_bytes;
    /// The most SMs that a call holds. 0: all in low latency, and 16 in high throughput. Ranks
    /// that share a GPU and run at the same time must fit on it together.
    int32_t sms;
    /// The longest `statistics` that a routing carries.
    int32_t max_statistics;
    /// Own: ranks with the same non-zero value form a node. 0: the ranks of this host do.
    int32_t node;
    /// Sizes the low-latency windows for EPF_REDUCE_INVARIANT.
    bool invariant;
    /// Own: the deadline of each wait. 0: 100.
    double timeout_seconds;
    /// Own, optional: asked several times a second while a call waits on the host, from the
    /// calling thread. True acts as epf_group_abort.
    bool (*interrupted)(void *context);
    void *interrupted_context;
    epf_transport transport;
    /// Own, optional: the address of an MPI_Comm, from which the group derives a communicator of
    /// its own; NULL stands for MPI_COMM_WORLD. For NCCL it may be an ncclComm_t, whose number of
    /// ranks is only checked: the group makes its own through the bootstrap, so that aborting it
    /// cannot end the caller's.
    void *communicator;
} epf_group_config;

typedef struct epf_group_info {
    size_t size;
    int32_t rank;
    int32_t ranks;
    int32_t node; ///< Numbered from 0, in the order of each node's lowest rank.
    int32_t nodes;
    int32_t first_expert;
    int32_t local_experts;
    size_t total_window_bytes; ///< This rank's windows of both regimes, and its flags.
    size_t arena_bytes;
    epf_transport transport; ///< The one in use; peer memory if there is only one node.
    size_t network_bytes;    ///< The buffers that the transport sends from and receives into.
} epf_group_info;

/// Gives what `rank` of `ranks` would have under `config`, if all ranks formed one node, without
/// creating anything or touching a device. Local.
EPF_API epf_status epf_group_preview(const epf_group_config *config, int32_t rank, int32_t ranks,
                                     epf_group_info *info);

/// Allocates all that the group ever uses, and maps the peers' memory. Collective: if a rank fails
/// or the configs disagree, every rank fails, with a message that names the rank or the field.
/// A rank that failed gets its own status, and the others EPF_ERROR_PEER.
EPF_API epf_status epf_group_create(const epf_group_config *config, const epf_bootstrap *bootstrap,
                                    epf_group **group);

/// Lets queued work end, giving its waits a second at most, then frees the group and its arena.
/// Local: peers may go on writing to this rank's memory. On CUDA it synchronises the device, and
/// graphs that hold the group's calls must not be replayed afterwards. NULL is ignored.
EPF_API void epf_group_destroy(epf_group *group);

/// None of it changes during the group's life. Local.
EPF_API epf_status epf_group_get_info(const epf_group *group, epf_group_info *info);

/// Takes memory from the arena, aligned to 256 bytes. In high throughput, peers write and read
/// such buffers in place; after a sticky error, a late peer may still write to one that the failed
/// call was given, so that memory is not handed out again until the group is reset or masked.
/// Local, safe from any thread, and makes no device call. 0 bytes give NULL.
EPF_API epf_status epf_group_alloc(epf_group *group, size_t bytes, void **memory);

/// Returns memory to the arena at once, so work that is queued on it must precede its next use in
/// stream order. Local, safe from any thread. NULL is ignored.
EPF_API epf_status epf_group_free(epf_group *group, void *memory);

/// Gives the first error that the group's work has met since the last check, or EPF_OK. It does
/// not synchronise, so it sees only work that has run. EPF_ERROR_EXPERT_ID yields to every other
/// error, and then comes from the next check. Local.
///
/// EPF_ERROR_TIMEOUT, EPF_ERROR_ABORTED and EPF_ERROR_MISMATCH are sticky: until epf_group_reset
/// they come back from every check, and calls skip their waits and write zero counts and outputs.
/// After any other error the group is usable as it is.
EPF_API epf_status epf_group_check(epf_group *group);

/// After a time-out, sets `silent[r]` for each rank r that caused it, and clears the others, also
/// those that were only waiting for such a rank. `silent` is a host array of one entry a rank.
/// Local. Finding them takes 0.4 s, in the first call or check that reports the time-out.
EPF_API epf_status epf_group_get_silent_ranks(const epf_group *group, bool *silent);

/// Changes the deadline, also of waits under way and of captured graphs. Local, safe from any
/// thread.
EPF_API epf_status epf_group_set_timeout(epf_group *group, double seconds);

/// Ends this rank's waits, now and until a reset, with EPF_ERROR_ABORTED. Local, safe from any
/// thread and from a signal handler.
EPF_API void epf_group_abort(epf_group *group);

/// Cuts queued work short, clears every error and brings the ranks back in step. Collective. On
/// CUDA it synchronises the device. Captured graphs stay valid; routings held by handles do not.
/// If the ranks fail to meet or agree, the group is left aborted until a reset succeeds.
EPF_API epf_status epf_group_reset(epf_group *group, const epf_bootstrap *bootstrap);

#ifdef __cplusplus
}
#endif
#endif
