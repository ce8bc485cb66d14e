// A block of memory that ranks share. A process maps each once, however many of its ranks use it,
// and keeps it until the last of them lets go: a peer's death or exit never takes memory away.
#ifndef EPF_COMM_SEGMENT_H
#define EPF_COMM_SEGMENT_H

#include "comm/system.h"

typedef struct epf_segment epf_segment;

// A GPU's identity, the same in every process.
typedef struct epf_gpu_id {
    char bytes[16];
} epf_gpu_id;

// How a back end makes and maps memory. On CUDA, the rank's device is current for every call.
typedef struct epf_memory_kind {
    // Allocates and maps at least `name.bytes`, and fills in the name but for its key.
    epf_status (*create)(epf_segment *segment);
    // Gives a descriptor by which another process can import it. Called once at most.
    epf_status (*share)(epf_segment *segment, int *descriptor);
    epf_status (*import)(epf_segment *segment, int descriptor);
    // Lets the current device read and write it. NULL where mapping is enough.
    epf_status (*enable_access)(epf_segment *segment);
    // Shows the memory of `fresh`, which this process created at the same size, also at the address
    // of `segment`. That segment's own memory is left to the other processes that map it.
    epf_status (*remap)(epf_segment *segment, const epf_segment *fresh);
    // Also undoes half of a `create` or `import`.
    void (*destroy)(epf_segment *segment);
} epf_memory_kind;

extern const epf_memory_kind epf_host_memory;
extern const epf_memory_kind epf_cuda_memory;

// What another rank needs to find or import a segment.
typedef struct epf_segment_name {
    uint64_t key; // random
    uint64_t bytes;
    epf_gpu_id gpu;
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
};

// Each of these three gives a reference, or NULL.
epf_status epf_segment_create(const epf_memory_kind *kind, size_t bytes, epf_segment **segment);
epf_status epf_segment_import(const epf_memory_kind *kind, const epf_segment_name *name,
                              int descriptor, epf_segment **segment);
epf_segment *epf_segment_find(uint64_t key);

epf_status epf_segment_enable_access(epf_segment *segment);
void epf_segment_release(epf_segment *segment);

#endif
