// An expert's feed-forward network, with sums in float64.
#ifndef EPF_REFERENCE_EXPERTS_H
#define EPF_REFERENCE_EXPERTS_H

#include <epflow/experts.h>

typedef enum reference_rounding {
    ROUND_AS_SPECIFIED, // to `dtype` and to FP8, wherever epflow/experts.h says so
    ROUND_NOWHERE       // the model that the weights stand for
} reference_rounding;

// Passes `rows` dense rows of `dtype` through one expert, into `results` [rows, H]. All arrays are
// in host memory. Large experts take all cores.
void reference_feed_forward(const epf_experts *experts, int expert, const void *input, int64_t rows,
                            reference_rounding rounding, double *results);

// |got - wanted| / max(|wanted|, `least`), in Euclidean norms. Infinite if `got` is not finite.
double reference_row_error(const void *got, epf_dtype dtype, const double *wanted, int64_t width,
                           double least);

// What a right implementation's reference_row_error stays below, against ROUND_AS_SPECIFIED.
typedef struct error_bounds {
    double row, mean; // of any row, and of the mean over many
} error_bounds;

error_bounds reference_error_bounds(const epf_experts *experts);

#endif
