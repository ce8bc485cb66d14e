#include "reference/activation.h"

#include <math.h>

// The gate's function and its derivative, as `value` and `by_gate`.
static activation_point gate_function(const epf_experts *experts, double x) {
    if (experts->activation == EPF_ACTIVATION_GEGLU) {
        double root = sqrt(2 / M_PI), t = tanh(root * (x + 0.044715 * x * x * x));
        return (activation_point){.value = x / 2 * (1 + t),
                                  .by_gate = (1 + t) / 2 + x / 2 * (1 - t * t) * root *
                                                               (1 + 3 * 0.044715 * x * x)};
    }
    double alpha = experts->alpha != 0 ? experts->alpha : 1, s = 1 / (1 + exp(-alpha * x));
    return (activation_point){.value = x * s, .by_gate = s + alpha * x * s * (1 - s)};
}

activation_point reference_activation(const epf_experts *experts, double gate, double up) {
    if (experts->activation == EPF_ACTIVATION_RELU2)
        return up < 0 ? (activation_point){0} : (activation_point){up * up, 0, 2 * up};
    double limit = experts->limit != 0 ? experts->limit : INFINITY;
    bool gate_is_cut = gate > limit, up_is_cut = fabs(up) > limit;
    activation_point of_gate = gate_function(experts, gate_is_cut ? limit : gate);
    double factor = (up_is_cut ? copysign(limit, up) : up) + experts->up_offset;
    return (activation_point){of_gate.value * factor, gate_is_cut ? 0 : of_gate.by_gate * factor,
                              up_is_cut ? 0 : of_gate.value};
}
