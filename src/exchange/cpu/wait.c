// Faults, and the one way to wait: a short spin, then sleep, under the monitor's deadline.
#include "comm/system.h"
#include "exchange/cpu/step_ctx.h"

#include <sched.h>
#include <unistd.h>

// About what being put to sleep and woken costs.
#define SPIN_NS 50000
// The longest sleep. It also bounds the delay of an abort that rings just before the sleep begins.
#define NAP_NS 10000000
#define INTERRUPTION_NS 50000000

void epf_report(const epf_step_ctx *ctx, epf_fault_kind kind, int64_t rank, int64_t first,
                int64_t second) {
    // Released, so that a peer's host that sees it also sees whom we found silent.
    if (epf_fault_is_sticky(kind) && !epf_is_broken(ctx->comm))
        __atomic_store_n(&epf_own_state(ctx->comm)->broken, 1 + kind, __ATOMIC_RELEASE);
    epf_fault *fault = &ctx->comm->monitor->faults[kind];
    if (__atomic_load_n(&fault->step, __ATOMIC_ACQUIRE))
        return;
    fault->rank = rank;
    fault->first = first;
    fault->second = second;
    __atomic_store_n(&fault->step, ctx->counter.step, __ATOMIC_RELEASE);
}

typedef struct waiter {
    const epf_step_ctx *ctx;
    epf_condition condition;
    int64_t argument;
    int64_t began;
    int64_t asked; // when the config's `interrupted` last was
} waiter;

typedef struct core_counts {
    long online;
    long allowed; // to this thread
} core_counts;

static core_counts count_cores(void) {
    static _Thread_local core_counts known;
    if (!known.online) {
        cpu_set_t mask;
        known.online = sysconf(_SC_NPROCESSORS_ONLN);
        known.allowed = sched_getaffinity(0, sizeof mask, &mask) ? known.online : CPU_COUNT(&mask);
    }
    return known;
}

// A thread that is bound to few cores may have them to itself, or share them with the rank that it
// awaits. Yielding is cheap in the first case, and lets that rank run in the second.
static void relax(bool may_share_core) {
    if (may_share_core)
        sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static bool is_ready(const void *context, int source) {
    const waiter *wait = context;
    return wait->condition(wait->ctx, source, wait->argument) ||
           epf_is_masked(wait->ctx->comm, source);
}

static bool is_aborted(waiter *wait, int64_t now) {
    const epf_group_config *config = wait->ctx->step->config;
    uint64_t *aborted = &wait->ctx->comm->monitor->aborted;
    if (config->interrupted && now - wait->asked >= INTERRUPTION_NS) {
        wait->asked = now;
        if (config->interrupted(config->interrupted_context))
            __atomic_store_n(aborted, 1, __ATOMIC_RELAXED);
    }
    return __atomic_load_n(aborted, __ATOMIC_RELAXED);
}

// `awaited` counts as silent without another poll, so that a time-out always names a rank.
static void report_timeout(const waiter *wait, int awaited) {
    const epf_comm *comm = wait->ctx->comm;
    for (int source = 0; source < comm->ranks; source++) {
        bool silent = source == awaited || !is_ready(wait, source);
        comm->monitor->silent[source] = silent;
        __atomic_store_n(&epf_peer_health_of(comm, source)->silent, silent, __ATOMIC_RELAXED);
    }
    epf_report(wait->ctx, EPF_FAULT_TIMEOUT, awaited, 0, 0);
}

static bool await_source(waiter *wait, int source) {
    const epf_step_ctx *ctx = wait->ctx;
    core_counts cores = count_cores();
    // With more ranks than cores, a spinning rank holds the core that the awaited one needs.
    int64_t spin = ctx->comm->ranks <= cores.online ? SPIN_NS : 0;
    uint64_t *total = &epf_peer_health_of(ctx->comm, source)->waited_ns;
    uint64_t earlier = __atomic_load_n(total, __ATOMIC_RELAXED);
    for (;;) {
        // The time is read before the poll, so that being descheduled between them is no time-out.
        int64_t now = epf_now_ns();
        uint64_t waited = (uint64_t)(now - wait->began);
        __atomic_store_n(total, earlier + waited, __ATOMIC_RELAXED);
        if (is_ready(wait, source))
            return true;
        if (now - wait->began < spin) {
            relax(ctx->comm->ranks > cores.allowed);
            continue;
        }
        // Only the ranks that mask this one break it in the middle of a wait.
        if (is_aborted(wait, now) || epf_is_broken(ctx->comm)) {
            epf_report(ctx, EPF_FAULT_ABORTED, ctx->comm->rank, 0, 0);
            return false;
        }
        uint64_t allowed = __atomic_load_n(&ctx->comm->monitor->timeout_ns, __ATOMIC_RELAXED);
        if (waited >= allowed) {
            report_timeout(wait, source);
            return false;
        }
        int64_t nap = allowed - waited < NAP_NS ? (int64_t)(allowed - waited) : NAP_NS;
        epf_link_sleep(ctx->step, source, nap, is_ready, wait);
    }
}

bool epf_await(const epf_step_ctx *ctx, epf_condition condition, int64_t argument) {
    if (epf_is_broken(ctx->comm))
        return false;
    waiter wait = {.ctx = ctx, .condition = condition, .argument = argument};
    for (int nth = 0; nth < ctx->comm->ranks; nth++) {
        int source = epf_nth_peer(ctx->comm, nth);
        if (is_ready(&wait, source))
            continue;
        if (!wait.began)
            wait.began = wait.asked = epf_now_ns();
        if (!await_source(&wait, source))
            return false;
    }
    return true;
}
