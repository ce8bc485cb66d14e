// The host's side of the monitor: faults become statuses and messages, and waits get deadlines.
#include "core/dtype.h"
#include "group/recovery.h"

#include <inttypes.h>

#define UNTIL_RESET "; the group does nothing more until all ranks reset it"

// A wait on the host polls at first, since it is usually over within microseconds, and then sleeps.
#define POLLING_NS (2 * EPF_NS_PER_MS)
#define NAP_NS 50000
#define ASKING_INTERVAL_NS (50 * EPF_NS_PER_MS)

static uint64_t signature_field(int64_t signature, int shift, int next_shift) {
    return (uint64_t)signature >> shift & ((UINT64_C(1) << (next_shift - shift)) - 1);
}

static const char *call_name(int64_t signature) {
    static const char *const names[] = {
        [EPF_STEP_LL_DISPATCH] = "a low-latency dispatch",
        [EPF_STEP_LL_COMBINE] = "a low-latency combine",
        [EPF_STEP_MEASURE] = "a measure",
        [EPF_STEP_HT_PREPARE] = "a high-throughput prepare",
        [EPF_STEP_HT_DISPATCH] = "a high-throughput dispatch",
        [EPF_STEP_HT_COMBINE] = "a high-throughput combine",
    };
    uint64_t kind = signature_field(signature, EPF_SIGNATURE_KIND_SHIFT, EPF_SIGNATURE_DTYPE_SHIFT);
    uint64_t dtype =
        signature_field(signature, EPF_SIGNATURE_DTYPE_SHIFT, EPF_SIGNATURE_HASH_SHIFT);
    if (kind == EPF_STEP_LL_DISPATCH && dtype == EPF_DTYPE_NONE)
        return "a low-latency prepare";
    return kind < EPF_COUNT_OF(names) ? names[kind] : "an unknown call";
}

static const char *dtype_name(int64_t signature) {
    return epf_dtype_name(
        (epf_dtype)signature_field(signature, EPF_SIGNATURE_DTYPE_SHIFT, EPF_SIGNATURE_HASH_SHIFT));
}

static epf_status report_other_call(const epf_fault *fault) {
    int rank = (int)fault->rank;
    int64_t theirs = fault->first, ours = fault->second;
    if (call_name(theirs) != call_name(ours))
        return EPF_FAIL(EPF_ERROR_MISMATCH, "rank %d made %s where this rank made %s" UNTIL_RESET,
                        rank, call_name(theirs), call_name(ours));
    if (dtype_name(theirs) != dtype_name(ours))
        return EPF_FAIL(EPF_ERROR_MISMATCH,
                        "in %s, dtype is %s on rank %d, but %s on this rank" UNTIL_RESET,
                        call_name(ours), dtype_name(theirs), rank, dtype_name(ours));
    if (signature_field(theirs ^ ours, EPF_SIGNATURE_HASH_SHIFT, EPF_STEP_SHIFT))
        return EPF_FAIL(EPF_ERROR_MISMATCH,
                        "in %s, rank %d differs from this rank in the tag (the ranks are at "
                        "different layers), or in hidden, topk, quantization, scales, "
                        "statistics_count, reduction, flags or weighting, or in high throughput "
                        "in layout, sms or graph capture" UNTIL_RESET,
                        call_name(ours), rank);
    return EPF_FAIL(EPF_ERROR_MISMATCH,
                    "in %s, rank %d is out of step with this rank, because an earlier call was of "
                    "another kind on one of them" UNTIL_RESET,
                    call_name(ours), rank);
}

bool epf_has_timed_out(const epf_group *group) {
    return __atomic_load_n(&group->monitor->faults[EPF_FAULT_TIMEOUT].step, __ATOMIC_ACQUIRE) != 0;
}

bool epf_group_is_broken(const epf_group *group) {
    for (epf_fault_kind kind = 0; epf_fault_is_sticky(kind); kind++)
        if (__atomic_load_n(&group->monitor->faults[kind].step, __ATOMIC_ACQUIRE))
            return true;
    return false;
}

epf_status epf_group_get_silent_ranks(const epf_group *group, bool *silent) {
    EPF_REQUIRE(group, "group is NULL");
    EPF_REQUIRE(silent, "silent is NULL");
    bool timed_out = epf_has_timed_out(group);
    for (int rank = 0; rank < group->comm.ranks; rank++)
        silent[rank] = timed_out && epf_find_blame(group)->named[rank];
    return EPF_OK;
}

static epf_status report_timeout(const epf_group *group) {
    bool silent[EPF_MAX_RANKS];
    EPF_TRY(epf_group_get_silent_ranks(group, silent));
    return EPF_FAIL(EPF_ERROR_TIMEOUT,
                    "%s stayed silent past the deadline" UNTIL_RESET
                    ", or the survivors mask the dead",
                    epf_list_ranks(silent, group->comm.ranks).text);
}

static epf_status report(const epf_group *group, epf_fault_kind kind) {
    const epf_fault *fault = &group->monitor->faults[kind];
    int rank = (int)fault->rank;
    switch (kind) {
    case EPF_FAULT_TIMEOUT:
        return report_timeout(group);
    case EPF_FAULT_ABORTED:
        return EPF_FAIL(EPF_ERROR_ABORTED, "a wait was aborted or interrupted" UNTIL_RESET);
    case EPF_FAULT_OTHER_CALL:
        return report_other_call(fault);
    case EPF_FAULT_OTHER_COPIES:
        return EPF_FAIL(EPF_ERROR_MISMATCH,
                        "a copier's copies differ between the ranks, or name a slot that does not "
                        "exist or a masked rank" UNTIL_RESET);
    case EPF_FAULT_OTHER_HANDLE:
        return EPF_FAIL(EPF_ERROR_MISMATCH,
                        "rank %d's handle holds the routing of step %" PRId64
                        ", but this rank's that of step %" PRId64 UNTIL_RESET,
                        rank, fault->first, fault->second);
    case EPF_FAULT_PEER_REFUSED:
        return EPF_FAIL(EPF_ERROR_PEER, "rank %d refused the call; its own error says why", rank);
    case EPF_FAULT_PEER_UNROUTED:
        return EPF_FAIL(EPF_ERROR_PEER, "rank %d's handle holds no routing", rank);
    case EPF_FAULT_UNROUTED:
        return EPF_FAIL(EPF_ERROR_ARGUMENT,
                        "the handle holds no routing: the call that was to fill it failed or never "
                        "ran, or the handle's shape or group has changed, or the group was reset");
    case EPF_FAULT_CAPACITY:
        return EPF_FAIL(EPF_ERROR_CAPACITY,
                        "handle.capacity is %" PRId64 ", but the rows for rank %d need %" PRId64,
                        fault->second, group->comm.rank, fault->first);
    case EPF_FAULT_PEER_CAPACITY:
        return EPF_FAIL(EPF_ERROR_CAPACITY,
                        "rank %d's handle.capacity is too small for the rows that go there", rank);
    case EPF_FAULT_EXPERT_ID:
        return EPF_FAIL(EPF_ERROR_EXPERT_ID,
                        "token %" PRId64 " chose expert %" PRId64
                        ", which was dropped; an id must be from 0 to %d, or -1 for none",
                        fault->second, fault->first,
                        group->comm.experts + group->comm.identity_experts - 1);
    default:
        return EPF_FAIL(EPF_ERROR_EXPERT_ID,
                        "token %" PRId64 " has more experts set in the map than handle.topk; the "
                        "highest were dropped",
                        fault->second);
    }
}

// Reports the earliest fault of the kinds from `first` up to `end`. The later ones of those kinds
// mostly follow from it, and are cleared with it.
static epf_status take_earliest(epf_group *group, epf_fault_kind first, epf_fault_kind end) {
    epf_fault *faults = group->monitor->faults;
    uint64_t steps[EPF_FAULT_KINDS];
    epf_fault_kind earliest = end;
    for (epf_fault_kind kind = first; kind < end; kind++) {
        steps[kind] = __atomic_load_n(&faults[kind].step, __ATOMIC_ACQUIRE);
        if (steps[kind] && (earliest == end || steps[kind] < steps[earliest]))
            earliest = kind;
    }
    if (earliest == end)
        return EPF_OK;
    epf_status status = report(group, earliest);
    for (epf_fault_kind kind = first; kind < end; kind++)
        if (steps[kind] && !epf_fault_is_sticky(kind))
            __atomic_store_n(&faults[kind].step, 0, __ATOMIC_RELEASE);
    return status;
}

epf_status epf_group_take_failure(epf_group *group) {
    EPF_TRY(epf_require_member(group));
    EPF_TRY(take_earliest(group, EPF_FAULT_TIMEOUT, EPF_FAULT_PEER_REFUSED));
    return take_earliest(group, EPF_FAULT_PEER_REFUSED, EPF_FAULT_EXPERT_ID);
}

epf_status epf_group_check(epf_group *group) {
    EPF_REQUIRE(group, "group is NULL");
    EPF_TRY(epf_group_take_failure(group));
    return take_earliest(group, EPF_FAULT_EXPERT_ID, EPF_FAULT_KINDS);
}

epf_status epf_group_set_timeout(epf_group *group, double seconds) {
    int64_t ns = 0;
    EPF_REQUIRE(group, "group is NULL");
    EPF_TRY(epf_read_timeout("seconds", seconds, &ns));
    __atomic_store_n(&group->monitor->timeout_ns, (uint64_t)ns, __ATOMIC_RELAXED);
    return EPF_OK;
}

void epf_group_abort(epf_group *group) {
    if (group)
        __atomic_store_n(&group->monitor->aborted, 1, __ATOMIC_RELAXED);
}

bool epf_group_poll_abort(epf_group *group, int64_t now_ns, int64_t *asked_ns) {
    const epf_group_config *config = &group->config;
    if (config->interrupted && now_ns - *asked_ns >= ASKING_INTERVAL_NS) {
        *asked_ns = now_ns;
        if (config->interrupted(config->interrupted_context))
            epf_group_abort(group);
    }
    return __atomic_load_n(&group->monitor->aborted, __ATOMIC_RELAXED);
}

epf_status epf_group_wait_for_stream(epf_group *group, epf_stream stream) {
    if (!EPF_IS_GPU(group->device.backend))
        return EPF_OK;
    int64_t start = epf_now_ns(), asked = start;
    while (group->config.interrupted && epf_gpu_is_busy(stream) &&
           !epf_group_poll_abort(group, epf_now_ns(), &asked))
        if (epf_now_ns() - start >= POLLING_NS)
            epf_sleep_ns(NAP_NS);
    return epf_gpu_synchronize(stream);
}
