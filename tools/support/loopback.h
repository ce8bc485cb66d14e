// A network transport between the threads of one process, for many ranks at little cost. It is as
// strict as any real one: a receive whose size differs from its send's ends the program.
#ifndef EPF_SUPPORT_LOOPBACK_H
#define EPF_SUPPORT_LOOPBACK_H

#include <epflow/core.h>

// From now on it stands in for every network transport of this process.
void use_loopback(epf_backend backend);

// From now on, the calling thread's receives each complete this much later, as on a slow link.
void delay_loopback_receives(int64_t nanoseconds);

#endif
