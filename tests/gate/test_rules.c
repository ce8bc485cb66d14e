// Gating on rows whose answers are known beforehand, and the calls that it refuses.
#include "core/dtype.h"
#include "gate/fixture.h"

#include <math.h>

#define WIDTH 8
#define EIGHT(value)                                                                               \
    { value, value, value, value, value, value, value, value }
#define SIGMOID .score = EPF_SCORE_SIGMOID
#define SOFTPLUS .score = EPF_SCORE_SQRT_SOFTPLUS
#define TOP2 .group_score = EPF_GROUP_SCORE_TOP2
#define THIRD (1.0f / 3)

typedef struct known_row {
    gate_model model;
    float logits[WIDTH];
    float bias[WIDTH]; // or the experts' scales
    int64_t ids[WIDTH];
    float weights[WIDTH];
} known_row;

// clang-format off
static const known_row known_rows[] = {
    {{"all NaN", .rule = {.experts = 8, .topk = 3, .renormalize = true}},
     EIGHT(NAN), .ids = {0, 1, 2}, .weights = {0, 0, 0}},
    {{"all NaN, in groups", .biased = true,
      .rule = {.experts = 8, .topk = 3, .groups = 4, .keep_groups = 2, TOP2, SIGMOID}},
     EIGHT(NAN), .ids = {0, 1, 2}, .weights = {0, 0, 0}},
    {{"all +inf", .rule = {.experts = 8, .topk = 3}},
     EIGHT(INFINITY), .ids = {0, 1, 2}, .weights = {0.125f, 0.125f, 0.125f}},
    {{"all +inf, softplus", .rule = {.experts = 8, .topk = 3, SOFTPLUS, .renormalize = true}},
     EIGHT(INFINITY), .ids = {0, 1, 2}, .weights = {THIRD, THIRD, THIRD}},
    {{"all -inf", .rule = {.experts = 8, .topk = 3, .renormalize = true}},
     EIGHT(-INFINITY), .ids = {0, 1, 2}, .weights = {THIRD, THIRD, THIRD}},
    {{"softmax skips NaN", .rule = {.experts = 4, .topk = 2, .renormalize = true}},
     {NAN, 1, 2, 3}, .ids = {3, 2}, .weights = {0.7311f, 0.2689f}},
    {{"NaN ranks below -inf", .rule = {.experts = 4, .topk = 4}},
     {-NAN, -INFINITY, NAN, 0}, .ids = {3, 1, 0, 2}, .weights = {1, 0, 0, 0}},
    {{"both zeros tie", .rule = {.experts = 4, .topk = 3}},
     {-0.0f, 0.0f, -0.0f, 0.0f}, .ids = {0, 1, 2}, .weights = {0.25f, 0.25f, 0.25f}},
    {{"a dropped group never wins", .biased = true,
      .rule = {.experts = 4, .topk = 2, .groups = 2, .keep_groups = 1, SIGMOID}},
     {0}, {-1, -1, -2, -2}, {0, 1}, {0.5f, 0.5f}},
    {{"nor does it beat a NaN", .rule = {.experts = 4, .topk = 2, .groups = 2, .keep_groups = 1}},
     {0, 0, NAN, 100}, .ids = {3, 2}, .weights = {1, 0}},
    {{"groups by their best two", .biased = true,
      .rule = {.experts = 4, .topk = 1, .groups = 2, .keep_groups = 1, TOP2, SIGMOID}},
     {0}, {0.4f, -0.4f, 0.2f, 0.2f}, {2}, {0.5f}},
    {{"groups by their best",
      .rule = {.experts = 8, .topk = 1, .groups = 4, .keep_groups = 1, SIGMOID}},
     {0, 0, 5}, .ids = {2}, .weights = {0.9933f}},
    {{"one expert a group", .biased = true,
      .rule = {.experts = 4, .topk = 2, .groups = 4, .keep_groups = 2, TOP2, SIGMOID}},
     {0}, {-3, -1, -4, -2}, {1, 3}, {0.5f, 0.5f}},
    {{"a bias that swamps the score", .biased = true,
      .rule = {.experts = 2, .topk = 2, SIGMOID, .renormalize = true}},
     {-17, -18}, {12, 12}, {0, 1}, {0.7311f, 0.2689f}},
    {{"scores that underflow", .rule = {.experts = 2, .topk = 2, SIGMOID, .renormalize = true}},
     {-200, -200}, .ids = {0, 1}, .weights = {0, 0}},
    {{"softplus far below zero", .rule = {.experts = 2, .topk = 2, SOFTPLUS, .renormalize = true}},
     {-102, -100}, .ids = {1, 0}, .weights = {0.7311f, 0.2689f}},
    {{"a tie", .rule = {.experts = 4, .topk = 1, .renormalize = true}},
     {1, 3, 3, 0}, .ids = {1}, .weights = {1}},
    {{"saturated scores rank by logit", .rule = {.experts = 2, .topk = 1, SIGMOID}},
     {20, 30}, .ids = {1}, .weights = {1}},
    {{"a bias of -inf masks", .biased = true, .rule = {.experts = 4, .topk = 2, SIGMOID}},
     {9, 0, 9, 0}, {-INFINITY, 0, NAN, 0}, {1, 3}, {0.5f, 0.5f}},
    {{"epsilon", .rule = {.experts = 4, .topk = 2, .renormalize = true, .epsilon = 0.5f}},
     {0}, .ids = {0, 1}, .weights = {0.25f, 0.25f}},
    {{"min_sum", .rule = {.experts = 4, .topk = 1, .renormalize = true, .min_sum = 0.5f}},
     {0}, .ids = {0}, .weights = {0.5f}},
    {{"scales come last", .scales_experts = true,
      .rule = {.experts = 4, .topk = 2, .renormalize = true, .scale = 3}},
     {0, 1, 0, 1}, {9, 2, 9, -4}, {1, 3}, {3, -6}},
    {{"given ids", .rule = {.experts = 4, .topk = 6, .ids_given = true, .ids_dtype = EPF_INT64,
                            SIGMOID, .renormalize = true}},
     {0, 9, 9, 0}, .ids = {3, -1, 3, 4, 0x100000001, 0}, .weights = {THIRD, 0, THIRD, 0, 0, THIRD}},
};
// clang-format on

// The known row stands between two ordinary ones, which the reference checks too.
static fixture run_known_row(const known_row *row, epf_dtype dtype, int skew) {
    gate_model model = row->model;
    model.rule.tokens = 3;
    model.rule.logits_dtype = dtype;
    fixture call = fixture_create(&model, skew);
    for (int id = 0; id < model.rule.experts; id++) {
        fixture_set(&call, GATE_BIAS, 0, id, row->bias[id]);
        fixture_set(&call, GATE_EXPERT_SCALE, 0, id, row->bias[id]);
        for (int token = 0; token < 3; token++)
            fixture_set(&call, GATE_LOGITS, token, id,
                        token == 1 ? row->logits[id] : (float)id / 4);
    }
    for (int k = 0; k < model.rule.topk; k++)
        fixture_set_id(&call, 1, k, row->ids[k]);
    fixture_run(&call);
    return call;
}

static void known_rows_give_their_answers(void) {
    for (const known_row *row = known_rows; row < known_rows + EPF_COUNT_OF(known_rows); row++) {
        for (int variant = 0; variant < 6; variant++) {
            fixture call = run_known_row(row, (epf_dtype)(EPF_FLOAT32 + variant / 2), variant % 2);
            for (int k = 0; k < row->model.rule.topk; k++)
                CHECK_THAT(fixture_id(&call, 1, k) == row->ids[k] &&
                               fabsf(fixture_weight(&call, 1, k) - row->weights[k]) < 1e-4f,
                           "%s, variant %d: choice %d is expert %d with weight %g", row->model.name,
                           variant, k, (int)fixture_id(&call, 1, k), fixture_weight(&call, 1, k));
            fixture_destroy(&call);
        }
    }
}

static void logits_one_step_apart_do_not_tie(void) {
    gate_model model = {.rule = {.tokens = 2, .experts = 256, .topk = 8}};
    fixture call = fixture_create(&model, 0);
    for (int id = 0; id < 256; id++) {
        fixture_set(&call, GATE_LOGITS, 0, id, epf_bits_float(epf_float_bits(1) + (uint32_t)id));
        fixture_set(&call, GATE_LOGITS, 1, id, epf_bits_float((uint32_t)id));
    }
    fixture_run(&call);
    for (int k = 0; k < 8; k++)
        CHECK(fixture_id(&call, 0, k) == 255 - k && fixture_id(&call, 1, k) == 255 - k);
    fixture_destroy(&call);
}

static void the_reference_finds_wrong_answers(void) {
    float logits[] = {3, 0, 2, 2, 1, 1};
    int32_t ids[2];
    float weights[2];
    gate_model model = {
        .rule = {
            .tokens = 1, .experts = 6, .topk = 2, .groups = 3, .keep_groups = 2, TOP2, SIGMOID}};
    epf_gate_args args = gate_model_args(&model, (void *[]){logits, NULL, NULL, weights, ids});
    static const int32_t answers[][2] = {{0, 2}, {2, 0}, {0, 3}, {0, 0}, {0, 4}, {2, 3}, {0, 6}};
    for (size_t at = 0; at < EPF_COUNT_OF(answers); at++) {
        for (int k = 0; k < 2; k++) {
            ids[k] = answers[at][k];
            weights[k] = 1 / (1 + expf(-logits[ids[k] % 6]));
        }
        // The groups score 1.45, 1.76 and 1.46, so the best expert is out.
        CHECK_THAT((reference_gate_fault(&args) == NULL) == (at == 5), "answer %zu", at);
    }
    ids[0] = 2, ids[1] = 3;
    weights[0] = weights[1] = 1.00003f / (1 + expf(-2));
    CHECK(reference_gate_fault(&args) != NULL);
}

static void no_tokens_need_no_arrays(void) {
    epf_gate_args args = {.size = sizeof args, .backend = test_backend, .experts = 8, .topk = 2};
    CHECK_OK(epf_gate(&args, NULL));
    args.topk = 9;
    CHECK_FAILS(epf_gate(&args, NULL), EPF_ERROR_ARGUMENT, "topk is 9");
}

#define REFUSES(change, words)                                                                     \
    do {                                                                                           \
        epf_gate_args args = call.device;                                                          \
        (change);                                                                                  \
        CHECK_FAILS(epf_gate(&args, call.stream), EPF_ERROR_ARGUMENT, words);                      \
    } while (0)

static void bad_calls_are_refused_and_write_nothing(void) {
    gate_model model = {.biased = true, .rule = {.tokens = 2, .experts = 8, .topk = 3}};
    fixture call = fixture_create(&model, 0);
    fixture_upload(&call);
    CHECK_FAILS(epf_gate(NULL, call.stream), EPF_ERROR_ARGUMENT, "NULL");
    REFUSES(args.size = 0, "size");
    REFUSES(args.backend = (epf_backend)7, "backend is 7");
    REFUSES(args.tokens = -1, "tokens is -1");
    REFUSES(args.tokens = INT64_MAX / 4, "no memory is that large");
    REFUSES(args.experts = 0, "experts is 0");
    REFUSES(args.experts = EPF_MAX_EXPERTS + 1, "experts is 4097");
    REFUSES(args.topk = 0, "topk is 0");
    REFUSES((args.experts = 64, args.topk = 33), "topk is 33");
    REFUSES(args.topk = 9, "the 8 experts");
    REFUSES(args.groups = 3, "divide the 8 experts");
    REFUSES(args.groups = -2, "groups is -2");
    REFUSES(args.keep_groups = 2, "keep_groups is 2");
    REFUSES(args.keep_groups = -1, "keep_groups is -1");
    REFUSES((args.groups = 4, args.keep_groups = 1), "2 experts in the kept groups");
    REFUSES(args.group_score = (epf_group_score)2, "group_score is 2");
    REFUSES(args.score = (epf_score)3, "score is 3");
    REFUSES(args.epsilon = -1, "epsilon is -1");
    REFUSES(args.min_sum = NAN, "min_sum is nan");
    REFUSES(args.scale = INFINITY, "scale is inf");
    REFUSES(args.logits = NULL, "logits is NULL");
    REFUSES(args.weights = NULL, "weights is NULL");
    REFUSES(args.ids = NULL, "ids is NULL");
    REFUSES(args.logits_dtype = EPF_INT32, "logits_dtype is int32");
    REFUSES(args.bias_dtype = EPF_BYTE, "bias_dtype is byte");
    REFUSES(args.expert_scale_dtype = (epf_dtype)99, "expert_scale_dtype is unknown");
    REFUSES(args.ids_dtype = EPF_FLOAT32, "ids_dtype is float32");
    REFUSES(args.logits_stride = 7, "logits_stride is 7");
    REFUSES(args.weights_stride = -3, "weights_stride is -3");
    REFUSES(args.ids_stride = 2, "ids_stride is 2");
    REFUSES(args.bias = (const char *)args.bias + 2, "aligned to its float32");
    REFUSES((args.ids = (char *)args.ids + 4, args.ids_dtype = EPF_INT64), "aligned to its int64");
    REFUSES(args.ids = args.weights, "overlaps ids");
    REFUSES((args.weights = (float *)args.logits, args.weights_stride = 3), "overlaps logits");
    REFUSES(args.bias = args.weights, "overlaps bias");
    call.arrays[GATE_WEIGHTS].rows = call.arrays[GATE_IDS].rows = 0;
    fixture_download(&call);
    fixture_destroy(&call);
}

int main(int argc, char **argv) {
    static const test_case cases[] = {
        CASE(known_rows_give_their_answers),           CASE(logits_one_step_apart_do_not_tie),
        CASE(the_reference_finds_wrong_answers),       CASE(no_tokens_need_no_arrays),
        CASE(bad_calls_are_refused_and_write_nothing),
    };
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
