// The planner's known answers, edge cases and refusals.
#include "planning.h"
#include "support/random.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static epf_plan_args one_layer(const double *loads, int experts, int slots, int ranks) {
    return (epf_plan_args){.size = sizeof(epf_plan_args),
                           .layers = 1,
                           .experts = experts,
                           .slots = slots,
                           .ranks = ranks,
                           .loads = loads};
}

static const double *skewed_loads(uint64_t seed) {
    static double loads[EPF_MAX_EXPERTS];
    for (int expert = 0; expert < EPF_MAX_EXPERTS; expert++)
        loads[expert] = 1 / random_float(&seed, 0.1f, 1);
    return loads;
}

static void two_heavy_and_two_light_experts(void) {
    const double loads[] = {10, 10, 1, 1};
    epf_plan_args plan = checked_plan(one_layer(loads, 4, 4, 2));
    const int32_t *slots = plan.slot_to_expert;
    CHECK(loads[slots[0]] + loads[slots[1]] == 11 && loads[slots[2]] + loads[slots[3]] == 11);
    reference_plan_free(&plan);
}

// Greedy replica counts give 232, and the optimum is 196.67.
static void replica_counts_are_searched(void) {
    const double loads[] = {600, 560, 120, 120, 20, 10, 10, 10};
    epf_plan_args plan = checked_plan(one_layer(loads, 8, 16, 8));
    double heaviest = plan.balance[0] * mean_of(loads, 8);
    CHECK_THAT(heaviest <= 205, "the heaviest rank carries %f", heaviest);
    reference_plan_free(&plan);
}

static void a_layer_without_load(void) {
    const double loads[16] = {0};
    epf_plan_args plan = checked_plan(one_layer(loads, 16, 24, 4));
    CHECK(plan.balance[0] == 1);
    epf_plan_args again = one_layer(loads, 16, 24, 4);
    again.previous = plan.slot_to_expert;
    again = checked_plan(again);
    CHECK(again.moved[0] == 0);
    reference_plan_free(&again);
    reference_plan_free(&plan);
}

static void groups_that_nodes_do_not_divide(void) {
    for (int nodes = 1; nodes <= 4; nodes++) {
        epf_plan_args plan = one_layer(skewed_loads(1), 64, 72, 12);
        plan.groups = 8;
        plan.nodes = nodes;
        plan = checked_plan(plan);
        CHECK(plan.grouped[0] == (nodes == 2 || nodes == 4));
        reference_plan_free(&plan);
    }
}

// Nodes of equal load would pair the first two groups, whose busy experts cannot both be split.
static void busy_experts_go_to_different_nodes(void) {
    const double loads[] = {60, 0, 40, 0, 26, 25, 25, 24};
    epf_plan_args plan = one_layer(loads, 8, 10, 10);
    plan.groups = 4;
    plan.nodes = 2;
    plan = checked_plan(plan);
    double heaviest = plan.balance[0] * 20;
    CHECK_THAT(fabs(heaviest - 30) < 1e-9, "the heaviest rank carries %f", heaviest);
    reference_plan_free(&plan);
}

static void nothing_is_written_past_the_plan(void) {
    enum {
        GUARD = 0x5a5a5a5a
    };
    for (int experts = 157; experts <= 163; experts++) {
        int32_t slots[1 + 176 + 1] = {[0] = GUARD, [177] = GUARD};
        epf_plan_args args = one_layer(skewed_loads(2), experts, 176, 16);
        args.slot_to_expert = slots + 1;
        CHECK_OK(epf_plan(&args));
        CHECK(slots[0] == GUARD && slots[177] == GUARD);
    }
}

static void the_largest_shapes(void) {
    const int shapes[][4] = {{EPF_MAX_EXPERTS, EPF_MAX_EXPERTS + 1024, EPF_MAX_RANKS, 1},
                             {EPF_MAX_EXPERTS, EPF_PLAN_MAX_SLOTS, EPF_MAX_RANKS, 128},
                             {EPF_MAX_EXPERTS, EPF_MAX_EXPERTS + 100, 2, 1},
                             {1, EPF_MAX_RANKS, EPF_MAX_RANKS, 1}};
    for (size_t at = 0; at < EPF_COUNT_OF(shapes); at++) {
        epf_plan_args args =
            one_layer(skewed_loads(3), shapes[at][0], shapes[at][1], shapes[at][2]);
        args.nodes = shapes[at][3];
        args.groups = 4 * args.nodes;
        epf_plan_args old = checked_plan(args);
        CHECK_THAT(old.balance[0] < 1.1, "shape %zu: the balance is %f", at, old.balance[0]);
        args.loads = skewed_loads(4);
        args.previous = old.slot_to_expert;
        epf_plan_args plan = checked_plan(args);
        CHECK_THAT(plan.balance[0] < 1.1, "shape %zu: the balance is %f", at, plan.balance[0]);
        reference_plan_free(&plan);
        reference_plan_free(&old);
    }
}

static void a_dead_rank_moves_only_what_it_lost(void) {
    const int32_t previous[] = {0, 1, 2, 3, 0, 4, 1, 4};
    const bool dead[] = {false, true, false, false};
    epf_plan_args plan = one_layer(skewed_loads(5), 5, 8, 4);
    plan.previous = previous;
    plan.dead_ranks = dead;
    plan.limit_moves = true;
    plan = checked_plan(plan);
    CHECK(plan.moved[0] == 2);
    reference_plan_free(&plan);
}

static void a_good_plan_is_left_alone(void) {
    epf_plan_args args = one_layer(skewed_loads(6), 256, 288, 32);
    epf_plan_args old = checked_plan(args);
    args.previous = old.slot_to_expert;
    epf_plan_args plan = checked_plan(args);
    CHECK_THAT(plan.moved[0] == 0, "%d slots moved", plan.moved[0]);
    reference_plan_free(&plan);
    reference_plan_free(&old);
}

static void measuring_a_given_plan(void) {
    const double loads[] = {6, 3, 1};
    const int32_t plan[] = {0, 1, 0, EPF_NO_EXPERT, 2};
    double balance, rank_loads[3];
    epf_plan_measure_args args = {.size = sizeof args,
                                  .layers = 1,
                                  .experts = 3,
                                  .slots = 5,
                                  .ranks = 3,
                                  .loads = loads,
                                  .slot_to_expert = plan,
                                  .balance = &balance,
                                  .rank_loads = rank_loads};
    CHECK_OK(epf_plan_measure(&args));
    CHECK(rank_loads[0] == 6 && rank_loads[1] == 3 && rank_loads[2] == 1);
    CHECK(fabs(balance - 1.8) < 1e-12);
    args.dead_ranks = (const bool[]){false, false, true};
    CHECK_OK(epf_plan_measure(&args));
    CHECK(isinf(balance) && rank_loads[2] == 0);
    args.slot_to_expert = (const int32_t[]){0, 1, 2, 3, 0};
    CHECK_FAILS(epf_plan_measure(&args), EPF_ERROR_ARGUMENT, "expert 3 in layer 0, slot 3");
}

#define CHECK_REFUSED(change, words)                                                               \
    do {                                                                                           \
        epf_plan_args args = good;                                                                 \
        change;                                                                                    \
        CHECK_FAILS(epf_plan(&args), EPF_ERROR_ARGUMENT, words);                                   \
    } while (0)

// For rows, expert 0 takes most spare slots. In a small step it is read once, however hot it is.
static void decode_spreads_the_spare_slots(void) {
    const double loads[] = {1000, 100, 100, 100, 100, 100, 100, 100};
    int32_t plan[12];
    double balance, times[4];
    epf_plan_args args = {.size = sizeof args,
                          .layers = 1,
                          .experts = 8,
                          .slots = 12,
                          .ranks = 4,
                          .loads = loads,
                          .slot_to_expert = plan,
                          .balance = &balance};
    // At 1,700 choices its rows take seven times as long as its reading.
    const int32_t rows[] = {0, 170, 1700};
    for (size_t at = 0; at < EPF_COUNT_OF(rows); at++) {
        args.decode_rows = rows[at];
        CHECK_OK(epf_plan(&args));
        int count = 0;
        for (int slot = 0; slot < 12; slot++)
            count += plan[slot] == 0;
        CHECK_THAT((count <= 2) == (rows[at] == 170), "expert 0 has %d replicas for %d rows", count,
                   rows[at]);
    }

    args.decode_rows = 170;
    CHECK_OK(epf_plan(&args));
    CHECK(balance < 1.01);
    CHECK_OK(epf_plan_measure(&(epf_plan_measure_args){sizeof(epf_plan_measure_args), 1, 8, 12, 4,
                                                       loads, .slot_to_expert = plan,
                                                       .rank_loads = times, .decode_rows = 170}));
    for (int rank = 0; rank < 4; rank++)
        CHECK(times[rank] > 1.99 && times[rank] <= 2);
    args.decode_rows = -1;
    CHECK_FAILS(epf_plan(&args), EPF_ERROR_ARGUMENT, "decode_rows is -1");
}

static void refusals_name_the_place(void) {
    double loads[8] = {0};
    int32_t plan[8] = {0};
    epf_plan_args good = one_layer(loads, 4, 4, 2);
    good.layers = 2;
    good.slot_to_expert = plan;
    CHECK_REFUSED(loads[6] = -1, "layer 1, expert 2 is -1");
    CHECK_REFUSED(loads[6] = NAN, "layer 1, expert 2 is nan");
    CHECK_REFUSED(loads[6] = INFINITY, "layer 1, expert 2 is inf");
    loads[6] = 1;
    CHECK_REFUSED(args.slots = 3, "slots is 3, fewer than the 4 experts");
    CHECK_REFUSED(args.slots = INT32_MAX, "at most 16384");
    CHECK_REFUSED(args.ranks = 0, "ranks is 0");
    CHECK_REFUSED(args.ranks = 5, "fewer than the 5 ranks");
    CHECK_REFUSED(args.layers = -1, "layers is -1");
    CHECK_REFUSED(args.loads = NULL, "loads is NULL");
    CHECK_REFUSED(args.slot_to_expert = NULL, "slot_to_expert is NULL");
    CHECK_REFUSED(args.dead_ranks = ((const bool[]){true, false}), "live ranks have 2 slots");
    CHECK_REFUSED((args.groups = 6, args.nodes = 2), "groups is 6");
    CHECK_REFUSED((args.groups = 4, args.nodes = 4), "nodes is 4");
    CHECK_REFUSED(args.limit_moves = true, "needs a previous plan");
    CHECK_REFUSED(args.max_moved = 1, "limit_moves is not set");
    CHECK_REFUSED(args.previous = ((const int32_t[8]){[5] = 4}), "expert 4 in layer 1, slot 1");
    CHECK(!memcmp(plan, (const int32_t[8]){0}, sizeof plan));
}

static bool at_once(void *context) {
    (void)context;
    return true;
}

static void an_interruption_ends_the_call_after_a_layer(void) {
    int32_t plan[] = {-2, -2, -2, -2};
    epf_plan_args args = {.size = sizeof args,
                          .layers = 2,
                          .experts = 2,
                          .slots = 2,
                          .ranks = 2,
                          .loads = (const double[]){1, 2, 3, 4},
                          .slot_to_expert = plan,
                          .interrupted = at_once};
    CHECK_FAILS(epf_plan(&args), EPF_ERROR_ABORTED, "after 1 of 2 layers");
    CHECK(plan[0] + plan[1] == 1 && plan[2] == -2 && plan[3] == -2);
}

int main(int argc, char **argv) {
    static const test_case cases[] = {CASE(two_heavy_and_two_light_experts),
                                      CASE(replica_counts_are_searched),
                                      CASE(a_layer_without_load),
                                      CASE(groups_that_nodes_do_not_divide),
                                      CASE(busy_experts_go_to_different_nodes),
                                      CASE(nothing_is_written_past_the_plan),
                                      CASE(a_dead_rank_moves_only_what_it_lost),
                                      CASE(a_good_plan_is_left_alone),
                                      CASE(measuring_a_given_plan),
                                      CASE(decode_spreads_the_spare_slots),
                                      CASE(refusals_name_the_place),
                                      CASE(an_interruption_ends_the_call_after_a_layer),
                                      CASE(the_largest_shapes)};
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
