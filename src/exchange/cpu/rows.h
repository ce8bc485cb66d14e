// The rows of one round, on their way to the experts and back, in both regimes.
#ifndef EPF_EXCHANGE_CPU_ROWS_H
#define EPF_EXCHANGE_CPU_ROWS_H

#include "exchange/cpu/kernels.h"
#include "exchange/cpu/routing.h"

// Whether the step's received array has a row for each received token, and not for each choice.
static inline bool epf_rows_are_recv_tokens(const epf_step *step) {
    return step->by_recv_token || step->route.layout == EPF_LAYOUT_BY_TOKEN;
}

static inline bool epf_is_ht(const epf_step_ctx *ctx) {
    return ctx->step->kind >= EPF_STEP_HT_PREPARE;
}

// The zero-copy descriptor that `rank` sent in this step, or NULL.
static inline const epf_zero_copy *epf_zero_copy_of(const epf_step_ctx *ctx, int rank) {
    const epf_zero_copy *zero_copy = &epf_summary_from(ctx, rank)->zero_copy;
    return epf_is_ht(ctx) && zero_copy->rows ? zero_copy : NULL;
}

// In high throughput: the row of a choice that was sent to `rank`, in that rank's received array.
static inline int32_t epf_remote_row(const epf_step *step, int rank, const epf_choice *choice) {
    return epf_rows_are_recv_tokens(step) ? step->route.remote_tokens[rank] + choice->position
                                          : step->route.remote_rows[choice->expert] + choice->index;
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

// A row and its scales, wherever they lie.
typedef struct epf_row_ref {
    char *data;
    char *scales;
    int64_t scale_stride;
    bool streamed; // whether to write the row past the caches
} epf_row_ref;

bool epf_streams_output(const epf_step_ctx *ctx, const epf_payload *payload);
void epf_copy_row_and_scales(const epf_payload *payload, epf_row_ref to, epf_row_ref from);
// Gives the codes and scales, which it leaves at `place` as they stand in a window.
epf_row_ref epf_quantize_token(const epf_payload *payload, int32_t token, char *place);

void epf_scatter_send(const epf_step_ctx *ctx, const epf_payload *payload, const epf_round *round);
void epf_scatter_receive(const epf_step_ctx *ctx, const epf_payload *payload,
                         const epf_round *round);
void epf_zero_gaps(const epf_step_ctx *ctx, const epf_payload *payload);

// ---- gather.c: combine. The buffer holds the sum's `slots` for each of the round's tokens. ----

// Sends `home` what it needs of our rows.
void epf_gather_send(const epf_step_ctx *ctx, const epf_sum *sum, const epf_round *round, int home);
void epf_gather_receive(const epf_step_ctx *ctx, const epf_sum *sum, const epf_round *round);
void epf_zero_sums(const epf_step_ctx *ctx, const epf_sum *sum);

// The weight of a received token's one row, by token.
static inline float epf_recv_token_weight(const epf_route *route, int32_t recv_token) {
    const epf_recv_choice *recv_choices = epf_recv_choices_of(route, recv_token);
    float weight = 0.0f;
    for (int k = 0; k < route->topk; k++)
        if (recv_choices[k].row >= 0)
            weight += recv_choices[k].weight;
    return weight;
}

static inline float epf_choice_weight(const epf_route *route, const epf_sum *sum, int64_t token,
                                      int k) {
    return sum->weights ? sum->weights[token * sum->weights_stride + k]
                        : epf_choices_of(route, token)[k].weight;
}

#endif
