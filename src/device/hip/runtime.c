// gpu.h on HIP's runtime. Files named in comments are those of its source, ROCm/clr.
#include "device/hip/clock.h"
#include "device/hip/status.h"

#include <link.h>
#include <stdio.h>
#include <string.h>

void epf_hip_ignore(hipError_t error) {
    if (error != hipSuccess)
        (void)hipGetLastError();
}

epf_status epf_hip_status(hipError_t error, const char *what) {
    if (error == hipSuccess)
        return EPF_OK;
    epf_hip_ignore(error);
    if (error == hipErrorNoDevice || error == hipErrorInsufficientDriver)
        return EPF_FAIL(EPF_ERROR_UNAVAILABLE, "no usable AMD GPU and driver for HIP %d.%d: %s",
                        HIP_VERSION_MAJOR, HIP_VERSION_MINOR, hipGetErrorString(error));
    if (error == hipErrorNoBinaryForGpu || error == hipErrorInvalidDeviceFunction)
        return EPF_FAIL(EPF_ERROR_UNAVAILABLE,
                        "%s failed: %s; CMAKE_HIP_ARCHITECTURES may have left this GPU out", what,
                        hipGetErrorString(error));
    return EPF_FAIL(error == hipErrorOutOfMemory ? EPF_ERROR_MEMORY : EPF_ERROR_SYSTEM,
                    "%s failed: %s", what, hipGetErrorString(error));
}

// ---- Devices ----

static int note_runtime(struct dl_phdr_info *library, size_t size, void *paths) {
    const char **found = paths;
    (void)size;
    if (strstr(library->dlpi_name, "libamdhip64"))
        found[found[0] != NULL] = library->dlpi_name;
    return 0;
}

// A stream is a pointer into its own runtime, and PyTorch's wheels bring a copy of that.
static epf_status require_one_runtime(void) {
    const char *paths[2] = {NULL, NULL};
    dl_iterate_phdr(note_runtime, paths);
    if (!paths[1])
        return EPF_OK;
    return EPF_FAIL(EPF_ERROR_UNAVAILABLE,
                    "the process has two HIP runtimes, %.100s and %.100s; build epflow with the "
                    "release of ROCm that the rest of the program uses",
                    paths[0], paths[1]);
}

// What the kernels take for granted, checked once for each device.
static epf_status require_supported(int device) {
    static uint64_t supported; // relaxed: it guards no other memory
    uint64_t bit = (unsigned)device < 64 ? UINT64_C(1) << device : 0;
    if (__atomic_load_n(&supported, __ATOMIC_RELAXED) & bit)
        return EPF_OK;
    epf_gpu_info gpu;
    int rate = 0;
    EPF_TRY(require_one_runtime());
    EPF_TRY(epf_gpu_describe(device, &gpu));
    if (strcmp(gpu.target, "gfx942") != 0 && strcmp(gpu.target, "gfx950") != 0)
        return EPF_FAIL(EPF_ERROR_UNAVAILABLE,
                        "GPU %d is a %s; the HIP back end is for gfx942 and gfx950", device,
                        gpu.target);
    EPF_HIP_TRY(hipDeviceGetAttribute(&rate, hipDeviceAttributeWallClockRate, device));
    if (rate != EPF_HIP_CLOCK_KHZ)
        return EPF_FAIL(EPF_ERROR_UNAVAILABLE,
                        "GPU %d's wall clock runs at %d kHz, but the kernels' deadlines need %d",
                        device, rate, EPF_HIP_CLOCK_KHZ);
    __atomic_fetch_or(&supported, bit, __ATOMIC_RELAXED);
    return EPF_OK;
}

epf_status epf_gpu_count(int *count) {
    EPF_TRY(require_one_runtime());
    hipError_t error = hipGetDeviceCount(count);
    return epf_hip_status(error == hipSuccess && *count == 0 ? hipErrorNoDevice : error,
                          "counting GPUs");
}

epf_status epf_gpu_describe(int device, epf_gpu_info *info) {
    hipDeviceProp_t found;
    EPF_TRY(epf_hip_status(hipGetDeviceProperties(&found, device), "describing a GPU"));
    *info = (epf_gpu_info){.sms = found.multiProcessorCount, .memory_bytes = found.totalGlobalMem};
    memcpy(info->uuid, found.uuid.bytes, sizeof info->uuid);
    memcpy(info->name, found.name, sizeof info->name);
    // Features follow the name, as in gfx942:sramecc+:xnack-.
    snprintf(info->target, sizeof info->target, "%.*s", (int)strcspn(found.gcnArchName, ":"),
             found.gcnArchName);
    return EPF_OK;
}

epf_status epf_gpu_current(int *device) {
    return EPF_HIP(hipGetDevice(device));
}

// Selecting a device only sets a variable of the thread's, so going back opens nothing.
epf_status epf_gpu_enter(int device, int *previous) {
    EPF_HIP_TRY(hipGetDevice(previous));
    EPF_TRY(require_supported(device));
    return *previous == device ? EPF_OK : EPF_HIP(hipSetDevice(device));
}

void epf_gpu_leave(int device, int previous) {
    if (previous != device)
        epf_hip_ignore(hipSetDevice(previous));
}

epf_status epf_gpu_get_attribute(epf_gpu_attribute attribute, int *value) {
    int device = 0;
    *value = 0;
    if (attribute == EPF_GPU_MAJOR) // HIP says 9, which would pass for Hopper
        return EPF_OK;
    EPF_HIP_TRY(hipGetDevice(&device));
    return EPF_HIP(hipDeviceGetAttribute(value,
                                         attribute == EPF_GPU_SMS
                                             ? hipDeviceAttributeMultiprocessorCount
                                             : hipDeviceAttributeMaxSharedMemoryPerBlock,
                                         device));
}

epf_status epf_gpu_synchronize_device(void) {
    return EPF_HIP(hipDeviceSynchronize());
}

// ---- Memory ----

// hipMalloc's memory is coarse-grained: by HIP's "Coherence control", up to date only after a
// synchronisation. But copies on other streams, and the host, write these while kernels read them.
epf_status epf_gpu_allocate(epf_memory_space space, size_t bytes, void **memory) {
    const unsigned mapped = hipHostMallocMapped | hipHostMallocPortable | hipHostMallocCoherent;
    return space == EPF_MEMORY_MAPPED
               ? EPF_HIP(hipHostMalloc(memory, bytes, mapped))
               : EPF_HIP(hipExtMallocWithFlags(memory, bytes, hipDeviceMallocFinegrained));
}

void epf_gpu_free(epf_memory_space space, void *memory) {
    if (memory)
        epf_hip_ignore(space == EPF_MEMORY_MAPPED ? hipHostFree(memory) : hipFree(memory));
}

epf_status epf_gpu_copy(void *to, const void *from, size_t bytes, epf_stream stream) {
    return EPF_HIP(hipMemcpyAsync(to, from, bytes, hipMemcpyDefault, stream));
}

epf_status epf_gpu_fill(void *to, int byte, size_t bytes, epf_stream stream) {
    return EPF_HIP(hipMemsetAsync(to, byte, bytes, stream));
}

// ---- Streams and events ----

// A priority's streams share GPU_MAX_HW_QUEUES queues, 4 by default (rocdevice.cpp). One that
// shares with a waiting kernel waits too.
epf_status epf_gpu_create_stream(bool high_priority, epf_stream *stream) {
    int least = 0, priority = 0;
    if (high_priority)
        EPF_HIP_TRY(hipDeviceGetStreamPriorityRange(&least, &priority));
    return EPF_HIP(
        hipStreamCreateWithPriority((hipStream_t *)stream, hipStreamNonBlocking, priority));
}

void epf_gpu_destroy_stream(epf_stream stream) {
    if (stream)
        epf_hip_ignore(hipStreamDestroy(stream));
}

epf_status epf_gpu_synchronize(epf_stream stream) {
    return EPF_HIP(hipStreamSynchronize(stream));
}

bool epf_gpu_is_busy(epf_stream stream) {
    hipError_t state = hipStreamQuery(stream);
    epf_hip_ignore(state);
    return state == hipErrorNotReady;
}

epf_status epf_gpu_is_capturing(epf_stream stream, bool *capturing) {
    hipStreamCaptureStatus capture = hipStreamCaptureStatusNone;
    EPF_HIP_TRY(hipStreamIsCapturing(stream, &capture));
    *capturing = capture != hipStreamCaptureStatusNone;
    return EPF_OK;
}

int epf_gpu_relax_capture_mode(void) {
    hipStreamCaptureMode mode = hipStreamCaptureModeRelaxed;
    epf_hip_ignore(hipThreadExchangeStreamCaptureMode(&mode));
    return (int)mode;
}

void epf_gpu_restore_capture_mode(int mode) {
    epf_hip_ignore(hipThreadExchangeStreamCaptureMode(&(hipStreamCaptureMode){mode}));
}

epf_status epf_gpu_create_event(epf_event *event) {
    return EPF_HIP(hipEventCreateWithFlags((hipEvent_t *)event, hipEventDisableTiming));
}

void epf_gpu_destroy_event(epf_event event) {
    if (event)
        epf_hip_ignore(hipEventDestroy(event));
}

epf_status epf_gpu_record_event(epf_event event, epf_stream stream) {
    return EPF_HIP(hipEventRecord(event, stream));
}

epf_status epf_gpu_wait_event(epf_event event, epf_stream stream) {
    return EPF_HIP(hipStreamWaitEvent(stream, event, 0));
}

// ---- Kernels ----

// gfx942 has 64 KiB for a block. HIP checks only the dynamic part against that (hip_module.cpp).
static epf_status require_shared_bytes(const char *name, const void *kernel, int dynamic_bytes) {
    hipFuncAttributes compiled;
    int most = 0;
    EPF_HIP_TRY(hipFuncGetAttributes(&compiled, kernel));
    EPF_TRY(epf_gpu_get_attribute(EPF_GPU_SHARED_BYTES, &most));
    int bytes = dynamic_bytes + (int)compiled.sharedSizeBytes;
    if (bytes <= most)
        return EPF_OK;
    return EPF_FAIL(EPF_ERROR_UNAVAILABLE,
                    EPF_HIP_LACKS "room for so many experts, slots or ranks: %s needs %d bytes of "
                                  "shared memory, and the GPU has %d",
                    name, bytes, most);
}

epf_status epf_gpu_launch(const char *name, const void *kernel, epf_launch_config config,
                          const void *const *arguments, epf_stream stream) {
    // All of a process's cooperative launches on a GPU take one queue (rocvirtual.cpp), where one
    // that waits for a peer would hold up the others.
    if (config.cooperative)
        return EPF_FAIL(EPF_ERROR_UNAVAILABLE, EPF_HIP_LACKS "cooperative launches, as of %s",
                        name);
    if (config.shared_bytes)
        EPF_TRY(require_shared_bytes(name, kernel, config.shared_bytes));
    dim3 grid = {(uint32_t)config.blocks, (uint32_t)epf_max(config.blocks_y, 1), 1};
    dim3 block = {(uint32_t)config.threads, (uint32_t)epf_max(config.threads_y, 1), 1};
    hipError_t error = hipLaunchKernel(kernel, grid, block, (void **)arguments,
                                       (size_t)config.shared_bytes, stream);
    char what[80] = "";
    if (error != hipSuccess)
        snprintf(what, sizeof what, "launching %s", name);
    return epf_hip_status(error, what);
}

// Asking about a kernel loads it. It needs no leave to use all of shared memory.
epf_status epf_gpu_preload(epf_kernel_list list, int shared_bytes) {
    (void)shared_bytes;
    for (size_t at = 0; at < list.count; at++) {
        hipFuncAttributes loaded;
        EPF_HIP_TRY(hipFuncGetAttributes(&loaded, list.kernels[at]));
    }
    return EPF_OK;
}

epf_status epf_gpu_compiled_for(const void *kernel, int *capability) {
    (void)kernel;
    *capability = 0;
    return EPF_OK;
}

epf_status epf_gpu_supports_pdl(const void *kernel, bool *supported) {
    (void)kernel;
    *supported = false;
    return EPF_OK;
}
