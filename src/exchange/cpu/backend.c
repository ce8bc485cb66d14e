// The CPU back end: each step runs on the calling thread, and has ended when its function returns.
#include "exchange/cpu/step_ctx.h"
#include "exchange/cpu/steps.h"

const epf_exchange_backend epf_cpu_exchange = {
    .refuse = epf_step_refuse,
    .ll_dispatch_send = epf_cpu_ll_dispatch_send,
    .ll_dispatch_receive = epf_cpu_ll_dispatch_receive,
    .ll_combine_send = epf_cpu_ll_combine_send,
    .ll_combine_receive = epf_cpu_ll_combine_receive,
    .measure = epf_cpu_measure,
    .ht_prepare = epf_cpu_ht_prepare,
    .ht_dispatch = epf_cpu_ht_dispatch,
    .ht_combine = epf_cpu_ht_combine,
    .describe_sends = epf_cpu_describe_sends,
    .collect_row_weights = epf_cpu_collect_row_weights,
    .row_gradients = epf_cpu_row_gradients,
    .identity_gradients = epf_cpu_identity_gradients,
};
