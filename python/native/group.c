// A group's life, its errors and its arena.
#include "group.h"

#include <stdlib.h>

static const char capsule_name[] = "epflow.group";

static void drop_owner(epy_group *group) {
    if (atomic_fetch_sub_explicit(&group->owners, 1, memory_order_acq_rel) == 1)
        free(group);
}

void epy_drop_user(epy_group *group) {
    if (atomic_fetch_sub_explicit(&group->users, 1, memory_order_acq_rel) == 1) {
        epf_group_destroy(group->group);
        drop_owner(group);
    }
}

static void destroy_capsule(PyObject *capsule) {
    epy_group *group = PyCapsule_GetPointer(capsule, capsule_name);
    Py_CLEAR(group->dropped_id);
    if (!group->closed)
        epy_drop_user(group);
    drop_owner(group); // NOLINT(clang-analyzer-unix.Malloc): the capsule is still an owner
}

epy_group *epy_group_of(PyObject *capsule) {
    epy_group *group = PyCapsule_GetPointer(capsule, capsule_name);
    if (!group || !group->closed)
        return group;
    PyErr_SetString(epy_error_class(EPF_ERROR_ARGUMENT), "the group is closed");
    return NULL;
}

epy_group *epy_idle_group_of(PyObject *capsule) {
    epy_group *group = epy_group_of(capsule);
    if (!group || !group->busy)
        return group;
    PyErr_SetString(epy_error_class(EPF_ERROR_ARGUMENT),
                    "another call is using the group; it serves one thread at a time");
    return NULL;
}

// An exception set here, such as KeyboardInterrupt, stays with the thread until the call returns.
static bool interrupted(void *context) {
    (void)context;
    PyGILState_STATE state = PyGILState_Ensure();
    bool raised = !PyErr_Occurred() && PyErr_CheckSignals() < 0;
    PyGILState_Release(state);
    return raised;
}

// `context` is a tuple of the Python function and the number of ranks.
static int allgather(void *context, const void *mine, void *all, size_t bytes) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *function = PyTuple_GetItem(context, 0);
    Py_ssize_t wanted = PyLong_AsSsize_t(PyTuple_GetItem(context, 1)) * (Py_ssize_t)bytes;
    PyObject *part = PyErr_Occurred() ? NULL : PyBytes_FromStringAndSize(mine, (Py_ssize_t)bytes);
    PyObject *whole = part ? PyObject_CallFunctionObjArgs(function, part, NULL) : NULL;
    char *data = NULL;
    Py_ssize_t size = 0;
    bool done = whole && PyBytes_AsStringAndSize(whole, &data, &size) == 0 && size == wanted;
    if (done)
        memcpy(all, data, (size_t)size);
    else if (!PyErr_Occurred())
        PyErr_Format(epy_error_class(EPF_ERROR_ARGUMENT),
                     "allgather gave %zd bytes; all ranks' parts make %zd", size, wanted);
    Py_XDECREF(part);
    Py_XDECREF(whole);
    PyGILState_Release(state);
    return !done;
}

void epy_read_bootstrap(epy_call *call, PyObject *rank, PyObject *ranks, PyObject *function,
                        epf_bootstrap *bootstrap) {
    *bootstrap = (epf_bootstrap){.size = sizeof *bootstrap, .allgather = allgather};
    bootstrap->ranks = (int32_t)epy_integer(call, ranks, "ranks", 1, EPF_MAX_RANKS);
    bootstrap->rank = (int32_t)epy_integer(call, rank, "rank", 0, bootstrap->ranks - 1);
    if (!call->failed)
        bootstrap->context = epy_keep(call, Py_BuildValue("Oi", function, bootstrap->ranks));
    call->failed = !bootstrap->context;
}

static PyObject *wrap(epf_group *created, const epf_group_config *config) {
    epy_group *group = calloc(1, sizeof *group);
    PyObject *capsule =
        group ? PyCapsule_New(group, capsule_name, destroy_capsule) : PyErr_NoMemory();
    if (!capsule) {
        epf_group_destroy(created);
        free(group);
        return NULL;
    }
    group->group = created;
    bool on_cuda = config->backend == EPF_BACKEND_CUDA;
    group->device = on_cuda ? (DLDevice){kDLCUDA, config->device} : (DLDevice){kDLCPU, 0};
    group->map_columns = config->experts + config->identity_experts;
    group->info.size = sizeof group->info;
    atomic_init(&group->users, 1);
    atomic_init(&group->owners, 2);
    (void)epf_group_get_info(created, &group->info);
    const epf_group_info *info = &group->info;
    return Py_BuildValue("Niiiinns", capsule, info->node, info->nodes, info->first_expert,
                         info->local_experts, info->total_window_bytes, info->arena_bytes,
                         epf_transport_name(info->transport));
}

static PyObject *create(PyObject *module, PyObject *const *objects, Py_ssize_t count,
                        PyObject *kwnames) {
    static const char *const backends[] = {"cpu", "cuda", NULL};
    static const char *const dtypes[] = {"torch.float32", "torch.float16", "torch.bfloat16",
                                         "torch.float8_e4m3fn", NULL};
    static const char *const transports[] = {"auto",    "peer_memory", "mpi", "nccl",
                                             "nvshmem", "nccl_gin",    NULL};
    struct {
        PyObject *rank, *ranks, *allgather, *backend, *device, *experts, *identity_experts, *topk,
            *dtype, *hidden, *max_tokens, *window_bytes, *arena_bytes, *sms, *max_statistics, *node,
            *invariant, *timeout, *transport;
    } in;
    static epy_keywords keywords = {
        .names = "backend device experts identity_experts topk dtype hidden "
                 "max_tokens window_bytes arena_bytes sms max_statistics node "
                 "invariant timeout transport"};
    epy_call call;
    epf_bootstrap bootstrap;
    (void)module;
    if (!epy_begin_keywords(&call, &in, sizeof in, &keywords, objects, count, kwnames))
        return NULL;
    epy_read_bootstrap(&call, in.rank, in.ranks, in.allgather, &bootstrap);
    if (call.failed)
        return epy_end(&call, EPF_OK);

    epf_group_config config = {
        .size = sizeof config,
        .backend = epy_choice(&call, in.backend, "device", backends),
        .device = (int32_t)epy_integer(&call, in.device, "device", 0, INT32_MAX),
        .experts = (int32_t)epy_integer(&call, in.experts, "experts", 1, EPF_MAX_EXPERTS),
        .identity_experts = (int32_t)epy_integer(&call, in.identity_experts, "identity_experts", 0,
                                                 EPF_MAX_EXPERTS),
        .max_topk = (int32_t)epy_integer(&call, in.topk, "topk", 1, EPF_MAX_TOPK),
        .dtype = EPF_FLOAT32 + epy_choice(&call, in.dtype, "dtype", dtypes),
        .hidden = epy_integer(&call, in.hidden, "hidden", 1, INT32_MAX),
        .max_tokens = epy_integer(&call, in.max_tokens, "max_tokens", 0, INT32_MAX),
        .window_bytes = (size_t)epy_integer(&call, in.window_bytes, "window_bytes", 0, INT64_MAX),
        .arena_bytes = (size_t)epy_integer(&call, in.arena_bytes, "arena_bytes", 0, INT64_MAX),
        .sms = (int32_t)epy_integer(&call, in.sms, "sms", 0, INT32_MAX),
        .max_statistics =
            (int32_t)epy_integer(&call, in.max_statistics, "max_statistics", 0, INT32_MAX),
        .node = (int32_t)epy_integer(&call, in.node, "node", 0, INT32_MAX),
        .invariant = epy_flag(&call, in.invariant),
        .timeout_seconds = epy_number(&call, in.timeout, "timeout"),
        .interrupted = interrupted,
        .transport = epy_choice(&call, in.transport, "transport", transports),
    };
    // A rank with bad arguments still joins the bootstrap, with a config that makes them all fail.
    epy_exception reason = epy_save_exception();
    if (call.failed)
        config.experts = 0;
    epf_group *created = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    epf_status status = epf_group_create(&config, &bootstrap, &created);
    PyEval_RestoreThread(thread);
    epy_restore_exception(reason);

    PyObject *none = epy_end(&call, status);
    if (!none) {
        epf_group_destroy(created);
        return NULL;
    }
    Py_DECREF(none);
    return wrap(created, &config);
}

static PyObject *close_group(PyObject *module, PyObject *capsule) {
    (void)module;
    epy_group *group = PyCapsule_GetPointer(capsule, capsule_name);
    if (!group || (!group->closed && !epy_idle_group_of(capsule)))
        return NULL;
    if (!group->closed) {
        group->closed = true;
        PyThreadState *thread = PyEval_SaveThread();
        epy_drop_user(group);
        PyEval_RestoreThread(thread);
    }
    Py_RETURN_NONE;
}

static PyObject *run_with_bootstrap(epf_status (*function)(epf_group *, const epf_bootstrap *),
                                    PyObject *const *objects, Py_ssize_t count) {
    struct {
        PyObject *group, *rank, *ranks, *allgather;
    } in;
    epy_call call;
    epf_bootstrap bootstrap;
    epf_status status = EPF_OK;
    epy_group *group =
        epy_begin(&call, &in, sizeof in, objects, count) ? epy_idle_group_of(in.group) : NULL;
    if (!group)
        return NULL;
    epy_read_bootstrap(&call, in.rank, in.ranks, in.allgather, &bootstrap);
    Py_CLEAR(group->dropped_id);
    if (!call.failed)
        EPY_WAITING(group, status = function(group->group, &bootstrap));
    return epy_end(&call, status);
}

static PyObject *reset(PyObject *module, PyObject *const *objects, Py_ssize_t count) {
    (void)module;
    return run_with_bootstrap(epf_group_reset, objects, count);
}

static PyObject *rejoin(PyObject *module, PyObject *const *objects, Py_ssize_t count) {
    (void)module;
    return run_with_bootstrap(epf_group_rejoin, objects, count);
}

static PyObject *mask_others(PyObject *module, PyObject *const *objects, Py_ssize_t count) {
    (void)module;
    return run_with_bootstrap(epf_group_mask_others, objects, count);
}

static PyObject *mask(PyObject *module, PyObject *const *objects, Py_ssize_t count) {
    struct {
        PyObject *group, *dead;
    } in;
    epy_call call;
    (void)module;
    epy_group *group =
        epy_begin(&call, &in, sizeof in, objects, count) ? epy_idle_group_of(in.group) : NULL;
    if (!group)
        return NULL;
    const bool *dead = NULL;
    if (in.dead != Py_None) {
        if (!PyBytes_Check(in.dead) || PyBytes_Size(in.dead) != group->info.ranks)
            return PyErr_Format(PyExc_TypeError, "dead must be %d bytes", group->info.ranks);
        dead = (const bool *)PyBytes_AsString(in.dead);
    }
    epf_status status = EPF_OK;
    Py_CLEAR(group->dropped_id);
    EPY_WAITING(group, status = epf_group_mask(group->group, dead));
    return epy_end(&call, status);
}

epf_status epy_group_poll(epy_group *group) {
    epf_status status = epf_group_check(group->group);
    if (status != EPF_ERROR_EXPERT_ID)
        return status;
    if (!group->dropped_id) {
        group->dropped_id = PyUnicode_FromString(epf_last_error());
        if (group->dropped_id)
            (void)PyErr_WarnFormat(PyExc_RuntimeWarning, 1, "%U", group->dropped_id);
    }
    return EPF_OK;
}

static PyObject *check(PyObject *module, PyObject *capsule) {
    (void)module;
    epy_group *group = epy_idle_group_of(capsule);
    if (!group)
        return NULL;
    epf_status status = epf_group_check(group->group);
    if (status != EPF_OK && status != EPF_ERROR_EXPERT_ID)
        return epy_raise(status);
    if (group->dropped_id) {
        PyErr_SetObject(epy_error_class(EPF_ERROR_EXPERT_ID), group->dropped_id);
        Py_CLEAR(group->dropped_id);
        return NULL;
    }
    return status == EPF_OK ? Py_NewRef(Py_None) : epy_raise(status);
}

static PyObject *ranks_that(epf_status (*ask)(const epf_group *, bool *), PyObject *capsule) {
    bool listed[EPF_MAX_RANKS];
    epy_group *group = epy_idle_group_of(capsule);
    if (!group)
        return NULL;
    epf_status status = ask(group->group, listed);
    return status == EPF_OK ? PyBytes_FromStringAndSize((char *)listed, group->info.ranks)
                            : epy_raise(status);
}

static PyObject *silent_ranks(PyObject *module, PyObject *capsule) {
    (void)module;
    return ranks_that(epf_group_get_silent_ranks, capsule);
}

static PyObject *masked_ranks(PyObject *module, PyObject *capsule) {
    (void)module;
    return ranks_that(epf_group_get_masked_ranks, capsule);
}

// Also while another thread is in a call, which is when a straggler is of most interest.
static PyObject *waiting_times(PyObject *module, PyObject *capsule) {
    (void)module;
    double seconds[EPF_MAX_RANKS];
    epy_group *group = epy_group_of(capsule);
    if (!group)
        return NULL;
    epf_status status = epf_group_get_waiting_times(group->group, seconds);
    if (status != EPF_OK)
        return epy_raise(status);
    return PyBytes_FromStringAndSize((char *)seconds,
                                     group->info.ranks * (Py_ssize_t)sizeof *seconds);
}

static PyObject *abort_group(PyObject *module, PyObject *capsule) {
    (void)module;
    epy_group *group = epy_group_of(capsule);
    if (!group)
        return NULL;
    epf_group_abort(group->group);
    Py_RETURN_NONE;
}

static PyObject *set_timeout(PyObject *module, PyObject *const *objects, Py_ssize_t count) {
    struct {
        PyObject *group, *seconds;
    } in;
    epy_call call;
    (void)module;
    if (!epy_begin(&call, &in, sizeof in, objects, count))
        return NULL;
    double seconds = epy_number(&call, in.seconds, "seconds");
    epy_group *group = call.failed ? NULL : epy_group_of(in.group);
    return group ? epy_end(&call, epf_group_set_timeout(group->group, seconds)) : NULL;
}

typedef struct arena_tensor {
    DLManagedTensor managed;
    int64_t bytes;
    bool allocated; // otherwise it shows the window
} arena_tensor;

static void delete_arena_tensor(DLManagedTensor *tensor) {
    epy_group *group = tensor->manager_ctx;
    if (((arena_tensor *)tensor)->allocated)
        (void)epf_group_free(group->group, tensor->dl_tensor.data);
    free(tensor);
    epy_drop_user(group);
}

// A consumer renames the capsule, and then calls the deleter itself.
static void destroy_tensor_capsule(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, "dltensor"))
        delete_arena_tensor(PyCapsule_GetPointer(capsule, "dltensor"));
}

// A DLPack capsule of the group's memory, which keeps the group alive.
static PyObject *wrap_memory(epy_group *group, void *memory, int64_t bytes, bool allocated) {
    arena_tensor *tensor = calloc(1, sizeof *tensor);
    if (!tensor) {
        (void)epf_group_free(group->group, allocated ? memory : NULL);
        return PyErr_NoMemory();
    }
    atomic_fetch_add_explicit(&group->users, 1, memory_order_relaxed);
    tensor->bytes = bytes;
    tensor->allocated = allocated;
    tensor->managed = (DLManagedTensor){
        .dl_tensor = {memory, group->device, 1, {kDLUInt, 8, 1}, &tensor->bytes, NULL, 0},
        .manager_ctx = group,
        .deleter = delete_arena_tensor,
    };
    PyObject *capsule = PyCapsule_New(tensor, "dltensor", destroy_tensor_capsule);
    if (!capsule)
        delete_arena_tensor(&tensor->managed);
    return capsule;
}

static PyObject *allocate(PyObject *module, PyObject *const *objects, Py_ssize_t count) {
    struct {
        PyObject *group, *bytes;
    } in;
    epy_call call;
    (void)module;
    if (!epy_begin(&call, &in, sizeof in, objects, count))
        return NULL;
    int64_t bytes = epy_integer(&call, in.bytes, "the size in bytes", 1, INT64_MAX);
    epy_group *group = call.failed ? NULL : epy_group_of(in.group);
    if (!group)
        return NULL;
    void *memory = NULL;
    epf_status status = epf_group_alloc(group->group, (size_t)bytes, &memory);
    return status == EPF_OK ? wrap_memory(group, memory, bytes, true) : epy_raise(status);
}

// Gives the low-latency window's bytes, and those of a slot.
static PyObject *window(PyObject *module, PyObject *capsule) {
    (void)module;
    epf_window found = {.size = sizeof found};
    epy_group *group = epy_group_of(capsule);
    if (!group)
        return NULL;
    epf_status status = epf_group_get_window(group->group, &found);
    if (status != EPF_OK)
        return epy_raise(status);
    PyObject *bytes = wrap_memory(group, found.data, found.slots * found.slot_bytes, false);
    return Py_BuildValue("NL", bytes, (long long)found.slot_bytes);
}

PyMethodDef epy_group_functions[] = {
    EPY_KEYWORD_FUNCTION(create),
    EPY_FUNCTION(reset),
    EPY_FUNCTION(rejoin),
    EPY_FUNCTION(mask_others),
    EPY_FUNCTION(mask),
    EPY_FUNCTION(set_timeout),
    EPY_FUNCTION(allocate),
    {"window", window, METH_O, NULL},
    {"close", close_group, METH_O, NULL},
    {"check", check, METH_O, NULL},
    {"silent_ranks", silent_ranks, METH_O, NULL},
    {"masked_ranks", masked_ranks, METH_O, NULL},
    {"waiting_times", waiting_times, METH_O, NULL},
    {"abort", abort_group, METH_O, NULL},
    {0},
};
