// A copier's calls.
#include "group.h"

#include "balance/copies/copier.h"
#include "balance/copies/rows.h"
#include "core/dtype.h"

#include <stdlib.h>

static const char capsule_name[] = "epflow.copier";

// Its capsule and the tensor of its buffer each own it, and it is a user of its group.
typedef struct epy_copier {
    DLManagedTensor buffer;
    epf_copier *copier;
    epy_group *group;
    atomic_int owners;
} epy_copier;

// On any thread, and without the GIL.
static void drop_owner(DLManagedTensor *buffer) {
    epy_copier *self = buffer->manager_ctx;
    if (atomic_fetch_sub_explicit(&self->owners, 1, memory_order_acq_rel) > 1)
        return;
    epf_copier_destroy(self->copier);
    epy_drop_user(self->group);
    free(self);
}

static void destroy_capsule(PyObject *capsule) {
    drop_owner(PyCapsule_GetPointer(capsule, capsule_name));
}

// A consumer renames the capsule, and then calls the deleter itself.
static void destroy_buffer_capsule(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, "dltensor"))
        drop_owner(PyCapsule_GetPointer(capsule, "dltensor"));
}

static PyObject *describe(epy_group *group, epf_copier *copier) {
    epy_copier *self = calloc(1, sizeof *self);
    if (!self) {
        epf_copier_destroy(copier);
        return PyErr_NoMemory();
    }
    atomic_fetch_add_explicit(&group->users, 1, memory_order_relaxed);
    self->buffer = (DLManagedTensor){
        .dl_tensor = {copier->buffer, group->device, 1, {kDLUInt, 8, 1}, &copier->buffer_bytes},
        .manager_ctx = self,
        .deleter = drop_owner,
    };
    self->copier = copier;
    self->group = group;
    atomic_init(&self->owners, 1);
    epf_copier_info info = {.size = sizeof info};
    (void)epf_copier_get_info(copier, &info);
    PyObject *capsule = PyCapsule_New(self, capsule_name, destroy_capsule);
    if (!capsule) {
        drop_owner(&self->buffer);
        return NULL;
    }
    PyObject *buffer = PyCapsule_New(self, "dltensor", destroy_buffer_capsule);
    atomic_fetch_add_explicit(&self->owners, buffer != NULL, memory_order_relaxed);
    return Py_BuildValue("NNid", capsule, buffer, info.copy_cost, info.link_bytes_per_second);
}

static epf_copier_config read_config(epy_call *call, PyObject *expert_bytes,
                                     PyObject *spare_slots) {
    return (epf_copier_config){
        .size = sizeof(epf_copier_config),
        .expert_bytes = (size_t)epy_integer(call, expert_bytes, "expert_bytes", 1, INT64_MAX),
        .spare_slots = (int32_t)epy_integer(call, spare_slots, "spare_slots", 1, INT32_MAX)};
}

static PyObject *copier_bytes(PyObject *module, PyObject *const *objects, Py_ssize_t count) {
    struct {
        PyObject *expert_bytes, *spare_slots;
    } in;
    epy_call call;
    size_t bytes = 0;
    (void)module;
    if (!epy_begin(&call, &in, sizeof in, objects, count))
        return NULL;
    epf_copier_config config = read_config(&call, in.expert_bytes, in.spare_slots);
    if (call.failed)
        return epy_end(&call, EPF_OK);
    epf_status status = epf_copier_bytes(&config, &bytes);
    return status == EPF_OK ? PyLong_FromSize_t(bytes) : epy_raise(status);
}

static PyObject *copier_create(PyObject *module, PyObject *const *objects, Py_ssize_t count) {
    struct {
        PyObject *group, *rank, *ranks, *allgather, *expert_bytes, *spare_slots, *cost,
            *row_seconds;
    } in;
    epy_call call;
    epf_bootstrap bootstrap;
    (void)module;
    if (!epy_begin(&call, &in, sizeof in, objects, count))
        return NULL;
    epy_group *group = epy_idle_group_of(in.group);
    call.failed = !group;
    epy_read_bootstrap(&call, in.rank, in.ranks, in.allgather, &bootstrap);
    epf_copier_config config = read_config(&call, in.expert_bytes, in.spare_slots);
    config.copy_cost = (int32_t)epy_integer(&call, in.cost, "cost", 0, INT32_MAX);
    config.row_seconds = epy_number(&call, in.row_seconds, "row_seconds");
    if (!group || call.failed)
        return epy_end(&call, EPF_OK);
    epf_copier *made = NULL;
    epf_status status = EPF_OK;
    EPY_WAITING(group, status = epf_copier_create(group->group, &config, &bootstrap, &made));
    PyObject *none = epy_end(&call, status);
    if (!none) {
        epf_copier_destroy(made);
        return NULL;
    }
    Py_DECREF(none);
    return describe(group, made);
}

// The first two arguments are the copier's group, which tells whether it is closed, and the copier.
static epy_copier *begin(epy_call *call, void *objects, size_t bytes, PyObject *const *args,
                         Py_ssize_t count) {
    if (!epy_begin(call, objects, bytes, args, count) || !epy_idle_group_of(args[0]))
        return NULL;
    epy_copier *self = PyCapsule_GetPointer(args[1], capsule_name);
    if (self) {
        call->device = self->group->device;
        call->device_owner = "the group";
    }
    return self;
}

static int32_t *read_copies(epy_call *call, const epy_copier *self, PyObject *object) {
    return EPY_ARRAY(call, object, "copies", EPY_INT32 | EPY_DENSE | EPY_WRITTEN,
                     self->group->info.ranks, self->copier->config.spare_slots)
        .data;
}

// The library refuses NULL arguments, and uses up the call's steps. The reader's error stays.
#define RUN_OR_REFUSE(call, self, function, args, stream, status)                                  \
    do {                                                                                           \
        epy_exception reason = (call)->failed ? epy_save_exception() : (epy_exception){0};         \
        EPY_WAITING((self)->group,                                                                 \
                    (status) = function((self)->copier, (call)->failed ? NULL : (args), stream));  \
        if ((call)->failed)                                                                        \
            epy_restore_exception(reason);                                                         \
    } while (0)

static PyObject *copier_route(PyObject *module, PyObject *const *objects, Py_ssize_t count) {
    struct {
        PyObject *group, *copier, *ids, *slots, *copies, *tag;
    } in;
    epy_call call;
    (void)module;
    epy_copier *self = begin(&call, &in, sizeof in, objects, count);
    if (!self)
        return NULL;
    epf_copier_route_args args = {.size = sizeof args};
    args.copies = read_copies(&call, self, in.copies);
    epf_stream stream = epy_stream(&call);
    args.tag = (uint64_t)epy_integer(&call, in.tag, "tag", 0, INT64_MAX);
    epy_array ids = EPY_ARRAY(&call, in.ids, "ids", EPY_IDS, EPY_ANY, EPY_ANY);
    epy_array slots = EPY_ARRAY(&call, in.slots, "slots", 1U << ids.dtype | EPY_WRITTEN,
                                ids.shape[0], ids.shape[1]);
    args.tokens = ids.shape[0];
    args.topk = (int32_t)epf_min(ids.shape[1], INT32_MAX);
    args.ids_dtype = ids.dtype;
    args.ids = ids.data;
    args.ids_stride = ids.row_stride;
    args.slots = slots.data;
    args.slots_stride = slots.row_stride;
    epf_status status = EPF_OK;
    RUN_OR_REFUSE(&call, self, epf_copier_route, &args, stream, status);
    return epy_end(&call, status);
}

typedef struct transfer {
    epf_copier_transfer_args args;
    epf_expert_tensor tensors[EPF_COPIER_MAX_TENSORS];
    void *spares[EPF_COPIER_MAX_TENSORS];
} transfer;

// `own` is a list of matrices with a row for each own slot, and `spares` NULL or a list of
// gradients with one for each spare slot.
static void read_tensors(epy_call *call, const epy_copier *self, PyObject *own, PyObject *spares,
                         transfer *made) {
    Py_ssize_t count = call->failed ? 0 : PyList_Size(own);
    if (count < 1 || count > EPF_COPIER_MAX_TENSORS || (spares && PyList_Size(spares) != count))
        epy_fail(call, epy_error_class(EPF_ERROR_ARGUMENT),
                 "an expert has %zd tensors; copies take from 1 to %d", count,
                 EPF_COPIER_MAX_TENSORS);
    made->args.tensors = made->tensors;
    made->args.spares = made->spares;
    made->args.count = count;
    for (Py_ssize_t at = 0; !call->failed && at < count; at++) {
        epy_array slots = EPY_ARRAY(call, PyList_GetItem(own, at), "a tensor of experts",
                                    EPY_FLOATS | EPY_BYTE | EPY_WRITTEN, EPY_ANY, EPY_ANY);
        size_t element = (size_t)epf_dtype_bytes(slots.dtype);
        // Under a mesh a rank may have no experts, and then nothing is read from here.
        made->tensors[at] =
            (epf_expert_tensor){.size = sizeof(epf_expert_tensor),
                                .dtype = slots.dtype,
                                .bytes = (size_t)slots.shape[1] * element,
                                .slots = slots.shape[0] ? slots.data : self->copier->buffer,
                                .slots_stride_bytes = (size_t)slots.row_stride * element};
        if (spares)
            made->spares[at] = EPY_ARRAY(call, PyList_GetItem(spares, at), "a gradient",
                                         1U << slots.dtype | EPY_DENSE,
                                         self->copier->config.spare_slots, slots.shape[1])
                                   .data;
    }
}

// With `spares`, returns their gradients. Without, sends, and gives where each tensor's spare slots
// begin in the buffer.
static PyObject *copier_transfer(PyObject *module, PyObject *const *objects, Py_ssize_t count) {
    struct {
        PyObject *group, *copier, *copies, *tensors, *spares, *tag;
    } in;
    epy_call call;
    (void)module;
    epy_copier *self = begin(&call, &in, sizeof in, objects, count);
    if (!self)
        return NULL;
    bool sends = in.spares == Py_None;
    transfer made = {.args.size = sizeof made.args};
    made.args.copies = read_copies(&call, self, in.copies);
    epf_stream stream = epy_stream(&call);
    made.args.tag = (uint64_t)epy_integer(&call, in.tag, "tag", 0, INT64_MAX);
    read_tensors(&call, self, in.tensors, sends ? NULL : in.spares, &made);
    epf_status status = EPF_OK;
    RUN_OR_REFUSE(&call, self, (sends ? epf_copier_send : epf_copier_return_gradients), &made.args,
                  stream, status);
    PyObject *none = epy_end(&call, status);
    if (!none || !sends)
        return none;
    Py_DECREF(none);
    int64_t offsets[EPF_COPIER_MAX_TENSORS];
    for (int at = 0; at < made.args.count; at++)
        offsets[at] = (char *)made.spares[at] - self->copier->buffer;
    return PyBytes_FromStringAndSize((char *)offsets,
                                     made.args.count * (Py_ssize_t)sizeof *offsets);
}

// `copies` only tells the stream.
static PyObject *copier_wait(PyObject *module, PyObject *const *objects, Py_ssize_t count) {
    struct {
        PyObject *group, *copier, *copies;
    } in;
    epy_call call;
    (void)module;
    epy_copier *self = begin(&call, &in, sizeof in, objects, count);
    if (!self)
        return NULL;
    (void)read_copies(&call, self, in.copies);
    epf_stream stream = epy_stream(&call);
    epf_status status = EPF_OK;
    if (!call.failed)
        EPY_WAITING(self->group, status = epf_copier_wait(self->copier, stream));
    return epy_end(&call, status);
}

// `offsets` are those of the spare slots, and their end.
static PyObject *move_spare_rows(PyObject *module, PyObject *const *objects, Py_ssize_t count) {
    struct {
        PyObject *all, *spare, *offsets, *returns;
    } in;
    epy_call call;
    (void)module;
    if (!epy_begin(&call, &in, sizeof in, objects, count))
        return NULL;
    const unsigned rule = EPY_DENSE | EPY_WRITTEN;
    epy_array all = EPY_ARRAY(&call, in.all, "rows", EPY_FLOATS | rule, EPY_ANY, EPY_ANY);
    epy_array spare =
        EPY_ARRAY(&call, in.spare, "spare", 1U << all.dtype | rule, EPY_ANY, all.shape[1]);
    epy_array offsets = EPY_ARRAY(&call, in.offsets, "offsets", EPY_INT32 | EPY_DENSE, EPY_ANY);
    bool returns = epy_flag(&call, in.returns);
    int previous = 0;
    if (!all.shape[0] || !spare.shape[0] || !offsets.shape[0] ||
        !epy_enter_device(&call, &previous))
        return epy_end(&call, EPF_OK);
    const int32_t *first = offsets.data;
    epf_spare_rows rows = {all.data,
                           spare.data,
                           all.shape[0],
                           spare.shape[0],
                           all.shape[1] * epf_dtype_bytes(all.dtype),
                           first,
                           first + offsets.shape[0] - 1,
                           returns};
    epf_status status = EPF_OK;
    if (EPF_IS_GPU(call.device.device_type == kDLCUDA ? EPF_BACKEND_CUDA : EPF_BACKEND_CPU))
        status = epf_move_spare_rows_cuda(&rows, epy_stream(&call));
    else
        epf_move_spare_rows_cpu(&rows);
    epy_leave_device(&call, previous);
    return epy_end(&call, status);
}

PyMethodDef epy_copier_functions[] = {
    EPY_FUNCTION(copier_bytes),
    EPY_FUNCTION(copier_create),
    EPY_FUNCTION(copier_route),
    EPY_FUNCTION(copier_transfer),
    EPY_FUNCTION(copier_wait),
    EPY_FUNCTION(move_spare_rows),
    {0},
};
