// The emulator passes small kernels that are right, and fails each of them with a fault planted.
#include "check.h"
#include "planted.h"
#include "support/device.h"
#include "support/random.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define GPU EPF_BACKEND_CUDA
#define BLOCKS 8
#define GRID_THREADS (BLOCKS * PLANTED_THREADS)
#define MESSAGES 1000

static void check_counts(planted_fault fault) {
    static int32_t values[GRID_THREADS], counts[GRID_THREADS], wanted[BLOCKS];
    uint64_t seed = 1;
    for (int at = 0; at < GRID_THREADS; at++) {
        values[at] = (int32_t)random_between(&seed, 0, 100);
        wanted[at / PLANTED_THREADS] += values[at] & 1;
    }
    int32_t *input = device_alloc(GPU, sizeof values), *output = device_alloc(GPU, sizeof counts);
    device_copy(GPU, input, values, sizeof values, NULL);
    CHECK_OK(launch_count_odd(fault, BLOCKS, input, output, NULL));
    device_copy(GPU, counts, output, sizeof counts, NULL);
    for (int at = 0; at < GRID_THREADS; at++)
        CHECK_THAT(counts[at] == wanted[at / PLANTED_THREADS], "thread %d has a wrong count", at);
}

// The receiver comes first, so the two kernels must run together.
static void check_messages(planted_fault fault) {
    static uint64_t payloads[MESSAGES];
    epf_stream sender = device_stream_create(GPU), receiver = device_stream_create(GPU);
    planted_message *messages = device_alloc(GPU, MESSAGES * sizeof *messages);
    uint64_t *output = device_alloc(GPU, sizeof payloads);
    device_fill(GPU, messages, 0, MESSAGES * sizeof *messages, NULL);
    for (int at = 0; at < MESSAGES; at++) {
        CHECK_OK(launch_receive(messages + at, output + at, receiver));
        CHECK_OK(launch_send(fault, messages + at, 7 + (uint64_t)at, sender));
        device_sync(GPU, receiver);
    }
    device_copy(GPU, payloads, output, sizeof payloads, NULL);
    for (int at = 0; at < MESSAGES; at++)
        CHECK_THAT(payloads[at] == 7 + (uint64_t)at, "message %d has a wrong payload", at);
}

static void print_order(planted_fault fault) {
    static int32_t order[1 + GRID_THREADS];
    int32_t *output = device_alloc(GPU, sizeof order);
    device_fill(GPU, output, 0, sizeof order, NULL);
    CHECK_OK(launch_note_order(BLOCKS, output, NULL));
    device_copy(GPU, order, output, sizeof order, NULL);
    CHECK(fault == NO_FAULT && order[0] == GRID_THREADS);
    for (int at = 1; at <= GRID_THREADS; at++)
        fprintf(stderr, "%d ", order[at]);
}

typedef struct outcome {
    bool passed;
    char report[1 << 15];
} outcome;

// In a process of its own, since a failure ends it.
static outcome run(void (*work)(planted_fault), planted_fault fault, const char *seed) {
    outcome result = {0};
    FILE *errors = tmpfile();
    CHECK(errors);
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        dup2(fileno(errors), STDERR_FILENO);
        setenv("EPFLOW_EMULATED_SEED", seed, 1);
        work(fault);
        _exit(0);
    }
    int status = 0;
    CHECK(waitpid(child, &status, 0) == child);
    rewind(errors);
    result.report[fread(result.report, 1, sizeof result.report - 1, errors)] = 0;
    fclose(errors);
    result.passed = status == 0;
    return result;
}

// With each of a few seeds, `work` fails with `words`, or passes if they are NULL.
static void expect(void (*work)(planted_fault), planted_fault fault, const char *words) {
    static const char *const seeds[] = {"1", "2"};
    for (size_t at = 0; at < EPF_COUNT_OF(seeds); at++) {
        outcome got = run(work, fault, seeds[at]);
        CHECK_THAT(words ? !got.passed && strstr(got.report, words) : got.passed,
                   "with fault %d and seed %s, the report should have '%s':\n%s", (int)fault,
                   seeds[at], words ? words : "", got.report);
    }
}

static void right_kernels_pass(void) {
    expect(check_counts, NO_FAULT, NULL);
    expect(check_messages, NO_FAULT, NULL);
}

static void a_lane_assumption_fails_at_64_lanes(void) {
    expect(check_counts, LANE_ASSUMPTION, planted_lanes == 64 ? "a wrong count" : NULL);
}

static void a_dropped_barrier_gives_wrong_results(void) {
    expect(check_counts, DROPPED_BARRIER, "a wrong count");
    expect(check_counts, DROPPED_WARP_SYNC, "a wrong count");
}

static void a_barrier_or_shuffle_that_some_skip_is_reported(void) {
    expect(check_counts, BARRIER_IN_A_BRANCH, "threads ended; the first is lane 0 of warp 1");
    expect(check_counts, SHUFFLE_IN_A_BRANCH, "at a barrier; the first is lane 5 of warp 0");
    expect(check_counts, OTHER_COLLECTIVE, "at a warp's vote; the first is lane 5 of warp 0");
}

static void a_flag_before_its_data_gives_wrong_results(void) {
    expect(check_messages, FLAG_BEFORE_DATA, "a wrong payload");
}

static void a_misaligned_load_is_reported(void) {
    expect(check_counts, MISALIGNED_LOAD, "is not aligned");
}

static void the_seed_decides_the_order(void) {
    outcome first = run(print_order, NO_FAULT, "1"), again = run(print_order, NO_FAULT, "1");
    outcome other = run(print_order, NO_FAULT, "2"), bad = run(print_order, NO_FAULT, "x");
    CHECK(first.passed && strcmp(first.report, again.report) == 0);
    CHECK(other.passed && strcmp(first.report, other.report) != 0);
    CHECK(!bad.passed && strstr(bad.report, "EPFLOW_EMULATED_SEED is 'x'"));
}

static void an_overrun_is_reported(void) {
    if (!dlsym(RTLD_DEFAULT, "__asan_init"))
        skip_test("the build has no address sanitizer");
    expect(check_counts, READ_PAST_INPUT, "READ of size 4");
    expect(check_counts, WRITE_PAST_SHARED, "WRITE of size 4");
}

int main(int argc, char **argv) {
    static const test_case cases[] = {
        CASE(right_kernels_pass),
        CASE(a_lane_assumption_fails_at_64_lanes),
        CASE(a_dropped_barrier_gives_wrong_results),
        CASE(a_barrier_or_shuffle_that_some_skip_is_reported),
        CASE(a_flag_before_its_data_gives_wrong_results),
        CASE(a_misaligned_load_is_reported),
        CASE(the_seed_decides_the_order),
        CASE(an_overrun_is_reported), // last, because it may skip
    };
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
