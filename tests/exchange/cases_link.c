// Networks that the kernels drive themselves.
#include "trial.h"

#include "exchange/host_staged/network.h"

#include <inttypes.h>

static size_t count_launches(test_trial *trial, void (*call)(test_trial *)) {
    quiesce();
    device_capture_begin(me.stream);
    call(trial);
    size_t launches = device_capture_count(me.stream);
    barrier();
    return launches;
}

// A row is written three times on its way to another node: to the send buffer, by the one put that
// reads it there, and to the output. A graph sends no more than that.
static void fewest_launches_and_puts(void) {
    test_team team;
    epf_group_config config = usual_config();
    config.hidden = 1024;
    team_open(&team, config);
    team.group->counts_traffic = true;
    test_shape shape = plain_shape(8, 4, 2048);
    shape.receipt = RECEIPT_NONE;
    shape.capacity = ample_capacity(&team, &shape);
    test_trial *trial = trial_new(&team, &shape);
    recording graph = record(trial, 1);
    team_take_traffic(&team);
    replay(&graph);
    epf_traffic traffic = team_take_traffic(&team);
    trial_conclude(trial);
    int64_t least = reference_network_rows(&trial->reference);
    int64_t rows = sum_over_ranks((int64_t)traffic.network_rows);
    int64_t bytes = sum_over_ranks((int64_t)traffic.network_bytes);
    EXPECT_THAT(rows == least, "%" PRId64 " rows were put, not %" PRId64, rows, least);
    EXPECT_THAT(bytes < 2 * least * 4096 * 5 / 4, "%" PRId64 " bytes were put for %" PRId64 " rows",
                bytes, 2 * least);
    forget(&graph);
    if (me.regime == EPF_LOW_LATENCY) {
        size_t launches = 2 + team.group->network->link.traits.needs_acquire;
        EXPECT(count_launches(trial, trial_dispatch) == launches);
        EXPECT(count_launches(trial, trial_combine) == launches);
    }
    trial_free(trial);
    team_close(&team);
}

// The ranks send one after the other, and each only once the send before has ended on the GPU.
static void sends_wait_for_no_rows(void) {
    test_team team;
    team_open_on(&team, usual_config(), (const int32_t[]){0, 0, 1, 1});
    test_shape shape = plain_shape(8, 4, 128);
    test_trial *trial = trial_new(&team, &shape);
    for (int combines = 0; combines < 2; combines++) {
        for (int sender = 0; sender < me.ranks; sender++) {
            quiesce();
            if (sender == me.rank)
                (combines ? trial_combine_send : trial_dispatch_send)(trial);
        }
        trial_receive(trial);
    }
    trial_conclude(trial);
    trial_free(trial);
    team_close(&team);
}

// One rank gets every token, which is more than its send buffers for combine hold at once.
static void send_buffers_are_used_again(void) {
    test_team team;
    epf_group_config config = usual_config();
    config.max_topk = 1;
    config.hidden = 16;
    config.max_tokens = 100;
    config.sms = 1;
    team_open_on(&team, config, (const int32_t[]){0, 1, 1, 2});
    for (int invariant = 0; invariant < 2; invariant++) {
        test_shape shape = plain_shape(config.max_tokens, 1, 16);
        shape.spread = SPREAD_ONE_RANK;
        shape.reduction = invariant ? EPF_REDUCE_INVARIANT : shape.reduction;
        try_shape(&team, &shape);
    }
    team_close(&team);
}

// With more tokens than max_tokens, and other numbers on each rank, which padding cannot do.
static void graphs_take_any_tokens(void) {
    test_team team;
    epf_group_config config = usual_config();
    config.window_bytes = 128 << 10;
    team_open(&team, config);
    test_shape shape = plain_shape(0, 4, 256);
    shape.tokens[0] = 150, shape.tokens[2] = 40;
    shape.capacity = ample_capacity(&team, &shape);
    recording graph = record(trial_new(&team, &shape), 1);
    for (int round = 0; round < 2; round++) {
        trial_redraw(graph.trial);
        barrier();
        replay(&graph);
        trial_conclude(graph.trial);
    }
    forget(&graph);
    trial_free(graph.trial);
    team_close(&team);
}

const exchange_case link_cases[] = {
    EXCHANGE_CASE(fewest_launches_and_puts, EACH_REGIME | GPU_INITIATED, 4),
    EXCHANGE_CASE(sends_wait_for_no_rows, LOW_LATENCY | GPU_INITIATED | OWN_RANKS, 4),
    EXCHANGE_CASE(send_buffers_are_used_again, LOW_LATENCY | GPU_INITIATED | OWN_RANKS, 4),
    EXCHANGE_CASE(graphs_take_any_tokens, HIGH_THROUGHPUT | GPU_INITIATED, 3),
    {0},
};
