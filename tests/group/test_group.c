// Creating groups, and what they consist of. No step runs here.
#include "comm/loader.h"
#include "comm/system.h"
#include "exchange/gpu_initiated/backend.h"
#include "group/parts.h"
#include "ranks.h"
#include "support/device.h"
#include "support/loopback.h"
#include "support/random.h"

#include <dirent.h>
#include <malloc.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#if EPF_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

static epf_group_info preview(epf_group_config config, int rank, int ranks) {
    epf_group_info info = {.size = sizeof info};
    CHECK_OK(epf_group_preview(&config, rank, ranks, &info));
    return info;
}

static epf_group *create_alone(epf_group_config config) {
    rank_context self = {.bootstrap = {.size = sizeof(epf_bootstrap), .ranks = 1}};
    return create_group(&self, config);
}

// ---- Previews and configs ----

static void experts_are_dealt_in_runs(void) {
    const int cases[][2] = {{10, 4}, {256, 8}, {3, 8}, {1, 1}, {4096, 1}, {4095, 1024}, {160, 129}};
    for (size_t at = 0; at < EPF_COUNT_OF(cases); at++) {
        epf_group_config config = small_config();
        int experts = config.experts = cases[at][0], ranks = cases[at][1], next = 0;
        for (int rank = 0; rank < ranks; rank++) {
            epf_group_info info = preview(config, rank, ranks);
            CHECK(info.rank == rank && info.ranks == ranks && info.first_expert == next);
            CHECK(info.local_experts == experts / ranks + (rank < experts % ranks));
            next += info.local_experts;
        }
    }
}

static void the_decode_window_is_small(void) {
    epf_group_config config = {.size = sizeof config,
                               .backend = EPF_BACKEND_CUDA,
                               .experts = 256,
                               .max_topk = 8,
                               .dtype = EPF_BFLOAT16,
                               .hidden = 7168,
                               .max_tokens = 128};
    epf_group_info info = preview(config, 0, 8);
    CHECK(info.total_window_bytes >= 56 << 20 && info.total_window_bytes <= 64 << 20 &&
          info.arena_bytes == 0);
#if EPF_WITH_CUDA
    // With the send buffers of a transport that kernels drive, at 256 ranks of 132 SMs.
    epf_group group = {.device_sms = 132};
    CHECK_OK(epf_read_config(&config, 0, 256, &group.config, &group.comm));
    int64_t bytes = epf_link_segment_bytes(&group);
    CHECK_THAT(bytes > group.comm.offsets.end && bytes <= 1100000000, "it takes %lld bytes",
               (long long)bytes);
#endif
}

#define CHECK_REFUSED(field, value, words)                                                         \
    do {                                                                                           \
        epf_group_config config = small_config();                                                  \
        config.field = value;                                                                      \
        CHECK_FAILS(epf_group_preview(&config, 0, 4, &info), EPF_ERROR_ARGUMENT, words);           \
    } while (0)

static void bad_configs_are_refused(void) {
    epf_group_info info = {.size = sizeof info};
    CHECK_REFUSED(size, 0, "config.size");
    CHECK_REFUSED(backend, (epf_backend)7, "backend is 7");
    CHECK_REFUSED(experts, 0, "experts is 0");
    CHECK_REFUSED(experts, 4097, "experts is 4097");
    CHECK_REFUSED(identity_experts, -1, "identity_experts is -1");
    CHECK_REFUSED(max_topk, 0, "max_topk is 0");
    CHECK_REFUSED(max_topk, 33, "max_topk is 33");
    CHECK_REFUSED(dtype, EPF_INT32, "dtype is int32");
    CHECK_REFUSED(hidden, 0, "hidden is 0");
    CHECK_REFUSED(hidden, INT64_MAX, "hidden is");
    CHECK_REFUSED(max_tokens, -1, "max_tokens is -1");
    CHECK_REFUSED(max_tokens, INT64_C(1) << 32, "max_tokens is 4294967296");
    CHECK_REFUSED(window_bytes, 100, "at least 2048");
    CHECK_REFUSED(window_bytes, SIZE_MAX, "window_bytes");
    CHECK_REFUSED(arena_bytes, SIZE_MAX, "arena_bytes");
    CHECK_REFUSED(sms, -1, "sms is -1");
    CHECK_REFUSED(max_statistics, -1, "max_statistics is -1");
    CHECK_REFUSED(timeout_seconds, NAN, "timeout_seconds is");
    epf_group_config config = small_config();
    epf_group *group = NULL;
    CHECK_FAILS(epf_group_preview(&config, 4, 4, &info), EPF_ERROR_ARGUMENT, "rank is 4");
    CHECK_FAILS(epf_group_preview(&config, 0, 4, NULL), EPF_ERROR_ARGUMENT, "info");
    CHECK_FAILS(epf_group_create(&config, NULL, &group), EPF_ERROR_ARGUMENT, "bootstrap");
    epf_bootstrap mute = {.size = sizeof mute, .ranks = 2};
    CHECK_FAILS(epf_group_create(&config, &mute, &group), EPF_ERROR_ARGUMENT, "allgather is NULL");
    epf_group_destroy(NULL);
}

// ---- Creation ----

static char *peer_arena(const epf_group *group, int rank, epf_stream stream) {
    char *segment = NULL;
    const epf_comm *comm = &group->comm;
    device_copy(test_backend, &segment, (char **)(comm->segment + comm->offsets.peers) + rank,
                sizeof segment, stream);
    return segment + comm->offsets.arena;
}

static void write_to_all(const rank_context *self, epf_group *group, epf_stream stream) {
    for (int peer = 0; peer < self->ranks; peer++) {
        int32_t word = 10000 * self->rank + peer;
        device_copy(test_backend, (int32_t *)peer_arena(group, peer, stream) + self->rank, &word,
                    sizeof word, stream);
    }
}

static void greet(rank_context *self) {
    epf_group_config config = small_config();
    config.node = self->rank % 2 ? -7 : self->rank;
    epf_group *group = create_group(self, config);
    epf_group_info info = {.size = sizeof info},
                   expected = preview(config, self->rank, self->ranks);
    expected.nodes = self->ranks == 1 ? 1 : 1 + (self->ranks + 1) / 2;
    expected.node = self->rank % 2 ? 1 : self->rank ? self->rank / 2 + 1 : 0;
    CHECK_OK(epf_group_get_info(group, &info));
    // NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): the library zeroes the padding.
    CHECK(memcmp(&info, &expected, sizeof info) == 0);
    for (int expert = 0; expert < config.experts; expert++)
        CHECK((epf_rank_of(&group->comm, expert) == self->rank) ==
              (expert >= info.first_expert && expert < info.first_expert + info.local_experts));

    void *inbox = NULL;
    int32_t words[EPF_MAX_RANKS];
    epf_stream stream = device_stream_create(test_backend);
    CHECK_OK(epf_group_alloc(group, info.arena_bytes, &inbox));
    write_to_all(self, group, stream);
    barrier(self);
    device_copy(test_backend, words, inbox, (size_t)self->ranks * sizeof *words, stream);
    for (int peer = 0; peer < self->ranks; peer++)
        CHECK(words[peer] == 10000 * peer + self->rank);
    CHECK_OK(epf_group_check(group));
    device_stream_destroy(test_backend, stream);
    epf_group_destroy(group);
}

static void ranks_reach_each_others_memory(void) {
    run_ranks((rank_run){.function = greet, .ranks = 1});
    run_ranks_each_way(greet, 5);
    if (test_backend == EPF_BACKEND_CPU)
        run_ranks((rank_run){.function = greet, .ranks = 300, .processes = 3});
}

static void use_the_memory_of(int gone, rank_context *self, epf_group *group) {
    char all[3], byte = 0;
    CHECK(self->bootstrap.allgather(self->bootstrap.context, "", all, 1) != 0);
    epf_stream stream = device_stream_create(test_backend);
    char *place = peer_arena(group, gone, stream) + self->rank;
    device_copy(test_backend, place, "x", 1, stream);
    device_copy(test_backend, &byte, place, 1, stream);
    CHECK(byte == 'x');
    device_stream_destroy(test_backend, stream);
    epf_group_destroy(group);
}

static void outlive_a_destroyed_rank(rank_context *self) {
    epf_group *group = create_group(self, small_config());
    if (self->rank == 1)
        epf_group_destroy(group);
    else
        use_the_memory_of(1, self, group);
}

static void outlive_a_killed_rank(rank_context *self) {
    epf_group *group = create_group(self, small_config());
    if (self->rank == 1)
        raise(SIGKILL);
    use_the_memory_of(1, self, group);
}

static void memory_outlives_its_rank(void) {
    run_ranks((rank_run){.function = outlive_a_destroyed_rank, .ranks = 3});
    run_ranks((rank_run){
        .function = outlive_a_killed_rank, .ranks = 3, .processes = 2, .killed_processes = 1});
}

static void check_creation_fails(rank_context *self, const epf_group_config *config,
                                 epf_status status, const char *words) {
    epf_group *group = (epf_group *)self;
    CHECK_FAILS(epf_group_create(config, &self->bootstrap, &group), status, words);
    CHECK(group == NULL);
}

#define CHECK_DISAGREEMENT(field, value, words)                                                    \
    do {                                                                                           \
        epf_group_config own = small_config();                                                     \
        if (self->rank == 2)                                                                       \
            own.field = value;                                                                     \
        check_creation_fails(self, &own, EPF_ERROR_MISMATCH, #field " is " words);                 \
    } while (0)

static void fail_together(rank_context *self) {
    CHECK_DISAGREEMENT(experts, 11, "11 on rank 2, but 10 on rank 0");
    CHECK_DISAGREEMENT(identity_experts, 1, "1 on rank 2");
    CHECK_DISAGREEMENT(max_topk, 3, "3 on rank 2");
    CHECK_DISAGREEMENT(dtype, EPF_FLOAT16, "float16 on rank 2, but float32 on rank 0");
    CHECK_DISAGREEMENT(hidden, 31, "31 on rank 2");
    CHECK_DISAGREEMENT(max_tokens, 0, "0 on rank 2");
    CHECK_DISAGREEMENT(window_bytes, 0, "0 on rank 2");
    CHECK_DISAGREEMENT(arena_bytes, 1, "1 on rank 2");
    CHECK_DISAGREEMENT(sms, 1, "1 on rank 2");
    CHECK_DISAGREEMENT(max_statistics, 5, "5 on rank 2");
    CHECK_DISAGREEMENT(invariant, true, "1 on rank 2");

    bool guilty = self->rank == 1;
    epf_status refused = guilty ? EPF_ERROR_ARGUMENT : EPF_ERROR_PEER;
    epf_group_config config = small_config();
    check_creation_fails(self, guilty ? NULL : &config, refused,
                         "rank 1 failed to create the group: config is NULL");
    config.max_topk = guilty ? 99 : 2;
    check_creation_fails(self, &config, refused, "rank 1 failed to create the group: max_topk is");
    config = small_config();
    config.arena_bytes = (size_t)1 << 45;
    check_creation_fails(self, &config, EPF_ERROR_MEMORY, "the windows and arena take");
    if (test_backend == EPF_BACKEND_CUDA) {
        CHECK_DISAGREEMENT(backend, EPF_BACKEND_CPU, "cpu on rank 2, but cuda on rank 0");
        config = small_config();
        config.device = guilty ? 99 : 0;
        check_creation_fails(self, &config, refused, "device is 99");
    }
}

static void fail_and_recover(rank_context *self) {
    fail_together(self);
    epf_group_destroy(create_group(self, small_config()));
}

static void creation_fails_on_all_ranks(void) {
    run_ranks_each_way(fail_and_recover, 3);
}

// A caller's own bootstrap, which gives out after a number of all-gathers.
typedef struct failing_bootstrap {
    epf_bootstrap inner;
    int gathers_left;
} failing_bootstrap;

static int gather_for_a_while(void *context, const void *mine, void *all, size_t bytes) {
    failing_bootstrap *state = context;
    if (state->gathers_left-- <= 0)
        return -42;
    return state->inner.allgather(state->inner.context, mine, all, bytes);
}

static void falter_at_every_point(rank_context *self) {
    epf_group_config config = small_config();
    epf_group *group = NULL;
    for (int gathers = 0; !group; gathers++) {
        failing_bootstrap state = {self->bootstrap, gathers};
        epf_bootstrap own = {sizeof own, self->rank, self->ranks, gather_for_a_while, &state};
        epf_status status = epf_group_create(&config, &own, &group);
        if (state.gathers_left < 0)
            CHECK_FAILS(status, EPF_ERROR_SYSTEM, "allgather gave -42");
        else
            CHECK_OK(status);
    }
    epf_group_destroy(group);
}

static void number_ranks_backwards(rank_context *self) {
    epf_group_config config = small_config();
    self->bootstrap.rank = self->ranks - 1 - self->rank;
    check_creation_fails(self, &config, EPF_ERROR_MISMATCH, "came from rank 1 of 2");
}

static void a_faulty_bootstrap_is_reported(void) {
    run_ranks_each_way(falter_at_every_point, 3);
    run_ranks((rank_run){.function = number_ranks_backwards, .ranks = 2});
}

// Makes the last rank seem to be elsewhere, by changing a byte wherever its host is described.
typedef struct fake_host {
    epf_bootstrap inner;
    size_t changed_byte;
} fake_host;

static int gather_in_disguise(void *context, const void *mine, void *all, size_t bytes) {
    fake_host *state = context;
    epf_host host;
    CHECK_OK(epf_identify_host(&host));
    int result = state->inner.allgather(state->inner.context, mine, all, bytes);
    char *last = (char *)all + (size_t)(state->inner.ranks - 1) * bytes;
    char *found = memmem(last, bytes, &host, sizeof host);
    if (found)
        found[state->changed_byte] ^= 1;
    return result;
}

static void seem_far_apart(rank_context *self) {
    epf_group_config config = small_config();
    fake_host state = {self->bootstrap, offsetof(epf_host, boot)};
    rank_context far = {
        .bootstrap = {sizeof(epf_bootstrap), self->rank, self->ranks, gather_in_disguise, &state}};
    epf_group *group = create_group(&far, config);
    epf_group_info info = {.size = sizeof info};
    CHECK_OK(epf_group_get_info(group, &info));
    CHECK(info.nodes == 2 && info.node == (self->rank == 2));
    CHECK(info.transport == (config.backend ? EPF_TRANSPORT_NCCL : EPF_TRANSPORT_MPI));
    epf_group_destroy(group);
    config.transport = EPF_TRANSPORT_PEER_MEMORY;
    check_creation_fails(&far, &config, EPF_ERROR_UNAVAILABLE, "rank 2 is on host");
    state.changed_byte = offsetof(epf_host, network);
    check_creation_fails(&far, &config, EPF_ERROR_UNAVAILABLE, "different network namespaces");
}

static void ranks_out_of_reach_need_a_network(void) {
    use_loopback(small_config().backend);
    run_ranks((rank_run){.function = seem_far_apart, .ranks = 3});
    epf_substitute_transport(NULL);
}

// Each further descriptor lets creation get one point further before it fails.
static void starve(rank_context *self, int victim, const char *words) {
    epf_group_config config = small_config();
    epf_group *group = NULL;
    struct rlimit usual, tight;
    CHECK(getrlimit(RLIMIT_NOFILE, &usual) == 0);
    int lowest_unused = dup(STDERR_FILENO), failures = -1;
    close(lowest_unused);
    for (tight = usual, tight.rlim_cur = (rlim_t)lowest_unused; !group; tight.rlim_cur++) {
        double began = clock_us();
        CHECK(self->rank != victim || setrlimit(RLIMIT_NOFILE, &tight) == 0);
        epf_status status = epf_group_create(&config, &self->bootstrap, &group);
        CHECK(setrlimit(RLIMIT_NOFILE, &usual) == 0);
        CHECK(clock_us() - began < config.timeout_seconds * 1e6 / 2);
        if (status != EPF_OK) {
            CHECK_FAILS(status, self->rank == victim ? EPF_ERROR_SYSTEM : EPF_ERROR_PEER, words);
            CHECK(strstr(epf_last_error(), "ulimit -n"));
        }
        failures++;
    }
    CHECK(failures > self->ranks);
    epf_group_destroy(group);
}

static void starve_in_turn(rank_context *self) {
    starve(self, 0, "rank 0 failed");
    starve(self, 2, "rank 2 failed");
}

// The CUDA driver takes descriptors of its own, and words their lack in its own way.
static void a_lack_of_descriptors_fails_all_at_once(void) {
    epf_backend chosen = test_backend;
    test_backend = EPF_BACKEND_CPU;
    run_ranks((rank_run){.function = starve_in_turn, .ranks = 3, .processes = 3});
    test_backend = chosen;
}

// ---- Leaks ----

typedef struct resource_counts {
    int64_t descriptors, threads, segments, heap_bytes, device_bytes;
} resource_counts;

static int64_t count_entries(const char *path) {
    int64_t count = 0;
    DIR *folder = opendir(path);
    CHECK(folder);
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

static resource_counts count_resources(rank_context *self) {
    resource_counts held = {0};
    barrier(self);
    // Ranks take turns, since looking takes a descriptor and memory too.
    for (int turn = 0; turn < self->ranks; turn++, barrier(self)) {
        if (turn != self->rank)
            continue;
        held.descriptors = count_entries("/proc/self/fd");
        held.threads = count_entries("/proc/self/task");
        FILE *maps = fopen("/proc/self/maps", "re");
        CHECK(maps);
        for (char line[512]; fgets(line, sizeof line, maps);)
            held.segments += strstr(line, "memfd:epflow") != NULL;
        fclose(maps);
        held.heap_bytes = (int64_t)mallinfo2().uordblks;
#if EPF_WITH_CUDA
        size_t unused = 0, total = 0;
        if (test_backend == EPF_BACKEND_CUDA)
            CHECK(cudaMemGetInfo(&unused, &total) == cudaSuccess);
        held.device_bytes = (int64_t)(total - unused);
#endif
    }
    return held;
}

static void create_often(rank_context *self, int times) {
    for (int round = 0; round < times; round++) {
        void *memory = NULL;
        epf_group *group = create_group(self, small_config());
        CHECK_OK(epf_group_alloc(group, 1000, &memory));
        epf_group_destroy(group);
    }
    fail_together(self);
    falter_at_every_point(self);
}

static void create_without_leaks(rank_context *self) {
    // The C library and CUDA keep some things from their first use.
    create_often(self, 5);
    (void)count_resources(self);
    resource_counts before = count_resources(self);
    const char *asked = getenv("EPFLOW_TEST_CREATIONS");
    int times = asked ? (int)strtol(asked, NULL, 10) : test_backend == EPF_BACKEND_CPU ? 1000 : 30;
    create_often(self, times);
    resource_counts after = count_resources(self);
    CHECK(after.descriptors == before.descriptors && after.threads == before.threads);
    CHECK(after.segments == 0);
    // Less than a segment for every other creation, or than malloc's smallest block for each.
    CHECK_THAT(after.device_bytes - before.device_bytes < (int64_t)times << 20,
               "%lld more bytes of GPU memory",
               (long long)(after.device_bytes - before.device_bytes));
    CHECK_THAT(test_backend == EPF_BACKEND_CUDA || after.heap_bytes - before.heap_bytes < 30000,
               "%lld more bytes of heap", (long long)(after.heap_bytes - before.heap_bytes));
}

static void creations_leak_nothing(void) {
    run_ranks((rank_run){.function = create_without_leaks, .ranks = 3});
    run_ranks((rank_run){.function = create_without_leaks, .ranks = 3, .processes = 2});
}

// ---- The arena ----

static void the_arena_reuses_and_refuses(void) {
    const size_t quarter = 1 << 18;
    epf_group *group = create_alone(small_config());
    void *parts[4], *extra = NULL;
    for (int at = 0; at < 4; at++)
        CHECK_OK(epf_group_alloc(group, quarter - 255, &parts[at]));
    CHECK_FAILS(epf_group_alloc(group, 1, &extra), EPF_ERROR_MEMORY, "0 of its 1048576 are free");
    CHECK_OK(epf_group_free(group, parts[0]));
    CHECK_OK(epf_group_free(group, parts[2]));
    CHECK_FAILS(epf_group_alloc(group, 2 * quarter, &extra), EPF_ERROR_MEMORY,
                "262144 in one piece");
    CHECK_FAILS(epf_group_alloc(group, SIZE_MAX, &extra), EPF_ERROR_MEMORY, "no room");
    CHECK_FAILS(epf_group_free(group, parts[2]), EPF_ERROR_ARGUMENT, "freed already");
    CHECK_FAILS(epf_group_free(group, (char *)parts[1] + 256), EPF_ERROR_ARGUMENT, "did not give");
    CHECK_OK(epf_group_free(group, parts[1]));
    CHECK_OK(epf_group_alloc(group, 3 * quarter, &extra));
    CHECK(extra == parts[0]);
    CHECK_OK(epf_group_alloc(group, 0, &extra));
    CHECK(extra == NULL);
    CHECK_OK(epf_group_free(group, NULL));
    epf_group_destroy(group);
}

static epf_group *shared_group;
static bool taken[(1 << 20) / 256];

static void mark(const char *memory, size_t bytes, bool value) {
    size_t offset =
        (size_t)(memory - shared_group->comm.segment - shared_group->comm.offsets.arena);
    CHECK((uintptr_t)memory % 256 == 0 && offset + bytes <= 1 << 20);
    for (size_t unit = offset / 256; unit * 256 < offset + bytes; unit++)
        CHECK(__atomic_exchange_n(&taken[unit], value, __ATOMIC_RELAXED) != value);
}

static void churn(rank_context *self) {
    struct {
        void *memory;
        size_t bytes;
    } held[16] = {0};
    uint64_t seed = (uint64_t)self->rank;
    for (int round = 0; round < 20000 + 16; round++) {
        int at = round < 20000 ? (int)random_between(&seed, 0, 15) : round - 20000;
        if (held[at].memory) {
            mark(held[at].memory, held[at].bytes, false);
            CHECK_OK(epf_group_free(shared_group, held[at].memory));
            held[at].memory = NULL;
        } else if (round < 20000) {
            held[at].bytes = (size_t)random_between(&seed, 1, 8000);
            CHECK_OK(epf_group_alloc(shared_group, held[at].bytes, &held[at].memory));
            mark(held[at].memory, held[at].bytes, true);
        }
    }
}

static void threads_share_the_arena(void) {
    void *whole = NULL;
    shared_group = create_alone(small_config());
    run_ranks((rank_run){.function = churn, .ranks = 4, .own_bootstrap = true});
    CHECK_OK(epf_group_alloc(shared_group, 1 << 20, &whole));
    epf_group_destroy(shared_group);
}

int main(int argc, char **argv) {
    static const test_case cases[] = {
        CASE(experts_are_dealt_in_runs),
        CASE(the_decode_window_is_small),
        CASE(bad_configs_are_refused),
        CASE(ranks_reach_each_others_memory),
        CASE(memory_outlives_its_rank),
        CASE(creation_fails_on_all_ranks),
        CASE(a_faulty_bootstrap_is_reported),
        CASE(ranks_out_of_reach_need_a_network),
        CASE(a_lack_of_descriptors_fails_all_at_once),
        CASE(the_arena_reuses_and_refuses),
        CASE(threads_share_the_arena),
        CASE(creations_leak_nothing),
    };
    become_ranks_if_asked(argc, argv);
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
