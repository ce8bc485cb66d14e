/// The load-balancing planner: how many replicas each expert gets, and which slots hold them.
///
/// A *plan* gives the expert in each slot. Ranks own contiguous runs of slots, and the first
/// `slots % ranks` ranks own one more. Nodes own equal contiguous runs of ranks, and groups are
/// equal contiguous runs of experts. An expert's replicas share its load evenly. *Balance* is the
/// heaviest live rank's load over the mean: 1 is perfect, and is what a layer without load has.
///
/// These calls run on the calling thread, on dense host arrays that the caller owns. They are not
/// collective, keep no state and may run on several threads at once. A layer's result depends only
/// on that layer's inputs, so ranks that plan from the same loads agree.
#ifndef EPFLOW_PLANNER_H
#define EPFLOW_PLANNER_H

#include <epflow/core.h>

#define EPF_PLAN_MAX_SLOTS 16384

#ifdef __cplusplus
extern "C" {
#endif

typedef struct epf_plan_args {
    size_t size;
    int32_t layers;
    int32_t experts;
    int32_t slots; ///< Over all ranks, dead ones included.
    int32_t ranks;
    /// With several nodes, each group's replicas stay on one node, and every node with a live rank
    /// takes the same number of groups. Where that cannot be, see `grouped`. 0 means 1.
    int32_t groups;
    int32_t nodes;
    const double *loads;    ///< [layers, experts], finite and not negative.
    const bool *dead_ranks; ///< [ranks], or NULL for none.

    /// [layers, slots]: the plan in force, or NULL to plan from scratch. EPF_NO_EXPERT marks an
    /// empty slot. An expert that stays on a rank keeps its slot.
    const int32_t *previous;
    /// With `limit_moves`, at most `max_moved` live slots of each layer differ from `previous`.
    /// The limit yields only to filling empty slots and restoring experts without a live replica.
    int32_t max_moved;
    bool limit_moves;

    /// [layers, slots]: the plan; it may be `previous` itself. Every expert has a live replica,
    /// every live slot an expert, and a dead rank's slots EPF_NO_EXPERT. A rank holds an expert
    /// twice only if it has more slots than experts to choose from, or if `previous` did and the
    /// limit on moves is spent.
    int32_t *slot_to_expert;
    // Each of the rest is [layers], or NULL.
    double *balance;
    double *bound;  ///< No plan under the same group constraint has a lower balance.
    int32_t *moved; ///< Live slots that differ from `previous`; without one, all of them.
    /// Whether groups were kept on nodes. False with one node, when the live nodes do not divide
    /// the groups, when a node has too few live slots for its groups, and when gathering the
    /// groups of `previous` would pass the limit on moves.
    bool *grouped;
    /// Optional: asked between layers. True ends the call with EPF_ERROR_ABORTED, and leaves the
    /// later layers' outputs unwritten.
    bool (*interrupted)(void *context);
    void *interrupted_context;

    /// Plans for decode steps in which all ranks together have this many choices, T x K. An
    /// expert's load then counts as its expected time in such a step, where reading its weights
    /// takes 1. That spreads the spare slots over more experts, for EPF_RULE_FIXED and
    /// EPF_RULE_SHARED to choose from. 0: plans for rows.
    int32_t decode_rows;
    int32_t weight_rows; ///< As in epf_balancer_config.
} epf_plan_args;

/// Plans each layer. A refused call writes nothing.
EPF_API epf_status epf_plan(const epf_plan_args *args);

typedef struct epf_plan_measure_args {
    size_t size;
    int32_t layers;
    int32_t experts;
    int32_t slots;
    int32_t ranks;
    const double *loads;           ///< [layers, experts], finite and not negative.
    const bool *dead_ranks;        ///< [ranks], or NULL for none.
    const int32_t *slot_to_expert; ///< [layers, slots]; EPF_NO_EXPERT marks an empty slot.
    double *balance;    ///< [layers], or NULL. Infinite if an expert has no live replica.
    double *rank_loads; ///< [layers, ranks], or NULL; in the unit of `loads`.
    int32_t decode_rows, weight_rows; ///< As in epf_plan_args. `rank_loads` are then times.
} epf_plan_measure_args;

/// Measures any plan under `loads`, such as the one in force, to see what a new one would gain.
EPF_API epf_status epf_plan_measure(const epf_plan_measure_args *args);

#ifdef __cplusplus
}
#endif
#endif
