// The choice of a transport between the GPUs of several hosts, with NCCL itself and simulated
// hosts.
#include "../recovery/layer.h"
#include "comm/system.h"

#include <stdlib.h>

static _Thread_local bool is_on_another_host;

// The linker puts the second in place of epf_identify_host.
// NOLINTBEGIN(bugprone-reserved-identifier)
epf_status __real_epf_identify_host(epf_host *host);
epf_status __wrap_epf_identify_host(epf_host *host) {
    epf_status status = __real_epf_identify_host(host);
    host->boot[0] = (char)(host->boot[0] ^ is_on_another_host);
    return status;
}
// NOLINTEND(bugprone-reserved-identifier)

static void expect_choice(rank_context *context, epf_transport expected) {
    is_on_another_host = context->rank > 0;
    epf_group *group = create_group(context, layer_config(context->ranks));
    epf_group_info info = {.size = sizeof info};
    CHECK_OK(epf_group_get_info(group, &info));
    CHECK_THAT(info.transport == expected && info.nodes == 2, "it is %s, between %d nodes",
               epf_transport_name(info.transport), info.nodes);
    for (int mode = 0; mode <= HIGH_THROUGHPUT; mode++) {
        layer self;
        layer_open(&self, group, mode);
        barrier(context);
        CHECK_OK(layer_step(&self, (uint64_t)mode));
        barrier(context);
        layer_close(&self);
    }
    epf_group_destroy(group);
}

static void go_without_gin(rank_context *context) {
    claim_nccl_host(context->rank);
    unsetenv("NCCL_RMA_PLUGIN");
    epf_group *group = NULL;
    epf_group_config config = layer_config(context->ranks);
    config.transport = EPF_TRANSPORT_NCCL_GIN;
    config.node = 1 + context->rank;
    CHECK_FAILS(epf_group_create(&config, &context->bootstrap, &group), EPF_ERROR_UNAVAILABLE,
                "NCCL offers no GIN");
    expect_choice(context, EPF_TRANSPORT_NCCL);
}

static void send_and_receive_serve_where_nccl_offers_no_gin(void) {
    skip_without(EPF_TRANSPORT_NCCL_GIN);
    run_ranks((rank_run){.function = go_without_gin, .ranks = 2, .processes = 2});
}

static void expect_gin(rank_context *context) {
    expect_choice(context, EPF_TRANSPORT_NCCL_GIN);
}

static void gin_is_chosen_where_nccl_offers_it(void) {
    claim_nccl_host(0);
    use_test_rma_plugin();
    skip_without(EPF_TRANSPORT_NCCL_GIN);
    run_ranks((rank_run){.function = expect_gin, .ranks = 3});
}

int main(int argc, char **argv) {
    static const test_case cases[] = {CASE(send_and_receive_serve_where_nccl_offers_no_gin),
                                      CASE(gin_is_chosen_where_nccl_offers_it)};
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
    become_ranks_if_asked(argc, argv);
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
