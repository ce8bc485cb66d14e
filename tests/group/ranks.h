// Runs a function as each of several ranks, in threads and processes, and waits for them all.
#ifndef EPF_TESTS_GROUP_RANKS_H
#define EPF_TESTS_GROUP_RANKS_H

#include "check.h"

#include <epflow/epflow.h>

typedef struct rank_context {
    int rank, ranks;
    char name[64]; // for a bootstrap, and unique to this run
    epf_bootstrap bootstrap;
} rank_context;

typedef void rank_function(rank_context *self);

typedef struct rank_run {
    rank_function *function;
    int ranks;
    int processes;        // rank r is in process r % processes; 0: all are threads of this one
    bool own_bootstrap;   // the function opens its own bootstrap
    int killed_processes; // processes that are to end by SIGKILL
} rank_run;

void run_ranks(rank_run run);

// As threads, as processes, and as a mixture of both.
void run_ranks_each_way(rank_function *function, int ranks);

// To be called first in main: a process that run_ranks started does its ranks' work, and exits.
void become_ranks_if_asked(int argc, char **argv);

void barrier(rank_context *self);

// A small group of the back end under test.
epf_group_config small_config(void);
epf_group *create_group(rank_context *self, epf_group_config config);

#endif
