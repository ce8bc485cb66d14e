// Inputs that have broken other libraries. Besides holding the library to the reference, each case
// states its right result outright, which holds the reference to it too.
#include "trial.h"

#include "core/fp8.h"

#include <math.h>
#include <stdlib.h>

// Runs `check` with each layout, on a group of `experts` and no identity experts.
static void for_each_layout(int32_t experts, void (*check)(test_team *, epf_layout)) {
    test_team team;
    epf_group_config config = usual_config();
    config.experts = experts;
    config.identity_experts = 0;
    config.hidden = 2880;
    team_open(&team, config);
    for (int layout = EPF_LAYOUT_PADDED; layout <= EPF_LAYOUT_BY_TOKEN && worth_going_on();
         layout++)
        check(&team, (epf_layout)layout);
    team_close(&team);
}

static test_shape shape_in(epf_layout layout, int64_t tokens, int32_t topk, int64_t hidden) {
    test_shape shape = plain_shape(tokens, topk, hidden);
    shape.layout = layout;
    return shape;
}

static void expect_round_trip(test_team *team, const test_shape *shape) {
    test_trial *trial = trial_new(team, shape);
    size_t bytes = (size_t)(trial->tokens * shape->hidden * epf_dtype_bytes(shape->dtype));
    EXPECT(memcmp(trial->output->image, trial->input->image, bytes) == 0);
    trial_run(trial);
    trial_free(trial);
}

static void check_repeated_id(test_team *team, epf_layout layout) {
    test_shape shape = shape_in(layout, 1, 2, 64);
    shape.ids = (const int64_t[]){3, 3};
    shape.weights = (const float[]){0.5f, 0.5f};
    expect_round_trip(team, &shape);
}

static void repeated_id(void) {
    for_each_layout(4, check_repeated_id);
}

static void check_empty_choices(test_team *team, epf_layout layout) {
    test_shape shape = shape_in(layout, 2, 2, 64);
    shape.ids = (const int64_t[]){2, -1, -1, -1};
    shape.weights = (const float[]){1, NAN, NAN, INFINITY};
    test_trial *trial = trial_new(team, &shape);
    for (int at = 0; at < shape.hidden; at++) {
        epf_store_float(array_image(trial->input, 1), shape.dtype, at, NAN);
        EXPECT(((const uint16_t *)array_image(trial->output, 1))[at] == 0);
    }
    array_set_upload(&trial->arrays, ARRAY_INPUT);
    EXPECT(sum_over_ranks(trial->reference.received[me.rank]) == me.ranks);
    trial_run(trial);
    trial_free(trial);
}

static void empty_choices(void) {
    for_each_layout(4, check_empty_choices);
}

static void check_ids_out_of_range(test_team *team, epf_layout layout) {
    static const struct {
        int64_t id;
        const char *words;
    } bad[] = {{4, "4"}, {-2, "-2"}, {(INT64_C(1) << 32) + 3, "4294967299"}};
    for (size_t at = 0; at < EPF_COUNT_OF(bad); at++) {
        test_shape shape = shape_in(layout, 2, 2, 64);
        shape.ids = (const int64_t[]){1, bad[at].id, 3, 0};
        shape.wide_ids = bad[at].id > INT32_MAX;
        test_trial *trial = trial_new(team, &shape);
        EXPECT(trial->reference.expert_counts[3] == me.ranks);
        barrier();
        trial_calls(trial);
        EXPECT_SETTLED(team, EPF_ERROR_EXPERT_ID, bad[at].words);
        trial_verify(trial, ARRAY_INPUT);
        trial_free(trial);
    }
}

static void ids_out_of_range(void) {
    for_each_layout(4, check_ids_out_of_range);
}

// The lowest K ids stay.
static void check_crowded_map(test_team *team, epf_layout layout) {
    test_shape shape = shape_in(layout, 2, 2, 64);
    shape.ids = (const int64_t[]){0, 3, 1, 2};
    shape.map = true;
    test_trial *trial = trial_new(team, &shape);
    ((uint8_t *)array_image(trial->ids, 1))[3] = 1;
    trial->drops_ids = true;
    array_set_upload(&trial->arrays, ARRAY_INPUT);
    trial_run(trial);
    trial_free(trial);
}

static void crowded_map(void) {
    for_each_layout(4, check_crowded_map);
}

static void check_no_tokens(test_team *team, epf_layout layout) {
    static const int64_t counts[][2] = {{0, 5}, {1, 5}, {0, 0}, {1, 0}}; // rank 0's, the others'
    for (size_t at = 0; at < EPF_COUNT_OF(counts); at++) {
        test_shape shape = shape_in(layout, counts[at][1], 2, 64);
        shape.tokens[0] = counts[at][0];
        shape.ids = (const int64_t[]){0, 7, 1, 2, 3, 4, 5, 6, 0, 1};
        try_shape(team, &shape);
    }
}

static void no_tokens(void) {
    for_each_layout(8, check_no_tokens);
}

// Ranks past the second hold no expert, and have no received array at all.
static void check_fewer_experts_than_ranks(test_team *team, epf_layout layout) {
    test_shape shape = shape_in(layout, 5, 3, 256);
    shape.sum_dtype = shape.dtype;
    shape.quantization = EPF_QUANTIZE_FP8;
    shape.placement = PLACE_ARENA;
    try_shape(team, &shape);
}

static void fewer_experts_than_ranks(void) {
    for_each_layout(2, check_fewer_experts_than_ranks);
}

// Each block's largest code is FP8's largest, which a short block reaches only by its own scale.
static void expect_own_scales(const test_trial *trial) {
    int64_t hidden = trial->shape.hidden;
    for (int64_t row = 0; row < trial->rows; row++)
        for (int64_t begin = 0; trial->origins[row].source >= 0 && begin < hidden;
             begin += EPF_FP8_BLOCK) {
            const uint8_t *codes = array_image(trial->received, row);
            float largest = 0;
            for (int64_t at = begin; at < epf_min(begin + EPF_FP8_BLOCK, hidden); at++)
                largest = fmaxf(largest, fabsf(epf_fp8_to_float(codes[at])));
            EXPECT(largest == EPF_FP8_MAX);
        }
}

static void check_odd_hidden(test_team *team, epf_layout layout) {
    static const int64_t sizes[] = {2880, 136, 7};
    for (size_t at = 0; at < EPF_COUNT_OF(sizes); at++) {
        test_shape shape = shape_in(layout, 3, 1, sizes[at]);
        shape.ids = (const int64_t[]){7, 0, 4};
        shape.unit_weights = true;
        expect_round_trip(team, &shape);
        shape.quantization = EPF_QUANTIZE_FP8;
        shape.sum_dtype = shape.dtype;
        test_trial *trial = trial_new(team, &shape);
        expect_own_scales(trial);
        trial_run(trial);
        trial_free(trial);
    }
}

static void odd_hidden(void) {
    for_each_layout(8, check_odd_hidden);
}

static void check_zero_block(test_team *team, epf_layout layout) {
    for (int rule = EPF_QUANTIZE_FP8; rule <= EPF_QUANTIZE_FP8_POW2; rule++) {
        test_shape shape = shape_in(layout, 1, 1, 256);
        shape.ids = (const int64_t[]){0};
        shape.quantization = (epf_quantization)rule;
        shape.sum_dtype = shape.dtype;
        test_trial *trial = trial_new(team, &shape);
        memset(trial->input->image, 0, (size_t)EPF_FP8_BLOCK * epf_dtype_bytes(shape.dtype));
        array_set_upload(&trial->arrays, ARRAY_INPUT);
        int recv_tokens = trial->reference.received[me.rank];
        for (int row = 0; row < recv_tokens; row++)
            memset(array_image(trial->received, row), 0, EPF_FP8_BLOCK);
        array_want_anything(trial->scales);
        trial_run(trial);
        float *scales = array_fetch(trial->scales);
        for (int64_t row = 0; row < recv_tokens; row++)
            EXPECT(isnormal(scales[2 * row]));
        free(scales);
        trial_free(trial);
    }
}

static void zero_block(void) {
    for_each_layout(4, check_zero_block);
}

static void check_weights_keep_their_order(test_team *team, epf_layout layout) {
    test_shape shape = shape_in(layout, 1, 2, 64);
    shape.ids = (const int64_t[]){5, 2};
    shape.weights = (const float[]){0.3f, 0.7f};
    shape.returns_weights = true;
    test_trial *trial = trial_new(team, &shape);
    const float *returned = array_image(trial->returned_weights, 0);
    EXPECT(returned[0] == 0.3f && returned[1] == 0.7f);
    trial_run(trial);
    trial_free(trial);
}

static void weights_keep_their_order(void) {
    for_each_layout(8, check_weights_keep_their_order);
}

// Every trial's outputs start as NaN. Here they start as the previous results.
static void check_outputs_are_overwritten(test_team *team, epf_layout layout) {
    test_shape shape = shape_in(layout, 6, 3, 200);
    shape.spread = SPREAD_SPARSE;
    shape.receipt = RECEIPT_NONE;
    test_trial *trial = trial_new(team, &shape);
    trial_run(trial);
    trial_run(trial);
    trial_free(trial);
}

static void outputs_are_overwritten(void) {
    for_each_layout(8, check_outputs_are_overwritten);
}

const exchange_case edge_cases[] = {
    EXCHANGE_CASE(repeated_id, EACH_REGIME, 2),
    EXCHANGE_CASE(empty_choices, EACH_REGIME, 2),
    EXCHANGE_CASE(ids_out_of_range, EACH_REGIME, 2),
    EXCHANGE_CASE(crowded_map, EACH_REGIME, 2),
    EXCHANGE_CASE(no_tokens, EACH_REGIME, 3),
    EXCHANGE_CASE(fewer_experts_than_ranks, EACH_REGIME, 3),
    EXCHANGE_CASE(odd_hidden, EACH_REGIME, 2),
    EXCHANGE_CASE(zero_block, EACH_REGIME, 2),
    EXCHANGE_CASE(weights_keep_their_order, EACH_REGIME | WHOLE_CALLS, 2),
    EXCHANGE_CASE(outputs_are_overwritten, EACH_REGIME, 2),
    {0},
};
