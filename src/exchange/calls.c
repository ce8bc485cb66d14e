// The order of calls: numbering steps, tracking the calls whose receive half is yet to come, and
// keeping a refused call in step with the peers.
#include "comm/system.h"
#include "device/gpu.h"
#include "exchange/api.h"
#include "group/parts.h"

#include <stdlib.h>
#include <string.h>

epf_status epf_exchange_init(epf_group *group) {
    group->calls = calloc(1, sizeof *group->calls);
    if (!group->calls)
        return epf_system_failure("allocating a group");
    group->backend = &epf_cpu_exchange;
    if (!EPF_IS_GPU(group->device.backend))
        return EPF_OK;
    group->backend = &epf_cuda_exchange;
    return epf_cuda_supports_pdl(&group->uses_pdl);
}

void epf_exchange_reset(epf_group *group) {
    *group->calls = (epf_calls){0};
}

static bool on_cuda(const epf_call *call) {
    return call->group->config.backend == EPF_BACKEND_CUDA;
}

// Even an invalid handle usually shows the regime, and so which steps the peers will run.
static bool seems_low_latency(const epf_group *group, const epf_handle *handle) {
    if (handle && handle->size >= offsetof(epf_handle, layout))
        return handle->regime != EPF_HIGH_THROUGHPUT;
    return group->comm.max_tokens > 0;
}

epf_status epf_call_enter(epf_call *call, epf_group *group, const epf_handle *handle,
                          epf_stream stream) {
    EPF_REQUIRE(group, "group is NULL");
    *call = (epf_call){
        .group = group,
        .stream = stream,
        .low_latency = seems_low_latency(group, handle),
        .step = {.comm = group->comm,
                 .config = &group->config,
                 .network = group->network,
                 .counts_traffic = group->counts_traffic,
                 .plain_copies = group->plain_copies,
                 .uses_pdl = group->uses_pdl},
    };
    if (EPF_IS_GPU(call->group->device.backend))
        return epf_gpu_enter(group->config.device, &call->previous_device);
    return EPF_OK;
}

epf_status epf_call_leave_open(epf_call *call, epf_status status) {
    if (EPF_IS_GPU(call->group->device.backend))
        epf_gpu_leave(call->group->config.device, call->previous_device);
    return status;
}

epf_status epf_call_leave(epf_call *call, epf_status status) {
    if (status == EPF_OK && !on_cuda(call))
        status = epf_group_take_failure(call->group);
    // On CUDA the host does not learn when a step ends, and a graph may repeat it at any time.
    if (status == EPF_OK && !on_cuda(call) && !call->low_latency)
        epf_arena_forget_exposed(call->group);
    return epf_call_leave_open(call, status);
}

static epf_open_call *oldest_open(epf_calls *calls) {
    epf_open_call *oldest = NULL;
    for (epf_open_call *slot = calls->slots; slot < calls->slots + EPF_OPEN_CALLS; slot++)
        if (slot->open && (!oldest || slot->number < oldest->number))
            oldest = slot;
    return oldest;
}

epf_status epf_call_check_order(const epf_call *call, bool alone) {
    epf_calls *calls = call->group->calls;
    const epf_open_call *open = oldest_open(calls);
    if (!open)
        return EPF_OK;
    EPF_REQUIRE(call->low_latency && !alone,
                "a send is still open, and this call allows none; call epf_receive first");
    EPF_REQUIRE(open->number == calls->steps,
                "the send before the last call is still open, and a third call would overrun the "
                "two windows; call epf_receive for it first");
    EPF_REQUIRE(open->step.route.header != call->step.route.header,
                "this handle's send is still open; call epf_receive first, or use another handle");
    return EPF_OK;
}

epf_status epf_require_halves(const epf_call *call) {
    EPF_REQUIRE(call->low_latency,
                "the handle is for high throughput; only low-latency calls have a send "
                "and a receive half");
    return EPF_OK;
}

// `handle` is that of a dispatch in place. Any other dispatch only overwrites a window.
static void count_step(epf_calls *calls, epf_step_kind kind, const epf_route_header *handle) {
    calls->steps++;
    if (kind != EPF_STEP_LL_DISPATCH)
        return;
    calls->dispatched[1] = calls->dispatched[0];
    calls->dispatched[0] = (epf_recent_dispatch){.handle = handle};
}

void epf_call_refuse(epf_call *call, epf_step_kind kind) {
    epf_calls *calls = call->group->calls;
    epf_step step = call->step;
    step.kind = call->low_latency ? kind : EPF_STEP_HT_DISPATCH;
    step.counter_cell = calls->counter_cell;
    step.finished_lag = !oldest_open(calls);
    count_step(calls, step.kind, NULL);
    for (int at = 0; at < 2; at++)
        if (step.kind == EPF_STEP_LL_COMBINE && calls->dispatched[at].awaits_combine)
            calls->dispatched[at].refused_combine = calls->steps;

    // The caller needs to hear why the call was refused, whatever becomes of telling the peers.
    char reason[EPF_MESSAGE_BYTES];
    memcpy(reason, epf_last_error(), sizeof reason);
    if (call->group->backend->refuse(&step, call->stream) != EPF_OK)
        epf_set_message("%s", reason);
}

epf_step epf_call_next_step(epf_call *call, epf_step_kind kind, epf_dtype dtype, uint64_t params) {
    epf_calls *calls = call->group->calls;
    const epf_open_call *open = oldest_open(calls);
    epf_step step = call->step;
    step.kind = kind;
    step.counter_cell = calls->counter_cell;
    step.call_slot = open == &calls->slots[0];
    step.finished_lag = open ? 2 : 1;
    count_step(calls, kind, call->in_place ? step.route.header : NULL);
    if (kind > EPF_STEP_LL_COMBINE)
        epf_call_note_whole(call);

    params = epf_hash(epf_hash(params, (uint64_t)step.route.topk), call->tag);
    if (kind >= EPF_STEP_HT_PREPARE)
        params = epf_hash(epf_hash(params, step.route.layout), (uint64_t)step.blocks);
    step.signature = (params << EPF_SIGNATURE_HASH_SHIFT & EPF_VALUE_MASK) |
                     (uint64_t)dtype << EPF_SIGNATURE_DTYPE_SHIFT |
                     (uint64_t)kind << EPF_SIGNATURE_KIND_SHIFT;
    return step;
}

void epf_call_note_whole(const epf_call *call) {
    call->group->calls->received = call->group->calls->steps;
}

bool epf_call_is_one_launch(const epf_call *call, bool aligned) {
    const epf_group *group = call->group;
    return call->one_launch && aligned && group->backend->ll_dispatch && group->comm.nodes == 1 &&
           !group->network;
}

epf_open_call *epf_call_open(epf_call *call, const epf_step *step) {
    epf_calls *calls = call->group->calls;
    epf_open_call *open = &calls->slots[step->call_slot];
    open->open = true;
    open->in_place = call->in_place;
    open->number = calls->steps;
    open->step = *step;
    if (on_cuda(call))
        calls->counter_cell ^= 1;
    return open;
}

epf_status epf_describe_sends(const epf_call *call, const epf_receipt *receipt) {
    bool wanted = receipt->send_counts || receipt->send_offsets || receipt->send_tokens ||
                  receipt->send_choices || receipt->token_ranks || receipt->token_rows ||
                  receipt->node_counts || receipt->token_nodes || receipt->lost_choices;
    return wanted ? call->group->backend->describe_sends(&call->step, receipt, call->stream)
                  : EPF_OK;
}

void epf_call_close(epf_call *call, epf_open_call *open) {
    epf_calls *calls = call->group->calls;
    epf_step *step = &open->step;
    // Peers need telling only if the previous step was still open at the send, and no longer is.
    step->finished_lag = step->finished_lag == 2 && oldest_open(calls) == open;
    step->counter_cell = calls->counter_cell;
    calls->counter_cell = 0;
    calls->received = open->number > calls->received ? open->number : calls->received;
    open->open = false;
    call->step.route = step->route;
    call->step.blocks = step->blocks;
}

epf_status epf_call_receive(epf_call *call, epf_open_call *open) {
    const epf_exchange_backend *backend = call->group->backend;
    const epf_step *step = &open->step;
    epf_call_close(call, open);
    if (step->kind == EPF_STEP_LL_COMBINE)
        return backend->ll_combine_receive(step, &open->sum, call->stream);
    EPF_TRY(backend->ll_dispatch_receive(step, &open->receipt, open->statistics_count,
                                         &open->payload, call->stream));
    return epf_describe_sends(call, &open->receipt);
}

static epf_status receive(epf_call *call, const epf_handle *theirs) {
    epf_handle handle;
    EPF_TRY(epf_read_struct(&handle, sizeof handle, theirs, "handle"));
    for (int call_slot = 0; call_slot < EPF_OPEN_CALLS; call_slot++) {
        epf_open_call *open = &call->group->calls->slots[call_slot];
        if (open->open && open->step.route.header == handle.memory)
            return epf_call_receive(call, open);
    }
    return EPF_FAIL(EPF_ERROR_ARGUMENT, "the handle has no open send; epf_receive follows a "
                                        "successful epf_dispatch_send or epf_combine_send");
}

epf_status epf_receive(epf_group *group, const epf_handle *handle, epf_stream stream) {
    epf_call call;
    EPF_TRY(epf_call_enter(&call, group, handle, stream));
    return epf_call_leave(&call, receive(&call, handle));
}
