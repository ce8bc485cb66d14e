// What a group does for the host while steps run: errors, deadlines, abort, reset and destruction.
#include "group/group.h"
#include "ranks.h"
#include "support/device.h"

#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

#define SHORT_SECONDS 0.1
// Far below the tests' deadline, and far above any delay on a busy machine.
#define PROMPT_US 20e6
#define MOST_RANKS 4

// A rank that prepares one token's routing. Its arrays are in the arena.
typedef struct member {
    epf_group *group;
    epf_stream stream;
    epf_handle handle;
    int32_t *id, *counts;
} member;

static member join(rank_context *self, epf_group_config config) {
    member me = {
        .group = create_group(self, config),
        .stream = device_stream_create(test_backend),
        .handle = {.size = sizeof(epf_handle), .tokens = 1, .topk = 1, .capacity = MOST_RANKS},
    };
    CHECK_OK(epf_handle_bytes(me.group, &me.handle, &me.handle.memory_bytes));
    CHECK_OK(epf_group_alloc(me.group, me.handle.memory_bytes, &me.handle.memory));
    CHECK_OK(epf_group_alloc(me.group, sizeof(int32_t), (void **)&me.id));
    CHECK_OK(epf_group_alloc(me.group, MOST_RANKS * sizeof(int32_t), (void **)&me.counts));
    device_copy(test_backend, me.id, &me.group->comm.first_expert, sizeof(int32_t), me.stream);
    barrier(self);
    return me;
}

static void part(rank_context *self, member *me) {
    barrier(self);
    epf_group_destroy(me->group);
    device_stream_destroy(test_backend, me->stream);
}

static epf_status start(member *me) {
    epf_routing routing = {.size = sizeof routing, .ids = me->id};
    epf_receipt receipt = {.size = sizeof receipt, .source_counts = me->counts};
    return epf_prepare(me->group, &me->handle, &routing, &receipt, me->stream);
}

static epf_status finish(member *me, epf_status started) {
    device_sync(test_backend, me->stream);
    return started != EPF_OK ? started : epf_group_check(me->group);
}

static epf_status step(member *me) {
    return finish(me, start(me));
}

// Each rank's token stays at home.
static void check_counts(const rank_context *self, member *me) {
    int32_t counts[MOST_RANKS];
    device_copy(test_backend, counts, me->counts, sizeof counts, me->stream);
    for (int rank = 0; rank < self->ranks; rank++)
        CHECK(counts[rank] == (rank == self->rank));
    device_fill(test_backend, me->counts, 0xff, sizeof counts, me->stream);
}

static void recover(rank_context *self, member *me) {
    CHECK_OK(epf_group_set_timeout(me->group, small_config().timeout_seconds));
    CHECK_OK(epf_group_reset(me->group, &self->bootstrap));
    CHECK_OK(epf_group_check(me->group));
    for (int round = 0; round < 2 * EPF_RING; round++) {
        CHECK_OK(step(me));
        check_counts(self, me);
    }
}

// ---- Deadlines and aborts ----

static void miss_two_ranks(rank_context *self) {
    member me = join(self, small_config());
    bool silent[MOST_RANKS];
    CHECK_FAILS(epf_group_set_timeout(me.group, -1), EPF_ERROR_ARGUMENT, "seconds is -1");
    if (self->rank == 1) {
        CHECK_OK(epf_group_set_timeout(me.group, SHORT_SECONDS));
        CHECK_FAILS(step(&me), EPF_ERROR_TIMEOUT, "ranks 0, 2 stayed silent");
        CHECK_FAILS(epf_group_check(me.group), EPF_ERROR_TIMEOUT, "ranks 0, 2 stayed silent");
        CHECK_OK(epf_group_get_silent_ranks(me.group, silent));
        CHECK(silent[0] && !silent[1] && silent[2]);
        // Its step counter runs far ahead of the others'.
        for (int round = 0; round < 21; round++)
            CHECK_FAILS(step(&me), EPF_ERROR_TIMEOUT, "reset");
    }
    barrier(self);
    recover(self, &me);
    CHECK_OK(epf_group_get_silent_ranks(me.group, silent));
    CHECK(!silent[0] && !silent[1] && !silent[2]);
    part(self, &me);
}

static void a_time_out_sticks_until_a_reset(void) {
    run_ranks_each_way(miss_two_ranks, 3);
}

static epf_group *signalled_group;

static void abort_on_signal(int number) {
    (void)number;
    epf_group_abort(signalled_group); // NOLINT(bugprone-signal-handler)
}

static void *abort_soon(void *group) {
    usleep(50000);
    signalled_group = group;
    signal(SIGUSR1, abort_on_signal);
    raise(SIGUSR1);
    return NULL;
}

static void *shorten_soon(void *group) {
    usleep(50000);
    CHECK_OK(epf_group_set_timeout(group, SHORT_SECONDS));
    return NULL;
}

static void wait_alone(rank_context *self, member *me, void *(*rescue)(void *), epf_status status) {
    pthread_t thread;
    if (self->rank == 0) {
        double began = clock_us();
        CHECK(pthread_create(&thread, NULL, rescue, me->group) == 0);
        CHECK_FAILS(step(me), status, "reset");
        CHECK(clock_us() - began < PROMPT_US);
        pthread_join(thread, NULL);
    }
    barrier(self);
    recover(self, me);
}

static void be_rescued(rank_context *self) {
    member me = join(self, small_config());
    wait_alone(self, &me, abort_soon, EPF_ERROR_ABORTED);
    wait_alone(self, &me, shorten_soon, EPF_ERROR_TIMEOUT);
    part(self, &me);
}

static void a_wait_under_way_can_be_ended(void) {
    run_ranks((rank_run){.function = be_rescued, .ranks = 2});
}

static bool lose_patience(void *asked) {
    return ++*(int *)asked >= 3;
}

static void be_interrupted(rank_context *self) {
    int asked = 0;
    epf_group_config config = small_config();
    config.interrupted = self->rank == 0 ? lose_patience : NULL;
    config.interrupted_context = &asked;
    member me = join(self, config);
    epf_routing routing = {.size = sizeof routing, .ids = me.id};
    epf_sizes sizes = {.size = sizeof sizes};
    if (self->rank == 0) {
        CHECK_FAILS(epf_measure(me.group, &me.handle, &routing, &sizes, me.stream),
                    EPF_ERROR_ABORTED, "interrupted");
        CHECK(asked == 3);
    }
    part(self, &me);
}

static void a_host_wait_asks_whether_to_go_on(void) {
    run_ranks((rank_run){.function = be_interrupted, .ranks = 2});
}

// ---- Reset and destruction ----

// On the CPU a call returns only when its work is done, so only a send half can be left behind.
static void leave_work_behind(member *me) {
    epf_routing routing = {.size = sizeof routing, .ids = me->id};
    epf_dispatch_args args = {
        .size = sizeof args, .routing = &routing, .dtype = EPF_FLOAT32, .hidden = 1};
    CHECK_OK(epf_group_alloc(me->group, 4096, &args.output));
    args.input = me->id;
    CHECK_OK(epf_dispatch_send(me->group, &me->handle, &args, me->stream));
    if (test_backend == EPF_BACKEND_CPU)
        return;
    CHECK_OK(epf_receive(me->group, &me->handle, me->stream));
    for (int round = 0; round < 50; round++)
        CHECK_OK(start(me));
}

static void walk_away(rank_context *self) {
    member me = join(self, small_config());
    double began = clock_us();
    if (self->rank == 0)
        leave_work_behind(&me);
    recover(self, &me);
    if (self->rank == 0)
        leave_work_behind(&me);
    part(self, &me);
    CHECK(clock_us() - began < PROMPT_US);
}

static void queued_work_holds_up_neither_reset_nor_destruction(void) {
    run_ranks_each_way(walk_away, 2);
}

static void reset_wrongly(rank_context *self) {
    member me = join(self, small_config()), other = join(self, small_config());
    CHECK_FAILS(epf_group_reset(self->rank ? other.group : me.group, &self->bootstrap),
                EPF_ERROR_MISMATCH, "rank 1 resets another group");
    CHECK_FAILS(epf_group_reset(self->rank ? NULL : me.group, &self->bootstrap),
                self->rank ? EPF_ERROR_ARGUMENT : EPF_ERROR_PEER,
                "rank 1 failed to reset the group: group is NULL");
    epf_bootstrap alone = {.size = sizeof alone, .ranks = 1};
    CHECK_FAILS(epf_group_reset(me.group, &alone), EPF_ERROR_ARGUMENT, "for rank 0 of 1");
    recover(self, &other);
    recover(self, &me);
    part(self, &me);
    part(self, &other);
}

static void a_wrong_reset_fails_on_all(void) {
    run_ranks((rank_run){.function = reset_wrongly, .ranks = 2});
}

static void replay_across_resets(rank_context *self) {
    member me = join(self, small_config());
    device_capture_begin(me.stream);
    CHECK_OK(start(&me));
    device_graph *graph = device_capture_end(me.stream);
    for (int round = 0; round < 3; round++) {
        barrier(self);
        device_graph_launch(graph, me.stream);
        CHECK_OK(finish(&me, EPF_OK));
        check_counts(self, &me);
        if (self->rank == round % 2)
            device_graph_launch(graph, me.stream);
        CHECK_OK(epf_group_reset(me.group, &self->bootstrap));
    }
    device_graph_destroy(graph);
    part(self, &me);
}

static void jump_ahead(rank_context *self) {
    const uint64_t far = (UINT64_C(1) << 32) - 3;
    member me = join(self, small_config());
    epf_state state;
    // A peer that is a step ahead may be writing the rest.
    const size_t own_bytes = offsetof(epf_state, broken);
    CHECK_OK(epf_group_reset_to(me.group, &self->bootstrap, far));
    device_copy(test_backend, &state, me.group->comm.segment, own_bytes, me.stream);
    CHECK(state.first_step == far && state.counters[0].step == far - 1);
    CHECK_OK(step(&me));
    recover(self, &me);
    device_copy(test_backend, &state, me.group->comm.segment, own_bytes, me.stream);
    CHECK(state.first_step == far + 8);
    part(self, &me);
}

static void steps_go_on_after_a_reset(void) {
    run_ranks((rank_run){.function = jump_ahead, .ranks = 2});
    if (test_backend == EPF_BACKEND_CUDA)
        run_ranks((rank_run){.function = replay_across_resets, .ranks = 2});
}

// ---- From faults to messages ----

static void plant(epf_group *group, epf_fault_kind kind, uint64_t at, int64_t first,
                  int64_t second) {
    group->monitor->faults[kind] = (epf_fault){at, 5, first, second};
}

static int64_t signature(epf_step_kind kind, epf_dtype dtype, int64_t hash, int parity) {
    return hash << EPF_SIGNATURE_HASH_SHIFT | dtype << EPF_SIGNATURE_DTYPE_SHIFT |
           kind << EPF_SIGNATURE_KIND_SHIFT | parity;
}

static void read_planted_faults(rank_context *self) {
    epf_group *group = create_group(self, small_config());
    plant(group, EPF_FAULT_EXPERT_ID, 8, INT64_C(4294967299), 3);
    plant(group, EPF_FAULT_PEER_REFUSED, 10, 0, 0);
    plant(group, EPF_FAULT_CAPACITY, 9, 70, 64);
    CHECK_FAILS(epf_group_check(group), EPF_ERROR_CAPACITY,
                "is 64, but the rows for rank 0 need 70");
    CHECK_OK(epf_group_take_failure(group));
    CHECK_FAILS(epf_group_check(group), EPF_ERROR_EXPERT_ID, "token 3 chose expert 4294967299");
    CHECK_OK(epf_group_check(group));

    const int64_t ours = signature(EPF_STEP_LL_DISPATCH, EPF_BFLOAT16, 77, 0);
    const struct {
        epf_fault_kind kind;
        epf_status status;
        int64_t first;
        const char *words;
    } cases[] = {
        {EPF_FAULT_PEER_REFUSED, EPF_ERROR_PEER, 0, "rank 5 refused"},
        {EPF_FAULT_PEER_UNROUTED, EPF_ERROR_PEER, 0, "rank 5's handle holds no routing"},
        {EPF_FAULT_UNROUTED, EPF_ERROR_ARGUMENT, 0, "the handle holds no routing"},
        {EPF_FAULT_PEER_CAPACITY, EPF_ERROR_CAPACITY, 0, "rank 5's handle.capacity"},
        {EPF_FAULT_TOO_MANY_CHOSEN, EPF_ERROR_EXPERT_ID, 0, "more experts set in the map"},
        {EPF_FAULT_OTHER_HANDLE, EPF_ERROR_MISMATCH, 12, "routing of step 12"},
        {EPF_FAULT_OTHER_CALL, EPF_ERROR_MISMATCH,
         signature(EPF_STEP_HT_COMBINE, EPF_BFLOAT16, 77, 0),
         "rank 5 made a high-throughput combine where this rank made a low-latency dispatch"},
        {EPF_FAULT_OTHER_CALL, EPF_ERROR_MISMATCH,
         signature(EPF_STEP_LL_DISPATCH, EPF_DTYPE_NONE, 77, 0), "a low-latency prepare"},
        {EPF_FAULT_OTHER_CALL, EPF_ERROR_MISMATCH,
         signature(EPF_STEP_LL_DISPATCH, EPF_FLOAT16, 77, 0), "dtype is float16 on rank 5"},
        {EPF_FAULT_OTHER_CALL, EPF_ERROR_MISMATCH,
         signature(EPF_STEP_LL_DISPATCH, EPF_BFLOAT16, 78, 0), "hidden"},
        {EPF_FAULT_OTHER_CALL, EPF_ERROR_MISMATCH, ours | 1, "out of step"},
    };
    for (size_t at = 0; at < EPF_COUNT_OF(cases); at++) {
        plant(group, cases[at].kind, 9, cases[at].first, ours);
        CHECK_FAILS(epf_group_check(group), cases[at].status, cases[at].words);
        CHECK(epf_group_check(group) ==
              (epf_fault_is_sticky(cases[at].kind) ? cases[at].status : EPF_OK));
        CHECK_OK(epf_group_reset(group, &self->bootstrap));
    }
    epf_group_destroy(group);
}

static void faults_become_messages(void) {
    run_ranks((rank_run){.function = read_planted_faults, .ranks = 1});
}

int main(int argc, char **argv) {
    static const test_case cases[] = {
        CASE(faults_become_messages),
        CASE(a_time_out_sticks_until_a_reset),
        CASE(a_wait_under_way_can_be_ended),
        CASE(a_host_wait_asks_whether_to_go_on),
        CASE(queued_work_holds_up_neither_reset_nor_destruction),
        CASE(a_wrong_reset_fails_on_all),
        CASE(steps_go_on_after_a_reset),
    };
    become_ranks_if_asked(argc, argv);
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
