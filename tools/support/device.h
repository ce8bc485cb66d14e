// Memory, streams, graphs and timing on either back end, for the tests and the benchmark. Unlike
// the library, these end the program when the machine fails them.
#ifndef EPF_SUPPORT_DEVICE_H
#define EPF_SUPPORT_DEVICE_H

#include <epflow/core.h>

// Aligned to 256 bytes, and not cleared.
void *device_alloc(epf_backend backend, size_t bytes);
void device_free(epf_backend backend, void *memory);

// A stream that does not wait for the default one; NULL on the CPU.
epf_stream device_stream_create(epf_backend backend);
void device_stream_destroy(epf_backend backend, epf_stream stream);
void device_sync(epf_backend backend, epf_stream stream);

// In stream order, between any two kinds of memory. They return when done.
void device_copy(epf_backend backend, void *to, const void *from, size_t bytes, epf_stream stream);
void device_fill(epf_backend backend, void *to, int byte, size_t bytes, epf_stream stream);

// CUDA only: records what this thread puts on `stream` between the first two calls.
typedef struct device_graph device_graph;
void device_capture_begin(epf_stream stream);
device_graph *device_capture_end(epf_stream stream);
// Ends a capture without running it, and gives its number of launches, copies and fills.
size_t device_capture_count(epf_stream stream);
void device_graph_launch(device_graph *graph, epf_stream stream);
void device_graph_destroy(device_graph *graph);

// The median of `repeats` timed launches, after a few untimed ones.
double device_graph_median_us(device_graph *graph, epf_stream stream, int repeats);

// The GPU's or the processor's model name, valid until the next call.
const char *device_name(epf_backend backend);

double clock_us(void);

// Sorts `values`.
double median(double *values, int count);

#endif
