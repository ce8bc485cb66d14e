// The activation alone on CUDA. A thread takes COUNT neighbouring elements of the activation: 16
// bytes where sizes and addresses allow, and otherwise one element.
#include "experts/activation/activation.h"

#include "device/gpu.h"
#include "device/vector.cuh"
#include "experts/gpu/activation.cuh"

constexpr int THREADS = 256;
// Beyond this, blocks loop, so that few start in vain when most rows are spare.
constexpr int MOST_BLOCKS = 1 << 13;

// Both count `at` in runs of COUNT elements.
template <epf_dtype DTYPE, int COUNT>
EPF_DEVICE void load_run(const void *array, int64_t at, float *values) {
    if constexpr (COUNT > 1) {
        unpack<DTYPE>(((const uint4 *)array)[at], values);
    } else if constexpr (DTYPE == EPF_FLOAT32) {
        values[0] = ((const float *)array)[at];
    } else {
        uint32_t bits = ((const uint16_t *)array)[at];
        values[0] = DTYPE == EPF_BFLOAT16 ? __uint_as_float(bits << 16) : unpack_fp16(bits).x;
    }
}

template <epf_dtype DTYPE, int COUNT>
EPF_DEVICE void store_run(void *array, int64_t at, const float *values) {
    if constexpr (COUNT > 1)
        ((uint4 *)array)[at] = pack<DTYPE>(values);
    else if constexpr (DTYPE == EPF_FLOAT32)
        ((float *)array)[at] = values[0];
    else
        ((uint16_t *)array)[at] = (uint16_t)(DTYPE == EPF_BFLOAT16 ? pack_bf16(values[0], 0.0f)
                                                                   : pack_fp16(values[0], 0.0f));
}

// Replaces a gate and an up value with their gradients. Every rounding is spelt out, so that all
// instances of the kernel give the same bits.
EPF_DEVICE void differentiate_gated(const epf_gating &gating, float grad, float &gate, float &up) {
    constexpr float LOG2_E = 1.44269504089f;
    bool gate_is_cut = gate > gating.limit, up_is_cut = fabsf(up) > gating.limit;
    float held = gate_is_cut ? gating.limit : gate;
    float factor = __fadd_rn(clamp_keeping_nan(up, -gating.limit, gating.limit), gating.up_offset);
    float square = __fmul_rn(__fmul_rn(gating.cubic, held), held);
    float exponent = __fmul_rn(__fmul_rn(held, -LOG2_E), __fadd_rn(gating.linear, square));
    float share = fast_reciprocal(__fadd_rn(1.0f, fast_exp2(exponent)));
    float activated = __fmul_rn(held, share);
    float derivative =
        fmaf(fmaf(-activated, share, activated), fmaf(3.0f, square, gating.linear), share);
    gate = gate_is_cut ? 0.0f : __fmul_rn(__fmul_rn(grad, factor), derivative);
    up = up_is_cut ? 0.0f : __fmul_rn(grad, activated);
}

template <epf_dtype DTYPE, int COUNT, bool BACKWARD>
EPF_DEVICE void activate_ungated(const epf_activation_args &args, int64_t run) {
    float ups[COUNT], grads[COUNT];
    load_run<DTYPE, COUNT>(args.input, run, ups);
    if constexpr (BACKWARD)
        load_run<DTYPE, COUNT>(args.grad, run, grads);
#pragma unroll
    for (int at = 0; at < COUNT; at++) {
        if constexpr (BACKWARD)
            ups[at] = ups[at] <= 0.0f ? 0.0f : __fmul_rn(2.0f * ups[at], grads[at]);
        else
            ups[at] = squared_relu(ups[at]);
    }
    store_run<DTYPE, COUNT>(args.output, run, ups);
}

// The inputs are two runs: gates and ups, or if INTERLEAVED, some of both in each.
template <epf_dtype DTYPE, int COUNT, bool BACKWARD, bool INTERLEAVED>
EPF_DEVICE void activate_gated(const epf_activation_pass &pass, int64_t run, int64_t row_runs) {
    int64_t first = INTERLEAVED ? 2 * run : run + run / row_runs * row_runs;
    int64_t second = first + (INTERLEAVED ? 1 : row_runs);
    float inputs[2 * COUNT], hidden[COUNT]; // the activation, or its gradient
    load_run<DTYPE, COUNT>(pass.args.input, first, inputs);
    load_run<DTYPE, COUNT>(pass.args.input, second, inputs + COUNT);
    if constexpr (BACKWARD)
        load_run<DTYPE, COUNT>(pass.args.grad, run, hidden);
#pragma unroll
    for (int at = 0; at < COUNT; at++) {
        float &gate = inputs[INTERLEAVED ? 2 * at : at];
        float &up = inputs[INTERLEAVED ? 2 * at + 1 : COUNT + at];
        if constexpr (BACKWARD)
            differentiate_gated(pass.gating, hidden[at], gate, up);
        else
            hidden[at] = gated_activation(pass.gating, gate, up);
    }
    if constexpr (BACKWARD) {
        store_run<DTYPE, COUNT>(pass.args.output, first, inputs);
        store_run<DTYPE, COUNT>(pass.args.output, second, inputs + COUNT);
    } else {
        store_run<DTYPE, COUNT>(pass.args.output, run, hidden);
    }
}

template <epf_dtype DTYPE, int COUNT, bool BACKWARD>
static __global__
__launch_bounds__(THREADS) void activate_rows(const __grid_constant__ epf_activation_pass pass) {
    int64_t row_runs = pass.width / COUNT, runs = epf_activation_rows(&pass) * row_runs;
#pragma unroll 1
    for (int64_t run = blockIdx.x * THREADS + threadIdx.x; run < runs; run += gridDim.x * THREADS) {
        if (!pass.gated)
            activate_ungated<DTYPE, COUNT, BACKWARD>(pass.args, run);
        else if (pass.interleaved)
            activate_gated<DTYPE, COUNT, BACKWARD, true>(pass, run, row_runs);
        else
            activate_gated<DTYPE, COUNT, BACKWARD, false>(pass, run, row_runs);
    }
}

#define BOTH_PASSES(dtype, count)                                                                  \
    {                                                                                              \
        (const void *)activate_rows<dtype, count, false>,                                          \
            (const void *)activate_rows<dtype, count, true>                                        \
    }
#define KERNELS_OF(dtype)                                                                          \
    { BOTH_PASSES(dtype, 1), BOTH_PASSES(dtype, VECTOR_ELEMENTS<dtype>) }

// By dtype, whether a thread takes a vector, and whether the pass is the backward one.
static const void *const kernels[3][2][2] = {KERNELS_OF(EPF_FLOAT32), KERNELS_OF(EPF_FLOAT16),
                                             KERNELS_OF(EPF_BFLOAT16)};
static_assert(EPF_FLOAT16 == EPF_FLOAT32 + 1 && EPF_BFLOAT16 == EPF_FLOAT32 + 2);

epf_status epf_activate_gpu(const epf_activation_pass *pass, epf_stream stream) {
    const epf_activation_args *args = &pass->args;
    int vector_elements = VECTOR / epf_dtype_bytes(pass->dtype);
    uintptr_t addresses = (uintptr_t)args->input | (uintptr_t)args->grad | (uintptr_t)args->output;
    bool is_aligned = addresses % VECTOR == 0 && pass->width % vector_elements == 0;
    int64_t runs = args->rows * pass->width / (is_aligned ? vector_elements : 1);
    epf_launch_config config = {epf_min(epf_div_up(runs, THREADS), MOST_BLOCKS), THREADS};
    const void *kernel = kernels[pass->dtype - EPF_FLOAT32][is_aligned][args->grad != NULL];
    return launch_kernel("the experts' activation", kernel, config, stream, *pass);
}

epf_status epf_activate_gpu_preload(void) {
    return epf_gpu_preload(EPF_KERNEL_LIST(kernels), 0);
}
