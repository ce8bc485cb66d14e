// Calls in the orders that programs make them, with no wait on the host between them.
#include "trial.h"

#include "group/group.h"
#include "support/random.h"

#include <stdlib.h>

#define SMALL 3000
#define LAYERS 64
#define STEPS_WITH_THE_SAME_SHAPES 1000
#define SOAK_TRIALS 12

// The high-throughput jobs of these cases mix both regimes on one group.
static epf_regime some_regime(void) {
    return one_in(2) ? me.regime : EPF_LOW_LATENCY;
}

// One that leaves no error and never waits on the host.
static test_shape quiet_shape(const test_team *team, epf_regime regime) {
    test_shape shape = draw_shape(team, regime, SMALL);
    shape.bad_ids = shape.measures = false;
    return shape;
}

static test_shape forward_shape(const test_team *team, epf_regime regime) {
    test_shape shape = quiet_shape(team, regime);
    shape.prepares = shape.returns_weights = shape.backward = false;
    return shape;
}

static test_trial *new_trial(test_team *team, test_shape shape) {
    return trial_new(team, &shape);
}

static void conclude_all(test_trial **trials, int count) {
    for (int at = 0; at < count; at++) {
        trial_conclude(trials[at]);
        trial_free(trials[at]);
    }
}

static void receive_both(test_trial **pair) {
    int first = (int)draw(0, 1);
    trial_receive(pair[first]);
    trial_receive(pair[!first]);
}

static void overlap_pair(test_trial **pair) {
    trial_dispatch_send(pair[0]);
    if (one_in(2)) {
        trial_dispatch_send(pair[1]);
        receive_both(pair);
        trial_combine_send(pair[0]);
    } else { // one micro-batch's combine beside the other's dispatch
        trial_receive(pair[0]);
        trial_dispatch_send(pair[1]);
        trial_combine_send(pair[0]);
        trial_receive(pair[1]);
    }
    trial_combine_send(pair[1]);
    receive_both(pair);
}

static void two_micro_batches(void) {
    test_team team;
    team_open(&team, usual_config());
    for (int64_t rounds = repetitions(8); rounds > 0 && worth_going_on(); rounds--) {
        test_trial *trials[4];
        for (int at = 0; at < 4; at++)
            trials[at] = new_trial(&team, forward_shape(&team, EPF_LOW_LATENCY));
        barrier();
        overlap_pair(trials);
        overlap_pair(trials + 2);
        conclude_all(trials, 4);
    }
    team_close(&team);
}

// Two sends are open at all times, so each reuses the window of a call that has only just ended.
static void rolling_sends(void) {
    test_team team;
    team_open(&team, usual_config());
    for (int64_t rounds = repetitions(4); rounds > 0 && worth_going_on(); rounds--) {
        test_trial *trials[6];
        for (int at = 0; at < 6; at++)
            trials[at] = new_trial(&team, forward_shape(&team, EPF_LOW_LATENCY));
        barrier();
        for (int at = 0; at <= 12; at++) {
            if (at < 12)
                (at < 6 ? trial_dispatch_send : trial_combine_send)(trials[at % 6]);
            if (me.rank == at % me.ranks)
                pause_for(1e-3);
            if (at > 0)
                trial_receive(trials[(at - 1) % 6]);
        }
        conclude_all(trials, 6);
    }
    team_close(&team);
}

// Graphs for T 1, T 2 and a larger shape, on new routings each time, among eager calls.
static void graph_replay(void) {
    test_team team;
    recording graphs[3];
    team_open(&team, usual_config());
    for (int at = 0; at < 3; at++) {
        test_shape shape = quiet_shape(&team, me.regime);
        if (at < 2)
            set_tokens(&shape, at + 1);
        else if (me.way->transport && !me.way->gpu_initiated) // padded to max_tokens
            for (int rank = 0; rank < TOKEN_COUNTS; rank++)
                shape.tokens[rank] = epf_min(shape.tokens[rank], team.config.max_tokens);
        shape.capacity = ample_capacity(&team, &shape);
        graphs[at] = record(trial_new(&team, &shape), 1);
    }
    for (int64_t rounds = 2 + repetitions(10); rounds > 0 && worth_going_on(); rounds--) {
        int first = (int)draw(0, 2);
        const recording *chosen[] = {&graphs[first], &graphs[(first + draw(1, 2)) % 3]};
        test_trial *eager = new_trial(&team, forward_shape(&team, some_regime()));
        trial_redraw(chosen[0]->trial);
        trial_redraw(chosen[1]->trial);
        barrier();
        replay(chosen[0]);
        // A lone dispatch leaves the next replay the other window.
        trial_dispatch(eager);
        replay(chosen[1]);
        trial_combine(eager);
        trial_conclude(chosen[0]->trial);
        trial_conclude(chosen[1]->trial);
        conclude_all(&eager, 1);
    }
    for (int at = 0; at < 3; at++) {
        forget(&graphs[at]);
        trial_free(graphs[at].trial);
    }
    team_close(&team);
}

// A training step: every layer forward, then every layer backward.
static void live_handles(void) {
    test_team team;
    test_trial *layers[LAYERS];
    team_open(&team, usual_config());
    for (int layer = 0; layer < LAYERS; layer++) {
        test_shape shape = forward_shape(&team, some_regime());
        shape.receipt = RECEIPT_NONE;
        shape.wild = false;
        shape.backward = !me.way->lockstep && (me.effort >= 1 || layer % 8 == 0);
        layers[layer] = trial_new(&team, &shape);
    }
    barrier();
    for (int layer = 0; layer < LAYERS; layer++)
        trial_dispatch(layers[layer]);
    for (int layer = LAYERS - 1; layer >= 0; layer--) {
        trial_combine(layers[layer]);
        trial_backward(layers[layer]);
    }
    conclude_all(layers, LAYERS);
    team_close(&team);
}

static void dispatch_never_combined(void) {
    test_team team;
    team_open(&team, usual_config());
    for (int round = 0; round < 5 && worth_going_on(); round++) {
        test_trial *trial = new_trial(&team, forward_shape(&team, me.regime));
        barrier();
        trial_dispatch(trial);
        array_want_anything(trial->output);
        conclude_all(&trial, 1);
    }
    test_shape shape = quiet_shape(&team, me.regime);
    try_shape(&team, &shape);
    team_close(&team);
}

static void two_groups(void) {
    test_team teams[2];
    team_open(&teams[0], usual_config());
    team_open(&teams[1], draw_config());
    for (int64_t rounds = repetitions(5); rounds > 0 && worth_going_on(); rounds--) {
        test_trial *trials[2];
        for (int at = 0; at < 2; at++)
            trials[at] = new_trial(&teams[at], quiet_shape(&teams[at], some_regime()));
        barrier();
        trial_dispatch(trials[0]);
        trial_calls(trials[1]);
        trial_combine(trials[0]);
        trial_backward(trials[0]);
        conclude_all(trials, 2);
    }
    team_close(&teams[0]);
    team_close(&teams[1]);
}

// Every trial's dispatch and combine, shuffled, while each rank stalls now and then.
static void run_burst(test_trial **trials, uint64_t *own_random) {
    int calls_made[SOAK_TRIALS] = {0};
    for (int left = 2 * SOAK_TRIALS; left > 0; left--) {
        int at = (int)draw(0, SOAK_TRIALS - 1);
        while (calls_made[at] == 2)
            at = (at + 1) % SOAK_TRIALS;
        if (random_between(own_random, 0, 40) == 0)
            pause_for(random_float(own_random, 0, 2e-4f));
        (calls_made[at]++ ? trial_combine : trial_dispatch)(trials[at]);
    }
}

// Outputs are junk before each burst and checked after it, so no lost or stale row goes unseen.
static void soak_for(test_team *team, int64_t steps) {
    test_trial *trials[SOAK_TRIALS];
    uint64_t own_random = me.random + (uint64_t)me.rank;
    for (int at = 0; at < SOAK_TRIALS; at++) {
        test_shape shape = forward_shape(team, some_regime());
        shape.receipt = RECEIPT_NONE;
        trials[at] = trial_new(team, &shape);
    }
    for (; steps > 0 && worth_going_on(); steps -= INT64_C(2) * SOAK_TRIALS) {
        run_burst(trials, &own_random);
        EXPECT_SETTLED(team, EPF_OK, NULL);
        for (int at = 0; at < SOAK_TRIALS; at++) {
            trial_verify(trials[at], ARRAY_OUTPUT);
            array_set_upload(&trials[at]->arrays, ARRAY_OUTPUT);
        }
    }
    for (int at = 0; at < SOAK_TRIALS; at++)
        trial_free(trials[at]);
}

static void soak(void) {
    const char *wanted = getenv("EPFLOW_SOAK_STEPS");
    test_team team;
    epf_group_config config = usual_config();
    config.window_bytes = 128 << 10; // so that some steps take several rounds
    team_open(&team, config);
    int64_t steps = wanted ? strtoll(wanted, NULL, 10) : repetitions(1000);
    for (; steps > 0 && worth_going_on(); steps -= STEPS_WITH_THE_SAME_SHAPES)
        soak_for(&team, epf_min(steps, STEPS_WITH_THE_SAME_SHAPES));
    team_close(&team);
}

// Flags keep 16, 32, 40 or 48 bits of the step.
static void steps_wrap_around(void) {
    static const int widths[] = {32, 16, 40, 48};
    test_team team;
    team_open(&team, usual_config());
    for (int64_t at = 0; at < epf_min(repetitions(4), 4); at++) {
        quiesce();
        uint64_t step = (UINT64_C(1) << widths[at]) - (uint64_t)draw(1, 20);
        EXPECT_OK(epf_group_reset_to(team.group, &me.bootstrap, step));
        barrier();
        soak_for(&team, 40);
    }
    team_close(&team);
}

const exchange_case order_cases[] = {
    EXCHANGE_CASE(two_micro_batches, LOW_LATENCY, 3, 8),
    EXCHANGE_CASE(rolling_sends, LOW_LATENCY | WHOLE_CALLS, 3),
    EXCHANGE_CASE(graph_replay, EACH_REGIME, 3),
    EXCHANGE_CASE(live_handles, EACH_REGIME, 2),
    EXCHANGE_CASE(dispatch_never_combined, EACH_REGIME, 3),
    EXCHANGE_CASE(two_groups, EACH_REGIME, 3),
    EXCHANGE_CASE(soak, EACH_REGIME, 3),
    EXCHANGE_CASE(steps_wrap_around, EACH_REGIME, 3),
    {0},
};
