// How survivors agree on who is dead. tests/models/masking.pml checks it.
//
// Each mask begins a new epoch, and each rank has a shared word with the latest epoch that it has
// entered. The rank advances its own by compare-and-swap, and a rank that has entered evicts
// another in the same way. So one atomic operation decides whether a rank is a member, whoever dies
// or stops meanwhile.
#include "group/recovery.h"

#include <stdlib.h>
#include <string.h>

#define EVICTED (UINT64_C(1) << 63)
#define NAP_NS EPF_NS_PER_MS

static uint64_t *epoch_of(const epf_group *group, int rank) {
    return (uint64_t *)group->recovery->epochs->base + rank;
}

epf_status epf_recovery_create(epf_bootstrap_session *session, epf_group *group,
                               const int32_t *nodes) {
    epf_recovery *recovery = group->recovery = calloc(1, sizeof *recovery);
    epf_status status =
        epf_agree(session, recovery ? EPF_OK : epf_system_failure("allocating a group"));
    bool masks = !group->network || (EPF_HAS_LINK(group) && epf_link_can_shrink(group));
    if (status != EPF_OK || !recovery || !masks)
        return status;
    epf_peer_memory *memory = NULL;
    status = epf_peer_memory_create(session, &epf_host_memory, group->network ? nodes : NULL,
                                    (size_t)group->comm.ranks * sizeof(uint64_t),
                                    (int64_t)group->monitor->timeout_ns, &memory);
    for (int rank = 0; status == EPF_OK && !recovery->epochs; rank++)
        if (memory->segments[rank])
            recovery->epochs = epf_segment_find(memory->segments[rank]->name.key);
    epf_peer_memory_destroy(memory);
    return status;
}

void epf_recovery_destroy(epf_recovery *recovery) {
    if (!recovery)
        return;
    epf_segment_release(recovery->epochs);
    epf_segment_release(recovery->first_segment);
    epf_segment_release(recovery->dummy_buffer);
    free(recovery);
}

epf_status epf_require_member(const epf_group *group) {
    if (!group->recovery->epochs ||
        !(__atomic_load_n(epoch_of(group, group->comm.rank), __ATOMIC_SEQ_CST) & EVICTED))
        return EPF_OK;
    return EPF_FAIL(EPF_ERROR_ABORTED,
                    "rank %d, this one, has been masked; it can only rejoin or destroy the group",
                    group->comm.rank);
}

void epf_evict(epf_group *group, int rank) {
    __atomic_fetch_or(epoch_of(group, rank), EVICTED, __ATOMIC_SEQ_CST);
}

// Changes a word that still holds `answered`, and returns what it then holds.
static uint64_t swap_epoch(uint64_t *epoch, uint64_t answered, uint64_t changed) {
    return __atomic_compare_exchange_n(epoch, &answered, changed, false, __ATOMIC_SEQ_CST,
                                       __ATOMIC_SEQ_CST)
               ? changed
               : answered;
}

epf_status epf_enter_epoch(epf_group *group) {
    uint64_t answered = group->recovery->epoch++;
    swap_epoch(epoch_of(group, group->comm.rank), answered, answered + 1);
    return epf_require_member(group);
}

epf_status epf_agree_on_members(epf_group *group, const bool *dead, int64_t timeout_ns,
                                bool *absent) {
    const epf_group_config *config = &group->config;
    uint64_t call = group->recovery->epoch;
    int64_t deadline = epf_now_ns() + timeout_ns;
    for (;;) {
        bool late = epf_now_ns() >= deadline, settled = true;
        for (int rank = 0; rank < group->comm.ranks; rank++) {
            uint64_t *epoch = epoch_of(group, rank);
            uint64_t word = __atomic_load_n(epoch, __ATOMIC_SEQ_CST);
            if (word < call && (late || dead[rank]))
                word = swap_epoch(epoch, word, word | EVICTED);
            absent[rank] = (word & ~EVICTED) < call;
            settled &= !absent[rank] || (word & EVICTED);
        }
        if (settled)
            return epf_require_member(group);
        if (config->interrupted && config->interrupted(config->interrupted_context))
            return EPF_FAIL(EPF_ERROR_ABORTED, "the wait for the other survivors was interrupted");
        epf_sleep_ns(NAP_NS);
    }
}

epf_status epf_require_unmasked(const epf_group *group) {
    EPF_TRY(epf_require_member(group));
    EPF_REQUIRE(!group->recovery->inconsistent,
                "the group's latest mask or rejoin failed; call one of those again");
    EPF_REQUIRE(!memchr(group->recovery->masked, true, (size_t)group->comm.ranks),
                "the group has masked %s; epf_group_mask resets the survivors, and "
                "epf_group_rejoin all ranks",
                epf_list_ranks(group->recovery->masked, group->comm.ranks).text);
    return EPF_OK;
}
