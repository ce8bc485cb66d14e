// Combine's rows as FP8. Every float type holds a code exactly, so the usual row kernels do the
// sums.
#include "exchange/cpu/rows.h"

#include <pthread.h>

// A multiple of EPF_FP8_BLOCK that stays in the nearest cache.
#define CHUNK 512
#define CODES 256

void epf_quantize_sum(const epf_sum *sum, const epf_sum_terms *terms, char *to) {
    _Alignas(64) char chunk[CHUNK * sizeof(float)];
    const epf_row_kernels *kernels = epf_cpu_row_kernels();
    float *scales = (float *)(to + epf_sum_scales_offset(sum));
    epf_weighted_row rows[EPF_MAX_TOPK];
    for (int64_t first = 0; first < sum->hidden; first += CHUNK) {
        int64_t length = epf_min(sum->hidden - first, CHUNK);
        int64_t offset = first * epf_dtype_bytes(sum->dtype);
        for (int at = 0; at < terms->count; at++)
            rows[at] = (epf_weighted_row){terms->rows[at].data + offset, terms->rows[at].weight};
        if (!sum->invariant)
            kernels->sum(sum->dtype, rows, terms->count, chunk, 0, length);
        kernels->quantize(
            sum->dtype, EPF_QUANTIZE_FP8, sum->invariant ? terms->rows[0].data + offset : chunk,
            (uint8_t *)to + first, (char *)(scales + first / EPF_FP8_BLOCK), 0, length);
    }
}

static struct {
    float fp32[CODES];
    uint16_t fp16[CODES], bf16[CODES];
} code_values;

static void fill_code_values(void) {
    for (int code = 0; code < CODES; code++) {
        float value = code_values.fp32[code] = epf_fp8_to_float((uint8_t)code);
        epf_store_float(code_values.fp16, EPF_FLOAT16, code, value);
        epf_store_float(code_values.bf16, EPF_BFLOAT16, code, value);
    }
}

typedef union wide_block {
    float fp32[EPF_FP8_BLOCK];
    uint16_t halves[EPF_FP8_BLOCK];
} wide_block;

static void widen(epf_dtype dtype, const uint8_t *codes, int64_t length, wide_block *block) {
    const uint16_t *halves = dtype == EPF_FLOAT16 ? code_values.fp16 : code_values.bf16;
    if (dtype == EPF_FLOAT32)
        for (int64_t at = 0; at < length; at++)
            block->fp32[at] = code_values.fp32[codes[at]];
    else
        for (int64_t at = 0; at < length; at++)
            block->halves[at] = halves[codes[at]];
}

void epf_sum_quantized(const epf_sum *sum, const epf_sum_terms *terms, uint64_t quantized,
                       char *output) {
    static pthread_once_t filled = PTHREAD_ONCE_INIT;
    pthread_once(&filled, fill_code_values);
    const epf_row_kernels *kernels = epf_cpu_row_kernels();
    _Alignas(64) wide_block blocks[EPF_COUNT_OF(terms->rows)];
    epf_weighted_row rows[EPF_COUNT_OF(terms->rows)];
    for (int64_t first = 0; first < sum->hidden; first += EPF_FP8_BLOCK) {
        int64_t length = epf_min(sum->hidden - first, EPF_FP8_BLOCK);
        int64_t offset = first * epf_dtype_bytes(sum->dtype);
        for (int at = 0; at < terms->count; at++) {
            epf_weighted_row term = terms->rows[at];
            if (!(quantized >> at & 1)) {
                rows[at] = (epf_weighted_row){term.data + offset, term.weight};
                continue;
            }
            const float *scales = (const float *)(term.data + epf_sum_scales_offset(sum));
            widen(sum->dtype, (const uint8_t *)term.data + first, length, &blocks[at]);
            rows[at] = (epf_weighted_row){(const char *)&blocks[at],
                                          term.weight * scales[first / EPF_FP8_BLOCK]};
        }
        kernels->sum(sum->dtype, rows, terms->count, output + offset, 0, length);
    }
}
