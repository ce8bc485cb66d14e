// A group as Python holds it: a capsule, and the tensors that live in its arena.
#ifndef EPY_GROUP_H
#define EPY_GROUP_H

#include "native.h"

#include <stdatomic.h>

// The GIL guards every field but the two counts.
typedef struct epy_group {
    epf_group *group;
    epf_group_info info;
    DLDevice device;
    int32_t map_columns; // experts and identity experts
    // Arena tensors may die on any thread, and may outlive `close` and the capsule. `users` counts
    // them, plus one until `close`; at 0 the library's group goes. `owners` counts that group and
    // the capsule; at 0 this struct goes. Both are decremented with acquire-release ordering.
    atomic_int users, owners;
    bool closed;
    bool busy;            // a call is under way, without the GIL
    PyObject *dropped_id; // the message of an EPF_ERROR_EXPERT_ID that `check` has yet to raise
} epy_group;

// Counts one of its `users` out. Needs no GIL.
void epy_drop_user(epy_group *group);

// Gives the open group in `capsule`, or raises.
epy_group *epy_group_of(PyObject *capsule);

// The same for a call that must have the group to itself.
epy_group *epy_idle_group_of(PyObject *capsule);

// Runs `statement`, which may wait, without the GIL.
#define EPY_WAITING(group, statement)                                                              \
    do {                                                                                           \
        (group)->busy = true;                                                                      \
        PyThreadState *waiting_thread = PyEval_SaveThread();                                       \
        statement;                                                                                 \
        PyEval_RestoreThread(waiting_thread);                                                      \
        (group)->busy = false;                                                                     \
    } while (0)

// Returns an error that the group's kernels have reported. A dropped id only warns, and is left for
// `check`.
epf_status epy_group_poll(epy_group *group);

// Fills `bootstrap` with a Python function from bytes to all ranks' bytes, which stays the
// caller's. The library may then be called without the GIL; an exception stays set.
void epy_read_bootstrap(epy_call *call, PyObject *rank, PyObject *ranks, PyObject *function,
                        epf_bootstrap *bootstrap);

#endif
