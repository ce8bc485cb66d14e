// Collective steps over a caller's bootstrap.
#ifndef EPF_COMM_BOOTSTRAP_H
#define EPF_COMM_BOOTSTRAP_H

#include "core/status.h"

#include <epflow/bootstrap.h>

epf_status epf_require_rank(int32_t rank, int32_t ranks);

// A checked bootstrap, for the length of one public call.
typedef struct epf_bootstrap_session {
    epf_bootstrap bootstrap;
    const char *purpose;   // as in "rank 3 failed to ..."
    void *gathered;        // room for EPF_MESSAGE_BYTES from each rank
    epf_status broken;     // once an all-gather has failed, no other is tried
    bool transport_failed; // on all ranks, in its latest gather
} epf_bootstrap_session;

// Local. If it succeeds, epf_session_close must follow.
epf_status epf_session_open(epf_bootstrap_session *session, const epf_bootstrap *theirs,
                            const char *purpose);
void epf_session_close(epf_bootstrap_session *session);

// Gathers any number of bytes, which the ranks must have agreed on.
epf_status epf_allgather(epf_bootstrap_session *session, const void *mine, void *all, size_t bytes);

// Fails on all ranks unless every rank's `status` is EPF_OK. A rank that failed keeps its status
// and message; the others get EPF_ERROR_PEER, with that rank's number and message.
epf_status epf_agree(epf_bootstrap_session *session, epf_status status);

// Agrees on `status`, then gathers at most EPF_MESSAGE_BYTES from each rank into `gathered`, where
// they stay until the next gather or failure.
epf_status epf_gather(epf_bootstrap_session *session, epf_status status, const void *mine,
                      size_t bytes);

#endif
