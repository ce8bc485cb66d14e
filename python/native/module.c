// The module epflow._native. python/epflow/_native.pyi lists its functions.
#include "native.h"

static PyMethodDef *const function_lists[] = {
    epy_activation_functions, epy_balancer_functions, epy_copier_functions,  epy_count_functions,
    epy_deep_ep_functions,    epy_exchange_functions, epy_experts_functions, epy_gate_functions,
    epy_group_functions,      epy_info_functions,     epy_layer_functions,   epy_planner_functions,
    epy_rebalancer_functions,
};

// epflow.errors.BY_STATUS: a tuple whose first entry, at EPF_OK's place, is the base class.
static PyObject *error_classes;

PyObject *epy_error_class(epf_status status) {
    bool known = (Py_ssize_t)status < PyTuple_Size(error_classes);
    return PyTuple_GetItem(error_classes, known ? (Py_ssize_t)status : 0);
}

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "epflow._native", .m_size = -1};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *errors = PyImport_ImportModule("epflow.errors");
    error_classes = errors ? PyObject_GetAttrString(errors, "BY_STATUS") : NULL;
    Py_XDECREF(errors);
    PyObject *module = error_classes ? PyModule_Create(&definition) : NULL;
    for (size_t at = 0; module && at < sizeof function_lists / sizeof(PyMethodDef *); at++)
        if (PyModule_AddFunctions(module, function_lists[at]) < 0)
            Py_CLEAR(module);
    return module;
}
