// What the files that implement CUDA's runtime give each other.
#ifndef EPF_TESTS_EMULATED_RUNTIME_H
#define EPF_TESTS_EMULATED_RUNTIME_H

#include "include/cuda_runtime_api.h"
#include "stream.h"

#define EMULATED_MEMORY_BYTES ((size_t)40 << 30)

// Takes the operation, for the stream or for the graph that it is capturing.
cudaError_t emulated_enqueue(cudaStream_t stream, emulated_operation *operation);

#endif
