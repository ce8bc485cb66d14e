// Creates and destroys a balancer.
#include "balance/route/rules.h"

#include <stdlib.h>

#define MAX_WINDOW (1 << 20)

typedef uint64_t __attribute__((may_alias)) word;

static void fill_defaults(epf_balancer_config *config) {
    config->layers = config->layers ? config->layers : 1;
    config->slots = config->slots ? config->slots : config->experts;
    config->ranks = config->ranks ? config->ranks : 1;
    config->nodes = config->nodes ? config->nodes : 1;
    config->ranks_alike = config->ranks_alike ? config->ranks_alike : 1;
    config->window = config->window ? config->window : 100;
    config->decay = config->decay != 0 ? config->decay : 0.95;
    config->weight_rows = config->weight_rows ? config->weight_rows : EPF_DEFAULT_WEIGHT_ROWS;
}

static epf_status check_divides_ranks(const char *name, int value, int ranks) {
    EPF_REQUIRE(value >= 1 && ranks % value == 0,
                "%s is %d; it must be positive and divide the %d ranks", name, value, ranks);
    return EPF_OK;
}

static epf_status check_config(const epf_balancer_config *config) {
    EPF_TRY(epf_require_backend(config->backend));
    EPF_TRY(epf_require_range("layers", config->layers, 1, EPF_BALANCER_MAX_LAYERS));
    EPF_TRY(epf_require_range("experts", config->experts, 1, EPF_MAX_EXPERTS));
    EPF_TRY(epf_require_range("identity_experts", config->identity_experts, 0, EPF_MAX_EXPERTS));
    EPF_TRY(epf_require_range("slots", config->slots, config->experts, EPF_MAX_EXPERTS));
    EPF_TRY(epf_require_range("ranks", config->ranks, 1, EPF_MAX_RANKS));
    EPF_TRY(epf_require_range("rank", config->rank, 0, config->ranks - 1));
    EPF_TRY(check_divides_ranks("nodes", config->nodes, config->ranks));
    EPF_TRY(check_divides_ranks("ranks_alike", config->ranks_alike, config->ranks));
    EPF_REQUIRE((unsigned)config->preference <= EPF_PREFER_RANK,
                "preference is %d; it must be an epf_preference", (int)config->preference);
    EPF_TRY(epf_require_range("window", config->window, 1, MAX_WINDOW));
    EPF_REQUIRE(config->decay > 0 && config->decay <= 1,
                "decay is %g; it must be above 0 and at most 1", config->decay);
    EPF_TRY(epf_require_range("weight_rows", config->weight_rows, 1, EPF_MAX_WEIGHT_ROWS));
    return epf_require_device(&(epf_device){.backend = config->backend, .index = config->device});
}

static void *take(char *block, size_t *used, size_t bytes) {
    void *part = block ? block + *used : NULL;
    *used += (size_t)epf_round_up((int64_t)bytes, 256);
    return part;
}

static void lay_out_rules(epf_balancer *balancer, size_t *used) {
    const epf_balancer_config *config = &balancer->config;
    epf_rule_memory *memory = &balancer->rule_memory;
    if (!epf_can_solve_steps(config))
        return;
    size_t row = (size_t)config->experts * sizeof(int32_t);
    // A handle without tokens holds a few words for each slot and rank.
    memory->handle_bytes = 4096 + 32 * (size_t)(config->slots + config->ranks);
    memory->own = take(balancer->block, used, row);
    memory->gathered = take(balancer->block, used, (size_t)config->ranks * row);
    memory->earlier = take(balancer->block, used, row);
    memory->slot_rows = take(balancer->block, used, (size_t)config->slots * sizeof(int32_t));
    memory->handle = take(balancer->block, used, memory->handle_bytes);
}

// Points `memory` into `block`, if there is one yet, and gives the size that it needs.
static size_t lay_out(epf_balancer *balancer) {
    const epf_balancer_config *config = &balancer->config;
    size_t layers = (size_t)config->layers;
    size_t experts = (size_t)config->experts;
    int64_t table_words =
        epf_round_robin_words(config) + epf_div_up((int64_t)epf_rule_table_bytes(config), 8);
    epf_balancer_memory *memory = &balancer->memory;
    *memory = (epf_balancer_memory){.layers = config->layers,
                                    .experts = config->experts,
                                    .ranks = config->ranks,
                                    .window = config->window,
                                    .table_words = (int32_t)table_words,
                                    .decay = config->decay};
    size_t tables = layers * (size_t)memory->table_words * sizeof(uint64_t);
    size_t counts = layers * experts * sizeof(uint32_t);
    char *block = balancer->block;
    size_t used = 0;
    size_t scratch =
        balancer->backend->scratch_bytes + balancer->backend->scratch_bytes_per_expert * experts;
    if (!EPF_IS_GPU(config->backend))
        scratch += epf_rules_cpu_scratch_bytes(config);
    memory->scratch = take(block, &used, scratch);
    memory->control = take(block, &used, sizeof *memory->control);
    memory->tables = take(block, &used, tables);
    memory->staged_tables = take(block, &used, tables);
    memory->staged = take(block, &used, layers * sizeof(uint64_t));
    memory->window_loads = take(block, &used, layers * experts * sizeof(double));
    memory->decayed_loads = take(block, &used, layers * experts * sizeof(double));
    memory->counts = take(block, &used, counts);
    memory->history = take(block, &used, (size_t)config->window * counts);
    memory->cursors = take(block, &used, counts);
    memory->pins = take(block, &used, counts);
    lay_out_rules(balancer, &used);
    return used;
}

epf_status epf_balancer_copy(const epf_balancer *balancer, epf_copy_direction direction, void *to,
                             const void *from, size_t words) {
    const epf_device *device = &balancer->device;
    if (EPF_IS_GPU(device->backend)) {
        epf_device_scope scope;
        EPF_TRY(epf_device_enter_relaxed(device, &scope));
        return epf_device_leave(
            &scope, epf_device_copy_pageable(device, direction, to, from, words * sizeof(word)));
    }
    for (size_t at = 0; at < words; at++)
        __atomic_store_n((word *)to + at,
                         __atomic_load_n((const word *)from + at, __ATOMIC_ACQUIRE),
                         __ATOMIC_RELEASE);
    return EPF_OK;
}

static epf_status open_balancer(epf_balancer *balancer, const int32_t *slot_to_expert) {
    const int64_t no_switch = EPF_NO_SWITCH;
    const epf_balancer_memory *memory = &balancer->memory;
    const epf_balancer_config *config = &balancer->config;
    balancer->expected =
        calloc((size_t)config->layers * (size_t)(config->experts + 1), sizeof *balancer->expected);
    if (!balancer->expected)
        return EPF_FAIL(EPF_ERROR_MEMORY, "no memory for a balancer");
    EPF_TRY(epf_device_open(&balancer->device));
    EPF_TRY(epf_device_allocate(&balancer->device, EPF_MEMORY_DEVICE, lay_out(balancer),
                                "a balancer", &balancer->block));
    lay_out(balancer);
    if (balancer->backend->prepare)
        EPF_TRY(balancer->backend->prepare(&balancer->memory, balancer->device.stream));
    EPF_TRY(
        epf_balancer_copy(balancer, EPF_TO_DEVICE, &memory->control->switch_step, &no_switch, 1));
    return epf_balancer_put_tables(balancer, memory->tables, 0, memory->layers, slot_to_expert);
}

epf_status epf_balancer_create(const epf_balancer_config *config, epf_balancer **balancer) {
    EPF_REQUIRE(balancer, "balancer is NULL; it must point to where the result goes");
    *balancer = NULL;
    epf_balancer_config ours;
    EPF_TRY(epf_read_struct(&ours, sizeof ours, config, "epf_balancer_config"));
    fill_defaults(&ours);
    EPF_TRY(check_config(&ours));

    epf_balancer *made = calloc(1, sizeof *made);
    if (!made)
        return EPF_FAIL(EPF_ERROR_MEMORY, "no memory for a balancer");
    made->config = ours;
    made->process = getpid();
    made->config.slot_to_expert = NULL;
    made->device = (epf_device){.backend = ours.backend, .index = ours.device};
    made->backend = EPF_IS_GPU(ours.backend) ? &epf_balancer_cuda : &epf_balancer_cpu;
    pthread_mutex_init(&made->lock, NULL);
    epf_device_scope scope;
    epf_status status = epf_device_enter_relaxed(&made->device, &scope);
    if (status == EPF_OK)
        status = epf_device_leave(&scope, open_balancer(made, ours.slot_to_expert));
    if (status == EPF_OK)
        *balancer = made;
    else
        epf_balancer_destroy(made);
    return status;
}

void epf_balancer_destroy(epf_balancer *balancer) {
    if (!balancer || epf_balancer_is_inherited(balancer))
        return;
    epf_device_scope scope;
    if (epf_device_enter(&balancer->device, &scope) == EPF_OK) {
        epf_device_close(&balancer->device);
        epf_device_free(&balancer->device, EPF_MEMORY_DEVICE, balancer->block);
        epf_device_leave(&scope, EPF_OK);
    }
    pthread_mutex_destroy(&balancer->lock);
    free(balancer->expected);
    free(balancer);
}
