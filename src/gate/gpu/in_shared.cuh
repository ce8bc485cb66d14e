// The general kernel: one warp a block, with the row's ranks in shared memory. It serves rows too
// wide for registers, more than WARP groups, and ids that the caller gives.
#ifndef EPF_GATE_GPU_IN_SHARED_CUH
#define EPF_GATE_GPU_IN_SHARED_CUH

#include "gate/gpu/epilogue.cuh"

constexpr int SHARED_BLOCKS_PER_SM = 32;

// A rank for each expert, then one for each group.
static size_t shared_rank_bytes(const epf_gate_args &args) {
    return args.ids_given ? 0 : (args.experts + args.groups) * sizeof(unsigned);
}

EPF_DEVICE softmax_terms softmax_of_wide_row(const epf_gate_args &args, int64_t row) {
    float lane_max = -FLT_MAX;
    for (int id = lane_id(); id < args.experts; id += WARP)
        lane_max = fmaxf(lane_max, load_float(args.logits, args.logits_dtype, row + id));
    float row_max = softmax_row_max(lane_max);
    float lane_sum = 0;
    for (int id = lane_id(); id < args.experts; id += WARP) {
        float logit = load_float(args.logits, args.logits_dtype, row + id);
        lane_sum += fmaxf(softmax_numerator(logit, row_max), 0);
    }
    return {row_max, softmax_inverse_sum(lane_sum)};
}

EPF_DEVICE void rank_wide_row(const epf_gate_problem &problem, int64_t row, softmax_terms terms,
                              unsigned *ranks) {
    const epf_gate_args &args = problem.args;
    for (int id = lane_id(); id < args.experts; id += WARP) {
        float value = load_float(args.logits, args.logits_dtype, row + id);
        if (!problem.ranks_logits)
            value = score_of(problem, value, terms);
        ranks[id] = rank_of(value + (args.bias ? load_float(args.bias, args.bias_dtype, id) : 0));
    }
}

// Returns the place of the best rank, and puts that rank out. A lane touches only the places that
// equal its number modulo WARP.
EPF_DEVICE int take_best(unsigned *ranks, int count) {
    unsigned best = RANK_OUT;
    int place = 0;
    for (int at = lane_id(); at < count; at += WARP) {
        if (ranks[at] > best) {
            best = ranks[at];
            place = at;
        }
    }
    bool holds_best = best == warp_max(best);
    place = count - (int)warp_max(holds_best ? count - place : 0);
    if (place % WARP == lane_id())
        ranks[place] = RANK_OUT;
    return place;
}

EPF_DEVICE void drop_groups(const epf_gate_problem &problem, unsigned *ranks) {
    const epf_gate_args &args = problem.args;
    unsigned *group_ranks = ranks + args.experts;
    warp_sync();
    for (int group = lane_id(); group < args.groups; group += WARP) {
        unsigned best = RANK_OUT;
        unsigned second = RANK_OUT;
        for (int member = 0; member < problem.group_size; member++) {
            unsigned rank = ranks[group * problem.group_size + member];
            second = max(second, min(best, rank));
            best = max(best, rank);
        }
        group_ranks[group] = rank_of_group(args.group_score, best, second);
    }
    for (int kept = 0; kept < args.keep_groups; kept++)
        take_best(group_ranks, args.groups);
    warp_sync();
    for (int id = lane_id(); id < args.experts; id += WARP)
        if (group_ranks[id / problem.group_size] != RANK_OUT)
            ranks[id] = RANK_OUT;
}

// This lane's id, or EPF_NO_EXPERT.
EPF_DEVICE int64_t choose_in_wide_row(const epf_gate_problem &problem, int64_t token,
                                      softmax_terms terms, unsigned *ranks) {
    const epf_gate_args &args = problem.args;
    int64_t id = EPF_NO_EXPERT;
    if (args.ids_given) {
        if (lane_id() < args.topk)
            id = epf_load_id(args.ids, args.ids_dtype, token * args.ids_stride + lane_id());
        return id;
    }
    rank_wide_row(problem, token * args.logits_stride, terms, ranks);
    if (args.groups > 1)
        drop_groups(problem, ranks);
    for (int k = 0; k < args.topk; k++) {
        int best = take_best(ranks, args.experts);
        if (k == lane_id())
            id = best;
    }
    return id;
}

static __global__ void __launch_bounds__(WARP)
    gate_in_shared(const __grid_constant__ epf_gate_problem problem) {
    extern __shared__ unsigned shared_ranks[];
    const epf_gate_args &args = problem.args;
    for (int64_t token = blockIdx.x; token < args.tokens; token += gridDim.x) {
        int64_t row = token * args.logits_stride;
        softmax_terms terms = {};
        if (problem.needs_row_sum)
            terms = softmax_of_wide_row(args, row);
        int64_t id = choose_in_wide_row(problem, token, terms, shared_ranks);
        bool chosen = id >= 0 && id < args.experts;
        choice mine = {(int)id,
                       load_float(args.logits, args.logits_dtype, row + (chosen ? id : 0))};
        float weight = weight_of(problem, chosen, mine, terms);
        choice_place place = place_of_choice(args, token);
        if (lane_id() < args.topk)
            *place.weight = weight;
        if (lane_id() < args.topk && !args.ids_given)
            epf_store_id(place.id, args.ids_dtype, 0, mine.id);
    }
}

#endif
