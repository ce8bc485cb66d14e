// A segment for each rank, mapped for every rank of its node.
#ifndef EPF_COMM_PEER_MEMORY_H
#define EPF_COMM_PEER_MEMORY_H

#include "comm/bootstrap.h"
#include "comm/segment.h"

typedef struct epf_peer_memory {
    int ranks;
    epf_segment *segments[]; // NULL for the ranks of other nodes
} epf_peer_memory;

// Collective, in failure too. `*memory` is to be destroyed either way.
// Memory is shared within each of the `nodes` [ranks]. NULL stands for one node. GPU memory
// is tried before it is trusted, and begins with any contents.
epf_status epf_peer_memory_create(epf_bootstrap_session *session, const epf_memory_kind *kind,
                                  const int32_t *nodes, size_t bytes, int64_t timeout_ns,
                                  epf_peer_memory **memory);

// Collective, after that has failed. If any rank lacked access to a peer's memory, all call
// `replace` to connect in another way. Otherwise the failure stands.
epf_status epf_peer_memory_replace(epf_bootstrap_session *session, epf_status failure,
                                   epf_status (*replace)(void *context), void *context);

// Local. NULL is ignored.
void epf_peer_memory_destroy(epf_peer_memory *memory);

#endif
