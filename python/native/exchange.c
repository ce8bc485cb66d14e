// The exchange's calls, forward and backward.
#include "step.h"

#include "core/dtype.h"

#define ROWS (EPY_FLOATS | EPY_BYTE)
#define SCALES (ROWS | EPY_INT32 | EPY_STRIDED | EPY_OPTIONAL)

static int64_t columns_of(const epy_step *step, const epy_array *array) {
    return array->shape[step->handle.layout == EPF_LAYOUT_PADDED ? 2 : 1];
}

static unsigned same_dtype(const epy_array *array) {
    return 1U << array->dtype;
}

// The same bits stand for half the value in the FNUZ form, which is gfx942's own.
static void require_same_fp8(epy_call *call, uint8_t sent, uint8_t received) {
    bool sends_fnuz = sent == kDLFloat8_e4m3fnuz;
    if (sends_fnuz ? received == kDLFloat8_e4m3fn
                   : sent == kDLFloat8_e4m3fn && received == kDLFloat8_e4m3fnuz)
        epy_fail(call, PyExc_TypeError,
                 "out has dtype float8_e4m3%s, but the rows are float8_e4m3%s",
                 sends_fnuz ? "fn" : "fnuz", sends_fnuz ? "fnuz" : "fn");
}

// Ids of bool are a dense map, and the weights then have its shape.
static epf_routing read_routing(epy_step *step, PyObject *ids_object, PyObject *weights_object,
                                PyObject *statistics_object) {
    epy_array ids = epy_per_token(step, ids_object, "ids", EPY_IDS | EPY_BOOL, EPY_ANY);
    bool dense = ids.dtype == EPF_BYTE;
    int64_t columns = dense ? step->group->map_columns : step->handle.topk;
    if (ids.shape[1] != columns)
        epy_per_token(step, ids_object, "ids", EPY_IDS | EPY_BOOL, columns); // raises
    epy_array weights =
        epy_per_token(step, weights_object, "weights", EPY_FLOAT32 | EPY_OPTIONAL, columns);
    epy_array statistics =
        EPY_ARRAY(&step->call, statistics_object, "statistics", EPY_INT32 | EPY_OPTIONAL, EPY_ANY);
    epf_routing routing = {
        .size = sizeof routing,
        .statistics = statistics.data,
        .statistics_count =
            (int32_t)(statistics.shape[0] < INT32_MAX ? statistics.shape[0] : INT32_MAX),
    };
    if (dense) {
        routing.map = ids.data;
        routing.map_stride = ids.row_stride;
        routing.probabilities = weights.data;
        routing.probabilities_stride = weights.row_stride;
    } else {
        routing.ids = ids.data;
        routing.ids_stride = ids.row_stride;
        routing.ids_dtype = ids.dtype;
        routing.weights = weights.data;
        routing.weights_stride = weights.row_stride;
    }
    return routing;
}

#define FIELD(name, rule)                                                                          \
    { #name, offsetof(epf_receipt, name), rule }

static const struct receipt_field {
    const char *name;
    size_t offset;
    unsigned rule;
} receipt_fields[] = {
    FIELD(expert_counts, EPY_INT32), FIELD(expert_offsets, EPY_INT32),
    FIELD(source_counts, EPY_INT32), FIELD(source_offsets, EPY_INT32),
    FIELD(source_ranges, EPY_INT32), FIELD(row_ranks, EPY_INT32),
    FIELD(row_tokens, EPY_INT32),    FIELD(row_weights, EPY_FLOAT32),
    FIELD(row_ids, EPY_IDS),         FIELD(statistics, EPY_INT32),
    FIELD(send_counts, EPY_INT32),   FIELD(send_offsets, EPY_INT32),
    FIELD(send_tokens, EPY_INT32),   FIELD(send_choices, EPY_INT32),
    FIELD(token_ranks, EPY_BYTE),    FIELD(token_rows, EPY_INT32),
    FIELD(node_counts, EPY_INT32),   FIELD(token_nodes, EPY_BYTE),
    FIELD(lost_choices, EPY_BYTE),   {0},
};

// `fields` is a dict of the arrays that epflow.handle has sized; `totals` comes from the user.
static epf_receipt read_receipt(epy_step *step, PyObject *fields, PyObject *totals) {
    epy_call *call = &step->call;
    epf_receipt receipt = {.size = sizeof receipt};
    PyObject *key, *value;
    for (Py_ssize_t position = 0; !call->failed && PyDict_Next(fields, &position, &key, &value);) {
        const struct receipt_field *field = receipt_fields;
        while (field->name && PyUnicode_CompareWithASCIIString(key, field->name) != 0)
            field++;
        if (!field->name) {
            epy_fail(call, PyExc_KeyError, "a receipt has no field %R", key);
            break;
        }
        epy_array array = epy_view(call, value, field->name, field->rule | EPY_WRITTEN | EPY_DENSE,
                                   NULL, EPY_ANY);
        memcpy((char *)&receipt + field->offset, (const void *)&array.data, sizeof array.data);
        if (field->rule == EPY_IDS)
            receipt.row_ids_dtype = array.dtype;
    }
    receipt.expert_totals =
        EPY_ARRAY(call, totals, "totals", EPY_INT32 | EPY_WRITTEN | EPY_OPTIONAL,
                  step->group->info.local_experts)
            .data;
    return receipt;
}

static PyObject *handle_bytes(PyObject *module, PyObject *const *objects, Py_ssize_t count,
                              PyObject *kwnames) {
    epy_step_objects in;
    static epy_keywords keywords = {.names = ""};
    epy_step step;
    size_t bytes = 0;
    (void)module;
    if (!epy_step_begin(&step, &in, sizeof in, &keywords, objects, count, kwnames))
        return NULL;
    if (step.call.failed)
        return epy_end(&step.call, EPF_OK);
    epf_status status = epf_handle_bytes(step.group->group, &step.handle, &bytes);
    Py_CLEAR(step.call.kept);
    return status == EPF_OK ? PyLong_FromSize_t(bytes) : epy_raise(status);
}

// Gives the capacity that the handle's layout needs, and each local expert's count as int32 bytes.
static PyObject *measure(PyObject *module, PyObject *const *objects, Py_ssize_t count,
                         PyObject *kwnames) {
    struct {
        epy_step_objects common;
        PyObject *ids;
    } in;
    static epy_keywords keywords = {.names = "ids"};
    epy_step step;
    (void)module;
    if (!epy_step_begin(&step, &in, sizeof in, &keywords, objects, count, kwnames))
        return NULL;
    int32_t counts[EPF_MAX_EXPERTS];
    epf_sizes sizes = {.size = sizeof sizes, .expert_counts = counts};
    epf_routing routing = read_routing(&step, in.ids, Py_None, Py_None);
    epf_status status = EPF_OK;
    EPY_RUN(&step, status,
            epf_measure(step.group->group, &step.handle, &routing, &sizes, step.stream));
    PyObject *none = epy_end(&step.call, status);
    if (!none)
        return NULL;
    Py_DECREF(none);
    int64_t capacity = step.handle.layout == EPF_LAYOUT_PADDED   ? sizes.padded
                       : step.handle.layout == EPF_LAYOUT_PACKED ? sizes.packed
                                                                 : sizes.by_token;
    Py_ssize_t bytes = step.group->info.local_experts * (Py_ssize_t)sizeof *counts;
    return Py_BuildValue("LN", (long long)capacity,
                         PyBytes_FromStringAndSize((char *)counts, bytes));
}

static PyObject *prepare(PyObject *module, PyObject *const *objects, Py_ssize_t count,
                         PyObject *kwnames) {
    struct {
        epy_step_objects common;
        PyObject *ids, *weights, *statistics, *receipt, *totals;
    } in;
    static epy_keywords keywords = {.names = "ids weights statistics receipt totals"};
    epy_step step;
    (void)module;
    if (!epy_step_begin(&step, &in, sizeof in, &keywords, objects, count, kwnames))
        return NULL;
    epf_routing routing = read_routing(&step, in.ids, in.weights, in.statistics);
    epf_receipt receipt = read_receipt(&step, in.receipt, in.totals);
    epf_status status = EPF_OK;
    EPY_RUN(&step, status,
            epf_prepare(step.group->group, &step.handle, &routing, &receipt, step.stream));
    return epy_end(&step.call, status);
}

static epy_array read_slots(epy_step *step, PyObject *object) {
    const unsigned rule = EPY_INT32 | EPY_WRITTEN | EPY_DENSE;
    int64_t capacity = step->handle.capacity;
    if (step->handle.layout == EPF_LAYOUT_PADDED)
        return EPY_ARRAY(&step->call, object, "out", rule, step->group->info.local_experts,
                         capacity);
    return EPY_ARRAY(&step->call, object, "out", rule, capacity);
}

// Without a `receipt` it is a cached dispatch: rows follow the routing that the handle holds.
static PyObject *dispatch(PyObject *module, PyObject *const *objects, Py_ssize_t count,
                          PyObject *kwnames) {
    struct {
        epy_step_objects common;
        PyObject *ids, *weights, *statistics, *receipt, *totals, *x, *scales, *out, *out_scales,
            *quantization, *wait;
    } in;
    static epy_keywords keywords = {.names = "ids weights statistics receipt totals "
                                             "x scales out out_scales quantization wait"};
    epy_step step;
    epy_call *call = &step.call;
    (void)module;
    if (!epy_step_begin(&step, &in, sizeof in, &keywords, objects, count, kwnames))
        return NULL;
    epf_dispatch_args args = {.size = sizeof args};
    epf_routing routing;
    epf_receipt receipt;
    if (in.receipt != Py_None) {
        routing = read_routing(&step, in.ids, in.weights, in.statistics);
        receipt = read_receipt(&step, in.receipt, in.totals);
        args.routing = &routing;
        args.receipt = &receipt;
    }
    args.quantization =
        (epf_quantization)epy_integer(call, in.quantization, "quantize", 0, EPF_QUANTIZE_FP8_UE8M0);
    epy_array x = epy_per_token(&step, in.x, "x", args.quantization ? EPY_FLOATS : ROWS, EPY_ANY);
    epy_array out = {0};
    if (step.handle.flags & EPF_HANDLE_IN_PLACE)
        args.output_slots = read_slots(&step, in.out).data;
    else
        out =
            epy_received(&step, in.out, "out",
                         (args.quantization ? EPY_BYTE : same_dtype(&x)) | EPY_WRITTEN, x.shape[1]);
    require_same_fp8(call, args.quantization ? kDLFloat8_e4m3fn : x.type_code, out.type_code);
    epy_array scales = epy_per_token(&step, in.scales, "scales", SCALES, EPY_ANY);
    epy_array out_scales =
        epy_received(&step, in.out_scales, "the received scales", SCALES | EPY_WRITTEN, EPY_ANY);
    bool padded = step.handle.layout == EPF_LAYOUT_PADDED;
    args.dtype = x.dtype;
    args.hidden = x.shape[1];
    args.input = x.data;
    args.input_stride = x.row_stride;
    args.output = out.data;
    args.output_stride = out.row_stride;
    args.input_scales = scales.data;
    args.input_scales_row_stride = scales.strides[0];
    args.input_scales_column_stride = scales.strides[1];
    args.scale_dtype = scales.dtype;
    args.scale_count = (int32_t)(scales.shape[1] < INT32_MAX ? scales.shape[1] : INT32_MAX);
    args.output_scales = out_scales.data;
    args.output_scales_expert_stride = padded ? out_scales.strides[0] : 0;
    args.output_scales_row_stride = out_scales.strides[padded];
    args.output_scales_column_stride = out_scales.strides[padded + 1];
    bool wait = epy_flag(call, in.wait);
    epf_status status = EPF_OK;
    EPY_RUN(&step, status,
            (wait ? epf_dispatch : epf_dispatch_send)(step.group->group, &step.handle, &args,
                                                      step.stream));
    return epy_end_open(&step, status);
}

typedef struct sum_objects {
    PyObject *rows, *weights, *identity, *weighted, *invariant;
} sum_objects;
#define SUM_KEYWORDS "rows weights identity weighted invariant"

// The modes decide how many steps a refusal uses up, so no failed reader may hide them.
static epf_reduction read_reduction(PyObject *invariant) {
    return invariant == Py_True ? EPF_REDUCE_INVARIANT : EPF_REDUCE_AT_EXPERTS;
}

static void read_sum(epy_step *step, const sum_objects *in, epf_combine_args *args) {
    epy_array weights = epy_choice_weights(step, in->weights, "weights", 0);
    epy_array identity = epy_per_token(step, in->identity, "identity",
                                       1U << args->dtype | EPY_OPTIONAL, args->hidden);
    args->size = sizeof *args;
    args->reduction = read_reduction(in->invariant);
    args->unweighted = in->weighted != Py_True;
    args->weights = weights.data;
    args->weights_stride = weights.row_stride;
    args->identity = identity.data;
    args->identity_stride = identity.row_stride;
}

// CUDA's errors come late. The end of a combine is where raising one leaves no step half done.
static epf_status poll_after(epy_step *step, epf_status status) {
    bool clean = status == EPF_OK && !step->call.failed && !PyErr_Occurred();
    return clean ? epy_group_poll(step->group) : status;
}

// Results in place come as a view of the window, which gives their dtype and length.
static epy_array read_window(epy_step *step, PyObject *object) {
    epf_window window = {.size = sizeof window};
    epy_array rows =
        EPY_ARRAY(&step->call, object, "rows", EPY_FLOATS | EPY_WRITTEN, EPY_ANY, EPY_ANY);
    if (epf_group_get_window(step->group->group, &window) != EPF_OK || rows.data != window.data ||
        rows.row_stride * epf_dtype_bytes(rows.dtype) != window.slot_bytes)
        epy_fail(&step->call, epy_error_class(EPF_ERROR_ARGUMENT),
                 "in place, rows must be a view of the whole window, as Group.window gives");
    return rows;
}

static PyObject *combine(PyObject *module, PyObject *const *objects, Py_ssize_t count,
                         PyObject *kwnames) {
    struct {
        epy_step_objects common;
        sum_objects sum;
        PyObject *first_addend, *second_addend, *topk_order, *fp8, *in_place, *out, *wait;
    } in;
    static epy_keywords keywords = {.names = SUM_KEYWORDS
                                    " first_addend second_addend topk_order fp8 in_place out wait"};
    epy_step step;
    (void)module;
    if (!epy_step_begin(&step, &in, sizeof in, &keywords, objects, count, kwnames))
        return NULL;
    bool in_place = in.in_place == Py_True;
    epy_array rows = in_place ? read_window(&step, in.sum.rows)
                              : epy_received(&step, in.sum.rows, "rows", EPY_FLOATS, EPY_ANY);
    int64_t hidden = in_place ? rows.shape[1] : columns_of(&step, &rows);
    epy_array out = epy_per_token(&step, in.out, "out", same_dtype(&rows) | EPY_WRITTEN, hidden);
    epf_combine_args args = {
        .dtype = rows.dtype,
        .hidden = hidden,
        .input = in_place ? NULL : rows.data,
        .input_stride = rows.row_stride,
        .output = out.data,
        .output_stride = out.row_stride,
        .flags = (in.topk_order == Py_True ? EPF_COMBINE_TOPK_ORDER : 0) |
                 (in.fp8 == Py_True ? EPF_COMBINE_FP8 : 0) | (in_place ? EPF_COMBINE_IN_PLACE : 0),
    };
    read_sum(&step, &in.sum, &args);
    PyObject *addends[] = {in.first_addend, in.second_addend};
    for (int at = 0; at < 2; at++) {
        epy_array addend = epy_per_token(&step, addends[at], at ? "addends[1]" : "addends[0]",
                                         same_dtype(&rows) | EPY_OPTIONAL, hidden);
        args.addends[at] = addend.data;
        args.addend_strides[at] = addend.row_stride;
    }
    bool wait = epy_flag(&step.call, in.wait);
    epf_status status = EPF_OK;
    EPY_RUN(&step, status,
            (wait ? epf_combine : epf_combine_send)(step.group->group, &step.handle, &args,
                                                    step.stream));
    return epy_end_open(&step, wait ? poll_after(&step, status) : status);
}

static PyObject *receive(PyObject *module, PyObject *const *objects, Py_ssize_t count,
                         PyObject *kwnames) {
    struct {
        epy_step_objects common;
        PyObject *poll;
    } in;
    static epy_keywords keywords = {.names = "poll"};
    epy_step step;
    (void)module;
    if (!epy_step_begin(&step, &in, sizeof in, &keywords, objects, count, kwnames))
        return NULL;
    epf_status status = EPF_OK;
    EPY_RUN(&step, status, epf_receive(step.group->group, &step.handle, step.stream));
    return epy_end(&step.call, in.poll == Py_True ? poll_after(&step, status) : status);
}

static PyObject *return_weights(PyObject *module, PyObject *const *objects, Py_ssize_t count,
                                PyObject *kwnames) {
    struct {
        epy_step_objects common;
        PyObject *row_weights, *out;
    } in;
    static epy_keywords keywords = {.names = "row_weights out"};
    epy_step step;
    (void)module;
    if (!epy_step_begin(&step, &in, sizeof in, &keywords, objects, count, kwnames))
        return NULL;
    const float *values = epy_row_weights(&step, in.row_weights, "row_weights").data;
    float *out = epy_choice_weights(&step, in.out, "out", EPY_WRITTEN | EPY_DENSE).data;
    epf_status status = EPF_OK;
    EPY_RUN(&step, status,
            epf_return_weights(step.group->group, &step.handle, values, out, step.stream));
    return epy_end(&step.call, status);
}

static PyObject *dispatch_backward(PyObject *module, PyObject *const *objects, Py_ssize_t count,
                                   PyObject *kwnames) {
    struct {
        epy_step_objects common;
        PyObject *grad_rows, *grad_row_weights, *invariant, *grad_x, *grad_weights;
    } in;
    static epy_keywords keywords = {.names =
                                        "grad_rows grad_row_weights invariant grad_x grad_weights"};
    epy_step step;
    (void)module;
    if (!epy_step_begin(&step, &in, sizeof in, &keywords, objects, count, kwnames))
        return NULL;
    epy_array rows = epy_received(&step, in.grad_rows, "grad_rows", EPY_FLOATS, EPY_ANY);
    int64_t hidden = columns_of(&step, &rows);
    epy_array x =
        epy_per_token(&step, in.grad_x, "grad_x", same_dtype(&rows) | EPY_WRITTEN, hidden);
    epf_dispatch_backward_args args = {
        .size = sizeof args,
        .dtype = rows.dtype,
        .reduction = read_reduction(in.invariant),
        .hidden = hidden,
        .grad_output = rows.data,
        .grad_output_stride = rows.row_stride,
        .grad_input = x.data,
        .grad_input_stride = x.row_stride,
        .grad_row_weights = epy_row_weights(&step, in.grad_row_weights, "grad_row_weights").data,
        .grad_weights =
            epy_choice_weights(&step, in.grad_weights, "grad_weights", EPY_WRITTEN | EPY_DENSE)
                .data,
    };
    epf_status status = EPF_OK;
    EPY_RUN(&step, status,
            epf_dispatch_backward(step.group->group, &step.handle, &args, step.stream));
    return epy_end(&step.call, poll_after(&step, status));
}

static PyObject *combine_backward(PyObject *module, PyObject *const *objects, Py_ssize_t count,
                                  PyObject *kwnames) {
    struct {
        epy_step_objects common;
        sum_objects sum;
        PyObject *grad_out, *grad_rows, *grad_weights, *grad_identity;
    } in;
    static epy_keywords keywords = {.names = SUM_KEYWORDS
                                    " grad_out grad_rows grad_weights grad_identity"};
    epy_step step;
    (void)module;
    if (!epy_step_begin(&step, &in, sizeof in, &keywords, objects, count, kwnames))
        return NULL;
    epy_array out = epy_per_token(&step, in.grad_out, "grad_out", EPY_FLOATS, EPY_ANY);
    unsigned dtype = same_dtype(&out);
    int64_t hidden = out.shape[1];
    epy_array rows = epy_received(&step, in.sum.rows, "rows", dtype | EPY_OPTIONAL, hidden);
    epy_array grad_rows =
        epy_received(&step, in.grad_rows, "grad_rows", dtype | EPY_WRITTEN, hidden);
    epy_array identity = epy_per_token(&step, in.grad_identity, "grad_identity",
                                       dtype | EPY_WRITTEN | EPY_OPTIONAL, hidden);
    epf_combine_args forward = {
        .dtype = out.dtype,
        .hidden = hidden,
        .input = rows.data,
        .input_stride = rows.row_stride,
    };
    read_sum(&step, &in.sum, &forward);
    epf_combine_backward_args args = {
        .size = sizeof args,
        .forward = &forward,
        .grad_output = out.data,
        .grad_output_stride = out.row_stride,
        .grad_input = grad_rows.data,
        .grad_input_stride = grad_rows.row_stride,
        .grad_weights =
            epy_choice_weights(&step, in.grad_weights, "grad_weights", EPY_WRITTEN | EPY_DENSE)
                .data,
        .grad_identity = identity.data,
        .grad_identity_stride = identity.row_stride,
    };
    epf_status status = EPF_OK;
    EPY_RUN(&step, status,
            epf_combine_backward(step.group->group, &step.handle, &args, step.stream));
    return epy_end(&step.call, status);
}

PyMethodDef epy_exchange_functions[] = {
    EPY_KEYWORD_FUNCTION(handle_bytes),     EPY_KEYWORD_FUNCTION(measure),
    EPY_KEYWORD_FUNCTION(prepare),          EPY_KEYWORD_FUNCTION(dispatch),
    EPY_KEYWORD_FUNCTION(combine),          EPY_KEYWORD_FUNCTION(receive),
    EPY_KEYWORD_FUNCTION(return_weights),   EPY_KEYWORD_FUNCTION(dispatch_backward),
    EPY_KEYWORD_FUNCTION(combine_backward), {0},
};
