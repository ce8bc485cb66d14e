// What the two halves of low-latency combine share. A block lists the rows of all its sums; then
// each copy warp goes down the whole list for its own part of a row, with eight rows in flight.
#ifndef EPF_EXCHANGE_GPU_LL_SUMS_CUH
#define EPF_EXCHANGE_GPU_LL_SUMS_CUH

#include "exchange/gpu/fp8_sums.cuh"
#include "exchange/gpu/ll/common.cuh"

EPF_DEVICE int64_t token_slots_offset(const epf_sum *sum, int token) {
    return (int64_t)token * sum->slots * sum->wire_bytes;
}

constexpr int LIST_VECTORS = 2, LIST_BATCH = 8;
constexpr int LIST_PART_BYTES = LIST_VECTORS * WARP_VECTOR;
// A copy warp lists a row for each of its lanes, or one token's rows and addends.
constexpr int LIST_ROOM =
    COPY_WARPS * (WARP > EPF_MAX_TOPK + 2 ? WARP : EPF_MAX_TOPK + 2) + LIST_BATCH;

template <epf_dtype DTYPE>
using list_total = part_total<DTYPE, LIST_VECTORS>;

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

// How sum_list reads a lane's share of a row. `load` gets a `row_bytes` of 0 past the list's end.
template <epf_dtype DTYPE, bool ALIGNED>
struct plain_part {
    uint4 vectors[LIST_VECTORS];

    EPF_MEMBER void load(const epf_sum *, const char *row, int offset, int row_bytes) {
        load_part<ALIGNED, LIST_VECTORS>(vectors, row, offset, row_bytes);
    }

    EPF_MEMBER void add(const epf_sum *, summand row, int, list_total<DTYPE> *total) const {
        add_to_total(total, row.weight, vectors);
    }
};

// Rows of codes are listed by their address plus this, which no row of floats can have. The few
// others, the identity and the addends, are loaded only as they are added.
constexpr int CODES_MARK = 1;

template <epf_dtype DTYPE, bool ALIGNED>
struct coded_part {
    coded_vector<DTYPE> vectors[LIST_VECTORS];

    EPF_MEMBER void load(const epf_sum *sum, const char *row, int offset, int row_bytes) {
        load_coded_part<DTYPE, LIST_VECTORS>(vectors, row - CODES_MARK, epf_sum_scales_offset(sum),
                                             offset, (uintptr_t)row & CODES_MARK ? row_bytes : 0);
    }

    EPF_MEMBER void add(const epf_sum *sum, summand row, int offset,
                        list_total<DTYPE> *total) const {
        if ((uintptr_t)row.row & CODES_MARK) {
            add_codes_to_total(total, row.weight, vectors);
            return;
        }
        plain_part<DTYPE, ALIGNED> plain;
        plain.load(sum, row.row, offset, sum->row_bytes);
        plain.add(sum, row, offset, total);
    }
};

// Works through the list's first `count` rows, for the parts from `part` on at `stride`. Each sum
// goes to `store(total, base, at, offset)`, where `at` is its last row's place in the list.
template <epf_dtype DTYPE, typename PART, typename STORE>
EPF_DEVICE void sum_list(const epf_sum *sum, int count, float start, int part, int stride,
                         STORE store) {
    int row_bytes = sum->row_bytes;
    FOR_EVERY (begin, part * LIST_PART_BYTES, row_bytes, stride * LIST_PART_BYTES) {
        int offset = begin + lane_id() * VECTOR;
        list_total<DTYPE> total;
        start_total(&total, start);
        FOR_EVERY (first, 0, count, LIST_BATCH) {
            PART loaded[LIST_BATCH];
#pragma unroll
            for (int nth = 0; nth < LIST_BATCH; nth++)
                loaded[nth].load(sum, list.rows[first + nth].row, offset,
                                 first + nth < count ? row_bytes : 0);
#pragma unroll
            for (int nth = 0; nth < LIST_BATCH; nth++) {
                if (first + nth >= count)
                    break;
                summand row = list.rows[first + nth];
                loaded[nth].add(sum, row, offset, &total);
                if (row.base < 0)
                    continue;
                store(&total, row.base, first + nth, offset);
                start_total(&total, start);
            }
        }
    }
}

#endif
