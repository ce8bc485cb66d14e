// A copier's state in the back end's memory, and the work that its back ends receive.
//
// A rank's *buffer* lies in the group's arena, and holds arrival flags and then the spare slots. A
// transfer begins with a step of the group, in which each rank announces its buffer. That step is
// also a barrier: whoever takes part is done with what its spare slots held before.
#ifndef EPF_BALANCE_COPIES_STATE_H
#define EPF_BALANCE_COPIES_STATE_H

#include "balance/route/rule_call.h"
#include "group/comm.h"

#define EPF_COPIER_MAX_RANKS EPF_MAX_SOLVED_RANKS
#define EPF_COPIER_MAX_SLOTS EPF_MAX_SOLVED_SLOTS // with the spare ones
#define EPF_COPIER_MAX_TENSORS 16
#define EPF_COPIER_ALIGNMENT 256
// The parts of a copy, each with its own block and flag. The CPU uses only the first flag.
#define EPF_COPY_PARTS 16

// What a rank sends as its statistics. A failed step and a masked rank give zeros.
typedef struct epf_copy_announcement {
    uint32_t buffer; // its offset in the segment, in units of EPF_COPIER_ALIGNMENT
    // The rank's own count of transfers, so ranks need no common one, also after a reset. A sender
    // releases it into the flags after the copy, and the receiver acquires them.
    uint32_t number;
    uint32_t copies_hash;
} epf_copy_announcement;

// Used only in stream order.
typedef struct epf_copier_state {
    epf_copy_announcement own, gathered[EPF_COPIER_MAX_RANKS];
    // [R, S]: the transfer's `copies` once they are checked, and all -1 if it has failed.
    int32_t sources[EPF_COPIER_MAX_SLOTS];
    int32_t next[EPF_COPIER_MAX_SLOTS];      // the next spare slot with the same source, or -1
    int32_t is_first[EPF_COPIER_MAX_SLOTS];  // no earlier one has the same source
    int32_t spare_ids[EPF_COPIER_MAX_SLOTS]; // in the group
    int32_t copy_rows[EPF_COPIER_MAX_SLOTS]; // from the choice to the mapping of tokens
} epf_copier_state;

typedef struct epf_copy_choice {
    int32_t rank, ranks, slots, spare_slots, cost; // `slots` is P
    const int32_t *counts;                         // [R, P]
    const epf_peer_health *health;                 // [R]
    // Written.
    int32_t *earlier;            // [P]: the rows from lower ranks
    int32_t *slot_rows;          // [P + R * S], but for the spare slots
    int32_t *copies, *copy_rows; // [R, S]
} epf_copy_choice;

typedef struct epf_copy_tensor {
    char *slots;
    const char *gradients; // of the spare slots
    int64_t stride, bytes;
    int64_t offset; // of its spare slots in a buffer
    epf_dtype dtype;
    bool aligned; // all of the above, to EPF_VECTOR_BYTES
} epf_copy_tensor;

typedef struct epf_copy_transfer {
    epf_comm comm;
    epf_copier_state *state;
    char *buffer;
    const int32_t *copies;
    int32_t slots, spare_slots; // P and S
    int32_t first_slot, own_slots;
    int32_t count;
    epf_copy_tensor tensors[EPF_COPIER_MAX_TENSORS];
} epf_copy_transfer;

#endif
