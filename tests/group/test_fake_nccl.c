// The NCCL plug-in as rank 0 of 3, against a fake NCCL that hangs and fails on demand.
#include "check.h"
#include "comm/nccl/watchdog.h"
#include "comm/system.h"
#include "fake_nccl.h"

#include <string.h>

#define RANKS 3
#define MOST_PAUSES 100
#define SHORT_NS (50 * EPF_NS_PER_MS)
#define LONG_NS (20 * EPF_NS_PER_SECOND)

extern const epf_transport_ops epf_transport_plugin;
static const epf_transport_ops *const ops = &epf_transport_plugin;

static uint64_t timeout_ns, aborted;
static epf_async_error async_error;
static int gathers_left; // before one says that a peer has failed
static void *state;

// The other ranks say what this one does.
static epf_status gather(const epf_transport_ctx *ctx, epf_status status, const void *mine,
                         size_t bytes, const void **all) {
    static char gathered[RANKS * 512];
    for (int rank = 0; bytes && rank < ctx->ranks; rank++)
        memcpy(gathered + (size_t)rank * bytes, mine, bytes);
    if (all)
        *all = gathered;
    return gathers_left-- == 0 ? EPF_FAIL(EPF_ERROR_PEER, "a peer failed") : status;
}

// It counts pauses, not time, so that only a wait that hangs is ended, however busy the machine is.
static epf_async_cause pause_briefly(const epf_transport_ctx *ctx, int64_t *pauses) {
    if (++*pauses < MOST_PAUSES)
        return EPF_ASYNC_NONE;
    return *ctx->aborted ? EPF_ASYNC_ABORTED : EPF_ASYNC_TIMEOUT;
}

static epf_transport_ctx ctx = {.ranks = RANKS,
                                .nodes = (const int32_t[]){0, 1, 2},
                                .timeout_ns = &timeout_ns,
                                .aborted = &aborted,
                                .async_error = &async_error,
                                .set_message = epf_set_message,
                                .gather = gather,
                                .pause = pause_briefly};

static void begin(void) {
    fake_nccl_reset();
    memset(&async_error, 0, sizeof async_error);
    timeout_ns = LONG_NS;
    aborted = 0;
    gathers_left = -1;
    ctx.communicator = NULL;
}

static void shorten_deadline(void) {
    __atomic_store_n(&timeout_ns, SHORT_NS, __ATOMIC_RELAXED);
}

static void close_expecting(int aborts, int destroys) {
    ops->close(state);
    for (int64_t end = epf_now_ns() + LONG_NS; fake.aborts + fake.destroys == 0;)
        CHECK(epf_now_ns() < end);
    CHECK(fake.aborts == aborts && fake.destroys == destroys);
}

static epf_status receive_from(int peer) {
    static char byte;
    epf_message message = {.peer = peer, .data = &byte, .bytes = 1};
    EPF_TRY(ops->start(state, &(epf_send_batch){.receives = &message, .receive_count = 1}, NULL));
    return ops->finish(state, NULL);
}

static void expect_time_out_naming(int peer) {
    for (int64_t end = epf_now_ns() + LONG_NS; !fake.aborts; epf_sleep_ns(EPF_NS_PER_MS))
        CHECK(epf_now_ns() < end);
    CHECK(async_error.cause == EPF_ASYNC_TIMEOUT);
    for (int rank = 0; rank < RANKS; rank++)
        CHECK(async_error.silent[rank] == (rank == peer));
}

static void both_modes_work_and_only_blocking_waits_on_the_host(void) {
    for (int blocks = 0; blocks < 2; blocks++) {
        begin();
        fake.blocks = blocks;
        CHECK_OK(ops->open(&ctx, &state));
        fake.host_waits = 0;
        for (int batch = 0; batch < 3 * EPF_QUEUED_BATCHES; batch++)
            CHECK_OK(receive_from(1));
        CHECK(fake.groups == 1 + 3 * EPF_QUEUED_BATCHES && !async_error.cause);
        CHECK(fake.host_waits == (blocks ? 3 * EPF_QUEUED_BATCHES : 0));
        close_expecting(0, 1);
    }
}

static void every_wait_of_creation_ends(void) {
    for (int stage = 0; stage < 3; stage++)
        for (int aborts = 0; aborts < 2; aborts++) {
            begin();
            fake.creation_hangs = stage == 0;
            fake.hanging_launch = stage == 1;
            fake.hanging_kernel = stage == 2;
            aborted = (uint64_t)aborts;
            CHECK_FAILS(ops->open(&ctx, &state), aborts ? EPF_ERROR_ABORTED : EPF_ERROR_TIMEOUT,
                        stage ? "connect the ranks" : "create its communicator");
            close_expecting(1, 0);
        }
}

static void a_failed_creation_aborts_on_all_ranks(void) {
    begin();
    fake.creation_end = ncclSystemError;
    CHECK_FAILS(ops->open(&ctx, &state), EPF_ERROR_SYSTEM, "NCCL's words (its details)");
    close_expecting(1, 0);
    for (int gathers = 1; gathers <= 2; gathers++) {
        begin();
        gathers_left = gathers;
        CHECK_FAILS(ops->open(&ctx, &state), EPF_ERROR_PEER, "a peer failed");
        close_expecting(1, 0);
    }
}

// The fake fails on any call but ncclCommCount that gets the caller's communicator.
static void the_callers_communicator_is_left_alone(void) {
    int parent = RANKS;
    begin();
    ctx.communicator = &parent;
    fake.creation_hangs = true;
    CHECK_FAILS(ops->open(&ctx, &state), EPF_ERROR_TIMEOUT, "create its communicator");
    close_expecting(1, 0);
    parent = RANKS + 1;
    CHECK_FAILS(ops->open(&ctx, &state), EPF_ERROR_ARGUMENT, "communicator has 4 ranks");
    ops->close(state);
}

static void a_time_out_names_the_stuck_batchs_peer(void) {
    const int queues[] = {1, EPF_QUEUED_BATCHES + 1};
    for (int blocks = 0; blocks < 2; blocks++)
        for (size_t at = 0; at < EPF_COUNT_OF(queues); at++) {
            begin();
            fake.blocks = blocks;
            fake.hanging_kernel = 3;
            CHECK_OK(ops->open(&ctx, &state));
            CHECK_OK(receive_from(1));
            CHECK_OK(receive_from(2));
            shorten_deadline();
            for (int queued = 0; queued < queues[at]; queued++)
                CHECK_OK(receive_from(1));
            expect_time_out_naming(2);
            close_expecting(1, 0);
        }
}

static void the_watchdog_ends_a_launch_that_hangs(void) {
    begin();
    fake.hanging_launch = 2;
    CHECK_OK(ops->open(&ctx, &state));
    shorten_deadline();
    CHECK_OK(receive_from(2));
    expect_time_out_naming(2);
    close_expecting(1, 0);
}

static void a_lost_peer_is_a_time_out_and_a_refusal_an_error(void) {
    begin();
    fake.failing_group = 2;
    fake.failure = ncclRemoteError;
    CHECK_OK(ops->open(&ctx, &state));
    CHECK_OK(receive_from(1));
    expect_time_out_naming(1);
    close_expecting(1, 0);

    begin();
    fake.failing_group = 2;
    fake.failure = ncclInvalidUsage;
    CHECK_OK(ops->open(&ctx, &state));
    epf_status status = receive_from(1);
    // The watchdog may see it first.
    CHECK(status == EPF_ERROR_SYSTEM || async_error.cause == EPF_ASYNC_TIMEOUT);
    close_expecting(1, 0);
}

int main(int argc, char **argv) {
    static const test_case cases[] = {
        CASE(both_modes_work_and_only_blocking_waits_on_the_host),
        CASE(every_wait_of_creation_ends),
        CASE(a_failed_creation_aborts_on_all_ranks),
        CASE(the_callers_communicator_is_left_alone),
        CASE(a_time_out_names_the_stuck_batchs_peer),
        CASE(the_watchdog_ends_a_launch_that_hangs),
        CASE(a_lost_peer_is_a_time_out_and_a_refusal_an_error),
    };
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
