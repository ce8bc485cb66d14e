// The experts' activations. All pass a NaN on.
#ifndef EPF_EXPERTS_GPU_ACTIVATION_CUH
#define EPF_EXPERTS_GPU_ACTIVATION_CUH

#include "device/ptx.cuh"
#include "experts/problem.h"

// Every rounding is spelt out, so that all instances of a kernel give the same bits.
EPF_DEVICE float gated_activation(const epf_gating &gating, float gate, float up) {
    constexpr float LOG2_E = 1.44269504089f;
    gate = gate > gating.limit ? gating.limit : gate;
    up = clamp_keeping_nan(up, -gating.limit, gating.limit);
    float slope = fmaf(__fmul_rn(gating.cubic * -LOG2_E, gate), gate, gating.linear * -LOG2_E);
    float sigmoid = fast_reciprocal(__fadd_rn(1.0f, fast_exp2(__fmul_rn(gate, slope))));
    return __fmul_rn(__fmul_rn(gate, sigmoid), __fadd_rn(up, gating.up_offset));
}

EPF_DEVICE float squared_relu(float up) {
    return up < 0.0f ? 0.0f : __fmul_rn(up, up);
}

#endif
