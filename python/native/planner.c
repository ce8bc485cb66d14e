// The load-balancing planner. The library checks the sizes, so that its messages are the ones seen.
#include "native.h"

#include "balance/planner/simulate.h"
#include "comm/system.h"

// Taking the GIL can cost more than planning a small layer does.
#define INTERRUPTION_NS (50 * EPF_NS_PER_MS)

// `context` is the time of the latest look. KeyboardInterrupt stays set until the call returns.
static bool interrupted(void *context) {
    int64_t *looked = context;
    if (epf_now_ns() - *looked < INTERRUPTION_NS)
        return false;
    PyGILState_STATE state = PyGILState_Ensure();
    bool raised = PyErr_CheckSignals() < 0;
    PyGILState_Release(state);
    *looked = epf_now_ns();
    return raised;
}

static epy_array read_loads(epy_call *call, PyObject *loads) {
    call->device = (DLDevice){kDLCPU, 0};
    call->device_owner = "the planner";
    epy_array array = EPY_ARRAY(call, loads, "loads", EPY_FLOAT64 | EPY_DENSE, EPY_ANY, EPY_ANY);
    if (array.shape[0] > INT32_MAX || array.shape[1] > INT32_MAX)
        epy_fail(call, epy_error_class(EPF_ERROR_ARGUMENT),
                 "loads is [%lld, %lld]; it is too large", (long long)array.shape[0],
                 (long long)array.shape[1]);
    return array;
}

static PyObject *plan(PyObject *module, PyObject *const *objects, Py_ssize_t count,
                      PyObject *kwnames) {
    struct {
        PyObject *loads, *dead_ranks, *groups, *nodes, *previous, *max_moved, *slot_to_expert,
            *balance, *bound, *moved, *grouped, *decode_rows, *weight_rows;
    } in;
    static epy_keywords keywords = {
        .names = "dead_ranks groups nodes previous max_moved "
                 "slot_to_expert balance bound moved grouped decode_rows weight_rows"};
    epy_call call;
    (void)module;
    if (!epy_begin_keywords(&call, &in, sizeof in, &keywords, objects, count, kwnames))
        return NULL;

    const unsigned output = EPY_WRITTEN | EPY_DENSE;
    epy_array loads = read_loads(&call, in.loads);
    int64_t layers = loads.shape[0];
    epy_array dead = EPY_ARRAY(&call, in.dead_ranks, "dead_ranks", EPY_BYTE | EPY_DENSE, EPY_ANY);
    epy_array slots =
        EPY_ARRAY(&call, in.slot_to_expert, "slot_to_expert", EPY_INT32 | output, layers, EPY_ANY);
    bool limited = in.max_moved != Py_None;
    epf_plan_args args = {
        .size = sizeof args,
        .layers = (int32_t)layers,
        .experts = (int32_t)loads.shape[1],
        .slots = (int32_t)slots.shape[1],
        .ranks = (int32_t)dead.shape[0],
        .groups = (int32_t)epy_integer(&call, in.groups, "groups", 1, INT32_MAX),
        .nodes = (int32_t)epy_integer(&call, in.nodes, "nodes", 1, INT32_MAX),
        .loads = loads.data,
        .dead_ranks = dead.data,
        .previous = EPY_ARRAY(&call, in.previous, "previous", EPY_INT32 | EPY_DENSE | EPY_OPTIONAL,
                              layers, slots.shape[1])
                        .data,
        .max_moved =
            limited ? (int32_t)epy_integer(&call, in.max_moved, "max_moved", 0, INT32_MAX) : 0,
        .limit_moves = limited,
        .slot_to_expert = slots.data,
        .balance = EPY_ARRAY(&call, in.balance, "balance", EPY_FLOAT64 | output, layers).data,
        .bound = EPY_ARRAY(&call, in.bound, "bound", EPY_FLOAT64 | output, layers).data,
        .moved = EPY_ARRAY(&call, in.moved, "moved", EPY_INT32 | output, layers).data,
        .grouped = EPY_ARRAY(&call, in.grouped, "grouped", EPY_BYTE | output, layers).data,
        .interrupted = interrupted,
        .interrupted_context = &(int64_t){epf_now_ns()},
        .decode_rows = (int32_t)epy_integer(&call, in.decode_rows, "decode_rows", 0, INT32_MAX),
        .weight_rows = (int32_t)epy_integer(&call, in.weight_rows, "weight_rows", 1, INT32_MAX),
    };
    if (call.failed)
        return epy_end(&call, EPF_OK);
    PyThreadState *thread = PyEval_SaveThread();
    epf_status status = epf_plan(&args);
    PyEval_RestoreThread(thread);
    return epy_end(&call, status);
}

typedef struct measure_objects {
    PyObject *loads, *dead_ranks, *slot_to_expert, *decode_rows, *weight_rows;
} measure_objects;

static epf_plan_measure_args read_measured(epy_call *call, const measure_objects *in) {
    epy_array loads = read_loads(call, in->loads);
    epy_array dead = EPY_ARRAY(call, in->dead_ranks, "dead_ranks", EPY_BYTE | EPY_DENSE, EPY_ANY);
    epy_array slots = EPY_ARRAY(call, in->slot_to_expert, "slot_to_expert", EPY_INT32 | EPY_DENSE,
                                loads.shape[0], EPY_ANY);
    return (epf_plan_measure_args){
        .size = sizeof(epf_plan_measure_args),
        .layers = (int32_t)loads.shape[0],
        .experts = (int32_t)loads.shape[1],
        .slots = (int32_t)slots.shape[1],
        .ranks = (int32_t)dead.shape[0],
        .loads = loads.data,
        .dead_ranks = dead.data,
        .slot_to_expert = slots.data,
        .decode_rows = (int32_t)epy_integer(call, in->decode_rows, "decode_rows", 0, INT32_MAX),
        .weight_rows = (int32_t)epy_integer(call, in->weight_rows, "weight_rows", 1, INT32_MAX),
    };
}

static PyObject *measure_plan(PyObject *module, PyObject *const *objects, Py_ssize_t count) {
    struct {
        measure_objects plan;
        PyObject *balance, *rank_loads;
    } in;
    epy_call call;
    (void)module;
    if (!epy_begin(&call, &in, sizeof in, objects, count))
        return NULL;

    const unsigned output = EPY_FLOAT64 | EPY_WRITTEN | EPY_DENSE;
    epf_plan_measure_args args = read_measured(&call, &in.plan);
    args.balance = EPY_ARRAY(&call, in.balance, "balance", output, args.layers).data;
    args.rank_loads =
        EPY_ARRAY(&call, in.rank_loads, "rank_loads", output, args.layers, args.ranks).data;
    return epy_end(&call, call.failed ? EPF_OK : epf_plan_measure(&args));
}

static PyObject *simulate_decode(PyObject *module, PyObject *const *objects, Py_ssize_t count) {
    struct {
        measure_objects plan;
        PyObject *results;
    } in;
    epy_call call;
    (void)module;
    if (!epy_begin(&call, &in, sizeof in, objects, count))
        return NULL;

    epf_plan_measure_args args = read_measured(&call, &in.plan);
    epy_array results = EPY_ARRAY(&call, in.results, "results",
                                  EPY_FLOAT64 | EPY_WRITTEN | EPY_DENSE, args.layers, 2);
    return epy_end(&call, call.failed ? EPF_OK : epf_simulate_decode(&args, results.data));
}

static PyObject *planner_limits(PyObject *module, PyObject *const *objects, Py_ssize_t count) {
    (void)module, (void)objects, (void)count;
    return Py_BuildValue("iii", EPF_MAX_EXPERTS, EPF_PLAN_MAX_SLOTS, EPF_MAX_RANKS);
}

PyMethodDef epy_planner_functions[] = {EPY_KEYWORD_FUNCTION(plan),
                                       EPY_FUNCTION(measure_plan),
                                       EPY_FUNCTION(simulate_decode),
                                       EPY_FUNCTION(planner_limits),
                                       {0}};
