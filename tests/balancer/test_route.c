// Counting and replica choice, alone and with gating.
#include "balancer/rig.h"
#include "core/dtype.h"
#include "gate/fixture.h"
#include "support/device.h"
#include "support/random.h"

#include <stdlib.h>

#define PICK(seed, array) ((array)[random_between(seed, 0, EPF_COUNT_OF(array) - 1)])
#define MOST_TOKENS 20000

static int64_t ids[MOST_TOKENS * EPF_MAX_TOPK];
static int64_t slots[MOST_TOKENS * EPF_MAX_TOPK];

static bool one_in(uint64_t *seed, int odds) {
    return random_between(seed, 1, odds) == 1;
}

static void route(balancer_rig *rig, int tokens, int topk) {
    epf_balancer_route_args args = {.tokens = tokens, .topk = topk, .ids_dtype = EPF_INT64};
    rig_route(rig, args, tokens, false, ids, slots);
}

static void known_ids_give_their_slots(void) {
    static const int32_t plan[] = {2, 0, EPF_NO_EXPERT, 1, 0, 0};
    static const int64_t given[] = {0, 1, 0, 0, 2, 0, -1, 3, 4, 5, -2, 0x100000000, 0, 2};
    static const int64_t wanted[] = {1, 3, 4,         4,         0,         5, -1,
                                     6, 7, INT32_MAX, INT32_MAX, INT32_MAX, 1, 0};
    balancer_rig rig = rig_create((epf_balancer_config){
        .experts = 3, .identity_experts = 2, .slots = 6, .slot_to_expert = plan});
    memcpy(ids, given, sizeof given);
    route(&rig, 7, 2);
    CHECK(memcmp(slots, wanted, sizeof wanted) == 0);
    CHECK(memcmp(rig.reference.counts, (int32_t[]){5, 1, 2}, 3 * sizeof(int32_t)) == 0);
    rig_destroy(&rig);
}

// Expert 0 has all slots but the last, and every `period`-th token chooses it, in one column.
static void check_even(int replicas, int batch, int period, int total) {
    int32_t plan[64] = {0};
    int shares[64] = {0};
    plan[replicas] = 1;
    balancer_rig rig = rig_create(
        (epf_balancer_config){.experts = 2, .slots = replicas + 1, .slot_to_expert = plan});
    for (int done = 0; done < total * period; done += batch) {
        for (int64_t token = 0; token < batch; token++) {
            ids[2 * token] = 1;
            ids[2 * token + 1] = (done + token) % period == 0 ? 0 : EPF_NO_EXPERT;
        }
        route(&rig, batch, 2);
        CHECK_OK(epf_balancer_end_step(rig.balancer, NULL, rig.stream));
        reference_balancer_end_step(&rig.reference, true, NULL);
        for (int64_t token = 0; token < batch; token++)
            if (ids[2 * token + 1] == 0)
                shares[slots[2 * token + 1]]++;
    }
    for (int one = 0; one < replicas; one++)
        for (int other = 0; other < replicas; other++)
            CHECK_THAT(shares[one] > 0 && shares[one] - shares[other] <= 1,
                       "%d replicas, batches of %d: shares of %d and %d", replicas, batch,
                       shares[one], shares[other]);
    rig_destroy(&rig);
}

static void replicas_share_evenly_whatever_the_batch(void) {
    check_even(2, 1, 1, 200);
    check_even(2, 1, 2, 100);
    check_even(3, 6, 3, 200);
    check_even(2, 128, 2, 8192);
    check_even(7, 1000, 1, 8192);
    check_even(63, 8192, 4, 8192);
}

static int64_t first_slot(epf_balancer_config config, int rank, int expert) {
    config.rank = rank;
    balancer_rig rig = rig_create(config);
    ids[0] = ids[1] = expert;
    route(&rig, 2, 1);
    rig_destroy(&rig);
    return slots[0];
}

static void ranks_start_apart_unless_alike(void) {
    epf_balancer_config config = {.experts = 1, .slots = 4, .ranks = 4};
    for (int rank = 0; rank < 4; rank++)
        CHECK(first_slot(config, rank, 0) == rank);
    config.ranks_alike = 2;
    for (int rank = 0; rank < 4; rank++)
        CHECK(first_slot(config, rank, 0) == rank / 2);
}

static void near_replicas_are_preferred(void) {
    // Two slots a rank, two ranks a node.
    static const int32_t plan[] = {0, 2, 1, 2, 0, 1, 0, 3};
    epf_balancer_config config = {.experts = 4,
                                  .slots = 8,
                                  .ranks = 4,
                                  .nodes = 2,
                                  .preference = EPF_PREFER_RANK,
                                  .slot_to_expert = plan};
    CHECK(first_slot(config, 2, 0) == 4 && slots[1] == 4);
    CHECK(first_slot(config, 3, 1) == 5 && slots[1] == 5);
    CHECK(first_slot(config, 2, 2) == 1 && slots[1] == 3);
    config.preference = EPF_PREFER_NODE;
    CHECK(first_slot(config, 2, 0) == 4 && slots[1] == 6);
}

static int32_t random_divisor(uint64_t *seed, int32_t of) {
    int32_t divisor = (int32_t)random_between(seed, 1, of);
    while (of % divisor)
        divisor--;
    return divisor;
}

static balancer_rig random_rig(int experts, int identity_experts, uint64_t *seed) {
    static const int spares[] = {0, 8, 32, 32, 500};
    epf_balancer_config config = {.experts = experts, .identity_experts = identity_experts};
    config.layers = (int32_t)random_between(seed, 1, 3);
    config.slots = (int32_t)epf_min(experts + PICK(seed, spares), EPF_MAX_EXPERTS);
    config.ranks = (int32_t)random_between(seed, 1, 24);
    config.rank = (int32_t)random_between(seed, 0, config.ranks - 1);
    config.nodes = random_divisor(seed, config.ranks);
    config.ranks_alike = one_in(seed, 2) ? 1 : random_divisor(seed, config.ranks);
    config.preference =
        one_in(seed, 2) ? EPF_PREFER_NONE : (epf_preference)random_between(seed, 1, 2);
    int32_t *plans = random_plans(&config, config.layers, seed);
    config.slot_to_expert = one_in(seed, 8) ? NULL : plans;
    balancer_rig rig = rig_create(config);
    free(plans);
    return rig;
}

static void random_ids(const balancer_rig *rig, const epf_balancer_route_args *args,
                       uint64_t *seed) {
    for (int64_t at = 0; at < args->tokens * args->topk; at++) {
        int64_t last = one_in(seed, 3) ? 2 : rig->config.experts + rig->config.identity_experts;
        ids[at] = random_between(seed, -2, last);
        if (args->ids_dtype == EPF_INT64 && one_in(seed, 100))
            ids[at] += (int64_t)1 << 32;
    }
}

static void random_call(balancer_rig *rig, int64_t most_tokens, uint64_t *seed) {
    epf_balancer_route_args args = {.ids_dtype = one_in(seed, 2) ? EPF_INT64 : EPF_DTYPE_NONE};
    args.layer = (int32_t)random_between(seed, 0, rig->config.layers - 1);
    args.tokens = random_between(seed, 0, most_tokens);
    args.topk = (int32_t)random_between(seed, 1, one_in(seed, 3) ? EPF_MAX_TOPK : 8);
    args.ids_stride = one_in(seed, 2) ? 0 : args.topk + 3;
    args.slots_stride = one_in(seed, 2) ? 0 : args.topk + 1;
    int64_t real = one_in(seed, 3) ? random_between(seed, -1, args.tokens + 1) : args.tokens;
    random_ids(rig, &args, seed);
    if (one_in(seed, 6)) {
        rig_route(rig, args, (int32_t)real, false, ids, NULL);
        return;
    }

    // With a pin, the routing can be repeated after another call has moved the cursors.
    bool pinned = one_in(seed, 2);
    int32_t *pin = device_alloc(test_backend, (size_t)rig->config.experts * sizeof *pin);
    args.pin = pinned ? pin : NULL;
    rig_route(rig, args, (int32_t)real, one_in(seed, 3), ids, slots);
    if (pinned && args.tokens > 0) {
        int64_t others[EPF_MAX_TOPK];
        epf_balancer_route_args other = {
            .layer = args.layer, .tokens = 1, .topk = args.topk, .ids_dtype = args.ids_dtype};
        rig_route(rig, other, 1, false, ids, others);
    }
    args.repeat = true;
    rig_route(rig, args, (int32_t)real, one_in(seed, 3), ids, slots);
    device_free(test_backend, pin);
}

static void random_calls(void) {
    static const int expert_counts[] = {1, 3, 8, 60, 160, 256, 256, 1000, 1025, EPF_MAX_EXPERTS};
    static const int token_limits[] = {2, 40, 130, 130, 400, 1200};
    uint64_t seed = 1;
    for (size_t round = 0; round < 4 * EPF_COUNT_OF(expert_counts); round++) {
        int experts = expert_counts[round / 4];
        balancer_rig rig = random_rig(experts, one_in(&seed, 3) ? 5 : 0, &seed);
        for (int call = 0; call < (experts > 256 ? 3 : 8); call++)
            random_call(&rig, PICK(&seed, token_limits), &seed);
        if (experts <= 256 && round % 4 == 0)
            random_call(&rig, MOST_TOKENS, &seed);
        rig_destroy(&rig);
    }
}

static void copy_ids(const fixture *call, int64_t *to) {
    for (int64_t token = 0; token < call->host.tokens; token++)
        for (int k = 0; k < call->host.topk; k++)
            *to++ = fixture_id(call, token, k);
}

static fixture random_logits(const gate_model *model, int skew, uint64_t *seed) {
    fixture call = fixture_create(model, skew);
    for (int id = 0; id < model->rule.experts; id++) {
        fixture_set(&call, GATE_BIAS, 0, id, random_float(seed, 0, 0.1f));
        fixture_set(&call, GATE_EXPERT_SCALE, 0, id, random_float(seed, 1, 2));
        for (int64_t token = 0; token < model->rule.tokens; token++)
            fixture_set(&call, GATE_LOGITS, token, id, random_float(seed, -2, id < 3 ? 6 : 2));
    }
    for (int64_t token = 0; token < model->rule.tokens; token++)
        for (int k = 0; k < model->rule.topk; k++)
            fixture_set_id(&call, token, k, random_between(seed, -1, model->rule.experts - 1));
    return call;
}

typedef enum slots_place {
    APART,
    IN_PLACE,
    NO_SLOTS
} slots_place;

// Gates alone, then again with the balancer, and compares every byte of the outputs.
static void check_with_gating(balancer_rig *rig, gate_model model, slots_place place,
                              uint64_t *seed) {
    fixture call = random_logits(&model, one_in(seed, 10), seed);
    fixture_upload(&call);
    CHECK_OK(epf_gate(&call.device, call.stream));
    fixture_download(&call);
    copy_ids(&call, ids);
    int64_t tokens = model.rule.tokens;
    int64_t choices = tokens * model.rule.topk;
    int32_t real = (int32_t)(one_in(seed, 2) ? tokens : tokens / 2);
    reference_balancer_route(&rig->reference, 0, tokens, model.rule.topk, real, ids,
                             place == NO_SLOTS ? NULL : slots);
    const guarded_array *weights = &call.arrays[GATE_WEIGHTS];
    void *alone =
        memcpy(device_alloc(EPF_BACKEND_CPU, weights->bytes), weights->host, weights->bytes);

    void *apart = device_alloc(test_backend, (size_t)choices * sizeof(int64_t));
    int32_t *real_tokens = rig_upload(rig, &real, sizeof real);
    epf_balancer_route_args args = {.size = sizeof args, .real_tokens = real_tokens};
    args.slots = place == IN_PLACE ? call.device.ids : place == APART ? apart : NULL;
    args.slots_stride = place == IN_PLACE ? call.device.ids_stride : 0;
    for (int pass = 0; pass < (place == NO_SLOTS ? 1 : 2); pass++, args.repeat = true) {
        fixture_upload(&call);
        CHECK_OK(epf_balancer_gate(rig->balancer, &call.device, &args, call.stream));
        fixture_download(&call);
        CHECK_THAT(memcmp(alone, weights->host, weights->bytes) == 0, "%s: other weights",
                   model.name);
        static int64_t got[EPF_COUNT_OF(slots)];
        copy_ids(&call, got);
        CHECK_THAT(memcmp(got, place == IN_PLACE ? slots : ids, (size_t)choices * sizeof *got) == 0,
                   "%s, T %d: other ids", model.name, (int)tokens);
        device_copy(test_backend, got, apart, (size_t)choices * sizeof *got, call.stream);
        for (int64_t at = 0; place == APART && at < choices; at++)
            CHECK_THAT(epf_load_id(got, model.rule.ids_dtype, at) == slots[at],
                       "%s, T %d: choice %d has another slot", model.name, (int)tokens, (int)at);
        rig_check_counts(rig);
    }
    device_free(test_backend, apart);
    device_free(test_backend, real_tokens);
    device_free(EPF_BACKEND_CPU, alone);
    fixture_destroy(&call);
}

static void with_gating_it_gives_the_same(void) {
    static const int batches[] = {1, 5, 128, 129, 300, 700};
    uint64_t seed = 2;
    for (const gate_model *listed = gate_models; listed->name; listed++) {
        int identity_experts = strcmp(listed->name, "longcat") == 0 ? 256 : 0;
        balancer_rig rig =
            random_rig(listed->rule.experts - identity_experts, identity_experts, &seed);
        for (size_t at = 0; at < EPF_COUNT_OF(batches); at++) {
            gate_model model = *listed;
            model.rule.tokens = batches[at];
            model.rule.logits_dtype = (epf_dtype)random_between(&seed, EPF_FLOAT32, EPF_BFLOAT16);
            model.rule.ids_dtype = one_in(&seed, 2) ? EPF_INT64 : EPF_INT32;
            model.rule.ids_stride = one_in(&seed, 2) ? model.rule.topk + 1 : 0;
            slots_place place = (slots_place)random_between(&seed, APART, NO_SLOTS);
            check_with_gating(&rig, model, model.rule.ids_given ? APART : place, &seed);
        }
        rig_destroy(&rig);
    }
}

#define REFUSES(change, call, words)                                                               \
    do {                                                                                           \
        args = good;                                                                               \
        change;                                                                                    \
        CHECK_FAILS(call, EPF_ERROR_ARGUMENT, words);                                              \
    } while (0)

static void bad_configs_are_refused(void) {
    const epf_balancer_config good = {sizeof good, test_backend, .experts = 2, .slots = 3,
                                      .ranks = 4};
    epf_balancer_config args;
    epf_balancer *balancer = NULL;
#define REFUSES_CONFIG(change, words) REFUSES(change, epf_balancer_create(&args, &balancer), words)
    REFUSES_CONFIG(args.layers = -1, "layers is -1");
    REFUSES_CONFIG(args.experts = 0, "experts is 0");
    REFUSES_CONFIG(args.identity_experts = -1, "identity_experts is -1");
    REFUSES_CONFIG(args.slots = 1, "slots is 1; it must be from 2");
    REFUSES_CONFIG(args.ranks = EPF_MAX_RANKS + 1, "ranks is 1025");
    REFUSES_CONFIG(args.rank = 4, "rank is 4");
    REFUSES_CONFIG(args.nodes = 3, "nodes is 3");
    REFUSES_CONFIG(args.ranks_alike = -2, "ranks_alike is -2");
    REFUSES_CONFIG(args.preference = (epf_preference)3, "preference is 3");
    REFUSES_CONFIG(args.window = -5, "window is -5");
    REFUSES_CONFIG(args.decay = 1.5, "decay is 1.5");
    REFUSES_CONFIG(args.slot_to_expert = ((int32_t[]){0, 1, 2}), "is 2 in layer 0, slot 2");
    REFUSES_CONFIG(args.slot_to_expert = ((int32_t[]){0, -1, 0}), "expert 1 no slot in layer 0");
    if (test_backend == EPF_BACKEND_CUDA)
        REFUSES_CONFIG(args.device = 999, "device is 999");
    CHECK(balancer == NULL);
    CHECK_FAILS(epf_balancer_create(&good, NULL), EPF_ERROR_ARGUMENT, "balancer is NULL");
    epf_balancer_destroy(NULL);
}

static void bad_calls_are_refused_and_count_nothing(void) {
    balancer_rig rig = rig_create((epf_balancer_config){.experts = 8});
    char *memory = rig_upload(&rig, (int64_t[16]){0}, sizeof(int64_t[16]));
    const epf_balancer_route_args good = {sizeof good, .topk = 2, .tokens = 2, .ids = memory,
                                          .slots = memory};
    epf_balancer_route_args args;
#define REFUSES_ROUTE(change, words)                                                               \
    REFUSES(change, epf_balancer_route(rig.balancer, &args, rig.stream), words)
    REFUSES_ROUTE(args.layer = 1, "layer is 1");
    REFUSES_ROUTE(args.tokens = -1, "tokens is -1");
    REFUSES_ROUTE(args.topk = 33, "topk is 33");
    REFUSES_ROUTE(args.ids = NULL, "ids is NULL");
    REFUSES_ROUTE(args.ids_dtype = EPF_FLOAT32, "ids_dtype is float32");
    REFUSES_ROUTE(args.ids_stride = 1, "ids_stride is 1");
    REFUSES_ROUTE(args.slots_stride = 3, "in place");
    REFUSES_ROUTE(args.slots = memory + 66, "slots is at");
    REFUSES_ROUTE((args.slots = NULL, args.repeat = true), "slots is NULL");
    CHECK_FAILS(epf_balancer_route(NULL, &good, rig.stream), EPF_ERROR_ARGUMENT,
                "balancer is NULL");
    epf_gate_args gate = {sizeof gate, test_backend, .experts = 9, .topk = 2};
    CHECK_FAILS(epf_balancer_gate(rig.balancer, &gate, &good, rig.stream), EPF_ERROR_ARGUMENT,
                "experts is 9");
    gate.experts = 8;
    CHECK_OK(epf_balancer_gate(rig.balancer, &gate, &good, rig.stream));
    rig_check_counts(&rig);
    device_free(test_backend, memory);
    rig_destroy(&rig);
}

int main(int argc, char **argv) {
    static const test_case cases[] = {
        CASE(known_ids_give_their_slots),
        CASE(replicas_share_evenly_whatever_the_batch),
        CASE(ranks_start_apart_unless_alike),
        CASE(near_replicas_are_preferred),
        CASE(random_calls),
        CASE(with_gating_it_gives_the_same),
        CASE(bad_configs_are_refused),
        CASE(bad_calls_are_refused_and_count_nothing),
    };
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
