#include "comm/loader.h"

#include "comm/system.h"
#include "device/gpu.h"

#include <dlfcn.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// A wait on the host yields its core to the rank that it may be waiting for, and later naps.
#define YIELDING_NS (5 * EPF_NS_PER_MS)
#define NAP_NS 100000
// All ranks have just synchronised when a transport opens or resets, but NCCL takes seconds.
#define LEAST_SETUP_NS (30 * EPF_NS_PER_SECOND)

typedef struct transport_info {
    const char *name;
    epf_backend backend;
    const char *remedy;
} transport_info;

static const transport_info transports[] = {
    [EPF_TRANSPORT_AUTO] = {"auto"},
    [EPF_TRANSPORT_PEER_MEMORY] = {"peer_memory"},
    [EPF_TRANSPORT_MPI] = {"mpi", EPF_BACKEND_CPU,
                           "install MPI with its headers (Debian, Ubuntu: apt-get install "
                           "libopenmpi-dev) and build epflow again"},
    [EPF_TRANSPORT_NCCL] = {"nccl", EPF_BACKEND_CUDA,
                            "install NCCL with its headers (apt-get install libnccl-dev, or pip "
                            "install nvidia-nccl-cu13) and build epflow with CUDA"},
    [EPF_TRANSPORT_NVSHMEM] = {"nvshmem", EPF_BACKEND_CUDA,
                               "install NVSHMEM (pip install nvidia-nvshmem-cu13) and build epflow "
                               "with CUDA and NVSHMEM_ROOT set to its folder"},
    [EPF_TRANSPORT_NCCL_GIN] = {"nccl_gin", EPF_BACKEND_CUDA,
                                "install NCCL 2.32 or later (pip install nvidia-nccl-cu13) and "
                                "build epflow with CUDA and NCCL_ROOT set to its folder"},
};

// For the transports that carry messages, and for those with a link.
static const epf_transport_ops *substitutes[2];

void epf_substitute_transport(const epf_transport_ops *ops) {
    if (ops)
        substitutes[ops->link != NULL] = ops;
    else
        substitutes[0] = substitutes[1] = NULL;
}

static bool is_transport(epf_transport transport) {
    return (unsigned)transport < EPF_COUNT_OF(transports);
}

const char *epf_transport_name(epf_transport transport) {
    return is_transport(transport) ? transports[transport].name : "unknown";
}

static epf_status require_known(epf_transport transport) {
    EPF_REQUIRE(is_transport(transport), "transport is %d, which is no epf_transport",
                (int)transport);
    return EPF_OK;
}

epf_status epf_require_transport(epf_transport transport, epf_backend backend) {
    EPF_TRY(require_known(transport));
    const transport_info *info = &transports[transport];
    EPF_REQUIRE(!info->remedy || info->backend == backend,
                "transport is %s, which is for the %s back end only", info->name,
                info->backend == EPF_BACKEND_CUDA ? "cuda" : "cpu");
    return EPF_OK;
}

// A plug-in lies in the folder that the environment names, or beside this code, or wherever the
// loader finds libraries.
static void locate_plugin(const char *name, char *path, size_t room) {
    const char *folder = secure_getenv("EPFLOW_PLUGIN_PATH");
    if (folder && *folder) {
        snprintf(path, room, "%s/libepflow-%s.so", folder, name);
        return;
    }
    Dl_info own;
    const char *slash = dladdr(transports, &own) ? strrchr(own.dli_fname, '/') : NULL;
    if (slash)
        snprintf(path, room, "%.*s/libepflow-%s.so", (int)(slash - own.dli_fname), own.dli_fname,
                 name);
    if (!slash || access(path, F_OK) != 0)
        snprintf(path, room, "libepflow-%s.so", name);
}

static epf_status load_plugin(const char *name, const epf_transport_ops **ops) {
    char path[PATH_MAX];
    locate_plugin(name, path, sizeof path);
    void *plugin = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    *ops = plugin ? dlsym(plugin, EPF_PLUGIN_SYMBOL) : NULL;
    if (!*ops)
        return EPF_FAIL(EPF_ERROR_UNAVAILABLE, "%s", dlerror());
    if (strcmp((*ops)->version, EPF_VERSION_TEXT) != 0)
        return EPF_FAIL(EPF_ERROR_UNAVAILABLE, "%.200s is of epflow %s, not %s", path,
                        (*ops)->version, EPF_VERSION_TEXT);
    return EPF_OK;
}

epf_status epf_find_transport(epf_transport transport, const epf_transport_ops **ops) {
    const transport_info *info = &transports[transport];
    *ops = substitutes[transport == EPF_TRANSPORT_NVSHMEM || transport == EPF_TRANSPORT_NCCL_GIN];
    bool on_hip = EPF_WITH_HIP && info->backend == EPF_BACKEND_CUDA;
    if (!*ops && on_hip && transport != EPF_TRANSPORT_NCCL)
        return EPF_FAIL(EPF_ERROR_UNAVAILABLE,
                        EPF_HIP_LACKS "the %s transport; use nccl, which is RCCL here", info->name);
    if (!*ops && load_plugin(info->name, ops) != EPF_OK)
        return EPF_FAIL(EPF_ERROR_UNAVAILABLE, "the %s transport is absent: %s (%s)", info->name,
                        on_hip ? "install RCCL with its headers and build epflow again"
                               : info->remedy,
                        epf_last_error());
    const char *reason = (*ops)->why_unusable ? (*ops)->why_unusable() : NULL;
    return reason ? EPF_FAIL(EPF_ERROR_UNAVAILABLE, "the %s transport is unusable: %s", info->name,
                             reason)
                  : EPF_OK;
}

epf_status epf_transport_load(epf_transport transport) {
    const epf_transport_ops *ops = NULL;
    EPF_TRY(require_known(transport));
    return transports[transport].remedy ? epf_find_transport(transport, &ops) : EPF_OK;
}

epf_status epf_transport_gather(const epf_transport_ctx *ctx, epf_status status, const void *mine,
                                size_t bytes, const void **all) {
    epf_bootstrap_session *session = ctx->session;
    if (all)
        *all = session->gathered;
    status = bytes ? epf_gather(session, status, mine, bytes) : epf_agree(session, status);
    session->transport_failed = status != EPF_OK;
    return status;
}

epf_async_cause epf_transport_pause(const epf_transport_ctx *ctx, int64_t waited_ns) {
    int64_t allowed = (int64_t)__atomic_load_n(ctx->timeout_ns, __ATOMIC_RELAXED);
    if (waited_ns >= (ctx->session ? epf_max(allowed, LEAST_SETUP_NS) : allowed))
        return EPF_ASYNC_TIMEOUT;
    if (waited_ns < YIELDING_NS)
        sched_yield();
    else
        epf_sleep_ns(NAP_NS);
    return EPF_ASYNC_NONE;
}
