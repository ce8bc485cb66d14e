// The experts' arithmetic for one instruction set, on a block of one product's outputs.
#ifndef EPF_EXPERTS_CPU_KERNELS_H
#define EPF_EXPERTS_CPU_KERNELS_H

#include "experts/problem.h"

// Divides EPF_FP8_BLOCK, so that a block's outputs share their FP8 scales.
#define EPF_BLOCK_OUTPUTS 64

// A product's input: rows of `dtype`, or with FP8 weights, codes and their scales.
typedef struct epf_input_rows {
    const char *data;
    int64_t stride;
    const float *scales; // strides in elements
    int64_t scale_row_stride, scale_column_stride;
    int count;
} epf_input_rows;

// One row's sums for a block. Those past the matrix's last output are set, but mean nothing.
typedef struct epf_block_sums {
    _Alignas(64) float values[EPF_BLOCK_OUTPUTS];
} epf_block_sums;

typedef struct epf_ffn_kernels {
    // Gives each row's `sums`, with the bias, for the block that begins at output `first`.
    void (*multiply)(const epf_ffn *ffn, const epf_matrices *matrices, int expert, int first,
                     const epf_input_rows *rows, epf_block_sums *sums);
    // Replaces `first` with the activations. `first` has the gates and `second` the ups, or the two
    // have them in turns if interleaved. Without a gate, `first` has the ups.
    void (*activate)(const epf_ffn *ffn, epf_block_sums *first, const epf_block_sums *second);
    // Rounds the first `count` sums to `dtype`.
    void (*store)(epf_dtype dtype, const epf_block_sums *sums, int count, char *to);
} epf_ffn_kernels;

extern const epf_ffn_kernels epf_portable_ffn_kernels;
extern const epf_ffn_kernels epf_avx2_ffn_kernels;
extern const epf_ffn_kernels epf_avx512_ffn_kernels;

// Those of the instruction set in use.
const epf_ffn_kernels *epf_cpu_ffn_kernels(void);

#endif
