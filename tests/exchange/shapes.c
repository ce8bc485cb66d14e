// Drawing groups and shapes, and naming them. Each draw is a statement of its own, since the order
// in which an initialiser's parts are evaluated is the compiler's choice.
#include "trial.h"

#include "core/dtype.h"
#include "group/protocol.h"
#include "support/random.h"

#include <inttypes.h>
#include <stdio.h>

void set_tokens(test_shape *shape, int64_t tokens) {
    for (int at = 0; at < TOKEN_COUNTS; at++)
        shape->tokens[at] = tokens;
}

int64_t tokens_of(const test_shape *shape, int rank) {
    return shape->tokens[rank % TOKEN_COUNTS];
}

test_shape plain_shape(int64_t tokens, int32_t topk, int64_t hidden) {
    test_shape shape = {.regime = me.regime, .topk = topk, .dtype = EPF_BFLOAT16, .hidden = hidden};
    shape.seed = shape.row_seed = shape.form_seed = random_bits(&me.random) >> 32;
    set_tokens(&shape, tokens);
    return shape;
}

static epf_dtype draw_float_type(void) {
    return (epf_dtype)DRAW_FROM(EPF_BFLOAT16, EPF_BFLOAT16, EPF_FLOAT16, EPF_FLOAT32);
}

epf_group_config draw_config(void) {
    epf_group_config config = usual_config();
    int64_t ranks = me.ranks;
    config.experts = (int32_t)(one_in(3)   ? DRAW_FROM(1, 3, 64, 160, 256, 512, EPF_MAX_EXPERTS)
                               : one_in(2) ? ranks * draw(1, 8)
                                           : draw(ranks, 12 * ranks));
    config.identity_experts = (int32_t)DRAW_FROM(0, 0, 1, 5);
    config.max_topk = (int32_t)DRAW_FROM(2, 8, 8, 10, EPF_MAX_TOPK);
    config.dtype = draw_float_type();
    config.hidden = DRAW_FROM(136, 1024, 2880, 4096, 7168);
    config.max_tokens = DRAW_FROM(1, 7, 32, 128, 200);
    config.max_statistics = (int32_t)DRAW_FROM(0, 5, 300);
    config.invariant = !one_in(4);
    config.sms = (int32_t)DRAW_FROM(0, 0, 1, 3, 12);
    config.node = (int32_t)DRAW_FROM(0, 0, 2, 3);
    // From a window that holds a token or two a round to one that holds any batch.
    int64_t row_bytes = config.hidden * epf_dtype_bytes(config.dtype) + 1024;
    int64_t least = EPF_ROUND_BUFFERS * epf_max(ranks, config.max_topk) * row_bytes;
    config.window_bytes = (size_t)epf_min(least * DRAW_FROM(1, 5, 40, 200), 32 << 20);
    config.arena_bytes = 128 << 20;
    return config;
}

static int64_t draw_hidden(int64_t most) {
    int64_t hidden = one_in(3)   ? most
                     : one_in(2) ? DRAW_FROM(1, 7, 8, 64, 128, 136, 256, 512, 640, 2048, 2880)
                     : one_in(2) ? 16 * draw(1, 80)
                                 : draw(1, 700);
    return epf_min(hidden, most);
}

void draw_rows(const test_team *team, test_shape *shape) {
    shape->row_seed = random_bits(&me.random) >> 32;
    bool opaque = one_in(6);
    epf_dtype type = draw_float_type();
    shape->dtype = opaque ? EPF_BYTE : type;
    shape->quantization = !opaque && one_in(2) ? (epf_quantization)draw(1, 3) : EPF_QUANTIZE_NONE;
    bool scaled = opaque ? !one_in(4) : !shape->quantization && one_in(8);
    shape->scale_count = scaled ? (int32_t)draw(1, 17) : 0;
    shape->scale_dtype =
        scaled ? (epf_dtype)DRAW_FROM(EPF_BYTE, EPF_FLOAT16, EPF_FLOAT32, EPF_INT32) : 0;
    shape->column_major = one_in(2);
    shape->sum_dtype = opaque || shape->quantization || one_in(2) ? type : EPF_DTYPE_NONE;
    int64_t room = team->config.hidden * epf_dtype_bytes(team->config.dtype) - (scaled ? 96 : 0);
    shape->hidden = draw_hidden(room / bytes_of(type));

    bool may_be_invariant = shape->layout != EPF_LAYOUT_BY_TOKEN &&
                            (team->config.invariant || shape->regime == EPF_HIGH_THROUGHPUT);
    shape->reduction = may_be_invariant && one_in(3) ? EPF_REDUCE_INVARIANT : EPF_REDUCE_AT_EXPERTS;
    shape->unweighted = one_in(3);
    shape->late_weights = shape->reduction == EPF_REDUCE_INVARIANT && one_in(2);
    shape->identity = one_in(2);
    shape->topk_order = one_in(4);
    shape->fp8_combine = shape->regime == EPF_LOW_LATENCY && one_in(4);
    shape->addends = one_in(2) ? (unsigned)draw(1, 3) : 0;
    shape->backward = !me.way->lockstep && one_in(4);
    shape->frozen_last_rank = one_in(3);
    shape->wild = !shape->backward && one_in(3);
}

static void draw_tokens(const test_team *team, test_shape *shape, int64_t elements) {
    int64_t most = shape->regime == EPF_LOW_LATENCY ? team->config.max_tokens : 3000;
    most = epf_min(most, epf_max(elements / (shape->topk * epf_max(shape->hidden, 32)), 2));
    most = one_in(4) ? draw(1, epf_min(most, 8)) : most;
    set_tokens(shape, most);
    bool uneven = !one_in(3);
    for (int at = 0; uneven && at < TOKEN_COUNTS; at++)
        shape->tokens[at] = one_in(5) ? 0 : one_in(3) ? most : draw(1, most);
}

static void draw_routing(const test_team *team, test_shape *shape, int64_t elements) {
    int64_t local_experts = epf_div_up(team->config.experts, me.ranks);
    shape->spread = one_in(2) ? (id_spread)draw(SPREAD_SPARSE, SPREAD_IDLE_RANK) : SPREAD_EVEN;
    // Padding and gaps multiply the rows by the number of local experts.
    if (shape->layout == EPF_LAYOUT_PADDED && local_experts > 8 &&
        shape->spread == SPREAD_ONE_EXPERT)
        shape->spread = SPREAD_EVEN;
    int64_t rows_each = epf_max(4 * elements / epf_max(local_experts * shape->hidden, 1), 1);
    shape->alignment = (int32_t)DRAW_FROM(0, 1, 3, 4, 16, 128);
    shape->alignment = (int32_t)epf_min(shape->alignment, rows_each);
    shape->slack = one_in(2) ? (int32_t)epf_min(9, rows_each) : 0;
    if (shape->layout == EPF_LAYOUT_PADDED && rows_each < 2)
        shape->hidden = epf_max(2 * elements / local_experts, 1);
    shape->map = one_in(5);
    shape->wide_ids = one_in(2);
    shape->bad_ids = !shape->map && one_in(10);
    shape->unit_weights = one_in(8);
    shape->statistics = one_in(2) ? (int32_t)draw(0, team->config.max_statistics) : 0;
    shape->receipt = (receipt_fields)draw(RECEIPT_ALL, RECEIPT_NONE);
}

test_shape draw_shape(const test_team *team, epf_regime regime, int64_t elements) {
    int32_t most_topk = team->config.max_topk;
    test_shape shape = plain_shape(0, most_topk, 0);
    shape.regime = regime;
    shape.layout = (epf_layout)draw(EPF_LAYOUT_PADDED, EPF_LAYOUT_BY_TOKEN);
    shape.topk = one_in(2) ? most_topk : (int32_t)draw(1, most_topk);
    shape.sms = (int32_t)DRAW_FROM(0, 0, 0, 1, 2, 7);
    shape.spacing =
        one_in(2) ? SPACING_DENSE : (row_spacing)draw(SPACING_STRIDED, SPACING_UNALIGNED);
    shape.placement = (row_placement)draw(PLACE_ORDINARY, PLACE_MIXED);
    draw_rows(team, &shape);
    draw_routing(team, &shape, elements);
    draw_tokens(team, &shape, elements);
    shape.halves = one_in(2);
    shape.one_launch = regime == EPF_LOW_LATENCY && one_in(2);
    shape.plain_copies = one_in(3);
    if (!me.way->lockstep) {
        shape.measures = one_in(5);
        shape.prepares = one_in(4);
        shape.returns_weights = one_in(4);
    }
    return shape;
}

int64_t ample_capacity(const test_team *team, const test_shape *shape) {
    int64_t tokens = 0;
    for (int rank = 0; rank < me.ranks; rank++)
        tokens += tokens_of(shape, rank);
    int64_t gaps = epf_div_up(team->config.experts, me.ranks) * shape->alignment;
    return 1 + (shape->layout == EPF_LAYOUT_BY_TOKEN ? tokens : tokens * shape->topk) +
           (shape->layout == EPF_LAYOUT_PACKED ? gaps : 0);
}

#define WORD(shape, flag) ((shape)->flag ? " " #flag : "")

void announce(const test_team *team, const test_shape *shape) {
    static const char *const layouts[] = {"padded", "packed", "by_token"};
    static const char *const spreads[] = {"even", "sparse", "one_rank", "one_expert", "idle_rank"};
    static const char *const spacings[] = {"dense", "strided", "unaligned"};
    static const char *const placements[] = {"ordinary", "arena", "mixed"};
    static const char *const quantizations[] = {"", " fp8", " fp8_pow2", " fp8_ue8m0"};
    const epf_group_config *config = &team->config;
    char tokens[TOKEN_COUNTS * 22] = "";
    for (int rank = 0, used = 0; rank < epf_min(me.ranks, TOKEN_COUNTS); rank++)
        used += snprintf(tokens + used, sizeof tokens - (size_t)used, "%s%" PRId64, rank ? "," : "",
                         shape->tokens[rank]);
    doing("shape %" PRIu64 ": %s %s T=%s K=%d H=%" PRId64 " %s%s scales=%dx%d%s align=%d sms=%d "
          "%s %s %s; sum %s%s%s%s%s addends=%u%s%s;%s%s%s%s%s%s%s%s%s%s%s%s%s%s%s; group E=%d+%d "
          "K=%d "
          "H=%" PRId64 " %s M=%" PRId64 " window=%zu sms=%d nodes=%d",
          shape->seed, shape->regime == EPF_LOW_LATENCY ? "ll" : "ht", layouts[shape->layout],
          tokens, shape->topk, shape->hidden, epf_dtype_name(shape->dtype),
          quantizations[shape->quantization], shape->scale_count,
          epf_dtype_bytes(shape->scale_dtype), WORD(shape, column_major), shape->alignment,
          shape->sms, spreads[shape->spread], spacings[shape->spacing],
          placements[shape->placement],
          shape->sum_dtype ? epf_dtype_name(shape->sum_dtype) : "of the received rows",
          shape->reduction ? " invariant" : "", WORD(shape, unweighted), WORD(shape, late_weights),
          WORD(shape, identity), shape->addends, WORD(shape, topk_order), WORD(shape, fp8_combine),
          WORD(shape, one_launch), WORD(shape, in_place), WORD(shape, results_in_place),
          WORD(shape, map), WORD(shape, wide_ids), WORD(shape, bad_ids), WORD(shape, unit_weights),
          WORD(shape, wild), WORD(shape, cached), WORD(shape, measures), WORD(shape, prepares),
          WORD(shape, halves), WORD(shape, returns_weights), WORD(shape, backward),
          WORD(shape, plain_copies), config->experts, config->identity_experts, config->max_topk,
          config->hidden, epf_dtype_name(config->dtype), config->max_tokens, config->window_bytes,
          config->sms, team->info.nodes);
}
