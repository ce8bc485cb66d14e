// Turns plans into this rank's tables, stages them, and asks for the switch.
#include "balance/route/rules.h"
#include "core/status.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

typedef struct slot_range {
    int first, end;
} slot_range;

static int first_slot_of(const epf_balancer_config *config, int rank) {
    return epf_run_start(config->slots, config->ranks, rank);
}

// The slots of the whole runs of `run` ranks that the ranks which choose alike reach into.
static slot_range slots_around(const epf_balancer_config *config, int run) {
    int leader = config->rank - config->rank % config->ranks_alike;
    return (slot_range){
        first_slot_of(config, leader - leader % run),
        first_slot_of(config, (int)epf_round_up(leader + config->ranks_alike, run))};
}

// An expert uses the replicas that have its highest value of this.
static uint8_t locality_of(const epf_balancer_config *config, int slot) {
    slot_range own = slots_around(config, 1);
    slot_range node = slots_around(config, config->ranks / config->nodes);
    return 1 + (config->preference >= EPF_PREFER_NODE && slot >= node.first && slot < node.end) +
           (config->preference == EPF_PREFER_RANK && slot >= own.first && slot < own.end);
}

// `table` starts as zeros.
static epf_status build_table(const epf_balancer_config *config, int layer, const int32_t *plan,
                              void *table) {
    epf_replica_run *runs = table;
    uint16_t *replicas = (uint16_t *)(runs + config->experts);
    uint8_t nearest[EPF_MAX_EXPERTS] = {0};
    for (int slot = 0; slot < config->slots; slot++) {
        int expert = plan[slot];
        EPF_REQUIRE(
            expert >= EPF_NO_EXPERT && expert < config->experts,
            "slot_to_expert is %d in layer %d, slot %d; it must be -1 or one of the %d experts",
            expert, layer, slot, config->experts);
        if (expert == EPF_NO_EXPERT)
            continue;
        uint8_t locality = locality_of(config, slot);
        if (locality > nearest[expert]) {
            nearest[expert] = locality;
            runs[expert].count = 0;
        }
        runs[expert].count += locality == nearest[expert];
    }

    // Each rank's list is rotated by its number, so that ranks start at different replicas.
    uint16_t next[EPF_MAX_EXPERTS];
    for (int expert = 0, first = 0; expert < config->experts; first += runs[expert++].count) {
        int count = runs[expert].count;
        EPF_REQUIRE(count > 0, "slot_to_expert gives expert %d no slot in layer %d; each needs one",
                    expert, layer);
        runs[expert].first = (uint16_t)first;
        next[expert] = (uint16_t)(count - config->rank / config->ranks_alike % count);
    }
    for (int slot = 0; slot < config->slots; slot++) {
        int expert = plan[slot];
        if (expert != EPF_NO_EXPERT && locality_of(config, slot) == nearest[expert])
            replicas[runs[expert].first + next[expert]++ % runs[expert].count] = (uint16_t)slot;
    }
    return EPF_OK;
}

epf_status epf_balancer_put_tables(epf_balancer *balancer, uint64_t *tables, int first_layer,
                                   int layers, const int32_t *slot_to_expert) {
    const epf_balancer_config *config = &balancer->config;
    int32_t default_plan[EPF_MAX_EXPERTS];
    for (int slot = 0; slot < config->slots; slot++)
        default_plan[slot] = slot % config->experts;
    size_t words = (size_t)balancer->memory.table_words;
    uint64_t *built = calloc((size_t)layers * words, sizeof *built);
    if (!built)
        return EPF_FAIL(EPF_ERROR_MEMORY, "no memory for the tables of %d layers", layers);
    epf_status status = EPF_OK;
    for (int at = 0; at < layers && status == EPF_OK; at++) {
        uint64_t *table = built + (size_t)at * words;
        if (at > 0 && !slot_to_expert) {
            memcpy(table, built, words * sizeof *built);
            continue;
        }
        const int32_t *plan =
            slot_to_expert ? slot_to_expert + (int64_t)at * config->slots : default_plan;
        status = build_table(config, first_layer + at, plan, table);
        if (status == EPF_OK)
            status = epf_build_rule_table(balancer, first_layer + at, plan,
                                          table + epf_round_robin_words(config));
    }
    if (status == EPF_OK)
        status = epf_balancer_copy(balancer, EPF_TO_DEVICE, tables + (size_t)first_layer * words,
                                   built, (size_t)layers * words);
    free(built);
    return status;
}

static epf_status fetch_switch_step(epf_balancer *balancer, int64_t *step) {
    return epf_balancer_copy(balancer, EPF_TO_HOST, step, &balancer->memory.control->switch_step,
                             1);
}

static epf_status put_switch_step(epf_balancer *balancer, int64_t step) {
    return epf_balancer_copy(balancer, EPF_TO_DEVICE, &balancer->memory.control->switch_step, &step,
                             1);
}

static epf_status require_no_switch(epf_balancer *balancer) {
    int64_t step = 0;
    EPF_TRY(fetch_switch_step(balancer, &step));
    EPF_REQUIRE(step == EPF_NO_SWITCH,
                "a switch is pending; it must run first, which epf_balancer_get_state tells");
    return EPF_OK;
}

static epf_status stage(epf_balancer *balancer, int first_layer, int layers, const int32_t *plans) {
    const epf_balancer_memory *memory = &balancer->memory;
    uint64_t marks[EPF_BALANCER_MAX_LAYERS];
    for (int at = 0; at < layers; at++)
        marks[at] = 1;
    EPF_TRY(require_no_switch(balancer));
    EPF_TRY(epf_balancer_put_tables(balancer, memory->staged_tables, first_layer, layers, plans));
    return epf_balancer_copy(balancer, EPF_TO_DEVICE, memory->staged + first_layer, marks,
                             (size_t)layers);
}

epf_status epf_require_layers(const epf_balancer *balancer, int32_t first_layer, int32_t layers) {
    EPF_REQUIRE(first_layer >= 0 && layers >= 1 && layers <= balancer->config.layers - first_layer,
                "first_layer is %d and layers is %d; they must name some of the %d layers",
                first_layer, layers, balancer->config.layers);
    return EPF_OK;
}

epf_status epf_balancer_stage(epf_balancer *balancer, int32_t first_layer, int32_t layers,
                              const int32_t *slot_to_expert) {
    EPF_REQUIRE(balancer, "balancer is NULL");
    EPF_REQUIRE(slot_to_expert, "slot_to_expert is NULL");
    EPF_TRY(epf_require_layers(balancer, first_layer, layers));
    pthread_mutex_lock(&balancer->lock);
    epf_status status = stage(balancer, first_layer, layers, slot_to_expert);
    pthread_mutex_unlock(&balancer->lock);
    return status;
}

epf_status epf_balancer_switch_at(epf_balancer *balancer, int64_t step) {
    EPF_REQUIRE(balancer, "balancer is NULL");
    EPF_REQUIRE(step >= 0, "step is %" PRId64 "; it must not be negative", step);
    pthread_mutex_lock(&balancer->lock);
    epf_status status = require_no_switch(balancer);
    if (status == EPF_OK)
        status = put_switch_step(balancer, step);
    pthread_mutex_unlock(&balancer->lock);
    return status;
}

// Until the stream gets there, a switch to a step that never comes keeps the staged tables safe.
static epf_status switch_now(epf_balancer *balancer, epf_stream stream) {
    EPF_TRY(require_no_switch(balancer));
    EPF_TRY(put_switch_step(balancer, INT64_MAX));
    epf_device_scope scope;
    EPF_TRY(epf_device_enter(&balancer->device, &scope));
    return epf_device_leave(&scope, balancer->backend->force_switch(&balancer->memory, stream));
}

epf_status epf_balancer_switch_now(epf_balancer *balancer, epf_stream stream) {
    EPF_REQUIRE(balancer, "balancer is NULL");
    EPF_TRY(epf_device_refuse_capture(&balancer->device, stream, "epf_balancer_switch_now"));
    pthread_mutex_lock(&balancer->lock);
    epf_status status = switch_now(balancer, stream);
    pthread_mutex_unlock(&balancer->lock);
    return status;
}

epf_status epf_balancer_get_state(epf_balancer *balancer, epf_balancer_state *state) {
    EPF_REQUIRE(balancer, "balancer is NULL");
    epf_balancer_control control = {0};
    pthread_mutex_lock(&balancer->lock);
    // In this order, a switch that is no longer pending shows in `switched_step`.
    epf_status status = fetch_switch_step(balancer, &control.switch_step);
    if (status == EPF_OK)
        status = epf_balancer_copy(balancer, EPF_TO_HOST, &control, balancer->memory.control,
                                   offsetof(epf_balancer_control, switch_step) / 8);
    pthread_mutex_unlock(&balancer->lock);
    EPF_TRY(status);
    epf_balancer_state ours = {
        .size = sizeof ours,
        .step = control.step,
        .counted_steps = control.counted_steps,
        .switch_pending = control.switch_step != EPF_NO_SWITCH,
        .switched_step = control.switched_step,
    };
    return epf_write_struct(state, &ours, sizeof ours, "epf_balancer_state");
}
