#include "trial.h"

#include "check.h"
#include "experts/problem.h"
#include "reference/exchange.h"
#include "support/device.h"
#include "support/experts.h"
#include "support/random.h"

#include <math.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define GUARD_BYTES 4096
#define JUNK 0xff // NaN in every format
#define UNUSED (-1)
#define FAILURES_SHOWN 2 // for each trial and path
#define ROWS_SHOWN 3
#define GPU_CALL_SECONDS 10

bool path_is_tested[PATHS] = {true};

static const char *const path_names[PATHS] = {"default", "mma"};
static const char *const format_names[] = {"plain", "fp8", "mxfp4"};
static char running[640]; // the call under way, or empty
static int failures[PATHS], calls[PATHS];
static error_bounds largest[PATHS][EPF_COUNT_OF(format_names)][EPF_BFLOAT16 + 1];

typedef struct guarded {
    char *data;
    size_t bytes;
} guarded;

typedef struct call {
    trial *trial;
    call_shape shape;
    epf_experts experts;
    epf_feed_forward_args args;
    int32_t *offsets, *counts;
    int *slots, *pooled; // [rows]: a row's place in the stack or UNUSED, and its row of the pool
    int64_t row_bytes, output_pitch;
    guarded input, scales, output, workspace, device_offsets, device_counts;
    char *host_input;
} call;

static void *zeros(int64_t count, size_t each) {
    void *memory = calloc((size_t)count * each + 1, 1);
    CHECK(memory);
    return memory;
}

// A CUDA error ends the program, and a kernel may hang; either way the call gets named.
static void name_the_running_call(void) {
    static const char words[] = "FAILED: the program ended during ";
    if (running[0] && write(STDERR_FILENO, words, sizeof words - 1) > 0)
        (void)!write(STDERR_FILENO, running, strlen(running));
}

static void end_on_signal(int number) {
    name_the_running_call(); // NOLINT(bugprone-signal-handler): it only writes
    _exit(128 + number);
}

// Kernels have a faster way for scales below 1, so a few blocks of each matrix get larger ones.
// Such a block has a single weight, of 1 or 2.
static void enlarge_some_scales(const void *weights, const void *scales, int64_t blocks,
                                uint64_t *seed) {
    for (int64_t block = 0; (block += random_between(seed, 1, 6000)) < blocks;) {
        uint8_t *codes = memset((uint8_t *)weights + 16 * block, 0, 16);
        codes[random_bits(seed) % 16] = 1;
        ((uint8_t *)scales)[block] = (uint8_t)random_between(seed, 128, 129);
    }
}

trial trial_create(epf_experts shape, bool biased, uint64_t seed) {
    static bool watching;
    if (!watching && test_backend == EPF_BACKEND_CUDA) {
        atexit(name_the_running_call);
        signal(SIGALRM, end_on_signal);
        watching = true;
    }
    trial t = {.host = random_experts(shape, biased, seed), .seed = seed};
    size_t element = (size_t)epf_dtype_bytes(shape.dtype);
    int64_t hidden = shape.hidden, pairs = (int64_t)shape.count * POOL_ROWS;
    if (shape.format == EPF_WEIGHTS_MXFP4) {
        int64_t blocks = shape.count * hidden * shape.intermediate / 32;
        int halves = shape.activation == EPF_ACTIVATION_RELU2 ? 1 : 2;
        enlarge_some_scales(t.host.gate_up, t.host.gate_up_scales, halves * blocks, &t.seed);
        enlarge_some_scales(t.host.down, t.host.down_scales, blocks, &t.seed);
    }
    t.stream = device_stream_create(test_backend);
    t.device = copy_experts(&t.host, NULL, shape.count, test_backend, t.stream);
    t.pool = zeros((POOL_ROWS + 1) * hidden, element);
    random_rows(t.pool, shape.dtype, POOL_ROWS + 1, hidden, ~seed);
    epf_store_float(t.pool, shape.dtype, POOL_ROWS * hidden + hidden / 2, NAN);
    if (hidden > EPF_FP8_BLOCK) // a block whose scale is the smallest there is
        memset(t.pool, 0, EPF_FP8_BLOCK * element);
    t.wanted = zeros(shape.count, sizeof *t.wanted);
    for (int path = 0; path < PATHS; path++) {
        t.first[path] = zeros(pairs * hidden, element);
        t.seen[path] = zeros(pairs, sizeof(bool));
    }
    return t;
}

void trial_destroy(trial *t) {
    for (int expert = 0; expert < t->host.count; expert++)
        free(t->wanted[expert]);
    for (int path = 0; path < PATHS; path++) {
        free(t->first[path]);
        free(t->seen[path]);
    }
    free(t->wanted);
    free(t->pool);
    free_experts(&t->host);
    free_experts(&t->device);
    device_stream_destroy(test_backend, t->stream);
}

// ---- Building a call ----

static guarded guarded_create(const call *c, const void *contents, int64_t bytes) {
    size_t all = (size_t)bytes + 2 * (size_t)GUARD_BYTES;
    char *memory = device_alloc(test_backend, all);
    device_fill(test_backend, memory, JUNK, all, c->trial->stream);
    if (contents)
        device_copy(test_backend, memory + GUARD_BYTES, contents, (size_t)bytes, c->trial->stream);
    return (guarded){memory + GUARD_BYTES, (size_t)bytes};
}

static bool is_junk(const char *bytes, int64_t count) {
    for (int64_t at = 0; at < count; at++)
        if ((uint8_t)bytes[at] != JUNK)
            return false;
    return true;
}

static bool guards_hold(const call *c, guarded array) {
    char guards[2][GUARD_BYTES];
    device_copy(test_backend, guards[0], array.data - GUARD_BYTES, GUARD_BYTES, c->trial->stream);
    device_copy(test_backend, guards[1], array.data + array.bytes, GUARD_BYTES, c->trial->stream);
    return is_junk(guards[0], GUARD_BYTES) && is_junk(guards[1], GUARD_BYTES);
}

static int32_t padded_capacity(const call *c) {
    int32_t most = 0;
    for (int slot = 0; slot < c->experts.count; slot++)
        most = (int32_t)epf_max(most, c->shape.counts[slot]);
    return most + 3;
}

static void lay_out_rows(call *c) {
    int experts = c->experts.count;
    uint64_t *seed = &c->trial->seed;
    int32_t end = 0, capacity = padded_capacity(c);
    c->offsets = zeros(experts + 1, sizeof *c->offsets);
    c->counts = zeros(experts + 1, sizeof *c->counts);
    for (int slot = 0; slot <= experts; slot++) {
        end += c->shape.layout == GAPS ? (int32_t)random_between(seed, 0, 5) : 0;
        c->offsets[slot] = end = c->shape.layout == PADDED ? slot * capacity : end;
        if (slot < experts)
            end += c->counts[slot] = c->shape.counts[slot];
    }
    int64_t rows = c->args.rows = end + c->shape.spare_rows - c->shape.cut_rows;
    c->slots = zeros(rows, sizeof *c->slots);
    c->pooled = zeros(rows, sizeof *c->pooled);
    for (int64_t row = 0; row < rows; row++) {
        c->slots[row] = UNUSED;
        c->pooled[row] = (int)random_between(seed, 0, POOL_ROWS - !c->shape.nan_rows);
    }
    for (int slot = 0; slot < experts; slot++)
        for (int nth = 0; nth < c->counts[slot] && c->offsets[slot] + nth < rows; nth++)
            c->slots[c->offsets[slot] + nth] = slot;
    const int32_t wild[] = {INT32_MIN, -1, 0, 5, end / 2, end, end + 1, INT32_MAX};
    for (int slot = 0; c->shape.wild_ranges && slot <= experts; slot++) {
        c->offsets[slot] = wild[random_bits(seed) % EPF_COUNT_OF(wild)];
        c->counts[slot] = wild[random_bits(seed) % EPF_COUNT_OF(wild)];
    }
}

// Gives the number of floats that the scales span.
static int64_t choose_scale_strides(call *c) {
    epf_feed_forward_args *args = &c->args;
    int64_t blocks = c->experts.hidden / EPF_FP8_BLOCK;
    if (c->shape.form == ROW_MAJOR_SCALES) {
        args->input_scales_row_stride = blocks + c->shape.strided;
        args->input_scales_column_stride = 1;
        return args->rows * args->input_scales_row_stride;
    }
    bool by_expert = c->shape.form == PER_EXPERT_SCALES;
    args->input_scales_row_stride = 1;
    args->input_scales_column_stride =
        epf_round_up(by_expert ? padded_capacity(c) : args->rows, 4) + c->shape.strided;
    int64_t span = blocks * args->input_scales_column_stride;
    args->input_scales_expert_stride = by_expert ? span + 8 : 0;
    return by_expert ? (span + 8) * c->experts.count : span;
}

static void quantize_row(const call *c, int64_t row, const char *values, char *codes, float *all) {
    const epf_feed_forward_args *args = &c->args;
    int slot = c->slots[row];
    int64_t nth = args->input_scales_expert_stride ? row - c->offsets[slot] : row;
    float *scales =
        all + slot * args->input_scales_expert_stride + nth * args->input_scales_row_stride;
    for (int64_t block = 0; block < c->experts.hidden / EPF_FP8_BLOCK; block++)
        reference_quantize(values + block * EPF_FP8_BLOCK * epf_dtype_bytes(c->experts.dtype),
                           c->experts.dtype, EPF_FP8_BLOCK, EPF_QUANTIZE_FP8,
                           (uint8_t *)codes + block * EPF_FP8_BLOCK,
                           scales + block * args->input_scales_column_stride);
}

static void make_input(call *c) {
    bool quantized = c->shape.form != UNQUANTIZED;
    int64_t element = quantized ? 1 : epf_dtype_bytes(c->experts.dtype);
    int64_t stride = c->experts.hidden + (c->shape.strided ? 48 : 0), pitch = stride * element;
    int64_t scale_bytes = quantized ? 4 * choose_scale_strides(c) : 0;
    float *scales = memset(zeros(scale_bytes, 1), JUNK, (size_t)scale_bytes);
    c->host_input = memset(zeros(c->args.rows, (size_t)pitch), JUNK, c->args.rows * pitch);
    for (int64_t row = 0; row < c->args.rows; row++) {
        const char *values = c->trial->pool + c->pooled[row] * c->row_bytes;
        if (c->slots[row] != UNUSED && quantized)
            quantize_row(c, row, values, c->host_input + row * pitch, scales);
        else if (c->slots[row] != UNUSED)
            memcpy(c->host_input + row * pitch, values, (size_t)c->row_bytes);
    }
    c->input = guarded_create(c, NULL, c->args.rows * pitch);
    c->scales = guarded_create(c, scales, scale_bytes);
    c->args.input = c->input.data;
    c->args.input_stride = c->shape.strided ? stride : 0;
    c->args.input_scales = quantized ? (const float *)c->scales.data : NULL;
    free(scales);
}

static call call_create(trial *t, call_shape shape) {
    call c = {t, shape, t->device, .args = {.size = sizeof c.args, .sms = shape.sms}};
    int experts = t->host.count, element = epf_dtype_bytes(t->host.dtype);
    if (shape.reversed) {
        int32_t *ids = zeros(experts, sizeof *ids);
        for (int slot = 0; slot < experts; slot++)
            ids[slot] = experts - 1 - slot;
        c.experts = copy_experts(&t->device, ids, experts, test_backend, t->stream);
        free(ids);
    }
    c.row_bytes = (int64_t)t->host.hidden * element;
    lay_out_rows(&c);
    make_input(&c);
    int64_t stride = t->host.hidden + (!shape.strided ? 0 : shape.in_place ? 48 : 8);
    c.output_pitch = stride * element;
    c.output = shape.in_place ? c.input : guarded_create(&c, NULL, c.args.rows * c.output_pitch);
    c.args.output = c.output.data;
    c.args.output_stride = shape.strided ? stride : 0;
    c.device_offsets = guarded_create(&c, NULL, 4 * ((int64_t)experts + 1));
    c.device_counts = guarded_create(&c, NULL, 4 * (int64_t)experts);
    c.args.expert_offsets = (const int32_t *)c.device_offsets.data;
    c.args.expert_counts = shape.layout == DENSE ? NULL : (const int32_t *)c.device_counts.data;
    CHECK_OK(epf_feed_forward_bytes(&c.experts, c.args.rows, &c.args.workspace_bytes));
    c.workspace = guarded_create(&c, NULL, (int64_t)c.args.workspace_bytes);
    c.args.workspace = c.workspace.data;
    return c;
}

static void call_destroy(call *c) {
    const guarded arrays[] = {c->input,          c->scales,        c->workspace,
                              c->device_offsets, c->device_counts, c->output};
    for (size_t at = 0; at < EPF_COUNT_OF(arrays) - c->shape.in_place; at++)
        device_free(test_backend, arrays[at].data - GUARD_BYTES);
    if (c->shape.reversed)
        free_experts(&c->experts);
    free(c->offsets);
    free(c->counts);
    free(c->slots);
    free(c->pooled);
    free(c->host_input);
}

static void describe(const call *c, int path) {
    static const char *const layouts[] = {"dense", "gaps", "padded"};
    static const char *const forms[] = {"", " row-major-scales", " column-major-scales",
                                        " per-expert-scales"};
    static const char *const activations[] = {"swiglu", "geglu", "relu2"};
    const epf_experts *e = &c->experts;
    const call_shape *s = &c->shape;
    int used = snprintf(
        running, sizeof running,
        "[%s] %s %s L %d H %d I %d %s alpha %g limit %g offset %g%s%s; rows %" PRId64
        " sms %d %s%s%s%s%s%s%s%s; counts",
        path_names[path], format_names[e->format], epf_dtype_name(e->dtype), e->count, e->hidden,
        e->intermediate, activations[e->activation], e->alpha, e->limit, e->up_offset,
        e->interleaved ? " interleaved" : "", e->down_bias ? " biased" : "", c->args.rows, s->sms,
        layouts[s->layout], forms[s->form], s->strided ? " strided" : "",
        s->in_place ? " in-place" : "", s->reversed ? " reversed" : "", s->nan_rows ? " nan" : "",
        s->wild_ranges ? " wild" : "", s->replayed ? " replayed" : "");
    for (int slot = 0; slot < e->count && slot < 16; slot++)
        used += snprintf(running + used, sizeof running - used, " %d", c->counts[slot]);
    snprintf(running + used, sizeof running - used, "\n");
}

// ---- Making and checking it ----

static void upload(const call *c, const int32_t *offsets, const int32_t *counts) {
    epf_stream stream = c->trial->stream;
    device_fill(test_backend, c->output.data, JUNK, c->output.bytes, stream);
    device_copy(test_backend, c->input.data, c->host_input, c->input.bytes, stream);
    device_copy(test_backend, c->device_offsets.data, offsets, c->device_offsets.bytes, stream);
    device_copy(test_backend, c->device_counts.data, counts, c->device_counts.bytes, stream);
}

static epf_status launch(const call *c) {
    epf_stream stream = c->trial->stream;
    if (!c->shape.replayed || test_backend != EPF_BACKEND_CUDA) {
        upload(c, c->offsets, c->counts);
        return epf_feed_forward(&c->experts, &c->args, stream);
    }
    int32_t *fewer = zeros(c->experts.count, sizeof *fewer);
    for (int slot = 0; slot < c->experts.count; slot++)
        fewer[slot] = slot % 2 ? 0 : c->counts[slot] / 2;
    upload(c, c->offsets, fewer);
    free(fewer);
    device_capture_begin(stream);
    epf_status status = epf_feed_forward(&c->experts, &c->args, stream);
    device_graph *graph = device_capture_end(stream);
    device_graph_launch(graph, stream);
    upload(c, c->offsets, c->counts);
    device_graph_launch(graph, stream);
    device_sync(test_backend, stream);
    device_graph_destroy(graph);
    return status;
}

typedef struct findings {
    char text[2048];
    int count;
} findings;

__attribute__((format(printf, 3, 4))) static void note(findings *found, bool always,
                                                       const char *format, ...) {
    size_t used = strlen(found->text);
    va_list arguments;
    va_start(arguments, format);
    if (found->count++ < ROWS_SHOWN || always) // NOLINTNEXTLINE(clang-analyzer-valist.*)
        vsnprintf(found->text + used, sizeof found->text - used, format, arguments);
    va_end(arguments);
}

static const double *wanted_rows(trial *t, int expert) {
    if (!t->wanted[expert]) {
        t->wanted[expert] = zeros((int64_t)POOL_ROWS * t->host.hidden, sizeof(double));
        reference_feed_forward(&t->host, expert, t->pool, POOL_ROWS, ROUND_AS_SPECIFIED,
                               t->wanted[expert]);
    }
    return t->wanted[expert];
}

static double typical_norm(const double *rows, int64_t hidden) {
    double squares = 0;
    for (int64_t at = 0; at < POOL_ROWS * hidden; at++)
        squares += rows[at] * rows[at];
    return sqrt(squares / POOL_ROWS);
}

// Which columns are wrong tells a wrong tile of the second product from a wrong hidden row.
static void note_columns(findings *found, const call *c, int64_t row, const char *got,
                         const double *wanted, double error, double tolerance) {
    int slot = c->slots[row], wrong = 0, first = 0, last = 0;
    for (int at = 0; at < c->experts.hidden; at++)
        if (!(fabs(epf_load_float(got, c->experts.dtype, at) - wanted[at]) <= tolerance)) {
            first = wrong++ ? first : at;
            last = at;
        }
    note(found, false,
         "  expert %d, row %" PRId64 " of %d: error %.3g; %d columns from %d to %d; the first is "
         "%g, not %g%s\n",
         slot, row - c->offsets[slot], c->counts[slot], error, wrong, first, last,
         epf_load_float(got, c->experts.dtype, first), wanted[first],
         is_junk(got, c->row_bytes) ? " (not written)" : "");
}

// Returns the row's error, or -1 if it repeats a result that has been judged.
static double check_row(const call *c, int path, int64_t row, const char *got, findings *found) {
    trial *t = c->trial;
    int64_t hidden = t->host.hidden;
    int slot = c->slots[row], expert = c->shape.reversed ? t->host.count - 1 - slot : slot;
    int64_t pair = (int64_t)expert * POOL_ROWS + c->pooled[row];
    char *first = t->first[path] + pair * c->row_bytes;
    if (t->seen[path][pair] && memcmp(first, got, (size_t)c->row_bytes) == 0)
        return -1;
    const double *all = wanted_rows(t, expert), *wanted = all + c->pooled[row] * hidden;
    // A narrow row may be small by chance.
    double norm = typical_norm(all, hidden), bound = reference_error_bounds(&t->device).row;
    double error = reference_row_error(got, t->host.dtype, wanted, hidden, norm / 2);
    if (error > bound) {
        note_columns(found, c, row, got, wanted, error, 2 * bound * norm / sqrt((double)hidden));
        return -1;
    }
    if (t->seen[path][pair]) {
        note(found, false,
             "  expert %d, row %" PRId64 " of %d: not invariant; error %.3g, and earlier %.3g\n",
             slot, row - c->offsets[slot], c->counts[slot], error,
             reference_row_error(first, t->host.dtype, wanted, hidden, norm / 2));
        return -1;
    }
    memcpy(first, got, (size_t)c->row_bytes);
    t->seen[path][pair] = true;
    return error;
}

static void check_rows(const call *c, int path, findings *found) {
    error_bounds *most = &largest[path][c->experts.format][c->experts.dtype];
    char *output = zeros((int64_t)c->output.bytes, 1);
    double total = 0;
    int judged = 0;
    device_copy(test_backend, output, c->output.data, c->output.bytes, c->trial->stream);
    for (int64_t row = 0; row < c->args.rows; row++) {
        const char *got = output + row * c->output_pitch;
        int64_t owned = c->slots[row] == UNUSED ? 0 : c->row_bytes;
        if (!is_junk(got + owned, c->output_pitch - owned))
            note(found, false, "  row %" PRId64 " was written %s\n", row,
                 owned ? "past its end" : "but belongs to no expert");
        double error =
            owned && c->pooled[row] < POOL_ROWS ? check_row(c, path, row, got, found) : -1;
        if (error >= 0) {
            total += error;
            judged++;
            most->row = fmax(most->row, error);
        }
    }
    if (found->count)
        note(found, true, "  %d findings in all\n", found->count);
    if (judged >= POOL_ROWS) {
        most->mean = fmax(most->mean, total / judged);
        if (total / judged > reference_error_bounds(&c->experts).mean)
            note(found, true, "  the mean error of %d rows is %.3g\n", judged, total / judged);
    }
    free(output);
}

void trial_call(trial *t, call_shape shape) {
    call c = call_create(t, shape);
    for (int path = 0; path < PATHS; path++) {
        if (!path_is_tested[path])
            continue;
        findings found = {.count = 0};
        describe(&c, path);
#if EPF_WITH_CUDA
        epf_ffn_force_mma(path == PATH_MMA);
#endif
        alarm(test_backend == EPF_BACKEND_CUDA ? GPU_CALL_SECONDS : 0);
        epf_status status = launch(&c);
        device_sync(test_backend, t->stream);
        alarm(0);
        bool may_refuse = shape.wild_ranges && test_backend == EPF_BACKEND_CPU;
        if (status != EPF_OK && !(may_refuse && strstr(epf_last_error(), "must ascend")))
            note(&found, true, "  %s: %s\n", epf_status_name(status), epf_last_error());
        else if (!shape.wild_ranges)
            check_rows(&c, path, &found);
        if (!guards_hold(&c, c.output))
            note(&found, true, "  bytes around the output were written\n");
        if (!guards_hold(&c, c.workspace))
            note(&found, true, "  bytes around the workspace were written\n");
        calls[path]++;
        failures[path] += found.count > 0;
        if (found.count && t->failures[path]++ < FAILURES_SHOWN)
            printf("FAILED %s%s", running, found.text);
        fflush(stdout);
        running[0] = 0;
    }
    call_destroy(&c);
}

void trial_compare_with_model(trial *t, double bound) {
    int64_t hidden = t->host.hidden, row_bytes = hidden * epf_dtype_bytes(t->host.dtype);
    double *model = zeros(POOL_ROWS * hidden, sizeof *model);
    reference_feed_forward(&t->host, 0, t->pool, POOL_ROWS, ROUND_NOWHERE, model);
    for (int path = 0; path < PATHS; path++) {
        double total = 0;
        int rows = 0;
        for (int row = 0; row < POOL_ROWS; row++)
            if (t->seen[path][row]) {
                total += reference_row_error(t->first[path] + row * row_bytes, t->host.dtype,
                                             model + row * hidden, hidden, 0);
                rows++;
            }
        if (rows == 0)
            continue;
        failures[path] += total / rows > bound;
        printf("%s[%s] %s %s H %d I %d: error %.4f against the unrounded model\n",
               total / rows > bound ? "FAILED " : "", path_names[path],
               format_names[t->host.format], epf_dtype_name(t->host.dtype), t->host.hidden,
               t->host.intermediate, total / rows);
    }
    free(model);
}

int trial_summary(void) {
    for (int path = 0; path < PATHS; path++) {
        if (!path_is_tested[path])
            continue;
        printf("[%s] %d of %d calls failed; largest errors of a right row / of a call's mean:\n",
               path_names[path], failures[path], calls[path]);
        for (size_t format = 0; format < EPF_COUNT_OF(format_names); format++)
            for (epf_dtype dtype = EPF_FLOAT32; dtype <= EPF_BFLOAT16; dtype++)
                if (largest[path][format][dtype].row > 0)
                    printf("  %s %s %.2g / %.2g\n", format_names[format], epf_dtype_name(dtype),
                           largest[path][format][dtype].row, largest[path][format][dtype].mean);
    }
    return failures[PATH_DEFAULT] + failures[PATH_MMA];
}
