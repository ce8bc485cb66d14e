// Arrays: viewing them through DLPack, and holding them to a rule.
#include "native.h"

#include <inttypes.h>
#include <stdarg.h>

typedef struct text {
    char chars[160];
} text;

__attribute__((format(printf, 2, 3))) static void append(text *to, const char *format, ...) {
    size_t used = strlen(to->chars);
    va_list values;
    va_start(values, format);
    // NOLINTNEXTLINE(clang-analyzer-valist.Uninitialized)
    (void)vsnprintf(to->chars + used, sizeof to->chars - used, format, values);
    va_end(values);
}

static text list_text(const int64_t *numbers, int count) {
    text result = {"["};
    for (int at = 0; at < count; at++) {
        append(&result, "%s", at ? ", " : "");
        if (numbers[at] == EPY_ANY)
            append(&result, "any");
        else
            append(&result, "%" PRId64, numbers[at]);
    }
    append(&result, "]");
    return result;
}

static text device_text(DLDevice device) {
    text result = {""};
    if (device.device_type == kDLCPU)
        append(&result, "the CPU");
    else if (device.device_type == kDLCUDA)
        append(&result, "cuda:%d", device.device_id);
    else if (device.device_type == EPY_OTHER_GPU)
        append(&result, "%s",
               EPF_WITH_HIP ? "an NVIDIA GPU, but epflow was built for AMD's"
                            : "an AMD GPU, but epflow was built without EPFLOW_HIP=ON");
    else
        append(&result, "a device of DLPack type %d", device.device_type);
    return result;
}

static const struct element {
    unsigned bit;
    epf_dtype dtype;
    uint8_t code, bits;
    const char *name;
} elements[] = {
    {EPY_FLOAT32, EPF_FLOAT32, kDLFloat, 32, "float32"},
    {EPY_FLOAT16, EPF_FLOAT16, kDLFloat, 16, "float16"},
    {EPY_BFLOAT16, EPF_BFLOAT16, kDLBfloat, 16, "bfloat16"},
    {EPY_FLOAT64, EPF_DTYPE_NONE, kDLFloat, 64, "float64"},
    {EPY_INT32, EPF_INT32, kDLInt, 32, "int32"},
    {EPY_INT64, EPF_INT64, kDLInt, 64, "int64"},
    {EPY_BOOL, EPF_BYTE, kDLBool, 8, "bool"},
    {EPY_BYTE, EPF_BYTE, kDLUInt, 8, "a one-byte type"},
    {0},
};

static epf_dtype check_dtype(epy_call *call, PyObject *object, const char *name, unsigned rule,
                             DLDataType type) {
    if (rule & EPY_BYTE && type.bits * type.lanes == 8)
        type = (DLDataType){kDLUInt, 8, 1};
    for (const struct element *at = elements; at->bit; at++)
        if (rule & at->bit && type.code == at->code && type.bits == at->bits && type.lanes == 1)
            return at->dtype;

    text wanted = {""};
    for (const struct element *at = elements; at->bit; at++)
        if (rule & at->bit)
            append(&wanted, "%s%s", wanted.chars[0] ? " or " : "", at->name);
    PyObject *dtype = PyObject_GetAttrString(object, "dtype");
    epy_fail(call, PyExc_TypeError, "%s has dtype %S; it must be %s", name, dtype ? dtype : Py_None,
             wanted.chars);
    Py_XDECREF(dtype);
    return EPF_DTYPE_NONE;
}

static void check_device(epy_call *call, const char *name, DLDevice device) {
    if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost)
        device = (DLDevice){kDLCPU, 0};
    if (!call->device_owner) {
        call->device = device;
        call->device_owner = name;
        if (device.device_type != kDLCPU && device.device_type != kDLCUDA)
            epy_fail(call, epy_error_class(EPF_ERROR_ARGUMENT),
                     "%s is on %s; it must be on the CPU or a CUDA device", name,
                     device_text(device).chars);
    } else if (device.device_type != call->device.device_type ||
               device.device_id != call->device.device_id) {
        epy_fail(call, epy_error_class(EPF_ERROR_ARGUMENT), "%s is on %s, but %s is on %s", name,
                 device_text(device).chars, call->device_owner, device_text(call->device).chars);
    }
}

static void check_shape(epy_call *call, const char *name, const DLTensor *view,
                        const int64_t *shape, int dims) {
    bool fits = view->ndim == dims;
    for (int at = 0; fits && at < dims; at++)
        fits = shape[at] == EPY_ANY || shape[at] == view->shape[at];
    if (!fits)
        epy_fail(call, epy_error_class(EPF_ERROR_ARGUMENT), "%s has shape %s; it must be %s", name,
                 list_text(view->shape, view->ndim).chars, list_text(shape, dims).chars);
}

// Fills in the array's geometry, and tells whether its strides obey the rule.
static bool read_strides(const DLTensor *view, unsigned rule, epy_array *array) {
    int last = view->ndim - 1;
    int64_t count = 1;
    for (int at = last; at >= 0; at--) {
        array->shape[at] = view->shape[at];
        array->strides[at] = view->shape[at] <= 1 ? 0 : view->strides ? view->strides[at] : count;
        count *= view->shape[at];
    }
    array->row_stride = 0;
    array->data = count && view->data ? (char *)view->data + view->byte_offset : NULL;
    if (count == 0) {
        memset(array->strides, 0, sizeof array->strides);
        return true;
    }

    int64_t expected = 1;
    for (int at = last; at >= 0; at--) {
        if (array->shape[at] == 1)
            continue;
        int64_t stride = array->strides[at];
        bool steps_rows = at < last && !array->row_stride;
        if (steps_rows)
            array->row_stride = stride;
        int64_t least = rule & EPY_STRIDED ? 1 : expected;
        bool may_exceed = rule & EPY_STRIDED || (steps_rows && !(rule & EPY_DENSE));
        if (stride < least || (stride > least && !may_exceed))
            return false;
        expected = stride * array->shape[at];
    }
    return true;
}

// Calls a function of epflow._interop.
static PyObject *interop(const char *function, PyObject *argument) {
    PyObject *module = PyImport_ImportModule("epflow._interop");
    PyObject *result = module ? PyObject_CallMethod(module, function, "(O)", argument) : NULL;
    Py_XDECREF(module);
    return result;
}

static const DLPackExchangeAPI *look_up_table(PyObject *type) {
    PyObject *capsule = PyObject_GetAttrString(type, "__dlpack_c_exchange_api__");
    const DLPackExchangeAPI *table =
        capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    Py_XDECREF(capsule);
    PyErr_Clear();
    while (table && table->major != 1)
        table = table->prev_api;
    return table && table->dltensor_from_py_object_no_sync ? table : NULL;
}

// Tables last as long as the process. The GIL guards the cache, which owns its types.
static const DLPackExchangeAPI *table_of(PyObject *object) {
    enum {
        ENTRIES = 8
    };
    static PyObject *types[ENTRIES];
    static const DLPackExchangeAPI *tables[ENTRIES];
    static unsigned next;
    PyObject *type = (PyObject *)Py_TYPE(object);
    for (int at = 0; at < ENTRIES; at++)
        if (types[at] == type)
            return tables[at];
    const DLPackExchangeAPI *table = look_up_table(type);
    unsigned at = next++ % ENTRIES;
    PyObject *evicted = types[at];
    types[at] = Py_NewRef(type);
    tables[at] = table;
    Py_XDECREF(evicted);
    return table;
}

static bool try_export(epy_call *call, PyObject *object, DLTensor *view) {
    const DLPackExchangeAPI *table = table_of(object);
    if (table) {
        call->table = table;
        return table->dltensor_from_py_object_no_sync(object, view) == 0;
    }
    // The capsule stays unconsumed, so its own destructor frees the tensor.
    PyObject *capsule = epy_keep(call, interop("export", object));
    const DLManagedTensor *managed = capsule ? PyCapsule_GetPointer(capsule, "dltensor") : NULL;
    if (managed)
        *view = managed->dl_tensor;
    return managed != NULL;
}

static bool export(epy_call *call, PyObject *object, const char *name, DLTensor *view) {
    if (object && try_export(call, object, view))
        return true;
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    // Frameworks append a C++ stack trace, which the precision cuts off.
    epy_fail(call, PyExc_TypeError, "%s must be a dense tensor or array in memory: %.100S", name,
             error ? error : Py_None);
    Py_XDECREF(type);
    Py_XDECREF(error);
    Py_XDECREF(traceback);
    return false;
}

epy_array epy_view(epy_call *call, PyObject *object, const char *name, unsigned rule,
                   const int64_t *shape, int dims) {
    const epy_array none = {0};
    DLTensor view;
    if (call->failed || (object == Py_None && rule & EPY_OPTIONAL) ||
        !export(call, object, name, &view))
        return none;
    epy_array array = {.dtype = check_dtype(call, object, name, rule, view.dtype),
                       .type_code = view.dtype.code};
    check_device(call, name, view.device);
    static const int64_t any_shape[EPY_MAX_DIMS] = {EPY_ANY, EPY_ANY, EPY_ANY};
    if (dims == EPY_ANY) {
        shape = any_shape;
        dims = view.ndim < EPY_MAX_DIMS ? view.ndim : EPY_MAX_DIMS;
    }
    check_shape(call, name, &view, shape, dims);
    if (call->failed)
        return none;
    if (read_strides(&view, rule, &array))
        return array;

    if (!(rule & EPY_WRITTEN) &&
        export(call, epy_keep(call, interop("dense_copy", object)), name, &view) &&
        view.ndim == dims && read_strides(&view, rule, &array))
        return array;
    epy_fail(call, epy_error_class(EPF_ERROR_ARGUMENT), "%s has strides %s; %s", name,
             list_text(array.strides, dims).chars,
             rule & EPY_DENSE     ? "it must be contiguous"
             : rule & EPY_STRIDED ? "they must be positive"
                                  : "its rows must be contiguous, evenly spaced and apart");
    return none;
}

epf_stream epy_stream(epy_call *call) {
    void *stream = NULL;
    if (call->failed || call->device.device_type != kDLCUDA)
        return NULL;
    // A table that does not know ROCm's streams would give the default one.
    if (call->table && !EPF_WITH_HIP) {
        call->failed = call->table->current_work_stream(kDLCUDA, call->device.device_id, &stream);
        return stream;
    }
    PyObject *device = epy_keep(call, PyLong_FromLong(call->device.device_id));
    PyObject *address = device ? epy_keep(call, interop("current_stream", device)) : NULL;
    stream = address ? PyLong_AsVoidPtr(address) : NULL;
    call->failed = PyErr_Occurred() != NULL;
    return stream;
}
