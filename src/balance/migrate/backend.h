// What a rebalancer needs of the place where the weights live and the steps run.
#ifndef EPF_BALANCE_MIGRATE_BACKEND_H
#define EPF_BALANCE_MIGRATE_BACKEND_H

#include "balance/migrate/control_plane.h"
#include "comm/segment.h"

typedef struct epf_migrate_backend epf_migrate_backend;

typedef struct epf_migrate_device {
    const epf_migrate_backend *backend;
    int32_t index;
    epf_control_plane plane;
    epf_control_shared *shared; // at the host's address, with `plane.received` after it
    // CUDA only: the stream of all copies, and the pinned memory that the host copy passes through.
    epf_stream stream;
    void *bounce;
} epf_migrate_device;

// What `enter` changed on the calling thread.
typedef struct epf_saved_context {
    int device, capture_mode;
} epf_saved_context;

struct epf_migrate_backend {
    const epf_memory_kind *memory;
    // Needs no `enter`.
    epf_status (*end_step)(const epf_migrate_device *device, const epf_control_plane *plane,
                           epf_stream stream);

    // The rest is called between these. It waits for no stream but the device's own or the one that
    // it is given, and leaves other threads' graph captures intact.
    epf_status (*enter)(const epf_migrate_device *device, epf_saved_context *saved);
    void (*leave)(const epf_migrate_device *device, const epf_saved_context *saved);
    // Sets `shared`, `plane.shared` and `plane.state` to zeroed memory.
    epf_status (*open)(epf_migrate_device *device, size_t shared_bytes);
    // Also undoes half of `open`. It may wait for the whole device.
    void (*close)(epf_migrate_device *device);
    // Fails if `stream` is being captured, naming `call`.
    epf_status (*wait)(epf_stream stream, const char *call);

    // Each of these is complete on return. `upload` reads ordinary host memory.
    epf_status (*copy)(const epf_migrate_device *device, void *to, const void *from, size_t bytes);
    epf_status (*upload)(const epf_migrate_device *device, void *to, const void *from,
                         size_t bytes);
    epf_status (*add)(const epf_migrate_device *device, void *to, const void *from, size_t bytes,
                      epf_dtype dtype);
};

extern const epf_migrate_backend epf_migrate_cpu;
extern const epf_migrate_backend epf_migrate_cuda;

#endif
