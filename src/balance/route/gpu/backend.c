// The balancer's CUDA back end.
#include "balance/route/balancer.h"
#include "balance/route/gpu/launch.h"

static epf_status prepare(epf_balancer_memory *memory, epf_stream stream) {
    EPF_TRY(epf_gpu_fill(memory->scratch, 0xff, EPF_MAX_POSTED_IDS * sizeof(int32_t), stream));
    EPF_TRY(epf_gpu_synchronize(stream));
    EPF_TRY(epf_route_cuda_preload());
    EPF_TRY(epf_gate_and_route_cuda_preload());
    EPF_TRY(epf_balancer_cuda_supports_pdl(&memory->pdl));
    return epf_end_step_cuda_preload();
}

static epf_status set_paused(const epf_balancer_memory *memory, bool paused, epf_stream stream) {
    return epf_gpu_fill(&memory->control->paused, paused, sizeof memory->control->paused, stream);
}

const epf_balancer_backend epf_balancer_cuda = {
    .scratch_bytes = EPF_MAX_POSTED_IDS * sizeof(int32_t),
    .scratch_bytes_per_expert = EPF_ROUTE_MAX_BLOCKS * sizeof(uint32_t),
    .prepare = prepare,
    .route = epf_gate_and_route_cuda,
    .end_step = epf_end_step_cuda,
    .set_paused = set_paused,
    .force_switch = epf_force_switch_cuda,
};
