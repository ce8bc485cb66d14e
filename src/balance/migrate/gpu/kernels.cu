// The end of a step with the control plane's part, and the sum of two replicas' gradients.
#include "balance/migrate/gpu/launch.h"
#include "balance/route/gpu/end_step.cuh"
#include "core/dtype.h"

constexpr int THREADS = 256;
constexpr int MOST_BLOCKS = 2048;
static_assert(END_STEP_THREADS * sizeof(uint32_t) <= sizeof(epf_control_state), "the prefetch");

// Out of line, since an idle step takes as long as fetching its instructions.
static __device__ __noinline__ void pass_messages(const epf_control_plane *plane,
                                                  epf_control_view view) {
    epf_control_pass_messages(plane, view, threadIdx.x, END_STEP_THREADS);
}

// The thread's mailbox is across PCIe, so that read is under way while the loads are counted.
static __global__ void __launch_bounds__(END_STEP_THREADS, 1)
    control_end_step(const __grid_constant__ epf_control_plane plane,
                     const __grid_constant__ epf_balancer_memory memory) {
    bool controls = blockIdx.x == 0 && threadIdx.x == 0;
    uint64_t seen_posted = controls ? load_relaxed(&plane.shared->posted) : 0;
    // For the next step's dispatch too, which sends the report.
    prefetch_line_to_l2((const uint32_t *)plane.state + threadIdx.x);
    prefetch_loads(memory);
    grid_dependency_wait();
    epf_control_view view = epf_control_look(&plane);
    step_counts next = count_loads(memory, NULL);
    if (__syncthreads_or(controls && epf_control_has_work(view, seen_posted)))
        pass_messages(&plane, view);
    if (controls)
        epf_control_publish_steps(&plane, view, next.steps, next.counted_steps);
    advance_step(memory, next);
}

EPF_DEVICE uint16_t add_halves(uint32_t a, uint32_t b, epf_dtype dtype) {
    if (dtype == EPF_BFLOAT16)
        return (uint16_t)pack_bf16(epf_bits_float(a << 16) + epf_bits_float(b << 16), 0);
    float2 pair = unpack_fp16(a | b << 16);
    return (uint16_t)pack_fp16(pair.x + pair.y, 0);
}

// An element at a time, since a slot need be aligned to no more.
static __global__ void __launch_bounds__(THREADS)
    add(void *__restrict__ to, const void *__restrict__ from, int64_t elements, epf_dtype dtype) {
#pragma unroll 4
    for (int64_t at = blockIdx.x * THREADS + threadIdx.x; at < elements;
         at += gridDim.x * THREADS) {
        if (dtype == EPF_FLOAT32)
            ((float *)to)[at] += ((const float *)from)[at];
        else
            ((uint16_t *)to)[at] =
                add_halves(((uint16_t *)to)[at], ((const uint16_t *)from)[at], dtype);
    }
}

epf_status epf_control_end_step_cuda(const epf_control_plane *plane,
                                     const epf_balancer_memory *memory, epf_stream stream) {
    return launch_kernel("the end of a step", control_end_step, end_step_launch(memory), stream,
                         *plane, *memory);
}

epf_status epf_add_cuda(void *to, const void *from, int64_t elements, epf_dtype dtype,
                        epf_stream stream) {
    int64_t blocks = epf_min(epf_div_up(elements, THREADS), MOST_BLOCKS);
    return launch_kernel("a sum of replicas", add, {blocks, THREADS}, stream, to, from, elements,
                         dtype);
}

epf_status epf_migrate_cuda_preload(void) {
    const void *kernels[] = {(const void *)control_end_step, (const void *)add};
    return epf_gpu_preload(EPF_KERNEL_LIST(kernels), 0);
}
