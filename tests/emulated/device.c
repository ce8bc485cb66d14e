// CUDA's runtime: the one device, and its kernels.
#include "device/cuda/context.h"
#include "report.h"
#include "runtime.h"

#include <pthread.h>
#include <string.h>

// As on an A100.
#define CAPABILITY 80
#define USUAL_SHARED_BYTES (48 << 10)
#define MOST_SHARED_BYTES (163 << 10)
#define MOST_KERNELS 1024

const char *cudaGetErrorString(cudaError_t error) {
    static const char *const texts[] = {
        [cudaSuccess] = "no error",
        [cudaErrorInvalidValue] = "invalid argument",
        [cudaErrorMemoryAllocation] = "out of memory",
        [cudaErrorInvalidDevice] = "invalid device ordinal",
        [cudaErrorInvalidDeviceFunction] =
            "the emulator knows only kernels whose address is taken as (const void *)name",
        [cudaErrorInvalidConfiguration] = "invalid configuration argument",
        [cudaErrorNotReady] = "device not ready",
        [cudaErrorStreamCaptureUnsupported] = "operation not permitted when stream is capturing",
        [cudaErrorIllegalState] = "the operation cannot be performed in the present state"};
    return error <= cudaErrorIllegalState ? texts[error] : "unknown error";
}

// No error is remembered.
cudaError_t cudaGetLastError(void) {
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = 1;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
    *device = 0;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    return device == 0 ? cudaSuccess : cudaErrorInvalidDevice;
}

bool epf_thread_has_context(void) {
    return true;
}

bool epf_unbind_unless_open(int device) {
    (void)device;
    return false;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){"Emulated GPU",  {"emulated"},    EMULATED_MEMORY_BYTES,
                                          CAPABILITY / 10, CAPABILITY % 10, emulated_sms()};
    return cudaSetDevice(device);
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    *value = attribute == cudaDevAttrMultiProcessorCount      ? emulated_sms()
             : attribute == cudaDevAttrComputeCapabilityMajor ? CAPABILITY / 10
                                                              : MOST_SHARED_BYTES;
    return cudaSetDevice(device);
}

cudaError_t cudaDeviceSynchronize(void) {
    emulated_await_all_streams();
    return cudaSuccess;
}

// ---- Kernels ----

typedef struct known_kernel {
    const void *address;
    const emulated_signature *signature;
    _Atomic int most_shared_bytes;
} known_kernel;

// The lock guards the count. An entry's first two fields never change.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static known_kernel kernels[MOST_KERNELS];
static int kernel_count;

// With a signature, it adds a kernel that is not there.
static known_kernel *find_kernel(const void *address, const emulated_signature *signature) {
    pthread_mutex_lock(&lock);
    int at = 0;
    while (at < kernel_count && kernels[at].address != address)
        at++;
    if (at == MOST_KERNELS)
        emulated_give_up("there are too many kernels");
    if (at == kernel_count && signature)
        kernels[kernel_count++] = (known_kernel){address, signature, USUAL_SHARED_BYTES};
    known_kernel *found = at < kernel_count ? &kernels[at] : NULL;
    pthread_mutex_unlock(&lock);
    return found;
}

void emulated_register(const void *kernel, const emulated_signature *signature) {
    find_kernel(kernel, signature);
}

// A kernel's static shared memory is not known, and so is not counted.
cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
    *attributes = (struct cudaFuncAttributes){.ptxVersion = CAPABILITY};
    return find_kernel(kernel, NULL) ? cudaSuccess : cudaErrorInvalidDeviceFunction;
}

cudaError_t cudaFuncSetAttribute(const void *kernel, enum cudaFuncAttribute attribute, int value) {
    known_kernel *known = find_kernel(kernel, NULL);
    if (!known)
        return cudaErrorInvalidDeviceFunction;
    if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize || value < 0 ||
        value > MOST_SHARED_BYTES)
        return cudaErrorInvalidValue;
    known->most_shared_bytes = value;
    return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel,
                                void **arguments) {
    const known_kernel *known = find_kernel(kernel, NULL);
    if (!known)
        return cudaErrorInvalidDeviceFunction;
    dim3 grid = config->gridDim, block = config->blockDim;
    uint64_t threads = (uint64_t)block.x * block.y * block.z;
    if (threads == 0 || threads > EMULATED_MOST_THREADS || grid.x == 0 || grid.x > INT32_MAX ||
        grid.y == 0 || grid.y > UINT16_MAX || grid.z == 0 || grid.z > UINT16_MAX)
        return cudaErrorInvalidConfiguration;
    if (config->dynamicSmemBytes > (size_t)known->most_shared_bytes)
        return cudaErrorInvalidValue;

    const emulated_signature *signature = known->signature;
    emulated_operation *launch = emulated_operation_create(&(emulated_operation){
        .kind = EMULATED_LAUNCH,
        .grid = {kernel,
                 signature,
                 {grid.x, grid.y, grid.z},
                 {block.x, block.y, block.z},
                 config->dynamicSmemBytes},
        .data_bytes = emulated_argument_offset(signature, signature->parameters)});
    for (int at = 0; at < signature->parameters; at++)
        memcpy(launch->data + emulated_argument_offset(signature, at), arguments[at],
               signature->sizes[at]);
    return emulated_enqueue(config->stream, launch);
}
