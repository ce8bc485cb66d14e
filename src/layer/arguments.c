// From a layer call's arguments to those of its parts, each checked by its own area.
#include "balance/route/balancer.h"
#include "layer/plan.h"

static epf_status read_workspace(epf_call *call, epf_layer_shape *shape) {
    const epf_layer_args *args = &shape->args;
    EPF_REQUIRE(args->workspace && (uintptr_t)args->workspace % EPF_WORKSPACE_ALIGNMENT == 0,
                "workspace is at %p; it must be aligned to %d bytes, and not NULL", args->workspace,
                EPF_WORKSPACE_ALIGNMENT);
    EPF_REQUIRE(args->workspace_bytes >= shape->starts[EPF_LAYER_PARTS],
                "workspace_bytes is %zu, but this call needs %zu; epf_layer_bytes tells",
                args->workspace_bytes, shape->starts[EPF_LAYER_PARTS]);
    shape->handle.memory = epf_layer_part_of(shape, EPF_LAYER_HANDLE);
    return epf_read_handle(call, &shape->handle);
}

// ---- Routing ----

static epf_status check_balancer(const epf_group *group, const epf_layer_args *args) {
    EPF_REQUIRE(args->balancer || !args->real_tokens, "real_tokens is set without a balancer");
    if (!args->balancer)
        return EPF_OK;
    const epf_balancer_config *ours = &args->balancer->config;
    const epf_group_config *config = &group->config;
    EPF_REQUIRE(ours->backend == config->backend &&
                    (ours->backend == EPF_BACKEND_CPU || ours->device == config->device),
                "the balancer has backend %d and device %d; it must have the group's %d and %d",
                (int)ours->backend, ours->device, (int)config->backend, config->device);
    EPF_REQUIRE(ours->slots == config->experts &&
                    ours->identity_experts == config->identity_experts,
                "the balancer has %d slots and %d identity experts; it must have the group's %d "
                "and %d",
                ours->slots, ours->identity_experts, config->experts, config->identity_experts);
    return EPF_OK;
}

// Fills `routing` with where the gate's choices will be.
static epf_status read_gate(const epf_group *group, epf_layer_plan *plan, epf_routing *routing) {
    const epf_layer_shape *shape = &plan->shape;
    const epf_balancer *balancer = shape->args.balancer;
    int32_t experts = group->config.identity_experts +
                      (balancer ? balancer->config.experts : group->config.experts);
    epf_gate_args gate = shape->gate;
    if (shape->args.routing)
        EPF_TRY(epf_read_struct(routing, sizeof *routing, shape->args.routing, "routing"));
    EPF_REQUIRE(!routing->ids && !routing->weights && !routing->map && !routing->probabilities,
                "gate is set, so routing may have statistics, but no choices or weights");
    EPF_REQUIRE(gate.experts == 0 || gate.experts == experts,
                "gate.experts is %d; it must be 0 or the %s %d, identity experts included",
                gate.experts, balancer ? "balancer's" : "group's", experts);
    gate.size = sizeof gate;
    gate.backend = group->config.backend;
    gate.experts = experts;
    gate.tokens = shape->args.tokens;
    gate.topk = shape->args.topk;
    if (!gate.ids && !gate.ids_given) {
        gate.ids = epf_layer_part_of(shape, EPF_LAYER_IDS);
        gate.ids_dtype = EPF_INT32;
        gate.ids_stride = 0;
    }
    if (!gate.weights) {
        gate.weights = epf_layer_part_of(shape, EPF_LAYER_WEIGHTS);
        gate.weights_stride = 0;
    }
    EPF_TRY(epf_gate_check(&gate, &plan->gate));
    routing->size = sizeof *routing;
    routing->ids = gate.ids;
    routing->ids_dtype = gate.ids_dtype;
    routing->ids_stride = gate.ids_stride;
    routing->weights = gate.weights;
    routing->weights_stride = gate.weights_stride;
    return EPF_OK;
}

static epf_status read_routing(const epf_call *call, epf_layer_plan *plan) {
    const epf_layer_args *args = &plan->shape.args;
    epf_routing gated = {0}, *routing = &plan->dispatch.routing;
    EPF_REQUIRE(args->gate || args->routing, "gate and routing are both NULL; give one of them");
    EPF_TRY(check_balancer(call->group, args));
    if (args->gate)
        EPF_TRY(read_gate(call->group, plan, &gated));
    EPF_TRY(epf_read_routing(call, args->gate ? &gated : args->routing, routing));
    EPF_REQUIRE(!args->balancer || !routing->map, "routing.map is set, but a balancer needs ids");
    return EPF_OK;
}

// Puts the balancer between the ids and dispatch.
static void route_through_slots(epf_layer_plan *plan) {
    const epf_layer_args *args = &plan->shape.args;
    epf_routing *routing = &plan->dispatch.routing;
    plan->route =
        (epf_balancer_route_args){.size = sizeof plan->route,
                                  .layer = args->layer,
                                  .topk = args->topk,
                                  .tokens = args->tokens,
                                  .real_tokens = args->real_tokens,
                                  .ids = routing->ids,
                                  .ids_stride = routing->ids_stride,
                                  .ids_dtype = routing->ids_dtype,
                                  .slots = epf_layer_part_of(&plan->shape, EPF_LAYER_SLOTS)};
    routing->ids = plan->route.slots;
    routing->ids_stride = args->topk;
}

// ---- Rows ----

static epf_status read_receipt(const epf_call *call, epf_layer_plan *plan) {
    epf_receipt *receipt = &plan->dispatch.receipt;
    EPF_TRY(epf_read_receipt(call, plan->shape.args.receipt, receipt));
#define REFUSE(field)                                                                              \
    EPF_REQUIRE(!receipt->field, "receipt." #field " is set, but a layer does not show its rows")
    REFUSE(expert_offsets);
    REFUSE(source_ranges);
    REFUSE(row_ranks);
    REFUSE(row_tokens);
    REFUSE(row_weights);
    REFUSE(token_rows);
#undef REFUSE
    return EPF_OK;
}

static epf_status read_exchange(const epf_call *call, epf_layer_plan *plan) {
    const epf_layer_shape *shape = &plan->shape;
    const epf_layer_args *args = &shape->args;
    epf_dispatch_args dispatch = {.dtype = shape->dtype,
                                  .hidden = shape->hidden,
                                  .input = args->input,
                                  .input_stride = args->input_stride,
                                  .output = epf_layer_part_of(shape, EPF_LAYER_ROWS)};
    if (shape->quantizes) {
        dispatch.quantization = EPF_QUANTIZE_FP8;
        dispatch.output = epf_layer_part_of(shape, EPF_LAYER_CODES);
        dispatch.output_scales = epf_layer_part_of(shape, EPF_LAYER_SCALES);
        dispatch.output_scales_row_stride = 1;
        dispatch.output_scales_column_stride = shape->scale_column_stride;
    }
    EPF_TRY(epf_read_payload(call, &dispatch, &plan->dispatch.payload));
    epf_combine_args combine = {
        .dtype = shape->dtype,
        .reduction = args->reduction,
        .hidden = shape->hidden,
        .input = epf_layer_part_of(shape, EPF_LAYER_ROWS),
        .output = args->output,
        .output_stride = args->output_stride,
        .identity = call->step.comm.identity_experts ? args->input : NULL,
        .identity_stride = args->input_stride,
        .addends = {args->shared_expert ? epf_layer_part_of(shape, EPF_LAYER_SHARED_ROWS) : NULL,
                    args->addend},
        .addend_strides = {0, args->addend_stride},
        .flags = args->combine_flags};
    return epf_read_sum(call, &combine, &plan->sum);
}

// Ranks that share a GPU each set the group's `sms`, and then every rank's kernels fit on it at
// once. Without that limit the experts still end beside a peer's waiting exchange, since their
// blocks wait only for blocks that are already running.
static int64_t expert_sms(const epf_group *group, int64_t asked) {
    int64_t limit = group->config.sms;
    return asked && limit ? epf_min(asked, limit) : epf_max(asked, limit);
}

static epf_status read_experts(const epf_group *group, epf_layer_plan *plan) {
    const epf_layer_shape *shape = &plan->shape;
    const epf_layer_args *args = &shape->args;
    const epf_feed_forward_args common = {.size = sizeof common,
                                          .workspace = epf_layer_part_of(shape, EPF_LAYER_SCRATCH),
                                          .workspace_bytes = shape->starts[EPF_LAYER_PARTS] -
                                                             shape->starts[EPF_LAYER_SCRATCH],
                                          .sms = expert_sms(group, args->sms)};
    epf_feed_forward_args routed = common, shared = common;
    epf_backend backend;
    routed.rows = shape->handle.capacity;
    routed.expert_offsets = epf_layer_part_of(shape, EPF_LAYER_OFFSETS);
    // A high-throughput dispatch that fails takes back the counts, but not the offsets.
    routed.expert_counts = plan->dispatch.receipt.expert_counts;
    if (!routed.expert_counts)
        routed.expert_counts = epf_layer_part_of(shape, EPF_LAYER_COUNTS);
    routed.input = plan->dispatch.payload.output.data;
    routed.output = epf_layer_part_of(shape, EPF_LAYER_ROWS);
    if (shape->quantizes) {
        routed.input_scales = epf_layer_part_of(shape, EPF_LAYER_SCALES);
        routed.input_scales_row_stride = 1;
        routed.input_scales_column_stride = shape->scale_column_stride;
    }
    EPF_TRY(epf_read_feed_forward(args->experts, &routed, &backend, &plan->routed));
    if (!args->shared_expert)
        return EPF_OK;
    shared.rows = args->tokens;
    shared.input = args->input;
    shared.input_stride = args->input_stride;
    shared.output = epf_layer_part_of(shape, EPF_LAYER_SHARED_ROWS);
    return epf_blame_shared_expert(
        epf_read_feed_forward(args->shared_expert, &shared, &backend, &plan->shared));
}

// ---- Overlaps. The stages are routing, dispatch with the experts, and combine. ----

static void add_gate(epf_regions *regions, const epf_layer_plan *plan) {
    const epf_gate_args *gate = &plan->gate.args, *theirs = &plan->shape.gate;
    const unsigned input = EPF_STAGE_1 | EPF_ROWWISE, output = EPF_OUTPUT | EPF_ROWWISE;
    epf_add_matrix(regions, "gate.logits", input, gate->logits, gate->tokens, gate->experts,
                   epf_dtype_bytes(gate->logits_dtype), gate->logits_stride);
    epf_add_matrix(regions, "gate.ids", gate->ids_given ? input : output, theirs->ids, gate->tokens,
                   gate->topk, epf_dtype_bytes(gate->ids_dtype), gate->ids_stride);
    epf_add_matrix(regions, "gate.weights", output, theirs->weights, gate->tokens, gate->topk,
                   sizeof(float), gate->weights_stride);
    epf_add_vector(regions, "gate.bias", EPF_STAGE_1, gate->bias, gate->experts,
                   epf_dtype_bytes(gate->bias_dtype));
    epf_add_vector(regions, "gate.expert_scale", EPF_STAGE_1, gate->expert_scale, gate->experts,
                   epf_dtype_bytes(gate->expert_scale_dtype));
}

// It comes before the request gets any array of the workspace but the gate's.
static epf_status require_apart(const epf_call *call, const epf_layer_plan *plan) {
    const epf_layer_args *args = &plan->shape.args;
    const epf_rows input = plan->dispatch.payload.input, addend = plan->sum.addends[1];
    const int64_t tokens = args->tokens, row_bytes = plan->sum.row_bytes;
    epf_dispatch_request request = plan->dispatch;
    epf_regions regions;
    regions.count = 0;
    epf_add_vector(&regions, "workspace", EPF_OUTPUT, args->workspace,
                   (int64_t)plan->shape.starts[EPF_LAYER_PARTS], 1);
    epf_add_matrix(&regions, "output", EPF_STAGE_3 | EPF_WRITTEN | EPF_ELEMENTWISE, args->output,
                   tokens, row_bytes, 1, plan->sum.output.stride);
    // There is no room for all arrays at once, so the weights are checked against these two only.
    int written = regions.count;
    epf_add_expert_regions(&regions, &plan->routed);
    epf_add_expert_regions(&regions, &plan->shared);
    EPF_TRY(epf_require_apart(&regions));
    regions.count = written;

    epf_add_matrix(&regions, "input", EPF_INPUT | EPF_ELEMENTWISE, input.data, tokens, row_bytes, 1,
                   input.stride);
    epf_add_matrix(&regions, "addend", EPF_INPUT | EPF_ELEMENTWISE, addend.data, tokens, row_bytes,
                   1, addend.stride);
    epf_add_vector(&regions, "real_tokens", EPF_STAGE_1, args->real_tokens, 1, sizeof(int32_t));
    if (args->gate) {
        add_gate(&regions, plan);
        request.routing.ids = request.routing.weights = NULL;
    }
    epf_add_routing_regions(&regions, call, &request);
    return epf_require_apart(&regions);
}

epf_status epf_read_layer(epf_call *call, const epf_layer_args *args, epf_layer_plan *plan) {
    plan->dispatch = (epf_dispatch_request){.routes = true};
    plan->shared = (epf_ffn){0};
    EPF_TRY(epf_read_layer_shape(call->group, args, &plan->shape));
    EPF_TRY(read_workspace(call, &plan->shape));
    EPF_TRY(epf_call_check_order(call, true));
    EPF_TRY(epf_require_free_window(call));
    EPF_TRY(read_routing(call, plan));
    EPF_TRY(read_receipt(call, plan));
    EPF_TRY(read_exchange(call, plan));
    EPF_TRY(read_experts(call->group, plan));
    EPF_TRY(require_apart(call, plan));

    epf_receipt *receipt = &plan->dispatch.receipt;
    receipt->expert_offsets = epf_layer_part_of(&plan->shape, EPF_LAYER_OFFSETS);
    if (!receipt->expert_counts)
        receipt->expert_counts = epf_layer_part_of(&plan->shape, EPF_LAYER_COUNTS);
    if (plan->shape.args.balancer)
        route_through_slots(plan);
    return EPF_OK;
}
