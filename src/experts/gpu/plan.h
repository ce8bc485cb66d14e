// What the GPU's feed-forward kernels share: the workspace, and the list of work in it.
#ifndef EPF_EXPERTS_GPU_PLAN_H
#define EPF_EXPERTS_GPU_PLAN_H

#include "device/gpu.h"
#include "experts/problem.h"

#define EPF_CHUNK_ROWS 128
#define EPF_TILE_OUTPUTS 256 // in the Hopper kernel

// Up to EPF_CHUNK_ROWS consecutive rows of one expert.
typedef struct __attribute__((aligned(16))) epf_chunk {
    int32_t expert;
    int32_t first, rows; // `rows` is at least 1
    int32_t nth;         // the first one's index among the expert's rows
} epf_chunk;

// list_chunks fills these, and sets the counters to zero. Chunks are in the order of rows.
typedef struct epf_ffn_plan {
    int32_t *chunk_count;
    epf_chunk *chunks;
    int32_t most_chunks;
    bool uses_wgmma;
    bool pdl; // whether launches may be programmatic dependent ones

    // These are for the Hopper kernel.
    bool reports_results; // the second product counts too, and the next kernel may start at once
    int32_t lead;         // the chunks by which the first product runs ahead of the second
    int32_t *next_tile;
    // [most_chunks]. Math warps add with release after storing a tile. Whoever reads the first
    // product's results, or the second's before the kernel has ended, polls with acquire.
    int32_t *tiles_done;

    // The first product's results, [rows, I] and dense. For FP8 weights they are FP8 codes with
    // scales [I / 128, rows], and the mma kernels first write them unquantised to `wide_hidden`.
    char *hidden, *wide_hidden;
    float *hidden_scales;
} epf_ffn_plan;

// Of a chunk, in the Hopper kernel.
EPF_INLINE int32_t epf_count_tiles(const epf_matrices *matrices) {
    return (int32_t)epf_div_up(matrices->outputs, EPF_TILE_OUTPUTS);
}

EPF_BEGIN_C

// ---- backend.c ----

// epf_ffn_gpu in parts, for a caller that lists the chunks itself. The first launches nothing, and
// sets `ffn->sms`.
epf_status epf_ffn_make_plan(epf_ffn *ffn, epf_ffn_plan *plan);
epf_status epf_ffn_multiply(const epf_ffn *given, const epf_ffn_plan *plan, epf_stream stream);

// ---- mma.cu and wgmma.cu ----

// These run once the chunks are listed. For FP8 weights, `ffn` always has FP8 rows with scales.
epf_status epf_ffn_mma(const epf_ffn *ffn, const epf_ffn_plan *plan, epf_stream stream);
extern const epf_kernel_list epf_ffn_mma_kernels;

// Hopper only, and not for MXFP4.
epf_status epf_ffn_wgmma(const epf_ffn *ffn, const epf_ffn_plan *plan, epf_stream stream);
extern const epf_kernel_list epf_ffn_wgmma_kernels;

// ---- plan.cu ----

epf_status epf_ffn_list_chunks(const epf_ffn *ffn, const epf_ffn_plan *plan, epf_stream stream);
extern const epf_kernel_list epf_ffn_plan_kernels;

// Quantises the chunks' rows of `input` [rows, width], of `ffn->dtype`, as EPF_QUANTIZE_FP8 does:
// to dense `codes`, and `scales` [width / 128, rows].
epf_status epf_ffn_quantize(const epf_ffn *ffn, const epf_ffn_plan *plan, const char *input,
                            int64_t stride, int32_t width, char *codes, float *scales,
                            epf_stream stream);

EPF_END_C
#endif
