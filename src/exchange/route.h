// A routing as it lies in a handle's memory. Only the rank's own work touches it, in stream order.
#ifndef EPF_EXCHANGE_ROUTE_H
#define EPF_EXCHANGE_ROUTE_H

#include "core/common.h"

#include <epflow/handle.h>

typedef struct __attribute__((aligned(16))) epf_route_header {
    uint64_t shape;      // epf_route.shape, or 0 if the step that should have filled it failed
    uint64_t step;       // the one that filled it
    int32_t received;    // tokens, from all ranks
    int32_t most_tokens; // the largest T of any rank; high throughput only
} epf_route_header;

// One top-k entry of one of this rank's tokens.
typedef struct __attribute__((aligned(16))) epf_choice {
    int16_t expert;        // -1 for none; an identity expert keeps its id
    uint8_t ordinal;       // of the expert's rank, among the token's ranks in ascending order
    uint8_t first_on_rank; // set in the token's first entry for each rank that it is sent to
    int32_t position;      // of the token, among own tokens for that rank
    int32_t index;         // among own choices of that expert
    float weight;
} epf_choice;

// A token that this rank received. They are ordered by (source, token).
typedef struct __attribute__((aligned(16))) epf_recv_token {
    int32_t source;
    int32_t token;
    int32_t ordinal;
} epf_recv_token;

// One top-k entry of a received token. In the by-token layout, the row of every local choice is the
// received token's own index.
typedef struct __attribute__((aligned(8))) epf_recv_choice {
    int32_t row; // in the received array, or -1 if the choice is not local
    float weight;
} epf_recv_choice;

// The host works this out from an epf_handle. N is `max_received`.
typedef struct epf_route {
    uint64_t shape; // a non-zero hash of the group and of the handle's shape
    epf_layout layout;
    int32_t tokens, topk, alignment, capacity;
    int32_t rows;         // of the received array
    int32_t max_received; // at least the tokens of any routing that fits `capacity`
    epf_route_header *header;
    epf_choice *choices;           // [T][K]
    epf_recv_token *recv_tokens;   // [N]
    epf_recv_choice *recv_choices; // [N][K]
    int32_t *source_starts;        // [R + 1]: each source's first received token
    int32_t *expert_counts;        // [L]
    int32_t *expert_starts;        // [L + 1]: as the receipt's expert_offsets
    int32_t *send_counts;          // [R]
    // High throughput only: the receiver's index of our first choice of each expert [experts], and
    // of our first token for each rank [R]. The second directly follows the first.
    int32_t *remote_rows;
    int32_t *remote_tokens;
    float *values;      // [N][K]: scratch for one float a choice, such as a weight's gradient
    float *home_values; // [T][K]: scratch for CUDA's histograms, or an unwanted result
    // [T][K] each: scratch in which CUDA turns a dense map into lists.
    int32_t *listed_ids;
    float *listed_weights;
} epf_route;

EPF_INLINE const epf_choice *epf_choices_of(const epf_route *route, int64_t token) {
    return route->choices + token * route->topk;
}

EPF_INLINE const epf_recv_choice *epf_recv_choices_of(const epf_route *route, int64_t recv_token) {
    return route->recv_choices + recv_token * route->topk;
}

// Which window the latest in-place dispatch used, in the lowest bit of a word that low latency has
// no other use for.
EPF_INLINE int32_t *epf_in_place_parity_of(const epf_route *route) {
    return route->remote_rows;
}

EPF_INLINE bool epf_route_is_filled(const epf_route *route, epf_route_header header,
                                    uint64_t first_step) {
    return header.shape == route->shape && header.step >= first_step;
}

#endif
