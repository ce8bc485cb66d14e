// The conversions on CUDA. A warp takes a token, except in the gather, where a thread takes a
// choice.
#include "convert/conversion.h"

#include "device/gpu.h"
#include "device/ptx.cuh"

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / WARP;
// Enough to fill any GPU many times over; beyond it, blocks loop.
constexpr int MOST_BLOCKS = 1 << 15;

EPF_DEVICE int64_t first_token() {
    return (int64_t)blockIdx.x * WARPS + warp_id();
}

EPF_DEVICE int64_t token_step() {
    return (int64_t)gridDim.x * WARPS;
}

EPF_DEVICE void count_dropped(const epf_conversion &call, int count) {
    if (count > 0 && call.dropped)
        atomicAdd((unsigned long long *)call.dropped, (unsigned long long)count);
}

// Whole vectors, and single bytes at the two ragged ends.
EPF_DEVICE void clear_row(void *row, int bytes) {
    constexpr int VECTOR = sizeof(uint4);
    char *start = (char *)row;
    int head = min((int)(-(uintptr_t)start % VECTOR), bytes);
    int vectors = (bytes - head) / VECTOR;
    int tail = head + vectors * VECTOR + lane_id();
    if (lane_id() < head)
        start[lane_id()] = 0;
#pragma unroll 1
    for (int at = lane_id(); at < vectors; at += WARP)
        ((uint4 *)(start + head))[at] = make_uint4(0, 0, 0, 0);
    if (tail < bytes)
        start[tail] = 0;
}

// Lane k holds choice k. Lanes that share a column, or a byte of the bitmap, work out the same
// value for it, so no atomic is needed and the order of a sum is fixed.
static __global__ void __launch_bounds__(THREADS) lists_to_dense(const epf_conversion call) {
    for (int64_t token = first_token(); token < call.tokens; token += token_step()) {
        bool listed = lane_id() < call.topk;
        int64_t id = listed ? epf_listed_id(&call, token, lane_id()) : EPF_NO_EXPERT;
        float weight = listed ? epf_listed_weight(&call, token, lane_id()) : 0.0f;

        uint8_t *map = call.map + token * call.map_stride;
        uint8_t *bitmap = call.bitmap + token * call.bitmap_stride;
        float *probabilities = call.probabilities + token * call.probabilities_stride;
        if (call.map)
            clear_row(map, call.columns);
        if (call.bitmap)
            clear_row(bitmap, epf_bitmap_bytes(&call));
        if (call.probabilities)
            clear_row(probabilities, call.columns * (int)sizeof(float));

        count_dropped(call, epf_is_bad_id(&call, id));
        int column = epf_column_of(&call, id);
        float sum = 0.0f;
        unsigned octet = 0;
        for (int k = 0; k < call.topk; k++) {
            int other = warp_shuffle(column, k);
            float other_weight = warp_shuffle(weight, k);
            if (other == column)
                sum += other_weight;
            if (other >> 3 == column >> 3)
                octet |= 1u << (other & 7);
        }
        // Orders the other lanes' zeros before the writes below.
        warp_sync();
        if (column == EPF_NO_COLUMN)
            continue;
        if (call.map)
            map[column] = 1;
        if (call.bitmap)
            bitmap[column >> 3] = (uint8_t)octet;
        if (call.probabilities)
            probabilities[column] = sum;
    }
}

// Lanes scan eight columns each and pool what they find, so that lane k then writes choice k: the
// probabilities are fetched together, and the lists are written in whole sectors.
static __global__ void __launch_bounds__(THREADS) dense_to_lists(const epf_conversion call) {
    __shared__ int16_t pools[WARPS][EPF_MAX_TOPK];
    int16_t *pool = pools[warp_id()];
    int octets = epf_bitmap_bytes(&call);
    for (int64_t token = first_token(); token < call.tokens; token += token_step()) {
        int chosen = 0;
        for (int first = 0; first < octets; first += WARP) {
            int octet = first + lane_id();
            unsigned bits = octet < octets ? epf_chosen_octet(&call, token, octet) : 0;
            int end = chosen + warp_inclusive_sum(__popc(bits));
            for (int k = end - __popc(bits); bits && k < call.topk; k++, bits &= bits - 1)
                pool[k] = (int16_t)(8 * octet + __ffs(bits) - 1);
            chosen = warp_shuffle(end, WARP - 1);
        }
        warp_sync();
        if (lane_id() < call.topk)
            epf_list_choice(&call, token, lane_id(),
                            lane_id() < chosen ? pool[lane_id()] : EPF_NO_COLUMN);
        if (lane_id() == 0)
            count_dropped(call, chosen - call.topk);
        warp_sync();
    }
}

// x is the choice and y the token, so that no thread divides.
static __global__ void __launch_bounds__(THREADS) gather_from_dense(const epf_conversion call) {
    int64_t step = (int64_t)gridDim.x * blockDim.y;
    for (int64_t token = blockIdx.x * blockDim.y + threadIdx.y; token < call.tokens;
         token += step) {
        int64_t id = epf_listed_id(&call, token, threadIdx.x);
        count_dropped(call, epf_is_bad_id(&call, id));
        call.weights[token * call.weights_stride + threadIdx.x] =
            epf_dense_value(&call, token, epf_column_of(&call, id));
    }
}

static const void *const kernels[EPF_DIRECTIONS] = {
    (const void *)lists_to_dense, (const void *)dense_to_lists, (const void *)gather_from_dense};

epf_status epf_convert_cuda(epf_direction direction, const epf_conversion *call,
                            epf_stream stream) {
    bool gathers = direction == EPF_GATHER_FROM_DENSE;
    int tokens_per_block = gathers ? THREADS / call->topk : WARPS;
    int64_t blocks = epf_min(epf_div_up(call->tokens, tokens_per_block), MOST_BLOCKS);
    epf_launch_config config = {blocks, gathers ? call->topk : THREADS};
    config.threads_y = gathers ? tokens_per_block : 1;
    return launch_kernel("a conversion", kernels[direction], config, stream, *call);
}

epf_status epf_convert_cuda_preload(void) {
    return epf_gpu_preload(EPF_KERNEL_LIST(kernels), 0);
}
