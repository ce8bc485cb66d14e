// What every gating kernel does once lane k of the warp holds the token's k-th id.
#ifndef EPF_GATE_GPU_EPILOGUE_CUH
#define EPF_GATE_GPU_EPILOGUE_CUH

#include "core/dtype.h"
#include "gate/gpu/score.cuh"

// The sum over the first `topk` lanes, for those lanes. The others hold 0.
EPF_DEVICE float sum_over_choices(float value, int topk) {
    if (topk > 8) {
        value += warp_shuffle_xor(value, 16);
        value += warp_shuffle_xor(value, 8);
    }
#pragma unroll
    for (int mask = 4; mask > 0; mask /= 2)
        value += warp_shuffle_xor(value, mask);
    return value;
}

// Gives 0, and ignores `mine`, in a lane that has not `chosen`. `terms` counts only where the
// problem needs the row's sum.
EPF_DEVICE float weight_of(const epf_gate_problem &problem, bool chosen, choice mine,
                           softmax_terms terms) {
    const epf_gate_args &args = problem.args;
    float score = problem.row_sum_cancels
                      ? softmax_numerator(mine.logit, finite_logit(warp_shuffle(mine.logit, 0)))
                      : score_of(problem, mine.logit, terms);
    float weight = chosen ? fmaxf(score, 0) : 0;
    if (args.renormalize) {
        float sum = sum_over_choices(weight, args.topk);
        weight *= fast_reciprocal(fmaxf(sum + args.epsilon, args.min_sum));
    }
    if (args.expert_scale) {
        float factor = load_float(args.expert_scale, args.expert_scale_dtype, chosen ? mine.id : 0);
        weight *= chosen ? factor : 0;
    }
    return weight * args.scale;
}

// Where this lane's weight and id go.
struct choice_place {
    float *weight;
    char *id;
};

EPF_DEVICE choice_place place_of_choice(const epf_gate_args &args, int64_t token) {
    int id_bytes = args.ids_dtype == EPF_INT64 ? 8 : 4;
    return {args.weights + token * args.weights_stride + lane_id(),
            (char *)args.ids + (token * args.ids_stride + lane_id()) * id_bytes};
}

#endif
