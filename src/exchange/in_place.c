// Rows that stay in the window where they arrived, and how long they may.
//
// The two windows take turns, so the rows of a dispatch are overwritten by the peers' second
// dispatch after it. No rank makes that one while the first's combine is open, and none makes that
// combine later. So if the combine succeeds, each peer had received it before overwriting anything,
// and it was sent only after this rank's experts had read their rows.
//
// Results that are written over the rows are read by their source alone, which is also the one rank
// that overwrites them. But a source that has refused the combine has not waited for the experts,
// which could then write over its later rows. So it must first receive some later step.
#include "exchange/api.h"

epf_window epf_window_of(const epf_comm *comm) {
    const int64_t *starts = comm->offsets.dispatch_rows;
    int64_t slots = epf_dispatch_slots(comm);
    return (epf_window){sizeof(epf_window), epf_dispatch_rows_of(comm, 0), 2 * slots,
                        (starts[1] - starts[0]) / epf_max(slots, 1)};
}

epf_status epf_group_get_window(const epf_group *group, epf_window *window) {
    EPF_REQUIRE(group, "group is NULL");
    EPF_REQUIRE(group->comm.max_tokens > 0,
                "the group was created with max_tokens 0, so it has no low-latency window");
    epf_window ours = epf_window_of(&group->comm);
    return epf_write_struct(window, &ours, sizeof ours, "window");
}

epf_status epf_read_output_slots(const epf_call *call, const epf_dispatch_args *args,
                                 epf_payload *payload) {
    const int64_t bytes = sizeof(int32_t);
    int64_t stride = 0;
    EPF_REQUIRE(!args->output && !args->output_scales,
                "output or output_scales is set, but in place rows stay in the window; give "
                "output_slots instead");
    EPF_TRY(epf_read_matrix("output_slots", args->output_slots, 1, call->step.route.rows,
                            sizeof(int32_t), &stride));
    payload->in_place = true;
    payload->output_scales = (epf_scales){(char *)args->output_slots, bytes, bytes, 0, 0};
    // The host does not know which window a step of a graph uses, so both make one array.
    payload->wire_bytes = (int32_t)epf_window_of(&call->step.comm).slot_bytes;
    return EPF_OK;
}

epf_payload epf_received_payload(const epf_payload *payload) {
    if (!payload->in_place)
        return *payload;
    return (epf_payload){.dtype = EPF_BYTE,
                         .scale_count = 1,
                         .scale_bytes = sizeof(int32_t),
                         .aligned = true,
                         .in_place = true,
                         .output_scales = payload->output_scales};
}

// NULL if the handle's rows are in neither window.
static epf_recent_dispatch *dispatch_of(const epf_call *call) {
    epf_recent_dispatch *recent = call->group->calls->dispatched;
    for (int at = 0; at < 2; at++)
        if (recent[at].handle == call->step.route.header)
            return &recent[at];
    return NULL;
}

epf_status epf_read_results_in_place(const epf_call *call, const epf_combine_args *args,
                                     epf_sum *sum) {
    const epf_comm *comm = &call->step.comm;
    EPF_REQUIRE(call->in_place, "results are in place, but the handle's dispatch is not");
    EPF_REQUIRE(call->step.route.layout == EPF_LAYOUT_BY_TOKEN && !sum->weighted && !sum->quantized,
                "results in place go home as they are, so they need the by-token layout, "
                "unweighted, and no FP8");
    EPF_REQUIRE(!call->group->network,
                "results in place are read from the peers' memory, which the %s transport cannot "
                "do; all ranks must be on one node",
                epf_transport_name(call->group->network_transport));
    EPF_REQUIRE(!args->input, "input is set, but results in place lie in the window");
    const epf_recent_dispatch *dispatch = dispatch_of(call);
    EPF_REQUIRE(dispatch && dispatch->awaits_combine,
                "results in place need a dispatch in place that has not been combined yet");
    sum->in_place = true;
    sum->wire_bytes = (int32_t)epf_window_of(comm).slot_bytes;
    return EPF_OK;
}

epf_status epf_require_free_window(const epf_call *call) {
    const epf_calls *calls = call->group->calls;
    const epf_recent_dispatch *overwritten = &calls->dispatched[1];
    if (!call->low_latency)
        return EPF_OK;
    for (const epf_open_call *open = calls->slots; open < calls->slots + EPF_OPEN_CALLS; open++)
        EPF_REQUIRE(!open->open || !open->in_place ||
                        open->step.route.header != overwritten->handle,
                    "this call would overwrite rows that are in place, and their combine is still "
                    "open; call epf_receive for it first");
    EPF_REQUIRE(
        overwritten->refused_combine <= calls->received,
        "this call would overwrite rows that are in place, which a peer may still be using, "
        "since their combine was refused and nothing has been received after that");
    return EPF_OK;
}

epf_status epf_require_rows_kept(const epf_call *call) {
    EPF_REQUIRE(!call->in_place || dispatch_of(call),
                "the handle is in place, but neither of the last two dispatches was its own, so "
                "its rows have been overwritten");
    return EPF_OK;
}

void epf_note_combined(const epf_call *call) {
    epf_recent_dispatch *dispatch = dispatch_of(call);
    if (dispatch)
        dispatch->awaits_combine = false;
}
