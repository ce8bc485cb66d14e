/// The copier: levels the ranks' rows in one layer and step of prefill or training, by copying the
/// experts of busy ranks into spare slots of idle ones.
///
/// Each rank's slots in the group are its own, and then S spare ones, which all layers share. So
/// for P slots on R ranks, the group's `experts` is P + R * S. The P slots may be a model's
/// experts, or those that a balancer has chosen. A layer's forward pass is:
///
///     epf_copier_route, epf_copier_send, dispatch, the rank's own experts,
///     epf_copier_wait, the spare slots' experts, combine
///
/// Its backward pass sends and waits again, with the same `copies`, and ends with
/// epf_copier_return_gradients.
///
/// The calls that take a stream count as calls of the group, with its deadline, abort and errors.
/// On CUDA they allocate nothing, do not wait on the host, and can be captured in a graph. A rank
/// whose arguments are refused still uses up the call's steps, and its peers get EPF_ERROR_PEER.
#ifndef EPFLOW_COPIER_H
#define EPFLOW_COPIER_H

#include <epflow/rebalancer.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct epf_copier epf_copier;

/// Every rank passes the same values, except for `row_seconds`.
typedef struct epf_copier_config {
    size_t size;
    size_t expert_bytes; ///< The most that one expert's tensors take together, in any call.
    int32_t spare_slots; ///< S, on each rank. Default 2.
    /// How many rows pass through an expert in the time that copying it takes. A copy is made only
    /// if it saves more. 0: creation measures the link, and divides by `row_seconds`.
    int32_t copy_cost;
    double row_seconds; ///< Without `copy_cost`: the time of one row in an expert that has many.
} epf_copier_config;

/// Gives what the copier takes of the group's arena. Local.
EPF_API epf_status epf_copier_bytes(const epf_copier_config *config, size_t *arena_bytes);

/// Collective, as epf_group_create is, and on CUDA it synchronises the device. The group must be on
/// peer memory, with no masked rank, a `window_bytes`, and a `max_statistics` of at least its
/// `experts`. It may have up to 256 ranks and 1,024 `experts`.
EPF_API epf_status epf_copier_create(epf_group *group, const epf_copier_config *config,
                                     const epf_bootstrap *bootstrap, epf_copier **copier);

/// Comes before the group's destruction, and not between a send and its wait. Local. On CUDA it
/// synchronises the device, and graphs that hold its calls must not be replayed. NULL is ignored.
EPF_API void epf_copier_destroy(epf_copier *copier);

/// The same on all ranks, and for the copier's life.
typedef struct epf_copier_info {
    size_t size;
    int32_t spare_slots;
    int32_t copy_cost;
    double link_bytes_per_second; ///< The slowest rank's, if creation measured it; otherwise 0.
} epf_copier_info;

EPF_API epf_status epf_copier_get_info(const epf_copier *copier, epf_copier_info *info);

/// Arrays are the caller's, and live where the group's back end does.
typedef struct epf_copier_route_args {
    size_t size;
    uint64_t tag;   ///< As a handle's.
    int64_t tokens; ///< T: any number from 0, different on each rank.
    int32_t topk;   ///< K.
    /// The next five are as in epf_balancer_route_args. Ids are below P, or stand for identity
    /// experts from P on, and `slots` gets the ids to dispatch.
    epf_dtype ids_dtype;
    const void *ids;
    int64_t ids_stride;
    void *slots;
    int64_t slots_stride;
    /// [R, S], written: the id, below P, that is to be copied into each spare slot, or -1.
    int32_t *copies;
} epf_copier_route_args;

/// Shares the ranks' counts, chooses the copies, and divides each copied expert's tokens among it
/// and its copies. Every rank and back end makes the same choice from the same ids. A masked rank
/// gives and gets no copy. Collective.
EPF_API epf_status epf_copier_route(epf_copier *copier, const epf_copier_route_args *args,
                                    epf_stream stream);

typedef struct epf_copier_transfer_args {
    size_t size;
    uint64_t tag; ///< As a handle's.
    /// [R, S], as epf_copier_route wrote it. If the ranks' differ, or one names a masked rank, the
    /// group gets EPF_ERROR_MISMATCH.
    const int32_t *copies;
    /// A host array of `count`, from 1 to 16. `slots` holds this rank's own slots, without the
    /// spare ones. `layer` and `host` are not looked at.
    const epf_expert_tensor *tensors;
    int64_t count;
    /// A host array of `count`: for each tensor, the address of its S spare slots, with no gaps.
    void **spares;
} epf_copier_transfer_args;

/// Starts the copies, and writes `spares`, which depend only on the tensors' `bytes`. The earlier
/// contents of the spare slots are lost. On CUDA the copies run on 16 SMs, beside the work that
/// follows on `stream`, and the tensors must stay as they are until the wait. Collective.
EPF_API epf_status epf_copier_send(epf_copier *copier, const epf_copier_transfer_args *args,
                                   epf_stream stream);

/// Work that follows finds the spare slots filled, and this rank's tensors free again. A graph that
/// holds a send must hold its wait. Local.
EPF_API epf_status epf_copier_wait(epf_copier *copier, epf_stream stream);

/// Adds each spare slot's gradient, from `spares`, to that of the slot that it was copied from, in
/// `tensors`. Sums are fp32, in the order of ranks, and rounded once to the tensor's float dtype.
/// The gradients pass through the spare slots, whose contents are lost; `spares` may be the very
/// addresses that a send of the same `bytes` gave. Collective.
EPF_API epf_status epf_copier_return_gradients(epf_copier *copier,
                                               const epf_copier_transfer_args *args,
                                               epf_stream stream);

#ifdef __cplusplus
}
#endif
#endif
