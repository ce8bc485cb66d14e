// net.cuh, on NVSHMEM. Its state in the segment is each rank's PE. Between GPUs that share memory a
// put is a copy that is over when it returns, so no test there can show a missing wait; the
// emulator's weak signals do. It relies on the following, from NVSHMEM's manual and 3.4.5's
// headers.
//
// 1. A signal's delivery vouches for the data of its own put, and for nothing else. A fence would
//    order more, but with IBGDA it is a quiet of every queue pair. So each put signals for itself,
//    and a step that succeeds makes no fence. It makes a quiet only if a combine's rows outnumber
//    its send buffer.
// 2. A quiet completes what other threads issued only if they are ordered before it, and one on the
//    host does not cover puts from the GPU. It has no deadline.
// 3. Some GPUs do not order a network card's writes with a running kernel's loads. There a test
//    call that succeeds makes them visible, and a plain load does not.
// 4. nvshmemx_collective_launch is only for kernels with blocking waits or collectives. These have
//    none, so a plain launch does, and a graph can hold that.
#include "comm/nvshmem/net.h"
#include "exchange/gpu_initiated/net.cuh"

#include <nvshmem.h>
#include <nvshmemx.h>

EPF_DEVICE int pe_of(net_peer peer) {
    return ((const int32_t *)peer.net)[peer.index];
}

__device__ void net_put(net_peer peer, int64_t to, int64_t from, int64_t bytes, int64_t word,
                        uint64_t amount) {
    char *segment = peer.comm->segment;
    nvshmem_putmem_signal_nbi(segment + to, segment + from, (size_t)bytes,
                              (uint64_t *)(segment + word), amount, NVSHMEM_SIGNAL_ADD,
                              pe_of(peer));
}

__device__ bool net_signal(net_peer peer, int64_t word, uint64_t amount) {
    nvshmemx_signal_op((uint64_t *)(peer.comm->segment + word), amount, NVSHMEM_SIGNAL_ADD,
                       pe_of(peer));
    return true;
}

__device__ void net_flush(net_peer) {
    nvshmem_quiet();
}

// Any comparison that holds will do.
__device__ void net_acquire(uint64_t *word) {
    nvshmem_uint64_test(word, NVSHMEM_CMP_GE, 0);
}

static __global__ void complete_puts() {
    nvshmem_quiet();
}

epf_status epf_launch_quiet(epf_stream stream) {
    return launch_kernel("a quiet", complete_puts, {1, 1}, stream);
}
