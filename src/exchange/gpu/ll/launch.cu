// The low-latency kernels for ranks that map each other's segments, and their launches.
#include "exchange/gpu/ll/combine_receive.cuh"
#include "exchange/gpu/ll/combine_send.cuh"
#include "exchange/gpu/ll/dispatch_receive.cuh"
#include "exchange/gpu/ll/dispatch_send.cuh"

template <epf_dtype FORM, bool ALIGNED>
EPF_KERNEL send_rows(EPF_ARGUMENT send_plan plan, EPF_ARGUMENT epf_step step,
                     EPF_ARGUMENT epf_routing routing, EPF_ARGUMENT epf_payload payload) {
    run_roles(
        ll_dispatch_send<send_link, FORM, ALIGNED>{{&step}, &step, &routing, &payload, &plan});
}

template <bool ALIGNED>
EPF_KERNEL receive_rows(EPF_ARGUMENT receive_plan plan, EPF_ARGUMENT epf_step step,
                        EPF_ARGUMENT epf_receipt receipt, EPF_ARGUMENT epf_payload payload) {
    run_roles(
        ll_dispatch_receive<receive_link, ALIGNED>{{&step}, &step, &receipt, &payload, &plan});
}

// Without the test for rows that come by puts, this compiles to a kernel that is 0.2 us faster.
EPF_KERNEL receive_node_rows(EPF_ARGUMENT receive_plan plan, EPF_ARGUMENT epf_step step,
                             EPF_ARGUMENT epf_receipt receipt, EPF_ARGUMENT epf_payload payload) {
    run_roles(ll_dispatch_receive<receive_link, true, false, false, true>{
        {&step}, &step, &receipt, &payload, &plan});
}

template <epf_dtype DTYPE, bool ALIGNED>
EPF_KERNEL send_sums(int warp_tokens, EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_sum sum) {
    run_roles(ll_combine_send<send_link, DTYPE, ALIGNED>{{&step}, &step, &sum, warp_tokens});
}

template <epf_dtype DTYPE, bool ALIGNED>
EPF_KERNEL receive_sums(EPF_ARGUMENT token_split split, EPF_ARGUMENT epf_step step,
                        EPF_ARGUMENT epf_sum sum) {
    run_roles(ll_combine_receive<receive_link, DTYPE, ALIGNED>{{&step}, &step, &sum, split});
}

template <epf_dtype DTYPE, bool ALIGNED>
EPF_KERNEL send_fp8_sums(int warp_tokens, EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_sum sum) {
    run_roles(ll_combine_send<send_link, DTYPE, ALIGNED, true>{{&step}, &step, &sum, warp_tokens});
}

template <epf_dtype DTYPE, bool ALIGNED>
EPF_KERNEL receive_fp8_sums(EPF_ARGUMENT token_split split, EPF_ARGUMENT epf_step step,
                            EPF_ARGUMENT epf_sum sum) {
    run_roles(
        ll_combine_receive<receive_link, DTYPE, ALIGNED, SENT_AS_FP8>{{&step}, &step, &sum, split});
}

EPF_KERNEL receive_slots(EPF_ARGUMENT receive_plan plan, EPF_ARGUMENT epf_step step,
                         EPF_ARGUMENT epf_receipt receipt, EPF_ARGUMENT epf_payload payload) {
    run_roles(ll_dispatch_receive<receive_link, true, false, true>{
        {&step}, &step, &receipt, &payload, &plan});
}

EPF_KERNEL offer_results(EPF_ARGUMENT epf_step step) {
    run_roles(ll_results_ready<receive_link>{{&step}, &step});
}

template <epf_dtype DTYPE, bool ALIGNED>
EPF_KERNEL read_results(EPF_ARGUMENT token_split split, EPF_ARGUMENT epf_step step,
                        EPF_ARGUMENT epf_sum sum) {
    run_roles(
        ll_combine_receive<receive_link, DTYPE, ALIGNED, IN_PLACE>{{&step}, &step, &sum, split});
}

static const struct {
    const void *send_rows[4][2], *receive_rows[2], *send_sums[2][3][2], *receive_sums[3][3][2];
    const void *receive_node_rows, *receive_slots, *offer_results;
} kernels = {{EPF_PAYLOAD_FORMS(send_rows)},
             {(const void *)receive_rows<false>, (const void *)receive_rows<true>},
             {{EPF_FLOAT_FORMS(send_sums)}, {EPF_FLOAT_FORMS(send_fp8_sums)}},
             {{EPF_FLOAT_FORMS(receive_sums)},
              {EPF_FLOAT_FORMS(receive_fp8_sums)},
              {EPF_FLOAT_FORMS(read_results)}},
             (const void *)receive_node_rows,
             (const void *)receive_slots,
             (const void *)offer_results};
const epf_kernel_list epf_ll_kernels = {(const void *const *)&kernels,
                                        sizeof kernels / sizeof(const void *)};

epf_status epf_cuda_ll_dispatch_send(const epf_step *step, const epf_routing *given,
                                     const epf_payload *payload, epf_stream stream) {
    const epf_comm *comm = &step->comm;
    epf_routing routing = *given;
    EPF_TRY(epf_cuda_list_map(step, &routing, stream));
    send_plan plan = plan_send(step, payload);
    const void *arguments[] = {&plan, step, &routing, payload};
    return epf_launch_pdl(kernels.send_rows[epf_payload_form_index(payload)][payload->aligned],
                          step, plan.split.blocks,
                          send_link::shared_bytes(comm) + histogram_bytes(comm), arguments, stream);
}

epf_status epf_cuda_ll_dispatch_receive(const epf_step *step, const epf_receipt *receipt,
                                        int32_t statistics_count, const epf_payload *payload,
                                        epf_stream stream) {
    receive_plan plan = plan_receive(step, receipt, statistics_count, payload);
    const void *arguments[] = {&plan, step, receipt, payload};
    const void *kernel = kernels.receive_rows[payload->aligned];
    if (payload->in_place)
        kernel = kernels.receive_slots;
    else if (payload->aligned && step->comm.nodes == 1)
        kernel = kernels.receive_node_rows;
    return epf_launch_pdl(kernel, step, step->blocks, recv_tables_bytes(&step->comm), arguments,
                          stream);
}

epf_status epf_cuda_ll_combine_send(const epf_step *step, const epf_sum *sum, epf_stream stream) {
    if (sum->in_place)
        return epf_launch_pdl(kernels.offer_results, step, 1, 0, (const void *const *)&step,
                              stream);
    int warp_tokens = WARP / step->route.topk;
    const void *arguments[] = {&warp_tokens, step, sum};
    return epf_launch_pdl(
        kernels.send_sums[sum->quantized][epf_form_index(sum->dtype)][sum->aligned], step,
        step->route.max_received, send_link::shared_bytes(&step->comm), arguments, stream);
}

epf_status epf_cuda_ll_combine_receive(const epf_step *step, const epf_sum *sum,
                                       epf_stream stream) {
    token_split split = split_sums(step, sum);
    const void *arguments[] = {&split, step, sum};
    return epf_launch_pdl(
        kernels.receive_sums[form_of(sum)][epf_form_index(sum->dtype)][sum->aligned], step,
        split.blocks, 0, arguments, stream);
}
