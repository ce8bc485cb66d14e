// The solvers of a step against the exact references, on seeded random shapes.
#include "support/random.h"
#include "trial.h"

#include <epflow/planner.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

#define SHAPES 400
#define MOST_RANKS 64
#define MOST_EXPERTS 300
#define MOST_SLOTS (2 * MOST_EXPERTS + MOST_RANKS)

static int32_t plan[MOST_SLOTS], rows[MOST_EXPERTS];
static bool masked[MOST_RANKS];

// Any plan: with empty slots, repeats on a rank, experts without a replica and masked ranks.
static reference_step random_shape(uint64_t *seed, int most_ranks) {
    int ranks = (int)random_between(seed, 1, random_bits(seed) % 2 ? 8 : most_ranks);
    int experts = (int)random_between(seed, 1, random_bits(seed) % 2 ? 20 : MOST_EXPERTS);
    int slots = (int)random_between(seed, experts, 2 * experts + ranks);
    for (int slot = 0; slot < slots; slot++) {
        int other = (int)random_between(seed, 0, slot);
        plan[slot] = plan[other];
        plan[other] = slot < experts ? slot : (int)random_between(seed, -1, experts - 1);
    }
    bool masks = random_bits(seed) % 2;
    for (int rank = 0; rank < ranks; rank++)
        masked[rank] = masks && random_bits(seed) % 4 == 0;
    masked[random_between(seed, 0, ranks - 1)] = false;
    return (reference_step){experts, slots, ranks, plan, masks ? masked : NULL, rows};
}

// From `most` down over a range of e^spread, with some experts idle.
static void random_rows(uint64_t *seed, int experts, int most, float spread) {
    int64_t idle_in_8 = random_between(seed, 0, 6);
    for (int expert = 0; expert < experts; expert++)
        rows[expert] = random_between(seed, 0, 7) < idle_in_8
                           ? 0
                           : (int32_t)ceil(most * exp(-(double)random_float(seed, 0, spread)));
}

// Hall's condition: the largest mean, over sets of ranks, of the rows that cannot leave the set.
static int64_t best_by_subsets(const reference_step *step, int64_t most_rows) {
    unsigned ranks_of[MOST_EXPERTS] = {0};
    for (int rank = 0, slot = 0; rank < step->ranks; rank++)
        for (; slot < epf_run_start(step->slots, step->ranks, rank + 1); slot++)
            if (plan[slot] >= 0 && !masked[rank])
                ranks_of[plan[slot]] |= 1u << rank;
    int64_t best = 0;
    for (unsigned set = 1; set < 1u << step->ranks; set++) {
        int64_t confined = 0;
        for (int expert = 0; expert < step->experts; expert++)
            if (ranks_of[expert] && !(ranks_of[expert] & ~set))
                confined += epf_min(rows[expert], most_rows);
        best = epf_max(best, epf_div_up(confined, __builtin_popcount(set)));
    }
    return best;
}

static void the_references_meet_halls_condition(void) {
    uint64_t seed = 1;
    for (int shape = 0; shape < SHAPES; shape++) {
        reference_step step = random_shape(&seed, 8);
        random_rows(&seed, step.experts, 100000, 8);
        CHECK(reference_best_split(&step) == best_by_subsets(&step, INT32_MAX));
        CHECK(reference_fewest_active(&step) == best_by_subsets(&step, 1));
    }
}

static void decode_ends_at_the_fewest_active_experts(void) {
    uint64_t seed = 2;
    for (int shape = 0; shape < SHAPES; shape++) {
        trial run;
        trial_open(&run, random_shape(&seed, MOST_RANKS), 0);
        int weight_rows = (int)random_between(&seed, 1, 200);
        random_rows(&seed, run.step.experts, weight_rows, 5);
        int64_t time = INT64_MAX;
        for (int rounds = 0; rounds < 4; rounds++) {
            int64_t later = trial_decode(&run, rounds, weight_rows, NULL);
            CHECK(later <= time);
            time = later;
        }
        time = trial_decode(&run, UNTIL_DONE, weight_rows, NULL);
        CHECK_THAT(time == weight_rows * reference_fewest_active(&run.step) &&
                       run.args.rounds < UNTIL_DONE,
                   "shape %d: %" PRId64 " experts after %d rounds", shape, time / weight_rows,
                   run.args.rounds);
        trial_close(&run);
    }
}

static void the_matching_has_the_fewest_active_experts(void) {
    uint64_t seed = 12;
    int matched = 0;
    for (int shape = 0; shape < SHAPES; shape++) {
        trial run;
        trial_open(&run, random_shape(&seed, EPF_MATCHING_RANKS), 0);
        int weight_rows = (int)random_between(&seed, 1, 200);
        random_rows(&seed, run.step.experts, weight_rows, 5);
        CHECK(trial_shared(&run, weight_rows, NULL) ==
              weight_rows * reference_fewest_active(&run.step));
        matched += run.args.phases == 0 && run.args.rounds > 0;

        // Experts that take longer than their reading stay, and the others make way.
        random_rows(&seed, run.step.experts, 2 * weight_rows - 1, 3);
        int64_t placed = trial_decode(&run, 0, weight_rows, NULL);
        CHECK(trial_shared(&run, weight_rows, NULL) <= placed);
        // With hot ones too, the answer is checked for validity.
        random_rows(&seed, run.step.experts, 8 * weight_rows, 4);
        trial_shared(&run, weight_rows, NULL);
        trial_close(&run);
    }
    CHECK_THAT(matched > SHAPES / 8, "only %d shapes took a path of the matching", matched);
}

// No answer is below the best split of rows, in which each active expert counts for its reading.
static void decode_with_hot_experts_is_near_a_bound(void) {
    uint64_t seed = 3;
    double ratios = 0;
    for (int shape = 0; shape < SHAPES; shape++) {
        trial run;
        trial_open(&run, random_shape(&seed, MOST_RANKS), 0);
        int weight_rows = (int)random_between(&seed, 1, 200);
        random_rows(&seed, run.step.experts, 20 * weight_rows, 6);
        int64_t placed = trial_decode(&run, 0, weight_rows, NULL);
        int64_t time = trial_decode(&run, 200, weight_rows, NULL);
        for (int expert = 0; expert < run.step.experts; expert++)
            rows[expert] = rows[expert] ? epf_max(rows[expert], weight_rows) : 0;
        int64_t bound = epf_max(reference_best_split(&run.step),
                                weight_rows * reference_fewest_active(&run.step));
        CHECK(bound <= time && time <= placed);
        ratios += bound ? (double)time / (double)bound : 1;
        trial_close(&run);
    }
    CHECK_THAT(ratios / SHAPES <= 1.02, "%.4f of the bound", ratios / SHAPES);
}

static void the_fixed_choice_is_valid_and_starts_decode(void) {
    uint64_t seed = 4;
    static int32_t fixed[MOST_SLOTS];
    for (int shape = 0; shape < SHAPES; shape++) {
        trial run;
        trial_open(&run, random_shape(&seed, MOST_RANKS), 0);
        random_rows(&seed, run.step.experts, 1000000, 8);
        int64_t for_any_size = trial_fixed(&run, 144, 0);
        trial_fixed(&run, (int)random_between(&seed, 1, 200), 1 << random_between(&seed, 0, 16));

        // Steps so small that no expert is hot, so each has one slot.
        int64_t for_small_steps = trial_fixed(&run, 144, (int)random_between(&seed, 1, 144));
        memcpy(fixed, run.args.slot_rows, (size_t)run.step.slots * sizeof *fixed);
        for (int expert = 0; expert < run.step.experts; expert++)
            rows[expert] = 1;
        CHECK(for_any_size == reference_fewest_active(&run.step));
        CHECK(trial_decode(&run, 0, 1, fixed) == for_small_steps);
        CHECK(trial_decode(&run, UNTIL_DONE, 1, fixed) == for_any_size);
        trial_close(&run);
    }
}

static void the_split_is_within_a_percent_of_the_best(void) {
    uint64_t seed = 5;
    for (int shape = 0; shape < SHAPES; shape++) {
        trial run;
        trial_open(&run, random_shape(&seed, MOST_RANKS), 0);
        random_rows(&seed, run.step.experts, 1 << random_between(&seed, 0, 21),
                    random_float(&seed, 0, 6));
        int64_t even = trial_split(&run, 0), early = trial_split(&run, 3);
        int64_t time = trial_split(&run, EPF_SPLIT_ROUNDS), best = reference_best_split(&run.step);
        CHECK(best <= time && time <= early && early <= even);
        // Two rows are allowed for rounding.
        CHECK_THAT(time <= best + best / 100 + 2,
                   "shape %d: %" PRId64 " rows after %d rounds; the best is %" PRId64, shape, time,
                   run.args.rounds, best);
        trial_close(&run);
    }
}

static void copies_are_valid_and_never_slower(void) {
    uint64_t seed = 6;
    int with_copies = 0;
    for (int shape = 0; shape < SHAPES; shape++) {
        trial run;
        trial_open(&run, random_shape(&seed, MOST_RANKS), (int)random_between(&seed, 0, 4));
        int most = 1 << random_between(&seed, 0, 21);
        random_rows(&seed, run.step.experts, most, random_float(&seed, 0, 12));
        int cost = most >> random_between(&seed, 0, 12);
        int64_t whole = trial_split(&run, EPF_SPLIT_ROUNDS);
        int64_t time = trial_copies(&run, (int)random_between(&seed, 0, EPF_COPY_ROUNDS), cost);
        run.answer.copy_cost = 0;
        int64_t saved = whole - reference_busiest_time(&run.step, &run.answer, 1);
        CHECK(trial_copies_made(&run) ? time <= whole && saved > cost : time == whole);
        with_copies += trial_copies_made(&run) > 0;
        trial_close(&run);
    }
    CHECK(with_copies > SHAPES / 4);
}

// The plan is the planner's, for other loads than the step's.
static void two_spare_slots_level_a_shifted_load(void) {
    uint64_t seed = 7;
    for (int shape = 0; shape < SHAPES; shape++) {
        int ranks = (int)random_between(&seed, 2, MOST_RANKS);
        int experts = (int)random_between(&seed, ranks, epf_min(8 * (int64_t)ranks, MOST_EXPERTS));
        int slots = (int)epf_round_up(experts + random_between(&seed, 0, ranks), ranks);
        double loads[MOST_EXPERTS], total = 0;
        for (int expert = 0; expert < experts; expert++) {
            loads[expert] = 1000 * exp((double)random_float(&seed, 0, 3));
            rows[expert] = (int32_t)(loads[expert] * exp((double)random_float(&seed, -1, 1)));
            total += rows[expert];
        }
        CHECK_OK(epf_plan(&(epf_plan_args){.size = sizeof(epf_plan_args),
                                           .layers = 1,
                                           .experts = experts,
                                           .slots = slots,
                                           .ranks = ranks,
                                           .loads = loads,
                                           .slot_to_expert = plan}));
        trial run;
        trial_open(&run, (reference_step){experts, slots, ranks, plan, NULL, rows}, 2);
        double imbalance = (double)trial_copies(&run, EPF_COPY_ROUNDS, 0) / (total / ranks);
        CHECK_THAT(imbalance <= 1.02, "shape %d: %.4f after %d rounds", shape, imbalance,
                   run.args.rounds);
        trial_close(&run);
    }
}

int main(int argc, char **argv) {
    static const test_case cases[] = {CASE(the_references_meet_halls_condition),
                                      CASE(decode_ends_at_the_fewest_active_experts),
                                      CASE(the_matching_has_the_fewest_active_experts),
                                      CASE(decode_with_hot_experts_is_near_a_bound),
                                      CASE(the_fixed_choice_is_valid_and_starts_decode),
                                      CASE(the_split_is_within_a_percent_of_the_best),
                                      CASE(copies_are_valid_and_never_slower),
                                      CASE(two_spare_slots_level_a_shifted_load)};
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
