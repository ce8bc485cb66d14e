// What the files of this folder give each other.
#ifndef EPF_GROUP_PARTS_H
#define EPF_GROUP_PARTS_H

#include "comm/peer_memory.h"
#include "group/group.h"

// Steps look back over the ring and the step counter's history, which must not reach below zero,
// nor to any step from before a reset.
#define EPF_STEP_MARGIN 8
#define EPF_ARENA_ALIGNMENT 256

// ---- config.c ----

// Fills in all of `comm` but its addresses and nodes.
epf_status epf_read_config(const epf_group_config *theirs, int32_t rank, int32_t ranks,
                           epf_group_config *config, epf_comm *comm);
// Gives the offset of a block's next array, and adds that array to `*used`.
int64_t epf_take(int64_t *used, int64_t count, int64_t element_bytes);
void epf_widen_window(epf_comm *comm, int64_t least_bytes);
epf_status epf_require_same_config(const epf_group_config *first, const epf_group_config *other,
                                   int other_rank);

// ---- arena.c ----

epf_status epf_arena_create(char *base, int64_t bytes, epf_arena **arena);
void epf_arena_destroy(epf_arena *arena);
// Copies the blocks that are in use to the same offsets from `to`.
epf_status epf_arena_copy(epf_arena *arena, const epf_device *device, char *to);

// ---- create.c ----

// What the ranks agree on when they connect.
typedef struct epf_topology {
    epf_transport transport;
    uint64_t first_step; // given as the least at which this rank could begin
    int32_t nodes[EPF_MAX_RANKS];
} epf_topology;

// All of creation that is collective, but for a last epf_agree once the segment is ready. `status`
// is this rank's result so far. Unless that is a failure, epf_group_disconnect must follow.
epf_status epf_group_connect(epf_bootstrap_session *session, epf_status status, epf_group *group,
                             epf_topology *topology);
void epf_group_disconnect(epf_group *group);

// ---- faults.c ----

bool epf_has_timed_out(const epf_group *group);
// Whether the group is aborted. Asks the config's `interrupted` first, if `*asked_ns` is long ago.
bool epf_group_poll_abort(epf_group *group, int64_t now_ns, int64_t *asked_ns);

// ---- reset.c ----

epf_status epf_require_own_bootstrap(const epf_group *group, const epf_bootstrap *bootstrap);
// Cuts this rank's work short, and gives the least step at which it could go on.
epf_status epf_group_quiesce(epf_group *group, uint64_t *next_step);
// Gives this rank's flags the state in which `first_step` comes next. No rank's work may be
// running.
epf_status epf_group_start_at(epf_group *group, uint64_t first_step);

// ---- What a group needs of the layer and the exchange, which define these ----

// Loads the kernels of all of a layer's parts on the current device, as epf_gpu_preload explains.
epf_status epf_layer_gpu_preload(void);

// Sets `backend`, `uses_pdl` and `calls`, which is to be freed.
epf_status epf_exchange_init(epf_group *group);
// Forgets the open calls.
void epf_exchange_reset(epf_group *group);

// Collective. Widens the group's window if its rounds need that, replaces its back end, and sets
// its `network` and the fields after it, and with a link also its `memory`. The network is to be
// destroyed even after a failure.
epf_status epf_network_create(epf_bootstrap_session *session, epf_group *group,
                              epf_transport transport, const int32_t *nodes);
// The network's part of epf_group_start_at.
epf_status epf_network_start(epf_group *group);
// Collective, with no rank's work running.
epf_status epf_network_reset(epf_bootstrap_session *session, epf_network *network);
// Local. NULL is ignored.
void epf_network_destroy(epf_network *network);

// For a group that EPF_HAS_LINK. The last three are collective, with no rank's work running.

bool epf_link_can_shrink(const epf_group *group);
// Keeps this rank's segment for ever, since a transport that has been closed may yet touch it.
void epf_link_keep_segment(const epf_group *group);
// False once a mask has left the rank out, even if that mask then failed.
bool epf_link_has_member(const epf_group *group, int rank);
// Returns once no rank's puts or signals are under way.
epf_status epf_link_reset(epf_bootstrap_session *session, epf_group *group);
// Opens the transport anew among the session's ranks, which are those not `absent`. Gives their
// nodes, and the size of the fresh segments that must follow.
epf_status epf_link_shrink(epf_bootstrap_session *session, epf_group *group, const bool *absent,
                           const int32_t **nodes, int64_t *segment_bytes);
// Lets the peers put into this rank's `segment`.
epf_status epf_link_attach(epf_bootstrap_session *session, epf_group *group, char *segment);

#endif
