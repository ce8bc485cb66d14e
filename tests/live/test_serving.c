// The background thread beside a real exchange. On CUDA the steps are replays of one graph.
#include "rig.h"

#include "comm/system.h"
#include "support/random.h"

#include <math.h>
#include <stdio.h>

#if EPF_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

typedef struct pair {
    live_model *balanced, *plain;
    uint64_t steps;
} pair;

static pair make_pair(rank_context *self, live_shape shape) {
    pair models = {.balanced = make_model(self, shape)};
    shape.balanced = shape.host_copy = false;
    shape.stream = models.balanced->stream;
    models.plain = make_model(self, shape);
    start(models.balanced);
    live_model_capture(models.balanced);
    live_model_capture(models.plain);
    barrier(self);
    return models;
}

static void step_both(pair *models, int phase) {
    live_model *both[] = {models->balanced, models->plain};
    for (int at = 0; at < 2; at++) {
        live_model_feed(both[at], models->steps, phase);
        live_model_step(both[at]);
    }
    CHECK_THAT(live_model_same_output(both[0], both[1]), "rank %d's output differs in step %d",
               both[0]->rank, (int)models->steps);
    models->steps++;
}

static void end_pair(rank_context *self, const pair *models) {
    check_slots(models->balanced);
    end_model(self, models->plain);
    end_model(self, models->balanced);
}

// Counts sweeps, not steps, so that a busy machine does not change the outcome.
static void step_for_sweeps(rank_context *self, pair *models, int phase, int sweeps) {
    int64_t enough = state_of(models->balanced).sweeps + sweeps;
    for (int step = 0; !on_all_ranks(self, state_of(models->balanced).sweeps >= enough); step++) {
        CHECK(step < PATIENCE);
        step_both(models, phase);
    }
}

static double imbalance_over(rank_context *self, pair *models, int phase, int steps,
                             double *plain) {
    live_model_take_imbalance(models->balanced, &self->bootstrap);
    live_model_take_imbalance(models->plain, &self->bootstrap);
    for (int step = 0; step < steps; step++)
        step_both(models, phase);
    *plain = live_model_take_imbalance(models->plain, &self->bootstrap);
    return live_model_take_imbalance(models->balanced, &self->bootstrap);
}

static void follow_load(rank_context *self, live_shape shape, uint64_t least_steps) {
    pair models = make_pair(self, shape);
    double plain = 0, balanced = 0;
    for (int phase = 0; phase < 2 || models.steps < least_steps; phase++) {
        step_for_sweeps(self, &models, phase, 4);
        balanced = imbalance_over(self, &models, phase, 40, &plain);
        CHECK_THAT(plain > 1.3 && balanced < 1.12, "the imbalance is %.3f, and %.3f unbalanced",
                   balanced, plain);
    }
    epf_rebalancer_state state = state_of(models.balanced);
    CHECK(state.steps == (int64_t)models.steps && state.reported_steps == state.steps);
    CHECK(state.running && state.rounds > 0 && state.balance_planned <= state.balance_found);
    if (self->rank == 0)
        printf("  %d steps, %d switches, %d slots moved; imbalance %.3f, unbalanced %.3f\n",
               (int)state.steps, (int)state.rounds, (int)state.moved_slots, balanced, plain);
    end_pair(self, &models);
}

static void follow_for_long(rank_context *self) {
    follow_load(self, small_shape(), 3000);
}

static void outputs_stay_identical_while_the_imbalance_falls(void) {
    run_ranks((rank_run){.function = follow_for_long, .ranks = 4});
}

static void follow_in_high_throughput(rank_context *self) {
    live_shape shape = small_shape();
    shape.regime = EPF_HIGH_THROUGHPUT;
    shape.rebalancer.staging_slots = 2;
    shape.rebalancer.decayed = true;
    follow_load(self, shape, 0);
}

static void high_throughput_carries_the_reports_too(void) {
    run_ranks((rank_run){.function = follow_in_high_throughput, .ranks = 3});
}

static void follow_from_the_host(rank_context *self) {
    live_shape shape = small_shape();
    shape.host_copy = true;
    shape.rebalancer.source = EPF_WEIGHTS_FROM_HOST;
    shape.expert_bytes = test_backend == EPF_BACKEND_CUDA ? 1100000 : 30000;
    follow_load(self, shape, 0);
}

static void weights_come_from_the_host_copy(void) {
    run_ranks((rank_run){.function = follow_from_the_host, .ranks = 3});
}

// Two layers' loads take two messages.
static void follow_with_groups(rank_context *self) {
    live_shape shape = small_shape();
    shape.balancer.experts = 192;
    shape.balancer.slots = 208;
    shape.balancer.nodes = 2;
    shape.rebalancer.groups = 8;
    shape.rebalancer.staging_slots = 4;
    shape.tokens = 48;
    shape.hidden = 8;
    shape.expert_bytes = 0;
    pair models = make_pair(self, shape);
    double plain = 0, before = imbalance_over(self, &models, 0, shape.balancer.window, &plain);
    step_for_sweeps(self, &models, 0, 1);
    epf_rebalancer_state state = state_of(models.balanced);
    CHECK_THAT(fabs(state.balance_found - before) < 0.04, "the sweep found %.3f, and the rows %.3f",
               state.balance_found, before);
    CHECK(state.moved_slots > 0 && state.balance_planned < state.balance_found);

    int32_t plan[LAYERS][224];
    CHECK(models.balanced->info.slots == 224);
    CHECK_OK(epf_rebalancer_get_plan(models.balanced->rebalancer, plan[0]));
    for (int layer = 0; layer < LAYERS; layer++) {
        int nodes_of_group[8] = {0};
        for (int slot = 0; slot < 224; slot++)
            if (plan[layer][slot] != EPF_NO_EXPERT)
                nodes_of_group[plan[layer][slot] / 24] |= 1 << slot / 112;
        for (int group = 0; group < 8; group++)
            CHECK(nodes_of_group[group] == 1 || nodes_of_group[group] == 2);
    }
    end_pair(self, &models);
}

static void many_experts_keep_their_groups_on_nodes(void) {
    run_ranks((rank_run){.function = follow_with_groups, .ranks = 4});
}

static void step_until_installed(rank_context *self, pair *models) {
    for (int step = 0; !on_all_ranks(self, !state_of(models->balanced).install_pending); step++) {
        CHECK(step < PATIENCE);
        step_both(models, 0);
    }
}

// Rank 0 asks long before the others.
static void install_plans(rank_context *self) {
    live_shape shape = small_shape();
    shape.rebalancer.installs_only = true;
    shape.rebalancer.staging_slots = 3;
    shape.rebalancer.layers_at_once = LAYERS;
    pair models = make_pair(self, shape);
    epf_rebalancer *rebalancer = models.balanced->rebalancer;
    int32_t plan[LAYERS * SERVING];
    random_plan(1, plan);
    if (self->rank == 0) {
        CHECK_OK(epf_rebalancer_install(rebalancer, plan));
        CHECK_FAILS(epf_rebalancer_install(rebalancer, plan), EPF_ERROR_ARGUMENT, "pending");
    }
    for (int step = 0; step < 10; step++)
        step_both(&models, 0);
    CHECK(state_of(models.balanced).rounds == 0 || self->ranks == 1);
    if (self->rank != 0)
        CHECK_OK(epf_rebalancer_install(rebalancer, plan));
    step_until_installed(self, &models);
    check_plan_is(models.balanced, plan);
    end_pair(self, &models);
}

static void a_callers_plan_is_installed_across_processes(void) {
    run_ranks((rank_run){.function = install_plans, .ranks = 1});
    run_ranks((rank_run){.function = install_plans, .ranks = 2, .processes = 2});
    if (test_backend == EPF_BACKEND_CPU)
        run_ranks_each_way(install_plans, 7);
}

static void demand_much(rank_context *self) {
    live_shape shape = small_shape();
    shape.rebalancer.min_gain = 0.9;
    pair models = make_pair(self, shape);
    step_for_sweeps(self, &models, 0, 1);
    epf_rebalancer_state state = state_of(models.balanced);
    CHECK(state.rounds == 0 && state.kept_layers > 0 && state.balance_found > 1.1);
    CHECK(state.balance_planned == state.balance_found);
    end_pair(self, &models);
}

static void a_small_gain_moves_nothing(void) {
    run_ranks((rank_run){.function = demand_much, .ranks = 4});
}

// Random plans keep the threads busy, so that stops meet them in every state.
static void stop_and_start(rank_context *self) {
    pair models = make_pair(self, small_shape());
    const live_model *model = models.balanced;
    uint64_t seed = 5;
    int interrupted = 0;
    for (int stop = 0; stop < 60 || !on_all_ranks(self, interrupted >= 5); stop++) {
        CHECK(stop < PATIENCE);
        int32_t plan[LAYERS * SERVING];
        random_plan((uint64_t)stop, plan);
        if (on_all_ranks(self, !state_of(model).install_pending))
            CHECK_OK(epf_rebalancer_install(model->rebalancer, plan));
        for (int step = (int)random_between(&seed, 0, 30); step > 0; step--)
            step_both(&models, stop / 10);
        interrupted += state_of(model).migrating;
        CHECK_OK(epf_rebalancer_stop(model->rebalancer, model->stream));
        CHECK(!state_of(model).running);
        barrier(self); // on a shared GPU, a thread's last copy could queue behind a peer's step
        check_slots(model);
        if (stop % 2)
            step_both(&models, 0);
        start(model);
    }
    step_for_sweeps(self, &models, 0, 2);
    end_pair(self, &models);
}

static void a_stop_at_any_step_leaves_a_sound_plan(void) {
    run_ranks((rank_run){.function = stop_and_start, .ranks = 3});
}

// Tiny chunks make a round last long.
static live_model *step_into_a_long_round(rank_context *self) {
    live_shape shape = small_shape();
    shape.rebalancer.channel_bytes = 1024;
    shape.rebalancer.installs_only = true;
    shape.expert_bytes = 1 << 19;
    live_model *model = make_model(self, shape);
    int32_t plan[LAYERS * SERVING];
    random_plan(2, plan);
    start(model);
    CHECK_OK(epf_rebalancer_install(model->rebalancer, plan));
    live_model_feed(model, 0, 0);
    for (int step = 0; !on_all_ranks(self, state_of(model).migrating); step++) {
        CHECK(step < PATIENCE);
        live_model_step(model);
    }
    return model;
}

static void leave_one_by_one(rank_context *self) {
    live_model *model = step_into_a_long_round(self);
    for (int rank = 0; rank < self->ranks; rank++) {
        int64_t begun = epf_now_ns();
        if (rank == self->rank)
            live_model_destroy(model);
        CHECK(epf_now_ns() - begun < 5 * EPF_NS_PER_SECOND);
        barrier(self);
    }
}

static void destruction_cuts_a_round_short(void) {
    run_ranks((rank_run){.function = leave_one_by_one, .ranks = 3});
}

// The global mode is the one in which another thread's waits can break a capture.
static void capture_beside_a_round(rank_context *self) {
    live_model *model = step_into_a_long_round(self);
#if EPF_WITH_CUDA
    if (self->rank == 0 && test_backend == EPF_BACKEND_CUDA) {
        CHECK(cudaStreamBeginCapture(model->stream, cudaStreamCaptureModeGlobal) == cudaSuccess);
        live_model_enqueue(model);
        CHECK_FAILS(epf_rebalancer_stop(model->rebalancer, model->stream), EPF_ERROR_ARGUMENT,
                    "being captured");
        epf_sleep_ns(20 * EPF_NS_PER_MS);
        model->graph = device_capture_end(model->stream);
    }
#endif
    barrier(self);
    for (int step = 0; !on_all_ranks(self, state_of(model).rounds > 0); step++) {
        CHECK(step < 10 * PATIENCE);
        live_model_step(model);
    }
    check_slots(model);
    end_model(self, model);
}

static void steps_and_captures_go_on_during_a_round(void) {
    run_ranks((rank_run){.function = capture_beside_a_round, .ranks = 2});
}

int main(int argc, char **argv) {
    static const test_case cases[] = {
        CASE(outputs_stay_identical_while_the_imbalance_falls),
        CASE(high_throughput_carries_the_reports_too),
        CASE(weights_come_from_the_host_copy),
        CASE(many_experts_keep_their_groups_on_nodes),
        CASE(a_small_gain_moves_nothing),
        CASE(a_stop_at_any_step_leaves_a_sound_plan),
        CASE(destruction_cuts_a_round_short),
        CASE(steps_and_captures_go_on_during_a_round),
        CASE(a_callers_plan_is_installed_across_processes),
    };
    return run_live_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
