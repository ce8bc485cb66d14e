// Dispatch's receive half, whose last block also lists the experts' chunks while rows are copied.
// That saves the launch of the kernel that would otherwise list them.
#include "exchange/gpu/ll/dispatch_receive.cuh"
#include "experts/gpu/list.cuh"
#include "layer/gpu/launch.h"

template <bool ALIGNED>
struct receive_and_list {
    ll_dispatch_receive<receive_link, ALIGNED> receive;
    const epf_ffn_plan *experts;

    template <warp_role ROLE>
    EPF_MEMBER void run(int warp) {
        receive.template run<ROLE>(warp);
        if (ROLE != INDEX || !is_last_block())
            return;
        const recv_tables &tables = receive.tables;
        list_chunks(*experts, receive.step->comm.local_experts, [&](int expert) {
            return epf_row_range{tables.expert_starts[expert], tables.expert_counts[expert]};
        });
    }
};

template <bool ALIGNED>
EPF_KERNEL receive_rows(EPF_ARGUMENT receive_plan plan, EPF_ARGUMENT epf_step step,
                        EPF_ARGUMENT epf_receipt receipt, EPF_ARGUMENT epf_payload payload,
                        EPF_ARGUMENT epf_ffn_plan experts) {
    run_roles(receive_and_list<ALIGNED>{{{&step}, &step, &receipt, &payload, &plan}, &experts});
}

static const void *const kernels[] = {(const void *)receive_rows<false>,
                                      (const void *)receive_rows<true>};
const epf_kernel_list epf_layer_receive_kernels = EPF_KERNEL_LIST(kernels);

epf_status epf_layer_dispatch_receive(const epf_step *step, const epf_receipt *receipt,
                                      int32_t statistics_count, const epf_payload *payload,
                                      const epf_ffn_plan *experts, epf_stream stream) {
    receive_plan plan = plan_receive(step, receipt, statistics_count, payload);
    const void *arguments[] = {&plan, step, receipt, payload, experts};
    return epf_launch_pdl(kernels[payload->aligned], step, step->blocks,
                          recv_tables_bytes(&step->comm), arguments, stream);
}
