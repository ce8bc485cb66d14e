// From a caller's handle to the route that lies in its memory.
#include "exchange/api.h"

#include <inttypes.h>

// Kernels step past the last row or choice by less than the margin, in 32 bits.
#define MOST_ITEMS (INT32_MAX - (1 << 16))

static epf_status check_regime(const epf_comm *comm, const epf_handle *handle) {
    EPF_REQUIRE(handle->regime == EPF_LOW_LATENCY || handle->regime == EPF_HIGH_THROUGHPUT,
                "handle.regime is %d; it must be EPF_LOW_LATENCY or EPF_HIGH_THROUGHPUT",
                (int)handle->regime);
    EPF_REQUIRE(!(handle->flags & ~(uint64_t)(EPF_HANDLE_IN_PLACE | EPF_HANDLE_ONE_LAUNCH)),
                "handle.flags is %#" PRIx64 ", which has bits that are no epf_handle_flags",
                handle->flags);
    if (handle->regime == EPF_HIGH_THROUGHPUT) {
        EPF_REQUIRE(!handle->flags, "the handle is for high throughput, but %s needs low latency",
                    handle->flags & EPF_HANDLE_IN_PLACE ? "in place" : "one launch");
        EPF_REQUIRE(comm->window_bytes > 0, "the handle is for high throughput, but the group was "
                                            "created with window_bytes 0");
        return EPF_OK;
    }
    EPF_REQUIRE(comm->max_tokens > 0,
                "the handle is for low latency, but the group was created with max_tokens 0");
    EPF_REQUIRE(handle->tokens <= comm->max_tokens,
                "handle.tokens is %" PRId64 "; in low latency it must be at most the group's "
                "max_tokens, %d",
                handle->tokens, comm->max_tokens);
    return EPF_OK;
}

static epf_status read_shape(const epf_group *group, const epf_handle *theirs, epf_handle *handle,
                             epf_route *route) {
    const epf_comm *comm = &group->comm;
    EPF_TRY(epf_read_struct(handle, sizeof *handle, theirs, "handle"));
    EPF_TRY(check_regime(comm, handle));
    EPF_REQUIRE((unsigned)handle->layout <= EPF_LAYOUT_BY_TOKEN,
                "handle.layout is %d, which is no epf_layout", (int)handle->layout);
    EPF_REQUIRE(handle->topk >= 1 && handle->topk <= comm->max_topk,
                "handle.topk is %d; it must be from 1 to the group's max_topk, %d", handle->topk,
                comm->max_topk);
    EPF_REQUIRE(handle->tokens >= 0 && handle->tokens <= MOST_ITEMS / handle->topk,
                "handle.tokens is %" PRId64 "; it must be from 0 to %d, so that choices can be "
                "counted in 32 bits",
                handle->tokens, MOST_ITEMS / handle->topk);
    EPF_REQUIRE(handle->alignment >= 0 && handle->alignment <= 1 << 16,
                "handle.alignment is %d; it must be from 0 to 65536", handle->alignment);
    EPF_REQUIRE(handle->sms >= 0, "handle.sms is %d; it must not be negative", handle->sms);
    int parts = handle->layout == EPF_LAYOUT_PADDED ? comm->local_experts : 1;
    int64_t most = MOST_ITEMS / epf_max(parts, 1);
    EPF_REQUIRE(handle->capacity >= 0 && handle->capacity <= most,
                "handle.capacity is %" PRId64 "; it must be from 0 to %" PRId64
                ", so that rows can be counted in 32 bits",
                handle->capacity, most);

    *route = (epf_route){
        .layout = handle->layout,
        .tokens = (int32_t)handle->tokens,
        .topk = handle->topk,
        .alignment = handle->alignment ? handle->alignment : 1,
        .capacity = (int32_t)handle->capacity,
        .rows = (int32_t)handle->capacity * parts,
    };
    route->max_received = route->rows;
    if (handle->regime == EPF_LOW_LATENCY)
        route->max_received = (int32_t)epf_min(route->rows, epf_dispatch_slots(comm));

    const int32_t params[] = {comm->rank,  handle->regime,   route->layout,  route->tokens,
                              route->topk, route->alignment, route->capacity};
    route->shape = group->id;
    for (size_t at = 0; at < EPF_COUNT_OF(params); at++)
        route->shape = epf_hash(route->shape, (uint64_t)params[at]);
    route->shape |= 1;
    return EPF_OK;
}

typedef struct cursor {
    char *memory; // NULL while only measuring
    int64_t used;
} cursor;

static void *take(cursor *at, int64_t count, size_t element_bytes) {
    char *start = at->memory ? at->memory + at->used : NULL;
    at->used += epf_round_up(count * (int64_t)element_bytes, EPF_VECTOR_BYTES);
    return start;
}

// Gives the bytes that the route takes.
static int64_t lay_out(const epf_comm *comm, void *memory, epf_route *route) {
    int64_t choices = (int64_t)route->tokens * route->topk;
    int64_t recv_choices = (int64_t)route->max_received * route->topk;
    cursor at = {.memory = memory};
    route->header = take(&at, 1, sizeof(epf_route_header));
    route->choices = take(&at, choices, sizeof(epf_choice));
    route->source_starts = take(&at, comm->ranks + 1, sizeof(int32_t));
    route->expert_counts = take(&at, comm->local_experts, sizeof(int32_t));
    route->expert_starts = take(&at, comm->local_experts + 1, sizeof(int32_t));
    route->send_counts = take(&at, comm->ranks, sizeof(int32_t));
    route->remote_rows = take(&at, comm->experts + comm->ranks, sizeof(int32_t));
    route->remote_tokens = memory ? route->remote_rows + comm->experts : NULL;
    route->recv_tokens = take(&at, route->max_received, sizeof(epf_recv_token));
    route->recv_choices = take(&at, recv_choices, sizeof(epf_recv_choice));
    route->values = take(&at, recv_choices, sizeof(float));
    route->home_values = take(&at, choices, sizeof(float));
    route->listed_ids = take(&at, choices, sizeof(int32_t));
    route->listed_weights = take(&at, choices, sizeof(float));
    return at.used;
}

static int32_t block_budget(const epf_group *group, const epf_handle *handle) {
    const epf_comm *comm = &group->comm;
    int64_t limit = epf_min(group->config.sms ? group->config.sms : INT32_MAX, group->device_sms);
    int64_t wanted = handle->sms ? handle->sms : group->config.sms;
    if (handle->regime == EPF_LOW_LATENCY)
        return (int32_t)(wanted ? epf_min(wanted, limit) : limit);
    // A small window has room for the buffers of only so many channels.
    int64_t room = comm->window_bytes / (EPF_ROUND_BUFFERS * epf_least_buffer_bytes(comm));
    limit = epf_min(limit, epf_min(room, EPF_MAX_CHANNELS));
    return (int32_t)epf_min(wanted ? wanted : EPF_DEFAULT_HT_SMS, limit);
}

static epf_status read_into_call(epf_call *call, const epf_handle *theirs, epf_handle *handle) {
    EPF_TRY(read_shape(call->group, theirs, handle, &call->step.route));
    call->step.blocks = block_budget(call->group, handle);
    call->tag = handle->tag;
    call->in_place = handle->flags & EPF_HANDLE_IN_PLACE;
    call->one_launch = handle->flags & (EPF_HANDLE_IN_PLACE | EPF_HANDLE_ONE_LAUNCH);
    return EPF_OK;
}

epf_status epf_read_handle_shape(epf_call *call, const epf_handle *handle) {
    epf_handle ours;
    return read_into_call(call, handle, &ours);
}

epf_status epf_read_handle(epf_call *call, const epf_handle *handle) {
    epf_handle ours;
    EPF_TRY(read_into_call(call, handle, &ours));
    EPF_REQUIRE(ours.memory && (uintptr_t)ours.memory % EPF_VECTOR_BYTES == 0,
                "handle.memory is %p; it must be set, and aligned to 16 bytes", ours.memory);
    size_t needed = (size_t)lay_out(&call->step.comm, NULL, &call->step.route);
    EPF_REQUIRE(ours.memory_bytes >= needed,
                "handle.memory_bytes is %zu; this shape needs %zu, as epf_handle_bytes tells",
                ours.memory_bytes, needed);
    lay_out(&call->step.comm, ours.memory, &call->step.route);
    return EPF_OK;
}

epf_status epf_handle_bytes(const epf_group *group, const epf_handle *handle, size_t *bytes) {
    epf_handle ours;
    epf_route route;
    EPF_REQUIRE(group, "group is NULL");
    EPF_REQUIRE(bytes, "bytes is NULL");
    EPF_TRY(read_shape(group, handle, &ours, &route));
    *bytes = (size_t)lay_out(&group->comm, NULL, &route);
    return EPF_OK;
}

static int64_t ample_capacity(const epf_comm *comm, const epf_route *route) {
    int64_t tokens = epf_max(route->tokens, comm->max_tokens) * comm->ranks;
    if (route->layout != EPF_LAYOUT_PACKED)
        return tokens;
    return tokens * epf_min(route->topk, comm->local_experts) +
           (int64_t)(route->alignment - 1) * comm->local_experts;
}

epf_status epf_handle_init(const epf_group *group, epf_handle *handle) {
    epf_handle filled, checked;
    epf_route route;
    size_t bytes = 0;
    EPF_REQUIRE(group, "group is NULL");
    EPF_TRY(epf_read_struct(&filled, sizeof filled, handle, "handle"));
    if (filled.regime == EPF_LOW_LATENCY && group->comm.max_tokens == 0)
        filled.regime = EPF_HIGH_THROUGHPUT;
    if (filled.topk == 0)
        filled.topk = group->comm.max_topk;
    EPF_TRY(read_shape(group, &filled, &checked, &route));
    if (filled.capacity == 0)
        filled.capacity = ample_capacity(&group->comm, &route);
    EPF_TRY(epf_handle_bytes(group, &filled, &bytes));
    if (filled.memory_bytes == 0)
        filled.memory_bytes = bytes;
    return epf_write_struct(handle, &filled, sizeof filled, "handle");
}
