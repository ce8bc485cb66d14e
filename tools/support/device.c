#include "support/device.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define ALIGNMENT 256
#define WARM_UP_LAUNCHES 3

static _Noreturn void give_up(const char *what, const char *why) {
    fprintf(stderr, "%s: %s\n", what, why);
    exit(1);
}

#if EPF_WITH_CUDA
#include <cuda_runtime_api.h>

static void cuda_or_give_up(cudaError_t error, const char *call) {
    if (error != cudaSuccess)
        give_up(call, cudaGetErrorString(error));
}
#define CUDA(call) cuda_or_give_up((call), #call)
#else
#pragma GCC diagnostic ignored "-Wunused-parameter"
#define CUDA(call) give_up(#call, "built without CUDA")
#endif

void *device_alloc(epf_backend backend, size_t bytes) {
    void *memory = NULL;
    if (backend == EPF_BACKEND_CUDA)
        CUDA(cudaMalloc(&memory, bytes ? bytes : 1));
    else if (posix_memalign(&memory, ALIGNMENT, bytes ? bytes : 1) != 0)
        give_up("device_alloc", "out of memory");
    return memory;
}

void device_free(epf_backend backend, void *memory) {
    if (backend == EPF_BACKEND_CUDA)
        CUDA(cudaFree(memory));
    else
        free(memory);
}

epf_stream device_stream_create(epf_backend backend) {
    epf_stream stream = NULL;
    if (backend == EPF_BACKEND_CUDA)
        CUDA(cudaStreamCreateWithFlags((cudaStream_t *)&stream, cudaStreamNonBlocking));
    return stream;
}

void device_stream_destroy(epf_backend backend, epf_stream stream) {
    if (backend == EPF_BACKEND_CUDA)
        CUDA(cudaStreamDestroy(stream));
}

void device_sync(epf_backend backend, epf_stream stream) {
    if (backend == EPF_BACKEND_CUDA)
        CUDA(cudaStreamSynchronize(stream));
}

void device_copy(epf_backend backend, void *to, const void *from, size_t bytes, epf_stream stream) {
    // A copy of pageable memory holds a driver lock while it waits for its stream. Waiting first
    // leaves other threads free to launch the kernels that this stream may be waiting for.
    device_sync(backend, stream);
    if (bytes == 0)
        return;
    if (backend == EPF_BACKEND_CUDA)
        CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
    else
        memcpy(to, from, bytes);
    device_sync(backend, stream);
}

void device_fill(epf_backend backend, void *to, int byte, size_t bytes, epf_stream stream) {
    if (backend == EPF_BACKEND_CUDA)
        CUDA(cudaMemsetAsync(to, byte, bytes, stream));
    else
        memset(to, byte, bytes);
    device_sync(backend, stream);
}

void device_capture_begin(epf_stream stream) {
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
}

size_t device_capture_count(epf_stream stream) {
    size_t nodes = 0;
#if EPF_WITH_CUDA
    cudaGraph_t graph = NULL;
#endif
    CUDA(cudaStreamEndCapture(stream, &graph));
    CUDA(cudaGraphGetNodes(graph, NULL, &nodes));
    CUDA(cudaGraphDestroy(graph));
    return nodes;
}

device_graph *device_capture_end(epf_stream stream) {
    device_graph *launchable = NULL;
#if EPF_WITH_CUDA
    cudaGraph_t graph = NULL;
#endif
    CUDA(cudaStreamEndCapture(stream, &graph));
    CUDA(cudaGraphInstantiate((cudaGraphExec_t *)&launchable, graph, 0));
    CUDA(cudaGraphUpload((cudaGraphExec_t)launchable, stream));
    CUDA(cudaGraphDestroy(graph));
    return launchable;
}

void device_graph_launch(device_graph *graph, epf_stream stream) {
    CUDA(cudaGraphLaunch((cudaGraphExec_t)graph, stream));
}

void device_graph_destroy(device_graph *graph) {
    CUDA(cudaGraphExecDestroy((cudaGraphExec_t)graph));
}

static double timed_launch_us(device_graph *graph, epf_stream stream) {
    float milliseconds = 0;
#if EPF_WITH_CUDA
    cudaEvent_t start = NULL;
    cudaEvent_t end = NULL;
#endif
    CUDA(cudaEventCreate(&start));
    CUDA(cudaEventCreate(&end));
    CUDA(cudaEventRecord(start, stream));
    device_graph_launch(graph, stream);
    CUDA(cudaEventRecord(end, stream));
    CUDA(cudaEventSynchronize(end));
    CUDA(cudaEventElapsedTime(&milliseconds, start, end));
    CUDA(cudaEventDestroy(start));
    CUDA(cudaEventDestroy(end));
    return milliseconds * 1e3;
}

double device_graph_median_us(device_graph *graph, epf_stream stream, int repeats) {
    double *times = device_alloc(EPF_BACKEND_CPU, (size_t)repeats * sizeof *times);
    for (int launch = 0; launch < WARM_UP_LAUNCHES; launch++)
        device_graph_launch(graph, stream);
    for (int launch = 0; launch < repeats; launch++)
        times[launch] = timed_launch_us(graph, stream);
    double result = median(times, repeats);
    free(times);
    return result;
}

const char *device_name(epf_backend backend) {
    static char name[256];
    snprintf(name, sizeof name, "unknown");
#if EPF_WITH_CUDA
    if (backend == EPF_BACKEND_CUDA) {
        struct cudaDeviceProp properties;
        CUDA(cudaGetDeviceProperties(&properties, 0));
        snprintf(name, sizeof name, "%s", properties.name);
        return name;
    }
#endif
    char line[512];
    FILE *file = fopen("/proc/cpuinfo", "r");
    while (file && fgets(line, sizeof line, file))
        if (sscanf(line, "model name : %255[^\n\"\\]", name) == 1)
            break;
    if (file)
        fclose(file);
    return name;
}

double clock_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec * 1e-3;
}

static int compare_doubles(const void *left, const void *right) {
    double a = *(const double *)left;
    double b = *(const double *)right;
    return (a > b) - (a < b);
}

double median(double *values, int count) {
    qsort(values, (size_t)count, sizeof *values, compare_doubles);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}
