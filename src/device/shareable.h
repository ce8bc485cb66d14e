// Memory that other processes and devices can map.
#ifndef EPF_DEVICE_SHAREABLE_H
#define EPF_DEVICE_SHAREABLE_H

#include "core/common.h"

#include <pthread.h>

typedef struct epf_segment epf_segment;

typedef struct epf_word_copy {
    uint64_t *to;
    const uint64_t *from;
} epf_word_copy;

// How a back end makes and maps memory. On a GPU, the rank's device is current for every call.
typedef struct epf_memory_kind {
    // Allocates and maps at least `name.bytes`, and fills in the name but for its key.
    epf_status (*create)(epf_segment *segment);
    // Gives a descriptor by which another process can import it. Called once at most.
    epf_status (*share)(epf_segment *segment, int *descriptor);
    epf_status (*import)(epf_segment *segment, int descriptor);
    // Lets the current device read and write it. NULL where mapping is enough.
    epf_status (*enable_access)(epf_segment *segment);
    // Shows the memory of `fresh`, which this process created at the same size, also at the address
    // of `segment`. That segment's own memory is left to the other processes that map it. `shown`
    // owns the memory that is there now, which a failure on a GPU puts back. NULL with HIP.
    epf_status (*remap)(epf_segment *segment, const epf_segment *shown, const epf_segment *fresh);
    // Also undoes half of a `create` or `import`.
    void (*destroy)(epf_segment *segment);
    // Both NULL, unless access that has been granted must still be tried. The first copies between
    // the host and the rank's own segment, and the second between any segments, as a step would.
    // They are complete on return.
    epf_status (*copy)(void *to, const void *from, size_t bytes);
    epf_status (*copy_words)(const epf_word_copy *copies, int count);
} epf_memory_kind;

extern const epf_memory_kind epf_gpu_memory;

// For the benchmark. While set, the segments of that kind which the calling thread creates lie in
// pinned host memory, so that kernels reach them over PCIe. Other processes cannot import them.
void epf_gpu_put_segments_on_host(bool on_host);

// What another rank needs to find or import a segment. It travels as plain bytes.
typedef struct epf_segment_name {
    uint64_t key; // random
    uint64_t bytes;
    char opaque[80]; // the kind's own: room for a GPU's identity and a fabric handle
} epf_segment_name;

struct epf_segment {
    const epf_memory_kind *kind;
    epf_segment_name name;
    char *base;
    bool imported;
    // The kind's own.
    int descriptor;
    uint64_t handle;
    bool mapped;
    uint64_t accessible_from; // a bit for each device
    // The registry's.
    int references;
    epf_segment *next;
    pthread_mutex_t mapping_lock;
};

#endif
