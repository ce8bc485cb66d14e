// Checks a gating call, fills in its defaults and picks the back end.
#include "core/arrays.h"
#include "core/cpu_isa.h"
#include "core/dtype.h"
#include "core/overlap.h"
#include "core/status.h"
#include "device/device.h"
#include "gate/cpu/kernels.h"
#include "gate/gpu/launch.h"
#include "gate/problem.h"

#include <inttypes.h>
#include <math.h>

static epf_status check_shape(const epf_gate_args *args) {
    EPF_REQUIRE(args->tokens >= 0, "tokens is %" PRId64 "; it must not be negative", args->tokens);
    EPF_TRY(epf_require_range("experts", args->experts, 1, EPF_MAX_EXPERTS));
    EPF_TRY(epf_require_range("topk", args->topk, 1, EPF_MAX_TOPK));
    EPF_REQUIRE(args->ids_given || args->topk <= args->experts,
                "topk is %d; it must not exceed the %d experts", args->topk, args->experts);
    return EPF_OK;
}

static epf_status check_groups(epf_gate_args *args) {
    if (args->groups == 0)
        args->groups = 1;
    if (args->keep_groups == 0)
        args->keep_groups = args->groups;
    EPF_REQUIRE(args->groups >= 1 && args->experts % args->groups == 0,
                "groups is %d; it must be positive and divide the %d experts", args->groups,
                args->experts);
    EPF_REQUIRE(args->keep_groups >= 1 && args->keep_groups <= args->groups,
                "keep_groups is %d; it must be from 1 to groups, which is %d", args->keep_groups,
                args->groups);
    EPF_REQUIRE((unsigned)args->group_score <= EPF_GROUP_SCORE_TOP2,
                "group_score is %d; it must be an epf_group_score", (int)args->group_score);
    int kept = args->experts / args->groups * args->keep_groups;
    EPF_REQUIRE(args->ids_given || args->topk <= kept,
                "topk is %d; it must not exceed the %d experts in the kept groups (keep_groups is "
                "%d of %d)",
                args->topk, kept, args->keep_groups, args->groups);

    // The K best experts always lie in the K groups that have the best maxima.
    bool by_max = args->group_score == EPF_GROUP_SCORE_MAX || args->groups == args->experts;
    if (args->ids_given || args->keep_groups == args->groups ||
        (by_max && args->keep_groups >= args->topk)) {
        args->groups = args->keep_groups = 1;
        args->group_score = EPF_GROUP_SCORE_MAX;
    }
    return EPF_OK;
}

static epf_status check_weighting(epf_gate_args *args) {
    EPF_REQUIRE((unsigned)args->score <= EPF_SCORE_SQRT_SOFTPLUS,
                "score is %d; it must be an epf_score", (int)args->score);
    EPF_REQUIRE(isfinite(args->epsilon) && args->epsilon >= 0,
                "epsilon is %g; it must be finite and not negative", args->epsilon);
    EPF_REQUIRE(isfinite(args->min_sum) && args->min_sum >= 0,
                "min_sum is %g; it must be finite and not negative", args->min_sum);
    EPF_REQUIRE(isfinite(args->scale), "scale is %g; it must be finite", args->scale);
    if (args->scale == 0)
        args->scale = 1;
    if (args->min_sum < EPF_GATE_MIN_SUM)
        args->min_sum = EPF_GATE_MIN_SUM;
    return EPF_OK;
}

static epf_status check_floats(const char *name, const void *data, epf_dtype *dtype) {
    if (*dtype == EPF_DTYPE_NONE)
        *dtype = EPF_FLOAT32;
    EPF_REQUIRE(epf_dtype_is_float(*dtype),
                "%s_dtype is %s; it must be float32, float16 or bfloat16", name,
                epf_dtype_name(*dtype));
    return epf_check_alignment(name, data, *dtype);
}

static epf_status check_arrays(epf_gate_args *args) {
    EPF_TRY(check_floats("logits", args->logits, &args->logits_dtype));
    EPF_TRY(check_floats("bias", args->bias, &args->bias_dtype));
    EPF_TRY(check_floats("expert_scale", args->expert_scale, &args->expert_scale_dtype));
    EPF_TRY(epf_check_ids("ids", args->ids, &args->ids_dtype));
    EPF_TRY(epf_check_alignment("weights", args->weights, EPF_FLOAT32));
    EPF_TRY(
        epf_check_rows("logits", args->logits, args->tokens, args->experts, &args->logits_stride));
    EPF_TRY(
        epf_check_rows("weights", args->weights, args->tokens, args->topk, &args->weights_stride));
    return epf_check_rows("ids", args->ids, args->tokens, args->topk, &args->ids_stride);
}

// A token's logits and given ids are read before its results are written.
static epf_status check_overlaps(const epf_gate_args *args) {
    const unsigned input = EPF_INPUT | EPF_ROWWISE, output = EPF_OUTPUT | EPF_ROWWISE;
    epf_regions regions;
    regions.count = 0;
    epf_add_matrix(&regions, "weights", output, args->weights, args->tokens, args->topk,
                   sizeof(float), args->weights_stride);
    epf_add_matrix(&regions, "ids", args->ids_given ? input : output, args->ids, args->tokens,
                   args->topk, epf_dtype_bytes(args->ids_dtype), args->ids_stride);
    epf_add_matrix(&regions, "logits", input, args->logits, args->tokens, args->experts,
                   epf_dtype_bytes(args->logits_dtype), args->logits_stride);
    epf_add_vector(&regions, "bias", EPF_INPUT, args->bias, args->experts,
                   epf_dtype_bytes(args->bias_dtype));
    epf_add_vector(&regions, "expert_scale", EPF_INPUT, args->expert_scale, args->experts,
                   epf_dtype_bytes(args->expert_scale_dtype));
    return epf_require_apart(&regions);
}

// A row's best logit scores at least 1 / E. If it is among the chosen, an epsilon and a floor far
// below that change nothing, and the chosen experts' own sum is the only divisor.
static bool row_sum_cancels(const epf_gate_problem *problem) {
    const epf_gate_args *args = &problem->args;
    return args->renormalize && problem->ranks_logits && !args->ids_given &&
           fmaxf(args->epsilon, args->min_sum) * (float)args->experts < 0x1p-25f;
}

epf_status epf_gate_check(const epf_gate_args *args, epf_gate_problem *problem) {
    epf_gate_args *ours = &problem->args;
    EPF_TRY(epf_read_struct(ours, sizeof *ours, args, "epf_gate_args"));
    EPF_TRY(epf_require_backend(ours->backend));
    EPF_TRY(check_shape(ours));
    EPF_TRY(check_groups(ours));
    EPF_TRY(check_weighting(ours));
    EPF_TRY(check_arrays(ours));
    if (ours->ids_given)
        ours->bias = NULL;
    EPF_TRY(check_overlaps(ours));
    problem->group_size = ours->experts / ours->groups;
    problem->ranks_logits = !ours->bias && ours->group_score == EPF_GROUP_SCORE_MAX;
    problem->row_sum_cancels = ours->score == EPF_SCORE_SOFTMAX && row_sum_cancels(problem);
    problem->needs_row_sum = ours->score == EPF_SCORE_SOFTMAX && !problem->row_sum_cancels;
    return EPF_OK;
}

epf_status epf_gate_run(const epf_gate_problem *problem, epf_stream stream) {
    static void (*const cpu_kernels[EPF_ISA_COUNT])(const epf_gate_problem *) = {
        epf_gate_portable,
#ifdef __x86_64__
        epf_gate_avx2,
        epf_gate_avx512,
#endif
    };
    if (problem->args.tokens == 0)
        return EPF_OK;
    if (EPF_IS_GPU(problem->args.backend))
        return epf_gate_cuda(problem, stream);
    cpu_kernels[epf_cpu_isa()](problem);
    return EPF_OK;
}

epf_status epf_gate(const epf_gate_args *args, epf_stream stream) {
    epf_gate_problem problem;
    EPF_TRY(epf_gate_check(args, &problem));
    return epf_gate_run(&problem, stream);
}
