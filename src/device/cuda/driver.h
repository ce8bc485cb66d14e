// CUDA's driver, looked up through the runtime so that the library loads where there is none.
#ifndef EPF_DEVICE_CUDA_DRIVER_H
#define EPF_DEVICE_CUDA_DRIVER_H

#include "device/cuda/status.h"

#include <cuda.h>

#define EPF_DRIVER_FUNCTIONS(X)                                                                    \
    X(cuGetErrorString)                                                                            \
    X(cuCtxGetCurrent)                                                                             \
    X(cuCtxSetCurrent)                                                                             \
    X(cuDevicePrimaryCtxGetState)                                                                  \
    X(cuDeviceGetAttribute)                                                                        \
    X(cuDeviceGetUuid)                                                                             \
    X(cuMemGetAllocationGranularity)                                                               \
    X(cuMemCreate)                                                                                 \
    X(cuMemRelease)                                                                                \
    X(cuMemAddressReserve)                                                                         \
    X(cuMemAddressFree)                                                                            \
    X(cuMemMap)                                                                                    \
    X(cuMemUnmap)                                                                                  \
    X(cuMemSetAccess)                                                                              \
    X(cuMemExportToShareableHandle)                                                                \
    X(cuMemImportFromShareableHandle)                                                              \
    X(cuTensorMapEncodeTiled)

typedef struct epf_driver_functions {
#define EPF_DECLARE(name) __typeof__(name) *name; // NOLINT(bugprone-macro-parentheses)
    EPF_DRIVER_FUNCTIONS(EPF_DECLARE)
} epf_driver_functions;

// Filled by the first epf_load_driver.
extern epf_driver_functions epf_driver;

epf_status epf_load_driver(void);
epf_status epf_driver_status(CUresult result, const char *what);

#endif
