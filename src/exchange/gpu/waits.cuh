// Faults, and waits that keep the deadline.
#ifndef EPF_EXCHANGE_GPU_WAITS_CUH
#define EPF_EXCHANGE_GPU_WAITS_CUH

#include "exchange/gpu/block.cuh"

// The watch is across the bus, so a wait looks at it only this often.
constexpr uint64_t LOOK_INTERVAL_NS = 1 << 20;
// A wait counts its time as it goes, so that its end is not held up, and a short one costs nothing.
constexpr uint64_t COUNT_INTERVAL_NS = 10000;

EPF_DEVICE epf_state *own_state(const epf_world *world) {
    return epf_state_of(world->segment);
}

// `broken` holds 1 + the kind of the first sticky fault.
EPF_DEVICE void break_group(const epf_world *world, epf_fault_kind kind) {
    atomicCAS(&own_state(world)->broken, 0u, 1u + kind);
}

// Any number of threads may report the same kind; the first of a step fills the record.
EPF_COLD void report_fault(const epf_world *world, uint64_t step, epf_fault_kind kind, int rank,
                           int64_t first, int64_t second) {
    if (epf_fault_is_sticky(kind))
        break_group(world, kind);
    epf_fault *fault = &world->watch->faults[kind];
    if (atomicExch((unsigned long long *)&own_state(world)->reported[kind], step) == step ||
        load_acquire(&fault->step) != 0)
        return;
    fault->rank = rank;
    fault->first = first;
    fault->second = second;
    release_fence();
    store_relaxed(&fault->step, step);
}

EPF_DEVICE bool must_give_up(const epf_world *world, uint64_t step, int awaited,
                             uint64_t waited_ns) {
    uint32_t broken = load_relaxed(&own_state(world)->broken);
    if (!broken && load_relaxed(&world->watch->aborted)) {
        report_fault(world, step, EPF_FAULT_ABORTED, world->rank, 0, 0);
        return true;
    }
    bool first_to_expire = !broken && waited_ns >= load_relaxed(&world->watch->timeout_ns);
    if (first_to_expire || broken == 1u + EPF_FAULT_TIMEOUT) {
        world->watch->silent[awaited] = 1;
        epf_vigil_of(world, awaited)->silent = 1;
        release_fence();
    }
    if (!first_to_expire)
        return broken != 0;
    // The other waits name their ranks at their next look, before the host hears of the fault.
    break_group(world, EPF_FAULT_TIMEOUT);
    for (uint64_t began = now_ns(); now_ns() - began < 2 * LOOK_INTERVAL_NS;)
        sleep_ns(LOOK_INTERVAL_NS / 8);
    report_fault(world, step, EPF_FAULT_TIMEOUT, awaited, 0, 0);
    return true;
}

// Counts the time from `since` to `now`, but for what another thread's wait has counted.
EPF_DEVICE void count_waiting(epf_vigil *vigil, uint64_t since, uint64_t now) {
    if (load_relaxed(&vigil->counted_until) + COUNT_INTERVAL_NS > now)
        return;
    uint64_t counted = atomicMax((unsigned long long *)&vigil->counted_until, now);
    if (counted < now)
        atomicAdd((unsigned long long *)&vigil->waited_ns, now - max(counted, since));
}

// `last` is when the wait last came here.
EPF_COLD bool may_wait_longer(const epf_world *world, uint64_t step, int awaited, uint64_t began,
                              uint64_t last, uint64_t now) {
    count_waiting(epf_vigil_of(world, awaited), began, now);
    return (now - began) / LOOK_INTERVAL_NS == (last - began) / LOOK_INTERVAL_NS ||
           !must_give_up(world, step, awaited, now - began);
}

// Zero before a wait.
struct patience {
    uint64_t began, next_count;
};

// Called each time that a flag of `awaited` is found not to be there yet.
EPF_DEVICE bool keep_waiting(patience *wait, const epf_world *world, uint64_t step, int awaited) {
    uint64_t now = now_ns();
    if (now < wait->next_count)
        return true;
    uint64_t last = wait->next_count - COUNT_INTERVAL_NS;
    wait->next_count = now + COUNT_INTERVAL_NS;
    if (wait->began)
        return may_wait_longer(world, step, awaited, wait->began, last, now);
    wait->began = now;
    return true;
}

EPF_COLD bool await_late_row(const epf_world *world, const uint64_t *flag, uint64_t step,
                             int source) {
    patience wait = {};
    while (load_acquire(flag) != step)
        if (!keep_waiting(&wait, world, step, source))
            return false;
    return true;
}

#endif
