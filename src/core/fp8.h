// The FP8 E4M3 rule: one scale for each block of 128 channels, all arithmetic in fp32.
#ifndef EPF_CORE_FP8_H
#define EPF_CORE_FP8_H

#include "core/dtype.h"

#define EPF_FP8_BLOCK 128
#define EPF_FP8_MAX 448.0f
// The floor on a block's largest magnitude, which keeps an all-zero block's scale finite.
#define EPF_FP8_MIN_AMAX 1e-4f
#define EPF_FP8_NAN 0x7fu

typedef struct epf_fp8_scale {
    float stored;     // value = code * stored
    float multiplier; // code = round(value * multiplier)
} epf_fp8_scale;

// `amax` is the block's largest finite magnitude.
EPF_INLINE epf_fp8_scale epf_fp8_block_scale(float amax, bool power_of_two) {
    epf_fp8_scale scale;
    amax = amax > EPF_FP8_MIN_AMAX ? amax : EPF_FP8_MIN_AMAX;
    scale.stored = amax * (1.0f / EPF_FP8_MAX);
    if (power_of_two) {
        uint32_t exponent = (epf_float_bits(scale.stored) + 0x7fffffu) >> 23;
        scale.stored = epf_bits_float(exponent << 23);
        scale.multiplier = epf_bits_float((254u - exponent) << 23);
    } else {
        scale.multiplier = EPF_FP8_MAX / amax;
    }
    return scale;
}

EPF_INLINE uint8_t epf_ue8m0(float power_of_two) {
    return (uint8_t)(epf_float_bits(power_of_two) >> 23);
}

// Rounds to nearest even and saturates at 448; what is not finite becomes NaN.
EPF_INLINE uint8_t epf_float_to_fp8(float value) {
    uint32_t sign = (epf_float_bits(value) >> 24) & 0x80u;
    uint32_t magnitude = epf_float_bits(value) & 0x7fffffffu;
    if (magnitude >= 0x7f800000u)
        return EPF_FP8_NAN;
    if (magnitude >= epf_float_bits(EPF_FP8_MAX))
        return (uint8_t)(sign | 0x7eu);
    // Adding 2^14 leaves a subnormal's rounded bits at the bottom of the mantissa.
    if (magnitude < epf_float_bits(0x1p-6f))
        return (uint8_t)(sign | (epf_float_bits(epf_bits_float(magnitude) + 0x1p14f) & 0xfu));
    return (uint8_t)(sign | (magnitude - (120u << 23) + 0x7ffffu + ((magnitude >> 20) & 1u)) >> 20);
}

EPF_INLINE float epf_fp8_to_float(uint8_t code) {
    uint32_t sign = (uint32_t)(code & 0x80u) << 24;
    uint32_t magnitude = code & 0x7fu;
    if (magnitude == EPF_FP8_NAN)
        return epf_bits_float(0x7fc00000u);
    if (magnitude < 8)
        return epf_bits_float(sign | epf_float_bits((float)magnitude * 0x1p-9f));
    return epf_bits_float(sign | ((magnitude << 20) + (120u << 23)));
}

#endif
