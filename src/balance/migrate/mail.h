// An all-gather between the ranks' threads that rides on their steps, for both back ends.
//
// A thread posts a numbered letter. The end of a step puts it into the rank's report, which the
// next steps' routing carries to all ranks. The step in which all reports hold that number delivers
// the letters to every thread. All ranks see the same reports, so that is the same step everywhere,
// and if the letters are votes for a switch of plans, it is the step after which all switch.
//
// A rank whose routing failed sees no reports in that step, and catches up in the next. So a report
// keeps its letter until it is *settled*: until all reports say that it has been delivered.
#ifndef EPF_BALANCE_MIGRATE_MAIL_H
#define EPF_BALANCE_MIGRATE_MAIL_H

#include "balance/route/state.h"

#include <epflow/rebalancer.h>

#ifdef __CUDACC__
#include "device/ptx.cuh"
#endif

// Callers learn it from epf_rebalancer_info, so it may change between versions.
#define EPF_REPORT_WORDS 264
#define EPF_LETTER_WORDS (EPF_REPORT_WORDS - 4)

typedef struct epf_letter {
    uint32_t votes_to_switch;
    uint32_t words[EPF_LETTER_WORDS];
} epf_letter;

// What the exchange carries. Letters are numbered from 1, modulo 2^32.
typedef struct epf_report {
    uint32_t present; // 1; a routing that failed gives zeros
    uint32_t posted;
    uint32_t delivered;
    epf_letter letter;
} epf_report;

// In host memory that the device maps, so the thread needs no device call to use it.
typedef struct epf_mailbox {
    // The thread releases `posted` after `letter`; the end of a step acquires it.
    uint64_t posted;
    epf_letter letter;
    // Any host thread sets these and the end of a step reads them, relaxed: they guard no data.
    uint64_t dead[EPF_MAX_RANKS / 64];

    // The end of a step writes the rest, and host threads acquire it. `delivered` is released after
    // `inbox` and `switched`, which holds the latest letter that made a switch.
    uint64_t delivered, switched, settled;
    uint64_t steps, counted_steps, reported_steps;
} epf_mailbox;

// In the back end's memory, and used only in stream order.
typedef struct epf_desk {
    uint64_t posted, settled;
    uint64_t reported_steps;
    epf_report report;
} epf_desk;

// Addresses as the back end's work uses them.
typedef struct epf_mail {
    int32_t rank, ranks;
    epf_mailbox *box;
    epf_letter *inbox; // [ranks], beside `box`
    epf_desk *desk;
    const epf_report *reports; // [ranks], or NULL: those of the step in hand
    epf_balancer_control *control;
} epf_mail;

#ifdef __CUDACC__
#define EPF_MAIL_WORK EPF_DEVICE

EPF_DEVICE bool epf_mail_all(bool holds) {
    return __syncthreads_and(holds);
}

EPF_DEVICE uint64_t epf_mail_acquire(const uint64_t *word) {
    return load_acquire(word);
}

EPF_DEVICE void epf_mail_release(uint64_t *word, uint64_t value) {
    release_fence();
    store_relaxed(word, value);
}

EPF_DEVICE void epf_mail_publish(uint64_t *word, uint64_t value) {
    store_relaxed(word, value);
}
#else
#define EPF_MAIL_WORK EPF_INLINE

EPF_INLINE bool epf_mail_all(bool holds) {
    return holds;
}

EPF_INLINE uint64_t epf_mail_acquire(const uint64_t *word) {
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

EPF_INLINE void epf_mail_release(uint64_t *word, uint64_t value) {
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
}

// For a word that tells only of earlier calls' work, which on CUDA is complete without a fence.
EPF_INLINE void epf_mail_publish(uint64_t *word, uint64_t value) {
    epf_mail_release(word, value);
}
#endif

EPF_MAIL_WORK bool epf_mail_is_dead(const epf_mailbox *box, int rank) {
    return epf_mail_acquire(&box->dead[rank / 64]) >> rank % 64 & 1;
}

// Below, `threads` threads make each call together, and epf_mail_all is also their barrier.

EPF_MAIL_WORK void epf_mail_deliver(const epf_mail *mail, uint64_t number, int thread,
                                    int threads) {
    bool arrived = true, switches = true;
    for (int rank = thread; rank < mail->ranks; rank += threads) {
        const epf_report *report = &mail->reports[rank];
        bool here = report->present && report->posted == (uint32_t)number;
        if ((here && report->letter.votes_to_switch) || epf_mail_is_dead(mail->box, rank))
            continue;
        arrived = arrived && here;
        switches = false;
    }
    if (!epf_mail_all(arrived))
        return;
    for (int at = thread; at < mail->ranks * EPF_LETTER_WORDS; at += threads)
        mail->inbox[at / EPF_LETTER_WORDS].words[at % EPF_LETTER_WORDS] =
            mail->reports[at / EPF_LETTER_WORDS].letter.words[at % EPF_LETTER_WORDS];
    switches = epf_mail_all(switches);
    if (thread != 0)
        return;
    mail->desk->report.delivered = (uint32_t)number;
    if (switches) {
        // Due at once: the balancer ends the step next. The thread staged before it voted.
        epf_mail_publish((uint64_t *)&mail->control->switch_step, 0);
        epf_mail_publish(&mail->box->switched, number);
    }
    epf_mail_release(&mail->box->delivered, number);
}

EPF_MAIL_WORK bool epf_mail_settle(const epf_mail *mail, uint64_t number, int thread, int threads) {
    bool known = true;
    for (int rank = thread; rank < mail->ranks; rank += threads) {
        const epf_report *report = &mail->reports[rank];
        known = known && ((report->present && report->delivered == (uint32_t)number) ||
                          epf_mail_is_dead(mail->box, rank));
    }
    known = epf_mail_all(known);
    if (known && thread == 0) {
        mail->desk->settled = number;
        epf_mail_publish(&mail->box->settled, number);
    }
    return known;
}

EPF_MAIL_WORK void epf_mail_collect(const epf_mail *mail, uint64_t number, int thread,
                                    int threads) {
    if (!epf_mail_all(thread != 0 || epf_mail_acquire(&mail->box->posted) == number))
        return;
    const volatile epf_letter *letter = &mail->box->letter;
    epf_report *report = &mail->desk->report;
    for (int at = thread; at < EPF_LETTER_WORDS; at += threads)
        report->letter.words[at] = letter->words[at];
    if (thread == 0) {
        report->letter.votes_to_switch = letter->votes_to_switch;
        report->posted = (uint32_t)number;
        mail->desk->posted = number;
    }
}

// Comes just before the balancer's end of the step.
EPF_MAIL_WORK void epf_mail_end_step(const epf_mail *mail, int thread, int threads) {
    epf_desk *desk = mail->desk;
    uint64_t posted = desk->posted;
    bool delivered = desk->report.delivered == (uint32_t)posted;
    bool settled = desk->settled == posted;
    bool reported = epf_mail_all(mail->reports && mail->reports[mail->rank].present);
    if (reported && !delivered)
        epf_mail_deliver(mail, posted, thread, threads);
    else if (reported && (settled || epf_mail_settle(mail, posted, thread, threads)))
        epf_mail_collect(mail, posted + 1, thread, threads);
    if (thread == 0) {
        const epf_balancer_control *control = mail->control;
        desk->reported_steps += reported;
        epf_mail_publish(&mail->box->reported_steps, desk->reported_steps);
        epf_mail_publish(&mail->box->counted_steps,
                         (uint64_t)control->counted_steps + !control->paused);
        epf_mail_publish(&mail->box->steps, (uint64_t)control->step + 1);
    }
}

#endif
