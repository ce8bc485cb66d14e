// Which transports there are, loading one when it is asked for, and what its context does for it.
#ifndef EPF_COMM_LOADER_H
#define EPF_COMM_LOADER_H

#include "comm/bootstrap.h"
#include "comm/transport.h"

#include <epflow/group.h>

// Fails for a value that is no transport, or one that is not for `backend`. Loads nothing.
epf_status epf_require_transport(epf_transport transport, epf_backend backend);

// For a network transport. What is loaded stays so.
epf_status epf_find_transport(epf_transport transport, const epf_transport_ops **ops);

// A context's `gather`, and its `pause` once that has found no abort.
epf_status epf_transport_gather(const epf_transport_ctx *ctx, epf_status status, const void *mine,
                                size_t bytes, const void **all);
epf_async_cause epf_transport_pause(const epf_transport_ctx *ctx, int64_t waited_ns);

// For tests, before any group is created: `ops` stands in for every network transport of its
// kind, with a link or without. NULL removes both.
void epf_substitute_transport(const epf_transport_ops *ops);

#endif
