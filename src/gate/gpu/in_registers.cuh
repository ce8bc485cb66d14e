// The usual kernel: a warp holds a token's row in registers. It serves up to WARP groups and up to
// 1,024 experts. Large batches are bound by instructions issued, so a warp stays for many
// tokens, keeping the bias and loading the next row while it works on this one.
#ifndef EPF_GATE_GPU_IN_REGISTERS_CUH
#define EPF_GATE_GPU_IN_REGISTERS_CUH

#include "gate/gpu/epilogue.cuh"
#include "gate/gpu/select.cuh"

constexpr int WARPS_PER_BLOCK = 4;
constexpr int MOST_REGISTER_EXPERTS = TAG_MASK + 1;

// Bounds the registers, and sizes the grid.
EPF_INLINE constexpr int blocks_per_sm(int per_lane) {
    return per_lane <= 8 ? 8 : per_lane <= 16 ? 4 : 3;
}

// A group takes 2^group_shift neighbouring lanes, and fills them from the first.
struct lane_share {
    int group;
    int first;
    int count; // may be negative, or above N
};

template <int N>
EPF_DEVICE lane_share share_of_lane(const epf_gate_problem &problem, int group_shift) {
    int group = lane_id() >> group_shift;
    int within = (lane_id() - (group << group_shift)) * N;
    int count = group < problem.args.groups ? problem.group_size - within : 0;
    return {group, group * problem.group_size + within, count};
}

template <int N, row_format FORMAT>
EPF_DEVICE void load_bias(const epf_gate_args &args, lane_share share, float (&bias)[N]) {
    if (!args.bias) {
#pragma unroll
        for (float &value : bias)
            value = 0;
    } else if (FORMAT == SINGLES) {
        load_floats<N, SINGLES>(bias, args.bias, args.bias_dtype, share.first, share.count);
    } else if (args.bias_dtype == EPF_FLOAT32) {
        load_floats<N, QUADS_32>(bias, args.bias, args.bias_dtype, share.first, share.count);
    } else {
        load_floats<N, QUADS_16>(bias, args.bias, args.bias_dtype, share.first, share.count);
    }
}

template <int N>
EPF_DEVICE softmax_terms softmax_of_row(const float (&logits)[N], float (&numerators)[N]) {
    float lane_max = -FLT_MAX;
#pragma unroll
    for (float logit : logits)
        lane_max = fmaxf(lane_max, logit);
    float row_max = softmax_row_max(lane_max);
    float lane_sum = 0;
#pragma unroll
    for (int place = 0; place < N; place++) {
        numerators[place] = softmax_numerator(logits[place], row_max);
        lane_sum += fmaxf(numerators[place], 0);
    }
    return {row_max, softmax_inverse_sum(lane_sum)};
}

// Turns logits into what is ranked before the bias.
template <int N>
EPF_DEVICE softmax_terms score_values(const epf_gate_problem &problem, float (&values)[N]) {
    bool ranks_logits = problem.ranks_logits;
    softmax_terms terms = {};
    if (problem.needs_row_sum) {
        float numerators[N];
        terms = softmax_of_row(values, numerators);
#pragma unroll
        for (int place = 0; place < N; place++)
            values[place] = ranks_logits ? values[place] : numerators[place] * terms.inverse_sum;
    } else if (!ranks_logits && problem.args.score == EPF_SCORE_SIGMOID) {
#pragma unroll
        for (float &value : values)
            value = sigmoid(value);
    } else if (!ranks_logits) {
#pragma unroll
        for (float &value : values)
            value = sqrt_softplus(value);
    }
    return terms;
}

// `best` and `second` are this lane's.
EPF_DEVICE bool group_is_kept(const epf_gate_args &args, int group_shift, int group, unsigned best,
                              unsigned second) {
    int lanes = 1 << group_shift;
#pragma unroll
    for (int mask = 1; mask < WARP / 2; mask *= 2) {
        if (mask >= lanes)
            break;
        unsigned their_best = warp_shuffle_xor(best, mask);
        second = max(max(second, warp_shuffle_xor(second, mask)), min(best, their_best));
        best = max(best, their_best);
    }
    unsigned rank = rank_of_group(args.group_score, best, second);

    // A group's lanes share the work of counting the groups that beat it.
    lane_mask own_lanes = lanes_below(lanes) << (group << group_shift);
    int better = 0;
    int start = 0;
#pragma unroll 1
    do {
#pragma unroll
        for (int round = 0; round < 2; round++, start += lanes) {
            int other = start + (lane_id() & (lanes - 1));
            unsigned theirs = warp_shuffle(rank, other << group_shift);
            bool beats = other < args.groups && theirs + (other < group) > rank;
            better += count_lanes(warp_ballot(beats) & own_lanes);
        }
    } while (start < args.groups);
    return better < args.keep_groups;
}

template <int N, row_format FORMAT>
EPF_DEVICE int select_sorted(const epf_gate_args &args, int group_shift, lane_share share,
                             const float (&scores)[N], const float (&bias)[N],
                             merge_memory<N> &memory) {
    unsigned ranks[N];
#pragma unroll
    for (int place = 0; place < N; place++) // Padding is NaN, one step above RANK_OUT.
        ranks[place] =
            rank_of(scores[place] + bias[place]) - is_padding<FORMAT>(place, share.count);
    fill_list(memory, ranks);
    if (args.groups > 1 && !group_is_kept(args, group_shift, share.group, ranks[0], ranks[1]))
        ranks[0] = RANK_OUT;
    merge_lists(memory, ranks[0], ranks[1], args.topk);
    return find_winner(memory, args.topk);
}

// How many tokens a warp takes, and how far it moves from one to the next.
struct warp_step {
    int tokens;       // of every warp
    int longer_warps; // the first so many take one more
    int64_t logits_bytes;
    int64_t weights;
    int64_t ids_bytes;
};

// What a kernel may assume of the rule.
enum rule_kind {
    ANY_RULE,
    TAGGED_RULE,   // 16-bit logits that are ranked themselves, in one group
    BIASED_SIGMOID // renormalised, with no scales for experts: the rule of most recent models
};

static bool is_biased_sigmoid(const epf_gate_args &args) {
    return args.score == EPF_SCORE_SIGMOID && args.bias && args.renormalize && !args.expert_scale;
}

// Tells the compiler, which then drops the other rules' code from the token's path.
template <rule_kind RULE>
EPF_DEVICE epf_gate_problem known_rule(epf_gate_problem problem) {
    if (RULE == TAGGED_RULE)
        problem.ranks_logits = true;
    if (RULE == BIASED_SIGMOID) {
        problem.ranks_logits = problem.needs_row_sum = problem.row_sum_cancels = false;
        problem.args.score = EPF_SCORE_SIGMOID;
        problem.args.renormalize = true;
        problem.args.expert_scale = NULL;
    }
    return problem;
}

// The work of a block's first WARPS_PER_BLOCK warps. With POSTS, each takes one token, and posts
// its ids to `posted_ids`, [T, K], for another block in place of storing them.
template <int N, row_format FORMAT, rule_kind RULE, bool POSTS = false>
EPF_DEVICE void gate_rows(const epf_gate_problem &given, int group_shift, warp_step step,
                          int32_t *posted_ids = NULL) {
    static_assert(N * WARP <= MOST_REGISTER_EXPERTS);
    constexpr bool TAGGED = RULE == TAGGED_RULE;
    __shared__ merge_memory<N> memories[WARPS_PER_BLOCK];
    const epf_gate_problem problem = known_rule<RULE>(given);
    const epf_gate_args &args = problem.args;
    int warp = uniform_warp_id();
    int token = blockIdx.x * WARPS_PER_BLOCK + warp;
    int left = step.tokens + (token < step.longer_warps);
    if (left == 0)
        return;

    epf_dtype dtype = known_dtype<FORMAT>(args.logits_dtype);
    lane_share share = {0, lane_id() * N, args.experts - lane_id() * N};
    if (!TAGGED)
        share = share_of_lane<N>(problem, group_shift);
    const char *logits = element_at(args.logits, dtype, token * args.logits_stride + share.first);
    lane_values<N, FORMAT> ahead;
    clear_values(ahead);
    load_values(ahead, logits, dtype, share.count);
    choice_place place = place_of_choice(args, token);
    posted_ids += POSTS ? token * args.topk + lane_id() : 0;
    float bias[N];
    if constexpr (!TAGGED) {
        load_bias<N, FORMAT>(args, share, bias);
        open_list(memories[warp], share.first);
    }

    do {
        float values[N];
        widen_values(ahead, dtype, values);
        softmax_terms terms = score_values(problem, values);
        left = POSTS ? 0 : left - 1;
        if (left > 0)
            load_values(ahead, logits + step.logits_bytes, dtype, share.count);

        choice mine;
        if constexpr (TAGGED) {
            mine = select_tagged(values, share.first, args.topk);
        } else {
            mine.id =
                select_sorted<N, FORMAT>(args, group_shift, share, values, bias, memories[warp]);
            mine.logit = load_float(logits, dtype, mine.id - share.first);
        }
        bool chosen = lane_id() < args.topk;
        if (POSTS && chosen)
            post_word(posted_ids, mine.id);
        float weight = weight_of(problem, chosen, mine, terms);
        if (chosen)
            *place.weight = weight;
        if (chosen && !POSTS)
            epf_store_id(place.id, args.ids_dtype, 0, mine.id);
        logits += step.logits_bytes;
        place = {place.weight + step.weights, place.id + step.ids_bytes};
    } while (left > 0);
}

#endif
