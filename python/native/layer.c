// The whole layer in one call.
#include "group.h"

#include "group/group.h"

// The routing is `logits` with gating's rule, or else `ids` and `weights`.
typedef struct layer_objects {
    PyObject *group, *x, *out, *logits, *ids, *weights, *addend, *statistics, *gathered;
    PyObject *bias, *expert_scale, *k, *score, *groups, *keep_groups, *group_score, *renormalize,
        *epsilon, *min_sum, *scale;
    epy_experts_objects experts;
    PyObject *low_latency, *invariant, *fp8_combine, *capacity, *tag, *sms, *allocate, *byte_dtype;
} layer_objects;

// The arguments, and all that they point to.
typedef struct layer_call {
    epf_layer_args args;
    epf_experts experts;
    epf_gate_args gate;
    epf_routing routing;
    epf_receipt receipt;
} layer_call;

static void read_gate(epy_call *call, const layer_objects *in, layer_call *layer) {
    const epy_gate_objects gate = {.logits = in->logits,
                                   .bias = in->bias,
                                   .expert_scale = in->expert_scale,
                                   .ids_given = Py_False,
                                   .k = in->k,
                                   .score = in->score,
                                   .groups = in->groups,
                                   .keep_groups = in->keep_groups,
                                   .group_score = in->group_score,
                                   .renormalize = in->renormalize,
                                   .epsilon = in->epsilon,
                                   .min_sum = in->min_sum,
                                   .scale = in->scale};
    layer->gate = epy_read_gate(call, &gate);
    layer->args.gate = &layer->gate;
    if (layer->gate.tokens != layer->args.tokens)
        epy_fail(call, epy_error_class(EPF_ERROR_ARGUMENT),
                 "logits has %lld rows; it must have one for each of the %lld tokens",
                 (long long)layer->gate.tokens, (long long)layer->args.tokens);
}

static void read_choices(epy_call *call, const layer_objects *in, layer_call *layer) {
    const int64_t tokens = layer->args.tokens;
    const int64_t topk = epy_integer(call, in->k, "k", 1, EPF_MAX_TOPK);
    epy_array ids = EPY_ARRAY(call, in->ids, "ids", EPY_IDS, tokens, topk);
    epy_array weights = EPY_ARRAY(call, in->weights, "weights", EPY_FLOAT32, tokens, topk);
    layer->args.topk = (int32_t)topk;
    layer->routing.ids = ids.data;
    layer->routing.ids_stride = ids.row_stride;
    layer->routing.ids_dtype = ids.dtype;
    layer->routing.weights = weights.data;
    layer->routing.weights_stride = weights.row_stride;
}

static void read_statistics(epy_call *call, const layer_objects *in, int ranks, layer_call *layer) {
    epy_array own = EPY_ARRAY(call, in->statistics, "statistics", EPY_INT32, EPY_ANY);
    epy_array all = EPY_ARRAY(call, in->gathered, "the gathered statistics",
                              EPY_INT32 | EPY_WRITTEN | EPY_DENSE, ranks, own.shape[0]);
    layer->routing.statistics = own.data;
    layer->routing.statistics_count = (int32_t)epf_min(own.shape[0], INT32_MAX);
    layer->receipt = (epf_receipt){.size = sizeof layer->receipt, .statistics = all.data};
    layer->args.receipt = &layer->receipt;
}

static void read_layer(epy_call *call, const layer_objects *in, int ranks, layer_call *layer) {
    epy_array x = EPY_ARRAY(call, in->x, "x", EPY_FLOATS, EPY_ANY, EPY_ANY);
    const unsigned dtype = 1U << x.dtype;
    const int64_t tokens = x.shape[0], hidden = x.shape[1];
    epy_array out = EPY_ARRAY(call, in->out, "out", dtype | EPY_WRITTEN, tokens, hidden);
    epy_array addend = EPY_ARRAY(call, in->addend, "the shared expert's result",
                                 dtype | EPY_OPTIONAL, tokens, hidden);
    layer->experts = epy_read_experts(call, &in->experts, &x);
    layer->routing = (epf_routing){.size = sizeof layer->routing};
    layer->args = (epf_layer_args){
        .size = sizeof layer->args,
        .experts = &layer->experts,
        .tokens = tokens,
        .input = x.data,
        .input_stride = x.row_stride,
        .output = out.data,
        .output_stride = out.row_stride,
        .addend = addend.data,
        .addend_stride = addend.row_stride,
        .routing = &layer->routing,
        .tag = (uint64_t)epy_integer(call, in->tag, "tag", 0, INT64_MAX),
        // It decides which steps a refusal uses up, so no failed reader may hide it.
        .regime = in->low_latency == Py_True ? EPF_LOW_LATENCY : EPF_HIGH_THROUGHPUT,
        .reduction = in->invariant == Py_True ? EPF_REDUCE_INVARIANT : EPF_REDUCE_AT_EXPERTS,
        .combine_flags = in->fp8_combine == Py_True ? EPF_COMBINE_FP8 : 0,
        .capacity = epy_integer(call, in->capacity, "capacity", 0, INT32_MAX),
        .sms = epy_integer(call, in->sms, "sms", 0, INT32_MAX),
    };
    (in->logits == Py_None ? read_choices : read_gate)(call, in, layer);
    if (in->statistics != Py_None)
        read_statistics(call, in, ranks, layer);
}

// Arguments that are refused here still go to the library, without experts, so that it uses up the
// call's steps and the peers get an error.
static PyObject *layer(PyObject *module, PyObject *const *objects, Py_ssize_t count) {
    layer_objects in;
    layer_call made;
    epy_call call;
    (void)module;
    epy_group *group =
        epy_begin(&call, &in, sizeof in, objects, count) ? epy_group_of(in.group) : NULL;
    if (!group)
        return NULL;
    call.device = group->device;
    call.device_owner = "the group";
    read_layer(&call, &in, group->info.ranks, &made);
    // Python code may have run, so another thread may have closed the group or be using it.
    call.failed = call.failed || !epy_group_of(in.group);
    // If the library gives no size, the call itself fails for the same reason.
    epf_layer_args *args = &made.args;
    if (!call.failed && epf_layer_bytes(group->group, args, &args->workspace_bytes) == EPF_OK)
        args->workspace =
            epy_allocate_workspace(&call, in.allocate, in.byte_dtype, args->workspace_bytes);

    const bool refused = call.failed;
    epy_exception refusal = epy_save_exception();
    call.failed = false;
    epf_stream stream = epy_stream(&call);
    call.failed = call.failed || !epy_idle_group_of(in.group);
    if (refused)
        args->experts = NULL;
    epf_status status = EPF_OK;
    if (!call.failed)
        EPY_WAITING(group, status = epf_layer(group->group, args, stream));
    epy_restore_exception(refusal);
    call.failed = call.failed || refused;
    // CUDA's errors come late. Raising one here leaves no step half done.
    if (status == EPF_OK && !call.failed && !PyErr_Occurred())
        status = epy_group_poll(group);
    return epy_end(&call, status);
}

static PyObject *shares_gpu(PyObject *module, PyObject *capsule) {
    (void)module;
    const epy_group *group = epy_group_of(capsule);
    return group ? PyBool_FromLong(group->group->shares_gpu) : NULL;
}

PyMethodDef epy_layer_functions[] = {
    EPY_FUNCTION(layer), {"shares_gpu", shares_gpu, METH_O, NULL}, {0}};
