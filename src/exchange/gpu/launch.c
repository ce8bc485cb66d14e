#include "exchange/gpu/launch.h"

static epf_status launch(const void *kernel, const epf_step *step, int64_t blocks,
                         size_t shared_bytes, const void *const *arguments, epf_stream stream,
                         bool early) {
    cudaLaunchAttribute dependent = {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                     .val.programmaticStreamSerializationAllowed = 1};
    cudaLaunchConfig_t config = {
        .gridDim = {(unsigned)epf_max(epf_min(blocks, step->blocks), 1), 1, 1},
        .blockDim = {EPF_BLOCK_THREADS, 1, 1},
        .dynamicSmemBytes = shared_bytes,
        .stream = stream,
        .attrs = &dependent,
        .numAttrs = early,
    };
    return epf_cuda_status(cudaLaunchKernelExC(&config, kernel, (void **)arguments),
                           "launching a kernel of the exchange");
}

epf_status epf_launch(const void *kernel, const epf_step *step, int64_t blocks, size_t shared_bytes,
                      const void *const *arguments, epf_stream stream) {
    return launch(kernel, step, blocks, shared_bytes, arguments, stream, false);
}

epf_status epf_launch_pdl(const void *kernel, const epf_step *step, int64_t blocks,
                          size_t shared_bytes, const void *const *arguments, epf_stream stream) {
    return launch(kernel, step, blocks, shared_bytes, arguments, stream, step->uses_pdl);
}

epf_status epf_device_attribute(enum cudaDeviceAttr attribute, int *value) {
    int device = 0;
    EPF_CUDA_TRY(cudaGetDevice(&device));
    return epf_cuda_status(cudaDeviceGetAttribute(value, attribute, device),
                           "reading a device's attribute");
}
