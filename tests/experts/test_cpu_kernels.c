// What random weights would not show of the CPU's products: each code, and each tile height.
#include "check.h"
#include "experts/cpu/kernels.h"

#include <math.h>

#define CODES 256
#define MOST_ROWS 13
// Several chunks even for one row, and a tail.
#define LONG_ROW 6501

// The sum for one output and one row, both of EPF_FP8_BLOCK inputs.
static float multiply_one(epf_weight_format format, const void *weights, const void *scales,
                          const void *row) {
    const float one = 1;
    epf_ffn ffn = {.dtype = EPF_FLOAT32, .format = format};
    epf_matrices matrices = {weights, scales, NULL, 1, EPF_FP8_BLOCK};
    epf_input_rows rows = {.data = row, .scales = &one, .count = 1};
    epf_block_sums sums;
    epf_cpu_ffn_kernels()->multiply(&ffn, &matrices, 0, 0, &rows, &sums);
    return sums.values[0];
}

static void check_value(int code, int at, float got, float wanted) {
    CHECK_THAT(isnan(wanted) ? isnan(got) : got == wanted, "code %#x at %d gives %a, not %a", code,
               at, got, wanted);
}

// The other weights are normal, so the code alone decides how they are all decoded.
static void every_fp8_code(void) {
    const float scale = 1;
    for (int code = 0; code < CODES; code++)
        for (int at = 0; at < EPF_FP8_BLOCK; at++) {
            uint8_t weights[EPF_FP8_BLOCK], row[EPF_FP8_BLOCK] = {0};
            memset(weights, epf_float_to_fp8(3), sizeof weights);
            weights[at] = (uint8_t)code;
            row[at] = epf_float_to_fp8(1);
            check_value(code, at, multiply_one(EPF_WEIGHTS_FP8_BLOCK, weights, &scale, row),
                        epf_fp8_to_float((uint8_t)code));
        }
}

static void every_mxfp4_code_and_scale(void) {
    static const float magnitudes[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
    for (int scale = 0; scale < CODES; scale++)
        for (int code = 0; code < 16; code++) {
            int at = (scale + code) % EPF_FP8_BLOCK;
            uint8_t weights[EPF_FP8_BLOCK / 2] = {0}, scales[EPF_FP8_BLOCK / EPF_MXFP4_BLOCK] = {0};
            float row[EPF_FP8_BLOCK] = {0};
            weights[at / 2] = (uint8_t)(code << at % 2 * 4);
            scales[at / EPF_MXFP4_BLOCK] = (uint8_t)scale;
            row[at] = 1;
            float wanted = scale == 255 ? NAN : ldexpf(magnitudes[code % 8], scale - 127);
            check_value(scale << 4 | code, at,
                        multiply_one(EPF_WEIGHTS_MXFP4, weights, scales, row),
                        code < 8 ? wanted : -wanted);
        }
}

// The bytes are moderate numbers in every format: as the top of a float, or as a scale.
static void fill(uint8_t *bytes, size_t count, int least, uint32_t seed) {
    for (size_t at = 0; at < count; at++) {
        seed = seed * 1664525u + 1013904223u;
        bytes[at] = (uint8_t)(least + (seed >> 29));
    }
}

static void check_heights(epf_weight_format format, epf_dtype dtype, int inputs) {
    static float weights[EPF_BLOCK_OUTPUTS][LONG_ROW], input[MOST_ROWS][LONG_ROW];
    static float scales[EPF_BLOCK_OUTPUTS * LONG_ROW / 4];
    fill((uint8_t *)weights, sizeof weights, 0x3a, 1);
    fill((uint8_t *)input, sizeof input, 0x3a, 2);
    fill((uint8_t *)scales, sizeof scales, format == EPF_WEIGHTS_MXFP4 ? 120 : 0x3a, 3);
    epf_ffn ffn = {.dtype = dtype, .format = format};
    epf_matrices matrices = {(char *)weights, (char *)scales, NULL, EPF_BLOCK_OUTPUTS, inputs};
    epf_input_rows rows = {(char *)input, sizeof *input, scales, LONG_ROW / EPF_FP8_BLOCK, 1, 0};
    epf_block_sums before[MOST_ROWS] = {0}, sums[MOST_ROWS];
    for (rows.count = 1; rows.count <= MOST_ROWS; rows.count++) {
        epf_cpu_ffn_kernels()->multiply(&ffn, &matrices, 0, 0, &rows, sums);
        for (int row = 0; row < rows.count - 1; row++)
            for (int at = 0; at < EPF_BLOCK_OUTPUTS; at++)
                CHECK_THAT(sums[row].values[at] == before[row].values[at],
                           "format %d, %s: row %d changes among %d", format, epf_dtype_name(dtype),
                           row, rows.count);
        memcpy(before, sums, (size_t)rows.count * sizeof *sums);
    }
}

static void every_tile_height_gives_the_same_sums(void) {
    static const epf_dtype dtypes[] = {EPF_FLOAT32, EPF_FLOAT16, EPF_BFLOAT16};
    for (size_t at = 0; at < EPF_COUNT_OF(dtypes); at++) {
        check_heights(EPF_WEIGHTS_PLAIN, dtypes[at], LONG_ROW);
        check_heights(EPF_WEIGHTS_MXFP4, dtypes[at], LONG_ROW / EPF_MXFP4_BLOCK * EPF_MXFP4_BLOCK);
    }
    check_heights(EPF_WEIGHTS_FP8_BLOCK, EPF_BFLOAT16, LONG_ROW / EPF_FP8_BLOCK * EPF_FP8_BLOCK);
}

int main(int argc, char **argv) {
    static const test_case cases[] = {CASE(every_fp8_code), CASE(every_mxfp4_code_and_scale),
                                      CASE(every_tile_height_gives_the_same_sums)};
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
