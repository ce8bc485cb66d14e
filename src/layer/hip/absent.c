// Takes the place of the files that a HIP build leaves out: the experts' kernels, the layer's, and
// the exchange's cooperative ones.
#include "layer/gpu/launch.h"
#include "layer/plan.h"

const epf_kernel_list epf_layer_receive_kernels = {0}, epf_layer_send_kernels = {0},
                      epf_ll_whole_kernels = {0};

// ---- The checks of the experts' arguments refuse before any of these. ----

static epf_status refuse_experts(void) {
    return EPF_FAIL(EPF_ERROR_UNAVAILABLE, EPF_HIP_LACKS "the experts' kernels");
}

int64_t epf_ffn_gpu_bytes(const epf_ffn *ffn) {
    (void)ffn;
    return 0;
}

epf_status epf_ffn_gpu(const epf_ffn *given, epf_stream stream) {
    (void)given, (void)stream;
    return refuse_experts();
}

epf_status epf_run_fused_layer(epf_call *call, const epf_layer_plan *layer) {
    (void)call, (void)layer;
    return refuse_experts();
}

epf_status epf_ffn_gpu_preload(void) {
    return EPF_OK;
}

void epf_ffn_force_mma(bool forced) {
    (void)forced;
}

void epf_layer_force_early_sends(bool forced) {
    (void)forced;
}

// ---- When these fail, a call runs its two halves, with the same result. ----

static epf_status refuse_one_launch(void) {
    return EPF_FAIL(EPF_ERROR_UNAVAILABLE, EPF_HIP_LACKS "calls in one launch");
}

epf_status epf_cuda_ll_dispatch(const epf_step *step, const epf_whole_dispatch *dispatch,
                                epf_stream stream) {
    (void)step, (void)dispatch, (void)stream;
    return refuse_one_launch();
}

epf_status epf_cuda_ll_combine(const epf_step *step, const epf_sum *sum, epf_stream stream) {
    (void)step, (void)sum, (void)stream;
    return refuse_one_launch();
}
