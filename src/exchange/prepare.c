// The calls that exchange a routing without its rows.
#include "exchange/api.h"

#include <string.h>

static epf_status read_prepare(epf_call *call, const epf_handle *handle, const epf_routing *routing,
                               const epf_receipt *receipt, epf_dispatch_request *request) {
    EPF_TRY(epf_read_handle(call, handle));
    EPF_TRY(epf_call_check_order(call, false));
    EPF_TRY(epf_require_free_window(call));
    EPF_TRY(epf_read_routing(call, routing, &request->routing));
    EPF_TRY(epf_read_receipt(call, receipt, &request->receipt));
    return epf_require_dispatch_apart(call, request);
}

epf_status epf_prepare(epf_group *group, const epf_handle *handle, const epf_routing *routing,
                       const epf_receipt *receipt, epf_stream stream) {
    epf_call call;
    epf_dispatch_request request = {.routes = true, .payload = {.aligned = true}};
    EPF_TRY(epf_call_enter(&call, group, handle, stream));
    epf_status status = read_prepare(&call, handle, routing, receipt, &request);
    if (status != EPF_OK)
        epf_call_refuse(&call, EPF_STEP_LL_DISPATCH);
    else if (call.low_latency)
        status = epf_run_dispatch(&call, &request);
    else
        status = epf_run_ht_prepare(&call, &request);
    return epf_call_leave(&call, status);
}

static epf_status require_no_capture(const epf_call *call) {
    bool capturing = false;
    if (EPF_IS_GPU(call->group->device.backend))
        EPF_TRY(epf_gpu_is_capturing(call->stream, &capturing));
    EPF_REQUIRE(!capturing,
                "exact sizes need a wait on the host, which graph capture does not allow; give the "
                "handle a fixed capacity instead");
    return EPF_OK;
}

static epf_status read_measure(epf_call *call, const epf_handle *handle, const epf_routing *theirs,
                               epf_routing *routing, const epf_sizes *their_sizes,
                               epf_sizes *sizes) {
    EPF_TRY(epf_read_handle_shape(call, handle));
    EPF_TRY(epf_call_check_order(call, true));
    EPF_TRY(epf_read_struct(sizes, sizeof *sizes, their_sizes, "sizes"));
    EPF_TRY(epf_read_routing(call, theirs, routing));
    routing->statistics_count = 0;
    return EPF_OK;
}

static epf_status run_measure(epf_call *call, const epf_routing *routing, epf_sizes *sizes) {
    epf_group *group = call->group;
    epf_step step = epf_call_next_step(call, EPF_STEP_MEASURE, EPF_DTYPE_NONE, 0);
    step.routes = true;
    EPF_TRY(group->backend->measure(&step, routing, call->stream));
    EPF_TRY(epf_group_wait_for_stream(group, call->stream));

    const int32_t *counts = group->monitor->measured_counts;
    sizes->by_token = group->monitor->measured_tokens;
    sizes->padded = sizes->packed = 0;
    for (int expert = 0; expert < step.comm.local_experts; expert++) {
        sizes->padded = epf_max(sizes->padded, counts[expert]);
        sizes->packed += epf_round_up(counts[expert], step.route.alignment);
    }
    if (sizes->expert_counts)
        memcpy(sizes->expert_counts, counts, (size_t)step.comm.local_experts * sizeof *counts);
    return EPF_OK;
}

epf_status epf_measure(epf_group *group, const epf_handle *handle, const epf_routing *routing,
                       epf_sizes *sizes, epf_stream stream) {
    epf_call call;
    epf_routing our_routing;
    epf_sizes our_sizes;
    EPF_TRY(epf_call_enter(&call, group, handle, stream));
    // Nothing runs during capture, so that refusal uses up no step.
    epf_status status = require_no_capture(&call);
    if (status != EPF_OK)
        return epf_call_leave(&call, status);

    status = read_measure(&call, handle, routing, &our_routing, sizes, &our_sizes);
    if (status != EPF_OK)
        epf_call_refuse(&call, EPF_STEP_MEASURE);
    else
        status = run_measure(&call, &our_routing, &our_sizes);
    if (status == EPF_OK)
        status = epf_write_struct(sizes, &our_sizes, sizeof our_sizes, "sizes");
    // The host has waited, so on CUDA too it knows whether the sizes can be trusted.
    if (status == EPF_OK)
        status = epf_group_take_failure(group);
    return epf_call_leave(&call, status);
}
