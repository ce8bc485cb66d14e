// HIP's errors as statuses.
#ifndef EPF_DEVICE_HIP_STATUS_H
#define EPF_DEVICE_HIP_STATUS_H

#include "device/gpu.h"

#include <hip/hip_runtime_api.h>

// `what` names the action that gave `error`.
epf_status epf_hip_status(hipError_t error, const char *what);
// Keeps an error from being blamed on the caller's next launch.
void epf_hip_ignore(hipError_t error);

#define EPF_HIP(call) epf_hip_status((call), #call)
#define EPF_HIP_TRY(call) EPF_TRY(epf_hip_status((call), #call))

#endif
