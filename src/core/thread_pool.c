#include "core/thread_pool.h"

#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#define MAX_WORKERS 255
// About what waking a thread costs. It also spans the gap between the steps of one call.
#define SPIN_NS 50000

typedef struct job {
    epf_task *task;
    const void *context;
    int64_t count;
    fenv_t environment;
    // The next index. All of the job's threads add to it, relaxed: the pool's lock orders the data.
    _Atomic int64_t next;
} job;

static struct {
    // A caller sets it with acquire to own the pool, and clears it with release. The next three
    // fields are the owner's.
    atomic_bool owned;
    int workers;
    pthread_t threads[MAX_WORKERS];
    cpu_set_t affinity;

    // Guards the rest. The two counters are also polled without it, relaxed, by a thread that then
    // takes it and looks again.
    pthread_mutex_t lock;
    pthread_cond_t posted, finished;
    job *job;
    bool stopping;
    atomic_int wanted; // workers that may still join: the owner sets it, and each that joins counts
    atomic_int active; // workers in the job: they write it, and the owner awaits 0
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER,
          .posted = PTHREAD_COND_INITIALIZER,
          .finished = PTHREAD_COND_INITIALIZER};

static pthread_once_t fork_handler_once = PTHREAD_ONCE_INIT;
static bool has_fork_handler; // written in that once, and read after it

static void run_job(job *self) {
    int64_t index;
    while ((index = atomic_fetch_add_explicit(&self->next, 1, memory_order_relaxed)) < self->count)
        self->task(self->context, index);
}

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

// Polls for a short while, until `counter` is zero or is not, as asked.
static void spin(const atomic_int *counter, bool until_zero) {
    int64_t end = now_ns() + SPIN_NS;
    while ((atomic_load_explicit(counter, memory_order_relaxed) == 0) != until_zero &&
           now_ns() < end) {
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
    }
}

// NULL when the worker is to end.
static job *join_job(void) {
    spin(&pool.wanted, false);
    pthread_mutex_lock(&pool.lock);
    while (pool.wanted == 0 && !pool.stopping)
        pthread_cond_wait(&pool.posted, &pool.lock);
    job *joined = pool.job;
    if (joined) {
        pool.wanted--;
        pool.active++;
    }
    pthread_mutex_unlock(&pool.lock);
    return joined;
}

static void *work(void *unused) {
    for (job *joined; (joined = join_job());) {
        fesetenv(&joined->environment);
        run_job(joined);
        pthread_mutex_lock(&pool.lock);
        pool.wanted = 0; // no task is left
        if (--pool.active == 0)
            pthread_cond_signal(&pool.finished);
        pthread_mutex_unlock(&pool.lock);
    }
    return unused;
}

// The child of a fork has none of the other threads, whatever they held.
static void reset_in_child(void) {
    pthread_mutex_init(&pool.lock, NULL);
    pthread_cond_init(&pool.posted, NULL);
    pthread_cond_init(&pool.finished, NULL);
    pool.workers = 0;
    pool.wanted = 0;
    pool.active = 0;
    pool.job = NULL;
    pool.owned = false;
}

static void add_fork_handler(void) {
    has_fork_handler = pthread_atfork(NULL, NULL, reset_in_child) == 0;
}

static bool own_pool(void) {
    return !atomic_exchange_explicit(&pool.owned, true, memory_order_acquire);
}

// Workers must not outlive their code when the library is unloaded. The pool stays owned, so later
// callers work alone.
__attribute__((destructor)) static void stop_workers(void) {
    if (!own_pool())
        return;
    pthread_mutex_lock(&pool.lock);
    pool.stopping = true;
    pthread_cond_broadcast(&pool.posted);
    pthread_mutex_unlock(&pool.lock);
    for (; pool.workers > 0; pool.workers--)
        pthread_join(pool.threads[pool.workers - 1], NULL);
}

static void start_workers(int count, const cpu_set_t *affinity) {
    if (!CPU_EQUAL(affinity, &pool.affinity)) {
        pool.affinity = *affinity;
        for (int at = 0; at < pool.workers; at++)
            (void)pthread_setaffinity_np(pool.threads[at], sizeof *affinity, affinity);
    }
    if (pool.workers >= count)
        return;
    // A thread inherits the signal mask, and signals are for the application's threads.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (pool.workers < count && !pthread_create(&pool.threads[pool.workers], NULL, work, NULL))
        (void)pthread_setname_np(pool.threads[pool.workers++], "epflow-worker");
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

// The owner waits only for workers that are inside a task, never for one to wake.
static void share_job(job *shared, int workers) {
    fegetenv(&shared->environment);
    pthread_mutex_lock(&pool.lock);
    pool.job = shared;
    pool.wanted = workers;
    pthread_mutex_unlock(&pool.lock);
    for (int at = 0; at < workers; at++)
        pthread_cond_signal(&pool.posted);

    run_job(shared);

    spin(&pool.active, true);
    pthread_mutex_lock(&pool.lock);
    pool.wanted = 0;
    pool.job = NULL;
    while (pool.active > 0)
        pthread_cond_wait(&pool.finished, &pool.lock);
    pthread_mutex_unlock(&pool.lock);
}

void epf_run_tasks(epf_task *task, const void *context, int64_t count, int64_t threads) {
    job self = {.task = task, .context = context, .count = count};
    cpu_set_t affinity;
    int workers = (int)epf_min(epf_min(threads, count) - 1, MAX_WORKERS);
    if (workers > 0) {
        pthread_once(&fork_handler_once, add_fork_handler);
        bool usable = has_fork_handler && sched_getaffinity(0, sizeof affinity, &affinity) == 0;
        workers = usable ? (int)epf_min(workers, CPU_COUNT(&affinity) - 1) : 0;
    }
    if (workers <= 0 || !own_pool()) {
        run_job(&self);
        return;
    }
    // A caller cancelled in its wait would leave the workers a job on a stack that is gone.
    int cancel_state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    start_workers(workers, &affinity);
    share_job(&self, (int)epf_min(workers, pool.workers));
    atomic_store_explicit(&pool.owned, false, memory_order_release);
    pthread_setcancelstate(cancel_state, NULL);
}
