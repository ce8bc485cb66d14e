// The CUDA back end's table, and how its kernels are loaded.
#include "exchange/gpu/launch.h"

epf_status epf_cuda_supports_pdl(bool *can) {
    return epf_gpu_supports_pdl(epf_ht_open_kernels.kernels[0], can);
}

epf_status epf_cuda_exchange_preload(void) {
    const epf_kernel_list lists[] = {
        epf_ll_kernels,         epf_map_kernels,        epf_ht_number_kernels,
        epf_ht_open_kernels,    epf_ht_prepare_kernels, epf_ht_dispatch_kernels,
        epf_ht_combine_kernels, epf_sends_kernels,      epf_gradient_kernels,
        epf_network_kernels,    epf_ll_whole_kernels,
    };
    for (size_t at = 0; at < EPF_COUNT_OF(lists); at++)
        EPF_TRY(epf_gpu_preload(lists[at], EPF_ALL_SHARED_BYTES));
    return EPF_OK;
}

const epf_exchange_backend epf_cuda_exchange = {
    .refuse = epf_cuda_refuse,
    .ll_dispatch_send = epf_cuda_ll_dispatch_send,
    .ll_dispatch_receive = epf_cuda_ll_dispatch_receive,
    .ll_combine_send = epf_cuda_ll_combine_send,
    .ll_combine_receive = epf_cuda_ll_combine_receive,
    .ll_dispatch = epf_cuda_ll_dispatch,
    .ll_combine = epf_cuda_ll_combine,
    .measure = epf_cuda_measure,
    .ht_prepare = epf_cuda_ht_prepare,
    .ht_dispatch = epf_cuda_ht_dispatch,
    .ht_combine = epf_cuda_ht_combine,
    .describe_sends = epf_cuda_describe_sends,
    .collect_row_weights = epf_cuda_collect_row_weights,
    .row_gradients = epf_cuda_row_gradients,
    .identity_gradients = epf_cuda_identity_gradients,
};
