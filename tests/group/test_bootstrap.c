// The built-in bootstrap.
#include "comm/bootstrap.h"
#include "ranks.h"
#include "support/device.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

#define SHORT_SECONDS 0.5
#define LONG_SECONDS 60

static epf_status gather(rank_context *self, const void *mine, void *all, size_t bytes) {
    return (epf_status)self->bootstrap.allgather(self->bootstrap.context, mine, all, bytes);
}

static epf_status open_as(rank_context *self, int rank, int ranks, double seconds) {
    return epf_bootstrap_open_local(self->name, rank, ranks, seconds, &self->bootstrap);
}

static void gather_many_sizes(rank_context *self) {
    // The last is larger than a socket's buffer.
    const size_t sizes[] = {1, 0, 7, 4096, self->ranks < 10 ? 1000003 : 3};
    CHECK(self->bootstrap.rank == self->rank && self->bootstrap.ranks == self->ranks);
    for (size_t round = 0; round < EPF_COUNT_OF(sizes); round++) {
        size_t bytes = sizes[round], total = bytes * (size_t)self->ranks;
        uint8_t *mine = malloc(bytes + 1), *all = malloc(total + 1);
        CHECK(mine && all);
        for (size_t at = 0; at < bytes; at++)
            mine[at] = (uint8_t)((bytes * (size_t)self->rank + at + round) % 251);
        all[total] = 255;
        CHECK_OK(gather(self, mine, all, bytes));
        for (size_t at = 0; at < total; at++)
            CHECK(all[at] == (at + round) % 251);
        CHECK(all[total] == 255);
        free(mine);
        free(all);
    }
}

static void gathers_in_rank_order(void) {
    run_ranks((rank_run){.function = gather_many_sizes, .ranks = 1});
    run_ranks_each_way(gather_many_sizes, 5);
    run_ranks((rank_run){.function = gather_many_sizes, .ranks = 129, .processes = 3});
}

static void reopen(rank_context *self) {
    for (int round = 0; round < 50; round++) {
        epf_bootstrap_close_local(&self->bootstrap);
        CHECK_OK(open_as(self, self->rank, self->ranks, LONG_SECONDS));
    }
    barrier(self);
}

static void a_name_is_free_again_at_once(void) {
    run_ranks_each_way(reopen, 3);
}

static void wait_for_two_more(rank_context *self) {
    CHECK_FAILS(open_as(self, self->rank * 2, 4, SHORT_SECONDS), EPF_ERROR_TIMEOUT,
                "ranks 1, 3 did not come");
}

static void wait_for_the_first(rank_context *self) {
    CHECK_FAILS(open_as(self, 1, 2, 0.05), EPF_ERROR_TIMEOUT, "rank 0 did not come");
}

// Rank 0 alone knows who is missing, but is more patient than rank 1.
static void outwait_a_peer(rank_context *self) {
    double start = clock_us();
    CHECK_FAILS(open_as(self, self->rank, 3, self->rank ? SHORT_SECONDS : LONG_SECONDS),
                EPF_ERROR_TIMEOUT, "rank 2 did not come");
    CHECK(clock_us() - start < LONG_SECONDS * 1e6 / 2);
}

static void miss_a_gather(rank_context *self) {
    char all[3];
    epf_bootstrap hasty = {.size = sizeof hasty};
    CHECK_OK(epf_bootstrap_open_local(self->name, self->rank, self->ranks, 1, &hasty));
    if (self->rank != 1) {
        CHECK_FAILS((epf_status)hasty.allgather(hasty.context, "", all, 1), EPF_ERROR_TIMEOUT,
                    "rank 1 did not come");
        CHECK_FAILS((epf_status)hasty.allgather(hasty.context, "", all, 1), EPF_ERROR_TIMEOUT,
                    "failed earlier");
    }
    barrier(self);
    epf_bootstrap_close_local(&hasty);
}

static void missing_ranks_are_named(void) {
    run_ranks((rank_run){.function = wait_for_two_more, .ranks = 2, .own_bootstrap = true});
    run_ranks((rank_run){.function = wait_for_the_first, .ranks = 1, .own_bootstrap = true});
    run_ranks((rank_run){.function = outwait_a_peer, .ranks = 2, .own_bootstrap = true});
    run_ranks((rank_run){.function = miss_a_gather, .ranks = 3});
}

static void lose_rank(rank_context *self, int victim, const char *words) {
    char all[3];
    if (self->rank == victim)
        raise(SIGKILL);
    CHECK_FAILS(gather(self, "", all, 1), EPF_ERROR_PEER, words);
}

static void lose_the_first(rank_context *self) {
    lose_rank(self, 0, "rank 0 has left");
}

static void lose_the_last(rank_context *self) {
    lose_rank(self, 2, "rank 2 has left");
}

static void a_killed_rank_is_named_without_a_wait(void) {
    run_ranks(
        (rank_run){.function = lose_the_first, .ranks = 3, .processes = 3, .killed_processes = 1});
    run_ranks(
        (rank_run){.function = lose_the_last, .ranks = 3, .processes = 3, .killed_processes = 1});
}

static void count_differently(rank_context *self) {
    CHECK_FAILS(open_as(self, self->rank, 2 + self->rank, LONG_SECONDS), EPF_ERROR_MISMATCH,
                "ranks is 3 on rank 1, but 2 on rank 0");
}

static void share_a_number(rank_context *self) {
    CHECK_FAILS(open_as(self, self->rank > 0, 3, LONG_SECONDS), EPF_ERROR_MISMATCH,
                "rank 1 came twice");
}

static void gather_differently(rank_context *self) {
    char all[6];
    CHECK_FAILS(gather(self, "a", all, self->rank == 2 ? 2 : 1), EPF_ERROR_MISMATCH,
                "rank 2 gathers 2 bytes");
}

static void disagreements_fail_on_all(void) {
    run_ranks((rank_run){.function = count_differently, .ranks = 2, .own_bootstrap = true});
    run_ranks((rank_run){.function = share_a_number, .ranks = 3, .own_bootstrap = true});
    run_ranks((rank_run){.function = gather_differently, .ranks = 3});
}

static void bad_arguments_are_refused(void) {
    epf_bootstrap bootstrap = {.size = sizeof bootstrap};
    char name[66] = "";
    memset(name, 'x', 65);
    CHECK_FAILS(epf_bootstrap_open_local(name, 0, 1, 0, &bootstrap), EPF_ERROR_ARGUMENT, "65");
    CHECK_FAILS(epf_bootstrap_open_local(NULL, 0, 1, 0, &bootstrap), EPF_ERROR_ARGUMENT, "name");
    CHECK_FAILS(epf_bootstrap_open_local("a", 2, 2, 0, &bootstrap), EPF_ERROR_ARGUMENT,
                "rank is 2");
    CHECK_FAILS(epf_bootstrap_open_local("a", 0, 1025, 0, &bootstrap), EPF_ERROR_ARGUMENT,
                "ranks is 1025");
    CHECK_FAILS(epf_bootstrap_open_local("a", 0, 1, -1, &bootstrap), EPF_ERROR_ARGUMENT,
                "timeout_seconds is -1");
    CHECK_FAILS(epf_bootstrap_open_local("a", 0, 1, 0, NULL), EPF_ERROR_ARGUMENT, "bootstrap");
    epf_bootstrap_close_local(&bootstrap);
    epf_bootstrap_close_local(NULL);
}

static void long_lists_of_ranks_are_cut(void) {
    bool listed[EPF_MAX_RANKS] = {false};
    memset(listed + 1000, true, 24);
    CHECK(strstr(epf_list_ranks(listed, EPF_MAX_RANKS).text, "1018, 1019 and 4 more"));
}

int main(int argc, char **argv) {
    static const test_case cases[] = {
        CASE(gathers_in_rank_order),       CASE(a_name_is_free_again_at_once),
        CASE(missing_ranks_are_named),     CASE(a_killed_rank_is_named_without_a_wait),
        CASE(disagreements_fail_on_all),   CASE(bad_arguments_are_refused),
        CASE(long_lists_of_ranks_are_cut),
    };
    become_ranks_if_asked(argc, argv);
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
