// Checks the calls on the step's path, and hands them to the back end.
#include "balance/route/rules.h"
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

// Takes the sizes and the ids of `args` from the gate.
static epf_status check_gate(const epf_balancer_config *config, const epf_gate_args *gate,
                             epf_gate_problem *problem, epf_balancer_route_args *args) {
    EPF_TRY(epf_gate_check(gate, problem));
    EPF_REQUIRE(problem->args.backend == config->backend,
                "the gate's backend is %d; it must be the balancer's, which is %d",
                (int)problem->args.backend, (int)config->backend);
    EPF_REQUIRE(problem->args.experts == config->experts + config->identity_experts,
                "the gate's experts is %d; it must be the balancer's %d experts plus its %d "
                "identity experts",
                problem->args.experts, config->experts, config->identity_experts);
    args->tokens = problem->args.tokens;
    args->topk = problem->args.topk;
    args->ids = problem->args.ids;
    args->ids_stride = problem->args.ids_stride;
    args->ids_dtype = problem->args.ids_dtype;
    return EPF_OK;
}

static epf_status route_round_robin(const epf_balancer *balancer, const epf_gate_problem *gate,
                                    const epf_balancer_route_args *args, epf_stream stream) {
    if (args->tokens == 0)
        return EPF_OK;
    const epf_balancer_memory *memory = &balancer->memory;
    int64_t row = (int64_t)args->layer * memory->experts;
    epf_balancer_call call = epf_call_on_ids(balancer, args);
    call.runs = (const void *)(memory->tables + (int64_t)args->layer * memory->table_words);
    call.replicas = (const void *)(call.runs + memory->experts);
    call.cursors = args->repeat || !args->slots ? NULL : memory->cursors + row;
    call.pin = args->pin ? (uint32_t *)args->pin : memory->pins + row;
    epf_device_scope scope;
    EPF_TRY(epf_device_enter(&balancer->device, &scope));
    return epf_device_leave(&scope, balancer->backend->route(gate, &call, memory->scratch, stream));
}

// Arguments that fail here do not show whether the peers will make a step.
static epf_status read_rule(const epf_balancer *balancer, const epf_balancer_route_args *theirs,
                            epf_rule_request *request) {
    epf_balancer_route_args *args = &request->args;
    EPF_REQUIRE(balancer, "balancer is NULL");
    EPF_TRY(epf_read_struct(args, sizeof *args, theirs, "epf_balancer_route_args"));
    EPF_REQUIRE((unsigned)args->rule <= EPF_RULE_SPLIT,
                "rule is %d; it must be an epf_replica_rule", (int)args->rule);
    EPF_REQUIRE((unsigned)args->regime <= EPF_HIGH_THROUGHPUT,
                "regime is %d; it must be EPF_LOW_LATENCY or EPF_HIGH_THROUGHPUT",
                (int)args->regime);
    if (args->rule == EPF_RULE_AUTO)
        args->rule = epf_automatic_rule(balancer, args->group, args->regime);
    return EPF_OK;
}

// `gate` is read if `gates`, and may be NULL by mistake.
static epf_status run(const epf_balancer *balancer, const epf_balancer_route_args *args, bool gates,
                      const epf_gate_args *gate, epf_rule_request request, epf_status status,
                      epf_stream stream) {
    epf_gate_problem problem;
    EPF_TRY(read_rule(balancer, args, &request));
    if (status == EPF_OK && gates)
        status = check_gate(&balancer->config, gate, &problem, &request.args);
    if (status == EPF_OK)
        status = check_route(balancer, &request.args);
    request.gate = gates ? &problem : NULL;
    if (request.args.rule != EPF_RULE_ROUND_ROBIN)
        return epf_route_by_rule(balancer, &request, status, stream);
    return status == EPF_OK ? route_round_robin(balancer, request.gate, &request.args, stream)
                            : status;
}

epf_status epf_balancer_route(epf_balancer *balancer, const epf_balancer_route_args *args,
                              epf_stream stream) {
    return run(balancer, args, false, NULL, (epf_rule_request){0}, EPF_OK, stream);
}

epf_status epf_balancer_gate(epf_balancer *balancer, const epf_gate_args *gate,
                             const epf_balancer_route_args *route, epf_stream stream) {
    return run(balancer, route, true, gate, (epf_rule_request){0}, EPF_OK, stream);
}

epf_status epf_route_in_layer(epf_balancer *balancer, const epf_gate_args *gate,
                              const epf_balancer_route_args *args, epf_status status,
                              epf_stream stream) {
    return run(balancer, args, gate != NULL, gate, (epf_rule_request){.leaves_faults = true},
               status, stream);
}

epf_status epf_route_with_solver(epf_balancer *balancer, const epf_balancer_route_args *args,
                                 const epf_rule_solver *solver, epf_status status,
                                 epf_stream stream) {
    return run(balancer, args, false, NULL, (epf_rule_request){.solver = solver}, status, stream);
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
