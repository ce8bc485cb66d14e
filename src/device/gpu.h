// All that host code asks of a GPU's runtime. A build links one implementation: cuda/ or hip/.
// Calls act on the thread's current device.
#ifndef EPF_DEVICE_GPU_H
#define EPF_DEVICE_GPU_H

#include "core/status.h"

EPF_BEGIN_C

// Constant in a build without a GPU runtime, which therefore links none of the calls that it
// guards.
#define EPF_IS_GPU(backend) (EPF_WITH_CUDA && (backend) == EPF_BACKEND_CUDA)

// Begins every refusal of what only the CUDA build has. On an AMD GPU the tests skip at these
// words.
#define EPF_HIP_LACKS "the HIP back end lacks "

// ---- Devices ----

typedef enum epf_gpu_attribute {
    EPF_GPU_SMS,
    EPF_GPU_MAJOR,       // of the compute capability; 0 with HIP
    EPF_GPU_SHARED_BYTES // the most that a block can opt in to
} epf_gpu_attribute;

#define EPF_GPU_UUID_BYTES 16

typedef struct epf_gpu_info {
    char name[256];
    char target[16]; // such as sm_90 or gfx942
    int sms;
    size_t memory_bytes;
    char uuid[EPF_GPU_UUID_BYTES];
} epf_gpu_info;

epf_status epf_gpu_count(int *count); // fails if there is none
epf_status epf_gpu_describe(int device, epf_gpu_info *info);
epf_status epf_gpu_current(int *device);
// Makes `device` this thread's current one, until epf_gpu_leave restores `*previous`.
epf_status epf_gpu_enter(int device, int *previous);
void epf_gpu_leave(int device, int previous);
epf_status epf_gpu_get_attribute(epf_gpu_attribute attribute, int *value);
epf_status epf_gpu_synchronize_device(void);

// ---- Memory. That which processes share is in shareable.h. ----

typedef enum epf_memory_space {
    EPF_MEMORY_DEVICE,
    EPF_MEMORY_MAPPED // pinned host memory, which kernels reach at the same address
} epf_memory_space;

epf_status epf_gpu_allocate(epf_memory_space space, size_t bytes, void **memory);
// May wait for the whole device. This and the two `destroy` calls below ignore NULL.
void epf_gpu_free(epf_memory_space space, void *memory);
epf_status epf_gpu_copy(void *to, const void *from, size_t bytes, epf_stream stream);
epf_status epf_gpu_fill(void *to, int byte, size_t bytes, epf_stream stream);

// ---- Streams and events ----

typedef void *epf_event;

// The stream does not wait for the default one.
epf_status epf_gpu_create_stream(bool high_priority, epf_stream *stream);
void epf_gpu_destroy_stream(epf_stream stream);
epf_status epf_gpu_synchronize(epf_stream stream);
bool epf_gpu_is_busy(epf_stream stream);
epf_status epf_gpu_is_capturing(epf_stream stream, bool *capturing);
// By default a thread that waits, allocates or frees breaks any thread's graph capture. In relaxed
// mode it does not. Gives the mode to restore.
int epf_gpu_relax_capture_mode(void);
void epf_gpu_restore_capture_mode(int mode);

epf_status epf_gpu_create_event(epf_event *event);
void epf_gpu_destroy_event(epf_event event);
epf_status epf_gpu_record_event(epf_event event, epf_stream stream);
epf_status epf_gpu_wait_event(epf_event event, epf_stream stream);

// ---- Kernels ----

typedef struct epf_kernel_list {
    const void *const *kernels;
    size_t count;
} epf_kernel_list;

// Of an array or a struct that holds only kernels.
#define EPF_KERNEL_LIST(table)                                                                     \
    { (const void *const *)&(table), sizeof(table) / sizeof(const void *) }
#define EPF_ALL_SHARED_BYTES (-1)

// Zero is the default of every field after `threads`.
typedef struct epf_launch_config {
    int64_t blocks;
    int threads;
    int shared_bytes; // dynamic
    int blocks_y, threads_y;
    bool pdl;         // programmatic dependent launch
    bool cooperative; // all blocks are resident together, or the launch fails
} epf_launch_config;

// `name` is for the message of a failure.
epf_status epf_gpu_launch(const char *name, const void *kernel, epf_launch_config config,
                          const void *const *arguments, epf_stream stream);
// A kernel is otherwise loaded at its first launch, which waits for the device, and so deadlocks
// against another rank's kernel that is waiting there for this rank. Unless `shared_bytes` is 0,
// the kernels opt in to that much dynamic shared memory; without that they get only 48 KiB.
epf_status epf_gpu_preload(epf_kernel_list list, int shared_bytes);
// The compute capability that `kernel` was compiled for, whatever it now runs on. 0 with HIP.
epf_status epf_gpu_compiled_for(const void *kernel, int *capability);
epf_status epf_gpu_supports_pdl(const void *kernel, bool *supported);

// ---- Tensor maps, for TMA ----

#define EPF_TENSOR_DIMS 4

// An array of bytes, innermost dimension first, and the box that one load copies. A box's rows have
// 128 bytes, and get the 128-byte swizzle. What lies outside the array reads as zeros.
typedef struct epf_tensor_shape {
    int64_t sizes[EPF_TENSOR_DIMS];
    int64_t strides[EPF_TENSOR_DIMS]; // but for the first; multiples of 16
    int32_t box[EPF_TENSOR_DIMS];
    int32_t dims;
} epf_tensor_shape;

typedef struct __attribute__((aligned(128))) epf_tensor_map {
    uint64_t opaque[16];
} epf_tensor_map;

epf_status epf_gpu_map_tensor(const void *data, const epf_tensor_shape *shape, epf_tensor_map *map);

EPF_END_C

#ifdef __cplusplus
// The arguments must have exactly the types of the kernel's parameters.
template <typename Kernel, typename... Arguments>
static epf_status launch_kernel(const char *name, Kernel *kernel, epf_launch_config config,
                                epf_stream stream, const Arguments &...arguments) {
    const void *addresses[] = {&arguments..., NULL};
    return epf_gpu_launch(name, (const void *)kernel, config, addresses, stream);
}
#endif
#endif
