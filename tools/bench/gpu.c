#include "bench/gpu.h"

#include "bench/bench.h"
#include "support/device.h"

#include <stdlib.h>

#if EPF_WITH_CUDA
#include <cuda_runtime_api.h>

static void require_cuda(cudaError_t error, const char *call) {
    if (error != cudaSuccess)
        bench_fail("%s: %s", call, cudaGetErrorString(error));
}
#define CUDA(call) require_cuda((call), #call)
#else
#pragma GCC diagnostic ignored "-Wunused-parameter"
#define CUDA(call) bench_fail("built without CUDA")
#endif

int gpu_sm_count(void) {
    int count = 0;
    CUDA(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, 0));
    return count;
}

// Each stream needs a hardware queue of its own, or a waiting kernel holds up the peer behind it.
#define GPU_QUEUES 32
#define GPU_QUEUES_TEXT "32"

int gpu_share(int ranks) {
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", GPU_QUEUES_TEXT, 1);
    bench_require(epf_device_count(EPF_BACKEND_CUDA, NULL));
    if (ranks > GPU_QUEUES)
        bench_fail("--ranks is %d; at most %d can run concurrently on one GPU", ranks, GPU_QUEUES);
    return gpu_sm_count() / ranks;
}

void *gpu_pinned_alloc(size_t bytes) {
    void *memory = NULL;
    CUDA(cudaMallocHost(&memory, bytes));
    return memory;
}

void gpu_pinned_free(void *memory) {
    CUDA(cudaFreeHost(memory));
}

void gpu_copy_async(void *to, const void *from, size_t bytes, epf_stream stream) {
    CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream));
}

gpu_mark **gpu_marks_create(int count) {
    gpu_mark **marks = device_alloc(EPF_BACKEND_CPU, count * sizeof(gpu_mark *));
    for (int at = 0; at < count; at++)
        CUDA(cudaEventCreate((cudaEvent_t *)&marks[at]));
    return marks;
}

void gpu_mark_record(gpu_mark *mark, epf_stream stream, bool capturing) {
    CUDA(cudaEventRecordWithFlags((cudaEvent_t)mark, stream,
                                  capturing ? cudaEventRecordExternal : cudaEventRecordDefault));
}

void gpu_marks_take(gpu_mark **marks, int count, double *times_us) {
    for (int at = 0; at < count; at++) {
        float milliseconds = 0;
        CUDA(cudaEventElapsedTime(&milliseconds, (cudaEvent_t)marks[0], (cudaEvent_t)marks[at]));
        times_us[at] = milliseconds * 1e3;
    }
    for (int at = 0; at < count; at++)
        CUDA(cudaEventDestroy((cudaEvent_t)marks[at]));
    free(marks);
}
