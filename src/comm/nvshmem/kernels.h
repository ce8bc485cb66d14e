// The kernels that issue a batch of puts, and wait for the peers'.
#ifndef EPF_COMM_NVSHMEM_KERNELS_H
#define EPF_COMM_NVSHMEM_KERNELS_H

#include "comm/nvshmem/put_batch.h"
#include "device/gpu.h"

EPF_BEGIN_C

typedef struct epf_internode_peer {
    int32_t rank, pe;
} epf_internode_peer;

// What a group's kernels need, and which never changes.
typedef struct epf_put_ctx {
    int32_t rank, peer_count;
    const epf_internode_peer *peers; // on the device
    uint64_t *signals;               // symmetric; see epf_signal_index
    const uint64_t *timeout_ns, *aborted;
    epf_async_error *async_error;
} epf_put_ctx;

epf_status epf_load_kernels(void);
epf_status epf_launch_puts(const epf_put_ctx *put_ctx, const epf_put_batch *put_batch,
                           epf_stream stream);
epf_status epf_launch_wait(const epf_put_ctx *put_ctx, const uint64_t *step, epf_stream stream);
// Completes the puts of all this process's earlier kernels. It has no deadline.
epf_status epf_launch_quiet(epf_stream stream);

EPF_END_C
#endif
