// The balancer's CUDA back end.
#include "balance/route/gpu/launch.h"
#include "balance/route/rules.h"

static epf_status prepare(epf_balancer_memory *memory, epf_stream stream) {
    EPF_TRY(epf_gpu_fill(memory->scratch, 0xff, EPF_MAX_POSTED_IDS * sizeof(int32_t), stream));
    EPF_TRY(epf_gpu_synchronize(stream));
    EPF_TRY(epf_route_cuda_preload());
    EPF_TRY(epf_gate_and_route_cuda_preload());
    EPF_TRY(epf_balancer_cuda_supports_pdl(&memory->pdl));
    EPF_TRY(epf_rules_cuda_preload());
    EPF_TRY(epf_share_cuda_preload());
    return epf_end_step_cuda_preload();
}

static epf_status set_paused(const epf_balancer_memory *memory, bool paused, epf_stream stream) {
    return epf_gpu_fill(&memory->control->paused, paused, sizeof memory->control->paused, stream);
}

static const epf_rule_backend rules = {
    .route_fixed = epf_route_fixed_cuda,
    .count = epf_count_tokens_cuda,
    .solve = epf_solve_step_cuda,
    .map = epf_map_tokens_cuda,
    .share_and_route = epf_share_and_route_cuda,
};

const epf_balancer_backend epf_balancer_cuda = {
    .scratch_bytes = EPF_MAX_POSTED_IDS * sizeof(int32_t),
    .scratch_bytes_per_expert = EPF_ROUTE_MAX_BLOCKS * sizeof(uint32_t),
    .prepare = prepare,
    .route = epf_gate_and_route_cuda,
    .end_step = epf_end_step_cuda,
    .set_paused = set_paused,
    .force_switch = epf_force_switch_cuda,
    .rules = &rules,
};
