// The solvers of a step on cases whose answers are known, and what they refuse.
#include "trial.h"

#include <epflow/planner.h>
#include <string.h>

// Rank r holds experts r and r + 1, and rank 0 one more. The start puts expert r + 1 on rank r, so
// the only free place is at the end of a path through every rank.
static void decode_follows_a_long_path(void) {
    enum {
        RANKS = 12
    };
    int32_t plan[2 * RANKS], start[2 * RANKS], rows[RANKS];
    for (int slot = 0; slot < 2 * RANKS; slot++) {
        plan[slot] = (slot + 1) / 2 < RANKS ? (slot + 1) / 2 : EPF_NO_EXPERT;
        start[slot] = slot % 2;
        rows[slot / 2] = 1;
    }
    trial run;
    trial_open(&run, (reference_step){RANKS, 2 * RANKS, RANKS, plan, NULL, rows}, 0);
    CHECK(trial_decode(&run, 0, 1, start) == 2);
    CHECK(trial_decode(&run, UNTIL_DONE, 1, start) == 1);
    trial_close(&run);
}

static void an_expert_is_split_only_once_it_is_hot(void) {
    const int32_t plan[] = {0, 0, 0, 0};
    int32_t rows = 100;
    trial run;
    trial_open(&run, (reference_step){1, 4, 4, plan, NULL, &rows}, 0);
    CHECK(trial_decode(&run, EPF_DECODE_ROUNDS, 100, NULL) == 100);
    CHECK(!!run.args.slot_rows[0] + !!run.args.slot_rows[1] + !!run.args.slot_rows[2] +
              !!run.args.slot_rows[3] ==
          1);
    rows = 150;
    CHECK(trial_decode(&run, EPF_DECODE_ROUNDS, 100, NULL) == 100);
    rows = 1000;
    CHECK(trial_decode(&run, EPF_DECODE_ROUNDS, 100, NULL) == 250);
    trial_fixed(&run, 100, 1000);
    for (int slot = 0; slot < 4; slot++)
        CHECK(run.args.slot_rows[slot] == 250 * EPF_FIXED_SCALE);

    // The matching follows a fixed choice that expected the rows, and otherwise splits evenly.
    const int32_t shares[] = {0, 600 * EPF_FIXED_SCALE, 200 * EPF_FIXED_SCALE, 0};
    CHECK(trial_shared(&run, 100, shares) == 750);
    CHECK(trial_shared(&run, 100, NULL) == 250);
    rows = 2000;
    CHECK(trial_shared(&run, 100, shares) == 500);
    rows = 199;
    CHECK(trial_shared(&run, 100, shares) == 199);
    trial_close(&run);
}

// Experts 0 to 2 are rarely active, so their rank takes both of the experts that may go anywhere.
static void the_fixed_choice_follows_the_loads_of_small_steps(void) {
    const int32_t plan[] = {0, 1, 2, 6, 7, 3, 4, 5, 6, 7};
    const int32_t loads[] = {0, 1, 1, 1000, 1000, 1000, 1000, 1000};
    trial run;
    trial_open(&run, (reference_step){8, 10, 2, plan, NULL, loads}, 0);
    CHECK(trial_fixed(&run, 144, 0) == 4);
    CHECK(trial_fixed(&run, 144, 16) == 5 && run.args.slot_rows[3] && run.args.slot_rows[4]);
    trial_close(&run);
}

static void a_copy_must_save_more_than_it_costs(void) {
    const int32_t plan[] = {0, 1}, rows[] = {3000, 1000};
    trial run;
    trial_open(&run, (reference_step){2, 2, 2, plan, NULL, rows}, 1);
    CHECK(trial_copies(&run, EPF_COPY_ROUNDS, 0) <= 2016 && run.copies.source_slot[1] == 0);
    CHECK(trial_copies(&run, EPF_COPY_ROUNDS, 400) == 2400 && trial_copies_made(&run) == 1);
    CHECK(trial_copies(&run, EPF_COPY_ROUNDS, 1000) == 3000 && trial_copies_made(&run) == 0);
    trial_close(&run);
}

// Rank 0's experts are each too small to pay for a copy, so copying rank 1's would gain nothing.
static void no_copy_is_made_below_the_busiest_rank(void) {
    const int32_t plan[] = {0, 1, 2, 3, 4, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1};
    const int32_t rows[] = {100, 100, 100, 100, 390};
    trial run;
    trial_open(&run, (reference_step){5, 16, 4, plan, NULL, rows}, 2);
    CHECK(trial_copies(&run, EPF_COPY_ROUNDS, 100) == 400 && trial_copies_made(&run) == 0);
    trial_close(&run);
}

// The largest shape and count. One round copies the expert to every live rank.
static void one_expert_has_every_row(void) {
    static int32_t plan[EPF_PLAN_MAX_SLOTS], rows[EPF_MAX_EXPERTS];
    static bool masked[EPF_MAX_RANKS] = {[7] = true};
    for (int slot = 0; slot < EPF_PLAN_MAX_SLOTS; slot++)
        plan[slot] = slot % EPF_MAX_EXPERTS;
    rows[EPF_MAX_EXPERTS - 1] = INT32_MAX / 2;
    trial run;
    trial_open(
        &run,
        (reference_step){EPF_MAX_EXPERTS, EPF_PLAN_MAX_SLOTS, EPF_MAX_RANKS, plan, masked, rows},
        2);
    CHECK(trial_split(&run, EPF_SPLIT_ROUNDS) == epf_div_up(INT32_MAX / 2, 4));
    CHECK(trial_copies(&run, 3, 0) <= 1.01 * (INT32_MAX / 2.0) / (EPF_MAX_RANKS - 1));
    trial_close(&run);
}

static void the_judge_finds_wrong_answers(void) {
    const int32_t plan[] = {0, 1, 0, -1, 1, 0}, rows[] = {10, 20};
    const bool masked[] = {false, false, true};
    const reference_step step = {2, 6, 3, plan, masked, rows};
    static const struct {
        int32_t slot_rows[6], source_slot[3], spare_rows[3];
        const char *fault;
    } answers[] = {
        {{4, 15, 6}, {-1, 1, -1}, {0, 5}, NULL},
        {{4, 20, 5}, {-1, -1, -1}, {0}, "do not have its rows"},
        {{11, 20, -1}, {-1, -1, -1}, {0}, "negative"},
        {{10, 0, 0, 0, 20}, {-1, -1, -1}, {0}, "masked rank has rows"},
        {{10, 15}, {-1, -1, 1}, {0, 0, 5}, "to a masked rank"},
        {{10, 15}, {-1, 4, -1}, {0, 5}, "comes from one"},
        {{10, 15}, {-1, 3, -1}, {0, 5}, "source"},
        {{10, 18}, {-1, 1, -1}, {0, 2}, "than it costs"},
        {{5, 20}, {-1, 2, -1}, {0, 5}, "that it has"},
    };
    for (size_t at = 0; at < EPF_COUNT_OF(answers); at++) {
        reference_answer answer = {answers[at].slot_rows, 1, answers[at].source_slot,
                                   answers[at].spare_rows, 2};
        const char *fault = reference_answer_fault(&step, &answer);
        CHECK_THAT(answers[at].fault ? fault && strstr(fault, answers[at].fault) : !fault,
                   "answer %zu: %s", at, fault ? fault : "no fault");
    }
}

#define REFUSED(call, words) CHECK_FAILS(call, EPF_ERROR_ARGUMENT, words)

static void bad_arguments_are_refused(void) {
    const int32_t plan[] = {0, 1};
    int32_t memory[16], rows[] = {1, 1};
    epf_replica_table table;
    REFUSED(epf_replica_table_build(0, 2, 2, plan, NULL, memory, &table), "experts is 0");
    REFUSED(epf_replica_table_build(2, 0, 2, plan, NULL, memory, &table), "slots is 0");
    REFUSED(epf_replica_table_build(2, 2, 0, plan, NULL, memory, &table), "ranks is 0");
    REFUSED(epf_replica_table_build(1, 2, 2, plan, NULL, memory, &table), "1 in slot 1");
    REFUSED(epf_replica_table_build(2, 2, 2, plan, (bool[]){true, true}, memory, &table), "masked");

    trial run;
    trial_open(&run, (reference_step){2, 2, 2, plan, NULL, rows}, 0);
    REFUSED(epf_solve_decode(&run.args, 0, NULL), "weight_rows is 0");
    REFUSED(epf_solve_decode(&run.args, INT32_MAX, NULL), "together");
    REFUSED(epf_solve_decode(&run.args, 1, run.args.slot_rows), "two arrays");
    REFUSED(epf_solve_fixed(&run.args, 1, -1), "step_rows is -1");
    REFUSED(epf_solve_fixed(&run.args, 1, INT32_MAX), "together");
    REFUSED(epf_solve_copies(&run.args, &(epf_copy_args){.spare_slots = -1}), "spare_slots is -1");
    REFUSED(epf_solve_copies(&run.args, &(epf_copy_args){.copy_cost = -1}), "copy_cost is -1");
    rows[1] = -1;
    REFUSED(epf_solve_split(&run.args), "-1 for expert 1");
    rows[1] = INT32_MAX;
    REFUSED(epf_solve_split(&run.args), "together");
    run.args.max_rounds = -1;
    REFUSED(epf_solve_split(&run.args), "max_rounds is -1");
    trial_close(&run);
}

int main(int argc, char **argv) {
    static const test_case cases[] = {CASE(decode_follows_a_long_path),
                                      CASE(an_expert_is_split_only_once_it_is_hot),
                                      CASE(the_fixed_choice_follows_the_loads_of_small_steps),
                                      CASE(a_copy_must_save_more_than_it_costs),
                                      CASE(no_copy_is_made_below_the_busiest_rank),
                                      CASE(one_expert_has_every_row),
                                      CASE(the_judge_finds_wrong_answers),
                                      CASE(bad_arguments_are_refused)};
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
