#include "device/cuda/context.h"

#include "device/cuda/driver.h"

bool epf_thread_has_context(void) {
    CUcontext context = NULL;
    return epf_load_driver() != EPF_OK || epf_driver.cuCtxGetCurrent(&context) != CUDA_SUCCESS ||
           context;
}

bool epf_unbind_unless_open(int device) {
    unsigned flags = 0;
    int active = 0;
    return epf_load_driver() == EPF_OK &&
           epf_driver.cuDevicePrimaryCtxGetState(device, &flags, &active) == CUDA_SUCCESS &&
           !active && epf_driver.cuCtxSetCurrent(NULL) == CUDA_SUCCESS;
}
