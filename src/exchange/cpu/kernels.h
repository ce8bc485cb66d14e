// Arithmetic on rows. Every instruction set gives the same bits.
#ifndef EPF_EXCHANGE_CPU_KERNELS_H
#define EPF_EXCHANGE_CPU_KERNELS_H

#include "core/fp8.h"
#include "exchange/row_ref.h"

// Which NaN an fp32 sum keeps depends on the instruction, so it is stored as the one CUDA makes.
#define EPF_NAN_32 0x7fffffffu
// A dot product keeps this many partial sums, element i going to sum i % EPF_DOT_LANES.
#define EPF_DOT_LANES 64

// The first three work on the elements from `begin` up to `end`.
typedef struct epf_row_kernels {
    // The sum of `count` rows, as epf_sum describes it. `output` may be one of them.
    void (*sum)(epf_dtype dtype, const epf_weighted_row *rows, int count, char *output,
                int64_t begin, int64_t end);
    // `begin` starts a block. Each block's scale is stored as epf_store_block_scale does.
    void (*quantize)(epf_dtype dtype, epf_quantization quantization, const char *row,
                     uint8_t *codes, char *scales, int64_t begin, int64_t end);
    // Adds the products to `lanes` [EPF_DOT_LANES]; `begin` is a multiple of that.
    void (*dot)(epf_dtype dtype, const char *left, const char *right, float *lanes, int64_t begin,
                int64_t end);
    // Copies past the caches, where the instruction set can. Other threads may see the bytes only
    // after epf_end_streaming, whatever is released meanwhile.
    void (*stream)(char *to, const char *from, int64_t bytes);
} epf_row_kernels;

extern const epf_row_kernels epf_portable_row_kernels;
extern const epf_row_kernels epf_avx2_row_kernels;
extern const epf_row_kernels epf_avx512_row_kernels;

// Those of the instruction set in use.
const epf_row_kernels *epf_cpu_row_kernels(void);

void epf_end_streaming(void);
float epf_dot_rows(epf_dtype dtype, const char *left, const char *right, int64_t hidden);

// Gives the block's multiplier.
static inline float epf_store_block_scale(epf_quantization quantization, float amax, char *scales,
                                          int64_t block) {
    epf_fp8_scale scale = epf_fp8_block_scale(amax, quantization != EPF_QUANTIZE_FP8);
    if (quantization == EPF_QUANTIZE_FP8_UE8M0)
        ((uint8_t *)scales)[block] = epf_ue8m0(scale.stored);
    else
        ((float *)scales)[block] = scale.stored;
    return scale.multiplier;
}

// Calls an inlined function with `dtype` as a constant first argument, so that each float type gets
// its own loops.
#define EPF_SPECIALIZED static inline __attribute__((always_inline))
#define EPF_FOR_DTYPE(dtype, function, ...)                                                        \
    ((dtype) == EPF_BFLOAT16  ? function(EPF_BFLOAT16, __VA_ARGS__)                                \
     : (dtype) == EPF_FLOAT16 ? function(EPF_FLOAT16, __VA_ARGS__)                                 \
                              : function(EPF_FLOAT32, __VA_ARGS__))

// Makes a table of the file's sum_as, quantize_as, dot_as and stream.
#define EPF_DEFINE_ROW_KERNELS(table)                                                              \
    static void sum(epf_dtype dtype, const epf_weighted_row *rows, int count, char *output,        \
                    int64_t begin, int64_t end) {                                                  \
        EPF_FOR_DTYPE(dtype, sum_as, rows, count, output, begin, end);                             \
    }                                                                                              \
    static void quantize(epf_dtype dtype, epf_quantization quantization, const char *row,          \
                         uint8_t *codes, char *scales, int64_t begin, int64_t end) {               \
        EPF_FOR_DTYPE(dtype, quantize_as, quantization, row, codes, scales, begin, end);           \
    }                                                                                              \
    static void dot(epf_dtype dtype, const char *left, const char *right, float *lanes,            \
                    int64_t begin, int64_t end) {                                                  \
        EPF_FOR_DTYPE(dtype, dot_as, left, right, lanes, begin, end);                              \
    }                                                                                              \
    const epf_row_kernels table = {sum, quantize, dot, stream}

#endif
