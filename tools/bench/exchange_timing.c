// The times of the exchange's calls, and of the copy that gives their floor.
#include "bench/exchange.h"

#include "bench/gpu.h"
#include "bench/laps.h"
#include "support/device.h"

#include <string.h>

#define LAP_OPERATIONS 10
// Beside operations this long, the gap between two graphs is lost even with a shorter lap.
#define LONG_OPERATION_US 3000
#define SHORT_LAP_OPERATIONS 2
#define COPY_LAPS 7
#define HALF_ROUND_TRIPS 40
// Far larger than any cache.
#define GPU_COPY_BYTES ((size_t)1 << 30)
#define CPU_COPY_BYTES ((size_t)1 << 28)

typedef struct race {
    lap_timer timer;

    const cluster *all;
    operation what;
    int operations;

    char *from, *to;
    size_t share;
} race;

static void copy_share(const void *context, int stream) {
    const race *self = context;
    size_t offset = stream * self->share;
    if (self->timer.backend == EPF_BACKEND_CUDA)
        gpu_copy_async(self->to, self->from, self->share, lasting_stream(EPF_BACKEND_CUDA, 0));
    else
        memcpy(self->to + offset, self->from + offset, self->share);
}

double measure_copy_rate(const exchange_options *options) {
    epf_backend backend = options->backend;
    bool on_gpu = backend == EPF_BACKEND_CUDA;
    size_t bytes = on_gpu ? GPU_COPY_BYTES : CPU_COPY_BYTES;
    int streams = on_gpu || options->lockstep ? 1 : options->ranks;
    race copy = {.timer = {backend, streams, copy_share, .context = &copy},
                 .from = device_alloc(backend, bytes),
                 .to = device_alloc(backend, bytes),
                 .share = bytes / streams};
    device_fill(backend, copy.from, 0x5a, bytes, lasting_stream(backend, 0));
    device_fill(backend, copy.to, 0xa5, bytes, lasting_stream(backend, 0));
    double rate = 2.0 * copy.share * streams / median_lap_us(&copy.timer, COPY_LAPS);
    device_free(backend, copy.from);
    device_free(backend, copy.to);
    return rate;
}

static void call_operations(const void *context, int stream) {
    const race *self = context;
    for (int call = 0; call < self->operations; call++)
        cluster_call(self->all, stream, self->what);
}

static void finish_operations(const void *context) {
    cluster_finish(((const race *)context)->all);
}

double time_operation(const cluster *all, operation what, double floor_us, double budget_us) {
    race calls = {
        .timer = {all->options->backend, all->streams, call_operations, finish_operations, &calls},
        .all = all,
        .what = what,
        .operations = floor_us > LONG_OPERATION_US ? SHORT_LAP_OPERATIONS : LAP_OPERATIONS};
    return budgeted_lap_us(&calls.timer, all->options->graphs, budget_us) / calls.operations;
}

// The times at which each half of many round trips begins, and at which the last one ends.
#define HALF_TIMESTAMPS (HALF_ROUND_TRIPS * HALVES + 1)

static void time_halves_on_gpu(const cluster *all, double *timestamps) {
    epf_stream stream = all->rank->stream;
    gpu_mark **marks = gpu_marks_create(HALF_TIMESTAMPS);
    device_capture_begin(stream);
    gpu_mark_record(marks[0], stream, true);
    for (int at = 1; at < HALF_TIMESTAMPS; at++) {
        cluster_call_half(all, (at - 1) % HALVES);
        gpu_mark_record(marks[at], stream, true);
    }
    device_graph *graph = device_capture_end(stream);
    device_graph_launch(graph, stream);
    device_graph_launch(graph, stream);
    cluster_finish(all);
    device_graph_destroy(graph);
    gpu_marks_take(marks, HALF_TIMESTAMPS, timestamps);
}

static void time_halves_on_cpu(const cluster *all, double *timestamps) {
    timestamps[0] = clock_us();
    for (int at = 1; at < HALF_TIMESTAMPS; at++) {
        cluster_call_half(all, (at - 1) % HALVES);
        timestamps[at] = clock_us();
    }
    cluster_finish(all);
}

void time_halves(const cluster *all, double times_us[HALVES]) {
    double timestamps[HALF_TIMESTAMPS];
    if (all->options->backend == EPF_BACKEND_CUDA)
        time_halves_on_gpu(all, timestamps);
    else
        time_halves_on_cpu(all, timestamps);
    for (int which = 0; which < HALVES; which++) {
        double times[HALF_ROUND_TRIPS];
        for (int trip = 0; trip < HALF_ROUND_TRIPS; trip++)
            times[trip] = timestamps[trip * HALVES + which + 1] - timestamps[trip * HALVES + which];
        times_us[which] = median(times, HALF_ROUND_TRIPS);
    }
}
