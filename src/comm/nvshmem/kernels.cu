// All traffic goes through NVSHMEM's put and signal calls, and none through peer pointers. Between
// GPUs that share memory a put is a copy that is over when it returns, so no test there can show a
// missing wait. These are the rules that the kernels keep:
//
// 1. A signal's delivery vouches for the data of its own put, and for nothing else (volley.h).
// 2. A nonblocking put may read its source until a later nvshmem_quiet returns. One is made before
//    `finish` ends. It covers what other threads issued only if they are ordered before it, which
//    here the end of their kernel does.
// 3. A quiet on the host does not cover puts from the GPU, so every quiet is a kernel's.
// 4. A network card's writes are not ordered with a running kernel's loads. It is NVSHMEM's wait
//    and test calls that make the data visible, and nvshmem_signal_fetch does not. So each signal
//    is accepted by nvshmem_uint64_test, which unlike a wait leaves room for a deadline.
// 5. All threads of a block make a `_block` call, with the same arguments.
// 6. nvshmemx_collective_launch is for kernels with blocking waits or collectives, whose blocks
//    must all be resident. The kernel that waits here is one block, and its peers' puts depend on
//    nothing that follows it, so a plain launch does; and a graph can hold that.
#include "comm/nvshmem/kernels.h"

#include "device/ptx.cuh"

#include <nvshmem.h>
#include <nvshmemx.h>

// Over a network one thread posts the put; the rest copy, where NVSHMEM maps the peer's memory.
constexpr int PUT_THREADS = 512;
constexpr int WAIT_THREADS = 256;
// The deadline and the flags lie in host memory, a read of which takes microseconds.
constexpr uint64_t ASKING_INTERVAL_NS = 50000;

// Block (i, part) sends that part to the i-th peer.
static __global__ void __launch_bounds__(PUT_THREADS)
    put_volley(epf_reach reach, const __grid_constant__ epf_volley volley) {
    uint64_t step = *volley.step;
    // This rank has failed and waits for nobody, so its peers' inboxes may still be in use.
    if (step == 0)
        return;
    epf_far_rank peer = reach.peers[blockIdx.x];
    int part = (int)blockIdx.y;
    epf_put put = epf_put_of(&volley, step, peer.rank, part);
    uint64_t *signal = reach.signals + epf_signal_index(reach.rank, step, part);
    if (put.bytes > 0)
        nvshmemx_putmem_signal_nbi_block(put.place, put.data, (size_t)put.bytes, signal, step,
                                         NVSHMEM_SIGNAL_SET, peer.pe);
    else if (threadIdx.x == 0)
        nvshmemx_signal_op(signal, step, NVSHMEM_SIGNAL_SET, peer.pe);
}

// Signals are numbered by peer, then by part.
EPF_DEVICE bool has_come(const epf_reach &reach, uint64_t step, int number) {
    int source = reach.peers[number / EPF_PARTS].rank;
    return nvshmem_uint64_test(reach.signals + epf_signal_index(source, step, number % EPF_PARTS),
                               NVSHMEM_CMP_EQ, step);
}

EPF_DEVICE epf_alarm_cause judge(const epf_reach &reach, uint64_t waited_ns) {
    if (load_relaxed(reach.aborted) || load_relaxed(&reach.alarm->cause))
        return EPF_ALARM_ABORTED;
    return waited_ns >= load_relaxed(reach.timeout_ns) ? EPF_ALARM_SILENCE : EPF_ALARM_NONE;
}

// `next` is the first signal that this thread still awaits, and `cause` is thread 0's.
EPF_DEVICE void give_up(const epf_reach &reach, uint64_t step, int next, epf_alarm_cause cause) {
    for (int number = next; number < reach.peer_count * EPF_PARTS; number += WAIT_THREADS)
        if (number == next || !has_come(reach, step, number))
            reach.alarm->silent[reach.peers[number / EPF_PARTS].rank] = 1;
    meet();
    if (threadIdx.x == 0) {
        release_fence();
        store_relaxed(&reach.alarm->cause, cause);
    }
}

static __global__ void __launch_bounds__(WAIT_THREADS)
    await_volleys(epf_reach reach, const uint64_t *step_word) {
    uint64_t step = *step_word;
    if (step == 0)
        return;
    int count = reach.peer_count * EPF_PARTS, next = (int)threadIdx.x;
    uint64_t began = now_ns(), asked = began;
    for (;;) {
        // The verdict precedes the look: a kernel that lost the GPU for a while must not blame a
        // peer whose signal came meanwhile.
        epf_alarm_cause cause = EPF_ALARM_NONE;
        if (threadIdx.x == 0 && now_ns() - asked >= ASKING_INTERVAL_NS) {
            asked = now_ns();
            cause = judge(reach, asked - began);
        }
        bool patient = meet_and(cause == EPF_ALARM_NONE);
        while (next < count && has_come(reach, step, next))
            next += WAIT_THREADS;
        if (meet_and(next >= count))
            break;
        // No quiet: it has no deadline, and the peer may be dead. Puts may thus outlast this
        // kernel, but a rank that has failed changes nothing in its outboxes except to void heads.
        if (!patient)
            return give_up(reach, step, next, cause);
    }
    // Every peer has just been heard from. One that dies right now is left to NVSHMEM's time-outs.
    if (threadIdx.x == 0)
        nvshmem_quiet();
}

static __global__ void complete_puts() {
    nvshmem_quiet();
}

cudaError_t epf_load_kernels(void) {
    cudaFuncAttributes attributes;
    cudaError_t error = cudaFuncGetAttributes(&attributes, put_volley);
    return error ? error : cudaFuncGetAttributes(&attributes, await_volleys);
}

cudaError_t epf_launch_puts(const epf_reach *reach, const epf_volley *volley, cudaStream_t stream) {
    void *arguments[] = {(void *)reach, (void *)volley};
    return cudaLaunchKernel((const void *)put_volley, dim3(reach->peer_count, EPF_PARTS),
                            PUT_THREADS, arguments, 0, stream);
}

cudaError_t epf_launch_wait(const epf_reach *reach, const uint64_t *step, cudaStream_t stream) {
    void *arguments[] = {(void *)reach, &step};
    return cudaLaunchKernel((const void *)await_volleys, 1, WAIT_THREADS, arguments, 0, stream);
}

cudaError_t epf_launch_quiet(cudaStream_t stream) {
    return cudaLaunchKernel((const void *)complete_puts, 1, 1, NULL, 0, stream);
}
