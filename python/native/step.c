#include "step.h"

#include "group/group.h"

// epflow._core.FOR_LAYER.
#define FOR_LAYER (-(INT64_C(1) << 40))

static bool is_for_layer(PyObject *sms) {
    int overflow = 0;
    return sms && PyLong_Check(sms) && PyLong_AsLongLongAndOverflow(sms, &overflow) == FOR_LAYER;
}

// `shape` is an epflow.handle.Shape, or a list like it, or a tuple that may lack the flags.
static void read_shape(epy_call *call, const epf_group *group, PyObject *shape,
                       epf_handle *handle) {
    static const char *const names[] = {"regime",   "layout", "tokens", "topk", "alignment",
                                        "capacity", "sms",    "tag",    "flags"};
    const size_t sms_at = 6, tag_at = 7;
    int64_t values[sizeof names / sizeof *names] = {0};
    // Indexing a named tuple as a sequence would call its __getitem__, which is slow.
    bool is_tuple = PyTuple_Check(shape);
    size_t count = sizeof names / sizeof *names;
    count -= is_tuple && PyTuple_Size(shape) == (Py_ssize_t)count - 1;
    for (size_t at = 0; at < count && !call->failed; at++) {
        PyObject *item = is_tuple ? Py_XNewRef(PyTuple_GetItem(shape, (Py_ssize_t)at))
                                  : PySequence_GetItem(shape, (Py_ssize_t)at);
        call->failed = !item;
        int64_t most = at == tag_at ? INT64_MAX : INT32_MAX;
        values[at] = at == sms_at && is_for_layer(item)
                         ? epf_layer_exchange_sms(group, (epf_regime)values[0])
                         : epy_integer(call, item, names[at], 0, most);
        Py_XDECREF(item);
    }
    *handle = (epf_handle){
        .size = sizeof *handle,
        .regime = (epf_regime)values[0],
        .layout = (epf_layout)values[1],
        .tokens = values[2],
        .topk = (int32_t)values[3],
        .alignment = (int32_t)values[4],
        .capacity = values[5],
        .sms = (int32_t)values[sms_at],
        .tag = (uint64_t)values[tag_at],
        .flags = (uint64_t)values[tag_at + 1],
    };
}

bool epy_step_begin(epy_step *step, void *objects, size_t bytes, epy_keywords *keywords,
                    PyObject *const *args, Py_ssize_t count, PyObject *kwnames) {
    epy_call *call = &step->call;
    const epy_step_objects *in = objects;
    if (!epy_begin_keywords(call, objects, bytes, keywords, args, count, kwnames))
        return false;
    step->capsule = in->group;
    step->group = epy_group_of(in->group);
    if (!step->group)
        return false;
    call->device = step->group->device;
    call->device_owner = "the group";
    read_shape(call, step->group->group, in->shape, &step->handle);
    epy_array memory = EPY_ARRAY(call, in->memory, "handle",
                                 EPY_BYTE | EPY_WRITTEN | EPY_DENSE | EPY_OPTIONAL, EPY_ANY);
    step->handle.memory = memory.data;
    step->handle.memory_bytes = (size_t)memory.shape[0];
    return true;
}

bool epy_claim_group(epy_step *step) {
    step->refusal = epy_save_exception();
    bool refused = step->call.failed;
    step->call.failed = !epy_idle_group_of(step->capsule);
    step->stream = epy_stream(&step->call);
    if (step->call.failed || !epy_idle_group_of(step->capsule)) {
        step->call.failed = true;
        return false;
    }
    step->call.failed = refused;
    if (refused)
        step->handle.topk = 0;
    return true;
}

PyObject *epy_end_open(epy_step *step, epf_status status) {
    PyObject *kept = Py_XNewRef(step->call.kept);
    PyObject *result = epy_end(&step->call, status);
    if (!result || !kept) {
        Py_XDECREF(kept);
        return result;
    }
    Py_DECREF(result);
    return kept;
}

epy_array epy_received(epy_step *step, PyObject *object, const char *name, unsigned rule,
                       int64_t columns) {
    int64_t capacity = step->handle.capacity;
    if (step->handle.layout == EPF_LAYOUT_PADDED)
        return EPY_ARRAY(&step->call, object, name, rule, step->group->info.local_experts, capacity,
                         columns);
    return EPY_ARRAY(&step->call, object, name, rule, capacity, columns);
}

epy_array epy_per_token(epy_step *step, PyObject *object, const char *name, unsigned rule,
                        int64_t columns) {
    return EPY_ARRAY(&step->call, object, name, rule, step->handle.tokens, columns);
}

epy_array epy_choice_weights(epy_step *step, PyObject *object, const char *name, unsigned flags) {
    return epy_per_token(step, object, name, EPY_FLOAT32 | EPY_OPTIONAL | flags, step->handle.topk);
}

epy_array epy_row_weights(epy_step *step, PyObject *object, const char *name) {
    const unsigned rule = EPY_FLOAT32 | EPY_OPTIONAL | EPY_DENSE;
    int64_t capacity = step->handle.capacity;
    if (step->handle.layout == EPF_LAYOUT_PADDED)
        return EPY_ARRAY(&step->call, object, name, rule, step->group->info.local_experts,
                         capacity);
    if (step->handle.layout == EPF_LAYOUT_PACKED)
        return EPY_ARRAY(&step->call, object, name, rule, capacity);
    return EPY_ARRAY(&step->call, object, name, rule, capacity, step->handle.topk);
}
