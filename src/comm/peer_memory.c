// Ranks of one process find each other's segments in the registry. The lowest rank of each process
// imports the other processes' segments there, from descriptors that travel over a socket.
#include "comm/peer_memory.h"

#include "comm/rendezvous.h"
#include "comm/socket.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// All ranks have just synchronised, so a short step deadline would only make this part flaky.
#define LEAST_TIMEOUT_NS (10 * EPF_NS_PER_SECOND)

typedef struct peer_info {
    epf_segment_name segment;
    epf_host host;
} peer_info;

// The ranks of this one's node, in order.
typedef struct node {
    int size, local_rank;
    int ranks[EPF_MAX_RANKS];
} node;

// The start of a segment while access to it is tried. A rank's token is its segment's random key.
// Arrays are by local rank.
typedef struct tokens {
    uint64_t own;
    uint64_t read[EPF_MAX_RANKS];    // by the owner, from each peer's `own`
    uint64_t written[EPF_MAX_RANKS]; // by each peer
} tokens;

static void list_node(const epf_bootstrap *bootstrap, const int32_t *nodes, node *own_node) {
    memset(own_node, 0, sizeof *own_node);
    for (int rank = 0; rank < bootstrap->ranks; rank++) {
        if (rank == bootstrap->rank)
            own_node->local_rank = own_node->size;
        if (!nodes || nodes[rank] == nodes[bootstrap->rank])
            own_node->ranks[own_node->size++] = rank;
    }
}

static epf_status create_own(const epf_bootstrap_session *session, const epf_memory_kind *kind,
                             size_t bytes, epf_peer_memory **result, peer_info *mine) {
    int rank = session->bootstrap.rank, ranks = session->bootstrap.ranks;
    epf_peer_memory *memory = calloc(1, sizeof *memory + (size_t)ranks * sizeof(epf_segment *));
    *result = memory;
    if (!memory)
        return epf_system_failure("allocating the table of peers");
    memory->ranks = ranks;
    if (kind->copy_words && bytes < sizeof(tokens))
        bytes = sizeof(tokens);
    EPF_TRY(epf_segment_create(kind, bytes, &memory->segments[rank]));
    mine->segment = memory->segments[rank]->name;
    return epf_identify_host(&mine->host);
}

static epf_status require_one_host(const peer_info *infos, const node *own_node) {
    const epf_host *first = &infos[own_node->ranks[0]].host;
    for (int local = 1; local < own_node->size; local++) {
        int rank = own_node->ranks[local];
        const epf_host *host = &infos[rank].host;
        if (memcmp(host->boot, first->boot, sizeof host->boot) != 0)
            return EPF_FAIL(EPF_ERROR_UNAVAILABLE,
                            "rank %d is on host '%.63s' and rank %d on another, '%.63s'; ranks "
                            "that share memory must be on one host",
                            rank, host->name, own_node->ranks[0], first->name);
        if (host->network != first->network)
            return EPF_FAIL(EPF_ERROR_UNAVAILABLE,
                            "rank %d and rank %d are in different network namespaces; memory is "
                            "passed over a local socket, so their containers must share one",
                            rank, own_node->ranks[0]);
    }
    return EPF_OK;
}

// Gives the lowest rank of this process, and whether there are other processes.
static int find_neighbours(epf_peer_memory *memory, const peer_info *infos, const node *own_node,
                           bool *other_processes) {
    int lowest = 0;
    *other_processes = false;
    for (int local = own_node->size - 1; local >= 0; local--) {
        int rank = own_node->ranks[local];
        if (!memory->segments[rank])
            memory->segments[rank] = epf_segment_find(infos[rank].segment.key);
        if (memory->segments[rank] && !memory->segments[rank]->imported)
            lowest = rank;
        else
            *other_processes = true;
    }
    return lowest;
}

static epf_status name_owner(epf_status status, int rank) {
    if (status == EPF_OK)
        return EPF_OK;
    return EPF_FAIL(status, "rank %d's memory is out of reach: %s", rank, epf_last_error());
}

// One rank's part in bringing the processes together.
typedef struct fd_exchange {
    const peer_info *infos;
    epf_peer_memory *memory;
    const node *own_node;
    int rank;
    bool imports;
    bool needed;    // there are other processes on the node
    int descriptor; // of its own segment
    epf_rendezvous *rendezvous;
} fd_exchange;

// All that a rank could fail at without the others noticing, who would then wait for it in vain.
static epf_status prepare_fd_exchange(fd_exchange *work, int64_t timeout_ns) {
    const node *own_node = work->own_node;
    char name[EPF_SOCKET_NAME_BYTES];
    if (!work->needed)
        return EPF_OK;
    snprintf(name, sizeof name, "memory/%016" PRIx64, work->infos[own_node->ranks[0]].segment.key);
    epf_segment *own = work->memory->segments[work->rank];
    EPF_TRY(own->kind->share(own, &work->descriptor));
    return epf_rendezvous_create(name, own_node->local_rank, own_node->size, timeout_ns,
                                 &work->rendezvous);
}

static epf_status run_fd_exchange(const fd_exchange *work) {
    epf_segment **segments = work->memory->segments;
    int descriptors[EPF_MAX_RANKS];
    memset(descriptors, -1, sizeof descriptors);
    if (!work->needed)
        return EPF_OK;
    EPF_TRY(epf_rendezvous_join(work->rendezvous, false));
    epf_status status = epf_rendezvous_gather_descriptors(work->rendezvous, work->descriptor,
                                                          work->imports ? descriptors : NULL);
    for (int local = 0; work->imports && local < work->own_node->size; local++) {
        int rank = work->own_node->ranks[local];
        if (status == EPF_OK && !segments[rank]) {
            status = epf_segment_import(segments[work->rank]->kind, &work->infos[rank].segment,
                                        descriptors[local], &segments[rank]);
            status = name_owner(status, rank);
        }
        epf_close(&descriptors[local]);
    }
    return status;
}

static epf_status join_processes(epf_bootstrap_session *session, epf_peer_memory *memory,
                                 const node *own_node, int64_t timeout_ns) {
    fd_exchange work = {session->gathered, memory, own_node, session->bootstrap.rank,
                        .descriptor = -1};
    work.imports = find_neighbours(memory, work.infos, own_node, &work.needed) == work.rank;
    // A node of one process has no descriptors to exchange, but others' failures concern it too.
    if (!work.needed && own_node->size == memory->ranks)
        return EPF_OK;
    epf_status status = epf_agree(session, prepare_fd_exchange(&work, timeout_ns));
    if (status == EPF_OK)
        status = epf_agree(session, run_fd_exchange(&work));
    epf_rendezvous_close(work.rendezvous);
    epf_close(&work.descriptor);
    return status;
}

static epf_status enable_access_to_all(epf_peer_memory *memory, const peer_info *infos,
                                       const node *own_node) {
    for (int local = 0; local < own_node->size; local++) {
        int rank = own_node->ranks[local];
        if (!memory->segments[rank])
            memory->segments[rank] = epf_segment_find(infos[rank].segment.key);
        if (!memory->segments[rank])
            return EPF_FAIL(EPF_ERROR_PEER, "rank %d's memory is gone", rank);
        EPF_TRY(name_owner(epf_segment_enable_access(memory->segments[rank]), rank));
    }
    return EPF_OK;
}

// ---- Trying the access. Drivers grant some that loses writes or reads garbage, as under an IOMMU
// or PCIe access control. ----

// The same on both ranks: they are not just threads on one device.
static bool needs_trying(const epf_segment *own, const epf_segment *peer) {
    return peer->imported ||
           memcmp(own->name.opaque, peer->name.opaque, sizeof own->name.opaque) != 0;
}

static epf_status pass_tokens(const epf_peer_memory *memory, const node *own_node) {
    const epf_segment *own = memory->segments[own_node->ranks[own_node->local_rank]];
    tokens *ours = (tokens *)own->base;
    epf_word_copy copies[2 * EPF_MAX_RANKS];
    int count = 0;
    for (int local = 0; local < own_node->size; local++) {
        const epf_segment *peer = memory->segments[own_node->ranks[local]];
        tokens *theirs = (tokens *)peer->base;
        if (!needs_trying(own, peer))
            continue;
        copies[count++] = (epf_word_copy){&theirs->written[own_node->local_rank], &ours->own};
        copies[count++] = (epf_word_copy){&ours->read[local], &theirs->own};
    }
    return count ? own->kind->copy_words(copies, count) : EPF_OK;
}

static epf_status check_tokens(const epf_peer_memory *memory, const node *own_node) {
    int rank = own_node->ranks[own_node->local_rank];
    const epf_segment *own = memory->segments[rank];
    tokens found;
    EPF_TRY(own->kind->copy(&found, own->base, sizeof found));
    for (int local = 0; local < own_node->size; local++) {
        int other = own_node->ranks[local];
        const epf_segment *peer = memory->segments[other];
        bool lost = found.written[local] != peer->name.key;
        if (needs_trying(own, peer) && (lost || found.read[local] != peer->name.key))
            return EPF_FAIL(EPF_ERROR_UNAVAILABLE,
                            "the driver grants peer access, but rank %d's %s rank %d's memory; an "
                            "IOMMU or PCIe access control (ACS) can cause that",
                            lost ? other : rank,
                            lost ? "write did not reach" : "read gave a wrong value from",
                            lost ? rank : other);
    }
    return EPF_OK;
}

static epf_status try_access(epf_bootstrap_session *session, const epf_peer_memory *memory,
                             const node *own_node) {
    const epf_segment *own = memory->segments[session->bootstrap.rank];
    if (!own->kind->copy_words || memory->ranks == 1)
        return EPF_OK;
    EPF_TRY(epf_agree(session, own->kind->copy(own->base, &own->name.key, sizeof own->name.key)));
    EPF_TRY(epf_agree(session, pass_tokens(memory, own_node)));
    return epf_agree(session, check_tokens(memory, own_node));
}

epf_status epf_peer_memory_create(epf_bootstrap_session *session, const epf_memory_kind *kind,
                                  const int32_t *nodes, size_t bytes, int64_t timeout_ns,
                                  epf_peer_memory **memory) {
    peer_info mine;
    node own_node;
    list_node(&session->bootstrap, nodes, &own_node);
    const peer_info *infos = session->gathered;
    epf_status status = create_own(session, kind, bytes, memory, &mine);
    if (status != EPF_OK)
        return epf_agree(session, status);
    EPF_TRY(epf_gather(session, EPF_OK, &mine, sizeof mine));
    status = require_one_host(infos, &own_node);
    EPF_TRY(nodes ? epf_agree(session, status) : status);
    EPF_TRY(join_processes(session, *memory, &own_node, epf_max(timeout_ns, LEAST_TIMEOUT_NS)));
    EPF_TRY(epf_agree(session, enable_access_to_all(*memory, infos, &own_node)));
    return try_access(session, *memory, &own_node);
}

epf_status epf_peer_memory_replace(epf_bootstrap_session *session, epf_status failure,
                                   epf_status (*replace)(void *context), void *context) {
    char reason[EPF_MESSAGE_BYTES];
    memcpy(reason, epf_last_error(), sizeof reason);
    if (session->broken)
        return failure;
    EPF_TRY(epf_gather(session, EPF_OK, &failure, sizeof failure));
    bool lacking = false;
    for (int rank = 0; rank < session->bootstrap.ranks; rank++)
        lacking |= ((const epf_status *)session->gathered)[rank] == EPF_ERROR_UNAVAILABLE;
    if (!lacking)
        return EPF_FAIL(failure, "%s", reason);
    epf_status status = replace(context);
    return status == EPF_OK ? status : EPF_FAIL(status, "%.200s; and %s", reason, epf_last_error());
}

void epf_peer_memory_destroy(epf_peer_memory *memory) {
    for (int rank = 0; memory && rank < memory->ranks; rank++)
        epf_segment_release(memory->segments[rank]);
    free(memory);
}
