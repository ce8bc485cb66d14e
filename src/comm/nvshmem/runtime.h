// NVSHMEM's host calls, whose headers are C++. They are for one thread at a time.
#ifndef EPF_COMM_NVSHMEM_RUNTIME_H
#define EPF_COMM_NVSHMEM_RUNTIME_H

#include "comm/plugin.h"

EPF_BEGIN_C

typedef struct epf_unique_id {
    char bytes[128];
} epf_unique_id;

// Whether the library that was loaded can serve the device code that was linked in.
epf_status epf_runtime_check_version(const epf_transport_ctx *ctx);
// By anyone in this process.
bool epf_runtime_is_started(void);
epf_status epf_runtime_make_id(const epf_transport_ctx *ctx, epf_unique_id *id);
// Collective. The context's ranks become the PEs.
epf_status epf_runtime_start(const epf_transport_ctx *ctx, const epf_unique_id *id);
// Local. Hands the started runtime's state to this plug-in's kernels, and keeps it from ending.
epf_status epf_runtime_attach(const epf_transport_ctx *ctx);
int epf_runtime_pe(void);
int epf_runtime_pes(void);

// Collective among all PEs, with the same arguments. Memory is aligned to 256, or NULL.
char *epf_runtime_allocate(int64_t bytes);
void epf_runtime_free(char *memory);
// Local.
char *epf_runtime_map(const char *memory, int pe);

EPF_END_C
#endif
