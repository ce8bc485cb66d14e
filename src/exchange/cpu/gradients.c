// The local work of the backward pass.
#include "exchange/cpu/rows.h"
#include "exchange/cpu/steps.h"

static int32_t recv_token_count(const epf_step *step) {
    return epf_handle_has_routing(step) ? step->route.header->received : 0;
}

epf_status epf_cpu_collect_row_weights(const epf_step *step, const float *row_weights,
                                       epf_stream stream) {
    (void)stream;
    const epf_route *route = &step->route;
    bool by_token = route->layout == EPF_LAYOUT_BY_TOKEN;
    int64_t recv_choices = (int64_t)recv_token_count(step) * route->topk;
    for (int64_t at = 0; at < recv_choices; at++) {
        int32_t row = route->recv_choices[at].row;
        route->values[at] = row_weights && row >= 0 ? row_weights[by_token ? at : row] : 0.0f;
    }
    return EPF_OK;
}

// Scales a row of grad_input by `weight`, and gives that weight's gradient.
static float weigh_row(const epf_gradients *gradients, int32_t row, float weight) {
    const epf_sum *sum = &gradients->sum;
    char *gradient = epf_row(gradients->grad_input, row);
    float product = epf_dot_rows(sum->dtype, gradient, epf_row(sum->input, row), sum->hidden);
    epf_weighted_row scaled = {gradient, weight};
    epf_cpu_row_kernels()->sum(sum->dtype, &scaled, 1, gradient, 0, sum->hidden);
    return product;
}

epf_status epf_cpu_row_gradients(const epf_step *step, const epf_gradients *gradients,
                                 epf_stream stream) {
    (void)stream;
    const epf_route *route = &step->route;
    bool by_token = route->layout == EPF_LAYOUT_BY_TOKEN;
    int32_t recv_tokens = recv_token_count(step);
    for (int32_t recv_token = 0; recv_token < recv_tokens; recv_token++) {
        const epf_recv_choice *recv_choices = epf_recv_choices_of(route, recv_token);
        float *values = route->values + (int64_t)recv_token * route->topk;
        float shared =
            by_token ? weigh_row(gradients, recv_token, epf_recv_token_weight(route, recv_token))
                     : 0.0f;
        for (int k = 0; k < route->topk; k++) {
            if (recv_choices[k].row < 0)
                values[k] = 0.0f;
            else if (by_token)
                values[k] = shared;
            else
                values[k] =
                    weigh_row(gradients, recv_choices[k].row,
                              gradients->weights_in_values ? values[k] : recv_choices[k].weight);
        }
    }
    return EPF_OK;
}

static void identity_gradients_of(const epf_step *step, const epf_gradients *gradients, bool routed,
                                  int64_t token) {
    const epf_route *route = &step->route;
    const epf_sum *sum = &gradients->sum;
    const char *gradient = epf_row(gradients->grad_output, token);
    float *grad_weights = gradients->grad_weights + token * route->topk;
    epf_weighted_row addends[EPF_MAX_TOPK];
    int count = 0;
    float product = 0.0f;
    for (int k = 0; k < route->topk; k++) {
        if (routed && epf_is_identity(&step->comm, &epf_choices_of(route, token)[k])) {
            if (count == 0 && sum->identity.data)
                product =
                    epf_dot_rows(sum->dtype, gradient, epf_row(sum->identity, token), sum->hidden);
            grad_weights[k] = product;
            addends[count++] =
                (epf_weighted_row){gradient, epf_choice_weight(route, sum, token, k)};
        } else if (!sum->weighted) {
            grad_weights[k] = 0.0f;
        }
    }
    if (gradients->grad_identity.data)
        epf_cpu_row_kernels()->sum(sum->dtype, addends, count,
                                   epf_row(gradients->grad_identity, token), 0, sum->hidden);
}

epf_status epf_cpu_identity_gradients(const epf_step *step, const epf_gradients *gradients,
                                      epf_stream stream) {
    (void)stream;
    bool routed = epf_handle_has_routing(step);
    for (int64_t token = 0; token < step->route.tokens; token++)
        identity_gradients_of(step, gradients, routed, token);
    return EPF_OK;
}
