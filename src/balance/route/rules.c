// Picks a rule, and runs its stages around the step that shares the counts.
#include "balance/route/rules.h"

#include "exchange/api.h"

#include <inttypes.h>

// Sharing costs microseconds and saves reading about two experts, so it pays only for large ones.
// The ranks have agreed on the width of a row, but not on that of an expert.
#define LEAST_SHARED_HIDDEN 4096
// With the times of reading the weights, all ranks' rows then fit the solvers' 32 bits.
#define MOST_STEP_ROWS (INT32_MAX / 4)

static epf_regime regime_of(const epf_group *group, epf_regime asked) {
    return group && group->comm.max_tokens == 0 ? EPF_HIGH_THROUGHPUT : asked;
}

epf_replica_rule epf_automatic_rule(const epf_balancer *balancer, const epf_group *group,
                                    epf_regime regime) {
    const epf_balancer_config *config = &balancer->config;
    if (config->preference != EPF_PREFER_NONE || config->slots == config->experts ||
        (group && group->comm.ranks != config->ranks))
        return EPF_RULE_ROUND_ROBIN;
    bool can_share = group && config->ranks > 1 && epf_can_solve_steps(config) &&
                     group->comm.max_statistics >= config->experts;
    if (regime_of(group, regime) == EPF_HIGH_THROUGHPUT)
        return can_share ? EPF_RULE_SPLIT : EPF_RULE_ROUND_ROBIN;
    // Beyond the matching's sizes, solving takes longer than it saves. A rebalancer's staging
    // slots, by default one a rank, hold no replica.
    bool matches = config->ranks <= EPF_MATCHING_RANKS &&
                   config->slots - config->experts <= EPF_MATCHING_EXPERTS + config->ranks;
    bool pays =
        can_share && matches && !group->network && group->config.hidden >= LEAST_SHARED_HIDDEN;
    return pays ? EPF_RULE_SHARED : EPF_RULE_FIXED;
}

epf_balancer_call epf_call_on_ids(const epf_balancer *balancer,
                                  const epf_balancer_route_args *args) {
    const epf_balancer_memory *memory = &balancer->memory;
    return (epf_balancer_call){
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
        .counts = args->repeat ? NULL : memory->counts + (int64_t)args->layer * memory->experts,
    };
}

epf_rule_call epf_make_rule_call(const epf_balancer *balancer,
                                 const epf_balancer_route_args *args) {
    const epf_balancer_config *config = &balancer->config;
    const epf_balancer_memory *memory = &balancer->memory;
    const epf_rule_memory *stages = &balancer->rule_memory;
    const epf_comm *comm = args->group ? &args->group->comm : NULL;
    const uint64_t *tables = memory->tables + (int64_t)args->layer * memory->table_words;
    return (epf_rule_call){
        .ids = epf_call_on_ids(balancer, args),
        .rule = args->rule,
        .rank = config->rank,
        .ranks = config->ranks,
        .ranks_alike = config->ranks_alike,
        .weight_rows = (int32_t)config->weight_rows,
        .table = epf_rule_table_at(config, tables + epf_round_robin_words(config)),
        .masks = comm ? &epf_own_state(comm)->masks : NULL,
        .health = comm ? epf_peer_health_of(comm, 0) : NULL,
        .own = stages->own,
        .gathered = stages->gathered,
        .earlier = stages->earlier,
        .slot_rows = stages->slot_rows,
        .scratch = memory->scratch,
    };
}

static epf_status check_group(const epf_balancer_config *config, const epf_group *group) {
    const epf_group_config *theirs = &group->config;
    EPF_REQUIRE(config->backend == theirs->backend &&
                    (config->backend == EPF_BACKEND_CPU || config->device == theirs->device),
                "the balancer has backend %d and device %d; it must have the group's %d and %d",
                (int)config->backend, config->device, (int)theirs->backend, theirs->device);
    EPF_REQUIRE(config->rank == group->comm.rank && config->ranks == group->comm.ranks,
                "the balancer is rank %d of %d; it must be the group's rank %d of %d", config->rank,
                config->ranks, group->comm.rank, group->comm.ranks);
    EPF_REQUIRE(config->slots == theirs->experts,
                "the balancer has %d slots; they must be the group's %d experts", config->slots,
                theirs->experts);
    return EPF_OK;
}

static epf_status check_request(const epf_balancer_config *config,
                                const epf_balancer_route_args *args) {
    EPF_REQUIRE(args->slots || args->tokens == 0, "slots is NULL; only round robin can just count");
    EPF_REQUIRE(config->preference == EPF_PREFER_NONE,
                "the balancer has a preference for near replicas, which only round robin follows");
    if (args->group)
        EPF_TRY(check_group(config, args->group));
    if (!epf_shares_counts(args->rule))
        return EPF_OK;
    EPF_REQUIRE(args->group, "group is NULL, but this rule shares the counts through it");
    EPF_REQUIRE(epf_can_solve_steps(config),
                "the balancer has %d slots on %d ranks; a rule that shares counts takes at most %d "
                "and %d",
                config->slots, config->ranks, EPF_MAX_SOLVED_SLOTS, EPF_MAX_SOLVED_RANKS);
    EPF_REQUIRE(args->group->comm.max_statistics >= config->experts,
                "the group's max_statistics is %d; to share the counts it must be at least the %d "
                "experts",
                args->group->comm.max_statistics, config->experts);
    return epf_require_range("tokens", args->tokens, 0,
                             MOST_STEP_ROWS / config->ranks / args->topk);
}

static epf_status run_gate(const epf_rule_request *request, epf_stream stream) {
    if (!request->gate || request->args.tokens == 0)
        return EPF_OK;
    epf_gate_problem gate = *request->gate;
    gate.pdl = request->args.group && request->args.group->uses_pdl;
    return epf_gate_run(&gate, stream);
}

static epf_status route_fixed(const epf_balancer *balancer, const epf_rule_request *request,
                              epf_stream stream) {
    if (request->args.tokens == 0)
        return EPF_OK;
    epf_rule_call call = epf_make_rule_call(balancer, &request->args);
    epf_device_scope scope;
    EPF_TRY(epf_device_enter(&balancer->device, &scope));
    epf_status status = run_gate(request, stream);
    if (status == EPF_OK)
        status = balancer->backend->rules->route_fixed(&call, stream);
    return epf_device_leave(&scope, status);
}

// The counts are the statistics of a prepare without tokens, which every transport carries.
static epf_status read_gather(epf_call *step, const epf_handle *handle, const epf_rule_call *call,
                              epf_dispatch_request *gather) {
    const epf_routing routing = {
        .size = sizeof routing, .statistics = call->own, .statistics_count = call->ids.experts};
    const epf_receipt receipt = {.size = sizeof receipt, .statistics = call->gathered};
    *gather = (epf_dispatch_request){.routes = true, .payload = {.aligned = true}};
    EPF_TRY(epf_read_handle(step, handle));
    EPF_TRY(epf_call_check_order(step, true));
    EPF_TRY(epf_read_routing(step, &routing, &gather->routing));
    return epf_read_receipt(step, &receipt, &gather->receipt);
}

static epf_status run_stages(const epf_rule_backend *backend, const epf_rule_solver *solver,
                             epf_call *step, const epf_dispatch_request *gather,
                             const epf_rule_call *call) {
    EPF_TRY(step->low_latency ? epf_run_dispatch(step, gather) : epf_run_ht_prepare(step, gather));
    EPF_TRY(solver ? solver->solve(solver->context, call, step->stream)
                   : backend->solve(call, step->stream));
    return call->ids.tokens ? backend->map(call, step->stream) : EPF_OK;
}

// Its kind is that of a dispatch's first step, so one way of refusing serves both.
static epf_status run_at_once(const epf_rule_backend *backend, epf_call *step,
                              const epf_rule_call *call) {
    epf_step_kind kind = step->low_latency ? EPF_STEP_LL_DISPATCH : EPF_STEP_MEASURE;
    epf_step next = epf_call_next_step(step, kind, EPF_DTYPE_NONE, 0);
    next.routes = true;
    return backend->share_and_route(call, &next, step->stream);
}

static epf_status share_and_route(const epf_balancer *balancer, const epf_rule_request *request,
                                  epf_status status, epf_stream stream) {
    const epf_balancer_route_args *args = &request->args;
    const epf_rule_backend *backend = balancer->backend->rules;
    const epf_rule_solver *solver = request->solver;
    uint64_t tag = epf_hash(epf_hash((uint64_t)args->rule, (uint64_t)args->layer),
                            (uint64_t)balancer->config.experts);
    const epf_handle handle = {.size = sizeof handle,
                               .regime = regime_of(args->group, args->regime),
                               .layout = EPF_LAYOUT_PACKED,
                               .topk = 1,
                               .sms = 1,
                               .memory = balancer->rule_memory.handle,
                               .memory_bytes = balancer->rule_memory.handle_bytes,
                               .tag = solver ? epf_hash(tag, solver->tag) : tag};
    bool at_once =
        backend->share_and_route && args->rule == EPF_RULE_SHARED && !args->group->network;
    epf_call step;
    epf_rule_call call = {0};
    epf_dispatch_request gather;
    EPF_TRY(epf_call_enter(&step, args->group, &handle, stream));
    if (status == EPF_OK) {
        call = epf_make_rule_call(balancer, args);
        call.copies = solver ? solver->copies : call.copies;
        status = read_gather(&step, &handle, &call, &gather);
    }
    if (status == EPF_OK)
        status = run_gate(request, stream);
    if (status == EPF_OK && !at_once)
        status = backend->count(&call, stream);
    if (status != EPF_OK)
        epf_call_refuse(&step, EPF_STEP_LL_DISPATCH);
    else if (at_once)
        status = run_at_once(backend, &step, &call);
    else
        status = run_stages(backend, solver, &step, &gather, &call);
    return request->leaves_faults ? epf_call_leave_open(&step, status)
                                  : epf_call_leave(&step, status);
}

epf_status epf_route_by_rule(const epf_balancer *balancer, const epf_rule_request *request,
                             epf_status status, epf_stream stream) {
    if (status == EPF_OK)
        status = check_request(&balancer->config, &request->args);
    if (epf_shares_counts(request->args.rule) && request->args.group)
        return share_and_route(balancer, request, status, stream);
    return status == EPF_OK ? route_fixed(balancer, request, stream) : status;
}
