// Groups of several nodes, with a network between them.
#include "trial.h"

#include "comm/system.h"
#include "core/dtype.h"
#include "group/group.h"
#include "support/loopback.h"

#include <epflow/recovery.h>
#include <inttypes.h>
#include <pthread.h>

// Nodes of these sizes, in the order of the ranks.
static void open_cluster(test_team *team, epf_group_config config, const int *sizes) {
    int32_t nodes[MOST_TEST_RANKS];
    for (int rank = 0, node = 0, left = sizes[0]; rank < me.ranks; rank++, left--) {
        if (left == 0)
            left = sizes[++node];
        nodes[rank] = node;
    }
    team_open_on(team, config, nodes);
    EXPECT(team->info.transport == me.way->transport && team->info.network_bytes > 0);
    EXPECT(team->info.node == nodes[me.rank] && team->info.nodes == nodes[me.ranks - 1] + 1);
}

// In high throughput a token crosses once to each of its nodes, and so does its sum on the way
// back. In low latency it goes straight to each of its ranks.
static void expect_fewest_network_rows(test_team *team, epf_layout layout,
                                       row_placement placement) {
    test_shape shape = plain_shape(me.ranks > 8 ? 4 : 16, 8, 4096);
    shape.layout = layout;
    shape.placement = placement;
    shape.unweighted = one_in(2);
    test_trial *trial = trial_new(team, &shape);
    int64_t least_rows = reference_network_rows(&trial->reference);
    int64_t least_bytes = least_rows * shape.hidden * epf_dtype_bytes(shape.dtype);
    team_take_traffic(team);
    trial_dispatch(trial);
    epf_traffic there = team_take_traffic(team);
    trial_combine(trial);
    epf_traffic back = team_take_traffic(team);
    int64_t rows = sum_over_ranks((int64_t)there.network_rows);
    EXPECT_THAT(me.way->pads ? rows >= least_rows : rows == least_rows,
                "%" PRId64 " rows crossed the network, not %" PRId64, rows, least_rows);
    for (int leg = 0; leg < 2; leg++) {
        int64_t bytes = sum_over_ranks((int64_t)(leg ? back : there).network_bytes);
        EXPECT_THAT(bytes >= least_bytes && (me.way->pads || bytes < least_bytes * 5 / 4),
                    "%s shipped %" PRId64 " bytes, for rows of %" PRId64,
                    leg ? "combine" : "dispatch", bytes, least_bytes);
    }
    trial_conclude(trial);
    trial_free(trial);
}

static void try_cluster(const int *sizes) {
    test_team team;
    epf_group_config config = usual_config();
    config.hidden = 2048;
    config.max_tokens = 16;
    config.arena_bytes = 8 << 20;
    config.window_bytes = me.ranks > 8 ? 8 << 20 : 2 << 20;
    open_cluster(&team, config, sizes);
    team.group->counts_traffic = true;
    for (int at = 0; at < 3 && worth_going_on(); at++)
        expect_fewest_network_rows(&team, (epf_layout)at, (row_placement)draw(0, 2));
    for (int64_t rounds = repetitions(8); rounds > 0 && worth_going_on(); rounds--) {
        test_shape shape = draw_shape(&team, me.regime, 160000 / me.ranks);
        try_shape(&team, &shape);
    }
    team_close(&team);
}

static void clusters(void) {
    static const int of_3[][8] = {{2, 1}}, of_4[][8] = {{2, 2}, {1, 3}};
    static const int of_8[][8] = {{4, 4}, {2, 2, 2, 2}, {3, 1, 4}};
    static const int of_64[][8] = {{8, 8, 8, 8, 8, 8, 8, 8}};
    const int(*sizes)[8] = me.ranks == 3   ? of_3
                           : me.ranks == 4 ? of_4
                           : me.ranks == 8 ? of_8
                                           : of_64;
    int count = me.ranks == 8 ? 3 : me.ranks == 4 ? 2 : 1;
    for (int at = 0; at < count && worth_going_on(); at++)
        try_cluster(sizes[at]);
}

typedef struct planned_abort {
    epf_group *group;
    double delay;
} planned_abort;

static void *abort_later(void *argument) {
    const planned_abort *plan = argument;
    pause_for(plan->delay);
    epf_group_abort(plan->group);
    return NULL;
}

// A rank drops out at some point of many rounds. Its relays and their homes may not even be waiting
// for it, yet each rank must end with all of its rows or with an error and zeros.
static void no_partial_result(void) {
    test_team team;
    epf_group_config config = usual_config();
    config.window_bytes = 256 << 10;
    team_open(&team, config);
    for (int64_t rounds = repetitions(20); rounds > 0 && worth_going_on(); rounds--) {
        test_shape shape = plain_shape(me.regime == EPF_LOW_LATENCY ? 32 : 200, 4, 512);
        shape.layout = (epf_layout)draw(EPF_LAYOUT_PACKED, EPF_LAYOUT_BY_TOKEN);
        shape.placement = one_in(2) ? PLACE_ARENA : PLACE_ORDINARY;
        shape.unweighted = one_in(2);
        test_trial *trial = trial_new(&team, &shape);
        bool is_victim = draw(0, me.ranks - 1) == me.rank, in_combine = one_in(2);
        planned_abort plan = {team.group, 1e-6 * (double)draw(0, 1500)};
        pthread_t saboteur;
        epf_status statuses[2];
        for (int combines = 0; combines < 2; combines++) {
            barrier();
            if (combines == in_combine)
                EXPECT_OK(epf_group_set_timeout(team.group, 0.05));
            if (is_victim && combines == in_combine)
                CHECK(!pthread_create(&saboteur, NULL, abort_later, &plan));
            (combines ? trial_combine : trial_dispatch)(trial);
            statuses[combines] = team_settle(&team);
            if (is_victim && combines == in_combine)
                pthread_join(saboteur, NULL);
        }
        if (statuses[0] != EPF_OK)
            trial_want_failed_dispatch(trial);
        if (statuses[1] != EPF_OK)
            trial_want_failed_combine(trial);
        barrier();
        trial_verify(trial, ARRAY_INPUT);
        team_reset(&team);
        trial_free(trial);
    }
    test_shape shape = plain_shape(9, 4, 512);
    try_shape(&team, &shape);
    team_close(&team);
}

// Only the host's own waits are counted.
static void internode_straggler_shows(void) {
    const double lateness = 0.1;
    test_team team;
    double waited[2];
    team_open(&team, usual_config());
    test_shape shape = plain_shape(9, 4, 512);
    test_trial *trial = trial_new(&team, &shape);
    barrier();
    pause_for(me.rank * lateness);
    trial_calls(trial);
    trial_conclude(trial);
    EXPECT_OK(epf_group_get_waiting_times(team.group, waited));
    EXPECT(me.rank == 1 || me.way->backend == EPF_BACKEND_CUDA || waited[1] > lateness / 4);
    trial_free(trial);
    team_close(&team);
}

// Where combine sends rows unchanged, a relay reads them in place, from its neighbour's arena. Here
// rank 0 relays for rank 2 and is slow, while rank 1 needs nothing more from it, and overwrites its
// input as soon as its own call has ended. Only the step's last barrier makes that safe.
static void input_is_free_after_combine(void) {
    test_team team;
    team_open_on(&team, usual_config(), (const int32_t[]){0, 0, 1});
    for (int invariant = 0; invariant < 2; invariant++) {
        test_shape shape = plain_shape(16, 4, 64);
        shape.placement = PLACE_ARENA;
        shape.sum_dtype = shape.dtype;
        shape.reduction = invariant ? EPF_REDUCE_INVARIANT : shape.reduction;
        shape.layout = invariant ? EPF_LAYOUT_PACKED : EPF_LAYOUT_BY_TOKEN;
        shape.unweighted = !invariant;
        test_trial *trial = trial_new(&team, &shape);
        test_array *input = trial->results;
        barrier();
        trial_dispatch(trial);
        delay_loopback_receives(me.rank == 0 ? 20 * EPF_NS_PER_MS : 0);
        trial_combine(trial);
        delay_loopback_receives(0);
        EXPECT_SETTLED(&team, EPF_OK, NULL);
        array_want_zeros(input);
        device_copy(me.way->backend, input->block, input->block_image, (size_t)input->block_bytes,
                    me.stream);
        trial_conclude(trial);
        quiesce();
        trial_free(trial);
    }
    team_close(&team);
}

const exchange_case node_cases[] = {
    EXCHANGE_CASE(clusters, EACH_REGIME | NETWORK | OWN_RANKS, 3, 4, 8, 64),
    EXCHANGE_CASE(no_partial_result, EACH_REGIME | NETWORK, 4),
    EXCHANGE_CASE(internode_straggler_shows, LOW_LATENCY | NETWORK | OWN_RANKS, 2),
    EXCHANGE_CASE(input_is_free_after_combine, HIGH_THROUGHPUT | NETWORK | OWN_RANKS, 3),
    {0},
};
