// CUDA's runtime: streams, events and graphs. A graph is a list in the order of its capture, so its
// branches run one after another. Only a wait for the capturing stream itself is refused.
#include "report.h"
#include "runtime.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

struct emulated_graph {
    emulated_operation *first, *last;
    bool is_capturing;
    int references; // its owner's, and those of streams and events that took part in its capture
};

struct emulated_stream_handle {
    emulated_stream *queue;
    cudaGraph_t graph; // whose capture it is or was in, or NULL
};

struct emulated_event {
    emulated_mark mark;
    cudaGraph_t graph; // in whose capture it was last recorded, or NULL
    bool is_timed;
    int64_t time_ns;
};

// Guards the three structs above.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// Locks, and gives the default stream for NULL.
static cudaStream_t enter(cudaStream_t stream) {
    static struct emulated_stream_handle default_stream;
    pthread_mutex_lock(&lock);
    if (!stream && !default_stream.queue)
        default_stream.queue = emulated_stream_create();
    return stream ? stream : &default_stream;
}

static cudaError_t leave(cudaError_t error) {
    pthread_mutex_unlock(&lock);
    return error;
}

static void refer(cudaGraph_t *reference, cudaGraph_t graph) {
    cudaGraph_t old = *reference;
    *reference = graph;
    if (graph)
        graph->references++;
    if (!old || --old->references > 0)
        return;
    while (old->first) {
        emulated_operation *operation = old->first;
        old->first = operation->next;
        free(operation);
    }
    free(old);
}

static bool is_capturing(cudaGraph_t graph) {
    return graph && graph->is_capturing;
}

static void append(cudaGraph_t graph, emulated_operation *operation) {
    *(graph->first ? &graph->last->next : &graph->first) = operation;
    graph->last = operation;
}

static void enqueue(cudaStream_t stream, emulated_operation *operation) {
    if (is_capturing(stream->graph))
        append(stream->graph, operation);
    else
        emulated_stream_submit(stream->queue, operation);
}

cudaError_t emulated_enqueue(cudaStream_t stream, emulated_operation *operation) {
    enqueue(enter(stream), operation);
    return leave(cudaSuccess);
}

// ---- Streams ----

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = *greatest = 0;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    if (flags != cudaStreamNonBlocking)
        return cudaErrorInvalidValue;
    *stream = emulated_allocate(sizeof **stream);
    (*stream)->queue = emulated_stream_create();
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    (void)priority;
    return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    if (!stream)
        return cudaErrorInvalidValue;
    refer(&enter(stream)->graph, NULL);
    emulated_stream_destroy(stream->queue);
    free(stream);
    return leave(cudaSuccess);
}

static cudaError_t find_end(cudaStream_t stream, emulated_mark *end) {
    stream = enter(stream);
    *end = emulated_stream_end(stream->queue);
    return leave(is_capturing(stream->graph) ? cudaErrorStreamCaptureUnsupported : cudaSuccess);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    emulated_mark end;
    cudaError_t error = find_end(stream, &end);
    if (error == cudaSuccess)
        emulated_await(end);
    return error;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    emulated_mark end;
    cudaError_t error = find_end(stream, &end);
    return error == cudaSuccess && !emulated_has_passed(end) ? cudaErrorNotReady : error;
}

// ---- Events ----

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    *event = emulated_allocate(sizeof **event);
    (*event)->is_timed = !(flags & cudaEventDisableTiming);
    return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event) {
    return cudaEventCreateWithFlags(event, 0);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    if (event->is_timed)
        emulated_await(event->mark);
    enter(NULL);
    refer(&event->graph, NULL);
    free(event);
    return leave(cudaSuccess);
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    stream = enter(stream);
    bool is_dependency = is_capturing(stream->graph) && flags != cudaEventRecordExternal;
    if (event->is_timed && !is_dependency)
        enqueue(stream, emulated_operation_create(&(emulated_operation){.kind = EMULATED_TIMESTAMP,
                                                                        .to = &event->time_ns}));
    refer(&event->graph, is_dependency ? stream->graph : NULL);
    event->mark = emulated_stream_end(stream->queue);
    return leave(cudaSuccess);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    return cudaEventRecordWithFlags(event, stream, cudaEventRecordDefault);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    stream = enter(stream);
    if (flags || (is_capturing(stream->graph) && stream->graph != event->graph))
        return leave(cudaErrorStreamCaptureUnsupported);
    if (is_capturing(event->graph))
        refer(&stream->graph, event->graph);
    else
        enqueue(stream, emulated_operation_create(
                            &(emulated_operation){.kind = EMULATED_WAIT, .awaited = event->mark}));
    return leave(cudaSuccess);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    enter(NULL);
    emulated_mark mark = event->mark;
    leave(cudaSuccess);
    emulated_await(mark);
    return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    if (!start->is_timed || !end->is_timed)
        return cudaErrorInvalidValue;
    if (!emulated_has_passed(start->mark) || !emulated_has_passed(end->mark))
        return cudaErrorNotReady;
    *milliseconds = (float)(end->time_ns - start->time_ns) * 1e-6f;
    return cudaSuccess;
}

// ---- Graphs ----

static cudaGraph_t create_graph(void) {
    cudaGraph_t graph = emulated_allocate(sizeof *graph);
    graph->references = 1;
    return graph;
}

static emulated_operation *duplicate(const emulated_operation *operation) {
    emulated_operation *copy = emulated_operation_create(operation);
    memcpy(copy->data, operation->data, operation->data_bytes);
    return copy;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    (void)mode;
    if (!stream)
        return cudaErrorStreamCaptureUnsupported;
    if (is_capturing(enter(stream)->graph))
        return leave(cudaErrorIllegalState);
    cudaGraph_t graph = create_graph();
    graph->is_capturing = true;
    refer(&stream->graph, graph);
    return leave(cudaSuccess);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    stream = enter(stream);
    if (!is_capturing(stream->graph))
        return leave(cudaErrorIllegalState);
    *graph = stream->graph;
    (*graph)->is_capturing = false;
    refer(&stream->graph, NULL);
    return leave(cudaSuccess);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    *status = is_capturing(enter(stream)->graph) ? cudaStreamCaptureStatusActive
                                                 : cudaStreamCaptureStatusNone;
    return leave(cudaSuccess);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    static _Thread_local enum cudaStreamCaptureMode own;
    enum cudaStreamCaptureMode given = *mode;
    *mode = own;
    own = given;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *launchable, cudaGraph_t graph,
                                 unsigned long long flags) {
    if (flags)
        return cudaErrorInvalidValue;
    *launchable = create_graph();
    for (const emulated_operation *operation = graph->first; operation; operation = operation->next)
        append(*launchable, duplicate(operation));
    return cudaSuccess;
}

cudaError_t cudaGraphUpload(cudaGraphExec_t graph, cudaStream_t stream) {
    (void)stream;
    return graph ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
    stream = enter(stream);
    for (const emulated_operation *operation = graph->first; operation; operation = operation->next)
        enqueue(stream, duplicate(operation));
    return leave(cudaSuccess);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, void *nodes, size_t *count) {
    *count = 0;
    for (const emulated_operation *at = graph->first; at; at = at->next)
        ++*count;
    return nodes ? cudaErrorInvalidValue : cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    enter(NULL);
    refer(&graph, NULL);
    return leave(cudaSuccess);
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
    return cudaGraphDestroy(graph);
}
