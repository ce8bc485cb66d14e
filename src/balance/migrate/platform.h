// What a rebalancer needs of the place where the weights live and the steps run.
#ifndef EPF_BALANCE_MIGRATE_PLATFORM_H
#define EPF_BALANCE_MIGRATE_PLATFORM_H

#include "balance/migrate/mail.h"
#include "comm/segment.h"

typedef struct epf_live_platform epf_live_platform;

typedef struct epf_live_device {
    const epf_live_platform *platform;
    int32_t index;
    epf_mail mail;
    epf_mailbox *box; // at the host's address, with the inbox after it
    // CUDA only: the stream of all copies, and the pinned memory that the host copy passes through.
    epf_stream stream;
    void *bounce;
} epf_live_device;

// What `enter` changed on the calling thread.
typedef struct epf_live_visit {
    int device, capture_mode;
} epf_live_visit;

struct epf_live_platform {
    const epf_memory_kind *memory;
    // Needs no `enter`.
    epf_status (*end_step)(const epf_live_device *device, const epf_mail *mail, epf_stream stream);

    // The rest is called between these. It waits for no stream but the device's own or the one that
    // it is given, and leaves other threads' graph captures intact.
    epf_status (*enter)(const epf_live_device *device, epf_live_visit *visit);
    void (*leave)(const epf_live_device *device, const epf_live_visit *visit);
    // Sets `box`, `mail.box` and `mail.desk` to zeroed memory.
    epf_status (*open)(epf_live_device *device, size_t box_bytes);
    // Also undoes half of `open`. It may wait for the whole device.
    void (*close)(epf_live_device *device);
    // Fails if `stream` is being captured, naming `call`.
    epf_status (*wait)(epf_stream stream, const char *call);

    // Each of these is complete on return. `upload` reads ordinary host memory.
    epf_status (*copy)(const epf_live_device *device, void *to, const void *from, size_t bytes);
    epf_status (*upload)(const epf_live_device *device, void *to, const void *from, size_t bytes);
    epf_status (*add)(const epf_live_device *device, void *to, const void *from, size_t bytes,
                      epf_dtype dtype);
};

extern const epf_live_platform epf_live_host;
extern const epf_live_platform epf_live_cuda;

#endif
