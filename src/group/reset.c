// Bringing the ranks back in step, and the host's other dealings with a rank's private state.
#include "group/recovery.h"

#include <string.h>

epf_status epf_group_start_at(epf_group *group, uint64_t first_step) {
    const epf_platform *platform = epf_platform_of(group);
    const epf_world *world = &group->world;
    // Captured graphs begin and end with the clock in cell 0.
    const epf_state state = {.clocks[0].step = first_step - 1, .first_step = first_step};
    epf_progress progress[EPF_MAX_RANKS];
    for (int rank = 0; rank < world->ranks; rank++) {
        // This rank fills its own windows for a far one, so nobody's reads need waiting for.
        bool far = group->network && epf_is_far(&group->network->map, rank);
        progress[rank] = (epf_progress){.finished = far ? INT64_MAX : first_step - 1};
    }
    EPF_TRY(platform->copy(world->segment, NULL, (size_t)world->at.nodes));
    EPF_TRY(platform->copy(world->segment, &state, sizeof state));
    EPF_TRY(platform->copy(world->segment + world->at.progress, progress,
                           (size_t)world->ranks * sizeof *progress));
    memset(&group->calls, 0, sizeof group->calls);
    memset(group->watch->faults, 0, sizeof group->watch->faults);
    memset(group->watch->silent, 0, sizeof group->watch->silent);
    group->recovery->blame.known = false;
    __atomic_store_n(&group->watch->aborted, 0, __ATOMIC_RELAXED);
    return EPF_OK;
}

typedef struct standing {
    uint64_t group_id;
    uint64_t next_step; // the least at which this rank could go on
} standing;

epf_status epf_require_own_bootstrap(const epf_group *group, const epf_bootstrap *bootstrap) {
    const epf_world *world = &group->world;
    EPF_REQUIRE(bootstrap->rank == world->rank && bootstrap->ranks == world->ranks,
                "the bootstrap is for rank %d of %d, but the group for rank %d of %d",
                bootstrap->rank, bootstrap->ranks, world->rank, world->ranks);
    return EPF_OK;
}

epf_status epf_group_come_to_rest(epf_group *group, uint64_t *next_step) {
    const epf_platform *platform = epf_platform_of(group);
    epf_clock clocks[2];
    epf_group_abort(group);
    EPF_TRY(platform->drain());
    EPF_TRY(platform->copy(clocks, epf_state_of(group->world.segment)->clocks, sizeof clocks));
    *next_step =
        (clocks[0].step > clocks[1].step ? clocks[0].step : clocks[1].step) + EPF_STEP_MARGIN;
    return EPF_OK;
}

static epf_status stand(epf_group *group, const epf_bootstrap *bootstrap, standing *mine) {
    EPF_TRY(epf_require_own_bootstrap(group, bootstrap));
    EPF_TRY(epf_require_whole(group));
    mine->group_id = group->id;
    return epf_group_come_to_rest(group, &mine->next_step);
}

static epf_status reset(epf_meeting *meeting, epf_group *group, uint64_t first_step) {
    standing mine = {0};
    // Past this gather no rank's work is running, so cleared flags stay clear.
    EPF_TRY(epf_gather(meeting, stand(group, &meeting->bootstrap, &mine), &mine, sizeof mine));
    const standing *all = meeting->gathered;
    for (int rank = 0; rank < group->world.ranks; rank++) {
        if (all[rank].group_id != all[0].group_id)
            return EPF_FAIL(EPF_ERROR_MISMATCH, "rank %d resets another group than rank 0 does",
                            rank);
        first_step = all[rank].next_step > first_step ? all[rank].next_step : first_step;
    }
    EPF_TRY(epf_agree(meeting, epf_group_start_at(group, first_step)));
    return group->network ? epf_network_reset(meeting, group->network) : EPF_OK;
}

epf_status epf_group_reset_to(epf_group *group, const epf_bootstrap *bootstrap, uint64_t step) {
    epf_meeting meeting;
    int previous_device = 0;
    EPF_TRY(epf_meeting_open(&meeting, bootstrap, "reset the group"));
    epf_status status = group ? epf_platform_of(group)->enter(group, &previous_device)
                              : EPF_FAIL(EPF_ERROR_ARGUMENT, "group is NULL");
    if (status == EPF_OK) {
        status = reset(&meeting, group, step);
        if (status != EPF_OK)
            epf_group_abort(group);
        epf_platform_of(group)->leave(group, previous_device);
    } else {
        status = epf_agree(&meeting, status);
    }
    epf_meeting_close(&meeting);
    return status;
}

epf_status epf_group_reset(epf_group *group, const epf_bootstrap *bootstrap) {
    return epf_group_reset_to(group, bootstrap, 0);
}

epf_status epf_group_take_traffic(epf_group *group, epf_traffic *traffic) {
    const epf_platform *platform = epf_platform_of(group);
    epf_traffic *counted = &epf_state_of(group->world.segment)->traffic;
    int previous_device = 0;
    EPF_TRY(platform->enter(group, &previous_device));
    epf_status status = platform->copy(traffic, counted, sizeof *traffic);
    if (status == EPF_OK)
        status = platform->copy(counted, NULL, sizeof *traffic);
    platform->leave(group, previous_device);
    return status;
}
