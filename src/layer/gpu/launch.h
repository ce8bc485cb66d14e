// The layer's own low-latency kernels: the exchange's phases, joined to the experts' plan.
#ifndef EPF_LAYER_GPU_LAUNCH_H
#define EPF_LAYER_GPU_LAUNCH_H

#include "exchange/gpu/launch.h"
#include "experts/gpu/plan.h"

// Combine's sends that begin while the experts still run.
typedef struct epf_early_sends {
    int32_t blocks;      // 0: there are none
    int32_t chunk_tiles; // of both products
    // [blocks]. Each block has sent those of its tokens whose rows all lie below this one. The
    // kernel that sends the rest reads it once theirs has ended.
    int32_t *sent_rows;
    bool forced; // a chunk at a time, and all but the last, even once the experts have ended
} epf_early_sends;

// Dispatch asks the cache for the start of the first product's weights, of the first experts that
// have rows. With fewer than would occupy most SMs, that only slows the launch of their kernel.
typedef struct epf_weight_prefetch {
    const char *weights; // NULL: none
    int64_t expert_bytes;
    int32_t least_experts, most_experts;
} epf_weight_prefetch;

EPF_BEGIN_C

// Dispatch's receive half, which also lists the experts' chunks.
epf_status epf_layer_dispatch_receive(const epf_step *step, const epf_receipt *receipt,
                                      int32_t statistics_count, const epf_payload *payload,
                                      const epf_ffn_plan *experts,
                                      const epf_weight_prefetch *prefetch, epf_stream stream);

// Both halves in one launch, as epf_exchange_backend's `ll_dispatch`.
epf_status epf_layer_dispatch(const epf_step *step, const epf_whole_dispatch *dispatch,
                              const epf_ffn_plan *experts, const epf_weight_prefetch *prefetch,
                              epf_stream stream);

// Combine's send half, directly after the experts' kernel, whose plan `reports_results`.
epf_status epf_layer_combine_send(const epf_step *step, const epf_sum *sum,
                                  const epf_ffn_plan *experts, const epf_early_sends *early,
                                  epf_stream stream);

extern const epf_kernel_list epf_layer_receive_kernels, epf_layer_send_kernels;

EPF_END_C
#endif
