// A layer on one rank that has all the experts, with sums in float64.
#ifndef EPF_REFERENCE_LAYER_H
#define EPF_REFERENCE_LAYER_H

#include "reference/experts.h"

// Its arrays are dense, and in host memory.
typedef struct reference_layer {
    const epf_experts *experts, *shared_expert; // the second may be NULL
    int64_t tokens;
    int32_t topk;
    const void *input, *addend; // the second may be NULL
    const int32_t *ids;         // from `experts->count` on, identity experts
    const float *weights;
} reference_layer;

// Fills `output` [T, H], which is not rounded.
void reference_run_layer(const reference_layer *layer, double *output);

// What a right output's reference_row_error stays below. `experts` are on the back end under test.
double reference_layer_bound(const epf_experts *experts, const epf_experts *shared_expert);

// What EPF_COMBINE_FP8 adds to it. Rounding a row to FP8 moves it by about 0.026 of its length.
#define REFERENCE_FP8_COMBINE_BOUND 0.04

#endif
