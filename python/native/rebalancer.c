// A rebalancer's own calls. balancer.c has those on the step's path, and its end.
#include "balancer.h"
#include "group.h"

#include "core/dtype.h"

#include <float.h>

static epy_balancer *begin(epy_call *call, void *objects, size_t bytes, PyObject *const *args,
                           Py_ssize_t count, bool alone) {
    epy_balancer *self = epy_begin_balancer(call, objects, bytes, args, count, alone);
    if (!self || self->rebalancer)
        return self;
    PyErr_SetString(PyExc_TypeError, "this needs a rebalancer, but got a balancer");
    return NULL;
}

static epy_balancer *begin_bare(PyObject *capsule) {
    epy_call call;
    return begin(&call, &capsule, sizeof(PyObject *), &capsule, 1, false);
}

static PyObject *describe(epf_rebalancer *made, const epf_balancer_config *shape) {
    epf_rebalancer_info info = {.size = sizeof info};
    (void)epf_rebalancer_get_info(made, &info);
    PyObject *capsule = epy_wrap_balancer(&(epy_balancer){.balancer = info.balancer,
                                                          .rebalancer = made,
                                                          .slots = info.slots,
                                                          .local_slots = info.local_slots,
                                                          .report_count = info.report_count},
                                          shape);
    return capsule ? Py_BuildValue("Niii", capsule, info.slots, info.first_slot, info.local_slots)
                   : NULL;
}

// An exception set here, such as KeyboardInterrupt, stays with the thread until the call returns.
static bool interrupted(void *context) {
    (void)context;
    PyGILState_STATE state = PyGILState_Ensure();
    bool raised = !PyErr_Occurred() && PyErr_CheckSignals() < 0;
    PyGILState_Release(state);
    return raised;
}

static PyObject *rebalancer_create(PyObject *module, PyObject *const *objects, Py_ssize_t count,
                                   PyObject *kwnames) {
    static const char *const sources[] = {"peers", "host", "caller", NULL};
    struct {
        PyObject *rank, *ranks, *allgather;
        epy_balancer_objects shape;
        PyObject *resumed_plan, *staging_slots, *groups, *source, *interval, *layers_at_once,
            *max_moved, *min_gain, *decayed, *installs_only, *handle_steps, *channel_bytes,
            *timeout, *decode_rows;
    } in;
    static epy_keywords keywords = {
        .names = EPY_BALANCER_KEYWORDS
        " resumed_plan staging_slots groups source interval layers_at_once max_moved min_gain"
        " decayed installs_only handle_steps channel_bytes timeout decode_rows"};
    epy_call call;
    epf_bootstrap bootstrap;
    (void)module;
    if (!epy_begin_keywords(&call, &in, sizeof in, &keywords, objects, count, kwnames))
        return NULL;
    epy_read_bootstrap(&call, in.rank, in.ranks, in.allgather, &bootstrap);
    if (call.failed)
        return epy_end(&call, EPF_OK);

    epf_balancer_config shape = epy_read_balancer_config(&call, &in.shape);
    shape.ranks = bootstrap.ranks;
    epf_rebalancer_config config = {
        .size = sizeof config,
        .balancer = &shape,
        .staging_slots =
            (int32_t)epy_integer(&call, in.staging_slots, "staging_slots", 1, EPF_MAX_EXPERTS),
        .groups = (int32_t)epy_integer(&call, in.groups, "groups", 1, INT32_MAX),
        .source = epy_choice(&call, in.source, "source", sources),
        .interval = (int32_t)epy_integer(&call, in.interval, "interval", 1, INT32_MAX),
        .layers_at_once =
            (int32_t)epy_integer(&call, in.layers_at_once, "layers_at_once", 1, INT32_MAX),
        .max_moved = in.max_moved == Py_None
                         ? 0
                         : (int32_t)epy_integer(&call, in.max_moved, "max_moved", 1, INT32_MAX),
        .decode_rows = epy_integer(&call, in.decode_rows, "decode_rows", 0, INT32_MAX),
        .min_gain = epy_number(&call, in.min_gain, "min_gain"),
        .decayed = epy_flag(&call, in.decayed),
        .installs_only = epy_flag(&call, in.installs_only),
        .handle_steps = (int32_t)epy_integer(&call, in.handle_steps, "handle_steps", 0, INT32_MAX),
        .channel_bytes =
            (size_t)epy_integer(&call, in.channel_bytes, "channel_bytes", 1, INT64_MAX),
        .timeout_seconds = epy_number(&call, in.timeout, "timeout"),
        .interrupted = interrupted,
    };
    // The library would read 0 as its default.
    config.min_gain = config.min_gain == 0 ? DBL_MIN : config.min_gain;
    config.resumed_plan =
        EPY_ARRAY(&call, in.resumed_plan, "resumed_plan", EPY_INT32 | EPY_DENSE | EPY_OPTIONAL,
                  shape.layers, shape.slots + (int64_t)bootstrap.ranks * config.staging_slots)
            .data;

    // A rank with bad arguments still joins the collective, with a config that makes them all fail.
    epy_exception reason = epy_save_exception();
    epf_rebalancer *made = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    epf_status status = epf_rebalancer_create(call.failed ? NULL : &config, &bootstrap, &made);
    PyEval_RestoreThread(thread);
    epy_restore_exception(reason);
    PyObject *none = epy_end(&call, status);
    if (!none) {
        epf_rebalancer_destroy(made);
        return NULL;
    }
    Py_DECREF(none);
    return describe(made, &shape);
}

static PyObject *rebalancer_report(PyObject *module, PyObject *capsule) {
    (void)module;
    epf_rebalancer_info info = {.size = sizeof info};
    epy_balancer *self = begin_bare(capsule);
    if (!self)
        return NULL;
    (void)epf_rebalancer_get_info(self->rebalancer, &info);
    return epy_view_balancer(self, info.report, info.report_count);
}

static epf_expert_tensor read_tensor(epy_call *call, const epy_balancer *self, PyObject *item) {
    const unsigned rule = EPY_FLOATS | EPY_BYTE | EPY_WRITTEN;
    PyObject *layer = NULL, *slots = NULL, *host = NULL;
    if (!PyArg_UnpackTuple(item, "a tensor", 3, 3, &layer, &slots, &host)) {
        call->failed = true;
        return (epf_expert_tensor){0};
    }
    epy_array own = EPY_ARRAY(call, slots, "a tensor", rule, self->local_slots, EPY_ANY);
    epy_expect_host_arrays(call);
    epy_array all = EPY_ARRAY(call, host, "a host copy", EPY_BYTE | EPY_WRITTEN | EPY_OPTIONAL,
                              self->experts, own.shape[1] * epf_dtype_bytes(own.dtype));
    call->device = self->device;
    call->device_owner = "the balancer";
    size_t element = (size_t)epf_dtype_bytes(own.dtype);
    return (epf_expert_tensor){
        .size = sizeof(epf_expert_tensor),
        .layer = (int32_t)epy_integer(call, layer, "layer", 0, self->layers - 1),
        .dtype = own.dtype,
        .bytes = (size_t)own.shape[1] * element,
        .slots = own.data,
        .slots_stride_bytes = (size_t)own.row_stride * element,
        .host = all.data,
        .host_stride_bytes = (size_t)all.row_stride,
    };
}

// `list` holds (layer, matrix of slots, matrix of all experts' bytes or None). The result lasts
// until the call ends.
static const epf_expert_tensor *read_tensors(epy_call *call, const epy_balancer *self,
                                             PyObject *list, int32_t *count) {
    Py_ssize_t length = call->failed ? -1 : PyList_Size(list);
    PyObject *room = length < 0 ? NULL
                                : epy_keep(call, PyByteArray_FromStringAndSize(
                                                     NULL, length * sizeof(epf_expert_tensor)));
    call->failed = !room;
    epf_expert_tensor *tensors = room ? (void *)PyByteArray_AsString(room) : NULL;
    for (*count = 0; !call->failed && *count < length; ++*count)
        tensors[*count] = read_tensor(call, self, PyList_GetItem(list, *count));
    return tensors;
}

static PyObject *rebalancer_start(PyObject *module, PyObject *const *objects, Py_ssize_t count) {
    struct {
        PyObject *rebalancer, *tensors;
    } in;
    epy_call call;
    int32_t length = 0;
    (void)module;
    epy_balancer *self = begin(&call, &in, sizeof in, objects, count, true);
    if (!self)
        return NULL;
    const epf_expert_tensor *tensors = read_tensors(&call, self, in.tensors, &length);
    return epy_end(&call,
                   call.failed ? EPF_OK : epf_rebalancer_start(self->rebalancer, tensors, length));
}

static PyObject *rebalancer_stop(PyObject *module, PyObject *capsule) {
    (void)module;
    epy_call call;
    epy_balancer *self = begin(&call, &capsule, sizeof(PyObject *), &capsule, 1, true);
    if (!self)
        return NULL;
    epf_stream stream = epy_stream(&call);
    EPY_RETURN_WITHOUT_GIL(&call, self, true, epf_rebalancer_stop(self->rebalancer, stream));
}

// A commit, or with `sums` the sum of replicas. With `tensors` of None, the rank only makes the
// others fail.
static PyObject *rebalancer_commit_or_sum(PyObject *module, PyObject *const *objects,
                                          Py_ssize_t count) {
    struct {
        PyObject *rebalancer, *rank, *ranks, *allgather, *sums, *tensors;
    } in;
    epy_call call;
    epf_bootstrap bootstrap;
    int32_t length = 0;
    (void)module;
    epy_balancer *self = begin(&call, &in, sizeof in, objects, count, true);
    if (!self)
        return NULL;
    epy_read_bootstrap(&call, in.rank, in.ranks, in.allgather, &bootstrap);
    bool sums = epy_flag(&call, in.sums);
    if (call.failed)
        return epy_end(&call, EPF_OK);
    const epf_expert_tensor *tensors =
        in.tensors == Py_None ? NULL : read_tensors(&call, self, in.tensors, &length);
    epf_stream stream = epy_stream(&call);
    if (call.failed || !tensors) {
        epy_exception reason = epy_save_exception();
        (void)epf_rebalancer_commit(self->rebalancer, NULL, 1, &bootstrap, NULL);
        epy_restore_exception(reason);
        return epy_end(&call, EPF_OK);
    }
    EPY_RETURN_WITHOUT_GIL(&call, self, true,
                           (sums ? epf_rebalancer_sum_replicas : epf_rebalancer_commit)(
                               self->rebalancer, tensors, length, &bootstrap, stream));
}

static PyObject *rebalancer_reset(PyObject *module, PyObject *const *objects, Py_ssize_t count) {
    struct {
        PyObject *rebalancer, *rank, *ranks, *allgather;
    } in;
    epy_call call;
    epf_bootstrap bootstrap;
    (void)module;
    epy_balancer *self = begin(&call, &in, sizeof in, objects, count, true);
    if (!self)
        return NULL;
    epy_read_bootstrap(&call, in.rank, in.ranks, in.allgather, &bootstrap);
    epf_stream stream = epy_stream(&call);
    EPY_RETURN_WITHOUT_GIL(&call, self, true,
                           epf_rebalancer_reset(self->rebalancer, &bootstrap, stream));
}

static PyObject *rebalancer_set_timeout(PyObject *module, PyObject *const *objects,
                                        Py_ssize_t count) {
    struct {
        PyObject *rebalancer, *seconds;
    } in;
    epy_call call;
    (void)module;
    epy_balancer *self = begin(&call, &in, sizeof in, objects, count, false);
    if (!self)
        return NULL;
    double seconds = epy_number(&call, in.seconds, "seconds");
    return epy_end(&call,
                   call.failed ? EPF_OK : epf_rebalancer_set_timeout(self->rebalancer, seconds));
}

static PyObject *rebalancer_abort(PyObject *module, PyObject *capsule) {
    (void)module;
    epy_balancer *self = begin_bare(capsule);
    if (!self)
        return NULL;
    epf_rebalancer_abort(self->rebalancer);
    Py_RETURN_NONE;
}

static PyObject *rebalancer_plan(PyObject *module, PyObject *const *objects, Py_ssize_t count) {
    struct {
        PyObject *rebalancer, *plan;
    } in;
    epy_call call;
    (void)module;
    epy_balancer *self = begin(&call, &in, sizeof in, objects, count, false);
    if (!self)
        return NULL;
    epy_expect_host_arrays(&call);
    epy_array plan = EPY_ARRAY(&call, in.plan, "plan", EPY_INT32 | EPY_WRITTEN | EPY_DENSE,
                               self->layers, self->slots);
    return epy_end(&call,
                   call.failed ? EPF_OK : epf_rebalancer_get_plan(self->rebalancer, plan.data));
}

static PyObject *rebalancer_install(PyObject *module, PyObject *const *objects, Py_ssize_t count) {
    struct {
        PyObject *rebalancer, *plan;
    } in;
    epy_call call;
    (void)module;
    epy_balancer *self = begin(&call, &in, sizeof in, objects, count, false);
    if (!self)
        return NULL;
    epy_expect_host_arrays(&call);
    epy_array plan =
        EPY_ARRAY(&call, in.plan, "plan", EPY_INT32 | EPY_DENSE, self->layers, self->planned_slots);
    return epy_end(&call,
                   call.failed ? EPF_OK : epf_rebalancer_install(self->rebalancer, plan.data));
}

static PyObject *rebalancer_drop_ranks(PyObject *module, PyObject *const *objects,
                                       Py_ssize_t count) {
    struct {
        PyObject *rebalancer, *dead;
    } in;
    epy_call call;
    (void)module;
    epy_balancer *self = begin(&call, &in, sizeof in, objects, count, false);
    if (!self)
        return NULL;
    epy_expect_host_arrays(&call);
    epy_array dead = EPY_ARRAY(&call, in.dead, "dead_ranks", EPY_BYTE | EPY_DENSE, self->ranks);
    return epy_end(&call,
                   call.failed ? EPF_OK : epf_rebalancer_drop_ranks(self->rebalancer, dead.data));
}

// The bytes of the epf_move that wait. The GIL keeps other threads from finishing them meanwhile.
static PyObject *rebalancer_moves(PyObject *module, PyObject *capsule) {
    (void)module;
    epy_call call;
    const epf_move *moves = NULL;
    int32_t count = 0;
    epy_balancer *self = begin(&call, &capsule, sizeof(PyObject *), &capsule, 1, true);
    if (!self)
        return NULL;
    epf_status status = epf_rebalancer_get_moves(self->rebalancer, &moves, &count);
    if (status != EPF_OK)
        return epy_raise(status);
    return PyBytes_FromStringAndSize((const char *)moves, count * (Py_ssize_t)sizeof *moves);
}

static PyObject *rebalancer_finish_moves(PyObject *module, PyObject *const *objects,
                                         Py_ssize_t count) {
    struct {
        PyObject *rebalancer, *succeeded;
    } in;
    epy_call call;
    (void)module;
    epy_balancer *self = begin(&call, &in, sizeof in, objects, count, false);
    if (!self)
        return NULL;
    bool succeeded = epy_flag(&call, in.succeeded);
    return epy_end(&call,
                   call.failed ? EPF_OK : epf_rebalancer_finish_moves(self->rebalancer, succeeded));
}

static PyObject *rebalancer_state(PyObject *module, PyObject *capsule) {
    (void)module;
    epf_rebalancer_state state = {.size = sizeof state};
    epy_balancer *self = begin_bare(capsule);
    if (!self)
        return NULL;
    (void)epf_rebalancer_get_state(self->rebalancer, &state);
    return Py_BuildValue("LLLLLLddNNN", (long long)state.steps, (long long)state.reported_steps,
                         (long long)state.sweeps, (long long)state.rounds,
                         (long long)state.moved_slots, (long long)state.kept_layers,
                         state.balance_found, state.balance_planned, PyBool_FromLong(state.running),
                         PyBool_FromLong(state.migrating), PyBool_FromLong(state.install_pending));
}

static PyObject *rebalancer_check(PyObject *module, PyObject *capsule) {
    (void)module;
    epy_balancer *self = begin_bare(capsule);
    if (!self)
        return NULL;
    epf_status status = epf_rebalancer_check(self->rebalancer);
    return status == EPF_OK ? Py_NewRef(Py_None) : epy_raise(status);
}

PyMethodDef epy_rebalancer_functions[] = {
    EPY_KEYWORD_FUNCTION(rebalancer_create),
    EPY_FUNCTION(rebalancer_start),
    EPY_FUNCTION(rebalancer_commit_or_sum),
    EPY_FUNCTION(rebalancer_reset),
    EPY_FUNCTION(rebalancer_set_timeout),
    EPY_FUNCTION(rebalancer_plan),
    EPY_FUNCTION(rebalancer_install),
    EPY_FUNCTION(rebalancer_drop_ranks),
    EPY_FUNCTION(rebalancer_finish_moves),
    {"rebalancer_report", rebalancer_report, METH_O, NULL},
    {"rebalancer_abort", rebalancer_abort, METH_O, NULL},
    {"rebalancer_stop", rebalancer_stop, METH_O, NULL},
    {"rebalancer_moves", rebalancer_moves, METH_O, NULL},
    {"rebalancer_state", rebalancer_state, METH_O, NULL},
    {"rebalancer_check", rebalancer_check, METH_O, NULL},
    {0},
};
