// Faults, and waits that keep the deadline.
#ifndef EPF_EXCHANGE_GPU_WAITS_CUH
#define EPF_EXCHANGE_GPU_WAITS_CUH

#include "exchange/gpu/block.cuh"

// The monitor is in host memory, across PCIe, so a wait reads it only this often.
constexpr uint64_t LOOK_INTERVAL_NS = 1 << 20;
// A wait counts its time as it goes, so that its end is not held up, and a short one costs nothing.
constexpr uint64_t COUNT_INTERVAL_NS = 10000;

// `broken` holds 1 + the kind of the first sticky fault.
EPF_DEVICE void break_group(const epf_comm *comm, epf_fault_kind kind) {
    atomicCAS(&epf_own_state(comm)->broken, 0u, 1u + kind);
}

// Any number of threads may report the same kind; the first of a step fills the record.
EPF_COLD void report_fault(const epf_comm *comm, uint64_t step, epf_fault_kind kind, int rank,
                           int64_t first, int64_t second) {
    if (epf_fault_is_sticky(kind))
        break_group(comm, kind);
    epf_fault *fault = &comm->monitor->faults[kind];
    if (atomicExch((unsigned long long *)&epf_own_state(comm)->reported[kind], step) == step ||
        load_acquire(&fault->step) != 0)
        return;
    fault->rank = rank;
    fault->first = first;
    fault->second = second;
    release_fence();
    store_relaxed(&fault->step, step);
}

EPF_DEVICE bool must_give_up(const epf_comm *comm, uint64_t step, int awaited, uint64_t waited_ns) {
    uint32_t broken = load_relaxed(&epf_own_state(comm)->broken);
    if (!broken && load_relaxed(&comm->monitor->aborted)) {
        report_fault(comm, step, EPF_FAULT_ABORTED, comm->rank, 0, 0);
        return true;
    }
    bool first_to_expire = !broken && waited_ns >= load_relaxed(&comm->monitor->timeout_ns);
    if (first_to_expire || broken == 1u + EPF_FAULT_TIMEOUT) {
        comm->monitor->silent[awaited] = 1;
        epf_peer_health_of(comm, awaited)->silent = 1;
        release_fence();
    }
    if (!first_to_expire)
        return broken != 0;
    // The other waits name their ranks at their next poll, before the host hears of the fault.
    break_group(comm, EPF_FAULT_TIMEOUT);
    for (uint64_t began = now_ns(); now_ns() - began < 2 * LOOK_INTERVAL_NS;)
        sleep_ns(LOOK_INTERVAL_NS / 8);
    report_fault(comm, step, EPF_FAULT_TIMEOUT, awaited, 0, 0);
    return true;
}

// Counts the time from `since` to `now`, but for what another thread's wait has counted.
EPF_DEVICE void count_waiting(epf_peer_health *health, uint64_t since, uint64_t now) {
    if (load_relaxed(&health->counted_until) + COUNT_INTERVAL_NS > now)
        return;
    uint64_t counted = atomicMax((unsigned long long *)&health->counted_until, now);
    if (counted < now)
        atomicAdd((unsigned long long *)&health->waited_ns, now - max(counted, since));
}

// `last` is when the wait last came here.
EPF_COLD bool may_wait_longer(const epf_comm *comm, uint64_t step, int awaited, uint64_t began,
                              uint64_t last, uint64_t now) {
    count_waiting(epf_peer_health_of(comm, awaited), began, now);
    return (now - began) / LOOK_INTERVAL_NS == (last - began) / LOOK_INTERVAL_NS ||
           !must_give_up(comm, step, awaited, now - began);
}

// Zero before a wait.
struct spin_state {
    uint64_t began, next_count;
};

// Called after each failed poll of a flag from rank `awaited`. False once the wait must end.
EPF_DEVICE bool keep_waiting(spin_state *wait, const epf_comm *comm, uint64_t step, int awaited) {
    uint64_t now = now_ns();
    if (now < wait->next_count)
        return true;
    uint64_t last = wait->next_count - COUNT_INTERVAL_NS;
    wait->next_count = now + COUNT_INTERVAL_NS;
    if (wait->began)
        return may_wait_longer(comm, step, awaited, wait->began, last, now);
    wait->began = now;
    return true;
}

// For a `source` whose summary of the step has been acquired. Rows that come by puts have no flags,
// since their summary follows them all.
template <bool ONE_NODE = false>
EPF_COLD bool await_late_row(const epf_comm *comm, const uint64_t *flag, uint64_t step,
                             int source) {
    if (!ONE_NODE && comm->nodes > 1 &&
        epf_mapped_segments(comm)[source] == epf_own_state(comm)->put_headers)
        return true;
    spin_state wait = {};
    while (load_acquire(flag) != step)
        if (!keep_waiting(&wait, comm, step, source))
            return false;
    return true;
}

#endif
