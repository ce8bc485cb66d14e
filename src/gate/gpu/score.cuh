// From logits to scores, and from keys to ranks.
#ifndef EPF_GATE_GPU_SCORE_CUH
#define EPF_GATE_GPU_SCORE_CUH

#include "device/ptx.cuh"
#include "gate/problem.h"

#include <cuda_fp16.h>
#include <float.h>

constexpr unsigned SIGN_BIT = 0x80000000u;
// A NaN in fp32, and in each half a NaN in fp16 and in bf16.
constexpr unsigned NAN_BITS = 0xffffffffu;

// A rank is a key as an unsigned integer in the same order. NaN is below every number, and below
// that come experts that are out of the race.
constexpr unsigned RANK_OUT = 0;
constexpr unsigned RANK_NAN = 1;

// The bits of a float, changed so that they order as it does. `key` must not be -0, and must come
// from an addition, which leaves one pattern for NaN: the one that orders highest.
EPF_DEVICE unsigned order_of(float key) {
    unsigned bits = bits_of_result(key);
    return bits ^ ((unsigned)((int)bits >> 31) | SIGN_BIT);
}

EPF_DEVICE unsigned bits_of_order(unsigned order) {
    return order ^ (~(unsigned)((int)order >> 31) | SIGN_BIT);
}

// The offset wraps NaN round to RANK_NAN.
EPF_DEVICE unsigned rank_of(float key) {
    return order_of(key) + (RANK_NAN + 1);
}

// NaN for RANK_NAN and RANK_OUT.
EPF_DEVICE float key_of(unsigned rank) {
    return __uint_as_float(bits_of_order(rank - (RANK_NAN + 1)));
}

EPF_DEVICE unsigned rank_of_group(epf_group_score rule, unsigned best, unsigned second) {
    return rule == EPF_GROUP_SCORE_TOP2 ? rank_of(key_of(best) + key_of(second)) : best;
}

EPF_DEVICE float widen_fp16(unsigned bits) {
    return __half2float(__ushort_as_half((unsigned short)bits));
}

EPF_DEVICE float load_float(const void *data, epf_dtype dtype, int64_t index) {
    if (dtype == EPF_FLOAT32)
        return __ldg((const float *)data + index);
    unsigned bits = __ldg((const unsigned short *)data + index);
    return dtype == EPF_BFLOAT16 ? __uint_as_float(bits << 16) : widen_fp16(bits);
}

struct choice {
    int id;
    float logit;
};

// Softmax is exp(logit - max) * inverse_sum.
struct softmax_terms {
    float max;
    float inverse_sum;
};

// Every function from here on gives NaN for a NaN logit.

EPF_DEVICE float finite_logit(float logit) {
    return clamp_keeping_nan(logit, -FLT_MAX, FLT_MAX);
}

EPF_DEVICE float exp_times(float value, float factor) {
    return fast_exp2(value * (factor * 1.44269504f));
}

EPF_DEVICE float softmax_numerator(float logit, float row_max) {
    return exp_times(finite_logit(logit) - row_max, 1);
}

// `lane_max` is at least -FLT_MAX.
EPF_DEVICE float softmax_row_max(float lane_max) {
    return fminf(key_of(warp_max(rank_of(lane_max + 0.0f))), FLT_MAX);
}

// The best logit adds 1, so only a row of NaN sums to less.
EPF_DEVICE float softmax_inverse_sum(float lane_sum) {
    return fast_reciprocal(fmaxf(warp_sum(lane_sum), 1));
}

EPF_DEVICE float sigmoid(float logit) {
    return fast_reciprocal(1 + exp_times(logit, -1));
}

// With t = exp(-|x|), softplus(x) is max(x, 0) + t * ratio, where ratio = log(1 + t) / t comes
// from the series of atanh(t / (2 + t)). Below zero the root of t is taken in the exponent, so the
// score stays exact where softplus itself underflows.
EPF_DEVICE float sqrt_softplus(float logit) {
    float root = exp_times(fabsf(logit), -0.5f);
    float t = root * root;
    float inverse = fast_reciprocal(2 + t);
    float square = t * inverse * (t * inverse);
    float series = 2.0f / 13;
#pragma unroll
    for (int odd = 11; odd > 0; odd -= 2)
        series = fmaf(series, square, 2.0f / odd);
    float ratio = series * inverse;
    bool negative = logit < 0;
    return (negative ? root : 1) *
           fast_sqrt(negative ? ratio : fmaf(t, ratio, fminf(logit, FLT_MAX)));
}

// `terms` counts only for softmax.
EPF_DEVICE float score_of(const epf_gate_problem &problem, float logit, softmax_terms terms) {
    if (problem.needs_row_sum)
        return softmax_numerator(logit, terms.max) * terms.inverse_sum;
    return problem.args.score == EPF_SCORE_SIGMOID ? sigmoid(logit) : sqrt_softplus(logit);
}

#endif
