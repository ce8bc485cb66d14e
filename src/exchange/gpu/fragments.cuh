// Moving dispatch's rows. A warp loads one part of a row, with a share of its scales, into a
// fragment in registers, quantises it to FP8 if asked, and stores it to any number of destinations.
//
// FORM is the dtype to quantise from, or EPF_BYTE to copy. A lane loads LOADS vectors.
#ifndef EPF_EXCHANGE_GPU_FRAGMENTS_CUH
#define EPF_EXCHANGE_GPU_FRAGMENTS_CUH

#include "exchange/gpu/vectors.cuh"
#include "exchange/row_ref.h"

// epf_input_row without its tests and its division, which the low-latency send cannot afford.
EPF_DEVICE epf_row_ref unchecked_input_row(const epf_payload *payload, int token) {
    const epf_scales *scales = &payload->input_scales;
    return {epf_row(payload->input, token), scales->data + token * scales->row_stride,
            scales->column_stride};
}

template <int VECTORS>
struct fragment {
    uint4 data[VECTORS];
    uint32_t scale;
};

template <epf_dtype FORM, int LOADS>
constexpr int STORES = LOADS / ELEMENT_BYTES<FORM>;

// A warp's vector of FP8 values spans this many scaling blocks. A UE8M0 word has those of four.
constexpr int WARP_BLOCKS = WARP_VECTOR / EPF_FP8_BLOCK, WORD_BLOCKS = 4;

template <epf_dtype FORM, int LOADS>
EPF_DEVICE int scales_in_part(const epf_payload *payload) {
    if (FORM == EPF_BYTE)
        return WARP;
    return STORES<FORM, LOADS> * (payload->quantization == EPF_QUANTIZE_FP8_UE8M0
                                      ? WARP_BLOCKS / WORD_BLOCKS
                                      : WARP_BLOCKS);
}

// At least 1, so that an empty row still has a warp to handle its flag and metadata.
template <epf_dtype FORM, int LOADS>
EPF_INLINE int parts_of_row(const epf_payload *payload) {
    constexpr unsigned PART_BYTES = STORES<FORM, LOADS> * WARP_VECTOR;
    int for_scales = FORM == EPF_BYTE ? (payload->scale_count + WARP - 1u) / WARP : 0;
    return (int)epf_max(epf_max((payload->data_bytes + PART_BYTES - 1) / PART_BYTES, for_scales),
                        1);
}

EPF_DEVICE uint32_t load_scale(const char *address, int bytes) {
    if (bytes == 4)
        return *(const uint32_t *)address;
    return bytes == 2 ? *(const uint16_t *)address : *(const uint8_t *)address;
}

EPF_DEVICE void store_scale(char *address, int bytes, uint32_t scale) {
    if (bytes == 4)
        *(uint32_t *)address = scale;
    else if (bytes == 2)
        *(uint16_t *)address = (uint16_t)scale;
    else
        *(uint8_t *)address = (uint8_t)scale;
}

// A part's first byte, clamped because a row with many scales has parts that hold no data.
EPF_DEVICE int part_offset(int part, int vectors) {
    return min(part, INT32_MAX / 2 / (vectors * WARP_VECTOR)) * vectors * WARP_VECTOR;
}

template <epf_dtype FORM, bool ALIGNED, int LOADS, reading READING = READ_ONCE>
EPF_DEVICE fragment<LOADS> load_fragment(const epf_payload *payload, epf_row_ref from, int part) {
    // A lane loads the RUN neighbouring vectors that make one vector of FP8 values.
    constexpr int RUN = ELEMENT_BYTES<FORM>;
    int row_bytes = FORM == EPF_BYTE ? payload->data_bytes : payload->input_bytes;
    int first = part_offset(part, LOADS) + lane_id() * RUN * VECTOR;
    fragment<LOADS> loaded;
#pragma unroll
    for (int at = 0; at < LOADS; at++)
        loaded.data[at] = load_vector < ALIGNED,
        RUN == 1 ? READING
                 : READ_HALVES > (from.row, first, at / RUN * RUN * WARP_VECTOR + at % RUN * VECTOR,
                                  row_bytes);
    int scale = part * WARP + lane_id();
    loaded.scale = 0;
    if (FORM == EPF_BYTE && scale < payload->scale_count)
        loaded.scale = load_scale(from.scales + scale * from.scale_stride, payload->scale_bytes);
    return loaded;
}

// Returns the lane's 16 FP8 values, and the scale that all lanes of its scaling block share.
template <epf_dtype FORM>
EPF_DEVICE uint4 quantize_vector(const uint4 *loaded, bool power_of_two, float *stored_scale) {
    float values[VECTOR];
#pragma unroll
    for (int at = 0; at < ELEMENT_BYTES<FORM>; at++)
        unpack<FORM>(loaded[at], values + at * VECTOR_ELEMENTS<FORM>);
    epf_fp8_scale scale = find_block_scale<VECTOR>(values, power_of_two);
    *stored_scale = scale.stored;
    uint32_t words[4];
#pragma unroll
    for (int at = 0; at < 4; at++)
        words[at] = pack_fp8(values + 4 * at, scale.multiplier);
    return {words[0], words[1], words[2], words[3]};
}

// Afterwards lane i holds the part's i-th scale.
template <epf_dtype FORM, int LOADS>
EPF_DEVICE fragment<STORES<FORM, LOADS>> encode_fragment(const epf_payload *payload,
                                                         const fragment<LOADS> *loaded, int part) {
    if constexpr (FORM == EPF_BYTE) {
        return *loaded;
    } else {
        constexpr int VECTORS = STORES<FORM, LOADS>;
        fragment<VECTORS> encoded = {};
#pragma unroll
        for (int at = 0; at < VECTORS; at++) {
            float scale;
            encoded.data[at] =
                quantize_vector<FORM>(loaded->data + at * ELEMENT_BYTES<FORM>,
                                      payload->quantization != EPF_QUANTIZE_FP8, &scale);
            scale = warp_shuffle(scale, lane_id() % WARP_BLOCKS * (WARP / WARP_BLOCKS));
            if (lane_id() / WARP_BLOCKS == at)
                encoded.scale = __float_as_uint(scale);
        }
        if (payload->quantization == EPF_QUANTIZE_FP8_UE8M0) {
            int block = part * VECTORS * WARP_BLOCKS + lane_id();
            uint32_t word = block * EPF_FP8_BLOCK < payload->hidden
                                ? epf_ue8m0(__uint_as_float(encoded.scale))
                                : 0;
            word <<= lane_id() % WORD_BLOCKS * 8;
            word |= warp_shuffle_xor(word, 1);
            word |= warp_shuffle_xor(word, 2);
            encoded.scale = warp_shuffle(word, lane_id() * WORD_BLOCKS % WARP);
        }
        return encoded;
    }
}

template <epf_dtype FORM, bool ALIGNED, int LOADS>
EPF_DEVICE void store_fragment(const epf_payload *payload,
                               const fragment<STORES<FORM, LOADS>> *encoded, int part,
                               epf_row_ref to) {
    constexpr int VECTORS = STORES<FORM, LOADS>;
    int first = part_offset(part, VECTORS) + lane_id() * VECTOR;
#pragma unroll
    for (int at = 0; at < VECTORS; at++)
        store_vector<ALIGNED>(to.row, first, at * WARP_VECTOR, payload->data_bytes,
                              encoded->data[at]);
    int scales = scales_in_part<FORM, LOADS>(payload);
    int scale = part * scales + lane_id();
    if (lane_id() < scales && scale < payload->scale_count)
        store_scale(to.scales + scale * to.scale_stride,
                    FORM == EPF_BYTE ? payload->scale_bytes : 4, encoded->scale);
}

// The first `warps` warps of each block zero the packed layout's alignment gaps.
template <bool ALIGNED>
EPF_COLD void zero_gaps(const epf_comm *comm, const epf_payload *payload,
                        const int32_t *expert_starts, const int32_t *expert_counts, int warps) {
    // The gaps' rows are assigned as one list, from the last warp down.
    int grid_warps = warps * gridDim.x, skipped = grid_warps - 1 - grid_warp();
    FOR_EVERY (expert, 0, comm->local_experts, 1) {
        int end = expert_starts[expert + 1];
        int64_t row = (int64_t)expert_starts[expert] + expert_counts[expert] + skipped;
        for (; row < end; row += grid_warps) {
            epf_row_ref gap = epf_output_row(payload, (int)row);
            warp_zero_row<ALIGNED>(gap.row, payload->data_bytes);
            FOR_LANES (scale, payload->scale_count)
                store_scale(gap.scales + scale * gap.scale_stride, payload->scale_bytes, 0);
        }
        skipped = (int)(row - end);
    }
}

#endif
