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
typedef struct glimpse {
    uint32_t broken;
    epf_vigil vigils[EPF_MAX_RANKS];
} glimpse;

static epf_status take_glimpse(const epf_group *group, char *segment, glimpse *seen) {
    const epf_world *world = &group->world;
    const uint32_t *broken = &epf_state_of(segment)->broken;
    const epf_vigil *vigils = (const epf_vigil *)(segment + world->at.vigils);
    if (group->config.backend == EPF_BACKEND_CPU) {
        seen->broken = __atomic_load_n(broken, __ATOMIC_ACQUIRE);
        for (int rank = 0; rank < world->ranks; rank++)
            seen->vigils[rank] = (epf_vigil){
                .waited_ns = __atomic_load_n(&vigils[rank].waited_ns, __ATOMIC_RELAXED),
                .silent = __atomic_load_n(&vigils[rank].silent, __ATOMIC_RELAXED),
            };
        return EPF_OK;
    }
    const epf_platform *platform = epf_platform_of(group);
    int previous_device = 0;
    EPF_TRY(platform->enter(group, &previous_device));
    epf_status status = platform->copy(&seen->broken, broken, sizeof *broken);
    if (status == EPF_OK)
        status = platform->copy(seen->vigils, vigils, (size_t)world->ranks * sizeof *vigils);
    platform->leave(group, previous_device);
    return status;
}

typedef enum standing {
    UNSUSPECTED,
    SUSPECTED,
    JUDGED
} standing;

typedef struct inquiry {
    const epf_group *group;
    standing standings[EPF_MAX_RANKS];
    int64_t first_look[EPF_MAX_RANKS]; // 0 before it
    uint64_t waited_ns[];              // [R][R], at the first look
} inquiry;

// Suspects the ranks that `rank` is waiting for or has given up on. False if there are none.
static bool pass_blame_on(inquiry *work, int rank, const glimpse *seen) {
    int ranks = work->group->world.ranks;
    uint64_t *waited_ns = work->waited_ns + (int64_t)rank * ranks;
    bool timed_out = seen->broken == 1 + EPF_FAULT_TIMEOUT, passed = timed_out;
    for (int peer = 0; peer < ranks; peer++) {
        const epf_vigil *vigil = &seen->vigils[peer];
        if (!work->first_look[rank])
            waited_ns[peer] = vigil->waited_ns;
        bool awaited = timed_out ? vigil->silent : vigil->waited_ns != waited_ns[peer];
        if (awaited && work->standings[peer] == UNSUSPECTED)
            work->standings[peer] = SUSPECTED;
        passed |= awaited;
    }
    return passed;
}

// Gives whether the suspect has now been judged.
static bool examine(inquiry *work, int rank, epf_blame *blame) {
    const epf_segment *segment = work->group->memory->segments[rank];
    glimpse seen;
    // The time is read before the look, so that being descheduled between them condemns nobody.
    int64_t now = epf_now_ns();
    bool in_view = segment && take_glimpse(work->group, segment->base, &seen) == EPF_OK;
    if (in_view && pass_blame_on(work, rank, &seen))
        return true;
    if (!work->first_look[rank])
        work->first_look[rank] = epf_now_ns();
    // One that was aborted, or met a mismatch, is to blame but may well be alive.
    bool gave_up = in_view && seen.broken;
    blame->lifeless[rank] = !gave_up && (!in_view || now - work->first_look[rank] >= QUIET_NS);
    blame->named[rank] = gave_up || blame->lifeless[rank];
    return blame->named[rank];
}

static bool has_suspects(const inquiry *work) {
    for (int rank = 0; rank < work->group->world.ranks; rank++)
        if (work->standings[rank] == SUSPECTED)
            return true;
    return false;
}

static void inquire(const epf_group *group, const bool *silent, epf_blame *blame) {
    size_t ranks = (size_t)group->world.ranks;
    inquiry *work = calloc(1, sizeof *work + ranks * ranks * sizeof *work->waited_ns);
    if (!work)
        return;
    work->group = group;
    for (size_t rank = 0; rank < ranks; rank++)
        work->standings[rank] = silent[rank] ? SUSPECTED : UNSUSPECTED;
    work->standings[group->world.rank] = JUDGED;
    for (;;) {
        for (int rank = 0; rank < group->world.ranks; rank++)
            if (work->standings[rank] == SUSPECTED && examine(work, rank, blame))
                work->standings[rank] = JUDGED;
        if (!has_suspects(work))
            break;
        epf_sleep_ns(LOOK_INTERVAL_NS);
    }
    free(work);
}

const epf_blame *epf_find_blame(const epf_group *group) {
    epf_blame *blame = &group->recovery->blame;
    size_t ranks = (size_t)group->world.ranks;
    if (blame->known)
        return blame;
    bool silent[EPF_MAX_RANKS];
    for (size_t rank = 0; rank < ranks; rank++)
        silent[rank] = __atomic_load_n(&group->watch->silent[rank], __ATOMIC_RELAXED);
    *blame = (epf_blame){.known = true};
    inquire(group, silent, blame);
    // The ranks wait for each other, or this one was late itself.
    if (!memchr(blame->named, true, ranks))
        memcpy(blame->named, silent, ranks);
    return blame;
}

epf_status epf_group_get_waiting_times(const epf_group *group, double *seconds) {
    glimpse seen;
    EPF_REQUIRE(group, "group is NULL");
    EPF_REQUIRE(seconds, "seconds is NULL");
    EPF_TRY(take_glimpse(group, group->world.segment, &seen));
    for (int rank = 0; rank < group->world.ranks; rank++)
        seconds[rank] = (double)seen.vigils[rank].waited_ns / EPF_NS_PER_SECOND;
    return EPF_OK;
}
