#include "balance/planner/groups.h"

#include "balance/planner/fresh.h"

#include <math.h>
#include <string.h>

// Enough to try every way of placing a dozen groups, or more if most ways are cut short.
#define SEARCH_STEPS 4000
#define MIN_GAIN 1e-5
// Exchanges tried for a layer by epf_groups_separate_hot_experts, each a pass over the experts.
#define SEPARATION_TRIALS 48

static void sum_groups(epf_placement *plan) {
    int32_t group_size = plan->experts / plan->groups;
    for (int32_t group = 0; group < plan->groups; group++) {
        double total = 0;
        for (int32_t at = 0; at < group_size; at++)
            total += plan->load[group * group_size + at];
        plan->scratch.group_load[group] = total;
    }
}

static void empty_nodes(epf_placement *plan) {
    memset(plan->scratch.node_load, 0, plan->node_count * sizeof(double));
    memset(plan->scratch.node_groups, 0, plan->node_count * sizeof(int32_t));
}

static bool has_room(const epf_placement *plan, int32_t node) {
    return plan->scratch.node_groups[node] < plan->groups / plan->node_count;
}

// The mean load of a node's ranks if it took `extra` more.
static double node_mean(const epf_placement *plan, int32_t node, double extra) {
    return (plan->scratch.node_load[node] + extra) / epf_domain_ranks(&plan->nodes[node]);
}

static int32_t busiest_node(const epf_placement *plan) {
    int32_t busiest = 0;
    for (int32_t node = 1; node < plan->node_count; node++)
        if (node_mean(plan, node, 0) > node_mean(plan, busiest, 0))
            busiest = node;
    return busiest;
}

static bool nodes_alike(const epf_placement *plan, int32_t node, int32_t other) {
    return epf_domain_ranks(&plan->nodes[node]) == epf_domain_ranks(&plan->nodes[other]) &&
           epf_domain_slots(&plan->nodes[node]) == epf_domain_slots(&plan->nodes[other]);
}

static bool relieve_busiest(epf_placement *plan, int32_t *node_of) {
    const double *group_load = plan->scratch.group_load;
    int32_t busiest = busiest_node(plan), leaving = -1, coming = -1;
    double best = node_mean(plan, busiest, 0) - MIN_GAIN;
    for (int32_t group = 0; group < plan->groups; group++) {
        for (int32_t other = 0; node_of[group] == busiest && other < plan->groups; other++) {
            double shift = group_load[group] - group_load[other];
            if (node_mean(plan, busiest, -shift) >= best ||
                node_mean(plan, node_of[other], shift) >= best)
                continue;
            best = fmax(node_mean(plan, busiest, -shift), node_mean(plan, node_of[other], shift));
            leaving = group;
            coming = other;
        }
    }
    if (leaving < 0)
        return false;
    plan->scratch.node_load[busiest] -= group_load[leaving] - group_load[coming];
    plan->scratch.node_load[node_of[coming]] += group_load[leaving] - group_load[coming];
    node_of[leaving] = node_of[coming];
    node_of[coming] = busiest;
    return true;
}

bool epf_groups_improve(epf_placement *plan, int32_t *node_of, int32_t swaps) {
    sum_groups(plan);
    empty_nodes(plan);
    for (int32_t group = 0; group < plan->groups; group++)
        plan->scratch.node_load[node_of[group]] += plan->scratch.group_load[group];
    int32_t made = 0;
    while (made < swaps && relieve_busiest(plan, node_of))
        made++;
    return made > 0;
}

static void place_greedily(epf_placement *plan, const int32_t *heaviest_first, int32_t *node_of) {
    empty_nodes(plan);
    for (int32_t at = 0; at < plan->groups; at++) {
        double load = plan->scratch.group_load[heaviest_first[at]];
        int32_t best = -1;
        for (int32_t node = 0; node < plan->node_count; node++)
            if (has_room(plan, node) &&
                (best < 0 || node_mean(plan, node, load) < node_mean(plan, best, load)))
                best = node;
        node_of[heaviest_first[at]] = best;
        plan->scratch.node_load[best] += load;
        plan->scratch.node_groups[best]++;
    }
}

// Branch and bound over all assignments, heaviest group first.
typedef struct search {
    epf_placement *plan;
    const int32_t *heaviest_first;
    int32_t *trial, *node_of;
    double best;
    int32_t steps_left;
} search;

static void branch(search *state, int32_t depth, double peak) {
    epf_placement *plan = state->plan;
    if (depth == plan->groups) {
        memcpy(state->node_of, state->trial, plan->groups * sizeof *state->node_of);
        state->best = peak;
        return;
    }
    int32_t group = state->heaviest_first[depth];
    double load = plan->scratch.group_load[group];
    double *node_load = plan->scratch.node_load;
    int32_t *node_groups = plan->scratch.node_groups;
    for (int32_t node = 0; node < plan->node_count && state->steps_left-- > 0; node++) {
        bool repeats = node > 0 && node_groups[node] == 0 && node_groups[node - 1] == 0 &&
                       nodes_alike(plan, node, node - 1);
        double new_peak = fmax(peak, node_mean(plan, node, load));
        if (repeats || !has_room(plan, node) || new_peak >= state->best)
            continue;
        double old_load = node_load[node];
        state->trial[group] = node;
        node_load[node] += load;
        node_groups[node]++;
        branch(state, depth + 1, new_peak);
        node_groups[node]--;
        node_load[node] = old_load;
    }
}

// The heaviest group shares a node with, at best, the lightest ones.
static double simple_bound(const epf_placement *plan, const int32_t *heaviest_first) {
    double load = plan->scratch.group_load[heaviest_first[0]];
    for (int32_t at = 1; at < plan->groups / plan->node_count; at++)
        load += plan->scratch.group_load[heaviest_first[plan->groups - at]];
    int32_t most_ranks = 1;
    for (int32_t node = 0; node < plan->node_count; node++)
        most_ranks = epf_max(most_ranks, epf_domain_ranks(&plan->nodes[node]));
    return load / most_ranks;
}

double epf_groups_place(epf_placement *plan, int32_t *node_of) {
    // The search recurses once a group, on what may be a thread's small stack.
    enum {
        MAX_SEARCHED_GROUPS = 64
    };
    int32_t *heaviest_first = plan->scratch.group_lists[0];
    epf_heap heap = {plan->scratch.by_expert, 0};
    sum_groups(plan);
    for (int32_t group = 0; group < plan->groups; group++)
        epf_heap_push(&heap, -plan->scratch.group_load[group], group);
    for (int32_t at = 0; at < plan->groups; at++)
        heaviest_first[at] = epf_heap_pop(&heap).id;
    place_greedily(plan, heaviest_first, node_of);
    epf_groups_improve(plan, node_of, plan->groups);
    if (plan->groups > MAX_SEARCHED_GROUPS)
        return simple_bound(plan, heaviest_first);

    search state = {.plan = plan,
                    .heaviest_first = heaviest_first,
                    .trial = plan->scratch.group_lists[1],
                    .node_of = node_of,
                    .best = node_mean(plan, busiest_node(plan), 0),
                    .steps_left = SEARCH_STEPS};
    empty_nodes(plan);
    branch(&state, 0, 0);
    return state.steps_left >= 0 ? state.best : simple_bound(plan, heaviest_first);
}

static void swap_nodes(int32_t *node_of, int32_t group, int32_t other) {
    int32_t node = node_of[group];
    node_of[group] = node_of[other];
    node_of[other] = node;
}

// Makes the first exchange that leaves `node` and its partner both below `peak`.
static bool lower_node_bound(epf_placement *plan, int32_t *node_of, int32_t node, double peak,
                             int32_t *trials) {
    for (int32_t group = 0; group < plan->groups; group++) {
        for (int32_t other = 0; node_of[group] == node && other < plan->groups; other++) {
            int32_t partner = node_of[other];
            if (partner == node)
                continue;
            if (--*trials < 0)
                return false;
            swap_nodes(node_of, group, other);
            epf_placement_constrain(plan, node_of);
            if (epf_fresh_bound(plan, &plan->nodes[node]) < peak - MIN_GAIN &&
                epf_fresh_bound(plan, &plan->nodes[partner]) < peak - MIN_GAIN)
                return true;
            swap_nodes(node_of, group, other);
        }
    }
    return false;
}

bool epf_groups_separate_hot_experts(epf_placement *plan, int32_t *node_of) {
    int32_t trials = SEPARATION_TRIALS;
    for (bool changed = false;; changed = true) {
        int32_t worst = 0;
        double peak = 0;
        epf_placement_constrain(plan, node_of);
        for (int32_t node = 0; node < plan->node_count; node++) {
            double bound = epf_fresh_bound(plan, &plan->nodes[node]);
            if (bound > peak) {
                peak = bound;
                worst = node;
            }
        }
        if (!lower_node_bound(plan, node_of, worst, peak, &trials))
            return changed;
    }
}

void epf_groups_from_previous(epf_placement *plan, int32_t *node_of) {
    int32_t nodes = plan->node_count, group_size = plan->experts / plan->groups;
    int32_t *histogram = plan->scratch.histogram;
    memset(histogram, 0, (size_t)plan->groups * nodes * sizeof *histogram);
    for (int32_t node = 0; node < nodes; node++)
        for (int32_t slot = plan->nodes[node].first_slot; slot < plan->nodes[node].end_slot; slot++)
            if (plan->previous[slot] != EPF_NO_EXPERT)
                histogram[plan->previous[slot] / group_size * nodes + node]++;

    // Groups with the most slots on one node choose first; those lost with their ranks, last.
    epf_heap heap = {plan->scratch.by_expert, 0};
    for (int32_t group = 0; group < plan->groups; group++) {
        int32_t most = 0;
        for (int32_t node = 0; node < nodes; node++)
            most = epf_max(most, histogram[group * nodes + node]);
        epf_heap_push(&heap, -most, group);
    }
    empty_nodes(plan);
    while (heap.count > 0) {
        int32_t group = epf_heap_pop(&heap).id, best = -1;
        for (int32_t node = 0; node < nodes; node++)
            if (has_room(plan, node) &&
                (best < 0 || histogram[group * nodes + node] > histogram[group * nodes + best]))
                best = node;
        node_of[group] = best;
        plan->scratch.node_groups[best]++;
    }
}

void epf_groups_align(epf_placement *plan, int32_t *node_of, const int32_t *old_node_of) {
    int32_t nodes = plan->node_count;
    int32_t *kept =
        plan->scratch.histogram; // [part, node]: groups that stay if the node takes the part
    int32_t *part_node = plan->scratch.node_groups;
    memset(kept, 0, (size_t)nodes * nodes * sizeof *kept);
    for (int32_t group = 0; group < plan->groups; group++)
        kept[node_of[group] * nodes + old_node_of[group]]++;
    for (int32_t part = 0; part < nodes; part++)
        part_node[part] = part;
    for (int32_t part = 0; part < nodes; part++) {
        for (int32_t other = 0; other < nodes; other++) {
            int32_t here = part_node[part], there = part_node[other];
            if (nodes_alike(plan, here, there) &&
                kept[part * nodes + there] + kept[other * nodes + here] >
                    kept[part * nodes + here] + kept[other * nodes + there]) {
                part_node[part] = there;
                part_node[other] = here;
            }
        }
    }
    for (int32_t group = 0; group < plan->groups; group++)
        node_of[group] = part_node[node_of[group]];
}
