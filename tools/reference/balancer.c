#include "reference/balancer.h"

#include <stdlib.h>
#include <string.h>

static int32_t *resized(int32_t *array, size_t count) {
    int32_t *larger = realloc(array, count * sizeof *array);
    if (!larger)
        abort();
    return larger;
}

static size_t elements_of(const reference_balancer *balancer) {
    return (size_t)balancer->config.layers * (size_t)balancer->config.experts;
}

reference_balancer reference_balancer_create(const epf_balancer_config *config) {
    reference_balancer balancer = {.config = *config};
    size_t slots = (size_t)config->layers * (size_t)config->slots;
    size_t elements = elements_of(&balancer);
    balancer.plans = resized(NULL, slots);
    for (size_t at = 0; at < slots; at++)
        balancer.plans[at] = config->slot_to_expert
                                 ? config->slot_to_expert[at]
                                 : (int)(at % (size_t)config->slots) % config->experts;
    balancer.cursors = memset(resized(NULL, elements), 0, elements * sizeof(int32_t));
    balancer.counts = memset(resized(NULL, elements), 0, elements * sizeof(int32_t));
    return balancer;
}

void reference_balancer_destroy(reference_balancer *balancer) {
    free(balancer->plans);
    free(balancer->cursors);
    free(balancer->counts);
    free(balancer->history);
}

static int rank_of_slot(const epf_balancer_config *config, int slot) {
    for (int rank = 0;; rank++) {
        slot -= config->slots / config->ranks + (rank < config->slots % config->ranks);
        if (slot < 0)
            return rank;
    }
}

static bool is_within(const epf_balancer_config *config, int slot, int reach) {
    if (reach == EPF_PREFER_NONE)
        return true;
    int owner = rank_of_slot(config, slot);
    int node_ranks = config->ranks / config->nodes;
    for (int rank = 0; rank < config->ranks; rank++)
        if (rank / config->ranks_alike == config->rank / config->ranks_alike &&
            (reach == EPF_PREFER_RANK ? owner == rank : owner / node_ranks == rank / node_ranks))
            return true;
    return false;
}

static int list_replicas(const epf_balancer_config *config, const int32_t *plan, int expert,
                         int *replicas) {
    int count = 0;
    for (int reach = (int)config->preference; count == 0; reach--)
        for (int slot = 0; slot < config->slots; slot++)
            if (plan[slot] == expert && is_within(config, slot, reach))
                replicas[count++] = slot;
    return count;
}

// Gives the slots of one expert's choices.
static void take_turns(reference_balancer *balancer, int layer, int expert, int64_t choices,
                       int topk, const int64_t *ids, int64_t *slots) {
    const epf_balancer_config *config = &balancer->config;
    static int replicas[EPF_MAX_EXPERTS];
    int count =
        list_replicas(config, balancer->plans + (int64_t)layer * config->slots, expert, replicas);
    int32_t *cursor = &balancer->cursors[layer * config->experts + expert];
    int64_t latest_token = -1;
    int slot = 0;
    for (int64_t at = 0; at < choices; at++) {
        if (ids[at] != expert)
            continue;
        if (at / topk != latest_token)
            slot = replicas[((*cursor)++ + config->rank / config->ranks_alike) % count];
        latest_token = at / topk;
        slots[at] = slot;
    }
    *cursor %= count;
}

void reference_balancer_route(reference_balancer *balancer, int layer, int64_t tokens, int topk,
                              int64_t real_tokens, const int64_t *ids, int64_t *slots) {
    const epf_balancer_config *config = &balancer->config;
    int64_t real_choices = (real_tokens < tokens ? real_tokens : tokens) * topk;
    for (int64_t at = 0; at < tokens * topk; at++) {
        int64_t id = at < real_choices ? ids[at] : EPF_NO_EXPERT;
        if (id >= 0 && id < config->experts)
            balancer->counts[(int64_t)layer * config->experts + id]++;
        bool identity = id >= config->experts && id < config->experts + config->identity_experts;
        if (slots)
            slots[at] = identity              ? config->slots + (id - config->experts)
                        : id == EPF_NO_EXPERT ? EPF_NO_EXPERT
                                              : INT32_MAX;
    }
    for (int expert = 0; slots && tokens > 0 && expert < config->experts; expert++)
        take_turns(balancer, layer, expert, real_choices, topk, ids, slots);
}

void reference_balancer_end_step(reference_balancer *balancer, bool counted,
                                 const int32_t *gathered) {
    const epf_balancer_config *config = &balancer->config;
    size_t elements = elements_of(balancer);
    if (gathered) {
        memset(balancer->counts, 0, elements * sizeof(int32_t));
        for (int layer = 0; layer < config->layers; layer++)
            for (int rank = 0; rank < config->ranks; rank++)
                for (int expert = 0; expert < config->experts; expert++)
                    balancer->counts[layer * config->experts + expert] += *gathered++;
    }
    if (counted) {
        size_t used = (size_t)balancer->counted_steps++ * elements;
        balancer->history = resized(balancer->history, used + elements);
        memcpy(balancer->history + used, balancer->counts, elements * sizeof(int32_t));
    }
    memset(balancer->counts, 0, elements * sizeof(int32_t));
}

double reference_window_load(const reference_balancer *balancer, int at) {
    double load = 0;
    for (int64_t step = 0; step < balancer->counted_steps; step++)
        if (step >= balancer->counted_steps - balancer->config.window)
            load += balancer->history[(size_t)step * elements_of(balancer) + (size_t)at];
    return load;
}

double reference_decayed_load(const reference_balancer *balancer, int at) {
    double load = 0;
    for (int64_t step = 0; step < balancer->counted_steps; step++)
        load = load * balancer->config.decay +
               balancer->history[(size_t)step * elements_of(balancer) + (size_t)at];
    return load;
}
