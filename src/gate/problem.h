// A checked gating call, as the back ends receive it.
#ifndef EPF_GATE_PROBLEM_H
#define EPF_GATE_PROBLEM_H

#include "core/common.h"

#include <epflow/gate.h>

EPF_BEGIN_C

// The least divisor of a renormalisation. It is far enough above fp32's least normal number that
// scores which underflow do not show in the weights.
#define EPF_GATE_MIN_SUM 1e-30f

typedef struct epf_gate_problem {
    // Every default is filled in, and groups that exclude nothing have become one group.
    epf_gate_args args;
    int32_t group_size;
    // Keys are the logits themselves, so only the chosen experts need a score.
    bool ranks_logits;
    // Softmax has exactly one of these: it needs its sum over the whole row, unless renormalising
    // cancels that. Then the first chosen logit is the row's largest.
    bool needs_row_sum;
    bool row_sum_cancels;
    bool pdl; // on a GPU, it may be a programmatic dependent launch
} epf_gate_problem;

epf_status epf_gate_check(const epf_gate_args *args, epf_gate_problem *problem);
epf_status epf_gate_run(const epf_gate_problem *problem, epf_stream stream);

EPF_END_C
#endif
