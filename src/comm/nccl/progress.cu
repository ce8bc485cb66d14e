#include "comm/nccl/watchdog.h"

// These kernels run on one stream, or in its order, so no two at once.
static __global__ void add_progress(volatile uint64_t *progress) {
    *progress = *progress + 1;
}

cudaError_t epf_add_progress(uint64_t *progress, cudaStream_t stream) {
    void *arguments[] = {&progress};
    return cudaLaunchKernel((const void *)add_progress, 1, 1, arguments, 0, stream);
}
