// Where an object's memory lives and its work runs: a GPU, or the CPU, where a call's work is done
// when it returns.
#ifndef EPF_DEVICE_DEVICE_H
#define EPF_DEVICE_DEVICE_H

#include "device/gpu.h"

EPF_BEGIN_C

typedef struct epf_device {
    epf_backend backend;
    int32_t index;
    // An open GPU's stream for copies, and the pinned memory that pageable memory passes through.
    epf_stream stream;
    void *bounce;
} epf_device;

// What entering a device changed on the calling thread.
typedef struct epf_device_scope {
    const epf_device *device;
    int previous, capture_mode;
    bool relaxed;
} epf_device_scope;

typedef enum epf_copy_direction {
    EPF_TO_DEVICE,
    EPF_TO_HOST
} epf_copy_direction;

// Fails for a value that is no back end, or one that this build lacks. Touches no device.
epf_status epf_require_backend(epf_backend backend);
epf_status epf_require_device(const epf_device *device);

// A failure leaves `scope` as it was.
epf_status epf_device_enter(const epf_device *device, epf_device_scope *scope);
// The same, for work that waits and must leave all threads' graph captures intact.
epf_status epf_device_enter_relaxed(const epf_device *device, epf_device_scope *scope);
// Passes `status` on.
epf_status epf_device_leave(const epf_device_scope *scope, epf_status status);

// ---- The rest is called with the device entered. Only `close`, `drain` and `free` wait for all of
// it, which deadlocks against a step's kernel that waits for a rank on the same GPU. ----

epf_status epf_device_open(epf_device *device);
// Drains an open device, and also undoes half of `open`.
void epf_device_close(const epf_device *device);
epf_status epf_device_drain(const epf_device *device);

// Gives zeros, which are to be freed even after a failure. `owner` is for the message.
epf_status epf_device_allocate(const epf_device *device, epf_memory_space space, size_t bytes,
                               const char *owner, void **memory);
void epf_device_free(const epf_device *device, epf_memory_space space, void *memory);

// Between any two kinds of memory, and complete on return. A NULL `from` stands for zeros.
epf_status epf_device_copy(const epf_device *device, void *to, const void *from, size_t bytes);
// The same on an open device, where a direct copy of pageable memory could hold up other threads'
// launches.
epf_status epf_device_copy_pageable(const epf_device *device, epf_copy_direction direction,
                                    void *to, const void *from, size_t bytes);

// Both fail if `stream` is being captured, naming `call`. The first needs no entered device.
epf_status epf_device_refuse_capture(const epf_device *device, epf_stream stream, const char *call);
epf_status epf_device_wait(const epf_device *device, epf_stream stream, const char *call);

EPF_END_C
#endif
