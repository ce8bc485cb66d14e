// How a wait for a call of a non-blocking communicator ends, in both transports on NCCL.
#ifndef EPF_COMM_NCCL_SETUP_H
#define EPF_COMM_NCCL_SETUP_H

#include "comm/plugin.h"

#include <nccl.h>

// `cause` is why the wait was given up, if it was. `what` completes "NCCL did not".
static inline epf_status check_setup(const epf_transport_ctx *ctx, ncclResult_t result,
                                     epf_async_cause cause, const char *what) {
    if (cause == EPF_ASYNC_ABORTED)
        return FAIL(ctx, EPF_ERROR_ABORTED, "the wait for NCCL to %s was aborted", what);
    if (cause)
        return FAIL(ctx, EPF_ERROR_TIMEOUT,
                    "NCCL did not %s within the deadline: a rank has stopped, or cannot be "
                    "reached; NCCL_DEBUG=INFO shows more",
                    what);
    if (result == ncclSuccess)
        return EPF_OK;
    return FAIL(ctx, EPF_ERROR_SYSTEM, "NCCL did not %s: %s (%s)", what, ncclGetErrorString(result),
                ncclGetLastError(NULL));
}

#endif
