// Decode on the CPU: the rounds of decode.h for a step, and for a plan's fixed choice.
#include "balance/solve/decode.h"

#include "core/status.h"

#define LOAD_UNITS (1 << 24) // that a layer's expected loads sum to, as integers
// Larger steps use all replicas anyway, and would overflow the fixed choice's times.
#define MOST_STEP_ROWS (1 << 22)

static epf_status check_weight_rows(int32_t weight_rows) {
    EPF_REQUIRE(weight_rows >= 1, "weight_rows is %d; it must be at least 1", weight_rows);
    return EPF_OK;
}

epf_status epf_begin_decode(epf_solve_args *args, int32_t weight_rows, const int32_t *start) {
    EPF_TRY(check_weight_rows(weight_rows));
    EPF_REQUIRE(start != args->slot_rows, "start is slot_rows; they must be two arrays");
    return epf_solve_begin(args, (int64_t)weight_rows * args->table->slots);
}

epf_status epf_solve_decode(epf_solve_args *args, int32_t weight_rows, const int32_t *start) {
    EPF_TRY(epf_begin_decode(args, weight_rows, start));
    epf_decode_phases(args, weight_rows, start);
    return EPF_OK;
}

void epf_scale_expected_rows(const double *rows, int experts, int32_t *scaled) {
    double total = 0;
    for (int expert = 0; expert < experts; expert++)
        total += rows[expert];
    scaled[0] = total < MOST_STEP_ROWS ? (int32_t)(total + 0.5) : MOST_STEP_ROWS;
    for (int expert = 0; expert < experts; expert++)
        scaled[1 + expert] = total > 0 ? (int32_t)(rows[expert] / total * LOAD_UNITS) : 0;
}

// The part of `read_time` to charge an expert that expects x rows. It is active with the chance
// 1 - exp(-x). But the busiest rank is one whose experts happened to be active, so rare ones count
// for more than their chance: this is near 1 - exp(-2x).
static int32_t expected_read_time(int32_t read_time, int32_t scaled_rows) {
    const int64_t one = EPF_FIXED_SCALE;
    int64_t y = epf_min(2 * (int64_t)scaled_rows, 64 * one);
    int64_t series = 6 * one * one * one + 6 * y * one * one + 3 * y * y * one + y * y * y;
    return read_time - (int32_t)(read_time * (6 * one * one * one) / series);
}

// First levels the counts of experts, as if all were active, which the rounds do exactly. From
// there it levels the expected times.
epf_status epf_solve_fixed(epf_solve_args *args, int32_t weight_rows, int32_t step_rows) {
    const epf_replica_table *table = args->table;
    EPF_TRY(check_weight_rows(weight_rows));
    EPF_REQUIRE(step_rows >= 0, "step_rows is %d; it must not be negative", step_rows);
    int64_t most_time = ((int64_t)weight_rows * table->slots + step_rows) * EPF_FIXED_SCALE;
    EPF_TRY(epf_solve_begin(args, most_time));
    int32_t *workspace = args->workspace;
    decode_state state = take_decode_state(args, weight_rows * EPF_FIXED_SCALE, &workspace);
    int32_t *chosen = epf_take_words(&workspace, table->experts);

    int64_t total = 0;
    epf_fill_words(state.time, table->ranks, 0);
    for (int expert = 0; expert < table->experts; expert++) {
        total += args->rows[expert];
        if (epf_replicas_of(table, expert))
            place(&state, expert, 1, epf_first_choice(table, expert, NULL));
    }
    improve(&state, args, args->max_rounds, true);
    args->phases++;
    if (step_rows == 0)
        return EPF_OK;

    for (int expert = 0; expert < table->experts; expert++)
        chosen[expert] = sender_of(&state, expert);
    epf_fill_words(state.time, table->ranks, 0);
    epf_fill_words(state.slot_rows, table->slots, 0);
    int64_t scaled_step = (int64_t)step_rows * EPF_FIXED_SCALE;
    for (int expert = 0; expert < table->experts; expert++) {
        int32_t rows = epf_max(1, total ? scaled_step * args->rows[expert] / total
                                        : scaled_step / table->experts);
        state.read_time[expert] = expected_read_time(state.weight_rows, rows);
        if (epf_replicas_of(table, expert))
            place(&state, expert, rows, epf_max(chosen[expert], table->first[expert]));
    }
    args->phases += 2;
    improve(&state, args, args->max_rounds, true);
    return EPF_OK;
}
