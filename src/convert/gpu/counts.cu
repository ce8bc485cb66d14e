// Counting destinations on CUDA. The first block does all the counting, in shared memory, so that
// the outputs need no clearing by another launch. The other blocks write the map.
#include "convert/counting.h"

#include "device/gpu.h"
#include "device/ptx.cuh"

constexpr int THREADS = 1024;
constexpr int WARPS = THREADS / WARP;
constexpr int MOST_MAP_BLOCKS = 15;
// Loads in flight for each thread.
constexpr int AT_ONCE = 4;

// A lane holds a choice. Of a token's lanes that name the same place, the lowest counts it.
EPF_DEVICE void count_once(int32_t *counts, int lane_token, int place) {
    lane_mask alike = warp_match(place < 0 ? -1 : lane_token * EPF_MAX_RANKS + place);
    if (place >= 0 && !(alike & lanes_below()))
        atomicAdd(&counts[place], 1);
}

EPF_DEVICE void store_counts(int32_t *to, const int32_t *from, int count) {
    for (int at = threadIdx.x; to && at < count; at += THREADS)
        to[at] = from[at];
}

EPF_DEVICE void count_choices(const epf_counting &call) {
    __shared__ int32_t experts[EPF_MAX_EXPERTS], ranks[EPF_MAX_RANKS], nodes[EPF_MAX_RANKS];
    __shared__ int16_t holders[EPF_MAX_EXPERTS];
    for (int expert = threadIdx.x; expert < call.experts; expert += THREADS) {
        experts[expert] = 0;
        holders[expert] = (int16_t)epf_holder_of(&call, expert);
    }
    for (int rank = threadIdx.x; rank < call.ranks; rank += THREADS)
        ranks[rank] = nodes[rank] = 0;
    __syncthreads();

    int warp_tokens = WARP / call.topk, lane_token = lane_id() / call.topk,
        k = lane_id() % call.topk;
    for (int first = warp_id() * warp_tokens; first < call.tokens;
         first += AT_ONCE * WARPS * warp_tokens) {
        int64_t ids[AT_ONCE];
#pragma unroll
        for (int unrolled = 0; unrolled < AT_ONCE; unrolled++) {
            int token = first + unrolled * WARPS * warp_tokens + lane_token;
            ids[unrolled] = lane_token < warp_tokens && token < call.tokens
                                ? epf_counted_id(&call, token, k)
                                : EPF_NO_EXPERT;
        }
#pragma unroll
        for (int unrolled = 0; unrolled < AT_ONCE; unrolled++) {
            int rank = epf_is_counted(&call, ids[unrolled]) ? holders[ids[unrolled]] : -1;
            if (rank >= 0)
                atomicAdd(&experts[ids[unrolled]], 1);
            count_once(ranks, lane_token, rank);
            if (call.node_counts)
                count_once(nodes, lane_token, rank < 0 ? -1 : rank / call.node_ranks);
        }
    }
    __syncthreads();
    store_counts(call.expert_counts, experts, call.experts);
    store_counts(call.rank_counts, ranks, call.ranks);
    store_counts(call.node_counts, nodes, epf_counted_nodes(&call));
}

// A thread takes a token.
EPF_DEVICE void map_ranks(const epf_counting &call) {
    for (int token = (blockIdx.x - 1) * THREADS + threadIdx.x; token < call.tokens;
         token += (gridDim.x - 1) * THREADS) {
        uint8_t *row = call.rank_map + token * call.rank_map_stride;
        for (int rank = 0; rank < call.ranks; rank++)
            row[rank] = 0;
        for (int k = 0; k < call.topk; k++) {
            int64_t id = epf_counted_id(&call, token, k);
            if (epf_is_counted(&call, id))
                row[epf_holder_of(&call, (int)id)] = 1;
        }
    }
}

static __global__ void __launch_bounds__(THREADS)
    count_destinations(const __grid_constant__ epf_counting call) {
    if (blockIdx.x == 0)
        count_choices(call);
    else
        map_ranks(call);
}

static const void *const kernel = (const void *)count_destinations;

epf_status epf_count_cuda(const epf_counting *call, epf_stream stream) {
    int64_t map_blocks = call->rank_map ? epf_div_up(call->tokens, THREADS) : 0;
    int64_t blocks = 1 + epf_min(map_blocks, MOST_MAP_BLOCKS);
    return launch_kernel("a count of destinations", kernel, {blocks, THREADS}, stream, *call);
}

epf_status epf_count_cuda_preload(void) {
    return epf_gpu_preload({&kernel, 1}, 0);
}
