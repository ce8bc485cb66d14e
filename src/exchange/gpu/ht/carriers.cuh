// The two ways in which a warp of high-throughput dispatch carries a part of a row to its places:
// through registers, or through shared memory by the copy engine.
//
// pick_up starts the load, and put_down stores it at the place `to` of each lane that `has_place`.
// settle goes between a warp's rows and a flag, on either side of it.
#ifndef EPF_EXCHANGE_GPU_HT_CARRIERS_CUH
#define EPF_EXCHANGE_GPU_HT_CARRIERS_CUH

#include "exchange/gpu/pieces.cuh"

EPF_DEVICE place warp_read_place(place mine, int lane) {
    return {warp_read_pointer(mine.row, lane), warp_read_pointer(mine.scales, lane),
            warp_read(mine.scale_stride, lane)};
}

// ---- Registers ----

// 64 KiB in flight for each SM.
constexpr int CARRIED = 8;

template <epf_dtype FORM, bool ALIGNED>
struct register_carrier {
    piece<CARRIED> loaded;
};

template <epf_dtype FORM, bool ALIGNED>
EPF_DEVICE int parts_to_carry(register_carrier<FORM, ALIGNED> *, const epf_payload *payload) {
    return parts_of_row<FORM, CARRIED>(payload);
}

template <epf_dtype FORM, bool ALIGNED>
EPF_DEVICE void pick_up(register_carrier<FORM, ALIGNED> *carrier, const epf_payload *payload,
                        place from, int part) {
    carrier->loaded = load_piece<FORM, ALIGNED, CARRIED>(payload, from, part);
}

template <epf_dtype FORM, bool ALIGNED>
EPF_DEVICE void put_down(register_carrier<FORM, ALIGNED> *carrier, const epf_payload *payload,
                         int part, place to, bool has_place) {
    auto encoded = encode_piece<FORM, CARRIED>(payload, &carrier->loaded, part);
#pragma unroll 1
    for (unsigned lanes = warp_ballot(has_place); lanes; lanes &= lanes - 1)
        store_piece<FORM, ALIGNED, CARRIED>(payload, &encoded, part,
                                            warp_read_place(to, lowest_lane(lanes)));
}

template <epf_dtype FORM, bool ALIGNED>
EPF_DEVICE void settle(register_carrier<FORM, ALIGNED> *) {}

// ---- The copy engine. Scales are too small for it, and go through registers with the first part.
// ----

struct engine_carrier {
    char *buffer;
    uint64_t *arrival;
    int part_bytes;
    int parity; // of the phase that the next load ends
    place from;
};

// Gives the bytes of a part, or 0 if these rows need the registers, or `kernel` was compiled for an
// earlier GPU than Hopper, whatever it now runs on.
static inline epf_status plan_engine_parts(const void *kernel, const epf_payload *payload,
                                           int *part_bytes) {
    // The rest of shared memory is for a round's tables, and the first-level cache.
    constexpr int RESERVED_BYTES = 32 << 10;
    cudaFuncAttributes compiled;
    int shared_bytes = 0;
    *part_bytes = 0;
    if (payload->quantization || !payload->aligned || !payload->data_bytes)
        return EPF_OK;
    EPF_CUDA_TRY(cudaFuncGetAttributes(&compiled, kernel));
    EPF_TRY(epf_device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, &shared_bytes));
    if (compiled.ptxVersion < 90)
        return EPF_OK;
    int room = (shared_bytes - RESERVED_BYTES) / (WARPS * EPF_ROW_ALIGNMENT) * EPF_ROW_ALIGNMENT;
    int64_t parts = epf_div_up(payload->data_bytes, room);
    *part_bytes = (int)epf_round_up(epf_div_up(payload->data_bytes, parts), EPF_ROW_ALIGNMENT);
    return EPF_OK;
}

// `buffers` has `part_bytes` for each warp.
EPF_DEVICE engine_carrier start_engine_carrier(char *buffers, int part_bytes) {
    __shared__ uint64_t arrivals[WARPS];
    if (lane_id() == 0)
        init_arrival(&arrivals[warp_id()]);
    order_bulk_copies();
    warp_sync();
    return {buffers + warp_id() * part_bytes, &arrivals[warp_id()], part_bytes};
}

EPF_DEVICE int parts_to_carry(engine_carrier *carrier, const epf_payload *payload) {
    return (payload->data_bytes + carrier->part_bytes - 1) / carrier->part_bytes;
}

EPF_DEVICE int bytes_of_part(const engine_carrier *carrier, const epf_payload *payload, int part) {
    return min(carrier->part_bytes, payload->data_bytes - part * carrier->part_bytes);
}

EPF_DEVICE void pick_up(engine_carrier *carrier, const epf_payload *payload, place from, int part) {
    await_bulk_store_reads();
    warp_sync();
    if (lane_id() == 0)
        bulk_load(carrier->buffer, from.row + part * carrier->part_bytes,
                  bytes_of_part(carrier, payload, part), carrier->arrival);
    carrier->from = from;
}

EPF_DEVICE void copy_scales(const epf_payload *payload, place from, place to, bool has_place) {
    constexpr int AT_ONCE = 2;
    FOR_EVERY (first, 0, payload->scale_count, AT_ONCE * WARP) {
        uint32_t scales[AT_ONCE];
#pragma unroll
        for (int at = 0, scale = first + lane_id(); at < AT_ONCE; at++, scale += WARP)
            scales[at] =
                scale < payload->scale_count
                    ? load_scale(from.scales + scale * from.scale_stride, payload->scale_bytes)
                    : 0;
#pragma unroll 1
        for (unsigned lanes = warp_ballot(has_place); lanes; lanes &= lanes - 1) {
            place target = warp_read_place(to, lowest_lane(lanes));
#pragma unroll
            for (int at = 0, scale = first + lane_id(); at < AT_ONCE; at++, scale += WARP)
                if (scale < payload->scale_count)
                    store_scale(target.scales + scale * target.scale_stride, payload->scale_bytes,
                                scales[at]);
        }
    }
}

EPF_DEVICE void put_down(engine_carrier *carrier, const epf_payload *payload, int part, place to,
                         bool has_place) {
    if (part == 0)
        copy_scales(payload, carrier->from, to, has_place);
    // This waits only for the GPU's own memory system, so it needs no deadline.
    while (!has_bulk_loaded(carrier->arrival, carrier->parity)) {
    }
    carrier->parity ^= 1;
    if (has_place)
        bulk_store(to.row + part * carrier->part_bytes, carrier->buffer,
                   bytes_of_part(carrier, payload, part));
}

EPF_DEVICE void settle(engine_carrier *) {
    await_bulk_stores();
    order_bulk_copies();
}

#endif
