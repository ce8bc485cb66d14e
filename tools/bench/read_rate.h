// How fast memory can be read, which bounds a layer that is decoding.
#ifndef EPF_BENCH_READ_RATE_H
#define EPF_BENCH_READ_RATE_H

#include "core/common.h"

EPF_BEGIN_C

// Bytes a microsecond: of the whole GPU, or of `threads` on the CPU.
double measure_read_rate(epf_backend backend, int threads);

// Reads `bytes`, a multiple of 1 MiB, and may write the first of them.
epf_status launch_read_kernel(void *memory, size_t bytes, epf_stream stream);

EPF_END_C
#endif
