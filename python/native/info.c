// What this build and this machine have.
#include "native.h"

#include "device/gpu.h"

static PyObject *version(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    return PyUnicode_FromString(epf_version());
}

static PyObject *cpu_isa(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    return PyUnicode_FromString(epf_cpu_isa_name());
}

static PyObject *uses_hip(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    return PyBool_FromLong(EPF_WITH_HIP);
}

static PyObject *cuda_devices(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    int32_t count = 0;
    epf_status status = epf_device_count(EPF_BACKEND_CUDA, &count);
    PyObject *devices = status == EPF_OK ? PyList_New(count) : epy_raise(status);
#if EPF_WITH_CUDA
    for (int index = 0; devices && index < count; index++) {
        epf_gpu_info device;
        status = epf_gpu_describe(index, &device);
        PyObject *entry = status != EPF_OK ? epy_raise(status)
                                           : Py_BuildValue("ssin", device.name, device.target,
                                                           device.sms, device.memory_bytes);
        if (!entry || PyList_SetItem(devices, index, entry) < 0)
            Py_CLEAR(devices);
    }
#endif
    return devices;
}

// Gives each network transport's name, and why it is absent or else None.
static PyObject *transports(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    PyObject *found = PyList_New(0);
    for (epf_transport kind = EPF_TRANSPORT_MPI; found && kind <= EPF_TRANSPORT_NCCL_GIN; kind++) {
        const char *reason = epf_transport_load(kind) == EPF_OK ? NULL : epf_last_error();
        PyObject *entry = Py_BuildValue("sz", epf_transport_name(kind), reason);
        if (!entry || PyList_Append(found, entry) < 0)
            Py_CLEAR(found);
        Py_XDECREF(entry);
    }
    return found;
}

PyMethodDef epy_info_functions[] = {
    {"version", version, METH_NOARGS, NULL},
    {"cpu_isa", cpu_isa, METH_NOARGS, NULL},
    {"uses_hip", uses_hip, METH_NOARGS, NULL},
    {"cuda_devices", cuda_devices, METH_NOARGS, NULL},
    {"transports", transports, METH_NOARGS, NULL},
    {0},
};
