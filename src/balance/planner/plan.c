// epf_plan: checks the arguments, and for each layer chooses among repaired and fresh placements.
#include "balance/planner/fresh.h"
#include "balance/planner/groups.h"
#include "balance/planner/repair.h"
#include "core/status.h"

#include <math.h>
#include <string.h>

// A placement that moves whole groups, or starts afresh, must be this much better to be taken.
#define UPHEAVAL_GAIN 2e-3
// Only a fresh plan this far from the bound is tried with other homes for its groups.
#define PARTING_GAIN 1e-2

typedef struct choice {
    double peak;
    int32_t max_moved;
    bool grouped;
    bool has_previous;
} choice;

static void choose(epf_board *board, choice *best) {
    best->peak = epf_board_peak(board, &board->whole);
    epf_board_save(board, &board->whole, board->chosen);
}

static void choose_if_better(epf_board *board, choice *best) {
    if (board->moved <= best->max_moved &&
        epf_board_peak(board, &board->whole) < best->peak * (1 - UPHEAVAL_GAIN))
        choose(board, best);
}

static double zones_bound(epf_board *board) {
    double bound = 0;
    for (int32_t zone = 0; zone < board->zone_count; zone++)
        bound = fmax(bound, epf_fresh_bound(board, &board->zones[zone]));
    return bound;
}

static void try_fresh(epf_board *board, const int32_t *homes, choice *best) {
    epf_board_constrain(board, homes);
    epf_fresh_plan(board);
    if (best->has_previous)
        epf_fresh_align(board);
    choose_if_better(board, best);
}

static void plan_afresh(epf_board *board, double bound, choice *best) {
    try_fresh(board, best->grouped ? board->best_homes : NULL, best);
    if (!best->grouped || bound >= best->peak * (1 - PARTING_GAIN))
        return;
    memcpy(board->homes, board->best_homes, board->groups * sizeof *board->homes);
    if (epf_groups_part_busy_experts(board, board->homes))
        try_fresh(board, board->homes, best);
}

// Starts a repair with groups on their old nodes, unless gathering them there takes more moves
// than both the limit and a plan without groups.
static bool begin_grouped_repair(epf_board *board, int32_t max_moved) {
    epf_groups_recall(board, board->homes);
    epf_board_constrain(board, board->homes);
    epf_repair_begin(board);
    if (board->moved <= max_moved)
        return true;
    int32_t moved_with_groups = board->moved;
    epf_board_constrain(board, NULL);
    epf_repair_begin(board);
    if (board->moved < moved_with_groups)
        return false;
    epf_board_constrain(board, board->homes);
    epf_repair_begin(board);
    return true;
}

static void try_repair(epf_board *board, const int32_t *homes, choice *best) {
    epf_board_constrain(board, homes);
    double bound = zones_bound(board);
    if (bound >= best->peak * (1 - UPHEAVAL_GAIN))
        return;
    epf_repair_begin(board);
    if (board->moved > best->max_moved)
        return;
    epf_repair_improve(board, best->max_moved, bound);
    choose_if_better(board, best);
}

// First as many exchanges of two groups as the limit pays for, then the best homes outright.
static void try_other_homes(epf_board *board, choice *best) {
    int32_t swap_cost = 2 * (board->slots / board->groups);
    if (best->max_moved < 2 * (board->experts / board->groups))
        return;
    epf_groups_align(board, board->best_homes, board->homes);
    if (epf_groups_improve(board, board->homes, epf_max(best->max_moved / swap_cost, 1)))
        try_repair(board, board->homes, best);
    try_repair(board, board->best_homes, best);
}

static void repair_previous(epf_board *board, double free_bound, choice *best) {
    if (best->grouped) {
        best->grouped = begin_grouped_repair(board, best->max_moved);
    } else {
        epf_board_constrain(board, NULL);
        epf_repair_begin(board);
    }
    epf_repair_improve(board, best->max_moved, best->grouped ? zones_bound(board) : free_bound);
    choose(board, best);
    if (best->grouped)
        try_other_homes(board, best);
}

static void plan_layer(const epf_plan_args *args, const epf_plan_shape *shape, epf_board *board,
                       int64_t layer) {
    epf_board_begin(board, shape, args->loads + layer * args->experts,
                    args->previous ? args->previous + layer * args->slots : NULL);
    choice best = {.peak = INFINITY,
                   .max_moved =
                       args->limit_moves ? epf_min(args->max_moved, board->slots) : board->slots,
                   .grouped = board->node_count > 0,
                   .has_previous = args->previous != NULL};
    double free_bound = fmax(1, epf_fresh_bound(board, &board->whole));
    double node_bound = best.grouped ? epf_groups_place(board, board->best_homes) : 0;
    if (best.has_previous)
        repair_previous(board, free_bound, &best);
    double bound = best.grouped ? fmax(free_bound, node_bound) : free_bound;
    // A fresh plan seldom keeps half of the replicas where they were.
    if (2 * best.max_moved >= board->slots && bound < best.peak * (1 - UPHEAVAL_GAIN))
        plan_afresh(board, bound, &best);
    epf_board_load(board, board->chosen);

    double balance = fmax(1, epf_board_peak(board, &board->whole));
    if (args->balance)
        args->balance[layer] = balance;
    if (args->bound) // rounding must not put it above the balance
        args->bound[layer] = fmin(balance, bound);
    if (args->moved)
        args->moved[layer] = board->moved;
    if (args->grouped)
        args->grouped[layer] = best.grouped;
    int32_t *plan = args->slot_to_expert + layer * args->slots;
    for (int32_t slot = 0; slot < args->slots; slot++)
        plan[slot] = EPF_NO_EXPERT;
    epf_board_finish(board, plan);
}

// Leaves 1 group on 1 node where there is nothing to keep together, or no way to.
static epf_status settle_groups(epf_plan_args *args) {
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
    EPF_TRY(settle_groups(&args));
    EPF_REQUIRE(args.max_moved >= 0, "max_moved is %d; it must not be negative", args.max_moved);
    EPF_REQUIRE(args.limit_moves || args.max_moved == 0,
                "max_moved is %d, but limit_moves is not set", args.max_moved);
    if (args.layers == 0)
        return EPF_OK;
    EPF_REQUIRE(args.previous || !args.limit_moves, "a limit on moves needs a previous plan");
    EPF_REQUIRE(args.slot_to_expert, "slot_to_expert is NULL; it must hold [layers, slots]");
    if (args.previous)
        EPF_TRY(epf_plan_check_ids(&shape, args.previous, "previous"));

    epf_board board;
    EPF_TRY(epf_board_create(&board, &shape, args.groups, args.nodes));
    int32_t layer = 0;
    do
        plan_layer(&args, &shape, &board, layer++);
    while (layer < args.layers &&
           !(args.interrupted && args.interrupted(args.interrupted_context)));
    epf_board_destroy(&board);
    if (layer < args.layers)
        return EPF_FAIL(EPF_ERROR_ABORTED, "planning was interrupted after %d of %d layers", layer,
                        args.layers);
    return EPF_OK;
}
