// The experts' feed-forward networks.
#include "native.h"

#include "core/common.h"

#define WORKSPACE_ALIGNMENT 256
#define FP8_BLOCK 128
#define MXFP4_BLOCK 32

typedef struct feed_forward_objects {
    PyObject *rows, *offsets, *out;
    epy_experts_objects experts;
    PyObject *sms, *allocate, *byte_dtype;
} feed_forward_objects;

// A stack of matrices [outputs, inputs] must have scales of the shape that its format gives.
static const void *read_scales(epy_call *call, PyObject *object, const char *name,
                               const epf_experts *experts, int64_t outputs, int64_t inputs) {
    if (experts->format == EPF_WEIGHTS_FP8_BLOCK)
        return EPY_ARRAY(call, object, name, EPY_FLOAT32 | EPY_DENSE, experts->count,
                         epf_div_up(outputs, FP8_BLOCK), epf_div_up(inputs, FP8_BLOCK))
            .data;
    if (experts->format == EPF_WEIGHTS_MXFP4)
        return EPY_ARRAY(call, object, name, EPY_BYTE | EPY_DENSE, experts->count, outputs,
                         epf_div_up(inputs, MXFP4_BLOCK))
            .data;
    if (object != Py_None)
        epy_fail(call, epy_error_class(EPF_ERROR_ARGUMENT),
                 "%s is given, but plain weights have none", name);
    return NULL;
}

epf_experts epy_read_experts(epy_call *call, const epy_experts_objects *in, const epy_array *rows) {
    static const char *const formats[] = {"plain", "fp8", "mxfp4", NULL};
    static const char *const activations[] = {"swiglu", "geglu", "relu2", NULL};
    epf_experts experts = {
        .size = sizeof experts,
        .backend = call->device.device_type == kDLCUDA ? EPF_BACKEND_CUDA : EPF_BACKEND_CPU,
        .dtype = rows->dtype,
        .format = epy_choice(call, in->format, "format", formats),
        .activation = epy_choice(call, in->activation, "activation", activations),
        .limit = (float)epy_number(call, in->limit, "limit"),
        .up_offset = (float)epy_number(call, in->up_offset, "up_offset"),
        .interleaved = epy_flag(call, in->interleaved),
    };
    if (experts.activation == EPF_ACTIVATION_SWIGLU)
        experts.alpha = (float)epy_number(call, in->alpha, "alpha");
    const unsigned floats = 1U << rows->dtype | EPY_DENSE;
    const unsigned codes = experts.format == EPF_WEIGHTS_PLAIN ? floats : EPY_BYTE | EPY_DENSE;
    const int64_t packed = experts.format == EPF_WEIGHTS_MXFP4 ? 2 : 1;
    const int64_t hidden = rows->shape[1];

    epy_array down = EPY_ARRAY(call, in->down, "down", codes, EPY_ANY, hidden, EPY_ANY);
    const int64_t count = down.shape[0], width = down.shape[2] * packed;
    const int64_t outputs = experts.activation == EPF_ACTIVATION_RELU2 ? width : 2 * width;
    if (count > INT32_MAX || hidden > INT32_MAX || width > INT32_MAX)
        epy_fail(call, epy_error_class(EPF_ERROR_ARGUMENT), "down's sizes must fit in 32 bits");
    experts.count = (int32_t)count;
    experts.hidden = (int32_t)hidden;
    experts.intermediate = (int32_t)width;
    experts.down = down.data;
    experts.gate_up =
        EPY_ARRAY(call, in->gate_up, "gate_up", codes, count, outputs, hidden / packed).data;
    experts.gate_up_scales =
        read_scales(call, in->gate_up_scales, "gate_up_scales", &experts, outputs, hidden);
    experts.down_scales =
        read_scales(call, in->down_scales, "down_scales", &experts, hidden, width);
    experts.gate_up_bias =
        EPY_ARRAY(call, in->gate_up_bias, "gate_up_bias", floats | EPY_OPTIONAL, count, outputs)
            .data;
    experts.down_bias =
        EPY_ARRAY(call, in->down_bias, "down_bias", floats | EPY_OPTIONAL, count, hidden).data;
    return experts;
}

void *epy_allocate_workspace(epy_call *call, PyObject *allocate, PyObject *byte_dtype,
                             size_t bytes) {
    long long padded = (long long)bytes + WORKSPACE_ALIGNMENT;
    PyObject *object =
        epy_keep(call, PyObject_CallFunction(allocate, "(L)(i)O", padded, 1, byte_dtype));
    call->failed = object == NULL;
    char *start = EPY_ARRAY(call, object, "workspace", EPY_BYTE | EPY_WRITTEN, padded).data;
    return start ? start + -(uintptr_t)start % WORKSPACE_ALIGNMENT : NULL;
}

static PyObject *feed_forward(PyObject *module, PyObject *const *objects, Py_ssize_t count) {
    feed_forward_objects in;
    epy_call call;
    (void)module;
    if (!epy_begin(&call, &in, sizeof in, objects, count))
        return NULL;
    epy_array rows = EPY_ARRAY(&call, in.rows, "rows", EPY_FLOATS, EPY_ANY, EPY_ANY);
    epy_array out = EPY_ARRAY(&call, in.out, "out", 1U << rows.dtype | EPY_WRITTEN, rows.shape[0],
                              rows.shape[1]);
    epf_experts experts = epy_read_experts(&call, &in.experts, &rows);
    epy_array offsets =
        EPY_ARRAY(&call, in.offsets, "offsets", EPY_INT32 | EPY_DENSE, (int64_t)experts.count + 1);
    epf_feed_forward_args args = {
        .size = sizeof args,
        .rows = rows.shape[0],
        .expert_offsets = offsets.data,
        .input = rows.data,
        .input_stride = rows.row_stride,
        .output = out.data,
        .output_stride = out.row_stride,
        .sms = epy_integer(&call, in.sms, "sms", 0, INT32_MAX),
    };
    epf_stream stream = epy_stream(&call);
    int previous = 0;
    if (!epy_enter_device(&call, &previous))
        return epy_end(&call, EPF_OK);

    epf_status status = epf_feed_forward_bytes(&experts, args.rows, &args.workspace_bytes);
    if (status == EPF_OK)
        args.workspace =
            epy_allocate_workspace(&call, in.allocate, in.byte_dtype, args.workspace_bytes);
    if (args.workspace) {
        PyThreadState *thread = experts.backend == EPF_BACKEND_CPU ? PyEval_SaveThread() : NULL;
        status = epf_feed_forward(&experts, &args, stream);
        if (thread)
            PyEval_RestoreThread(thread);
    }
    epy_leave_device(&call, previous);
    return epy_end(&call, status);
}

PyMethodDef epy_experts_functions[] = {EPY_FUNCTION(feed_forward), {0}};
