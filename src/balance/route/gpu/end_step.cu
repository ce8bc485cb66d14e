// Ends a step, and switches plans.
#include "balance/route/gpu/end_step.cuh"
#include "balance/route/gpu/launch.h"

static __global__ void __launch_bounds__(END_STEP_THREADS)
    end_step(const __grid_constant__ epf_balancer_memory memory, const int32_t *gathered) {
    prefetch_loads(memory);
    grid_dependency_wait();
    step_counts next = count_loads(memory, gathered);
    __syncthreads();
    advance_step(memory, next);
}

static __global__ void __launch_bounds__(END_STEP_THREADS)
    force_switch(const __grid_constant__ epf_balancer_memory memory) {
    switch_if_due(memory, threadIdx.x == 0, memory.control->step, true);
}

epf_status epf_end_step_cuda(const epf_balancer_memory *memory, const int32_t *gathered,
                             epf_stream stream) {
    return launch_kernel("the end of a step", end_step, end_step_launch(memory), stream, *memory,
                         gathered);
}

epf_status epf_force_switch_cuda(const epf_balancer_memory *memory, epf_stream stream) {
    return launch_kernel("a switch of plans", force_switch, {1, END_STEP_THREADS}, stream, *memory);
}

epf_status epf_balancer_cuda_supports_pdl(bool *supported) {
    return epf_gpu_supports_pdl((const void *)end_step, supported);
}

epf_status epf_end_step_cuda_preload(void) {
    const void *kernels[] = {(const void *)end_step, (const void *)force_switch};
    return epf_gpu_preload(EPF_KERNEL_LIST(kernels), 0);
}
