#include "balance/planner/simulate.h"

#include "balance/planner/inputs.h"
#include "balance/solve/internal.h"
#include "core/status.h"

#include <stdlib.h>

// Large steps vary less, so fewer of them are drawn.
#define MOST_STEPS 64
#define DRAWS_PER_LAYER (1 << 16)
#define MOST_ROWS (1 << 20)

typedef struct simulation {
    epf_plan_shape shape;
    epf_plan_objective objective;
    epf_replica_table table;
    double *sums; // [E]: running sums of the expected rows
    int32_t *table_memory, *workspace;
    int32_t *scaled, *rows;                  // [1 + E], [E]
    int32_t *fixed, *slot_rows, *rank_times; // [P], [P], [R]
} simulation;

static void draw_step(const simulation *run, uint64_t *seed) {
    int experts = run->shape.experts;
    epf_fill_words(run->rows, experts, 0);
    for (int32_t row = 0; row < run->objective.decode_rows; row++) {
        *seed = *seed * 6364136223846793005u + 1442695040888963407u;
        double drawn = (double)(*seed >> 11) * 0x1p-53 * run->sums[experts - 1];
        int low = 0, high = experts - 1;
        while (low < high) {
            int middle = (low + high) / 2;
            if (run->sums[middle] > drawn)
                high = middle;
            else
                low = middle + 1;
        }
        run->rows[low]++;
    }
}

static int32_t time_of(const simulation *run, int32_t rows) {
    return rows ? (int32_t)epf_max(rows, run->objective.weight_rows) : 0;
}

static double busiest_time(const simulation *run) {
    const epf_replica_table *table = &run->table;
    int32_t busiest = 0;
    epf_fill_words(run->rank_times, table->ranks, 0);
    for (int replica = 0; replica < table->first[table->experts]; replica++) {
        int32_t *time = &run->rank_times[table->rank[replica]];
        *time += time_of(run, run->slot_rows[table->slot[replica]]);
        busiest = (int32_t)epf_max(busiest, *time);
    }
    return busiest;
}

static void split_round_robin(const simulation *run, int step) {
    const epf_replica_table *table = &run->table;
    for (int expert = 0; expert < table->experts; expert++)
        for (int part = 0, count = epf_replicas_of(table, expert); part < count; part++)
            run->slot_rows[table->slot[table->first[expert] + (expert + step + part) % count]] =
                run->rows[expert] / count + (part < run->rows[expert] % count);
}

static epf_status simulate_layer(simulation *run, const double *loads, const int32_t *plan,
                                 epf_decode_balance *result) {
    const epf_plan_shape *shape = &run->shape;
    int32_t decode_rows = run->objective.decode_rows, weight_rows = run->objective.weight_rows;
    EPF_TRY(epf_replica_table_build(shape->experts, shape->slots, shape->ranks, plan,
                                    shape->dead_ranks, run->table_memory, &run->table));
    epf_plan_scale_loads(shape, loads, run->sums);
    for (int expert = 0; expert < shape->experts; expert++)
        run->sums[expert] *= (double)decode_rows / run->table.live_ranks;
    epf_scale_expected_rows(run->sums, shape->experts, run->scaled);
    *result = (epf_decode_balance){1, 1};
    if (run->scaled[0] == 0) // a layer without load
        return EPF_OK;
    for (int expert = 1; expert < shape->experts; expert++)
        run->sums[expert] += run->sums[expert - 1];
    epf_solve_args args = {&run->table, run->scaled + 1, EPF_FIXED_ROUNDS, run->workspace,
                           .slot_rows = run->fixed};
    EPF_TRY(epf_solve_fixed(&args, weight_rows, run->scaled[0]));

    args = (epf_solve_args){&run->table, run->rows, EPF_DECODE_ROUNDS, run->workspace,
                            .slot_rows = run->slot_rows};
    double shared = 0, round_robin = 0, mean = 0;
    uint64_t seed = 1;
    for (int step = 0; step < epf_min(epf_div_up(DRAWS_PER_LAYER, decode_rows), MOST_STEPS);
         step++) {
        draw_step(run, &seed);
        EPF_TRY(epf_solve_shared(&args, weight_rows, run->fixed));
        shared += busiest_time(run);
        split_round_robin(run, step);
        round_robin += busiest_time(run);
        for (int expert = 0; expert < shape->experts; expert++)
            mean += (double)time_of(run, run->rows[expert]) / run->table.live_ranks;
    }
    *result = (epf_decode_balance){shared / mean, round_robin / mean};
    return EPF_OK;
}

epf_status epf_simulate_decode(const epf_plan_measure_args *args, epf_decode_balance *results) {
    simulation run = {
        .shape = {args->layers, args->experts, args->slots, args->ranks, args->dead_ranks}};
    EPF_TRY(epf_plan_check_inputs(&run.shape, args->loads));
    EPF_TRY(epf_require_range("decode_rows", args->decode_rows, 1, MOST_ROWS));
    EPF_TRY(epf_plan_read_objective(args->decode_rows, args->weight_rows, &run.objective));
    int experts = args->experts, slots = args->slots, ranks = args->ranks;
    int table_words = (int)epf_replica_table_words(experts, slots, ranks);
    int workspace_words = EPF_SOLVE_RANK_ARRAYS * ranks + EPF_SOLVE_EXPERT_ARRAYS * experts;
    int words = table_words + workspace_words + 1 + 2 * experts + 2 * slots + ranks;
    run.sums = malloc((size_t)experts * sizeof(double) + (size_t)words * sizeof(int32_t));
    if (!run.sums)
        return EPF_FAIL(EPF_ERROR_MEMORY, "no memory to simulate %d slots", slots);
    int32_t *memory = (int32_t *)(run.sums + experts);
    run.table_memory = epf_take_words(&memory, table_words);
    run.workspace = epf_take_words(&memory, workspace_words);
    run.scaled = epf_take_words(&memory, 1 + experts);
    run.rows = epf_take_words(&memory, experts);
    run.fixed = epf_take_words(&memory, slots);
    run.slot_rows = epf_take_words(&memory, slots);
    run.rank_times = epf_take_words(&memory, ranks);
    epf_status status = EPF_OK;
    for (int64_t layer = 0; layer < args->layers && status == EPF_OK; layer++)
        status = simulate_layer(&run, args->loads + layer * experts,
                                args->slot_to_expert + layer * slots, &results[layer]);
    free(run.sums);
    return status;
}
