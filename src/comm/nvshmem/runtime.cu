#include "comm/nvshmem/runtime.h"

#include <nvshmem.h>
#include <nvshmemx.h>

static_assert(sizeof(epf_unique_id) == sizeof(nvshmemx_uniqueid_t), "ids differ in size");

#define NVSHMEM(ctx, call) check_nvshmem(ctx, call, #call)

static epf_status check_nvshmem(const epf_transport_ctx *ctx, int result, const char *what) {
    return result == 0 ? EPF_OK
                       : FAIL(ctx, EPF_ERROR_SYSTEM,
                              "%s gave error %d; NVSHMEM_DEBUG=INFO tells more", what, result);
}

epf_status epf_runtime_check_version(const epf_transport_ctx *ctx) {
    int major = 0, minor = 0, patch = 0;
    nvshmemx_vendor_get_version_info(&major, &minor, &patch);
    if (major == NVSHMEM_VENDOR_MAJOR_VERSION &&
        (minor > NVSHMEM_VENDOR_MINOR_VERSION ||
         (minor == NVSHMEM_VENDOR_MINOR_VERSION && patch >= NVSHMEM_VENDOR_PATCH_VERSION)))
        return EPF_OK;
    return FAIL(ctx, EPF_ERROR_UNAVAILABLE,
                "NVSHMEM %d.%d.%d is loaded; epflow was built for %d.%d.%d or a later %d.x", major,
                minor, patch, NVSHMEM_VENDOR_MAJOR_VERSION, NVSHMEM_VENDOR_MINOR_VERSION,
                NVSHMEM_VENDOR_PATCH_VERSION, NVSHMEM_VENDOR_MAJOR_VERSION);
}

bool epf_runtime_is_started(void) {
    return nvshmemx_init_status() != NVSHMEM_STATUS_NOT_INITIALIZED;
}

epf_status epf_runtime_make_id(const epf_transport_ctx *ctx, epf_unique_id *id) {
    nvshmemx_uniqueid_t made = NVSHMEMX_UNIQUEID_INITIALIZER;
    TRY(NVSHMEM(ctx, nvshmemx_get_uniqueid(&made)));
    memcpy(id, &made, sizeof made);
    return EPF_OK;
}

// nvshmemx_init_attr would do this and the attaching at once, but it exits if it fails.
epf_status epf_runtime_start(const epf_transport_ctx *ctx, const epf_unique_id *id) {
    static nvshmemx_uniqueid_t kept; // NVSHMEM takes its address
    nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
    memcpy(&kept, id, sizeof kept);
    TRY(NVSHMEM(ctx, nvshmemx_set_attr_uniqueid_args(ctx->rank, ctx->ranks, &kept, &attributes)));
    return NVSHMEM(ctx, nvshmemx_hostlib_init_attr(NVSHMEMX_INIT_WITH_UNIQUEID, &attributes));
}

epf_status epf_runtime_attach(const epf_transport_ctx *ctx) {
    // A start that fails on the device reports success, and leaves the next call to exit.
    if (nvshmemx_init_status() < NVSHMEM_STATUS_IS_INITIALIZED)
        return FAIL(ctx, EPF_ERROR_UNAVAILABLE,
                    "NVSHMEM could not set up device %d or reach its peers; NVSHMEM_DEBUG=INFO "
                    "tells why",
                    ctx->device);
    return NVSHMEM(ctx, nvshmemx_init_attr(0, NULL));
}

int epf_runtime_pe(void) {
    return nvshmem_my_pe();
}

int epf_runtime_pes(void) {
    return nvshmem_n_pes();
}

char *epf_runtime_allocate(int64_t bytes) {
    return (char *)nvshmem_align(256, (size_t)bytes);
}

void epf_runtime_free(char *memory) {
    nvshmem_free(memory);
}

char *epf_runtime_map(const char *memory, int pe) {
    return (char *)nvshmem_ptr(memory, pe);
}
