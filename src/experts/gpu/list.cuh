// Splitting the experts' rows into chunks.
#ifndef EPF_EXPERTS_GPU_LIST_CUH
#define EPF_EXPERTS_GPU_LIST_CUH

#include "device/ptx.cuh"
#include "experts/gpu/plan.h"

// One warp's work. `rows_of(expert)` gives an epf_row_range.
template <typename ROWS_OF>
EPF_DEVICE void list_chunks(const epf_ffn_plan &plan, int experts, ROWS_OF rows_of) {
    int64_t listed = 0;
#pragma unroll 1
    for (int first = 0; first < experts; first += WARP) {
        int expert = first + lane_id();
        epf_row_range range = expert < experts ? rows_of(expert) : epf_row_range{};
        int own = (int)((range.count + (EPF_CHUNK_ROWS - 1u)) / EPF_CHUNK_ROWS);
        unsigned end = warp_inclusive_sum((unsigned)own);
        int64_t at = listed + end - own;
        // Only offsets that do not ascend can make more chunks than there is room for.
#pragma unroll 1
        for (int chunk = 0; chunk < own && at + chunk < plan.most_chunks; chunk++) {
            int nth = chunk * EPF_CHUNK_ROWS;
            plan.chunks[at + chunk] = {expert, range.first + nth,
                                       min(range.count - nth, EPF_CHUNK_ROWS), nth};
            plan.tiles_done[at + chunk] = 0;
        }
        listed += warp_shuffle(end, WARP - 1);
    }
    if (lane_id() == 0) {
        *plan.chunk_count = (int32_t)epf_min(listed, plan.most_chunks);
        *plan.next_tile = 0;
    }
}

#endif
