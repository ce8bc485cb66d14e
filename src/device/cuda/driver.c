#include "device/cuda/driver.h"

#include <pthread.h>

#define DRIVER_VERSION 12000

epf_driver_functions epf_driver;
static const char *missing;

static void *look_up(const char *name) {
    void *function = NULL;
#if CUDART_VERSION >= 12050
    cudaError_t error =
        cudaGetDriverEntryPointByVersion(name, &function, DRIVER_VERSION, cudaEnableDefault, NULL);
#else
    cudaError_t error = cudaGetDriverEntryPoint(name, &function, cudaEnableDefault, NULL);
#endif
    if (error != cudaSuccess || !function)
        missing = name;
    return function;
}

static void look_up_all(void) {
#define LOOK_UP(name) epf_driver.name = look_up(#name);
    EPF_DRIVER_FUNCTIONS(LOOK_UP)
}

epf_status epf_load_driver(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, look_up_all);
    if (missing)
        return EPF_FAIL(EPF_ERROR_UNAVAILABLE, "the CUDA driver lacks %s", missing);
    return EPF_OK;
}

epf_status epf_driver_status(CUresult result, const char *what) {
    if (result == CUDA_SUCCESS)
        return EPF_OK;
    const char *text = NULL;
    epf_driver.cuGetErrorString(result, &text);
    return EPF_FAIL(result == CUDA_ERROR_OUT_OF_MEMORY ? EPF_ERROR_MEMORY : EPF_ERROR_SYSTEM,
                    "%s failed: %s", what, text ? text : "unknown error");
}

epf_status epf_gpu_map_tensor(const void *data, const epf_tensor_shape *shape,
                              epf_tensor_map *map) {
    _Static_assert(sizeof *map == sizeof(CUtensorMap), "the two are one");
    cuuint64_t sizes[EPF_TENSOR_DIMS], strides[EPF_TENSOR_DIMS];
    cuuint32_t box[EPF_TENSOR_DIMS], steps[EPF_TENSOR_DIMS];
    for (int dim = 0; dim < shape->dims; dim++) {
        sizes[dim] = (cuuint64_t)shape->sizes[dim];
        strides[dim] = (cuuint64_t)shape->strides[dim];
        box[dim] = (cuuint32_t)shape->box[dim];
        steps[dim] = 1;
    }
    EPF_TRY(epf_load_driver());
    // Fetching more than a box's 128 bytes of a row slows a stream of weights by 3% on an H200.
    return epf_driver_status(epf_driver.cuTensorMapEncodeTiled(
                                 (CUtensorMap *)map, CU_TENSOR_MAP_DATA_TYPE_UINT8,
                                 (cuuint32_t)shape->dims, (void *)data, sizes, strides + 1, box,
                                 steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_NONE,
                                 CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
                             "describing an array for TMA");
}
