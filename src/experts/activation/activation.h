// The activation alone, and its gradient, for training, in which the framework runs the products.
// Only the Python package calls it.
#ifndef EPF_EXPERTS_ACTIVATION_ACTIVATION_H
#define EPF_EXPERTS_ACTIVATION_ACTIVATION_H

#include "experts/problem.h"

// All arrays are dense, and have elements of the experts' `dtype`. N is 2 * I, or I without a gate.
typedef struct epf_activation_args {
    int64_t rows;
    // One number in the back end's memory, read when the work runs and held between 0 and `rows`.
    // Rows from that one on are neither read nor written.
    const int32_t *end;
    const void *input; // [rows, N]: the first product's results
    const void *grad;  // [rows, I]: the activation's gradient; NULL in the forward pass
    void *output;      // [rows, I]: the activation; with `grad`, [rows, N]: the input's gradient
    int64_t threads;   // on the CPU; 0: all
} epf_activation_args;

// A validated call, as a back end gets it. It has at least one row and one column.
typedef struct epf_activation_pass {
    epf_dtype dtype;
    bool gated, interleaved;
    epf_gating gating;
    int64_t width; // I
    epf_activation_args args;
} epf_activation_pass;

EPF_INLINE int64_t epf_activation_rows(const epf_activation_pass *pass) {
    return epf_min(epf_max(*pass->args.end, 0), pass->args.rows);
}

EPF_BEGIN_C

// Of `experts` it reads `backend`, `dtype`, `intermediate` and the activation's fields. Any float
// dtype and any I will do. Arithmetic is fp32, and each result is rounded once. A value that equals
// a limit has a gradient, and one beyond it has none.
epf_status epf_activate(const epf_experts *experts, const epf_activation_args *args,
                        epf_stream stream);

// Each does `count` rows from row `first`, with one instruction set.
typedef void epf_row_activator(const epf_activation_pass *pass, int64_t first, int64_t count);
epf_row_activator epf_activate_portable, epf_activate_avx2, epf_activate_avx512;

void epf_activate_cpu(const epf_activation_pass *pass);
epf_status epf_activate_gpu(const epf_activation_pass *pass, epf_stream stream);
// Loads the kernels on the current device, as epf_gpu_preload explains.
epf_status epf_activate_gpu_preload(void);

EPF_END_C
#endif
