// The experts' activations and their gradients, in float64.
#ifndef EPF_REFERENCE_ACTIVATION_H
#define EPF_REFERENCE_ACTIVATION_H

#include <epflow/experts.h>

typedef struct activation_point {
    double value;
    double by_gate, by_up; // its derivatives; at a limit, those from within it
} activation_point;

// Squared ReLU ignores `gate`.
activation_point reference_activation(const epf_experts *experts, double gate, double up);

#endif
