/// The balancer: one rank's share of load balancing on the step's path. It counts each expert's
/// load, and turns expert ids into the ids of slots that hold their replicas, for the exchange.
///
/// Each call names the epf_replica_rule that chooses among an expert's replicas. Every back end
/// gives the same slots.
///
/// Calls that take a stream are made by one thread at a time, and their work must run in the order
/// of the calls. On CUDA they allocate nothing, do not wait, and can be captured in a graph. The
/// other calls are safe from any thread at any time: they neither wait for a step nor delay one,
/// and leave graph captures intact. Nothing is collective, unless it is given a bootstrap, or a
/// rule that shares counts.
#ifndef EPFLOW_BALANCER_H
#define EPFLOW_BALANCER_H

#include <epflow/bootstrap.h>
#include <epflow/gate.h>
#include <epflow/handle.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct epf_balancer epf_balancer;

/// How a call chooses among an expert's replicas. In decode a rank's time is that of reading the
/// experts which got any token, and in prefill and training that of its rows.
///
/// The last two *share counts*. The call is then a step of its group, as epf_prepare is: all ranks
/// make it, also without tokens, for the same layer and under the same plan, while no send is open.
/// The group's `max_statistics` must be at least E, and the balancer have at most 1,024 slots and
/// 256 ranks. If the step fails, the slots still hold the tokens' experts.
typedef enum epf_replica_rule {
    /// All replicas in turn, in token order, with a cursor that carries over from call to call. So
    /// under one plan, the tokens that a rank sends to two of them never differ by more than one.
    EPF_RULE_ROUND_ROBIN = 0,
    /// The rule that suits the call's `group` and `regime`. It shares counts only if the group
    /// allows that. A `preference` keeps round robin, so all ranks must have one, or none.
    EPF_RULE_AUTO = 1,
    /// For decode: one replica of each expert, chosen with the plan so that ranks have level
    /// numbers of experts. Only where rows outweigh reading the weights does it use several.
    EPF_RULE_FIXED = 2,
    /// For decode: the replicas that leave the busiest rank the fewest active experts in this step.
    EPF_RULE_SHARED = 3,
    /// For prefill and training: splits each expert's rows so that ranks are level in this step.
    EPF_RULE_SPLIT = 4
} epf_replica_rule;

/// Which of an expert's replicas round robin uses; other rules refuse a preference. Nearer ones
/// save link bytes, but then the replicas no longer share the load evenly, as the planner assumes.
typedef enum epf_preference {
    EPF_PREFER_NONE = 0, ///< All of them.
    EPF_PREFER_NODE = 1, ///< Those on this node, or else all.
    EPF_PREFER_RANK = 2  ///< Those on this rank, or else as EPF_PREFER_NODE.
} epf_preference;

typedef struct epf_balancer_config {
    size_t size;
    epf_backend backend;
    int32_t device;  ///< The CUDA device.
    int32_t layers;  ///< At most 4,096. Default 1.
    int32_t experts; ///< E, from 1 to EPF_MAX_EXPERTS.
    /// Id E + i becomes P + i, as a group numbers identity experts, and adds no load.
    int32_t identity_experts;
    int32_t slots; ///< P, over all ranks: from E (the default) to EPF_MAX_EXPERTS.
    int32_t rank;
    /// Ranks own contiguous runs of slots, the first `slots % ranks` one more. Default 1.
    int32_t ranks;
    int32_t nodes; ///< Equal contiguous runs of ranks. Default 1.
    /// Runs of this many ranks hold the same tokens, as under tensor parallelism, and choose alike,
    /// as if they were one rank. Other ranks start their cursors at different replicas. Default 1.
    int32_t ranks_alike;
    epf_preference preference;
    int32_t window; ///< Counted steps in the sliding window. Default 100.
    /// A counted step multiplies the decayed load by this, then adds to it. At most 1; default
    /// 0.95.
    double decay;
    /// [layers, P] on the host: the first plan. NULL: slot p holds expert p % E.
    const int32_t *slot_to_expert;
    /// The rows whose products take as long as reading their expert's weights, for the rules of
    /// decode. At most 2,048; default 144, which suits Hopper GPUs.
    int64_t weight_rows;
} epf_balancer_config;

/// Allocates all that the balancer ever uses, and on CUDA loads its kernels and gating's.
EPF_API epf_status epf_balancer_create(const epf_balancer_config *config, epf_balancer **balancer);

/// On CUDA it synchronises the device, and graphs that hold the balancer's calls must not be
/// replayed afterwards. No other call may be under way. NULL is ignored.
EPF_API void epf_balancer_destroy(epf_balancer *balancer);

// ---- On the step's path ----

/// Arrays are the caller's, and live where the balancer's back end does.
typedef struct epf_balancer_route_args {
    size_t size;
    int32_t layer;
    int32_t topk;   ///< K, from 1 to EPF_MAX_TOPK.
    int64_t tokens; ///< T. With 0, `ids` may be NULL.
    /// Optional, and read when the work runs: rows from this one on are padding, which adds no
    /// load and gets EPF_NO_EXPERT for its slots.
    const int32_t *real_tokens;

    /// [T, K]. An id that a token repeats counts each time, and gets the same slot.
    const void *ids;
    int64_t ids_stride;
    epf_dtype ids_dtype; ///< Of `slots` too: EPF_INT32 (default) or EPF_INT64.
    /// [T, K], written; it may be `ids` itself. EPF_NO_EXPERT stays, and an id out of range becomes
    /// INT32_MAX, for the exchange to drop and report. NULL, with round robin: it only counts.
    void *slots;
    int64_t slots_stride;

    /// Chooses as the call that wrote `pin` did, or without one as the layer's latest call that had
    /// none, given the same ids and plan. It counts nothing and moves no cursor, so activations
    /// can be recomputed. The other rules have no cursors, and need no `pin`: they choose alike
    /// whenever all ranks have the same ids again.
    bool repeat;
    /// [E], optional: the call notes here where each expert's round-robin cursor stood.
    int32_t *pin;

    /// The group that will take the slots; optional, unless the rule shares counts. No rule but
    /// round robin chooses a rank that it has masked, as long as the expert has a replica on
    /// another. That also holds for graphs captured before the mask.
    epf_group *group;
    epf_replica_rule rule;
    /// Of the dispatch that follows. In a group without `max_tokens`, it is always high throughput.
    epf_regime regime;
} epf_balancer_route_args;

/// Counts the ids into the step's load, and chooses their slots. A step may have any number of
/// calls for a layer.
EPF_API epf_status epf_balancer_route(epf_balancer *balancer, const epf_balancer_route_args *args,
                                      epf_stream stream);

/// epf_gate, then epf_balancer_route on its ids, with the same results; on CUDA, a decoding batch
/// takes one kernel with round robin. `gate` supplies `tokens`, `topk` and the ids, and its
/// `experts` include the identity experts. Those fields of `route` are ignored.
EPF_API epf_status epf_balancer_gate(epf_balancer *balancer, const epf_gate_args *gate,
                                     const epf_balancer_route_args *route, epf_stream stream);

/// Gives the fixed address of this rank's counts of the current step, [layers, E], in the back
/// end's memory. A layer's row can ride on prepare as the `statistics` of its epf_routing.
EPF_API epf_status epf_balancer_get_counts(const epf_balancer *balancer, const int32_t **counts);

/// Ends the step for all layers: moves its counts into the window and the decayed load, and makes
/// the switch of plans that is due. Steps are numbered from 0.
///
/// `gathered` is NULL, or [layers, ranks, E] in the back end's memory: all ranks' counts, as the
/// receipts of each layer's last prepare gave them. Their sum then takes the place of this rank's.
EPF_API epf_status epf_balancer_end_step(epf_balancer *balancer, const int32_t *gathered,
                                         epf_stream stream);

/// Steps that end while counting is off, such as warm-up steps, leave the window and the decayed
/// load as they are. It starts on, and also acts on graphs captured earlier.
EPF_API epf_status epf_balancer_set_counting(epf_balancer *balancer, bool counting,
                                             epf_stream stream);

/// Switches the staged layers to their new plans here in the stream, with no step to agree on.
/// Refused while a switch is pending, and under graph capture; it waits for two small copies.
EPF_API epf_status epf_balancer_switch_now(epf_balancer *balancer, epf_stream stream);

// ---- From any thread. These see the work that has run, and their arrays are on the host. ----

typedef struct epf_balancer_loads {
    size_t size;
    double *window;  ///< [layers, E] or NULL: the sum over the window's steps.
    double *decayed; ///< [layers, E] or NULL.
    /// Optional: sums over its ranks, which all get the same bits. That is collective, and is for
    /// steps that end without `gathered`.
    const epf_bootstrap *bootstrap;
} epf_balancer_loads;

/// Reads the loads of the steps that have ended. If one ends meanwhile, some experts' loads may
/// include it and others not.
EPF_API epf_status epf_balancer_get_loads(epf_balancer *balancer, const epf_balancer_loads *loads);

/// Tells how many rows each expert gets in a usual step of decode, from all ranks together. `rows`
/// is [layers, E], and the same on all ranks. EPF_RULE_FIXED then favours that size of step, and
/// splits the experts that are hot in it, under the plans that are staged from now on. Zeros, as at
/// first, favour no size.
EPF_API epf_status epf_balancer_expect(epf_balancer *balancer, int32_t first_layer, int32_t layers,
                                       const double *rows);

/// Holds new plans ready for `layers` layers from `first_layer` on, in place of any staged for them
/// before. `slot_to_expert` is [layers, P], with EPF_NO_EXPERT for a slot that takes no tokens;
/// every expert needs a slot. Refused while a switch is pending.
EPF_API epf_status epf_balancer_stage(epf_balancer *balancer, int32_t first_layer, int32_t layers,
                                      const int32_t *slot_to_expert);

/// Makes `step` the first to use the staged plans, inside replayed graphs too. If it has already
/// begun, the next one is: `switched_step` tells. Refused while a switch is pending.
EPF_API epf_status epf_balancer_switch_at(epf_balancer *balancer, int64_t step);

typedef struct epf_balancer_state {
    size_t size;
    int64_t step;          ///< The current one, which is the number that have ended.
    int64_t counted_steps; ///< Those that ended with counting on.
    bool switch_pending;   ///< A switch has been asked for, and has not yet run.
    int64_t switched_step; ///< The step in which the latest switch took effect; 0 before any.
} epf_balancer_state;

EPF_API epf_status epf_balancer_get_state(epf_balancer *balancer, epf_balancer_state *state);

#ifdef __cplusplus
}
#endif
#endif
