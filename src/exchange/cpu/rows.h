// The rows of one round, on their way to the experts and back, in both regimes.
#ifndef EPF_EXCHANGE_CPU_ROWS_H
#define EPF_EXCHANGE_CPU_ROWS_H

#include "exchange/cpu/kernels.h"
#include "exchange/cpu/routing.h"

static inline bool epf_is_ht(const epf_step_ctx *ctx) {
    return ctx->step->kind >= EPF_STEP_HT_PREPARE;
}

// The zero-copy descriptor that `rank` sent in this step, or NULL.
static inline const epf_zero_copy *epf_zero_copy_of(const epf_step_ctx *ctx, int rank) {
    const epf_zero_copy *zero_copy = &epf_summary_from(ctx, rank)->zero_copy;
    return epf_is_ht(ctx) && zero_copy->rows ? zero_copy : NULL;
}

// NULL unless the network has left the rank's rows where they came.
static inline char *epf_internode_row(const epf_step *step, int rank, int64_t position) {
    const epf_internode_rows *rows = step->internode_rows;
    return rows && epf_link_is_internode(step, rank)
               ? rows->first + rank * rows->source_bytes + position * rows->row_bytes
               : NULL;
}

// An output of more than 2 MiB leaves a core's own caches before anyone reads it, so fetching its
// lines just to overwrite them would only double the traffic.
static inline bool epf_outgrows_caches(int64_t rows, int32_t row_bytes) {
    const int64_t cache_bytes = INT64_C(2) << 20;
    return epf_min(rows, cache_bytes + 1) * row_bytes > cache_bytes;
}

// ---- scatter.c: dispatch. A source's part of the buffer holds its rows, densely, in order. ----

bool epf_streams_output(const epf_step_ctx *ctx, const epf_payload *payload);
// A `streamed` row is written past the caches.
void epf_copy_row_and_scales(const epf_payload *payload, epf_row_ref to, epf_row_ref from,
                             bool streamed);
// Gives the codes and scales, which it leaves at `place` as they stand in a window.
epf_row_ref epf_quantize_token(const epf_payload *payload, int32_t token, char *place);

void epf_scatter_send(const epf_step_ctx *ctx, const epf_payload *payload, const epf_round *round);
void epf_scatter_receive(const epf_step_ctx *ctx, const epf_payload *payload,
                         const epf_round *round);
// In its place, for rows that stay in the window.
void epf_scatter_slots(const epf_step_ctx *ctx, const epf_payload *payload);
void epf_zero_gaps(const epf_step_ctx *ctx, const epf_payload *payload);

// ---- gather.c: combine. The buffer holds the sum's `slots` for each of the round's tokens. ----

// Sends `home` what it needs of our rows.
void epf_gather_send(const epf_step_ctx *ctx, const epf_sum *sum, const epf_round *round, int home);
void epf_gather_receive(const epf_step_ctx *ctx, const epf_sum *sum, const epf_round *round);
void epf_zero_sums(const epf_step_ctx *ctx, const epf_sum *sum);

// ---- fp8_sums.c: rows that go home quantised ----

// Writes the codes and scales of the terms' sum, or in invariant mode of their one row.
void epf_quantize_sum(const epf_sum *sum, const epf_sum_terms *terms, char *to);
// Sums `terms`, of which those with a bit in `quantized` are codes and scales.
void epf_sum_quantized(const epf_sum *sum, const epf_sum_terms *terms, uint64_t quantized,
                       char *output);

#endif
