// epf_layer sends and receives in one call, so ranks cannot take turns at it. Instead rank 0
// repeats one step alone, with all that its peers send in that step already in its segment.
//
// A flag holds its step's number (protocol.h), and a receive may change nothing that was sent but
// the counts. So a rank whose step counters and counts are set back finds its rows ready again.
// 1. All ranks make the step in lockstep, from the layer's parts. Their outputs are kept.
// 2. Rank 0's flags and windows are wiped, and the peers repeat the step. Rank 0's flags and counts
//    then show only what the peers sent, and are saved.
// 3. The peers' flags and windows are wiped, and rank 0 repeats the step with epf_layer, any number
//    of times. Each call starts from the saved flags, so it still awaits its own rows.
// 4. The peers repeat the step once more. Their outputs now come from what those calls sent.
#include "bench/layer.h"

#include "bench/copy_kernel.h"
#include "bench/laps.h"
#include "group/group.h"
#include "support/device.h"

#include <string.h>

// The step counters lead a rank's state.
#define COUNTER_BYTES offsetof(epf_state, first_step)
_Static_assert(COUNTER_BYTES == (2 + EPF_OPEN_CALLS) * sizeof(epf_step_counter), "nothing else");
// NaN in every format of a row.
#define WIPED_ROW_BYTE 0xff

static epf_stream stream_of(const layer_model *model) {
    return lasting_stream(model->options.backend, 0);
}

static const epf_comm *comm_of(const layer_model *model, int r) {
    return &model->rank[r].group->comm;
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

static void wipe_received(const layer_model *model, int r) {
    const epf_comm *comm = comm_of(model, r);
    const epf_segment_layout *at = &comm->offsets;
    epf_backend backend = model->options.backend;
    device_fill(backend, flags_of(comm), 0, flag_bytes(comm), stream_of(model));
    device_fill(backend, comm->segment + at->metadata[0], 0, at->dispatch_rows[0] - at->metadata[0],
                stream_of(model));
    device_fill(backend, comm->segment + at->dispatch_rows[0], WIPED_ROW_BYTE,
                at->window - at->dispatch_rows[0], stream_of(model));
}

// In stream order, and fit for a graph.
static void copy_ranges(const layer_model *model, copy_range first, copy_range second) {
    if (EPF_IS_GPU(model->options.backend)) {
        bench_require(launch_copy_kernel(first, second, stream_of(model)));
        return;
    }
    memcpy(first.to, first.from, first.bytes);
    if (second.bytes)
        memcpy(second.to, second.from, second.bytes);
}

// All ranks number their steps alike, so rank 0's saved counters suit any.
static copy_range saved_counters_to(const layer_model *model, int r) {
    return (copy_range){comm_of(model, r)->segment, model->replay.counters, COUNTER_BYTES};
}

void replay_rewind(const layer_model *model) {
    const epf_comm *comm = comm_of(model, 0);
    copy_ranges(model, saved_counters_to(model, 0),
                (copy_range){flags_of(comm), model->replay.flags, flag_bytes(comm)});
}

// These two make the layer's step from its parts, on the ranks from `first` on.
static void gate_and_send(const layer_model *model, int first) {
    const layer_rank *begin = model->rank + first, *end = model->rank + model->options.ranks;
    epf_stream stream = stream_of(model);
    for (const layer_rank *rank = begin; rank < end; rank++) {
        bench_require(epf_gate(&rank->gate, stream));
        bench_require(epf_dispatch_send(rank->group, &rank->handle, &rank->dispatch, stream));
    }
}

static void receive_and_combine(const layer_model *model, int first) {
    const layer_rank *begin = model->rank + first, *end = model->rank + model->options.ranks;
    epf_stream stream = stream_of(model);
    for (const layer_rank *rank = begin; rank < end; rank++) {
        epf_combine_args combine = {.size = sizeof combine,
                                    .dtype = EPF_BFLOAT16,
                                    .reduction = model->options.reduction,
                                    .hidden = model->options.hidden,
                                    .input = rank->alone.output,
                                    .output = rank->layer.output};
        bench_require(epf_receive(rank->group, &rank->handle, stream));
        bench_require(epf_feed_forward(rank->sets, &rank->alone, stream));
        bench_require(epf_combine_send(rank->group, &rank->handle, &combine, stream));
    }
    for (const layer_rank *rank = begin; rank < end; rank++)
        bench_require(epf_receive(rank->group, &rank->handle, stream));
    batch_finish(model);
}

void replay_peers(const layer_model *model) {
    for (int r = 1; r < model->options.ranks; r++)
        copy_ranges(model, saved_counters_to(model, r), (copy_range){0});
    gate_and_send(model, 1);
    receive_and_combine(model, 1);
}

void replay_wipe_peers(const layer_model *model) {
    for (int r = 1; r < model->options.ranks; r++)
        wipe_received(model, r);
}

static void *save(const layer_model *model, const void *from, size_t bytes) {
    void *copy = device_alloc(model->options.backend, bytes);
    device_copy(model->options.backend, copy, from, bytes, stream_of(model));
    return copy;
}

// Makes the step on all ranks, and leaves the counts as they were sent. Gives rank 0's traffic.
static epf_traffic make_first_step(const layer_model *model) {
    epf_backend backend = model->options.backend;
    epf_group *group = model->rank->group;
    size_t bytes = count_bytes(&group->comm);
    int64_t offset = group->comm.offsets.counts;
    char *counts = device_alloc(backend, model->options.ranks * bytes);
    epf_traffic traffic;

    group->counts_traffic = true;
    gate_and_send(model, 0);
    for (int r = 0; r < model->options.ranks; r++)
        copy_ranges(model,
                    (copy_range){counts + r * bytes, comm_of(model, r)->segment + offset, bytes},
                    (copy_range){0});
    receive_and_combine(model, 0);
    group->counts_traffic = false;
    for (int r = 0; r < model->options.ranks; r++)
        copy_ranges(model,
                    (copy_range){comm_of(model, r)->segment + offset, counts + r * bytes, bytes},
                    (copy_range){0});
    batch_finish(model);
    device_free(backend, counts);
    bench_require(epf_group_take_traffic(group, &traffic));
    return traffic;
}

void replay_create(layer_model *model) {
    const layer_options *options = &model->options;
    layer_replay *replay = &model->replay;
    const epf_comm *comm = comm_of(model, 0);
    size_t bytes = batch_bytes(model);

    replay->counters = save(model, comm->segment, COUNTER_BYTES);
    replay->sent_bytes = make_first_step(model).bytes;
    replay->outputs = device_alloc(EPF_BACKEND_CPU, options->ranks * bytes);
    for (int r = 0; r < options->ranks; r++)
        device_copy(options->backend, replay->outputs + r * bytes, model->rank[r].layer.output,
                    bytes, stream_of(model));

    wipe_received(model, 0);
    replay_peers(model);
    replay->flags = save(model, flags_of(comm), flag_bytes(comm));

    replay_rewind(model);
    bench_require(epf_layer(model->rank->group, &model->rank->layer, stream_of(model)));
    batch_finish(model);
}

void replay_destroy(const layer_model *model) {
    device_free(model->options.backend, model->replay.counters);
    device_free(model->options.backend, model->replay.flags);
    device_free(EPF_BACKEND_CPU, model->replay.outputs);
}
