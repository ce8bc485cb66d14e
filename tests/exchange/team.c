// Groups as the cases use them. Creating, resetting and destroying one may wait for the whole GPU,
// so each happens between barriers, while no rank's kernel waits for another.
#include "harness.h"

#include "group/group.h"
#include "support/device.h"

#include <stdio.h>
#include <string.h>

// Any GPU that the library supports has this many.
#define SHARED_SMS 96

epf_group_config usual_config(void) {
    return (epf_group_config){
        .experts = 4 * me.ranks,
        .identity_experts = 2,
        .max_topk = 8,
        .dtype = EPF_FLOAT32,
        .hidden = 512,
        .max_tokens = 32,
        .window_bytes = 2 << 20,
        .arena_bytes = 32 << 20,
        .max_statistics = 8,
        .invariant = true,
    };
}

epf_group_config completed_config(epf_group_config config) {
    config.size = sizeof config;
    config.backend = me.way->backend;
    config.transport = me.way->transport;
    if (me.way->low_latency_only)
        config.window_bytes = 0;
    if (config.timeout_seconds == 0)
        config.timeout_seconds = me.deadline;
    if (me.way->shares_sms)
        config.sms = (int32_t)epf_min(config.sms ? config.sms : 16, SHARED_SMS / me.ranks);
    if (me.way->configure)
        me.way->configure(&config, me.rank);
    return config;
}

// At least two nodes, of any sizes, with their ranks in any order.
static void draw_nodes(int32_t *nodes) {
    int32_t count = 1, most = (int32_t)draw(2, epf_max(me.ranks, 2));
    for (int rank = 1; rank < me.ranks; rank++) {
        bool last_chance = count == 1 && rank == me.ranks - 1;
        nodes[rank] = last_chance ? 1 : (int32_t)draw(0, epf_min(count, most - 1));
        count += nodes[rank] == count;
    }
}

void team_open(test_team *team, epf_group_config config) {
    int32_t nodes[MOST_TEST_RANKS] = {0};
    for (int rank = 0; config.node && rank < me.ranks; rank++)
        nodes[rank] = rank % config.node;
    if (!config.node && me.way->transport)
        draw_nodes(nodes);
    for (int rank = 0; me.nodes[rank]; rank++)
        nodes[rank] = me.nodes[rank] - '0';
    team_open_on(team, config, nodes);
}

void team_open_on(test_team *team, epf_group_config config, const int32_t *nodes) {
    config.node = nodes[me.rank];
    *team = (test_team){.config = completed_config(config), .info.size = sizeof team->info};
    memcpy(team->nodes, nodes, (size_t)me.ranks * sizeof *nodes);
    quiesce();
    CHECK_OK(epf_group_create(&team->config, &me.bootstrap, &team->group));
    CHECK_OK(epf_group_get_info(team->group, &team->info));
    barrier();
}

void team_close(test_team *team) {
    quiesce();
    epf_group_destroy(team->group);
    barrier();
}

void team_reset(test_team *team) {
    quiesce();
    EXPECT_OK(epf_group_reset(team->group, &me.bootstrap));
    EXPECT_OK(epf_group_set_timeout(team->group, me.deadline));
    barrier();
}

void team_note(test_team *team, epf_status status) {
    if (status == EPF_OK || team->first_error != EPF_OK)
        return;
    team->first_error = status;
    snprintf(team->message, sizeof team->message, "%s", epf_last_error());
}

epf_status team_settle(test_team *team) {
    device_sync(me.way->backend, me.stream);
    // One failure can leave several errors: those of the calls that followed it.
    epf_status status = EPF_OK;
    do {
        status = epf_group_check(team->group);
        team_note(team, status);
    } while (status != EPF_OK && !is_lasting(status));
    status = team->first_error;
    team->first_error = EPF_OK;
    return status;
}

epf_traffic team_take_traffic(test_team *team) {
    epf_traffic traffic = {0};
    EXPECT_SETTLED(team, EPF_OK, NULL);
    barrier();
    EXPECT_OK(epf_group_take_traffic(team->group, &traffic));
    barrier();
    return traffic;
}

void expect_settled(const char *file, int line, test_team *team, epf_status wanted,
                    const char *words) {
    epf_status got = team_settle(team);
    expect_status(file, line, "the group's work", got, got == EPF_OK ? "" : team->message, wanted,
                  words);
}
