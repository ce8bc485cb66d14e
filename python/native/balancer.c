// A balancer's life, and its calls. Those on the step's path serve a rebalancer's balancer too.
#include "balancer.h"

#include "balance/migrate/rebalancer.h"
#include "balance/route/rules.h"
#include "group.h"

#include <stdlib.h>

static const char capsule_name[] = "epflow.balancer";

static void destroy(const epy_balancer *self) {
    if (self->rebalancer)
        epf_rebalancer_destroy(self->rebalancer);
    else
        epf_balancer_destroy(self->balancer);
}

static void drop_owner(epy_balancer *self) {
    if (atomic_fetch_sub_explicit(&self->owners, 1, memory_order_acq_rel) == 1)
        free(self);
}

void epy_drop_balancer(epy_balancer *self) {
    if (atomic_fetch_sub_explicit(&self->users, 1, memory_order_acq_rel) == 1) {
        destroy(self);
        drop_owner(self);
    }
}

static void destroy_capsule(PyObject *capsule) {
    epy_balancer *self = PyCapsule_GetPointer(capsule, capsule_name);
    if (!self->closed)
        epy_drop_balancer(self);
    drop_owner(self); // NOLINT(clang-analyzer-unix.Malloc): the capsule is still an owner
}

PyObject *epy_wrap_balancer(const epy_balancer *made, const epf_balancer_config *config) {
    epy_balancer *self = malloc(sizeof *self);
    PyObject *capsule =
        self ? PyCapsule_New(self, capsule_name, destroy_capsule) : PyErr_NoMemory();
    if (!capsule) {
        destroy(made);
        free(self);
        return NULL;
    }
    *self = *made;
    bool on_cuda = config->backend == EPF_BACKEND_CUDA;
    self->device = on_cuda ? (DLDevice){kDLCUDA, config->device} : (DLDevice){kDLCPU, 0};
    self->layers = config->layers;
    self->experts = config->experts;
    self->ranks = config->ranks;
    self->planned_slots = config->slots;
    atomic_init(&self->users, 1);
    atomic_init(&self->owners, 2);
    return capsule;
}

epy_balancer *epy_begin_balancer(epy_call *call, void *objects, size_t bytes, PyObject *const *args,
                                 Py_ssize_t count, bool alone) {
    epy_balancer *self = epy_begin(call, objects, bytes, args, count)
                             ? PyCapsule_GetPointer(args[0], capsule_name)
                             : NULL;
    if (!self)
        return NULL;
    if (self->closed || (alone && self->busy)) {
        PyErr_SetString(epy_error_class(EPF_ERROR_ARGUMENT),
                        self->closed ? "the balancer is closed"
                                     : "another call is using the balancer; it serves one thread's "
                                       "steps at a time");
        return NULL;
    }
    call->device = self->device;
    call->device_owner = "the balancer";
    return self;
}

void epy_expect_host_arrays(epy_call *call) {
    call->device = (DLDevice){kDLCPU, 0};
    call->device_owner = "what it is meant for";
}

typedef struct view {
    DLManagedTensor managed;
    int64_t count;
} view;

static void delete_view(DLManagedTensor *tensor) {
    epy_drop_balancer(tensor->manager_ctx);
    free(tensor);
}

// A consumer renames the capsule, and then calls the deleter itself.
static void destroy_view_capsule(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, "dltensor"))
        delete_view(PyCapsule_GetPointer(capsule, "dltensor"));
}

PyObject *epy_view_balancer(epy_balancer *self, const int32_t *data, int64_t count) {
    view *made = calloc(1, sizeof *made);
    if (!made)
        return PyErr_NoMemory();
    atomic_fetch_add_explicit(&self->users, 1, memory_order_relaxed);
    made->count = count;
    made->managed = (DLManagedTensor){
        .dl_tensor = {(void *)data, self->device, 1, {kDLInt, 32, 1}, &made->count, NULL, 0},
        .manager_ctx = self,
        .deleter = delete_view,
    };
    PyObject *capsule = PyCapsule_New(made, "dltensor", destroy_view_capsule);
    if (!capsule)
        delete_view(&made->managed);
    return capsule;
}

epf_balancer_config epy_read_balancer_config(epy_call *call, const epy_balancer_objects *in) {
    static const char *const backends[] = {"cpu", "cuda", NULL};
    static const char *const preferences[] = {"none", "node", "rank", NULL};
    epf_balancer_config config = {
        .size = sizeof config,
        .backend = epy_choice(call, in->backend, "device", backends),
        .device = (int32_t)epy_integer(call, in->device, "device", 0, INT32_MAX),
        .layers = (int32_t)epy_integer(call, in->layers, "layers", 1, INT32_MAX),
        .experts = (int32_t)epy_integer(call, in->experts, "experts", 1, EPF_MAX_EXPERTS),
        .identity_experts =
            (int32_t)epy_integer(call, in->identity_experts, "identity_experts", 0, INT32_MAX),
        .slots = (int32_t)epy_integer(call, in->slots, "slots", 1, EPF_MAX_EXPERTS),
        .nodes = (int32_t)epy_integer(call, in->nodes, "nodes", 1, INT32_MAX),
        .ranks_alike = (int32_t)epy_integer(call, in->ranks_alike, "ranks_alike", 1, INT32_MAX),
        .preference = epy_choice(call, in->prefer, "prefer", preferences),
        .window = (int32_t)epy_integer(call, in->window, "window", 1, INT32_MAX),
        .decay = epy_number(call, in->decay, "decay"),
        .weight_rows = epy_integer(call, in->weight_rows, "weight_rows", 1, EPF_MAX_WEIGHT_ROWS),
    };
    // The library would read 0 as its default.
    if (config.decay == 0)
        epy_fail(call, epy_error_class(EPF_ERROR_ARGUMENT), "decay is %R; it must be above 0",
                 in->decay);
    epy_expect_host_arrays(call);
    config.slot_to_expert = EPY_ARRAY(call, in->plan, "plan", EPY_INT32 | EPY_DENSE | EPY_OPTIONAL,
                                      config.layers, config.slots)
                                .data;
    return config;
}

static PyObject *balancer_create(PyObject *module, PyObject *const *objects, Py_ssize_t count,
                                 PyObject *kwnames) {
    struct {
        PyObject *rank, *ranks;
        epy_balancer_objects shape;
    } in;
    static epy_keywords keywords = {.names = EPY_BALANCER_KEYWORDS};
    epy_call call;
    (void)module;
    if (!epy_begin_keywords(&call, &in, sizeof in, &keywords, objects, count, kwnames))
        return NULL;
    epf_balancer_config config = epy_read_balancer_config(&call, &in.shape);
    config.ranks = (int32_t)epy_integer(&call, in.ranks, "ranks", 1, EPF_MAX_RANKS);
    config.rank = (int32_t)epy_integer(&call, in.rank, "rank", 0, config.ranks - 1);
    epy_balancer made = {.slots = config.slots};
    PyObject *none =
        epy_end(&call, call.failed ? EPF_OK : epf_balancer_create(&config, &made.balancer));
    Py_XDECREF(none);
    return none ? epy_wrap_balancer(&made, &config) : NULL;
}

// A view may keep the memory, but the thread must not outlive the tensors that it was given.
static PyObject *balancer_close(PyObject *module, PyObject *capsule) {
    (void)module;
    epy_call call;
    epy_balancer *self = PyCapsule_GetPointer(capsule, capsule_name);
    if (self && self->closed)
        Py_RETURN_NONE;
    if (!self || !epy_begin_balancer(&call, &capsule, sizeof(PyObject *), &capsule, 1, true))
        return NULL;
    self->closed = true;
    PyThreadState *thread = PyEval_SaveThread();
    if (self->rebalancer)
        epf_end_thread(self->rebalancer);
    epy_drop_balancer(self);
    PyEval_RestoreThread(thread);
    Py_RETURN_NONE;
}

typedef struct route_objects {
    PyObject *balancer, *layer, *slots, *real_tokens, *pin, *repeat;
} route_objects;

static epf_balancer_route_args read_route(epy_call *call, const epy_balancer *self,
                                          const route_objects *in, epf_dtype dtype, int64_t tokens,
                                          int64_t topk) {
    const unsigned numbers = EPY_INT32 | EPY_WRITTEN | EPY_DENSE | EPY_OPTIONAL;
    unsigned ids = dtype == EPF_INT64 ? EPY_INT64 : EPY_INT32;
    epy_array slots =
        EPY_ARRAY(call, in->slots, "out", ids | EPY_WRITTEN | EPY_OPTIONAL, tokens, topk);
    return (epf_balancer_route_args){
        .size = sizeof(epf_balancer_route_args),
        .layer = (int32_t)epy_integer(call, in->layer, "layer", 0, self->layers - 1),
        .topk = (int32_t)(topk < INT32_MAX ? topk : INT32_MAX),
        .tokens = tokens,
        .real_tokens = EPY_ARRAY(call, in->real_tokens, "real_tokens", numbers, 1).data,
        .ids_dtype = dtype,
        .slots = slots.data,
        .slots_stride = slots.row_stride,
        .pin = EPY_ARRAY(call, in->pin, "pin", numbers, self->experts).data,
        .repeat = epy_flag(call, in->repeat),
    };
}

// In the order of epf_replica_rule.
static const char *const rule_names[] = {"round_robin", "auto", "fixed", "shared", "split", NULL};

typedef struct rule_objects {
    PyObject *group, *rule, *low_latency;
} rule_objects;

// Gives the group, or NULL for None. These decide which step a refusal uses up, so they come first.
static epy_group *read_rule(epy_call *call, const rule_objects *in, epf_balancer_route_args *args) {
    args->rule = epy_choice(call, in->rule, "replica_rule", rule_names);
    args->regime = epy_flag(call, in->low_latency) ? EPF_LOW_LATENCY : EPF_HIGH_THROUGHPUT;
    if (call->failed || in->group == Py_None)
        return NULL;
    epy_group *group = epy_group_of(in->group);
    call->failed = !group;
    args->group = group ? group->group : NULL;
    return group;
}

static PyObject *balancer_resolve_rule(PyObject *module, PyObject *const *objects,
                                       Py_ssize_t count) {
    struct {
        PyObject *balancer;
        rule_objects rule;
    } in;
    epy_call call;
    epf_balancer_route_args args = {0};
    (void)module;
    epy_balancer *self = epy_begin_balancer(&call, &in, sizeof in, objects, count, false);
    if (!self)
        return NULL;
    read_rule(&call, &in.rule, &args);
    if (call.failed)
        return epy_end(&call, EPF_OK);
    if (args.rule == EPF_RULE_AUTO)
        args.rule = epf_automatic_rule(self->balancer, args.group, args.regime);
    return PyUnicode_FromString(rule_names[args.rule]);
}

// It may wait for the peers, so it holds the group and the balancer without the GIL. Arguments that
// were refused here still go to the library, which then uses up the step.
static PyObject *route_in_group(epy_call *call, epy_balancer *self, PyObject *capsule,
                                epf_balancer_route_args *args) {
    const bool refused = call->failed;
    epy_exception refusal = epy_save_exception();
    call->failed = false;
    epf_stream stream = epy_stream(call);
    // Python code may have run, so another thread may have closed either or be using it.
    epy_group *group = call->failed ? NULL : epy_idle_group_of(capsule);
    if (group && (self->closed || self->busy))
        epy_fail(call, epy_error_class(EPF_ERROR_ARGUMENT), "another thread has the balancer");
    epf_status status = EPF_OK;
    args->topk = refused ? 0 : args->topk;
    if (group && !call->failed) {
        self->busy = true;
        EPY_WAITING(group, status = epf_balancer_route(self->balancer, args, stream));
        self->busy = false;
    }
    epy_restore_exception(refusal);
    call->failed = call->failed || refused || !group;
    return epy_end(call, status);
}

static PyObject *balancer_route(PyObject *module, PyObject *const *objects, Py_ssize_t count) {
    struct {
        route_objects route;
        PyObject *ids;
        rule_objects rule;
    } in;
    epy_call call;
    epf_balancer_route_args by_rule = {0};
    (void)module;
    epy_balancer *self = epy_begin_balancer(&call, &in, sizeof in, objects, count, true);
    if (!self)
        return NULL;
    const epy_group *group = read_rule(&call, &in.rule, &by_rule);
    epy_array ids = EPY_ARRAY(&call, in.ids, "ids", EPY_IDS, EPY_ANY, EPY_ANY);
    epf_balancer_route_args args =
        read_route(&call, self, &in.route, ids.dtype, ids.shape[0], ids.shape[1]);
    args.ids = ids.data;
    args.ids_stride = ids.row_stride;
    args.group = by_rule.group;
    args.rule = by_rule.rule;
    args.regime = by_rule.regime;
    if (group)
        return route_in_group(&call, self, in.rule.group, &args);
    epf_stream stream = epy_stream(&call);
    return epy_end(&call, call.failed ? EPF_OK : epf_balancer_route(self->balancer, &args, stream));
}

static PyObject *balancer_gate(PyObject *module, PyObject *const *objects, Py_ssize_t count) {
    struct {
        route_objects route;
        epy_gate_objects gate;
    } in;
    epy_call call;
    (void)module;
    epy_balancer *self = epy_begin_balancer(&call, &in, sizeof in, objects, count, true);
    if (!self)
        return NULL;
    epf_gate_args gate = epy_read_gate(&call, &in.gate);
    epf_balancer_route_args route =
        read_route(&call, self, &in.route, gate.ids_dtype, gate.tokens, gate.topk);
    epf_stream stream = epy_stream(&call);
    return epy_end(&call,
                   call.failed ? EPF_OK : epf_balancer_gate(self->balancer, &gate, &route, stream));
}

static PyObject *balancer_counts(PyObject *module, PyObject *capsule) {
    (void)module;
    epy_call call;
    const int32_t *counts = NULL;
    epy_balancer *self =
        epy_begin_balancer(&call, &capsule, sizeof(PyObject *), &capsule, 1, false);
    if (!self)
        return NULL;
    (void)epf_balancer_get_counts(self->balancer, &counts);
    return epy_view_balancer(self, counts, (int64_t)self->layers * self->experts);
}

static PyObject *balancer_end_step(PyObject *module, PyObject *const *objects, Py_ssize_t count) {
    struct {
        PyObject *balancer, *gathered;
    } in;
    epy_call call;
    (void)module;
    epy_balancer *self = epy_begin_balancer(&call, &in, sizeof in, objects, count, true);
    if (!self)
        return NULL;
    const unsigned rule = EPY_INT32 | EPY_DENSE | EPY_OPTIONAL;
    const int32_t *gathered =
        self->rebalancer
            ? EPY_ARRAY(&call, in.gathered, "reports", rule, self->ranks, self->report_count).data
            : EPY_ARRAY(&call, in.gathered, "gathered", rule, self->layers, self->ranks,
                        self->experts)
                  .data;
    epf_stream stream = epy_stream(&call);
    if (call.failed)
        return epy_end(&call, EPF_OK);
    return epy_end(&call, self->rebalancer
                              ? epf_rebalancer_end_step(self->rebalancer, gathered, stream)
                              : epf_balancer_end_step(self->balancer, gathered, stream));
}

static PyObject *balancer_set_counting(PyObject *module, PyObject *const *objects,
                                       Py_ssize_t count) {
    struct {
        PyObject *balancer, *counting;
    } in;
    epy_call call;
    (void)module;
    epy_balancer *self = epy_begin_balancer(&call, &in, sizeof in, objects, count, true);
    if (!self)
        return NULL;
    bool counting = epy_flag(&call, in.counting);
    epf_stream stream = epy_stream(&call);
    return epy_end(
        &call, call.failed ? EPF_OK : epf_balancer_set_counting(self->balancer, counting, stream));
}

static PyObject *balancer_read(PyObject *module, PyObject *const *objects, Py_ssize_t count) {
    struct {
        PyObject *balancer, *window, *decayed, *rank, *ranks, *allgather;
    } in;
    epy_call call;
    epf_bootstrap bootstrap;
    (void)module;
    epy_balancer *self = epy_begin_balancer(&call, &in, sizeof in, objects, count, false);
    if (!self)
        return NULL;
    const unsigned rule = EPY_FLOAT64 | EPY_WRITTEN | EPY_DENSE;
    epy_expect_host_arrays(&call);
    epy_read_bootstrap(&call, in.rank, in.ranks, in.allgather, &bootstrap);
    epf_balancer_loads loads = {
        .size = sizeof loads,
        .window = EPY_ARRAY(&call, in.window, "window", rule, self->layers, self->experts).data,
        .decayed = EPY_ARRAY(&call, in.decayed, "decayed", rule, self->layers, self->experts).data,
        .bootstrap = &bootstrap,
    };
    EPY_RETURN_WITHOUT_GIL(&call, self, false, epf_balancer_get_loads(self->balancer, &loads));
}

static PyObject *balancer_expect(PyObject *module, PyObject *const *objects, Py_ssize_t count) {
    struct {
        PyObject *balancer, *first_layer, *rows;
    } in;
    epy_call call;
    (void)module;
    epy_balancer *self = epy_begin_balancer(&call, &in, sizeof in, objects, count, false);
    if (!self)
        return NULL;
    epy_expect_host_arrays(&call);
    int32_t first = (int32_t)epy_integer(&call, in.first_layer, "first_layer", 0, self->layers - 1);
    epy_array rows =
        EPY_ARRAY(&call, in.rows, "rows", EPY_FLOAT64 | EPY_DENSE, EPY_ANY, self->experts);
    int32_t layers = (int32_t)(rows.shape[0] < INT32_MAX ? rows.shape[0] : INT32_MAX);
    EPY_RETURN_WITHOUT_GIL(&call, self, false,
                           epf_balancer_expect(self->balancer, first, layers, rows.data));
}

static PyObject *balancer_stage(PyObject *module, PyObject *const *objects, Py_ssize_t count) {
    struct {
        PyObject *balancer, *first_layer, *plans;
    } in;
    epy_call call;
    (void)module;
    epy_balancer *self = epy_begin_balancer(&call, &in, sizeof in, objects, count, false);
    if (!self)
        return NULL;
    epy_expect_host_arrays(&call);
    int32_t first = (int32_t)epy_integer(&call, in.first_layer, "first_layer", 0, self->layers - 1);
    epy_array plans =
        EPY_ARRAY(&call, in.plans, "plan", EPY_INT32 | EPY_DENSE, EPY_ANY, self->slots);
    int32_t layers = (int32_t)(plans.shape[0] < INT32_MAX ? plans.shape[0] : INT32_MAX);
    EPY_RETURN_WITHOUT_GIL(&call, self, false,
                           epf_balancer_stage(self->balancer, first, layers, plans.data));
}

// A step of None stands for this place in the stream.
static PyObject *balancer_switch(PyObject *module, PyObject *const *objects, Py_ssize_t count) {
    struct {
        PyObject *balancer, *step;
    } in;
    epy_call call;
    (void)module;
    epy_balancer *self = epy_begin_balancer(&call, &in, sizeof in, objects, count, false);
    if (!self)
        return NULL;
    if (in.step == Py_None) {
        epf_stream stream = epy_stream(&call);
        return epy_end(&call,
                       call.failed ? EPF_OK : epf_balancer_switch_now(self->balancer, stream));
    }
    int64_t step = epy_integer(&call, in.step, "step", 0, INT64_MAX);
    EPY_RETURN_WITHOUT_GIL(&call, self, false, epf_balancer_switch_at(self->balancer, step));
}

static PyObject *balancer_state(PyObject *module, PyObject *capsule) {
    (void)module;
    epy_call call;
    epf_balancer_state state = {.size = sizeof state};
    epy_balancer *self =
        epy_begin_balancer(&call, &capsule, sizeof(PyObject *), &capsule, 1, false);
    if (!self)
        return NULL;
    epf_status status = epf_balancer_get_state(self->balancer, &state);
    if (status != EPF_OK)
        return epy_raise(status);
    return Py_BuildValue("LLLN", (long long)state.step, (long long)state.counted_steps,
                         (long long)state.switched_step, PyBool_FromLong(state.switch_pending));
}

PyMethodDef epy_balancer_functions[] = {
    EPY_KEYWORD_FUNCTION(balancer_create),
    EPY_FUNCTION(balancer_route),
    EPY_FUNCTION(balancer_gate),
    EPY_FUNCTION(balancer_end_step),
    EPY_FUNCTION(balancer_set_counting),
    EPY_FUNCTION(balancer_read),
    EPY_FUNCTION(balancer_resolve_rule),
    EPY_FUNCTION(balancer_expect),
    EPY_FUNCTION(balancer_stage),
    EPY_FUNCTION(balancer_switch),
    {"balancer_close", balancer_close, METH_O, NULL},
    {"balancer_counts", balancer_counts, METH_O, NULL},
    {"balancer_state", balancer_state, METH_O, NULL},
    {0},
};
