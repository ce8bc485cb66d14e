#include "balance/planner/placement.h"

#include "core/status.h"

#include <stdlib.h>
#include <string.h>

// With no memory yet, it only adds up the bytes.
static void *carve(char *memory, size_t *used, size_t bytes) {
    size_t start = *used;
    *used += epf_round_up((int64_t)bytes, sizeof(double));
    return memory ? memory + start : NULL;
}

static size_t carve_arrays(epf_placement *plan, size_t nodes) {
    size_t experts = plan->experts, ranks = plan->ranks, slots = plan->slots;
    size_t groups = plan->groups, used = 0;
#define CARVE(array, count) plan->array = carve(plan->memory, &used, (count) * sizeof *plan->array)
    CARVE(first_slot, ranks + 1);
    CARVE(slot_rank, slots);
    CARVE(caller_slot, slots);
    CARVE(nodes, nodes);
    CARVE(whole.experts, 2 * experts); // the nodes' lists follow its own
    CARVE(expert_domain, experts);
    CARVE(rank_domain, ranks);
    CARVE(load, experts);
    CARVE(previous, slots);
    CARVE(slot_expert, slots);
    CARVE(slot_load, slots);
    CARVE(rank_load, ranks);
    CARVE(replicas, experts);
    CARVE(first_replica, experts);
    CARVE(next_replica, slots);
    CARVE(new_replicas, ranks);
    CARVE(replica_counts, ranks * experts);
    CARVE(scratch.counts, experts);
    CARVE(scratch.new_loads, experts);
    CARVE(scratch.new_reliefs, experts);
    CARVE(scratch.spare_reliefs, experts);
    CARVE(scratch.slot_map, slots);
    CARVE(scratch.spare_slots, slots);
    CARVE(scratch.by_expert, experts);
    CARVE(scratch.filled, ranks);
    CARVE(scratch.group_load, groups);
    CARVE(scratch.node_load, nodes);
    CARVE(scratch.node_groups, nodes);
    CARVE(scratch.histogram, groups * nodes);
    for (size_t at = 0; at < EPF_COUNT_OF(plan->scratch.by_rank); at++)
        CARVE(scratch.by_rank[at], ranks);
    for (size_t at = 0; at < EPF_COUNT_OF(plan->scratch.group_lists); at++)
        CARVE(scratch.group_lists[at], groups);
    CARVE(chosen, slots);
    CARVE(best_node_of, groups);
    CARVE(node_of, groups);
#undef CARVE
    return used;
}

static void number_live_ranks(epf_placement *plan, const epf_plan_shape *shape, int32_t nodes) {
    int32_t rank = 0, slot = 0, latest_node = -1;
    for (int32_t caller_rank = 0; caller_rank < shape->ranks; caller_rank++) {
        if (!epf_plan_rank_lives(shape, caller_rank))
            continue;
        int32_t node = caller_rank / (shape->ranks / nodes);
        if (node != latest_node)
            plan->nodes[plan->node_count++] = (epf_domain){.first_rank = rank, .first_slot = slot};
        latest_node = node;
        for (int32_t at = 0; at < epf_plan_rank_slots(shape, caller_rank); at++, slot++) {
            plan->slot_rank[slot] = rank;
            plan->caller_slot[slot] = epf_plan_first_slot(shape, caller_rank) + at;
            plan->slot_expert[slot] = plan->previous[slot] = EPF_NO_EXPERT;
        }
        plan->first_slot[++rank] = slot;
        plan->nodes[plan->node_count - 1].end_rank = rank;
        plan->nodes[plan->node_count - 1].end_slot = slot;
    }
}

static bool nodes_can_keep_groups(const epf_placement *plan) {
    if (plan->groups == 1 || plan->node_count == 0 || plan->groups % plan->node_count != 0)
        return false;
    for (int32_t node = 0; node < plan->node_count; node++)
        if (epf_domain_slots(&plan->nodes[node]) < plan->experts / plan->node_count)
            return false;
    return true;
}

epf_status epf_placement_create(epf_placement *plan, const epf_plan_shape *shape, int32_t groups,
                                int32_t nodes) {
    *plan = (epf_placement){.experts = shape->experts,
                            .ranks = epf_plan_live_ranks(shape),
                            .slots = epf_plan_live_slots(shape),
                            .groups = groups};
    size_t bytes = carve_arrays(plan, nodes);
    plan->memory = calloc(1, bytes);
    if (!plan->memory)
        return EPF_FAIL(EPF_ERROR_MEMORY, "no memory for the planner's %zu bytes", bytes);
    carve_arrays(plan, nodes);
    number_live_ranks(plan, shape, nodes);
    if (!nodes_can_keep_groups(plan))
        plan->node_count = 0;
    for (int32_t node = 0; node < plan->node_count; node++)
        plan->nodes[node].experts =
            &plan->whole.experts[plan->experts + plan->experts / plan->node_count * node];
    plan->whole.end_rank = plan->ranks;
    plan->whole.end_slot = plan->slots;
    plan->whole.expert_count = plan->experts;
    for (int32_t expert = 0; expert < plan->experts; expert++)
        plan->whole.experts[expert] = expert;
    return EPF_OK;
}

void epf_placement_destroy(epf_placement *plan) {
    free(plan->memory);
}

void epf_placement_begin(epf_placement *plan, const epf_plan_shape *shape, const double *loads,
                         const int32_t *previous) {
    epf_placement_assign(plan, NULL);
    epf_plan_scale_loads(shape, loads, plan->load);
    for (int32_t slot = 0; slot < plan->slots; slot++)
        if (plan->previous[slot] != EPF_NO_EXPERT)
            epf_placement_count(plan, plan->slot_rank[slot], plan->previous[slot])->before = 0;
    for (int32_t slot = 0; slot < plan->slots; slot++) {
        plan->previous[slot] = previous ? previous[plan->caller_slot[slot]] : EPF_NO_EXPERT;
        if (plan->previous[slot] != EPF_NO_EXPERT)
            epf_placement_count(plan, plan->slot_rank[slot], plan->previous[slot])->before++;
    }
}

void epf_placement_constrain(epf_placement *plan, const int32_t *node_of) {
    plan->domains = node_of ? plan->nodes : &plan->whole;
    plan->domain_count = node_of ? plan->node_count : 1;
    for (int32_t domain = 0; domain < plan->domain_count; domain++)
        for (int32_t rank = plan->domains[domain].first_rank; rank < plan->domains[domain].end_rank;
             rank++)
            plan->rank_domain[rank] = domain;
    if (!node_of) {
        memset(plan->expert_domain, 0, plan->experts * sizeof *plan->expert_domain);
        return;
    }
    for (int32_t node = 0; node < plan->node_count; node++)
        plan->nodes[node].expert_count = 0;
    int32_t group_size = plan->experts / plan->groups;
    for (int32_t group = 0; group < plan->groups; group++) {
        epf_domain *node = &plan->nodes[node_of[group]];
        for (int32_t expert = group * group_size; expert < (group + 1) * group_size; expert++) {
            node->experts[node->expert_count++] = expert;
            plan->expert_domain[expert] = node_of[group];
        }
    }
}

// Divides an expert's load among the replicas that it has now.
static void share_load(epf_placement *plan, int32_t expert) {
    for (int32_t slot = plan->first_replica[expert]; slot != EPF_NO_SLOT;
         slot = plan->next_replica[slot]) {
        double share = plan->load[expert] / plan->replicas[expert];
        plan->rank_load[plan->slot_rank[slot]] += share - plan->slot_load[slot];
        plan->slot_load[slot] = share;
    }
}

static void link_replica(epf_placement *plan, int32_t slot, int32_t expert) {
    epf_replica_count *count = epf_placement_count(plan, plan->slot_rank[slot], expert);
    bool is_new = ++count->now > count->before;
    plan->new_replicas[plan->slot_rank[slot]] += is_new;
    plan->moved += is_new;
    plan->slot_expert[slot] = expert;
    plan->next_replica[slot] = plan->first_replica[expert];
    plan->first_replica[expert] = slot;
    plan->replicas[expert]++;
}

static void unlink_replica(epf_placement *plan, int32_t slot, int32_t expert) {
    epf_replica_count *count = epf_placement_count(plan, plan->slot_rank[slot], expert);
    bool is_new = count->now-- > count->before;
    plan->new_replicas[plan->slot_rank[slot]] -= is_new;
    plan->moved -= is_new;
    plan->slot_expert[slot] = EPF_NO_EXPERT;
    int32_t *link = &plan->first_replica[expert];
    while (*link != slot)
        link = &plan->next_replica[*link];
    *link = plan->next_replica[slot];
    plan->replicas[expert]--;
    plan->rank_load[plan->slot_rank[slot]] -= plan->slot_load[slot];
    plan->slot_load[slot] = 0;
}

void epf_placement_assign(epf_placement *plan, const int32_t *slot_map) {
    for (int32_t slot = 0; slot < plan->slots; slot++) {
        if (plan->slot_expert[slot] != EPF_NO_EXPERT)
            epf_placement_count(plan, plan->slot_rank[slot], plan->slot_expert[slot])->now = 0;
        plan->slot_expert[slot] = EPF_NO_EXPERT;
    }
    for (int32_t expert = 0; expert < plan->experts; expert++)
        plan->first_replica[expert] = EPF_NO_SLOT;
    memset(plan->replicas, 0, plan->experts * sizeof *plan->replicas);
    memset(plan->slot_load, 0, plan->slots * sizeof *plan->slot_load);
    memset(plan->rank_load, 0, plan->ranks * sizeof *plan->rank_load);
    memset(plan->new_replicas, 0, plan->ranks * sizeof *plan->new_replicas);
    plan->moved = 0;
    if (!slot_map)
        return;
    for (int32_t slot = 0; slot < plan->slots; slot++)
        if (slot_map[slot] != EPF_NO_EXPERT)
            link_replica(plan, slot, slot_map[slot]);
    for (int32_t expert = 0; expert < plan->experts; expert++)
        share_load(plan, expert);
}

void epf_placement_set(epf_placement *plan, int32_t slot, int32_t expert) {
    int32_t leaving = plan->slot_expert[slot];
    if (leaving != EPF_NO_EXPERT) {
        unlink_replica(plan, slot, leaving);
        share_load(plan, leaving);
    }
    if (expert != EPF_NO_EXPERT) {
        link_replica(plan, slot, expert);
        share_load(plan, expert);
    }
}

void epf_placement_swap(epf_placement *plan, int32_t slot, int32_t other) {
    const int32_t slots[2] = {slot, other};
    const int32_t experts[2] = {plan->slot_expert[slot], plan->slot_expert[other]};
    const double shares[2] = {plan->slot_load[slot], plan->slot_load[other]};
    for (int side = 0; side < 2; side++) {
        unlink_replica(plan, slots[side], experts[side]);
        link_replica(plan, slots[side], experts[!side]);
        plan->slot_load[slots[side]] = shares[!side];
        plan->rank_load[plan->slot_rank[slots[side]]] += shares[!side];
    }
}

void epf_placement_save(const epf_placement *plan, const epf_domain *domain, int32_t *slot_map) {
    memcpy(slot_map + domain->first_slot, plan->slot_expert + domain->first_slot,
           epf_domain_slots(domain) * sizeof *slot_map);
}

void epf_placement_restore(epf_placement *plan, const epf_domain *domain, const int32_t *slot_map) {
    for (int32_t slot = domain->first_slot; slot < domain->end_slot; slot++)
        if (plan->slot_expert[slot] != slot_map[slot])
            epf_placement_set(plan, slot, slot_map[slot]);
}

int32_t epf_placement_heaviest(const epf_placement *plan, const epf_domain *domain) {
    int32_t heaviest = domain->first_rank;
    double peak = plan->rank_load[heaviest];
    for (int32_t rank = domain->first_rank + 1; rank < domain->end_rank; rank++) {
        if (plan->rank_load[rank] > peak) {
            peak = plan->rank_load[rank];
            heaviest = rank;
        }
    }
    return heaviest;
}

double epf_placement_peak(const epf_placement *plan, const epf_domain *domain) {
    return plan->rank_load[epf_placement_heaviest(plan, domain)];
}

double epf_placement_mean(const epf_placement *plan, const epf_domain *domain) {
    double total = 0;
    for (int32_t at = 0; at < domain->expert_count; at++)
        total += plan->load[domain->experts[at]];
    return total / epf_domain_ranks(domain);
}

// Takes one replica of `expert` off the rank's count, if any is left.
static bool claim(epf_placement *plan, int32_t rank, int32_t expert) {
    if (expert == EPF_NO_EXPERT || !epf_placement_holds(plan, rank, expert))
        return false;
    epf_placement_count(plan, rank, expert)->now--;
    return true;
}

void epf_placement_finish(epf_placement *plan, int32_t *output) {
    for (int32_t rank = 0; rank < plan->ranks; rank++) {
        int32_t first = plan->first_slot[rank], end = plan->first_slot[rank + 1];
        for (int32_t slot = first; slot < end; slot++)
            output[plan->caller_slot[slot]] =
                claim(plan, rank, plan->previous[slot]) ? plan->previous[slot] : EPF_NO_EXPERT;
        int32_t *vacancy = &output[plan->caller_slot[first]];
        for (int32_t slot = first; slot < end; slot++) {
            if (!claim(plan, rank, plan->slot_expert[slot]))
                continue;
            while (*vacancy != EPF_NO_EXPERT)
                vacancy++;
            *vacancy = plan->slot_expert[slot];
        }
    }
}
