// A block of memory that ranks share. A process maps each once, however many of its ranks use it,
// and keeps it until the last of them lets go: a peer's death or exit never takes memory away.
#ifndef EPF_COMM_SEGMENT_H
#define EPF_COMM_SEGMENT_H

#include "comm/system.h"
#include "device/device.h"
#include "device/shareable.h"

extern const epf_memory_kind epf_host_memory;

static inline const epf_memory_kind *epf_memory_kind_of(const epf_device *device) {
    return EPF_IS_GPU(device->backend) ? &epf_gpu_memory : &epf_host_memory;
}

// Each of these three gives a reference, or NULL.
epf_status epf_segment_create(const epf_memory_kind *kind, size_t bytes, epf_segment **segment);
epf_status epf_segment_import(const epf_memory_kind *kind, const epf_segment_name *name,
                              int descriptor, epf_segment **segment);
epf_segment *epf_segment_find(uint64_t key);

epf_status epf_segment_enable_access(epf_segment *segment);
// The kind's `remap`. On a GPU the address shows no memory for a moment, and a masked rank of this
// process is not waited for. So a host holds the lock while it accesses another rank's segment.
epf_status epf_segment_remap(epf_segment *segment, const epf_segment *shown,
                             const epf_segment *fresh);
void epf_segment_lock_mapping(epf_segment *segment);
void epf_segment_unlock_mapping(epf_segment *segment);
void epf_segment_release(epf_segment *segment);

#endif
