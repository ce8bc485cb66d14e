// Which of each call's arrays must lie apart.
#include "core/dtype.h"
#include "core/overlap.h"
#include "exchange/api.h"

#define LATER_OUTPUT (EPF_STAGE_2 | EPF_STAGE_3 | EPF_WRITTEN)

static void add_rows(epf_regions *regions, const char *name, unsigned use, epf_rows rows,
                     int64_t count, int64_t row_bytes) {
    epf_add_matrix(regions, name, use, rows.data, count, row_bytes, 1, rows.stride);
}

// Every call counts as writing the handle's memory, which holds scratch too.
static epf_status require_apart(const epf_call *call, epf_regions *regions) {
    const epf_route *route = &call->step.route;
    const float *end = route->listed_weights + (int64_t)route->tokens * route->topk;
    epf_add_vector(regions, "handle.memory", EPF_OUTPUT, route->header,
                   (const char *)end - (const char *)route->header, 1);
    // Peers write it meanwhile, and its rows may still be needed. A combine may read them.
    epf_window window = epf_window_of(&call->step.comm);
    epf_add_vector(regions, "the window", EPF_INPUT, call->in_place ? window.data : NULL,
                   window.slots, window.slot_bytes);
    return epf_require_apart(regions);
}

static int64_t row_weight_count(const epf_route *route) {
    return (int64_t)route->rows * (route->layout == EPF_LAYOUT_BY_TOKEN ? route->topk : 1);
}

// A routing is stored in the handle before any output is written, unless both are one launch.
static void add_routing(epf_regions *regions, const epf_call *call, const epf_routing *routing) {
    int64_t tokens = call->step.route.tokens, topk = call->step.route.topk;
    int64_t choices = call->step.comm.experts + call->step.comm.identity_experts;
    unsigned use = call->one_launch ? EPF_INPUT : EPF_STAGE_1;
    epf_add_matrix(regions, "routing.ids", use, routing->ids, tokens, topk,
                   epf_dtype_bytes(routing->ids_dtype), routing->ids_stride);
    epf_add_matrix(regions, "routing.weights", use, routing->weights, tokens, topk, sizeof(float),
                   routing->weights_stride);
    epf_add_matrix(regions, "routing.map", use, routing->map, tokens, choices, 1,
                   routing->map_stride);
    epf_add_matrix(regions, "routing.probabilities", use, routing->probabilities, tokens, choices,
                   sizeof(float), routing->probabilities_stride);
    epf_add_vector(regions, "routing.statistics", use, routing->statistics,
                   routing->statistics_count, sizeof(int32_t));
}

static void add_receipt(epf_regions *regions, const epf_call *call,
                        const epf_dispatch_request *request) {
    const epf_receipt *receipt = &request->receipt;
    const epf_route *route = &call->step.route;
    const epf_comm *comm = &call->step.comm;
    int64_t ranks = comm->ranks, local = comm->local_experts, tokens = route->tokens;
#define FIELD(name, count)                                                                         \
    epf_add_vector(regions, "receipt." #name, LATER_OUTPUT, receipt->name, count,                  \
                   sizeof *receipt->name)
    FIELD(expert_counts, local);
    FIELD(expert_offsets, local + 1);
    FIELD(expert_totals, local);
    FIELD(source_counts, ranks);
    FIELD(source_offsets, ranks + 1);
    FIELD(source_ranges, 2 * local * ranks);
    FIELD(row_ranks, route->rows);
    FIELD(row_tokens, route->rows);
    FIELD(row_weights, row_weight_count(route));
    FIELD(statistics, ranks * request->routing.statistics_count);
    FIELD(send_counts, ranks);
    FIELD(send_offsets, ranks + 1);
    FIELD(send_tokens, tokens * epf_min(ranks, route->topk));
    FIELD(send_choices, tokens * epf_min(ranks, route->topk));
    FIELD(token_ranks, tokens * ranks);
    FIELD(token_rows, tokens * ranks);
    FIELD(node_counts, comm->nodes);
    FIELD(token_nodes, tokens * comm->nodes);
    FIELD(lost_choices, tokens * route->topk);
#undef FIELD
    epf_add_vector(regions, "receipt.row_ids", LATER_OUTPUT, receipt->row_ids,
                   row_weight_count(route), epf_dtype_bytes(receipt->row_ids_dtype));
}

void epf_add_routing_regions(epf_regions *regions, const epf_call *call,
                             const epf_dispatch_request *request) {
    add_routing(regions, call, &request->routing);
    add_receipt(regions, call, request);
}

static void add_scales(epf_regions *regions, const char *name, unsigned use,
                       const epf_payload *payload, const epf_scales *scales, int64_t rows) {
    int64_t experts = scales->expert_rows ? rows / scales->expert_rows : 1;
    epf_region region = {
        .name = name,
        .use = use,
        .begin = (uintptr_t)scales->data,
        .bytes = payload->scale_bytes,
        .counts = {scales->expert_rows ? scales->expert_rows : rows, payload->scale_count, experts},
        .strides = {scales->row_stride, scales->column_stride, scales->expert_stride},
    };
    epf_add_region(regions, &region);
}

epf_status epf_require_dispatch_apart(const epf_call *call, const epf_dispatch_request *request) {
    const epf_route *route = &call->step.route;
    const epf_payload *payload = &request->payload;
    epf_regions regions;
    regions.count = 0;
    add_rows(&regions, "output", LATER_OUTPUT, payload->output, route->rows, payload->data_bytes);
    add_rows(&regions, "input", EPF_INPUT, payload->input, route->tokens, payload->input_bytes);
    if (payload->in_place)
        epf_add_vector(&regions, "output_slots", LATER_OUTPUT, payload->output_scales.data,
                       route->rows, sizeof(int32_t));
    else if (payload->scale_count)
        add_scales(&regions, "output_scales", LATER_OUTPUT, payload, &payload->output_scales,
                   route->rows);
    if (payload->scale_count)
        add_scales(&regions, "input_scales", EPF_INPUT, payload, &payload->input_scales,
                   route->tokens);
    if (request->routes)
        epf_add_routing_regions(&regions, call, request);
    return require_apart(call, &regions);
}

// One thread reads an element of each term and then writes that element of the sum, so the output
// may be the identity or an addend.
epf_status epf_require_combine_apart(const epf_call *call, const epf_sum *sum) {
    const epf_route *route = &call->step.route;
    const unsigned recv_choice = EPF_INPUT | EPF_ELEMENTWISE;
    int64_t tokens = route->tokens, bytes = sum->row_bytes;
    epf_regions regions;
    regions.count = 0;
    add_rows(&regions, "output", EPF_OUTPUT | EPF_ELEMENTWISE, sum->output, tokens, bytes);
    add_rows(&regions, "input", EPF_INPUT, sum->input, route->rows, bytes);
    add_rows(&regions, "identity", recv_choice, sum->identity, tokens, bytes);
    add_rows(&regions, "addends[0]", recv_choice, sum->addends[0], tokens, bytes);
    add_rows(&regions, "addends[1]", recv_choice, sum->addends[1], tokens, bytes);
    epf_add_matrix(&regions, "weights", EPF_INPUT, sum->weights, tokens, route->topk, sizeof(float),
                   sum->weights_stride);
    return require_apart(call, &regions);
}

// Rows' weights are copied into the handle before any goes home.
epf_status epf_require_return_apart(const epf_call *call, const float *row_weights,
                                    const float *weights) {
    const epf_route *route = &call->step.route;
    epf_regions regions;
    regions.count = 0;
    epf_add_vector(&regions, "weights", LATER_OUTPUT, weights, (int64_t)route->tokens * route->topk,
                   sizeof(float));
    epf_add_vector(&regions, "row_weights", EPF_STAGE_1, row_weights, row_weight_count(route),
                   sizeof(float));
    return require_apart(call, &regions);
}

// The rows go home first, and then the weights' gradients.
epf_status epf_require_dispatch_backward_apart(const epf_call *call, const epf_sum *sum,
                                               const float *grad_row_weights,
                                               const float *grad_weights) {
    const epf_route *route = &call->step.route;
    epf_regions regions;
    regions.count = 0;
    add_rows(&regions, "grad_input", EPF_OUTPUT, sum->output, route->tokens, sum->row_bytes);
    add_rows(&regions, "grad_output", EPF_STAGE_1, sum->input, route->rows, sum->row_bytes);
    epf_add_vector(&regions, "grad_weights", LATER_OUTPUT, grad_weights,
                   (int64_t)route->tokens * route->topk, sizeof(float));
    epf_add_vector(&regions, "grad_row_weights", EPF_STAGE_1, grad_row_weights,
                   row_weight_count(route), sizeof(float));
    return require_apart(call, &regions);
}

// The stages write grad_input, grad_weights and grad_identity. The last, if there is one, reads
// grad_output and the weights again.
epf_status epf_require_combine_backward_apart(const epf_call *call, const epf_gradients *gradients,
                                              const float *grad_weights) {
    const epf_route *route = &call->step.route;
    const epf_sum *sum = &gradients->sum;
    int64_t tokens = route->tokens, bytes = sum->row_bytes;
    unsigned at_home =
        sum->identity.data || gradients->grad_identity.data ? EPF_INPUT : EPF_STAGE_1;
    epf_regions regions;
    regions.count = 0;
    add_rows(&regions, "grad_input", EPF_OUTPUT, gradients->grad_input, route->rows, bytes);
    epf_add_vector(&regions, "grad_weights", LATER_OUTPUT, grad_weights, tokens * route->topk,
                   sizeof(float));
    add_rows(&regions, "grad_identity", EPF_STAGE_3 | EPF_WRITTEN | EPF_ELEMENTWISE,
             gradients->grad_identity, tokens, bytes);
    add_rows(&regions, "grad_output", at_home | EPF_ELEMENTWISE, gradients->grad_output, tokens,
             bytes);
    add_rows(&regions, "forward.input", EPF_STAGE_1, sum->input, route->rows, bytes);
    add_rows(&regions, "forward.identity", EPF_INPUT | EPF_ELEMENTWISE, sum->identity, tokens,
             bytes);
    epf_add_matrix(&regions, "forward.weights", at_home, sum->weights, tokens, route->topk,
                   sizeof(float), sum->weights_stride);
    return require_apart(call, &regions);
}
