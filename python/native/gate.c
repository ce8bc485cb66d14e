// Top-k gating.
#include "native.h"

// Fewer logits than this take the CPU less time than winning the GIL back can.
#define LOGITS_WORTH_THE_GIL 16384

epf_gate_args epy_read_gate(epy_call *call, const epy_gate_objects *in) {
    static const char *const scores[] = {"softmax", "sigmoid", "sqrt_softplus", NULL};
    static const char *const group_scores[] = {"max", "top2", NULL};
    epy_array logits = EPY_ARRAY(call, in->logits, "logits", EPY_FLOATS, EPY_ANY, EPY_ANY);
    int64_t tokens = logits.shape[0], experts = logits.shape[1];
    if (experts < 1 || experts > EPF_MAX_EXPERTS)
        epy_fail(call, epy_error_class(EPF_ERROR_ARGUMENT),
                 "logits has %lld experts; it must have from 1 to %d", (long long)experts,
                 EPF_MAX_EXPERTS);
    int64_t topk =
        epy_integer(call, in->k, "k", 1, experts < EPF_MAX_TOPK ? experts : EPF_MAX_TOPK);
    bool ids_given = epy_flag(call, in->ids_given);
    epy_array ids = {0}, weights = {0};
    if (in->ids)
        ids =
            EPY_ARRAY(call, in->ids, "ids", EPY_IDS | (ids_given ? 0 : EPY_WRITTEN), tokens, topk);
    if (in->weights)
        weights = EPY_ARRAY(call, in->weights, "weights", EPY_FLOAT32 | EPY_WRITTEN, tokens, topk);
    epy_array bias = EPY_ARRAY(call, in->bias, "bias", EPY_FLOATS | EPY_OPTIONAL, experts);
    epy_array expert_scale =
        EPY_ARRAY(call, in->expert_scale, "expert_scale", EPY_FLOATS | EPY_OPTIONAL, experts);
    epf_gate_args args = {
        .size = sizeof args,
        .backend = call->device.device_type == kDLCUDA ? EPF_BACKEND_CUDA : EPF_BACKEND_CPU,
        .experts = (int32_t)experts,
        .tokens = tokens,
        .topk = (int32_t)topk,
        .logits_dtype = logits.dtype,
        .logits = logits.data,
        .logits_stride = logits.row_stride,
        .weights = weights.data,
        .weights_stride = weights.row_stride,
        .ids = ids.data,
        .ids_stride = ids.row_stride,
        .ids_dtype = ids.dtype,
        .ids_given = ids_given,
        .score = epy_choice(call, in->score, "score", scores),
        .bias_dtype = bias.dtype,
        .bias = bias.data,
        .groups = (int32_t)epy_integer(call, in->groups, "groups", 1, experts),
        .keep_groups = (int32_t)epy_integer(call, in->keep_groups, "keep_groups", 1, experts),
        .group_score = epy_choice(call, in->group_score, "group_score", group_scores),
        .renormalize = epy_flag(call, in->renormalize),
        .epsilon = (float)epy_number(call, in->epsilon, "epsilon"),
        .min_sum = (float)epy_number(call, in->min_sum, "min_sum"),
        .scale = (float)epy_number(call, in->scale, "scale"),
        .expert_scale_dtype = expert_scale.dtype,
        .expert_scale = expert_scale.data,
    };
    // The library would read 0 as its default, 1.
    if (args.scale == 0)
        epy_fail(call, epy_error_class(EPF_ERROR_ARGUMENT), "scale is %R; it must not be 0",
                 in->scale);
    return args;
}

static PyObject *gate(PyObject *module, PyObject *const *objects, Py_ssize_t count) {
    epy_gate_objects in;
    epy_call call;
    (void)module;
    if (!epy_begin(&call, &in, sizeof in, objects, count))
        return NULL;
    epf_gate_args args = epy_read_gate(&call, &in);
    epf_stream stream = epy_stream(&call);
    int previous = 0;
    if (!epy_enter_device(&call, &previous))
        return epy_end(&call, EPF_OK);

    bool slow =
        args.backend == EPF_BACKEND_CPU && args.tokens * args.experts >= LOGITS_WORTH_THE_GIL;
    PyThreadState *thread = slow ? PyEval_SaveThread() : NULL;
    epf_status status = epf_gate(&args, stream);
    if (thread)
        PyEval_RestoreThread(thread);
    epy_leave_device(&call, previous);
    return epy_end(&call, status);
}

PyMethodDef epy_gate_functions[] = {EPY_FUNCTION(gate), {0}};
