// A feed-forward call, as the API layer hands it to a back end: validated, with every default
// filled in and every row stride in bytes.
#ifndef EPF_EXPERTS_PROBLEM_H
#define EPF_EXPERTS_PROBLEM_H

#include "core/fp8.h"
#include "core/status.h"

#include <epflow/experts.h>

#define EPF_MXFP4_BLOCK 32
#define EPF_WORKSPACE_ALIGNMENT 256

// One product's matrices, [experts, outputs, inputs].
typedef struct epf_matrices {
    const char *weights, *scales, *bias;
    int32_t outputs, inputs;
} epf_matrices;

// Every gated activation is gate * sigmoid(gate * (linear + cubic * gate^2)) * (up + up_offset).
typedef struct epf_gating {
    float linear, cubic;
    float limit; // infinite for none
    float up_offset;
} epf_gating;

typedef struct epf_ffn {
    epf_dtype dtype;
    epf_weight_format format;
    int32_t experts, hidden, intermediate;
    bool gated, interleaved;
    epf_gating gating;
    epf_matrices gate_up, down;

    int32_t rows;
    int32_t sms;                     // 0: all
    const int32_t *offsets, *counts; // without offsets, there is one expert and it has all rows
    const char *input;
    char *output;
    int64_t input_stride, output_stride;
    const float *input_scales; // strides in elements
    int64_t scale_row_stride, scale_column_stride, scale_expert_stride;
    char *workspace;
} epf_ffn;

typedef struct epf_row_range {
    int32_t first, count;
} epf_row_range;

// Offsets and counts are not known to the API layer, so they are held within the arrays here.
EPF_INLINE epf_row_range epf_expert_rows(const epf_ffn *ffn, int expert) {
    epf_row_range all = {0, ffn->rows};
    if (!ffn->offsets)
        return all;
    int64_t first = epf_min(epf_max(ffn->offsets[expert], 0), ffn->rows);
    int64_t end = epf_min(ffn->offsets[expert + 1], ffn->rows);
    if (ffn->counts)
        end = epf_min(end, first + ffn->counts[expert]);
    epf_row_range range = {(int32_t)first, (int32_t)epf_max(end - first, 0)};
    return range;
}

// The scales of an expert's `nth` row.
EPF_INLINE const float *epf_input_scales_of(const epf_ffn *ffn, int expert, epf_row_range range,
                                            int32_t nth) {
    int64_t first = ffn->scale_expert_stride ? expert * ffn->scale_expert_stride
                                             : range.first * ffn->scale_row_stride;
    return ffn->input_scales + first + nth * ffn->scale_row_stride;
}

struct epf_regions;

EPF_BEGIN_C

// Checks all of `theirs` but its arrays, and fills `ffn` up to `down`.
epf_status epf_read_experts(const epf_experts *theirs, epf_backend *backend, epf_ffn *ffn);

// epf_feed_forward in two parts, for the layer. A single expert's `expert_offsets` may be NULL.
epf_status epf_read_feed_forward(const epf_experts *experts, const epf_feed_forward_args *theirs,
                                 epf_backend *backend, epf_ffn *ffn);
epf_status epf_ffn_run(const epf_ffn *ffn, epf_backend backend, epf_stream stream);
// The weights, scales and biases, as inputs.
void epf_add_expert_regions(struct epf_regions *regions, const epf_ffn *ffn);

// These two read `ffn` up to `rows`, and grow with `rows`.
int64_t epf_ffn_cpu_bytes(const epf_ffn *ffn);
int64_t epf_ffn_gpu_bytes(const epf_ffn *ffn);

// There is at least one row and one expert.
epf_status epf_ffn_cpu(const epf_ffn *ffn);
epf_status epf_ffn_gpu(const epf_ffn *given, epf_stream stream);

// Loads the kernels on the current device, as epf_gpu_preload explains.
epf_status epf_ffn_gpu_preload(void);
// For tests: all threads' calls take the kernels of GPUs other than Hopper.
void epf_ffn_force_mma(bool forced);

EPF_END_C
#endif
