#include "core/backend.h"

#include "core/status.h"

#if EPF_WITH_CUDA
#include "device/runtime.h"
#endif

epf_status epf_require_backend(epf_backend backend) {
    EPF_REQUIRE(backend == EPF_BACKEND_CPU || backend == EPF_BACKEND_CUDA,
                "backend is %d; it must be EPF_BACKEND_CPU or EPF_BACKEND_CUDA", (int)backend);
    if (backend == EPF_BACKEND_CUDA && !EPF_WITH_CUDA)
        return EPF_FAIL(EPF_ERROR_UNAVAILABLE,
                        "epflow was built without CUDA; build it again with nvcc on the PATH");
    return EPF_OK;
}

epf_status epf_device_count(epf_backend backend, int32_t *count) {
    int devices = 1;
    if (count)
        *count = 0;
    EPF_TRY(epf_require_backend(backend));
#if EPF_WITH_CUDA
    if (backend == EPF_BACKEND_CUDA)
        EPF_TRY(epf_cuda_device_count(&devices));
#endif
    if (count)
        *count = devices;
    return EPF_OK;
}
