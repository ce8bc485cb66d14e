// A rebalancer on a GPU. After `open`, nothing here allocates or waits for the whole device, which
// would deadlock against a step's kernel that waits for a rank on the same GPU.
#include "balance/migrate/gpu/launch.h"
#include "balance/migrate/platform.h"
#include "core/dtype.h"
#include "device/runtime.h"

// A copy from pageable memory could hold up other threads' launches.
#define BOUNCE_BYTES ((size_t)1 << 20)

static epf_status end_step(const epf_live_device *device, const epf_mail *mail, epf_stream stream) {
    int previous = 0;
    EPF_TRY(epf_cuda_enter(device->index, &previous));
    epf_status status = epf_mail_end_step_cuda(mail, stream);
    epf_cuda_leave(device->index, previous);
    return status;
}

// In any other mode, waiting for a stream would break another thread's graph capture.
static epf_status enter(const epf_live_device *device, epf_live_visit *visit) {
    enum cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    EPF_TRY(epf_cuda_enter(device->index, &visit->device));
    (void)cudaThreadExchangeStreamCaptureMode(&mode);
    visit->capture_mode = (int)mode;
    return EPF_OK;
}

static void leave(const epf_live_device *device, const epf_live_visit *visit) {
    enum cudaStreamCaptureMode mode = (enum cudaStreamCaptureMode)visit->capture_mode;
    (void)cudaThreadExchangeStreamCaptureMode(&mode);
    epf_cuda_leave(device->index, visit->device);
}

static epf_status open_device(epf_live_device *device, size_t box_bytes) {
    epf_mail *mail = &device->mail;
    EPF_CUDA_TRY(cudaStreamCreateWithFlags((cudaStream_t *)&device->stream, cudaStreamNonBlocking));
    EPF_CUDA_TRY(cudaMallocHost(&device->bounce, BOUNCE_BYTES));
    EPF_CUDA_TRY(cudaHostAlloc((void **)&device->box, box_bytes, cudaHostAllocMapped));
    memset(device->box, 0, box_bytes);
    EPF_CUDA_TRY(cudaHostGetDevicePointer((void **)&mail->box, device->box, 0));
    EPF_CUDA_TRY(cudaMalloc((void **)&mail->desk, sizeof(epf_desk)));
    EPF_CUDA_TRY(cudaMemsetAsync(mail->desk, 0, sizeof(epf_desk), device->stream));
    EPF_CUDA_TRY(cudaStreamSynchronize(device->stream));
    return epf_live_cuda_preload();
}

static void close_device(epf_live_device *device) {
    if (!device->stream)
        return;
    (void)cudaDeviceSynchronize();
    (void)cudaFree(device->mail.desk);
    (void)cudaFreeHost(device->box);
    (void)cudaFreeHost(device->bounce);
    (void)cudaStreamDestroy(device->stream);
}

static epf_status wait_for_stream(epf_stream stream, const char *call) {
    EPF_TRY(epf_cuda_refuse_capture(stream, call));
    EPF_CUDA_TRY(cudaStreamSynchronize(stream));
    return EPF_OK;
}

static epf_status copy(const epf_live_device *device, void *to, const void *from, size_t bytes) {
    EPF_CUDA_TRY(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, device->stream));
    EPF_CUDA_TRY(cudaStreamSynchronize(device->stream));
    return EPF_OK;
}

static epf_status upload(const epf_live_device *device, void *to, const void *from, size_t bytes) {
    for (size_t done = 0; done < bytes; done += BOUNCE_BYTES) {
        size_t part = bytes - done < BOUNCE_BYTES ? bytes - done : BOUNCE_BYTES;
        memcpy(device->bounce, (const char *)from + done, part);
        EPF_TRY(copy(device, (char *)to + done, device->bounce, part));
    }
    return EPF_OK;
}

static epf_status add(const epf_live_device *device, void *to, const void *from, size_t bytes,
                      epf_dtype dtype) {
    // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): the tensors were checked to be floats.
    EPF_TRY(epf_add_cuda(to, from, (int64_t)bytes / epf_dtype_bytes(dtype), dtype, device->stream));
    EPF_CUDA_TRY(cudaStreamSynchronize(device->stream));
    return EPF_OK;
}

const epf_live_platform epf_live_cuda = {
    .memory = &epf_cuda_memory,
    .end_step = end_step,
    .enter = enter,
    .leave = leave,
    .open = open_device,
    .close = close_device,
    .wait = wait_for_stream,
    .copy = copy,
    .upload = upload,
    .add = add,
};
