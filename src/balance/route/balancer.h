// The balancer on the host, and what it needs of a back end.
#ifndef EPF_BALANCE_ROUTE_BALANCER_H
#define EPF_BALANCE_ROUTE_BALANCER_H

#include "balance/route/state.h"
#include "device/device.h"
#include "gate/problem.h"

#include <epflow/balancer.h>

#include <pthread.h>
#include <unistd.h>

EPF_BEGIN_C

#define EPF_BALANCER_MAX_LAYERS 4096

typedef struct epf_rule_backend epf_rule_backend;

// Its functions are called with the device entered.
typedef struct epf_balancer_backend {
    size_t scratch_bytes_per_expert, scratch_bytes;
    // Optional: readies the zeroed scratch memory, loads the kernels, and sets `pdl`.
    epf_status (*prepare)(epf_balancer_memory *memory, epf_stream stream);
    // The step's work. `gate` is NULL, or gives the ids first.
    epf_status (*route)(const epf_gate_problem *gate, const epf_balancer_call *call, void *scratch,
                        epf_stream stream);
    epf_status (*end_step)(const epf_balancer_memory *memory, const int32_t *gathered,
                           epf_stream stream);
    epf_status (*set_paused)(const epf_balancer_memory *memory, bool paused, epf_stream stream);
    // Makes the pending switch, whatever its step.
    epf_status (*force_switch)(const epf_balancer_memory *memory, epf_stream stream);
    const epf_rule_backend *rules;
} epf_balancer_backend;

// For the rules that share counts: the arrays of epf_rule_call, and the handle of their step.
typedef struct epf_rule_memory {
    int32_t *own, *gathered, *earlier, *slot_rows;
    void *handle;
    size_t handle_bytes;
} epf_rule_memory;

struct epf_balancer {
    epf_balancer_config config; // with its defaults, and without the plan
    const epf_balancer_backend *backend;
    epf_device device;
    epf_balancer_memory memory;
    epf_rule_memory rule_memory;
    void *block;       // holds all of the two
    int32_t *expected; // on the host, [layers][1 + E]: what epf_balancer_expect has noted
    pid_t process;     // that made it
    // Serialises host threads' copies. The step's calls do not take it.
    pthread_mutex_t lock;
};

// A forked child has neither the parent's threads nor its CUDA context, and locks may have been
// held at the fork. So it frees nothing.
static inline bool epf_balancer_is_inherited(const epf_balancer *balancer) {
    return balancer->process != getpid();
}

// The first part of a layer's table.
static inline int64_t epf_round_robin_words(const epf_balancer_config *config) {
    return epf_div_up(config->experts * (int64_t)sizeof(epf_replica_run) +
                          config->slots * (int64_t)sizeof(uint16_t),
                      sizeof(uint64_t));
}

extern const epf_balancer_backend epf_balancer_cpu;
extern const epf_balancer_backend epf_balancer_cuda;

// Copies whole 8-byte words, beside the step's work and finished on return. A copy to the host
// acquires, and one to the device releases. The caller holds `lock`.
epf_status epf_balancer_copy(const epf_balancer *balancer, epf_copy_direction direction, void *to,
                             const void *from, size_t words);

epf_status epf_require_layers(const epf_balancer *balancer, int32_t first_layer, int32_t layers);

// Checks the plans of `layers` layers, and copies their tables to that place in `tables`. NULL
// stands for the default plan. The caller holds `lock`, or is the only thread.
epf_status epf_balancer_put_tables(epf_balancer *balancer, uint64_t *tables, int first_layer,
                                   int layers, const int32_t *slot_to_expert);

EPF_END_C
#endif
