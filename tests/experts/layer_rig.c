#include "layer_rig.h"

#include "core/dtype.h"
#include "reference/exchange.h"
#include "reference/layer.h"
#include "support/device.h"
#include "support/experts.h"

#include <stdio.h>
#include <stdlib.h>

#define GUARD_BYTES 256
#define JUNK 0xff
#define STRIDE_EXTRA 8
#define TIMEOUT_SECONDS 10

struct layer_rig rig;
epf_transport rig_transport;

static const int32_t plans[2][SLOTS] = {{0, 1, 2, 3, 4, 5, 6, 0, 1, 2},
                                        {5, 2, 6, 2, 0, 3, 1, 2, 4, 5}};
// Made in a row, so that no two share a hardware queue.
static epf_stream streams[MOST_RANKS];
static char running[256];

static int64_t row_bytes(void) {
    return (int64_t)HIDDEN * epf_dtype_bytes(rig.shape.dtype);
}

static int choices(void) {
    return EXPERTS + rig.shape.identity_experts;
}

static epf_gate_args gate_rule(void) {
    return (epf_gate_args){.size = sizeof(epf_gate_args),
                           .score = EPF_SCORE_SIGMOID,
                           .renormalize = true,
                           .scale = 2.5f};
}

// On the back end under test, whose weights the layer must use bit for bit.
static void gate_the_pool(void) {
    size_t logit_bytes = sizeof(float) * TOKENS * choices();
    char *memory = device_alloc(test_backend, logit_bytes + sizeof rig.ids + sizeof rig.weights);
    epf_gate_args gate = gate_rule();
    gate.backend = test_backend;
    gate.experts = choices();
    gate.tokens = TOKENS;
    gate.topk = TOPK;
    gate.logits = memory;
    gate.ids = memory + logit_bytes;
    gate.weights = (float *)(memory + logit_bytes + sizeof rig.ids);
    device_copy(test_backend, memory, rig.logits, logit_bytes, streams[0]);
    CHECK_OK(epf_gate(&gate, streams[0]));
    device_copy(test_backend, rig.ids, gate.ids, sizeof rig.ids, streams[0]);
    device_copy(test_backend, rig.weights, gate.weights, sizeof rig.weights, streams[0]);
    device_free(test_backend, memory);
}

void rig_expect_without(int first_lost) {
    int32_t ids[TOKENS][TOPK];
    for (int token = 0; token < TOKENS; token++)
        for (int k = 0; k < TOPK; k++) {
            int32_t id = rig.ids[token][k];
            ids[token][k] = id >= first_lost && id < EXPERTS ? EPF_NO_EXPERT : id;
        }
    reference_run_layer(&(reference_layer){&rig.experts, rig.shape.shared ? &rig.shared : NULL,
                                           TOKENS, TOPK, rig.input,
                                           rig.shape.addend ? rig.addend : NULL, (int32_t *)ids,
                                           (float *)rig.weights},
                        (double *)rig.wanted);
}

void rig_create(model_shape shape) {
    for (int rank = 0; rank < MOST_RANKS && !streams[rank]; rank++)
        streams[rank] = device_stream_create(test_backend);
    memset(&rig, 0, sizeof rig);
    shape.dtype = shape.dtype ? shape.dtype : EPF_BFLOAT16;
    rig.shape = shape;
    epf_experts experts = {.count = EXPERTS,
                           .hidden = HIDDEN,
                           .intermediate = 128,
                           .dtype = shape.dtype,
                           .format = shape.format};
    rig.experts = random_experts(experts, shape.format == EPF_WEIGHTS_MXFP4, 1);
    experts.count = 1;
    experts.intermediate = 256;
    experts.format = shape.shared_format;
    experts.activation = EPF_ACTIVATION_GEGLU;
    rig.shared = random_experts(experts, false, 2);
    rig.input = reference_alloc(TOKENS, row_bytes());
    rig.addend = reference_alloc(TOKENS, row_bytes());
    rig.invariant = reference_alloc(TOKENS, row_bytes());
    rig.logits = reference_alloc((int64_t)TOKENS * choices(), sizeof(float));
    random_rows(rig.input, shape.dtype, TOKENS, HIDDEN, 3);
    random_rows(rig.addend, shape.dtype, TOKENS, HIDDEN, 4);
    random_rows(rig.logits, EPF_FLOAT32, TOKENS, choices(), 5);
    gate_the_pool();
    rig_expect_without(EXPERTS);
}

void rig_destroy(void) {
    free_experts(&rig.experts);
    free_experts(&rig.shared);
    free(rig.input);
    free(rig.addend);
    free(rig.invariant);
    free(rig.logits);
}

void rig_run(scenario what, rank_function *function) {
    static const char *const sources[] = {"logits", "ids", "map"};
    rig.scenario = what;
    snprintf(running, sizeof running,
             "format %d %s, shared %d of format %d, %d identity; %d ranks with %d, %d, %d tokens, "
             "%s, reduction %d, from %s%s%s%s%s%s",
             (int)rig.shape.format, epf_dtype_name(rig.shape.dtype), rig.shape.shared,
             (int)rig.shape.shared_format, rig.shape.identity_experts, what.ranks, what.tokens[0],
             what.tokens[1], what.tokens[2], what.regime ? "ht" : "ll", (int)what.reduction,
             sources[what.source], what.balanced ? ", balanced" : "",
             what.in_place ? ", in place" : "", what.strided ? ", strided" : "",
             what.in_arena ? ", arena" : "", what.all_sms ? ", all SMs" : "");
    // A CUDA error ends the program without naming the scenario.
    if (test_backend == EPF_BACKEND_CUDA) {
        printf("  %s\n", running);
        fflush(stdout);
    }
    run_ranks((rank_run){.function = function, .ranks = what.ranks});
}

// ---- A rank ----

static void *take(member *m, size_t bytes) {
    CHECK(m->array_count < (int)EPF_COUNT_OF(m->arrays));
    void *array = m->arrays[m->array_count++] = device_alloc(test_backend, bytes);
    device_fill(test_backend, array, 0, bytes, m->stream);
    return array;
}

static int64_t pitch(void) {
    return row_bytes() + (rig.scenario.strided ? STRIDE_EXTRA * row_bytes() / HIDDEN : 0);
}

static void create_objects(member *m) {
    const scenario *what = &rig.scenario;
    epf_group_config config = {.size = sizeof config,
                               .backend = test_backend,
                               .experts = what->balanced ? SLOTS : EXPERTS,
                               .identity_experts = rig.shape.identity_experts,
                               .max_topk = TOPK,
                               .dtype = rig.shape.dtype,
                               .hidden = HIDDEN,
                               .max_tokens = TOKENS,
                               .window_bytes = 1 << 20,
                               .arena_bytes = what->in_arena ? 8 << 20 : 0,
                               .sms = what->all_sms ? 0 : RANK_SMS,
                               .max_statistics = EXPERTS,
                               .invariant = true,
                               .timeout_seconds = TIMEOUT_SECONDS,
                               .transport = rig_transport,
                               .node = rig_transport ? 1 + (m->self->rank > 0) : 0};
    m->group = create_group(m->self, config);
    CHECK_OK(epf_group_get_info(m->group, &m->info));
    const int32_t *held = plans[what->balanced ? LAYER : 0] + m->info.first_expert;
    m->experts = copy_experts(&rig.experts, held, m->info.local_experts, test_backend, m->stream);
    m->shared = copy_experts(&rig.shared, NULL, 1, test_backend, m->stream);
    epf_balancer_config balancing = {.size = sizeof balancing,
                                     .backend = test_backend,
                                     .layers = 2,
                                     .experts = EXPERTS,
                                     .identity_experts = rig.shape.identity_experts,
                                     .slots = SLOTS,
                                     .rank = m->self->rank,
                                     .ranks = what->ranks,
                                     .slot_to_expert = (const int32_t *)plans};
    if (what->balanced)
        CHECK_OK(epf_balancer_create(&balancing, &m->args.balancer));
}

static void create_choices(member *m) {
    size_t tokens = (size_t)m->args.tokens;
    m->gate = gate_rule();
    m->routing = (epf_routing){.size = sizeof m->routing};
    if (rig.scenario.source == FROM_LOGITS) {
        m->gate.logits = take(m, tokens * choices() * sizeof(float));
        m->args.gate = &m->gate;
        return;
    }
    m->args.routing = &m->routing;
    if (rig.scenario.source == FROM_IDS) {
        m->routing.ids = take(m, tokens * sizeof(int64_t[TOPK]));
        m->routing.ids_dtype = EPF_INT64;
        m->routing.weights = take(m, tokens * sizeof(float[TOPK]));
    } else {
        m->routing.map = take(m, tokens * choices());
        m->routing.probabilities = take(m, tokens * choices() * sizeof(float));
    }
}

void member_create(rank_context *self, member *m, void **spare) {
    const scenario *what = &rig.scenario;
    epf_layer_args *args = &m->args;
    *m = (member){.self = self, .stream = streams[self->rank], .info = {.size = sizeof m->info}};
    for (int rank = 0; rank < self->rank; rank++)
        m->first_token += what->tokens[rank];
    *args = (epf_layer_args){.size = sizeof *args,
                             .experts = &m->experts,
                             .shared_expert = rig.shape.shared ? &m->shared : NULL,
                             .tokens = what->tokens[self->rank],
                             .layer = LAYER,
                             .regime = what->regime,
                             .reduction = what->reduction,
                             .combine_flags = what->fp8_combine ? EPF_COMBINE_FP8 : 0};
    create_objects(m);
    create_choices(m);
    size_t bytes = (size_t)(args->tokens * pitch()) + GUARD_BYTES;
    args->output = take(m, bytes);
    args->input = what->in_place ? args->output : take(m, bytes);
    args->addend = rig.shape.addend ? take(m, bytes) : NULL;
    if (what->strided)
        args->input_stride = args->output_stride = args->addend_stride = HIDDEN + STRIDE_EXTRA;

    CHECK_OK(epf_layer_bytes(m->group, args, &args->workspace_bytes));
    bytes = args->workspace_bytes + GUARD_BYTES;
    if (what->in_arena)
        CHECK_OK(epf_group_alloc(m->group, bytes, &args->workspace));
    else
        args->workspace = take(m, bytes);
    device_fill(test_backend, args->workspace, JUNK, bytes, m->stream);
    if (spare)
        *spare = take(m, 4096);
    barrier(self);
}

void member_destroy(member *m) {
    device_sync(test_backend, m->stream);
    barrier(m->self);
    epf_group_destroy(m->group);
    epf_balancer_destroy(m->args.balancer);
    free_experts(&m->experts);
    free_experts(&m->shared);
    for (int at = 0; at < m->array_count; at++)
        device_free(test_backend, m->arrays[at]);
}

static void upload(const member *m, const void *to, const void *from, int64_t bytes_each) {
    if (to)
        device_copy(test_backend, (void *)to, from, m->args.tokens * bytes_each, m->stream);
}

static void upload_rows(const member *m, const void *to, const char *pool) {
    char *rows = reference_alloc(m->args.tokens, pitch());
    memset(rows, JUNK, m->args.tokens * pitch());
    for (int64_t token = 0; token < m->args.tokens; token++)
        memcpy(rows + token * pitch(), pool + (m->first_token + token) * row_bytes(), row_bytes());
    upload(m, to, rows, pitch());
    free(rows);
}

void member_load(member *m, int first_token) {
    int64_t tokens = m->args.tokens, width = choices();
    int64_t *ids = reference_alloc(tokens * TOPK, sizeof *ids);
    uint8_t *map = reference_alloc(tokens, width);
    float *probabilities = reference_alloc(tokens * width, sizeof(float));
    for (int64_t token = 0; token < tokens; token++)
        for (int k = 0; k < TOPK; k++) {
            int64_t id = ids[token * TOPK + k] = rig.ids[first_token + token][k];
            map[token * width + id] = 1;
            probabilities[token * width + id] = rig.weights[first_token + token][k];
        }
    m->first_token = first_token;
    device_fill(test_backend, m->args.output, JUNK, tokens * pitch() + GUARD_BYTES, m->stream);
    upload_rows(m, m->args.input, rig.input);
    upload_rows(m, m->args.addend, rig.addend);
    upload(m, m->gate.logits, rig.logits + first_token * width, width * 4);
    upload(m, m->routing.ids, ids, sizeof(int64_t[TOPK]));
    upload(m, m->routing.weights, rig.weights + first_token, sizeof *rig.weights);
    upload(m, m->routing.map, map, width);
    upload(m, m->routing.probabilities, probabilities, width * 4);
    free(ids);
    free(map);
    free(probabilities);
}

epf_status member_call(member *m, const epf_layer_args *args) {
    epf_status status = epf_layer(m->group, args, m->stream);
    device_sync(test_backend, m->stream);
    return status == EPF_OK ? epf_group_check(m->group) : status;
}

static void check_junk(const char *bytes, int64_t count, const char *where) {
    for (int64_t at = 0; at < count; at++)
        CHECK_THAT((uint8_t)bytes[at] == JUNK, "bytes after %s were written (%s)", where, running);
}

// The caller frees it.
static char *fetch_output(const member *m) {
    int64_t bytes = m->args.tokens * pitch();
    char guard[GUARD_BYTES], *rows = reference_alloc(bytes + GUARD_BYTES, 1);
    device_copy(test_backend, rows, m->args.output, bytes + GUARD_BYTES, m->stream);
    device_copy(test_backend, guard, (char *)m->args.workspace + m->args.workspace_bytes,
                GUARD_BYTES, m->stream);
    check_junk(guard, GUARD_BYTES, "the workspace");
    check_junk(rows + bytes, GUARD_BYTES, "the output");
    for (int64_t token = 0; token < m->args.tokens; token++)
        check_junk(rows + token * pitch() + row_bytes(), pitch() - row_bytes(), "a row");
    return rows;
}

void member_check_output(const member *m) {
    // A map's choices are summed in the order of their ids.
    bool invariant = m->args.reduction == EPF_REDUCE_INVARIANT && !m->routing.map;
    double bound = reference_layer_bound(&m->experts, m->args.shared_expert) +
                   (m->args.combine_flags ? REFERENCE_FP8_COMBINE_BOUND : 0);
    char *rows = fetch_output(m);
    for (int at = 0; at < m->args.tokens; at++) {
        int token = m->first_token + at;
        const char *row = rows + at * pitch();
        const int32_t *ids = rig.ids[token];
        double error = reference_row_error(row, rig.shape.dtype, rig.wanted[token], HIDDEN, 0);
        CHECK_THAT(error <= bound,
                   "rank %d's token %d, of experts %d, %d and %d, has error %.3g; it begins with "
                   "%g, not %g (%s)",
                   m->self->rank, at, ids[0], ids[1], ids[2], error,
                   epf_load_float(row, rig.shape.dtype, 0), rig.wanted[token][0], running);
        char *first = rig.invariant + token * row_bytes();
        if (invariant && !rig.seen[token])
            memcpy(first, row, row_bytes());
        rig.seen[token] |= invariant;
        CHECK_THAT(!invariant || memcmp(first, row, row_bytes()) == 0,
                   "rank %d's token %d has other bits than before (%s)", m->self->rank, at,
                   running);
    }
    free(rows);
}

void member_check_zeros(const member *m) {
    char *rows = fetch_output(m);
    for (int64_t token = 0; token < m->args.tokens; token++)
        for (int at = 0; at < HIDDEN; at++)
            CHECK_THAT(epf_load_float(rows + token * pitch(), rig.shape.dtype, at) == 0,
                       "rank %d's token %d is not zero after a failure (%s)", m->self->rank,
                       (int)token, running);
    free(rows);
}

void member_step(member *m) {
    member_load(m, m->first_token);
    epf_status status = member_call(m, &m->args);
    CHECK_THAT(status == EPF_OK, "rank %d: %s (%s)", m->self->rank, epf_last_error(), running);
    member_check_output(m);
}
