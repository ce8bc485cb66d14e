// The backward pass, composed of the forward steps: each of dispatch and combine is the other's
// transpose, and weights' gradients travel as a route's `values`.
#include <epflow/backward.h>

#include "core/dtype.h"
#include "exchange/api.h"

// The shared checks name arrays by their place in the transposed call.
static epf_status explain(epf_status status, const char *names) {
    return status == EPF_OK ? status : EPF_FAIL(status, "%s (%s)", epf_last_error(), names);
}

static epf_status read_dispatch_backward(epf_call *call, const epf_handle *handle,
                                         const epf_dispatch_backward_args *theirs,
                                         epf_dispatch_backward_args *args, epf_sum *sum) {
    EPF_TRY(epf_read_struct(args, sizeof *args, theirs, "args"));
    EPF_TRY(epf_read_handle(call, handle));
    EPF_TRY(epf_call_check_order(call, true));
    epf_combine_args transposed = {
        .dtype = args->dtype,
        .reduction = args->reduction,
        .hidden = args->hidden,
        .input = args->grad_output,
        .input_stride = args->grad_output_stride,
        .output = args->grad_input,
        .output_stride = args->grad_input_stride,
        .unweighted = true,
    };
    EPF_TRY(explain(epf_read_sum(call, &transposed, sum),
                    "in dispatch's backward, input is grad_output and output is grad_input"));
    return epf_require_dispatch_backward_apart(call, sum, args->grad_row_weights,
                                               args->grad_weights);
}

epf_status epf_dispatch_backward(epf_group *group, const epf_handle *handle,
                                 const epf_dispatch_backward_args *args, epf_stream stream) {
    epf_call call;
    epf_dispatch_backward_args ours;
    epf_sum sum;
    EPF_TRY(epf_call_enter(&call, group, handle, stream));
    epf_status status = read_dispatch_backward(&call, handle, args, &ours, &sum);
    if (status != EPF_OK) {
        epf_call_refuse(&call, EPF_STEP_LL_COMBINE);
        epf_call_refuse(&call, EPF_STEP_LL_COMBINE);
        return epf_call_leave(&call, status);
    }
    status = epf_run_combine(&call, &sum);
    if (status == EPF_OK)
        status = epf_run_return_weights(&call, ours.grad_row_weights, ours.grad_weights);
    return epf_call_leave(&call, status);
}

typedef struct combine_backward {
    bool weighted;
    bool sends_weights; // the experts' ranks have never seen weights that were given at combine
    epf_dispatch_request rows;
    epf_gradients gradients;
} combine_backward;

static epf_status read_gradients(const epf_call *call, const epf_combine_backward_args *args,
                                 const epf_combine_args *forward, combine_backward *work) {
    const epf_route *route = &call->step.route;
    epf_gradients *gradients = &work->gradients;
    EPF_TRY(epf_read_sum_modes(call, forward, &gradients->sum));
    int element_bytes = epf_dtype_bytes(forward->dtype);
    if (work->weighted)
        EPF_TRY(epf_read_rows("forward.input", forward->input, route->rows, forward->hidden,
                              element_bytes, forward->input_stride, &gradients->sum.input));
    if (args->grad_identity)
        EPF_TRY(epf_read_rows("grad_identity", args->grad_identity, route->tokens, forward->hidden,
                              element_bytes, args->grad_identity_stride,
                              &gradients->grad_identity));
    epf_dispatch_args transposed = {
        .dtype = forward->dtype,
        .hidden = forward->hidden,
        .input = args->grad_output,
        .input_stride = args->grad_output_stride,
        .output = args->grad_input,
        .output_stride = args->grad_input_stride,
    };
    const epf_payload *payload = &work->rows.payload;
    EPF_TRY(explain(epf_read_payload(call, &transposed, &work->rows.payload),
                    "in combine's backward, input is grad_output and output is grad_input"));
    gradients->grad_output = payload->input;
    gradients->grad_input = payload->output;
    gradients->grad_weights = args->grad_weights ? args->grad_weights : route->home_values;
    gradients->weights_in_values = work->sends_weights;
    gradients->sum.aligned = payload->aligned && epf_rows_aligned(gradients->sum.input) &&
                             epf_rows_aligned(gradients->sum.identity) &&
                             epf_rows_aligned(gradients->grad_identity);
    return EPF_OK;
}

static epf_status read_combine_backward(epf_call *call, const epf_handle *handle,
                                        const epf_combine_backward_args *theirs,
                                        combine_backward *work) {
    epf_combine_backward_args args;
    epf_combine_args forward;
    *work = (combine_backward){.weighted = true};
    EPF_TRY(epf_read_struct(&args, sizeof args, theirs, "args"));
    EPF_TRY(epf_read_struct(&forward, sizeof forward, args.forward, "forward"));
    work->weighted = !forward.unweighted;
    // By the mode and not by the pointer, which a rank with no tokens may leave NULL.
    work->sends_weights = work->weighted && forward.reduction == EPF_REDUCE_INVARIANT;
    EPF_TRY(epf_read_handle(call, handle));
    EPF_TRY(epf_call_check_order(call, true));
    EPF_TRY(epf_require_free_window(call));
    EPF_TRY(read_gradients(call, &args, &forward, work));
    return epf_require_combine_backward_apart(call, &work->gradients, args.grad_weights);
}

// Weights travel as the scales of empty rows, since scales may have any strides.
static epf_status send_weights(epf_call *call, const epf_sum *sum) {
    const epf_route *route = &call->step.route;
    const int64_t bytes = sizeof(float);
    epf_scales given = {(char *)sum->weights, sum->weights_stride * bytes, bytes, 0, 0};
    epf_scales stored = {(char *)route->choices + offsetof(epf_choice, weight),
                         route->topk * (int64_t)sizeof(epf_choice), sizeof(epf_choice), 0, 0};
    epf_dispatch_request request = {
        .by_recv_token = true,
        .payload = {.dtype = EPF_BYTE,
                    .scale_count = route->topk,
                    .scale_bytes = (int32_t)bytes,
                    .wire_bytes = EPF_ROW_ALIGNMENT,
                    .aligned = true,
                    .input_scales = sum->weights ? given : stored,
                    .output_scales = {(char *)route->values, route->topk * bytes, bytes, 0, 0}},
    };
    return epf_run_dispatch(call, &request);
}

static epf_status run_combine_backward(epf_call *call, const combine_backward *work) {
    const epf_exchange_backend *backend = call->group->backend;
    const epf_gradients *gradients = &work->gradients;
    if (work->sends_weights)
        EPF_TRY(send_weights(call, &gradients->sum));
    EPF_TRY(epf_run_dispatch(call, &work->rows));
    if (work->weighted) {
        EPF_TRY(backend->row_gradients(&call->step, gradients, call->stream));
        EPF_TRY(epf_run_values_home(call, gradients->grad_weights));
    }
    if (!work->weighted || gradients->sum.identity.data || gradients->grad_identity.data)
        EPF_TRY(backend->identity_gradients(&call->step, gradients, call->stream));
    return EPF_OK;
}

epf_status epf_combine_backward(epf_group *group, const epf_handle *handle,
                                const epf_combine_backward_args *args, epf_stream stream) {
    epf_call call;
    combine_backward work;
    EPF_TRY(epf_call_enter(&call, group, handle, stream));
    epf_status status = read_combine_backward(&call, handle, args, &work);
    if (status == EPF_OK)
        return epf_call_leave(&call, run_combine_backward(&call, &work));
    if (work.sends_weights)
        epf_call_refuse(&call, EPF_STEP_LL_DISPATCH);
    epf_call_refuse(&call, EPF_STEP_LL_DISPATCH);
    if (work.weighted)
        epf_call_refuse(&call, EPF_STEP_LL_COMBINE);
    return epf_call_leave(&call, status);
}
