// Blame, masks, rejoining and waiting times, with ranks that stay away where a case wants them to.
#include "layer.h"

#include "comm/peer_memory.h"
#include "exchange/api.h"

#include <dirent.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define SHORT_SECONDS 0.3
#define LONG_SECONDS 30.0

static void open_layer(rank_context *context, layer *self, int mode) {
    layer_open(self, create_group(context, layer_config(context->ranks)), mode);
    barrier(context);
}

static void close_layer(rank_context *context, layer *self) {
    barrier(context);
    layer_close(self);
    epf_group_destroy(self->group);
}

static void run_as_threads(rank_function *function, int ranks) {
    run_ranks((rank_run){.function = function, .ranks = ranks});
}

// ---- Blame ----

// Takes a high-throughput dispatch's first step, and not its second.
static void only_prepare(layer *self) {
    epf_call call;
    epf_dispatch_request request = {.routes = true};
    CHECK_OK(epf_call_enter(&call, self->group, &self->handle, self->stream));
    CHECK_OK(epf_read_handle(&call, &self->handle));
    CHECK_OK(epf_read_routing(&call, &self->routing, &request.routing));
    CHECK_OK(epf_read_receipt(&call, NULL, &request.receipt));
    CHECK_OK(epf_read_payload(&call, &self->dispatch, &request.payload));
    CHECK_OK(epf_call_leave(&call, epf_run_ht_prepare(&call, &request)));
    device_sync(test_backend, self->stream);
}

static void lose_rows_after_prepare(rank_context *context) {
    layer self;
    open_layer(context, &self, HIGH_THROUGHPUT);
    layer_load(&self, 0);
    CHECK_OK(epf_group_set_timeout(self.group, 1.0));
    if (self.rank == 1) {
        only_prepare(&self);
    } else {
        CHECK_FAILS(layer_dispatch(&self), EPF_ERROR_TIMEOUT, "rank 1 stayed");
        layer_check_dispatch(&self, EPF_ERROR_TIMEOUT);
        CHECK_THAT(self.seen.statistics[1], "the prepare step did not succeed");
    }
    close_layer(context, &self);
}

static void failed_rows_withdraw_the_counts(void) {
    run_as_threads(lose_rows_after_prepare, 3);
}

// Rank 3 stays away. Ranks 1 and 2 wait for it in the first step, and rank 2 gives up. Rank 0 runs
// a step ahead by halves, and so misses all three.
static void wait_for_waiters(rank_context *context) {
    layer self, second;
    open_layer(context, &self, 0);
    layer_open(&second, self.group, 0);
    layer_load(&self, 0);
    layer_load(&second, 1);
    const double deadlines[] = {2 * SHORT_SECONDS, LONG_SECONDS, SHORT_SECONDS, LONG_SECONDS};
    CHECK_OK(epf_group_set_timeout(self.group, deadlines[self.rank]));
    static epf_group *patient;
    if (self.rank == 1)
        __atomic_store_n(&patient, self.group, __ATOMIC_RELEASE);
    barrier(context);
    if (self.rank == 0) {
        CHECK_OK(epf_dispatch_send(self.group, &self.handle, &self.dispatch, self.stream));
        device_sync(test_backend, self.stream);
        CHECK_FAILS(layer_dispatch(&second), EPF_ERROR_TIMEOUT, "rank 3 stayed");
        CHECK(self.group->monitor->silent[1] && self.group->monitor->silent[2]);
        CHECK(ranks_of(self.group, epf_group_get_silent_ranks) == 1u << 3);
        epf_group_abort(__atomic_load_n(&patient, __ATOMIC_ACQUIRE));
    } else if (self.rank == 1) {
        CHECK_FAILS(layer_dispatch(&self), EPF_ERROR_ABORTED, "aborted");
    } else if (self.rank == 2) {
        CHECK_FAILS(layer_dispatch(&self), EPF_ERROR_TIMEOUT, "rank 3 stayed");
    }
    barrier(context);
    layer_close(&second);
    close_layer(context, &self);
}

static void waiters_are_not_named(void) {
    run_as_threads(wait_for_waiters, 4);
}

// Far longer than a step takes on this machine now, so that only the straggler stands out.
static double choose_delay(rank_context *context, layer *self) {
    double took[MOST_LAYER_RANKS], delay = 0.15, began = clock_us();
    CHECK_OK(layer_step(self, 0));
    double own = (clock_us() - began) / 1e6;
    CHECK(context->bootstrap.allgather(context->bootstrap.context, &own, took, sizeof own) == 0);
    for (int rank = 0; rank < self->ranks; rank++)
        delay = fmax(delay, 4 * took[rank]);
    CHECK_OK(epf_group_reset(self->group, &context->bootstrap));
    return delay;
}

static void straggle(rank_context *context) {
    const int late = 1, steps = 4;
    double seconds[MOST_LAYER_RANKS];
    for (int mode = 0; mode <= HIGH_THROUGHPUT; mode++) {
        layer self;
        open_layer(context, &self, mode);
        double delay = choose_delay(context, &self);
        double began = clock_us();
        for (int step = 0; step < steps; step++) {
            if (self.rank == late)
                usleep((useconds_t)(delay * 1e6));
            CHECK_OK(layer_step(&self, (uint64_t)step));
        }
        double elapsed = (clock_us() - began) / 1e6;
        CHECK_OK(epf_group_get_waiting_times(self.group, seconds));
        for (int peer = 0; peer < self.ranks; peer++) {
            double least = peer == late && self.rank != late ? steps * delay / 2 : 0;
            double most = peer == late || self.rank == late ? elapsed : seconds[late] - delay;
            CHECK_THAT(seconds[peer] >= least && seconds[peer] <= most,
                       "rank %d waited %.3f s of %.3f s for rank %d", self.rank, seconds[peer],
                       elapsed, peer);
        }
        CHECK_OK(epf_group_reset(self.group, &context->bootstrap));
        CHECK_OK(epf_group_get_waiting_times(self.group, seconds));
        CHECK(seconds[late] == 0);
        close_layer(context, &self);
    }
}

static void waiting_times_show_a_straggler(void) {
    run_as_threads(straggle, 3);
}

// ---- Masks ----

static void step_in_each_mode(layer *layers, uint64_t step) {
    for (int mode = 0; mode < MODES; mode++)
        for (uint64_t repeat = 0; repeat < 3; repeat++)
            CHECK_OK(layer_step(&layers[mode], step + repeat));
}

static void check_measure(layer *self) {
    epf_sizes sizes = {.size = sizeof sizes};
    CHECK_OK(epf_measure(self->group, &self->handle, &self->routing, &sizes, self->stream));
    CHECK(sizes.packed == self->seen.expert_counts[0] + self->seen.expert_counts[1]);
}

// Rank 0 is lost at a time-out, and rank 2 is then named by one rank alone. Both come back.
static void lose_two_and_regain_them(rank_context *context) {
    layer layers[MODES];
    epf_group *group = create_group(context, layer_config(context->ranks));
    int rank = context->rank;
    for (int mode = 0; mode < MODES; mode++) {
        layer_open(&layers[mode], group, mode);
        layer_capture(&layers[mode]);
    }
    barrier(context);
    step_in_each_mode(layers, 0);
    barrier(context);
    if (rank != 0) {
        CHECK_OK(epf_group_set_timeout(group, SHORT_SECONDS));
        CHECK_FAILS(layer_step(&layers[0], 10), EPF_ERROR_TIMEOUT, "rank 0 stayed");
        CHECK_OK(epf_group_set_timeout(group, LONG_SECONDS));
        CHECK_OK(epf_group_mask(group, NULL));
        CHECK(ranks_of(group, epf_group_get_masked_ranks) == 1);
        CHECK_FAILS(layer_combine(&layers[1]), EPF_ERROR_ARGUMENT, "no routing");
        step_in_each_mode(layers, 20);
        check_measure(&layers[1]);
    }
    barrier(context);
    if (rank % 2) {
        CHECK_OK(epf_group_mask(group, (bool[MOST_LAYER_RANKS]){[2] = rank == 3}));
        CHECK(ranks_of(group, epf_group_get_masked_ranks) == (1 | 1 << 2));
    }
    barrier(context);
    if (rank % 2)
        step_in_each_mode(layers, 30);
    for (int mode = 0; rank % 2 == 0 && mode < MODES; mode++)
        CHECK_FAILS(layer_step(&layers[mode], 40), EPF_ERROR_ABORTED, "has been masked");
    barrier(context);
    CHECK_OK(epf_group_rejoin(group, &context->bootstrap));
    step_in_each_mode(layers, 50);
    barrier(context);
    CHECK_OK(epf_group_reset(group, &context->bootstrap));
    step_in_each_mode(layers, 60);
    barrier(context);
    for (int mode = 0; mode < MODES; mode++)
        layer_close(&layers[mode]);
    epf_group_destroy(group);
}

static void masks_hold_in_each_mode(void) {
#ifdef __SANITIZE_THREAD__
    // After a mask, a rank and the peers in its process see its flags at different addresses.
    // ThreadSanitizer cannot follow that, and would report races.
    run_ranks((rank_run){.function = lose_two_and_regain_them, .ranks = 4, .processes = 4});
#else
    run_as_threads(lose_two_and_regain_them, 4);
    if (test_backend == EPF_BACKEND_CPU)
        run_ranks((rank_run){.function = lose_two_and_regain_them, .ranks = 4, .processes = 3});
#endif
}

static void misuse(rank_context *context) {
    const int32_t kept = 0x12345678;
    const bool last_is_dead[MOST_LAYER_RANKS] = {[2] = true};
    int32_t found = 0;
    layer self;
    open_layer(context, &self, IN_ARENA);
    CHECK_FAILS(epf_group_mask(NULL, NULL), EPF_ERROR_ARGUMENT, "group is NULL");
    CHECK_FAILS(epf_group_get_masked_ranks(self.group, NULL), EPF_ERROR_ARGUMENT, "masked is NULL");
    CHECK_FAILS(epf_group_get_waiting_times(self.group, NULL), EPF_ERROR_ARGUMENT,
                "seconds is NULL");
    device_copy(test_backend, self.output, &kept, sizeof kept, self.stream);
    barrier(context);
    if (self.rank == 2)
        CHECK_FAILS(epf_group_mask(self.group, last_is_dead), EPF_ERROR_ARGUMENT, "this rank");
    else
        CHECK_OK(epf_group_mask(self.group, last_is_dead));
    barrier(context);
    CHECK_FAILS(epf_group_reset(self.group, &context->bootstrap),
                self.rank == 2 ? EPF_ERROR_ABORTED : EPF_ERROR_ARGUMENT, "masked");

    // A replacement with another config fails on all ranks, and the survivors can still go on.
    epf_group_config other = layer_config(context->ranks);
    epf_group *none = NULL;
    other.max_tokens++;
    CHECK_FAILS(self.rank == 2 ? epf_group_create(&other, &context->bootstrap, &none)
                               : epf_group_rejoin(self.group, &context->bootstrap),
                EPF_ERROR_MISMATCH, "max_tokens");
    CHECK_FAILS(epf_group_check(self.group), EPF_ERROR_ABORTED, "");
    barrier(context);
    if (self.rank != 2) {
        CHECK_OK(epf_group_mask(self.group, NULL));
        device_copy(test_backend, &found, self.output, sizeof found, self.stream);
        CHECK(found == kept && ranks_of(self.group, epf_group_get_masked_ranks) == 1 << 2);
        CHECK_OK(layer_step(&self, 0));
    }
    close_layer(context, &self);
}

static int count_descriptors(void) {
    int count = 0;
    DIR *folder = opendir("/proc/self/fd");
    CHECK(folder);
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

static int count_shared_mappings(void) {
    char line[4200];
    int count = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    CHECK(maps);
    while (fgets(line, sizeof line, maps))
        count += strstr(line, "memfd:epflow") != NULL;
    fclose(maps);
    return count;
}

static void misuse_is_refused_and_nothing_leaks(void) {
    int descriptors = count_descriptors();
    run_as_threads(misuse, 3);
    CHECK(test_backend == EPF_BACKEND_CUDA || count_descriptors() == descriptors);
    CHECK(count_shared_mappings() == 0);
}

static bool die_if_doomed(void *doomed) {
    if (*(bool *)doomed)
        raise(SIGKILL);
    return false;
}

// Rank 1 dies first, and rank 0 once it has entered the next epoch.
static void die_during_the_mask(rank_context *context) {
    layer self;
    bool doomed = false;
    epf_group_config config = layer_config(context->ranks);
    config.interrupted = die_if_doomed;
    config.interrupted_context = &doomed;
    layer_open(&self, create_group(context, config), 0);
    CHECK_OK(epf_group_set_timeout(self.group, SHORT_SECONDS));
    barrier(context);
    if (self.rank == 1)
        raise(SIGKILL);
    doomed = self.rank == 0;
    CHECK_FAILS(epf_group_mask(self.group, NULL), EPF_ERROR_TIMEOUT, "call it again");
    CHECK_FAILS(layer_step(&self, 0), EPF_ERROR_ABORTED, "");
    CHECK_OK(epf_group_mask(self.group, NULL));
    CHECK(ranks_of(self.group, epf_group_get_masked_ranks) == 3);
    CHECK_OK(epf_group_set_timeout(self.group, LONG_SECONDS));
    CHECK_OK(layer_step(&self, 1));
    layer_close(&self);
    epf_group_destroy(self.group);
}

static void a_second_death_needs_a_second_mask(void) {
    run_ranks((rank_run){
        .function = die_during_the_mask, .ranks = 4, .processes = 4, .killed_processes = 2});
}

// As on a GPU, the address shows no memory for a while.
static epf_status remap_slowly(epf_segment *segment, const epf_segment *shown,
                               const epf_segment *fresh) {
    CHECK(mprotect(segment->base, segment->name.bytes, PROT_NONE) == 0);
    epf_sleep_ns(100 * EPF_NS_PER_MS);
    return epf_host_memory.remap(segment, shown, fresh);
}

static epf_memory_kind slow_memory;

// Rank 1 times out, and is masked while it watches rank 0's segment for a sign of life.
static void mask_a_watcher(rank_context *context) {
    layer self;
    open_layer(context, &self, 0);
    static epf_group *watcher;
    if (self.rank == 1)
        __atomic_store_n(&watcher, self.group, __ATOMIC_RELEASE);
    barrier(context);
    if (self.rank == 1) {
        CHECK_OK(epf_group_set_timeout(self.group, 0.01));
        epf_status status = layer_step(&self, 0);
        CHECK(status == EPF_ERROR_TIMEOUT || status == EPF_ERROR_ABORTED);
    } else {
        while (!epf_group_is_broken(__atomic_load_n(&watcher, __ATOMIC_ACQUIRE)))
            epf_sleep_ns(EPF_NS_PER_MS);
        epf_sleep_ns(50 * EPF_NS_PER_MS);
        if (test_backend == EPF_BACKEND_CPU)
            self.group->memory->segments[0]->kind = &slow_memory;
        CHECK_OK(epf_group_mask(self.group, (const bool[]){false, true}));
    }
    barrier(context);
    CHECK(layer_step(&self, 1) == (self.rank == 0 ? EPF_OK : EPF_ERROR_ABORTED));
    close_layer(context, &self);
}

static void a_thread_may_be_masked_while_it_lays_blame(void) {
    slow_memory = epf_host_memory;
    slow_memory.remap = remap_slowly;
    run_as_threads(mask_a_watcher, 2);
}

int main(int argc, char **argv) {
    static const test_case cases[] = {
        CASE(masks_hold_in_each_mode),
        CASE(failed_rows_withdraw_the_counts),
        CASE(waiters_are_not_named),
        CASE(waiting_times_show_a_straggler),
        CASE(misuse_is_refused_and_nothing_leaks),
        CASE(a_second_death_needs_a_second_mask),
        CASE(a_thread_may_be_masked_while_it_lays_blame),
    };
    // Streams that share one of the GPU's queues would wait for each other's waiting kernels.
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
    become_ranks_if_asked(argc, argv);
    return run_cases(argc, argv, cases, sizeof cases / sizeof *cases);
}
