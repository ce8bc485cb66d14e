#include "comm/nccl/watchdog.h"

// These kernels run on one stream, or in its order, so no two at once.
static __global__ void add_progress(volatile uint64_t *progress) {
    *progress = *progress + 1;
}

epf_status epf_add_progress(uint64_t *progress, epf_stream stream) {
    return launch_kernel("NCCL's progress count", add_progress, {1, 1}, stream, progress);
}
