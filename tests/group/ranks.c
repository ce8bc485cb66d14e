#include "ranks.h"

#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define TIMEOUT_SECONDS 60
#define ORDERS_FLAG "--ranks"

// All that a process needs to know. CUDA does not survive a fork, so each is the program started
// anew, where the function keeps its distance from run_ranks.
typedef struct rank_spec {
    rank_run run;
    intptr_t function_offset;
    epf_backend backend;
    int process;
    char name[64];
} rank_spec;

typedef struct rank_thread {
    pthread_t thread;
    const rank_spec *given;
    rank_context self;
} rank_thread;

static void *be_rank(void *argument) {
    rank_thread *thread = argument;
    rank_context *self = &thread->self;
    if (!thread->given->run.own_bootstrap)
        CHECK_OK(epf_bootstrap_open_local(self->name, self->rank, self->ranks, TIMEOUT_SECONDS,
                                          &self->bootstrap));
    thread->given->run.function(self);
    epf_bootstrap_close_local(&self->bootstrap);
    return NULL;
}

static void run_threads(const rank_spec *given) {
    int ranks = given->run.ranks, step = given->run.processes ? given->run.processes : 1;
    rank_thread *threads = calloc((size_t)ranks, sizeof *threads);
    CHECK(threads);
    for (int rank = given->process; rank < ranks; rank += step) {
        rank_thread *thread = &threads[rank];
        thread->given = given;
        thread->self = (rank_context){rank, ranks, "", {.size = sizeof(epf_bootstrap)}};
        memcpy(thread->self.name, given->name, sizeof given->name);
        CHECK(pthread_create(&thread->thread, NULL, be_rank, thread) == 0);
    }
    for (int rank = given->process; rank < ranks; rank += step)
        pthread_join(threads[rank].thread, NULL);
    free(threads);
}

static void run_processes(rank_spec *given) {
    pid_t children[EPF_MAX_RANKS];
    char text[2 * sizeof *given + 1];
    char *arguments[] = {"rank", ORDERS_FLAG, text, NULL};
    int processes = given->run.processes, killed_processes = 0;
    for (int process = 0; process < processes; process++) {
        given->process = process;
        for (size_t at = 0; at < sizeof *given; at++)
            sprintf(text + 2 * at, "%02x", ((const uint8_t *)given)[at]);
        CHECK(posix_spawn(&children[process], "/proc/self/exe", NULL, NULL, arguments, environ) ==
              0);
    }
    for (int process = 0; process < processes; process++) {
        int status = 0;
        CHECK(waitpid(children[process], &status, 0) == children[process]);
        if (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL)
            killed_processes++;
        else
            CHECK_THAT(status == 0, "process %d ended with status %#x", process, status);
    }
    CHECK(killed_processes == given->run.killed_processes);
}

void run_ranks(rank_run run) {
    static int runs;
    rank_spec given;
    memset(&given, 0, sizeof given);
    given.run = run;
    given.function_offset = (intptr_t)run.function - (intptr_t)run_ranks;
    given.backend = test_backend;
    snprintf(given.name, sizeof given.name, "test-group-%d-%d", (int)getpid(), runs++);
    if (run.processes)
        run_processes(&given);
    else
        run_threads(&given);
}

void run_ranks_each_way(rank_function *function, int ranks) {
    run_ranks((rank_run){.function = function, .ranks = ranks});
    run_ranks((rank_run){.function = function, .ranks = ranks, .processes = 2});
    // Starting CUDA in so many processes would take seconds, and reach no more code.
    if (test_backend == EPF_BACKEND_CPU && ranks > 2)
        run_ranks((rank_run){.function = function, .ranks = ranks, .processes = ranks});
}

void become_ranks_if_asked(int argc, char **argv) {
    rank_spec given;
    if (argc != 3 || strcmp(argv[1], ORDERS_FLAG) != 0)
        return;
    CHECK(strlen(argv[2]) == 2 * sizeof given);
    for (size_t at = 0; at < sizeof given; at++)
        ((uint8_t *)&given)[at] =
            (uint8_t)strtoul((char[]){argv[2][2 * at], argv[2][2 * at + 1], 0}, NULL, 16);
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    given.run.function = (rank_function *)((intptr_t)run_ranks + given.function_offset);
    test_backend = given.backend;
    run_threads(&given);
    exit(0);
}

void barrier(rank_context *self) {
    char all[EPF_MAX_RANKS];
    CHECK_OK((epf_status)self->bootstrap.allgather(self->bootstrap.context, "", all, 1));
}

epf_group_config small_config(void) {
    return (epf_group_config){
        .size = sizeof(epf_group_config),
        .backend = test_backend,
        .experts = 10,
        .max_topk = 2,
        .dtype = EPF_FLOAT32,
        .hidden = 32,
        .max_tokens = 4,
        .window_bytes = 1 << 20,
        .arena_bytes = 1 << 20,
        .sms = 2,
        .timeout_seconds = TIMEOUT_SECONDS,
    };
}

epf_group *create_group(rank_context *self, epf_group_config config) {
    epf_group *group = NULL;
    CHECK_OK(epf_group_create(&config, &self->bootstrap, &group));
    return group;
}
