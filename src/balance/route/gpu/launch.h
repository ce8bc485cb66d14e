// The balancer's kernels, on the current device.
#ifndef EPF_BALANCE_ROUTE_GPU_LAUNCH_H
#define EPF_BALANCE_ROUTE_GPU_LAUNCH_H

#include "balance/route/rule_call.h"
#include "gate/problem.h"

EPF_BEGIN_C

// The scratch memory holds the ids that the fused kernel's blocks post, which are all -1 between
// launches, and then a row of E cursors for each block of a large batch.
#define EPF_MAX_POSTED_IDS 4096
#define EPF_ROUTE_MAX_BLOCKS 128

epf_status epf_route_cuda(const epf_balancer_call *call, void *scratch, epf_stream stream);
// One kernel where that is quicker; otherwise gating, unless `gate` is NULL, and the call above.
epf_status epf_gate_and_route_cuda(const epf_gate_problem *gate, const epf_balancer_call *call,
                                   void *scratch, epf_stream stream);
epf_status epf_end_step_cuda(const epf_balancer_memory *memory, const int32_t *gathered,
                             epf_stream stream);
epf_status epf_force_switch_cuda(const epf_balancer_memory *memory, epf_stream stream);
epf_status epf_balancer_cuda_supports_pdl(bool *supported);

// The entries of epf_rule_backend.
struct epf_step;
epf_status epf_route_fixed_cuda(const epf_rule_call *call, epf_stream stream);
epf_status epf_count_tokens_cuda(const epf_rule_call *call, epf_stream stream);
epf_status epf_solve_step_cuda(const epf_rule_call *call, epf_stream stream);
epf_status epf_map_tokens_cuda(const epf_rule_call *call, epf_stream stream);
epf_status epf_share_and_route_cuda(const epf_rule_call *call, const struct epf_step *step,
                                    epf_stream stream);

// Each loads its file's kernels, which must precede their first launch.
epf_status epf_route_cuda_preload(void);
epf_status epf_gate_and_route_cuda_preload(void);
epf_status epf_end_step_cuda_preload(void);
epf_status epf_rules_cuda_preload(void);
epf_status epf_share_cuda_preload(void);

EPF_END_C
#endif
