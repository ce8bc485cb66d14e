// What goes wrong between ranks, and how the group goes on. The last rank is the odd one out.
#include "trial.h"

#include <dirent.h>
#include <pthread.h>
#include <stdio.h>

#define SHORT_DEADLINE 0.1
#define GRAPH_LAYERS 58

static bool is_odd_rank(void) {
    return me.rank == me.ranks - 1;
}

static test_shape small_shape(void) {
    test_shape shape = plain_shape(6, 4, 128);
    shape.layout = (epf_layout)draw(EPF_LAYOUT_PADDED, EPF_LAYOUT_BY_TOKEN);
    shape.placement = one_in(2) ? PLACE_ARENA : PLACE_ORDINARY;
    shape.unweighted = one_in(2);
    shape.addends = 1;
    shape.one_launch = me.regime == EPF_LOW_LATENCY && one_in(2);
    shape.fp8_combine = me.regime == EPF_LOW_LATENCY && one_in(3);
    return shape;
}

static test_trial *small_trial(test_team *team) {
    test_shape shape = small_shape();
    return trial_new(team, &shape);
}

static void expect_usable(test_team *team) {
    test_shape shape = small_shape();
    try_shape(team, &shape);
}

static void expect_failed(test_trial *trial, bool dispatched, epf_status status,
                          const char *words) {
    EXPECT_SETTLED(trial->team, status, words);
    if (!dispatched)
        trial_want_failed_dispatch(trial);
    trial_want_failed_combine(trial);
    trial_verify(trial, ARRAY_INPUT);
}

static void expect_timed_out(test_trial *trial, bool dispatched) {
    bool silent[MOST_TEST_RANKS];
    char name[16];
    snprintf(name, sizeof name, " %d", me.ranks - 1);
    expect_failed(trial, dispatched, EPF_ERROR_TIMEOUT, name);
    EXPECT_RETURNS(epf_group_check(trial->team->group), EPF_ERROR_TIMEOUT, name);
    EXPECT_OK(epf_group_get_silent_ranks(trial->team->group, silent));
    // Under so short a deadline, a busy machine can make a third rank late as well.
    EXPECT(silent[me.ranks - 1] && !silent[me.rank]);
}

static void expect_took(double start_us, double least, double most) {
    double seconds = (clock_us() - start_us) * 1e-6;
    EXPECT_THAT(seconds >= least && seconds < most, "it took %.3f s, not from %.3f to %.3f",
                seconds, least, most);
}

// Ends with a reset, since the ranks are out of step.
static void recover(test_trial *trial) {
    test_team *team = trial->team;
    team_reset(team);
    trial_free(trial);
    expect_usable(team);
}

static void silent_rank(void) {
    test_team team;
    team_open(&team, usual_config());
    for (int dispatched = 0; dispatched < 2 && worth_going_on(); dispatched++) {
        test_trial *trial = small_trial(&team);
        barrier();
        if (dispatched)
            trial_dispatch(trial);
        quiesce();
        if (!is_odd_rank()) {
            EXPECT_OK(epf_group_set_timeout(team.group, SHORT_DEADLINE));
            double start_us = clock_us();
            if (!dispatched)
                trial_dispatch(trial);
            trial_combine(trial);
            device_sync(me.way->backend, me.stream);
            expect_took(start_us, 0.9 * SHORT_DEADLINE, SHORT_DEADLINE + me.deadline / 2);
            expect_timed_out(trial, dispatched);
        }
        recover(trial);
    }
    team_close(&team);
}

// The deadline changes after the capture, and the graph outlives the reset.
static void one_deadline_for_all_layers(void) {
    test_team team;
    team_open(&team, usual_config());
    test_shape shape = small_shape();
    shape.receipt = RECEIPT_NONE;
    shape.capacity = ample_capacity(&team, &shape);
    test_trial *trial = trial_new(&team, &shape);
    recording graph = record(trial, GRAPH_LAYERS);
    // Each of NCCL's captured kernels spins for a while before it sees the abort. For a layer in
    // high throughput that adds up to a short deadline, from which it could not be told.
    bool spins = me.way->transport == EPF_TRANSPORT_NCCL && me.regime == EPF_HIGH_THROUGHPUT;
    double deadline = spins ? 5 * SHORT_DEADLINE : SHORT_DEADLINE;
    if (!is_odd_rank()) {
        EXPECT_OK(epf_group_set_timeout(team.group, deadline));
        double start_us = clock_us();
        replay(&graph);
        device_sync(me.way->backend, me.stream);
        expect_took(start_us, 0.9 * deadline, deadline * GRAPH_LAYERS / 2);
        expect_timed_out(trial, false);
    }
    // NCCL's communicator is built anew, which its graphs do not survive.
    if (me.way->transport == EPF_TRANSPORT_NCCL)
        forget(&graph);
    team_reset(&team);
    trial_redraw(trial);
    if (me.way->transport == EPF_TRANSPORT_NCCL)
        graph = record(trial, 2);
    barrier();
    replay(&graph);
    trial_conclude(trial);
    forget(&graph);
    trial_free(trial);
    team_close(&team);
}

static void *abort_soon(void *group) {
    pause_for(SHORT_DEADLINE / 2);
    epf_group_abort(group);
    return NULL;
}

static void *shorten_deadline_soon(void *group) {
    pause_for(SHORT_DEADLINE / 2);
    CHECK_OK(epf_group_set_timeout(group, SHORT_DEADLINE));
    return NULL;
}

static void host_ends_a_wait(void) {
    test_team team;
    team_open(&team, usual_config());
    for (int aborts = 0; aborts < 2 && worth_going_on(); aborts++) {
        test_trial *trial = small_trial(&team);
        barrier();
        if (!is_odd_rank()) {
            pthread_t host;
            double start_us = clock_us();
            CHECK(!pthread_create(&host, NULL, aborts ? abort_soon : shorten_deadline_soon,
                                  team.group));
            trial_calls(trial);
            device_sync(me.way->backend, me.stream);
            expect_took(start_us, 0, 0.9 * me.deadline);
            pthread_join(host, NULL);
            expect_failed(trial, false, aborts ? EPF_ERROR_ABORTED : EPF_ERROR_TIMEOUT, NULL);
        }
        recover(trial);
    }
    team_close(&team);
}

static bool count_down(void *asks_left) {
    return --*(int *)asks_left == 0;
}

static void interrupted_measure(void) {
    test_team team;
    int asks_left = -1;
    epf_group_config config = usual_config();
    config.interrupted = count_down;
    config.interrupted_context = &asks_left;
    team_open(&team, config);
    test_trial *trial = small_trial(&team);
    barrier();
    if (!is_odd_rank()) {
        epf_sizes sizes = {.size = sizeof sizes, .padded = -1, .packed = -1, .by_token = -1};
        asks_left = 2;
        EXPECT_RETURNS(epf_measure(team.group, &trial->handle, &trial->routing, &sizes, me.stream),
                       EPF_ERROR_ABORTED, NULL);
        EXPECT(sizes.padded == 0 && sizes.packed == 0 && sizes.by_token == 0);
    }
    recover(trial);
    team_close(&team);
}

// In low latency it passes too many tokens. It carries on, and no reset is needed.
static void one_rank_refuses(void) {
    test_team team;
    team_open(&team, usual_config());
    for (int round = 0; round < 4 && worth_going_on(); round++) {
        bool dispatched = round & 1;
        test_trial *trial = small_trial(&team);
        const char *words = dispatched                     ? "output"
                            : me.regime == EPF_LOW_LATENCY ? "max_tokens"
                                                           : "input";
        // Where both of its calls are refused, its tag does not matter.
        trial->handle.tag = is_odd_rank() && !dispatched && me.regime == EPF_LOW_LATENCY;
        if (is_odd_rank() && dispatched)
            trial->combine.output = NULL;
        else if (is_odd_rank() && me.regime == EPF_LOW_LATENCY)
            trial->handle.tokens = team.config.max_tokens + 1;
        else if (is_odd_rank())
            trial->dispatch.input = NULL;
        barrier();
        trial_calls(trial);
        if (is_odd_rank())
            EXPECT_SETTLED(&team, EPF_ERROR_ARGUMENT, words);
        else
            expect_failed(trial, dispatched, EPF_ERROR_PEER, NULL);
        expect_usable(&team);
        trial_free(trial);
    }
    team_close(&team);
}

typedef enum difference {
    DIFFERS_IN_DTYPE,
    DIFFERS_IN_HIDDEN,
    DIFFERS_IN_TAG,
    DIFFERS_IN_OPERATION,
    DIFFERS_IN_WEIGHTING,
    DIFFERS_IN_COMBINE_TAG,
    DIFFERS_IN_HANDLE,
    DIFFERENCES
} difference;

// expected_races.txt names this function.
static void call_differently(test_trial *trial, test_trial *earlier, difference how) {
    if (how == DIFFERS_IN_DTYPE)
        trial->dispatch.dtype = EPF_FLOAT16;
    if (how == DIFFERS_IN_HIDDEN)
        trial->dispatch.hidden /= 2;
    if (how == DIFFERS_IN_TAG)
        trial->handle.tag ^= UINT64_C(1) << 63;
    if (how == DIFFERS_IN_WEIGHTING)
        trial->combine.unweighted ^= true;
    if (how != DIFFERS_IN_OPERATION)
        trial_dispatch(trial);
    if (how == DIFFERS_IN_COMBINE_TAG)
        trial->handle.tag++;
    if (how == DIFFERS_IN_OPERATION || how == DIFFERS_IN_HANDLE)
        trial->handle = earlier->handle;
    trial_combine(trial);
}

static void ranks_disagree(void) {
    test_team team;
    team_open(&team, usual_config());
    for (difference how = 0; how < DIFFERENCES && worth_going_on(); how++) {
        test_shape shape = small_shape();
        test_trial *earlier = trial_new(&team, &shape);
        test_trial *trial = trial_new(&team, &shape);
        trial_run(earlier);
        barrier();
        if (is_odd_rank())
            call_differently(trial, earlier, how);
        else
            trial_calls(trial);
        if (is_odd_rank() && how == DIFFERS_IN_OPERATION)
            trial->expert_counts = trial->source_counts = NULL; // it made no dispatch
        bool in_tag = how == DIFFERS_IN_TAG || how == DIFFERS_IN_COMBINE_TAG;
        expect_failed(trial, how >= DIFFERS_IN_WEIGHTING, EPF_ERROR_MISMATCH,
                      in_tag ? "tag" : NULL);
        EXPECT_RETURNS(epf_group_check(team.group), EPF_ERROR_MISMATCH, NULL);
        recover(trial);
        trial_free(earlier);
    }
    team_close(&team);
}

static void capacity_overflow(void) {
    test_team team;
    team_open(&team, usual_config());
    for (int at = 0; at < 6 && worth_going_on(); at++) {
        test_shape shape = small_shape();
        shape.layout = (epf_layout)(at % 3);
        shape.placement = at < 3 ? PLACE_ORDINARY : PLACE_ARENA;
        shape.alignment = 4;
        set_tokens(&shape, 20);
        test_trial *trial = trial_new(&team, &shape);
        if (is_odd_rank()) {
            trial->handle.capacity--;
            array_drop_last_row(trial->received);
        }
        bool overflows = is_odd_rank() || me.regime == EPF_HIGH_THROUGHPUT;
        barrier();
        trial_dispatch(trial);
        EXPECT_SETTLED(&team, overflows ? EPF_ERROR_CAPACITY : EPF_OK, NULL);
        trial_combine(trial);
        expect_failed(trial, !overflows, overflows ? EPF_ERROR_ARGUMENT : EPF_ERROR_PEER, NULL);
        trial_free(trial);
        expect_usable(&team);
    }
    team_close(&team);
}

static void handle_without_routing(void) {
    test_team team;
    team_open(&team, usual_config());
    for (int after_reset = 0; after_reset < 2 && worth_going_on(); after_reset++) {
        test_trial *trial = small_trial(&team);
        if (after_reset) {
            trial_run(trial);
            team_reset(&team);
        }
        trial->expert_counts = trial->source_counts = NULL;
        barrier();
        trial_combine(trial);
        expect_failed(trial, false, EPF_ERROR_ARGUMENT, "routing");
        trial_free(trial);
        expect_usable(&team);
    }
    team_close(&team);
}

// expected_races.txt names this function.
static void combine_with_own_handle(test_trial *own) {
    own->expert_counts = own->source_counts = NULL;
    barrier();
    trial_combine(own);
}

// The rank without a routing cannot see that the others' handles differ, so none may break over it.
static void unrouted_among_different_handles(void) {
    test_team team;
    team_open(&team, usual_config());
    test_shape shape = small_shape();
    test_trial *trials[3];
    for (size_t at = 0; at < EPF_COUNT_OF(trials); at++)
        trials[at] = trial_new(&team, &shape);
    trial_run(trials[1]);
    trial_run(trials[2]);
    test_trial *own = trials[me.rank % 3];
    combine_with_own_handle(own);
    expect_failed(own, me.rank % 3 != 0, me.rank % 3 ? EPF_ERROR_PEER : EPF_ERROR_ARGUMENT,
                  "routing");
    expect_usable(&team);
    for (size_t at = 0; at < EPF_COUNT_OF(trials); at++)
        trial_free(trials[at]);
    team_close(&team);
}

// The work is a send that is never received; or, where the host does not wait, a receive as well.
static void destroy_with_work_queued(void) {
    test_team team;
    epf_group_config config = usual_config();
    config.timeout_seconds = 100;
    team_open(&team, config);
    test_shape shape = plain_shape(6, 4, 128);
    test_trial *trial = trial_new(&team, &shape);
    barrier();
    if (!is_odd_rank())
        trial_dispatch_send(trial);
    if (!is_odd_rank() && me.way->backend == EPF_BACKEND_CUDA && !me.way->transport)
        trial_receive(trial);
    EXPECT(team.first_error == EPF_OK);
    barrier();
    double start_us = clock_us();
    epf_group_destroy(team.group);
    expect_took(start_us, 0, 2 + me.deadline);
    quiesce();
    trial_free(trial);
}

static int open_files(void) {
    int count = 0;
    // Ranks that are threads would count each other's open folder.
    barrier();
    DIR *folder = me.rank == 0 || me.way->processes ? opendir("/proc/self/fd") : NULL;
    while (folder && readdir(folder))
        count++;
    if (folder)
        closedir(folder);
    barrier();
    return count;
}

static void expect_no_group(epf_group_config odd_config, epf_status odd_status, epf_status others,
                            const char *words) {
    epf_group *group = NULL;
    epf_group_config config = completed_config(is_odd_rank() ? odd_config : usual_config());
    EXPECT_RETURNS(epf_group_create(&config, &me.bootstrap, &group),
                   is_odd_rank() ? odd_status : others, words);
    EXPECT(group == NULL);
}

static void creation_fails_on_one_rank(void) {
    test_team team;
    team_open(&team, usual_config()); // lets CUDA open what it keeps
    team_close(&team);
    int files = open_files();
    epf_group_config config = usual_config();
    config.max_topk = EPF_MAX_TOPK + 1;
    expect_no_group(config, EPF_ERROR_ARGUMENT, EPF_ERROR_PEER, "max_topk");
    config = usual_config();
    config.hidden++;
    expect_no_group(config, EPF_ERROR_MISMATCH, EPF_ERROR_MISMATCH, "hidden");
    team_open(&team, usual_config());
    expect_usable(&team);
    team_close(&team);
    EXPECT(open_files() == files);
}

const exchange_case fault_cases[] = {
    EXCHANGE_CASE(silent_rank, EACH_REGIME | WHOLE_CALLS, 3),
    EXCHANGE_CASE(one_deadline_for_all_layers, EACH_REGIME | WHOLE_CALLS, 2),
    EXCHANGE_CASE(host_ends_a_wait, EACH_REGIME | WHOLE_CALLS, 2),
    EXCHANGE_CASE(interrupted_measure, LOW_LATENCY | WHOLE_CALLS, 2),
    EXCHANGE_CASE(one_rank_refuses, EACH_REGIME | WHOLE_CALLS, 3),
    EXCHANGE_CASE(ranks_disagree, EACH_REGIME | WHOLE_CALLS, 3),
    EXCHANGE_CASE(capacity_overflow, EACH_REGIME, 3),
    EXCHANGE_CASE(handle_without_routing, EACH_REGIME, 2),
    EXCHANGE_CASE(unrouted_among_different_handles, EACH_REGIME, 3),
    EXCHANGE_CASE(destroy_with_work_queued, LOW_LATENCY | WHOLE_CALLS, 2),
    EXCHANGE_CASE(creation_fails_on_one_rank, LOW_LATENCY, 3),
    {0},
};
