// Which transports there are, and loading one when it is asked for.
#ifndef EPF_COMM_LOADER_H
#define EPF_COMM_LOADER_H

#include "comm/transport.h"
#include "core/status.h"

#include <epflow/group.h>

// Fails for a value that is no transport, or one that is not for `backend`. Loads nothing.
epf_status epf_require_transport(epf_transport transport, epf_backend backend);

// For a network transport. What is loaded stays so.
epf_status epf_find_transport(epf_transport transport, const epf_transport_ops **ops);

// For tests, before any group is created: `ops` stands in for every network transport.
void epf_substitute_transport(const epf_transport_ops *ops);

#endif
