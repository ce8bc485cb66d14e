#include "bench/copy_kernel.h"

#include "device/gpu.h"

constexpr int THREADS = 256;

static __global__ void copy_kernel(copy_range first, copy_range second) {
    size_t at = (size_t)blockIdx.x * THREADS + threadIdx.x;
    if (at < first.bytes / sizeof(uint4))
        ((uint4 *)first.to)[at] = ((const uint4 *)first.from)[at];
    if (at < second.bytes / sizeof(uint4))
        ((uint4 *)second.to)[at] = ((const uint4 *)second.from)[at];
}

epf_status launch_copy_kernel(copy_range first, copy_range second, epf_stream stream) {
    int64_t vectors = epf_max((int64_t)first.bytes, (int64_t)second.bytes) / (int64_t)sizeof(uint4);
    epf_launch_config config = {epf_div_up(vectors, THREADS), THREADS};
    return launch_kernel("the kernel that copies", copy_kernel, config, stream, first, second);
}
