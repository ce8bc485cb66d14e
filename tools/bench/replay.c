#include "bench/replay.h"

#include "bench/bench.h"
#include "bench/copy_kernel.h"
#include "bench/laps.h"
#include "support/device.h"

#include <string.h>

// The step counters lead a rank's state.
#define COUNTER_BYTES offsetof(epf_state, first_step)
_Static_assert(COUNTER_BYTES == (2 + EPF_OPEN_CALLS) * sizeof(epf_step_counter), "nothing else");

static epf_backend backend_of(const step_replay *replay) {
    return replay->groups[0]->config.backend;
}

static epf_stream stream_of(const step_replay *replay) {
    return lasting_stream(backend_of(replay), 0);
}

static const epf_comm *comm_of(const step_replay *replay, int r) {
    return &replay->groups[r]->comm;
}

// Summaries, flags and counts lie together.
static char *flags_of(const epf_comm *comm) {
    return comm->segment + comm->offsets.summaries;
}

static size_t flag_bytes(const epf_comm *comm) {
    return comm->offsets.statistics - comm->offsets.summaries;
}

static size_t count_bytes(const epf_comm *comm) {
    return comm->offsets.statistics - comm->offsets.counts;
}

static void wipe_received(const step_replay *replay, int r) {
    const epf_comm *comm = comm_of(replay, r);
    const epf_segment_layout *at = &comm->offsets;
    epf_backend backend = backend_of(replay);
    device_fill(backend, flags_of(comm), 0, flag_bytes(comm), stream_of(replay));
    device_fill(backend, comm->segment + at->metadata[0], 0, at->dispatch_rows[0] - at->metadata[0],
                stream_of(replay));
    device_fill(backend, comm->segment + at->dispatch_rows[0], replay->wiped_byte,
                at->window - at->dispatch_rows[0], stream_of(replay));
}

// In stream order, and fit for a graph.
static void copy_ranges(const step_replay *replay, copy_range first, copy_range second) {
    if (EPF_IS_GPU(backend_of(replay))) {
        bench_require(launch_copy_kernel(first, second, stream_of(replay)));
        return;
    }
    memcpy(first.to, first.from, first.bytes);
    if (second.bytes)
        memcpy(second.to, second.from, second.bytes);
}

// All ranks number their steps alike, so rank 0's saved counters suit any.
static copy_range saved_counters_to(const step_replay *replay, int r) {
    return (copy_range){comm_of(replay, r)->segment, replay->counters, COUNTER_BYTES};
}

void replay_rewind(const step_replay *replay) {
    const epf_comm *comm = comm_of(replay, 0);
    copy_ranges(replay, saved_counters_to(replay, 0),
                (copy_range){flags_of(comm), replay->flags, flag_bytes(comm)});
}

void replay_peers(const step_replay *replay) {
    for (int r = 1; r < replay->ranks; r++)
        copy_ranges(replay, saved_counters_to(replay, r), (copy_range){0});
    replay->send(replay->context, 1);
    replay->finish(replay->context, 1);
}

void replay_wipe_peers(const step_replay *replay) {
    for (int r = 1; r < replay->ranks; r++)
        wipe_received(replay, r);
}

static void *save(const step_replay *replay, const void *from, size_t bytes) {
    void *copy = device_alloc(backend_of(replay), bytes);
    device_copy(backend_of(replay), copy, from, bytes, stream_of(replay));
    return copy;
}

// It leaves the counts as they were sent.
void replay_make_step(step_replay *replay) {
    epf_group *group = replay->groups[0];
    size_t bytes = count_bytes(&group->comm);
    int64_t offset = group->comm.offsets.counts;
    char *counts = device_alloc(backend_of(replay), replay->ranks * bytes);
    epf_traffic traffic;

    replay->counters = save(replay, group->comm.segment, COUNTER_BYTES);
    bench_require(epf_group_take_traffic(group, &traffic));
    group->counts_traffic = true;
    replay->send(replay->context, 0);
    for (int r = 0; r < replay->ranks; r++)
        copy_ranges(replay,
                    (copy_range){counts + r * bytes, comm_of(replay, r)->segment + offset, bytes},
                    (copy_range){0});
    replay->finish(replay->context, 0);
    group->counts_traffic = false;
    for (int r = 0; r < replay->ranks; r++)
        copy_ranges(replay,
                    (copy_range){comm_of(replay, r)->segment + offset, counts + r * bytes, bytes},
                    (copy_range){0});
    device_sync(backend_of(replay), stream_of(replay));
    device_free(backend_of(replay), counts);
    bench_require(epf_group_take_traffic(group, &traffic));
    replay->sent_bytes = traffic.bytes;
}

void replay_save_flags(step_replay *replay) {
    const epf_comm *comm = comm_of(replay, 0);
    wipe_received(replay, 0);
    replay_peers(replay);
    replay->flags = save(replay, flags_of(comm), flag_bytes(comm));
}

void replay_free(const step_replay *replay) {
    device_free(backend_of(replay), replay->counters);
    device_free(backend_of(replay), replay->flags);
}
