// One step's work, as the API layer hands it to a back end: validated, with every default filled in
// and every row stride in bytes. Kernels take these by value.
#ifndef EPF_EXCHANGE_STEP_H
#define EPF_EXCHANGE_STEP_H

#include "core/fp8.h"
#include "exchange/route.h"
#include "group/comm.h"

#include <epflow/exchange.h>

typedef struct epf_network epf_network;

// Where the rows of other nodes' ranks lie, indexed by position, if they are not in the window.
typedef struct epf_internode_rows {
    char *first;
    int64_t source_bytes, row_bytes;
} epf_internode_rows;

// A kernel waits some 30 ns for each 64 bytes of its arguments that it reads. So what the LL
// kernels read is kept together, from the end of `comm.offsets` to the start of `route`.
typedef struct epf_step {
    const epf_group_config *config; // on the host, for the CPU's waits to ask `interrupted`
    epf_network *network;           // on the host; NULL if all ranks share memory
    const epf_internode_rows *internode_rows; // optional, in the CPU's LL receive halves
    epf_comm comm;
    uint64_t signature; // without the parity
    epf_step_kind kind;
    int32_t blocks; // the SM budget; in high throughput, the number of channels (1 on the CPU)
    // It brings a new routing. If not, it reuses the handle's, like DeepEP's cached mode.
    bool routes;
    // Rows follow the by-token layout whatever the route's is: a received token's row is its index,
    // and the array has room for every one. This is how a route's `values` travel.
    bool by_recv_token;
    bool counts_traffic;
    bool plain_copies;    // tests force the path of GPUs without TMA
    bool uses_pdl;        // programmatic dependent launch: a launch may overlap the previous kernel
    uint8_t counter_cell; // which of epf_state.counters is current
    uint8_t call_slot;    // a low-latency call's index in epf_state.call_counters
    // This rank has finished every step up to this many before the present one, and tells its peers
    // so as the step, or either half of it, begins. 0: it has nothing new to tell.
    uint8_t finished_lag;
    // With `routes` the step fills it; otherwise it must be filled already, and is left unchanged.
    epf_route route;
} epf_step;

// Row r begins at data + r * stride.
typedef struct epf_rows {
    char *data;
    int64_t stride;
} epf_rows;

typedef struct epf_scales {
    char *data;
    int64_t row_stride, column_stride, expert_stride;
    int32_t expert_rows; // rows of an expert in the padded layout; otherwise 0
} epf_scales;

EPF_INLINE char *epf_row(epf_rows rows, int64_t row) {
    return rows.data + row * rows.stride;
}

// `expert` holds the row in the padded layout, and is 0 in any other.
EPF_INLINE char *epf_expert_scale_row(const epf_scales *scales, int32_t expert, int32_t row) {
    return scales->data + expert * scales->expert_stride +
           (row - expert * scales->expert_rows) * scales->row_stride;
}

EPF_INLINE char *epf_scale_row(const epf_scales *scales, int32_t row) {
    return epf_expert_scale_row(scales, scales->expert_rows ? row / scales->expert_rows : 0, row);
}

// Writes the metadata that a token takes to `rank`, where `first_choice` is its first entry.
EPF_INLINE void epf_fill_meta(const epf_comm *comm, const epf_choice *choices, int topk,
                              int32_t token, const epf_choice *first_choice, int rank,
                              epf_token_meta *meta) {
    int first = epf_first_expert(comm, rank), end = epf_first_expert(comm, rank + 1);
    epf_topk_meta *entries = (epf_topk_meta *)(meta + 1);
    meta->token = token;
    meta->position = first_choice->position;
    meta->ordinal = first_choice->ordinal;
    for (int k = 0; k < topk; k++) {
        epf_topk_meta local = {choices[k].expert - first, choices[k].index, choices[k].weight};
        epf_topk_meta other = {-1, 0, 0.0f};
        entries[k] = choices[k].expert >= first && choices[k].expert < end ? local : other;
    }
}

// What a dispatch moves. In a window a row is its data, then at `scales_offset` its scales, dense.
// A low-latency prepare is a dispatch with an empty payload.
typedef struct epf_payload {
    epf_dtype dtype; // of the input
    epf_quantization quantization;
    int32_t hidden;
    int32_t input_bytes, data_bytes;  // of a row, before and after quantisation
    int32_t scale_count, scale_bytes; // scales of a row, and the bytes of one
    int32_t scales_offset;
    int32_t wire_bytes; // from row to row in a window
    bool aligned;       // rows of input and output all begin and end on multiples of 16 bytes
    // Rows stay in the window, each in a whole slot. The receive half gets a payload with no data,
    // and with one scale of 4 bytes, which is the number of the row's slot in both windows.
    bool in_place;
    epf_rows input, output;
    epf_scales input_scales, output_scales;
    epf_zero_copy zero_copy; // of the output, in high throughput
    // In high throughput, optional: the counts by which the same call's prepare has promised these
    // rows. They are zeroed if the step fails.
    int32_t *expert_counts, *source_counts;
} epf_payload;

// What a combine sums. Each sum starts at +0 and takes fmaf(weight, value, sum) for each term.
//
// At the expert's rank, by default: the received token's local rows in k order, rounded to `dtype`.
// By token there is one term, with weight 1 or the fp32 sum of the local weights in k order.
// At home (the token's source rank), by default: the ranks' rows by ordinal with weight 1, then the
// identity choices in k order. Invariant: all choices in k order, identity ones too. Then the
// addends. In top-k order the addends come first, and each other term stands at its highest k.
//
// If `quantized`, a row goes home as FP8 codes with its fp32 scales at epf_sum_scales_offset, and
// there adds fmaf(weight * scale, code, sum).
typedef struct epf_sum {
    epf_dtype dtype;
    int32_t hidden, row_bytes, wire_bytes;
    // A token's slots in a window: K when invariant (by column), else min(R, K) (by ordinal).
    int32_t slots;
    bool invariant, weighted, topk_order, quantized;
    bool aligned; // as in epf_payload, for all five arrays
    // Rows go home unchanged (invariant, or by token and unweighted). In high throughput, home then
    // reads its own rank's in place, and those of each rank with a zero-copy descriptor.
    bool verbatim;
    // In low latency, home reads them in their slots of dispatch's window, of `wire_bytes` each.
    bool in_place;
    epf_rows input, output, identity, addends[2]; // the last three may have NULL data
    const float *weights;                         // NULL: the choices' own
    int64_t weights_stride;                       // in elements
    epf_zero_copy zero_copy;                      // of the input, in high throughput
} epf_sum;

EPF_INLINE int32_t epf_sum_scales_offset(const epf_sum *sum) {
    return (sum->hidden + EPF_VECTOR_BYTES - 1) & -EPF_VECTOR_BYTES;
}

EPF_INLINE int32_t epf_sum_scales_bytes(const epf_sum *sum) {
    return (int32_t)((sum->hidden + EPF_FP8_BLOCK - 1u) / EPF_FP8_BLOCK * sizeof(float));
}

// Of a row that goes home.
EPF_INLINE int32_t epf_sum_sent_bytes(const epf_sum *sum, bool quantized) {
    return quantized ? epf_sum_scales_offset(sum) + epf_sum_scales_bytes(sum) : sum->row_bytes;
}

// The local work of combine's backward pass. `sum` is the forward call, without its output.
typedef struct epf_gradients {
    epf_sum sum;
    epf_rows grad_input, grad_output, grad_identity; // the last may have NULL data
    float *grad_weights;                             // [T][K]
    bool weights_in_values; // the forward call's weights have been dispatched to route.values
} epf_gradients;

// How a high-throughput step's tokens are split: in round i, channel c moves the tokens from (i *
// channels + c) * tokens on, of every rank.
typedef struct epf_rounds {
    int32_t count; // at least 1
    int32_t tokens;
} epf_rounds;

// `room` is the most tokens whose rows fit a buffer.
EPF_INLINE epf_rounds epf_plan_rounds(int64_t most_tokens, int channels, int64_t room) {
    epf_rounds rounds;
    int64_t share = epf_max(epf_div_up(most_tokens, channels), 1);
    rounds.count = (int32_t)epf_div_up(share, room);
    rounds.tokens = (int32_t)epf_div_up(share, rounds.count);
    return rounds;
}

// What the two halves of a low-latency dispatch take.
typedef struct epf_whole_dispatch {
    const epf_routing *routing;
    const epf_receipt *receipt;
    const epf_payload *sent, *received;
} epf_whole_dispatch;

// A back end. Its functions fail only if work cannot be started; later errors go to the monitor as
// faults. After a fault a step still writes its zero counts or outputs. `routing` and `receipt`
// have their strides (in elements) and id types filled in, and are zeroed if not given.
typedef struct epf_exchange_backend {
    // Uses up the step without waiting for anything: advances the counter in its current cell, and
    // tells every peer that the step is refused, and if `finished_lag` is non-zero also finished.
    epf_status (*refuse)(const epf_step *step, epf_stream stream);

    epf_status (*ll_dispatch_send)(const epf_step *step, const epf_routing *routing,
                                   const epf_payload *payload, epf_stream stream);
    epf_status (*ll_dispatch_receive)(const epf_step *step, const epf_receipt *receipt,
                                      int32_t statistics_count, const epf_payload *payload,
                                      epf_stream stream);
    epf_status (*ll_combine_send)(const epf_step *step, const epf_sum *sum, epf_stream stream);
    epf_status (*ll_combine_receive)(const epf_step *step, const epf_sum *sum, epf_stream stream);
    // Optional: both halves at once, for aligned rows within one node. The step counter stays in
    // its cell. One that fails has started nothing.
    epf_status (*ll_dispatch)(const epf_step *step, const epf_whole_dispatch *dispatch,
                              epf_stream stream);
    epf_status (*ll_combine)(const epf_step *step, const epf_sum *sum, epf_stream stream);

    // Fills the monitor's measured_* fields, with zeros after a fault. The route has no memory.
    epf_status (*measure)(const epf_step *step, const epf_routing *routing, epf_stream stream);
    epf_status (*ht_prepare)(const epf_step *step, const epf_routing *routing,
                             const epf_receipt *receipt, epf_stream stream);
    epf_status (*ht_dispatch)(const epf_step *step, const epf_payload *payload, epf_stream stream);
    epf_status (*ht_combine)(const epf_step *step, const epf_sum *sum, epf_stream stream);

    // The rest is local, and counts as no step. With no routing in the handle, they act as if no
    // token had chosen anything.

    // Fills the sender's side of the receipt.
    epf_status (*describe_sends)(const epf_step *step, const epf_receipt *receipt,
                                 epf_stream stream);
    // Fills route.values from `row_weights` (NULL: zeros), with 0 for choices that are not local.
    epf_status (*collect_row_weights)(const epf_step *step, const float *row_weights,
                                      epf_stream stream);
    // grad_input holds the dispatched grad_output. Puts each local choice's dot product of that row
    // and the forward input's into route.values (0 for the others), then scales the row by its
    // weight as the forward sum did.
    epf_status (*row_gradients)(const epf_step *step, const epf_gradients *gradients,
                                epf_stream stream);
    // Writes grad_identity, and grad_weights for identity choices. If the forward call was
    // unweighted, also zeroes the other entries of grad_weights.
    epf_status (*identity_gradients)(const epf_step *step, const epf_gradients *gradients,
                                     epf_stream stream);
} epf_exchange_backend;

EPF_BEGIN_C
extern const epf_exchange_backend epf_cpu_exchange;
extern const epf_exchange_backend epf_cuda_exchange;

// Loads every kernel of the exchange on the current device. Loading one at its first launch waits
// for the device, which deadlocks against a peer's waiting kernel on the same GPU.
epf_status epf_cuda_exchange_preload(void);
// Whether the kernels and the driver of the current device allow `uses_pdl`.
epf_status epf_cuda_supports_pdl(bool *can);
EPF_END_C

#endif
