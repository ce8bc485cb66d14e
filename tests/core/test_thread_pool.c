// The pool of worker threads.
#include "check.h"
#include "core/thread_pool.h"

#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define TASKS 50
#define CALLERS 4

static void count_run(const void *context, int64_t index) {
    ((int *)context)[index]++;
    if (index % 16 == 0)
        sched_yield();
}

static void *run_jobs(void *unused) {
    for (int job = 0; job < 100; job++) {
        int runs[TASKS] = {0}, count = job % TASKS;
        epf_run_tasks(count_run, runs, count, job % 7);
        for (int at = 0; at < TASKS; at++)
            CHECK(runs[at] == (at < count));
    }
    return unused;
}

static void every_task_runs_once_for_many_callers(void) {
    pthread_t callers[CALLERS];
    for (int at = 0; at < CALLERS; at++)
        CHECK(pthread_create(&callers[at], NULL, run_jobs, NULL) == 0);
    for (int at = 0; at < CALLERS; at++)
        pthread_join(callers[at], NULL);
}

typedef struct worker_report {
    pthread_t caller;
    atomic_int started; // each of the two tasks adds one, and waits for the other
    int workers, rounding;
    bool blocks_signals;
} worker_report;

static void report_worker(const void *context, int64_t index) {
    (void)index;
    worker_report *report = (worker_report *)context;
    report->started++;
    for (time_t end = time(NULL) + 30; report->started < 2 && time(NULL) < end;)
        sched_yield();
    if (pthread_equal(pthread_self(), report->caller))
        return;
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, NULL, &blocked);
    report->workers++;
    report->rounding = fegetround();
    report->blocks_signals = sigismember(&blocked, SIGINT);
}

static void check_a_worker(int rounding) {
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0 || CPU_COUNT(&allowed) < 2)
        return;
    worker_report report = {.caller = pthread_self()};
    fesetround(rounding);
    epf_run_tasks(report_worker, &report, 2, 2);
    fesetround(FE_TONEAREST);
    CHECK(report.workers == 1 && report.rounding == rounding && report.blocks_signals);
}

static void workers_round_as_the_caller_and_take_no_signals(void) {
    check_a_worker(FE_UPWARD);
    check_a_worker(FE_TONEAREST);
}

static void a_forked_child_starts_its_own_workers(void) {
// The thread sanitizer ends a child that starts threads.
#ifndef __SANITIZE_THREAD__
    check_a_worker(FE_TONEAREST);
    int status;
    pid_t child = fork();
    if (child == 0) {
        alarm(60);
        check_a_worker(FE_TONEAREST);
        _exit(0);
    }
    CHECK(child > 0 && waitpid(child, &status, 0) == child && status == 0);
#endif
}

int main(int argc, char **argv) {
    static const test_case cases[] = {CASE(every_task_runs_once_for_many_callers),
                                      CASE(workers_round_as_the_caller_and_take_no_signals),
                                      CASE(a_forked_child_starts_its_own_workers)};
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
