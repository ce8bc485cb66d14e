// Checks of the arguments that several calls share.
#include "core/dtype.h"
#include "exchange/api.h"

#include <inttypes.h>

epf_status epf_read_rows(const char *name, const void *data, int64_t rows, int64_t columns,
                         int element_bytes, int64_t stride, epf_rows *result) {
    EPF_TRY(epf_read_matrix(name, data, rows, columns, element_bytes, &stride));
    *result = (epf_rows){(char *)data, stride * element_bytes};
    return EPF_OK;
}

epf_status epf_require_room(const epf_call *call, int64_t hidden, epf_dtype dtype,
                            int64_t wire_bytes) {
    const epf_group_config *config = &call->group->config;
    EPF_REQUIRE(wire_bytes <= call->step.comm.row_bytes,
                "a row with hidden %" PRId64 " of %s takes %" PRId64 " bytes, but the group was "
                "created for hidden %" PRId64 " of %s, which gives room for %" PRId64,
                hidden, epf_dtype_name(dtype), wire_bytes, config->hidden,
                epf_dtype_name(config->dtype), call->step.comm.row_bytes);
    return EPF_OK;
}

static epf_status read_ids_dtype(const char *name, epf_dtype *dtype) {
    if (*dtype == EPF_DTYPE_NONE)
        *dtype = EPF_INT32;
    EPF_REQUIRE(epf_dtype_is_id(*dtype), "%s is %s; it must be int32 or int64", name,
                epf_dtype_name(*dtype));
    return EPF_OK;
}

static epf_status read_choices(const epf_call *call, epf_routing *routing) {
    const epf_comm *comm = &call->step.comm;
    int64_t tokens = call->step.route.tokens;
    bool dense = routing->map || routing->probabilities;
    EPF_REQUIRE(!dense || !(routing->ids || routing->weights),
                "the routing has both ids or weights and a map or probabilities; give one form");
    int64_t columns = dense ? comm->experts + comm->identity_experts : call->step.route.topk;
    if (dense)
        EPF_TRY(
            epf_read_matrix("routing.map", routing->map, tokens, columns, 1, &routing->map_stride));
    else
        EPF_TRY(epf_read_matrix("routing.ids", routing->ids, tokens, columns,
                                epf_dtype_bytes(routing->ids_dtype), &routing->ids_stride));
    if (routing->probabilities)
        EPF_TRY(epf_read_matrix("routing.probabilities", routing->probabilities, tokens, columns,
                                sizeof(float), &routing->probabilities_stride));
    if (routing->weights)
        EPF_TRY(epf_read_matrix("routing.weights", routing->weights, tokens, columns, sizeof(float),
                                &routing->weights_stride));
    return EPF_OK;
}

epf_status epf_read_routing(const epf_call *call, const epf_routing *theirs, epf_routing *routing) {
    EPF_TRY(epf_read_struct(routing, sizeof *routing, theirs, "routing"));
    EPF_TRY(read_ids_dtype("routing.ids_dtype", &routing->ids_dtype));
    EPF_TRY(read_choices(call, routing));
    int32_t count = routing->statistics_count;
    EPF_REQUIRE(count >= 0 && count <= call->step.comm.max_statistics,
                "routing.statistics_count is %d; it must be from 0 to the group's max_statistics, "
                "%d",
                count, call->step.comm.max_statistics);
    int64_t stride = 0;
    return epf_read_matrix("routing.statistics", routing->statistics, 1, count, sizeof(int32_t),
                           &stride);
}

epf_status epf_read_receipt(const epf_call *call, const epf_receipt *theirs, epf_receipt *receipt) {
    *receipt = (epf_receipt){.size = sizeof *receipt};
    if (theirs)
        EPF_TRY(epf_read_struct(receipt, sizeof *receipt, theirs, "receipt"));
    EPF_TRY(read_ids_dtype("receipt.row_ids_dtype", &receipt->row_ids_dtype));
    EPF_REQUIRE(!receipt->row_ids || call->step.route.layout == EPF_LAYOUT_BY_TOKEN,
                "receipt.row_ids is set, but only the by-token layout has them");
    EPF_REQUIRE(!receipt->token_rows || !call->low_latency,
                "receipt.token_rows is set, but in low latency a sender does not learn them");
    EPF_REQUIRE((uintptr_t)receipt->row_ids % (size_t)epf_dtype_bytes(receipt->row_ids_dtype) == 0,
                "receipt.row_ids is at %p; it must be aligned to its elements", receipt->row_ids);
    return EPF_OK;
}

int64_t epf_expose_bytes(const epf_call *call, const char *data, int64_t bytes) {
    const epf_comm *comm = &call->step.comm;
    uintptr_t offset = (uintptr_t)data - (uintptr_t)comm->segment;
    bool inside = offset >= (uintptr_t)comm->offsets.arena &&
                  offset <= (uintptr_t)comm->offsets.end &&
                  bytes <= comm->offsets.end - (int64_t)offset;
    if (inside)
        epf_arena_note_exposed(call->group, (int64_t)offset - comm->offsets.arena, bytes);
    return inside ? (int64_t)offset : 0;
}

epf_zero_copy epf_expose_rows(const epf_call *call, epf_rows rows, int64_t row_bytes) {
    const epf_comm *comm = &call->step.comm;
    int64_t count = call->step.route.rows;
    // A rank with no rows needs no window either, and must not slow the others down to its pace.
    if (count == 0)
        return (epf_zero_copy){.rows = comm->offsets.arena};
    // Peers use vector accesses whenever the length of a row allows them.
    if (call->low_latency || (row_bytes % EPF_VECTOR_BYTES == 0 && !epf_rows_aligned(rows)))
        return (epf_zero_copy){0};
    return (epf_zero_copy){
        .rows = epf_expose_bytes(call, rows.data, (count - 1) * rows.stride + row_bytes),
        .row_stride = rows.stride,
    };
}
