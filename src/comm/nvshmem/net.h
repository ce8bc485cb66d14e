// The host's side of net.cu.
#ifndef EPF_COMM_NVSHMEM_NET_H
#define EPF_COMM_NVSHMEM_NET_H

#include "device/gpu.h"

EPF_BEGIN_C

// Completes the puts of all this process's earlier kernels. It has no deadline.
epf_status epf_launch_quiet(epf_stream stream);

EPF_END_C
#endif
