// The local work of the backward pass, and of returning weights.
#include "exchange/gpu/launch.h"
#include "exchange/gpu/sums.cuh"

EPF_DEVICE int recv_token_count(const epf_step *step) {
    return holds_routing(step) ? step->route.header->received : 0;
}

EPF_KERNEL collect_row_weights(EPF_ARGUMENT epf_step step, const float *row_weights) {
    const epf_route *route = &step.route;
    int64_t recv_choices = (int64_t)recv_token_count(&step) * route->topk;
    for (int64_t at = grid_thread(); at < recv_choices; at += grid_threads()) {
        int row = route->recv_choices[at].row;
        route->values[at] = row_weights && row >= 0
                                ? row_weights[route->layout == EPF_LAYOUT_BY_TOKEN ? at : row]
                                : 0.0f;
    }
}

// The warp gives the dot product of `gradient` and `forward`, and writes `gradient` times `weight`
// to `scaled`, which may be the same row. Either of `forward` and `scaled` may be NULL.
template <epf_dtype DTYPE, bool ALIGNED>
EPF_DEVICE float dot_and_scale(const char *gradient, const char *forward, float weight,
                               char *scaled, int row_bytes) {
    constexpr int ELEMENTS = VECTOR_ELEMENTS<DTYPE>, IN_FLIGHT = 4;
    float dot = 0.0f;
    for (int first = lane_id() * VECTOR; first < row_bytes; first += IN_FLIGHT * WARP_VECTOR) {
        uint4 gradients[IN_FLIGHT], forwards[IN_FLIGHT];
#pragma unroll
        for (int at = 0; at < IN_FLIGHT; at++) {
            gradients[at] = load_vector<ALIGNED>(gradient, first, at * WARP_VECTOR, row_bytes);
            forwards[at] =
                load_vector<ALIGNED>(forward, first, at * WARP_VECTOR, forward ? row_bytes : 0);
        }
#pragma unroll
        for (int at = 0; at < IN_FLIGHT; at++) {
            float values[ELEMENTS], factors[ELEMENTS];
            unpack<DTYPE>(gradients[at], values);
            unpack<DTYPE>(forwards[at], factors);
#pragma unroll
            for (int element = 0; element < ELEMENTS; element++) {
                dot = fmaf(values[element], factors[element], dot);
                values[element] = fmaf(weight, values[element], 0.0f);
            }
            store_vector<ALIGNED>(scaled, first, at * WARP_VECTOR, scaled ? row_bytes : 0,
                                  pack<DTYPE>(values));
        }
    }
    return forward ? warp_sum(dot) : 0.0f;
}

template <epf_dtype DTYPE, bool ALIGNED>
EPF_KERNEL row_gradients(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_gradients gradients) {
    const epf_route *route = &step.route;
    bool by_token = route->layout == EPF_LAYOUT_BY_TOKEN;
    int received = recv_token_count(&step);
    for (int64_t recv_token = grid_warp(); recv_token < received; recv_token += grid_warps()) {
        epf_recv_choice recv_choice = stored_recv_choice(route, (int)recv_token);
        float *value = &route->values[recv_token * route->topk + lane_id()];
        if (gradients.weights_in_values && recv_choice.row >= 0)
            recv_choice.weight = *value;
        float result = 0.0f;
        for (lane_mask local = warp_ballot(recv_choice.row >= 0); local;) {
            lane_mask sharing = by_token ? local : local & -local;
            int row = warp_shuffle(recv_choice.row, lowest_lane(sharing));
            char *gradient = epf_row(gradients.grad_input, row);
            float dot = dot_and_scale<DTYPE, ALIGNED>(gradient, epf_row(gradients.sum.input, row),
                                                      sum_of_weights(sharing, recv_choice.weight),
                                                      gradient, gradients.sum.row_bytes);
            if (sharing >> lane_id() & 1)
                result = dot;
            local &= ~sharing;
        }
        if (lane_id() < route->topk)
            *value = result;
    }
}

template <epf_dtype DTYPE, bool ALIGNED>
EPF_KERNEL identity_gradients(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_gradients gradients) {
    const epf_route *route = &step.route;
    const epf_sum *sum = &gradients.sum;
    bool routed = holds_routing(&step);
    for (int64_t token = grid_warp(); token < route->tokens; token += grid_warps()) {
        epf_choice choice = routed ? weighed_choice(route, sum, (int)token) : no_choice();
        bool identity = choice.expert >= step.comm.experts;
        lane_mask identities = warp_ballot(identity);
        char *scaled =
            gradients.grad_identity.data ? epf_row(gradients.grad_identity, token) : NULL;
        float dot = 0.0f;
        if (identities)
            dot = dot_and_scale<DTYPE, ALIGNED>(
                epf_row(gradients.grad_output, token),
                sum->identity.data ? epf_row(sum->identity, token) : NULL,
                sum_of_weights(identities, choice.weight), scaled, sum->row_bytes);
        else if (scaled)
            warp_zero_row<ALIGNED>(scaled, sum->row_bytes);
        if (identity || (!sum->weighted && lane_id() < route->topk))
            gradients.grad_weights[token * route->topk + lane_id()] = identity ? dot : 0.0f;
    }
}

static const struct {
    const void *collect, *rows[3][2], *identity[3][2];
} kernels = {(const void *)collect_row_weights,
             {EPF_FLOAT_FORMS(row_gradients)},
             {EPF_FLOAT_FORMS(identity_gradients)}};
const epf_kernel_list epf_gradient_kernels = {&kernels.collect,
                                              sizeof kernels / sizeof kernels.collect};

epf_status epf_cuda_collect_row_weights(const epf_step *step, const float *row_weights,
                                        epf_stream stream) {
    const void *arguments[] = {step, &row_weights};
    return epf_launch(kernels.collect, step,
                      epf_div_up((int64_t)step->route.max_received * step->route.topk, THREADS), 0,
                      arguments, stream);
}

epf_status epf_cuda_row_gradients(const epf_step *step, const epf_gradients *gradients,
                                  epf_stream stream) {
    const void *arguments[] = {step, gradients};
    return epf_launch(kernels.rows[epf_form_index(gradients->sum.dtype)][gradients->sum.aligned],
                      step, step->route.max_received, 0, arguments, stream);
}

epf_status epf_cuda_identity_gradients(const epf_step *step, const epf_gradients *gradients,
                                       epf_stream stream) {
    const void *arguments[] = {step, gradients};
    return epf_launch(
        kernels.identity[epf_form_index(gradients->sum.dtype)][gradients->sum.aligned], step,
        step->route.tokens, 0, arguments, stream);
}
