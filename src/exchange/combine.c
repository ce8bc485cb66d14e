// Combine: reading its arguments, and its steps in each regime.
#include "core/dtype.h"
#include "exchange/api.h"

static epf_sum sum_of(const epf_call *call, epf_dtype dtype, int64_t hidden, bool invariant) {
    int32_t row_bytes = (int32_t)hidden * epf_dtype_bytes(dtype);
    int32_t topk = call->step.route.topk;
    return (epf_sum){
        .dtype = dtype,
        .hidden = (int32_t)hidden,
        .row_bytes = row_bytes,
        .wire_bytes = (int32_t)epf_round_up(row_bytes, EPF_ROW_ALIGNMENT),
        .slots = invariant ? topk : (int32_t)epf_min(call->step.comm.ranks, topk),
        .invariant = invariant,
    };
}

static epf_status check_reduction(const epf_call *call, const epf_combine_args *args) {
    if (args->reduction == EPF_REDUCE_AT_EXPERTS) {
        EPF_REQUIRE(!args->weights, "weights are given at combine, which needs "
                                    "EPF_REDUCE_INVARIANT; otherwise they go with the routing");
        return EPF_OK;
    }
    EPF_REQUIRE(args->reduction == EPF_REDUCE_INVARIANT,
                "reduction is %d, which is no epf_reduction", (int)args->reduction);
    EPF_REQUIRE(call->step.route.layout != EPF_LAYOUT_BY_TOKEN,
                "the invariant reduction needs a row for each choice, but the layout is by token");
    EPF_REQUIRE(!call->low_latency || call->group->config.invariant,
                "the invariant reduction in low latency needs a group created with `invariant`");
    return EPF_OK;
}

static epf_status read_flags(const epf_call *call, uint64_t flags, epf_sum *sum) {
    EPF_REQUIRE(
        !(flags & ~(uint64_t)(EPF_COMBINE_TOPK_ORDER | EPF_COMBINE_FP8 | EPF_COMBINE_IN_PLACE)),
        "flags is %#llx, which has bits that are no epf_combine_flags", (unsigned long long)flags);
    sum->topk_order = flags & EPF_COMBINE_TOPK_ORDER;
    sum->quantized = flags & EPF_COMBINE_FP8;
    EPF_REQUIRE(!sum->quantized || call->low_latency,
                "the handle is for high throughput, but FP8 combine needs low latency");
    sum->wire_bytes =
        (int32_t)epf_round_up(epf_sum_sent_bytes(sum, sum->quantized), EPF_ROW_ALIGNMENT);
    return EPF_OK;
}

// An optional [T, hidden] array.
static epf_status read_home_rows(const epf_call *call, const char *name, const void *data,
                                 int64_t stride, const epf_sum *sum, epf_rows *rows) {
    return data ? epf_read_rows(name, data, call->step.route.tokens, sum->hidden,
                                epf_dtype_bytes(sum->dtype), stride, rows)
                : EPF_OK;
}

epf_status epf_read_sum_modes(const epf_call *call, const epf_combine_args *args, epf_sum *sum) {
    const epf_route *route = &call->step.route;
    EPF_REQUIRE(epf_dtype_is_float(args->dtype),
                "dtype is %s; it must be float32, float16 or bfloat16",
                epf_dtype_name(args->dtype));
    EPF_TRY(epf_read_hidden(args->hidden, args->dtype));
    EPF_TRY(check_reduction(call, args));
    *sum = sum_of(call, args->dtype, args->hidden, args->reduction == EPF_REDUCE_INVARIANT);
    EPF_TRY(read_flags(call, args->flags, sum));
    EPF_TRY(epf_require_room(call, args->hidden, args->dtype, sum->wire_bytes));
    sum->weighted = !args->unweighted;
    sum->verbatim = sum->invariant || (route->layout == EPF_LAYOUT_BY_TOKEN && !sum->weighted);
    sum->weights = args->weights;
    sum->weights_stride = args->weights_stride;
    if (sum->weights)
        EPF_TRY(epf_read_matrix("weights", sum->weights, route->tokens, route->topk, sizeof(float),
                                &sum->weights_stride));
    return read_home_rows(call, "identity", args->identity, args->identity_stride, sum,
                          &sum->identity);
}

static bool all_aligned(const epf_sum *sum) {
    return sum->row_bytes % EPF_VECTOR_BYTES == 0 && epf_rows_aligned(sum->input) &&
           epf_rows_aligned(sum->output) && epf_rows_aligned(sum->identity) &&
           epf_rows_aligned(sum->addends[0]) && epf_rows_aligned(sum->addends[1]);
}

epf_status epf_read_sum(const epf_call *call, const epf_combine_args *args, epf_sum *sum) {
    const epf_route *route = &call->step.route;
    EPF_TRY(epf_read_sum_modes(call, args, sum));
    int element_bytes = epf_dtype_bytes(sum->dtype);
    if (args->flags & EPF_COMBINE_IN_PLACE)
        EPF_TRY(epf_read_results_in_place(call, args, sum));
    else
        EPF_TRY(epf_read_rows("input", args->input, route->rows, sum->hidden, element_bytes,
                              args->input_stride, &sum->input));
    EPF_TRY(epf_read_rows("output", args->output, route->tokens, sum->hidden, element_bytes,
                          args->output_stride, &sum->output));
    for (size_t at = 0; at < EPF_COUNT_OF(args->addends); at++)
        EPF_TRY(read_home_rows(call, at ? "addends[1]" : "addends[0]", args->addends[at],
                               args->addend_strides[at], sum, &sum->addends[at]));
    sum->aligned = all_aligned(sum);
    // Between GPUs of one node, home also reads a row that is its token's only one on that rank.
    if (sum->verbatim || (EPF_IS_GPU(call->group->device.backend) && !call->group->network &&
                          !call->low_latency && route->layout != EPF_LAYOUT_BY_TOKEN))
        sum->zero_copy = epf_expose_rows(call, sum->input, sum->row_bytes);
    return EPF_OK;
}

static epf_status read_combine(epf_call *call, const epf_handle *handle,
                               const epf_combine_args *theirs, epf_sum *sum) {
    epf_combine_args args;
    EPF_TRY(epf_read_struct(&args, sizeof args, theirs, "args"));
    EPF_TRY(epf_read_handle(call, handle));
    EPF_TRY(epf_call_check_order(call, false));
    EPF_TRY(epf_require_rows_kept(call));
    EPF_TRY(epf_read_sum(call, &args, sum));
    return epf_require_combine_apart(call, sum);
}

epf_step epf_next_combine_step(epf_call *call, const epf_sum *sum, bool by_recv_token) {
    uint64_t modes = (uint64_t)(sum->invariant + 2 * sum->weighted + 4 * by_recv_token +
                                8 * sum->topk_order + 16 * sum->quantized + 32 * sum->in_place);
    epf_step step =
        epf_call_next_step(call, call->low_latency ? EPF_STEP_LL_COMBINE : EPF_STEP_HT_COMBINE,
                           sum->dtype, epf_hash(epf_hash(0, (uint64_t)sum->hidden), modes));
    step.by_recv_token = by_recv_token;
    return step;
}

static epf_status send(epf_call *call, const epf_step *step, const epf_sum *sum,
                       epf_open_call **open) {
    EPF_TRY(call->group->backend->ll_combine_send(step, sum, call->stream));
    *open = epf_call_open(call, step);
    (*open)->sum = *sum;
    return EPF_OK;
}

static epf_status run(epf_call *call, const epf_sum *sum, bool by_recv_token) {
    epf_step step = epf_next_combine_step(call, sum, by_recv_token);
    if (!call->low_latency)
        return call->group->backend->ht_combine(&step, sum, call->stream);
    // As in dispatch, the halves remain for a GPU that cannot hold the whole grid.
    if (epf_call_is_one_launch(call, sum->aligned) &&
        call->group->backend->ll_combine(&step, sum, call->stream) == EPF_OK) {
        epf_call_note_whole(call);
        return EPF_OK;
    }
    epf_open_call *open = NULL;
    EPF_TRY(send(call, &step, sum, &open));
    return epf_call_receive(call, open);
}

epf_status epf_run_combine(epf_call *call, const epf_sum *sum) {
    return run(call, sum, false);
}

// Each column is zero on every rank but its choice's own, so the sum returns it unchanged.
epf_status epf_run_values_home(epf_call *call, float *weights) {
    const epf_route *route = &call->step.route;
    epf_sum sum = sum_of(call, EPF_FLOAT32, route->topk, false);
    sum.verbatim = true;
    sum.input = (epf_rows){(char *)route->values, sum.row_bytes};
    sum.output = (epf_rows){(char *)(weights ? weights : route->home_values), sum.row_bytes};
    sum.aligned = all_aligned(&sum);
    return run(call, &sum, true);
}

epf_status epf_combine(epf_group *group, const epf_handle *handle, const epf_combine_args *args,
                       epf_stream stream) {
    epf_call call;
    epf_sum sum;
    EPF_TRY(epf_call_enter(&call, group, handle, stream));
    epf_status status = read_combine(&call, handle, args, &sum);
    if (status != EPF_OK) {
        epf_call_refuse(&call, EPF_STEP_LL_COMBINE);
    } else {
        epf_note_combined(&call);
        status = epf_run_combine(&call, &sum);
    }
    return epf_call_leave(&call, status);
}

epf_status epf_combine_send(epf_group *group, const epf_handle *handle,
                            const epf_combine_args *args, epf_stream stream) {
    epf_call call;
    epf_sum sum;
    EPF_TRY(epf_call_enter(&call, group, handle, stream));
    epf_status status = read_combine(&call, handle, args, &sum);
    if (status == EPF_OK)
        status = epf_require_halves(&call);
    if (status != EPF_OK) {
        epf_call_refuse(&call, EPF_STEP_LL_COMBINE);
    } else {
        epf_open_call *open = NULL;
        epf_note_combined(&call);
        epf_step step = epf_next_combine_step(&call, &sum, false);
        status = send(&call, &step, &sum, &open);
    }
    return epf_call_leave_open(&call, status);
}

epf_status epf_run_return_weights(epf_call *call, const float *row_weights, float *weights) {
    EPF_TRY(call->group->backend->collect_row_weights(&call->step, row_weights, call->stream));
    return epf_run_values_home(call, weights);
}

epf_status epf_return_weights(epf_group *group, const epf_handle *handle, const float *row_weights,
                              float *weights, epf_stream stream) {
    epf_call call;
    EPF_TRY(epf_call_enter(&call, group, handle, stream));
    epf_status status = epf_read_handle(&call, handle);
    if (status == EPF_OK)
        status = epf_call_check_order(&call, false);
    if (status == EPF_OK)
        status = epf_require_return_apart(&call, row_weights, weights);
    if (status != EPF_OK)
        epf_call_refuse(&call, EPF_STEP_LL_COMBINE);
    else
        status = epf_run_return_weights(&call, row_weights, weights);
    return epf_call_leave(&call, status);
}
