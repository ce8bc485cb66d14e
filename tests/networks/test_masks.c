// Masking across nodes: on a GPU over NCCL's GIN, and on the emulator over the delayed link.
#include "../recovery/layer.h"
#include "delayed_link.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SHORT_SECONDS 0.3
#define LONG_SECONDS 30.0

static const int *nodes, *victims; // -1 ends the second

static epf_status try_mask(const rank_context *context, epf_group *group, unsigned dead) {
    epf_bootstrap survivors = {.size = sizeof survivors};
    char name[96];
    snprintf(name, sizeof name, "%s-without-%u", context->name, dead);
    int survivor = __builtin_popcount(~dead & ((1u << context->rank) - 1));
    CHECK_OK(epf_bootstrap_open_local(name, survivor, context->ranks - __builtin_popcount(dead),
                                      LONG_SECONDS, &survivors));
    epf_status status = epf_group_mask_others(group, &survivors);
    epf_bootstrap_close_local(&survivors);
    return status;
}

static void mask_others(const rank_context *context, epf_group *group, unsigned dead) {
    CHECK_OK(try_mask(context, group, dead));
    CHECK(ranks_of(group, epf_group_get_masked_ranks) == dead);
}

static void lose_ranks(rank_context *context) {
    const int modes[] = {0, HIGH_THROUGHPUT, HIGH_THROUGHPUT | IN_ARENA | INVARIANT};
    epf_group_config config = layer_config(context->ranks);
    config.transport = EPF_TRANSPORT_NCCL_GIN;
    config.node = 1 + nodes[context->rank];
    config.window_bytes *= 2;
    epf_group *group = create_group(context, config);
    layer layers[3];
    for (int at = 0; at < 3; at++)
        layer_open(&layers[at], group, modes[at]);
    layer_capture(&layers[0]);
    layer_capture(&layers[1]);
    barrier(context);
    CHECK_OK(layer_step(&layers[0], 0));
    CHECK_FAILS(epf_group_mask(group, NULL), EPF_ERROR_UNAVAILABLE, "epf_group_mask_others");

    unsigned dead = 0;
    for (const int *victim = victims; *victim >= 0; victim++) {
        dead |= 1u << *victim;
        bool lives = !(dead >> context->rank & 1);
        barrier(context);
        if (lives) {
            CHECK_OK(epf_group_set_timeout(group, SHORT_SECONDS));
            CHECK(layer_step(&layers[0], dead) == EPF_ERROR_TIMEOUT);
            CHECK(ranks_of(group, epf_group_get_silent_ranks) >> *victim & 1);
            CHECK_OK(epf_group_set_timeout(group, LONG_SECONDS));
            mask_others(context, group, dead);
        }
        barrier(context);
        // The victim wakes, and sends its rows while the others are in their step.
        if (context->rank == *victim) {
            CHECK_OK(epf_group_set_timeout(group, SHORT_SECONDS));
            CHECK(layer_step(&layers[0], dead) != EPF_OK);
        }
        if (!lives)
            continue;
        CHECK_OK(layer_step(&layers[0], dead + 1));
        CHECK_FAILS(layer_step(&layers[1], dead), EPF_ERROR_ARGUMENT, "group has changed");
        layer uncaptured = layers[1];
        uncaptured.graph = NULL;
        CHECK_OK(layer_step(&uncaptured, dead + 2));
        CHECK_OK(layer_step(&layers[2], dead + 3));
    }
    barrier(context);
    for (int at = 0; at < 3; at++)
        layer_close(&layers[at]);
    epf_group_destroy(group);
}

static void run(int ranks, const int *ranks_nodes, const int *lost) {
#ifdef EMULATED
    use_delayed_link(true);
#else
    skip_without(EPF_TRANSPORT_NCCL_GIN);
#endif
    nodes = ranks_nodes, victims = lost;
    run_ranks((rank_run){.function = lose_ranks, .ranks = ranks});
}

static void a_relay_and_then_its_node_are_lost(void) {
    run(4, (const int[]){0, 0, 1, 1}, (const int[]){2, 3, -1});
}

static void a_middle_node_is_lost(void) {
    run(4, (const int[]){0, 1, 2, 2}, (const int[]){1, -1});
}

#ifdef EMULATED
// The rank that is left out is alone on its node, so nobody can tell it.
static void retry_a_mask(rank_context *context) {
    const unsigned dead = 1u << 1;
    bool lives = context->rank != 1;
    epf_group_config config = layer_config(context->ranks);
    config.transport = EPF_TRANSPORT_NCCL_GIN;
    config.node = 1 + context->rank;
    epf_group *group = create_group(context, config);
    layer self;
    layer_open(&self, group, 0);
    barrier(context);
    if (!lives)
        link_is_down = true;
    barrier(context);
    if (lives)
        CHECK_FAILS(try_mask(context, group, dead), EPF_ERROR_SYSTEM, "the link is down");
    barrier(context);
    if (!lives)
        link_is_down = false;
    barrier(context);
    CHECK(try_mask(context, group, 0) != EPF_OK);
    CHECK(strstr(epf_last_error(), "rank 1 is among the survivors"));
    if (lives) {
        mask_others(context, group, dead);
        CHECK_OK(layer_step(&self, dead));
    }
    barrier(context);
    layer_close(&self);
    epf_group_destroy(group);
}

static void a_failed_mask_still_leaves_ranks_out(void) {
    use_delayed_link(true);
    run_ranks((rank_run){.function = retry_a_mask, .ranks = 3});
}
#endif

int main(int argc, char **argv) {
    static const test_case cases[] = {
        CASE(a_relay_and_then_its_node_are_lost),
        CASE(a_middle_node_is_lost),
#ifdef EMULATED
        CASE(a_failed_mask_still_leaves_ranks_out),
#endif
    };
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
    claim_nccl_host(0);
    use_test_rma_plugin();
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
