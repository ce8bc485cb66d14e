// Gating on CUDA, on the current device.
#ifndef EPF_GATE_GPU_LAUNCH_H
#define EPF_GATE_GPU_LAUNCH_H

#include "gate/problem.h"

EPF_BEGIN_C

// Takes T above 0.
epf_status epf_gate_cuda(const epf_gate_problem *problem, epf_stream stream);
epf_status epf_gate_cuda_preload(void);

EPF_END_C
#endif
