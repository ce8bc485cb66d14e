#include "bench/read_rate.h"

#include "device/gpu.h"

constexpr int THREADS = 256, LOADS = 8;

static __global__ void read_kernel(uint4 *memory) {
    const uint4 *own = memory + (size_t)blockIdx.x * THREADS * LOADS + threadIdx.x;
    unsigned bits = 0;
#pragma unroll
    for (int load = 0; load < LOADS; load++) {
        uint4 vector = __ldcs(own + load * THREADS);
        bits |= vector.x | vector.y | vector.z | vector.w;
    }
    // The memory is not zero, but the compiler cannot know, and so keeps the loads.
    if (bits == 0)
        memory->x = 0;
}

epf_status launch_read_kernel(void *memory, size_t bytes, epf_stream stream) {
    epf_launch_config config = {(int64_t)(bytes / sizeof(uint4) / THREADS / LOADS), THREADS};
    return launch_kernel("the kernel that reads", read_kernel, config, stream, (uint4 *)memory);
}
