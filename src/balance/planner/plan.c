// epf_plan: checks the arguments, and for each layer chooses among repaired and fresh placements.
#include "balance/planner/fresh.h"
#include "balance/planner/groups.h"
#include "balance/planner/repair.h"
#include "core/status.h"

#include <math.h>
#include <string.h>

// A placement that moves whole groups, or is made from scratch, must be this much better.
#define RESHUFFLE_GAIN 2e-3
// Only a fresh plan this far from the bound is tried with other nodes for its groups.
#define SEPARATION_GAIN 1e-2

typedef struct best_plan {
    double peak;
    int32_t max_moved;
    bool grouped;
    bool has_previous;
} best_plan;

static void choose(epf_placement *plan, best_plan *best) {
    best->peak = epf_placement_peak(plan, &plan->whole);
    epf_placement_save(plan, &plan->whole, plan->chosen);
}

static void choose_if_better(epf_placement *plan, best_plan *best) {
    if (plan->moved <= best->max_moved &&
        epf_placement_peak(plan, &plan->whole) < best->peak * (1 - RESHUFFLE_GAIN))
        choose(plan, best);
}

static double domains_bound(epf_placement *plan) {
    double bound = 0;
    for (int32_t domain = 0; domain < plan->domain_count; domain++)
        bound = fmax(bound, epf_fresh_bound(plan, &plan->domains[domain]));
    return bound;
}

static void try_fresh(epf_placement *plan, const int32_t *node_of, best_plan *best) {
    epf_placement_constrain(plan, node_of);
    epf_fresh_plan(plan);
    if (best->has_previous)
        epf_fresh_align(plan);
    choose_if_better(plan, best);
}

static void plan_from_scratch(epf_placement *plan, double bound, best_plan *best) {
    try_fresh(plan, best->grouped ? plan->best_node_of : NULL, best);
    if (!best->grouped || bound >= best->peak * (1 - SEPARATION_GAIN))
        return;
    memcpy(plan->node_of, plan->best_node_of, plan->groups * sizeof *plan->node_of);
    if (epf_groups_separate_hot_experts(plan, plan->node_of))
        try_fresh(plan, plan->node_of, best);
}

// Starts a repair with groups on their old nodes, unless gathering them there takes more moves
// than both the limit and a plan without groups.
static bool begin_grouped_repair(epf_placement *plan, int32_t max_moved) {
    epf_groups_from_previous(plan, plan->node_of);
    epf_repair_begin(plan, plan->node_of);
    if (plan->moved <= max_moved)
        return true;
    int32_t moved_with_groups = plan->moved;
    epf_repair_begin(plan, NULL);
    if (plan->moved < moved_with_groups)
        return false;
    epf_repair_begin(plan, plan->node_of);
    return true;
}

static void try_repair(epf_placement *plan, const int32_t *node_of, best_plan *best) {
    epf_placement_constrain(plan, node_of);
    double bound = domains_bound(plan);
    if (bound >= best->peak * (1 - RESHUFFLE_GAIN))
        return;
    epf_repair_begin(plan, node_of);
    if (plan->moved > best->max_moved)
        return;
    epf_repair_improve(plan, best->max_moved, bound);
    choose_if_better(plan, best);
}

// First as many exchanges of two groups as the limit pays for, then the best assignment outright.
static void try_other_nodes(epf_placement *plan, best_plan *best) {
    int32_t swap_cost = 2 * (plan->slots / plan->groups);
    if (best->max_moved < 2 * (plan->experts / plan->groups))
        return;
    epf_groups_align(plan, plan->best_node_of, plan->node_of);
    if (epf_groups_improve(plan, plan->node_of, epf_max(best->max_moved / swap_cost, 1)))
        try_repair(plan, plan->node_of, best);
    try_repair(plan, plan->best_node_of, best);
}

static void repair_previous(epf_placement *plan, double free_bound, best_plan *best) {
    if (best->grouped)
        best->grouped = begin_grouped_repair(plan, best->max_moved);
    else
        epf_repair_begin(plan, NULL);
    epf_repair_improve(plan, best->max_moved, best->grouped ? domains_bound(plan) : free_bound);
    choose(plan, best);
    if (best->grouped)
        try_other_nodes(plan, best);
}

static void plan_layer(const epf_plan_args *args, const epf_plan_shape *shape,
                       epf_plan_objective objective, epf_placement *plan, int64_t layer) {
    double times[EPF_MAX_EXPERTS];
    epf_placement_begin(
        plan, shape,
        epf_plan_weigh_loads(shape, objective, args->loads + layer * args->experts, times),
        args->previous ? args->previous + layer * args->slots : NULL);
    best_plan best = {.peak = INFINITY,
                      .max_moved =
                          args->limit_moves ? epf_min(args->max_moved, plan->slots) : plan->slots,
                      .grouped = plan->node_count > 0,
                      .has_previous = args->previous != NULL};
    double free_bound = fmax(1, epf_fresh_bound(plan, &plan->whole));
    double node_bound = best.grouped ? epf_groups_place(plan, plan->best_node_of) : 0;
    if (best.has_previous)
        repair_previous(plan, free_bound, &best);
    double bound = best.grouped ? fmax(free_bound, node_bound) : free_bound;
    // A fresh plan seldom keeps half of the replicas where they were.
    if (2 * best.max_moved >= plan->slots && bound < best.peak * (1 - RESHUFFLE_GAIN))
        plan_from_scratch(plan, bound, &best);
    epf_placement_assign(plan, plan->chosen);

    double balance = fmax(1, epf_placement_peak(plan, &plan->whole));
    if (args->balance)
        args->balance[layer] = balance;
    if (args->bound) // rounding must not put it above the balance
        args->bound[layer] = fmin(balance, bound);
    if (args->moved)
        args->moved[layer] = plan->moved;
    if (args->grouped)
        args->grouped[layer] = best.grouped;
    int32_t *output = args->slot_to_expert + layer * args->slots;
    for (int32_t slot = 0; slot < args->slots; slot++)
        output[slot] = EPF_NO_EXPERT;
    epf_placement_finish(plan, output);
}

// Leaves 1 group on 1 node where there is nothing to keep together, or no way to.
static epf_status normalize_groups(epf_plan_args *args) {
    EPF_REQUIRE(args->groups >= 0, "groups is %d; it must not be negative", args->groups);
    EPF_REQUIRE(args->nodes >= 0, "nodes is %d; it must not be negative", args->nodes);
    bool asked = args->groups > 1 && args->nodes > 1;
    if (asked && args->experts % args->groups == 0 && args->ranks % args->nodes == 0)
        return EPF_OK;
    if (asked && args->groups % args->nodes == 0) {
        EPF_REQUIRE(args->experts % args->groups == 0,
                    "groups is %d; it must divide the %d experts", args->groups, args->experts);
        EPF_REQUIRE(args->ranks % args->nodes == 0, "nodes is %d; it must divide the %d ranks",
                    args->nodes, args->ranks);
    }
    args->groups = args->nodes = 1;
    return EPF_OK;
}

epf_status epf_plan(const epf_plan_args *caller_args) {
    epf_plan_args args;
    EPF_TRY(epf_read_struct(&args, sizeof args, caller_args, "epf_plan_args"));
    epf_plan_shape shape = {args.layers, args.experts, args.slots, args.ranks, args.dead_ranks};
    EPF_TRY(epf_plan_check_inputs(&shape, args.loads));
    EPF_TRY(normalize_groups(&args));
    epf_plan_objective objective;
    EPF_TRY(epf_plan_read_objective(args.decode_rows, args.weight_rows, &objective));
    EPF_REQUIRE(args.max_moved >= 0, "max_moved is %d; it must not be negative", args.max_moved);
    EPF_REQUIRE(args.limit_moves || args.max_moved == 0,
                "max_moved is %d, but limit_moves is not set", args.max_moved);
    if (args.layers == 0)
        return EPF_OK;
    EPF_REQUIRE(args.previous || !args.limit_moves, "a limit on moves needs a previous plan");
    EPF_REQUIRE(args.slot_to_expert, "slot_to_expert is NULL; it must hold [layers, slots]");
    if (args.previous)
        EPF_TRY(epf_plan_check_ids(&shape, args.previous, "previous"));

    epf_placement plan;
    EPF_TRY(epf_placement_create(&plan, &shape, args.groups, args.nodes));
    int32_t layer = 0;
    do
        plan_layer(&args, &shape, objective, &plan, layer++);
    while (layer < args.layers &&
           !(args.interrupted && args.interrupted(args.interrupted_context)));
    epf_placement_destroy(&plan);
    if (layer < args.layers)
        return EPF_FAIL(EPF_ERROR_ABORTED, "planning was interrupted after %d of %d layers", layer,
                        args.layers);
    return EPF_OK;
}
