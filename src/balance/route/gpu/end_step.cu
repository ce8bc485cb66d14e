// Ends a step, and switches plans.
#include "balance/route/gpu/launch.h"
#include "device/gpu.h"

constexpr int THREADS = 256;

// One block decides, so a request that arrives meanwhile switches all layers or none.
EPF_DEVICE void switch_if_due(const epf_balancer_memory &memory, bool forced) {
    volatile epf_balancer_control *control = memory.control;
    bool due = threadIdx.x == 0 && epf_switch_is_due(control->switch_step, control->step, forced);
    if (due)
        __threadfence_system(); // acquires the staged tables
    if (!__syncthreads_or(due))
        return;
#pragma unroll 4
    for (int at = threadIdx.x; at < memory.layers * memory.table_words; at += THREADS)
        if (memory.staged[at / memory.table_words])
            memory.tables[at] = memory.staged_tables[at];
    __syncthreads();
    for (int layer = threadIdx.x; layer < memory.layers; layer += THREADS)
        memory.staged[layer] = 0;
    __syncthreads();
    if (threadIdx.x == 0) {
        control->switched_step = control->step;
        __threadfence_system(); // hands the staged tables back
        control->switch_step = EPF_NO_SWITCH;
    }
}

// A thread for each layer and expert. The last block to finish changes what the others have read.
static __global__ void __launch_bounds__(THREADS)
    end_step(const __grid_constant__ epf_balancer_memory memory, const int32_t *gathered) {
    epf_balancer_control *control = memory.control;
    bool counted = !control->paused;
    int64_t counted_steps = control->counted_steps;
    int at = blockIdx.x * THREADS + threadIdx.x;
    if (at < memory.layers * memory.experts) {
        if (counted) {
            epf_expert_load load =
                epf_count_step(&memory, (int)(counted_steps % memory.window), gathered, at);
            memory.window_loads[at] = load.window;
            memory.decayed_loads[at] = load.decayed;
        }
        memory.counts[at] = 0;
    }
    __syncthreads();
    bool last = false;
    if (threadIdx.x == 0) {
        __threadfence(); // Whoever sees the new step sees its loads.
        last = atomicInc(&control->finished_blocks, gridDim.x - 1) == gridDim.x - 1;
    }
    if (last) {
        __threadfence();
        control->counted_steps = counted_steps + counted;
        control->step++;
    }
    if (__syncthreads_or(last))
        switch_if_due(memory, false);
}

static __global__ void __launch_bounds__(THREADS)
    force_switch(const __grid_constant__ epf_balancer_memory memory) {
    switch_if_due(memory, true);
}

epf_status epf_end_step_cuda(const epf_balancer_memory *memory, const int32_t *gathered,
                             epf_stream stream) {
    int64_t blocks = epf_div_up((int64_t)memory->layers * memory->experts, THREADS);
    return launch_kernel("the end of a step", end_step, {blocks, THREADS}, stream, *memory,
                         gathered);
}

epf_status epf_force_switch_cuda(const epf_balancer_memory *memory, epf_stream stream) {
    return launch_kernel("a switch of plans", force_switch, {1, THREADS}, stream, *memory);
}

epf_status epf_end_step_cuda_preload(void) {
    const void *kernels[] = {(const void *)end_step, (const void *)force_switch};
    return epf_gpu_preload(EPF_KERNEL_LIST(kernels), 0);
}
