#include "comm/bootstrap.h"

#include "comm/rendezvous.h"
#include "comm/socket.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LONGEST_NAME 64

epf_status epf_require_rank(int32_t rank, int32_t ranks) {
    EPF_TRY(epf_require_range("ranks", ranks, 1, EPF_MAX_RANKS));
    return epf_require_range("rank", rank, 0, ranks - 1);
}

// ---- The built-in bootstrap ----

static int gather_locally(void *context, const void *mine, void *all, size_t bytes) {
    return (int)epf_rendezvous_gather(context, mine, all, bytes);
}

epf_status epf_bootstrap_open_local(const char *name, int32_t rank, int32_t ranks,
                                    double timeout_seconds, epf_bootstrap *bootstrap) {
    epf_bootstrap ours = {.size = sizeof ours};
    int64_t timeout_ns = 0;
    EPF_TRY(epf_write_struct(bootstrap, &ours, sizeof ours, "bootstrap"));
    // Not our sizeof, which would refuse older callers once a field is added.
    EPF_REQUIRE(bootstrap->size >= offsetof(epf_bootstrap, context) + sizeof ours.context,
                "bootstrap.size is %zu; set it to %zu", bootstrap->size, sizeof ours);
    EPF_REQUIRE(name, "name is NULL");
    EPF_REQUIRE(strlen(name) <= LONGEST_NAME, "name has %zu bytes; it may have at most %d",
                strlen(name), LONGEST_NAME);
    EPF_TRY(epf_require_rank(rank, ranks));
    EPF_TRY(epf_read_timeout("timeout_seconds", timeout_seconds, &timeout_ns));

    char socket_name[EPF_SOCKET_NAME_BYTES];
    snprintf(socket_name, sizeof socket_name, "bootstrap/%s", name);
    epf_rendezvous *rendezvous = NULL;
    epf_status status = epf_rendezvous_create(socket_name, rank, ranks, timeout_ns, &rendezvous);
    if (status == EPF_OK)
        status = epf_rendezvous_join(rendezvous, true);
    if (status != EPF_OK) {
        epf_rendezvous_close(rendezvous);
        return EPF_FAIL(status, "bootstrap '%s': %s", name, epf_last_error());
    }
    ours = (epf_bootstrap){sizeof ours, rank, ranks, gather_locally, rendezvous};
    return epf_write_struct(bootstrap, &ours, sizeof ours, "bootstrap");
}

void epf_bootstrap_close_local(epf_bootstrap *bootstrap) {
    if (!bootstrap || bootstrap->allgather != gather_locally)
        return;
    epf_rendezvous_close(bootstrap->context);
    bootstrap->allgather = NULL;
    bootstrap->context = NULL;
}

// ---- Sessions ----

epf_status epf_session_open(epf_bootstrap_session *session, const epf_bootstrap *theirs,
                            const char *purpose) {
    *session = (epf_bootstrap_session){.purpose = purpose};
    epf_bootstrap *bootstrap = &session->bootstrap;
    EPF_TRY(epf_read_struct(bootstrap, sizeof *bootstrap, theirs, "bootstrap"));
    EPF_TRY(epf_require_rank(bootstrap->rank, bootstrap->ranks));
    EPF_REQUIRE(bootstrap->allgather || bootstrap->ranks == 1,
                "bootstrap.allgather is NULL, which only a single rank allows; there are %d",
                bootstrap->ranks);
    session->gathered = malloc((size_t)bootstrap->ranks * EPF_MESSAGE_BYTES);
    return session->gathered ? EPF_OK : epf_system_failure("allocating room for an all-gather");
}

void epf_session_close(epf_bootstrap_session *session) {
    free(session->gathered);
}

epf_status epf_allgather(epf_bootstrap_session *session, const void *mine, void *all,
                         size_t bytes) {
    const epf_bootstrap *bootstrap = &session->bootstrap;
    if (bootstrap->ranks == 1) {
        memcpy(all, mine, bytes);
        return EPF_OK;
    }
    if (session->broken != EPF_OK)
        return session->broken;
    int result = bootstrap->allgather(bootstrap->context, mine, all, bytes);
    if (result != 0 && bootstrap->allgather == gather_locally)
        session->broken =
            EPF_FAIL((epf_status)result, "could not %s: %s", session->purpose, epf_last_error());
    else if (result != 0)
        session->broken =
            EPF_FAIL(EPF_ERROR_SYSTEM, "could not %s: the bootstrap's allgather gave %d on rank %d",
                     session->purpose, result, bootstrap->rank);
    return session->broken;
}

typedef struct vote {
    int16_t rank, ranks;
    int32_t status;
} vote;

// The rank to blame, or -1. One that only suffered from another's failure comes last.
static int find_culprit(const vote *votes, int ranks) {
    int culprit = -1;
    for (int rank = ranks - 1; rank >= 0; rank--)
        if (votes[rank].status != EPF_OK && (culprit < 0 || votes[rank].status != EPF_ERROR_PEER))
            culprit = rank;
    return culprit;
}

epf_status epf_agree(epf_bootstrap_session *session, epf_status status) {
    int rank = session->bootstrap.rank, ranks = session->bootstrap.ranks;
    char reason[EPF_MESSAGE_BYTES] = "";
    if (status != EPF_OK)
        snprintf(reason, sizeof reason, "%s", epf_last_error());
    vote votes[EPF_MAX_RANKS];
    memset(votes, 0, (size_t)ranks * sizeof(vote));
    EPF_TRY(epf_allgather(session, &(vote){rank, ranks, status}, votes, sizeof(vote)));
    for (int at = 0; at < ranks; at++)
        if (votes[at].rank != at || votes[at].ranks != ranks)
            return EPF_FAIL(EPF_ERROR_MISMATCH,
                            "place %d of the bootstrap's allgather came from rank %d of %d; it "
                            "must come from rank %d of %d",
                            at, votes[at].rank, votes[at].ranks, at, ranks);
    int culprit = find_culprit(votes, ranks);
    if (culprit < 0)
        return EPF_OK;
    EPF_TRY(epf_allgather(session, reason, session->gathered, sizeof reason));
    if (status != EPF_OK && (status != EPF_ERROR_PEER || culprit == rank))
        return ranks == 1
                   ? EPF_FAIL(status, "%s", reason)
                   : EPF_FAIL(status, "rank %d failed to %s: %s", rank, session->purpose, reason);
    return EPF_FAIL(EPF_ERROR_PEER, "rank %d failed to %s: %.*s", culprit, session->purpose,
                    EPF_MESSAGE_BYTES, (char *)session->gathered + (size_t)culprit * sizeof reason);
}

epf_status epf_gather(epf_bootstrap_session *session, epf_status status, const void *mine,
                      size_t bytes) {
    EPF_TRY(epf_agree(session, status));
    return epf_allgather(session, mine, session->gathered, bytes);
}
