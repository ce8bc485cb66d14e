// The layer call, and the way that runs its parts one after the other.
#include "balance/route/rules.h"
#include "device/gpu.h"
#include "layer/plan.h"

// `status` is that of the checks so far. The balancer makes its own here, before any step, and
// refuses its step if it would have shared counts.
static epf_status choose_experts(const epf_call *call, const epf_layer_plan *plan,
                                 epf_status status) {
    const epf_layer_args *args = &plan->shape.args;
    if (!args->balancer)
        return status == EPF_OK && args->gate ? epf_gate_run(&plan->gate, call->stream) : status;
    epf_balancer_route_args route =
        status == EPF_OK ? plan->route : (epf_balancer_route_args){.size = sizeof route};
    route.group = call->group;
    route.rule = EPF_RULE_AUTO;
    route.regime = call->low_latency ? EPF_LOW_LATENCY : EPF_HIGH_THROUGHPUT;
    return epf_route_in_layer(args->balancer, args->gate ? &plan->gate.args : NULL, &route, status,
                              call->stream);
}

// In low latency the shared expert runs while the rows travel.
static epf_status dispatch_and_run_shared(epf_call *call, const epf_layer_plan *plan) {
    epf_backend backend = call->group->config.backend;
    if (!call->low_latency) {
        EPF_TRY(epf_run_dispatch(call, &plan->dispatch));
        return epf_ffn_run(&plan->shared, backend, call->stream);
    }
    epf_open_call *open = NULL;
    epf_step step = epf_next_dispatch_step(call, &plan->dispatch);
    EPF_TRY(epf_run_dispatch_send(call, &step, &plan->dispatch, &open));
    epf_status status = epf_ffn_run(&plan->shared, backend, call->stream);
    EPF_TRY(epf_call_receive(call, open));
    return status;
}

// A step that fails, as by a time-out, does not end this: it leaves zero counts and no routing, so
// the experts do nothing, and combine writes zeros and keeps this rank in step.
static epf_status run(epf_call *call, const epf_layer_plan *plan) {
    if (EPF_IS_GPU(call->group->config.backend) && call->low_latency &&
        (!call->step.network || call->group->has_link) && plan->routed.rows > 0 &&
        plan->routed.experts > 0)
        return epf_run_fused_layer(call, plan);
    epf_status status = dispatch_and_run_shared(call, plan);
    if (status == EPF_OK)
        status = epf_ffn_run(&plan->routed, call->group->config.backend, call->stream);
    if (status == EPF_OK)
        return epf_run_combine(call, &plan->sum);
    epf_call_refuse(call, EPF_STEP_LL_COMBINE);
    return status;
}

epf_status epf_layer(epf_group *group, const epf_layer_args *args, epf_stream stream) {
    epf_call call;
    epf_layer_plan plan;
    EPF_REQUIRE(group, "group is NULL");
    const epf_handle regime = {.size = sizeof regime, .regime = epf_layer_regime(group, args)};
    EPF_TRY(epf_call_enter(&call, group, &regime, stream));
    epf_status status = epf_read_layer(&call, args, &plan);
    plan.gate.pdl = group->uses_pdl;
    status = choose_experts(&call, &plan, status);
    if (status == EPF_OK)
        return epf_call_leave(&call, run(&call, &plan));
    epf_refuse_dispatch(&call, &plan.dispatch);
    epf_call_refuse(&call, EPF_STEP_LL_COMBINE);
    return epf_call_leave(&call, status);
}
