// gpu.h on CUDA's runtime.
#include "device/cuda/context.h"
#include "device/cuda/status.h"

#include <stdio.h>
#include <string.h>

// Graphs can hold a programmatic dependent launch from this version of CUDA on.
#define PDL_VERSION 12030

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

static void ignore(cudaError_t error) {
    if (error != cudaSuccess)
        (void)cudaGetLastError();
}

epf_status epf_gpu_count(int *count) {
    cudaError_t error = cudaGetDeviceCount(count);
    return epf_cuda_status(error == cudaSuccess && *count == 0 ? cudaErrorNoDevice : error,
                           "counting GPUs");
}

epf_status epf_gpu_describe(int device, epf_gpu_info *info) {
    struct cudaDeviceProp found;
    EPF_TRY(epf_cuda_status(cudaGetDeviceProperties(&found, device), "describing a GPU"));
    *info = (epf_gpu_info){.sms = found.multiProcessorCount, .memory_bytes = found.totalGlobalMem};
    snprintf(info->target, sizeof info->target, "sm_%d", (short)(found.major * 10 + found.minor));
    memcpy(info->uuid, found.uuid.bytes, sizeof info->uuid);
    memcpy(info->name, found.name, sizeof info->name);
    return EPF_OK;
}

epf_status epf_gpu_current(int *device) {
    return EPF_CUDA(cudaGetDevice(device));
}

// A thread that never chose a device has no context, and counts as being on device 0. Selecting
// that device again would open a context on it, of hundreds of megabytes, in every rank's process.
// So the thread is left without a context instead, as it came.
epf_status epf_gpu_enter(int device, int *previous) {
    int current = 0;
    EPF_CUDA_TRY(cudaGetDevice(&current));
    // This copy of the runtime may still name the device of an earlier call.
    *previous = current != 0 && epf_thread_has_context() ? current : 0;
    if (current != device || *previous != device)
        EPF_CUDA_TRY(cudaSetDevice(device));
    return EPF_OK;
}

void epf_gpu_leave(int device, int previous) {
    if (previous != device && !epf_unbind_unless_open(previous))
        ignore(cudaSetDevice(previous));
}

epf_status epf_gpu_get_attribute(epf_gpu_attribute attribute, int *value) {
    static const enum cudaDeviceAttr attributes[] = {
        [EPF_GPU_SMS] = cudaDevAttrMultiProcessorCount,
        [EPF_GPU_MAJOR] = cudaDevAttrComputeCapabilityMajor,
        [EPF_GPU_SHARED_BYTES] = cudaDevAttrMaxSharedMemoryPerBlockOptin};
    int device = 0;
    EPF_CUDA_TRY(cudaGetDevice(&device));
    return EPF_CUDA(cudaDeviceGetAttribute(value, attributes[attribute], device));
}

epf_status epf_gpu_synchronize_device(void) {
    return EPF_CUDA(cudaDeviceSynchronize());
}

// With unified addressing, which every supported GPU has, the device uses the host's address.
epf_status epf_gpu_allocate(epf_memory_space space, size_t bytes, void **memory) {
    return space == EPF_MEMORY_MAPPED ? EPF_CUDA(cudaHostAlloc(memory, bytes, cudaHostAllocMapped))
                                      : EPF_CUDA(cudaMalloc(memory, bytes));
}

void epf_gpu_free(epf_memory_space space, void *memory) {
    if (memory)
        ignore(space == EPF_MEMORY_MAPPED ? cudaFreeHost(memory) : cudaFree(memory));
}

epf_status epf_gpu_copy(void *to, const void *from, size_t bytes, epf_stream stream) {
    return EPF_CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
}

epf_status epf_gpu_fill(void *to, int byte, size_t bytes, epf_stream stream) {
    return EPF_CUDA(cudaMemsetAsync(to, byte, bytes, stream));
}

epf_status epf_gpu_create_stream(bool high_priority, epf_stream *stream) {
    int least = 0, priority = 0;
    if (high_priority)
        EPF_CUDA_TRY(cudaDeviceGetStreamPriorityRange(&least, &priority));
    return EPF_CUDA(
        cudaStreamCreateWithPriority((cudaStream_t *)stream, cudaStreamNonBlocking, priority));
}

void epf_gpu_destroy_stream(epf_stream stream) {
    if (stream)
        ignore(cudaStreamDestroy(stream));
}

epf_status epf_gpu_synchronize(epf_stream stream) {
    return EPF_CUDA(cudaStreamSynchronize(stream));
}

bool epf_gpu_is_busy(epf_stream stream) {
    return cudaStreamQuery(stream) == cudaErrorNotReady;
}

epf_status epf_gpu_is_capturing(epf_stream stream, bool *capturing) {
    enum cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    EPF_CUDA_TRY(cudaStreamIsCapturing(stream, &capture));
    *capturing = capture != cudaStreamCaptureStatusNone;
    return EPF_OK;
}

int epf_gpu_relax_capture_mode(void) {
    enum cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    ignore(cudaThreadExchangeStreamCaptureMode(&mode));
    return (int)mode;
}

void epf_gpu_restore_capture_mode(int mode) {
    ignore(cudaThreadExchangeStreamCaptureMode(&(enum cudaStreamCaptureMode){mode}));
}

epf_status epf_gpu_create_event(epf_event *event) {
    return EPF_CUDA(cudaEventCreateWithFlags((cudaEvent_t *)event, cudaEventDisableTiming));
}

void epf_gpu_destroy_event(epf_event event) {
    if (event)
        ignore(cudaEventDestroy(event));
}

epf_status epf_gpu_record_event(epf_event event, epf_stream stream) {
    return EPF_CUDA(cudaEventRecord(event, stream));
}

epf_status epf_gpu_wait_event(epf_event event, epf_stream stream) {
    return EPF_CUDA(cudaStreamWaitEvent(stream, event, 0));
}

epf_status epf_gpu_launch(const char *name, const void *kernel, epf_launch_config config,
                          const void *const *arguments, epf_stream stream) {
    cudaLaunchAttribute attributes[] = {
        {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
         .val.programmaticStreamSerializationAllowed = 1},
        {.id = cudaLaunchAttributeCooperative, .val.cooperative = 1}};
    cudaLaunchConfig_t launch = {
        .gridDim = {(unsigned)config.blocks, (unsigned)epf_max(config.blocks_y, 1), 1},
        .blockDim = {(unsigned)config.threads, (unsigned)epf_max(config.threads_y, 1), 1},
        .dynamicSmemBytes = (size_t)config.shared_bytes,
        .stream = stream,
        .attrs = attributes + !config.pdl,
        .numAttrs = (unsigned)config.pdl + config.cooperative,
    };
    cudaError_t error = cudaLaunchKernelExC(&launch, kernel, (void **)arguments);
    char what[80] = "";
    if (error != cudaSuccess)
        snprintf(what, sizeof what, "launching %s", name);
    return epf_cuda_status(error, what);
}

epf_status epf_gpu_preload(epf_kernel_list list, int shared_bytes) {
    int most = 0;
    EPF_TRY(epf_gpu_get_attribute(EPF_GPU_SHARED_BYTES, &most));
    for (size_t at = 0; at < list.count; at++) {
        struct cudaFuncAttributes loaded;
        EPF_CUDA_TRY(cudaFuncGetAttributes(&loaded, list.kernels[at]));
        int bytes = shared_bytes == EPF_ALL_SHARED_BYTES ? most - (int)loaded.sharedSizeBytes
                                                         : shared_bytes;
        if (bytes)
            EPF_CUDA_TRY(cudaFuncSetAttribute(list.kernels[at],
                                              cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
    }
    return EPF_OK;
}

epf_status epf_gpu_compiled_for(const void *kernel, int *capability) {
    struct cudaFuncAttributes compiled;
    EPF_CUDA_TRY(cudaFuncGetAttributes(&compiled, kernel));
    *capability = compiled.ptxVersion;
    return EPF_OK;
}

// Code compiled for a GPU before Hopper has no griddepcontrol.wait.
epf_status epf_gpu_supports_pdl(const void *kernel, bool *supported) {
    int capability = 0, driver = 0;
    EPF_TRY(epf_gpu_compiled_for(kernel, &capability));
    EPF_CUDA_TRY(cudaDriverGetVersion(&driver));
    *supported = capability >= 90 && epf_min(driver, CUDART_VERSION) >= PDL_VERSION;
    return EPF_OK;
}
