#include "comm/nccl/watchdog.h"

// Marks are added on one stream, or in its order, so no two at once.
static __global__ void add_mark(volatile uint64_t *marks) {
    *marks = *marks + 1;
}

cudaError_t epf_add_mark(uint64_t *marks, cudaStream_t stream) {
    void *arguments[] = {&marks};
    return cudaLaunchKernel((const void *)add_mark, 1, 1, arguments, 0, stream);
}
