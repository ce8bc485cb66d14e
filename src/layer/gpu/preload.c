#include "convert/conversion.h"
#include "convert/counting.h"
#include "experts/activation/activation.h"
#include "gate/gpu/launch.h"
#include "group/parts.h"
#include "layer/gpu/launch.h"

epf_status epf_layer_gpu_preload(void) {
    EPF_TRY(epf_gate_cuda_preload());
    EPF_TRY(epf_convert_cuda_preload());
    EPF_TRY(epf_count_cuda_preload());
    EPF_TRY(epf_ffn_gpu_preload());
    EPF_TRY(epf_activate_gpu_preload());
    EPF_TRY(epf_cuda_exchange_preload());
    EPF_TRY(epf_gpu_preload(epf_layer_receive_kernels, EPF_ALL_SHARED_BYTES));
    return epf_gpu_preload(epf_layer_send_kernels, EPF_ALL_SHARED_BYTES);
}
