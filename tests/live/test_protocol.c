// What a real exchange does too seldom: lost reports, dead ranks and failed rounds. Here the test
// carries the reports, and checks the whole of every slot that any rank routes to.
#include "rig.h"

#include "balance/migrate/rebalancer.h"
#include "support/random.h"

#include <stdio.h>
#include <string.h>

#define RANKS 6
#define REPORT_BYTES (EPF_REPORT_WORDS * sizeof(int32_t))

typedef struct step_record {
    int32_t report[EPF_REPORT_WORDS];
    int32_t slots[LAYERS][EXPERTS];
} step_record;

typedef struct test_rank {
    rank_context *self;
    live_model *model; // with no rebalancer once its rank has died
    uint64_t seed;
    int miss_percent; // of steps in which this rank gets no reports
    int handle_steps;
    int64_t steps;
    bool lost;          // in the latest step, a live rank routed to a dead one
    epf_status failure; // the first that the thread reported
    char message[EPF_MESSAGE_BYTES];
    step_record history[8][RANKS];
} test_rank;

static test_rank make_test_rank(rank_context *self, live_shape shape) {
    shape.expert_bytes = 0;
    shape.tokens = EXPERTS;
    shape.topk = shape.hidden = 1;
    shape.rebalancer.channel_bytes = 1024;
    test_rank me = {.self = self,
                    .model = make_model(self, shape),
                    .seed = (uint64_t)self->rank,
                    .handle_steps = shape.rebalancer.handle_steps};
    int32_t ids[EXPERTS];
    for (int expert = 0; expert < EXPERTS; expert++)
        ids[expert] = expert;
    device_copy(test_backend, me.model->ids, ids, sizeof ids, me.model->stream);
    return me;
}

static void route_to_every_expert(const live_model *model, step_record *mine) {
    for (int layer = 0; layer < LAYERS; layer++) {
        epf_balancer_route_args route = {.size = sizeof route,
                                         .layer = layer,
                                         .topk = 1,
                                         .tokens = EXPERTS,
                                         .ids = model->ids,
                                         .slots = model->slots};
        CHECK_OK(epf_balancer_route(model->info.balancer, &route, model->stream));
        device_copy(test_backend, mine->slots[layer], model->slots, sizeof mine->slots[layer],
                    model->stream);
    }
    device_copy(test_backend, mine->report, model->info.report, REPORT_BYTES, model->stream);
}

// Gives whether any rank routed to this one.
static bool serve(const test_rank *me, const step_record *all) {
    const live_model *model = me->model;
    bool used = false;
    for (int layer = 0; layer < LAYERS; layer++) {
        int8_t checked[MOST_SLOTS] = {0};
        for (int at = 0; at < model->ranks * EXPERTS; at++) {
            int expert = at % EXPERTS;
            int slot = all[at / EXPERTS].slots[layer][expert] - model->info.first_slot;
            if (slot < 0 || slot >= model->info.local_slots || checked[slot] == 1 + expert)
                continue;
            used = true;
            checked[slot] = (int8_t)(1 + expert);
            CHECK_THAT(!model->rebalancer || live_model_holds(model, layer, slot, expert),
                       "step %d: rank %d's slot %d of layer %d does not hold expert %d",
                       (int)me->steps, model->rank, slot, layer, expert);
        }
    }
    return used;
}

static void step(test_rank *me) {
    const live_model *model = me->model;
    const epf_bootstrap *bootstrap = &me->self->bootstrap;
    step_record mine = {0}, *all = me->history[me->steps % 8];
    memset(mine.slots, -1, sizeof mine.slots);
    if (model->rebalancer)
        route_to_every_expert(model, &mine);
    CHECK(bootstrap->allgather(bootstrap->context, &mine, all, sizeof mine) == 0);
    me->lost = serve(me, all) && !model->rebalancer;
    if (me->handle_steps && me->steps >= me->handle_steps)
        serve(me, me->history[(me->steps - me->handle_steps) % 8]);
    me->steps++;
    if (!model->rebalancer)
        return;
    int32_t reports[RANKS][EPF_REPORT_WORDS] = {{0}};
    if (random_between(&me->seed, 0, 99) >= me->miss_percent)
        for (int rank = 0; rank < model->ranks; rank++)
            memcpy(reports[rank], all[rank].report, REPORT_BYTES);
    device_copy(test_backend, model->reports, reports, (size_t)model->ranks * REPORT_BYTES,
                model->stream);
    CHECK_OK(epf_rebalancer_end_step(model->rebalancer, model->reports, model->stream));
    device_sync(test_backend, model->stream);
}

#define STEP_UNTIL(me, condition)                                                                  \
    for (int taken = 0; !on_all_ranks((me)->self, !(me)->model->rebalancer || (condition));        \
         taken++, step(me))                                                                        \
    CHECK_THAT(taken < PATIENCE, "%s never came", #condition)

static live_shape installing_shape(void) {
    live_shape shape = small_shape();
    shape.rebalancer.installs_only = true;
    return shape;
}

static void install_and_wait(test_rank *me, uint64_t seed) {
    int32_t plan[LAYERS * SERVING];
    random_plan(seed, plan);
    CHECK_OK(epf_rebalancer_install(me->model->rebalancer, plan));
    STEP_UNTIL(me, !state_of(me->model).install_pending);
    check_plan_is(me->model, plan);
}

static void miss_reports(rank_context *self) {
    live_shape shape = installing_shape();
    shape.rebalancer.handle_steps = 5;
    test_rank me = make_test_rank(self, shape);
    me.miss_percent = 40;
    start(me.model);
    install_and_wait(&me, 1);
    epf_rebalancer_state state = state_of(me.model);
    CHECK(state.reported_steps > 0 && state.reported_steps < state.steps);
    end_model(self, me.model);
}

static void slots_outlive_late_ranks_and_old_handles(void) {
    run_ranks((rank_run){.function = miss_reports, .ranks = 4});
}

static void switch_together(rank_context *self) {
    test_rank me = make_test_rank(self, installing_shape());
    int32_t plan[LAYERS * SERVING];
    random_plan(3, plan);
    start(me.model);
    CHECK_OK(epf_rebalancer_install(me.model->rebalancer, plan));
    while (!on_all_ranks(self, !state_of(me.model).install_pending)) {
        CHECK(me.steps < PATIENCE);
        step(&me);
        struct {
            int64_t switched_step;
            int32_t plan[LAYERS * MOST_SLOTS];
        } mine = {0}, all[RANKS];
        epf_balancer_state state = {.size = sizeof state};
        CHECK_OK(epf_balancer_get_state(me.model->info.balancer, &state));
        mine.switched_step = state.switched_step;
        CHECK_OK(epf_rebalancer_get_plan(me.model->rebalancer, mine.plan));
        CHECK(self->bootstrap.allgather(self->bootstrap.context, &mine, all, sizeof mine) == 0);
        CHECK(memcmp(&mine, &all[0], sizeof mine) == 0);
    }
    CHECK(state_of(me.model).rounds > 3);
    end_model(self, me.model);
}

static void all_ranks_switch_in_the_same_step(void) {
    run_ranks((rank_run){.function = switch_together, .ranks = 3});
}

// The survivors hear of it at different steps.
static void die_at(test_rank *me, int victim, int death_step) {
    bool dead[RANKS] = {0};
    dead[victim] = true;
    while (me->steps < death_step)
        step(me);
    barrier(me->self);
    if (me->self->rank == victim) {
        epf_rebalancer_destroy(me->model->rebalancer);
        me->model->rebalancer = NULL;
    }
    barrier(me->self);
    for (int rank = 0; rank < RANKS; rank++) {
        if (rank == me->self->rank && rank != victim)
            CHECK_OK(epf_rebalancer_drop_ranks(me->model->rebalancer, dead));
        step(me);
    }
}

static void restore_lost_experts(rank_context *self) {
    int trials = test_backend == EPF_BACKEND_CUDA ? 2 : 12;
    for (int trial = 0; trial < trials; trial++) {
        live_shape shape = small_shape();
        int32_t plan[LAYERS * SERVING];
        for (int at = 0; at < LAYERS * SERVING; at++) // unbalanced, so that rounds are under way
            plan[at] = at % SERVING < EXPERTS ? at % SERVING : at % 3;
        shape.balancer.slot_to_expert = plan;
        shape.balancer.window = 1;
        shape.host_copy = true;
        test_rank me = make_test_rank(self, shape);
        start(me.model);
        die_at(&me, trial % RANKS, 3 + 4 * trial);
        for (int quiet = 0; quiet < 10; quiet = on_all_ranks(self, !me.lost) ? quiet + 1 : 0) {
            CHECK(me.steps < PATIENCE);
            step(&me);
        }
        int64_t sweeps = me.model->rebalancer ? state_of(me.model).sweeps : 0;
        STEP_UNTIL(&me, state_of(me.model).sweeps > sweeps + 1);
        end_model(self, me.model);
    }
}

static void a_dead_ranks_experts_are_restored(void) {
    run_ranks((rank_run){.function = restore_lost_experts, .ranks = RANKS});
}

static bool has_failed(test_rank *me) {
    if (me->failure == EPF_OK) {
        me->failure = epf_rebalancer_check(me->model->rebalancer);
        snprintf(me->message, sizeof me->message, "%s", epf_last_error());
    }
    return me->failure != EPF_OK;
}

static void lose_experts(rank_context *self) {
    test_rank me = make_test_rank(self, installing_shape());
    start(me.model);
    bool dead[RANKS] = {0};
    dead[self->rank] = true;
    CHECK_FAILS(epf_rebalancer_drop_ranks(me.model->rebalancer, dead), EPF_ERROR_ARGUMENT,
                "this rank");
    for (int rank = 0; rank < RANKS; rank++)
        dead[rank] = rank != self->rank;
    CHECK_FAILS(epf_rebalancer_drop_ranks(me.model->rebalancer, dead), EPF_ERROR_ARGUMENT,
                "leaves 5 slots");
    die_at(&me, 2, 1);
    STEP_UNTIL(&me, has_failed(&me));
    bool explained = me.failure == EPF_ERROR_UNAVAILABLE && strstr(me.message, "no host copy");
    CHECK(explained || me.failure == EPF_ERROR_PEER || self->rank == 2);
    CHECK(!on_all_ranks(self, !explained));
    barrier(self);
    live_model_destroy(me.model);
}

static void without_a_host_copy_a_lost_expert_is_reported(void) {
    run_ranks((rank_run){.function = lose_experts, .ranks = RANKS});
}

static void copy_from_the_host(const live_model *model, const epf_move *move) {
    for (int at = 0; at < LIVE_TENSORS; at++) {
        const epf_expert_tensor *tensor = &model->tensors[move->layer * LIVE_TENSORS + at];
        device_copy(test_backend,
                    (char *)tensor->slots + (size_t)move->to_slot * tensor->slots_stride_bytes,
                    (const char *)tensor->host + (size_t)move->expert * tensor->bytes,
                    tensor->bytes, model->stream);
    }
}

// Gives whether a round was waiting.
static bool take_a_round(const test_rank *me, bool succeeds) {
    const live_model *model = me->model;
    const epf_move *moves = NULL;
    int32_t count = 0;
    CHECK_OK(epf_rebalancer_get_moves(model->rebalancer, &moves, &count));
    for (const epf_move *move = moves; move < moves + count; move++) {
        if (move->from_rank == model->rank)
            CHECK(live_model_holds(model, move->layer, move->from_slot, move->expert));
        if (move->to_rank == model->rank && succeeds)
            copy_from_the_host(model, move);
    }
    if (count)
        CHECK_OK(epf_rebalancer_finish_moves(model->rebalancer, succeeds));
    return count > 0;
}

static void copy_by_hand(rank_context *self) {
    live_shape shape = installing_shape();
    shape.rebalancer.source = EPF_WEIGHTS_FROM_CALLER;
    shape.host_copy = true;
    test_rank me = make_test_rank(self, shape);
    epf_rebalancer *rebalancer = me.model->rebalancer;
    CHECK_OK(epf_rebalancer_start(rebalancer, NULL, 0));
    CHECK_FAILS(epf_rebalancer_finish_moves(rebalancer, true), EPF_ERROR_ARGUMENT, "no round");
    int32_t plan[LAYERS * SERVING];
    random_plan(4, plan);

    // Rank 1 fails the second round.
    CHECK_OK(epf_rebalancer_install(rebalancer, plan));
    int rounds = 0;
    STEP_UNTIL(&me, (rounds += take_a_round(&me, self->rank != 1 || rounds != 1),
                     !state_of(me.model).install_pending));
    CHECK(rounds == 2 && state_of(me.model).rounds == 1);
    STEP_UNTIL(&me, has_failed(&me));
    CHECK(strstr(me.message, self->rank == 1 ? "the caller failed" : "rank 1 failed"));

    CHECK_OK(epf_rebalancer_install(rebalancer, plan));
    STEP_UNTIL(&me, (take_a_round(&me, true), !state_of(me.model).install_pending));
    check_plan_is(me.model, plan);
    end_model(self, me.model);
}

static void the_caller_copies_and_may_fail(void) {
    run_ranks((rank_run){.function = copy_by_hand, .ranks = 3});
}

// The other ranks had staged the dropped round's plans, for layers that the next install leaves.
static void drop_a_staged_round(rank_context *self) {
    live_shape shape = installing_shape();
    shape.rebalancer.source = EPF_WEIGHTS_FROM_CALLER;
    shape.host_copy = true;
    test_rank me = make_test_rank(self, shape);
    epf_rebalancer *rebalancer = me.model->rebalancer;
    int32_t plan[LAYERS * SERVING];
    random_plan(6, plan);
    start(me.model);
    CHECK_OK(epf_rebalancer_install(rebalancer, plan));
    STEP_UNTIL(&me, (take_a_round(&me, self->rank != 1), !state_of(me.model).install_pending));
    STEP_UNTIL(&me, has_failed(&me));
    for (int at = 0; at < shape.rebalancer.layers_at_once * SERVING; at++)
        plan[at] = at % SERVING % EXPERTS;
    CHECK_OK(epf_rebalancer_install(rebalancer, plan));
    STEP_UNTIL(&me, (take_a_round(&me, true), !state_of(me.model).install_pending));
    end_model(self, me.model);
}

static void a_dropped_round_never_takes_effect(void) {
    run_ranks((rank_run){.function = drop_a_staged_round, .ranks = 3});
}

// Rank 0 works alone, as if rank 1's process had been stopped.
static void wait_in_vain(rank_context *self) {
    live_shape shape = small_shape();
    shape.rebalancer.timeout_seconds = 0.05;
    live_model *model = make_model(self, shape);
    epf_rebalancer *rebalancer = model->rebalancer;
    if (self->rank == 0) {
        CHECK_OK(epf_read_tensors(rebalancer, model->tensors, model->tensor_count, false,
                                  &rebalancer->tensors));
        CHECK_FAILS(epf_make_moves(rebalancer, &(epf_move){.from_rank = 1}, 1, false),
                    EPF_ERROR_TIMEOUT, "rank 1 sent no weights");
        CHECK_FAILS(epf_make_moves(rebalancer, &(epf_move){.to_rank = 1}, 1, false),
                    EPF_ERROR_TIMEOUT, "rank 1 took no weights");
        epf_free_tensors(&rebalancer->tensors);
    }
    int32_t plan[LAYERS * SERVING];
    random_plan(8, plan);
    CHECK_OK(epf_rebalancer_install(rebalancer, plan));
    CHECK_OK(epf_rebalancer_set_timeout(rebalancer, 30));
    CHECK_OK(epf_rebalancer_commit(rebalancer, model->tensors, model->tensor_count,
                                   &self->bootstrap, model->stream));
    check_plan_is(model, plan);
    check_slots(model);
    end_model(self, model);
}

static void a_silent_peer_is_named_and_the_channel_recovers(void) {
    run_ranks((rank_run){.function = wait_in_vain, .ranks = 2});
}

static bool on_third_asking(void *context) {
    return ++*(int *)context >= 3;
}

// Rank 0 is in a commit's transfer, which rank 1 never joins.
static void interrupt_a_transfer(rank_context *self) {
    int asked = 0;
    live_shape shape = small_shape();
    shape.rebalancer.interrupted = on_third_asking;
    shape.rebalancer.interrupted_context = &asked;
    live_model *model = make_model(self, shape);
    epf_rebalancer *rebalancer = model->rebalancer;
    if (self->rank == 0) {
        CHECK_OK(epf_read_tensors(rebalancer, model->tensors, model->tensor_count, false,
                                  &rebalancer->tensors));
        rebalancer->session = &(epf_bootstrap_session){0};
        CHECK(epf_make_moves(rebalancer, &(epf_move){.from_rank = 1}, 1, false) ==
              EPF_ERROR_ABORTED);
        CHECK(asked == 3);
        rebalancer->session = NULL;
        epf_free_tensors(&rebalancer->tensors);
    }
    asked = INT32_MIN;
    CHECK_FAILS(epf_rebalancer_commit(rebalancer, model->tensors, model->tensor_count,
                                      &self->bootstrap, model->stream),
                self->rank ? EPF_ERROR_PEER : EPF_ERROR_ABORTED, "it needs a reset");
    CHECK_FAILS(epf_rebalancer_set_timeout(rebalancer, -1), EPF_ERROR_ARGUMENT, "seconds is -1");
    CHECK_OK(epf_rebalancer_reset(rebalancer, &self->bootstrap, model->stream));
    int32_t plan[LAYERS * SERVING];
    random_plan(8, plan);
    CHECK_OK(epf_rebalancer_install(rebalancer, plan));
    CHECK_OK(epf_rebalancer_commit(rebalancer, model->tensors, model->tensor_count,
                                   &self->bootstrap, model->stream));
    check_plan_is(model, plan);
    check_slots(model);
    end_model(self, model);
}

static void an_abort_lasts_until_a_reset(void) {
    run_ranks((rank_run){.function = interrupt_a_transfer, .ranks = 2});
}

static bool plans_agree(const test_rank *me) {
    const epf_bootstrap *bootstrap = &me->self->bootstrap;
    int32_t plan[LAYERS * MOST_SLOTS] = {0};
    CHECK_OK(epf_rebalancer_get_plan(me->model->rebalancer, plan));
    uint64_t mine = epf_hash_bytes(0, plan, sizeof plan), all[RANKS];
    CHECK(bootstrap->allgather(bootstrap->context, &mine, all, sizeof mine) == 0);
    return on_all_ranks(me->self, mine == all[0]);
}

static void reset_behind_a_switch(rank_context *self) {
    test_rank me = make_test_rank(self, installing_shape());
    const live_model *model = me.model;
    int32_t plan[LAYERS * SERVING];
    random_plan(3, plan);
    CHECK_OK(epf_rebalancer_install(model->rebalancer, plan));
    me.miss_percent = self->rank == 0 ? 80 : 0;
    start(model);
    STEP_UNTIL(&me, !plans_agree(&me));
    CHECK_OK(epf_rebalancer_reset(model->rebalancer, &self->bootstrap, model->stream));
    CHECK(plans_agree(&me));
    CHECK(!state_of(model).running && state_of(model).rounds > 0);
    check_slots(model);

    me.miss_percent = 0;
    start(model);
    STEP_UNTIL(&me, !state_of(model).install_pending);
    check_plan_is(model, plan);
    end_model(self, me.model);
}

static void a_reset_gives_all_ranks_the_latest_plan(void) {
    run_ranks((rank_run){.function = reset_behind_a_switch, .ranks = 3});
}

static void expect_failure(test_rank *me, const char *words) {
    me->failure = EPF_OK;
    STEP_UNTIL(me, has_failed(me));
    CHECK_THAT(me->failure == EPF_ERROR_MISMATCH && strstr(me->message, words), "%s", me->message);
    CHECK(state_of(me->model).rounds == 0);
}

static void disagree(rank_context *self) {
    test_rank me = make_test_rank(self, installing_shape());
    const live_model *model = me.model;
    int32_t plan[LAYERS * SERVING];
    random_plan((uint64_t)self->rank, plan);
    start(model);
    CHECK_OK(epf_rebalancer_install(model->rebalancer, plan));
    expect_failure(&me, "asked to install");

    CHECK_OK(epf_rebalancer_stop(model->rebalancer, model->stream));
    CHECK_OK(
        epf_rebalancer_start(model->rebalancer, model->tensors, model->tensor_count - self->rank));
    random_plan(9, plan);
    CHECK_OK(epf_rebalancer_install(model->rebalancer, plan));
    expect_failure(&me, "different tensors");

    CHECK_OK(epf_rebalancer_stop(model->rebalancer, model->stream));
    start(model);
    install_and_wait(&me, 9);
    end_model(self, me.model);
}

static void ranks_that_disagree_move_nothing(void) {
    run_ranks((rank_run){.function = disagree, .ranks = 2});
}

int main(int argc, char **argv) {
    static const test_case cases[] = {
        CASE(slots_outlive_late_ranks_and_old_handles),
        CASE(all_ranks_switch_in_the_same_step),
        CASE(a_dead_ranks_experts_are_restored),
        CASE(without_a_host_copy_a_lost_expert_is_reported),
        CASE(the_caller_copies_and_may_fail),
        CASE(a_dropped_round_never_takes_effect),
        CASE(a_silent_peer_is_named_and_the_channel_recovers),
        CASE(an_abort_lasts_until_a_reset),
        CASE(a_reset_gives_all_ranks_the_latest_plan),
        CASE(ranks_that_disagree_move_nothing),
    };
    return run_live_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
