// Element types, and their scalar conversions on the host. Every narrowing rounds to nearest even.
#ifndef EPF_CORE_DTYPE_H
#define EPF_CORE_DTYPE_H

#include "core/common.h"

#include <string.h>

// 0 for a value that is no element type.
EPF_INLINE int epf_dtype_bytes(epf_dtype dtype) {
    switch (dtype) {
    case EPF_BYTE:
        return 1;
    case EPF_FLOAT16:
    case EPF_BFLOAT16:
        return 2;
    case EPF_FLOAT32:
    case EPF_INT32:
        return 4;
    case EPF_INT64:
        return 8;
    default:
        return 0;
    }
}

EPF_INLINE bool epf_dtype_is_float(epf_dtype dtype) {
    return dtype == EPF_FLOAT32 || dtype == EPF_FLOAT16 || dtype == EPF_BFLOAT16;
}

EPF_INLINE bool epf_dtype_is_id(epf_dtype dtype) {
    return dtype == EPF_INT32 || dtype == EPF_INT64;
}

static inline const char *epf_dtype_name(epf_dtype dtype) {
    static const char *const names[] = {"none", "float32", "float16", "bfloat16",
                                        "byte", "int32",   "int64"};
    return (size_t)dtype < EPF_COUNT_OF(names) ? names[dtype] : "unknown";
}

EPF_INLINE uint32_t epf_float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

EPF_INLINE float epf_bits_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

// NaN always narrows to this pattern, as it does in CUDA's instructions, so that all back ends
// give the same bytes.
#define EPF_NAN_16 0x7fffu

static inline float epf_bf16_to_float(uint16_t value) {
    return epf_bits_float((uint32_t)value << 16);
}

EPF_INLINE uint16_t epf_float_to_bf16(float value) {
    uint32_t bits = epf_float_bits(value);
    uint32_t rounded = (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
    return (uint16_t)((bits & 0x7fffffffu) > 0x7f800000u ? EPF_NAN_16 : rounded);
}

static inline float epf_fp16_to_float(uint16_t value) {
    uint32_t sign = (uint32_t)(value & 0x8000u) << 16;
    uint32_t magnitude = value & 0x7fffu;
    if (magnitude >= 0x7c00u)
        return epf_bits_float(sign | 0x7f800000u | magnitude << 13);
    if (magnitude < 0x0400u)
        return epf_bits_float(sign | epf_float_bits((float)magnitude * 0x1p-24f));
    return epf_bits_float(sign | ((magnitude << 13) + (112u << 23)));
}

static inline uint16_t epf_float_to_fp16(float value) {
    uint32_t sign = (epf_float_bits(value) >> 16) & 0x8000u;
    uint32_t magnitude = epf_float_bits(value) & 0x7fffffffu;
    if (magnitude > 0x7f800000u)
        return EPF_NAN_16;
    if (magnitude >= epf_float_bits(65520.0f))
        return (uint16_t)(sign | 0x7c00u);
    // Adding a half leaves a subnormal's rounded bits at the bottom of the mantissa.
    if (magnitude < epf_float_bits(0x1p-14f))
        return (uint16_t)(sign | (epf_float_bits(epf_bits_float(magnitude) + 0.5f) & 0x7ffu));
    return (uint16_t)(sign | (magnitude - (112u << 23) + 0xfffu + ((magnitude >> 13) & 1u)) >> 13);
}

static inline float epf_load_float(const void *data, epf_dtype dtype, int64_t index) {
    if (dtype == EPF_FLOAT32)
        return ((const float *)data)[index];
    uint16_t bits = ((const uint16_t *)data)[index];
    return dtype == EPF_BFLOAT16 ? epf_bf16_to_float(bits) : epf_fp16_to_float(bits);
}

static inline void epf_store_float(void *data, epf_dtype dtype, int64_t index, float value) {
    if (dtype == EPF_FLOAT32)
        ((float *)data)[index] = value;
    else
        ((uint16_t *)data)[index] =
            dtype == EPF_BFLOAT16 ? epf_float_to_bf16(value) : epf_float_to_fp16(value);
}

EPF_INLINE int64_t epf_load_id(const void *ids, epf_dtype dtype, int64_t index) {
    return dtype == EPF_INT64 ? ((const int64_t *)ids)[index] : ((const int32_t *)ids)[index];
}

EPF_INLINE void epf_store_id(void *ids, epf_dtype dtype, int64_t index, int32_t id) {
    if (dtype == EPF_INT64)
        ((int64_t *)ids)[index] = id;
    else
        ((int32_t *)ids)[index] = id;
}

#endif
