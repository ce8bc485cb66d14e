#include "balancer/rule_trial.h"

#include "balance/solve/solve.h"
#include "core/dtype.h"
#include "reference/exchange.h"
#include "reference/step_balance.h"
#include "support/device.h"
#include "support/random.h"

#include <inttypes.h>
#include <stdlib.h>

#define GUARD_IDS 64

epf_balancer_config rule_config(int experts, int slots, int ranks, uint64_t *seed) {
    static const int weight_rows[] = {1, 4, 144, 144};
    epf_balancer_config config = {.size = sizeof config,
                                  .backend = test_backend,
                                  .layers = 1,
                                  .experts = experts,
                                  .identity_experts = 2,
                                  .slots = slots,
                                  .ranks = ranks,
                                  .ranks_alike = 1,
                                  .weight_rows = weight_rows[random_between(seed, 0, 3)]};
    config.slot_to_expert = random_plans(&config, 1, seed);
    return config;
}

static int64_t draw_id(int experts, uint64_t *seed) {
    if (random_between(seed, 0, 15) > 0)
        return random_between(seed, 0, random_between(seed, 0, experts - 1));
    const int64_t others[] = {-1, -2, experts, experts + 1, experts + 2};
    return others[random_between(seed, 0, EPF_COUNT_OF(others) - 1)];
}

static bool is_expert(const rule_step *step, int64_t id) {
    return id >= 0 && id < step->config.experts;
}

// The first column of the token that has the id at `at`.
static int64_t first_with_id(const rule_step *step, const int64_t *ids, int64_t at) {
    int64_t first = at - at % step->topk;
    while (ids[first] != ids[at])
        first++;
    return first;
}

rule_step rule_step_draw(const epf_balancer_config *config, const bool *masked, int most_tokens,
                         uint64_t *seed) {
    int64_t most_topk = random_between(seed, 0, 7) ? 8 : EPF_MAX_TOPK, experts = config->experts;
    rule_step step = {*config, masked, (int)random_between(seed, 1, most_topk),
                      .counts = reference_alloc(config->ranks * experts, sizeof(int32_t))};
    uint64_t first_seed = random_bits(seed);
    for (int rank = 0; rank < config->ranks; rank++) {
        uint64_t own = first_seed + 977 * (uint64_t)(rank / config->ranks_alike);
        bool idle = random_between(&own, 0, 5) == 0 || (masked && masked[rank]);
        int32_t tokens = idle ? 0 : (int32_t)random_between(&own, most_tokens / 2, most_tokens);
        step.tokens[rank] = tokens;
        step.real_tokens[rank] =
            random_between(&own, 0, 3) ? tokens : (int32_t)random_between(&own, 0, tokens);
        int64_t choices = (int64_t)tokens * step.topk;
        int64_t *ids = step.ids[rank] = reference_alloc(choices, sizeof *ids);
        step.slots[rank] = reference_alloc(choices, sizeof *ids);
        for (int64_t at = 0; at < choices; at++) {
            ids[at] = draw_id(config->experts, &own);
            if (is_expert(&step, ids[at]) && at / step.topk < step.real_tokens[rank])
                step.counts[rank * experts + ids[at]] += first_with_id(&step, ids, at) == at;
        }
    }
    return step;
}

void rule_step_free(const rule_step *step) {
    for (int rank = 0; rank < step->config.ranks; rank++) {
        free(step->ids[rank]);
        free(step->slots[rank]);
    }
    free(step->counts);
}

// Gives each slot's rows, to be freed. Without `rows` they are the fixed choice.
static int32_t *solve(const rule_step *step, epf_replica_rule rule, const int32_t *rows,
                      const int32_t *fixed) {
    static const int32_t no_loads[EPF_MAX_EXPERTS];
    const epf_balancer_config *config = &step->config;
    int32_t *memory = reference_alloc(
        (int64_t)epf_replica_table_words(config->experts, config->slots, config->ranks), 4);
    epf_replica_table table;
    CHECK_OK(epf_replica_table_build(config->experts, config->slots, config->ranks,
                                     config->slot_to_expert, rows ? step->masked : NULL, memory,
                                     &table));
    epf_solve_args args = {&table, rows ? rows : no_loads,
                           !rows                    ? EPF_FIXED_ROUNDS
                           : rule == EPF_RULE_SPLIT ? EPF_SPLIT_ROUNDS
                                                    : EPF_DECODE_ROUNDS,
                           reference_alloc((int64_t)epf_solve_workspace_words(&table), 4),
                           .slot_rows = reference_alloc(config->slots, 4)};
    CHECK_OK(!rows ? epf_solve_fixed(&args, (int32_t)config->weight_rows, 0)
             : rule == EPF_RULE_SPLIT
                 ? epf_solve_split(&args)
                 : epf_solve_shared(&args, (int32_t)config->weight_rows, fixed));
    const reference_step judged = {config->experts,        config->slots, config->ranks,
                                   config->slot_to_expert, step->masked,  rows};
    const char *fault =
        rows ? reference_answer_fault(&judged, &(reference_answer){.slot_rows = args.slot_rows})
             : NULL;
    CHECK_THAT(!fault, "%s", fault);
    free(args.workspace);
    free(memory);
    return args.slot_rows;
}

// The slot of the expert's row at `position`, or -1.
static int slot_at(const rule_step *step, const int32_t *slot_rows, int64_t expert,
                   int32_t position) {
    for (int slot = 0; slot < step->config.slots; slot++)
        if (step->config.slot_to_expert[slot] == expert && (position -= slot_rows[slot]) < 0)
            return slot;
    return -1;
}

static int64_t slot_of_other_id(const epf_balancer_config *config, int64_t id) {
    if (id >= config->experts && id < config->experts + config->identity_experts)
        return id - config->experts + config->slots;
    return id == EPF_NO_EXPERT ? id : INT32_MAX;
}

void rule_step_solve(const rule_step *step, epf_replica_rule rule) {
    const epf_balancer_config *config = &step->config;
    int64_t experts = config->experts;
    int32_t *rows = reference_alloc(experts, sizeof *rows);
    for (int rank = 0; rank < config->ranks; rank += config->ranks_alike)
        for (int expert = 0; expert < experts; expert++)
            rows[expert] += step->counts[rank * experts + expert];
    int32_t *fixed = solve(step, rule, NULL, NULL);
    int32_t *slot_rows = rule == EPF_RULE_FIXED ? NULL : solve(step, rule, rows, fixed);
    memset(rows, 0, (size_t)experts * sizeof *rows);
    for (int rank = 0; rank < config->ranks; rank++) {
        const int64_t *ids = step->ids[rank];
        int64_t *slots = step->slots[rank];
        for (int64_t at = 0; at < (int64_t)step->tokens[rank] * step->topk; at++) {
            if (rank % config->ranks_alike)
                slots[at] = step->slots[rank - 1][at];
            else if (at / step->topk >= step->real_tokens[rank])
                slots[at] = EPF_NO_EXPERT;
            else if (!is_expert(step, ids[at]))
                slots[at] = slot_of_other_id(config, ids[at]);
            else if (first_with_id(step, ids, at) < at)
                slots[at] = slots[first_with_id(step, ids, at)];
            else if (!slot_rows ||
                     (slots[at] = slot_at(step, slot_rows, ids[at], rows[ids[at]]++)) < 0)
                slots[at] = slot_at(step, fixed, ids[at], 0);
        }
    }
    free(slot_rows);
    free(fixed);
    free(rows);
}

// ---- On the back end ----

static size_t bytes_of(const rule_arrays *arrays, size_t elements) {
    return elements * (size_t)epf_dtype_bytes(arrays->args.ids_dtype);
}

static char *start_of(const rule_arrays *arrays, const void *array) {
    return (char *)array - bytes_of(arrays, GUARD_IDS);
}

rule_arrays rule_arrays_create(const rule_step *step, int rank, epf_stream stream, uint64_t seed) {
    int64_t stride = step->topk + random_between(&seed, 0, 2);
    rule_arrays arrays = {{.size = sizeof arrays.args,
                           .topk = step->topk,
                           .tokens = step->tokens[rank],
                           .ids_stride = stride,
                           .ids_dtype = random_between(&seed, 0, 1) ? EPF_INT32 : EPF_INT64,
                           .slots_stride = stride},
                          (size_t)(step->tokens[rank] * stride + (int64_t)2 * GUARD_IDS),
                          stream};
    size_t bytes = bytes_of(&arrays, arrays.elements), guard = bytes_of(&arrays, GUARD_IDS);
    arrays.args.ids = arrays.args.slots = (char *)device_alloc(test_backend, bytes) + guard;
    if (random_between(&seed, 0, 1))
        arrays.args.slots = (char *)device_alloc(test_backend, bytes) + guard;
    if (step->real_tokens[rank] < step->tokens[rank]) {
        int32_t *real = device_alloc(test_backend, sizeof *real);
        device_copy(test_backend, real, &step->real_tokens[rank], sizeof *real, stream);
        arrays.args.real_tokens = real;
    }
    rule_arrays_load(&arrays, step, rank);
    return arrays;
}

// Around the ids are zeros, which would show in the counts.
void rule_arrays_load(const rule_arrays *arrays, const rule_step *step, int rank) {
    const epf_balancer_route_args *args = &arrays->args;
    size_t bytes = bytes_of(arrays, arrays->elements);
    void *host = reference_alloc((int64_t)bytes, 1);
    device_copy(test_backend, start_of(arrays, args->slots), host, bytes, arrays->stream);
    for (int64_t at = 0; at < args->tokens * args->topk; at++)
        epf_store_id(host, args->ids_dtype,
                     GUARD_IDS + at / args->topk * args->ids_stride + at % args->topk,
                     (int32_t)step->ids[rank][at]);
    device_copy(test_backend, start_of(arrays, args->ids), host, bytes, arrays->stream);
    free(host);
}

static bool holds_same_expert(const epf_balancer_config *config, int64_t slot, int64_t other) {
    return slot >= 0 && slot < config->slots && other >= 0 && other < config->slots &&
           config->slot_to_expert[slot] == config->slot_to_expert[other];
}

void rule_arrays_check(const rule_arrays *arrays, const rule_step *step, int rank, bool exact) {
    const epf_balancer_route_args *args = &arrays->args;
    const epf_balancer_config *config = &step->config;
    size_t bytes = bytes_of(arrays, arrays->elements);
    void *host = reference_alloc((int64_t)bytes, 1);
    device_copy(test_backend, host, start_of(arrays, args->slots), bytes, arrays->stream);
    for (int64_t at = -GUARD_IDS; at < (int64_t)arrays->elements - GUARD_IDS; at++) {
        int64_t token = at / args->slots_stride, k = at % args->slots_stride;
        bool inside = at >= 0 && token < args->tokens && k < args->topk;
        int64_t wanted = inside ? step->slots[rank][token * args->topk + k] : 0;
        int64_t got = epf_load_id(host, args->ids_dtype, at + GUARD_IDS);
        CHECK_THAT(got == wanted || (!exact && inside && holds_same_expert(config, got, wanted)),
                   "rule %d, rank %d of %d, T %" PRId64 ", K %d, E %d, P %d, weight_rows %" PRId64
                   ": token %" PRId64 ", column %" PRId64 " has slot %" PRId64 ", not %" PRId64,
                   args->rule, rank, config->ranks, args->tokens, args->topk, config->experts,
                   config->slots, config->weight_rows, token, k, got, wanted);
    }
    free(host);
}

void rule_arrays_free(const rule_arrays *arrays) {
    if (arrays->args.slots != arrays->args.ids)
        device_free(test_backend, start_of(arrays, arrays->args.slots));
    device_free(test_backend, start_of(arrays, arrays->args.ids));
    device_free(test_backend, (void *)arrays->args.real_tokens);
}

void check_load(epf_balancer *balancer, const rule_step *step, int rank, int times,
                epf_stream stream) {
    int32_t counts[EPF_MAX_EXPERTS];
    const int32_t *device = NULL;
    CHECK_OK(epf_balancer_get_counts(balancer, &device));
    device_copy(test_backend, counts, device, (size_t)step->config.experts * sizeof *counts,
                stream);
    for (int64_t at = 0; at < (int64_t)step->real_tokens[rank] * step->topk; at++)
        if (is_expert(step, step->ids[rank][at]))
            counts[step->ids[rank][at]] -= times;
    for (int expert = 0; expert < step->config.experts; expert++)
        CHECK_THAT(counts[expert] == 0, "expert %d's load is off by %d", expert, counts[expert]);
}
