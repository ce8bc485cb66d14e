// Segments in GPU memory, through the driver's virtual memory calls: unlike those of cudaIpc, their
// mappings stay valid when the exporting process dies. A name's opaque bytes hold the GPU's UUID.
#include "device/shareable.h"

#include "device/cuda/copies.h"
#include "device/cuda/driver.h"

#include <inttypes.h>
#include <string.h>

#define HANDLE_TYPE CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR

#define CALL(name, ...) epf_driver_status(epf_driver.name(__VA_ARGS__), #name)

static _Thread_local bool creates_on_host;

void epf_gpu_put_segments_on_host(bool on_host) {
    creates_on_host = on_host;
}

static epf_status map(epf_segment *segment) {
    CUdeviceptr base = 0;
    EPF_TRY(CALL(cuMemAddressReserve, &base, segment->name.bytes, 0, 0, 0));
    segment->base = (char *)base; // NOLINT(performance-no-int-to-ptr)
    EPF_TRY(CALL(cuMemMap, base, segment->name.bytes, 0, segment->handle, 0));
    segment->mapped = true;
    return EPF_OK;
}

static epf_status describe(int device, CUmemAllocationProp *properties) {
    int managed = 0, shareable = 0, rdma = 0;
    EPF_TRY(CALL(cuDeviceGetAttribute, &managed,
                 CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, device));
    EPF_TRY(CALL(cuDeviceGetAttribute, &shareable,
                 CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, device));
    EPF_TRY(CALL(cuDeviceGetAttribute, &rdma,
                 CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, device));
    if (!managed)
        return EPF_FAIL(EPF_ERROR_UNAVAILABLE, "GPU %d lacks CUDA's virtual memory management",
                        device);
    // Ranks of one process need no descriptor, so its absence is an error only in `share`.
    *properties = (CUmemAllocationProp){
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = shareable ? HANDLE_TYPE : CU_MEM_HANDLE_TYPE_NONE,
        .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device},
        // Without it a network adapter cannot register the memory, as NCCL has it do in a graph.
        .allocFlags.gpuDirectRDMACapable = rdma != 0,
    };
    return EPF_OK;
}

static epf_status allocate(epf_segment *segment, const CUmemAllocationProp *properties) {
    size_t granule = 1;
    CUmemGenericAllocationHandle handle = 0;
    EPF_TRY(CALL(cuMemGetAllocationGranularity, &granule, properties,
                 CU_MEM_ALLOC_GRANULARITY_RECOMMENDED));
    segment->name.bytes = (uint64_t)epf_round_up((int64_t)segment->name.bytes, (int64_t)granule);
    EPF_TRY(CALL(cuMemCreate, &handle, segment->name.bytes, properties, 0));
    segment->handle = handle;
    return EPF_OK;
}

// On the NUMA node nearest to the GPU, or failing that on node 0.
static epf_status create_on_host(epf_segment *segment, int device) {
#if CUDA_VERSION >= 12020
    int node = 0;
    EPF_TRY(CALL(cuDeviceGetAttribute, &node, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, device));
    CUmemAllocationProp properties = {
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .location = {.type = CU_MEM_LOCATION_TYPE_HOST_NUMA, .id = node},
    };
    if (node <= 0 || allocate(segment, &properties) != EPF_OK) {
        properties.location.id = 0;
        EPF_TRY(allocate(segment, &properties));
    }
    EPF_TRY(map(segment));
    // Kernels do not need this, but it lets the runtime copy from host to host on the processor.
    CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    epf_driver.cuMemSetAccess((CUdeviceptr)segment->base, segment->name.bytes, &access, 1);
    return EPF_OK;
#else
    (void)segment;
    return EPF_FAIL(EPF_ERROR_UNAVAILABLE, "host memory for GPU %d's windows needs CUDA 12.2",
                    device);
#endif
}

static epf_status create(epf_segment *segment) {
    int device = 0;
    CUmemAllocationProp properties;
    EPF_CUDA_TRY(cudaGetDevice(&device));
    EPF_TRY(epf_load_driver());
    EPF_TRY(CALL(cuDeviceGetUuid, (CUuuid *)segment->name.opaque, device));
    if (creates_on_host)
        return create_on_host(segment, device);
    EPF_TRY(describe(device, &properties));
    epf_status status = allocate(segment, &properties);
    if (status != EPF_OK)
        return EPF_FAIL(status, "the windows and arena take %" PRIu64 " bytes of GPU %d, and %s",
                        segment->name.bytes, device, epf_last_error());
    return map(segment);
}

static epf_status share(epf_segment *segment, int *descriptor) {
    if (CALL(cuMemExportToShareableHandle, descriptor, segment->handle, HANDLE_TYPE, 0) == EPF_OK)
        return EPF_OK;
    return EPF_FAIL(EPF_ERROR_UNAVAILABLE, "the GPU cannot share memory between processes: %s",
                    epf_last_error());
}

static epf_status import(epf_segment *segment, int descriptor) {
    CUmemGenericAllocationHandle handle = 0;
    void *shared = (void *)(intptr_t)descriptor; // NOLINT(performance-no-int-to-ptr)
    CUresult result = epf_driver.cuMemImportFromShareableHandle(&handle, shared, HANDLE_TYPE);
    epf_status status = epf_driver_status(result, "cuMemImportFromShareableHandle");
    // With this status, the group's creation turns to NCCL.
    if (result == CUDA_ERROR_INVALID_DEVICE)
        return EPF_FAIL(EPF_ERROR_UNAVAILABLE,
                        "its GPU may be hidden from this process, as when each task sees only its "
                        "own: %s",
                        epf_last_error());
    EPF_TRY(status);
    segment->handle = handle;
    return map(segment);
}

// Says nothing about a GPU that is hidden from this process; then only the attempt can tell.
static epf_status require_peer_access(int device, const void *owner_uuid) {
    int devices = 0;
    EPF_TRY(epf_gpu_count(&devices));
    for (int other = 0; other < devices; other++) {
        CUuuid uuid;
        int allowed = 1;
        EPF_TRY(CALL(cuDeviceGetUuid, &uuid, other));
        if (other != device && memcmp(&uuid, owner_uuid, sizeof uuid) == 0)
            EPF_CUDA_TRY(cudaDeviceCanAccessPeer(&allowed, device, other));
        if (!allowed)
            return EPF_FAIL(EPF_ERROR_UNAVAILABLE,
                            "GPU %d has no peer access to GPU %d; 'nvidia-smi topo -p2p w' shows "
                            "which pairs have",
                            device, other);
    }
    return EPF_OK;
}

static epf_status enable_access(epf_segment *segment) {
    int device = 0;
    EPF_CUDA_TRY(cudaGetDevice(&device));
    uint64_t bit = device < 64 ? UINT64_C(1) << device : 0;
    if (segment->accessible_from & bit)
        return EPF_OK;
    EPF_TRY(require_peer_access(device, segment->name.opaque));
    CUmemAccessDesc access = {{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device},
                              CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    epf_status status =
        CALL(cuMemSetAccess, (CUdeviceptr)segment->base, segment->name.bytes, &access, 1);
    if (status == EPF_ERROR_SYSTEM)
        return EPF_FAIL(EPF_ERROR_UNAVAILABLE, "GPU %d has no peer access to that memory: %s",
                        device, epf_last_error());
    if (status == EPF_OK)
        segment->accessible_from |= bit;
    return status;
}

static epf_status replace_mapping(epf_segment *segment, CUmemGenericAllocationHandle handle) {
    CUdeviceptr base = (CUdeviceptr)segment->base;
    if (segment->mapped)
        EPF_TRY(CALL(cuMemUnmap, base, segment->name.bytes));
    segment->mapped = false;
    segment->accessible_from = 0;
    EPF_TRY(CALL(cuMemMap, base, segment->name.bytes, 0, handle, 0));
    segment->mapped = true;
    return enable_access(segment);
}

static epf_status remap(epf_segment *segment, const epf_segment *shown, const epf_segment *fresh) {
    epf_status status = replace_mapping(segment, fresh->handle);
    if (status != EPF_OK) {
        // The group goes on using the address, if only to mark itself as broken.
        char message[EPF_MESSAGE_BYTES];
        memcpy(message, epf_last_error(), sizeof message);
        (void)replace_mapping(segment, shown->handle);
        return EPF_FAIL(status, "%s", message);
    }
    // A mapping keeps its memory alive, so the segment needs no handle afterwards.
    if (segment->handle)
        epf_driver.cuMemRelease(segment->handle);
    segment->handle = 0;
    return EPF_OK;
}

static void destroy(epf_segment *segment) {
    if (segment->mapped)
        epf_driver.cuMemUnmap((CUdeviceptr)segment->base, segment->name.bytes);
    if (segment->base)
        epf_driver.cuMemAddressFree((CUdeviceptr)segment->base, segment->name.bytes);
    if (segment->handle)
        epf_driver.cuMemRelease(segment->handle);
}

const epf_memory_kind epf_gpu_memory = {create, share,   import,        enable_access,
                                        remap,  destroy, epf_cuda_copy, epf_cuda_copy_words};
