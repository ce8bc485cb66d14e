// Masking and rejoining. Both move the group to fresh memory, since a rank that wakes late can
// write anywhere in the old. Each rank maps its fresh segment at the address of its first, which
// graphs and the arena's users hold; peers' addresses are only ever read from the table.
#include "group/recovery.h"

#include <epflow/recovery.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// A survivor that began to wait after this rank needs up to a deadline, and then time to lay blame.
#define MEMBERSHIP_MARGIN_NS (2 * EPF_NS_PER_SECOND)

static epf_status mark_broken(const epf_group *group, char *segment) {
    const uint32_t broken = 1 + EPF_FAULT_ABORTED;
    uint32_t *word = &epf_state_of(segment)->broken;
    if (group->config.backend != EPF_BACKEND_CPU)
        return epf_device_copy(&group->device, word, &broken, sizeof broken);
    __atomic_store_n(word, broken, __ATOMIC_RELAXED);
    return EPF_OK;
}

// After a failure the ranks may hold different memory, so no call may send anything.
static epf_status halt_unless(epf_status status, epf_group *group) {
    group->recovery->inconsistent = status != EPF_OK;
    if (status == EPF_OK)
        return status;
    char message[EPF_MESSAGE_BYTES];
    memcpy(message, epf_last_error(), sizeof message);
    epf_group_abort(group);
    (void)mark_broken(group, group->comm.segment);
    __atomic_store_n(&group->monitor->faults[EPF_FAULT_ABORTED].step, UINT64_MAX, __ATOMIC_RELEASE);
    return EPF_FAIL(status, "%s", message);
}

static epf_status write_masks(const epf_group *group) {
    const epf_comm *comm = &group->comm;
    const epf_progress ahead = {.finished = INT64_MAX};
    const epf_peer_health masked = {.masked = 1};
    for (int rank = 0; rank < comm->ranks; rank++) {
        if (!group->recovery->masked[rank])
            continue;
        EPF_TRY(epf_device_copy(&group->device, epf_progress_of(comm, rank), &ahead, sizeof ahead));
        EPF_TRY(epf_device_copy(&group->device, epf_peer_health_of(comm, rank), &masked,
                                sizeof masked));
        EPF_TRY(epf_device_copy(&group->device, &epf_state_of(comm->segment)->masks, &masked.masked,
                                sizeof masked.masked));
    }
    return EPF_OK;
}

static const bool nobody[EPF_MAX_RANKS];

// Swaps the group's memory with `*memory`, in which `absent` ranks and those of other nodes have no
// segment. No rank's work may be running.
static epf_status switch_memory(epf_group *group, epf_peer_memory **memory, const bool *absent,
                                uint64_t first_step) {
    const epf_comm *comm = &group->comm;
    epf_recovery *recovery = group->recovery;
    epf_peer_memory *fresh = *memory;
    const epf_segment *own = fresh->segments[comm->rank];
    const epf_segment *shown = group->memory->segments[comm->rank];
    if (!recovery->first_segment)
        recovery->first_segment = epf_segment_find(shown->name.key);
    EPF_TRY(epf_device_copy(&group->device, own->base + comm->offsets.nodes,
                            comm->segment + comm->offsets.nodes,
                            (size_t)comm->ranks * sizeof(int32_t)));
    EPF_TRY(epf_arena_copy(group->arena, &group->device, own->base + comm->offsets.arena));
    EPF_TRY(epf_segment_remap(recovery->first_segment, shown, own));
    *memory = group->memory;
    group->memory = fresh;

    char *peers[EPF_MAX_RANKS];
    for (int rank = 0; rank < comm->ranks; rank++) {
        const epf_segment *segment = absent[rank] ? recovery->dummy_buffer : fresh->segments[rank];
        recovery->masked[rank] = absent[rank];
        peers[rank] = segment ? segment->base : group->dummy_buffer;
    }
    peers[comm->rank] = comm->segment;
    EPF_TRY(epf_device_copy(&group->device, comm->segment + comm->offsets.peers, peers,
                            (size_t)comm->ranks * sizeof *peers));
    EPF_TRY(epf_group_start_at(group, first_step));
    return write_masks(group);
}

// ---- Masking ----

static epf_status make_dummy_buffer(epf_group *group) {
    epf_segment **dummy = &group->recovery->dummy_buffer;
    // A masked rank sends no zero-copy descriptor, so nothing is sent to its arena.
    if (!*dummy)
        EPF_TRY(epf_segment_create(epf_memory_kind_of(&group->device),
                                   (size_t)group->comm.offsets.arena, dummy));
    return epf_segment_enable_access(*dummy);
}

// Turns a table by survivor into one by rank.
static epf_status number_by_rank(epf_peer_memory **memory, const bool *absent, int ranks) {
    epf_peer_memory *all = calloc(1, sizeof *all + (size_t)ranks * sizeof(epf_segment *));
    if (!all)
        return epf_system_failure("allocating the table of peers");
    all->ranks = ranks;
    for (int rank = 0, survivor = 0; rank < ranks; rank++)
        if (!absent[rank])
            all->segments[rank] = (*memory)->segments[survivor++];
    free(*memory);
    *memory = all;
    return EPF_OK;
}

static epf_status move_survivors(epf_bootstrap_session *session, epf_group *group,
                                 const bool *absent) {
    const epf_comm *comm = &group->comm;
    uint64_t first_step = 0;
    epf_status status = epf_group_quiesce(group, &first_step);
    if (status == EPF_OK && session->bootstrap.ranks < comm->ranks)
        status = make_dummy_buffer(group);
    EPF_TRY(epf_gather(session, status, &first_step, sizeof first_step));
    for (int survivor = 0; survivor < session->bootstrap.ranks; survivor++) {
        uint64_t theirs = ((const uint64_t *)session->gathered)[survivor];
        first_step = theirs > first_step ? theirs : first_step;
    }

    const int32_t *nodes = NULL;
    int64_t bytes = comm->offsets.end;
    if (EPF_HAS_LINK(group))
        EPF_TRY(epf_link_shrink(session, group, absent, &nodes, &bytes));
    epf_peer_memory *memory = NULL;
    status = epf_peer_memory_create(session, epf_memory_kind_of(&group->device), nodes,
                                    (size_t)bytes, (int64_t)group->monitor->timeout_ns, &memory);
    bool created = status == EPF_OK;
    if (status == EPF_OK)
        status = number_by_rank(&memory, absent, comm->ranks);
    if (status == EPF_OK)
        status = switch_memory(group, &memory, absent, first_step);
    epf_peer_memory_destroy(memory);
    // No rank returns, and starts to write flags, before all have cleared theirs.
    EPF_TRY(created ? epf_agree(session, status) : status);
    return EPF_HAS_LINK(group) ? epf_link_attach(session, group, comm->segment) : EPF_OK;
}

static epf_status reconnect_survivors(epf_group *group, const bool *absent, int64_t timeout_ns) {
    int survivor = 0, survivors = 0;
    for (int rank = 0; rank < group->comm.ranks; rank++) {
        survivor += !absent[rank] && rank < group->comm.rank;
        survivors += !absent[rank];
    }
    char name[64];
    snprintf(name, sizeof name, "survivors-%016" PRIx64 "-%" PRIu64,
             group->recovery->epochs->name.key, group->recovery->epoch);
    epf_bootstrap bootstrap = {.size = sizeof bootstrap};
    epf_bootstrap_session session;
    EPF_TRY(epf_bootstrap_open_local(name, survivor, survivors,
                                     (double)timeout_ns / EPF_NS_PER_SECOND, &bootstrap));
    epf_status status = epf_session_open(&session, &bootstrap, "move to fresh memory");
    if (status == EPF_OK) {
        status = move_survivors(&session, group, absent);
        epf_session_close(&session);
    }
    epf_bootstrap_close_local(&bootstrap);
    return status;
}

// Ends their waits, and keeps their later calls from sending. A rank of this process needs that:
// it has our addresses, and so would reach our fresh memory too.
static epf_status halt_absent_ranks(const epf_group *group, const bool *absent) {
    for (int rank = 0; rank < group->comm.ranks; rank++) {
        epf_segment *segment = group->memory->segments[rank];
        if (!absent[rank] || !segment)
            continue;
        epf_segment_lock_mapping(segment);
        epf_status status = mark_broken(group, segment->base);
        epf_segment_unlock_mapping(segment);
        EPF_TRY(status);
    }
    return EPF_OK;
}

static epf_status mask(epf_group *group, const bool *dead) {
    int64_t timeout_ns = (int64_t)__atomic_load_n(&group->monitor->timeout_ns, __ATOMIC_RELAXED) +
                         MEMBERSHIP_MARGIN_NS;
    bool absent[EPF_MAX_RANKS];
    EPF_TRY(epf_enter_epoch(group));
    if (!dead)
        dead = epf_has_timed_out(group) ? epf_find_blame(group)->unresponsive : nobody;
    EPF_TRY(epf_agree_on_members(group, dead, timeout_ns, absent));
    EPF_TRY(halt_absent_ranks(group, absent));
    epf_status status = reconnect_survivors(group, absent, timeout_ns);
    if (status == EPF_OK)
        return status;
    return EPF_FAIL(status, "the mask failed, so call it again; with survivors numbered from 0, %s",
                    epf_last_error());
}

static epf_status require_peer_memory(const epf_group *group) {
    if (!epf_memory_kind_of(&group->device)->remap)
        return EPF_FAIL(EPF_ERROR_UNAVAILABLE, EPF_HIP_LACKS
                        "masking and rejoining; destroy the group and create another");
    if (!group->network)
        return EPF_OK;
    if (group->recovery->epochs)
        return EPF_FAIL(EPF_ERROR_UNAVAILABLE,
                        "the group spans nodes, so it loses ranks through epf_group_mask_others, "
                        "and cannot regain one");
    return EPF_FAIL(EPF_ERROR_UNAVAILABLE,
                    "the group spans nodes through a network transport, which cannot lose or "
                    "regain a rank; destroy the group and create another");
}

epf_status epf_group_mask(epf_group *group, const bool *dead_ranks) {
    epf_device_scope scope;
    EPF_REQUIRE(group, "group is NULL");
    EPF_TRY(require_peer_memory(group));
    EPF_REQUIRE(!dead_ranks || !dead_ranks[group->comm.rank],
                "dead_ranks names this rank, %d; one that is to be masked makes no call",
                group->comm.rank);
    EPF_TRY(epf_device_enter(&group->device, &scope));
    return epf_device_leave(&scope, halt_unless(mask(group, dead_ranks), group));
}

typedef struct survivor_info {
    uint64_t group_id;
    int64_t rank;
} survivor_info;

static epf_status find_absent(epf_bootstrap_session *session, const epf_group *group,
                              bool *absent) {
    survivor_info mine = {group->id, group->comm.rank};
    const survivor_info *all = session->gathered;
    EPF_TRY(epf_gather(session, EPF_OK, &mine, sizeof mine));
    memset(absent, true, (size_t)group->comm.ranks);
    for (int survivor = 0; survivor < session->bootstrap.ranks; survivor++) {
        int64_t rank = all[survivor].rank;
        if (all[survivor].group_id != mine.group_id)
            return EPF_FAIL(EPF_ERROR_MISMATCH, "the survivors mask different groups");
        EPF_REQUIRE(rank < group->comm.ranks && rank > (survivor ? all[survivor - 1].rank : -1),
                    "survivor %d is rank %" PRId64 "; the bootstrap must keep the ranks' order",
                    survivor, rank);
        absent[rank] = false;
    }
    for (int rank = 0; rank < group->comm.ranks; rank++)
        EPF_REQUIRE(absent[rank] || (EPF_HAS_LINK(group) && epf_link_has_member(group, rank)),
                    "rank %d is among the survivors, but an earlier mask has left it out", rank);
    return EPF_OK;
}

static epf_status mask_others(epf_bootstrap_session *session, epf_group *group) {
    bool absent[EPF_MAX_RANKS];
    epf_status status = find_absent(session, group, absent);
    for (int rank = 0; status == EPF_OK && rank < group->comm.ranks; rank++)
        if (absent[rank])
            epf_evict(group, rank);
    if (status == EPF_OK)
        status = halt_absent_ranks(group, absent);
    EPF_TRY(epf_agree(session, status));
    return halt_unless(move_survivors(session, group, absent), group);
}

static epf_status require_shrinking_link(const epf_group *group) {
    EPF_REQUIRE(group, "group is NULL");
    if (group->network && group->recovery->epochs)
        return epf_require_member(group);
    EPF_TRY(require_peer_memory(group));
    return EPF_FAIL(EPF_ERROR_ARGUMENT, "the group is on peer memory; call epf_group_mask");
}

epf_status epf_group_mask_others(epf_group *group, const epf_bootstrap *survivors) {
    epf_bootstrap_session session;
    epf_device_scope scope;
    EPF_TRY(epf_session_open(&session, survivors, "mask the other ranks"));
    epf_status status = require_shrinking_link(group);
    if (status == EPF_OK)
        status = epf_device_enter(&group->device, &scope);
    if (status == EPF_OK)
        status = epf_device_leave(&scope, mask_others(&session, group));
    else
        status = epf_agree(&session, status);
    epf_session_close(&session);
    return status;
}

epf_status epf_group_get_masked_ranks(const epf_group *group, bool *masked) {
    EPF_REQUIRE(group, "group is NULL");
    EPF_REQUIRE(masked, "masked is NULL");
    memcpy(masked, group->recovery->masked, (size_t)group->comm.ranks);
    return EPF_OK;
}

// ---- Rejoining ----

static epf_status adopt(epf_group *group, epf_group *successor, const epf_topology *topology) {
    EPF_TRY(require_peer_memory(successor));
    if (successor->id != group->id)
        return EPF_FAIL(EPF_ERROR_MISMATCH, "the ranks rejoin different groups");
    if (successor->comm.nodes != group->comm.nodes || successor->node != group->node)
        return EPF_FAIL(EPF_ERROR_MISMATCH, "a replacement's config.node changes the nodes");
    EPF_TRY(switch_memory(group, &successor->memory, nobody, topology->first_step));
    group->device_sms = successor->device_sms;
    group->shares_gpu = successor->shares_gpu;
    epf_segment_release(group->recovery->dummy_buffer);
    group->recovery->dummy_buffer = NULL;
    return EPF_OK;
}

// To a replacement this looks like any other rank's part in creating the group.
static epf_status rejoin(epf_bootstrap_session *session, epf_group *group) {
    epf_group successor = {.config = group->config,
                           .device = group->device,
                           .comm = group->comm,
                           .monitor = group->monitor,
                           .backend = group->backend,
                           .id = group->id,
                           .device_sms = group->device_sms};
    epf_topology topology = {0};
    epf_status status = epf_require_own_bootstrap(group, &session->bootstrap);
    if (status == EPF_OK)
        status = epf_group_quiesce(group, &topology.first_step);
    status = epf_group_connect(session, status, &successor, &topology);
    if (status == EPF_OK) {
        status = adopt(group, &successor, &topology);
        // Unmapping may wait for the GPU, so it comes before any rank's kernels can wait for ours.
        epf_peer_memory_destroy(successor.memory);
        successor.memory = NULL;
        status = epf_agree(session, status);
    }
    if (status == EPF_OK) {
        epf_segment *epochs = group->recovery->epochs;
        group->recovery->epochs = successor.recovery->epochs;
        group->recovery->epoch = 0;
        successor.recovery->epochs = epochs;
    }
    epf_group_disconnect(&successor);
    return status;
}

epf_status epf_group_rejoin(epf_group *group, const epf_bootstrap *bootstrap) {
    epf_bootstrap_session session;
    epf_device_scope scope;
    EPF_TRY(epf_session_open(&session, bootstrap, "rejoin the group"));
    epf_status status =
        group ? require_peer_memory(group) : EPF_FAIL(EPF_ERROR_ARGUMENT, "group is NULL");
    if (status == EPF_OK)
        status = epf_device_enter(&group->device, &scope);
    if (status == EPF_OK)
        status = epf_device_leave(&scope, halt_unless(rejoin(&session, group), group));
    else
        status = epf_agree(&session, status);
    epf_session_close(&session);
    return status;
}
