// Checks the calls on the step's path, and hands them to the back end.
#include "balance/route/balancer.h"
#include "core/arrays.h"

static epf_status check_arrays(epf_balancer_route_args *args) {
    EPF_TRY(epf_check_ids("ids", args->ids, &args->ids_dtype));
    EPF_TRY(epf_check_rows("ids", args->ids, args->tokens, args->topk, &args->ids_stride));
    EPF_TRY(epf_check_alignment("real_tokens", args->real_tokens, EPF_INT32));
    EPF_TRY(epf_check_alignment("pin", args->pin, EPF_INT32));
    if (!args->slots)
        return EPF_OK;
    EPF_TRY(epf_check_alignment("slots", args->slots, args->ids_dtype));
    EPF_TRY(epf_check_rows("slots", args->slots, args->tokens, args->topk, &args->slots_stride));
    EPF_REQUIRE(args->slots != args->ids || args->slots_stride == args->ids_stride,
                "slots_stride is %" PRId64 "; in place it must equal ids_stride, which is %" PRId64,
                args->slots_stride, args->ids_stride);
    return EPF_OK;
}

static epf_status check_route(const epf_balancer *balancer, epf_balancer_route_args *args) {
    EPF_TRY(epf_require_range("layer", args->layer, 0, balancer->config.layers - 1));
    EPF_REQUIRE(args->tokens >= 0, "tokens is %" PRId64 "; it must not be negative", args->tokens);
    EPF_TRY(epf_require_range("topk", args->topk, 1, EPF_MAX_TOPK));
    EPF_REQUIRE(args->slots || !args->repeat || args->tokens == 0,
                "slots is NULL, but a repeat does nothing else than choose them");
    return check_arrays(args);
}

static epf_status route_checked(const epf_balancer *balancer, const epf_gate_problem *gate,
                                const epf_balancer_route_args *args, epf_stream stream) {
    if (args->tokens == 0)
        return EPF_OK;
    const epf_balancer_memory *memory = &balancer->memory;
    int64_t row = (int64_t)args->layer * memory->experts;
    const epf_replica_run *runs =
        (const void *)(memory->tables + (int64_t)args->layer * memory->table_words);
    epf_balancer_call call = {
        .experts = memory->experts,
        .identity_experts = balancer->config.identity_experts,
        .slot_count = balancer->config.slots,
        .topk = args->topk,
        .tokens = args->tokens,
        .real_tokens = args->real_tokens,
        .ids_dtype = args->ids_dtype,
        .pdl = memory->pdl,
        .ids = args->ids,
        .slots = args->slots,
        .ids_stride = args->ids_stride,
        .slots_stride = args->slots_stride,
        .runs = runs,
        .replicas = (const void *)(runs + memory->experts),
        .counts = args->repeat ? NULL : memory->counts + row,
        .cursors = args->repeat || !args->slots ? NULL : memory->cursors + row,
        .pin = args->pin ? (uint32_t *)args->pin : memory->pins + row,
    };
    epf_device_scope scope;
    EPF_TRY(epf_device_enter(&balancer->device, &scope));
    return epf_device_leave(&scope, balancer->backend->route(gate, &call, memory->scratch, stream));
}

epf_status epf_balancer_route(epf_balancer *balancer, const epf_balancer_route_args *args,
                              epf_stream stream) {
    EPF_REQUIRE(balancer, "balancer is NULL");
    epf_balancer_route_args ours;
    EPF_TRY(epf_read_struct(&ours, sizeof ours, args, "epf_balancer_route_args"));
    EPF_TRY(check_route(balancer, &ours));
    return route_checked(balancer, NULL, &ours, stream);
}

epf_status epf_balancer_gate(epf_balancer *balancer, const epf_gate_args *gate,
                             const epf_balancer_route_args *route, epf_stream stream) {
    EPF_REQUIRE(balancer, "balancer is NULL");
    const epf_balancer_config *config = &balancer->config;
    epf_gate_problem problem;
    EPF_TRY(epf_gate_check(gate, &problem));
    EPF_REQUIRE(problem.args.backend == config->backend,
                "the gate's backend is %d; it must be the balancer's, which is %d",
                (int)problem.args.backend, (int)config->backend);
    EPF_REQUIRE(problem.args.experts == config->experts + config->identity_experts,
                "the gate's experts is %d; it must be the balancer's %d experts plus its %d "
                "identity experts",
                problem.args.experts, config->experts, config->identity_experts);
    epf_balancer_route_args ours;
    EPF_TRY(epf_read_struct(&ours, sizeof ours, route, "epf_balancer_route_args"));
    ours.tokens = problem.args.tokens;
    ours.topk = problem.args.topk;
    ours.ids = problem.args.ids;
    ours.ids_stride = problem.args.ids_stride;
    ours.ids_dtype = problem.args.ids_dtype;
    EPF_TRY(check_route(balancer, &ours));
    return route_checked(balancer, &problem, &ours, stream);
}

epf_status epf_balancer_get_counts(const epf_balancer *balancer, const int32_t **counts) {
    EPF_REQUIRE(balancer, "balancer is NULL");
    EPF_REQUIRE(counts, "counts is NULL; it must point to where the address goes");
    *counts = (const int32_t *)balancer->memory.counts;
    return EPF_OK;
}

epf_status epf_balancer_end_step(epf_balancer *balancer, const int32_t *gathered,
                                 epf_stream stream) {
    EPF_REQUIRE(balancer, "balancer is NULL");
    EPF_TRY(epf_check_alignment("gathered", gathered, EPF_INT32));
    epf_device_scope scope;
    EPF_TRY(epf_device_enter(&balancer->device, &scope));
    return epf_device_leave(&scope,
                            balancer->backend->end_step(&balancer->memory, gathered, stream));
}

epf_status epf_balancer_set_counting(epf_balancer *balancer, bool counting, epf_stream stream) {
    EPF_REQUIRE(balancer, "balancer is NULL");
    epf_device_scope scope;
    EPF_TRY(epf_device_enter(&balancer->device, &scope));
    return epf_device_leave(&scope,
                            balancer->backend->set_paused(&balancer->memory, !counting, stream));
}
