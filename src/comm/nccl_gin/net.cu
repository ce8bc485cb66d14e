// net.cuh, on NCCL's GPU-initiated networking (GIN). It relies on the following, from the user
// guide and source of NCCL 2.30.7 and the headers of 2.32.7.
//
// 1. A strong signal is visible only after "all the preceding puts to the same peer on the same
//    context". Order is that of the context's queue for the peer, in which a put takes its place
//    before it returns, whichever thread makes it (postGfd in gin_proxy.h; sq_rsvd_index in GDAKI).
//    Nothing else is ordered: a put may overtake a put or a signal.
// 2. Signals only add. One at an address in a window needs NCCL_WIN_STRICT_ORDERING. The guide
//    wants such a word read with readSignal and cleared with resetSignal, which are an acquiring
//    load and a plain store (gin__funcs.h). The exchange does those itself, so that its receive
//    halves need no NCCL; it clears a word only when nothing is under way.
// 3. A flush says that a put's source is free, and not that it has landed. On InfiniBand a flushed
//    signal has landed, since an atomic operation completes only with the peer's answer. The guide
//    does not promise that, so no result depends on it.
// 4. A put into a full queue waits with no deadline, and a dead peer's queue never empties. GDAKI's
//    has 128 entries by default, and the proxy's context gives its length. So fewer are ever
//    outstanding, and the wait for room is ours, with the group's deadline.
// 5. A put makes a release fence of its own, unless it is told that the caller has.
#include "comm/nccl_gin/state.h"
#include "exchange/gpu/waits.cuh"
#include "exchange/gpu_initiated/net.cuh"

#include <nccl_device.h>

constexpr uint64_t POLL_CYCLES = 1 << 14; // between looks at a deadline
constexpr auto RELEASED = cuda::thread_scope_system;

EPF_DEVICE const gin_state *state_of(net_peer peer) {
    return (const gin_state *)peer.net;
}

// Low latency has one channel, so the peers too are spread over the contexts.
EPF_DEVICE int context_of(net_peer peer) {
    return (peer.channel + peer.index) % state_of(peer)->contexts;
}

EPF_DEVICE gin_queue *queue_of(net_peer peer) {
    return &gin_peers(peer.net)[peer.index].queues[context_of(peer)];
}

static __device__ __noinline__ ncclGinRequest_t begin_flush(const gin_state *state, int context,
                                                            int index) {
    ncclGinRequest_t request;
    ncclGin(state->comm, context).flushAsync(ncclTeamWorld(state->comm), index, &request);
    return request;
}

static __device__ __noinline__ bool poll_flush(const gin_state *state, int context,
                                               ncclGinRequest_t *request) {
    return ncclGin(state->comm, context)
               .wait(*request, ncclCoopThread{}, ncclGin_None{}, cuda::memory_order_acquire,
                     POLL_CYCLES) == ncclSuccess;
}

EPF_DEVICE bool is_broken(net_peer peer) {
    return load_relaxed(&epf_own_state(peer.comm)->broken);
}

// The step only dates a fault, which here is always one that breaks the group.
EPF_DEVICE bool keep_waiting(spin_state *wait, net_peer peer) {
    return keep_waiting(wait, peer.comm, epf_own_state(peer.comm)->counters[0].step + 1, peer.rank);
}

static __device__ __noinline__ bool flush(net_peer peer, spin_state *wait) {
    gin_queue *queue = queue_of(peer);
    uint64_t posted = load_acquire(&queue->posted);
    ncclGinRequest_t request = begin_flush(state_of(peer), context_of(peer), peer.index);
    while (!poll_flush(state_of(peer), context_of(peer), &request))
        if (!keep_waiting(wait, peer))
            return false;
    atomicMax((unsigned long long *)&queue->completed, (unsigned long long)posted);
    return true;
}

// False if the group is broken, which it then stays until the queues have been drained.
EPF_DEVICE bool reserve(net_peer peer) {
    gin_queue *queue = queue_of(peer);
    if (is_broken(peer))
        return false;
    uint64_t place = atomicAdd((unsigned long long *)&queue->reserved, 1ull);
    spin_state wait = {};
    while (place >= load_relaxed(&queue->completed) + state_of(peer)->most_outstanding)
        if (!flush(peer, &wait) || !keep_waiting(&wait, peer))
            return false;
    return true;
}

EPF_DEVICE void count_posted(net_peer peer) {
    __threadfence();
    atomicAdd((unsigned long long *)&queue_of(peer)->posted, 1ull);
}

__device__ void net_put(net_peer peer, int64_t to, int64_t from, int64_t bytes, int64_t, uint64_t) {
    const gin_state *state = state_of(peer);
    if (!reserve(peer))
        return;
    ncclGin(state->comm, context_of(peer))
        .put(ncclTeamWorld(state->comm), peer.index, state->window, to, state->window, from, bytes,
             ncclGin_None{}, ncclGin_None{}, ncclCoopThread{}, ncclGin_None{}, RELEASED);
    count_posted(peer);
}

__device__ bool net_signal(net_peer peer, int64_t word, uint64_t amount) {
    const gin_state *state = state_of(peer);
    if (!reserve(peer))
        return false;
    ncclGin(state->comm, context_of(peer))
        .signal(ncclTeamWorld(state->comm), peer.index,
                ncclGin_StrongVASignalAdd{state->window, (size_t)word, amount}, ncclCoopThread{},
                ncclGin_None{}, RELEASED);
    count_posted(peer);
    return true;
}

__device__ void net_flush(net_peer peer) {
    spin_state wait = {};
    if (!is_broken(peer))
        flush(peer, &wait);
}

__device__ void net_acquire(uint64_t *) {}

// ---- Draining, while no step runs ----

EPF_DEVICE bool flush_until_stopped(const gin_state *state, int context, int index,
                                    const gin_drain *drain) {
    ncclGinRequest_t request = begin_flush(state, context, index);
    while (!poll_flush(state, context, &request))
        if (load_relaxed(&drain->stop))
            return false;
    return true;
}

EPF_KERNEL drain_queues(void *net, uint32_t signals, gin_drain *drain) {
    const gin_state *state = (const gin_state *)net;
    bool drained = true;
    FOR_THREADS (at, state->comm.nRanks * state->contexts) {
        int index = at / state->contexts, context = at % state->contexts;
        gin_peer *peer = &gin_peers(net)[index];
        peer->queues[context] = {};
        if (!peer->connected)
            continue;
        do { // A flush before each signal, so that none meets a full queue.
            drained = drained && flush_until_stopped(state, context, index, drain);
            if (!drained || !signals)
                break;
            ncclGin(state->comm, context)
                .signal(ncclTeamWorld(state->comm), index, ncclGin_StrongSignalInc{0});
        } while (++peer->signals[context] < signals);
    }
    drained = __syncthreads_and(drained); // No thread waits before all have signalled.
    uint64_t awaited = (uint64_t)signals * state->peers;
    if ((int)threadIdx.x < state->contexts)
        while (drained && ncclGin(state->comm, threadIdx.x).readSignal(0) < awaited)
            drained = !load_relaxed(&drain->stop);
    drained = __syncthreads_and(drained);
    if (threadIdx.x == 0)
        store_relaxed(&drain->drained, drained);
}

epf_status gin_launch_drain(void *net, uint32_t signals, gin_drain *drain, epf_stream stream) {
    return launch_kernel("a drain of GIN's queues", drain_queues, {1, THREADS}, stream, net,
                         signals, drain);
}

epf_status gin_preload(void) {
    const void *kernels[] = {(const void *)drain_queues};
    return epf_gpu_preload(EPF_KERNEL_LIST(kernels), 0);
}
