// The split over the plan's replicas, and then copies, as a balancer and a copier do in turn.
#include "balance/solve/copies.h"

#include "balance/solve/internal.h"
#include "core/status.h"

epf_status epf_solve_copies(epf_solve_args *args, const epf_copy_args *copies) {
    const epf_replica_table *table = args->table;
    EPF_TRY(epf_require_range("spare_slots", copies->spare_slots, 0, EPF_MAX_SPARE_SLOTS));
    EPF_REQUIRE(copies->copy_cost >= 0, "copy_cost is %d; it must not be negative",
                copies->copy_cost);
    int64_t costs = (int64_t)copies->copy_cost * table->ranks * (copies->spare_slots + 1);
    EPF_TRY(epf_solve_begin(args, costs));
    epf_solve_args split = *args;
    split.max_rounds = EPF_SPLIT_ROUNDS;
    EPF_TRY(epf_solve_split(&split));
    epf_copy_effort effort = epf_copy_phases(
        (epf_copy_problem){table->ranks, table->live_ranks, table->slots, copies->spare_slots,
                           copies->copy_cost, args->max_rounds, table->live, args->slot_rows,
                           copies->source_slot, copies->rows, args->workspace});
    args->rounds = effort.rounds;
    args->phases = effort.phases;
    return EPF_OK;
}
