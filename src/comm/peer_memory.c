// Ranks of one process find each other's segments in the registry. The lowest rank of each process
// imports the other processes' segments there, from descriptors that travel over a socket.
#include "comm/peer_memory.h"

#include "comm/socket.h"
#include "comm/star.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// All ranks have just met, so a short deadline for the steps would only make this part flaky.
#define LEAST_TIMEOUT_NS (10 * EPF_NS_PER_SECOND)

typedef struct card {
    epf_segment_name segment;
    epf_host host;
} card;

// The ranks of this one's node, in order.
typedef struct node {
    int size, own_place;
    int ranks[EPF_MAX_RANKS];
} node;

static void list_node(const epf_bootstrap *bootstrap, const int32_t *nodes, node *near) {
    memset(near, 0, sizeof *near);
    for (int rank = 0; rank < bootstrap->ranks; rank++) {
        if (rank == bootstrap->rank)
            near->own_place = near->size;
        if (!nodes || nodes[rank] == nodes[bootstrap->rank])
            near->ranks[near->size++] = rank;
    }
}

static epf_status create_own(const epf_meeting *meeting, const epf_memory_kind *kind, size_t bytes,
                             epf_peer_memory **result, card *mine) {
    int rank = meeting->bootstrap.rank, ranks = meeting->bootstrap.ranks;
    epf_peer_memory *memory = calloc(1, sizeof *memory + (size_t)ranks * sizeof(epf_segment *));
    *result = memory;
    if (!memory)
        return epf_system_failure("allocating the table of peers");
    memory->ranks = ranks;
    EPF_TRY(epf_segment_create(kind, bytes, &memory->segments[rank]));
    mine->segment = memory->segments[rank]->name;
    return epf_identify_host(&mine->host);
}

static epf_status require_one_host(const card *cards, const node *near) {
    const epf_host *first = &cards[near->ranks[0]].host;
    for (int place = 1; place < near->size; place++) {
        int rank = near->ranks[place];
        const epf_host *host = &cards[rank].host;
        if (memcmp(host->boot, first->boot, sizeof host->boot) != 0)
            return EPF_FAIL(EPF_ERROR_UNAVAILABLE,
                            "rank %d is on host '%.63s' and rank %d on another, '%.63s'; ranks "
                            "that share memory must be on one host",
                            rank, host->name, near->ranks[0], first->name);
        if (host->network != first->network)
            return EPF_FAIL(EPF_ERROR_UNAVAILABLE,
                            "rank %d and rank %d are in different network namespaces; memory is "
                            "passed over a local socket, so their containers must share one",
                            rank, near->ranks[0]);
    }
    return EPF_OK;
}

// Gives the lowest rank of this process, and whether there are other processes.
static int find_neighbours(epf_peer_memory *memory, const card *cards, const node *near,
                           bool *strangers) {
    int lowest = 0;
    *strangers = false;
    for (int place = near->size - 1; place >= 0; place--) {
        int rank = near->ranks[place];
        if (!memory->segments[rank])
            memory->segments[rank] = epf_segment_find(cards[rank].segment.key);
        if (memory->segments[rank] && !memory->segments[rank]->imported)
            lowest = rank;
        else
            *strangers = true;
    }
    return lowest;
}

static epf_status name_owner(epf_status status, int rank) {
    if (status == EPF_OK)
        return EPF_OK;
    return EPF_FAIL(status, "rank %d's memory is out of reach: %s", rank, epf_last_error());
}

// One rank's part in bringing the processes together.
typedef struct trade {
    const card *cards;
    epf_peer_memory *memory;
    const node *near;
    int rank;
    bool imports;
    bool needed;    // there are other processes on the node
    int descriptor; // of its own segment
    epf_star *star;
} trade;

// All that a rank could fail at without the others noticing, who would then wait for it in vain.
static epf_status prepare_trade(trade *work, int64_t timeout_ns) {
    const node *near = work->near;
    char name[EPF_SOCKET_NAME_BYTES];
    if (!work->needed)
        return EPF_OK;
    snprintf(name, sizeof name, "memory/%016" PRIx64, work->cards[near->ranks[0]].segment.key);
    epf_segment *own = work->memory->segments[work->rank];
    EPF_TRY(own->kind->share(own, &work->descriptor));
    return epf_star_create(name, near->own_place, near->size, timeout_ns, &work->star);
}

static epf_status run_trade(const trade *work) {
    epf_segment **segments = work->memory->segments;
    int descriptors[EPF_MAX_RANKS];
    memset(descriptors, -1, sizeof descriptors);
    if (!work->needed)
        return EPF_OK;
    EPF_TRY(epf_star_join(work->star, false));
    epf_status status = epf_star_gather_descriptors(work->star, work->descriptor,
                                                    work->imports ? descriptors : NULL);
    for (int place = 0; work->imports && place < work->near->size; place++) {
        int rank = work->near->ranks[place];
        if (status == EPF_OK && !segments[rank]) {
            status = epf_segment_import(segments[work->rank]->kind, &work->cards[rank].segment,
                                        descriptors[place], &segments[rank]);
            status = name_owner(status, rank);
        }
        epf_close(&descriptors[place]);
    }
    return status;
}

static epf_status join_processes(epf_meeting *meeting, epf_peer_memory *memory, const node *near,
                                 int64_t timeout_ns) {
    trade work = {meeting->gathered, memory, near, meeting->bootstrap.rank, .descriptor = -1};
    work.imports = find_neighbours(memory, work.cards, near, &work.needed) == work.rank;
    // A node of one process has nothing to trade, but others' failures concern it too.
    if (!work.needed && near->size == memory->ranks)
        return EPF_OK;
    epf_status status = epf_agree(meeting, prepare_trade(&work, timeout_ns));
    if (status == EPF_OK)
        status = epf_agree(meeting, run_trade(&work));
    epf_star_close(work.star);
    epf_close(&work.descriptor);
    return status;
}

static epf_status reach_all(epf_peer_memory *memory, const card *cards, const node *near) {
    for (int place = 0; place < near->size; place++) {
        int rank = near->ranks[place];
        if (!memory->segments[rank])
            memory->segments[rank] = epf_segment_find(cards[rank].segment.key);
        if (!memory->segments[rank])
            return EPF_FAIL(EPF_ERROR_PEER, "rank %d's memory is gone", rank);
        EPF_TRY(name_owner(epf_segment_reach(memory->segments[rank]), rank));
    }
    return EPF_OK;
}

epf_status epf_node_memory_create(epf_meeting *meeting, const epf_memory_kind *kind,
                                  const int32_t *nodes, size_t bytes, int64_t timeout_ns,
                                  epf_peer_memory **memory) {
    card mine;
    node near;
    list_node(&meeting->bootstrap, nodes, &near);
    const card *cards = meeting->gathered;
    epf_status status = create_own(meeting, kind, bytes, memory, &mine);
    if (status != EPF_OK)
        return epf_agree(meeting, status);
    EPF_TRY(epf_gather(meeting, EPF_OK, &mine, sizeof mine));
    status = require_one_host(cards, &near);
    EPF_TRY(nodes ? epf_agree(meeting, status) : status);
    EPF_TRY(join_processes(meeting, *memory, &near, epf_max(timeout_ns, LEAST_TIMEOUT_NS)));
    return epf_agree(meeting, reach_all(*memory, cards, &near));
}

epf_status epf_peer_memory_create(epf_meeting *meeting, const epf_memory_kind *kind, size_t bytes,
                                  int64_t timeout_ns, epf_peer_memory **memory) {
    return epf_node_memory_create(meeting, kind, NULL, bytes, timeout_ns, memory);
}

void epf_peer_memory_destroy(epf_peer_memory *memory) {
    for (int rank = 0; memory && rank < memory->ranks; rank++)
        epf_segment_release(memory->segments[rank]);
    free(memory);
}
