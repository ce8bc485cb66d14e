// The process's worker threads for arithmetic on the CPU. They start when first needed, and sleep
// when idle.
#ifndef EPF_CORE_THREAD_POOL_H
#define EPF_CORE_THREAD_POOL_H

#include "core/common.h"

typedef void epf_task(const void *context, int64_t index);

// Runs `task` for each index below `count`, and returns when all have ended. It uses at most
// `threads` threads, the caller's included, and no more than the caller's affinity mask has CPUs.
// Workers take on that mask and the caller's floating-point environment.
//
// It cannot fail: the caller runs the tasks alone if another thread has the pool, or if no worker
// can be started.
void epf_run_tasks(epf_task *task, const void *context, int64_t count, int64_t threads);

#endif
