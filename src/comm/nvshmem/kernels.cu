// All traffic goes through NVSHMEM's put and signal calls, and none through peer pointers. Between
// GPUs that share memory a put is a copy that is over when it returns, so no test there can show a
// missing wait. These are the rules that the kernels keep:
//
// 1. A signal's delivery vouches for the data of its own put, and for nothing else (put_batch.h).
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
    issue_puts(epf_put_ctx put_ctx, const __grid_constant__ epf_put_batch put_batch) {
    uint64_t step = *put_batch.step;
    // This rank has failed and waits for nobody, so its peers' receive buffers may still be in use.
    if (step == 0)
        return;
    epf_internode_peer peer = put_ctx.peers[blockIdx.x];
    int part = (int)blockIdx.y;
    epf_put put = epf_put_of(&put_batch, step, peer.rank, part);
    uint64_t *signal = put_ctx.signals + epf_signal_index(put_ctx.rank, step, part);
    if (put.bytes > 0)
        nvshmemx_putmem_signal_nbi_block(put.place, put.data, (size_t)put.bytes, signal, step,
                                         NVSHMEM_SIGNAL_SET, peer.pe);
    else if (threadIdx.x == 0)
        nvshmemx_signal_op(signal, step, NVSHMEM_SIGNAL_SET, peer.pe);
}

// Signals are numbered by peer, then by part.
EPF_DEVICE bool has_signal(const epf_put_ctx &put_ctx, uint64_t step, int number) {
    int source = put_ctx.peers[number / EPF_PARTS].rank;
    return nvshmem_uint64_test(put_ctx.signals + epf_signal_index(source, step, number % EPF_PARTS),
                               NVSHMEM_CMP_EQ, step);
}

EPF_DEVICE epf_async_cause check_deadline(const epf_put_ctx &put_ctx, uint64_t waited_ns) {
    if (load_relaxed(put_ctx.aborted) || load_relaxed(&put_ctx.async_error->cause))
        return EPF_ASYNC_ABORTED;
    return waited_ns >= load_relaxed(put_ctx.timeout_ns) ? EPF_ASYNC_TIMEOUT : EPF_ASYNC_NONE;
}

// `next` is the first signal that this thread still awaits, and `cause` is thread 0's.
EPF_DEVICE void give_up(const epf_put_ctx &put_ctx, uint64_t step, int next,
                        epf_async_cause cause) {
    for (int number = next; number < put_ctx.peer_count * EPF_PARTS; number += WAIT_THREADS)
        if (number == next || !has_signal(put_ctx, step, number))
            put_ctx.async_error->silent[put_ctx.peers[number / EPF_PARTS].rank] = 1;
    block_barrier();
    if (threadIdx.x == 0) {
        release_fence();
        store_relaxed(&put_ctx.async_error->cause, cause);
    }
}

static __global__ void __launch_bounds__(WAIT_THREADS)
    await_puts(epf_put_ctx put_ctx, const uint64_t *step_word) {
    uint64_t step = *step_word;
    if (step == 0)
        return;
    int count = put_ctx.peer_count * EPF_PARTS, next = (int)threadIdx.x;
    uint64_t began = now_ns(), asked = began;
    for (;;) {
        // The deadline is checked before the poll: a kernel that lost the GPU for a while must not
        // blame a peer whose signal came meanwhile.
        epf_async_cause cause = EPF_ASYNC_NONE;
        if (threadIdx.x == 0 && now_ns() - asked >= ASKING_INTERVAL_NS) {
            asked = now_ns();
            cause = check_deadline(put_ctx, asked - began);
        }
        bool patient = block_barrier_and(cause == EPF_ASYNC_NONE);
        while (next < count && has_signal(put_ctx, step, next))
            next += WAIT_THREADS;
        if (block_barrier_and(next >= count))
            break;
        // No quiet: it has no deadline, and the peer may be dead. Puts may thus outlast this
        // kernel, but a rank that has failed writes to its send buffers only to invalidate headers.
        if (!patient)
            return give_up(put_ctx, step, next, cause);
    }
    // Every peer has just been heard from. One that dies right now is left to NVSHMEM's time-outs.
    if (threadIdx.x == 0)
        nvshmem_quiet();
}

static __global__ void complete_puts() {
    nvshmem_quiet();
}

epf_status epf_load_kernels(void) {
    const void *kernels[] = {(const void *)issue_puts, (const void *)await_puts};
    return epf_gpu_preload(EPF_KERNEL_LIST(kernels), 0);
}

epf_status epf_launch_puts(const epf_put_ctx *put_ctx, const epf_put_batch *put_batch,
                           epf_stream stream) {
    return launch_kernel("puts", issue_puts, {put_ctx->peer_count, PUT_THREADS, 0, EPF_PARTS},
                         stream, *put_ctx, *put_batch);
}

epf_status epf_launch_wait(const epf_put_ctx *put_ctx, const uint64_t *step, epf_stream stream) {
    return launch_kernel("a wait for puts", await_puts, {1, WAIT_THREADS}, stream, *put_ctx, step);
}

epf_status epf_launch_quiet(epf_stream stream) {
    return launch_kernel("a quiet", complete_puts, {1, 1}, stream);
}
