// Launches gating alone.
#include "gate/gpu/launch.h"

#include "gate/gpu/in_shared.cuh"
#include "gate/gpu/variants.cuh"

template <int N, row_format FORMAT, rule_kind RULE>
static __global__ void __launch_bounds__(WARPS_PER_BLOCK *WARP, blocks_per_sm(N))
    gate_in_registers(const __grid_constant__ epf_gate_problem problem, int group_shift,
                      warp_step step) {
    grid_dependency_wait();
    gate_rows<N, FORMAT, RULE>(problem, group_shift, step);
}

#define KERNELS(N)                                                                                 \
    {(const void *)gate_in_registers<N, QUADS_32, BIASED_SIGMOID>,                                 \
     (const void *)gate_in_registers<N, QUADS_32, ANY_RULE>,                                       \
     (const void *)gate_in_registers<N, QUADS_16, ANY_RULE>,                                       \
     (const void *)gate_in_registers<N, QUADS_16, TAGGED_RULE>,                                    \
     (const void *)gate_in_registers<N, SINGLES, ANY_RULE>},

static const void *const kernels[][VARIANT_COUNT] = {FOR_EACH_WIDTH(KERNELS)};
static const void *const shared_kernel = (const void *)gate_in_shared;

// Each block stays for its share of the tokens. Twice what the device holds at once is quickest:
// the second wave fills the gaps that the first leaves as it drains.
static epf_status count_blocks(int64_t wanted, int per_sm, unsigned *blocks) {
    int sms = 0;
    EPF_TRY(epf_gpu_get_attribute(EPF_GPU_SMS, &sms));
    *blocks = (unsigned)epf_min(wanted, 2 * sms * per_sm);
    return EPF_OK;
}

static epf_status launch_in_registers(const epf_gate_problem *problem, kernel_choice choice,
                                      epf_stream stream) {
    const epf_gate_args *args = &problem->args;
    unsigned blocks = 0;
    EPF_TRY(count_blocks(epf_div_up(args->tokens, WARPS_PER_BLOCK), blocks_per_sm(choice.per_lane),
                         &blocks));
    int64_t warps = epf_min(blocks * WARPS_PER_BLOCK, args->tokens);
    warp_step step = {(int)(args->tokens / (blocks * WARPS_PER_BLOCK)),
                      (int)(args->tokens % (blocks * WARPS_PER_BLOCK)),
                      warps * args->logits_stride * epf_dtype_bytes(args->logits_dtype),
                      warps * args->weights_stride,
                      warps * args->ids_stride * epf_dtype_bytes(args->ids_dtype)};
    epf_launch_config config = {blocks, WARPS_PER_BLOCK * WARP};
    config.pdl = problem->pdl;
    return launch_kernel("gating", kernels[choice.row][choice.variant], config, stream, *problem,
                         choice.group_shift, step);
}

static epf_status launch_in_shared(const epf_gate_problem *problem, epf_stream stream) {
    unsigned blocks = 0;
    EPF_TRY(count_blocks(problem->args.tokens, SHARED_BLOCKS_PER_SM, &blocks));
    return launch_kernel("gating", shared_kernel,
                         {blocks, WARP, (int)shared_rank_bytes(problem->args)}, stream, *problem);
}

epf_status epf_gate_cuda(const epf_gate_problem *problem, epf_stream stream) {
    kernel_choice choice = choose_kernel(problem);
    return choice.row >= 0 ? launch_in_registers(problem, choice, stream)
                           : launch_in_shared(problem, stream);
}

epf_status epf_gate_cuda_preload(void) {
    EPF_TRY(epf_gpu_preload(EPF_KERNEL_LIST(kernels), 0));
    return epf_gpu_preload({&shared_kernel, 1}, 0);
}
