// The shape that all of the exchange's kernels share: one block to an SM, so that a grid's size is
// the number of SMs that it holds.
#ifndef EPF_EXCHANGE_GPU_BLOCK_CUH
#define EPF_EXCHANGE_GPU_BLOCK_CUH

#include "device/ptx.cuh"
#include "exchange/gpu/launch.h"

constexpr int THREADS = EPF_BLOCK_THREADS;
constexpr int WARPS = THREADS / WARP;

#define EPF_KERNEL static __global__ __launch_bounds__(THREADS, 1) void
// Lets a kernel pass its argument's address on without copying it to local memory.
#define EPF_ARGUMENT const __grid_constant__
#define EPF_MEMBER __device__ __forceinline__
#define EPF_COLD static __device__ __noinline__ __attribute__((unused))
// The same, for a function that gets no kernel argument's address. Only these are calls with HIP.
#ifdef __HIP__
#define EPF_COLD_CALL static __device__ __attribute__((noinline, unused))
#else
#define EPF_COLD_CALL EPF_COLD
#endif

// Most loops here run once or twice. Unrolled, they would triple the kernels' size, and a kernel
// that lasts two microseconds spends much of them fetching its instructions.
#define FOR_EVERY(index, first, end, stride)                                                       \
    _Pragma("unroll 1") for (auto index = (first); index < (end); index += (stride))
#define FOR_LANES(index, end) FOR_EVERY (index, lane_id(), end, WARP)
#define FOR_THREADS(index, end) FOR_EVERY (index, (int)threadIdx.x, end, THREADS)
#define FOR_SET_LANES(lane, mask)                                                                  \
    _Pragma("unroll 1") for (lane_mask left = (mask), lane; lane = lowest_lane(left), left;        \
                             left &= left - 1)

// Work is assigned from the first warp and block on, so the last ones do the bookkeeping.
EPF_DEVICE bool is_last_warp() {
    return warp_id() == WARPS - 1;
}

EPF_DEVICE bool is_last_block() {
    return blockIdx.x == gridDim.x - 1;
}

// The warp's index in the grid. Consecutive ones are on different SMs, to spread out a small job.
EPF_DEVICE int grid_warp() {
    return warp_id() * gridDim.x + blockIdx.x;
}

EPF_DEVICE int grid_warps() {
    return WARPS * gridDim.x;
}

EPF_DEVICE int grid_thread() {
    return blockIdx.x * THREADS + threadIdx.x;
}

EPF_DEVICE int grid_threads() {
    return THREADS * gridDim.x;
}

template <typename T>
EPF_DEVICE T *warp_shuffle_pointer(T *pointer, int lane) {
    return (T *)warp_shuffle((uintptr_t)pointer, lane);
}

EPF_DEVICE char *dynamic_shared() {
    extern __shared__ __align__(EPF_ROW_ALIGNMENT) char dynamic_shared_memory[];
    return dynamic_shared_memory;
}

// A row is split into parts, each of which one warp moves at a time. This iterates over (row, part)
// with a fixed stride, and needs no division once planned.
struct part_iter {
    int row, part;
    int row_step, part_step, parts;
    uint32_t reciprocal; // 2^31 / parts, rounded up
};

EPF_INLINE part_iter plan_iter(unsigned stride, unsigned parts) {
    return {0, 0, (int)(stride / parts), (int)(stride % parts), (int)parts, INT32_MAX / parts + 1};
}

// `first` is below 2^15.
EPF_DEVICE part_iter start_iter(part_iter iter, unsigned first) {
    iter.row = (int)__umulhi(2 * first, iter.reciprocal);
    iter.part = (int)first - iter.row * iter.parts;
    return iter;
}

// The calling warp's share, when all of the block's take part.
EPF_DEVICE part_iter iter_over_block(int parts) {
    return start_iter(plan_iter(WARPS, parts), uniform_warp_id());
}

EPF_DEVICE void advance(part_iter *iter) {
    iter->row += iter->row_step;
    iter->part += iter->part_step;
    if (iter->part >= iter->parts) {
        iter->part -= iter->parts;
        iter->row++;
    }
}

// Saturates at INT32_MAX, which no array has room for.
EPF_DEVICE int32_t add_counts(int32_t first, int32_t second) {
    return (int32_t)min((unsigned)first + (unsigned)second, INT32_MAX);
}

// One warp's exclusive prefix sum of `count` values, in place. It appends and returns the total.
EPF_DEVICE int32_t warp_prefix_sum(int32_t *values, int count) {
    int32_t total = 0;
    warp_sync();
    FOR_EVERY (first, 0, count + 1, WARP) {
        int at = first + lane_id();
        int32_t length = at < count ? values[at] : 0, end = length;
#pragma unroll
        for (int distance = 1; distance < WARP; distance *= 2) {
            int32_t below = warp_shuffle_up(end, distance);
            end = lane_id() >= distance ? add_counts(end, below) : end;
        }
        end = add_counts(end, total);
        if (at <= count)
            values[at] = end - length;
        total = warp_shuffle(end, WARP - 1);
    }
    warp_sync();
    return total;
}

// The index of the range that holds `value`, of `count` ranges whose `starts` ascend. The whole
// warp passes the same value, which is below the last range's end.
EPF_DEVICE int find_range(const int32_t *starts, int count, int value) {
    int run = -1, first = 0;
#pragma unroll 1
    do {
        run += count_lanes(
            warp_ballot(first + lane_id() < count && starts[first + lane_id()] <= value));
        first += WARP;
    } while (first < count);
    return run;
}

#endif
