// The choice of a transport between the GPUs of several hosts, on the emulator.
#include "../recovery/layer.h"
#include "comm/loader.h"
#include "comm/system.h"
#include "delayed_link.h"
#include "support/loopback.h"

#include <string.h>

static _Thread_local int own_host;
static epf_transport expected;

// The linker puts this in place of epf_identify_host.
// NOLINTNEXTLINE(bugprone-reserved-identifier)
epf_status __wrap_epf_identify_host(epf_host *host) {
    memset(host, 0, sizeof *host);
    host->boot[0] = (char)('a' + own_host);
    return EPF_OK;
}

static void choose(rank_context *context) {
    own_host = context->rank > 0;
    epf_group *group = create_group(context, layer_config(context->ranks));
    epf_group_info info = {.size = sizeof info};
    CHECK_OK(epf_group_get_info(group, &info));
    CHECK(info.transport == expected && info.nodes == 2);
    layer self;
    layer_open(&self, group, 0);
    barrier(context);
    CHECK_OK(layer_step(&self, 0));
    barrier(context);
    layer_close(&self);
    epf_group_destroy(group);
}

static void expect_choice(epf_transport transport) {
    expected = transport;
    run_ranks((rank_run){.function = choose, .ranks = 3});
}

static void gin_comes_first_where_it_works(void) {
    use_loopback(EPF_BACKEND_CUDA);
    expect_choice(EPF_TRANSPORT_NCCL); // There is no plug-in.
    use_delayed_link(true);
    expect_choice(EPF_TRANSPORT_NCCL_GIN);
    rank_without_link = 1;
    expect_choice(EPF_TRANSPORT_NCCL);
    CHECK(strcmp(abandoned_segment, ABANDONED_MARK) == 0); // It has outlived the group.
    rank_without_link = -1;
}

static void ask_in_vain(rank_context *context) {
    epf_group *group = NULL;
    epf_group_config config = small_config();
    own_host = context->rank;
    config.transport = expected;
    if (expected == EPF_TRANSPORT_NVSHMEM)
        CHECK_FAILS(epf_group_create(&config, &context->bootstrap, &group), EPF_ERROR_ARGUMENT,
                    "for low latency");
    else
        CHECK_FAILS(epf_group_create(&config, &context->bootstrap, &group),
                    context->rank ? EPF_ERROR_UNAVAILABLE : EPF_ERROR_PEER, "has no link");
}

static void a_forced_one_says_what_it_lacks(void) {
    rank_without_link = 1;
    for (expected = EPF_TRANSPORT_NVSHMEM; expected <= EPF_TRANSPORT_NCCL_GIN; expected++) {
        use_delayed_link(expected == EPF_TRANSPORT_NCCL_GIN);
        run_ranks((rank_run){.function = ask_in_vain, .ranks = 2});
    }
    rank_without_link = -1;
}

int main(int argc, char **argv) {
    static const test_case cases[] = {CASE(gin_comes_first_where_it_works),
                                      CASE(a_forced_one_says_what_it_lacks)};
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
