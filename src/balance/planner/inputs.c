#include "balance/planner/inputs.h"

#include "core/status.h"

#include <math.h>

int32_t epf_plan_live_ranks(const epf_plan_shape *shape) {
    int32_t live = 0;
    for (int32_t rank = 0; rank < shape->ranks; rank++)
        live += epf_plan_rank_lives(shape, rank);
    return live;
}

int32_t epf_plan_live_slots(const epf_plan_shape *shape) {
    int32_t live = 0;
    for (int32_t rank = 0; rank < shape->ranks; rank++)
        live += epf_plan_rank_lives(shape, rank) ? epf_plan_rank_slots(shape, rank) : 0;
    return live;
}

static epf_status check_shape(const epf_plan_shape *shape) {
    EPF_REQUIRE(shape->layers >= 0, "layers is %d; it must not be negative", shape->layers);
    EPF_TRY(epf_require_range("experts", shape->experts, 1, EPF_MAX_EXPERTS));
    EPF_TRY(epf_require_range("ranks", shape->ranks, 1, EPF_MAX_RANKS));
    EPF_REQUIRE(shape->slots >= shape->experts,
                "slots is %d, fewer than the %d experts; every expert needs a slot", shape->slots,
                shape->experts);
    EPF_REQUIRE(shape->slots >= shape->ranks,
                "slots is %d, fewer than the %d ranks; every rank needs a slot", shape->slots,
                shape->ranks);
    EPF_REQUIRE(shape->slots <= EPF_PLAN_MAX_SLOTS, "slots is %d; it must be at most %d",
                shape->slots, EPF_PLAN_MAX_SLOTS);
    int32_t live_slots = epf_plan_live_slots(shape);
    EPF_REQUIRE(live_slots >= shape->experts,
                "the %d live ranks have %d slots, fewer than the %d experts; every expert needs a "
                "slot",
                epf_plan_live_ranks(shape), live_slots, shape->experts);
    return EPF_OK;
}

epf_status epf_plan_check_inputs(const epf_plan_shape *shape, const double *loads) {
    EPF_TRY(check_shape(shape));
    EPF_REQUIRE(loads || shape->layers == 0, "loads is NULL; it must hold [layers, experts]");
    for (int32_t layer = 0; layer < shape->layers; layer++) {
        for (int32_t expert = 0; expert < shape->experts; expert++) {
            double load = loads[(int64_t)layer * shape->experts + expert];
            EPF_REQUIRE(load >= 0 && isfinite(load),
                        "the load of layer %d, expert %d is %g; loads must be finite and not "
                        "negative",
                        layer, expert, load);
        }
    }
    return EPF_OK;
}

epf_status epf_plan_check_ids(const epf_plan_shape *shape, const int32_t *plan, const char *name) {
    for (int32_t layer = 0; layer < shape->layers; layer++) {
        for (int32_t slot = 0; slot < shape->slots; slot++) {
            int32_t expert = plan[(int64_t)layer * shape->slots + slot];
            EPF_REQUIRE(expert >= EPF_NO_EXPERT && expert < shape->experts,
                        "%s holds expert %d in layer %d, slot %d; ids must be from 0 to %d, or -1 "
                        "for an empty slot",
                        name, expert, layer, slot, shape->experts - 1);
        }
    }
    return EPF_OK;
}

void epf_plan_scale_loads(const epf_plan_shape *shape, const double *loads, double *scaled) {
    // Dividing by the largest load first keeps the sum finite.
    double largest = 0;
    for (int32_t expert = 0; expert < shape->experts; expert++)
        largest = loads[expert] > largest ? loads[expert] : largest;
    double total = 0;
    for (int32_t expert = 0; expert < shape->experts; expert++) {
        scaled[expert] = largest > 0 ? loads[expert] / largest : 0;
        total += scaled[expert];
    }
    double factor = total > 0 ? epf_plan_live_ranks(shape) / total : 0;
    for (int32_t expert = 0; expert < shape->experts; expert++)
        scaled[expert] *= factor;
}
