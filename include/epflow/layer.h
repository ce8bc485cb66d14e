/// A whole Mixture-of-Experts layer in one call: gating, replica choice, dispatch, the experts and
/// combine.
///
///     output = sum over a token's choices of weight * expert(input) + shared(input) + addend
///
/// An identity expert gives `input` itself. T is this rank's tokens, K the choices of a token, and
/// H and `dtype` are those of the experts. Arrays live where the group's back end does.
#ifndef EPFLOW_LAYER_H
#define EPFLOW_LAYER_H

#include <epflow/balancer.h>
#include <epflow/exchange.h>
#include <epflow/experts.h>

#ifdef __cplusplus
extern "C" {
#endif

/// A call needs `size`, `experts`, `tokens`, `input`, `output`, the workspace, and `gate` or
/// `routing`. All ranks use the same K, `regime`, `reduction`, `combine_flags`, `layer`, `tag`, H,
/// `dtype` and weight format, and in high throughput the same `sms`.
typedef struct epf_layer_args {
    size_t size;
    /// This rank's experts, or with replicas its slots: as many as the group's `local_experts`.
    const epf_experts *experts;
    /// Optional: one expert that every token passes through on its own rank, with weight 1. Its
    /// format, width and activation are its own.
    const epf_experts *shared_expert;

    int64_t tokens;    ///< T: any number from 0, different on each rank.
    const void *input; ///< [T, H].
    int64_t input_stride;
    void *output; ///< [T, H]. It may be the very rows of `input` or `addend`.
    int64_t output_stride;
    const void *addend; ///< [T, H], optional: added last, before rounding. A residual, say.
    int64_t addend_stride;

    /// Chooses the experts from logits. Its `backend` and `tokens` are ignored, its `experts` and
    /// `topk` may be 0, and its `ids` and `weights` NULL if the caller has no use for them.
    const epf_gate_args *gate;
    /// The choices, if there is no `gate`. With one it is optional, and has only statistics.
    const epf_routing *routing;
    /// Optional. It cannot have the fields that tell where rows lie: `expert_offsets`,
    /// `source_ranges`, `token_rows` and those that begin with `row_`.
    const epf_receipt *receipt;
    int32_t topk; ///< K. 0: the gate's, or else the group's `max_topk`.

    /// The balancer's layer. With or without one, ranks whose `layer` or `tag` differ get
    /// EPF_ERROR_MISMATCH.
    int32_t layer;
    uint64_t tag;
    /// Optional: counts the ids and chooses their replicas, as epf_balancer_route does with this
    /// group and EPF_RULE_AUTO. All ranks pass one, or none. Not with a routing's `map`.
    epf_balancer *balancer;
    const int32_t *real_tokens; ///< With a balancer, optional: as in epf_balancer_route_args.

    epf_regime regime; ///< In a group without `max_tokens`, it is always high throughput.
    /// With EPF_REDUCE_INVARIANT, on one kind of device and instruction set, a token's output has
    /// the same bits for any batch, rank count, placement and regime.
    epf_reduction reduction;
    /// The most tokens that any rank passes to this call; it only sets the default `capacity`.
    /// 0: the larger of T and the group's `max_tokens`.
    int64_t max_tokens;
    /// The most choices that this rank's experts take; more end in EPF_ERROR_CAPACITY. The
    /// workspace grows with it. 0: enough for any routing without repeated ids.
    int64_t capacity;
    /// The most SMs that the exchange and the experts hold, or on the CPU the most threads. The
    /// group's `sms`, if it has one, is the default and the limit. Otherwise 0 means all, except
    /// that a high-throughput exchange between several ranks leaves 16 free, and takes only 16 if
    /// any two of them share a GPU.
    int64_t sms;

    /// Memory that the call may overwrite, aligned to 256 bytes, of at least the size that
    /// epf_layer_bytes gives. It holds nothing between calls, so all layers can use the same. In
    /// high throughput, memory from epf_group_alloc saves a copy.
    void *workspace;
    size_t workspace_bytes;

    uint64_t combine_flags; ///< Any epf_combine_flags but EPF_COMBINE_IN_PLACE.
} epf_layer_args;

/// Gives the `workspace_bytes` of this call, which also serve it with fewer tokens. It reads no
/// array, and their pointers may still be NULL. Local.
EPF_API epf_status epf_layer_bytes(const epf_group *group, const epf_layer_args *args,
                                   size_t *bytes);

/// Runs the layer. Collective, and what epflow/exchange.h says of its calls holds: on CUDA it only
/// puts kernels on `stream`, and can be captured in a graph; a call that one rank refuses ends in
/// EPF_ERROR_PEER on the others; and one that fails after it began writes a zero output. No send
/// may be open.
EPF_API epf_status epf_layer(epf_group *group, const epf_layer_args *args, epf_stream stream);

#ifdef __cplusplus
}
#endif
#endif
