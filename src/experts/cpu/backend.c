// The experts on the CPU, one row at a time.
#include "experts/problem.h"

#include <math.h>

int64_t epf_ffn_cpu_bytes(const epf_ffn *ffn) {
    return epf_round_up(((int64_t)ffn->hidden + ffn->intermediate) * 4, EPF_WORKSPACE_ALIGNMENT);
}

static float weight_at(const epf_ffn *ffn, const epf_matrices *matrices, int64_t row, int input) {
    static const float fp4[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
    const uint8_t *codes = (const uint8_t *)matrices->weights;
    int64_t at = row * matrices->inputs + input;
    if (ffn->format == EPF_WEIGHTS_PLAIN)
        return epf_load_float(codes, ffn->dtype, at);
    if (ffn->format == EPF_WEIGHTS_FP8_BLOCK) {
        int64_t block = (row / EPF_FP8_BLOCK * matrices->inputs + input) / EPF_FP8_BLOCK;
        return epf_fp8_to_float(codes[at]) * ((const float *)matrices->scales)[block];
    }
    unsigned code = codes[at / 2] >> (at % 2 * 4);
    uint32_t exponent = (uint8_t)matrices->scales[at / EPF_MXFP4_BLOCK];
    float scale = exponent == 255 ? NAN : exponent ? epf_bits_float(exponent << 23) : 0x1p-127f;
    return (code & 8 ? -scale : scale) * fp4[code & 7];
}

static float product(const epf_ffn *ffn, const epf_matrices *matrices, int expert, int output,
                     const float *values) {
    int64_t row = (int64_t)expert * matrices->outputs + output;
    float sum = 0;
    for (int input = 0; input < matrices->inputs; input++)
        sum += weight_at(ffn, matrices, row, input) * values[input];
    return matrices->bias ? sum + epf_load_float(matrices->bias, ffn->dtype, row) : sum;
}

static void round_to_fp8(float *values, int count) {
    for (float *block = values; block < values + count; block += EPF_FP8_BLOCK) {
        float amax = 0;
        for (int at = 0; at < EPF_FP8_BLOCK; at++)
            if (isfinite(block[at]) && fabsf(block[at]) > amax)
                amax = fabsf(block[at]);
        epf_fp8_scale scale = epf_fp8_block_scale(amax, false);
        for (int at = 0; at < EPF_FP8_BLOCK; at++)
            block[at] =
                epf_fp8_to_float(epf_float_to_fp8(block[at] * scale.multiplier)) * scale.stored;
    }
}

static float hidden_at(const epf_ffn *ffn, int expert, int at, const float *row) {
    const epf_gating *gating = &ffn->gating;
    float gate = product(ffn, &ffn->gate_up, expert, ffn->interleaved ? 2 * at : at, row);
    if (!ffn->gated)
        return gate < 0 ? 0 : gate * gate;
    float up = product(ffn, &ffn->gate_up, expert,
                       ffn->interleaved ? 2 * at + 1 : ffn->intermediate + at, row);
    gate = gate > gating->limit ? gating->limit : gate;
    up = up > gating->limit ? gating->limit : up < -gating->limit ? -gating->limit : up;
    float slope =
        gating->cubic != 0 ? gating->linear + gating->cubic * gate * gate : gating->linear;
    return gate / (1 + expf(-gate * slope)) * (up + gating->up_offset);
}

static void pass_row(const epf_ffn *ffn, int expert, epf_row_range range, int nth) {
    float *row = (float *)ffn->workspace, *hidden = row + ffn->hidden;
    const char *input = ffn->input + (range.first + nth) * ffn->input_stride;
    bool fp8 = ffn->format == EPF_WEIGHTS_FP8_BLOCK;
    for (int at = 0; at < ffn->hidden; at++)
        row[at] = ffn->input_scales
                      ? epf_fp8_to_float((uint8_t)input[at]) *
                            epf_input_scales_of(ffn, expert, range,
                                                nth)[at / EPF_FP8_BLOCK * ffn->scale_column_stride]
                      : epf_load_float(input, ffn->dtype, at);
    if (fp8 && !ffn->input_scales)
        round_to_fp8(row, ffn->hidden);
    for (int at = 0; at < ffn->intermediate; at++) {
        union {
            float wide;
            uint16_t narrow;
        } rounded;
        epf_store_float(&rounded, ffn->dtype, 0, hidden_at(ffn, expert, at, row));
        hidden[at] = epf_load_float(&rounded, ffn->dtype, 0);
    }
    if (fp8)
        round_to_fp8(hidden, ffn->intermediate);
    for (int at = 0; at < ffn->hidden; at++)
        epf_store_float(ffn->output + (range.first + nth) * ffn->output_stride, ffn->dtype, at,
                        product(ffn, &ffn->down, expert, at, hidden));
}

epf_status epf_ffn_cpu(const epf_ffn *ffn) {
    for (int expert = 0; expert < ffn->experts; expert++) {
        epf_row_range range = epf_expert_rows(ffn, expert);
        for (int nth = 0; nth < range.count; nth++)
            pass_row(ffn, expert, range, nth);
    }
    return EPF_OK;
}
