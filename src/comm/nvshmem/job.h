// A process belongs to one NVSHMEM job, with one symmetric heap, which all its groups share.
//
// Freeing symmetric memory and ending the job are collective and have no deadline, whereas a group
// is destroyed by each rank alone, perhaps after a peer has died. So the job lasts as long as the
// process, and a group's block is freed when a later group finds that all ranks have left it.
#ifndef EPF_COMM_NVSHMEM_JOB_H
#define EPF_COMM_NVSHMEM_JOB_H

#include "comm/transport.h"

// Collective, and it fails on all ranks if any `status` is an error. Starts the job, unless the
// ranks are one already. Gives each rank's PE, and a block of symmetric memory, not cleared.
epf_status epf_job_join(const epf_transport_ctx *ctx, epf_status status, int64_t bytes,
                        epf_stream stream, int32_t *pes, char **block);
// Local: that PE's block as this process maps it, or NULL.
char *epf_job_map(const char *block, int pe);
// Local, with none of the block's kernels running. NULL is ignored.
void epf_job_leave(const char *block);
// Local: returns once this process's puts have landed. Call it only when all PEs are known to live.
epf_status epf_job_quiet(const epf_transport_ctx *ctx, epf_stream stream);

#endif
