// Widening MXFP4 weights and their scales.
#ifndef EPF_EXPERTS_GPU_MXFP4_CUH
#define EPF_EXPERTS_GPU_MXFP4_CUH

#include "device/mma.cuh"

// Gives what widen_fp4 makes its value: 2^126 and 2^14.
template <bool BF16>
constexpr uint32_t FP4_TO_VALUE = BF16 ? 0x7e80 : 0x7400;
// None of these bits is set in a word of SMALL scales.
constexpr uint32_t LARGE_SCALE_BITS = 0x80808080;

// The two E2M1 codes of one byte, with their exponents in the lowest bits of the wider exponent.
// That gives their values, 0.5 included, times 2^-126 in bf16 and 2^-14 in fp16.
template <bool BF16>
EPF_DEVICE uint32_t widen_fp4(uint32_t codes, int byte) {
    // Each half gets its code in bits 4 to 7, and copies of the sign above them.
    uint32_t pair = permute_bytes(codes << 4, codes, 0xc480 + 0x1111 * byte);
    return BF16 ? pair << 2 & 0x81c081c0 : pair << 5 & 0x8e008e00;
}

// Two of a word's E8M0 scales as bf16. With SMALL they are below 128, and come out times 2^126.
template <bool SMALL>
EPF_DEVICE uint32_t widen_scales(uint32_t scales, int pair) {
    uint32_t factors = permute_bytes(scales, 0, 0x4140 + 0x202 * pair) << 7;
    if (SMALL)
        return factors + (126 << 7) * 0x10001;
    factors = max_bf16(factors, 0x00400040); // 0 stands for 2^-127
    return fma_bf16(factors, 0, factors);    // 255 stands for NaN, not infinity
}

#endif
