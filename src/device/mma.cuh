// The PTX of kernels built on mma.sync, from sm_80 on. Addresses in shared memory are those of
// `shared_address`.
#ifndef EPF_DEVICE_MMA_CUH
#define EPF_DEVICE_MMA_CUH

#include "device/ptx.cuh"

// ---- Asynchronous copies to shared memory (cp.async). Both sides are aligned to the size. Unless
// `exists`, they write zeros and read nothing. L2 also fetches the neighbouring bytes. ----

#define EPF_COPY_ASYNC(form)                                                                       \
    asm volatile("{ .reg .pred ignore; setp.eq.u32 ignore, %2, 0; cp.async." form ", ignore; }"    \
                 :                                                                                 \
                 : "r"(shared), "l"(global), "r"((uint32_t)exists)                                 \
                 : "memory")

EPF_DEVICE void copy_async_16(uint32_t shared, const void *global, bool exists) {
    EPF_COPY_ASYNC("cg.shared.global.L2::256B [%0], [%1], 16");
}

EPF_DEVICE void copy_async_4(uint32_t shared, const void *global, bool exists = true) {
    EPF_COPY_ASYNC("ca.shared.global.L2::128B [%0], [%1], 4");
}

#undef EPF_COPY_ASYNC

// Makes a group of this thread's copies since the last call. It may be empty.
EPF_DEVICE void commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all but this thread's latest PENDING groups.
template <int PENDING>
EPF_DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// ---- Loads from shared memory ----

EPF_DEVICE float load_shared_float(uint32_t shared) {
    float value;
    asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(shared) : "memory");
    return value;
}

EPF_DEVICE void load_shared(uint32_t (&words)[2], uint32_t shared) {
    asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];"
                 : "=r"(words[0]), "=r"(words[1])
                 : "r"(shared)
                 : "memory");
}

EPF_DEVICE void load_shared(uint32_t (&words)[4], uint32_t shared) {
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared)
                 : "memory");
}

// ldmatrix. Each lane names 16 bytes. `words[i]` is word lane % 4 of those that lane
// 8 * i + lane / 4 named.
EPF_DEVICE void load_matrices(uint32_t (&words)[4], uint32_t shared) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared)
                 : "memory");
}

// ---- Arithmetic on pairs of bf16, or else fp16, the first in the low half ----

// sums [16, 8] += a [16, 16] x b [16, 8]. With g = lane / 4 and t = lane % 4, a lane holds:
//     a[i]     row g + 8 * (i % 2), the two columns from 2 * t + 8 * (i / 2)
//     b[i]     the two rows from 2 * t + 8 * i, column g
//     sums[i]  row g + 8 * (i / 2), column 2 * t + i % 2
template <bool BF16>
EPF_DEVICE void mma_16x8x16(float (&sums)[4], const uint32_t (&a)[4], const uint32_t *b) {
#define EPF_MMA(type)                                                                              \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32"                     \
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                      \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
    if constexpr (BF16)
        EPF_MMA("bf16");
    else
        EPF_MMA("f16");
#undef EPF_MMA
}

// These three keep subnormal numbers.
EPF_DEVICE uint32_t fma_bf16(uint32_t a, uint32_t b, uint32_t c) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

EPF_DEVICE uint32_t max_bf16(uint32_t a, uint32_t b) {
    asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

// Multiplies both of `pair` by one half of `factors`, which the instruction selects at no cost.
template <bool BF16>
EPF_DEVICE uint32_t scale_pair(uint32_t pair, uint32_t factors, int half = 0) {
    uint32_t factor;
    if (half)
        asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high}; }"
            : "=r"(factor)
            : "r"(factors));
    else
        asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low}; }"
            : "=r"(factor)
            : "r"(factors));
    if constexpr (BF16) {
#if __CUDA_ARCH__ >= 900
        asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(factor));
#else
        pair = fma_bf16(pair, factor, 0x80008000); // adding -0 keeps the sign of a zero
#endif
    } else {
        asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(factor));
    }
    return pair;
}

// prmt. Each nibble of `selector` picks a byte: 0 to 3 of `low`, 4 to 7 of `high`. With 8 added,
// it picks eight copies of that byte's top bit.
EPF_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
    return low;
}

// Four E4M3 codes as fp16, exactly.
EPF_DEVICE void widen_fp8(uint32_t codes, uint32_t &first, uint32_t &second) {
#if EPF_CONVERTS_FP8
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
        "  cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(first), "=r"(second)
        : "r"(codes));
#else
    // Put in the low bits of fp16's exponent, a code stands for its value times 2^-8. Adding 1
    // carries only out of a NaN, and the carry becomes the exponent's top bit.
    constexpr uint32_t TWO_TO_8 = 0x5c00;
    uint32_t magnitudes = codes & 0x7f7f7f7f;
    magnitudes |= (magnitudes + 0x01010101) & 0x80808080;
    first = permute_bytes(magnitudes, 0, 0x4140) << 7;
    second = permute_bytes(magnitudes, 0, 0x4342) << 7;
    first = scale_pair<false>(first | (permute_bytes(codes, 0, 0x1404) & 0x80008000), TWO_TO_8);
    second = scale_pair<false>(second | (permute_bytes(codes, 0, 0x3424) & 0x80008000), TWO_TO_8);
#endif
}

#endif
