// What the transport keeps in a rank's segment for its kernels.
#ifndef EPF_COMM_NCCL_GIN_STATE_H
#define EPF_COMM_NCCL_GIN_STATE_H

#include "exchange/gpu_initiated/link.h"

#include <nccl.h>
#include <nccl_device/host.h>

// Each has a queue pair for every peer.
#define GIN_CONTEXTS 4

// Counts of the operations for one peer and context. They are relaxed but for `posted`.
typedef struct gin_queue {
    uint64_t reserved, posted, completed;
} gin_queue;

typedef struct gin_peer {
    gin_queue queues[GIN_CONTEXTS];
    uint32_t signals[GIN_CONTEXTS]; // that drains have sent it
    bool connected;                 // it is of another node
} gin_peer;

// A gin_peer for each rank follows, EPF_NET_BYTES from the start.
typedef struct gin_state {
    ncclDevComm comm;
    ncclWindow_t window; // the segment
    int32_t contexts;
    int32_t peers;             // of other nodes
    uint32_t most_outstanding; // operations of a gin_queue
} gin_state;

static_assert(sizeof(gin_state) <= EPF_NET_BYTES && sizeof(gin_peer) <= EPF_NET_RANK_BYTES);

EPF_INLINE gin_peer *gin_peers(void *net) {
    return (gin_peer *)((char *)net + EPF_NET_BYTES);
}

// In host memory that the device maps. Both sides use it relaxed.
typedef struct gin_drain {
    uint64_t stop;    // the host's deadline has passed
    uint64_t drained; // the kernel's result
} gin_drain;

// Waits until this rank's operations have completed. Unless `signals` is 0, it then signals every
// peer on every context until it has sent that many in all, which makes up for drains that were
// stopped, and waits until every peer has done the same.
epf_status gin_launch_drain(void *net, uint32_t signals, gin_drain *drain, epf_stream stream);
epf_status gin_preload(void);

#endif
