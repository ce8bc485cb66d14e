// Checks a conversion, fills in its defaults and picks the back end.
#include "convert/conversion.h"
#include "core/arrays.h"
#include "core/overlap.h"
#include "device/device.h"

#define MOST_TOKENS (INT64_C(1) << 48)

static epf_status read_shape(epf_conversion *call) {
    EPF_TRY(epf_require_range("tokens", call->tokens, 0, MOST_TOKENS));
    EPF_TRY(epf_require_range("topk", call->topk, 1, EPF_MAX_TOPK));
    EPF_TRY(epf_require_range("experts", call->experts, 1, INT64_C(2) * EPF_MAX_EXPERTS));
    EPF_REQUIRE(call->first_expert >= 0 && call->first_expert <= call->experts,
                "first_expert is %d; it must be from 0 to experts, which is %d", call->first_expert,
                call->experts);
    int32_t rest = call->experts - call->first_expert;
    EPF_REQUIRE(call->columns >= 0 && call->columns <= rest,
                "columns is %d; it must be from 0 to %d, the experts from first_expert on",
                call->columns, rest);
    if (call->columns == 0)
        call->columns = rest;
    if (call->local_ids) {
        call->first_expert = 0;
        call->experts = call->columns;
    }
    return EPF_OK;
}

static epf_status read_array(const epf_conversion *call, const char *name, const void *data,
                             bool needed, int columns, int element_bytes, int64_t *stride) {
    if (!data && !needed)
        return EPF_OK;
    return epf_read_matrix(name, data, call->tokens, columns, element_bytes, stride);
}

static epf_status read_arrays(epf_direction direction, epf_conversion *call) {
    bool gathers = direction == EPF_GATHER_FROM_DENSE;
    if (gathers)
        call->map = call->bitmap = NULL;
    if (call->ids_dtype == EPF_DTYPE_NONE)
        call->ids_dtype = EPF_INT32;
    EPF_REQUIRE(epf_dtype_is_id(call->ids_dtype), "ids_dtype is %s; it must be int32 or int64",
                epf_dtype_name(call->ids_dtype));
    EPF_REQUIRE((uintptr_t)call->dropped % sizeof *call->dropped == 0,
                "dropped is at %p; it must be aligned to 8 bytes", (void *)call->dropped);
    EPF_TRY(read_array(call, "ids", call->ids, true, call->topk, epf_dtype_bytes(call->ids_dtype),
                       &call->ids_stride));
    EPF_TRY(read_array(call, "weights", call->weights, gathers, call->topk, sizeof(float),
                       &call->weights_stride));
    EPF_TRY(read_array(call, "map", call->map, false, call->columns, 1, &call->map_stride));
    EPF_TRY(read_array(call, "bitmap", call->bitmap, false, epf_bitmap_bytes(call), 1,
                       &call->bitmap_stride));
    return read_array(call, "probabilities", call->probabilities, gathers, call->columns,
                      sizeof(float), &call->probabilities_stride);
}

static epf_status require_dense_form(epf_direction direction, const epf_conversion *call) {
    if (call->tokens == 0 || call->columns == 0)
        return EPF_OK;
    EPF_REQUIRE(direction != EPF_LISTS_TO_DENSE || call->map || call->bitmap || call->probabilities,
                "map, bitmap and probabilities are all NULL; set at least one");
    EPF_REQUIRE(direction != EPF_DENSE_TO_LISTS || !call->map != !call->bitmap,
                "map and bitmap are both %s; set one of them", call->map ? "set" : "NULL");
    return EPF_OK;
}

static epf_status require_apart(epf_direction direction, const epf_conversion *call) {
    bool spreads = direction == EPF_LISTS_TO_DENSE;
    unsigned dense = spreads ? EPF_OUTPUT : EPF_INPUT;
    unsigned ids = direction == EPF_DENSE_TO_LISTS ? EPF_OUTPUT : EPF_INPUT;
    // A gathered weight may replace its own id.
    unsigned gathered = direction == EPF_GATHER_FROM_DENSE ? EPF_ELEMENTWISE : 0;
    int64_t tokens = call->tokens;
    epf_regions regions;
    regions.count = 0;
    epf_add_matrix(&regions, "ids", ids | gathered, call->ids, tokens, call->topk,
                   epf_dtype_bytes(call->ids_dtype), call->ids_stride);
    epf_add_matrix(&regions, "weights", (spreads ? EPF_INPUT : EPF_OUTPUT) | gathered,
                   call->weights, tokens, call->topk, sizeof(float), call->weights_stride);
    epf_add_matrix(&regions, "map", dense, call->map, tokens, call->columns, 1, call->map_stride);
    epf_add_matrix(&regions, "bitmap", dense, call->bitmap, tokens, epf_bitmap_bytes(call), 1,
                   call->bitmap_stride);
    epf_add_matrix(&regions, "probabilities", dense, call->probabilities, tokens, call->columns,
                   sizeof(float), call->probabilities_stride);
    epf_add_vector(&regions, "dropped", EPF_OUTPUT, call->dropped, 1, sizeof *call->dropped);
    return epf_require_apart(&regions);
}

static epf_status convert(epf_direction direction, const epf_convert_args *args,
                          epf_stream stream) {
    epf_conversion call;
    EPF_TRY(epf_read_struct(&call, sizeof call, args, "args"));
    EPF_TRY(epf_require_backend(call.backend));
    EPF_TRY(read_shape(&call));
    EPF_TRY(read_arrays(direction, &call));
    EPF_TRY(require_dense_form(direction, &call));
    EPF_TRY(require_apart(direction, &call));
    if (call.tokens == 0)
        return EPF_OK;
    if (EPF_IS_GPU(call.backend))
        return epf_convert_cuda(direction, &call, stream);
    return epf_convert_cpu(direction, &call);
}

epf_status epf_lists_to_dense(const epf_convert_args *args, epf_stream stream) {
    return convert(EPF_LISTS_TO_DENSE, args, stream);
}

epf_status epf_dense_to_lists(const epf_convert_args *args, epf_stream stream) {
    return convert(EPF_DENSE_TO_LISTS, args, stream);
}

epf_status epf_gather_from_dense(const epf_convert_args *args, epf_stream stream) {
    return convert(EPF_GATHER_FROM_DENSE, args, stream);
}
