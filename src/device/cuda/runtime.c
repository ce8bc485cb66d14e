#include "device/runtime.h"

epf_status epf_cuda_status(cudaError_t error, const char *what) {
    if (error == cudaSuccess)
        return EPF_OK;
    // The runtime remembers the error, and would blame it on the next launch.
    (void)cudaGetLastError();
    if (error == cudaErrorNoDevice || error == cudaErrorInsufficientDriver ||
        error == cudaErrorStubLibrary || error == cudaErrorNoKernelImageForDevice)
        return EPF_FAIL(EPF_ERROR_UNAVAILABLE, "no usable GPU and driver for CUDA %d.%d: %s",
                        CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10,
                        cudaGetErrorString(error));
    return EPF_FAIL(error == cudaErrorMemoryAllocation ? EPF_ERROR_MEMORY : EPF_ERROR_SYSTEM,
                    "%s failed: %s", what, cudaGetErrorString(error));
}

epf_status epf_cuda_device_count(int *count) {
    cudaError_t error = cudaGetDeviceCount(count);
    return epf_cuda_status(error == cudaSuccess && *count == 0 ? cudaErrorNoDevice : error,
                           "counting GPUs");
}

epf_status epf_cuda_enter(int device, int *previous) {
    EPF_CUDA_TRY(cudaGetDevice(previous));
    if (*previous != device)
        EPF_CUDA_TRY(cudaSetDevice(device));
    return EPF_OK;
}

void epf_cuda_leave(int device, int previous) {
    if (previous != device)
        (void)cudaSetDevice(previous);
}

epf_status epf_cuda_refuse_capture(epf_stream stream, const char *call) {
    enum cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    EPF_CUDA_TRY(cudaStreamIsCapturing(stream, &capture));
    EPF_REQUIRE(capture == cudaStreamCaptureStatusNone,
                "the stream is being captured, and %s cannot be part of a graph", call);
    return EPF_OK;
}
