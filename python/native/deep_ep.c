// What the DeepEP interface reads of the library's own tables, since DeepEP shows such tables to
// its callers. The extension holds the library, so they always match.
#include "step.h"

#include "device/gpu.h"
#include "exchange/api.h"
#include "group/parts.h"

// epflow.deep_ep views these as rows of int32.
enum {
    CHOICE_WORDS = 4,
    RECV_TOKEN_WORDS = 4,
    RECV_CHOICE_WORDS = 2,
    PEER_HEALTH_WORDS = 6
};
_Static_assert(sizeof(epf_choice) == CHOICE_WORDS * sizeof(int32_t) &&
                   offsetof(epf_choice, expert) == 0 &&
                   offsetof(epf_choice, ordinal) == sizeof(int16_t),
               "a choice begins with its expert, as an int16");
_Static_assert(sizeof(epf_recv_token) == RECV_TOKEN_WORDS * sizeof(int32_t) &&
                   offsetof(epf_recv_token, source) == 0 &&
                   offsetof(epf_recv_token, token) == sizeof(int32_t),
               "a received token is (source, token, ...)");
_Static_assert(sizeof(epf_recv_choice) == RECV_CHOICE_WORDS * sizeof(int32_t) &&
                   offsetof(epf_recv_choice, row) == 0,
               "a received choice is (row, ...)");
_Static_assert(sizeof(epf_peer_health) == PEER_HEALTH_WORDS * sizeof(int32_t) &&
                   offsetof(epf_peer_health, silent) == 4 * sizeof(int32_t) &&
                   offsetof(epf_peer_health, masked) == 5 * sizeof(int32_t),
               "a peer's health is (..., silent, masked)");

// Gives how many received tokens a handle has room for, and the bytes into its memory at which they
// and their choices begin, and the choices of the rank's own tokens.
static PyObject *received_tables(PyObject *module, PyObject *const *objects, Py_ssize_t count,
                                 PyObject *kwnames) {
    epy_step_objects in;
    static epy_keywords keywords = {.names = ""};
    epy_step step;
    (void)module;
    if (!epy_step_begin(&step, &in, sizeof in, &keywords, objects, count, kwnames))
        return NULL;
    if (step.call.failed)
        return epy_end(&step.call, EPF_OK);
    epf_call call = {.group = step.group->group, .step.comm = step.group->group->comm};
    epf_status status = epf_read_handle(&call, &step.handle);
    Py_CLEAR(step.call.kept);
    if (status != EPF_OK)
        return epy_raise(status);
    const epf_route *route = &call.step.route;
    const char *memory = step.handle.memory;
    return Py_BuildValue("innn", route->max_received, (const char *)route->recv_tokens - memory,
                         (const char *)route->recv_choices - memory,
                         (const char *)route->choices - memory);
}

static epf_status copy_health(const epf_group *group, void *to, epf_stream stream) {
    const epf_peer_health *health = epf_peer_health_of(&group->comm, 0);
    size_t bytes = (size_t)group->comm.ranks * sizeof *health;
    if (EPF_IS_GPU(group->device.backend))
        return epf_gpu_copy(to, health, bytes, stream);
    memcpy(to, health, bytes);
    return EPF_OK;
}

// Copies what this rank's waits have found of each peer, in the order of the current stream.
static PyObject *copy_peer_health(PyObject *module, PyObject *const *objects, Py_ssize_t count) {
    struct {
        PyObject *group, *out;
    } in;
    epy_call call;
    (void)module;
    if (!epy_begin(&call, &in, sizeof in, objects, count))
        return NULL;
    epy_group *group = epy_idle_group_of(in.group);
    if (!group)
        return NULL;
    call.device = group->device;
    call.device_owner = "the group";
    epy_array out = EPY_ARRAY(&call, in.out, "mask_status", EPY_INT32 | EPY_WRITTEN | EPY_DENSE,
                              group->info.ranks, PEER_HEALTH_WORDS);
    epf_stream stream = epy_stream(&call);
    // Reading the arguments may have let another thread close the group.
    call.failed = call.failed || !epy_idle_group_of(in.group);
    int previous = 0;
    if (!epy_enter_device(&call, &previous))
        return epy_end(&call, EPF_OK);
    epf_status status = copy_health(group->group, out.data, stream);
    epy_leave_device(&call, previous);
    return epy_end(&call, status);
}

PyMethodDef epy_deep_ep_functions[] = {
    EPY_KEYWORD_FUNCTION(received_tables),
    EPY_FUNCTION(copy_peer_health),
    {0},
};
