#include "reference/experts.h"

#include "core/fp8.h"
#include "reference/activation.h"
#include "reference/exchange.h"
#include "support/device.h"
#include "support/parallel.h"

#include <math.h>
#include <stdlib.h>

#define MXFP4_BLOCK 32
#define TERMS_PER_THREAD 2000000

// One expert's matrix, times some rows.
typedef struct product {
    const epf_experts *experts;
    const void *weights, *scales, *bias;
    int64_t expert, outputs, inputs, rows;
    const double *in; // [rows, inputs]
    double *out;      // [rows, outputs]
    int threads;
} product;

static double *doubles(int64_t count) {
    return device_alloc(EPF_BACKEND_CPU, (size_t)count * sizeof(double));
}

// `line` counts the outputs of all experts.
static double weight_at(const product *p, int64_t line, int64_t input) {
    static const double e2m1[16] = {0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6};
    const uint8_t *codes = p->weights;
    int64_t at = line * p->inputs + input;
    if (p->experts->format == EPF_WEIGHTS_FP8_BLOCK) {
        int64_t block = line / EPF_FP8_BLOCK * (p->inputs / EPF_FP8_BLOCK) + input / EPF_FP8_BLOCK;
        return (double)epf_fp8_to_float(codes[at]) * ((const float *)p->scales)[block];
    }
    if (p->experts->format == EPF_WEIGHTS_MXFP4) {
        uint32_t exponent = ((const uint8_t *)p->scales)[at / MXFP4_BLOCK];
        double scale = exponent ? epf_bits_float(exponent << 23) : 0x1p-127;
        return e2m1[(codes[at / 2] >> (at % 2 * 4)) & 15] * scale;
    }
    return epf_load_float(p->weights, p->experts->dtype, at);
}

// Four sums, so that an addition need not wait for the one before.
static double dot(const double *a, const double *b, int64_t count) {
    double sums[4] = {0};
    int64_t at = 0;
    for (; at + 4 <= count; at += 4)
        for (int lane = 0; lane < 4; lane++)
            sums[lane] += a[at + lane] * b[at + lane];
    for (; at < count; at++)
        sums[0] += a[at] * b[at];
    return sums[0] + sums[1] + sums[2] + sums[3];
}

static void multiply_share(void *context, int thread) {
    const product *p = context;
    double *weights = doubles(p->inputs);
    int64_t end = p->outputs * (thread + 1) / p->threads;
    for (int64_t output = p->outputs * thread / p->threads; output < end; output++) {
        int64_t line = p->expert * p->outputs + output;
        for (int64_t input = 0; input < p->inputs; input++)
            weights[input] = weight_at(p, line, input);
        double bias = p->bias ? epf_load_float(p->bias, p->experts->dtype, line) : 0;
        for (int64_t row = 0; row < p->rows; row++)
            p->out[row * p->outputs + output] =
                dot(weights, p->in + row * p->inputs, p->inputs) + bias;
    }
    free(weights);
}

static void multiply(product p) {
    int64_t terms = p.outputs * p.inputs * (p.rows + 4);
    p.threads = (int)epf_min(usable_cores(), 1 + terms / TERMS_PER_THREAD);
    if (p.threads == 1)
        multiply_share(&p, 0);
    else
        run_threads(p.threads, multiply_share, &p);
}

static double activate(const epf_experts *experts, const double *first, int64_t at) {
    if (experts->activation == EPF_ACTIVATION_RELU2)
        return reference_activation(experts, 0, first[at]).value;
    double gate = first[experts->interleaved ? 2 * at : at];
    double up = first[experts->interleaved ? 2 * at + 1 : experts->intermediate + at];
    return reference_activation(experts, gate, up).value;
}

static void round_to(epf_dtype dtype, double *values, int64_t count) {
    for (int64_t at = 0; at < count; at++) {
        union {
            float wide;
            uint16_t narrow;
        } cell;
        epf_store_float(&cell, dtype, 0, (float)values[at]);
        values[at] = epf_load_float(&cell, dtype, 0);
    }
}

static void round_to_fp8(double *values, int64_t count) {
    for (double *block = values; block < values + count; block += EPF_FP8_BLOCK) {
        float floats[EPF_FP8_BLOCK], scale;
        uint8_t codes[EPF_FP8_BLOCK];
        for (int at = 0; at < EPF_FP8_BLOCK; at++)
            floats[at] = (float)block[at];
        reference_quantize(floats, EPF_FLOAT32, EPF_FP8_BLOCK, EPF_QUANTIZE_FP8, codes, &scale);
        for (int at = 0; at < EPF_FP8_BLOCK; at++)
            block[at] = (double)epf_fp8_to_float(codes[at]) * scale;
    }
}

void reference_feed_forward(const epf_experts *experts, int expert, const void *input, int64_t rows,
                            reference_rounding rounding, double *results) {
    int64_t hidden = experts->hidden, width = experts->intermediate;
    int64_t outputs = experts->activation == EPF_ACTIVATION_RELU2 ? width : 2 * width;
    bool rounds = rounding == ROUND_AS_SPECIFIED;
    bool quantizes = rounds && experts->format == EPF_WEIGHTS_FP8_BLOCK;
    double *in = doubles(rows * hidden), *first = doubles(rows * outputs);
    double *activated = doubles(rows * width);

    for (int64_t at = 0; at < rows * hidden; at++)
        in[at] = epf_load_float(input, experts->dtype, at);
    if (quantizes)
        round_to_fp8(in, rows * hidden);
    multiply((product){experts, experts->gate_up, experts->gate_up_scales, experts->gate_up_bias,
                       expert, outputs, hidden, rows, .in = in, .out = first});
    for (int64_t at = 0; at < rows * width; at++)
        activated[at] = activate(experts, first + at / width * outputs, at % width);
    if (rounds)
        round_to(experts->dtype, activated, rows * width);
    if (quantizes)
        round_to_fp8(activated, rows * width);
    multiply((product){experts, experts->down, experts->down_scales, experts->down_bias, expert,
                       hidden, width, rows, .in = activated, .out = results});
    if (rounds)
        round_to(experts->dtype, results, rows * hidden);
    free(in);
    free(first);
    free(activated);
}

double reference_row_error(const void *got, epf_dtype dtype, const double *wanted, int64_t width,
                           double least) {
    double squares = 0;
    for (int64_t at = 0; at < width; at++) {
        double difference = epf_load_float(got, dtype, at) - wanted[at];
        squares += difference * difference;
    }
    if (!isfinite(squares))
        return INFINITY;
    return squares == 0 ? 0 : sqrt(squares) / fmax(sqrt(dot(wanted, wanted, width)), least);
}

// A sum that differs in its last bits may round a hidden value the other way, and one such value
// may dominate its row. So a row may be off by about a unit in the last place of the hidden row's
// format, but few rows are. Hopper's FP8 sums keep about 14 bits, which makes that more common.
error_bounds reference_error_bounds(const epf_experts *experts) {
    if (experts->format == EPF_WEIGHTS_FP8_BLOCK)
        return (error_bounds){0.07, experts->backend == EPF_BACKEND_CPU ? 0.005 : 0.02};
    if (experts->dtype == EPF_FLOAT32)
        return (error_bounds){2e-5, 5e-6};
    return experts->dtype == EPF_FLOAT16 ? (error_bounds){0.002, 0.0008}
                                         : (error_bounds){0.012, 0.002};
}
