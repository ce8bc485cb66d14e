// From stored elements to fp32 vectors, two at a time, in whichever order is cheapest.
#ifndef EPF_EXPERTS_CPU_DECODE_H
#define EPF_EXPERTS_CPU_DECODE_H

#include "experts/cpu/mxfp4.h"
#include "experts/problem.h"
#include "gate/cpu/vector.h"

// For functions whose leading arguments are constants, so that each case gets its own loops.
#define SPECIALIZED static inline __attribute__((always_inline, unused))

#define PAIR (INT64_C(2) * LANES)
// decode_fp8 gives a code's value divided by this, the difference between the biases of E4M3 and
// fp16.
#define FP8_DIVISOR 256.0f

typedef enum encoding {
    FP32,
    FP16,
    BF16,
    FP8,
    MXFP4
} encoding;

// PAIR elements: the even and the odd ones if their encoding is_split, else the two halves.
typedef struct pair {
    floats parts[2];
} pair;

SPECIALIZED bool is_split(encoding stored) {
    return stored == BF16 || stored == MXFP4;
}

SPECIALIZED encoding encoding_of(epf_dtype dtype) {
    return dtype == EPF_BFLOAT16 ? BF16 : dtype == EPF_FLOAT16 ? FP16 : FP32;
}

SPECIALIZED int64_t bytes_of(encoding stored, int64_t elements) {
    return stored == MXFP4 ? elements / 2 : elements * (stored == FP32 ? 4 : stored == FP8 ? 1 : 2);
}

SPECIALIZED floats load_halves(const char *data, epf_dtype dtype) {
    halves bits;
    memcpy(&bits, data, sizeof bits);
    return widen_halves(bits, dtype);
}

// The even and the odd elements of the two halves.
SPECIALIZED pair split(pair both) {
    floats a = both.parts[0], b = both.parts[1];
#if LANES == 16
    ints even = 2 * lane_numbers();
    return (pair){{_mm512_permutex2var_ps(a, (__m512i)even, b),
                   _mm512_permutex2var_ps(a, (__m512i)(even + 1), b)}};
#elif LANES == 8
    floats low = _mm256_permute2f128_ps(a, b, 0x20), high = _mm256_permute2f128_ps(a, b, 0x31);
    return (pair){{_mm256_shuffle_ps(low, high, 0x88), _mm256_shuffle_ps(low, high, 0xdd)}};
#else
    return (pair){{{a[0], a[2], b[0], b[2]}, {a[1], a[3], b[1], b[3]}}};
#endif
}

#if LANES > 4

// A code, sign-extended and shifted by 7, is an fp16 but for a copy of the sign in the exponent's
// top bit. Adding one to the code flips that copy only for NaN, so the sum's bit clears it for a
// number and sets it for NaN.
SPECIALIZED pair decode_fp8(const char *data) {
    typedef uint16_t wide_bits __attribute__((vector_size(4 * LANES)));
    wide_halves codes;
    memcpy(&codes, data, sizeof codes);
    wide_bits bits = (wide_bits)WIDE(cvtepi8_epi16)(codes) << 7;
    bits ^= (bits + 0x80) & 0x4000;
#if LANES == 16
    return (pair){{_mm512_cvtph_ps(_mm512_castsi512_si256((__m512i)bits)),
                   _mm512_cvtph_ps(_mm512_extracti64x4_epi64((__m512i)bits, 1))}};
#else
    return (pair){{_mm256_cvtph_ps(_mm256_castsi256_si128((__m256i)bits)),
                   _mm256_cvtph_ps(_mm256_extracti128_si256((__m256i)bits, 1))}};
#endif
}

// A permutation looks the codes up, and ignores the higher bits of its indices.
SPECIALIZED pair decode_mxfp4(const char *data, const epf_mxfp4_values *values) {
    floats table = load_floats(values->of_code);
#if LANES == 16
    words codes = (words)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)data));
    return (pair){{_mm512_permutexvar_ps((__m512i)codes, table),
                   _mm512_permutexvar_ps((__m512i)(codes >> 4), table)}};
#else
    // Only the magnitudes fit. The code is shifted onto them for its sign, and the table is changed
    // beforehand to cancel the three bits that come along.
    __m256i changed = (__m256i)((words)table ^ (words)lane_numbers() << 28);
    words low = (words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)data)), high = low >> 4;
    return (pair){
        {(floats)((words)_mm256_permutevar8x32_epi32(changed, (__m256i)low) ^ low << 28),
         (floats)((words)_mm256_permutevar8x32_epi32(changed, (__m256i)high) ^ high << 28)}};
#endif
}

#else

SPECIALIZED floats decode_four_fp8(const uint8_t *data) {
    ints codes = {data[0], data[1], data[2], data[3]}, magnitude = codes & 0x7f;
    floats subnormal = __builtin_convertvector(magnitude, floats) * (0x1p-9f / FP8_DIVISOR);
    ints bits = pick_ints(magnitude < 8, (ints)subnormal, (magnitude << 20) + (112 << 23));
    return (floats)((words)(bits | (magnitude == EPF_FP8_NAN)) | (words)codes >> 7 << 31);
}

SPECIALIZED pair decode_fp8(const char *data) {
    const uint8_t *codes = (const uint8_t *)data;
    return (pair){{decode_four_fp8(codes), decode_four_fp8(codes + LANES)}};
}

SPECIALIZED pair decode_mxfp4(const char *data, const epf_mxfp4_values *values) {
    const uint8_t *codes = (const uint8_t *)data;
    const float *of = values->of_code;
    return (pair){{{of[codes[0] & 15], of[codes[1] & 15], of[codes[2] & 15], of[codes[3] & 15]},
                   {of[codes[0] >> 4], of[codes[1] >> 4], of[codes[2] >> 4], of[codes[3] >> 4]}}};
}

#endif

// For all but MXFP4.
SPECIALIZED pair decode(encoding stored, const char *data) {
    if (stored == FP8)
        return decode_fp8(data);
    if (stored == FP16)
        return (pair){
            {load_halves(data, EPF_FLOAT16), load_halves(data + sizeof(halves), EPF_FLOAT16)}};
    floats first = load_floats(data);
    if (stored == FP32)
        return (pair){{first, load_floats(data + sizeof first)}};
    return (pair){{(floats)((words)first << 16), (floats)((words)first & 0xffff0000u)}};
}

#endif
