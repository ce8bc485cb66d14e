/// The experts' feed-forward networks, over rows as dispatch lays them out by expert.
///
///     gate, up = the two halves of (gate_up x row + gate_up_bias)
///     hidden   = activation(gate, up), rounded to `dtype`
///     result   = down x hidden + down_bias, rounded to `dtype`
///
/// Sums are fp32. On one kind of device and instruction set, a row's result depends only on that
/// row and its expert's weights: not on the other rows, their number, or the expert's index.
///
/// L is the number of experts, H the size of a row, I an expert's width, and N the first product's
/// outputs: 2 * I, or I for an activation without a gate.
#ifndef EPFLOW_EXPERTS_H
#define EPFLOW_EXPERTS_H

#include <epflow/core.h>

#ifdef __cplusplus
extern "C" {
#endif

/// How a matrix [outputs, inputs] is stored. These are the forms in which checkpoints hold them.
typedef enum epf_weight_format {
    /// Elements of `dtype`, with no scales. On a GPU, H and I are multiples of 8.
    EPF_WEIGHTS_PLAIN = 0,
    /// FP8 E4M3, with fp32 scales [outputs / 128, inputs / 128]; a weight is its code times its
    /// scale. Both products' inputs are quantised as by EPF_QUANTIZE_FP8. H and I are multiples of
    /// 128. DeepSeek-V3 and Qwen3-FP8.
    EPF_WEIGHTS_FP8_BLOCK = 1,
    /// FP4 E2M1, two to a byte with the first in the low half, and scales [outputs, inputs / 32] of
    /// one byte each, which stand for 2^(byte - 127). H and I are multiples of 32. gpt-oss.
    EPF_WEIGHTS_MXFP4 = 2
} epf_weight_format;

typedef enum epf_activation {
    /// gate * sigmoid(`alpha` * gate) * (up + `up_offset`).
    EPF_ACTIVATION_SWIGLU = 0,
    /// gelu(gate) * (up + `up_offset`), with GELU's tanh approximation.
    EPF_ACTIVATION_GEGLU = 1,
    /// max(up, 0)^2. There is no gate.
    EPF_ACTIVATION_RELU2 = 2
} epf_activation;

/// A stack of experts. The arrays are the caller's, dense, and used as they are in each call, so
/// they may change between calls. On a GPU the weights are aligned to 16 bytes, and their scales
/// to 4.
typedef struct epf_experts {
    size_t size;
    epf_backend backend;  ///< Where every array lives.
    int32_t count;        ///< L, from 0 to EPF_MAX_EXPERTS.
    int32_t hidden;       ///< H.
    int32_t intermediate; ///< I.
    /// Of rows, results, biases and plain weights: EPF_BFLOAT16, EPF_FLOAT16, or on the CPU also
    /// EPF_FLOAT32.
    epf_dtype dtype;
    epf_weight_format format;

    const void *gate_up; ///< L matrices [N, H]: the gate's I outputs, and then those of up.
    const void *gate_up_scales;
    const void *gate_up_bias; ///< [L, N] or NULL.
    const void *down;         ///< L matrices [H, I].
    const void *down_scales;
    const void *down_bias; ///< [L, H] or NULL.

    epf_activation activation;
    float alpha; ///< SwiGLU only. Default 1; gpt-oss has 1.702.
    /// With a gate: first, gate is held below `limit`, and up between -`limit` and `limit`. 0:
    /// none.
    float limit;
    float up_offset; ///< With a gate. gpt-oss has 1.
    /// Non-zero: the outputs of `gate_up` alternate, gate first, as in gpt-oss. Not with FP8.
    int64_t interleaved;
} epf_experts;

typedef struct epf_feed_forward_args {
    size_t size;
    int64_t rows; ///< Of `input` and `output`; in the padded layout, L * `capacity`.
    /// [L + 1], ascending: each expert's first row, then the end, as in epf_receipt. They are read
    /// when the work runs. Rows past `rows` are left out. The CPU refuses rows that are out of
    /// order; on a GPU their results are undefined.
    const int32_t *expert_offsets;
    /// [L]: how many rows each expert has. NULL: all up to the next offset.
    const int32_t *expert_counts;

    const void *input; ///< [rows, H], of `dtype`; or FP8, with `input_scales`.
    int64_t input_stride;
    /// [rows, H], of `dtype`. Rows that belong to no expert are not written. Without
    /// `input_scales`, it may be the very rows of `input`.
    void *output;
    int64_t output_stride;

    /// EPF_WEIGHTS_FP8_BLOCK only, [rows, H / 128]: the scales of rows that dispatch has quantised.
    /// NULL: the call quantises them itself, with the same result.
    const float *input_scales;
    int64_t input_scales_row_stride;
    int64_t input_scales_column_stride;
    /// From one expert's scales to the next, whose rows then count from 0. 0: rows count on.
    int64_t input_scales_expert_stride;

    /// Memory that the call may overwrite, aligned to 256 bytes, of at least the size that
    /// epf_feed_forward_bytes gives. Calls that may run at the same time each need their own.
    void *workspace;
    size_t workspace_bytes;
    /// The most SMs that the call holds, or on the CPU the most threads. 0: all that there are.
    int64_t sms;
} epf_feed_forward_args;

/// Gives the `workspace_bytes` for up to `rows` rows. It reads no array of `experts`.
EPF_API epf_status epf_feed_forward_bytes(const epf_experts *experts, int64_t rows, size_t *bytes);

/// Passes each expert's rows through it. An expert without rows costs nothing. Local, and safe to
/// call from several threads.
///
/// On CUDA it puts kernels on `stream`, on the current device; it allocates nothing, does not wait,
/// and can be captured in a graph. There, rows begin at multiples of 16 bytes.
EPF_API epf_status epf_feed_forward(const epf_experts *experts, const epf_feed_forward_args *args,
                                    epf_stream stream);

#ifdef __cplusplus
}
#endif
#endif
