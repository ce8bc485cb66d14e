/// Handles: a step's routing, and what can be learnt from it.
///
/// R is the number of ranks, L this rank's experts, T its tokens and K the choices of a token.
/// Arrays live where the group's back end does, and are dense unless they have a stride.
#ifndef EPFLOW_HANDLE_H
#define EPFLOW_HANDLE_H

#include <epflow/group.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum epf_regime {
    /// For decoding. Rows leave at once, through windows sized by the group's `max_tokens`.
    EPF_LOW_LATENCY = 0,
    /// For prefill and training. Counts go first, and then any number of rows, on few SMs.
    EPF_HIGH_THROUGHPUT = 1
} epf_regime;

/// How received rows stand. Within an expert the order is (source rank, token, k).
typedef enum epf_layout {
    /// [L, capacity, hidden]: a row for each choice. Rows past an expert's count are not written.
    EPF_LAYOUT_PADDED = 0,
    /// [capacity, hidden]: a row for each choice. Each expert's rows begin at a multiple of
    /// `alignment`, and zero rows follow them up to the next one.
    EPF_LAYOUT_PACKED = 1,
    /// [capacity, hidden]: a row for each token that chose any local expert, by (source, token).
    EPF_LAYOUT_BY_TOKEN = 2
} epf_layout;

/// Options of a low-latency handle.
typedef enum epf_handle_flags {
    /// Dispatch leaves rows in the window where they arrived, and writes `output_slots` in place of
    /// `output`. They stay there until the handle's combine begins, which must precede the second
    /// dispatch or prepare after theirs, and must have been received by then. The same on all
    /// ranks. It implies EPF_HANDLE_ONE_LAUNCH.
    EPF_HANDLE_IN_PLACE = 1,
    /// On CUDA, within one node, a whole dispatch or combine of rows that are aligned to 16 bytes
    /// is one cooperative launch. That starts only once all of its SMs are free, so leave out of
    /// `sms` those that other streams' kernels hold. No output may then overlap the routing's
    /// arrays. The results are the same, and each rank chooses for itself.
    EPF_HANDLE_ONE_LAUNCH = 2
} epf_handle_flags;

/// A shape, and the caller's memory in which prepare or dispatch stores a routing of that shape.
/// The struct holds no state, so it may be copied or built again; the routing lasts as long as the
/// memory is left alone, and needs no freeing. All ranks use the same `regime`, `topk` and `tag`,
/// and in high throughput the same `layout` and `sms`.
typedef struct epf_handle {
    size_t size;
    epf_regime regime;
    epf_layout layout;
    int64_t tokens; ///< T: any number from 0, different on each rank.
    int32_t topk;   ///< K.
    /// What experts' offsets are multiples of, in the packed and by-token layouts. 0: 1.
    int32_t alignment;
    /// Rows of the received array; in the padded layout, rows of each expert. If more arrive, the
    /// call ends in EPF_ERROR_CAPACITY with zero counts, in high throughput on every rank.
    int64_t capacity;
    /// The most SMs that calls with this handle hold, up to the group's limit. 0: the group's.
    int32_t sms;
    void *memory; ///< Aligned to 16 bytes.
    size_t memory_bytes;
    /// Any number that tells this step from others of its shape, such as its layer's. Ranks whose
    /// tags differ in a call get EPF_ERROR_MISMATCH. It is not stored with the routing.
    uint64_t tag;
    uint64_t flags; ///< Any epf_handle_flags. They are not stored with the routing either.
} epf_handle;

/// Gives the `memory_bytes` that a handle of this shape needs. Local.
EPF_API epf_status epf_handle_bytes(const epf_group *group, const epf_handle *handle,
                                    size_t *bytes);

/// Completes a handle in which the caller has set `size` and `tokens`, and any other fields that it
/// cares about. Afterwards only `memory` is missing. Local. Of the fields that are zero:
///
/// - `regime` becomes high throughput if the group has no `max_tokens`;
/// - `topk` becomes the group's `max_topk`;
/// - `capacity` gets room for any routing without repeated ids, as long as no rank has more tokens
///   than the larger of `tokens` and the group's `max_tokens`;
/// - `memory_bytes` becomes what epf_handle_bytes gives.
EPF_API epf_status epf_handle_init(const epf_group *group, epf_handle *handle);

/// The experts that each token chose: `ids`, or a `map`.
///
/// A repeated id counts each time. An id out of range is dropped, and epf_group_check reports
/// EPF_ERROR_EXPERT_ID, as it does for a row of `map` with more than K entries set.
typedef struct epf_routing {
    size_t size;
    const void *ids; ///< [T, K]; EPF_NO_EXPERT chooses nothing.
    int64_t ids_stride;
    epf_dtype ids_dtype;  ///< EPF_INT32 (the default) or EPF_INT64.
    const float *weights; ///< [T, K], with `ids`. NULL: all 1.
    int64_t weights_stride;
    /// [T, experts + identity_experts], non-zero where chosen. Choices are in the order of ids.
    const uint8_t *map;
    int64_t map_stride;
    const float *probabilities; ///< The shape of `map`, in place of `weights`. NULL: all 1.
    int64_t probabilities_stride;
    int32_t statistics_count; ///< The same on all ranks.
    /// [statistics_count]: numbers to gather from all ranks along with the counts, such as loads.
    const int32_t *statistics;
} epf_routing;

/// What a routing means for this rank. Every output is optional. "rows" counts the rows of the
/// received array: `capacity`, or L * `capacity` when padded.
typedef struct epf_receipt {
    size_t size;

    int32_t *expert_counts; ///< [L]: choices of each local expert.
    /// [L + 1]: each expert's first row, then the end. By token: as if the rows were packed.
    int32_t *expert_offsets;
    int32_t *expert_totals;  ///< [L]: the counts are added to it.
    int32_t *source_counts;  ///< [R]: tokens that came from each rank.
    int32_t *source_offsets; ///< [R + 1]: 0, then the inclusive sums of `source_counts`.
    /// [L, R, 2]: how many of an expert's rows came from a rank, and the first one's place among
    /// that expert's rows.
    int32_t *source_ranges;
    /// [rows]: the rank and the token that a row came from. -1 in alignment gaps, and by token
    /// past the last row.
    int32_t *row_ranks;
    int32_t *row_tokens;
    /// By expert, [rows]: the choice's weight. By token, [rows, K]: 0 where the choice is not
    /// local. 0 wherever `row_ranks` is -1.
    float *row_weights;
    /// By token only, [rows, K]: local expert numbers in their original columns, and -1 elsewhere.
    void *row_ids;
    epf_dtype row_ids_dtype; ///< EPF_INT32 (the default) or EPF_INT64.
    int32_t *statistics;     ///< [R, statistics_count]: every rank's `statistics`.

    // The sender's side. These cost one more small kernel.
    int32_t *send_counts;  ///< [R]: own tokens that go to each rank, this one included.
    int32_t *send_offsets; ///< [R + 1]: 0, then the inclusive sums of `send_counts`.
    /// [T * min(R, K)]: own tokens by destination, ascending within one; then -1.
    int32_t *send_tokens;
    /// Beside `send_tokens`: t * K + k, for the first column k that lives on that rank; then -1.
    int32_t *send_choices;
    uint8_t *token_ranks; ///< [T, R]: 1 where the token goes.
    /// High throughput only, [T, R]: the token's number among those that the rank receives (its
    /// row, by token), or -1.
    int32_t *token_rows;
    int32_t *node_counts; ///< [nodes]: own tokens that go to each node.
    uint8_t *token_nodes; ///< [T, nodes]: 1 where the token goes.
    /// [T, K]: 1 where the expert is on a masked rank, so that the token gets nothing from it.
    uint8_t *lost_choices;
} epf_receipt;

/// The smallest `capacity` that holds a routing on this rank, for each layout.
typedef struct epf_sizes {
    size_t size;
    int64_t padded;
    int64_t packed;
    int64_t by_token;
    /// Optional, set by the caller: a host array [L] that gets each local expert's count.
    int32_t *expert_counts;
} epf_sizes;

/// Exchanges counts, and waits on the host for the exact sizes of what `routing` would bring. It
/// reads the handle's `tokens`, `topk`, `alignment` and `sms`, and stores nothing in it.
/// Collective; not allowed under graph capture.
EPF_API epf_status epf_measure(epf_group *group, const epf_handle *handle,
                               const epf_routing *routing, epf_sizes *sizes, epf_stream stream);

/// Stores `routing` in the handle and fills `receipt` (optional), moving no row. Collective, in
/// stream order, with no host wait.
EPF_API epf_status epf_prepare(epf_group *group, const epf_handle *handle,
                               const epf_routing *routing, const epf_receipt *receipt,
                               epf_stream stream);

#ifdef __cplusplus
}
#endif
#endif
