// The balancer on the host, and what it needs of a back end.
#ifndef EPF_BALANCE_ROUTE_BALANCER_H
#define EPF_BALANCE_ROUTE_BALANCER_H

#include "balance/route/state.h"
#include "gate/problem.h"

#include <epflow/balancer.h>

#include <pthread.h>
#include <unistd.h>

EPF_BEGIN_C

#define EPF_BALANCER_MAX_LAYERS 4096

typedef struct epf_balancer_backend {
    size_t scratch_bytes_per_expert, scratch_bytes;
    // Sets `block` to that many bytes: its scratch, then zeros. `close` follows even a failure.
    epf_status (*open)(epf_balancer *balancer, size_t bytes);
    void (*close)(epf_balancer *balancer);
    // Copies of whole 8-byte words, beside the step's work and finished on return. `fetch`
    // acquires and `put` releases. The caller holds `lock`.
    epf_status (*fetch)(epf_balancer *balancer, void *to, const void *from, size_t words);
    epf_status (*put)(epf_balancer *balancer, void *to, const void *from, size_t words);

    // The step's work. `gate` is NULL, or gives the ids first.
    epf_status (*route)(const epf_balancer *balancer, const epf_gate_problem *gate,
                        const epf_balancer_call *call, epf_stream stream);
    epf_status (*end_step)(const epf_balancer *balancer, const int32_t *gathered,
                           epf_stream stream);
    epf_status (*set_paused)(const epf_balancer *balancer, bool paused, epf_stream stream);
    // Makes the pending switch, whatever its step.
    epf_status (*force_switch)(const epf_balancer *balancer, epf_stream stream);
    // Fails if `stream` is being captured. NULL where there are no graphs.
    epf_status (*refuse_capture)(epf_stream stream, const char *call);
} epf_balancer_backend;

struct epf_balancer {
    epf_balancer_config config; // with its defaults, and without the plan
    const epf_balancer_backend *backend;
    epf_balancer_memory memory;
    void *block;   // holds all of `memory`
    pid_t process; // that made it
    // Serialises host threads' copies. The step's calls do not take it.
    pthread_mutex_t lock;
    // CUDA only: the stream and the pinned memory of those copies.
    epf_stream copy_stream;
    void *copy_buffer;
};

// A forked child has neither the parent's threads nor its CUDA context, and locks may have been
// held at the fork. So it frees nothing.
static inline bool epf_balancer_is_inherited(const epf_balancer *balancer) {
    return balancer->process != getpid();
}

extern const epf_balancer_backend epf_balancer_cpu;
extern const epf_balancer_backend epf_balancer_cuda;

// Checks the plans of `layers` layers, and copies their tables to that place in `tables`. NULL
// stands for the default plan. The caller holds `lock`, or is the only thread.
epf_status epf_balancer_put_tables(epf_balancer *balancer, uint64_t *tables, int first_layer,
                                   int layers, const int32_t *slot_to_expert);

EPF_END_C
#endif
