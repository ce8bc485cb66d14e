/// Going on without a rank that has died or stopped, taking in its replacement, and finding a rank
/// that is merely slow. Masks need a group on peer memory or NCCL's GIN, and rejoining one on peer
/// memory. `dead_ranks`, `masked` and `seconds` are host arrays of one entry a rank.
#ifndef EPFLOW_RECOVERY_H
#define EPFLOW_RECOVERY_H

#include <epflow/group.h>

#ifdef __cplusplus
extern "C" {
#endif

/// Agrees with the other survivors on who is dead, and resets the group without those ranks.
/// Collective among the survivors, and needs no bootstrap. On CUDA it synchronises the device.
///
/// A rank survives if it makes this call before another gives up on it. This one gives up at once
/// on those set in `dead_ranks` (NULL: those that showed no sign of life at its time-out), and on
/// any other after the group's deadline plus two seconds. A rank that was given up on gets
/// EPF_ERROR_ABORTED, from this and every later call, until it rejoins or destroys its group.
///
/// From then on a masked rank sends no tokens and zero statistics, and its experts give zero rows;
/// a receipt's `lost_choices` tells which tokens that concerns. Captured graphs and the arena's
/// addresses and contents stay valid, but nothing may use the arena during the call. Routings held
/// by handles are lost. After any other failure, as when one more rank dies meanwhile, call again.
EPF_API epf_status epf_group_mask(epf_group *group, const bool *dead_ranks);

/// epf_group_mask for a group on NCCL's GIN, whose hosts share no memory in which to agree on who
/// is dead. Collective over a new bootstrap of the survivors, in the order of their ranks; all
/// other ranks are masked, and if they wake their calls fail. It keeps and loses what
/// epf_group_mask does, but high-throughput graphs must be captured again, since the relays change.
EPF_API epf_status epf_group_mask_others(epf_group *group, const epf_bootstrap *survivors);

/// Sets `masked[r]` for each masked rank r, and clears the others. The same on all survivors.
/// Local.
EPF_API epf_status epf_group_get_masked_ranks(const epf_group *group, bool *masked);

/// Makes the group whole again. Collective over a new bootstrap of all ranks: those that have the
/// group call this, and each replacement calls epf_group_create. It keeps and loses what
/// epf_group_mask does. If it fails, the group is left aborted until either call succeeds.
EPF_API epf_status epf_group_rejoin(epf_group *group, const epf_bootstrap *bootstrap);

/// Gives the time that this rank has waited for each rank since the group's creation, or its latest
/// reset, mask or rejoin. Waits under way count; on CUDA, those under 10 microseconds do not.
/// Local, and waits for none of the group's work. Safe from any thread, but during those three
/// calls.
EPF_API epf_status epf_group_get_waiting_times(const epf_group *group, double *seconds);

#ifdef __cplusplus
}
#endif
#endif
