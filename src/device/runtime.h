// CUDA's runtime, with its errors turned into statuses.
#ifndef EPF_DEVICE_RUNTIME_H
#define EPF_DEVICE_RUNTIME_H

#include "core/status.h"

#include <cuda_runtime_api.h>

EPF_BEGIN_C

// `what` names the action that gave `error`.
epf_status epf_cuda_status(cudaError_t error, const char *what);

#define EPF_CUDA_TRY(call) EPF_TRY(epf_cuda_status((call), #call))

epf_status epf_cuda_device_count(int *count);

// Makes `device` this thread's current one, until epf_cuda_leave restores `*previous`.
epf_status epf_cuda_enter(int device, int *previous);
void epf_cuda_leave(int device, int previous);

// For a `call` that waits on the host.
epf_status epf_cuda_refuse_capture(epf_stream stream, const char *call);

EPF_END_C
#endif
