// What a network's creation and reset, and the layer, need of a link. All of it is for GPUs.
#ifndef EPF_EXCHANGE_GPU_INITIATED_BACKEND_H
#define EPF_EXCHANGE_GPU_INITIATED_BACKEND_H

#include "exchange/host_staged/network.h"

// ---- backend.c ----

void epf_link_set_steps(epf_exchange_backend *backend);
// Must precede the kernel of a receive half. It does nothing without a link that `needs_acquire`.
epf_status epf_link_acquire(const epf_step *step, epf_stream stream);

// ---- memory.c ----

// The bytes of a segment with the link's part.
int64_t epf_link_segment_bytes(const epf_group *group);
// Collective, once the transport is open. Makes the group's memory, and attaches it.
epf_status epf_link_connect(epf_bootstrap_session *session, epf_group *group);
// The link's part of epf_group_start_at.
epf_status epf_link_start(epf_group *group);

#endif
