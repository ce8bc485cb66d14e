// Signals that land long after their flush, as GIN allows: on a GPU over NCCL, and on the emulator
// over the delayed link. The summaries' signals are the late ones, and all others overtake them.
#include "../recovery/layer.h"
#include "comm/system.h"
#include "delayed_link.h"

#include <stdlib.h>
#include <string.h>

#define LATENESS_MS 200
#define TEXT(number) #number
#define TEXT_OF(macro) TEXT(macro)
#define RANKS 3

static _Thread_local bool interrupts;

static bool is_interrupted(void *context) {
    (void)context;
    return interrupts;
}

static epf_group *create_on_two_nodes(rank_context *context) {
    epf_group_config config = layer_config(RANKS);
    config.transport = EPF_TRANSPORT_NCCL_GIN;
    config.node = 1 + (context->rank > 0);
    config.window_bytes *= 16; // so that a step has one round
    config.interrupted = is_interrupted;
    return create_group(context, config);
}

static void send_alone(rank_context *context, layer *self, uint64_t step) {
    layer_load(self, step);
    if (context->rank == 0)
        CHECK_OK(epf_dispatch_send(self->group, &self->handle, &self->dispatch, self->stream));
    device_sync(test_backend, self->stream);
    barrier(context);
}

// A summary's signal that landed after the reset would spoil its flag for every later step, so two
// steps of two calls go once round the ring.
static void reset_with_signals_under_way(rank_context *context) {
    epf_group *group = create_on_two_nodes(context);
    layer self;
    layer_open(&self, group, 0);
    barrier(context);
    send_alone(context, &self, 0);
    interrupts = true;
    epf_status status = epf_group_reset(group, &context->bootstrap);
    interrupts = false;
    // A busy machine may have given the signal time to land.
    CHECK_THAT(status == EPF_OK || strstr(epf_last_error(), "aborted"), "%s", epf_last_error());
    CHECK_OK(epf_group_reset(group, &context->bootstrap));
    CHECK_OK(epf_group_set_timeout(group, 10));
    for (uint64_t step = 1; step <= 2; step++)
        CHECK_OK(layer_step(&self, step));
    barrier(context);
    layer_close(&self);
    epf_group_destroy(group);
}

// Rank 0 refuses a call straight after a send. Its peers may report the send's step as refused too,
// with no rows, but their next steps are right, and so are those after a reset.
static void refuse_after_a_send(rank_context *context) {
    epf_group *group = create_on_two_nodes(context);
    layer sent, refused;
    layer_open(&sent, group, 0);
    layer_open(&refused, group, HIGH_THROUGHPUT);
    epf_handle handle = refused.handle;
    handle.regime = EPF_LOW_LATENCY;
    layer_load(&sent, 0);
    barrier(context);
    CHECK_OK(epf_dispatch_send(group, &sent.handle, &sent.dispatch, sent.stream));
    if (context->rank == 0)
        CHECK_FAILS(epf_dispatch(group, &handle, NULL, sent.stream), EPF_ERROR_ARGUMENT, "NULL");
    else
        epf_sleep_ns(LATENESS_MS / 4 * EPF_NS_PER_MS);
    CHECK_OK(epf_receive(group, &sent.handle, sent.stream));
    if (context->rank > 0) {
        device_sync(test_backend, sent.stream);
        epf_status status = epf_group_check(group);
        CHECK(status == EPF_OK || status == EPF_ERROR_PEER);
        layer_check_dispatch(&sent, status);
        CHECK_FAILS(epf_dispatch(group, &handle, NULL, sent.stream), EPF_ERROR_ARGUMENT, "NULL");
    }
    device_sync(test_backend, sent.stream);
    epf_status status = epf_group_check(group);
    CHECK(status == EPF_OK || (context->rank == 0 && status == EPF_ERROR_PEER));
    if (context->rank == 0)
        layer_check_dispatch(&sent, status);
    for (uint64_t step = 1; step <= 2; step++)
        CHECK_OK(layer_step(&sent, step));
    barrier(context);
    CHECK_OK(epf_group_reset(group, &context->bootstrap));
    CHECK_OK(layer_step(&refused, 3));
    barrier(context);
    layer_close(&refused);
    layer_close(&sent);
    epf_group_destroy(group);
}

static void run(rank_function *function) {
#ifdef EMULATED
    use_delayed_link(true);
#else
    skip_without(EPF_TRANSPORT_NCCL_GIN);
#endif
    run_ranks((rank_run){.function = function, .ranks = RANKS});
}

static void a_reset_waits_for_them(void) {
    run(reset_with_signals_under_way);
}

static void a_refusal_that_overtakes_them_gives_no_wrong_rows(void) {
    run(refuse_after_a_send);
}

int main(int argc, char **argv) {
    static const test_case cases[] = {CASE(a_reset_waits_for_them),
                                      CASE(a_refusal_that_overtakes_them_gives_no_wrong_rows)};
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
    setenv("EPFLOW_TEST_LATE_SIGNALS", TEXT_OF(LATENESS_MS), 1);
    claim_nccl_host(0);
    use_test_rma_plugin();
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
