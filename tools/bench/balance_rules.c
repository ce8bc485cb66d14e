// Runs each rule on a layer's steps, checks its answer, and measures it.
#include "bench/balance.h"

#include "support/device.h"

#include <stdlib.h>
#include <string.h>

static reference_step step_of(const balance_layer *layer, int64_t step) {
    return (reference_step){layer->experts, layer->slots, layer->ranks, layer->plan,
                            .rows = layer->rows + step * layer->experts};
}

// Without balancing, expert e is in slot e of E.
static reference_step unbalanced_step(const reference_step *step) {
    return (reference_step){step->experts, step->experts, step->ranks, .rows = step->rows};
}

static reference_answer checked(const char *rule, const reference_step *step,
                                reference_answer answer) {
    const char *fault = reference_answer_fault(step, &answer);
    if (fault)
        bench_fail("wrong answer from the %s rule: %s", rule, fault);
    return answer;
}

static epf_solve_args new_args(const balance_layer *layer) {
    return (epf_solve_args){.table = &layer->table,
                            .workspace = reference_alloc(
                                (int64_t)epf_solve_workspace_words(&layer->table), sizeof(int32_t)),
                            .slot_rows = reference_alloc(layer->slots, sizeof(int32_t))};
}

static void free_args(const epf_solve_args *args) {
    free(args->workspace);
    free(args->slot_rows);
}

static reference_answer answer_at(const balance_layer *layer, const int32_t *rows, int64_t step) {
    return (reference_answer){.slot_rows = rows + step * layer->slots};
}

static void keep_solved(const balance_layer *layer, int64_t step, const int32_t *slot_rows) {
    memcpy(layer->solved_rows + step * layer->slots, slot_rows,
           (size_t)layer->slots * sizeof *slot_rows);
}

// On a GPU, its kernel's time takes the name.
static void note_cpu_time(const balance_options *options, const char *name, double start) {
    if (options->backend == EPF_BACKEND_CPU)
        balance_mean(name, clock_us() - start);
}

// Checks and times the kernels, if there are any, and then whole layers under the rules without
// copies.
static route_times time_rules(const balance_options *options, const balance_layer *layer,
                              const char *solved_name) {
    route_times route = {0};
    if (options->backend == EPF_BACKEND_CUDA)
        route = balance_on_gpu(options, layer);
    for (int64_t at = 0; at < options->timed_steps; at++) {
        reference_step step = step_of(layer, at), unbalanced = unbalanced_step(&step);
        reference_answer answer = {.slot_rows = step.rows};
        time_slowest_rank(options, "unbalanced_layer_us", &unbalanced, &answer, 0);
        answer = answer_at(layer, layer->round_robin_rows, at);
        time_slowest_rank(options, "round_robin_layer_us", &step, &answer, route.round_robin);
        answer = answer_at(layer, layer->fixed_rows, at);
        if (is_decode(options))
            time_slowest_rank(options, "fixed_layer_us", &step, &answer, route.fixed);
        answer = answer_at(layer, layer->solved_rows, at);
        time_slowest_rank(options, solved_name, &step, &answer, route.solved);
    }
    return route;
}

// ---- Decode ----

// As a balancer does for a plan. `expected` may be NULL, for steps of any size.
static epf_solve_args solve_fixed(const balance_layer *layer, int weight_rows,
                                  const double *expected) {
    int32_t loads[1 + EPF_MAX_EXPERTS] = {0};
    if (expected)
        epf_scale_expected_rows(expected, layer->experts, loads);
    epf_solve_args args = new_args(layer);
    args.rows = loads + 1;
    args.max_rounds = EPF_FIXED_ROUNDS;
    bench_require(epf_solve_fixed(&args, weight_rows, loads[0]));
    args.rows = NULL;
    return args;
}

// Divides each expert's rows among its slots in the proportions of `fixed`.
static void follow_fixed(const epf_replica_table *table, const int32_t *fixed, const int32_t *rows,
                         int32_t *slot_rows) {
    for (int expert = 0; expert < table->experts; expert++) {
        int64_t total = 0, running = 0, placed = 0;
        for (int replica = table->first[expert]; replica < table->first[expert + 1]; replica++)
            total += fixed[table->slot[replica]];
        for (int replica = table->first[expert]; replica < table->first[expert + 1]; replica++) {
            int slot = table->slot[replica];
            running += fixed[slot];
            slot_rows[slot] = (int32_t)(running * rows[expert] / epf_max(1, total) - placed);
            placed += slot_rows[slot];
        }
    }
}

// The time is in units of reading one expert.
static void measure_decode(const char *experts_name, const char *time_name,
                           const reference_step *step, reference_answer answer, int weight_rows) {
    balance_mean(experts_name, (double)reference_busiest_active(step, answer.slot_rows));
    balance_mean(time_name,
                 (double)reference_busiest_time(step, &answer, weight_rows) / weight_rows);
}

// Whether some fixed choice has no more experts on a rank than there are without balancing.
static bool plan_allows_even_counts(const balance_layer *layer) {
    int32_t rows[EPF_MAX_EXPERTS];
    for (int expert = 0; expert < layer->experts; expert++)
        rows[expert] = 1;
    reference_step step = {layer->experts, layer->slots, layer->ranks, layer->plan, .rows = rows};
    return reference_fewest_active(&step) == epf_div_up(layer->experts, layer->ranks);
}

void balance_decode(const balance_options *options, const balance_layer *layer) {
    int weight_rows = (int)options->weight_rows;
    epf_solve_args fixed = solve_fixed(layer, weight_rows, layer->expected);
    epf_solve_args any_size = solve_fixed(layer, weight_rows, NULL), args = new_args(layer);
    args.max_rounds = EPF_DECODE_ROUNDS;
    reference_answer answer = {.slot_rows = args.slot_rows};
    int64_t above_unbalanced = 0;
    for (int64_t at = 0; at < layer->steps; at++) {
        reference_step step = step_of(layer, at), unbalanced = unbalanced_step(&step);
        args.rows = step.rows;
        double start = clock_us();
        bench_require(epf_solve_shared(&args, weight_rows, fixed.slot_rows));
        note_cpu_time(options, "solve_us", start);
        keep_solved(layer, at, args.slot_rows);
        measure_decode("busiest_experts", "busiest_time", &step, checked("shared", &step, answer),
                       weight_rows);
        balance_mean("optimal_experts", (double)reference_fewest_active(&step));
        measure_decode("unbalanced_experts", "unbalanced_time", &unbalanced,
                       (reference_answer){.slot_rows = step.rows}, weight_rows);
        reference_answer round_robin = answer_at(layer, layer->round_robin_rows, at);
        measure_decode("round_robin_experts", "round_robin_time", &step,
                       checked("round-robin", &step, round_robin), weight_rows);
        reference_answer by_fixed = answer_at(layer, layer->fixed_rows, at);
        measure_decode("fixed_experts", "fixed_time", &step, checked("fixed", &step, by_fixed),
                       weight_rows);
        above_unbalanced += reference_busiest_active(&step, by_fixed.slot_rows) -
                            reference_busiest_active(&unbalanced, step.rows);
        follow_fixed(&layer->table, any_size.slot_rows, step.rows, args.slot_rows);
        measure_decode("any_size_experts", "any_size_time", &step, checked("fixed", &step, answer),
                       weight_rows);
        balance_mean("rounds", args.rounds);
        balance_most("most_rounds", args.rounds);
        balance_mean("matched_steps", args.phases == 0);
    }
    time_rules(options, layer, "layer_us");
    balance_mean("searched_fixed_experts", search_fixed_choice(layer, fixed.slot_rows));
    bool allows = plan_allows_even_counts(layer);
    balance_mean("even_plans", allows);
    balance_mean("fixed_worse_plans", allows && above_unbalanced > 0);
    free_args(&args);
    free_args(&any_size);
    free_args(&fixed);
}

// ---- Prefill ----

static double imbalance_of(const reference_step *step, reference_answer answer, double mean) {
    return (double)reference_busiest_time(step, &answer, 1) / mean;
}

// With `route_us`, the step is timed.
static void measure_copies(const balance_options *options, const reference_step *step,
                           epf_solve_args *args, double mean, const double *route_us) {
    int64_t spares = options->ranks * options->spare_slots, made = 0;
    int32_t *source_slot = reference_alloc(2 * spares, sizeof *source_slot);
    epf_copy_args copies = {(int32_t)options->spare_slots, (int32_t)options->copy_cost, source_slot,
                            source_slot + spares};
    args->max_rounds = (int32_t)options->max_rounds;
    double start = clock_us();
    bench_require(epf_solve_copies(args, &copies));
    note_cpu_time(options, "solve_us", start);
    reference_answer answer = {args->slot_rows, copies.spare_slots, source_slot, copies.rows,
                               copies.copy_cost};
    balance_mean("imbalance", imbalance_of(step, checked("copying", step, answer), mean));
    for (int64_t spare = 0; spare < spares; spare++)
        made += source_slot[spare] >= 0;
    balance_mean("copies", (double)made);
    balance_mean("rounds", args->rounds);
    balance_mean("phases", args->phases);
    balance_most("most_phases", args->phases);
    if (route_us)
        time_slowest_rank(options, "layer_us", step, &answer, *route_us);
    free(source_slot);
}

void balance_prefill(const balance_options *options, const balance_layer *layer) {
    double mean = (double)(options->tokens * options->topk);
    epf_solve_args args = new_args(layer);
    for (int64_t at = 0; at < layer->steps; at++) {
        reference_step step = step_of(layer, at), unbalanced = unbalanced_step(&step);
        args.rows = step.rows;
        args.max_rounds = EPF_SPLIT_ROUNDS;
        double start = clock_us();
        bench_require(epf_solve_split(&args));
        note_cpu_time(options, "split_us", start);
        keep_solved(layer, at, args.slot_rows);
        reference_answer split = {.slot_rows = args.slot_rows};
        reference_answer round_robin = answer_at(layer, layer->round_robin_rows, at);
        balance_mean("unbalanced_imbalance",
                     imbalance_of(&unbalanced, (reference_answer){.slot_rows = step.rows}, mean));
        balance_mean("round_robin_imbalance",
                     imbalance_of(&step, checked("round-robin", &step, round_robin), mean));
        balance_mean("optimal_split_imbalance", (double)reference_best_split(&step) / mean);
        balance_mean("split_imbalance", imbalance_of(&step, checked("split", &step, split), mean));
        balance_mean("split_rounds", args.rounds);
        balance_mean("split_phases", args.phases);
        balance_most("split_most_phases", args.phases);
    }
    route_times route = time_rules(options, layer, "split_layer_us");
    for (int64_t at = 0; at < layer->steps; at++) {
        reference_step step = step_of(layer, at);
        args.rows = step.rows;
        measure_copies(options, &step, &args, mean,
                       at < options->timed_steps ? &route.solved : NULL);
    }
    free_args(&args);
}
