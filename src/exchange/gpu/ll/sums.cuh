// What the two halves of low-latency combine share. A block lists the rows of all its sums; then
// each copy warp goes down the whole list for its own part of a row, with eight rows in flight.
#ifndef EPF_EXCHANGE_GPU_LL_SUMS_CUH
#define EPF_EXCHANGE_GPU_LL_SUMS_CUH

#include "exchange/gpu/ll/common.cuh"
#include "exchange/gpu/sums.cuh"

EPF_DEVICE int64_t token_slots_offset(const epf_sum *sum, int token) {
    return (int64_t)token * sum->slots * sum->wire_bytes;
}

constexpr int LIST_VECTORS = 2, LIST_BATCH = 8;
constexpr int LIST_PART_BYTES = LIST_VECTORS * WARP_VECTOR;
// A copy warp lists a row for each of its lanes, or one token's rows and addends.
constexpr int LIST_ROOM =
    COPY_WARPS * (WARP > EPF_MAX_TOPK + 2 ? WARP : EPF_MAX_TOPK + 2) + LIST_BATCH;

static __shared__ struct {
    summand rows[LIST_ROOM];
    int64_t offsets[LIST_ROOM]; // of a sum's result, beside the sum's last row
    // Of all of the kernel's lists so far, in the first word. The other lanes add to the rest,
    // since an atomic addition by one lane compiles to far more than one by all.
    int length[WARP];
} list;

// One warp calls it.
EPF_DEVICE void clear_list() {
    list.length[lane_id()] = 0;
}

// The warp reserves `count` entries in the list that began when the length was `listed`. Which warp
// gets which has no bearing on any result.
EPF_DEVICE int reserve_list_entries(int count, int listed) {
    return warp_shuffle(atomicAdd(&list.length[lane_id()], count), 0) - listed;
}

// Works through the list's first `count` rows, for the parts from `part` on at `stride`. Each sum
// goes to `result(base, offset)`.
template <epf_dtype DTYPE, bool ALIGNED, typename RESULT>
EPF_DEVICE void sum_list(int count, float start, int row_bytes, int part, int stride,
                         RESULT result) {
    FOR_EVERY (begin, part * LIST_PART_BYTES, row_bytes, stride * LIST_PART_BYTES) {
        int offset = begin + lane_id() * VECTOR;
        part_total<DTYPE, LIST_VECTORS> total;
        start_total(&total, start);
        FOR_EVERY (first, 0, count, LIST_BATCH) {
            uint4 loaded[LIST_BATCH][LIST_VECTORS];
#pragma unroll
            for (int nth = 0; nth < LIST_BATCH; nth++)
                load_part<ALIGNED, LIST_VECTORS>(loaded[nth], list.rows[first + nth].row, offset,
                                                 first + nth < count ? row_bytes : 0);
#pragma unroll
            for (int nth = 0; nth < LIST_BATCH; nth++) {
                if (first + nth >= count)
                    break;
                summand row = list.rows[first + nth];
                add_to_total(&total, row.weight, loaded[nth]);
                if (row.base < 0)
                    continue;
                store_total<ALIGNED>(&total, result(row.base, list.offsets[first + nth]), offset,
                                     row_bytes);
                start_total(&total, start);
            }
        }
    }
}

#endif
