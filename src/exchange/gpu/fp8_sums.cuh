// Combine's rows as FP8. A lane has the codes of the elements that it would otherwise have, so the
// offsets here count the bytes of a row of DTYPE.
#ifndef EPF_EXCHANGE_GPU_FP8_SUMS_CUH
#define EPF_EXCHANGE_GPU_FP8_SUMS_CUH

#include "exchange/gpu/sums.cuh"

// The codes of one vector, four to a word.
template <epf_dtype DTYPE>
struct __align__(VECTOR_ELEMENTS<DTYPE>) vector_codes {
    uint32_t words[VECTOR_ELEMENTS<DTYPE> / 4];
};

template <int VECTORS>
struct rounded_part {
    uint4 vectors[VECTORS];
};

// Not inlined, since its callers' loops are unrolled. The whole warp calls it.
template <epf_dtype DTYPE, int VECTORS>
EPF_COLD void store_part_as_fp8(rounded_part<VECTORS> part, char *codes, char *scales, int offset,
                                int row_bytes) {
    constexpr int ELEMENTS = VECTOR_ELEMENTS<DTYPE>;
    vector_codes<DTYPE> encoded[VECTORS];
    float stored[VECTORS];
#pragma unroll
    for (int at = 0; at < VECTORS; at++) {
        float values[ELEMENTS];
        unpack<DTYPE>(part.vectors[at], values);
        epf_fp8_scale scale = find_block_scale<ELEMENTS>(values, false);
        stored[at] = scale.stored;
#pragma unroll
        for (int word = 0; word < ELEMENTS / 4; word++)
            encoded[at].words[word] = pack_fp8(values + 4 * word, scale.multiplier);
    }
#pragma unroll
    for (int at = 0; at < VECTORS; at++) {
        unsigned element = (unsigned)(offset + at * WARP_VECTOR) / ELEMENT_BYTES<DTYPE>;
        bool exists = at * WARP_VECTOR < row_bytes - offset;
        if (exists)
            *(vector_codes<DTYPE> *)(codes + element) = encoded[at];
        if (exists && element % EPF_FP8_BLOCK == 0)
            ((float *)scales)[element / EPF_FP8_BLOCK] = stored[at];
    }
}

// The total is rounded to DTYPE first, so the codes are those of the row that would otherwise go.
template <epf_dtype DTYPE, int VECTORS>
EPF_DEVICE void store_total_as_fp8(const part_total<DTYPE, VECTORS> *total, char *codes,
                                   char *scales, int offset, int row_bytes) {
    rounded_part<VECTORS> part;
#pragma unroll
    for (int at = 0; at < VECTORS; at++)
        part.vectors[at] = pack<DTYPE>(total->values[at]);
    store_part_as_fp8<DTYPE, VECTORS>(part, codes, scales, offset, row_bytes);
}

template <epf_dtype DTYPE>
struct coded_vector {
    vector_codes<DTYPE> codes;
    float scale;
};

// `offset` is that of the lane's first vector.
template <epf_dtype DTYPE, int VECTORS>
EPF_DEVICE void load_coded_part(coded_vector<DTYPE> *loaded, const char *codes, int scales_offset,
                                int offset, int row_bytes) {
    constexpr int WARP_ELEMENTS = WARP * VECTOR_ELEMENTS<DTYPE>;
    unsigned element = (unsigned)offset / ELEMENT_BYTES<DTYPE>;
    const float *scales = (const float *)(codes + scales_offset) + element / EPF_FP8_BLOCK;
#pragma unroll
    for (int at = 0; at < VECTORS; at++) {
        loaded[at] = {};
        if (at * WARP_VECTOR < row_bytes - offset)
            loaded[at] = {*(const vector_codes<DTYPE> *)(codes + element + at * WARP_ELEMENTS),
                          scales[at * (WARP_ELEMENTS / EPF_FP8_BLOCK)]};
    }
}

template <epf_dtype DTYPE, int VECTORS>
EPF_DEVICE void add_codes_to_total(part_total<DTYPE, VECTORS> *total, float weight,
                                   const coded_vector<DTYPE> *loaded) {
#pragma unroll
    for (int at = 0; at < VECTORS; at++) {
        float factor = weight * loaded[at].scale, *sums = total->values[at];
#pragma unroll
        for (int pair = 0; pair < VECTOR_ELEMENTS<DTYPE> / 2; pair++) {
            float2 codes =
                unpack_fp8((uint16_t)(loaded[at].codes.words[pair / 2] >> pair % 2 * 16));
            sums[2 * pair] = fmaf(factor, codes.x, sums[2 * pair]);
            sums[2 * pair + 1] = fmaf(factor, codes.y, sums[2 * pair + 1]);
        }
    }
}

#endif
