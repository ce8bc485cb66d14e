/// Dispatch and combine: rows to their experts' ranks, and results back.
///
/// Every call here is collective: all ranks make the same calls in the same order, with the same
/// `dtype`, `hidden` and modes, and with handles filled by the same step. On CUDA a call only puts
/// kernels on `stream`, so it can be captured in a graph; what goes wrong in them is reported by
/// epf_group_check. On the CPU the call returns it, except EPF_ERROR_EXPERT_ID.
///
/// A call that one rank refuses counts as a step, and ends in EPF_ERROR_PEER on the others. A
/// call that fails after it began writes zero counts and a zero combined output. Arrays stay the
/// caller's, and one with no elements may be NULL. An output that overlaps another, or an input
/// that the call has yet to read, is refused; combine's may be the very rows of `identity` or an
/// addend.
#ifndef EPFLOW_EXCHANGE_H
#define EPFLOW_EXCHANGE_H

#include <epflow/handle.h>

#ifdef __cplusplus
extern "C" {
#endif

/// Quantisation to FP8 E4M3 on the way, with a scale for each block of 128 channels (and for a
/// short last one). A value is its code times its scale. What is not finite becomes NaN.
typedef enum epf_quantization {
    EPF_QUANTIZE_NONE = 0,
    EPF_QUANTIZE_FP8 = 1,      ///< ceil(hidden / 128) fp32 scales.
    EPF_QUANTIZE_FP8_POW2 = 2, ///< The same, rounded up to powers of two.
    /// Powers of two as exponent bytes, four to an int32, lowest first and padded with zeros:
    /// ceil(hidden / 512) words.
    EPF_QUANTIZE_FP8_UE8M0 = 3
} epf_quantization;

typedef struct epf_dispatch_args {
    size_t size;
    /// Stored in the handle, as by epf_prepare. NULL: rows follow the routing that it holds.
    const epf_routing *routing;
    const epf_receipt *receipt; ///< Optional, and only with `routing`.

    epf_dtype dtype; ///< A float type, or EPF_BYTE for rows that are already quantised.
    epf_quantization quantization;
    int64_t hidden;
    const void *input; ///< [T, hidden].
    int64_t input_stride;
    void *output; ///< In the handle's layout; of `dtype`, or of bytes when quantising.
    int64_t output_stride;

    /// Scales that come with the rows, [T, scale_count] of 1, 2 or 4 bytes each. Leave all five
    /// fields zero when quantising.
    const void *input_scales;
    int64_t input_scales_row_stride;
    int64_t input_scales_column_stride;
    epf_dtype scale_dtype;
    int32_t scale_count;

    /// A row of scales for each row of `output`. For the column-major form that FP8 matrix
    /// products want, pass a row stride of 1 and the aligned row count as the column stride.
    void *output_scales;
    int64_t output_scales_row_stride;
    int64_t output_scales_column_stride;
    /// From one expert's scales to the next, in the padded layout. 0: just past them.
    int64_t output_scales_expert_stride;

    /// With EPF_HANDLE_IN_PLACE, in place of `output` and `output_scales`: for each row of the
    /// handle's layout, the slot of the epf_window that holds it. Alignment gaps get 0.
    int32_t *output_slots;
} epf_dispatch_args;

/// The memory in which low-latency rows arrive, for EPF_HANDLE_IN_PLACE. A slot holds a row as
/// `output` would, and from the next multiple of 16 bytes on its scales, dense.
typedef struct epf_window {
    size_t size;
    /// [slots, slot_bytes], aligned to 128 bytes. Written only for EPF_COMBINE_IN_PLACE.
    void *data;
    int64_t slots;
    int64_t slot_bytes; ///< A multiple of 128.
} epf_window;

/// None of it changes during the group's life, which must have `max_tokens`. Local.
EPF_API epf_status epf_group_get_window(const epf_group *group, epf_window *window);

/// Sends each token's row once to each rank that holds any of its experts.
EPF_API epf_status epf_dispatch(epf_group *group, const epf_handle *handle,
                                const epf_dispatch_args *args, epf_stream stream);

typedef enum epf_reduction {
    /// Each rank sums a token's local rows and sends one row of `dtype` home, where the ranks' rows
    /// are summed in rank order. It moves the fewest bytes, and repeats bit for bit under the same
    /// placement and nodes: in high throughput, each node of a network sums its ranks' rows first.
    EPF_REDUCE_AT_EXPERTS = 0,
    /// Each choice's row goes home, to be summed in k order and rounded once. The bits do not
    /// depend on rank count, placement, batch or back end. Needs a by-expert layout.
    EPF_REDUCE_INVARIANT = 1
} epf_reduction;

typedef enum epf_combine_flags {
    /// Sums in DeepEP V2's order. The addends come first. Then come the rows of the ranks, or in
    /// high throughput of the nodes, each in the place of the highest k that went into it.
    EPF_COMBINE_TOPK_ORDER = 1,
    /// Low latency only. Each row that goes home, also to its own rank, is quantised as by
    /// EPF_QUANTIZE_FP8, and there adds fmaf(weight * scale, code, sum). That halves the bytes of
    /// 16-bit rows, for a relative error of about 2.6%. The backward pass ignores it.
    EPF_COMBINE_FP8 = 2,
    /// In place of `input`, the experts have written each result over its row in the epf_window,
    /// and home reads it there. It needs a dispatch with EPF_HANDLE_IN_PLACE, the by-token layout,
    /// `unweighted`, no FP8, and all ranks on one node. The slots may be written only between that
    /// dispatch and this combine, which must follow it, once.
    EPF_COMBINE_IN_PLACE = 4
} epf_combine_flags;

typedef struct epf_combine_args {
    size_t size;
    epf_dtype dtype; ///< A float type. Sums are fp32 fused multiply-adds.
    epf_reduction reduction;
    int64_t hidden;
    const void *input; ///< The experts' results, in the handle's layout.
    int64_t input_stride;
    void *output; ///< [T, hidden], overwritten; zero for a token that chose nothing.
    int64_t output_stride;

    /// Sums the experts' rows as they are. Otherwise each is multiplied by its choice's weight; a
    /// by-token row by the sum of its local choices' weights.
    bool unweighted;
    /// EPF_REDUCE_INVARIANT only, [T, K]: weights in place of the routing's.
    const float *weights;
    int64_t weights_stride;

    /// [T, hidden]: what identity experts give, always weighted. NULL: they give nothing.
    const void *identity;
    int64_t identity_stride;
    /// [T, hidden] each, optional: added last, before rounding. A shared expert's output, say.
    const void *addends[2];
    int64_t addend_strides[2];

    uint64_t flags; ///< Any epf_combine_flags; the same on all ranks.
} epf_combine_args;

/// Brings the experts' rows home, and sums them for each token.
EPF_API epf_status epf_combine(epf_group *group, const epf_handle *handle,
                               const epf_combine_args *args, epf_stream stream);

/// The send halves of low-latency dispatch and combine. They wait for no peer's rows, and other
/// work may run until epf_receive ends the call; its arrays must be left alone until then.
///
/// Two calls may be open, on different handles, and may be received in either order. Any other
/// call is refused while the call before the last is open, and a high-throughput one while any is.
EPF_API epf_status epf_dispatch_send(epf_group *group, const epf_handle *handle,
                                     const epf_dispatch_args *args, epf_stream stream);
EPF_API epf_status epf_combine_send(epf_group *group, const epf_handle *handle,
                                    const epf_combine_args *args, epf_stream stream);

/// Ends the call that is open on `handle`, and completes the outputs that its send half was given.
EPF_API epf_status epf_receive(epf_group *group, const epf_handle *handle, epf_stream stream);

/// Carries a number for each choice home, unchanged: from `row_weights`, shaped as the receipt's
/// is, to `weights` [T, K], which gets 0 for choices that went nowhere. NULL `row_weights` stands
/// for zeros; NULL `weights` drops the result.
EPF_API epf_status epf_return_weights(epf_group *group, const epf_handle *handle,
                                      const float *row_weights, float *weights, epf_stream stream);

#ifdef __cplusplus
}
#endif
#endif
