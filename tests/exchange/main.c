// The exchange's suite:
//
//     test_exchange [BACKEND] [WAY...] [CASE...] [ll|ht] [ranks=N] [seed=N] [effort=X] [patience=X]
//                   [nodes=DIGITS]
//
// BACKEND is as in check.h. `effort` multiplies the repetitions and `patience` the deadlines;
// `list` prints the ways and cases, and -CASE leaves one out. A job is one case in one regime on
// one rank count. This process only supervises: it never starts CUDA, so it can fork workers, and
// fork them anew after a crash or a hang, to go on with the next job. A run in which any way was
// skipped does not pass.
//
// `nodes` gives each rank's node, numbered in the order of their first ranks: 0011 is 2 nodes of 2.
// Every case of a network's way then runs on those, in place of its own counts and of random nodes.
#include "arrays.h"
#include "harness.h"

#include "support/device.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define MOST_JOBS 512
#define MOST_PROCESSES 16
#define MOST_SHARING_RANKS 8
// Workers are taken to hang after this many deadlines with no heartbeat, and a margin for start-up.
#define SILENT_DEADLINES 3
#define START_UP_SECONDS 12

static const exchange_case *const case_lists[] = {
    random_cases, edge_cases,     order_cases, backward_cases, size_cases,
    fault_cases,  argument_cases, node_cases,  link_cases,     lean_cases};

typedef struct command_line {
    char *arguments[2]; // for run_cases: the program and the back end
    epf_backend backend;
    char **words;
    int word_count;
    bool names_ways, names_cases;
    unsigned regimes;
    int ranks;
    char nodes[MOST_SHARING_RANKS + 1];
    unsigned long long seed;
    double effort, patience;
} command_line;

typedef struct test_job {
    const exchange_case *test;
    epf_regime regime;
    int ranks;
    char name[160];
} test_job;

typedef enum outcome {
    NOT_RUN,
    PASSED,
    FAILED,
    SKIPPED // the machine lacks the way's back end or transport
} outcome;

// One way's run, in memory that the workers share.
typedef struct way_run {
    const command_line *options;
    const test_way *way;
    pid_t supervisor;
    int job_count;
    test_job jobs[MOST_JOBS];
    outcome outcomes[MOST_JOBS]; // worker 0 writes them, between barriers
    pthread_barrier_t workers;
    shared_status shared;
} way_run;

typedef struct rank_start {
    way_run *run;
    int job, rank;
    epf_stream shared_stream;
} rank_start;

static bool is_named(const command_line *options, const char *name) {
    for (int at = 0; at < options->word_count; at++)
        if (strcmp(options->words[at], name) == 0)
            return true;
    return false;
}

static uint64_t job_seed(const way_run *run, const test_job *job) {
    uint64_t seed = run->options->seed;
    for (const char *letter = job->name; *letter; letter++)
        seed = (seed ^ (uint8_t)*letter) * 0x100000001b3u;
    return seed;
}

static double silence_allowed(const way_run *run) {
    return (SILENT_DEADLINES * run->way->deadline + START_UP_SECONDS) * run->options->patience;
}

static void *run_rank(void *argument) {
    const rank_start *start = argument;
    way_run *run = start->run;
    const test_way *way = run->way;
    const test_job *job = &run->jobs[start->job];
    me = (member){
        .way = way,
        .job = job->name,
        .shared = &run->shared,
        .rank = start->rank,
        .ranks = job->ranks,
        .nodes = run->options->nodes,
        .regime = job->regime,
        .random = job_seed(run, job),
        .effort = way->effort * 0.01 * run->options->effort,
        .deadline = way->deadline * run->options->patience,
        .bootstrap.size = sizeof me.bootstrap,
        .stream = way->lockstep ? start->shared_stream : device_stream_create(way->backend),
    };
    doing("%s", "");
    char name[64];
    snprintf(name, sizeof name, "suite-%d-%s-%d", (int)run->supervisor, way->name, start->job);
    CHECK_OK(way->open_bootstrap(name, me.rank, me.ranks, 2 * silence_allowed(run), &me.bootstrap));
    array_pool_open();
    barrier();
    job->test->run();
    quiesce();
    array_pool_close();
    way->close_bootstrap(&me.bootstrap);
    if (!way->lockstep)
        device_stream_destroy(way->backend, me.stream);
    return NULL;
}

static void run_threads(way_run *run, int job) {
    rank_start starts[MOST_TEST_RANKS];
    pthread_t threads[MOST_TEST_RANKS];
    epf_stream stream = device_stream_create(run->way->backend);
    for (int rank = 0; rank < run->jobs[job].ranks; rank++) {
        starts[rank] = (rank_start){run, job, rank, stream};
        CHECK(pthread_create(&threads[rank], NULL, run_rank, &starts[rank]) == 0);
    }
    for (int rank = 0; rank < run->jobs[job].ranks; rank++)
        pthread_join(threads[rank], NULL);
    device_stream_destroy(run->way->backend, stream);
}

// A case that has failed on several ranks would mostly repeat itself, at a deadline's cost.
static bool has_failed_before(const way_run *run, int at) {
    const test_job *job = &run->jobs[at];
    while (at-- > 0 && run->jobs[at].test == job->test && run->jobs[at].regime == job->regime)
        if (run->outcomes[at] == FAILED && run->jobs[at].ranks > 1)
            return true;
    return false;
}

static void record_outcome(way_run *run, int job, double start_us) {
    bool failed = atomic_exchange(&run->shared.failures, 0) > 0;
    run->outcomes[job] = failed ? FAILED : PASSED;
    printf("%s %s (%.2f s)\n", failed ? "FAILED" : "ok", run->jobs[job].name,
           (clock_us() - start_us) * 1e-6);
}

static _Noreturn void work(way_run *run, int worker, int first_job) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    run_cases(2, (char **)run->options->arguments, NULL, 0); // chooses the back end, or skips
    if (run->way->set_up)
        run->way->set_up(worker);
    for (int job = first_job; job < run->job_count; job++) {
        if (has_failed_before(run, job))
            continue;
        double start_us = clock_us();
        atomic_store(&run->shared.job, job);
        if (!run->way->processes)
            run_threads(run, job);
        else if (worker < run->jobs[job].ranks)
            run_rank(&(rank_start){run, job, worker, NULL});
        pthread_barrier_wait(&run->workers);
        if (worker == 0)
            record_outcome(run, job, start_us);
        pthread_barrier_wait(&run->workers);
    }
    exit(0);
}

// Gives the wait status of the first worker that ended badly, that of a kill after a hang, or 0.
static int watch_workers(way_run *run, pid_t *workers, int count) {
    int heartbeat = 0;
    int result = 0;
    double heard_us = clock_us();
    for (int alive = count; alive > 0; pause_for(0.01)) {
        if (heartbeat != atomic_load(&run->shared.heartbeat)) {
            heartbeat = atomic_load(&run->shared.heartbeat);
            heard_us = clock_us();
        }
        bool hangs = clock_us() - heard_us > silence_allowed(run) * 1e6;
        for (int worker = 0; worker < count; worker++) {
            int status = 0;
            if (workers[worker] && (hangs || result))
                kill(workers[worker], SIGKILL);
            if (!workers[worker] || waitpid(workers[worker], &status, WNOHANG) <= 0)
                continue;
            workers[worker] = 0;
            alive--;
            result = result ? result : status;
        }
    }
    return result;
}

static int run_workers(way_run *run, int first_job) {
    int count = run->way->processes ? run->way->processes : 1;
    pid_t workers[MOST_PROCESSES];
    pthread_barrierattr_t shared;
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&run->workers, &shared, (unsigned)count);
    pthread_barrierattr_destroy(&shared);
    memset(&run->shared, 0, sizeof run->shared);
    atomic_store(&run->shared.job, first_job);
    for (int worker = 0; worker < count; worker++) {
        workers[worker] = fork();
        CHECK(workers[worker] >= 0);
        if (workers[worker] == 0)
            work(run, worker, first_job);
    }
    return watch_workers(run, workers, count);
}

static void run_jobs(way_run *run) {
    for (int job = 0; job < run->job_count; job++) {
        int status = run_workers(run, job);
        if (status == 0)
            return;
        if (WIFEXITED(status) && WEXITSTATUS(status) == SKIP_CODE) {
            for (; job < run->job_count; job++)
                run->outcomes[job] = SKIPPED;
            return;
        }
        job = atomic_load(&run->shared.job);
        run->outcomes[job] = FAILED;
        const char *how = !WIFSIGNALED(status)          ? "a worker exited with an error"
                          : WTERMSIG(status) == SIGKILL ? "it hung or was killed"
                                                        : strsignal(WTERMSIG(status));
        printf("FAILED %s: %s\n      in %s\n", run->jobs[job].name, how, run->shared.doing[0]);
    }
}

// Collective, among launched workers.
static int sum_over_workers(const epf_bootstrap *workers, int value) {
    int values[MOST_TEST_RANKS], sum = 0;
    CHECK_THAT(workers->allgather(workers->context, &value, values, sizeof value) == 0, "%s",
               epf_last_error());
    for (int worker = 0; worker < workers->ranks; worker++)
        sum += values[worker];
    return sum;
}

// Nobody watches these workers but their launcher, so a crash or a hang ends the whole run.
static void run_launched(way_run *run) {
    launched_worker worker = run->way->join_launch();
    epf_bootstrap workers = {.size = sizeof workers};
    char name[32];
    run_cases(2, (char **)run->options->arguments, NULL, 0);
    run->supervisor = worker.leader;
    snprintf(name, sizeof name, "suite-%d", worker.leader);
    CHECK(worker.workers <= MOST_TEST_RANKS);
    CHECK_OK(epf_bootstrap_open_local(name, worker.number, worker.workers, 600, &workers));
    for (int job = 0; job < run->job_count; job++) {
        if (run->jobs[job].ranks > worker.workers || has_failed_before(run, job))
            continue;
        double start_us = clock_us();
        if (worker.number < run->jobs[job].ranks)
            run_rank(&(rank_start){run, job, worker.number, NULL});
        atomic_store(&run->shared.failures,
                     sum_over_workers(&workers, atomic_load(&run->shared.failures)));
        if (worker.number == 0)
            record_outcome(run, job, start_us);
        else
            run->outcomes[job] = atomic_exchange(&run->shared.failures, 0) ? FAILED : PASSED;
    }
    epf_bootstrap_close_local(&workers);
    worker.leave();
    if (worker.number > 0)
        exit(0);
}

static bool is_left_out(const test_way *way, const exchange_case *test) {
    char name[80];
    snprintf(name, sizeof name, " %s ", test->name);
    return test->traits & (way->transport ? PEER_MEMORY : NETWORK) ||
           (test->traits & GPU_INITIATED && !way->gpu_initiated) ||
           (way->leaves_out && strstr(way->leaves_out, name));
}

static void add_jobs(way_run *run, const exchange_case *test, epf_regime regime) {
    const command_line *options = run->options;
    const test_way *way = run->way;
    bool high_throughput = regime == EPF_HIGH_THROUGHPUT;
    bool first_way = !way->transport && (way == ways || way[-1].backend != way->backend);
    char without[80];
    snprintf(without, sizeof without, "-%s", test->name);
    if (is_named(options, without))
        return;
    if (!(test->traits & options->regimes & (high_throughput ? HIGH_THROUGHPUT : LOW_LATENCY)) ||
        (way->lockstep && (high_throughput || test->traits & WHOLE_CALLS)) ||
        (way->low_latency_only && high_throughput) || (test->traits & ONE_WAY && !first_way) ||
        is_left_out(way, test) || (options->names_cases && !is_named(options, test->name)))
        return;
    const int given[] = {(int)strlen(options->nodes), 0};
    if (*given && (!way->transport || test->traits & OWN_RANKS))
        return;
    for (const int *ranks = *given ? given : test->ranks; *ranks; ranks++) {
        if ((options->ranks && *ranks != options->ranks) ||
            ((way->processes || way->transport) && *ranks == 1) ||
            (way->processes && *ranks > way->processes) ||
            (way->shares_sms && *ranks > MOST_SHARING_RANKS && test->traits & NETWORK))
            continue;
        CHECK(run->job_count < MOST_JOBS);
        test_job *job = &run->jobs[run->job_count++];
        *job = (test_job){test, regime, *ranks, ""};
        snprintf(job->name, sizeof job->name, "%s %s %s ranks=%d%s%s seed=%llu", way->name,
                 test->name, high_throughput ? "ht" : "ll", *ranks, *given ? " nodes=" : "",
                 options->nodes, options->seed);
    }
}

static void run_way(const command_line *options, const test_way *way, int *totals) {
    if (way->keeps_peers && !options->ranks) {
        for (command_line each = *options; ++each.ranks <= way->processes;)
            run_way(&each, way, totals);
        return;
    }
    way_run *run =
        mmap(NULL, sizeof *run, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(run != MAP_FAILED);
    run->options = options;
    run->way = way;
    run->supervisor = getpid();
    for (size_t list = 0; list < EPF_COUNT_OF(case_lists); list++)
        for (const exchange_case *test = case_lists[list]; test->name; test++) {
            add_jobs(run, test, EPF_LOW_LATENCY);
            add_jobs(run, test, EPF_HIGH_THROUGHPUT);
        }
    if (way->join_launch)
        run_launched(run);
    else
        run_jobs(run);
    for (int job = 0; job < run->job_count; job++)
        totals[run->outcomes[job]] += !way->join_launch || run->outcomes[job] != NOT_RUN;
    munmap(run, sizeof *run);
}

static bool is_way(epf_backend backend, const char *name) {
    for (const test_way *way = ways; way < ways + way_count; way++)
        if (way->backend == backend && strcmp(way->name, name) == 0)
            return true;
    return false;
}

static bool is_case(const char *name) {
    for (size_t list = 0; list < EPF_COUNT_OF(case_lists); list++)
        for (const exchange_case *test = case_lists[list]; test->name; test++)
            if (strcmp(test->name, name) == 0)
                return true;
    return false;
}

static _Noreturn void list_names(epf_backend backend) {
    for (const test_way *way = ways; way < ways + way_count; way++)
        if (way->backend == backend)
            printf("way %s\n", way->name);
    for (size_t list = 0; list < EPF_COUNT_OF(case_lists); list++)
        for (const exchange_case *test = case_lists[list]; test->name; test++)
            printf("case %s\n", test->name);
    exit(0);
}

static void read_word(command_line *options, const char *word) {
    if (is_way(options->backend, word))
        options->names_ways = true;
    else if (is_case(word))
        options->names_cases = true;
    else if (strcmp(word, "ll") == 0 || strcmp(word, "ht") == 0)
        options->regimes = *word == 'l' ? LOW_LATENCY : HIGH_THROUGHPUT;
    else if (strcmp(word, "list") == 0)
        list_names(options->backend);
    else if (*word != '-' || !is_case(word + 1))
        CHECK_THAT(sscanf(word, "ranks=%d", &options->ranks) == 1 ||
                       sscanf(word, "nodes=%8[0-7]", options->nodes) == 1 ||
                       sscanf(word, "seed=%llu", &options->seed) == 1 ||
                       sscanf(word, "effort=%lf", &options->effort) == 1 ||
                       sscanf(word, "patience=%lf", &options->patience) == 1,
                   "'%s' is no way, case or option of this back end; try 'list'", word);
}

static command_line read_options(int argc, char **argv) {
    static const char *const backends[] = {"cpu", "portable", "avx2", "avx512", "cuda"};
    command_line options = {.arguments = {argv[0], "cpu"},
                            .words = argv + 1,
                            .word_count = argc - 1,
                            .regimes = EACH_REGIME,
                            .seed = 1,
                            .effort = 1,
                            .patience = 1};
    int first = 1;
    for (size_t at = 0; argc > 1 && at < EPF_COUNT_OF(backends); at++)
        if (strcmp(argv[1], backends[at]) == 0)
            options.arguments[1] = argv[first++];
    options.backend =
        strcmp(options.arguments[1], "cuda") == 0 ? EPF_BACKEND_CUDA : EPF_BACKEND_CPU;
    for (int at = first; at < argc; at++)
        read_word(&options, argv[at]);
    return options;
}

int main(int argc, char **argv) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    // With fewer hardware queues than streams, a rank's kernel can queue behind one that waits for
    // it.
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
    command_line options = read_options(argc, argv);
    int totals[SKIPPED + 1] = {0};
    double start_us = clock_us();
    for (const test_way *way = ways; way < ways + way_count; way++)
        if (way->backend == options.backend &&
            (!options.names_ways || is_named(&options, way->name)))
            run_way(&options, way, totals);
    printf("%s: %d passed, %d failed, %d skipped, %d not run after a failure (%.1f s)\n",
           options.arguments[1], totals[PASSED], totals[FAILED], totals[SKIPPED], totals[NOT_RUN],
           (clock_us() - start_us) * 1e-6);
    return totals[FAILED] ? 1 : totals[PASSED] && !totals[SKIPPED] ? 0 : SKIP_CODE;
}
