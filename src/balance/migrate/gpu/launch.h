// The rebalancer's kernels, on the current device.
#ifndef EPF_BALANCE_MIGRATE_GPU_LAUNCH_H
#define EPF_BALANCE_MIGRATE_GPU_LAUNCH_H

#include "balance/migrate/control_plane.h"

EPF_BEGIN_C

// Also the balancer's end of the step.
epf_status epf_control_end_step_cuda(const epf_control_plane *plane,
                                     const epf_balancer_memory *memory, epf_stream stream);
epf_status epf_add_cuda(void *to, const void *from, int64_t elements, epf_dtype dtype,
                        epf_stream stream);
// Must precede their first launch.
epf_status epf_migrate_cuda_preload(void);

EPF_END_C
#endif
