// The ways to NCCL that the exchange's suite does not take: from the caller's communicator, and in
// place of peer access.
#include "../recovery/layer.h"

#include "comm/segment.h"

#include <nccl.h>

#define RANKS 2

static bool lacks_peer_access;

// The linker sends the library's calls here, since one GPU always has access to itself.
epf_status __real_epf_segment_enable_access(epf_segment *segment);
epf_status __wrap_epf_segment_enable_access(epf_segment *segment) {
    if (lacks_peer_access && segment->imported)
        return EPF_FAIL(EPF_ERROR_UNAVAILABLE, "the test denies peer access");
    return __real_epf_segment_enable_access(segment);
}

static void step_over_nccl(rank_context *context, epf_group_config config) {
    epf_group_info info = {.size = sizeof info};
    epf_group *group = create_group(context, config);
    CHECK_OK(epf_group_get_info(group, &info));
    CHECK(info.transport == EPF_TRANSPORT_NCCL && info.nodes == RANKS);
    for (int mode = 0; mode < MODES; mode++) {
        layer self;
        layer_open(&self, group, mode);
        CHECK_OK(layer_step(&self, (uint64_t)mode));
        barrier(context);
        layer_close(&self);
    }
    epf_group_destroy(group);
}

// The communicator numbers the ranks in reverse, and outlives two groups.
static void bring_a_communicator(rank_context *context) {
    ncclUniqueId own, ids[RANKS];
    ncclComm_t communicator = NULL;
    claim_nccl_host(context->rank);
    CHECK(ncclGetUniqueId(&own) == ncclSuccess);
    CHECK(context->bootstrap.allgather(context->bootstrap.context, &own, ids, sizeof own) == 0);
    CHECK(ncclCommInitRank(&communicator, RANKS, ids[0], RANKS - 1 - context->rank) == ncclSuccess);
    epf_group_config config = layer_config(RANKS);
    config.transport = EPF_TRANSPORT_NCCL;
    config.communicator = communicator;
    config.node = context->rank;
    step_over_nccl(context, config);
    step_over_nccl(context, config);
    CHECK(ncclCommDestroy(communicator) == ncclSuccess);
}

static void a_group_starts_from_the_callers_communicator(void) {
    run_ranks((rank_run){.function = bring_a_communicator, .ranks = RANKS, .processes = RANKS});
}

static void lack_peer_access(rank_context *context) {
    claim_nccl_host(context->rank);
    lacks_peer_access = context->rank == 1;
    step_over_nccl(context, layer_config(RANKS));
}

static void nccl_takes_over_without_peer_access(void) {
    run_ranks((rank_run){.function = lack_peer_access, .ranks = RANKS, .processes = RANKS});
}

int main(int argc, char **argv) {
    static const test_case cases[] = {CASE(a_group_starts_from_the_callers_communicator),
                                      CASE(nccl_takes_over_without_peer_access)};
    become_ranks_if_asked(argc, argv);
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
