// What a row holds after dispatch, and after combine.
#include "reference/exchange.h"

#include "core/fp8.h"

#include <math.h>
#include <stdlib.h>

int32_t reference_scale_count(epf_quantization quantization, int64_t hidden) {
    int64_t blocks = quantization == EPF_QUANTIZE_NONE ? 0 : epf_div_up(hidden, EPF_FP8_BLOCK);
    return (int32_t)(quantization == EPF_QUANTIZE_FP8_UE8M0 ? epf_div_up(blocks, 4) : blocks);
}

void reference_quantize(const void *row, epf_dtype dtype, int64_t hidden,
                        epf_quantization quantization, uint8_t *codes, void *scales) {
    memset(scales, 0, (size_t)reference_scale_count(quantization, hidden) * 4);
    for (int64_t begin = 0; begin < hidden; begin += EPF_FP8_BLOCK) {
        int64_t end = epf_min(begin + EPF_FP8_BLOCK, hidden);
        float amax = 0;
        for (int64_t at = begin; at < end; at++) {
            float magnitude = fabsf(epf_load_float(row, dtype, at));
            if (isfinite(magnitude) && magnitude > amax)
                amax = magnitude;
        }
        epf_fp8_scale scale = epf_fp8_block_scale(amax, quantization != EPF_QUANTIZE_FP8);
        for (int64_t at = begin; at < end; at++)
            codes[at] = epf_float_to_fp8(epf_load_float(row, dtype, at) * scale.multiplier);
        if (quantization == EPF_QUANTIZE_FP8_UE8M0)
            ((uint8_t *)scales)[begin / EPF_FP8_BLOCK] = epf_ue8m0(scale.stored);
        else
            ((float *)scales)[begin / EPF_FP8_BLOCK] = scale.stored;
    }
}

typedef struct token_sum {
    const reference_exchange *exchange;
    const reference_sum *sum;
    int home;
    int64_t token;
    float *total, *partial, *of_node; // [hidden] each
    void *scratch;                    // a row
} token_sum;

static void add_row(const reference_sum *sum, float *total, float weight, const void *row) {
    for (int64_t at = 0; row && at < sum->hidden; at++)
        total[at] = fmaf(weight, epf_load_float(row, sum->dtype, at), total[at]);
}

// Adds a row that goes home, and so may be quantised.
static void add_sent_row(const reference_sum *sum, float *total, float weight, const void *row) {
    if (!sum->fp8) {
        add_row(sum, total, weight, row);
        return;
    }
    uint8_t *codes = reference_alloc(sum->hidden, 1);
    float *scales =
        reference_alloc(reference_scale_count(EPF_QUANTIZE_FP8, sum->hidden), sizeof *scales);
    reference_quantize(row, sum->dtype, sum->hidden, EPF_QUANTIZE_FP8, codes, scales);
    for (int64_t at = 0; at < sum->hidden; at++)
        total[at] =
            fmaf(weight * scales[at / EPF_FP8_BLOCK], epf_fp8_to_float(codes[at]), total[at]);
    free(codes);
    free(scales);
}

static void round_row(const reference_sum *sum, const float *total, void *row) {
    for (int64_t at = 0; at < sum->hidden; at++)
        epf_store_float(row, sum->dtype, at, total[at]);
}

static int64_t choice_of(const token_sum *state, int k) {
    return state->token * state->exchange->topk + k;
}

static int rank_of(const token_sum *state, int k) {
    return reference_rank_of(state->exchange, state->home, choice_of(state, k));
}

static void add_result(const token_sum *state, float *total, int k) {
    const reference_sum *sum = state->sum;
    reference_origin origin = {state->home, (int32_t)state->token, k};
    int rank = rank_of(state, k);
    int64_t row = reference_row_of(state->exchange, state->home, choice_of(state, k));
    float weight =
        sum->weights ? sum->weights[k] : reference_row_weight(state->exchange, rank, origin);
    (sum->reduction == EPF_REDUCE_INVARIANT ? add_sent_row : add_row)(
        sum, total, sum->unweighted ? 1.0f : weight,
        sum->result(sum->context, rank, row, origin, state->scratch));
}

static void add_identity(const token_sum *state, int k) {
    const reference_sum *sum = state->sum;
    if (!reference_is_identity(state->exchange, state->home, choice_of(state, k)))
        return;
    float weight = sum->weights
                       ? sum->weights[k]
                       : reference_weight_of(state->exchange, state->home, choice_of(state, k));
    add_row(sum, state->total, weight, sum->identity);
}

// Adds the row that `rank` sends, if it sends one.
static bool add_partial_sum(const token_sum *state, float *total, int rank) {
    bool by_token = state->exchange->layout == EPF_LAYOUT_BY_TOKEN;
    int terms = 0;
    for (int k = 0; k < state->exchange->topk; k++) {
        if (rank_of(state, k) != rank || (by_token && terms > 0))
            continue;
        if (terms++ == 0)
            memset(state->partial, 0, (size_t)state->sum->hidden * sizeof(float));
        add_result(state, state->partial, k);
    }
    if (terms == 0)
        return false;
    round_row(state->sum, state->partial, state->scratch);
    add_sent_row(state->sum, total, 1.0f, state->scratch);
    return true;
}

// Whether `k` is the token's highest choice on its rank, or on its node.
static bool is_highest(const token_sum *state, int k, bool on_node) {
    const int32_t *nodes = state->exchange->nodes;
    int rank = rank_of(state, k);
    for (int later = k + 1; rank >= 0 && later < state->exchange->topk; later++) {
        int other = rank_of(state, later);
        if (other >= 0 && (on_node ? nodes[other] == nodes[rank] : other == rank))
            return false;
    }
    return rank >= 0;
}

// Adds the row that `node` sends home, if it sends one.
static void add_node_sum(const token_sum *state, int node) {
    const reference_exchange *exchange = state->exchange;
    bool sends = false, topk_order = state->sum->topk_order;
    for (int rank = 0; !topk_order && rank < exchange->ranks; rank++)
        if (exchange->nodes[rank] == node)
            sends |= add_partial_sum(state, state->of_node, rank);
    for (int k = 0; topk_order && k < exchange->topk; k++)
        if (is_highest(state, k, false) && exchange->nodes[rank_of(state, k)] == node)
            sends |= add_partial_sum(state, state->of_node, rank_of(state, k));
    if (!sends)
        return;
    round_row(state->sum, state->of_node, state->scratch);
    add_row(state->sum, state->total, 1.0f, state->scratch);
    memset(state->of_node, 0, (size_t)state->sum->hidden * sizeof(float));
}

static void add_addends(const token_sum *state) {
    add_row(state->sum, state->total, 1.0f, state->sum->addends[0]);
    add_row(state->sum, state->total, 1.0f, state->sum->addends[1]);
}

// Adds the row that stands at `k` in top-k order, if one does.
static void add_sum_at(const token_sum *state, int k) {
    const reference_exchange *exchange = state->exchange;
    if (!is_highest(state, k, exchange->relays))
        return;
    if (exchange->relays)
        add_node_sum(state, exchange->nodes[rank_of(state, k)]);
    else
        add_partial_sum(state, state->total, rank_of(state, k));
}

void reference_combine(const reference_exchange *exchange, const reference_sum *sum, int rank,
                       int64_t token, void *output) {
    float *memory = reference_alloc(4 * sum->hidden, sizeof *memory);
    token_sum state = {exchange,
                       sum,
                       rank,
                       token,
                       memory,
                       memory + sum->hidden,
                       memory + 2 * sum->hidden,
                       memory + 3 * sum->hidden};
    bool invariant = sum->reduction == EPF_REDUCE_INVARIANT;
    if (sum->topk_order)
        add_addends(&state);
    for (int peer = 0; !invariant && !sum->topk_order && peer < exchange->ranks; peer++) {
        // There are no more nodes than ranks.
        if (exchange->relays)
            add_node_sum(&state, peer);
        else
            add_partial_sum(&state, state.total, peer);
    }
    for (int k = 0; k < exchange->topk; k++) {
        if (invariant && rank_of(&state, k) >= 0)
            add_result(&state, state.total, k);
        if (!invariant && sum->topk_order)
            add_sum_at(&state, k);
        add_identity(&state, k);
    }
    if (!sum->topk_order)
        add_addends(&state);
    round_row(sum, state.total, output);
    free(memory);
}
