// A layer call's sizes, and where each part of its workspace begins.
#include "layer/plan.h"

// Matrix products want each column of scales to begin on 16 bytes.
#define SCALE_COLUMN_ALIGNMENT 4

epf_regime epf_layer_regime(const epf_group *group, const epf_layer_args *args) {
    bool asked = args && args->size >= offsetof(epf_layer_args, reduction) &&
                 args->regime == EPF_HIGH_THROUGHPUT;
    return asked || group->comm.max_tokens == 0 ? EPF_HIGH_THROUGHPUT : EPF_LOW_LATENCY;
}

static epf_status read_stack(const epf_group *group, const epf_experts *experts, int32_t count,
                             epf_ffn *ffn) {
    epf_backend backend;
    EPF_TRY(epf_read_experts(experts, &backend, ffn));
    EPF_REQUIRE(backend == group->config.backend,
                "experts.backend is %d; it must be the group's, which is %d", (int)backend,
                (int)group->config.backend);
    EPF_REQUIRE(ffn->experts == count, "experts.count is %d; on rank %d it must be %d",
                ffn->experts, group->comm.rank, count);
    return EPF_OK;
}

static epf_status read_stacks(const epf_group *group, epf_layer_shape *shape) {
    epf_ffn ffn;
    EPF_TRY(read_stack(group, shape->args.experts, group->comm.local_experts, &ffn));
    shape->dtype = ffn.dtype;
    shape->hidden = ffn.hidden;
    shape->quantizes = ffn.format == EPF_WEIGHTS_FP8_BLOCK;
    if (!shape->args.shared_expert)
        return EPF_OK;
    EPF_TRY(epf_blame_shared_expert(read_stack(group, shape->args.shared_expert, 1, &ffn)));
    EPF_REQUIRE(ffn.dtype == shape->dtype && ffn.hidden == shape->hidden,
                "shared_expert has hidden %d of %s; it must have the experts' %d of %s", ffn.hidden,
                epf_dtype_name(ffn.dtype), shape->hidden, epf_dtype_name(shape->dtype));
    return EPF_OK;
}

static epf_status read_sizes(const epf_comm *comm, epf_layer_shape *shape) {
    epf_layer_args *args = &shape->args;
    if (args->gate)
        EPF_TRY(epf_read_struct(&shape->gate, sizeof shape->gate, args->gate, "gate"));
    if (args->topk == 0)
        args->topk = shape->gate.topk ? shape->gate.topk : comm->max_topk;
    EPF_REQUIRE(shape->gate.topk == 0 || shape->gate.topk == args->topk,
                "topk is %d, but gate.topk is %d", args->topk, shape->gate.topk);
    EPF_REQUIRE(args->topk >= 1 && args->topk <= comm->max_topk,
                "topk is %d; it must be from 1 to the group's max_topk, %d", args->topk,
                comm->max_topk);
    EPF_TRY(epf_require_range("tokens", args->tokens, 0, INT32_MAX));
    EPF_REQUIRE(args->regime != EPF_LOW_LATENCY || args->tokens <= comm->max_tokens,
                "tokens is %" PRId64 "; in low latency it must be at most the group's max_tokens, "
                "%d",
                args->tokens, comm->max_tokens);
    if (args->max_tokens)
        EPF_TRY(epf_require_range("max_tokens", args->max_tokens, args->tokens, INT32_MAX));
    EPF_TRY(epf_require_range("capacity", args->capacity, 0, INT32_MAX));
    return epf_require_range("sms", args->sms, 0, INT32_MAX);
}

static int64_t capacity_of(const epf_comm *comm, const epf_layer_args *args) {
    int64_t tokens = args->max_tokens ? args->max_tokens : epf_max(args->tokens, comm->max_tokens);
    if (args->regime == EPF_LOW_LATENCY)
        tokens = epf_min(tokens, comm->max_tokens);
    int64_t all_tokens = args->tokens + tokens * (comm->ranks - 1);
    return args->capacity ? args->capacity : all_tokens * epf_min(args->topk, comm->local_experts);
}

static epf_status shape_handle(const epf_group *group, epf_layer_shape *shape) {
    const epf_layer_args *args = &shape->args;
    // Layer 0 keeps the tag as it is, so that a peer may make the call's steps one by one.
    uint64_t tag = args->tag ^ epf_hash(0, (uint64_t)args->layer) ^ epf_hash(0, 0);
    shape->handle = (epf_handle){
        .size = sizeof shape->handle,
        .regime = args->regime,
        .layout = EPF_LAYOUT_PACKED,
        .tokens = args->tokens,
        .topk = args->topk,
        .capacity = capacity_of(&group->comm, args),
        .sms = args->sms ? (int32_t)args->sms : epf_layer_exchange_sms(group, args->regime),
        .tag = tag,
    };
    return epf_handle_bytes(group, &shape->handle, &shape->handle.memory_bytes);
}

static epf_status lay_out(const epf_comm *comm, epf_layer_shape *shape) {
    const epf_layer_args *args = &shape->args;
    int64_t rows = shape->handle.capacity, choices = args->tokens * args->topk;
    int64_t row_bytes = (int64_t)shape->hidden * epf_dtype_bytes(shape->dtype);
    int64_t codes = shape->quantizes ? shape->hidden : 0;
    size_t routed = 0, shared = 0;
    EPF_TRY(epf_feed_forward_bytes(args->experts, rows, &routed));
    if (args->shared_expert)
        EPF_TRY(epf_feed_forward_bytes(args->shared_expert, args->tokens, &shared));
    shape->scale_column_stride = epf_round_up(rows, SCALE_COLUMN_ALIGNMENT);
    const int64_t bytes[EPF_LAYER_PARTS] = {
        [EPF_LAYER_HANDLE] = (int64_t)shape->handle.memory_bytes,
        [EPF_LAYER_IDS] = choices * 4,
        [EPF_LAYER_WEIGHTS] = choices * 4,
        [EPF_LAYER_SLOTS] = choices * 8,
        [EPF_LAYER_COUNTS] = (int64_t)comm->local_experts * 4,
        [EPF_LAYER_OFFSETS] = ((int64_t)comm->local_experts + 1) * 4,
        [EPF_LAYER_CODES] = rows * codes,
        [EPF_LAYER_SCALES] = shape->scale_column_stride * (codes / EPF_FP8_BLOCK) * 4,
        [EPF_LAYER_ROWS] = rows * row_bytes,
        [EPF_LAYER_SHARED_ROWS] = args->shared_expert ? args->tokens * row_bytes : 0,
        [EPF_LAYER_SENT_ROWS] = EPF_MOST_EARLY_BLOCKS * (int64_t)sizeof(int32_t),
        [EPF_LAYER_SCRATCH] = epf_max((int64_t)routed, (int64_t)shared),
    };
    for (int part = 0; part < EPF_LAYER_PARTS; part++)
        shape->starts[part + 1] =
            shape->starts[part] + (size_t)epf_round_up(bytes[part], EPF_WORKSPACE_ALIGNMENT);
    return EPF_OK;
}

epf_status epf_read_layer_shape(const epf_group *group, const epf_layer_args *args,
                                epf_layer_shape *shape) {
    *shape = (epf_layer_shape){0};
    EPF_TRY(epf_read_struct(&shape->args, sizeof shape->args, args, "args"));
    EPF_TRY(epf_require_range("regime", shape->args.regime, 0, EPF_HIGH_THROUGHPUT));
    shape->args.regime = epf_layer_regime(group, args);
    EPF_TRY(read_stacks(group, shape));
    EPF_TRY(read_sizes(&group->comm, shape));
    EPF_TRY(shape_handle(group, shape));
    return lay_out(&group->comm, shape);
}

epf_status epf_layer_bytes(const epf_group *group, const epf_layer_args *args, size_t *bytes) {
    epf_layer_shape shape;
    EPF_REQUIRE(group, "group is NULL");
    EPF_REQUIRE(bytes, "bytes is NULL");
    EPF_TRY(epf_read_layer_shape(group, args, &shape));
    *bytes = shape.starts[EPF_LAYER_PARTS];
    return EPF_OK;
}
