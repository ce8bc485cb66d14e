#include "planted.h"

#include "device/ptx.cuh"

constexpr int THREADS = PLANTED_THREADS, WARPS = THREADS / WARP;

const int planted_lanes = WARP;

static __global__ void count_odd(planted_fault fault, const int32_t *values, int32_t *counts) {
    extern __shared__ int32_t warp_counts[];
    __shared__ int32_t lane_values[THREADS];
    int at = blockIdx.x * THREADS + threadIdx.x;
    if (fault == MISALIGNED_LOAD)
        load_once(values + 1);

    // Each lane votes for its neighbour's value.
    lane_values[threadIdx.x] = values[at + (fault == READ_PAST_INPUT)];
    if (fault != DROPPED_WARP_SYNC)
        warp_sync();
    lane_mask odd = warp_ballot(lane_values[threadIdx.x ^ 1] & 1);
    int count = count_lanes(fault == LANE_ASSUMPTION ? (uint32_t)odd : odd);

    if (fault == OTHER_COLLECTIVE && lane_id() == 5)
        warp_ballot(true);
    else if (fault != SHUFFLE_IN_A_BRANCH || lane_id() != 5)
        count = warp_shuffle(count, 0);
    if (lane_id() == 0)
        warp_counts[warp_id() + (fault == WRITE_PAST_SHARED)] = count;
    if (fault != DROPPED_BARRIER && (fault != BARRIER_IN_A_BRANCH || warp_id() != 1))
        __syncthreads();

    counts[at] = 0;
    for (int warp = 0; warp < WARPS; warp++)
        counts[at] += warp_counts[warp];
}

epf_status launch_count_odd(planted_fault fault, int blocks, const int32_t *values, int32_t *counts,
                            epf_stream stream) {
    return launch_kernel("a count", count_odd, {blocks, THREADS, WARPS * sizeof(int32_t)}, stream,
                         fault, values, counts);
}

static __global__ void send(planted_fault fault, planted_message *message, uint64_t payload) {
    if (fault == FLAG_BEFORE_DATA)
        store_relaxed(&message->flag, 1);
    message->payload = payload;
    release_fence();
    store_relaxed(&message->flag, 1);
}

static __global__ void receive(const planted_message *message, uint64_t *payload) {
    while (!load_acquire(&message->flag)) {
    }
    *payload = message->payload;
}

epf_status launch_send(planted_fault fault, planted_message *message, uint64_t payload,
                       epf_stream stream) {
    return launch_kernel("a send", send, {1, 1}, stream, fault, message, payload);
}

epf_status launch_receive(const planted_message *message, uint64_t *payload, epf_stream stream) {
    return launch_kernel("a receive", receive, {1, 1}, stream, message, payload);
}

static __global__ void note_order(int32_t *order) {
    order[1 + atomicAdd(order, 1)] = blockIdx.x * THREADS + threadIdx.x;
}

epf_status launch_note_order(int blocks, int32_t *order, epf_stream stream) {
    return launch_kernel("a list of threads", note_order, {blocks, THREADS}, stream, order);
}
