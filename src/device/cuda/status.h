// CUDA's errors as statuses.
#ifndef EPF_DEVICE_CUDA_STATUS_H
#define EPF_DEVICE_CUDA_STATUS_H

#include "device/gpu.h"

#include <cuda_runtime_api.h>

EPF_BEGIN_C
// `what` names the action that gave `error`.
epf_status epf_cuda_status(cudaError_t error, const char *what);
EPF_END_C

#define EPF_CUDA(call) epf_cuda_status((call), #call)
#define EPF_CUDA_TRY(call) EPF_TRY(epf_cuda_status((call), #call))

#endif
