// A call's beginning and end, and its arguments other than arrays.
#include "native.h"

#if EPF_WITH_CUDA
#include "device/gpu.h"
#endif

#include <stdarg.h>

PyObject *epy_raise(epf_status status) {
    if (PyErr_Occurred())
        return NULL;
    // A message may have been cut short in the middle of a character.
    const char *text = epf_last_error();
    PyObject *message = PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "replace");
    if (message)
        PyErr_SetObject(epy_error_class(status), message);
    Py_XDECREF(message);
    return NULL;
}

epy_exception epy_save_exception(void) {
    epy_exception exception;
    PyErr_Fetch(&exception.type, &exception.value, &exception.traceback);
    return exception;
}

void epy_restore_exception(epy_exception exception) {
    if (exception.type)
        PyErr_Restore(exception.type, exception.value, exception.traceback);
}

bool epy_begin(epy_call *call, void *objects, size_t bytes, PyObject *const *args,
               Py_ssize_t count) {
    *call = (epy_call){0};
    Py_ssize_t wanted = (Py_ssize_t)(bytes / sizeof(PyObject *));
    if (count == wanted)
        memcpy(objects, (const void *)args, bytes);
    else
        PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", wanted, count);
    return count == wanted;
}

static bool intern_keywords(epy_keywords *keywords) {
    int count = 0;
    for (const char *name = keywords->names; *name && count < EPY_MAX_KEYWORDS; count++) {
        size_t length = strcspn(name, " ");
        keywords->interned[count] = PyUnicode_FromStringAndSize(name, (Py_ssize_t)length);
        if (!keywords->interned[count])
            return false;
        PyUnicode_InternInPlace(&keywords->interned[count]);
        name += length + (name[length] == ' ');
    }
    keywords->count = count;
    return true;
}

// Names in Python source are interned, so their addresses nearly always match. Gives -1 for none.
static int find_keyword(const epy_keywords *keywords, PyObject *name) {
    for (int at = 0; at < keywords->count; at++)
        if (keywords->interned[at] == name)
            return at;
    for (int at = 0; at < keywords->count; at++)
        if (PyUnicode_Compare(keywords->interned[at], name) == 0)
            return at;
    return -1;
}

bool epy_begin_keywords(epy_call *call, void *objects, size_t bytes, epy_keywords *keywords,
                        PyObject *const *args, Py_ssize_t count, PyObject *kwnames) {
    if (!keywords->count && !intern_keywords(keywords))
        return false;
    size_t keyword_bytes = (size_t)keywords->count * sizeof(PyObject *);
    if (!epy_begin(call, objects, bytes - keyword_bytes, args, count))
        return false;
    PyObject *values[EPY_MAX_KEYWORDS];
    for (int at = 0; at < keywords->count; at++)
        values[at] = Py_None;
    Py_ssize_t given = kwnames ? PyTuple_Size(kwnames) : 0;
    for (Py_ssize_t at = 0; at < given; at++) {
        PyObject *name = PyTuple_GetItem(kwnames, at);
        int field = find_keyword(keywords, name);
        if (field < 0) {
            PyErr_Format(PyExc_TypeError, "got the keyword %R; expected any of: %s", name,
                         keywords->names);
            return false;
        }
        values[field] = args[count + at];
    }
    memcpy((char *)objects + bytes - keyword_bytes, (const void *)values, keyword_bytes);
    return true;
}

PyObject *epy_end(epy_call *call, epf_status status) {
    PyObject *result = NULL;
    if (!call->failed)
        result = status == EPF_OK && !PyErr_Occurred() ? Py_NewRef(Py_None) : epy_raise(status);
    Py_CLEAR(call->kept);
    return result;
}

bool epy_enter_device(epy_call *call, int *previous) {
    *previous = 0;
#if EPF_WITH_CUDA
    if (!call->failed && call->device.device_type == kDLCUDA) {
        epf_status status = epf_gpu_enter(call->device.device_id, previous);
        call->failed = status != EPF_OK && !epy_raise(status);
    }
#endif
    return !call->failed;
}

void epy_leave_device(const epy_call *call, int previous) {
#if EPF_WITH_CUDA
    if (call->device.device_type == kDLCUDA)
        epf_gpu_leave(call->device.device_id, previous);
#else
    (void)call;
    (void)previous;
#endif
}

PyObject *epy_keep(epy_call *call, PyObject *object) {
    if (object && !call->kept)
        call->kept = PyList_New(0);
    bool kept = object && call->kept && PyList_Append(call->kept, object) == 0;
    Py_XDECREF(object);
    return kept ? object : NULL;
}

void epy_fail(epy_call *call, PyObject *error_class, const char *format, ...) {
    if (call->failed)
        return;
    call->failed = true;
    va_list values;
    va_start(values, format);
    PyErr_Clear();
    PyErr_FormatV(error_class, format, values);
    va_end(values);
}

int64_t epy_integer(epy_call *call, PyObject *object, const char *name, int64_t least,
                    int64_t most) {
    if (call->failed)
        return 0;
    int overflow = 0;
    int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
    if (value == -1 && PyErr_Occurred())
        epy_fail(call, PyExc_TypeError, "%s is %R; it must be an integer", name, object);
    else if (overflow || value < least || value > most)
        epy_fail(call, epy_error_class(EPF_ERROR_ARGUMENT),
                 "%s is %R; it must be from %lld to %lld", name, object, (long long)least,
                 (long long)most);
    return call->failed ? 0 : value;
}

double epy_number(epy_call *call, PyObject *object, const char *name) {
    if (call->failed)
        return 0;
    double value = PyFloat_AsDouble(object);
    if (value == -1 && PyErr_Occurred())
        epy_fail(call, PyExc_TypeError, "%s is %R; it must be a number", name, object);
    return value;
}

bool epy_flag(epy_call *call, PyObject *object) {
    if (call->failed)
        return false;
    int truth = PyObject_IsTrue(object);
    call->failed = truth < 0;
    return truth > 0;
}

int epy_choice(epy_call *call, PyObject *object, const char *name, const char *const *choices) {
    if (call->failed)
        return 0;
    if (PyUnicode_Check(object))
        for (int at = 0; choices[at]; at++)
            if (PyUnicode_CompareWithASCIIString(object, choices[at]) == 0)
                return at;

    char list[256] = "";
    for (int at = 0; choices[at]; at++) {
        size_t used = strlen(list);
        (void)snprintf(list + used, sizeof list - used, "%s'%s'", at ? ", " : "", choices[at]);
    }
    epy_fail(call, epy_error_class(EPF_ERROR_ARGUMENT), "%s is %R; it must be one of %s", name,
             object, list);
    return 0;
}
