/// The rebalancer: a balancer whose plan follows the load while steps run.
///
/// Each rank has a few more slots than it serves from. A *round* copies arriving experts into those
/// staging slots, all ranks switch plans at the end of the same step, and the slots that were given
/// up become the next round's staging slots. So no step reads a slot that is being written, and
/// every expert has a replica at all times.
///
/// After epf_rebalancer_start a thread does all that, and no step waits for it. Weights that change
/// from step to step, as in training, move in epf_rebalancer_commit instead.
///
/// One thread at a time makes the calls that take a stream, and start and destroy. The others are
/// safe from any thread, wait for no step, and leave graph captures intact. A call is local unless
/// it says that it is collective, or that all ranks make it.
#ifndef EPFLOW_REBALANCER_H
#define EPFLOW_REBALANCER_H

#include <epflow/balancer.h>
#include <epflow/group.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct epf_rebalancer epf_rebalancer;

/// Where an arriving expert's weights come from.
typedef enum epf_weight_source {
    /// A rank that holds the expert, or the host copy if no live one does. Over a network, that is
    /// so only in a commit: the thread then takes all weights from the host copy.
    EPF_WEIGHTS_FROM_PEERS = 0,
    EPF_WEIGHTS_FROM_HOST = 1,  ///< Each rank's host copy of all experts.
    EPF_WEIGHTS_FROM_CALLER = 2 ///< The caller copies them: see epf_rebalancer_get_moves.
} epf_weight_source;

/// Every rank passes the same values, except for the balancer's `rank` and `device`, the
/// time-out, the communicator and `interrupted`.
typedef struct epf_rebalancer_config {
    size_t size;
    /// Of the balancer that the rebalancer makes. Its `slots` and `slot_to_expert` leave out the
    /// staging slots; its `rank` and `ranks` are the bootstrap's. With several `groups` and
    /// nodes, its default plan keeps the groups on nodes.
    const epf_balancer_config *balancer;
    int32_t staging_slots; ///< More slots on each rank, in each layer. Default 1.
    /// Optional, in place of the balancer's `slot_to_expert`: what epf_rebalancer_get_plan gave for
    /// the same sizes, so that slots which were filled or saved under that plan stay valid.
    const int32_t *resumed_plan;
    int32_t groups; ///< Of experts, to be kept on the balancer's `nodes`, as in epf_plan.
    epf_weight_source source;
    /// Counted steps from the end of one sweep over the layers to the next. Default: the window.
    int32_t interval;
    int32_t layers_at_once; ///< Layers that are planned and switched together. Default 4.
    /// The most slots of a layer that one sweep rewrites. Default: a tenth of them, but at least
    /// one for each rank.
    int32_t max_moved;
    /// A layer keeps its plan unless the new one takes this share off the heaviest rank's load.
    /// Below 1; default 0.02.
    double min_gain;
    bool decayed; ///< Plans from the decayed load, not from the window.
    /// Plans only to make up for dead ranks; other changes come from epf_rebalancer_install.
    bool installs_only;
    /// How many more steps may use a step's handles and the slots that they name, after it ends.
    int32_t handle_steps;
    /// The memory through which a rank's weights leave for peers. Default 16 MiB.
    size_t channel_bytes;
    double timeout_seconds; ///< Of each wait for a peer's weights. 0: 100.
    /// Of the channel, as for a group but without NVSHMEM or NCCL's GIN. A network carries all
    /// ranks' weights.
    epf_transport transport;
    void *communicator;
    /// Optional: asked several times a second while a commit or a sum waits for a peer's weights on
    /// the host, from the calling thread. True acts as epf_rebalancer_abort.
    bool (*interrupted)(void *context);
    void *interrupted_context;
    /// Plans for decode steps with this many choices of all ranks, as in epf_plan. 0: for rows.
    int64_t decode_rows;
} epf_rebalancer_config;

/// Allocates all that the rebalancer uses on the device. Collective, as epf_group_create is.
EPF_API epf_status epf_rebalancer_create(const epf_rebalancer_config *config,
                                         const epf_bootstrap *bootstrap,
                                         epf_rebalancer **rebalancer);

/// Ends the thread at once, whatever it is doing, and frees the balancer too. Local. On CUDA it
/// synchronises the device, and graphs that hold its calls must not be replayed. NULL is ignored,
/// and so is a rebalancer that a forked child has inherited.
EPF_API void epf_rebalancer_destroy(epf_rebalancer *rebalancer);

/// None of it changes during the rebalancer's life.
typedef struct epf_rebalancer_info {
    size_t size;
    /// For counting, routing and reading loads. Its plans and the end of its steps are the
    /// rebalancer's to deal with.
    epf_balancer *balancer;
    /// Over all ranks, with the staging slots: the `experts` of the group.
    int32_t slots;
    int32_t first_slot;
    int32_t local_slots;
    /// The length of `report`. The group's `max_statistics` must be at least this.
    int32_t report_count;
    /// How the ranks' threads share their loads and readiness. One routing of each step passes
    /// this, [report_count] in the back end's memory, as its `statistics`.
    const int32_t *report;
} epf_rebalancer_info;

EPF_API epf_status epf_rebalancer_get_info(const epf_rebalancer *rebalancer,
                                           epf_rebalancer_info *info);

/// Writes the plan in force after the work that has run to a host array [layers, info.slots].
/// Staging slots hold EPF_NO_EXPERT. The caller fills the other slots before the first step.
EPF_API epf_status epf_rebalancer_get_plan(epf_rebalancer *rebalancer, int32_t *slot_to_expert);

/// One of the arrays that a layer's experts consist of: a weight, its scales, an optimizer's state.
/// A list of them is the same on all ranks, but for addresses and strides.
typedef struct epf_expert_tensor {
    size_t size;
    int32_t layer;
    epf_dtype dtype; ///< Only epf_rebalancer_sum_replicas looks at it.
    size_t bytes;    ///< Of one expert, which are contiguous.
    void *slots;     ///< This rank's `local_slots` experts, in the back end's memory.
    size_t slots_stride_bytes;
    const void *host; ///< Optional: all E experts, on the host.
    size_t host_stride_bytes;
} epf_expert_tensor;

// ---- In the background ----

/// Starts the thread. It copies the list, but the arrays must stay, unchanged by the caller, until
/// a stop. Each layer needs a tensor, unless the caller copies. Nothing moves until all ranks have
/// started.
EPF_API epf_status epf_rebalancer_start(epf_rebalancer *rebalancer,
                                        const epf_expert_tensor *tensors, int32_t count);

/// In place of epf_balancer_end_step, after the step's experts. On CUDA it allocates nothing, does
/// not wait, and can be captured in a graph.
///
/// `reports`, [ranks, report_count], is the `statistics` of the receipt of this step's routing with
/// the report, or on all ranks NULL if none carried it.
EPF_API epf_status epf_rebalancer_end_step(epf_rebalancer *rebalancer, const int32_t *reports,
                                           epf_stream stream);

/// Waits for `stream`, ends the thread, and drops a round that is under way. All ranks call it
/// between the same two steps, and may then change the weights, commit, or start again. After a
/// step that failed, call epf_rebalancer_reset instead.
EPF_API epf_status epf_rebalancer_stop(epf_rebalancer *rebalancer, epf_stream stream);

/// It has no `size` and never grows, because callers index arrays of it.
typedef struct epf_move {
    int32_t layer;
    int32_t expert;
    /// Slots count from 0 on each rank. Both are -1 for an expert without a live replica.
    int32_t from_rank, from_slot;
    int32_t to_rank, to_slot;
} epf_move;

/// With EPF_WEIGHTS_FROM_CALLER, gives all ranks' moves of the round that waits for this rank, or
/// a count of 0. The host array is the rebalancer's, and stays valid until
/// epf_rebalancer_finish_moves or a stop.
EPF_API epf_status epf_rebalancer_get_moves(epf_rebalancer *rebalancer, const epf_move **moves,
                                            int32_t *count);

/// Tells that this rank's part of those moves has completed, on the device too. Every rank calls
/// it once a round. If one says that it has not `succeeded`, all drop the round.
EPF_API epf_status epf_rebalancer_finish_moves(epf_rebalancer *rebalancer, bool succeeded);

// ---- Between steps, while no thread runs ----

/// Does what the thread would have begun by now: a sweep once `interval` has passed, and an install
/// that was asked for. Collective. It waits for `stream` and returns when all is done, so no handle
/// may be in use. Each layer needs a tensor.
EPF_API epf_status epf_rebalancer_commit(epf_rebalancer *rebalancer,
                                         const epf_expert_tensor *tensors, int32_t count,
                                         const epf_bootstrap *bootstrap, epf_stream stream);

/// Gives each replica the sum over its expert's replicas, as their gradients need. They are added
/// in the order of slots, each sum rounded to the tensor's float dtype, so all get the same bits.
/// Collective, and waits as a commit does. It needs EPF_WEIGHTS_FROM_PEERS.
EPF_API epf_status epf_rebalancer_sum_replicas(epf_rebalancer *rebalancer,
                                               const epf_expert_tensor *tensors, int32_t count,
                                               const epf_bootstrap *bootstrap, epf_stream stream);

/// After a failed step or commit, which may have left some ranks a switch behind the others: stops
/// the thread, clears an abort, and gives all ranks the latest plan. Collective, and waits for
/// `stream`. It comes before the weights are changed, since a rank that was behind serves from its
/// staging slots afterwards. Ranks for which the all-gather gives zeros are left out, as the
/// `statistics` of masked ranks are.
EPF_API epf_status epf_rebalancer_reset(epf_rebalancer *rebalancer, const epf_bootstrap *bootstrap,
                                        epf_stream stream);

// ---- From any thread ----

/// Changes `timeout_seconds`, also for a wait under way.
EPF_API epf_status epf_rebalancer_set_timeout(epf_rebalancer *rebalancer, double seconds);

/// Ends the waits of commits and sums for peers' weights, now and until epf_rebalancer_reset. It
/// cannot end the bootstrap's all-gather. NULL is ignored.
EPF_API void epf_rebalancer_abort(epf_rebalancer *rebalancer);

/// Asks for a plan of the caller's: a host array [layers, slots] as epf_plan gives it, without
/// staging slots. Once all ranks have asked for the same, each rank gets those experts, in whatever
/// slots are free. Refused while an earlier install is pending.
EPF_API epf_status epf_rebalancer_install(epf_rebalancer *rebalancer,
                                          const int32_t *slot_to_expert);

/// Gives up on the ranks set in the host array `dead_ranks`, for good. Once all the others have
/// said so, their threads plan without those ranks, and restore the experts that only they held.
EPF_API epf_status epf_rebalancer_drop_ranks(epf_rebalancer *rebalancer, const bool *dead_ranks);

typedef struct epf_rebalancer_state {
    size_t size;
    bool running;           ///< The thread is started, and has not given up.
    bool migrating;         ///< A round is under way.
    bool install_pending;   ///< An install has been asked for, and has not ended.
    int64_t steps;          ///< Those that have ended.
    int64_t reported_steps; ///< Those that carried the report. The thread advances only in them.
    int64_t sweeps;         ///< Those that were finished.
    int64_t rounds;         ///< Those that ended in a switch.
    int64_t moved_slots;    ///< Over all ranks and layers.
    int64_t kept_layers;    ///< How often a new plan gained too little to be taken.
    /// The mean over layers of the heaviest rank's load over the mean, as the latest sweep that
    /// planned found it, and as it planned it. 0 before any.
    double balance_found, balance_planned;
} epf_rebalancer_state;

EPF_API epf_status epf_rebalancer_get_state(epf_rebalancer *rebalancer,
                                            epf_rebalancer_state *state);

/// Gives the first error that the thread has met since the last check, or EPF_OK. The plan in force
/// stays sound, and the thread tries again after `interval`. Only if the ranks turn out to have
/// different plans in force does it give up, with EPF_ERROR_MISMATCH.
EPF_API epf_status epf_rebalancer_check(epf_rebalancer *rebalancer);

#ifdef __cplusplus
}
#endif
#endif
