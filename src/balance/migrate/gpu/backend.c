// A rebalancer on a GPU. After `open`, nothing here allocates or waits for the whole device, which
// would deadlock against a step's kernel that waits for a rank on the same GPU.
#include "balance/migrate/backend.h"
#include "balance/migrate/gpu/launch.h"
#include "core/dtype.h"
#include "device/runtime.h"

// A copy from pageable memory could hold up other threads' launches.
#define BOUNCE_BYTES ((size_t)1 << 20)

static epf_status end_step(const epf_migrate_device *device, const epf_control_plane *plane,
                           epf_stream stream) {
    int previous = 0;
    EPF_TRY(epf_cuda_enter(device->index, &previous));
    epf_status status = epf_control_end_step_cuda(plane, stream);
    epf_cuda_leave(device->index, previous);
    return status;
}

// In any other mode, waiting for a stream would break another thread's graph capture.
static epf_status enter(const epf_migrate_device *device, epf_saved_context *saved) {
    enum cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    EPF_TRY(epf_cuda_enter(device->index, &saved->device));
    (void)cudaThreadExchangeStreamCaptureMode(&mode);
    saved->capture_mode = (int)mode;
    return EPF_OK;
}

static void leave(const epf_migrate_device *device, const epf_saved_context *saved) {
    enum cudaStreamCaptureMode mode = (enum cudaStreamCaptureMode)saved->capture_mode;
    (void)cudaThreadExchangeStreamCaptureMode(&mode);
    epf_cuda_leave(device->index, saved->device);
}

static epf_status open_device(epf_migrate_device *device, size_t shared_bytes) {
    epf_control_plane *plane = &device->plane;
    EPF_CUDA_TRY(cudaStreamCreateWithFlags((cudaStream_t *)&device->stream, cudaStreamNonBlocking));
    EPF_CUDA_TRY(cudaMallocHost(&device->bounce, BOUNCE_BYTES));
    EPF_CUDA_TRY(cudaHostAlloc((void **)&device->shared, shared_bytes, cudaHostAllocMapped));
    memset(device->shared, 0, shared_bytes);
    EPF_CUDA_TRY(cudaHostGetDevicePointer((void **)&plane->shared, device->shared, 0));
    EPF_CUDA_TRY(cudaMalloc((void **)&plane->state, sizeof(epf_control_state)));
    EPF_CUDA_TRY(cudaMemsetAsync(plane->state, 0, sizeof(epf_control_state), device->stream));
    EPF_CUDA_TRY(cudaStreamSynchronize(device->stream));
    return epf_migrate_cuda_preload();
}

static void close_device(epf_migrate_device *device) {
    if (!device->stream)
        return;
    (void)cudaDeviceSynchronize();
    (void)cudaFree(device->plane.state);
    (void)cudaFreeHost(device->shared);
    (void)cudaFreeHost(device->bounce);
    (void)cudaStreamDestroy(device->stream);
}

static epf_status wait_for_stream(epf_stream stream, const char *call) {
    EPF_TRY(epf_cuda_refuse_capture(stream, call));
    EPF_CUDA_TRY(cudaStreamSynchronize(stream));
    return EPF_OK;
}

static epf_status copy(const epf_migrate_device *device, void *to, const void *from, size_t bytes) {
    EPF_CUDA_TRY(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, device->stream));
    EPF_CUDA_TRY(cudaStreamSynchronize(device->stream));
    return EPF_OK;
}

static epf_status upload(const epf_migrate_device *device, void *to, const void *from,
                         size_t bytes) {
    for (size_t done = 0; done < bytes; done += BOUNCE_BYTES) {
        size_t part = bytes - done < BOUNCE_BYTES ? bytes - done : BOUNCE_BYTES;
        memcpy(device->bounce, (const char *)from + done, part);
        EPF_TRY(copy(device, (char *)to + done, device->bounce, part));
    }
    return EPF_OK;
}

static epf_status add(const epf_migrate_device *device, void *to, const void *from, size_t bytes,
                      epf_dtype dtype) {
    // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): the tensors were checked to be floats.
    EPF_TRY(epf_add_cuda(to, from, (int64_t)bytes / epf_dtype_bytes(dtype), dtype, device->stream));
    EPF_CUDA_TRY(cudaStreamSynchronize(device->stream));
    return EPF_OK;
}

const epf_migrate_backend epf_migrate_cuda = {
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
