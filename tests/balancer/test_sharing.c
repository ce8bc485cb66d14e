// The rules that share counts, through a group, with a thread for each rank. On a GPU, allocating
// and freeing wait for the device, so the ranks do that only between barriers.
#include "balance/route/rules.h"
#include "balancer/rule_trial.h"
#include "group/ranks.h"
#include "support/device.h"
#include "support/loopback.h"
#include "support/random.h"

#include <stdlib.h>

#define RANKS 3
#define EXPERTS 30
#define SLOTS 47

typedef struct member {
    rank_context *self;
    epf_group *group;
    epf_balancer *balancer;
    epf_balancer_config config;
    epf_stream stream;
    uint64_t seed; // the same on all ranks
    rule_step step;
    rule_arrays arrays;
} member;

static epf_group_config group_config(void) {
    epf_group_config config = small_config();
    config.experts = SLOTS;
    config.max_statistics = EXPERTS + 3;
    return config;
}

static member member_create(rank_context *self, epf_group_config config, int64_t weight_rows) {
    member m = {self, create_group(self, config), .stream = device_stream_create(test_backend),
                .seed = 5};
    m.config = rule_config(EXPERTS, SLOTS, self->ranks, &m.seed);
    for (int slot = 0; slot < SLOTS; slot++)
        ((int32_t *)m.config.slot_to_expert)[slot] = slot * 7 % EXPERTS;
    m.config.rank = self->rank;
    m.config.weight_rows = weight_rows;
    CHECK_OK(epf_balancer_create(&m.config, &m.balancer));
    return m;
}

static void member_destroy(const member *m) {
    epf_balancer_destroy(m->balancer);
    epf_group_destroy(m->group);
    device_stream_destroy(test_backend, m->stream);
    free((void *)m->config.slot_to_expert);
}

static void begin_step(member *m, epf_replica_rule rule, epf_regime regime, const bool *masked,
                       int most_tokens) {
    m->step = rule_step_draw(&m->config, masked, most_tokens, &m->seed);
    rule_step_solve(&m->step, rule);
    m->arrays = rule_arrays_create(&m->step, m->self->rank, m->stream, random_bits(&m->seed));
    m->arrays.args.group = m->group;
    m->arrays.args.rule = rule;
    m->arrays.args.regime = regime;
    CHECK_OK(epf_balancer_end_step(m->balancer, NULL, m->stream));
    barrier(m->self);
}

static epf_status route(const member *m, const epf_balancer_route_args *args) {
    epf_status status = epf_balancer_route(m->balancer, args, m->stream);
    device_sync(test_backend, m->stream);
    return status == EPF_OK ? epf_group_check(m->group) : status;
}

static void end_step(const member *m) {
    barrier(m->self);
    rule_arrays_free(&m->arrays);
    rule_step_free(&m->step);
}

static void run_step(member *m, epf_replica_rule rule, epf_regime regime, int most_tokens) {
    begin_step(m, rule, regime, NULL, most_tokens);
    for (int repeat = 0; repeat < 2; repeat++) {
        m->arrays.args.repeat = repeat;
        rule_arrays_load(&m->arrays, &m->step, m->self->rank);
        CHECK_OK(route(m, &m->arrays.args));
        rule_arrays_check(&m->arrays, &m->step, m->self->rank, true);
        check_load(m->balancer, &m->step, m->self->rank, 1, m->stream);
    }
    end_step(m);
}

// Few rows take the matching, and many take the rounds and several tiles.
static void run_steps(rank_context *self, epf_group_config config) {
    member m = member_create(self, config, 20);
    for (int step = 0; step < 8; step++)
        run_step(&m, step % 4 == 3 ? EPF_RULE_SPLIT : EPF_RULE_SHARED,
                 step / 2 % 3 == 1 ? EPF_HIGH_THROUGHPUT : EPF_LOW_LATENCY, step % 2 ? 300 : 4);
    member_destroy(&m);
}

static void share_on_one_node(rank_context *self) {
    run_steps(self, group_config());
}

static void all_ranks_follow_one_answer(void) {
    run_ranks((rank_run){share_on_one_node, .ranks = RANKS});
}

static void share_between_nodes(rank_context *self) {
    epf_group_config config = group_config();
    config.node = 1 + self->rank / 2;
    config.transport = test_backend == EPF_BACKEND_CPU ? EPF_TRANSPORT_MPI : EPF_TRANSPORT_NCCL;
    run_steps(self, config);
}

static void counts_cross_a_network(void) {
    use_loopback(test_backend);
    run_ranks((rank_run){share_between_nodes, .ranks = RANKS});
}

static void refuse_and_disagree(rank_context *self) {
    member m = member_create(self, group_config(), 144);
    for (int fault = 0; fault < 2; fault++) {
        epf_replica_rule rule = fault ? EPF_RULE_SPLIT : EPF_RULE_SHARED;
        begin_step(&m, rule, (epf_regime)fault, NULL, 4);
        epf_balancer_route_args args = m.arrays.args;
        args.topk = self->rank == 1 ? 0 : args.topk;
        if (self->rank == 1) {
            CHECK_FAILS(route(&m, &args), EPF_ERROR_ARGUMENT, "topk is 0");
        } else {
            CHECK_FAILS(route(&m, &args), EPF_ERROR_PEER, "rank 1 refused");
            rule_arrays_check(&m.arrays, &m.step, self->rank, false);
        }
        end_step(&m);
        run_step(&m, rule, (epf_regime)fault, 4);
    }
    begin_step(&m, self->rank ? EPF_RULE_SHARED : EPF_RULE_SPLIT, EPF_LOW_LATENCY, NULL, 4);
    CHECK(route(&m, &m.arrays.args) == EPF_ERROR_MISMATCH);
    rule_arrays_check(&m.arrays, &m.step, self->rank, false);
    end_step(&m);
    member_destroy(&m);
}

static void a_refusal_keeps_the_step_and_another_rule_is_a_mismatch(void) {
    run_ranks((rank_run){refuse_and_disagree, .ranks = RANKS});
}

// On a GPU the calls are captured before the mask.
static void route_without_a_rank(rank_context *self) {
    static const bool masked[RANKS] = {[1] = true};
    static const epf_replica_rule rules[] = {EPF_RULE_SHARED, EPF_RULE_SPLIT};
    member m = member_create(self, group_config(), 144), steps[2];
    device_graph *graphs[2] = {0};
    for (int at = 0; at < 2; at++) {
        begin_step(&m, rules[at], (epf_regime)at, masked, 30);
        steps[at] = m;
        if (test_backend == EPF_BACKEND_CUDA) {
            device_capture_begin(m.stream);
            CHECK_OK(epf_balancer_route(m.balancer, &m.arrays.args, m.stream));
            graphs[at] = device_capture_end(m.stream);
        }
        barrier(self);
    }
    if (!masked[self->rank])
        CHECK_OK(epf_group_mask(m.group, masked));
    barrier(self);
    for (int at = 0; at < 2 && !masked[self->rank]; at++) {
        if (graphs[at])
            device_graph_launch(graphs[at], m.stream);
        else
            CHECK_OK(route(&m, &steps[at].arrays.args));
        rule_arrays_check(&steps[at].arrays, &steps[at].step, self->rank, true);
        CHECK_OK(epf_group_check(m.group));
    }
    for (int at = 0; at < 2; at++) {
        end_step(&steps[at]);
        if (graphs[at])
            device_graph_destroy(graphs[at]);
    }
    member_destroy(&m);
}

static void a_masked_rank_is_not_chosen(void) {
    run_ranks((rank_run){route_without_a_rank, .ranks = RANKS});
}

static void check_automatic(rank_context *self, epf_group_config config, epf_replica_rule decode,
                            epf_replica_rule prefill) {
    member m = member_create(self, config, 144);
    CHECK(epf_automatic_rule(m.balancer, m.group, EPF_LOW_LATENCY) == decode);
    CHECK(epf_automatic_rule(m.balancer, m.group, EPF_HIGH_THROUGHPUT) == prefill);
    begin_step(&m, decode, EPF_LOW_LATENCY, NULL, 4);
    m.arrays.args.rule = EPF_RULE_AUTO;
    CHECK_OK(route(&m, &m.arrays.args));
    rule_arrays_check(&m.arrays, &m.step, self->rank, true);
    if (config.max_statistics < EXPERTS) {
        m.arrays.args.rule = EPF_RULE_SHARED;
        CHECK_FAILS(route(&m, &m.arrays.args), EPF_ERROR_ARGUMENT, "max_statistics is 29");
    }
    end_step(&m);
    member_destroy(&m);
}

static void choose_by_the_group(rank_context *self) {
    epf_group_config config = group_config();
    check_automatic(self, config, EPF_RULE_FIXED, EPF_RULE_SPLIT);
    config.hidden = 4096;
    check_automatic(self, config, EPF_RULE_SHARED, EPF_RULE_SPLIT);
    config.max_statistics = EXPERTS - 1;
    check_automatic(self, config, EPF_RULE_FIXED, EPF_RULE_ROUND_ROBIN);
}

static void the_automatic_rule_suits_the_group(void) {
    run_ranks((rank_run){choose_by_the_group, .ranks = 2});
}

int main(int argc, char **argv) {
    static const test_case cases[] = {
        CASE(all_ranks_follow_one_answer),
        CASE(a_refusal_keeps_the_step_and_another_rule_is_a_mismatch),
        CASE(a_masked_rank_is_not_chosen),
        CASE(the_automatic_rule_suits_the_group),
        CASE(counts_cross_a_network),
    };
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
