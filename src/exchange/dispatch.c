// Dispatch: reading its arguments, and its steps in each regime.
#include "core/fp8.h"
#include "exchange/api.h"

#include <inttypes.h>

typedef struct scale_strides {
    int64_t row, column, expert;
} scale_strides;

// `rows` are those of one of the `experts`. Inputs may repeat a scale; outputs must not overlap.
static epf_status read_scales(const char *name, const void *data, const epf_payload *payload,
                              int64_t rows, int64_t experts, scale_strides strides, bool written,
                              epf_scales *scales) {
    const int64_t most = INT64_C(1) << 30;
    int64_t count = payload->scale_count;
    int64_t unused = 0;
    EPF_TRY(epf_read_matrix(name, data, rows * experts, count, payload->scale_bytes, &unused));
    EPF_REQUIRE(strides.row >= 0 && strides.column >= 0 && strides.expert >= 0 &&
                    strides.row <= most && strides.column <= most && strides.expert <= most << 16,
                "the strides of %s are %" PRId64 ", %" PRId64 " and %" PRId64
                "; none may be negative or reach past any address",
                name, strides.row, strides.column, strides.expert);
    strides.column = strides.column ? strides.column : 1;
    strides.row = strides.row ? strides.row : epf_min(count * strides.column, most);
    int64_t extent = (rows - 1) * strides.row + (count - 1) * strides.column + 1;
    if (strides.expert == 0)
        strides.expert = epf_max(rows * strides.row, count * strides.column);
    bool apart = rows <= 1 || strides.row > (count - 1) * strides.column ||
                 strides.column > (rows - 1) * strides.row;
    EPF_REQUIRE(!written || (apart && (experts <= 1 || rows == 0 || strides.expert >= extent)),
                "the strides of %s (row %" PRId64 ", column %" PRId64 ", expert %" PRId64
                ") make its %" PRId64 " rows of %" PRId64 " scales overlap",
                name, strides.row, strides.column, strides.expert, rows, count);
    *scales = (epf_scales){
        .data = (char *)data,
        .row_stride = strides.row * payload->scale_bytes,
        .column_stride = strides.column * payload->scale_bytes,
        .expert_stride = experts > 1 ? strides.expert * payload->scale_bytes : 0,
        .expert_rows = experts > 1 ? (int32_t)rows : 0,
    };
    return EPF_OK;
}

static epf_status read_quantized_format(const epf_dispatch_args *args, epf_payload *payload) {
    EPF_REQUIRE((unsigned)args->quantization <= EPF_QUANTIZE_FP8_UE8M0,
                "quantization is %d, which is no epf_quantization", (int)args->quantization);
    EPF_REQUIRE(args->dtype != EPF_BYTE,
                "quantization is set, but dtype is byte, not a float type");
    EPF_REQUIRE(!args->input_scales && !args->scale_count && !args->scale_dtype,
                "quantization makes its own scales; leave input_scales, scale_dtype and "
                "scale_count zero");
    int blocks_per_scale = args->quantization == EPF_QUANTIZE_FP8_UE8M0 ? 4 : 1;
    payload->data_bytes = payload->hidden;
    payload->scale_count =
        (int32_t)epf_div_up(payload->hidden, (int64_t)EPF_FP8_BLOCK * blocks_per_scale);
    payload->scale_bytes = 4;
    return EPF_OK;
}

static epf_status read_given_format(const epf_dispatch_args *args, epf_payload *payload) {
    payload->data_bytes = payload->input_bytes;
    EPF_REQUIRE(args->scale_count >= 0 && args->scale_count <= EPF_MAX_ROW_BYTES / 4,
                "scale_count is %d; it must be from 0 to %" PRId64, args->scale_count,
                EPF_MAX_ROW_BYTES / 4);
    if (args->scale_count == 0) {
        EPF_REQUIRE(!args->input_scales && !args->output_scales,
                    "input_scales or output_scales is set, but scale_count is 0 and there is no "
                    "quantization");
        return EPF_OK;
    }
    payload->scale_count = args->scale_count;
    payload->scale_bytes = epf_dtype_bytes(args->scale_dtype);
    EPF_REQUIRE(payload->scale_bytes >= 1 && payload->scale_bytes <= 4,
                "scale_dtype is %s; it must be a type of 1, 2 or 4 bytes",
                epf_dtype_name(args->scale_dtype));
    return EPF_OK;
}

static epf_status read_format(const epf_call *call, const epf_dispatch_args *args,
                              epf_payload *payload) {
    EPF_REQUIRE(epf_dtype_is_float(args->dtype) || args->dtype == EPF_BYTE,
                "dtype is %s; it must be float32, float16, bfloat16 or byte",
                epf_dtype_name(args->dtype));
    EPF_TRY(epf_read_hidden(args->hidden, args->dtype));
    *payload = (epf_payload){
        .dtype = args->dtype,
        .quantization = args->quantization,
        .hidden = (int32_t)args->hidden,
        .input_bytes = (int32_t)args->hidden * epf_dtype_bytes(args->dtype),
    };
    EPF_TRY(args->quantization ? read_quantized_format(args, payload)
                               : read_given_format(args, payload));
    payload->scales_offset = (int32_t)epf_round_up(payload->data_bytes, EPF_VECTOR_BYTES);
    payload->wire_bytes = (int32_t)epf_round_up(
        payload->scales_offset + payload->scale_count * payload->scale_bytes, EPF_ROW_ALIGNMENT);
    return epf_require_room(call, args->hidden, args->dtype, payload->wire_bytes);
}

static epf_status read_input(const epf_call *call, const epf_dispatch_args *args,
                             epf_payload *payload) {
    const epf_route *route = &call->step.route;
    EPF_TRY(read_format(call, args, payload));
    EPF_TRY(epf_read_rows("input", args->input, route->tokens, args->hidden,
                          epf_dtype_bytes(args->dtype), args->input_stride, &payload->input));
    payload->aligned =
        payload->data_bytes % EPF_VECTOR_BYTES == 0 && epf_rows_aligned(payload->input);
    if (!payload->scale_count || args->quantization)
        return EPF_OK;
    scale_strides strides = {args->input_scales_row_stride, args->input_scales_column_stride, 0};
    return read_scales("input_scales", args->input_scales, payload, route->tokens, 1, strides,
                       false, &payload->input_scales);
}

static epf_status read_output_scales(const epf_call *call, const epf_dispatch_args *args,
                                     epf_payload *payload) {
    const epf_route *route = &call->step.route;
    scale_strides strides = {args->output_scales_row_stride, args->output_scales_column_stride,
                             args->output_scales_expert_stride};
    int experts = route->layout == EPF_LAYOUT_PADDED ? call->step.comm.local_experts : 1;
    return read_scales("output_scales", args->output_scales, payload, route->capacity, experts,
                       strides, true, &payload->output_scales);
}

static epf_zero_copy describe_output(const epf_call *call, const epf_payload *payload) {
    epf_zero_copy zero_copy = epf_expose_rows(call, payload->output, payload->data_bytes);
    int32_t rows = call->step.route.rows;
    if (!zero_copy.rows || !payload->scale_count || !rows)
        return zero_copy;
    const epf_scales *scales = &payload->output_scales;
    int64_t bytes = epf_scale_row(scales, rows - 1) - scales->data +
                    (payload->scale_count - 1) * scales->column_stride + payload->scale_bytes;
    zero_copy.scales = epf_expose_bytes(call, scales->data, bytes);
    zero_copy.scale_row_stride = scales->row_stride;
    zero_copy.scale_column_stride = scales->column_stride;
    zero_copy.scale_expert_stride = scales->expert_stride;
    zero_copy.expert_rows = scales->expert_rows;
    return zero_copy.scales ? zero_copy : (epf_zero_copy){0};
}

epf_status epf_read_payload(const epf_call *call, const epf_dispatch_args *args,
                            epf_payload *payload) {
    const epf_route *route = &call->step.route;
    EPF_TRY(read_input(call, args, payload));
    EPF_REQUIRE(!args->output_slots,
                "output_slots is set, but the handle's flags lack EPF_HANDLE_IN_PLACE");
    EPF_TRY(epf_read_rows("output", args->output, route->rows, args->hidden,
                          args->quantization ? 1 : epf_dtype_bytes(args->dtype),
                          args->output_stride, &payload->output));
    if (payload->scale_count)
        EPF_TRY(read_output_scales(call, args, payload));
    payload->aligned &= epf_rows_aligned(payload->output);
    payload->zero_copy = describe_output(call, payload);
    return EPF_OK;
}

static epf_status read_dispatch(epf_call *call, const epf_handle *handle,
                                const epf_dispatch_args *theirs, epf_dispatch_request *request) {
    epf_dispatch_args args;
    // Unreadable arguments most likely belong to a call that routes, as the peers' will.
    *request = (epf_dispatch_request){.routes = true};
    EPF_TRY(epf_read_struct(&args, sizeof args, theirs, "args"));
    request->routes = args.routing != NULL;
    EPF_TRY(epf_read_handle(call, handle));
    EPF_TRY(epf_call_check_order(call, false));
    EPF_TRY(epf_require_free_window(call));
    EPF_REQUIRE(args.routing || !args.receipt,
                "receipt is set without routing; it comes from the call that routes");
    if (args.routing) {
        EPF_TRY(epf_read_routing(call, args.routing, &request->routing));
        EPF_TRY(epf_read_receipt(call, args.receipt, &request->receipt));
    }
    EPF_TRY((call->in_place ? read_input : epf_read_payload)(call, &args, &request->payload));
    if (call->in_place)
        EPF_TRY(epf_read_output_slots(call, &args, &request->payload));
    return epf_require_dispatch_apart(call, request);
}

// What ranks must agree on in a step of this request, for epf_call_next_step.
static uint64_t request_hash(const epf_dispatch_request *request, bool routes) {
    const epf_payload *payload = &request->payload;
    const int32_t params[] = {payload->hidden,
                              payload->quantization,
                              payload->scale_count,
                              payload->scale_bytes,
                              routes ? request->routing.statistics_count : -1,
                              request->by_recv_token + 2 * payload->in_place};
    uint64_t hash = 0;
    for (size_t at = 0; at < EPF_COUNT_OF(params); at++)
        hash = epf_hash(hash, (uint64_t)params[at]);
    return hash;
}

epf_step epf_next_dispatch_step(epf_call *call, const epf_dispatch_request *request) {
    bool routes = request->routes && call->low_latency;
    epf_step step =
        epf_call_next_step(call, call->low_latency ? EPF_STEP_LL_DISPATCH : EPF_STEP_HT_DISPATCH,
                           request->payload.dtype, request_hash(request, routes));
    step.routes = routes;
    step.by_recv_token = request->by_recv_token;
    if (request->payload.in_place)
        call->group->calls->dispatched[0].awaits_combine = true;
    return step;
}

epf_status epf_run_dispatch_send(epf_call *call, const epf_step *step,
                                 const epf_dispatch_request *request, epf_open_call **open) {
    EPF_TRY(call->group->backend->ll_dispatch_send(step, &request->routing, &request->payload,
                                                   call->stream));
    *open = epf_call_open(call, step);
    (*open)->receipt = request->receipt;
    (*open)->statistics_count = request->routing.statistics_count;
    (*open)->payload = epf_received_payload(&request->payload);
    return EPF_OK;
}

// A GPU that cannot hold the whole grid, as under a partition of its SMs, runs the halves.
static epf_status run_ll_dispatch(epf_call *call, const epf_dispatch_request *request) {
    epf_step step = epf_next_dispatch_step(call, request);
    if (epf_call_is_one_launch(call, request->payload.aligned)) {
        epf_payload received = epf_received_payload(&request->payload);
        epf_whole_dispatch whole = {&request->routing, &request->receipt, &request->payload,
                                    &received};
        if (call->group->backend->ll_dispatch(&step, &whole, call->stream) == EPF_OK) {
            epf_call_note_whole(call);
            return epf_describe_sends(call, &request->receipt);
        }
    }
    epf_open_call *open = NULL;
    EPF_TRY(epf_run_dispatch_send(call, &step, request, &open));
    return epf_call_receive(call, open);
}

epf_status epf_run_ht_prepare(epf_call *call, const epf_dispatch_request *request) {
    // The rows that will follow are agreed on here, before the receipt promises them.
    epf_step step = epf_call_next_step(call, EPF_STEP_HT_PREPARE, request->payload.dtype,
                                       request_hash(request, true));
    step.routes = true;
    EPF_TRY(call->group->backend->ht_prepare(&step, &request->routing, &request->receipt,
                                             call->stream));
    return epf_describe_sends(call, &request->receipt);
}

epf_status epf_run_dispatch(epf_call *call, const epf_dispatch_request *request) {
    if (call->low_latency)
        return run_ll_dispatch(call, request);
    if (request->routes)
        EPF_TRY(epf_run_ht_prepare(call, request));
    epf_step step = epf_next_dispatch_step(call, request);
    epf_payload payload = request->payload;
    payload.expert_counts = request->receipt.expert_counts;
    payload.source_counts = request->receipt.source_counts;
    return call->group->backend->ht_dispatch(&step, &payload, call->stream);
}

void epf_refuse_dispatch(epf_call *call, const epf_dispatch_request *request) {
    if (request->routes && !call->low_latency)
        epf_call_refuse(call, EPF_STEP_LL_DISPATCH);
    epf_call_refuse(call, EPF_STEP_LL_DISPATCH);
}

epf_status epf_dispatch(epf_group *group, const epf_handle *handle, const epf_dispatch_args *args,
                        epf_stream stream) {
    epf_call call;
    epf_dispatch_request request;
    EPF_TRY(epf_call_enter(&call, group, handle, stream));
    epf_status status = read_dispatch(&call, handle, args, &request);
    if (status != EPF_OK)
        epf_refuse_dispatch(&call, &request);
    else
        status = epf_run_dispatch(&call, &request);
    return epf_call_leave(&call, status);
}

epf_status epf_dispatch_send(epf_group *group, const epf_handle *handle,
                             const epf_dispatch_args *args, epf_stream stream) {
    epf_call call;
    epf_dispatch_request request;
    epf_open_call *open = NULL;
    EPF_TRY(epf_call_enter(&call, group, handle, stream));
    epf_status status = read_dispatch(&call, handle, args, &request);
    if (status == EPF_OK)
        status = epf_require_halves(&call);
    if (status != EPF_OK) {
        epf_refuse_dispatch(&call, &request);
    } else {
        epf_step step = epf_next_dispatch_step(&call, &request);
        status = epf_run_dispatch_send(&call, &step, &request, &open);
    }
    return epf_call_leave_open(&call, status);
}
