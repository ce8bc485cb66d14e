// The replay of replay.h, for epf_layer. The other ranks make its step from its parts.
#include "bench/layer.h"

#include "bench/laps.h"
#include "support/device.h"

// NaN in every format of a row.
#define WIPED_ROW_BYTE 0xff

static epf_stream stream_of(const layer_model *model) {
    return lasting_stream(model->options.backend, 0);
}

// These two make the layer's step from its parts, on the ranks from `first` on.
static void gate_and_send(const void *context, int first) {
    const layer_model *model = context;
    const layer_rank *begin = model->rank + first, *end = model->rank + model->options.ranks;
    epf_stream stream = stream_of(model);
    for (const layer_rank *rank = begin; rank < end; rank++) {
        bench_require(epf_gate(&rank->gate, stream));
        bench_require(epf_dispatch_send(rank->group, &rank->handle, &rank->dispatch, stream));
    }
}

static void receive_and_combine(const void *context, int first) {
    const layer_model *model = context;
    const layer_rank *begin = model->rank + first, *end = model->rank + model->options.ranks;
    epf_stream stream = stream_of(model);
    for (const layer_rank *rank = begin; rank < end; rank++) {
        epf_combine_args combine = {.size = sizeof combine,
                                    .dtype = EPF_BFLOAT16,
                                    .reduction = model->options.reduction,
                                    .hidden = model->options.hidden,
                                    .input = rank->alone.output,
                                    .output = rank->layer.output,
                                    .flags = rank->layer.combine_flags};
        bench_require(epf_receive(rank->group, &rank->handle, stream));
        bench_require(epf_feed_forward(rank->sets, &rank->alone, stream));
        bench_require(epf_combine_send(rank->group, &rank->handle, &combine, stream));
    }
    for (const layer_rank *rank = begin; rank < end; rank++)
        bench_require(epf_receive(rank->group, &rank->handle, stream));
    batch_finish(model);
}

void layer_replay_create(layer_model *model) {
    const layer_options *options = &model->options;
    step_replay *replay = &model->replay;
    size_t bytes = batch_bytes(model);
    *replay =
        (step_replay){(int)options->ranks, .send = gate_and_send, .finish = receive_and_combine,
                      .context = model, .wiped_byte = WIPED_ROW_BYTE};
    for (int r = 0; r < options->ranks; r++)
        replay->groups[r] = model->rank[r].group;

    replay_make_step(replay);
    model->outputs_of_parts = device_alloc(EPF_BACKEND_CPU, options->ranks * bytes);
    for (int r = 0; r < options->ranks; r++)
        device_copy(options->backend, model->outputs_of_parts + r * bytes,
                    model->rank[r].layer.output, bytes, stream_of(model));
    replay_save_flags(replay);

    replay_rewind(replay);
    bench_require(epf_layer(model->rank->group, &model->rank->layer, stream_of(model)));
    batch_finish(model);
}

void layer_replay_destroy(const layer_model *model) {
    replay_free(&model->replay);
    device_free(EPF_BACKEND_CPU, model->outputs_of_parts);
}
