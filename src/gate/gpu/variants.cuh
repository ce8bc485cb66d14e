// Which instance of the register kernel serves a problem. How a row is spread over lanes follows
// from E and the groups alone, so neither T nor an array's alignment changes the order of any sum.
#ifndef EPF_GATE_GPU_VARIANTS_CUH
#define EPF_GATE_GPU_VARIANTS_CUH

#include "device/gpu.h"
#include "gate/gpu/in_registers.cuh"

// The experts that a lane holds. A table of kernels has a row for each, by `kernel_variant`.
#if EPF_WARP == 64
#define FOR_EACH_WIDTH(ROW) ROW(4) ROW(8) ROW(12) ROW(16)
#else
#define FOR_EACH_WIDTH(ROW) ROW(4) ROW(8) ROW(12) ROW(16) ROW(32)
#endif

enum kernel_variant {
    SIGMOID_32,
    SORTED_32,
    SORTED_16,
    TAGGED_16,
    SORTED_SINGLES,
    VARIANT_COUNT
};

struct kernel_choice {
    int row; // negative if no register kernel fits
    int per_lane;
    int group_shift;
    kernel_variant variant;
};

static bool is_quad_aligned(const void *data, epf_dtype dtype) {
    return ((uintptr_t)data & (QUAD * epf_dtype_bytes(dtype) - 1)) == 0;
}

static kernel_variant variant_for(const epf_gate_problem *problem) {
    const epf_gate_args *args = &problem->args;
    if (problem->group_size % QUAD || args->logits_stride % QUAD ||
        !is_quad_aligned(args->logits, args->logits_dtype) ||
        !is_quad_aligned(args->bias, args->bias_dtype))
        return SORTED_SINGLES;
    if (args->logits_dtype == EPF_FLOAT32)
        return is_biased_sigmoid(*args) ? SIGMOID_32 : SORTED_32;
    return problem->ranks_logits && args->groups == 1 ? TAGGED_16 : SORTED_16;
}

static kernel_choice choose_kernel(const epf_gate_problem *problem) {
#define WIDTH(N) N,
    static const int widths[] = {FOR_EACH_WIDTH(WIDTH)};
#undef WIDTH
    // Each group gets the most lanes that it can, as a power of two.
    int shift = __builtin_ctz(WARP);
    while (shift >= 0 && problem->args.groups << shift > WARP)
        shift--;
    for (int row = 0; row < (int)EPF_COUNT_OF(widths); row++)
        if (shift >= 0 && !problem->args.ids_given && widths[row] << shift >= problem->group_size)
            return {row, widths[row], shift, variant_for(problem)};
    return {-1};
}

#endif
