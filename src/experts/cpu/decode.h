// From stored elements to fp32 vectors, two at a time, in whichever order is cheapest.
#ifndef EPF_EXPERTS_CPU_DECODE_H
#define EPF_EXPERTS_CPU_DECODE_H

#include "experts/cpu/mxfp4.h"
#include "experts/problem.h"
#include "gate/cpu/vector.h"

// For functions whose leading arguments are constants, so that each case gets its own loops.
#define SPECIALIZED static inline __attribute__((always_inline, unused))
// Unrolled, so that arrays with a constant `count` live in registers.
// NOLINTBEGIN(bugprone-macro-parentheses): `index` is a name
#define FOR_UNROLLED(index, count)                                                                 \
    _Pragma("GCC unroll 16") for (int index = 0; index < (count); index++)
// NOLINTEND(bugprone-macro-parentheses)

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

// PAIR elements: the even and the odd ones if their encoding is_split, else the two halves. A
// vector of FP8 codes makes two pairs, the `nth` of which has bytes nth and nth + 2 of each lane.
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

SPECIALIZED pair decode_bf16(words bits) {
    return (pair){{(floats)(bits << 16), (floats)(bits & 0xffff0000u)}};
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

typedef uint16_t shorts __attribute__((vector_size(4 * LANES)));

SPECIALIZED wide_halves half_of(wide_ints both, int nth) {
#if LANES == 16
    return nth ? _mm512_extracti64x4_epi64(both, 1) : _mm512_castsi512_si256(both);
#else
    return nth ? _mm256_extracti128_si256(both, 1) : _mm256_castsi256_si128(both);
#endif
}

// A code, sign-extended and shifted by 7, is an fp16 but for a copy of the sign in the exponent's
// top bit. Adding one to the code flips that copy only for NaN, so the sum's bit clears it for a
// number and sets it for NaN.
SPECIALIZED pair decode_fp8(words codes, int nth) {
    const __m128i by_byte = _mm_setr_epi8(0, 4, 8, 12, 2, 6, 10, 14, 1, 5, 9, 13, 3, 7, 11, 15);
    const int quarters = LANES / 4;
    wide_ints order = (wide_ints)(lane_numbers() % quarters * 4 + lane_numbers() / quarters);
#if LANES == 16
    __m512i sorted = _mm512_shuffle_epi8((__m512i)codes, _mm512_broadcast_i32x4(by_byte));
    sorted = _mm512_permutexvar_epi32(order, sorted);
#else
    __m256i sorted = _mm256_shuffle_epi8((__m256i)codes, _mm256_broadcastsi128_si256(by_byte));
    sorted = _mm256_permutevar8x32_epi32(sorted, order);
#endif
    shorts bits = (shorts)WIDE(cvtepi8_epi16)(half_of(sorted, nth)) << 7;
    bits ^= (bits + 0x80) & 0x4000;
    return (pair){
        {WIDE(cvtph_ps)(half_of((wide_ints)bits, 0)), WIDE(cvtph_ps)(half_of((wide_ints)bits, 1))}};
}

// Whether decode_normal_fp8 can take all of `count` vectors. Adding one wraps NaN round to the
// subnormals, so one test finds both, and with them the seven least normal magnitudes.
SPECIALIZED bool are_normal_fp8(const words *codes, int count) {
    const wide_ints one = WIDE(set1_epi8)(1), high_bits = WIDE(set1_epi8)(0x70);
#if LANES == 16
    __mmask64 normal = _mm512_test_epi8_mask(_mm512_add_epi8((__m512i)codes[0], one), high_bits);
    // With the intrinsic, GCC copies the mask before each test.
    FOR_UNROLLED (at, count - 1)
        __asm__("vptestmb %1, %2, %0%{%0%}"
                : "+Yk"(normal)
                : "v"(high_bits), "v"(_mm512_add_epi8((__m512i)codes[at + 1], one)));
    return _kortestc_mask64_u8(normal, normal);
#else
    __m256i least = high_bits;
    FOR_UNROLLED (at, count)
        least = _mm256_min_epu8(least, _mm256_add_epi8((__m256i)codes[at], one) & high_bits);
    return !_mm256_movemask_epi8(_mm256_cmpeq_epi8(least, _mm256_setzero_si256()));
#endif
}

// The result of decode_fp8 in half the instructions: a normal code's bits only move into a bf16's.
SPECIALIZED pair decode_normal_fp8(words codes, int nth) {
    wide_ints shifted = nth ? WIDE(srai_epi16)((wide_ints)codes, 4)
                            : WIDE(maddubs_epi16)(WIDE(set1_epi16)(1 << 4), (wide_ints)codes);
    return decode_bf16(((words)shifted & 0x87f087f0u) | 0x38003800u);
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

// For the code in the top byte of each lane.
SPECIALIZED floats decode_top_fp8(words codes) {
    ints magnitude = (ints)(codes >> 24 & 0x7f);
    floats subnormal = __builtin_convertvector(magnitude, floats) * (0x1p-9f / FP8_DIVISOR);
    ints bits = pick_ints(magnitude < 8, (ints)subnormal, (magnitude << 20) + (112 << 23));
    return (floats)((words)(bits | (magnitude == EPF_FP8_NAN)) | (codes & 0x80000000u));
}

SPECIALIZED pair decode_fp8(words codes, int nth) {
    return (pair){
        {decode_top_fp8(codes << (24 - 8 * nth)), decode_top_fp8(codes << (8 - 8 * nth))}};
}

SPECIALIZED pair decode_mxfp4(const char *data, const epf_mxfp4_values *values) {
    const uint8_t *codes = (const uint8_t *)data;
    const float *of = values->of_code;
    return (pair){{{of[codes[0] & 15], of[codes[1] & 15], of[codes[2] & 15], of[codes[3] & 15]},
                   {of[codes[0] >> 4], of[codes[1] >> 4], of[codes[2] >> 4], of[codes[3] >> 4]}}};
}

#endif

// For FP32, FP16 and BF16.
SPECIALIZED pair decode(encoding stored, const char *data) {
    if (stored == FP16)
        return (pair){
            {load_halves(data, EPF_FLOAT16), load_halves(data + sizeof(halves), EPF_FLOAT16)}};
    floats first = load_floats(data);
    if (stored == FP32)
        return (pair){{first, load_floats(data + sizeof first)}};
    return decode_bf16((words)first);
}

#endif
