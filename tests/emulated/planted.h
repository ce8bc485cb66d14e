// Small kernels, each with a fault that can be switched on.
#ifndef EPF_TESTS_EMULATED_PLANTED_H
#define EPF_TESTS_EMULATED_PLANTED_H

#include "device/gpu.h"

EPF_BEGIN_C

#define PLANTED_THREADS 256

extern const int planted_lanes;

typedef enum planted_fault {
    NO_FAULT,
    LANE_ASSUMPTION, // a ballot is kept in 32 bits
    DROPPED_BARRIER,
    DROPPED_WARP_SYNC,
    BARRIER_IN_A_BRANCH,
    SHUFFLE_IN_A_BRANCH,
    OTHER_COLLECTIVE, // one lane votes while the others shuffle
    READ_PAST_INPUT,
    WRITE_PAST_SHARED,
    MISALIGNED_LOAD,
    FLAG_BEFORE_DATA
} planted_fault;

// Each thread writes how many of its block's PLANTED_THREADS `values` are odd.
epf_status launch_count_odd(planted_fault fault, int blocks, const int32_t *values, int32_t *counts,
                            epf_stream stream);

typedef struct planted_message {
    uint64_t flag, payload;
} planted_message;

// The second kernel waits for the first one's message.
epf_status launch_send(planted_fault fault, planted_message *message, uint64_t payload,
                       epf_stream stream);
epf_status launch_receive(const planted_message *message, uint64_t *payload, epf_stream stream);

// `order[0]` counts, and the rest lists the threads of the grid as they arrive.
epf_status launch_note_order(int blocks, int32_t *order, epf_stream stream);

EPF_END_C
#endif
