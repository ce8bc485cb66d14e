// CUDA's runtime: memory, all of which is the host's. Also the segments of device/shareable.h.
#include "comm/segment.h"
#include "device/cuda/copies.h"
#include "report.h"
#include "runtime.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define ALIGNMENT 256
#define JUNK 0xcd
// Larger blocks are mostly left untouched, but the sanitizer would write all of their shadow.
#define MOST_HEAP_BYTES ((size_t)64 << 20)

typedef struct allocation {
    struct allocation *next;
    char *start;
    size_t bytes;
} allocation;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static allocation *allocations;
static size_t used_bytes;

static void remember(void *start, size_t bytes) {
    allocation *added = emulated_allocate(sizeof *added);
    pthread_mutex_lock(&lock);
    *added = (allocation){allocations, start, bytes};
    allocations = added;
    used_bytes += bytes;
    pthread_mutex_unlock(&lock);
}

// Gives its size, or 0 if no allocation starts there.
static size_t forget(const void *start) {
    pthread_mutex_lock(&lock);
    allocation **link = &allocations;
    while (*link && (*link)->start != start)
        link = &(*link)->next;
    allocation *found = *link;
    size_t bytes = found ? found->bytes : 0;
    if (found)
        *link = found->next;
    used_bytes -= bytes;
    pthread_mutex_unlock(&lock);
    free(found);
    return bytes;
}

static bool is_pageable(const void *address) {
    pthread_mutex_lock(&lock);
    const allocation *found = allocations;
    while (found && (uintptr_t)address - (uintptr_t)found->start >= found->bytes)
        found = found->next;
    pthread_mutex_unlock(&lock);
    return !found;
}

cudaError_t cudaMalloc(void **memory, size_t bytes) {
    void *start = NULL;
    if (bytes > EMULATED_MEMORY_BYTES)
        return cudaErrorMemoryAllocation;
    if (bytes > MOST_HEAP_BYTES) {
        start = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (start == MAP_FAILED)
            return cudaErrorMemoryAllocation;
    } else if (bytes) {
        if (posix_memalign(&start, ALIGNMENT, bytes) != 0)
            return cudaErrorMemoryAllocation;
        memset(start, JUNK, bytes);
    }
    if (start)
        remember(start, bytes);
    *memory = start;
    return cudaSuccess;
}

cudaError_t cudaFree(void *memory) {
    if (!memory)
        return cudaSuccess;
    emulated_await_all_streams();
    size_t bytes = forget(memory);
    if (bytes > MOST_HEAP_BYTES)
        munmap(memory, bytes);
    else if (bytes)
        free(memory);
    return bytes ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaMallocHost(void **memory, size_t bytes) {
    return cudaMalloc(memory, bytes);
}

cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned flags) {
    (void)flags;
    return cudaMalloc(memory, bytes);
}

cudaError_t cudaFreeHost(void *memory) {
    return cudaFree(memory);
}

cudaError_t cudaMemGetInfo(size_t *unused, size_t *total) {
    pthread_mutex_lock(&lock);
    *total = EMULATED_MEMORY_BYTES;
    *unused = used_bytes < *total ? *total - used_bytes : 0;
    pthread_mutex_unlock(&lock);
    return cudaSuccess;
}

// As in CUDA, the call is done with pageable memory when it returns, unless it is captured.
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    (void)kind;
    if (bytes == 0)
        return cudaSuccess;
    bool is_busy = cudaStreamQuery(stream) == cudaErrorNotReady;
    bool is_staged = is_busy && is_pageable(from);
    emulated_operation *copy =
        emulated_operation_create(&(emulated_operation){.kind = EMULATED_COPY,
                                                        .to = to,
                                                        .from = is_staged ? NULL : from,
                                                        .bytes = bytes,
                                                        .data_bytes = is_staged ? bytes : 0});
    if (is_staged)
        memcpy(copy->data, from, bytes);
    emulated_enqueue(stream, copy);
    // Another thread may have made the stream busy meanwhile.
    if (cudaStreamQuery(stream) == cudaErrorNotReady &&
        (is_pageable(to) || (!is_staged && is_pageable(from))))
        return cudaStreamSynchronize(stream);
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *to, int byte, size_t bytes, cudaStream_t stream) {
    emulated_operation fill = {.kind = EMULATED_FILL, .to = to, .bytes = bytes, .byte = byte};
    return bytes ? emulated_enqueue(stream, emulated_operation_create(&fill)) : cudaSuccess;
}

// ---- Segments ----

static epf_status remember_segment(epf_segment *segment, epf_status status) {
    if (status == EPF_OK)
        remember(segment->base, segment->name.bytes);
    return status;
}

static epf_status create(epf_segment *segment) {
    return remember_segment(segment, epf_host_memory.create(segment));
}

static epf_status share(epf_segment *segment, int *descriptor) {
    return epf_host_memory.share(segment, descriptor);
}

static epf_status import(epf_segment *segment, int descriptor) {
    return remember_segment(segment, epf_host_memory.import(segment, descriptor));
}

static epf_status remap(epf_segment *segment, const epf_segment *shown, const epf_segment *fresh) {
    return epf_host_memory.remap(segment, shown, fresh);
}

static void destroy(epf_segment *segment) {
    forget(segment->base);
    epf_host_memory.destroy(segment);
}

const epf_memory_kind epf_gpu_memory = {create, share,   import,        NULL,
                                        remap,  destroy, epf_cuda_copy, epf_cuda_copy_words};

// They are there anyway.
void epf_gpu_put_segments_on_host(bool on_host) {
    (void)on_host;
}
