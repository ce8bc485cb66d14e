// Gating against the float64 reference, on real models' rules and on seeded random ones.
#include "core/dtype.h"
#include "device/gpu.h"
#include "gate/fixture.h"
#include "gate/gpu/launch.h"
#include "support/device.h"
#include "support/random.h"

#include <float.h>
#include <math.h>

typedef enum texture {
    SMOOTH,
    WIDE, // scores saturate and underflow
    TIED,
    SPOTTED, // some values are NaN, infinite or extreme
    WILD,    // all are
    MOSTLY_NAN,
    TEXTURE_COUNT
} texture;

#define PICK(seed, array) ((array)[random_between(seed, 0, EPF_COUNT_OF(array) - 1)])

static bool one_in(uint64_t *seed, int odds) {
    return random_between(seed, 1, odds) == 1;
}

static float random_logit(uint64_t *seed, texture kind) {
    static const float specials[] = {NAN,   -NAN, INFINITY, -INFINITY, FLT_MAX, -FLT_MAX,
                                     -0.0f, 0,    1e-40f,   -1e-7f,    -88,     89};
    if (kind == WILD || (kind == SPOTTED && one_in(seed, 16)))
        return PICK(seed, specials);
    if (kind == MOSTLY_NAN && !one_in(seed, 32))
        return NAN;
    if (kind == TIED)
        return (float)random_between(seed, -1, 1);
    return random_float(seed, -4, 4) * (kind == WIDE ? 30 : 1);
}

static void fill_rows(fixture *call, uint64_t *seed) {
    const epf_gate_args *args = &call->host;
    for (int64_t token = 0; token < args->tokens; token++) {
        texture kind = (texture)random_between(seed, 0, TEXTURE_COUNT - 1);
        for (int id = 0; id < args->experts; id++)
            fixture_set(call, GATE_LOGITS, token, id, random_logit(seed, kind));
        for (int k = 0; k < args->topk; k++)
            fixture_set_id(call, token, k, random_between(seed, -2, args->experts));
    }
}

static fixture random_fixture(const gate_model *model, int skew, uint64_t seed) {
    static const texture bias_textures[] = {SMOOTH, SMOOTH, TIED, SPOTTED};
    fixture call = fixture_create(model, skew);
    texture kind = PICK(&seed, bias_textures);
    for (int id = 0; id < model->rule.experts; id++) {
        fixture_set(&call, GATE_BIAS, 0, id, random_logit(&seed, kind) / 16);
        fixture_set(&call, GATE_EXPERT_SCALE, 0, id, random_float(&seed, -2, 2));
    }
    fill_rows(&call, &seed);
    return call;
}

static void check_model(const gate_model *model, int skew, uint64_t seed) {
    fixture call = random_fixture(model, skew, seed);
    fixture_run(&call);
    fixture_destroy(&call);
}

static void every_model_in_every_dtype(void) {
    uint64_t seed = 1;
    for (const gate_model *listed = gate_models; listed->name; listed++) {
        for (int dtype = EPF_FLOAT32; dtype <= EPF_BFLOAT16; dtype++) {
            gate_model model = *listed;
            model.rule.tokens = 67;
            model.rule.logits_dtype = (epf_dtype)dtype;
            check_model(&model, 0, random_bits(&seed));
        }
    }
}

static void random_shape(epf_gate_args *rule, uint64_t *seed) {
    static const int group_limits[] = {1, 1, 1, 4, 8, 32, 100};
    static const int expert_limits[] = {16, 128, 256, 384, 512, 1024, 1024, EPF_MAX_EXPERTS};
    rule->groups = (int32_t)random_between(seed, 1, PICK(seed, group_limits));
    int64_t size = random_between(seed, 1, epf_max(1, PICK(seed, expert_limits) / rule->groups));
    if (size > 4 && !one_in(seed, 3))
        size -= size % 4;
    rule->experts = (int32_t)(size * rule->groups);
    rule->keep_groups = (int32_t)random_between(seed, 1, rule->groups);
    rule->topk = (int32_t)random_between(seed, 1, epf_min(EPF_MAX_TOPK, size * rule->keep_groups));
    rule->tokens = random_between(seed, 0, 12);
}

static gate_model random_model(uint64_t *seed) {
    static const float small_terms[] = {0, 0, 0, 1e-20f, 1e-6f, 0.5f};
    static const float scales[] = {0, 1, 2.5f, -3};
    static const int gaps[] = {1, 4, 8};
    gate_model model = {.biased = one_in(seed, 2), .scales_experts = one_in(seed, 4)};
    epf_gate_args *rule = &model.rule;
    random_shape(rule, seed);
    rule->score = (epf_score)random_between(seed, 0, EPF_SCORE_SQRT_SOFTPLUS);
    rule->group_score = (epf_group_score)one_in(seed, 2);
    rule->renormalize = one_in(seed, 2);
    rule->epsilon = PICK(seed, small_terms);
    rule->min_sum = PICK(seed, small_terms);
    rule->scale = PICK(seed, scales);
    rule->ids_given = one_in(seed, 10);
    rule->logits_dtype = (epf_dtype)random_between(seed, 0, EPF_BFLOAT16);
    rule->bias_dtype = (epf_dtype)random_between(seed, 0, EPF_BFLOAT16);
    rule->expert_scale_dtype = (epf_dtype)random_between(seed, 0, EPF_BFLOAT16);
    rule->ids_dtype = one_in(seed, 2) ? EPF_INT64 : EPF_INT32;
    rule->logits_stride = one_in(seed, 2) ? rule->experts + PICK(seed, gaps) : 0;
    rule->weights_stride = one_in(seed, 2) ? rule->topk + PICK(seed, gaps) : 0;
    rule->ids_stride = one_in(seed, 2) ? rule->topk + PICK(seed, gaps) : 0;
    return model;
}

static void random_rules(void) {
    uint64_t seed = 2;
    for (int round = 0; round < 1500; round++) {
        gate_model model = random_model(&seed);
        int skew = one_in(&seed, 6) ? (int)random_between(&seed, 1, 3) : 0;
        check_model(&model, skew, random_bits(&seed));
    }
}

static void shapes_at_the_limits(void) {
    // Experts, topk, groups, kept groups.
    static const int shapes[][4] = {
        {1, 1, 1, 1},     {32, 32, 1, 1},   {31, 31, 1, 1},       {128, 32, 1, 1},
        {132, 31, 1, 1},  {1024, 32, 1, 1}, {1025, 32, 1, 1},     {64, 32, 2, 1},
        {62, 31, 2, 1},   {64, 32, 32, 16}, {1024, 32, 32, 1},    {66, 3, 33, 2},
        {4096, 32, 1, 1}, {4096, 32, 2, 1}, {4096, 32, 2048, 20}, {4096, 32, 4096, 32},
    };
    uint64_t seed = 3;
    for (size_t at = 0; at < 4 * EPF_COUNT_OF(shapes); at++) {
        gate_model model = random_model(&seed);
        const int *shape = shapes[at / 4];
        epf_gate_args *rule = &model.rule;
        rule->experts = shape[0], rule->topk = shape[1];
        rule->groups = shape[2], rule->keep_groups = shape[3];
        rule->tokens = rule->groups > 1024 ? 1 : 12;
        rule->logits_stride = rule->weights_stride = rule->ids_stride = 0;
        check_model(&model, 0, random_bits(&seed));
    }
}

static void check_same_bits(const fixture *one, int64_t token, const fixture *other,
                            int64_t other_token) {
    for (int k = 0; k < one->host.topk; k++)
        CHECK_THAT(fixture_id(one, token, k) == fixture_id(other, other_token, k) &&
                       epf_float_bits(fixture_weight(one, token, k)) ==
                           epf_float_bits(fixture_weight(other, other_token, k)),
                   "top %d of %d: choice %d of token %d depends on its batch", one->host.topk,
                   one->host.experts, k, (int)other_token);
}

// The same rows, repeated through a batch of `tokens` with another alignment.
static void check_in_other_batch(gate_model model, const fixture *few, int64_t tokens, int skew) {
    model.rule.tokens = tokens;
    fixture many = fixture_create(&model, skew);
    for (int array = 0; array < GATE_ARRAYS; array++) {
        const guarded_array *from = &few->arrays[array];
        guarded_array *to = &many.arrays[array];
        for (int64_t row = 0; row < to->rows; row++)
            memcpy(to->host + to->start + (size_t)row * to->stride_bytes,
                   from->host + from->start + (size_t)(row % from->rows) * from->stride_bytes,
                   to->row_bytes);
    }
    fixture_upload(&many);
    CHECK_OK(epf_gate(&many.device, many.stream));
    fixture_download(&many);
    for (int64_t token = 0; token < tokens; token++)
        check_same_bits(few, token % few->host.tokens, &many, token);
    fixture_destroy(&many);
}

static void a_row_does_not_depend_on_its_batch(void) {
    // On a GPU, enough for each warp to take several tokens.
    int sms = 0;
    if (EPF_IS_GPU(test_backend))
        CHECK_OK(epf_gpu_get_attribute(EPF_GPU_SMS, &sms));
    int64_t large = 101 + 98 * (int64_t)sms;
    uint64_t seed = 4;
    const gate_model *listed = gate_models;
    for (int made_up = 0; made_up < 20;) {
        gate_model model = listed->name ? *listed++ : (made_up++, random_model(&seed));
        model.rule.tokens = 23;
        fixture few = random_fixture(&model, 0, random_bits(&seed));
        fixture_run(&few);
        check_in_other_batch(model, &few, 1, 0);
        check_in_other_batch(model, &few, 50, 1);
        check_in_other_batch(model, &few, large, made_up % 2);
        fixture_destroy(&few);
    }
}

// Only the two rows are ever touched, so on the CPU the gap costs no memory.
static void a_row_past_two_billion_elements(void) {
    const int64_t stride = ((int64_t)1 << 31) + 8;
    gate_model model = {
        .rule = {.tokens = 2, .experts = 64, .topk = 4, .logits_dtype = EPF_FLOAT16}};
    fixture call = random_fixture(&model, 0, 5);
    size_t row_bytes = call.arrays[GATE_LOGITS].row_bytes;
    uint16_t *spread = device_alloc(test_backend, (size_t)stride * sizeof *spread + row_bytes);
    for (int64_t token = 0; token < 2; token++)
        device_copy(test_backend, spread + token * stride,
                    (const uint16_t *)call.host.logits + token * 64, row_bytes, call.stream);
    call.device.logits = spread;
    call.device.logits_stride = stride;
    fixture_run(&call);
    device_free(test_backend, spread);
    fixture_destroy(&call);
}

static void a_graph_replays_on_new_logits(void) {
#if EPF_WITH_CUDA
    CHECK_OK(epf_gate_cuda_preload());
#endif
    uint64_t seed = 6;
    for (int round = 0; round < 30; round++) {
        gate_model model = random_model(&seed);
        model.rule.tokens++;
        fixture call = random_fixture(&model, 0, random_bits(&seed));
        device_capture_begin(call.stream);
        CHECK_OK(epf_gate(&call.device, call.stream));
        device_graph *graph = device_capture_end(call.stream);
        for (int replay = 0; replay < 3; replay++) {
            fill_rows(&call, &seed);
            fixture_upload(&call);
            device_graph_launch(graph, call.stream);
            fixture_download(&call);
            fixture_check(&call);
        }
        device_graph_destroy(graph);
        fixture_destroy(&call);
    }
}

int main(int argc, char **argv) {
    static const test_case cases[] = {
        CASE(every_model_in_every_dtype),
        CASE(random_rules),
        CASE(shapes_at_the_limits),
        CASE(a_row_does_not_depend_on_its_batch),
        CASE(a_row_past_two_billion_elements),
        CASE(a_graph_replays_on_new_logits), // last, because only CUDA has graphs
    };
    bool has_graphs = argc > 1 && strcmp(argv[1], "cuda") == 0;
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases) - !has_graphs);
}
