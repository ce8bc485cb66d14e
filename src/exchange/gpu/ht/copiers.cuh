// The two ways in which a warp of high-throughput dispatch copies a part of a row: through
// registers, or through shared memory with TMA.
//
// start_load begins the load, and finish_and_store writes it to `to` of each lane that `has_dst`.
// fence_copies orders a warp's copies with a flag: before writing one, and after reading one.
#ifndef EPF_EXCHANGE_GPU_HT_COPIERS_CUH
#define EPF_EXCHANGE_GPU_HT_COPIERS_CUH

#include "exchange/gpu/fragments.cuh"

EPF_DEVICE epf_row_ref warp_shuffle_row_ref(epf_row_ref mine, int lane) {
    return {warp_shuffle_pointer(mine.row, lane), warp_shuffle_pointer(mine.scales, lane),
            warp_shuffle(mine.scale_stride, lane)};
}

// ---- Registers ----

// 64 KiB in flight for each SM.
constexpr int COPY_VECTORS = 8;

template <epf_dtype FORM, bool ALIGNED>
struct register_copier {
    fragment<COPY_VECTORS> loaded;
};

template <epf_dtype FORM, bool ALIGNED>
EPF_DEVICE int parts_to_copy(register_copier<FORM, ALIGNED> *, const epf_payload *payload) {
    return parts_of_row<FORM, COPY_VECTORS>(payload);
}

template <epf_dtype FORM, bool ALIGNED>
EPF_DEVICE void start_load(register_copier<FORM, ALIGNED> *copier, const epf_payload *payload,
                           epf_row_ref from, int part) {
    copier->loaded = load_fragment<FORM, ALIGNED, COPY_VECTORS>(payload, from, part);
}

template <epf_dtype FORM, bool ALIGNED>
EPF_DEVICE void finish_and_store(register_copier<FORM, ALIGNED> *copier, const epf_payload *payload,
                                 int part, epf_row_ref to, bool has_dst) {
    auto encoded = encode_fragment<FORM, COPY_VECTORS>(payload, &copier->loaded, part);
    FOR_SET_LANES (lane, warp_ballot(has_dst))
        store_fragment<FORM, ALIGNED, COPY_VECTORS>(payload, &encoded, part,
                                                    warp_shuffle_row_ref(to, lane));
}

template <epf_dtype FORM, bool ALIGNED>
EPF_DEVICE void fence_copies(register_copier<FORM, ALIGNED> *) {}

// ---- TMA. Scales are too small for it, and go through registers with the first part ----

struct tma_copier {
    char *buffer;
    uint64_t *mbarrier;
    int part_bytes;
    int parity; // of the mbarrier phase that the next load ends
    epf_row_ref from;
};

// Gives the bytes of a part, or 0 if these rows need the registers, or `kernel` was compiled for an
// earlier GPU than Hopper, whatever it now runs on.
static inline epf_status plan_tma_parts(const void *kernel, const epf_payload *payload,
                                        int *part_bytes) {
    // The rest of shared memory is for a round's tables, and the first-level cache.
    constexpr int RESERVED_BYTES = 32 << 10;
    int capability = 0, shared_bytes = 0;
    *part_bytes = 0;
    if (payload->quantization || !payload->aligned || !payload->data_bytes)
        return EPF_OK;
    EPF_TRY(epf_gpu_compiled_for(kernel, &capability));
    EPF_TRY(epf_gpu_get_attribute(EPF_GPU_SHARED_BYTES, &shared_bytes));
    if (capability < 90)
        return EPF_OK;
    int room = (shared_bytes - RESERVED_BYTES) / (WARPS * EPF_ROW_ALIGNMENT) * EPF_ROW_ALIGNMENT;
    int64_t parts = epf_div_up(payload->data_bytes, room);
    *part_bytes = (int)epf_round_up(epf_div_up(payload->data_bytes, parts), EPF_ROW_ALIGNMENT);
    return EPF_OK;
}

// `buffers` has `part_bytes` for each warp.
EPF_DEVICE tma_copier start_tma_copier(char *buffers, int part_bytes) {
    __shared__ uint64_t mbarriers[WARPS];
    if (lane_id() == 0)
        mbarrier_init(&mbarriers[warp_id()]);
    tma_fence();
    warp_sync();
    return {buffers + warp_id() * part_bytes, &mbarriers[warp_id()], part_bytes};
}

EPF_DEVICE int parts_to_copy(tma_copier *copier, const epf_payload *payload) {
    return (payload->data_bytes + copier->part_bytes - 1) / copier->part_bytes;
}

EPF_DEVICE int bytes_of_part(const tma_copier *copier, const epf_payload *payload, int part) {
    return min(copier->part_bytes, payload->data_bytes - part * copier->part_bytes);
}

EPF_DEVICE void start_load(tma_copier *copier, const epf_payload *payload, epf_row_ref from,
                           int part) {
    tma_store_wait_read();
    warp_sync();
    if (lane_id() == 0)
        tma_load(copier->buffer, from.row + part * copier->part_bytes,
                 bytes_of_part(copier, payload, part), copier->mbarrier);
    copier->from = from;
}

EPF_DEVICE void copy_scales(const epf_payload *payload, epf_row_ref from, epf_row_ref to,
                            bool has_dst) {
    constexpr int AT_ONCE = 2;
    FOR_EVERY (first, 0, payload->scale_count, AT_ONCE * WARP) {
        uint32_t scales[AT_ONCE];
#pragma unroll
        for (int at = 0, scale = first + lane_id(); at < AT_ONCE; at++, scale += WARP)
            scales[at] =
                scale < payload->scale_count
                    ? load_scale(from.scales + scale * from.scale_stride, payload->scale_bytes)
                    : 0;
        FOR_SET_LANES (lane, warp_ballot(has_dst)) {
            epf_row_ref target = warp_shuffle_row_ref(to, lane);
#pragma unroll
            for (int at = 0, scale = first + lane_id(); at < AT_ONCE; at++, scale += WARP)
                if (scale < payload->scale_count)
                    store_scale(target.scales + scale * target.scale_stride, payload->scale_bytes,
                                scales[at]);
        }
    }
}

EPF_DEVICE void finish_and_store(tma_copier *copier, const epf_payload *payload, int part,
                                 epf_row_ref to, bool has_dst) {
    if (part == 0)
        copy_scales(payload, copier->from, to, has_dst);
    // This waits only for the GPU's own memory system, so it needs no deadline.
    while (!mbarrier_try_wait(copier->mbarrier, copier->parity)) {
    }
    copier->parity ^= 1;
    if (has_dst)
        tma_store(to.row + part * copier->part_bytes, copier->buffer,
                  bytes_of_part(copier, payload, part));
}

EPF_DEVICE void fence_copies(tma_copier *) {
    tma_store_wait();
    tma_fence();
}

#endif
