// epf_layer against the dense reference, and its contracts as a collective call.
//
//     test_layer BACKEND [early_sends | nccl_gin] [CASE...]
//
// The models are too small for a GPU to send results while its experts run, unless that is forced.
#include "layer_rig.h"

#include "core/common.h"
#include "layer/plan.h"
#include "support/device.h"

#include <stdlib.h>
#include <string.h>

#define LL EPF_LOW_LATENCY
#define HT EPF_HIGH_THROUGHPUT
#define FP8 EPF_WEIGHTS_FP8_BLOCK
#define INVARIANT EPF_REDUCE_INVARIANT

static const model_shape plain_model = {.format = EPF_WEIGHTS_PLAIN};
static const model_shape full_model = {
    .format = FP8, .shared_format = FP8, .shared = true, .identity_experts = 2, .addend = true};

// Twice, since the second call finds the first one's workspace.
static void two_steps(rank_context *self) {
    member m;
    member_create(self, &m, NULL);
    member_step(&m);
    member_step(&m);
    member_destroy(&m);
}

static void run_all(model_shape shape, const scenario *scenarios, size_t count) {
    rig_create(shape);
    for (size_t at = 0; at < count; at++)
        rig_run(scenarios[at], two_steps);
    rig_destroy();
}

static void run_in_both_regimes(model_shape shape, scenario what, rank_function *function) {
    for (what.regime = LL; what.regime <= HT; what.regime++) {
        rig_create(shape);
        rig_run(what, function);
        rig_destroy();
    }
}

static void it_matches_the_dense_layer(void) {
    const model_shape shapes[] = {
        plain_model,
        full_model,
        {.format = EPF_WEIGHTS_MXFP4},
        {.format = EPF_WEIGHTS_MXFP4, .shared = true, .dtype = EPF_FLOAT16},
        {.dtype = test_backend == EPF_BACKEND_CPU ? EPF_FLOAT32 : EPF_FLOAT16, .addend = true}};
    static const scenario scenarios[] = {
        {1, {1}, LL, .all_sms = true},
        {1, {150}, HT, .all_sms = true, .in_place = true},
        {2, {9, 30}, LL, .source = FROM_IDS, .strided = true, .in_place = true},
        {2, {140, 10}, HT, .in_arena = true, .all_sms = true},
        {3, {5, 0, 17}, LL, .source = FROM_MAP},
        {3, {0, 80, 70}, HT, .source = FROM_IDS, .strided = true, .balanced = true}};
    for (size_t at = 0; at < EPF_COUNT_OF(shapes); at++)
        run_all(shapes[at], scenarios, EPF_COUNT_OF(scenarios));
}

static void invariant_mode_gives_the_same_bits(void) {
    static const scenario scenarios[] = {
        {1, {150}, HT, INVARIANT, .all_sms = true},
        {1, {1}, LL, .reduction = INVARIANT},
        {2, {3, 100}, LL, INVARIANT, .source = FROM_IDS, .balanced = true},
        {3, {50, 50, 50}, LL, .reduction = INVARIANT},
        {3, {20, 0, 130}, HT, INVARIANT, .balanced = true, .in_arena = true}};
    run_all(plain_model, scenarios, EPF_COUNT_OF(scenarios));
    run_all(full_model, scenarios, EPF_COUNT_OF(scenarios));
}

static void fp8_combine_is_close_and_invariant(void) {
    static const scenario scenarios[] = {
        {1, {20}, LL, INVARIANT, .fp8_combine = true, .all_sms = true},
        {3, {2, 15, 3}, LL, INVARIANT, .fp8_combine = true},
        {2, {1, 30}, LL, .fp8_combine = true}};
    run_all(plain_model, scenarios, EPF_COUNT_OF(scenarios));
}

typedef struct reports {
    int32_t counts[SLOTS], loads[MOST_RANKS][EXPERTS], ids[TOKENS][TOPK], real_tokens;
} reports;

static void report_loads(rank_context *self) {
    member m;
    reports *device, got;
    const int32_t *counts;
    member_create(self, &m, (void **)&device);
    CHECK_OK(epf_balancer_get_counts(m.args.balancer, &counts));
    epf_receipt receipt = {.size = sizeof receipt,
                           .expert_counts = device->counts,
                           .statistics = (int32_t *)device->loads};
    m.gate.ids = device->ids;
    m.routing.statistics = counts + (ptrdiff_t)LAYER * EXPERTS;
    m.routing.statistics_count = EXPERTS;
    m.args.routing = &m.routing;
    m.args.receipt = &receipt;
    member_step(&m);
    device_copy(test_backend, &got, device, sizeof got, m.stream);
    CHECK(memcmp(got.ids, rig.ids[m.first_token], m.args.tokens * sizeof *got.ids) == 0);

    int32_t loads[MOST_RANKS][EXPERTS] = {{0}}, rows[MOST_RANKS], own_rows = 0, total = 0;
    for (int rank = 0, token = 0; rank < self->ranks; rank++)
        for (int end = token + rig.scenario.tokens[rank]; token < end; token++)
            for (int k = 0; k < TOPK; k++)
                if (rig.ids[token][k] < EXPERTS) {
                    loads[rank][rig.ids[token][k]]++;
                    total++;
                }
    CHECK(memcmp(got.loads, loads, sizeof loads) == 0);
    for (int slot = 0; slot < m.info.local_experts; slot++)
        own_rows += got.counts[slot];
    CHECK(self->bootstrap.allgather(self->bootstrap.context, &own_rows, rows, sizeof *rows) == 0);
    CHECK(rows[0] + rows[1] + rows[2] == total);

    // With no real token, no expert gets a row.
    m.args.real_tokens = &device->real_tokens;
    CHECK_OK(member_call(&m, &m.args));
    device_copy(test_backend, &got, device, sizeof got, m.stream);
    CHECK(memcmp(got.counts, (int32_t[SLOTS]){0}, sizeof got.counts) == 0);
    member_destroy(&m);
}

static void loads_travel_with_the_call(void) {
    run_in_both_regimes(full_model, (scenario){3, {20, 7, 33}, .balanced = true}, report_loads);
}

static void replay_on_other_tokens(rank_context *self) {
    member m;
    member_create(self, &m, NULL);
    device_capture_begin(m.stream);
    CHECK_OK(epf_layer(m.group, &m.args, m.stream));
    device_graph *graph = device_capture_end(m.stream);
    device_sync(test_backend, m.stream);
    barrier(self);
    for (int round = 0; round < 3; round++) {
        member_load(&m, m.first_token + 30);
        device_graph_launch(graph, m.stream);
        device_sync(test_backend, m.stream);
        CHECK_OK(epf_group_check(m.group));
        member_check_output(&m);
    }
    member_step(&m);
    barrier(self);
    device_graph_destroy(graph);
    member_destroy(&m);
}

static void a_graph_replays(void) {
    if (test_backend == EPF_BACKEND_CUDA)
        run_in_both_regimes(full_model, (scenario){2, {4, 25}, .balanced = true},
                            replay_on_other_tokens);
}

// Each fault belongs to another of the parts, and the last is found only as the balancer is called.
static void refuse_on_one_rank(rank_context *self) {
    member m;
    member_create(self, &m, NULL);
    for (int fault = 0; fault < 5; fault++) {
        static const char *const words[] = {"workspace_bytes", "gate_up is NULL", "output is NULL",
                                            "in shared_expert", "layer is 2"};
        epf_layer_args args = m.args;
        epf_experts broken = fault == 3 ? m.shared : m.experts;
        broken.gate_up = NULL;
        args.workspace_bytes -= fault == 0;
        args.experts = fault == 1 ? &broken : args.experts;
        args.output = fault == 2 ? NULL : args.output;
        args.shared_expert = fault == 3 ? &broken : args.shared_expert;
        args.layer += fault == 4;
        member_load(&m, m.first_token);
        if (self->rank == 1) {
            CHECK_FAILS(member_call(&m, &args), EPF_ERROR_ARGUMENT, words[fault]);
        } else {
            CHECK_FAILS(member_call(&m, &m.args), EPF_ERROR_PEER, "rank 1 refused");
            member_check_zeros(&m);
        }
        member_step(&m);
    }
    member_destroy(&m);
}

static void a_refusal_fails_the_peers_and_keeps_the_step(void) {
    run_in_both_regimes(full_model, (scenario){3, {4, 5, 6}, .balanced = true}, refuse_on_one_rank);
}

static void overflow_one_rank(rank_context *self) {
    member m;
    member_create(self, &m, NULL);
    epf_layer_args args = m.args;
    args.capacity = self->rank == 0 ? 2 : 0;
    member_load(&m, m.first_token);
    epf_status status = member_call(&m, &args);
    CHECK(status == EPF_ERROR_CAPACITY || (self->rank != 0 && status == EPF_ERROR_PEER));
    member_check_zeros(&m);
    member_step(&m);
    member_destroy(&m);
}

static void too_little_capacity_gives_zeros(void) {
    run_in_both_regimes(full_model, (scenario){.ranks = 2, .tokens = {10, 10}}, overflow_one_rank);
}

static void call_other_layers(rank_context *self) {
    member m;
    member_create(self, &m, NULL);
    m.args.layer = self->rank;
    member_load(&m, m.first_token);
    CHECK_FAILS(member_call(&m, &m.args), EPF_ERROR_MISMATCH, NULL);
    member_check_zeros(&m);
    member_destroy(&m);
}

static void ranks_must_agree_on_the_layer(void) {
    run_in_both_regimes(plain_model, (scenario){.ranks = 2, .tokens = {3, 3}}, call_other_layers);
}

static void lose_the_last_rank(rank_context *self) {
    member m;
    member_create(self, &m, NULL);
    member_step(&m);
    barrier(self);
    if (self->rank == 2) {
        rig_expect_without(m.info.first_expert);
    } else {
        CHECK_OK(epf_group_set_timeout(m.group, 0.2));
        member_load(&m, m.first_token);
        CHECK_FAILS(member_call(&m, &m.args), EPF_ERROR_TIMEOUT, "rank 2");
        member_check_zeros(&m);
        CHECK_OK(epf_group_set_timeout(m.group, 10));
        CHECK_OK(epf_group_mask(m.group, (const bool[]){false, false, true}));
    }
    barrier(self);
    if (self->rank != 2)
        member_step(&m);
    member_destroy(&m);
}

static void a_silent_rank_times_out_and_is_masked(void) {
    run_in_both_regimes(full_model, (scenario){.ranks = 3, .tokens = {6, 9, 4}},
                        lose_the_last_rank);
    rig_create(plain_model);
    rig_run((scenario){.ranks = 3, .tokens = {1, 2, 1}, .fp8_combine = true}, lose_the_last_rank);
    rig_destroy();
}

#define CHECK_REFUSED(change, words)                                                               \
    do {                                                                                           \
        epf_experts experts = m.experts, shared = m.shared;                                        \
        epf_gate_args gate = m.gate;                                                               \
        epf_routing routing = {.size = sizeof routing};                                            \
        epf_receipt receipt = {.size = sizeof receipt};                                            \
        epf_layer_args args = m.args;                                                              \
        args.experts = &experts, args.shared_expert = &shared, args.gate = &gate;                  \
        args.routing = &routing, args.receipt = &receipt;                                          \
        (change);                                                                                  \
        CHECK_FAILS(member_call(&m, &args), EPF_ERROR_ARGUMENT, words);                            \
    } while (0)

static void try_bad_arguments(rank_context *self) {
    member m;
    void *spare;
    size_t bytes;
    epf_balancer *balancer;
    const epf_balancer_config config = {sizeof config, test_backend, .experts = EXPERTS + 1};
    member_create(self, &m, &spare);
    CHECK_OK(epf_balancer_create(&config, &balancer));
    char *last = (char *)m.args.workspace + m.args.workspace_bytes - 16;
    CHECK_FAILS(epf_layer(NULL, &m.args, m.stream), EPF_ERROR_ARGUMENT, "group is NULL");
    CHECK_FAILS(epf_layer(m.group, NULL, m.stream), EPF_ERROR_ARGUMENT, "args");
    CHECK_FAILS(epf_layer_bytes(NULL, &m.args, &bytes), EPF_ERROR_ARGUMENT, "group is NULL");
    CHECK_FAILS(epf_layer_bytes(m.group, &m.args, NULL), EPF_ERROR_ARGUMENT, "bytes is NULL");
    CHECK_REFUSED(args.experts = NULL, "experts");
    CHECK_REFUSED(experts.count = 6, "experts.count is 6; on rank 0 it must be 7");
    CHECK_REFUSED(experts.hidden = shared.hidden = 2 * HIDDEN, "this call needs");
    CHECK_REFUSED(shared.count = 2, "in shared_expert, experts.count is 2");
    CHECK_REFUSED(shared.dtype = EPF_FLOAT16, "shared_expert has hidden 256 of float16");
    CHECK_REFUSED(args.tokens = -1, "tokens is -1");
    CHECK_REFUSED(args.tokens = TOKENS + 1, "the group's max_tokens");
    CHECK_REFUSED(args.max_tokens = 1, "max_tokens is 1");
    CHECK_REFUSED(args.capacity = -1, "capacity is -1");
    CHECK_REFUSED(args.sms = -1, "sms is -1");
    CHECK_REFUSED(args.topk = TOPK + 1, "topk is 4");
    CHECK_REFUSED((args.topk = 1, gate.topk = 2), "gate.topk is 2");
    CHECK_REFUSED(args.regime = 2, "regime is 2");
    CHECK_REFUSED(args.reduction = 2, "reduction is 2");
    CHECK_REFUSED(args.combine_flags = 8, "no epf_combine_flags");
    CHECK_REFUSED(args.combine_flags = EPF_COMBINE_IN_PLACE, "in place");
    CHECK_REFUSED((args.combine_flags = EPF_COMBINE_FP8, args.regime = HT), "needs low latency");
    CHECK_REFUSED(args.input = NULL, "input is NULL");
    CHECK_REFUSED(args.workspace = (char *)args.workspace + 16, "aligned to 256");
    CHECK_REFUSED((args.gate = NULL, args.routing = NULL), "both NULL");
    CHECK_REFUSED(routing.ids = spare, "no choices or weights");
    CHECK_REFUSED(gate.experts = 3, "gate.experts is 3");
    CHECK_REFUSED(gate.logits = NULL, "logits is NULL");
    CHECK_REFUSED(gate.ids_given = true, "ids is NULL");
    CHECK_REFUSED(args.balancer = balancer, "the balancer has 8 slots");
    CHECK_REFUSED(args.real_tokens = spare, "without a balancer");
    CHECK_REFUSED(receipt.expert_offsets = spare, "receipt.expert_offsets");
    CHECK_REFUSED(receipt.row_tokens = spare, "receipt.row_tokens");
    CHECK_REFUSED(receipt.source_counts = (int32_t *)last, "overlaps receipt.source_counts");
    CHECK_REFUSED(gate.ids = args.output, "overlaps gate.ids");
    CHECK_REFUSED(args.addend = args.workspace, "overlaps addend");
    CHECK_REFUSED(args.output = (void *)experts.down, "overlaps down");
    CHECK_REFUSED(args.output = (char *)args.input + 16, "overlaps input");
    epf_balancer_destroy(balancer);
    member_step(&m);
    member_destroy(&m);
}

static void bad_arguments_are_refused(void) {
    rig_create(full_model);
    rig_run((scenario){.ranks = 1, .tokens = {4}}, try_bad_arguments);
    rig_destroy();
}

static void size_every_batch(rank_context *self) {
    member m;
    member_create(self, &m, NULL);
    epf_layer_args args = m.args;
    size_t bytes = 0, before = 0;
    for (args.tokens = 0; args.tokens <= TOKENS; args.tokens++, before = bytes) {
        CHECK_OK(epf_layer_bytes(m.group, &args, &bytes));
        CHECK(bytes >= before);
    }
    member_destroy(&m);
}

static void a_workspace_serves_smaller_batches(void) {
    run_in_both_regimes(full_model, (scenario){.ranks = 2, .tokens = {1, 1}}, size_every_batch);
}

// Ranks with GPUs of their own need a machine with several, so the rule is checked alone.
static void the_exchange_leaves_sms_to_others(void) {
    epf_group group = {.comm.ranks = 1, .device_sms = 132};
    CHECK(epf_layer_exchange_sms(&group, HT) == 132);
    group.comm.ranks = 8;
    CHECK(epf_layer_exchange_sms(&group, HT) == 116);
    CHECK(epf_layer_exchange_sms(&group, LL) == 0);
    group.device_sms = 14;
    CHECK(epf_layer_exchange_sms(&group, HT) == EPF_DEFAULT_HT_SMS);
    group.config.sms = 132;
    CHECK(epf_layer_exchange_sms(&group, HT) == 0);
    group.config.sms = 0;
    group.shares_gpu = true;
    CHECK(epf_layer_exchange_sms(&group, HT) == 0);
}

int main(int argc, char **argv) {
    static const test_case cases[] = {CASE(it_matches_the_dense_layer),
                                      CASE(invariant_mode_gives_the_same_bits),
                                      CASE(fp8_combine_is_close_and_invariant),
                                      CASE(loads_travel_with_the_call),
                                      CASE(a_graph_replays),
                                      CASE(a_refusal_fails_the_peers_and_keeps_the_step),
                                      CASE(too_little_capacity_gives_zeros),
                                      CASE(ranks_must_agree_on_the_layer),
                                      CASE(a_silent_rank_times_out_and_is_masked),
                                      CASE(bad_arguments_are_refused),
                                      CASE(the_exchange_leaves_sms_to_others),
                                      CASE(a_workspace_serves_smaller_batches)};
    // Ranks that wait for each other each need a hardware queue.
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
    if (argc > 2 && strcmp(argv[2], "early_sends") == 0) {
#if EPF_WITH_CUDA
        epf_layer_force_early_sends(true);
#endif
        memmove(argv + 2, argv + 3, (size_t)(--argc - 1) * sizeof *argv);
    }
    if (argc > 2 && strcmp(argv[2], "nccl_gin") == 0) {
        use_test_rma_plugin();
        claim_nccl_host(0);
        skip_without(rig_transport = EPF_TRANSPORT_NCCL_GIN);
        memmove(argv + 2, argv + 3, (size_t)(--argc - 1) * sizeof *argv);
    }
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
