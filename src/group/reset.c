// Bringing the ranks back in step, and the host's other dealings with a rank's private state.
#include "group/recovery.h"

#include <string.h>

epf_status epf_group_start_at(epf_group *group, uint64_t first_step) {
    const epf_comm *comm = &group->comm;
    // Captured graphs begin and end with the step counter in cell 0.
    const epf_state state = {.counters[0].step = first_step - 1, .first_step = first_step};
    epf_progress progress[EPF_MAX_RANKS];
    for (int rank = 0; rank < comm->ranks; rank++) {
        // This rank fills its own windows from messages, so nobody's reads need waiting for.
        bool staged = group->network && !group->has_link && !group->memory->segments[rank];
        progress[rank] = (epf_progress){.finished = staged ? INT64_MAX : first_step - 1};
    }
    EPF_TRY(epf_device_copy(&group->device, comm->segment, NULL, (size_t)comm->offsets.nodes));
    EPF_TRY(epf_device_copy(&group->device, comm->segment, &state, sizeof state));
    EPF_TRY(epf_device_copy(&group->device, comm->segment + comm->offsets.progress, progress,
                            (size_t)comm->ranks * sizeof *progress));
    EPF_TRY(epf_network_start(group));
    epf_exchange_reset(group);
    memset(group->monitor->faults, 0, sizeof group->monitor->faults);
    memset(group->monitor->silent, 0, sizeof group->monitor->silent);
    group->recovery->blame.known = false;
    __atomic_store_n(&group->monitor->aborted, 0, __ATOMIC_RELAXED);
    return EPF_OK;
}

typedef struct reset_info {
    uint64_t group_id;
    uint64_t next_step; // the least at which this rank could go on
} reset_info;

epf_status epf_require_own_bootstrap(const epf_group *group, const epf_bootstrap *bootstrap) {
    const epf_comm *comm = &group->comm;
    EPF_REQUIRE(bootstrap->rank == comm->rank && bootstrap->ranks == comm->ranks,
                "the bootstrap is for rank %d of %d, but the group for rank %d of %d",
                bootstrap->rank, bootstrap->ranks, comm->rank, comm->ranks);
    return EPF_OK;
}

epf_status epf_group_quiesce(epf_group *group, uint64_t *next_step) {
    epf_step_counter counters[2];
    epf_group_abort(group);
    EPF_TRY(epf_device_drain(&group->device));
    EPF_TRY(epf_device_copy(&group->device, counters, epf_state_of(group->comm.segment)->counters,
                            sizeof counters));
    *next_step = (counters[0].step > counters[1].step ? counters[0].step : counters[1].step) +
                 EPF_STEP_MARGIN;
    return EPF_OK;
}

static epf_status prepare_reset(epf_group *group, const epf_bootstrap *bootstrap,
                                reset_info *mine) {
    EPF_TRY(epf_require_own_bootstrap(group, bootstrap));
    EPF_TRY(epf_require_unmasked(group));
    mine->group_id = group->id;
    return epf_group_quiesce(group, &mine->next_step);
}

static epf_status reset(epf_bootstrap_session *session, epf_group *group, uint64_t first_step) {
    reset_info mine = {0};
    // Past this gather no rank's work is running, so cleared flags stay clear.
    EPF_TRY(
        epf_gather(session, prepare_reset(group, &session->bootstrap, &mine), &mine, sizeof mine));
    const reset_info *all = session->gathered;
    for (int rank = 0; rank < group->comm.ranks; rank++) {
        if (all[rank].group_id != all[0].group_id)
            return EPF_FAIL(EPF_ERROR_MISMATCH, "rank %d resets another group than rank 0 does",
                            rank);
        first_step = all[rank].next_step > first_step ? all[rank].next_step : first_step;
    }
    // Puts and signals may be under way yet, and must land before the flags are cleared.
    if (EPF_HAS_LINK(group))
        EPF_TRY(epf_link_reset(session, group));
    EPF_TRY(epf_agree(session, epf_group_start_at(group, first_step)));
    return group->network && !group->has_link ? epf_network_reset(session, group->network) : EPF_OK;
}

epf_status epf_group_reset_to(epf_group *group, const epf_bootstrap *bootstrap, uint64_t step) {
    epf_bootstrap_session session;
    epf_device_scope scope;
    EPF_TRY(epf_session_open(&session, bootstrap, "reset the group"));
    epf_status status = group ? epf_device_enter(&group->device, &scope)
                              : EPF_FAIL(EPF_ERROR_ARGUMENT, "group is NULL");
    if (status == EPF_OK) {
        status = reset(&session, group, step);
        if (status != EPF_OK)
            epf_group_abort(group);
        epf_device_leave(&scope, status);
    } else {
        status = epf_agree(&session, status);
    }
    epf_session_close(&session);
    return status;
}

epf_status epf_group_reset(epf_group *group, const epf_bootstrap *bootstrap) {
    return epf_group_reset_to(group, bootstrap, 0);
}

epf_status epf_group_take_traffic(epf_group *group, epf_traffic *traffic) {
    epf_traffic *counted = &epf_state_of(group->comm.segment)->traffic;
    epf_device_scope scope;
    EPF_TRY(epf_device_enter(&group->device, &scope));
    epf_status status = epf_device_copy(&group->device, traffic, counted, sizeof *traffic);
    if (status == EPF_OK)
        status = epf_device_copy(&group->device, counted, NULL, sizeof *traffic);
    return epf_device_leave(&scope, status);
}
