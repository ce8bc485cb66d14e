// A balancer or a rebalancer as Python holds it: a capsule, and the tensors that view its memory.
#ifndef EPY_BALANCER_H
#define EPY_BALANCER_H

#include "native.h"

#include <stdatomic.h>

typedef struct epy_balancer {
    epf_balancer *balancer;
    epf_rebalancer *rebalancer; // NULL, or the balancer's owner
    DLDevice device;
    int32_t layers, experts, ranks;
    int32_t slots, planned_slots, local_slots; // the planned ones leave out staging slots
    int32_t report_count;
    // Views may die on any thread, and may outlive `close` and the capsule. `users` counts them and
    // the calls that run without the GIL, plus one until `close`; at 0 the library's object goes.
    // `owners` counts that object and the capsule; at 0 this struct goes. Both are decremented with
    // acquire-release ordering.
    atomic_int users, owners;
    // The GIL guards these.
    bool closed;
    bool busy; // with a call that must not overlap a step or another such call
} epy_balancer;

// The fields of epf_balancer_config, but for the place among the ranks.
typedef struct epy_balancer_objects {
    PyObject *backend, *device, *layers, *experts, *identity_experts, *slots, *nodes, *ranks_alike,
        *prefer, *window, *decay, *plan, *weight_rows;
} epy_balancer_objects;
#define EPY_BALANCER_KEYWORDS                                                                      \
    "backend device layers experts identity_experts slots nodes ranks_alike prefer window decay "  \
    "plan weight_rows"

epf_balancer_config epy_read_balancer_config(epy_call *call, const epy_balancer_objects *in);

// Gives a capsule that takes over `made`'s library object, also if it fails.
PyObject *epy_wrap_balancer(const epy_balancer *made, const epf_balancer_config *config);

// epy_begin for a call whose first argument is an open balancer's capsule, and whose arrays are on
// its device. With `alone`, no other thread may be in a busy call. Gives NULL if it has raised.
epy_balancer *epy_begin_balancer(epy_call *call, void *objects, size_t bytes, PyObject *const *args,
                                 Py_ssize_t count, bool alone);

// Makes the call's next arrays the host's.
void epy_expect_host_arrays(epy_call *call);

void epy_drop_balancer(epy_balancer *self);

// Ends the call with `work`, done without the GIL unless a reader has failed.
#define EPY_RETURN_WITHOUT_GIL(call, self, alone, work)                                            \
    do {                                                                                           \
        if ((call)->failed)                                                                        \
            return epy_end((call), EPF_OK);                                                        \
        atomic_fetch_add_explicit(&(self)->users, 1, memory_order_relaxed);                        \
        (self)->busy = (self)->busy || (alone);                                                    \
        PyThreadState *released_thread = PyEval_SaveThread();                                      \
        epf_status released_status = (work);                                                       \
        PyEval_RestoreThread(released_thread);                                                     \
        (self)->busy = (self)->busy && !(alone);                                                   \
        PyObject *released_result = epy_end((call), released_status);                              \
        epy_drop_balancer(self);                                                                   \
        return released_result;                                                                    \
    } while (0)

// A DLPack capsule of `count` int32 in the balancer's memory.
PyObject *epy_view_balancer(epy_balancer *self, const int32_t *data, int64_t count);

#endif
