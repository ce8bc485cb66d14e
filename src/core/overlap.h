// Refuses a call whose outputs overlap each other, or inputs that it has yet to read.
#ifndef EPF_CORE_OVERLAP_H
#define EPF_CORE_OVERLAP_H

#include "core/status.h"

#define EPF_REGION_DIMS 3
#define EPF_MAX_REGIONS 32

// How a call uses an array. The stages are the call's own, in order: an input has those up to its
// last read, and an output those from its first write on. Arrays that share none may overlap.
enum {
    EPF_STAGE_1 = 1,
    EPF_STAGE_2 = 2,
    EPF_STAGE_3 = 4,
    EPF_ALL_STAGES = 7,
    EPF_WRITTEN = 8,
    // An output and an input that both have the first flag may be the very same rows. With the
    // second, a row of one may overlap the same row of the other in any way.
    EPF_ELEMENTWISE = 16,
    EPF_ROWWISE = 32,
    EPF_INPUT = EPF_ALL_STAGES,
    EPF_OUTPUT = EPF_ALL_STAGES | EPF_WRITTEN
};

// Runs of `bytes`, repeated along each dimension. Strides are in bytes, and not negative.
typedef struct epf_region {
    const char *name;
    unsigned use;
    uintptr_t begin, end; // epf_add_region sets `end`
    int64_t bytes;
    int64_t counts[EPF_REGION_DIMS], strides[EPF_REGION_DIMS];
} epf_region;

// A call's arrays. Set `count` to 0 first.
typedef struct epf_regions {
    int count;
    epf_region at[EPF_MAX_REGIONS];
} epf_regions;

// Both leave out an array that is NULL or empty.
void epf_add_region(epf_regions *regions, const epf_region *region);

static inline void epf_add_matrix(epf_regions *regions, const char *name, unsigned use,
                                  const void *data, int64_t rows, int64_t columns,
                                  int64_t element_bytes, int64_t stride) {
    if (data)
        epf_add_region(regions, &(epf_region){.name = name,
                                              .use = use,
                                              .begin = (uintptr_t)data,
                                              .bytes = columns * element_bytes,
                                              .counts = {rows, 1, 1},
                                              .strides = {stride * element_bytes}});
}

static inline void epf_add_vector(epf_regions *regions, const char *name, unsigned use,
                                  const void *data, int64_t count, int64_t element_bytes) {
    epf_add_matrix(regions, name, use, data, 1, count, element_bytes, count);
}

// Exact, so arrays that interleave, such as two column ranges of one buffer, pass.
epf_status epf_require_apart(const epf_regions *regions);

#endif
