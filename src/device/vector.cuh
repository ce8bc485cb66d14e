// Vectors of 16 bytes, and their elements as floats.
#ifndef EPF_DEVICE_VECTOR_CUH
#define EPF_DEVICE_VECTOR_CUH

#include "device/ptx.cuh"

constexpr int VECTOR = sizeof(uint4);
constexpr int WARP_VECTOR = WARP * VECTOR;

template <epf_dtype DTYPE>
constexpr int ELEMENT_BYTES = DTYPE == EPF_BYTE      ? 1
                              : DTYPE == EPF_FLOAT32 ? 4
                                                     : 2;

template <epf_dtype DTYPE>
constexpr int VECTOR_ELEMENTS = VECTOR / ELEMENT_BYTES<DTYPE>;

template <epf_dtype DTYPE>
EPF_DEVICE void unpack(uint4 vector, float *values) {
    const uint32_t words[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
    for (int at = 0; at < 4; at++) {
        if (DTYPE == EPF_FLOAT32) {
            values[at] = __uint_as_float(words[at]);
        } else if (DTYPE == EPF_BFLOAT16) {
            values[2 * at] = __uint_as_float(words[at] << 16);
            values[2 * at + 1] = __uint_as_float(words[at] & 0xffff0000u);
        } else {
            float2 pair = unpack_fp16(words[at]);
            values[2 * at] = pair.x;
            values[2 * at + 1] = pair.y;
        }
    }
}

template <epf_dtype DTYPE>
EPF_DEVICE uint4 pack(const float *values) {
    uint32_t words[4];
#pragma unroll
    for (int at = 0; at < 4; at++) {
        if (DTYPE == EPF_FLOAT32)
            words[at] = __float_as_uint(values[at]);
        else if (DTYPE == EPF_BFLOAT16)
            words[at] = pack_bf16(values[2 * at], values[2 * at + 1]);
        else
            words[at] = pack_fp16(values[2 * at], values[2 * at + 1]);
    }
    return {words[0], words[1], words[2], words[3]};
}

// The FP8 scale of the block that neighbouring lanes hold, COUNT `values` each. It turns their
// infinities into NaN, which the maximum ignores. Every lane of the warp calls it.
template <int COUNT>
EPF_DEVICE epf_fp8_scale find_block_scale(float *values, bool power_of_two) {
    float amax = 0.0f;
#pragma unroll
    for (int at = 0; at < COUNT; at++) {
        values[at] = fmaf(values[at], 0.0f, values[at]);
        amax = fmaxf(amax, fabsf(values[at]));
    }
#pragma unroll
    for (int mask = 1; mask < EPF_FP8_BLOCK / COUNT; mask *= 2)
        amax = fmaxf(amax, warp_shuffle_xor(amax, mask));
    return epf_fp8_block_scale(amax, power_of_two);
}

EPF_DEVICE uint32_t pack_fp8(const float *four, float multiplier) {
    return pack_fp8(four[0] * multiplier, four[1] * multiplier) |
           pack_fp8(four[2] * multiplier, four[3] * multiplier) << 16;
}

#endif
