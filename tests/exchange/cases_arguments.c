// Bad arguments. Each is refused with a message that names it, on every rank alike, and leaves the
// group in step.
#include "trial.h"

// Makes `change` to a copy `it` of the trial's arguments, and expects `call` to refuse them.
#define REFUSES(call, change, words)                                                               \
    do {                                                                                           \
        copy_arguments(&it, trial);                                                                \
        (change);                                                                                  \
        expect_status(__FILE__, __LINE__, #call " with " #change, call(&it), NULL,                 \
                      EPF_ERROR_ARGUMENT, words);                                                  \
    } while (0)

typedef struct arguments {
    epf_group *group;
    epf_handle handle;
    epf_routing routing;
    epf_receipt receipt;
    epf_sizes sizes;
    epf_dispatch_args dispatch;
    epf_combine_args combine;
    epf_combine_backward_args combine_backward;
    epf_dispatch_backward_args dispatch_backward;
} arguments;

static void copy_arguments(arguments *it, const test_trial *trial) {
    *it = (arguments){
        trial->team->group,         trial->handle,   trial->routing, trial->receipt,
        {.size = sizeof it->sizes}, trial->dispatch, trial->combine, trial->combine_backward,
        trial->dispatch_backward};
    it->dispatch.routing = &it->routing;
    it->dispatch.receipt = &it->receipt;
    it->combine_backward.forward = &it->combine;
}

static epf_status measure(arguments *it) {
    return epf_measure(it->group, &it->handle, &it->routing, &it->sizes, me.stream);
}

static epf_status prepare(const arguments *it) {
    return epf_prepare(it->group, &it->handle, &it->routing, &it->receipt, me.stream);
}

static epf_status dispatch(const arguments *it) {
    return epf_dispatch(it->group, &it->handle, &it->dispatch, me.stream);
}

static epf_status dispatch_send(const arguments *it) {
    return epf_dispatch_send(it->group, &it->handle, &it->dispatch, me.stream);
}

static epf_status combine(const arguments *it) {
    return epf_combine(it->group, &it->handle, &it->combine, me.stream);
}

static epf_status combine_send(const arguments *it) {
    return epf_combine_send(it->group, &it->handle, &it->combine, me.stream);
}

static epf_status receive(const arguments *it) {
    return epf_receive(it->group, &it->handle, me.stream);
}

static epf_status return_weights(const arguments *it) {
    return epf_return_weights(it->group, &it->handle, NULL, NULL, me.stream);
}

static epf_status combine_backward(const arguments *it) {
    return epf_combine_backward(it->group, &it->handle, &it->combine_backward, me.stream);
}

static epf_status dispatch_backward(const arguments *it) {
    return epf_dispatch_backward(it->group, &it->handle, &it->dispatch_backward, me.stream);
}

static void refuse_handles(const test_trial *trial) {
    arguments it;
    REFUSES(dispatch, it.group = NULL, "group");
    REFUSES(dispatch, it.handle.size = 0, "size");
    REFUSES(dispatch, it.handle.regime = (epf_regime)2, "regime");
    REFUSES(dispatch, it.handle.layout = (epf_layout)3, "layout");
    REFUSES(dispatch, it.handle.tokens = -1, "tokens is -1");
    REFUSES(dispatch, it.handle.tokens = INT64_MAX, "tokens");
    REFUSES(dispatch, it.handle.topk = 0, "topk is 0");
    REFUSES(prepare, it.handle.topk = 9, "max_topk");
    REFUSES(measure, it.handle.alignment = -4, "alignment is -4");
    REFUSES(prepare, it.handle.capacity = -1, "capacity is -1");
    REFUSES(prepare, it.handle.capacity = INT64_C(1) << 31, "capacity");
    REFUSES(combine, it.handle.sms = -1, "sms");
    REFUSES(combine, it.handle.memory = NULL, "memory");
    REFUSES(return_weights, it.handle.memory = (char *)it.handle.memory + 8, "aligned");
    REFUSES(dispatch, it.handle.memory_bytes--, "memory_bytes");
    REFUSES(dispatch, it.handle.flags = 4, "handle.flags is 0x4");
    REFUSES(dispatch, it.dispatch.output_slots = it.receipt.row_ranks, "EPF_HANDLE_IN_PLACE");
    if (me.regime == EPF_HIGH_THROUGHPUT) {
        REFUSES(dispatch, it.handle.flags = EPF_HANDLE_IN_PLACE, "in place needs low latency");
        REFUSES(combine, it.handle.flags = EPF_HANDLE_ONE_LAUNCH, "one launch needs low latency");
        REFUSES(combine, it.combine.flags = EPF_COMBINE_FP8, "FP8 combine needs low latency");
    }
}

static void refuse_routings(const test_trial *trial) {
    arguments it;
    REFUSES(prepare, it.routing.size = 0, "size");
    REFUSES(prepare, it.routing.ids = NULL, "ids");
    REFUSES(measure, it.routing.ids = (const char *)it.routing.ids + 2, "aligned");
    REFUSES(measure, it.sizes.size = 0, "size");
    REFUSES(prepare, it.routing.ids_dtype = EPF_FLOAT32, "ids_dtype");
    REFUSES(dispatch, it.routing.ids_stride = 1, "stride");
    REFUSES(dispatch, it.routing.weights_stride = -4, "stride");
    REFUSES(prepare, it.routing.map = it.routing.ids, "map");
    REFUSES(prepare, it.routing.statistics_count = 9, "max_statistics");
    REFUSES(prepare, it.routing.statistics_count = 1, "statistics");
    REFUSES(prepare, it.receipt.size = 0, "size");
    REFUSES(prepare, it.receipt.row_ids = it.receipt.row_ranks, "row_ids");
    REFUSES(prepare, it.receipt.row_ids_dtype = EPF_BYTE, "row_ids_dtype");
    REFUSES(dispatch, it.dispatch.routing = NULL, "receipt");
    if (me.regime == EPF_LOW_LATENCY)
        REFUSES(prepare, it.receipt.token_rows = it.receipt.row_ranks, "token_rows");
}

static void refuse_dispatches(const test_trial *trial) {
    arguments it;
    REFUSES(dispatch, it.dispatch.size = 0, "size");
    REFUSES(dispatch, it.dispatch.dtype = EPF_INT32, "dtype");
    REFUSES(dispatch, it.dispatch.dtype = EPF_BYTE, "quantization");
    REFUSES(dispatch, it.dispatch.quantization = (epf_quantization)4, "quantization is 4");
    REFUSES(dispatch, it.dispatch.hidden = 0, "hidden is 0");
    REFUSES(dispatch, it.dispatch.hidden = INT64_MAX, "hidden");
    REFUSES(dispatch, it.dispatch.hidden = 4096, "hidden 512");
    REFUSES(dispatch, it.dispatch.input = NULL, "input");
    REFUSES(dispatch, it.dispatch.input = (const char *)it.dispatch.input + 1, "aligned");
    REFUSES(dispatch, it.dispatch.input_stride = 255, "stride");
    REFUSES(dispatch, it.dispatch.output = NULL, "output");
    REFUSES(dispatch, it.dispatch.output_stride = INT64_MAX, "stride");
    REFUSES(dispatch, it.dispatch.scale_count = 2, "scale_count");
    REFUSES(dispatch, it.dispatch.quantization = EPF_QUANTIZE_NONE, "scale_count");
    REFUSES(dispatch, it.dispatch.output_scales = NULL, "output_scales");
    REFUSES(dispatch, it.dispatch.output_scales_row_stride = 1, "overlap");
    REFUSES(dispatch, it.dispatch.output_scales_expert_stride = 1, "overlap");
    REFUSES(dispatch, it.dispatch.output_scales_column_stride = -1, "negative");
}

static void refuse_combines(const test_trial *trial) {
    arguments it;
    REFUSES(combine, it.combine.size = 0, "size");
    REFUSES(combine, it.combine.dtype = EPF_BYTE, "dtype");
    REFUSES(combine, it.combine.hidden = -1, "hidden is -1");
    REFUSES(combine, it.combine.hidden = 4096, "hidden 512");
    REFUSES(combine, it.combine.reduction = (epf_reduction)2, "reduction");
    REFUSES(combine, it.combine.flags = 1ULL << 40, "flags");
    REFUSES(combine, it.combine.weights = it.routing.weights, "INVARIANT");
    REFUSES(combine, it.combine.input = NULL, "input");
    REFUSES(combine, it.combine.output_stride = 1, "stride");
    REFUSES(combine, it.combine.identity_stride = 1, "identity");
    REFUSES(combine, it.combine.addend_strides[1] = 1, "addends[1]");
    REFUSES(combine,
            (it.handle.layout = EPF_LAYOUT_BY_TOKEN, it.combine.reduction = EPF_REDUCE_INVARIANT),
            "by token");
    REFUSES(receive, it.handle.sms = 0, "no open send");
    REFUSES(combine_backward, it.combine_backward.forward = NULL, "forward");
    REFUSES(combine_backward, it.combine.input = NULL, "forward.input");
    REFUSES(combine_backward, it.combine_backward.grad_output = NULL, "grad_output");
    REFUSES(combine_backward, it.combine_backward.grad_identity_stride = 1, "grad_identity");
    REFUSES(dispatch_backward, it.dispatch_backward.dtype = EPF_BYTE, "dtype");
    REFUSES(dispatch_backward, it.dispatch_backward.grad_input = NULL, "grad_input");
    if (me.regime == EPF_HIGH_THROUGHPUT) {
        REFUSES(dispatch_send, it.handle.sms = 0, "low-latency");
        REFUSES(combine_send, it.handle.sms = 0, "low-latency");
    }
}

static void *mutable(const void *input) {
    return (void *)input;
}

static void refuse_overlaps(const test_trial *trial) {
    arguments it;
    epf_dispatch_args *out = &it.dispatch;
    epf_combine_args *back = &it.combine;
    epf_combine_backward_args *grads = &it.combine_backward;
    REFUSES(dispatch, out->output = mutable(out->input), "overlaps input");
    REFUSES(dispatch, out->output_scales = out->output, "overlaps output_scales");
    REFUSES(dispatch, out->input = it.handle.memory, "overlaps");
    REFUSES(dispatch, it.receipt.expert_counts = mutable(out->input), "overlaps input");
    REFUSES(prepare, it.receipt.row_ranks = it.receipt.row_tokens, "overlaps receipt.row_tokens");
    REFUSES(prepare, it.routing.ids = it.handle.memory, "overlaps routing.ids");
    REFUSES(combine, back->output = mutable(back->input), "overlaps input");
    REFUSES(combine, back->identity = (char *)back->output + 16, "overlaps identity");
    REFUSES(combine, back->addends[1] = (char *)back->output + 512, "the very same rows");
    REFUSES(combine_backward, grads->grad_output = grads->grad_input, "overlaps grad_output");
    REFUSES(combine_backward, back->input = grads->grad_input, "overlaps forward.input");
    REFUSES(combine_backward, grads->grad_weights = mutable(back->identity),
            "overlaps forward.identity");
    REFUSES(dispatch_backward,
            it.dispatch_backward.grad_input = mutable(it.dispatch_backward.grad_output),
            "overlaps grad_output");
    REFUSES(dispatch_backward,
            it.dispatch_backward.grad_row_weights = it.dispatch_backward.grad_input,
            "overlaps grad_row_weights");
    EXPECT_RETURNS(epf_return_weights(it.group, &it.handle, NULL, it.handle.memory, me.stream),
                   EPF_ERROR_ARGUMENT, "overlaps handle.memory");
}

static void ask_for_slots(arguments *it, const void *slots) {
    it->handle.flags = EPF_HANDLE_IN_PLACE;
    it->dispatch.output = it->dispatch.output_scales = NULL;
    it->dispatch.output_slots = mutable(slots);
}

static void refuse_in_place(const test_trial *trial) {
    arguments it;
    epf_window window = {.size = sizeof window};
    EXPECT_OK(epf_group_get_window(trial->team->group, &window));
    REFUSES(dispatch, it.handle.flags = EPF_HANDLE_IN_PLACE, "give output_slots");
    REFUSES(dispatch, ask_for_slots(&it, NULL), "output_slots");
    REFUSES(dispatch, ask_for_slots(&it, (char *)it.dispatch.output + 2), "aligned");
    REFUSES(dispatch, ask_for_slots(&it, it.receipt.row_ranks), "overlaps receipt.row_ranks");
    REFUSES(dispatch, ask_for_slots(&it, window.data), "overlaps the window");
    REFUSES(prepare,
            (it.handle.flags = EPF_HANDLE_ONE_LAUNCH,
             it.receipt.expert_counts = mutable(it.routing.ids)),
            "overlaps routing.ids");
}

static void bad_arguments(void) {
    test_team team;
    team_open(&team, usual_config());
    test_shape shape = plain_shape(8, 4, 256);
    shape.quantization = EPF_QUANTIZE_FP8;
    shape.sum_dtype = shape.dtype;
    shape.identity = shape.backward = true;
    shape.addends = 3;
    test_trial *trial = trial_new(&team, &shape);
    refuse_handles(trial);
    refuse_routings(trial);
    refuse_dispatches(trial);
    refuse_combines(trial);
    refuse_overlaps(trial);
    if (me.regime == EPF_LOW_LATENCY)
        refuse_in_place(trial);
    EXPECT_RETURNS(epf_dispatch(team.group, NULL, &trial->dispatch, me.stream), EPF_ERROR_ARGUMENT,
                   "handle");
    EXPECT_RETURNS(epf_combine(team.group, &trial->handle, NULL, me.stream), EPF_ERROR_ARGUMENT,
                   "args");
    trial_run(trial);
    trial_free(trial);
    team_close(&team);
}

// A group made for one regime, and without room for the invariant reduction in low latency.
static void regime_left_out(void) {
    test_team team;
    arguments it;
    bool low_latency = me.regime == EPF_LOW_LATENCY;
    epf_group_config config = usual_config();
    config.window_bytes = low_latency ? 0 : config.window_bytes;
    config.max_tokens = low_latency ? config.max_tokens : 0;
    config.arena_bytes = 0;
    config.invariant = false;
    team_open(&team, config);
    test_shape shape = plain_shape(8, 4, 256);
    test_trial *trial = trial_new(&team, &shape);
    REFUSES(dispatch, it.handle.regime = low_latency ? EPF_HIGH_THROUGHPUT : EPF_LOW_LATENCY,
            low_latency ? "window_bytes 0" : "max_tokens 0");
    if (low_latency)
        REFUSES(combine, it.combine.reduction = EPF_REDUCE_INVARIANT, "invariant");
    else
        EXPECT_RETURNS(epf_group_get_window(team.group, &(epf_window){.size = sizeof(epf_window)}),
                       EPF_ERROR_ARGUMENT, "max_tokens 0");
    trial_run(trial);
    trial_free(trial);
    team_close(&team);
}

static void handle_defaults(void) {
    test_team team;
    bool low_latency = me.regime == EPF_LOW_LATENCY;
    epf_group_config config = usual_config();
    config.max_tokens = low_latency ? config.max_tokens : 0;
    team_open(&team, config);
    for (epf_layout layout = 0; layout <= EPF_LAYOUT_BY_TOKEN; layout++) {
        epf_handle handle = {.size = sizeof handle, .layout = layout, .tokens = 8, .tag = 5};
        handle.alignment = 4;
        size_t bytes = 0;
        EXPECT_OK(epf_handle_init(team.group, &handle));
        EXPECT_OK(epf_handle_bytes(team.group, &handle, &bytes));
        EXPECT(handle.regime == me.regime && handle.topk == config.max_topk && handle.tag == 5);
        EXPECT(handle.memory_bytes == bytes && handle.layout == layout && !handle.memory);
        int64_t tokens = me.ranks * (low_latency ? config.max_tokens : 8);
        int64_t local = config.experts / me.ranks + (me.rank < config.experts % me.ranks);
        int64_t packed = tokens * epf_min(handle.topk, local) + 3 * local;
        EXPECT(handle.capacity == (layout == EPF_LAYOUT_PACKED ? packed : tokens));
    }
    // A caller from before the tag: what it chose stays, and nothing is written past its struct.
    epf_handle old = {.size = offsetof(epf_handle, tag), .topk = 1, .capacity = 3, .tag = 9};
    EXPECT_OK(epf_handle_init(team.group, &old));
    EXPECT(old.topk == 1 && old.capacity == 3 && old.memory_bytes > 0 && old.tag == 9);
    old.tokens = -1;
    EXPECT_RETURNS(epf_handle_init(team.group, &old), EPF_ERROR_ARGUMENT, "tokens is -1");
    EXPECT_RETURNS(epf_handle_init(team.group, NULL), EPF_ERROR_ARGUMENT, "handle");
    EXPECT_RETURNS(epf_handle_init(NULL, &old), EPF_ERROR_ARGUMENT, "group");
    team_close(&team);
}

static void refuse_beside_one_send(const test_trial *trial, test_trial *open) {
    arguments it;
    trial_dispatch_send(open);
    REFUSES(combine_send, it.handle = open->handle, "this handle");
    if (!me.way->low_latency_only)
        REFUSES(prepare, it.handle.regime = EPF_HIGH_THROUGHPUT, "still open");
    REFUSES(measure, it.handle.sms = 0, "still open");
    trial_receive(open);
}

// The open calls come through unharmed.
static void calls_out_of_order(void) {
    test_team team;
    arguments it;
    test_trial *trials[3];
    team_open(&team, usual_config());
    for (int at = 0; at < 3; at++) {
        test_shape shape = plain_shape(8, 4, 256);
        trials[at] = trial_new(&team, &shape);
    }
    const test_trial *trial = trials[2];
    barrier();
    trial_dispatch_send(trials[0]);
    trial_dispatch_send(trials[1]);
    REFUSES(dispatch_send, it.handle.sms = 0, "third");
    REFUSES(receive, it.handle.sms = 0, "no open send");
    trial_receive(trials[1]);
    REFUSES(dispatch, it.handle.sms = 0, "third");
    trial_receive(trials[0]);
    refuse_beside_one_send(trials[0], trials[2]);
    for (int at = 0; at < 3; at++) {
        trial_combine(trials[at]);
        trial_conclude(trials[at]);
        trial_free(trials[at]);
    }
    team_close(&team);
}

const exchange_case argument_cases[] = {
    EXCHANGE_CASE(bad_arguments, EACH_REGIME | WHOLE_CALLS, 2),
    EXCHANGE_CASE(regime_left_out, EACH_REGIME | WHOLE_CALLS, 2),
    EXCHANGE_CASE(handle_defaults, EACH_REGIME, 2),
    EXCHANGE_CASE(calls_out_of_order, LOW_LATENCY | WHOLE_CALLS, 2),
    {0},
};
