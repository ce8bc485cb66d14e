// The planner's objective for decode: each expert's expected time, in place of its load.
#include "balance/planner/inputs.h"
#include "balance/solve/solve.h"
#include "core/status.h"

epf_status epf_plan_read_objective(int32_t decode_rows, int32_t weight_rows,
                                   epf_plan_objective *objective) {
    EPF_REQUIRE(decode_rows >= 0, "decode_rows is %d; it must not be negative", decode_rows);
    EPF_TRY(epf_require_range("weight_rows", weight_rows, 0, EPF_MAX_WEIGHT_ROWS));
    *objective =
        (epf_plan_objective){decode_rows, weight_rows ? weight_rows : EPF_DEFAULT_WEIGHT_ROWS};
    return EPF_OK;
}

// An expert that expects x rows is read with the chance 1 - exp(-x). This takes a series, since
// ranks must agree on a plan, and the last bits of exp differ between machines.
static double chance_of_a_row(double rows) {
    return 1 - 1 / (1 + rows * (1 + rows / 2 * (1 + rows / 3 * (1 + rows / 4))));
}

const double *epf_plan_weigh_loads(const epf_plan_shape *shape, epf_plan_objective objective,
                                   const double *loads, double *times) {
    if (objective.decode_rows == 0)
        return loads;
    epf_plan_scale_loads(shape, loads, times);
    double rows_per_unit = (double)objective.decode_rows / epf_plan_live_ranks(shape);
    for (int32_t expert = 0; expert < shape->experts; expert++) {
        double rows = times[expert] * rows_per_unit;
        double by_rows = rows / objective.weight_rows, by_weights = chance_of_a_row(rows);
        times[expert] = by_rows > by_weights ? by_rows : by_weights;
    }
    return times;
}
