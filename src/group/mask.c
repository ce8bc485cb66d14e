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
#define ROLL_CALL_MARGIN_NS (2 * EPF_NS_PER_SECOND)

static epf_status mark_broken(const epf_group *group, char *segment) {
    const uint32_t broken = 1 + EPF_FAULT_ABORTED;
    uint32_t *word = &epf_state_of(segment)->broken;
    if (group->config.backend != EPF_BACKEND_CPU)
        return epf_platform_of(group)->copy(word, &broken, sizeof broken);
    __atomic_store_n(word, broken, __ATOMIC_RELAXED);
    return EPF_OK;
}

// After a failure the ranks may hold different memory, so no call may send anything.
static epf_status halt_unless(epf_status status, epf_group *group) {
    group->recovery->unsettled = status != EPF_OK;
    if (status == EPF_OK)
        return status;
    char message[EPF_MESSAGE_BYTES];
    memcpy(message, epf_last_error(), sizeof message);
    epf_group_abort(group);
    (void)mark_broken(group, group->world.segment);
    __atomic_store_n(&group->watch->faults[EPF_FAULT_ABORTED].step, UINT64_MAX, __ATOMIC_RELEASE);
    return EPF_FAIL(status, "%s", message);
}

static epf_status write_masks(const epf_group *group) {
    const epf_platform *platform = epf_platform_of(group);
    const epf_world *world = &group->world;
    const epf_progress ahead = {.finished = INT64_MAX};
    const epf_vigil masked = {.masked = 1};
    for (int rank = 0; rank < world->ranks; rank++) {
        if (!group->recovery->masked[rank])
            continue;
        EPF_TRY(platform->copy(epf_progress_of(world, world->segment, rank), &ahead, sizeof ahead));
        EPF_TRY(platform->copy(epf_vigil_of(world, rank), &masked, sizeof masked));
        EPF_TRY(platform->copy(&epf_state_of(world->segment)->masks, &masked.masked,
                               sizeof masked.masked));
    }
    return EPF_OK;
}

// Swaps the group's memory with `*memory`, in which masked ranks have no segment. No rank's work
// may be running.
static epf_status move_in(epf_group *group, epf_peer_memory **memory, uint64_t first_step) {
    const epf_platform *platform = epf_platform_of(group);
    const epf_world *world = &group->world;
    epf_recovery *recovery = group->recovery;
    epf_peer_memory *fresh = *memory;
    epf_segment *own = fresh->segments[world->rank];
    if (!recovery->home)
        recovery->home = epf_segment_find(group->memory->segments[world->rank]->name.key);
    EPF_TRY(platform->copy(own->base + world->at.nodes, world->segment + world->at.nodes,
                           (size_t)world->ranks * sizeof(int32_t)));
    EPF_TRY(epf_arena_copy(group->arena, own->base + world->at.arena, platform->copy));
    EPF_TRY(own->kind->overlay(recovery->home, own));
    *memory = group->memory;
    group->memory = fresh;

    char *peers[EPF_MAX_RANKS];
    for (int rank = 0; rank < world->ranks; rank++) {
        recovery->masked[rank] = !fresh->segments[rank];
        peers[rank] = (recovery->masked[rank] ? recovery->sink : fresh->segments[rank])->base;
    }
    peers[world->rank] = world->segment;
    EPF_TRY(platform->copy(world->segment + world->at.peers, peers,
                           (size_t)world->ranks * sizeof *peers));
    EPF_TRY(epf_group_start_at(group, first_step));
    return write_masks(group);
}

// ---- Masking ----

static epf_status make_sink(epf_group *group) {
    epf_segment **sink = &group->recovery->sink;
    // A masked rank makes no offer, so nothing is sent to its arena.
    if (!*sink)
        EPF_TRY(epf_segment_create(epf_platform_of(group)->memory, (size_t)group->world.at.arena,
                                   sink));
    return epf_segment_reach(*sink);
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

static epf_status move_survivors(epf_meeting *meeting, epf_group *group, const bool *absent) {
    const epf_world *world = &group->world;
    uint64_t first_step = 0;
    epf_status status = epf_group_come_to_rest(group, &first_step);
    if (status == EPF_OK && meeting->bootstrap.ranks < world->ranks)
        status = make_sink(group);
    EPF_TRY(epf_gather(meeting, status, &first_step, sizeof first_step));
    for (int survivor = 0; survivor < meeting->bootstrap.ranks; survivor++) {
        uint64_t theirs = ((const uint64_t *)meeting->gathered)[survivor];
        first_step = theirs > first_step ? theirs : first_step;
    }

    epf_peer_memory *memory = NULL;
    status = epf_peer_memory_create(meeting, epf_platform_of(group)->memory, (size_t)world->at.end,
                                    (int64_t)group->watch->timeout_ns, &memory);
    bool created = status == EPF_OK;
    if (status == EPF_OK)
        status = number_by_rank(&memory, absent, world->ranks);
    if (status == EPF_OK)
        status = move_in(group, &memory, first_step);
    epf_peer_memory_destroy(memory);
    // No rank returns, and starts to write flags, before all have cleared theirs.
    return created ? epf_agree(meeting, status) : status;
}

static epf_status meet_survivors(epf_group *group, const bool *absent, int64_t patience_ns) {
    int survivor = 0, survivors = 0;
    for (int rank = 0; rank < group->world.ranks; rank++) {
        survivor += !absent[rank] && rank < group->world.rank;
        survivors += !absent[rank];
    }
    char name[64];
    snprintf(name, sizeof name, "survivors-%016" PRIx64 "-%" PRIu64,
             group->recovery->seats->name.key, group->recovery->roll_calls);
    epf_bootstrap bootstrap = {.size = sizeof bootstrap};
    epf_meeting meeting;
    EPF_TRY(epf_bootstrap_open_local(name, survivor, survivors,
                                     (double)patience_ns / EPF_NS_PER_SECOND, &bootstrap));
    epf_status status = epf_meeting_open(&meeting, &bootstrap, "move to fresh memory");
    if (status == EPF_OK) {
        status = move_survivors(&meeting, group, absent);
        epf_meeting_close(&meeting);
    }
    epf_bootstrap_close_local(&bootstrap);
    return status;
}

// Ends their waits, and keeps their later calls from sending. A rank of this process needs that:
// it has our addresses, and so would reach our fresh memory too.
static epf_status halt_absent_ranks(const epf_group *group, const bool *absent) {
    for (int rank = 0; rank < group->world.ranks; rank++) {
        const epf_segment *segment = group->memory->segments[rank];
        if (absent[rank] && segment)
            EPF_TRY(mark_broken(group, segment->base));
    }
    return EPF_OK;
}

static epf_status mask(epf_group *group, const bool *dead) {
    int64_t patience_ns =
        (int64_t)__atomic_load_n(&group->watch->timeout_ns, __ATOMIC_RELAXED) + ROLL_CALL_MARGIN_NS;
    static const bool nobody[EPF_MAX_RANKS];
    bool absent[EPF_MAX_RANKS];
    EPF_TRY(epf_answer_roll_call(group));
    if (!dead)
        dead = epf_has_timed_out(group) ? epf_find_blame(group)->lifeless : nobody;
    EPF_TRY(epf_call_roll(group, dead, patience_ns, absent));
    EPF_TRY(halt_absent_ranks(group, absent));
    epf_status status = meet_survivors(group, absent, patience_ns);
    if (status == EPF_OK)
        return status;
    return EPF_FAIL(status, "the mask failed, so call it again; with survivors numbered from 0, %s",
                    epf_last_error());
}

static epf_status require_peer_memory(const epf_group *group) {
    if (group->recovery->seats)
        return EPF_OK;
    return EPF_FAIL(EPF_ERROR_UNAVAILABLE,
                    "the group spans nodes through a network transport, which cannot lose or "
                    "regain a rank; destroy the group and create another");
}

epf_status epf_group_mask(epf_group *group, const bool *dead_ranks) {
    int previous_device = 0;
    EPF_REQUIRE(group, "group is NULL");
    EPF_TRY(require_peer_memory(group));
    EPF_REQUIRE(!dead_ranks || !dead_ranks[group->world.rank],
                "dead_ranks names this rank, %d; one that is to be masked makes no call",
                group->world.rank);
    EPF_TRY(epf_platform_of(group)->enter(group, &previous_device));
    epf_status status = halt_unless(mask(group, dead_ranks), group);
    epf_platform_of(group)->leave(group, previous_device);
    return status;
}

epf_status epf_group_get_masked_ranks(const epf_group *group, bool *masked) {
    EPF_REQUIRE(group, "group is NULL");
    EPF_REQUIRE(masked, "masked is NULL");
    memcpy(masked, group->recovery->masked, (size_t)group->world.ranks);
    return EPF_OK;
}

epf_status epf_require_whole(const epf_group *group) {
    EPF_TRY(epf_require_seat(group));
    EPF_REQUIRE(!group->recovery->unsettled,
                "the group's latest mask or rejoin failed; call one of those again");
    EPF_REQUIRE(!memchr(group->recovery->masked, true, (size_t)group->world.ranks),
                "the group has masked %s; epf_group_mask resets the survivors, and "
                "epf_group_rejoin all ranks",
                epf_list_ranks(group->recovery->masked, group->world.ranks).text);
    return EPF_OK;
}

// ---- Rejoining ----

static epf_status adopt(epf_group *group, epf_group *successor, const epf_cluster *where) {
    EPF_TRY(require_peer_memory(successor));
    if (successor->id != group->id)
        return EPF_FAIL(EPF_ERROR_MISMATCH, "the ranks rejoin different groups");
    if (successor->world.nodes != group->world.nodes || successor->node != group->node)
        return EPF_FAIL(EPF_ERROR_MISMATCH, "a replacement's config.node changes the nodes");
    EPF_TRY(move_in(group, &successor->memory, where->first_step));
    group->device_sms = successor->device_sms;
    epf_segment_release(group->recovery->sink);
    group->recovery->sink = NULL;
    return EPF_OK;
}

// To a replacement this looks like any other rank's part in creating the group.
static epf_status rejoin(epf_meeting *meeting, epf_group *group) {
    epf_group successor = {.config = group->config,
                           .world = group->world,
                           .watch = group->watch,
                           .backend = group->backend,
                           .id = group->id,
                           .device_sms = group->device_sms};
    epf_cluster where = {0};
    epf_status status = epf_require_own_bootstrap(group, &meeting->bootstrap);
    if (status == EPF_OK)
        status = epf_group_come_to_rest(group, &where.first_step);
    status = epf_group_meet(meeting, status, &successor, &where);
    if (status == EPF_OK) {
        status = adopt(group, &successor, &where);
        // Unmapping may wait for the GPU, so it comes before any rank's kernels can wait for ours.
        epf_peer_memory_destroy(successor.memory);
        successor.memory = NULL;
        status = epf_agree(meeting, status);
    }
    if (status == EPF_OK) {
        epf_segment *seats = group->recovery->seats;
        group->recovery->seats = successor.recovery->seats;
        group->recovery->roll_calls = 0;
        successor.recovery->seats = seats;
    }
    epf_group_part(&successor);
    return status;
}

epf_status epf_group_rejoin(epf_group *group, const epf_bootstrap *bootstrap) {
    epf_meeting meeting;
    int previous_device = 0;
    EPF_TRY(epf_meeting_open(&meeting, bootstrap, "rejoin the group"));
    epf_status status =
        group ? require_peer_memory(group) : EPF_FAIL(EPF_ERROR_ARGUMENT, "group is NULL");
    if (status == EPF_OK)
        status = epf_platform_of(group)->enter(group, &previous_device);
    if (status == EPF_OK) {
        status = halt_unless(rejoin(&meeting, group), group);
        epf_platform_of(group)->leave(group, previous_device);
    } else {
        status = epf_agree(&meeting, status);
    }
    epf_meeting_close(&meeting);
    return status;
}
