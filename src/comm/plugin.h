// How a plug-in passes on a failure, since the library's own macros are out of its reach.
#ifndef EPF_COMM_PLUGIN_H
#define EPF_COMM_PLUGIN_H

#include "comm/transport.h"

#define FAIL(ctx, status, ...) ((ctx)->set_message(__VA_ARGS__), (status))
#define TRY(call)                                                                                  \
    do {                                                                                           \
        epf_status tried_status = (call);                                                          \
        if (tried_status != EPF_OK)                                                                \
            return tried_status;                                                                   \
    } while (0)

#if EPF_WITH_CUDA
#include <cuda_runtime_api.h>

#define CUDA(ctx, call) check_cuda(ctx, call, #call)

static inline epf_status check_cuda(const epf_transport_ctx *ctx, cudaError_t error,
                                    const char *what) {
    if (error == cudaSuccess)
        return EPF_OK;
    (void)cudaGetLastError();
    return FAIL(ctx, EPF_ERROR_SYSTEM, "%s failed: %s", what, cudaGetErrorString(error));
}
#endif

#endif
