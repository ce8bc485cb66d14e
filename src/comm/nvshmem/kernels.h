// The kernels that send a volley and wait for the peers'.
#ifndef EPF_COMM_NVSHMEM_KERNELS_H
#define EPF_COMM_NVSHMEM_KERNELS_H

#include "comm/nvshmem/volley.h"

#include <cuda_runtime_api.h>

EPF_BEGIN_C

typedef struct epf_far_rank {
    int32_t rank, pe;
} epf_far_rank;

// What a group's kernels need, and which never changes.
typedef struct epf_reach {
    int32_t rank, peer_count;
    const epf_far_rank *peers; // on the device
    uint64_t *signals;         // symmetric; see epf_signal_index
    const uint64_t *timeout_ns, *aborted;
    epf_alarm *alarm;
} epf_reach;

// Loading a kernel at its first launch can wait for the device, and so for a peer.
cudaError_t epf_load_kernels(void);
cudaError_t epf_launch_puts(const epf_reach *reach, const epf_volley *volley, cudaStream_t stream);
cudaError_t epf_launch_wait(const epf_reach *reach, const uint64_t *step, cudaStream_t stream);
// Completes the puts of all this process's earlier kernels. It has no deadline.
cudaError_t epf_launch_quiet(cudaStream_t stream);

EPF_END_C
#endif
