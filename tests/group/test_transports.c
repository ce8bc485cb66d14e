// Choosing a transport, and what is said when it cannot be had.
#include "comm/loader.h"
#include "ranks.h"
#include "support/loopback.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

static void none_is_loaded_unasked(void) {
    epf_group_config config = small_config();
    epf_bootstrap alone = {.size = sizeof alone, .ranks = 1};
    epf_group *group = NULL;
    epf_group_info info = {.size = sizeof info};
    CHECK_OK(epf_group_create(&config, &alone, &group));
    CHECK_OK(epf_group_get_info(group, &info));
    CHECK(info.transport == EPF_TRANSPORT_PEER_MEMORY && info.network_bytes == 0);
    CHECK(!dlopen("libepflow-mpi.so", RTLD_NOW | RTLD_NOLOAD));
    epf_group_destroy(group);
}

static void bad_choices_are_refused(void) {
    epf_group_config config = small_config();
    epf_group_info info = {.size = sizeof info};
    config.transport = (epf_transport)9;
    CHECK_FAILS(epf_group_preview(&config, 0, 2, &info), EPF_ERROR_ARGUMENT, "transport is 9");
    CHECK_FAILS(epf_transport_load(config.transport), EPF_ERROR_ARGUMENT, "transport is 9");
    CHECK(strcmp(epf_transport_name(config.transport), "unknown") == 0);
    config.transport = EPF_TRANSPORT_NCCL;
    CHECK_FAILS(epf_group_preview(&config, 0, 2, &info), EPF_ERROR_ARGUMENT, "cuda back end");
}

static void an_absent_one_says_what_to_install(void) {
    epf_group_config config = small_config();
    epf_bootstrap alone = {.size = sizeof alone, .ranks = 1};
    epf_group *group = NULL;
    config.transport = EPF_TRANSPORT_MPI;
    setenv("EPFLOW_PLUGIN_PATH", "/nonexistent", 1);
    CHECK_FAILS(epf_group_create(&config, &alone, &group), EPF_ERROR_UNAVAILABLE, "libopenmpi-dev");
    CHECK_FAILS(epf_transport_load(EPF_TRANSPORT_NCCL), EPF_ERROR_UNAVAILABLE,
                EPF_WITH_HIP ? "install RCCL" : "install NCCL");
    CHECK_FAILS(epf_transport_load(EPF_TRANSPORT_NVSHMEM), EPF_ERROR_UNAVAILABLE,
                EPF_WITH_HIP ? "lacks the nvshmem" : "NVSHMEM_ROOT");
    CHECK_FAILS(epf_transport_load(EPF_TRANSPORT_NCCL_GIN), EPF_ERROR_UNAVAILABLE,
                EPF_WITH_HIP ? "lacks the nccl_gin" : "NCCL 2.32");
    CHECK_OK(epf_transport_load(EPF_TRANSPORT_PEER_MEMORY));
    unsetenv("EPFLOW_PLUGIN_PATH");
}

static void force(rank_context *self) {
    epf_group_config config = small_config();
    epf_group_info info = {.size = sizeof info};
    epf_group *group = NULL;
    config.transport = self->rank ? EPF_TRANSPORT_MPI : EPF_TRANSPORT_AUTO;
    CHECK_FAILS(epf_group_create(&config, &self->bootstrap, &group), EPF_ERROR_MISMATCH,
                "transport is mpi on rank 1");
    config.transport = EPF_TRANSPORT_MPI;
    for (int nodes = 1; nodes <= 2; nodes++) {
        config.node = self->rank % nodes;
        group = create_group(self, config);
        CHECK_OK(epf_group_get_info(group, &info));
        CHECK(info.transport == (nodes > 1 ? EPF_TRANSPORT_MPI : EPF_TRANSPORT_PEER_MEMORY));
        CHECK(info.nodes == nodes && (info.network_bytes > 0) == (nodes > 1));
        epf_group_destroy(group);
    }
}

static void a_forced_one_runs_between_nodes(void) {
    use_loopback(EPF_BACKEND_CPU);
    run_ranks((rank_run){.function = force, .ranks = 3});
    epf_substitute_transport(NULL);
}

int main(int argc, char **argv) {
    static const test_case cases[] = {
        CASE(none_is_loaded_unasked),
        CASE(bad_choices_are_refused),
        CASE(an_absent_one_says_what_to_install),
        CASE(a_forced_one_runs_between_nodes),
    };
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
