// The HIP back end's host side, on a stand-in for the runtime: two GPUs whose memory is the host's,
// and on which kernels do nothing. This program's functions come before those of libamdhip64.
#include "check.h"
#include "comm/segment.h"
#include "device/hip/fp8.h"

#include <epflow/epflow.h>
#include <hip/hip_runtime_api.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    SHARED_BYTES = 64 << 10,
    STATIC_SHARED_BYTES = 1000
};

static int current, launches, opened, enabled_peer = -1, peers_reach = 1, clock_khz = 100000;
static const char *target = "gfx942:sramecc+:xnack-";
static unsigned device_flags, host_flags;

// NOLINTBEGIN(readability-*, misc-unused-parameters)
#pragma GCC diagnostic ignored "-Wunused-parameter"
#define FAKE(name, parameters, action)                                                             \
    hipError_t name parameters {                                                                   \
        action;                                                                                    \
        return hipSuccess;                                                                         \
    }
FAKE(hipGetDeviceCount, (int *count), *count = 2)
FAKE(hipGetDevice, (int *device), *device = current)
FAKE(hipSetDevice, (int device), current = device)
FAKE(hipGetLastError, (void), )
FAKE(hipDeviceSynchronize, (void), )
FAKE(hipGetDeviceProperties, (hipDeviceProp_t * found, int device), memset(found, 0, sizeof *found);
     snprintf(found->gcnArchName, sizeof found->gcnArchName, "%s", target))
FAKE(hipDeviceGetAttribute, (int *value, hipDeviceAttribute_t which, int device),
     *value = which == hipDeviceAttributeWallClockRate             ? clock_khz
              : which == hipDeviceAttributeMaxSharedMemoryPerBlock ? SHARED_BYTES
                                                                   : 304)
FAKE(hipDeviceGetPCIBusId, (char *text, int room, int device),
     snprintf(text, (size_t)room, "%d", device))
FAKE(hipDeviceGetByPCIBusId, (int *device, const char *text), *device = *text - '0')
FAKE(hipDeviceCanAccessPeer, (int *can, int device, int peer), *can = peers_reach)
FAKE(hipDeviceEnablePeerAccess, (int peer, unsigned flags), enabled_peer = peer)
FAKE(hipExtMallocWithFlags, (void **memory, size_t bytes, unsigned flags), device_flags = flags;
     *memory = aligned_alloc(256, (size_t)epf_round_up((int64_t)bytes, 256)))
FAKE(hipHostMalloc, (void **memory, size_t bytes, unsigned flags), host_flags = flags;
     *memory = aligned_alloc(256, (size_t)epf_round_up((int64_t)bytes, 256)))
FAKE(hipFree, (void *memory), free(memory))
FAKE(hipHostFree, (void *memory), free(memory))
FAKE(hipIpcGetMemHandle, (hipIpcMemHandle_t * handle, void *memory),
     *handle = (hipIpcMemHandle_t){0};
     memcpy(handle, &memory, sizeof memory))
FAKE(hipIpcOpenMemHandle, (void **memory, hipIpcMemHandle_t handle, unsigned flags), opened++;
     memcpy(memory, &handle, sizeof *memory))
FAKE(hipIpcCloseMemHandle, (void *memory), opened--)
FAKE(hipMemcpyAsync, (void *to, const void *from, size_t bytes, hipMemcpyKind kind, hipStream_t on),
     memcpy(to, from, bytes))
FAKE(hipMemsetAsync, (void *to, int byte, size_t bytes, hipStream_t on), memset(to, byte, bytes))
FAKE(hipStreamCreateWithPriority, (hipStream_t * stream, unsigned flags, int priority),
     *stream = (hipStream_t)&current)
FAKE(hipStreamDestroy, (hipStream_t stream), )
FAKE(hipStreamSynchronize, (hipStream_t stream), )
FAKE(hipStreamIsCapturing, (hipStream_t stream, hipStreamCaptureStatus *status),
     *status = hipStreamCaptureStatusNone)
FAKE(hipThreadExchangeStreamCaptureMode, (hipStreamCaptureMode * mode), )
FAKE(hipFuncGetAttributes, (struct hipFuncAttributes * found, const void *kernel),
     *found = (struct hipFuncAttributes){.sharedSizeBytes = STATIC_SHARED_BYTES})
FAKE(hipLaunchKernel,
     (const void *kernel, dim3 grid, dim3 block, void **arguments, size_t bytes, hipStream_t on),
     launches++)
// NOLINTEND(readability-*, misc-unused-parameters)

// It comes first, since a device is checked only until it passes.
static void other_gpus_are_refused(void) {
    int previous = 0;
    target = "gfx1100";
    CHECK_FAILS(epf_gpu_enter(1, &previous), EPF_ERROR_UNAVAILABLE, "GPU 1 is a gfx1100;");
    target = "gfx942:sramecc+:xnack-";
    clock_khz = 25000;
    CHECK_FAILS(epf_gpu_enter(1, &previous), EPF_ERROR_UNAVAILABLE, "25000 kHz");
    clock_khz = 100000;
    CHECK(current == 0);
    CHECK_OK(epf_gpu_enter(1, &previous));
    CHECK(current == 1);
    epf_gpu_leave(1, previous);
    CHECK(current == 0);
}

static void memory_is_coherent(void) {
    void *device = NULL, *host = NULL;
    epf_segment *segment = NULL;
    CHECK_OK(epf_gpu_allocate(EPF_MEMORY_DEVICE, 8, &device));
    CHECK_OK(epf_gpu_allocate(EPF_MEMORY_MAPPED, 8, &host));
    CHECK(device_flags == hipDeviceMallocFinegrained && host_flags & hipHostMallocCoherent);
    CHECK_OK(epf_segment_create(&epf_gpu_memory, 8, &segment));
    CHECK(device_flags == hipDeviceMallocUncached);
    epf_segment_release(segment);
    epf_gpu_free(EPF_MEMORY_DEVICE, device);
    epf_gpu_free(EPF_MEMORY_MAPPED, host);
}

static void segments_reach_peers(void) {
    epf_segment *own = NULL, *imported = NULL;
    int descriptor = -1;
    CHECK_OK(epf_segment_create(&epf_gpu_memory, 8, &own));
    CHECK_OK(epf_gpu_memory.share(own, &descriptor));
    current = 1;
    // Every importer gets the same open file.
    for (int importer = 0; importer < 2; importer++) {
        CHECK_OK(epf_segment_import(&epf_gpu_memory, &own->name, descriptor, &imported));
        CHECK_OK(epf_segment_enable_access(imported));
        CHECK(imported->base == own->base && opened == 1 && enabled_peer == -1);
        epf_segment_release(imported);
    }
    CHECK(opened == 0);
    CHECK_OK(epf_segment_enable_access(own));
    CHECK(enabled_peer == 0);
    peers_reach = 0;
    CHECK_FAILS(epf_segment_enable_access(own), EPF_ERROR_UNAVAILABLE, "no peer access to GPU 0");
    peers_reach = 1;
    current = 0;
    close(descriptor);
    epf_segment_release(own);
}

static void static_shared_memory_counts(void) {
    epf_launch_config config = {1, 64, .shared_bytes = SHARED_BYTES - STATIC_SHARED_BYTES};
    launches = 0;
    CHECK_OK(epf_gpu_launch("the kernel", &config, config, NULL, NULL));
    config.shared_bytes++;
    CHECK_FAILS(epf_gpu_launch("the kernel", &config, config, NULL, NULL), EPF_ERROR_UNAVAILABLE,
                "the kernel needs 65537 bytes");
    CHECK(launches == 1);
}

static epf_group *create_group(epf_bootstrap *bootstrap) {
    epf_group_config config = {.size = sizeof config,
                               .backend = EPF_BACKEND_CUDA,
                               .experts = 2,
                               .max_topk = 1,
                               .dtype = EPF_BFLOAT16,
                               .hidden = 128,
                               .max_tokens = 1};
    epf_group *group = NULL;
    char name[32];
    snprintf(name, sizeof name, "fake-hip-%d", (int)getpid());
    *bootstrap = (epf_bootstrap){.size = sizeof *bootstrap};
    CHECK_OK(epf_bootstrap_open_local(name, 0, 1, 0, bootstrap));
    CHECK_OK(epf_group_create(&config, bootstrap, &group));
    return group;
}

static void what_is_absent_is_named(void) {
    const epf_status lacking = EPF_ERROR_UNAVAILABLE;
    epf_bootstrap bootstrap;
    epf_group *group = create_group(&bootstrap);
    epf_experts experts = {.size = sizeof experts,
                           .backend = EPF_BACKEND_CUDA,
                           .dtype = EPF_BFLOAT16,
                           .count = 2,
                           .hidden = 128,
                           .intermediate = 128};
    epf_feed_forward_args args = {.size = sizeof args};
    epf_layer_args layer = {.size = sizeof layer, .experts = &experts, .tokens = 1};
    size_t bytes = 0;
    CHECK_FAILS(epf_transport_load(EPF_TRANSPORT_NVSHMEM), lacking, "lacks the nvshmem");
    CHECK_FAILS(epf_transport_load(EPF_TRANSPORT_NCCL_GIN), lacking, "lacks the nccl_gin");
    CHECK_FAILS(epf_group_mask(group, NULL), lacking, "lacks masking");
    CHECK_FAILS(epf_group_rejoin(group, &bootstrap), lacking, "rejoining");
    CHECK_FAILS(epf_feed_forward(&experts, &args, NULL), lacking, "epf_feed_forward");
    CHECK_FAILS(epf_layer_bytes(group, &layer, &bytes), lacking, "epf_layer");
    CHECK_FAILS(epf_layer(group, &layer, NULL), lacking, "epf_layer");
    experts.backend = EPF_BACKEND_CPU;
    CHECK_OK(epf_feed_forward_bytes(&experts, 1, &bytes));
    epf_group_destroy(group);
    epf_bootstrap_close_local(&bootstrap);
}

static void one_launch_becomes_the_halves(void) {
    static _Alignas(256) uint16_t token[128], rows[2][128];
    static _Alignas(256) char memory[1 << 16];
    int32_t id = 0;
    float weight = 1;
    epf_bootstrap bootstrap;
    epf_group *group = create_group(&bootstrap);
    epf_handle handle = {.size = sizeof handle, .tokens = 1, .flags = EPF_HANDLE_ONE_LAUNCH};
    CHECK_OK(epf_handle_init(group, &handle));
    CHECK(handle.memory_bytes <= sizeof memory && handle.capacity <= 2);
    handle.memory = memory;
    epf_routing routing = {.size = sizeof routing, .ids = &id, .weights = &weight};
    epf_dispatch_args out = {.size = sizeof out,
                             .routing = &routing,
                             .dtype = EPF_BFLOAT16,
                             .hidden = 128,
                             .input = token,
                             .output = rows};
    epf_combine_args back = {
        .size = sizeof back, .dtype = EPF_BFLOAT16, .hidden = 128, .input = rows, .output = token};
    launches = 0;
    CHECK_OK(epf_dispatch(group, &handle, &out, NULL));
    CHECK_OK(epf_combine(group, &handle, &back, NULL));
    CHECK(launches == 4);
    epf_group_destroy(group);
    epf_bootstrap_close_local(&bootstrap);
}

// Rounding depends on a float's top 16 bits, and on whether any other is set.
static void fp8_is_that_of_the_other_back_ends(void) {
    static const uint32_t low_bits[] = {0, 1, 0x8000, 0xffff};
    for (uint32_t at = 0; at < 4 << 16; at++) {
        uint32_t bits = at / 4 << 16 | low_bits[at % 4];
        CHECK_THAT(epf_hip_float_to_fp8(epf_bits_float(bits)) ==
                       epf_float_to_fp8(epf_bits_float(bits)),
                   "the float 0x%08x gets another code", bits);
    }
    for (uint32_t pair = 0; pair < 1 << 16; pair++)
        CHECK(epf_float_bits(epf_hip_fp8_to_float(pair)) ==
              epf_float_bits(epf_fp8_to_float((uint8_t)pair)));
    CHECK(epf_hip_float_to_fp8(1) == 0x38 && epf_hip_float_to_fp8(448) == 0x7e); // FNUZ's 1 is 0x40
}

int main(int argc, char **argv) {
    static const test_case cases[] = {CASE(other_gpus_are_refused),
                                      CASE(memory_is_coherent),
                                      CASE(segments_reach_peers),
                                      CASE(static_shared_memory_counts),
                                      CASE(what_is_absent_is_named),
                                      CASE(one_launch_becomes_the_halves),
                                      CASE(fp8_is_that_of_the_other_back_ends)};
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
