// Work is timed in laps of several calls. No rank gets far without its peers, so a lap lasts from
// when the last stream begins it until the last stream ends it.
#include "bench/exchange.h"

#include "bench/gpu.h"
#include "support/device.h"
#include "support/parallel.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define LAP_OPERATIONS 10
// Beside operations this long, the gap between two graphs is lost even with a shorter lap.
#define LONG_OPERATION_US 3000
#define SHORT_LAP_OPERATIONS 2
#define FEWEST_LAPS 5
#define MOST_LAPS 100
#define COPY_LAPS 7
#define HALF_ROUND_TRIPS 40
// Far larger than any cache.
#define GPU_COPY_BYTES ((size_t)1 << 30)
#define CPU_COPY_BYTES ((size_t)1 << 28)

typedef struct race {
    epf_backend backend;
    int streams;
    const bench_rank *rank; // CUDA: whose streams they are
    void (*lap)(const struct race *self, int stream);

    const cluster *all;
    operation what;
    int operations;
    device_graph **graphs;

    char *from, *to;
    size_t share;

    int laps;
    double *timestamps; // [laps, streams, 2]: when each began and ended
} race;

static int timestamp_of(const race *self, int lap, int stream) {
    return 2 * (lap * self->streams + stream);
}

static void run_laps_on_thread(void *context, int stream) {
    race *self = context;
    for (int lap = 0; lap < self->laps; lap++) {
        double *timestamps = self->timestamps + timestamp_of(self, lap, stream);
        timestamps[0] = clock_us();
        self->lap(self, stream);
        timestamps[1] = clock_us();
    }
}

// On one stream the host launches ahead, and is not timed. Several streams go a lap at a time,
// so that a failed lap ends the run at once.
static void run_laps_on_gpu(race *self) {
    int count = timestamp_of(self, self->laps, 0);
    gpu_mark **marks = gpu_marks_create(count);
    for (int lap = 0; lap < self->laps; lap++) {
        for (int stream = 0; stream < self->streams; stream++) {
            gpu_mark **pair = marks + timestamp_of(self, lap, stream);
            gpu_mark_record(pair[0], self->rank[stream].stream, false);
            self->lap(self, stream);
            gpu_mark_record(pair[1], self->rank[stream].stream, false);
        }
        if (self->streams > 1)
            cluster_finish(self->all);
    }
    device_sync(self->backend, self->rank->stream);
    gpu_marks_take(marks, count, self->timestamps);
}

static double lap_us(const race *self, int lap) {
    double begin = -INFINITY;
    double end = -INFINITY;
    for (int stream = 0; stream < self->streams; stream++) {
        begin = fmax(begin, self->timestamps[timestamp_of(self, lap, stream)]);
        end = fmax(end, self->timestamps[timestamp_of(self, lap, stream) + 1]);
    }
    return end - begin;
}

// One untimed lap goes first.
static double median_lap_us(race *self, int laps) {
    self->laps = laps + 1;
    self->timestamps =
        device_alloc(EPF_BACKEND_CPU, sizeof(double) * timestamp_of(self, self->laps, 0));
    if (self->backend == EPF_BACKEND_CUDA)
        run_laps_on_gpu(self);
    else
        run_threads(self->streams, run_laps_on_thread, self);
    double times[MOST_LAPS];
    for (int lap = 0; lap < laps; lap++)
        times[lap] = lap_us(self, lap + 1);
    free(self->timestamps);
    return median(times, laps);
}

static void copy_share(const race *self, int stream) {
    size_t offset = stream * self->share;
    if (self->backend == EPF_BACKEND_CUDA)
        gpu_copy_async(self->to, self->from, self->share, self->rank->stream);
    else
        memcpy(self->to + offset, self->from + offset, self->share);
}

double measure_copy_rate(const exchange_options *options) {
    epf_backend backend = options->backend;
    bool on_gpu = backend == EPF_BACKEND_CUDA;
    size_t bytes = on_gpu ? GPU_COPY_BYTES : CPU_COPY_BYTES;
    int streams = on_gpu || options->lockstep ? 1 : options->ranks;
    bench_rank copier = {.stream = device_stream_create(backend)};
    race copy = {.backend = backend,
                 .streams = streams,
                 .rank = &copier,
                 .lap = copy_share,
                 .from = device_alloc(backend, bytes),
                 .to = device_alloc(backend, bytes),
                 .share = bytes / streams};
    device_fill(backend, copy.from, 0x5a, bytes, copier.stream);
    device_fill(backend, copy.to, 0xa5, bytes, copier.stream);
    double rate = 2.0 * copy.share * streams / median_lap_us(&copy, COPY_LAPS);
    device_free(backend, copy.from);
    device_free(backend, copy.to);
    device_stream_destroy(backend, copier.stream);
    return rate;
}

static void call_operations(const race *self, int stream) {
    for (int call = 0; call < self->operations; call++)
        cluster_call(self->all, stream, self->what);
}

static void launch_graph(const race *self, int stream) {
    device_graph_launch(self->graphs[stream], self->rank[stream].stream);
}

// A graph for each stream: the branches of one graph might be run one after the other, which ranks
// that wait for each other would not survive. All are built before any is launched.
static void capture_graphs(race *self) {
    self->graphs = device_alloc(EPF_BACKEND_CPU, self->streams * sizeof(device_graph *));
    for (int stream = 0; stream < self->streams; stream++) {
        device_capture_begin(self->rank[stream].stream);
        call_operations(self, stream);
        self->graphs[stream] = device_capture_end(self->rank[stream].stream);
    }
    cluster_finish(self->all);
    self->lap = launch_graph;
}

double time_operation(const cluster *all, operation what, double floor_us, double budget_us) {
    race calls = {.backend = all->options->backend,
                  .streams = all->streams,
                  .rank = all->rank,
                  .lap = call_operations,
                  .all = all,
                  .what = what,
                  .operations =
                      floor_us > LONG_OPERATION_US ? SHORT_LAP_OPERATIONS : LAP_OPERATIONS};
    if (all->options->graphs)
        capture_graphs(&calls);
    double laps = budget_us / median_lap_us(&calls, 1);
    cluster_finish(all);
    double median_us = median_lap_us(&calls, (int)fmin(fmax(laps, FEWEST_LAPS), MOST_LAPS));
    cluster_finish(all);
    for (int stream = 0; calls.graphs && stream < calls.streams; stream++)
        device_graph_destroy(calls.graphs[stream]);
    free(calls.graphs);
    return median_us / calls.operations;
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
