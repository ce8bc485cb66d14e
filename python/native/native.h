// What the extension's files share: reading a call's arguments, and raising the library's errors.
//
// A function collects its arguments in a struct, by position or by keyword. The readers do nothing
// once one has failed, so a function reads all its arguments and then tests `call.failed` once.
#ifndef EPY_NATIVE_H
#define EPY_NATIVE_H

#include <Python.h>

#include "dlpack.h"

#include <epflow/epflow.h>

// An entry of a PyMethodDef list, for `PyObject *name(PyObject *, PyObject *const *, Py_ssize_t)`.
#define EPY_FUNCTION(name)                                                                         \
    { #name, (PyCFunction)(void (*)(void))(name), METH_FASTCALL, NULL }
// The same for a function that also takes `PyObject *kwnames`.
#define EPY_KEYWORD_FUNCTION(name)                                                                 \
    { #name, (PyCFunction)(void (*)(void))(name), METH_FASTCALL | METH_KEYWORDS, NULL }

extern PyMethodDef epy_activation_functions[];
extern PyMethodDef epy_balancer_functions[];
extern PyMethodDef epy_copier_functions[];
extern PyMethodDef epy_count_functions[];
extern PyMethodDef epy_deep_ep_functions[];
extern PyMethodDef epy_exchange_functions[];
extern PyMethodDef epy_experts_functions[];
extern PyMethodDef epy_gate_functions[];
extern PyMethodDef epy_group_functions[];
extern PyMethodDef epy_info_functions[];
extern PyMethodDef epy_layer_functions[];
extern PyMethodDef epy_planner_functions[];
extern PyMethodDef epy_rebalancer_functions[];

// The class in epflow.errors that stands for `status`. Borrowed.
PyObject *epy_error_class(epf_status status);

// Raises epf_last_error(), unless a callback has raised something already. Returns NULL.
PyObject *epy_raise(epf_status status);

typedef struct epy_exception {
    PyObject *type, *value, *traceback;
} epy_exception;

// Clears the current exception, if any, so that Python code can run. Raising it again replaces
// whatever was raised meanwhile.
epy_exception epy_save_exception(void);
void epy_restore_exception(epy_exception exception);

typedef struct epy_call {
    bool failed; // a Python exception is set
    // Every array must be on `device`, which is that of `device_owner`: the first array, unless the
    // function has set both.
    DLDevice device;
    const char *device_owner;
    const DLPackExchangeAPI *table; // of the latest array that had one
    PyObject *kept;                 // NULL, or a list of the copies and capsules that views need
} epy_call;

// Copies the arguments into `objects`, a struct of nothing but `PyObject *` fields.
bool epy_begin(epy_call *call, void *objects, size_t bytes, PyObject *const *args,
               Py_ssize_t count);

#define EPY_MAX_KEYWORDS 32

// A function's keywords, kept in a static variable. The GIL guards what the first call fills in.
typedef struct epy_keywords {
    const char *names; // those of the struct's last fields, in their order, with a space between
    int count;
    PyObject *interned[EPY_MAX_KEYWORDS];
} epy_keywords;

// epy_begin for a struct whose last fields come by keyword. One that is left out is None.
bool epy_begin_keywords(epy_call *call, void *objects, size_t bytes, epy_keywords *keywords,
                        PyObject *const *args, Py_ssize_t count, PyObject *kwnames);

// Ends a call that returns None. `status` is not looked at if a reader has failed.
PyObject *epy_end(epy_call *call, epf_status status);

// Takes over a new reference until the call ends. Gives it back borrowed, or NULL on an error.
PyObject *epy_keep(epy_call *call, PyObject *object);

// Raises, unless the call has failed already. The format is PyErr_Format's.
void epy_fail(epy_call *call, PyObject *error_class, const char *format, ...);

int64_t epy_integer(epy_call *call, PyObject *object, const char *name, int64_t least,
                    int64_t most);
double epy_number(epy_call *call, PyObject *object, const char *name);
bool epy_flag(epy_call *call, PyObject *object);
// Gives the place of a string in `choices`, which ends in NULL.
int epy_choice(epy_call *call, PyObject *object, const char *name, const char *const *choices);

// An array's rule: the element types that it may have, and any of the flags after them.
enum {
    EPY_FLOAT32 = 1 << EPF_FLOAT32,
    EPY_FLOAT16 = 1 << EPF_FLOAT16,
    EPY_BFLOAT16 = 1 << EPF_BFLOAT16,
    EPY_BYTE = 1 << EPF_BYTE, // any type of one byte
    EPY_INT32 = 1 << EPF_INT32,
    EPY_INT64 = 1 << EPF_INT64,
    EPY_BOOL = 1 << 14,    // its epf_dtype is EPF_BYTE
    EPY_FLOAT64 = 1 << 15, // has no epf_dtype
    EPY_FLOATS = EPY_FLOAT32 | EPY_FLOAT16 | EPY_BFLOAT16,
    EPY_IDS = EPY_INT32 | EPY_INT64,

    EPY_OPTIONAL = 1 << 16, // None gives an array of zeros
    EPY_WRITTEN = 1 << 17,  // unfit strides are an error, where an input would be copied
    // By default, rows must be contiguous and evenly spaced.
    EPY_DENSE = 1 << 18,  // no gaps between rows either
    EPY_STRIDED = 1 << 19 // any positive strides will do
};

#define EPY_MAX_DIMS 3
#define EPY_ANY (-1)

typedef struct epy_array {
    void *data;
    epf_dtype dtype;
    uint8_t type_code; // DLPack's, which tells the types of one byte apart
    int64_t shape[EPY_MAX_DIMS];
    int64_t strides[EPY_MAX_DIMS]; // in elements; 0 along a dimension of one element or none
    int64_t row_stride;            // of the array seen as a matrix; 0 if there is only one row
} epy_array;

// Views a tensor or NumPy array until epy_end. After the rule come its sizes, or EPY_ANY.
#define EPY_ARRAY(call, object, name, rule, ...)                                                   \
    epy_view((call), (object), (name), (rule), (const int64_t[]){__VA_ARGS__},                     \
             (int)(sizeof((const int64_t[]){__VA_ARGS__}) / sizeof(int64_t)))

// With EPY_ANY for `dims`, any shape of up to EPY_MAX_DIMS dimensions will do.
epy_array epy_view(epy_call *call, PyObject *object, const char *name, unsigned rule,
                   const int64_t *shape, int dims);

// The framework's current stream on the call's device; NULL on the CPU.
epf_stream epy_stream(epy_call *call);

// For the library's calls that use the current device. After true, which a failed call never gives,
// epy_leave_device must follow.
bool epy_enter_device(epy_call *call, int *previous);
void epy_leave_device(const epy_call *call, int previous);

// Gating's arguments, which the balancer takes too.
typedef struct epy_gate_objects {
    PyObject *logits, *weights, *ids, *bias, *expert_scale, *ids_given, *k, *score, *groups,
        *keep_groups, *group_score, *renormalize, *epsilon, *min_sum, *scale;
} epy_gate_objects;

// `weights` and `ids` may be NULL, for a caller that has no use for them.
epf_gate_args epy_read_gate(epy_call *call, const epy_gate_objects *in);

// The arguments that describe a stack of experts, which a layer takes too.
typedef struct epy_experts_objects {
    PyObject *gate_up, *down, *gate_up_scales, *down_scales, *gate_up_bias, *down_bias, *format,
        *activation, *alpha, *limit, *up_offset, *interleaved;
} epy_experts_objects;

epf_experts epy_read_experts(epy_call *call, const epy_experts_objects *in, const epy_array *rows);

// It comes from `allocate(sizes, strides, byte_dtype)`, and is given back when the call ends: the
// framework's allocator keeps it for the work that is on the current stream by then.
void *epy_allocate_workspace(epy_call *call, PyObject *allocate, PyObject *byte_dtype,
                             size_t bytes);

#endif
