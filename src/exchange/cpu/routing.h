// From a routing to a filled route and its receipt, in both regimes.
#ifndef EPF_EXCHANGE_CPU_ROUTING_H
#define EPF_EXCHANGE_CPU_ROUTING_H

#include "exchange/cpu/step_ctx.h"

static inline bool epf_is_sent(const epf_comm *comm, const epf_choice *choice) {
    return choice->expert >= 0 && choice->expert < comm->experts;
}

static inline bool epf_is_identity(const epf_comm *comm, const epf_choice *choice) {
    return choice->expert >= comm->experts;
}

// ---- choices.c: the sender's side ----

// Numbers own choices and fills the histogram, and stores them in the route if that has memory.
void epf_number_choices(const epf_step_ctx *ctx, const epf_routing *routing);
// Sends `peer` its counts and our statistics, and then the summary.
void epf_post_counts(const epf_step_ctx *ctx, int peer, const epf_routing *routing);
// Writes the metadata of the round's tokens into our part of each destination's buffer, and their
// counts into `sent` [R].
void epf_send_metadata(const epf_step_ctx *ctx, const epf_round *round, int32_t *sent);

// ---- placement.c: the receiver's side, once the summaries have agreed ----

// Adds up the sources' counts into `expert_counts` [L], and gives the tokens that come.
int64_t epf_total_counts(const epf_step_ctx *ctx, int32_t *expert_counts);
// Fills the route's counts and starts, and turns each source's counts into the rows at which its
// choices begin. False, with a fault, if they do not fit.
bool epf_place_rows(const epf_step_ctx *ctx);
// Stores the metadata of `count` of a source's tokens in the route, and describes their rows.
void epf_receive_metadata(const epf_step_ctx *ctx, int source, const char *metadata, int32_t count,
                          const epf_receipt *receipt);
// The largest T of any rank.
int32_t epf_most_tokens(const epf_step_ctx *ctx);
// Marks the route as filled or as empty, and writes the rest of the receipt's receiving side.
void epf_end_routing(const epf_step_ctx *ctx, bool filled, const epf_receipt *receipt,
                     int32_t statistics_count);

typedef struct epf_span {
    int32_t begin, end;
} epf_span;

// The tokens received from `source` that lie in the round.
epf_span epf_recv_tokens_in(const epf_route *route, int source, const epf_round *round);

#endif
