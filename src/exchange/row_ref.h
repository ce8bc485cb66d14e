// Where a step's rows lie, and which of them a sum takes: for both back ends and the network.
#ifndef EPF_EXCHANGE_ROW_REF_H
#define EPF_EXCHANGE_ROW_REF_H

#include "exchange/step.h"

// A row and its scales.
typedef struct epf_row_ref {
    char *row, *scales;
    int64_t scale_stride;
} epf_row_ref;

// What the payload lacks is NULL.
EPF_INLINE epf_row_ref epf_array_row(const epf_payload *payload, epf_rows rows,
                                     const epf_scales *scales, int32_t row) {
    epf_row_ref ref = {payload->data_bytes ? epf_row(rows, row) : NULL,
                       scales->data ? epf_scale_row(scales, row) : NULL, scales->column_stride};
    return ref;
}

EPF_INLINE epf_row_ref epf_input_row(const epf_payload *payload, int32_t token) {
    return epf_array_row(payload, payload->input, &payload->input_scales, token);
}

EPF_INLINE epf_row_ref epf_output_row(const epf_payload *payload, int32_t row) {
    return epf_array_row(payload, payload->output, &payload->output_scales, row);
}

EPF_INLINE epf_row_ref epf_window_row(const epf_payload *payload, char *slot) {
    epf_row_ref ref = {slot, slot + payload->scales_offset, payload->scale_bytes};
    return ref;
}

// A row of the output of the rank that has `segment`, and sent that descriptor.
EPF_INLINE epf_row_ref epf_zero_copy_row(const epf_payload *payload, const epf_zero_copy *zero_copy,
                                         char *segment, int32_t row) {
    epf_rows rows = {segment + zero_copy->rows, zero_copy->row_stride};
    epf_scales scales = {zero_copy->scales ? segment + zero_copy->scales : NULL,
                         zero_copy->scale_row_stride, zero_copy->scale_column_stride,
                         zero_copy->scale_expert_stride, (int32_t)zero_copy->expert_rows};
    return epf_array_row(payload, rows, &scales, row);
}

EPF_INLINE int epf_payload_bytes(const epf_payload *payload) {
    return payload->data_bytes + payload->scale_count * payload->scale_bytes;
}

// The same in a window, with the gap before the scales.
EPF_INLINE int epf_window_row_bytes(const epf_payload *payload) {
    return payload->scale_count
               ? payload->scales_offset + payload->scale_count * payload->scale_bytes
               : payload->data_bytes;
}

// Whether the step's received array has a row for each received token, and not for each choice.
EPF_INLINE bool epf_rows_are_recv_tokens(const epf_step *step) {
    return step->by_recv_token || step->route.layout == EPF_LAYOUT_BY_TOKEN;
}

// Whether that array has rows that only align an expert's first.
EPF_INLINE bool epf_has_gaps(const epf_step *step) {
    return step->route.layout == EPF_LAYOUT_PACKED && step->route.alignment > 1 &&
           !step->by_recv_token;
}

// In high throughput: the row of an own choice in the received array of its expert's `rank`.
EPF_INLINE int32_t epf_remote_row(const epf_step *step, int rank, const epf_choice *choice) {
    return epf_rows_are_recv_tokens(step) ? step->route.remote_tokens[rank] + choice->position
                                          : step->route.remote_rows[choice->expert] + choice->index;
}

// In place: where the result of an own choice lies, in the segment of its expert's rank.
EPF_INLINE char *epf_result_slot(const epf_comm *comm, const epf_sum *sum, int parity,
                                 const epf_choice *choice) {
    int32_t slot = comm->rank * comm->max_tokens + choice->position;
    return epf_dispatch_rows_of(comm, parity & 1) + (int64_t)slot * sum->wire_bytes;
}

// ---- The terms of a sum, as epf_sum describes them ----

typedef struct epf_weighted_row {
    const char *data;
    float weight;
} epf_weighted_row;

typedef struct epf_sum_terms {
    int32_t count;
    epf_weighted_row rows[EPF_MAX_TOPK + 2]; // the choices, and the addends
} epf_sum_terms;

EPF_INLINE void epf_add_term(epf_sum_terms *terms, const char *row, float weight) {
    terms->rows[terms->count].data = row;
    terms->rows[terms->count++].weight = weight;
}

EPF_INLINE void epf_add_addends(const epf_sum *sum, int64_t token, epf_sum_terms *terms) {
    for (int at = 0; at < 2; at++)
        if (sum->addends[at].data)
            epf_add_term(terms, epf_row(sum->addends[at], token), 1.0f);
}

// Whether a token's choice `k` is sent, and is its highest for that rank.
EPF_INLINE bool epf_is_last_on_rank(const epf_comm *comm, const epf_choice *choices, int topk,
                                    int k) {
    int rank = epf_destination_of(comm, choices[k].expert);
    for (int later = k + 1; later < topk; later++)
        if (epf_destination_of(comm, choices[later].expert) == rank)
            return false;
    return rank >= 0;
}

EPF_INLINE float epf_choice_weight(const epf_route *route, const epf_sum *sum, int64_t token,
                                   int k) {
    return sum->weights ? sum->weights[token * sum->weights_stride + k]
                        : epf_choices_of(route, token)[k].weight;
}

// The weight of a received token's one row, by token.
EPF_INLINE float epf_recv_token_weight(const epf_route *route, int64_t recv_token) {
    const epf_recv_choice *recv_choices = epf_recv_choices_of(route, recv_token);
    float weight = 0.0f;
    for (int k = 0; k < route->topk; k++)
        if (recv_choices[k].row >= 0)
            weight += recv_choices[k].weight;
    return weight;
}

// Adds the terms of the one row that a received token sends home.
EPF_INLINE void epf_add_local_terms(const epf_step *step, const epf_sum *sum, int64_t recv_token,
                                    epf_sum_terms *terms) {
    const epf_recv_choice *recv_choices = epf_recv_choices_of(&step->route, recv_token);
    if (epf_rows_are_recv_tokens(step)) {
        epf_add_term(terms, epf_row(sum->input, recv_token),
                     sum->weighted ? epf_recv_token_weight(&step->route, recv_token) : 1.0f);
        return;
    }
    for (int k = 0; k < step->route.topk; k++)
        if (recv_choices[k].row >= 0)
            epf_add_term(terms, epf_row(sum->input, recv_choices[k].row),
                         sum->weighted ? recv_choices[k].weight : 1.0f);
}

#endif
