#include "reference/gate.h"

#include "core/dtype.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#define SIGMOID .score = EPF_SCORE_SIGMOID
#define SOFTPLUS .score = EPF_SCORE_SQRT_SOFTPLUS
#define BF16 .logits_dtype = EPF_BFLOAT16
#define RENORM(added) .renormalize = true, .epsilon = (added)
#define TOP(k, count) .topk = (k), .experts = (count)
#define GROUPS(kept, count) .keep_groups = (kept), .groups = (count)
#define TOP2 .group_score = EPF_GROUP_SCORE_TOP2

const gate_model gate_models[] = {
    {"deepseek-v2", .rule = {TOP(6, 160), GROUPS(3, 8), .scale = 16}},
    {"deepseek-v2-lite", .rule = {TOP(6, 64)}},
    {"deepseek-v3", .biased = true,
     .rule = {TOP(8, 256), GROUPS(4, 8), TOP2, SIGMOID, RENORM(1e-20f), .scale = 2.5f}},
    {"deepseek-v4-flash", .biased = true,
     .rule = {TOP(6, 256), BF16, SOFTPLUS, RENORM(1e-20f), .scale = 1.5f}},
    {"deepseek-v4-pro", .biased = true,
     .rule = {TOP(6, 384), BF16, SOFTPLUS, RENORM(1e-20f), .scale = 2.5f}},
    {"deepseek-v4-hash",
     .rule = {TOP(6, 256), BF16, SOFTPLUS, RENORM(1e-20f), .scale = 1.5f, .ids_given = true}},
    {"kimi-k2", .biased = true, .rule = {TOP(8, 384), SIGMOID, RENORM(1e-20f), .scale = 2.827f}},
    {"kimi-k3", .biased = true, .rule = {TOP(16, 896), SIGMOID, RENORM(0)}},
    {"glm-4.5", .biased = true, .rule = {TOP(8, 160), SIGMOID, RENORM(1e-20f), .scale = 2.5f}},
    {"glm-5", .biased = true, .rule = {TOP(8, 256), SIGMOID, RENORM(1e-20f), .scale = 2.5f}},
    {"nemotron-3", .biased = true, .rule = {TOP(22, 512), SIGMOID, RENORM(1e-20f), .scale = 5}},
    {"minimax-m2", .biased = true, .rule = {TOP(8, 256), SIGMOID, RENORM(0)}},
    {"step-3.7", .biased = true, .rule = {TOP(8, 288), SIGMOID, RENORM(0), .scale = 3}},
    {"hunyuan", .biased = true, .rule = {TOP(8, 192), SIGMOID, RENORM(1e-20f), .scale = 2.826f}},
    {"lfm2", .biased = true, .rule = {TOP(4, 32), BF16, SIGMOID, RENORM(1e-6f)}},
    {"qwen2", .rule = {TOP(4, 60), BF16}},
    {"olmoe", .rule = {TOP(8, 64), BF16}},
    {"qwen3", .rule = {TOP(8, 128), BF16, RENORM(0)}},
    {"qwen3-coder", .rule = {TOP(8, 160), BF16, RENORM(0)}},
    {"qwen3-next", .rule = {TOP(10, 512), BF16, RENORM(0)}},
    {"qwen3.5", .rule = {TOP(8, 256), BF16, RENORM(0)}},
    {"mixtral", .rule = {TOP(2, 8), BF16, RENORM(0)}},
    {"mistral-4", .rule = {TOP(4, 128), GROUPS(1, 1), TOP2, BF16, RENORM(1e-20f)}},
    {"gemma-4", .scales_experts = true, .rule = {TOP(8, 128), BF16, RENORM(0)}},
    {"gpt-oss", .rule = {TOP(4, 128), BF16, RENORM(0)}},
    {"granite-4", .rule = {TOP(10, 72), BF16, RENORM(0)}},
    {"llama-4", .rule = {TOP(1, 128), BF16, SIGMOID}},
    {"ernie-4.5", .biased = true, .rule = {TOP(6, 64), RENORM(0), .min_sum = 1e-12f}},
    {"longcat", .biased = true, .rule = {TOP(12, 768), .scale = 6}},
    {.name = NULL},
};

epf_gate_args gate_model_args(const gate_model *model, void *const arrays[GATE_ARRAYS]) {
    epf_gate_args args = model->rule;
    args.size = sizeof args;
    args.logits = arrays[GATE_LOGITS];
    args.bias = model->biased ? arrays[GATE_BIAS] : NULL;
    args.expert_scale = model->scales_experts ? arrays[GATE_EXPERT_SCALE] : NULL;
    args.weights = arrays[GATE_WEIGHTS];
    args.ids = arrays[GATE_IDS];
    return args;
}

// An expert or a group, as it competes.
typedef struct candidate {
    double key;
    double slack;    // how far fp32 arithmetic may move the key
    float inputs[4]; // entrants with the same inputs tie exactly, in any precision
    int id;
} candidate;

typedef struct token_row {
    double scores[EPF_MAX_EXPERTS];
    candidate experts[EPF_MAX_EXPERTS];
    candidate groups[EPF_MAX_EXPERTS];
    bool in_play[EPF_MAX_EXPERTS]; // by group
    int64_t ids[EPF_MAX_TOPK];
} token_row;

static char fault[256];

#define FAULT(...) (snprintf(fault, sizeof fault, __VA_ARGS__), fault)

static float float_at(const void *data, epf_dtype dtype, int64_t index) {
    return epf_load_float(data, dtype ? dtype : EPF_FLOAT32, index);
}

static double finite_logit(double logit) {
    return logit > FLT_MAX ? FLT_MAX : logit < -FLT_MAX ? -FLT_MAX : logit;
}

static bool ranks_logits(const epf_gate_args *args) {
    return !args->bias && (args->group_score == EPF_GROUP_SCORE_MAX ||
                           args->keep_groups == args->groups || args->groups == args->experts);
}

static void score_row(const epf_gate_args *args, int64_t token, token_row *row) {
    double max = -FLT_MAX;
    double sum = 0;
    for (int id = 0; id < args->experts; id++) {
        float logit = float_at(args->logits, args->logits_dtype, token * args->logits_stride + id);
        float bias = args->bias ? float_at(args->bias, args->bias_dtype, id) : 0;
        row->experts[id] = (candidate){.inputs = {logit, bias}, .id = id};
        max = fmax(max, finite_logit(logit));
    }
    for (int id = 0; id < args->experts && args->score == EPF_SCORE_SOFTMAX; id++)
        sum += fmax(exp(finite_logit(row->experts[id].inputs[0]) - max), 0);

    for (int id = 0; id < args->experts; id++) {
        candidate *expert = &row->experts[id];
        double x = finite_logit(expert->inputs[0]) - (args->score == EPF_SCORE_SOFTMAX ? max : 0);
        double score = args->score == EPF_SCORE_SOFTMAX   ? exp(x) / sum
                       : args->score == EPF_SCORE_SIGMOID ? 1 / (1 + exp(-x))
                                                          : sqrt(fmax(x, 0) + log1p(exp(-fabs(x))));
        row->scores[id] = isnan(score) ? 0 : score;
        double bias = expert->inputs[1];
        expert->key = ranks_logits(args) ? expert->inputs[0] : score + bias;
        // Rounding an exponent moves the power by that much of its size.
        if (!ranks_logits(args) && isfinite(expert->key))
            expert->slack = FLT_EPSILON * (fabs(bias) / 2 + score * (4 + fmax(-x, 0))) + FLT_MIN;
    }
}

static bool beats(const candidate *a, const candidate *b, double slack) {
    if (isnan(a->key) || isnan(b->key))
        return isnan(b->key) && (!isnan(a->key) || a->id < b->id);
    bool same_inputs = true;
    for (size_t at = 0; at < EPF_COUNT_OF(a->inputs); at++)
        same_inputs &= a->inputs[at] == b->inputs[at];
    if (a->key == b->key && (slack == 0 || same_inputs))
        return a->id < b->id;
    return a->key > b->key + slack;
}

static bool surely_beats(const candidate *a, const candidate *b) {
    return beats(a, b, a->slack + b->slack);
}

static candidate score_group(const epf_gate_args *args, const candidate *members, int size,
                             int id) {
    const candidate *best = members;
    const candidate *second = NULL;
    for (const candidate *member = members + 1; member < members + size; member++) {
        if (beats(member, best, 0)) {
            second = best;
            best = member;
        } else if (!second || beats(member, second, 0)) {
            second = member;
        }
    }
    candidate group = *best;
    group.id = id;
    if (args->group_score == EPF_GROUP_SCORE_TOP2 && second) {
        group.key += second->key;
        group.slack += second->slack + FLT_EPSILON / 2 * fabs(group.key);
        group.slack = isfinite(group.key) ? group.slack : 0;
        memcpy(group.inputs + 2, second->inputs, 2 * sizeof(float));
    }
    return group;
}

// In play are the groups that the ids use, and those that rounding cannot have dropped.
static const char *groups_fault(const epf_gate_args *args, token_row *row) {
    int size = args->experts / args->groups;
    for (int id = 0, first = 0; id < args->groups; id++, first += size) {
        row->groups[id] = score_group(args, &row->experts[first], size, id);
        row->in_play[id] = false;
    }
    for (int k = 0; k < args->topk; k++)
        row->in_play[row->ids[k] / size] = true;

    int in_play = 0;
    for (int id = 0; id < args->groups; id++) {
        int surely_better = 0;
        int maybe_better = 0;
        for (int other = 0; other < args->groups; other++) {
            surely_better += surely_beats(&row->groups[other], &row->groups[id]);
            maybe_better += other != id && !surely_beats(&row->groups[id], &row->groups[other]);
        }
        if (row->in_play[id] && surely_better >= args->keep_groups)
            return FAULT("group %d is used, but %d groups beat it", id, surely_better);
        row->in_play[id] |= maybe_better < args->keep_groups;
        in_play += row->in_play[id];
    }
    return in_play > args->keep_groups ? FAULT("%d groups were kept", in_play) : NULL;
}

static const char *ids_fault(const epf_gate_args *args, token_row *row) {
    for (int k = 0; k < args->topk; k++)
        if (row->ids[k] < 0 || row->ids[k] >= args->experts)
            return FAULT("choice %d is %" PRId64 ", out of range", k, row->ids[k]);
    if (groups_fault(args, row))
        return fault;

    bool taken[EPF_MAX_EXPERTS] = {false};
    int size = args->experts / args->groups;
    for (int k = 0; k < args->topk; k++) {
        const candidate *chosen = &row->experts[row->ids[k]];
        if (taken[chosen->id])
            return FAULT("choice %d repeats expert %d", k, chosen->id);
        taken[chosen->id] = true;
        for (int id = 0; id < args->experts; id++)
            if (!taken[id] && !(row->experts[id].key < chosen->key) && row->in_play[id / size] &&
                surely_beats(&row->experts[id], chosen))
                return FAULT("choice %d is expert %d with key %.9g, but expert %d has %.9g", k,
                             chosen->id, chosen->key, id, row->experts[id].key);
    }
    return NULL;
}

static const char *weights_fault(const epf_gate_args *args, const token_row *row,
                                 const float *weights) {
    double scores[EPF_MAX_TOPK];
    double scales[EPF_MAX_TOPK];
    double sum = 0;
    for (int k = 0; k < args->topk; k++) {
        int64_t id = row->ids[k];
        bool real = id >= 0 && id < args->experts;
        sum += scores[k] = real ? row->scores[id] : 0;
        scales[k] = args->scale;
        if (real && args->expert_scale)
            scales[k] *= float_at(args->expert_scale, args->expert_scale_dtype, id);
    }
    double divisor = args->renormalize ? fmax(fmax(sum + args->epsilon, args->min_sum), 1e-30) : 1;
    for (int k = 0; k < args->topk; k++) {
        double wanted = scores[k] / divisor * scales[k];
        double slack = wanted == 0 ? 0 : fmax(1e-5 * fabs(wanted), 1e-7 * fabs(scales[k]));
        if (!(fabs(weights[k] - wanted) <= slack))
            return FAULT("choice %d weighs %.9g, not %.9g", k, weights[k], wanted);
    }
    return NULL;
}

static epf_gate_args with_defaults(epf_gate_args args) {
    args.logits_stride = args.logits_stride ? args.logits_stride : args.experts;
    args.weights_stride = args.weights_stride ? args.weights_stride : args.topk;
    args.ids_stride = args.ids_stride ? args.ids_stride : args.topk;
    args.groups = args.groups ? args.groups : 1;
    args.keep_groups = args.keep_groups ? args.keep_groups : args.groups;
    args.scale = args.scale != 0 ? args.scale : 1;
    return args;
}

const char *reference_gate_fault(const epf_gate_args *call) {
    static token_row row;
    static char located[sizeof fault + 32];
    epf_gate_args args = with_defaults(*call);
    for (int64_t token = 0; token < args.tokens; token++) {
        score_row(&args, token, &row);
        for (int k = 0; k < args.topk; k++)
            row.ids[k] = epf_load_id(args.ids, args.ids_dtype, token * args.ids_stride + k);
        if ((!args.ids_given && ids_fault(&args, &row)) ||
            weights_fault(&args, &row, args.weights + token * args.weights_stride)) {
            snprintf(located, sizeof located, "token %" PRId64 ": %s", token, fault);
            return located;
        }
    }
    return NULL;
}
