// The phases of the end of a step, for the balancer's kernel and the rebalancer's. The grid has a
// thread for each layer and expert. Its last block to finish changes what the others have read.
#ifndef EPF_BALANCE_ROUTE_GPU_END_STEP_CUH
#define EPF_BALANCE_ROUTE_GPU_END_STEP_CUH

#include "balance/route/state.h"
#include "device/gpu.h"
#include "device/ptx.cuh"

constexpr int END_STEP_THREADS = 256;

static inline epf_launch_config end_step_launch(const epf_balancer_memory *memory) {
    epf_launch_config config = {
        epf_div_up((int64_t)memory->layers * memory->experts, END_STEP_THREADS), END_STEP_THREADS};
    config.pdl = memory->pdl;
    return config;
}

// Out of line, since a step without a switch takes as long as fetching its instructions.
static __device__ __noinline__ void switch_tables(const epf_balancer_memory &memory, int64_t step) {
    volatile epf_balancer_control *control = memory.control;
    if (threadIdx.x == 0)
        __threadfence_system(); // acquires the staged tables
    __syncthreads();
    for (int layer = 0; layer < memory.layers; layer++) {
        int words = memory.staged[layer] ? memory.table_words : 0;
        const uint64_t *__restrict__ from = memory.staged_tables + layer * memory.table_words;
        uint64_t *__restrict__ to = memory.tables + layer * memory.table_words;
#pragma unroll 4
        for (int at = threadIdx.x; at < words; at += END_STEP_THREADS)
            to[at] = from[at];
    }
    __syncthreads();
    for (int layer = threadIdx.x; layer < memory.layers; layer += END_STEP_THREADS)
        memory.staged[layer] = 0;
    __syncthreads();
    if (threadIdx.x == 0) {
        control->switched_step = step;
        __threadfence_system(); // hands the staged tables back
        control->switch_step = EPF_NO_SWITCH;
    }
}

// One thread of one block `decides`, so a request that arrives meanwhile switches all layers or
// none.
EPF_DEVICE void switch_if_due(const epf_balancer_memory &memory, bool decides, int64_t step,
                              bool forced) {
    const volatile epf_balancer_control *control = memory.control;
    if (__syncthreads_or(decides && epf_switch_is_due(control->switch_step, step, forced)))
        switch_tables(memory, step);
}

// A step's rows have pushed these out of the cache. Only hints, so they may precede the wait for
// the previous kernel.
EPF_DEVICE void prefetch_loads(const epf_balancer_memory &memory) {
    int at = blockIdx.x * END_STEP_THREADS + threadIdx.x;
    if (at >= memory.layers * memory.experts)
        return;
    prefetch_line_to_l2(memory.control);
    prefetch_line_to_l2(memory.counts + at);
    prefetch_line_to_l2(memory.window_loads + at);
    prefetch_line_to_l2(memory.decayed_loads + at);
}

// With the step that ends.
struct step_counts {
    int64_t steps, counted_steps;
};

EPF_DEVICE step_counts count_loads(const epf_balancer_memory &memory, const int32_t *gathered) {
    bool counted = !memory.control->paused;
    int64_t step = memory.control->step, counted_steps = memory.control->counted_steps;
    int at = blockIdx.x * END_STEP_THREADS + threadIdx.x;
    if (at < memory.layers * memory.experts) {
        if (counted) {
            epf_expert_load load =
                epf_count_step(&memory, (int)(counted_steps % memory.window), gathered, at);
            memory.window_loads[at] = load.window;
            memory.decayed_loads[at] = load.decayed;
        }
        memory.counts[at] = 0;
    }
    return {step + 1, counted_steps + counted};
}

// Follows a barrier after count_loads.
EPF_DEVICE void advance_step(const epf_balancer_memory &memory, step_counts next) {
    epf_balancer_control *control = memory.control;
    bool last = threadIdx.x == 0;
    if (last)
        __threadfence(); // Whoever sees the new step sees its loads.
    if (last && gridDim.x > 1) {
        last = atomicInc(&control->finished_blocks, gridDim.x - 1) == gridDim.x - 1;
        if (last)
            __threadfence();
    }
    if (last) {
        control->counted_steps = next.counted_steps;
        control->step = next.steps;
    }
    switch_if_due(memory, last, next.steps, false);
}

#endif
