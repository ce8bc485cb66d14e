// What the benchmark needs of CUDA beyond support/device.h.
#ifndef EPF_BENCH_GPU_H
#define EPF_BENCH_GPU_H

#include <epflow/core.h>

int gpu_sm_count(void);
// Comes before any other use of CUDA. Gives the SMs of each of `ranks` that run at the same time.
int gpu_share(int ranks);

// Page-locked host memory, which several threads can copy through at the bus's speed.
void *gpu_pinned_alloc(size_t bytes);
void gpu_pinned_free(void *memory);

// Device to device; does not wait.
void gpu_copy_async(void *to, const void *from, size_t bytes, epf_stream stream);

// Timestamps. They are made beforehand, since making one may wait for the device.
typedef struct gpu_mark gpu_mark;
gpu_mark **gpu_marks_create(int count);
// Notes when `stream` gets here; under capture, on every replay.
void gpu_mark_record(gpu_mark *mark, epf_stream stream, bool capturing);
// Reads them, as microseconds since the first, and destroys them. Their work must have ended.
void gpu_marks_take(gpu_mark **marks, int count, double *times_us);

#endif
