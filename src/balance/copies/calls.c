// Checks the copier's calls on the step's path, and hands their work to the back end.
#include "balance/copies/copier.h"
#include "balance/route/rules.h"
#include "exchange/api.h"

#include <string.h>

// Mixed into the tags, so that ranks which make different calls are not paired.
enum {
    ROUTE = 1,
    SEND,
    RETURN,
    RETURNED
};

// ---- The choice ----

typedef struct route_context {
    const epf_copier *copier;
    int32_t *copies;
} route_context;

static epf_status solve(void *context, const epf_rule_call *call, epf_stream stream) {
    const route_context *route = context;
    const epf_copier *copier = route->copier;
    const epf_comm *comm = &copier->group->comm;
    epf_copy_choice choice = {.rank = comm->rank,
                              .ranks = comm->ranks,
                              .slots = epf_copier_slots(copier),
                              .spare_slots = copier->config.spare_slots,
                              .cost = copier->config.copy_cost,
                              .counts = call->gathered,
                              .health = epf_peer_health_of(comm, 0),
                              .earlier = call->earlier,
                              .slot_rows = call->slot_rows,
                              .copies = route->copies,
                              .copy_rows = copier->state->copy_rows};
    return copier->backend->choose(&choice, stream);
}

static epf_status read_route(const epf_copier *copier, const epf_copier_route_args *theirs,
                             epf_copier_route_args *args) {
    EPF_TRY(epf_read_struct(args, sizeof *args, theirs, "epf_copier_route_args"));
    EPF_TRY(epf_require_range("topk", args->topk, 1, EPF_MAX_TOPK));
    EPF_TRY(epf_require_range("tokens", args->tokens, 0,
                              EPF_COPIER_MOST_ROWS / copier->group->comm.ranks / args->topk));
    EPF_REQUIRE(args->slots || args->tokens == 0, "slots is NULL, but tokens is %" PRId64,
                args->tokens);
    EPF_REQUIRE(args->copies, "copies is NULL; it must have room for all ranks' spare slots");
    return epf_check_alignment("copies", args->copies, EPF_INT32);
}

epf_status epf_copier_route(epf_copier *copier, const epf_copier_route_args *args,
                            epf_stream stream) {
    EPF_REQUIRE(copier, "copier is NULL");
    epf_copier_route_args ours = {0};
    epf_status refusal = read_route(copier, args, &ours);
    route_context context = {copier, ours.copies};
    epf_rule_solver solver = {
        .solve = solve,
        .context = &context,
        .copies = {copier->group->comm.ranks * copier->config.spare_slots, context.copies,
                   copier->state->spare_ids, copier->state->copy_rows},
        .tag = epf_hash(epf_hash(ours.tag, ROUTE), (uint64_t)copier->config.copy_cost)};
    epf_balancer_route_args route = {.size = sizeof route,
                                     .topk = ours.topk,
                                     .tokens = ours.tokens,
                                     .ids = ours.ids,
                                     .ids_stride = ours.ids_stride,
                                     .ids_dtype = ours.ids_dtype,
                                     .slots = ours.slots,
                                     .slots_stride = ours.slots_stride,
                                     .repeat = true,
                                     .group = copier->group,
                                     .rule = EPF_RULE_SPLIT,
                                     .regime = EPF_HIGH_THROUGHPUT};
    return epf_route_with_solver(copier->balancer, &route, &solver, refusal, stream);
}

// ---- Transfers ----

typedef struct transfer_call {
    epf_copier *copier;
    epf_call group_call;
    epf_copy_call work;
    uint64_t tag;
} transfer_call;

// Unless it fails, epf_call_leave must follow.
static epf_status enter(transfer_call *call, epf_copier *copier, epf_stream stream) {
    EPF_REQUIRE(copier, "copier is NULL");
    epf_group *group = copier->group;
    const epf_comm *comm = &group->comm;
    int32_t slots = epf_copier_slots(copier), spare_slots = copier->config.spare_slots;
    *call = (transfer_call){
        .copier = copier,
        .work = {.step = &call->group_call.step,
                 .sms = group->config.sms ? group->config.sms : group->device_sms,
                 .transfer = {.comm = *comm,
                              .state = copier->state,
                              .buffer = copier->buffer,
                              .slots = slots,
                              .spare_slots = spare_slots,
                              .first_slot = epf_run_start(slots, comm->ranks, comm->rank),
                              .own_slots = comm->local_experts - spare_slots}}};
    return epf_call_enter(&call->group_call, group, &copier->handle, stream);
}

static epf_status read_tensor(const epf_copier_transfer_args *args, int at, bool gradients,
                              epf_copy_tensor *tensor) {
    const void *theirs = (const char *)args->tensors + (size_t)at * args->tensors->size;
    size_t size = 0;
    memcpy(&size, theirs, sizeof size);
    EPF_REQUIRE(size == args->tensors->size, "size is %zu; it must be the first tensor's, %zu",
                size, args->tensors->size);
    epf_expert_tensor given;
    EPF_TRY(epf_read_struct(&given, sizeof given, theirs, "epf_expert_tensor"));
    size_t stride = given.slots_stride_bytes ? given.slots_stride_bytes : given.bytes;
    EPF_REQUIRE(given.bytes > 0, "bytes is 0; it must be positive");
    EPF_REQUIRE(given.slots, "slots is NULL");
    EPF_REQUIRE(stride >= given.bytes && stride <= (size_t)INT64_MAX / EPF_MAX_EXPERTS,
                "slots_stride_bytes is %zu; it must be at least an expert's %zu bytes, and fit in "
                "memory",
                stride, given.bytes);
    *tensor = (epf_copy_tensor){.slots = given.slots,
                                .gradients = gradients ? args->spares[at] : NULL,
                                .stride = (int64_t)stride,
                                .bytes = (int64_t)given.bytes,
                                .dtype = gradients ? given.dtype : EPF_DTYPE_NONE};
    uintptr_t places = (uintptr_t)given.slots | (uintptr_t)tensor->gradients | stride | given.bytes;
    tensor->aligned = places % EPF_VECTOR_BYTES == 0;
    if (!gradients)
        return EPF_OK;
    EPF_REQUIRE(tensor->gradients, "its entry of spares is NULL");
    EPF_REQUIRE(epf_dtype_is_float(given.dtype), "dtype is %s; a sum needs a float type",
                epf_dtype_name(given.dtype));
    EPF_REQUIRE((places & (uintptr_t)(epf_dtype_bytes(given.dtype) - 1)) == 0,
                "its addresses, bytes and stride must be multiples of a %s element",
                epf_dtype_name(given.dtype));
    return EPF_OK;
}

// Staging a gradient from elsewhere in the buffer would overwrite others before they are read.
static bool overlaps_buffer(const epf_copier *copier, const epf_copy_tensor *tensor) {
    uintptr_t first = (uintptr_t)tensor->gradients, buffer = (uintptr_t)copier->buffer;
    return first != buffer + (uintptr_t)tensor->offset &&
           first < buffer + (uintptr_t)copier->buffer_bytes &&
           first + (uintptr_t)(copier->config.spare_slots * tensor->bytes) > buffer;
}

static epf_status read_transfer(transfer_call *call, const epf_copier_transfer_args *theirs,
                                int kind, epf_copier_transfer_args *args) {
    const epf_copier *copier = call->copier;
    epf_copy_transfer *transfer = &call->work.transfer;
    EPF_TRY(epf_read_struct(args, sizeof *args, theirs, "epf_copier_transfer_args"));
    EPF_REQUIRE(args->copies, "copies is NULL");
    EPF_TRY(epf_check_alignment("copies", args->copies, EPF_INT32));
    EPF_TRY(epf_require_range("count", args->count, 1, EPF_COPIER_MAX_TENSORS));
    EPF_REQUIRE(args->tensors && args->spares, "%s is NULL", args->tensors ? "spares" : "tensors");
    transfer->copies = args->copies;
    transfer->count = (int32_t)args->count;
    call->tag = epf_hash(args->tag, (uint64_t)kind);
    int64_t offset = epf_copier_flag_bytes(transfer->spare_slots), bytes = 0;
    for (int at = 0; at < transfer->count; at++) {
        epf_copy_tensor *tensor = &transfer->tensors[at];
        epf_status status = read_tensor(args, at, kind == RETURN, tensor);
        if (status != EPF_OK)
            return EPF_FAIL(status, "tensor %d: %s", at, epf_last_error());
        bytes += tensor->bytes;
        EPF_REQUIRE((size_t)bytes <= copier->config.expert_bytes,
                    "the tensors up to %d have %" PRId64
                    " bytes for an expert; the copier's expert_bytes is %zu",
                    at, bytes, copier->config.expert_bytes);
        tensor->offset = offset;
        EPF_REQUIRE(kind != RETURN || !overlaps_buffer(copier, tensor),
                    "tensor %d: its entry of spares lies in the spare slots, but not where a send "
                    "of these tensors puts it",
                    at);
        offset += epf_round_up(transfer->spare_slots * tensor->bytes, EPF_COPIER_ALIGNMENT);
        call->tag = epf_hash(epf_hash(call->tag, (uint64_t)tensor->bytes), tensor->dtype);
    }
    return EPF_OK;
}

static epf_status make_step(const transfer_call *call, uint64_t tag) {
    const epf_copier *copier = call->copier;
    epf_handle handle = copier->handle;
    handle.tag = tag;
    epf_routing routing = {.size = sizeof routing,
                           .statistics = (const int32_t *)&copier->state->own,
                           .statistics_count = sizeof(epf_copy_announcement) / sizeof(int32_t)};
    epf_receipt receipt = {.size = sizeof receipt,
                           .statistics = (int32_t *)copier->state->gathered};
    return epf_prepare(copier->group, &handle, &routing, &receipt, call->group_call.stream);
}

// Uses up one step, whatever `status` is.
static epf_status agree_on_copies(transfer_call *call, epf_status status) {
    const epf_copier *copier = call->copier;
    epf_stream stream = call->group_call.stream;
    if (status == EPF_OK)
        status = copier->backend->announce(&call->work, stream);
    if (status != EPF_OK) {
        epf_call_refuse(&call->group_call, EPF_STEP_HT_PREPARE);
        return status;
    }
    EPF_TRY(make_step(call, call->tag));
    (void)epf_expose_bytes(&call->group_call, copier->buffer, copier->buffer_bytes);
    return copier->backend->check(&call->work, stream);
}

static epf_status join_send(epf_copier *copier, epf_stream stream) {
    bool joins = copier->is_sending && EPF_IS_GPU(copier->device.backend);
    copier->is_sending = false;
    return joins ? epf_gpu_wait_event(copier->join, stream) : EPF_OK;
}

static epf_status fork_send(transfer_call *call, epf_stream stream) {
    epf_copier *copier = call->copier;
    if (!EPF_IS_GPU(copier->device.backend))
        return copier->backend->put(&call->work, NULL);
    EPF_TRY(epf_gpu_record_event(copier->fork, stream));
    EPF_TRY(epf_gpu_wait_event(copier->fork, copier->device.stream));
    EPF_TRY(copier->backend->put(&call->work, copier->device.stream));
    return epf_gpu_record_event(copier->join, copier->device.stream);
}

epf_status epf_copier_send(epf_copier *copier, const epf_copier_transfer_args *args,
                           epf_stream stream) {
    transfer_call call;
    epf_copier_transfer_args ours;
    EPF_TRY(enter(&call, copier, stream));
    // A layer that failed may have left out its wait.
    epf_status status = join_send(copier, stream);
    if (status == EPF_OK)
        status = read_transfer(&call, args, SEND, &ours);
    for (int at = 0; status == EPF_OK && at < ours.count; at++)
        ours.spares[at] = copier->buffer + call.work.transfer.tensors[at].offset;
    status = agree_on_copies(&call, status);
    if (status == EPF_OK)
        status = fork_send(&call, stream);
    status = epf_call_leave(&call.group_call, status);
    copier->is_sending = status == EPF_OK;
    return status;
}

epf_status epf_copier_wait(epf_copier *copier, epf_stream stream) {
    transfer_call call;
    EPF_REQUIRE(copier, "copier is NULL");
    EPF_REQUIRE(copier->is_sending, "no send is open; a wait follows a successful epf_copier_send");
    EPF_TRY(enter(&call, copier, stream));
    epf_status status = join_send(copier, stream);
    if (status == EPF_OK)
        status = copier->backend->await(&call.work, stream);
    return epf_call_leave(&call.group_call, status);
}

static epf_status stage_gradients(transfer_call *call, const epf_copier_transfer_args *theirs) {
    epf_copier_transfer_args args;
    EPF_REQUIRE(!call->copier->is_sending,
                "a send is still open, and gradients pass through its spare slots; call "
                "epf_copier_wait first");
    EPF_TRY(read_transfer(call, theirs, RETURN, &args));
    return call->copier->backend->stage(&call->work, call->group_call.stream);
}

epf_status epf_copier_return_gradients(epf_copier *copier, const epf_copier_transfer_args *args,
                                       epf_stream stream) {
    transfer_call call;
    EPF_TRY(enter(&call, copier, stream));
    epf_status status = agree_on_copies(&call, stage_gradients(&call, args));
    if (status == EPF_OK)
        status = copier->backend->add(&call.work, stream);
    // The second step keeps every buffer as it is until all ranks have read theirs.
    if (status == EPF_OK)
        status = make_step(&call, epf_hash(call.tag, RETURNED));
    else
        epf_call_refuse(&call.group_call, EPF_STEP_HT_PREPARE);
    return epf_call_leave(&call.group_call, status);
}
