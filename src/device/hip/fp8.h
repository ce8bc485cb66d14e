// core/fp8.h's conversions without branches, which cost a wave many instructions each.
//
// gfx942's FP8 instructions are for the FNUZ form, in which the same bits stand for half the value
// and 0x80 is NaN. So none is used, and the codes are OCP's E4M3 as on every other back end.
#ifndef EPF_DEVICE_HIP_FP8_H
#define EPF_DEVICE_HIP_FP8_H

#include "core/fp8.h"

EPF_INLINE uint32_t epf_hip_float_to_fp8(float value) {
    const uint32_t most = epf_float_bits(EPF_FP8_MAX), least_normal = epf_float_bits(0x1p-6f);
    uint32_t magnitude = epf_float_bits(value) & 0x7fffffffu;
    uint32_t held = magnitude < most ? magnitude : most;
    uint32_t subnormal = epf_float_bits(epf_bits_float(held) + 0x1p14f) & 0xfu;
    uint32_t normal = (held - (120u << 23) + 0x7ffffu + ((held >> 20) & 1u)) >> 20;
    uint32_t sign = (epf_float_bits(value) >> 24) & 0x80u;
    uint32_t code = sign | (held < least_normal ? subnormal : normal);
    return magnitude < 0x7f800000u ? code : EPF_FP8_NAN;
}

// Of the lowest byte.
EPF_INLINE float epf_hip_fp8_to_float(uint32_t code) {
    uint32_t magnitude = code & 0x7fu;
    uint32_t subnormal = epf_float_bits((float)magnitude * 0x1p-9f);
    uint32_t normal = (magnitude << 20) + (120u << 23);
    uint32_t bits = (code & 0x80u) << 24 | (magnitude < 8 ? subnormal : normal);
    return epf_bits_float(magnitude == EPF_FP8_NAN ? 0x7fc00000u : bits);
}

#endif
