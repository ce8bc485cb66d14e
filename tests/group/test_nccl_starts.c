// The ways to NCCL that the exchange's suite does not take: beside the caller's communicator, and
// in place of peer access.
#include "../recovery/layer.h"

#include "comm/segment.h"
#include "device/cuda/copies.h"

#include <nccl.h>

#define RANKS 2
#define ELEMENTS 1000

// The linker sends the library's calls to these three, since one GPU always has access to itself.
static bool lacks_peer_access, loses_words, is_on_another_host;

epf_status __real_epf_segment_enable_access(epf_segment *segment);
epf_status __wrap_epf_segment_enable_access(epf_segment *segment) {
    if (lacks_peer_access && segment->imported && segment->kind == &epf_gpu_memory)
        return EPF_FAIL(EPF_ERROR_UNAVAILABLE, "the test denies peer access");
    return __real_epf_segment_enable_access(segment);
}

epf_status __real_epf_cuda_copy_words(const epf_word_copy *copies, int count);
epf_status __wrap_epf_cuda_copy_words(const epf_word_copy *copies, int count) {
    return loses_words ? EPF_OK : __real_epf_cuda_copy_words(copies, count);
}

epf_status __real_epf_identify_host(epf_host *host);
epf_status __wrap_epf_identify_host(epf_host *host) {
    epf_status status = __real_epf_identify_host(host);
    host->boot[0] = (char)(host->boot[0] ^ is_on_another_host);
    return status;
}

static void step_over_nccl(rank_context *context, epf_group_config config) {
    epf_group_info info = {.size = sizeof info};
    epf_group *group = create_group(context, config);
    CHECK_OK(epf_group_get_info(group, &info));
    CHECK(info.transport == EPF_TRANSPORT_NCCL && info.nodes == context->ranks);
    for (int mode = 0; mode < MODES; mode++) {
        layer self;
        layer_open(&self, group, mode);
        CHECK_OK(layer_step(&self, (uint64_t)mode));
        barrier(context);
        layer_close(&self);
    }
    epf_group_destroy(group);
}

static bool interrupt(void *context) {
    (void)context;
    return true;
}

// Holds a rank back after each large all-gather, one of which brings NCCL's id.
static int gather_and_dawdle(void *context, const void *mine, void *all, size_t bytes) {
    const epf_bootstrap *inner = context;
    int result = inner->allgather(inner->context, mine, all, bytes);
    if (inner->rank == 1 && bytes >= sizeof(ncclUniqueId))
        epf_sleep_ns(300 * EPF_NS_PER_MS);
    return result;
}

static void interrupt_a_creation(rank_context *context, epf_group_config config) {
    epf_bootstrap slow = {sizeof slow, context->rank, RANKS, gather_and_dawdle,
                          &context->bootstrap};
    epf_group *group = NULL;
    config.interrupted = interrupt;
    CHECK_FAILS(epf_group_create(&config, &slow, &group), EPF_ERROR_ABORTED, "NCCL");
}

// The communicator numbers the ranks in reverse, and would share an abort with any that is split
// from it. It outlives a group whose own is aborted, and one that works.
static void bring_a_communicator(rank_context *context) {
    ncclUniqueId own, ids[RANKS];
    ncclComm_t communicator = NULL;
    ncclConfig_t sharing = NCCL_CONFIG_INITIALIZER;
    sharing.splitShare = 1;
    claim_nccl_host(context->rank);
    CHECK(ncclGetUniqueId(&own) == ncclSuccess);
    CHECK(context->bootstrap.allgather(context->bootstrap.context, &own, ids, sizeof own) == 0);
    CHECK(ncclCommInitRankConfig(&communicator, RANKS, ids[0], RANKS - 1 - context->rank,
                                 &sharing) == ncclSuccess);
    epf_group_config config = layer_config(RANKS);
    config.transport = EPF_TRANSPORT_NCCL;
    config.communicator = communicator;
    config.node = context->rank;
    interrupt_a_creation(context, config);
    step_over_nccl(context, config);

    int32_t value = context->rank + 1, *sum = device_alloc(test_backend, sizeof *sum);
    device_copy(test_backend, sum, &value, sizeof value, NULL);
    CHECK(ncclAllReduce(sum, sum, 1, ncclInt32, ncclSum, communicator, NULL) == ncclSuccess);
    device_copy(test_backend, &value, sum, sizeof value, NULL);
    CHECK(value == 1 + 2);
    device_free(test_backend, sum);
    CHECK(ncclCommDestroy(communicator) == ncclSuccess);
}

static void the_callers_communicator_outlives_the_groups(void) {
    run_ranks((rank_run){.function = bring_a_communicator, .ranks = RANKS, .processes = RANKS});
}

// Each rank holds a replica of the one expert.
static void sum_replicas_over_nccl(rank_context *context) {
    epf_balancer_config shape = {
        .size = sizeof shape, .backend = test_backend, .experts = 1, .slots = RANKS};
    epf_rebalancer_config config = {.size = sizeof config, .balancer = &shape};
    epf_rebalancer *rebalancer = NULL;
    float slots[2][ELEMENTS] = {0}; // the second is for staging
    for (int at = 0; at < ELEMENTS; at++)
        slots[0][at] = (float)((context->rank + 1) * at);
    epf_expert_tensor tensor = {.size = sizeof tensor,
                                .dtype = EPF_FLOAT32,
                                .bytes = sizeof slots[0],
                                .slots = device_alloc(test_backend, sizeof slots)};
    device_copy(test_backend, tensor.slots, slots, sizeof slots, NULL);
    CHECK_OK(epf_rebalancer_create(&config, &context->bootstrap, &rebalancer));
    CHECK_OK(epf_rebalancer_sum_replicas(rebalancer, &tensor, 1, &context->bootstrap, NULL));
    device_copy(test_backend, slots, tensor.slots, sizeof slots, NULL);
    for (int at = 0; at < ELEMENTS; at++)
        CHECK(slots[0][at] == (float)((1 + 2) * at));
    epf_rebalancer_destroy(rebalancer);
    device_free(test_backend, tensor.slots);
}

static void lack_peer_access(rank_context *context) {
    claim_nccl_host(context->rank);
    lacks_peer_access = context->rank == 1;
    step_over_nccl(context, layer_config(RANKS));
    sum_replicas_over_nccl(context);
}

static void nccl_takes_over_without_peer_access(void) {
    run_ranks((rank_run){.function = lack_peer_access, .ranks = RANKS, .processes = RANKS});
}

static void lose_words_on_one_of_two_hosts(rank_context *context) {
    claim_nccl_host(context->rank);
    loses_words = context->rank == 1;
    is_on_another_host = context->rank == 2;
    step_over_nccl(context, layer_config(context->ranks));
}

static void nccl_takes_over_where_access_does_not_work(void) {
    run_ranks((rank_run){.function = lose_words_on_one_of_two_hosts, .ranks = 3, .processes = 3});
}

int main(int argc, char **argv) {
    static const test_case cases[] = {CASE(the_callers_communicator_outlives_the_groups),
                                      CASE(nccl_takes_over_without_peer_access),
                                      CASE(nccl_takes_over_where_access_does_not_work)};
    become_ranks_if_asked(argc, argv);
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
