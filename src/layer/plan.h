// A layer call, as the work of its parts. All of it is checked before any of it runs, so that a
// rank either makes all of the call's steps or refuses all of them.
#ifndef EPF_LAYER_PLAN_H
#define EPF_LAYER_PLAN_H

#include "exchange/api.h"
#include "experts/problem.h"
#include "gate/problem.h"

#include <epflow/layer.h>

#define EPF_MOST_EARLY_BLOCKS 16

// What the workspace holds.
typedef enum epf_layer_part {
    EPF_LAYER_HANDLE,
    EPF_LAYER_IDS,
    EPF_LAYER_WEIGHTS,
    EPF_LAYER_SLOTS,
    EPF_LAYER_COUNTS,
    EPF_LAYER_OFFSETS,
    EPF_LAYER_CODES,  // FP8 weights: the received rows
    EPF_LAYER_SCALES, // and their scales, column-major
    EPF_LAYER_ROWS,   // the experts' results; in other formats, the received rows before them
    EPF_LAYER_SHARED_ROWS,
    EPF_LAYER_SENT_ROWS, // of epf_early_sends
    EPF_LAYER_SCRATCH,   // the workspace of the shared expert, and then of the others
    EPF_LAYER_PARTS
} epf_layer_part;

// All that the workspace's size depends on.
typedef struct epf_layer_shape {
    epf_layer_args args; // with its regime and K filled in
    epf_gate_args gate;  // the caller's, or zeros
    epf_handle handle;   // without its memory
    epf_dtype dtype;
    int32_t hidden;
    bool quantizes;
    int64_t scale_column_stride;
    size_t starts[EPF_LAYER_PARTS + 1];
} epf_layer_shape;

typedef struct epf_layer_plan {
    epf_layer_shape shape;
    epf_gate_problem gate;
    epf_balancer_route_args route;
    epf_dispatch_request dispatch;
    epf_ffn shared, routed; // without a shared expert, the first has no rows
    epf_sum sum;
} epf_layer_plan;

static inline void *epf_layer_part_of(const epf_layer_shape *shape, epf_layer_part part) {
    return (char *)shape->args.workspace + shape->starts[part];
}

// Even invalid arguments usually show the regime, and so which steps the peers will run.
epf_regime epf_layer_regime(const epf_group *group, const epf_layer_args *args);

epf_status epf_read_layer_shape(const epf_group *group, const epf_layer_args *args,
                                epf_layer_shape *shape);
epf_status epf_read_layer(epf_call *call, const epf_layer_args *args, epf_layer_plan *plan);

// Dispatch, the experts and combine, in gpu/fused.c. This rank has experts, and room for rows.
epf_status epf_run_fused_layer(epf_call *call, const epf_layer_plan *layer);

// For tests: all threads' calls send results early wherever they can, whether or not it pays.
void epf_layer_force_early_sends(bool forced);

// Both kinds of experts go through the same checks, whose messages say "experts".
static inline epf_status epf_blame_shared_expert(epf_status status) {
    return status == EPF_OK ? EPF_OK : EPF_FAIL(status, "in shared_expert, %s", epf_last_error());
}

#endif
