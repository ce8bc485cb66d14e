// Telling the ranks that caused a time-out from those that were only waiting for them.
//
// A rank that was waited for in vain is a suspect. It is cleared if it has timed out itself, or if
// one of its waiting times grows; the ranks that it waited for are then suspects in turn.
#include "group/recovery.h"

#include <epflow/recovery.h>
#include <stdlib.h>
#include <string.h>

// A waiting rank counts its time at least every 10 ms, if it gets to run.
#define QUIET_NS (400 * EPF_NS_PER_MS)
#define LOOK_INTERVAL_NS (15 * EPF_NS_PER_MS)

// A rank's state, as its work has left it so far.
typedef struct snapshot {
    uint32_t broken;
    epf_peer_health peer_health[EPF_MAX_RANKS];
} snapshot;

static epf_status take_snapshot(const epf_group *group, char *segment, snapshot *seen) {
    const epf_comm *comm = &group->comm;
    const uint32_t *broken = &epf_state_of(segment)->broken;
    const epf_peer_health *peer_health =
        (const epf_peer_health *)(segment + comm->offsets.peer_health);
    if (group->config.backend == EPF_BACKEND_CPU) {
        seen->broken = __atomic_load_n(broken, __ATOMIC_ACQUIRE);
        for (int rank = 0; rank < comm->ranks; rank++)
            seen->peer_health[rank] = (epf_peer_health){
                .waited_ns = __atomic_load_n(&peer_health[rank].waited_ns, __ATOMIC_RELAXED),
                .silent = __atomic_load_n(&peer_health[rank].silent, __ATOMIC_RELAXED),
            };
        return EPF_OK;
    }
    epf_device_scope scope;
    EPF_TRY(epf_device_enter(&group->device, &scope));
    epf_status status = epf_device_copy(&group->device, &seen->broken, broken, sizeof *broken);
    if (status == EPF_OK)
        status = epf_device_copy(&group->device, seen->peer_health, peer_health,
                                 (size_t)comm->ranks * sizeof *peer_health);
    return epf_device_leave(&scope, status);
}

// False for a rank of another node, and once this one is masked: the survivors then move their
// memory without waiting for it.
static bool look_at_peer(const epf_group *group, int rank, snapshot *seen) {
    epf_segment *segment = group->memory->segments[rank];
    if (!segment)
        return false;
    epf_segment_lock_mapping(segment);
    bool in_view =
        epf_require_member(group) == EPF_OK && take_snapshot(group, segment->base, seen) == EPF_OK;
    epf_segment_unlock_mapping(segment);
    return in_view;
}

typedef enum suspicion {
    UNSUSPECTED,
    SUSPECTED,
    DECIDED
} suspicion;

typedef struct diagnosis {
    const epf_group *group;
    suspicion suspicions[EPF_MAX_RANKS];
    int64_t first_poll[EPF_MAX_RANKS]; // 0 before it
    uint64_t waited_ns[];              // [R][R], at the first look
} diagnosis;

// Suspects the ranks that `rank` is waiting for or has given up on. False if there are none.
static bool pass_blame_on(diagnosis *work, int rank, const snapshot *seen) {
    int ranks = work->group->comm.ranks;
    uint64_t *waited_ns = work->waited_ns + (int64_t)rank * ranks;
    bool timed_out = seen->broken == 1 + EPF_FAULT_TIMEOUT, passed = timed_out;
    for (int peer = 0; peer < ranks; peer++) {
        const epf_peer_health *health = &seen->peer_health[peer];
        if (!work->first_poll[rank])
            waited_ns[peer] = health->waited_ns;
        bool awaited = timed_out ? health->silent : health->waited_ns != waited_ns[peer];
        if (awaited && work->suspicions[peer] == UNSUSPECTED)
            work->suspicions[peer] = SUSPECTED;
        passed |= awaited;
    }
    return passed;
}

// Gives whether the suspect has now been judged.
static bool examine(diagnosis *work, int rank, epf_blame *blame) {
    snapshot seen;
    // The time is read before the look, so that being descheduled between them condemns nobody.
    int64_t now = epf_now_ns();
    bool in_view = look_at_peer(work->group, rank, &seen);
    if (in_view && pass_blame_on(work, rank, &seen))
        return true;
    if (!work->first_poll[rank])
        work->first_poll[rank] = epf_now_ns();
    // One that was aborted, or met a mismatch, is to blame but may well be alive.
    bool gave_up = in_view && seen.broken;
    blame->unresponsive[rank] = !gave_up && (!in_view || now - work->first_poll[rank] >= QUIET_NS);
    blame->named[rank] = gave_up || blame->unresponsive[rank];
    return blame->named[rank];
}

static bool has_suspects(const diagnosis *work) {
    for (int rank = 0; rank < work->group->comm.ranks; rank++)
        if (work->suspicions[rank] == SUSPECTED)
            return true;
    return false;
}

static void diagnose(const epf_group *group, const bool *silent, epf_blame *blame) {
    size_t ranks = (size_t)group->comm.ranks;
    diagnosis *work = calloc(1, sizeof *work + ranks * ranks * sizeof *work->waited_ns);
    if (!work)
        return;
    work->group = group;
    for (size_t rank = 0; rank < ranks; rank++)
        work->suspicions[rank] = silent[rank] ? SUSPECTED : UNSUSPECTED;
    work->suspicions[group->comm.rank] = DECIDED;
    for (;;) {
        for (int rank = 0; rank < group->comm.ranks; rank++)
            if (work->suspicions[rank] == SUSPECTED && examine(work, rank, blame))
                work->suspicions[rank] = DECIDED;
        if (!has_suspects(work))
            break;
        epf_sleep_ns(LOOK_INTERVAL_NS);
    }
    free(work);
}

const epf_blame *epf_find_blame(const epf_group *group) {
    epf_blame *blame = &group->recovery->blame;
    size_t ranks = (size_t)group->comm.ranks;
    if (blame->known)
        return blame;
    bool silent[EPF_MAX_RANKS];
    for (size_t rank = 0; rank < ranks; rank++)
        silent[rank] = __atomic_load_n(&group->monitor->silent[rank], __ATOMIC_RELAXED);
    *blame = (epf_blame){.known = true};
    diagnose(group, silent, blame);
    // The ranks wait for each other, or this one was late itself.
    if (!memchr(blame->named, true, ranks))
        memcpy(blame->named, silent, ranks);
    return blame;
}

epf_status epf_group_get_waiting_times(const epf_group *group, double *seconds) {
    snapshot seen;
    EPF_REQUIRE(group, "group is NULL");
    EPF_REQUIRE(seconds, "seconds is NULL");
    EPF_TRY(take_snapshot(group, group->comm.segment, &seen));
    for (int rank = 0; rank < group->comm.ranks; rank++)
        seconds[rank] = (double)seen.peer_health[rank].waited_ns / EPF_NS_PER_SECOND;
    return EPF_OK;
}
