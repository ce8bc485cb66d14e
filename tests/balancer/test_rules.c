// The fixed rule, and the stages of the rules that share counts, as one rank of many. The other
// ranks' counts and the mask are put in place here, so no group is needed.
#include "balance/route/rules.h"
#include "balancer/rule_trial.h"
#include "support/device.h"
#include "support/random.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define SHAPES 24

typedef struct device_mask {
    uint32_t masks;
    epf_peer_health health[MOST_TRIAL_RANKS];
} device_mask;

static device_mask *upload_mask(const bool *masked, int ranks, epf_stream stream) {
    device_mask host = {0}, *device = device_alloc(test_backend, sizeof host);
    for (int rank = 0; masked && rank < ranks; rank++)
        host.masks |= host.health[rank].masked = masked[rank];
    device_copy(test_backend, device, &host, sizeof host, stream);
    return device;
}

static void run_stages(const rule_step *step, epf_replica_rule rule, int rank, uint64_t seed) {
    epf_balancer_config config = step->config;
    config.rank = rank;
    epf_balancer *balancer = NULL;
    CHECK_OK(epf_balancer_create(&config, &balancer));
    epf_stream stream = device_stream_create(test_backend);
    rule_arrays arrays = rule_arrays_create(step, rank, stream, seed);
    arrays.args.rule = rule;
    device_mask *mask = upload_mask(step->masked, config.ranks, stream);
    epf_rule_call call = epf_make_rule_call(balancer, &arrays.args);
    call.masks = &mask->masks;
    call.health = mask->health;

    const epf_rule_backend *backend = balancer->backend->rules;
    int32_t own[EPF_MAX_SOLVED_SLOTS];
    size_t row_bytes = (size_t)config.experts * sizeof *own;
    CHECK_OK(backend->count(&call, stream));
    device_copy(test_backend, own, call.own, row_bytes, stream);
    CHECK(memcmp(own, step->counts + (int64_t)rank * config.experts, row_bytes) == 0);
    device_copy(test_backend, call.gathered, step->counts, row_bytes * (size_t)config.ranks,
                stream);
    CHECK_OK(backend->solve(&call, stream));
    if (call.ids.tokens)
        CHECK_OK(backend->map(&call, stream));
    rule_arrays_check(&arrays, step, rank, true);
    check_load(balancer, step, rank, 1, stream);

    device_free(test_backend, mask);
    rule_arrays_free(&arrays);
    device_stream_destroy(test_backend, stream);
    epf_balancer_destroy(balancer);
}

static void try_shape(epf_replica_rule rule, epf_balancer_config config, bool masks,
                      int most_tokens, uint64_t *seed) {
    bool masked[MOST_TRIAL_RANKS] = {0};
    int rank = (int)random_between(seed, 0, config.ranks - 1);
    for (int other = 0; other < config.ranks; other++)
        masked[other] = other != rank && random_between(seed, 0, 3) == 0;
    if (!masks && config.ranks % 2 == 0 && random_between(seed, 0, 3) == 0)
        config.ranks_alike = 2;
    rule_step step = rule_step_draw(&config, masks ? masked : NULL, most_tokens, seed);
    rule_step_solve(&step, rule);
    run_stages(&step, rule, rank, random_bits(seed));
    rule_step_free(&step);
    free((void *)config.slot_to_expert);
}

static void try_shapes(epf_replica_rule rule, uint64_t seed) {
    static const int ranks[] = {1, 3, 8, 32, 33, 8};
    for (int shape = 0; shape < SHAPES; shape++) {
        int experts = (int)random_between(&seed, 1, shape % 3 ? 300 : 20);
        int slots = experts + (int)random_between(&seed, 0, experts / 2 + 40);
        epf_balancer_config config = rule_config(experts, slots, ranks[shape % 6], &seed);
        try_shape(rule, config, shape % 5 == 4, shape % 4 == 1 ? 300 : 12, &seed);
    }
    // The largest problem, and a batch of more tiles than there are blocks.
    try_shape(rule, rule_config(900, EPF_MAX_SOLVED_SLOTS, EPF_MAX_SOLVED_RANKS, &seed), true, 4,
              &seed);
    try_shape(rule, rule_config(12, 20, 2, &seed), false, 18000, &seed);
}

static void the_shared_rule_gives_the_solvers_slots(void) {
    try_shapes(EPF_RULE_SHARED, 1);
}

static void the_split_gives_the_solvers_slots(void) {
    try_shapes(EPF_RULE_SPLIT, 2);
}

// Small steps on plans that give most of the spare slots to different experts, as in decode.
static void the_matching_gives_the_solvers_slots(void) {
    uint64_t seed = 3;
    for (int shape = 0; shape < SHAPES; shape++) {
        int ranks = shape % 2 ? EPF_MATCHING_RANKS : (int)random_between(&seed, 2, 12);
        epf_balancer_config config = rule_config(256, 384, ranks, &seed);
        config.weight_rows = shape % 3 ? 144 : 8;
        for (int slot = 0; slot < config.slots; slot++)
            ((int32_t *)config.slot_to_expert)[slot] =
                slot % 3 ? slot - slot / 3 - 1 : (int32_t)random_between(&seed, 0, 255);
        try_shape(EPF_RULE_SHARED, config, false, 2 + 64 / ranks, &seed);
    }
}

// ---- The fixed rule ----

static void the_fixed_rule_gives_the_solvers_slots(void) {
    uint64_t seed = 4;
    epf_stream stream = device_stream_create(test_backend);
    for (int shape = 0; shape < SHAPES; shape++) {
        int experts = (int)random_between(&seed, 40, 300);
        epf_balancer_config config =
            rule_config(experts, experts + 80, (int)random_between(&seed, 4, 9), &seed);
        config.weight_rows = 2048;
        config.rank = (int)random_between(&seed, 0, config.ranks - 1);
        rule_step step = rule_step_draw(&config, NULL, 40, &seed);
        rule_step_solve(&step, EPF_RULE_FIXED);
        epf_balancer *balancer = NULL;
        CHECK_OK(epf_balancer_create(&config, &balancer));
        rule_arrays arrays = rule_arrays_create(&step, config.rank, stream, seed);
        for (int repeat = 0; repeat < 2; repeat++) {
            arrays.args.rule = repeat ? EPF_RULE_AUTO : EPF_RULE_FIXED;
            arrays.args.repeat = repeat;
            rule_arrays_load(&arrays, &step, config.rank);
            CHECK_OK(epf_balancer_route(balancer, &arrays.args, stream));
            rule_arrays_check(&arrays, &step, config.rank, true);
            check_load(balancer, &step, config.rank, 1, stream);
        }
        rule_arrays_free(&arrays);
        epf_balancer_destroy(balancer);
        rule_step_free(&step);
        free((void *)config.slot_to_expert);
    }
    device_stream_destroy(test_backend, stream);
}

// Expert 0 is on ranks 0, 1 and 2, and expert 1 on rank 0 alone.
static const int32_t small_plan[] = {0, 1, 0, 2, 0, 3};

// Gives the rows of each slot, when `tokens` tokens all choose `expert`.
static void count_fixed_rows(epf_balancer *balancer, const bool *masked, int expert, int tokens,
                             int rows[6]) {
    epf_stream stream = device_stream_create(test_backend);
    size_t bytes = (size_t)tokens * sizeof(int32_t);
    int32_t *host = device_alloc(EPF_BACKEND_CPU, bytes), *ids = device_alloc(test_backend, bytes);
    for (int token = 0; token < tokens; token++)
        host[token] = expert;
    device_copy(test_backend, ids, host, bytes, stream);
    const epf_balancer_route_args args = {.topk = 1,
                                          .tokens = tokens,
                                          .ids = ids,
                                          .ids_stride = 1,
                                          .ids_dtype = EPF_INT32,
                                          .slots = ids,
                                          .slots_stride = 1};
    device_mask *mask = upload_mask(masked, 3, stream);
    epf_rule_call call = epf_make_rule_call(balancer, &args);
    call.masks = &mask->masks;
    call.health = mask->health;
    CHECK_OK(balancer->backend->rules->route_fixed(&call, stream));
    device_copy(test_backend, host, ids, bytes, stream);
    memset(rows, 0, 6 * sizeof *rows);
    for (int token = 0; token < tokens; token++) {
        CHECK(host[token] >= 0 && host[token] < 6 && small_plan[host[token]] == expert);
        rows[host[token]]++;
    }
    device_free(test_backend, mask);
    device_free(test_backend, ids);
    device_free(EPF_BACKEND_CPU, host);
    device_stream_destroy(test_backend, stream);
}

static epf_balancer *small_balancer(void) {
    const epf_balancer_config config = {sizeof config,    test_backend,
                                        .experts = 4,     .slots = 6,
                                        .ranks = 3,       .slot_to_expert = small_plan,
                                        .weight_rows = 50};
    epf_balancer *balancer = NULL;
    CHECK_OK(epf_balancer_create(&config, &balancer));
    return balancer;
}

static int slots_used(const int rows[6]) {
    return (rows[0] > 0) + (rows[2] > 0) + (rows[4] > 0);
}

static void the_fixed_rule_spreads_rows_that_outweigh_the_weights(void) {
    epf_balancer *balancer = small_balancer();
    int rows[6];
    count_fixed_rows(balancer, NULL, 0, 60, rows);
    CHECK(slots_used(rows) == 1);
    count_fixed_rows(balancer, NULL, 0, 300, rows);
    CHECK(abs(rows[0] - 100) <= 3 && abs(rows[2] - 100) <= 3 && abs(rows[4] - 100) <= 3);

    // Rank 0 is busy with expert 1, so the other two share expert 0.
    CHECK_OK(epf_balancer_expect(balancer, 0, 1, (const double[]){400, 500, 1, 1}));
    CHECK_OK(epf_balancer_stage(balancer, 0, 1, small_plan));
    CHECK_OK(epf_balancer_switch_now(balancer, NULL));
    device_sync(test_backend, NULL);
    count_fixed_rows(balancer, NULL, 0, 300, rows);
    CHECK_THAT(rows[0] == 0 && abs(rows[2] - rows[4]) <= 20, "%d, %d and %d rows", rows[0], rows[2],
               rows[4]);
    count_fixed_rows(balancer, NULL, 0, 60, rows);
    CHECK(slots_used(rows) == 1);
    epf_balancer_destroy(balancer);
}

static void the_fixed_rule_avoids_masked_ranks(void) {
    epf_balancer *balancer = small_balancer();
    int rows[6];
    for (int mask = 1; mask < 7; mask++) {
        const bool masked[] = {mask & 1, mask & 2, mask & 4};
        for (int tokens = 3; tokens <= 300; tokens *= 100) {
            count_fixed_rows(balancer, masked, 0, tokens, rows);
            CHECK(!(masked[0] && rows[0]) && !(masked[1] && rows[2]) && !(masked[2] && rows[4]));
            // With no live replica, the exchange is to report the choice as lost.
            count_fixed_rows(balancer, masked, 1, tokens, rows);
            CHECK(rows[1] == tokens);
        }
    }
    epf_balancer_destroy(balancer);
}

static void bad_arguments_are_refused(void) {
    epf_balancer *balancer = small_balancer(), *near = NULL;
    int32_t *ids = device_alloc(test_backend, sizeof *ids);
    const epf_balancer_route_args good = {sizeof good, .topk = 1,    .tokens = 1,
                                          .ids = ids,  .slots = ids, .rule = EPF_RULE_FIXED};
    epf_balancer_route_args args;
#define CHECK_REFUSED(change, words)                                                               \
    (args = good, change,                                                                          \
     CHECK_FAILS(epf_balancer_route(balancer, &args, NULL), EPF_ERROR_ARGUMENT, words))
    CHECK_REFUSED(args.rule = (epf_replica_rule)5, "rule is 5");
    CHECK_REFUSED(args.regime = (epf_regime)2, "regime is 2");
    CHECK_REFUSED(args.slots = NULL, "only round robin can just count");
    CHECK_REFUSED(args.rule = EPF_RULE_SHARED, "group is NULL");
    CHECK_REFUSED(args.rule = EPF_RULE_SPLIT, "group is NULL");
    CHECK_FAILS(epf_balancer_expect(balancer, 0, 1, NULL), EPF_ERROR_ARGUMENT, "rows is NULL");
    CHECK_FAILS(epf_balancer_expect(balancer, 1, 1, (const double[4]){0}), EPF_ERROR_ARGUMENT,
                "first_layer is 1");
    CHECK_FAILS(epf_balancer_expect(balancer, 0, 1, (const double[4]){1, NAN}), EPF_ERROR_ARGUMENT,
                "expert 1");

    epf_balancer_config config = {sizeof config, test_backend, .experts = 4, .weight_rows = 2049};
    CHECK_FAILS(epf_balancer_create(&config, &near), EPF_ERROR_ARGUMENT, "weight_rows is 2049");
    config.weight_rows = 0;
    config.preference = EPF_PREFER_RANK;
    CHECK_OK(epf_balancer_create(&config, &near));
    CHECK_FAILS(epf_balancer_route(near, &good, NULL), EPF_ERROR_ARGUMENT, "preference");
    epf_balancer_destroy(near);
    epf_balancer_destroy(balancer);
    device_free(test_backend, ids);
}

int main(int argc, char **argv) {
    static const test_case cases[] = {
        CASE(the_shared_rule_gives_the_solvers_slots),
        CASE(the_matching_gives_the_solvers_slots),
        CASE(the_split_gives_the_solvers_slots),
        CASE(the_fixed_rule_gives_the_solvers_slots),
        CASE(the_fixed_rule_spreads_rows_that_outweigh_the_weights),
        CASE(the_fixed_rule_avoids_masked_ranks),
        CASE(bad_arguments_are_refused),
    };
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
