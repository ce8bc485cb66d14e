// A lane's N consecutive values of a row, loaded well ahead of their use.
#ifndef EPF_GATE_GPU_LANE_VALUES_CUH
#define EPF_GATE_GPU_LANE_VALUES_CUH

#include "gate/gpu/score.cuh"

// Elements in one aligned load.
constexpr int QUAD = 4;

enum row_format {
    QUADS_32, // fp32, in whole aligned quads
    QUADS_16, // fp16 or bf16, in whole aligned quads
    SINGLES   // any dtype, width and alignment
};

// Places from `count` on hold NaN.
template <int N, row_format FORMAT>
struct lane_values {
    unsigned words[FORMAT == QUADS_16 ? N / 2 : N];
};

// Tells the compiler what the format already says of the dtype.
template <row_format FORMAT>
EPF_DEVICE epf_dtype known_dtype(epf_dtype dtype) {
    if (FORMAT == QUADS_16)
        return dtype == EPF_BFLOAT16 ? EPF_BFLOAT16 : EPF_FLOAT16;
    return FORMAT == QUADS_32 ? EPF_FLOAT32 : dtype;
}

template <row_format FORMAT>
EPF_DEVICE bool is_padding(int place, int count) {
    return (FORMAT == SINGLES ? place : place / QUAD * QUAD) >= count;
}

template <int N, row_format FORMAT>
EPF_DEVICE void clear_values(lane_values<N, FORMAT> &values) {
#pragma unroll
    for (unsigned &word : values.words)
        word = NAN_BITS;
}

EPF_DEVICE const char *element_at(const void *data, epf_dtype dtype, int64_t index) {
    return (const char *)data + index * (dtype == EPF_FLOAT32 ? 4 : 2);
}

// Leaves the padding as it is.
template <int N, row_format FORMAT>
EPF_DEVICE void load_values(lane_values<N, FORMAT> &values, const void *data, epf_dtype dtype,
                            int count) {
#pragma unroll
    for (int place = 0; place < N; place += FORMAT == SINGLES ? 1 : QUAD) {
        if (place >= count)
            continue;
        if constexpr (FORMAT == QUADS_32) {
            uint4 quad = __ldg((const uint4 *)data + place / QUAD);
            memcpy(&values.words[place], &quad, sizeof quad);
        } else if constexpr (FORMAT == QUADS_16) {
            uint2 quad = __ldg((const uint2 *)data + place / QUAD);
            memcpy(&values.words[place / 2], &quad, sizeof quad);
        } else {
            values.words[place] = dtype == EPF_FLOAT32 ? __ldg((const unsigned *)data + place)
                                                       : __ldg((const uint16_t *)data + place);
        }
    }
}

template <int N, row_format FORMAT>
EPF_DEVICE unsigned half_at(const lane_values<N, FORMAT> &values, int place) {
    return FORMAT == SINGLES ? values.words[place] : values.words[place / 2] >> (place % 2 * 16);
}

template <int N, row_format FORMAT>
EPF_DEVICE void widen_values(const lane_values<N, FORMAT> &values, epf_dtype dtype,
                             float (&floats)[N]) {
    dtype = known_dtype<FORMAT>(dtype);
#pragma unroll
    for (int place = 0; place < N; place++) {
        if (dtype == EPF_FLOAT32)
            floats[place] = __uint_as_float(values.words[place % EPF_COUNT_OF(values.words)]);
        else if (dtype == EPF_BFLOAT16)
            floats[place] = __uint_as_float(half_at(values, place) << 16);
        else
            floats[place] = widen_fp16(half_at(values, place));
    }
}

template <int N, row_format FORMAT>
EPF_DEVICE void load_floats(float (&floats)[N], const void *data, epf_dtype dtype, int first,
                            int count) {
    lane_values<N, FORMAT> values;
    clear_values(values);
    load_values(values, element_at(data, known_dtype<FORMAT>(dtype), first), dtype, count);
    widen_values(values, dtype, floats);
}

#endif
