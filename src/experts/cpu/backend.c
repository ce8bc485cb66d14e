// The experts on the CPU: how a call is divided among threads.
//
// An expert's rows are cut into groups, and groups are gathered into batches that fit the
// workspace. A batch takes up to three steps: quantise the input, the first product, the second. A
// task is one group and a range of outputs, so no sum is shared between threads. Each step ends
// before the next begins, which lets the output overwrite the input.
#include "core/cpu_isa.h"
#include "core/thread_pool.h"
#include "exchange/cpu/kernels.h"
#include "experts/cpu/kernels.h"

// Enough rows to hide reading the weights behind the arithmetic.
#define GROUP_ROWS 48
#define BATCH_ROWS 768
#define BATCH_GROUPS 128
// A thread is woken only for this much of rows * H * I, or of inputs to quantise: some 50 us.
#define PRODUCTS_PER_THREAD (1 << 18)
#define QUANTIZED_PER_THREAD (1 << 17)

typedef struct row_group {
    int32_t expert;
    epf_row_range range; // the expert's
    int32_t nth, count;  // within `range`
    int32_t batch_row;
} row_group;

typedef struct fp8_rows {
    uint8_t *codes;
    float *scales;
    int64_t width;
} fp8_rows;

typedef struct batch {
    const epf_ffn *ffn;
    const epf_ffn_kernels *kernels;
    char *hidden; // [BATCH_ROWS, I] of `dtype`; with FP8 weights the next two instead
    fp8_rows fp8_input, fp8_hidden;
    int32_t rows, group_count;
    row_group groups[BATCH_GROUPS];
} batch;

const epf_ffn_kernels *epf_cpu_ffn_kernels(void) {
#ifdef __x86_64__
    static const epf_ffn_kernels *const tables[EPF_ISA_COUNT] = {
        &epf_portable_ffn_kernels, &epf_avx2_ffn_kernels, &epf_avx512_ffn_kernels};
    return tables[epf_cpu_isa()];
#else
    return &epf_portable_ffn_kernels;
#endif
}

static bool is_fp8(const epf_ffn *ffn) {
    return ffn->format == EPF_WEIGHTS_FP8_BLOCK;
}

// ---- The workspace ----

static int64_t batch_capacity(const epf_ffn *ffn) {
    return epf_min(ffn->rows, BATCH_ROWS);
}

static int64_t fp8_bytes(const epf_ffn *ffn, int64_t width) {
    int64_t count = batch_capacity(ffn) * width;
    return epf_round_up(count + count / EPF_FP8_BLOCK * 4, EPF_WORKSPACE_ALIGNMENT);
}

static fp8_rows place_fp8_rows(const epf_ffn *ffn, int64_t offset, int64_t width) {
    uint8_t *codes = (uint8_t *)ffn->workspace + offset;
    return (fp8_rows){codes, (float *)(codes + batch_capacity(ffn) * width), width};
}

int64_t epf_ffn_cpu_bytes(const epf_ffn *ffn) {
    if (is_fp8(ffn))
        return fp8_bytes(ffn, ffn->hidden) + fp8_bytes(ffn, ffn->intermediate);
    return epf_round_up(batch_capacity(ffn) * ffn->intermediate * epf_dtype_bytes(ffn->dtype),
                        EPF_WORKSPACE_ALIGNMENT);
}

// Quantises `count` elements into the row, from element `first`, which starts a block.
static void quantize(epf_dtype dtype, const char *from, int64_t count, const fp8_rows *to,
                     int64_t row, int64_t first) {
    int64_t at = row * to->width + first;
    epf_cpu_row_kernels()->quantize(dtype, EPF_QUANTIZE_FP8, from, to->codes + at,
                                    (char *)(to->scales + at / EPF_FP8_BLOCK), 0, count);
}

// ---- A group's rows ----

static epf_input_rows quantized_rows(const fp8_rows *all, const row_group *group) {
    int64_t blocks = all->width / EPF_FP8_BLOCK;
    return (epf_input_rows){.data = (const char *)all->codes + group->batch_row * all->width,
                            .stride = all->width,
                            .scales = all->scales + group->batch_row * blocks,
                            .scale_row_stride = blocks,
                            .scale_column_stride = 1,
                            .count = group->count};
}

static epf_input_rows given_rows(const epf_ffn *ffn, const row_group *group) {
    return (epf_input_rows){
        .data = ffn->input + (group->range.first + group->nth) * ffn->input_stride,
        .stride = ffn->input_stride,
        .scales = ffn->input_scales
                      ? epf_input_scales_of(ffn, group->expert, group->range, group->nth)
                      : NULL,
        .scale_row_stride = ffn->scale_row_stride,
        .scale_column_stride = ffn->scale_column_stride,
        .count = group->count};
}

static int64_t hidden_stride(const epf_ffn *ffn) {
    return (int64_t)ffn->intermediate * epf_dtype_bytes(ffn->dtype);
}

static epf_input_rows hidden_rows(const batch *self, const row_group *group) {
    if (is_fp8(self->ffn))
        return quantized_rows(&self->fp8_hidden, group);
    int64_t stride = hidden_stride(self->ffn);
    return (epf_input_rows){
        .data = self->hidden + group->batch_row * stride, .stride = stride, .count = group->count};
}

// ---- Tasks ----

static bool quantizes_input(const epf_ffn *ffn) {
    return is_fp8(ffn) && !ffn->input_scales;
}

static void quantize_task(const void *context, int64_t index) {
    const batch *self = context;
    const row_group *group = &self->groups[index];
    epf_input_rows rows = given_rows(self->ffn, group);
    for (int row = 0; row < rows.count; row++)
        quantize(self->ffn->dtype, rows.data + row * rows.stride, self->ffn->hidden,
                 &self->fp8_input, group->batch_row + row, 0);
}

// Writes a block of the group's hidden rows, from channel `first`, to `to`.
static void compute_hidden(const batch *self, const row_group *group, int first, char *to,
                           int64_t stride) {
    const epf_ffn *ffn = self->ffn;
    epf_input_rows rows =
        quantizes_input(ffn) ? quantized_rows(&self->fp8_input, group) : given_rows(ffn, group);
    epf_block_sums sums[2][GROUP_ROWS];
    int output = ffn->interleaved ? 2 * first : first;
    int second = output + (ffn->interleaved ? EPF_BLOCK_OUTPUTS : ffn->intermediate);
    bool has_second = second < ffn->gate_up.outputs;
    self->kernels->multiply(ffn, &ffn->gate_up, group->expert, output, &rows, sums[0]);
    if (has_second)
        self->kernels->multiply(ffn, &ffn->gate_up, group->expert, second, &rows, sums[1]);
    int count = (int)epf_min(EPF_BLOCK_OUTPUTS, ffn->intermediate - first);
    for (int row = 0; row < rows.count; row++) {
        self->kernels->activate(ffn, &sums[0][row], &sums[has_second][row]);
        self->kernels->store(ffn->dtype, &sums[0][row], count, to + row * stride);
    }
}

static void gate_up_task(const void *context, int64_t index) {
    const batch *self = context;
    int64_t blocks = epf_div_up(self->ffn->intermediate, EPF_BLOCK_OUTPUTS);
    int64_t first = index % blocks * EPF_BLOCK_OUTPUTS, stride = hidden_stride(self->ffn);
    const row_group *group = &self->groups[index / blocks];
    char *to = self->hidden + group->batch_row * stride + first * epf_dtype_bytes(self->ffn->dtype);
    compute_hidden(self, group, (int)first, to, stride);
}

// It takes all the channels that share a scale.
static void fp8_gate_up_task(const void *context, int64_t index) {
    const batch *self = context;
    epf_dtype dtype = self->ffn->dtype;
    int64_t blocks = self->ffn->intermediate / EPF_FP8_BLOCK,
            first = index % blocks * EPF_FP8_BLOCK;
    const row_group *group = &self->groups[index / blocks];
    union {
        float wide[EPF_FP8_BLOCK];
        uint16_t narrow[EPF_FP8_BLOCK];
    } rounded[GROUP_ROWS];
    for (int64_t at = 0; at < EPF_FP8_BLOCK; at += EPF_BLOCK_OUTPUTS)
        compute_hidden(self, group, (int)(first + at),
                       (char *)rounded + at * epf_dtype_bytes(dtype), sizeof *rounded);
    for (int row = 0; row < group->count; row++)
        quantize(dtype, (const char *)&rounded[row], EPF_FP8_BLOCK, &self->fp8_hidden,
                 group->batch_row + row, first);
}

static void down_task(const void *context, int64_t index) {
    const batch *self = context;
    const epf_ffn *ffn = self->ffn;
    int64_t blocks = epf_div_up(ffn->hidden, EPF_BLOCK_OUTPUTS),
            first = index % blocks * EPF_BLOCK_OUTPUTS;
    const row_group *group = &self->groups[index / blocks];
    epf_input_rows rows = hidden_rows(self, group);
    epf_block_sums sums[GROUP_ROWS];
    self->kernels->multiply(ffn, &ffn->down, group->expert, (int)first, &rows, sums);
    int count = (int)epf_min(EPF_BLOCK_OUTPUTS, ffn->hidden - first);
    char *to = ffn->output + (group->range.first + group->nth) * ffn->output_stride +
               first * epf_dtype_bytes(ffn->dtype);
    for (int row = 0; row < rows.count; row++)
        self->kernels->store(ffn->dtype, &sums[row], count, to + row * ffn->output_stride);
}

// ---- Batches ----

static void run_step(const batch *self, epf_task *task, int64_t tasks_per_group, int64_t threads) {
    int64_t allowed = self->ffn->sms ? epf_min(threads, self->ffn->sms) : threads;
    epf_run_tasks(task, self, self->group_count * tasks_per_group, allowed);
}

static void run_batch(batch *self) {
    const epf_ffn *ffn = self->ffn;
    int64_t inputs = (int64_t)self->rows * ffn->hidden;
    int64_t threads = inputs * ffn->intermediate / PRODUCTS_PER_THREAD;
    if (quantizes_input(ffn))
        run_step(self, quantize_task, 1, inputs / QUANTIZED_PER_THREAD);
    if (is_fp8(ffn))
        run_step(self, fp8_gate_up_task, ffn->intermediate / EPF_FP8_BLOCK, threads);
    else
        run_step(self, gate_up_task, epf_div_up(ffn->intermediate, EPF_BLOCK_OUTPUTS), threads);
    run_step(self, down_task, epf_div_up(ffn->hidden, EPF_BLOCK_OUTPUTS), threads);
    self->rows = self->group_count = 0;
}

// Two threads would otherwise write the same row.
static epf_status require_ascending(const epf_ffn *ffn) {
    for (int32_t expert = 0, end = 0; expert < ffn->experts; expert++) {
        epf_row_range range = epf_expert_rows(ffn, expert);
        if (range.count == 0)
            continue;
        EPF_REQUIRE(range.first >= end,
                    "expert_offsets[%d] is %d, but an earlier expert's rows end at %d; they must "
                    "ascend",
                    expert, ffn->offsets[expert], end);
        end = range.first + range.count;
    }
    return EPF_OK;
}

epf_status epf_ffn_cpu(const epf_ffn *ffn) {
    EPF_TRY(require_ascending(ffn));
    batch self = {.ffn = ffn, .kernels = epf_cpu_ffn_kernels(), .hidden = ffn->workspace};
    if (is_fp8(ffn)) {
        self.fp8_input = place_fp8_rows(ffn, 0, ffn->hidden);
        self.fp8_hidden = place_fp8_rows(ffn, fp8_bytes(ffn, ffn->hidden), ffn->intermediate);
    }
    for (int expert = 0; expert < ffn->experts; expert++) {
        epf_row_range range = epf_expert_rows(ffn, expert);
        int groups = (int)epf_div_up(range.count, GROUP_ROWS);
        for (int at = 0; at < groups; at++) {
            int nth = epf_run_start(range.count, groups, at);
            int count = epf_run_start(range.count, groups, at + 1) - nth;
            if (self.group_count == BATCH_GROUPS || self.rows + count > batch_capacity(ffn))
                run_batch(&self);
            self.groups[self.group_count++] = (row_group){expert, range, nth, count, self.rows};
            self.rows += count;
        }
    }
    run_batch(&self);
    return EPF_OK;
}
