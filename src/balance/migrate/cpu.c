// A rebalancer on the CPU.
#include "balance/migrate/backend.h"
#include "core/dtype.h"

#include <stdlib.h>

static epf_status end_step(const epf_migrate_device *device, const epf_control_plane *plane,
                           epf_stream stream) {
    (void)device, (void)stream;
    epf_control_end_step(plane, 0, 1);
    return EPF_OK;
}

static epf_status enter(const epf_migrate_device *device, epf_saved_context *saved) {
    (void)device, (void)saved;
    return EPF_OK;
}

static void leave(const epf_migrate_device *device, const epf_saved_context *saved) {
    (void)device, (void)saved;
}

static epf_status open_cpu(epf_migrate_device *device, size_t shared_bytes) {
    device->shared = device->plane.shared = calloc(1, shared_bytes);
    device->plane.state = calloc(1, sizeof(epf_control_state));
    return device->shared && device->plane.state ? EPF_OK
                                                 : epf_system_failure("allocating a rebalancer");
}

static void close_cpu(epf_migrate_device *device) {
    free(device->shared);
    free(device->plane.state);
}

static epf_status wait_for_stream(epf_stream stream, const char *call) {
    (void)stream, (void)call;
    return EPF_OK;
}

static epf_status copy(const epf_migrate_device *device, void *to, const void *from, size_t bytes) {
    (void)device;
    memcpy(to, from, bytes);
    return EPF_OK;
}

// Inlined for each dtype, so that the loop is vectorised.
static inline __attribute__((always_inline)) void add_as(void *to, const void *from, size_t bytes,
                                                         epf_dtype dtype) {
    for (int64_t at = 0; at < (int64_t)bytes / epf_dtype_bytes(dtype); at++)
        epf_store_float(to, dtype, at,
                        epf_load_float(to, dtype, at) + epf_load_float(from, dtype, at));
}

static epf_status add(const epf_migrate_device *device, void *to, const void *from, size_t bytes,
                      epf_dtype dtype) {
    (void)device;
    if (dtype == EPF_FLOAT32)
        add_as(to, from, bytes, EPF_FLOAT32);
    else if (dtype == EPF_BFLOAT16)
        add_as(to, from, bytes, EPF_BFLOAT16);
    else
        add_as(to, from, bytes, EPF_FLOAT16);
    return EPF_OK;
}

const epf_migrate_backend epf_migrate_cpu = {
    .memory = &epf_host_memory,
    .end_step = end_step,
    .enter = enter,
    .leave = leave,
    .open = open_cpu,
    .close = close_cpu,
    .wait = wait_for_stream,
    .copy = copy,
    .upload = copy,
    .add = add,
};
