#include "bench/laps.h"

#include "bench/gpu.h"
#include "support/device.h"
#include "support/parallel.h"

#include <math.h>
#include <stdlib.h>

#define FEWEST_LAPS 5
#define MOST_LAPS 100

typedef struct lap_run {
    const lap_timer *timer;
    device_graph **graphs; // [streams], or NULL
    int laps;
    double *timestamps; // [laps, streams, 2]: when each began and ended
} lap_run;

epf_stream lasting_stream(epf_backend backend, int index) {
    static epf_stream streams[EPF_MAX_RANKS];
    if (!streams[index])
        streams[index] = device_stream_create(backend);
    return streams[index];
}

static void run_lap(const lap_run *self, int stream) {
    if (self->graphs)
        device_graph_launch(self->graphs[stream], lasting_stream(EPF_BACKEND_CUDA, stream));
    else
        self->timer->lap(self->timer->context, stream);
}

static int timestamp_of(const lap_run *self, int lap, int stream) {
    return 2 * (lap * self->timer->streams + stream);
}

static void run_laps_on_thread(void *context, int stream) {
    lap_run *self = context;
    for (int lap = 0; lap < self->laps; lap++) {
        double *timestamps = self->timestamps + timestamp_of(self, lap, stream);
        timestamps[0] = clock_us();
        run_lap(self, stream);
        timestamps[1] = clock_us();
    }
}

// On one stream the host launches ahead, and is not timed. Several streams go a lap at a time,
// so that a failed lap ends the run at once.
static void run_laps_on_gpu(lap_run *self) {
    int count = timestamp_of(self, self->laps, 0);
    gpu_mark **marks = gpu_marks_create(count);
    for (int lap = 0; lap < self->laps; lap++) {
        for (int stream = 0; stream < self->timer->streams; stream++) {
            gpu_mark **pair = marks + timestamp_of(self, lap, stream);
            gpu_mark_record(pair[0], lasting_stream(EPF_BACKEND_CUDA, stream), false);
            run_lap(self, stream);
            gpu_mark_record(pair[1], lasting_stream(EPF_BACKEND_CUDA, stream), false);
        }
        if (self->timer->streams > 1)
            self->timer->finish(self->timer->context);
    }
    device_sync(self->timer->backend, lasting_stream(EPF_BACKEND_CUDA, 0));
    gpu_marks_take(marks, count, self->timestamps);
}

static double lap_us(const lap_run *self, int lap) {
    double begin = -INFINITY;
    double end = -INFINITY;
    for (int stream = 0; stream < self->timer->streams; stream++) {
        begin = fmax(begin, self->timestamps[timestamp_of(self, lap, stream)]);
        end = fmax(end, self->timestamps[timestamp_of(self, lap, stream) + 1]);
    }
    return end - begin;
}

static double run_laps(lap_run *self, int laps) {
    self->laps = laps + 1;
    self->timestamps =
        device_alloc(EPF_BACKEND_CPU, sizeof(double) * timestamp_of(self, self->laps, 0));
    if (self->timer->backend == EPF_BACKEND_CUDA)
        run_laps_on_gpu(self);
    else
        run_threads(self->timer->streams, run_laps_on_thread, self);
    double times[MOST_LAPS];
    for (int lap = 0; lap < laps; lap++)
        times[lap] = lap_us(self, lap + 1);
    free(self->timestamps);
    return median(times, laps);
}

double median_lap_us(const lap_timer *timer, int laps) {
    return run_laps(&(lap_run){.timer = timer}, laps);
}

// A graph for each stream: the branches of one graph might be run one after the other, which ranks
// that wait for each other would not survive. All are built before any is launched.
static device_graph **capture_graphs(const lap_timer *timer) {
    device_graph **graphs = device_alloc(EPF_BACKEND_CPU, timer->streams * sizeof(device_graph *));
    for (int stream = 0; stream < timer->streams; stream++) {
        device_capture_begin(lasting_stream(EPF_BACKEND_CUDA, stream));
        timer->lap(timer->context, stream);
        graphs[stream] = device_capture_end(lasting_stream(EPF_BACKEND_CUDA, stream));
    }
    timer->finish(timer->context);
    return graphs;
}

double budgeted_lap_us(const lap_timer *timer, bool as_graphs, double budget_us) {
    lap_run run = {.timer = timer, .graphs = as_graphs ? capture_graphs(timer) : NULL};
    double laps = budget_us / run_laps(&run, 1);
    timer->finish(timer->context);
    double median_us = run_laps(&run, (int)fmin(fmax(laps, FEWEST_LAPS), MOST_LAPS));
    timer->finish(timer->context);
    for (int stream = 0; run.graphs && stream < timer->streams; stream++)
        device_graph_destroy(run.graphs[stream]);
    free(run.graphs);
    return median_us;
}
