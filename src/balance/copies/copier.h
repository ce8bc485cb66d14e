// A copier on the host, and what it needs of a back end.
#ifndef EPF_BALANCE_COPIES_COPIER_H
#define EPF_BALANCE_COPIES_COPIER_H

#include "balance/copies/state.h"
#include "exchange/step.h"
#include "group/group.h"

#include <epflow/copier.h>

EPF_BEGIN_C

// A step's rows over all ranks, and the costs of all its copies, are each at most this.
#define EPF_COPIER_MOST_ROWS (INT32_MAX / 4)

// A transfer, with the group's part of a step, which the CPU's waits and signals need.
typedef struct epf_copy_call {
    const epf_step *step;
    int32_t sms;
    epf_copy_transfer transfer;
} epf_copy_call;

typedef epf_status epf_copy_stage(const epf_copy_call *call, epf_stream stream);

// Its functions are called with the device entered.
typedef struct epf_copier_backend {
    epf_status (*preload)(void); // optional
    epf_status (*choose)(const epf_copy_choice *choice, epf_stream stream);
    // Before and after a transfer's step.
    epf_copy_stage *announce, *check;
    // Weights go to the peers' buffers, and are awaited in our own.
    epf_copy_stage *put, *await;
    // Gradients go to our own buffer, and are added from the peers'.
    epf_copy_stage *stage, *add;
} epf_copier_backend;

extern const epf_copier_backend epf_copier_cpu;
extern const epf_copier_backend epf_copier_cuda;

epf_status epf_choose_copies_cuda(const epf_copy_choice *choice, epf_stream stream);
epf_status epf_choose_copies_cuda_preload(void);

struct epf_copier {
    epf_group *group;
    epf_copier_config config; // with its defaults, and the cost in use
    double link_bytes_per_second;
    const epf_copier_backend *backend;
    epf_device device; // its stream carries the copies
    epf_event fork, join;
    // Counts the ids and maps them. Its experts are the P slots, and its slots are the group's.
    epf_balancer *balancer;
    epf_copier_state *state;
    char *buffer;
    int64_t buffer_bytes;
    epf_handle handle; // of the steps that carry announcements
    bool is_sending;   // a send awaits its wait
};

static inline int32_t epf_copier_slots(const epf_copier *copier) {
    const epf_comm *comm = &copier->group->comm;
    return comm->experts - comm->ranks * copier->config.spare_slots;
}

static inline int64_t epf_copier_flag_bytes(int32_t spare_slots) {
    return epf_round_up((int64_t)spare_slots * EPF_COPY_PARTS * (int64_t)sizeof(uint64_t),
                        EPF_COPIER_ALIGNMENT);
}

EPF_END_C
#endif
