// The balancer's CUDA back end: its memory, and the device that each call runs on.
#include "balance/route/balancer.h"
#include "balance/route/gpu/launch.h"
#include "device/runtime.h"

#include <string.h>

// Host threads' copies pass through this much pinned memory at a time. A copy of pageable memory
// could hold up other threads' launches.
#define BUFFER_WORDS ((size_t)32768)

// Sets `status` to `work`, done on the balancer's device.
#define ON_DEVICE(status, balancer, work)                                                          \
    do {                                                                                           \
        int previous = 0;                                                                          \
        (status) = epf_cuda_enter((balancer)->config.device, &previous);                           \
        if ((status) == EPF_OK) {                                                                  \
            (status) = (work);                                                                     \
            epf_cuda_leave((balancer)->config.device, previous);                                   \
        }                                                                                          \
    } while (0)

// The same for work that waits, which by default would break any thread's graph capture.
#define BESIDE_CAPTURES(status, balancer, work)                                                    \
    do {                                                                                           \
        enum cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;                            \
        (void)cudaThreadExchangeStreamCaptureMode(&mode);                                          \
        ON_DEVICE(status, balancer, work);                                                         \
        (void)cudaThreadExchangeStreamCaptureMode(&mode);                                          \
    } while (0)

static epf_status allocate(epf_balancer *balancer, size_t bytes) {
    cudaStream_t stream = NULL;
    EPF_CUDA_TRY(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    balancer->copy_stream = stream;
    EPF_CUDA_TRY(cudaMallocHost(&balancer->copy_buffer, BUFFER_WORDS * sizeof(uint64_t)));
    EPF_CUDA_TRY(cudaMalloc(&balancer->block, bytes));
    EPF_CUDA_TRY(cudaMemsetAsync(balancer->block, 0, bytes, stream));
    EPF_CUDA_TRY(
        cudaMemsetAsync(balancer->block, 0xff, EPF_MAX_POSTED_IDS * sizeof(int32_t), stream));
    EPF_CUDA_TRY(cudaStreamSynchronize(stream));
    EPF_TRY(epf_route_cuda_preload());
    EPF_TRY(epf_gate_and_route_cuda_preload());
    return epf_end_step_cuda_preload();
}

static epf_status open_cuda(epf_balancer *balancer, size_t bytes) {
    int devices = 0;
    EPF_TRY(epf_cuda_device_count(&devices));
    EPF_REQUIRE(balancer->config.device >= 0 && balancer->config.device < devices,
                "device is %d; it must be from 0 to %d", balancer->config.device, devices - 1);
    epf_status status = EPF_OK;
    BESIDE_CAPTURES(status, balancer, allocate(balancer, bytes));
    return status;
}

static void close_cuda(epf_balancer *balancer) {
    int previous = 0;
    if (!balancer->copy_stream || epf_cuda_enter(balancer->config.device, &previous) != EPF_OK)
        return;
    (void)cudaDeviceSynchronize();
    (void)cudaFree(balancer->block);
    (void)cudaFreeHost(balancer->copy_buffer);
    (void)cudaStreamDestroy(balancer->copy_stream);
    epf_cuda_leave(balancer->config.device, previous);
}

static epf_status copy_words(const epf_balancer *balancer, uint64_t *to, const uint64_t *from,
                             size_t words, enum cudaMemcpyKind kind) {
    void *buffer = balancer->copy_buffer;
    bool to_device = kind == cudaMemcpyHostToDevice;
    for (size_t done = 0; done < words; done += BUFFER_WORDS) {
        size_t bytes = (words - done < BUFFER_WORDS ? words - done : BUFFER_WORDS) * sizeof *to;
        if (to_device)
            memcpy(buffer, from + done, bytes);
        EPF_CUDA_TRY(cudaMemcpyAsync(to_device ? to + done : buffer,
                                     to_device ? buffer : from + done, bytes, kind,
                                     balancer->copy_stream));
        EPF_CUDA_TRY(cudaStreamSynchronize(balancer->copy_stream));
        if (!to_device)
            memcpy(to + done, buffer, bytes);
    }
    return EPF_OK;
}

static epf_status fetch_cuda(epf_balancer *balancer, void *to, const void *from, size_t words) {
    epf_status status = EPF_OK;
    BESIDE_CAPTURES(status, balancer,
                    copy_words(balancer, to, from, words, cudaMemcpyDeviceToHost));
    return status;
}

static epf_status put_cuda(epf_balancer *balancer, void *to, const void *from, size_t words) {
    epf_status status = EPF_OK;
    BESIDE_CAPTURES(status, balancer,
                    copy_words(balancer, to, from, words, cudaMemcpyHostToDevice));
    return status;
}

static epf_status route_cuda(const epf_balancer *balancer, const epf_gate_problem *gate,
                             const epf_balancer_call *call, epf_stream stream) {
    void *scratch = balancer->memory.scratch;
    epf_status status = EPF_OK;
    ON_DEVICE(status, balancer,
              gate ? epf_gate_and_route_cuda(gate, call, scratch, stream)
                   : epf_route_cuda(call, scratch, stream));
    return status;
}

static epf_status end_step_cuda(const epf_balancer *balancer, const int32_t *gathered,
                                epf_stream stream) {
    epf_status status = EPF_OK;
    ON_DEVICE(status, balancer, epf_end_step_cuda(&balancer->memory, gathered, stream));
    return status;
}

static epf_status set_paused_cuda(const epf_balancer *balancer, bool paused, epf_stream stream) {
    uint32_t *flag = &balancer->memory.control->paused;
    epf_status status = EPF_OK;
    ON_DEVICE(
        status, balancer,
        epf_cuda_status(cudaMemsetAsync(flag, paused, sizeof *flag, stream), "setting counting"));
    return status;
}

static epf_status force_switch_cuda(const epf_balancer *balancer, epf_stream stream) {
    epf_status status = EPF_OK;
    ON_DEVICE(status, balancer, epf_force_switch_cuda(&balancer->memory, stream));
    return status;
}

const epf_balancer_backend epf_balancer_cuda = {
    .scratch_bytes = EPF_MAX_POSTED_IDS * sizeof(int32_t),
    .scratch_bytes_per_expert = EPF_ROUTE_MAX_BLOCKS * sizeof(uint32_t),
    .open = open_cuda,
    .close = close_cuda,
    .fetch = fetch_cuda,
    .put = put_cuda,
    .route = route_cuda,
    .end_step = end_step_cuda,
    .set_paused = set_paused_cuda,
    .force_switch = force_switch_cuda,
    .refuse_capture = epf_cuda_refuse_capture,
};
