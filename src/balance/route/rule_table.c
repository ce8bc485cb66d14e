// A plan's table for the rules other than round robin, with its fixed choice of replicas.
#include "balance/route/rules.h"
#include "balance/solve/internal.h"
#include "core/status.h"

#include <stdlib.h>

size_t epf_rule_table_bytes(const epf_balancer_config *config) {
    size_t words = (size_t)config->slots +
                   epf_replica_table_words(config->experts, config->slots, config->ranks);
    return EPF_MATCHING_EXPERTS * sizeof(epf_movable) + sizeof(epf_rule_header) +
           (size_t)config->experts * sizeof(epf_fixed_choice) + words * sizeof(int32_t);
}

epf_rule_table epf_rule_table_at(const epf_balancer_config *config, const void *memory) {
    epf_rule_table table = {.movable = memory};
    table.header = (const void *)(table.movable + EPF_MATCHING_EXPERTS);
    table.choices = (const void *)(table.header + 1);
    table.shares = (const void *)(table.choices + config->experts);
    table.first = table.shares + config->slots;
    table.slot = table.first + config->experts + 1;
    table.rank = table.slot + config->slots;
    return table;
}

// A layer's part of `expected`: the step's rows, and then each expert's load.
static int32_t *expected_of(const epf_balancer *balancer, int64_t layer) {
    return balancer->expected + layer * (balancer->config.experts + 1);
}

static void list_choices(const epf_replica_table *replicas, const int32_t *shares,
                         epf_fixed_choice *choices) {
    for (int expert = 0; expert < replicas->experts; expert++) {
        int chosen = epf_first_choice(replicas, expert, shares), with_share = 0;
        for (int replica = replicas->first[expert]; replica < replicas->first[expert + 1];
             replica++)
            with_share += shares[replicas->slot[replica]] > 0;
        choices[expert] = (epf_fixed_choice){(uint16_t)replicas->slot[chosen],
                                             (uint16_t)replicas->rank[chosen], with_share > 1};
    }
}

epf_status epf_build_rule_table(const epf_balancer *balancer, int layer, const int32_t *plan,
                                void *memory) {
    const epf_balancer_config *config = &balancer->config;
    const epf_rule_table table = epf_rule_table_at(config, memory);
    const int32_t *expected = expected_of(balancer, layer);
    int32_t step_rows = expected[0], weight_rows = (int32_t)config->weight_rows;
    epf_replica_table replicas;
    EPF_TRY(epf_replica_table_build(config->experts, config->slots, config->ranks, plan, NULL,
                                    (int32_t *)table.first, &replicas));
    epf_solve_args args = {&replicas, expected + 1, EPF_FIXED_ROUNDS,
                           .workspace =
                               malloc(epf_solve_workspace_words(&replicas) * sizeof(int32_t)),
                           .slot_rows = (int32_t *)table.shares};
    if (!args.workspace)
        return EPF_FAIL(EPF_ERROR_MEMORY, "no memory to choose the replicas of layer %d", layer);
    epf_status status = epf_solve_fixed(&args, weight_rows, step_rows);
    free(args.workspace);
    EPF_TRY(status);
    list_choices(&replicas, table.shares, (epf_fixed_choice *)table.choices);

    // Using all replicas reads each spare one too, which pays once the rows take longer than that.
    int64_t spare_rows = (int64_t)weight_rows * (replicas.first[config->experts] - config->experts);
    *(epf_rule_header *)table.header = (epf_rule_header){
        .rows_for_shares = step_rows / 2,
        .rows_for_all =
            spare_rows ? (int32_t)epf_max(2 * spare_rows, (int64_t)4 * step_rows) : INT32_MAX,
        .can_match = epf_list_movable(&replicas, table.shares, (epf_movable *)table.movable),
    };
    return EPF_OK;
}

epf_status epf_balancer_expect(epf_balancer *balancer, int32_t first_layer, int32_t layers,
                               const double *rows) {
    EPF_REQUIRE(balancer, "balancer is NULL");
    EPF_REQUIRE(rows, "rows is NULL");
    EPF_TRY(epf_require_layers(balancer, first_layer, layers));
    int64_t experts = balancer->config.experts;
    for (int64_t at = 0; at < layers * experts; at++)
        EPF_REQUIRE(rows[at] >= 0 && rows[at] <= 1e18,
                    "rows is %g in layer %d, expert %d; it must be from 0 to 1e18", rows[at],
                    first_layer + (int)(at / experts), (int)(at % experts));
    pthread_mutex_lock(&balancer->lock);
    for (int64_t at = 0; at < layers; at++)
        epf_scale_expected_rows(rows + at * experts, (int)experts,
                                expected_of(balancer, first_layer + at));
    pthread_mutex_unlock(&balancer->lock);
    return EPF_OK;
}
