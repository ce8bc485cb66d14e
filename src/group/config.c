// From a caller's config to the communicator and segment layout that it describes.
#include "comm/loader.h"
#include "core/dtype.h"
#include "core/fp8.h"
#include "group/parts.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define MOST_STATISTICS (1 << 20)
// More than any machine has, and little enough that sums of sizes cannot overflow.
#define MOST_BYTES (INT64_C(1) << 48)

static epf_status require_bytes(const char *name, size_t bytes) {
    EPF_REQUIRE(bytes <= MOST_BYTES, "%s is %zu; it must be at most %" PRId64, name, bytes,
                MOST_BYTES);
    return EPF_OK;
}

epf_status epf_read_hidden(int64_t hidden, epf_dtype dtype) {
    int64_t most = EPF_MAX_ROW_BYTES / epf_max(epf_dtype_bytes(dtype), 1);
    return epf_require_range("hidden", hidden, 1, most);
}

static epf_status check_fields(const epf_group_config *config, int32_t ranks) {
    int64_t timeout_ns = 0;
    // A preview of a CUDA group is of use on a machine that could not create it.
    if (config->backend != EPF_BACKEND_CUDA)
        EPF_TRY(epf_require_backend(config->backend));
    EPF_TRY(epf_require_range("experts", config->experts, 1, EPF_MAX_EXPERTS));
    EPF_TRY(epf_require_range("identity_experts", config->identity_experts, 0, EPF_MAX_EXPERTS));
    EPF_TRY(epf_require_range("max_topk", config->max_topk, 1, EPF_MAX_TOPK));
    EPF_REQUIRE(epf_dtype_is_float(config->dtype) || config->dtype == EPF_BYTE,
                "dtype is %s; it must be float32, float16, bfloat16 or byte",
                epf_dtype_name(config->dtype));
    EPF_TRY(epf_read_hidden(config->hidden, config->dtype));
    // The choices that a rank can receive, in both windows, are counted in 32 bits.
    EPF_TRY(epf_require_range("max_tokens", config->max_tokens, 0,
                              INT32_MAX / (2 * ranks * config->max_topk)));
    EPF_TRY(require_bytes("window_bytes", config->window_bytes));
    EPF_TRY(require_bytes("arena_bytes", config->arena_bytes));
    EPF_REQUIRE(config->sms >= 0, "sms is %d; it must not be negative", config->sms);
    EPF_TRY(epf_require_range("max_statistics", config->max_statistics, 0, MOST_STATISTICS));
    EPF_TRY(epf_require_transport(config->transport, config->backend));
    return epf_read_timeout("timeout_seconds", config->timeout_seconds, &timeout_ns);
}

static uint32_t reciprocal(int32_t length) {
    return length ? (uint32_t)epf_div_up(INT64_C(1) << EPF_RECIPROCAL_SHIFT, length) : 0;
}

static void place_experts(epf_comm *comm) {
    int32_t most = (int32_t)epf_div_up(comm->experts, comm->ranks);
    comm->max_local_experts = most;
    comm->wide_ranks = comm->experts - (most - 1) * comm->ranks;
    comm->wide_end = comm->wide_ranks * most;
    comm->reciprocals[0] = reciprocal(most);
    comm->reciprocals[1] = reciprocal(most - 1);
    comm->first_expert = epf_first_expert(comm, comm->rank);
    comm->local_experts = epf_first_expert(comm, comm->rank + 1) - comm->first_expert;
}

// A narrow row grows when it is quantised, since its scales begin on a vector.
static int64_t row_room(const epf_group_config *config) {
    int64_t plain = config->hidden * epf_dtype_bytes(config->dtype);
    int64_t quantized = epf_round_up(config->hidden, EPF_VECTOR_BYTES) +
                        epf_div_up(config->hidden, EPF_FP8_BLOCK) * (int64_t)sizeof(float);
    return epf_round_up(epf_max(plain, quantized), EPF_ROW_ALIGNMENT);
}

int64_t epf_take(int64_t *used, int64_t count, int64_t element_bytes) {
    int64_t start = *used;
    *used += epf_round_up(count * element_bytes, EPF_ARENA_ALIGNMENT);
    return start;
}

static void take_pair(int64_t *used, int64_t slots, int64_t slot_bytes, int64_t starts[2]) {
    starts[0] = epf_take(used, slots, slot_bytes);
    starts[1] = starts[0] + slots / 2 * slot_bytes;
}

static void lay_out(epf_comm *comm, int64_t arena_bytes) {
    epf_segment_layout *at = &comm->offsets;
    int64_t ranks = comm->ranks, used = 0;
    int64_t dispatch_slots = INT64_C(2) * epf_dispatch_slots(comm);
    int64_t combine_slots = INT64_C(2) * epf_combine_slots(comm);
    epf_take(&used, 1, sizeof(epf_state));
    at->progress = epf_take(&used, ranks, sizeof(epf_progress));
    at->summaries = epf_take(&used, EPF_RING * ranks, sizeof(epf_summary));
    at->round_flags = epf_take(&used, EPF_MAX_CHANNELS * ranks, sizeof(uint64_t));
    at->dispatch_flags = epf_take(&used, dispatch_slots, sizeof(uint64_t));
    at->combine_flags = epf_take(&used, combine_slots, sizeof(uint64_t));
    at->flags_end = used;
    at->counts = epf_take(&used, EPF_RING * ranks * comm->max_local_experts, sizeof(int32_t));
    at->statistics = epf_take(&used, EPF_RING * ranks * comm->max_statistics, sizeof(int32_t));
    at->replies = epf_take(&used, comm->experts + ranks, sizeof(int32_t));
    at->histogram = epf_take(&used, comm->experts + ranks, sizeof(int32_t));
    at->peer_health = epf_take(&used, ranks, sizeof(epf_peer_health));
    at->zero_row = epf_take(&used, 1, comm->row_bytes);
    at->nodes = epf_take(&used, ranks, sizeof(int32_t));
    at->peers = epf_take(&used, ranks, sizeof(char *));
    take_pair(&used, dispatch_slots, epf_meta_bytes(comm->max_topk), at->metadata);
    take_pair(&used, dispatch_slots, comm->row_bytes, at->dispatch_rows);
    take_pair(&used, combine_slots, comm->row_bytes, at->combine_rows);
    at->window = epf_take(&used, comm->window_bytes, 1);
    at->arena = epf_take(&used, arena_bytes, 1);
    at->end = used;
}

void epf_widen_window(epf_comm *comm, int64_t least_bytes) {
    comm->window_bytes = epf_max(comm->window_bytes, least_bytes);
    lay_out(comm, comm->offsets.end - comm->offsets.arena);
}

epf_status epf_read_config(const epf_group_config *theirs, int32_t rank, int32_t ranks,
                           epf_group_config *config, epf_comm *comm) {
    EPF_TRY(epf_read_struct(config, sizeof *config, theirs, "config"));
    EPF_TRY(check_fields(config, ranks));
    *comm = (epf_comm){
        .rank = rank,
        .ranks = ranks,
        .nodes = 1,
        .experts = config->experts,
        .identity_experts = config->identity_experts,
        .max_tokens = (int32_t)config->max_tokens,
        .max_topk = config->max_topk,
        .max_statistics = config->max_statistics,
        .rows_per_token =
            config->invariant ? config->max_topk : (int32_t)epf_min(ranks, config->max_topk),
        .row_bytes = row_room(config),
        .window_bytes = (int64_t)config->window_bytes,
    };
    int64_t least_window = EPF_ROUND_BUFFERS * epf_least_buffer_bytes(comm);
    EPF_REQUIRE(comm->window_bytes == 0 || comm->window_bytes >= least_window,
                "window_bytes is %zu; with these rows, ranks and max_topk it must be 0 or at least "
                "%" PRId64,
                config->window_bytes, least_window);
    place_experts(comm);
    lay_out(comm, (int64_t)config->arena_bytes);
    return EPF_OK;
}

static epf_status differ(const char *field, const char *value, int rank, const char *first_value) {
    return EPF_FAIL(EPF_ERROR_MISMATCH, "configs disagree: %s is %s on rank %d, but %s on rank 0",
                    field, value, rank, first_value);
}

static epf_status require_same(const char *field, int64_t value, int rank, int64_t first_value) {
    if (value == first_value)
        return EPF_OK;
    char texts[2][24];
    snprintf(texts[0], sizeof texts[0], "%" PRId64, value);
    snprintf(texts[1], sizeof texts[1], "%" PRId64, first_value);
    return differ(field, texts[0], rank, texts[1]);
}

static const char *backend_name(epf_backend backend) {
    return backend == EPF_BACKEND_CUDA ? "cuda" : "cpu";
}

epf_status epf_require_same_config(const epf_group_config *first, const epf_group_config *other,
                                   int other_rank) {
#define REQUIRE_SAME(field)                                                                        \
    EPF_TRY(require_same(#field, (int64_t)other->field, other_rank, (int64_t)first->field))
    if (other->backend != first->backend)
        return differ("backend", backend_name(other->backend), other_rank,
                      backend_name(first->backend));
    if (other->dtype != first->dtype)
        return differ("dtype", epf_dtype_name(other->dtype), other_rank,
                      epf_dtype_name(first->dtype));
    if (other->transport != first->transport)
        return differ("transport", epf_transport_name(other->transport), other_rank,
                      epf_transport_name(first->transport));
    REQUIRE_SAME(experts);
    REQUIRE_SAME(identity_experts);
    REQUIRE_SAME(max_topk);
    REQUIRE_SAME(hidden);
    REQUIRE_SAME(max_tokens);
    REQUIRE_SAME(window_bytes);
    REQUIRE_SAME(arena_bytes);
    REQUIRE_SAME(sms);
    REQUIRE_SAME(max_statistics);
    // As bytes, since one that came from a peer need not be a valid bool.
    return require_same("invariant", *(const unsigned char *)&other->invariant, other_rank,
                        *(const unsigned char *)&first->invariant);
}

static epf_status write_info(const epf_group *group, epf_group_info *info) {
    const epf_comm *comm = &group->comm;
    epf_group_info ours;
    memset(&ours, 0, sizeof ours); // its padding goes to the caller too
    ours.size = sizeof ours;
    ours.rank = comm->rank;
    ours.ranks = comm->ranks;
    ours.node = group->node;
    ours.nodes = comm->nodes;
    ours.first_expert = comm->first_expert;
    ours.local_experts = comm->local_experts;
    ours.total_window_bytes = (size_t)comm->offsets.arena;
    ours.arena_bytes = (size_t)(comm->offsets.end - comm->offsets.arena);
    ours.transport = group->network ? group->network_transport : EPF_TRANSPORT_PEER_MEMORY;
    ours.network_bytes = (size_t)group->network_bytes;
    return epf_write_struct(info, &ours, sizeof ours, "info");
}

epf_status epf_group_preview(const epf_group_config *config, int32_t rank, int32_t ranks,
                             epf_group_info *info) {
    epf_group group = {0};
    EPF_TRY(epf_require_rank(rank, ranks));
    EPF_TRY(epf_read_config(config, rank, ranks, &group.config, &group.comm));
    return write_info(&group, info);
}

epf_status epf_group_get_info(const epf_group *group, epf_group_info *info) {
    EPF_REQUIRE(group, "group is NULL");
    return write_info(group, info);
}
