// Checks a count of destinations, fills in its defaults and picks the back end.
#include "convert/counting.h"
#include "core/arrays.h"
#include "core/overlap.h"
#include "device/device.h"

// So that no count overflows.
#define MOST_TOKENS (INT32_MAX / EPF_MAX_TOPK)

static epf_status read_shape(epf_counting *call) {
    EPF_TRY(epf_require_range("tokens", call->tokens, 0, MOST_TOKENS));
    EPF_TRY(epf_require_range("topk", call->topk, 1, EPF_MAX_TOPK));
    EPF_TRY(epf_require_range("experts", call->experts, 1, EPF_MAX_EXPERTS));
    EPF_TRY(epf_require_range("ranks", call->ranks, 1, EPF_MAX_RANKS));
    EPF_REQUIRE(call->node_ranks >= 0 && call->node_ranks <= call->ranks,
                "node_ranks is %d; it must be from 0 to ranks, which is %d", call->node_ranks,
                call->ranks);
    if (call->node_ranks == 0)
        call->node_ranks = call->ranks;
    return EPF_OK;
}

static epf_status read_arrays(epf_counting *call) {
    EPF_TRY(epf_check_ids("ids", call->ids, &call->ids_dtype));
    EPF_TRY(epf_check_rows("ids", call->ids, call->tokens, call->topk, &call->ids_stride));
    EPF_TRY(epf_check_alignment("expert_counts", call->expert_counts, EPF_INT32));
    EPF_TRY(epf_check_alignment("rank_counts", call->rank_counts, EPF_INT32));
    EPF_TRY(epf_check_alignment("node_counts", call->node_counts, EPF_INT32));
    if (!call->rank_map)
        return EPF_OK;
    return epf_check_rows("rank_map", call->rank_map, call->tokens, call->ranks,
                          &call->rank_map_stride);
}

static epf_status require_apart(const epf_counting *call) {
    const int64_t bytes = sizeof(int32_t);
    epf_regions regions;
    regions.count = 0;
    epf_add_matrix(&regions, "ids", EPF_INPUT, call->ids, call->tokens, call->topk,
                   epf_dtype_bytes(call->ids_dtype), call->ids_stride);
    epf_add_vector(&regions, "expert_counts", EPF_OUTPUT, call->expert_counts, call->experts,
                   bytes);
    epf_add_vector(&regions, "rank_counts", EPF_OUTPUT, call->rank_counts, call->ranks, bytes);
    epf_add_vector(&regions, "node_counts", EPF_OUTPUT, call->node_counts,
                   epf_div_up(call->ranks, call->node_ranks), bytes);
    epf_add_matrix(&regions, "rank_map", EPF_OUTPUT, call->rank_map, call->tokens, call->ranks, 1,
                   call->rank_map_stride);
    return epf_require_apart(&regions);
}

epf_status epf_count_destinations(const epf_count_args *args, epf_stream stream) {
    epf_counting call;
    EPF_TRY(epf_read_struct(&call, sizeof call, args, "args"));
    EPF_TRY(epf_require_backend(call.backend));
    EPF_TRY(read_shape(&call));
    EPF_TRY(read_arrays(&call));
    EPF_TRY(require_apart(&call));
    if (EPF_IS_GPU(call.backend))
        return epf_count_cuda(&call, stream);
    epf_count_cpu(&call);
    return EPF_OK;
}
