// A group on a GPU.
#include "convert/conversion.h"
#include "convert/counting.h"
#include "device/runtime.h"
#include "gate/gpu/launch.h"
#include "group/parts.h"

#include <string.h>

// A wait on the host polls at first, since it is usually over within microseconds, and then sleeps.
#define POLLING_NS (2 * EPF_NS_PER_MS)
#define NAP_NS 50000
#define ASKING_INTERVAL_NS (50 * EPF_NS_PER_MS)

static epf_status enter(const epf_group *group, int *previous_device) {
    int device = group->config.device, devices = 0;
    EPF_TRY(epf_cuda_device_count(&devices));
    EPF_REQUIRE(device >= 0 && device < devices, "device is %d; it must be from 0 to %d", device,
                devices - 1);
    return epf_cuda_enter(device, previous_device);
}

static void leave(const epf_group *group, int previous_device) {
    epf_cuda_leave(group->config.device, previous_device);
}

static epf_status open_device(epf_group *group) {
    EPF_CUDA_TRY(cudaDeviceGetAttribute(&group->device_sms, cudaDevAttrMultiProcessorCount,
                                        group->config.device));
    EPF_CUDA_TRY(
        cudaHostAlloc((void **)&group->monitor, sizeof *group->monitor, cudaHostAllocMapped));
    memset(group->monitor, 0, sizeof *group->monitor);
    EPF_CUDA_TRY(cudaHostGetDevicePointer((void **)&group->comm.monitor, group->monitor, 0));
    EPF_TRY(epf_gate_cuda_preload());
    EPF_TRY(epf_convert_cuda_preload());
    EPF_TRY(epf_count_cuda_preload());
    EPF_TRY(epf_cuda_exchange_preload());
    return epf_cuda_supports_pdl(&group->uses_pdl);
}

static void close_device(epf_group *group) {
    if (group->monitor && cudaFreeHost(group->monitor) != cudaSuccess)
        (void)cudaGetLastError();
}

static epf_status drain(void) {
    EPF_CUDA_TRY(cudaDeviceSynchronize());
    return EPF_OK;
}

// On a stream of its own, because the default one would wait for other groups' waiting kernels.
static epf_status copy(void *to, const void *from, size_t bytes) {
    cudaStream_t stream = NULL;
    EPF_CUDA_TRY(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    cudaError_t error = from ? cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream)
                             : cudaMemsetAsync(to, 0, bytes, stream);
    if (error == cudaSuccess)
        error = cudaStreamSynchronize(stream);
    (void)cudaStreamDestroy(stream);
    return epf_cuda_status(error, "copying a group's state");
}

static epf_status wait_for_stream(epf_group *group, epf_stream stream) {
    const epf_group_config *config = &group->config;
    int64_t start = epf_now_ns(), asked = start;
    while (config->interrupted && cudaStreamQuery(stream) == cudaErrorNotReady) {
        int64_t now = epf_now_ns();
        if (now - asked >= ASKING_INTERVAL_NS) {
            asked = now;
            if (config->interrupted(config->interrupted_context)) {
                __atomic_store_n(&group->monitor->aborted, 1, __ATOMIC_RELAXED);
                break;
            }
        }
        if (now - start >= POLLING_NS)
            epf_sleep_ns(NAP_NS);
    }
    EPF_CUDA_TRY(cudaStreamSynchronize(stream));
    return EPF_OK;
}

const epf_platform epf_cuda_platform = {
    .exchange = &epf_cuda_exchange,
    .network = &epf_cuda_network,
    .memory = &epf_cuda_memory,
    .enter = enter,
    .leave = leave,
    .open = open_device,
    .close = close_device,
    .drain = drain,
    .copy = copy,
    .wait_for_stream = wait_for_stream,
};
