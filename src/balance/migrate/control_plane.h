// An all-gather between the ranks' background threads, piggybacked on steps, for both back ends.
//
// A thread posts a numbered message. The end of a step puts it into the rank's report, which the
// next steps' routing carries to all ranks. The step in which all reports hold that number delivers
// the messages to every thread. All ranks see the same reports, so it is the same step everywhere,
// and if the messages are votes for a switch of plans, it is the step after which all switch.
//
// A rank whose routing failed sees no reports in that step, and catches up in the next. So a report
// keeps its message until it is acknowledged: until all reports say that it has been delivered.
#ifndef EPF_BALANCE_MIGRATE_CONTROL_PLANE_H
#define EPF_BALANCE_MIGRATE_CONTROL_PLANE_H

#include "balance/route/state.h"

#include <epflow/rebalancer.h>

#if defined(__CUDACC__) || defined(__HIP__)
#include "device/ptx.cuh"
#endif

// Callers learn it from epf_rebalancer_info, so it may change between versions.
#define EPF_REPORT_WORDS 264
#define EPF_CONTROL_WORDS (EPF_REPORT_WORDS - 4)

typedef struct epf_control_message {
    uint32_t votes_to_switch;
    uint32_t words[EPF_CONTROL_WORDS];
} epf_control_message;

// What the exchange carries. Messages are numbered from 1, modulo 2^32.
typedef struct epf_step_report {
    uint32_t present; // 1; a routing that failed gives zeros
    uint32_t posted;
    uint32_t delivered;
    epf_control_message message;
} epf_step_report;

// In host memory that the device maps, so the thread needs no device call to use it.
typedef struct epf_control_shared {
    // The thread releases `posted` after `message`; the end of a step acquires it.
    uint64_t posted;
    epf_control_message message;
    // Any host thread sets these and the end of a step reads them, relaxed: they guard no data.
    uint64_t dead[EPF_MAX_RANKS / 64];

    // The end of a step writes the rest, and host threads acquire it. `delivered` is released after
    // `received` and `switched`, which holds the latest message that made a switch.
    uint64_t delivered, switched, acknowledged;
    uint64_t steps, counted_steps, reported_steps;
} epf_control_shared;

// In the back end's memory, and used only in stream order.
typedef struct epf_control_state {
    uint64_t posted, acknowledged;
    uint64_t reported_steps;
    epf_step_report report;
} epf_control_state;

// Addresses as the back end's work uses them.
typedef struct epf_control_plane {
    int32_t rank, ranks;
    epf_control_shared *shared;
    epf_control_message *received; // [ranks], beside `shared`
    epf_control_state *state;
    const epf_step_report *reports; // [ranks], or NULL: the current step's
    epf_balancer_control *balancer;
} epf_control_plane;

#if defined(__CUDACC__) || defined(__HIP__)
#define EPF_CONTROL_WORK EPF_DEVICE

EPF_DEVICE bool epf_control_all(bool holds) {
    return __syncthreads_and(holds);
}

EPF_DEVICE uint64_t epf_control_acquire(const uint64_t *word) {
    return load_acquire(word);
}

EPF_DEVICE void epf_control_release(uint64_t *word, uint64_t value) {
    release_fence();
    store_relaxed(word, value);
}

EPF_DEVICE void epf_control_publish(uint64_t *word, uint64_t value) {
    store_relaxed(word, value);
}
#else
#define EPF_CONTROL_WORK EPF_INLINE

EPF_INLINE bool epf_control_all(bool holds) {
    return holds;
}

EPF_INLINE uint64_t epf_control_acquire(const uint64_t *word) {
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

EPF_INLINE void epf_control_release(uint64_t *word, uint64_t value) {
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
}

// For a word that tells only of earlier calls' work, which on CUDA is complete without a fence.
EPF_INLINE void epf_control_publish(uint64_t *word, uint64_t value) {
    epf_control_release(word, value);
}
#endif

EPF_CONTROL_WORK bool epf_control_is_dead(const epf_control_shared *shared, int rank) {
    return epf_control_acquire(&shared->dead[rank / 64]) >> rank % 64 & 1;
}

// Below, `threads` threads make each call together, and epf_control_all is also their barrier.

EPF_CONTROL_WORK void epf_control_deliver(const epf_control_plane *plane, uint64_t number,
                                          int thread, int threads) {
    bool arrived = true, switches = true;
    for (int rank = thread; rank < plane->ranks; rank += threads) {
        const epf_step_report *report = &plane->reports[rank];
        bool here = report->present && report->posted == (uint32_t)number;
        if ((here && report->message.votes_to_switch) || epf_control_is_dead(plane->shared, rank))
            continue;
        arrived = arrived && here;
        switches = false;
    }
    if (!epf_control_all(arrived))
        return;
    for (int at = thread; at < plane->ranks * EPF_CONTROL_WORDS; at += threads)
        plane->received[at / EPF_CONTROL_WORDS].words[at % EPF_CONTROL_WORDS] =
            plane->reports[at / EPF_CONTROL_WORDS].message.words[at % EPF_CONTROL_WORDS];
    switches = epf_control_all(switches);
    if (thread != 0)
        return;
    plane->state->report.delivered = (uint32_t)number;
    if (switches) {
        // Due at once: the balancer ends the step next. The thread staged before it voted.
        epf_control_publish((uint64_t *)&plane->balancer->switch_step, 0);
        epf_control_publish(&plane->shared->switched, number);
    }
    epf_control_release(&plane->shared->delivered, number);
}

EPF_CONTROL_WORK bool epf_control_acknowledge(const epf_control_plane *plane, uint64_t number,
                                              int thread, int threads) {
    bool known = true;
    for (int rank = thread; rank < plane->ranks; rank += threads) {
        const epf_step_report *report = &plane->reports[rank];
        known = known && ((report->present && report->delivered == (uint32_t)number) ||
                          epf_control_is_dead(plane->shared, rank));
    }
    known = epf_control_all(known);
    if (known && thread == 0) {
        plane->state->acknowledged = number;
        epf_control_publish(&plane->shared->acknowledged, number);
    }
    return known;
}

EPF_CONTROL_WORK void epf_control_take_next(const epf_control_plane *plane, uint64_t number,
                                            int thread, int threads) {
    if (!epf_control_all(thread != 0 || epf_control_acquire(&plane->shared->posted) == number))
        return;
    const volatile epf_control_message *message = &plane->shared->message;
    epf_step_report *report = &plane->state->report;
    for (int at = thread; at < EPF_CONTROL_WORDS; at += threads)
        report->message.words[at] = message->words[at];
    if (thread == 0) {
        report->message.votes_to_switch = message->votes_to_switch;
        report->posted = (uint32_t)number;
        plane->state->posted = number;
    }
}

// What the end of a step finds. No load of it depends on another.
typedef struct epf_control_view {
    uint64_t posted, reported_steps;
    bool delivered, acknowledged, reported;
} epf_control_view;

EPF_CONTROL_WORK epf_control_view epf_control_look(const epf_control_plane *plane) {
    const epf_control_state *state = plane->state;
    bool reported = plane->reports && plane->reports[plane->rank].present;
    epf_control_view view = {state->posted, state->reported_steps + reported,
                             state->report.delivered == (uint32_t)state->posted,
                             state->acknowledged == state->posted, reported};
    return view;
}

// `seen_posted` is any earlier reading of `shared->posted`. A later message waits a step.
EPF_CONTROL_WORK bool epf_control_has_work(epf_control_view view, uint64_t seen_posted) {
    return view.reported && (!view.acknowledged || seen_posted == view.posted + 1);
}

// Follows a barrier after the look, and comes just before the balancer advances the step.
EPF_CONTROL_WORK void epf_control_pass_messages(const epf_control_plane *plane,
                                                epf_control_view view, int thread, int threads) {
    if (!view.delivered)
        epf_control_deliver(plane, view.posted, thread, threads);
    else if (view.acknowledged || epf_control_acknowledge(plane, view.posted, thread, threads))
        epf_control_take_next(plane, view.posted + 1, thread, threads);
}

// One thread calls it, with the balancer's counts as they are after this step.
EPF_CONTROL_WORK void epf_control_publish_steps(const epf_control_plane *plane,
                                                epf_control_view view, int64_t steps,
                                                int64_t counted_steps) {
    plane->state->reported_steps = view.reported_steps;
    epf_control_publish(&plane->shared->reported_steps, view.reported_steps);
    epf_control_publish(&plane->shared->counted_steps, (uint64_t)counted_steps);
    epf_control_publish(&plane->shared->steps, (uint64_t)steps);
}

#endif
