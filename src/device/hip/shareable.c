// Segments in an AMD GPU's memory. Peers write them while kernels poll them, so they are uncached
// and shared through hipIpc, as RCCL's buffers are (its p2p.cc). hipMemCreate's memory comes from
// the coarse-grained pool (rocdevice.cpp of ROCm/clr), which is not coherent while a kernel runs.
// Without those virtual memory calls there is no `remap`.
//
// A name's opaque bytes hold the GPU's PCI address, since not every GPU has a UUID.
#include "device/shareable.h"

#include "device/cuda/copies.h"
#include "device/hip/status.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

// The runtime cuts smaller allocations out of blocks of this size, and shares a block as a whole.
#define GRANULE (INT64_C(2) << 20)

static _Thread_local bool creates_on_host;

void epf_gpu_put_segments_on_host(bool on_host) {
    creates_on_host = on_host;
}

static epf_status create(epf_segment *segment) {
    int device = 0;
    if (creates_on_host)
        return EPF_FAIL(EPF_ERROR_UNAVAILABLE, EPF_HIP_LACKS "windows in host memory");
    EPF_HIP_TRY(hipGetDevice(&device));
    EPF_HIP_TRY(hipDeviceGetPCIBusId(segment->name.opaque, sizeof segment->name.opaque, device));
    segment->name.bytes = (uint64_t)epf_round_up((int64_t)segment->name.bytes, GRANULE);
    void *base = NULL;
    epf_status status = epf_hip_status(
        hipExtMallocWithFlags(&base, segment->name.bytes, hipDeviceMallocUncached), "allocating");
    if (status != EPF_OK)
        return EPF_FAIL(status, "the windows and arena take %" PRIu64 " bytes of GPU %d, and %s",
                        segment->name.bytes, device, epf_last_error());
    segment->base = base;
    return EPF_OK;
}

// The descriptor is that of a file in memory, which holds the handle.
static epf_status share(epf_segment *segment, int *descriptor) {
    hipIpcMemHandle_t handle;
    if (epf_hip_status(hipIpcGetMemHandle(&handle, segment->base), "hipIpcGetMemHandle") != EPF_OK)
        return EPF_FAIL(EPF_ERROR_UNAVAILABLE,
                        "the GPU cannot share memory between processes; its driver may need "
                        "HSA_ENABLE_IPC_MODE_LEGACY=0: %s",
                        epf_last_error());
    int file = memfd_create("epflow-handle", MFD_CLOEXEC);
    if (file >= 0 && write(file, &handle, sizeof handle) == sizeof handle) {
        *descriptor = file;
        return EPF_OK;
    }
    epf_status status =
        EPF_FAIL(EPF_ERROR_SYSTEM, "storing a memory handle failed: %s", strerror(errno));
    if (file >= 0)
        close(file);
    return status;
}

static epf_status import(epf_segment *segment, int descriptor) {
    hipIpcMemHandle_t handle;
    void *base = NULL;
    if (pread(descriptor, &handle, sizeof handle, 0) != sizeof handle)
        return EPF_FAIL(EPF_ERROR_SYSTEM, "its descriptor holds no memory handle");
    // With this status, the group's creation turns to RCCL.
    if (epf_hip_status(hipIpcOpenMemHandle(&base, handle, hipIpcMemLazyEnablePeerAccess),
                       "hipIpcOpenMemHandle") != EPF_OK)
        return EPF_FAIL(EPF_ERROR_UNAVAILABLE, "its GPU may be hidden from this process: %s",
                        epf_last_error());
    segment->base = base;
    return EPF_OK;
}

// Says nothing about a GPU that is hidden from this process; then only the attempt can tell.
static epf_status enable_access(epf_segment *segment) {
    int device = 0, owner = 0, allowed = 0;
    char address[sizeof segment->name.opaque + 1] = "";
    memcpy(address, segment->name.opaque, sizeof segment->name.opaque);
    EPF_HIP_TRY(hipGetDevice(&device));
    hipError_t error = hipDeviceGetByPCIBusId(&owner, address);
    epf_hip_ignore(error);
    if (error != hipSuccess || owner == device)
        return EPF_OK;
    EPF_HIP_TRY(hipDeviceCanAccessPeer(&allowed, device, owner));
    if (!allowed)
        return EPF_FAIL(EPF_ERROR_UNAVAILABLE,
                        "GPU %d has no peer access to GPU %d; 'rocm-smi --showtopoaccess' shows "
                        "which pairs have",
                        device, owner);
    // Opening a handle has mapped it for all of the importing GPU's peers.
    error = segment->imported ? hipSuccess : hipDeviceEnablePeerAccess(owner, 0);
    epf_hip_ignore(error);
    return epf_hip_status(error == hipErrorPeerAccessAlreadyEnabled ? hipSuccess : error,
                          "hipDeviceEnablePeerAccess");
}

// Both wait for the device (hip_memory.cpp).
static void destroy(epf_segment *segment) {
    if (segment->base)
        epf_hip_ignore(segment->imported ? hipIpcCloseMemHandle(segment->base)
                                         : hipFree(segment->base));
}

const epf_memory_kind epf_gpu_memory = {.create = create,
                                        .share = share,
                                        .import = import,
                                        .enable_access = enable_access,
                                        .destroy = destroy,
                                        .copy = epf_cuda_copy,
                                        .copy_words = epf_cuda_copy_words};
