// Dispatch's receive half, whose last block also lists the experts' chunks while rows are copied.
// That saves the launch of the kernel that would otherwise list them. Weights begin to stream as
// soon as it is known which experts have rows. It is a kernel, or the end of a whole dispatch's.
#include "exchange/gpu/ll/whole.cuh"
#include "experts/gpu/list.cuh"
#include "layer/gpu/launch.h"

// An SM's share of what memory delivers until the experts' kernel asks for it.
constexpr int BLOCK_PREFETCH_BYTES = 128 << 10, LINE_BYTES = 128;

// One warp of each block calls it.
EPF_DEVICE void prefetch_weights(const epf_weight_prefetch *prefetch, const int32_t *counts,
                                 int experts) {
    auto with_rows = [&](int first) {
        return warp_ballot(first + lane_id() < experts && counts[first + lane_id()] > 0);
    };
    int chosen = 0;
    for (int first = 0; first < experts && chosen < prefetch->most_experts; first += WARP)
        chosen = min(chosen + count_lanes(with_rows(first)), prefetch->most_experts);
    if (chosen < prefetch->least_experts)
        return;
    int bytes =
        (int)epf_min(BLOCK_PREFETCH_BYTES * gridDim.y / chosen, prefetch->expert_bytes / gridDim.x);
    bytes -= bytes % LINE_BYTES;
    const char *own = prefetch->weights + blockIdx.x * bytes;
    for (int first = 0; first < experts && bytes > 0; first += WARP)
        FOR_SET_LANES (lane, with_rows(first))
            if (chosen-- > 0 && lane_id() == 0)
                prefetch_to_l2(own + (first + lane) * prefetch->expert_bytes, bytes,
                               cache_policy(true));
}

template <typename RECEIVE>
struct receive_and_list {
    RECEIVE receive;
    const epf_ffn_plan *experts;
    const epf_weight_prefetch *prefetch;

    template <warp_role ROLE>
    EPF_MEMBER void run(int warp) {
        receive.template run<ROLE>(warp);
        const recv_tables &tables = receive.tables;
        if (ROLE == PROTOCOL && prefetch->weights)
            prefetch_weights(prefetch, tables.expert_counts, receive.step->comm.local_experts);
        if (ROLE != INDEX || !is_last_block())
            return;
        list_chunks(*experts, receive.step->comm.local_experts, [&](int expert) {
            return epf_row_range{tables.expert_starts[expert], tables.expert_counts[expert]};
        });
    }
};

template <bool ALIGNED>
EPF_KERNEL receive_rows(EPF_ARGUMENT receive_plan plan, EPF_ARGUMENT epf_step step,
                        EPF_ARGUMENT epf_receipt receipt, EPF_ARGUMENT epf_payload payload,
                        EPF_ARGUMENT epf_ffn_plan experts,
                        EPF_ARGUMENT epf_weight_prefetch prefetch) {
    run_roles(receive_and_list<ll_dispatch_receive<receive_link, ALIGNED>>{
        {{&step}, &step, &receipt, &payload, &plan}, &experts, &prefetch});
}

template <epf_dtype FORM>
EPF_KERNEL exchange_rows(EPF_ARGUMENT whole_dispatch_args args, EPF_ARGUMENT epf_ffn_plan experts,
                         EPF_ARGUMENT epf_weight_prefetch prefetch) {
    run_whole_dispatch<FORM>(args, receive_and_list<whole_dispatch_receive<false>>{
                                       receive_half_of<false>(args), &experts, &prefetch});
}

// The experts take no fp32 on a GPU.
static const struct {
    const void *receives[2], *copies, *quantizes[2];
} kernels = {{(const void *)receive_rows<false>, (const void *)receive_rows<true>},
             (const void *)exchange_rows<EPF_BYTE>,
             {(const void *)exchange_rows<EPF_FLOAT16>, (const void *)exchange_rows<EPF_BFLOAT16>}};
const epf_kernel_list epf_layer_receive_kernels = EPF_KERNEL_LIST(kernels);

epf_status epf_layer_dispatch_receive(const epf_step *step, const epf_receipt *receipt,
                                      int32_t statistics_count, const epf_payload *payload,
                                      const epf_ffn_plan *experts,
                                      const epf_weight_prefetch *prefetch, epf_stream stream) {
    receive_plan plan = plan_receive(step, receipt, statistics_count, payload);
    const void *arguments[] = {&plan, step, receipt, payload, experts, prefetch};
    return epf_launch_pdl(kernels.receives[payload->aligned], step, step->blocks,
                          recv_tables_bytes(&step->comm), arguments, stream);
}

epf_status epf_layer_dispatch(const epf_step *step, const epf_whole_dispatch *dispatch,
                              const epf_ffn_plan *experts, const epf_weight_prefetch *prefetch,
                              epf_stream stream) {
    const epf_payload *sent = dispatch->sent;
    return launch_whole_dispatch(sent->quantization ? kernels.quantizes[sent->dtype == EPF_BFLOAT16]
                                                    : kernels.copies,
                                 step, dispatch, experts, prefetch, stream);
}
