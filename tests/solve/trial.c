#include "trial.h"

#include <stdlib.h>
#include <string.h>

#define GUARD_WORDS ((size_t)16)
#define GUARD 0x5a17c3e1

static int32_t *guarded(size_t words) {
    int32_t *memory = malloc((words + 2 * GUARD_WORDS) * sizeof *memory);
    CHECK(memory);
    for (size_t at = 0; at < words + 2 * GUARD_WORDS; at++)
        memory[at] = GUARD;
    return memory + GUARD_WORDS;
}

static void free_guarded(int32_t *array, size_t words) {
    int32_t *memory = array - GUARD_WORDS;
    for (size_t at = 0; at < GUARD_WORDS; at++)
        CHECK(memory[at] == GUARD && array[words + at] == GUARD);
    free(memory);
}

static size_t spares_of(const trial *run) {
    return (size_t)run->step.ranks * (size_t)run->copies.spare_slots;
}

static size_t table_words(const reference_step *step) {
    return epf_replica_table_words(step->experts, step->slots, step->ranks);
}

void trial_open(trial *run, reference_step step, int spare_slots) {
    *run = (trial){step, .table_memory = guarded(table_words(&step)),
                   .copies.spare_slots = spare_slots};
    CHECK_OK(epf_replica_table_build(step.experts, step.slots, step.ranks, step.slot_to_expert,
                                     step.masked, run->table_memory, &run->table));
    run->args = (epf_solve_args){.table = &run->table,
                                 .rows = step.rows,
                                 .workspace = guarded(epf_solve_workspace_words(&run->table)),
                                 .slot_rows = guarded((size_t)step.slots)};
    run->copies.source_slot = guarded(spares_of(run));
    run->copies.rows = guarded(spares_of(run));
}

void trial_close(trial *run) {
    free_guarded(run->args.workspace, epf_solve_workspace_words(&run->table));
    free_guarded(run->args.slot_rows, (size_t)run->step.slots);
    free_guarded(run->copies.source_slot, spares_of(run));
    free_guarded(run->copies.rows, spares_of(run));
    free_guarded(run->table_memory, table_words(&run->step));
}

typedef struct call {
    enum {
        DECODE,
        SHARED,
        FIXED,
        SPLIT,
        COPIES
    } solver;
    int max_rounds, weight_rows, step_rows;
    const int32_t *start;
} call;

static uint64_t hash_words(uint64_t hash, const int32_t *words, size_t count) {
    for (size_t at = 0; at < count; at++)
        hash = (hash ^ (uint32_t)words[at]) * 0x100000001b3u;
    return hash;
}

// Gives a hash of the answer.
static uint64_t solve_once(trial *run, const call *made, int soil) {
    epf_solve_args *args = &run->args;
    size_t spares = made->solver == COPIES ? spares_of(run) : 0;
    memset(args->workspace, soil, epf_solve_workspace_words(&run->table) * sizeof(int32_t));
    memset(args->slot_rows, soil, (size_t)run->step.slots * sizeof(int32_t));
    memset(run->copies.source_slot, soil, spares * sizeof(int32_t));
    memset(run->copies.rows, soil, spares * sizeof(int32_t));
    args->max_rounds = made->max_rounds;
    CHECK_OK(made->solver == DECODE   ? epf_solve_decode(args, made->weight_rows, made->start)
             : made->solver == SHARED ? epf_solve_shared(args, made->weight_rows, made->start)
             : made->solver == FIXED  ? epf_solve_fixed(args, made->weight_rows, made->step_rows)
             : made->solver == SPLIT  ? epf_solve_split(args)
                                      : epf_solve_copies(args, &run->copies));
    uint64_t hash = hash_words((uint64_t)args->phases, args->slot_rows, (size_t)run->step.slots);
    return hash_words(hash_words(hash, run->copies.source_slot, spares), run->copies.rows, spares);
}

static void solve_twice(trial *run, const call *made) {
    uint64_t first = solve_once(run, made, 0);
    CHECK_THAT(solve_once(run, made, 0xb7) == first, "the answer depends on the memory's contents");
    CHECK(made->solver == COPIES || run->args.rounds <= made->max_rounds);
    run->answer = (reference_answer){
        run->args.slot_rows, made->solver == COPIES ? run->copies.spare_slots : 0,
        run->copies.source_slot, run->copies.rows, run->copies.copy_cost};
}

static void check_answer(const reference_step *step, const reference_answer *answer) {
    const char *fault = reference_answer_fault(step, answer);
    CHECK_THAT(!fault, "%d experts in %d slots on %d ranks: %s", step->experts, step->slots,
               step->ranks, fault);
}

static int64_t solve_checked(trial *run, call made) {
    solve_twice(run, &made);
    check_answer(&run->step, &run->answer);
    int64_t missing = 0;
    for (int expert = 0; expert < run->step.experts; expert++)
        missing += run->step.rows[expert];
    for (int slot = 0; slot < run->step.slots; slot++)
        missing -= run->answer.slot_rows[slot];
    for (int spare = 0; spare < run->step.ranks * run->answer.spare_slots; spare++)
        missing -= run->answer.spare_rows[spare];
    CHECK(run->args.unplaced_rows == missing);
    return reference_busiest_time(&run->step, &run->answer, made.weight_rows);
}

int64_t trial_decode(trial *run, int max_rounds, int weight_rows, const int32_t *start) {
    return solve_checked(run, (call){DECODE, max_rounds, weight_rows, .start = start});
}

int64_t trial_shared(trial *run, int weight_rows, const int32_t *start) {
    return solve_checked(run, (call){SHARED, UNTIL_DONE, weight_rows, .start = start});
}

int64_t trial_split(trial *run, int max_rounds) {
    return solve_checked(run, (call){SPLIT, max_rounds, .weight_rows = 1});
}

int64_t trial_copies(trial *run, int max_rounds, int copy_cost) {
    run->copies.copy_cost = copy_cost;
    return solve_checked(run, (call){COPIES, max_rounds, .weight_rows = 1});
}

int64_t trial_fixed(trial *run, int weight_rows, int step_rows) {
    solve_twice(run, &(call){FIXED, 1000, weight_rows, .step_rows = step_rows});
    // The reference holds the shares to at least 1 where it finds a live replica.
    int32_t shares[EPF_MAX_EXPERTS] = {0};
    reference_step step = run->step;
    for (int slot = 0; slot < step.slots; slot++)
        if (step.slot_to_expert[slot] != EPF_NO_EXPERT)
            shares[step.slot_to_expert[slot]] += run->args.slot_rows[slot];
    for (int expert = 0; expert < step.experts; expert++)
        shares[expert] = epf_max(1, shares[expert]);
    step.rows = shares;
    check_answer(&step, &run->answer);
    return reference_busiest_active(&step, run->args.slot_rows);
}

int trial_copies_made(const trial *run) {
    int made = 0;
    for (size_t spare = 0; spare < spares_of(run); spare++)
        made += run->copies.source_slot[spare] >= 0;
    return made;
}
