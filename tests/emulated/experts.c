// Takes the place of the experts' products, whose tensor-core instructions are not emulated.
#include "experts/gpu/plan.h"

const epf_kernel_list epf_ffn_mma_kernels = {0}, epf_ffn_wgmma_kernels = {0};

epf_status epf_ffn_mma(const epf_ffn *ffn, const epf_ffn_plan *plan, epf_stream stream) {
    (void)ffn, (void)plan, (void)stream;
    return EPF_FAIL(EPF_ERROR_UNAVAILABLE, "the emulated GPU has no tensor cores for the experts");
}

epf_status epf_ffn_wgmma(const epf_ffn *ffn, const epf_ffn_plan *plan, epf_stream stream) {
    return epf_ffn_mma(ffn, plan, stream);
}
