// What the CUDA back end's files give each other.
#ifndef EPF_EXCHANGE_GPU_LAUNCH_H
#define EPF_EXCHANGE_GPU_LAUNCH_H

#include "device/gpu.h"
#include "exchange/step.h"

EPF_BEGIN_C

#define EPF_BLOCK_THREADS 512
#define EPF_BLOCK_WARPS (EPF_BLOCK_THREADS / 32) // at most

// A kernel's instances, for unaligned and aligned rows, and for each dtype in the order of
// epf_form_index.
// NOLINTBEGIN(bugprone-macro-parentheses): a template takes none.
#define EPF_BOTH_ALIGNMENTS(kernel, dtype)                                                         \
    { (const void *)kernel<dtype, false>, (const void *)kernel<dtype, true> }
// NOLINTEND(bugprone-macro-parentheses)
#define EPF_FLOAT_FORMS(kernel)                                                                    \
    EPF_BOTH_ALIGNMENTS(kernel, EPF_FLOAT32), EPF_BOTH_ALIGNMENTS(kernel, EPF_FLOAT16),            \
        EPF_BOTH_ALIGNMENTS(kernel, EPF_BFLOAT16)
#define EPF_PAYLOAD_FORMS(kernel) EPF_FLOAT_FORMS(kernel), EPF_BOTH_ALIGNMENTS(kernel, EPF_BYTE)

static inline int epf_form_index(epf_dtype dtype) {
    return (int)dtype - EPF_FLOAT32;
}

static inline int epf_payload_form_index(const epf_payload *payload) {
    return epf_form_index(payload->quantization ? payload->dtype : EPF_BYTE);
}

// `blocks` is held between 1 and the step's budget.
epf_status epf_launch(const void *kernel, const epf_step *step, int64_t blocks, size_t shared_bytes,
                      const void *const *arguments, epf_stream stream);

// The same, as a programmatic dependent launch, for a kernel whose threads all begin with
// `grid_dependency_wait`. None of ours lets the next one start before its own blocks have ended, so
// the two never hold SMs together.
epf_status epf_launch_pdl(const void *kernel, const epf_step *step, int64_t blocks,
                          size_t shared_bytes, const void *const *arguments, epf_stream stream);

// The same, for a grid of `step->blocks` times `rows` blocks that wait for each other.
epf_status epf_launch_cooperative(const void *kernel, const epf_step *step, int rows,
                                  size_t shared_bytes, const void *const *arguments,
                                  epf_stream stream);

// ---- maps.cu ----

// Turns a dense map into lists in the route's scratch, and points `routing` at them.
epf_status epf_cuda_list_map(const epf_step *step, epf_routing *routing, epf_stream stream);
// Counts the routing's choices into the segment's histogram.
epf_status epf_cuda_count_choices(const epf_step *step, const epf_routing *routing,
                                  epf_stream stream);

// ---- ht/open.cu ----

// Begins a high-throughput step, and exchanges the summaries. Either pointer may be NULL.
epf_status epf_cuda_open_step(const epf_step *step, const epf_routing *routing,
                              const epf_zero_copy *zero_copy, epf_stream stream);

// The end of a measure, once it has opened.
epf_status epf_cuda_report_sizes(const epf_step *step, epf_stream stream);

// ---- ht/number.cu ----

// Fills the route's choices, and the segment's histogram.
epf_status epf_cuda_number_choices(const epf_step *step, const epf_routing *routing,
                                   epf_stream stream);

// ---- The entries of epf_exchange_backend ----

epf_status epf_cuda_refuse(const epf_step *step, epf_stream stream);
epf_status epf_cuda_ll_dispatch_send(const epf_step *step, const epf_routing *routing,
                                     const epf_payload *payload, epf_stream stream);
epf_status epf_cuda_ll_dispatch_receive(const epf_step *step, const epf_receipt *receipt,
                                        int32_t statistics_count, const epf_payload *payload,
                                        epf_stream stream);
epf_status epf_cuda_ll_combine_send(const epf_step *step, const epf_sum *sum, epf_stream stream);
epf_status epf_cuda_ll_combine_receive(const epf_step *step, const epf_sum *sum, epf_stream stream);
epf_status epf_cuda_ll_dispatch(const epf_step *step, const epf_whole_dispatch *dispatch,
                                epf_stream stream);
epf_status epf_cuda_ll_combine(const epf_step *step, const epf_sum *sum, epf_stream stream);
epf_status epf_cuda_measure(const epf_step *step, const epf_routing *routing, epf_stream stream);
epf_status epf_cuda_ht_prepare(const epf_step *step, const epf_routing *routing,
                               const epf_receipt *receipt, epf_stream stream);
epf_status epf_cuda_ht_dispatch(const epf_step *step, const epf_payload *payload,
                                epf_stream stream);
epf_status epf_cuda_ht_combine(const epf_step *step, const epf_sum *sum, epf_stream stream);
epf_status epf_cuda_describe_sends(const epf_step *step, const epf_receipt *receipt,
                                   epf_stream stream);
epf_status epf_cuda_collect_row_weights(const epf_step *step, const float *row_weights,
                                        epf_stream stream);
epf_status epf_cuda_row_gradients(const epf_step *step, const epf_gradients *gradients,
                                  epf_stream stream);
epf_status epf_cuda_identity_gradients(const epf_step *step, const epf_gradients *gradients,
                                       epf_stream stream);

extern const epf_kernel_list epf_ll_kernels, epf_ll_whole_kernels, epf_map_kernels,
    epf_ht_number_kernels, epf_ht_open_kernels, epf_ht_prepare_kernels, epf_ht_dispatch_kernels,
    epf_ht_combine_kernels, epf_sends_kernels, epf_gradient_kernels, epf_network_kernels;

EPF_END_C
#endif
