// The times of the exchange's calls, and of the copy that gives their floor.
#include "bench/exchange.h"

#include "bench/gpu.h"
#include "bench/laps.h"
#include "bench/replay.h"
#include "support/device.h"

#include <string.h>

#define LAP_OPERATIONS 10
// Beside operations this long, the gap between two graphs is lost even with a shorter lap.
#define LONG_OPERATION_US 3000
#define SHORT_LAP_OPERATIONS 2
#define COPY_LAPS 7
// Not NaN, since results in place take in what dispatch has left of a slot.
#define WIPED_ROW_BYTE 0x3c
#define HALF_ROUND_TRIPS 40
// Far larger than any cache.
#define GPU_COPY_BYTES ((size_t)1 << 30)
#define CPU_COPY_BYTES ((size_t)1 << 28)

typedef struct race {
    lap_timer timer;

    const cluster *all;
    operation what;
    int operations;
    const step_replay *replay; // optional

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
    for (int call = 0; call < self->operations; call++) {
        if (self->replay)
            replay_rewind(self->replay);
        (self->replay ? cluster_call_rank : cluster_call)(self->all, stream, self->what);
    }
}

static void finish_operations(const void *context) {
    cluster_finish(((const race *)context)->all);
}

static double time_calls(const cluster *all, operation what, const step_replay *replay,
                         double floor_us, double budget_us) {
    race calls = {
        .timer = {all->options->backend, all->streams, call_operations, finish_operations, &calls},
        .all = all,
        .what = what,
        .replay = replay,
        .operations = floor_us > LONG_OPERATION_US ? SHORT_LAP_OPERATIONS : LAP_OPERATIONS};
    return budgeted_lap_us(&calls.timer, all->options->graphs, budget_us) / calls.operations;
}

double time_operation(const cluster *all, operation what, double floor_us, double budget_us) {
    return time_calls(all, what, NULL, floor_us, budget_us);
}

static void send_dispatches(const void *context, int first) {
    const cluster *all = context;
    cluster_call_half(all, DISPATCH_SEND, first, all->ranks);
}

static void finish_round_trips(const void *context, int first) {
    const cluster *all = context;
    for (half which = DISPATCH_RECEIVE; which < HALVES; which++)
        cluster_call_half(all, which, first, all->ranks);
    cluster_finish(all);
}

replay_times time_replay(const cluster *all, double budget_us) {
    step_replay replay = {all->ranks, .send = send_dispatches, .finish = finish_round_trips,
                          .context = all, .wiped_byte = WIPED_ROW_BYTE};
    for (int r = 0; r < all->ranks; r++)
        replay.groups[r] = all->rank[r].group;
    replay_make_step(&replay);
    replay_save_flags(&replay);
    replay_times times = {.rewind_us = time_calls(all, NO_OPERATION, &replay, 0, budget_us)};
    times.dispatch_us = time_calls(all, DISPATCH, &replay, 0, budget_us) - times.rewind_us;
    replay_wipe_peers(&replay);
    wipe_outputs(all);
    times.round_trip_us = time_calls(all, ROUND_TRIP, &replay, 0, budget_us) - times.rewind_us;
    replay_peers(&replay);
    replay_free(&replay);
    return times;
}

// Many round trips, as a list of calls of one half each. With a link a half is two such calls, rank
// 0's and then its peers'. A timestamp comes before the first, and after each.
#define MOST_TIMESTAMPS (HALF_ROUND_TRIPS * HALVES * 2 + 1)

static int calls_of_a_half(const cluster *all) {
    return all->options->link ? 2 : 1;
}

static int count_half_calls(const cluster *all) {
    return HALF_ROUND_TRIPS * HALVES * calls_of_a_half(all);
}

static void make_half_call(const cluster *all, int nth) {
    int timed = all->options->link ? 1 : all->ranks;
    bool peers = nth % calls_of_a_half(all);
    cluster_call_half(all, nth / calls_of_a_half(all) % HALVES, peers ? timed : 0,
                      peers ? all->ranks : timed);
}

static void time_halves_on_gpu(const cluster *all, double *timestamps) {
    epf_stream stream = all->rank->stream;
    int calls = count_half_calls(all);
    gpu_mark **marks = gpu_marks_create(calls + 1);
    device_capture_begin(stream);
    gpu_mark_record(marks[0], stream, true);
    for (int nth = 0; nth < calls; nth++) {
        make_half_call(all, nth);
        gpu_mark_record(marks[nth + 1], stream, true);
    }
    device_graph *graph = device_capture_end(stream);
    device_graph_launch(graph, stream);
    device_graph_launch(graph, stream);
    cluster_finish(all);
    device_graph_destroy(graph);
    gpu_marks_take(marks, calls + 1, timestamps);
}

static void time_halves_on_cpu(const cluster *all, double *timestamps) {
    timestamps[0] = clock_us();
    for (int nth = 0; nth < count_half_calls(all); nth++) {
        make_half_call(all, nth);
        timestamps[nth + 1] = clock_us();
    }
    cluster_finish(all);
}

void time_halves(const cluster *all, double times_us[HALVES]) {
    double timestamps[MOST_TIMESTAMPS] = {0};
    if (all->options->backend == EPF_BACKEND_CUDA)
        time_halves_on_gpu(all, timestamps);
    else
        time_halves_on_cpu(all, timestamps);
    for (int which = 0; which < HALVES; which++) {
        double times[HALF_ROUND_TRIPS];
        for (int trip = 0; trip < HALF_ROUND_TRIPS; trip++) {
            int nth = (trip * HALVES + which) * calls_of_a_half(all);
            times[trip] = timestamps[nth + 1] - timestamps[nth];
        }
        times_us[which] = median(times, HALF_ROUND_TRIPS);
    }
}
