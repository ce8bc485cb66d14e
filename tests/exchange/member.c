// What a rank can do in any case: draw numbers, synchronise with its peers and report failures.
#include "harness.h"

#include "support/device.h"
#include "support/random.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

// One bug usually shows on every rank and in many arrays; these keep the log readable.
#define REPORTS_PER_ROUND 2
#define REPORTS_PER_JOB 12
#define FAILED_ROUNDS_PER_JOB 3

_Thread_local member me;

int64_t repetitions(int64_t nominal) {
    return epf_max((int64_t)((double)nominal * me.effort), 1);
}

int64_t draw(int64_t low, int64_t high) {
    return random_between(&me.random, low, high);
}

bool one_in(int count) {
    return draw(1, count) == 1;
}

int64_t sum_over_ranks(int64_t value) {
    int64_t values[MOST_TEST_RANKS] = {value};
    atomic_fetch_add_explicit(&me.shared->heartbeat, 1, memory_order_relaxed);
    if (me.ranks > 1)
        CHECK_THAT(me.bootstrap.allgather(me.bootstrap.context, &value, values, sizeof value) == 0,
                   "rank %d lost its peers: %s", me.rank, epf_last_error());
    int64_t sum = 0;
    for (int rank = 0; rank < me.ranks; rank++)
        sum += values[rank];
    return sum;
}

void barrier(void) {
    sum_over_ranks(0);
}

void quiesce(void) {
    device_sync(me.way->backend, me.stream);
    barrier();
}

bool worth_going_on(void) {
    int64_t trouble = sum_over_ranks(me.broken ? MOST_TEST_RANKS + 1 : me.fresh_failures > 0);
    me.fresh_failures = 0;
    me.failed_rounds += trouble > MOST_TEST_RANKS ? FAILED_ROUNDS_PER_JOB : trouble > 0;
    return me.failed_rounds < FAILED_ROUNDS_PER_JOB;
}

void pause_for(double seconds) {
    int64_t nanoseconds = (int64_t)(seconds * 1e9);
    nanosleep(&(struct timespec){nanoseconds / 1000000000, nanoseconds % 1000000000}, NULL);
}

void doing(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    // NOLINTNEXTLINE(clang-analyzer-valist.Uninitialized)
    vsnprintf(me.shared->doing[me.rank], TEXT_BYTES, format, arguments);
    va_end(arguments);
}

void report_failure(const char *file, int line, const char *format, ...) {
    if (me.fresh_failures++ >= REPORTS_PER_ROUND ||
        atomic_fetch_add(&me.shared->failures, 1) >= REPORTS_PER_JOB)
        return;
    char text[2 * TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments); // NOLINT(clang-analyzer-valist.Uninitialized)
    va_end(arguments);
    const char *context = me.fresh_failures == 1 ? me.shared->doing[me.rank] : "";
    const char *slash = strrchr(file, '/');
    printf("  %s, rank %d, %s:%d: %s%s%s\n", me.job, me.rank, slash ? slash + 1 : file, line, text,
           *context ? "\n      in " : "", context);
}

void expect_status(const char *file, int line, const char *what, epf_status got,
                   const char *message, epf_status wanted, const char *words) {
    if (!message)
        message = got == EPF_OK ? "" : epf_last_error();
    if (got != wanted) {
        report_failure(file, line, "%s gave '%s', not '%s': %s", what, epf_status_name(got),
                       epf_status_name(wanted), message);
        me.broken |= is_lasting(got);
    } else if (words && !strstr(message, words)) {
        report_failure(file, line, "the message of %s lacks '%s': %s", what, words, message);
    }
}
