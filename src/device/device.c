#include "device/device.h"

#include <stdlib.h>
#include <string.h>

#define BOUNCE_BYTES ((size_t)1 << 20)
#define CACHE_LINE 64

epf_status epf_require_backend(epf_backend backend) {
    EPF_REQUIRE(backend == EPF_BACKEND_CPU || backend == EPF_BACKEND_CUDA,
                "backend is %d; it must be EPF_BACKEND_CPU or EPF_BACKEND_CUDA", (int)backend);
    if (backend == EPF_BACKEND_CUDA && !EPF_WITH_CUDA)
        return EPF_FAIL(EPF_ERROR_UNAVAILABLE,
                        "epflow was built without CUDA; build it again with nvcc on the PATH");
    return EPF_OK;
}

epf_status epf_device_count(epf_backend backend, int32_t *count) {
    int devices = 1;
    if (count)
        *count = 0;
    EPF_TRY(epf_require_backend(backend));
    if (EPF_IS_GPU(backend))
        EPF_TRY(epf_gpu_count(&devices));
    if (count)
        *count = devices;
    return EPF_OK;
}

epf_status epf_require_device(const epf_device *device) {
    int devices = 0;
    if (!EPF_IS_GPU(device->backend))
        return EPF_OK;
    EPF_TRY(epf_gpu_count(&devices));
    return epf_require_range("device", device->index, 0, devices - 1);
}

epf_status epf_device_enter(const epf_device *device, epf_device_scope *scope) {
    int previous = 0;
    EPF_TRY(EPF_IS_GPU(device->backend) ? epf_gpu_enter(device->index, &previous) : EPF_OK);
    *scope = (epf_device_scope){.device = device, .previous = previous};
    return EPF_OK;
}

epf_status epf_device_enter_relaxed(const epf_device *device, epf_device_scope *scope) {
    EPF_TRY(epf_device_enter(device, scope));
    scope->relaxed = true;
    scope->capture_mode = EPF_IS_GPU(device->backend) ? epf_gpu_relax_capture_mode() : 0;
    return EPF_OK;
}

epf_status epf_device_leave(const epf_device_scope *scope, epf_status status) {
    if (!EPF_IS_GPU(scope->device->backend))
        return status;
    if (scope->relaxed)
        epf_gpu_restore_capture_mode(scope->capture_mode);
    epf_gpu_leave(scope->device->index, scope->previous);
    return status;
}

epf_status epf_device_open(epf_device *device) {
    if (!EPF_IS_GPU(device->backend))
        return EPF_OK;
    EPF_TRY(epf_gpu_create_stream(false, &device->stream));
    return epf_gpu_allocate(EPF_MEMORY_MAPPED, BOUNCE_BYTES, &device->bounce);
}

void epf_device_close(const epf_device *device) {
    if (!EPF_IS_GPU(device->backend) || !device->stream)
        return;
    (void)epf_gpu_synchronize_device();
    epf_gpu_free(EPF_MEMORY_MAPPED, device->bounce);
    epf_gpu_destroy_stream(device->stream);
}

epf_status epf_device_drain(const epf_device *device) {
    return EPF_IS_GPU(device->backend) ? epf_gpu_synchronize_device() : EPF_OK;
}

epf_status epf_device_allocate(const epf_device *device, epf_memory_space space, size_t bytes,
                               const char *owner, void **memory) {
    bool mapped = space == EPF_MEMORY_MAPPED;
    if (EPF_IS_GPU(device->backend))
        EPF_TRY(epf_gpu_allocate(space, bytes, memory));
    else if (mapped)
        *memory = aligned_alloc(CACHE_LINE, (size_t)epf_round_up((int64_t)bytes, CACHE_LINE));
    else
        *memory = calloc(1, bytes); // It may be large, and this leaves its pages untouched.
    if (!*memory)
        return EPF_FAIL(EPF_ERROR_MEMORY, "no memory for %s's %zu bytes", owner, bytes);
    if (mapped)
        memset(*memory, 0, bytes);
    return mapped || !EPF_IS_GPU(device->backend) ? EPF_OK
                                                  : epf_device_copy(device, *memory, NULL, bytes);
}

void epf_device_free(const epf_device *device, epf_memory_space space, void *memory) {
    if (EPF_IS_GPU(device->backend))
        epf_gpu_free(space, memory);
    else
        free(memory);
}

epf_status epf_device_copy(const epf_device *device, void *to, const void *from, size_t bytes) {
    if (!EPF_IS_GPU(device->backend)) {
        (void)(from ? memcpy(to, from, bytes) : memset(to, 0, bytes));
        return EPF_OK;
    }
    // Never on the default stream, which would wait for other groups' waiting kernels.
    epf_stream stream = device->stream;
    if (!device->stream)
        EPF_TRY(epf_gpu_create_stream(false, &stream));
    epf_status status =
        from ? epf_gpu_copy(to, from, bytes, stream) : epf_gpu_fill(to, 0, bytes, stream);
    if (status == EPF_OK)
        status = epf_gpu_synchronize(stream);
    if (!device->stream)
        epf_gpu_destroy_stream(stream);
    return status;
}

epf_status epf_device_copy_pageable(const epf_device *device, epf_copy_direction direction,
                                    void *to, const void *from, size_t bytes) {
    if (!EPF_IS_GPU(device->backend))
        return epf_device_copy(device, to, from, bytes);
    for (size_t done = 0; done < bytes; done += BOUNCE_BYTES) {
        size_t part = bytes - done < BOUNCE_BYTES ? bytes - done : BOUNCE_BYTES;
        if (direction == EPF_TO_DEVICE) {
            memcpy(device->bounce, (const char *)from + done, part);
            EPF_TRY(epf_device_copy(device, (char *)to + done, device->bounce, part));
        } else {
            EPF_TRY(epf_device_copy(device, device->bounce, (const char *)from + done, part));
            memcpy((char *)to + done, device->bounce, part);
        }
    }
    return EPF_OK;
}

epf_status epf_device_refuse_capture(const epf_device *device, epf_stream stream,
                                     const char *call) {
    bool capturing = false;
    if (EPF_IS_GPU(device->backend))
        EPF_TRY(epf_gpu_is_capturing(stream, &capturing));
    EPF_REQUIRE(!capturing, "the stream is being captured, and %s cannot be part of a graph", call);
    return EPF_OK;
}

epf_status epf_device_wait(const epf_device *device, epf_stream stream, const char *call) {
    EPF_TRY(epf_device_refuse_capture(device, stream, call));
    return EPF_IS_GPU(device->backend) ? epf_gpu_synchronize(stream) : EPF_OK;
}
