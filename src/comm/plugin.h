// How a plug-in passes on a failure. It links a copy of its own of the GPU's runtime, which alone
// knows its kernels, and of epf_last_error's message. So only the context reaches the library's.
#ifndef EPF_COMM_PLUGIN_H
#define EPF_COMM_PLUGIN_H

#include "comm/transport.h"
#include "device/gpu.h"

#define FAIL(ctx, status, ...) ((ctx)->set_message(__VA_ARGS__), (status))
#define TRY EPF_TRY
#define GPU(ctx, call) check_gpu(ctx, call) // for the functions of gpu.h

static inline epf_status check_gpu(const epf_transport_ctx *ctx, epf_status status) {
    return status == EPF_OK ? EPF_OK : FAIL(ctx, status, "%s", epf_last_error());
}

#endif
