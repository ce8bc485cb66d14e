// What the runtime does not tell about contexts. Without a driver that answers, there is one.
#ifndef EPF_DEVICE_CUDA_CONTEXT_H
#define EPF_DEVICE_CUDA_CONTEXT_H

#include <stdbool.h>

bool epf_thread_has_context(void);
// Leaves this thread without a context, and gives true, unless the process has one on `device`.
bool epf_unbind_unless_open(int device);

#endif
