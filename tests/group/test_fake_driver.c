// What only a machine with several GPUs would show, against a fake driver and runtime of 4 GPUs.
#include "check.h"
#include "comm/segment.h"
#include "device/cuda/driver.h"

#define NO_CONTEXT (-1)

// ---- The current device ----

static int thread_context; // the driver's
static int runtime_device; // the last that this copy of the runtime was given
static unsigned contexts;  // a bit for each device on which the process has one

epf_status __wrap_epf_load_driver(void) {
    return EPF_OK;
}

cudaError_t __wrap_cudaGetDevice(int *device) {
    *device = thread_context == NO_CONTEXT ? runtime_device : thread_context;
    return cudaSuccess;
}

// From CUDA 12 on, this opens the context.
cudaError_t __wrap_cudaSetDevice(int device) {
    thread_context = runtime_device = device;
    contexts |= 1u << device;
    return cudaSuccess;
}

static CUresult get_context(CUcontext *context) {
    *context = thread_context == NO_CONTEXT ? NULL : (CUcontext)&thread_context;
    return CUDA_SUCCESS;
}

static CUresult set_context(CUcontext context) {
    CHECK(!context);
    thread_context = NO_CONTEXT;
    return CUDA_SUCCESS;
}

static CUresult get_context_state(CUdevice device, unsigned *flags, int *active) {
    *flags = 0;
    *active = (int)(contexts >> device & 1);
    return CUDA_SUCCESS;
}

static void begin_thread(int context, unsigned open) {
    thread_context = context;
    runtime_device = 0;
    contexts = open;
    epf_driver.cuCtxGetCurrent = get_context;
    epf_driver.cuCtxSetCurrent = set_context;
    epf_driver.cuDevicePrimaryCtxGetState = get_context_state;
}

static void call_on(int device) {
    int previous = 0, current = 0;
    CHECK_OK(epf_gpu_enter(device, &previous));
    CHECK_OK(epf_gpu_current(&current));
    CHECK(current == device && (thread_context == device || device == 0));
    epf_gpu_leave(device, previous);
}

static void a_call_opens_no_context_on_gpu_0(void) {
    begin_thread(NO_CONTEXT, 0);
    for (int call = 0; call < 2; call++) {
        call_on(3);
        CHECK(contexts == 1u << 3 && thread_context == NO_CONTEXT);
    }
    call_on(0);
}

static void a_device_in_use_is_restored(void) {
    for (int device = 0; device < 4; device++) {
        begin_thread(device, 1u << device);
        call_on(2);
        CHECK(thread_context == device && contexts == (1u << device | 1u << 2));
    }
}

// ---- Allocating ----

static bool supports_rdma;
static CUmemAllocationProp requested;

static CUresult get_attribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    (void)device;
    *value =
        attribute != CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED || supports_rdma;
    return CUDA_SUCCESS;
}

static CUresult get_uuid(CUuuid *uuid, CUdevice device) {
    *uuid = (CUuuid){{(char)device}};
    return CUDA_SUCCESS;
}

static CUresult get_granule(size_t *granule, const CUmemAllocationProp *properties,
                            CUmemAllocationGranularity_flags option) {
    (void)properties, (void)option;
    *granule = 1;
    return CUDA_SUCCESS;
}

static CUresult record_request(CUmemGenericAllocationHandle *handle, size_t bytes,
                               const CUmemAllocationProp *properties, unsigned long long flags) {
    (void)handle, (void)bytes, (void)flags;
    requested = *properties;
    return CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult describe(CUresult result, const char **text) {
    (void)result;
    *text = "the driver's words";
    return CUDA_SUCCESS;
}

// A GPU without GPUDirect RDMA refuses an allocation that asks for it.
static void memory_is_for_rdma_where_the_gpu_has_it(void) {
    epf_driver.cuDeviceGetAttribute = get_attribute;
    epf_driver.cuDeviceGetUuid = get_uuid;
    epf_driver.cuMemGetAllocationGranularity = get_granule;
    epf_driver.cuMemCreate = record_request;
    epf_driver.cuGetErrorString = describe;
    for (int supports = 0; supports < 2; supports++) {
        epf_segment *segment = NULL;
        supports_rdma = supports;
        CHECK_FAILS(epf_segment_create(&epf_gpu_memory, 1, &segment), EPF_ERROR_MEMORY, "words");
        CHECK(requested.allocFlags.gpuDirectRDMACapable == supports);
    }
}

// ---- Importing. Creation turns to NCCL on EPF_ERROR_UNAVAILABLE alone. ----

static CUresult import_result;

static CUresult import(CUmemGenericAllocationHandle *handle, void *shared,
                       CUmemAllocationHandleType type) {
    (void)handle, (void)shared, (void)type;
    return import_result;
}

// The driver's other functions stay NULL: a failed import has nothing to map or free.
static epf_status import_with(CUresult result) {
    epf_segment *segment = NULL;
    epf_driver.cuMemImportFromShareableHandle = import;
    epf_driver.cuGetErrorString = describe;
    import_result = result;
    return epf_segment_import(&epf_gpu_memory, &(epf_segment_name){.bytes = 1}, 0, &segment);
}

static void a_hidden_gpu_is_unavailable(void) {
    CHECK_FAILS(import_with(CUDA_ERROR_INVALID_DEVICE), EPF_ERROR_UNAVAILABLE, "hidden");
}

static void other_failures_keep_their_status(void) {
    CHECK_FAILS(import_with(CUDA_ERROR_OUT_OF_MEMORY), EPF_ERROR_MEMORY, "the driver's words");
    CHECK_FAILS(import_with(CUDA_ERROR_OPERATING_SYSTEM), EPF_ERROR_SYSTEM, "the driver's words");
}

// ---- Remapping ----

enum {
    OWN_HANDLE = 1,
    SHOWN_HANDLE,
    FRESH_HANDLE
};

static CUmemGenericAllocationHandle mapped, released;
static bool accessible, map_fails, access_fails; // the last two, for the fresh memory

cudaError_t __wrap_cudaGetDeviceCount(int *count) {
    *count = 1;
    return cudaSuccess;
}

static CUresult map(CUdeviceptr base, size_t bytes, size_t offset,
                    CUmemGenericAllocationHandle handle, unsigned long long flags) {
    (void)base, (void)bytes, (void)offset, (void)flags;
    CHECK(!mapped && handle && handle != released);
    if (map_fails && handle == FRESH_HANDLE)
        return CUDA_ERROR_OUT_OF_MEMORY;
    mapped = handle;
    return CUDA_SUCCESS;
}

static CUresult unmap(CUdeviceptr base, size_t bytes) {
    (void)base, (void)bytes;
    CHECK(mapped);
    mapped = 0;
    accessible = false;
    return CUDA_SUCCESS;
}

static CUresult set_access(CUdeviceptr base, size_t bytes, const CUmemAccessDesc *access,
                           size_t count) {
    (void)base, (void)bytes, (void)access, (void)count;
    CHECK(mapped);
    accessible = !access_fails || mapped != FRESH_HANDLE;
    return accessible ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult release(CUmemGenericAllocationHandle handle) {
    CHECK(!released);
    released = handle;
    return CUDA_SUCCESS;
}

static void a_failed_remap_leaves_the_old_memory(void) {
    begin_thread(0, 1);
    epf_driver.cuDeviceGetUuid = get_uuid;
    epf_driver.cuMemMap = map;
    epf_driver.cuMemUnmap = unmap;
    epf_driver.cuMemSetAccess = set_access;
    epf_driver.cuMemRelease = release;
    epf_driver.cuGetErrorString = describe;
    const epf_segment earlier = {.handle = SHOWN_HANDLE}, fresh = {.handle = FRESH_HANDLE};
    for (int has_moved = 0; has_moved < 2; has_moved++) {
        epf_segment segment = {.handle = has_moved ? 0 : OWN_HANDLE, .mapped = true};
        const epf_segment *shown = has_moved ? &earlier : &segment;
        CUmemGenericAllocationHandle before = mapped = shown->handle;
        released = 0;
        for (int failing = 0; failing < 2; failing++) {
            map_fails = failing == 0;
            access_fails = failing == 1;
            CHECK_FAILS(epf_gpu_memory.remap(&segment, shown, &fresh), EPF_ERROR_MEMORY,
                        map_fails ? "cuMemMap" : "cuMemSetAccess");
            CHECK(mapped == before && accessible && !released);
        }
        access_fails = false;
        CHECK_OK(epf_gpu_memory.remap(&segment, shown, &fresh));
        CHECK(mapped == FRESH_HANDLE && accessible && released == (has_moved ? 0 : OWN_HANDLE));
    }
}

int main(int argc, char **argv) {
    static const test_case cases[] = {
        CASE(a_call_opens_no_context_on_gpu_0),        CASE(a_device_in_use_is_restored),
        CASE(memory_is_for_rdma_where_the_gpu_has_it), CASE(a_hidden_gpu_is_unavailable),
        CASE(other_failures_keep_their_status),        CASE(a_failed_remap_leaves_the_old_memory)};
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
