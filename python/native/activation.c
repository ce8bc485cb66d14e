// The experts' activation alone, and its gradient.
#include "native.h"

#include "experts/activation/activation.h"

// Without `grad`, `out` gets the activation of `input`; with it, the gradient of `input`.
static PyObject *activate(PyObject *module, PyObject *const *objects, Py_ssize_t count) {
    static const char *const activations[] = {"swiglu", "geglu", "relu2", NULL};
    struct {
        PyObject *input, *grad, *offsets, *out, *activation, *alpha, *limit, *up_offset,
            *interleaved, *threads;
    } in;
    epy_call call;
    (void)module;
    if (!epy_begin(&call, &in, sizeof in, objects, count))
        return NULL;
    epy_array input = EPY_ARRAY(&call, in.input, "input", EPY_FLOATS | EPY_DENSE, EPY_ANY, EPY_ANY);
    epf_experts experts = {
        .size = sizeof experts,
        .backend = call.device.device_type == kDLCUDA ? EPF_BACKEND_CUDA : EPF_BACKEND_CPU,
        .dtype = input.dtype,
        .activation = epy_choice(&call, in.activation, "activation", activations),
        .limit = (float)epy_number(&call, in.limit, "limit"),
        .up_offset = (float)epy_number(&call, in.up_offset, "up_offset"),
        .interleaved = epy_flag(&call, in.interleaved),
    };
    if (experts.activation == EPF_ACTIVATION_SWIGLU)
        experts.alpha = (float)epy_number(&call, in.alpha, "alpha");
    const int64_t rows = input.shape[0], columns = input.shape[1];
    const int64_t parts = experts.activation == EPF_ACTIVATION_RELU2 ? 1 : 2;
    if (columns % parts || columns > INT32_MAX)
        epy_fail(
            &call, epy_error_class(EPF_ERROR_ARGUMENT),
            "input has %lld columns; their number must fit in 32 bits, and with a gate be even",
            (long long)columns);
    experts.intermediate = (int32_t)(columns / parts);

    const unsigned alike = 1U << input.dtype | EPY_DENSE;
    epy_array grad = EPY_ARRAY(&call, in.grad, "grad", alike | EPY_OPTIONAL, rows, columns / parts);
    epy_array out = EPY_ARRAY(&call, in.out, "out", alike | EPY_WRITTEN, rows,
                              in.grad == Py_None ? columns / parts : columns);
    epy_array offsets = EPY_ARRAY(&call, in.offsets, "offsets", EPY_INT32 | EPY_DENSE, EPY_ANY);
    if (offsets.shape[0] == 0)
        epy_fail(&call, epy_error_class(EPF_ERROR_ARGUMENT),
                 "offsets is empty; it must have one entry more than there are experts");
    int64_t threads = epy_integer(&call, in.threads, "threads", 0, INT32_MAX);
    epf_stream stream = epy_stream(&call);
    int previous = 0;
    if (!epy_enter_device(&call, &previous))
        return epy_end(&call, EPF_OK);

    epf_activation_args args = {.rows = rows,
                                .end = (const int32_t *)offsets.data + offsets.shape[0] - 1,
                                .input = input.data,
                                .grad = grad.data,
                                .output = out.data,
                                .threads = threads};
    PyThreadState *thread = experts.backend == EPF_BACKEND_CPU ? PyEval_SaveThread() : NULL;
    epf_status status = epf_activate(&experts, &args, stream);
    if (thread)
        PyEval_RestoreThread(thread);
    epy_leave_device(&call, previous);
    return epy_end(&call, status);
}

PyMethodDef epy_activation_functions[] = {EPY_FUNCTION(activate), {0}};
