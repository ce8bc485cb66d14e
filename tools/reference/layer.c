#include "reference/layer.h"

#include "core/dtype.h"
#include "reference/exchange.h"

#include <math.h>
#include <stdlib.h>

// Adds `weights` [T] times what the expert gives for each token.
static void add_expert(const reference_layer *layer, const epf_experts *stack, int expert,
                       const double *weights, double *output) {
    int64_t hidden = stack->hidden, bytes = hidden * epf_dtype_bytes(stack->dtype), rows = 0;
    char *input = reference_alloc(layer->tokens, (size_t)bytes);
    double *results = reference_alloc(layer->tokens * hidden, sizeof *results);
    for (int64_t token = 0; token < layer->tokens; token++)
        if (weights[token] != 0)
            memcpy(input + rows++ * bytes, (const char *)layer->input + token * bytes, bytes);
    if (rows)
        reference_feed_forward(stack, expert, input, rows, ROUND_AS_SPECIFIED, results);
    const double *result = results;
    for (int64_t token = 0; token < layer->tokens; token++)
        for (int64_t at = 0; weights[token] != 0 && at < hidden; at++)
            output[token * hidden + at] += weights[token] * *result++;
    free(input);
    free(results);
}

static double weight_of(const reference_layer *layer, int64_t token, int32_t first, int32_t last) {
    double weight = 0;
    for (int64_t at = token * layer->topk; at < (token + 1) * layer->topk; at++)
        weight += layer->ids[at] >= first && layer->ids[at] <= last ? layer->weights[at] : 0;
    return weight;
}

void reference_run_layer(const reference_layer *layer, double *output) {
    const epf_experts *experts = layer->experts;
    double *weights = reference_alloc(layer->tokens, sizeof *weights);
    for (int64_t token = 0; token < layer->tokens; token++) {
        double identity = weight_of(layer, token, experts->count, INT32_MAX);
        for (int64_t at = token * experts->hidden; at < (token + 1) * experts->hidden; at++)
            output[at] = identity * epf_load_float(layer->input, experts->dtype, at) +
                         (layer->addend ? epf_load_float(layer->addend, experts->dtype, at) : 0);
        weights[token] = 1;
    }
    if (layer->shared_expert)
        add_expert(layer, layer->shared_expert, 0, weights, output);
    for (int expert = 0; expert < experts->count; expert++) {
        for (int64_t token = 0; token < layer->tokens; token++)
            weights[token] = weight_of(layer, token, expert, expert);
        add_expert(layer, experts, expert, weights, output);
    }
    free(weights);
}

// The bound of an expert's row also has room for the roundings of combine.
double reference_layer_bound(const epf_experts *experts, const epf_experts *shared_expert) {
    return fmax(reference_error_bounds(experts).row,
                shared_expert ? reference_error_bounds(shared_expert).row : 0);
}
