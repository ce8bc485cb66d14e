// What the files of this folder give each other.
#ifndef EPF_GROUP_PARTS_H
#define EPF_GROUP_PARTS_H

#include "comm/peer_memory.h"
#include "exchange/host_staged/network.h"
#include "group/group.h"

// Steps look back over the ring and the step counter's history, which must not reach below zero,
// nor to any step from before a reset.
#define EPF_STEP_MARGIN 8
#define EPF_ARENA_ALIGNMENT 256

// ---- config.c ----

// Fills in all of `comm` but its addresses and nodes.
epf_status epf_read_config(const epf_group_config *theirs, int32_t rank, int32_t ranks,
                           epf_group_config *config, epf_comm *comm);
void epf_widen_window(epf_comm *comm, int64_t least_bytes);
epf_status epf_require_same_config(const epf_group_config *first, const epf_group_config *other,
                                   int other_rank);

// ---- arena.c ----

epf_status epf_arena_create(char *base, int64_t bytes, epf_arena **arena);
void epf_arena_destroy(epf_arena *arena);
// Copies the blocks that are in use to the same offsets from `to`.
epf_status epf_arena_copy(epf_arena *arena, char *to,
                          epf_status (*copy)(void *to, const void *from, size_t bytes));

// ---- create.c ----

// What the ranks agree on when they connect.
typedef struct epf_topology {
    epf_transport transport;
    uint64_t first_step; // given as the least at which this rank could begin
    int32_t nodes[EPF_MAX_RANKS];
} epf_topology;

// All of creation that is collective, but for a last epf_agree once the segment is ready. `status`
// is this rank's result so far. Unless that is a failure, epf_group_disconnect must follow.
epf_status epf_group_connect(epf_bootstrap_session *session, epf_status status, epf_group *group,
                             epf_topology *topology);
void epf_group_disconnect(epf_group *group);

// ---- faults.c ----

bool epf_has_timed_out(const epf_group *group);

// ---- reset.c ----

epf_status epf_require_own_bootstrap(const epf_group *group, const epf_bootstrap *bootstrap);
// Cuts this rank's work short, and gives the least step at which it could go on.
epf_status epf_group_quiesce(epf_group *group, uint64_t *next_step);
// Gives this rank's flags the state in which `first_step` comes next. No rank's work may be
// running.
epf_status epf_group_start_at(epf_group *group, uint64_t first_step);

// ---- host.c and cuda.c ----

// What a group needs of the place where its memory lives and its work runs.
typedef struct epf_platform {
    const epf_exchange_backend *exchange;
    const epf_network_backend *network;
    const epf_memory_kind *memory;
    // All functions but the last are called between these.
    epf_status (*enter)(const epf_group *group, int *previous_device);
    void (*leave)(const epf_group *group, int previous_device);
    // Sets the group's monitor, which is zeroed, and `device_sms`.
    epf_status (*open)(epf_group *group);
    // Also undoes half of `open`.
    void (*close)(epf_group *group);
    // Waits until all queued work has ended.
    epf_status (*drain)(void);
    // Between any two kinds of memory, and complete on return. A NULL `from` stands for zeros.
    epf_status (*copy)(void *to, const void *from, size_t bytes);
    epf_status (*wait_for_stream)(epf_group *group, epf_stream stream);
} epf_platform;

extern const epf_platform epf_host_platform;
extern const epf_platform epf_cuda_platform;

static inline const epf_platform *epf_platform_of(const epf_group *group) {
#if EPF_WITH_CUDA
    if (group->config.backend == EPF_BACKEND_CUDA)
        return &epf_cuda_platform;
#endif
    (void)group;
    return &epf_host_platform;
}

#endif
