// The balance of a given plan.
#include "balance/planner/inputs.h"
#include "core/status.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

// False if an expert has no live replica.
static bool count_replicas(const epf_plan_shape *shape, const int32_t *plan, int32_t *replicas) {
    memset(replicas, 0, shape->experts * sizeof *replicas);
    int32_t present = 0;
    for (int32_t rank = 0; rank < shape->ranks; rank++) {
        if (!epf_plan_rank_lives(shape, rank))
            continue;
        int32_t end = epf_plan_first_slot(shape, rank + 1);
        for (int32_t slot = epf_plan_first_slot(shape, rank); slot < end; slot++)
            if (plan[slot] != EPF_NO_EXPERT)
                present += replicas[plan[slot]]++ == 0;
    }
    return present == shape->experts;
}

static double rank_load(const epf_plan_shape *shape, const int32_t *plan, const int32_t *replicas,
                        const double *loads, int32_t rank) {
    if (!epf_plan_rank_lives(shape, rank))
        return 0;
    double load = 0;
    int32_t end = epf_plan_first_slot(shape, rank + 1);
    for (int32_t slot = epf_plan_first_slot(shape, rank); slot < end; slot++)
        if (plan[slot] != EPF_NO_EXPERT)
            load += loads[plan[slot]] / replicas[plan[slot]];
    return load;
}

static void measure_layer(const epf_plan_measure_args *args, const epf_plan_shape *shape,
                          epf_plan_objective objective, int64_t layer, int32_t *replicas,
                          double *scaled) {
    double times[EPF_MAX_EXPERTS];
    const int32_t *plan = args->slot_to_expert + layer * shape->slots;
    const double *loads =
        epf_plan_weigh_loads(shape, objective, args->loads + layer * shape->experts, times);
    double balance = count_replicas(shape, plan, replicas) ? 1 : INFINITY;
    epf_plan_scale_loads(shape, loads, scaled);
    for (int32_t rank = 0; rank < shape->ranks; rank++) {
        balance = fmax(balance, rank_load(shape, plan, replicas, scaled, rank));
        if (args->rank_loads)
            args->rank_loads[layer * shape->ranks + rank] =
                rank_load(shape, plan, replicas, loads, rank);
    }
    if (args->balance)
        args->balance[layer] = balance;
}

epf_status epf_plan_measure(const epf_plan_measure_args *caller_args) {
    epf_plan_measure_args args;
    EPF_TRY(epf_read_struct(&args, sizeof args, caller_args, "epf_plan_measure_args"));
    epf_plan_shape shape = {args.layers, args.experts, args.slots, args.ranks, args.dead_ranks};
    EPF_TRY(epf_plan_check_inputs(&shape, args.loads));
    epf_plan_objective objective;
    EPF_TRY(epf_plan_read_objective(args.decode_rows, args.weight_rows, &objective));
    if (args.layers == 0)
        return EPF_OK;
    EPF_REQUIRE(args.slot_to_expert, "slot_to_expert is NULL; it must hold [layers, slots]");
    EPF_TRY(epf_plan_check_ids(&shape, args.slot_to_expert, "slot_to_expert"));

    double *scaled = malloc(args.experts * (sizeof(double) + sizeof(int32_t)));
    if (!scaled)
        return EPF_FAIL(EPF_ERROR_MEMORY, "no memory to measure %d experts", args.experts);
    for (int32_t layer = 0; layer < args.layers; layer++)
        measure_layer(&args, &shape, objective, layer, (int32_t *)(scaled + args.experts), scaled);
    free(scaled);
    return EPF_OK;
}
