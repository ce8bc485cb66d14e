// What the exchange's calls share. Each takes a group, a handle's shape and the handle's memory by
// position, and the rest by keyword.
//
// A call whose arguments are refused here still goes to the library, with a handle that the library
// refuses too. So it still uses up its step numbers, and the peers get an error.
#ifndef EPY_STEP_H
#define EPY_STEP_H

#include "group.h"

typedef struct epy_step_objects {
    PyObject *group, *shape, *memory;
} epy_step_objects;

typedef struct epy_step {
    epy_call call;
    PyObject *capsule;
    epy_group *group;
    epf_handle handle;
    epf_stream stream;
    epy_exception refusal;
} epy_step;

// `objects` begins with epy_step_objects.
bool epy_step_begin(epy_step *step, void *objects, size_t bytes, epy_keywords *keywords,
                    PyObject *const *args, Py_ssize_t count, PyObject *kwnames);

// Reading the arguments may have let other threads run, so only now is the group claimed.
bool epy_claim_group(epy_step *step);

// Ends a call whose receive half may be yet to come: gives what must live until then, or None.
PyObject *epy_end_open(epy_step *step, epf_status status);

// An array in the handle's layout.
epy_array epy_received(epy_step *step, PyObject *object, const char *name, unsigned rule,
                       int64_t columns);

// An array with a row for each of this rank's tokens.
epy_array epy_per_token(epy_step *step, PyObject *object, const char *name, unsigned rule,
                        int64_t columns);

epy_array epy_choice_weights(epy_step *step, PyObject *object, const char *name, unsigned flags);

epy_array epy_row_weights(epy_step *step, PyObject *object, const char *name);

#define EPY_RUN(step, status, expression)                                                          \
    do {                                                                                           \
        if (epy_claim_group(step))                                                                 \
            EPY_WAITING((step)->group, (status) = (expression));                                   \
        epy_restore_exception((step)->refusal);                                                    \
    } while (0)

#endif
