// Copies by a kernel. In a graph that costs less than a copy's node, and to host memory it takes
// the path of the exchange's own stores.
#ifndef EPF_BENCH_COPY_KERNEL_H
#define EPF_BENCH_COPY_KERNEL_H

#include "core/common.h"

EPF_BEGIN_C

// All three are multiples of 16.
typedef struct copy_range {
    void *to;
    const void *from;
    size_t bytes;
} copy_range;

// One launch copies both. The second may be empty.
epf_status launch_copy_kernel(copy_range first, copy_range second, epf_stream stream);

EPF_END_C
#endif
